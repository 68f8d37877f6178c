//! Which devices this build and this machine have, and why the others are missing.

use anyhow::{Context, Result, bail};
use qat_ranks::{Group, Neighbours};
use qat_runtime::{Device, Precision};
use serde::Serialize;

/// One line of [`devices`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// As [`DeviceKind`](crate::DeviceKind) parses it.
    pub id: String,
    /// Whether it can be opened.
    pub available: bool,
    /// Whether [`DeviceKind::Auto`](crate::DeviceKind::Auto) takes it.
    pub default: bool,
    /// What it is, or why it cannot be opened and what to do.
    pub description: String,
}

/// Tries each CUDA device, wgpu and the CPU, in that order.
pub fn devices() -> Vec<DeviceInfo> {
    let best = open_best(None, Group::alone().neighbours(), &mut Vec::new());
    let cuda = (0..cuda_count().unwrap_or(0).max(1)).map(|index| (format!("cuda:{index}"), open_cuda(index, None)));
    let describe = |(id, opened): (String, Result<Device>)| {
        let default = opened.is_ok() && best.as_ref().map_or("cpu", Device::name).split(' ').next() == Some(&id);
        let description = match &opened {
            Ok(device) => device.name().trim_start_matches(&id).trim_start().into(),
            Err(error) => error.chain().skip(1).map(ToString::to_string).collect::<Vec<_>>().join(": "),
        };
        let description =
            description.strip_prefix('(').and_then(|rest| rest.strip_suffix(')')).unwrap_or(&description).into();
        DeviceInfo { id, available: opened.is_ok(), default, description }
    };
    cuda.chain([("wgpu".into(), open_wgpu(None)), ("cpu".into(), Device::cpu(Some(1)))]).map(describe).collect()
}

/// The best GPU, if any opens. `notices` gets what kept a better one that is there from opening.
pub fn open_best(precision: Option<Precision>, neighbours: Neighbours, notices: &mut Vec<String>) -> Option<Device> {
    let mut note = |opened: Result<Device>| opened.map_err(|error| notices.push(format!("{error:#}"))).ok();
    let has_cuda = cfg!(feature = "cuda") && !matches!(cuda_count(), Ok(0));
    let cuda = has_cuda.then(|| note(open_cuda(local_cuda(neighbours), precision))).flatten();
    #[cfg(feature = "wgpu")]
    let cuda = cuda.or_else(|| {
        let adapter = qat_runtime::gpu::wgpu_adapter().filter(|adapter| !adapter.is_software)?;
        note(adapter.open(precision).context("cannot use the device wgpu"))
    });
    cuda
}

/// A launcher may show each rank only its own GPU, and ranks may outnumber the GPUs.
pub fn local_cuda(neighbours: Neighbours) -> usize {
    neighbours.local_rank % cuda_count().unwrap_or(0).max(1)
}

/// `None` for a process that has its cores to itself.
pub fn share_of_cores(neighbours: Neighbours) -> Option<usize> {
    let ranks = Some(neighbours.on_same_cores).filter(|&ranks| ranks > 1)?;
    Some((std::thread::available_parallelism().map_or(1, usize::from) / ranks).max(1))
}

pub fn open_cuda(index: usize, precision: Option<Precision>) -> Result<Device> {
    cuda(index, precision).with_context(|| format!("cannot use the device cuda:{index}"))
}

pub fn open_wgpu(precision: Option<Precision>) -> Result<Device> {
    wgpu(precision).context("cannot use the device wgpu")
}

#[cfg(feature = "cuda")]
fn cuda_count() -> Result<usize> {
    Ok(qat_runtime::gpu::cuda_adapters()?.len())
}

#[cfg(feature = "cuda")]
fn cuda(index: usize, precision: Option<Precision>) -> Result<Device> {
    match qat_runtime::gpu::cuda_adapters()?.as_slice() {
        [] => bail!("there is no NVIDIA GPU with a driver; see what nvidia-smi says, or use the device cpu"),
        all if index >= all.len() => bail!("the last NVIDIA GPU is cuda:{}; `qat devices` lists them", all.len() - 1),
        all => all[index].open(precision),
    }
}

#[cfg(not(feature = "cuda"))]
fn cuda_count() -> Result<usize> {
    Ok(0)
}

#[cfg(not(feature = "cuda"))]
fn cuda(_: usize, _: Option<Precision>) -> Result<Device> {
    bail!("this build has no CUDA support; build with --features cuda, or use the device cpu")
}

#[cfg(feature = "wgpu")]
fn wgpu(precision: Option<Precision>) -> Result<Device> {
    match qat_runtime::gpu::wgpu_adapter() {
        Some(adapter) => adapter.open(precision),
        None => {
            bail!("there is no adapter; install your GPU's Vulkan, Metal or DirectX 12 driver, or use the device cpu")
        }
    }
}

#[cfg(not(feature = "wgpu"))]
fn wgpu(_: Option<Precision>) -> Result<Device> {
    bail!("this build has no wgpu support; build with --features wgpu, or use the device cpu")
}
