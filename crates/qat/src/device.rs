//! Where and how precisely to compute.

use std::fmt;
use std::str::FromStr;

use anyhow::{bail, ensure};
use clap::Args;
use qat_base::ErrorKind;
use qat_base::options::{at_least_one, one_of};
use qat_ranks::Group;
use serde::Serialize;

use crate::discovery::{local_cuda, open_best, open_cuda, open_wgpu, share_of_cores};
use crate::error::{Error, Result, public};

/// More threads than any machine has cores would only exhaust the system.
const MAX_THREADS: usize = 1024;

/// A kind of device. It parses from `auto`, `cpu`, `cuda`, `cuda:N`, `wgpu` or `ndarray`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceKind {
    /// The first of these that the build and the machine have: [`Self::LocalCuda`], a hardware
    /// adapter of wgpu, the CPU.
    #[default]
    Auto,
    /// The CPU, with SIMD kernels chosen at run time.
    Cpu,
    /// The NVIDIA GPU of this index. It needs the feature `cuda`.
    Cuda(usize),
    /// What `cuda` parses to: the first NVIDIA GPU, or among several [ranks](crate::Ranks) that of
    /// the local rank.
    LocalCuda,
    /// wgpu's best adapter, even one that only emulates a GPU. It needs the feature `wgpu`.
    Wgpu,
    /// burn's `ndarray` backend, if built with that feature. It is slow, and serves as a second
    /// opinion.
    NdArray,
}

impl FromStr for DeviceKind {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        public(ErrorKind::InvalidOption, || {
            match (text, text.strip_prefix("cuda:").map(str::parse)) {
                ("auto", _) => Ok(Self::Auto),
                ("cpu", _) => Ok(Self::Cpu),
                ("cuda", _) => Ok(Self::LocalCuda),
                (_, Some(Ok(index))) => Ok(Self::Cuda(index)),
                ("wgpu", _) => Ok(Self::Wgpu),
                ("ndarray", _) => Ok(Self::NdArray),
                _ => bail!("'{text}' is not a device; use auto, cpu, cuda, cuda:N or wgpu"),
            }
        })
    }
}

/// What the matrix products and convolutions of the backward pass may round their operands to. The
/// forward pass, all sums and the weights are always float32, and a device that lacks a format
/// computes in float32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Precision {
    /// float32 or exact integer arithmetic, in any order.
    F32,
    /// NVIDIA's TensorFloat-32.
    Tf32,
    /// bfloat16.
    Bf16,
    /// 16-bit integers with a scale for every 256, where the other operand is quantized. The sums
    /// are exact. Only x86 CPUs have it.
    Int16,
}

impl Precision {
    const ALL: [Self; 4] = [Self::F32, Self::Int16, Self::Tf32, Self::Bf16];
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// The options of a [`Device`].
#[derive(Clone, Debug, Default, Args)]
#[command(next_help_heading = "Device")]
#[non_exhaustive]
pub struct DeviceOptions {
    /// Which device: auto, which is the default, cpu, cuda, cuda:N or wgpu. `qat devices` lists
    /// them.
    #[arg(
        id = "device",
        long,
        value_name = "DEVICE",
        env = "QAT_DEVICE",
        required = false
    )]
    pub kind: DeviceKind,
    /// The number of CPU threads. By default one per core, divided among the ranks that share them.
    #[arg(long, value_name = "N", value_parser = at_least_one::<usize>())]
    pub threads: Option<usize>,
    /// The precision of the gradients' matrix products. By default int16 on a CPU and tf32 on a
    /// GPU, where those have it, and otherwise f32.
    #[arg(long, value_parser = one_of(&Precision::ALL))]
    pub precision: Option<Precision>,
    /// Opens the device as for a single process, and does not start MPI. It is for work that
    /// [ranks](crate::Ranks) do not share.
    #[arg(skip)]
    pub alone: bool,
}

