//! Where and how precisely to compute.

use std::fmt;
use std::str::FromStr;

use anyhow::{bail, ensure};

use crate::error::public;
use crate::{Error, Result};

/// More threads than any machine has cores would only exhaust the system.
const MAX_THREADS: usize = 1024;

/// A kind of device. It parses from `auto`, `cpu`, `cuda`, `cuda:N`, `wgpu` or `ndarray`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceKind {
    /// The best device that this build and this machine have.
    #[default]
    Auto,
    /// The CPU, with SIMD kernels chosen at run time.
    Cpu,
    /// The NVIDIA GPU of this index. This version has no GPU support, and refuses it.
    Cuda(usize),
    /// A GPU through wgpu. This version has no GPU support, and refuses it.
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
            ("cuda", _) => Ok(Self::Cuda(0)),
            (_, Some(Ok(index))) => Ok(Self::Cuda(index)),
            ("wgpu", _) => Ok(Self::Wgpu),
            ("ndarray", _) => Ok(Self::NdArray),
            _ => bail!("'{text}' is not a device; use auto, cpu, cuda, cuda:N or wgpu"),
        })
    }
}

/// The least precision that matrix products may have. A device that lacks a format computes in float32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// float32 or exact integer arithmetic, in any order.
    F32,
    /// NVIDIA's TensorFloat-32.
    Tf32,
    /// bfloat16, with float32 master weights.
    Bf16,
}

/// The settings of a [`Device`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DeviceOptions {
    /// Which device.
    pub kind: DeviceKind,
    /// The number of CPU threads. `None` takes one per core.
    pub threads: Option<usize>,
    /// `None` takes the device's default, which is float32 on a CPU.
    pub precision: Option<Precision>,
}

/// An open device, with its threads and memory. Clones share them.
///
/// ```
/// let mut options = qat::DeviceOptions::default();
/// options.threads = Some(1);
/// assert!(qat::Device::new(&options)?.to_string().ends_with("1 thread"));
/// # Ok::<(), qat::Error>(())
/// ```
#[derive(Clone)]
pub struct Device(pub(crate) qat_runtime::Device);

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
            Ok(Self(match options.kind {
                DeviceKind::Auto | DeviceKind::Cpu => qat_runtime::Device::cpu(options.threads)?,
                DeviceKind::Cuda(_) => bail!("this build has no CUDA support; use the device cpu"),
                DeviceKind::Wgpu => bail!("this build has no wgpu support; use the device cpu"),
                #[cfg(feature = "ndarray")]
                DeviceKind::NdArray => qat_runtime::Device::ndarray(options.threads)?,
                #[cfg(not(feature = "ndarray"))]
                DeviceKind::NdArray => bail!("this build has no ndarray backend; build with --features ndarray"),
            }))
        })
    }

    /// The precision in use, which can be higher than the one asked for.
    pub fn precision(&self) -> Precision {
        Precision::F32
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let threads = self.0.thread_count();
        write!(f, "{}, {threads} thread{}", self.0.name(), if threads == 1 { "" } else { "s" })
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self})")
    }
}
