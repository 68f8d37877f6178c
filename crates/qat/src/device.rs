//! Where and how precisely to compute.

use std::fmt;
use std::str::FromStr;

use anyhow::{bail, ensure};
use qat_ranks::Group;

use crate::discovery::{local_cuda, open_best, open_cuda, open_wgpu, share_of_cores};
use crate::error::public;
use crate::{Error, Result};

/// More threads than any machine has cores would only exhaust the system.
const MAX_THREADS: usize = 1024;

/// A kind of device. It parses from `auto`, `cpu`, `cuda`, `cuda:N`, `wgpu` or `ndarray`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceKind {
    /// The first of these that the build and the machine have: [`Self::LocalCuda`], a hardware adapter of wgpu, the CPU.
    #[default]
    Auto,
    /// The CPU, with SIMD kernels chosen at run time.
    Cpu,
    /// The NVIDIA GPU of this index. It needs the feature `cuda`.
    Cuda(usize),
    /// What `cuda` parses to: the first NVIDIA GPU, or among several [ranks](crate::Ranks) that of the local rank.
    LocalCuda,
    /// wgpu's best adapter, even one that only emulates a GPU. It needs the feature `wgpu`.
    Wgpu,
    /// burn's `ndarray` backend, if built with that feature. It is slow, and serves as a second opinion.
    NdArray,
}

impl FromStr for DeviceKind {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        public(|| match (text, text.strip_prefix("cuda:").map(str::parse)) {
            ("auto", _) => Ok(Self::Auto),
            ("cpu", _) => Ok(Self::Cpu),
            ("cuda", _) => Ok(Self::LocalCuda),
            (_, Some(Ok(index))) => Ok(Self::Cuda(index)),
            ("wgpu", _) => Ok(Self::Wgpu),
            ("ndarray", _) => Ok(Self::NdArray),
            _ => bail!("'{text}' is not a device; use auto, cpu, cuda, cuda:N or wgpu"),
        })
    }
}

/// What the matrix products and convolutions of the backward pass may round their operands to. The forward pass, all
/// sums and the weights are always float32, and a device that lacks a format computes in float32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// float32 or exact integer arithmetic, in any order.
    F32,
    /// NVIDIA's TensorFloat-32.
    Tf32,
    /// bfloat16.
    Bf16,
}

/// The settings of a [`Device`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DeviceOptions {
    /// Which device.
    pub kind: DeviceKind,
    /// The number of CPU threads. `None` takes one per core, or among several [ranks](crate::Ranks) a share of the cores.
    pub threads: Option<usize>,
    /// `None` takes the device's default: TF32 on an NVIDIA GPU that has it, and otherwise float32.
    pub precision: Option<Precision>,
    /// Opens the device as for a single process, and does not start MPI. It is for work that ranks do not share.
    pub alone: bool,
}

/// An open device, with its threads and memory. Clones share them.
///
/// ```
/// let mut options = qat::DeviceOptions::default();
/// (options.kind, options.threads) = (qat::DeviceKind::Cpu, Some(1));
/// assert!(qat::Device::new(&options)?.to_string().ends_with("1 thread"));
/// # Ok::<(), qat::Error>(())
/// ```
#[derive(Clone)]
pub struct Device {
    pub(crate) runtime: qat_runtime::Device,
    pub(crate) notices: Vec<String>,
}

impl Device {
    /// The device that [`DeviceOptions::default`] gives.
    pub fn auto() -> Result<Self> {
        Self::new(&DeviceOptions::default())
    }

    /// Opens a device. One that is absent is an error, never a silent fallback.
    pub fn new(options: &DeviceOptions) -> Result<Self> {
        public(|| {
            let threads = options.threads.unwrap_or(1);
            ensure!((1..=MAX_THREADS).contains(&threads), "cannot use {threads} threads; choose 1 to {MAX_THREADS}");
            let precision = options.precision.map(|precision| match precision {
                Precision::F32 => qat_runtime::Precision::F32,
                Precision::Tf32 => qat_runtime::Precision::Tf32,
                Precision::Bf16 => qat_runtime::Precision::Bf16,
            });
            // Ranks that cannot reach each other are refused only when they would train.
            let ranks = if options.alone { Group::alone() } else { Group::world().unwrap_or(Group::alone()) };
            let neighbours = ranks.neighbours();
            let threads = options.threads.or_else(|| share_of_cores(neighbours));
            let mut notices = Vec::new();
            let cpu = || qat_runtime::Device::cpu_with(threads, precision.unwrap_or(qat_runtime::Precision::F32), None);
            let runtime = match options.kind {
                DeviceKind::Auto => open_best(precision, neighbours, &mut notices).map_or_else(cpu, Ok)?,
                DeviceKind::Cpu => cpu()?,
                DeviceKind::Cuda(index) => open_cuda(index, precision)?,
                DeviceKind::LocalCuda => open_cuda(local_cuda(neighbours), precision)?,
                DeviceKind::Wgpu => open_wgpu(precision)?,
                #[cfg(feature = "ndarray")]
                DeviceKind::NdArray => qat_runtime::Device::ndarray(threads)?,
                #[cfg(not(feature = "ndarray"))]
                DeviceKind::NdArray => bail!("this build has no ndarray backend; build with --features ndarray"),
            };
            if precision.is_some_and(|asked| asked != runtime.precision()) {
                notices.push("this device has no instructions for that precision, and computes in f32".into());
            }
            Ok(Self { runtime, notices })
        })
    }

    /// The precision in use, which can be higher than the one asked for.
    pub fn precision(&self) -> Precision {
        match self.runtime.precision() {
            qat_runtime::Precision::F32 => Precision::F32,
            qat_runtime::Precision::Tf32 => Precision::Tf32,
            qat_runtime::Precision::Bf16 => Precision::Bf16,
        }
    }

    /// Refuses ranks whose devices would round differently, as their copies of the weights would drift apart.
    pub(crate) fn ensure_same_kind(&self, ranks: &Group) -> anyhow::Result<()> {
        let kind = self.runtime.name().split([' ', ':']).next().unwrap_or_default();
        let kinds = ranks.gather("compares its device", kind.to_owned())?;
        if let Some(rank) = kinds.iter().position(|own| *own != kinds[0]) {
            bail!(
                "the device is {} on rank 0, but {} on rank {rank}; name one kind with --device",
                kinds[0],
                kinds[rank]
            );
        }
        Ok(())
    }

    /// What the user should know, such as why [`DeviceKind::Auto`] passed over a GPU that is there.
    pub fn notices(&self) -> &[String] {
        &self.notices
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.runtime.name();
        match (self.runtime.thread_count(), self.precision()) {
            (Some(threads), precision) => {
                let rounding = if precision == Precision::Bf16 { ", bf16 gradients" } else { "" };
                write!(f, "{name}{rounding}, {threads} thread{}", if threads == 1 { "" } else { "s" })
            }
            (None, Precision::F32) => write!(f, "{name}, f32"),
            (None, Precision::Tf32) => write!(f, "{name}, tf32 gradients"),
            (None, Precision::Bf16) => write!(f, "{name}, bf16 gradients"),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self})")
    }
}
