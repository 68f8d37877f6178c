//! Which devices this build and this machine have, and why the others are missing.

use anyhow::{Context, Result, bail};
use qat_ranks::{Group, Neighbours};
use qat_runtime::{Device, Precision};
use serde::Serialize;

/// One line of [`devices`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Its name, as [`DeviceKind`](crate::DeviceKind) parses it.
    pub id: String,
    /// Whether it can be opened.
    pub available: bool,
    /// Whether [`DeviceKind::Auto`](crate::DeviceKind::Auto) takes it.
    pub default: bool,
    /// What it is, or why it cannot be opened and what to do.
    pub description: String,
}

/// Lists the devices: it tries each CUDA device, wgpu and the CPU, in that order.
pub fn devices() -> Vec<DeviceInfo> {
    let best = open_best(None, Group::alone().neighbours(), &mut Vec::new());
    // A device's name is its id, and then its description in parentheses.
    let default_id = best.as_ref().map_or("cpu", Device::name).split(' ').next();
    let info = |id: String, opened: Result<Device>| {
        let text = match &opened {
            Ok(device) => device.name().trim_start_matches(&id).trim_start().into(),
            Err(error) => error
                .chain()
                .skip(1)
                .map(ToString::to_string)
                .collect::<Vec<_>>()
                .join(": "),
        };
        let description = text
            .strip_prefix('(')
            .and_then(|rest| rest.strip_suffix(')'))
            .unwrap_or(&text)
            .into();
        DeviceInfo {
            available: opened.is_ok(),
            default: opened.is_ok() && default_id == Some(&id),
            id,
            description,
        }
    };
    // With no CUDA device, one line says why.
    let cuda_lines = cuda_count().unwrap_or(0).max(1);
    let mut all: Vec<_> = (0..cuda_lines)
        .map(|index| info(format!("cuda:{index}"), open_cuda(index, None)))
        .collect();
    all.push(info("wgpu".into(), open_wgpu(None)));
    all.push(info("cpu".into(), Device::cpu(Some(1))));
    all
}

/// Opens the best GPU, if any opens. `notices` gets what kept a better one from opening.
pub fn open_best(
    precision: Option<Precision>,
    neighbours: Neighbours,
    notices: &mut Vec<String>,
) -> Option<Device> {
    if cfg!(feature = "cuda") && !matches!(cuda_count(), Ok(0)) {
        match open_cuda(local_cuda(neighbours), precision) {
            Ok(device) => return Some(device),
            Err(error) => notices.push(format!("{error:#}")),
        }
    }
    #[cfg(feature = "wgpu")]
    if let Some(adapter) = qat_runtime::gpu::wgpu_adapter().filter(|adapter| !adapter.is_software) {
        match adapter.open(precision) {
            Ok(device) => return Some(device),
            Err(error) => notices.push(format!("cannot use the device wgpu: {error:#}")),
        }
    }
    None
}

/// Returns the index of this rank's GPU. A launcher may show each rank only its own GPU, and ranks
/// may outnumber the GPUs.
pub fn local_cuda(neighbours: Neighbours) -> usize {
    neighbours.local_rank % cuda_count().unwrap_or(0).max(1)
}

/// Returns this rank's number of threads, or `None` if it has its cores to itself.
pub fn share_of_cores(neighbours: Neighbours) -> Option<usize> {
    let ranks = Some(neighbours.on_same_cores).filter(|&ranks| ranks > 1)?;
    Some((std::thread::available_parallelism().map_or(1, usize::from) / ranks).max(1))
}

/// Opens the NVIDIA GPU of this index.
pub fn open_cuda(index: usize, precision: Option<Precision>) -> Result<Device> {
    cuda(index, precision).with_context(|| format!("cannot use the device cuda:{index}"))
}

/// Opens wgpu's best adapter.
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
        [] => bail!(
            "there is no NVIDIA GPU with a driver; see what nvidia-smi says, or use the device cpu"
        ),
        all if index >= all.len() => bail!(
            "the last NVIDIA GPU is cuda:{}; `qat devices` lists them",
            all.len() - 1
        ),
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
            bail!(
                "there is no adapter; install your GPU's Vulkan, Metal or DirectX 12 driver, or \
                 use the device cpu"
            )
        }
    }
}

#[cfg(not(feature = "wgpu"))]
fn wgpu(_: Option<Precision>) -> Result<Device> {
    bail!("this build has no wgpu support; build with --features wgpu, or use the device cpu")
}