/// An open device, with its threads and memory. Clones share them.
///
/// ```
/// let mut options = qat::DeviceOptions::default();
/// options.kind = qat::DeviceKind::Cpu;
/// options.threads = Some(1);
/// assert!(qat::Device::new(&options)?.to_string().ends_with("1 thread"));
/// # Ok::<(), qat::Error>(())
/// ```
#[derive(Clone)]
pub struct Device {
    pub(crate) runtime: qat_runtime::Device,
    notices: Vec<String>,
}

impl Device {
    /// Opens the device that [`DeviceOptions::default`] gives.
    pub fn auto() -> Result<Self> {
        Self::new(&DeviceOptions::default())
    }

    /// Opens a device. One that is absent is an error, never a silent fallback.
    pub fn new(options: &DeviceOptions) -> Result<Self> {
        public(ErrorKind::Device, || {
            let threads = options.threads.unwrap_or(1);
            ensure!(
                (1..=MAX_THREADS).contains(&threads),
                ErrorKind::InvalidOption.error(format!(
                    "cannot use {threads} threads; choose 1 to {MAX_THREADS}"
                ))
            );
            let precision = options.precision.map(|precision| match precision {
                Precision::F32 => qat_runtime::Precision::F32,
                Precision::Int16 => qat_runtime::Precision::Int16,
                Precision::Tf32 => qat_runtime::Precision::Tf32,
                Precision::Bf16 => qat_runtime::Precision::Bf16,
            });
            // Ranks that cannot reach each other are refused only when they would train.
            let ranks = if options.alone {
                Group::alone()
            } else {
                Group::world().unwrap_or(Group::alone())
            };
            let neighbours = ranks.neighbours();
            let threads = options.threads.or_else(|| share_of_cores(neighbours));
            let mut notices = Vec::new();
            let cpu = || {
                qat_runtime::Device::cpu_with(
                    threads,
                    precision.unwrap_or(qat_runtime::Precision::Int16),
                    None,
                )
            };
            let runtime = match options.kind {
                DeviceKind::Auto => {
                    open_best(precision, neighbours, &mut notices).map_or_else(cpu, Ok)?
                }
                DeviceKind::Cpu => cpu()?,
                DeviceKind::Cuda(index) => open_cuda(index, precision)?,
                DeviceKind::LocalCuda => open_cuda(local_cuda(neighbours), precision)?,
                DeviceKind::Wgpu => open_wgpu(precision)?,
                #[cfg(feature = "ndarray")]
                DeviceKind::NdArray => qat_runtime::Device::ndarray(threads)?,
                #[cfg(not(feature = "ndarray"))]
                DeviceKind::NdArray => {
                    bail!("this build has no ndarray backend; build with --features ndarray")
                }
            };
            if precision.is_some_and(|asked| asked != runtime.precision()) {
                notices.push(
                    "this device has no instructions for that precision, and computes in f32"
                        .into(),
                );
            }
            Ok(Self { runtime, notices })
        })
    }

    /// Returns the precision in use, which can be higher than the one asked for.
    pub fn precision(&self) -> Precision {
        match self.runtime.precision() {
            qat_runtime::Precision::F32 => Precision::F32,
            qat_runtime::Precision::Int16 => Precision::Int16,
            qat_runtime::Precision::Tf32 => Precision::Tf32,
            qat_runtime::Precision::Bf16 => Precision::Bf16,
        }
    }

    /// Returns what the user should know, such as why [`DeviceKind::Auto`] passed over a GPU that
    /// is there.
    pub fn notices(&self) -> &[String] {
        &self.notices
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.runtime.name();
        match (self.runtime.thread_count(), self.precision()) {
            (Some(threads), precision) => {
                let rounding = if precision == Precision::Bf16 {
                    ", bf16 gradients"
                } else {
                    ""
                };
                write!(
                    f,
                    "{name}{rounding}, {threads} thread{}",
                    if threads == 1 { "" } else { "s" }
                )
            }
            (None, Precision::F32) => write!(f, "{name}, f32"),
            (None, precision) => write!(f, "{name}, {precision} gradients"),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self})")
    }
}
