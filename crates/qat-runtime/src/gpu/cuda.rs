//! Our own calls to CUDA's driver. They make sure of what CubeCL takes for granted, which is a driver,
//! a context and a compiler, and let other libraries work beside it.

#![allow(
    unsafe_code,
    reason = "cudarc marks loading a library and calling it as unsafe"
)]

use std::ffi::c_void;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use cubecl::__private::Runtime;
use cubecl::cuda::CudaRuntime;
use cubecl::prelude::Client;
use cubecl::server::Handle;
use cudarc::driver::{self, CudaContext, CudaStream, DriverError};

use super::errors::explain;
use crate::accelerator::{CudaGpu, Loan};

/// The oldest driver that has all the functions that CubeCL calls, as `cuDriverGetVersion` counts.
const OLDEST_DRIVER: i32 = 12080;

/// Returns the number of NVIDIA's GPUs, which is 0 without a driver.
pub fn device_count() -> Result<usize> {
    // SAFETY: this only loads NVIDIA's driver library, which any use of CUDA does.
    if !unsafe { driver::sys::is_culib_present() } {
        return Ok(0);
    }
    match CudaContext::device_count() {
        Ok(count) => Ok(count as usize),
        Err(DriverError(driver::sys::CUresult::CUDA_ERROR_NO_DEVICE)) => Ok(0),
        Err(error) => bail!(
            "the NVIDIA driver reports {:?}; see what nvidia-smi says",
            error.0
        ),
    }
}

/// Creates the context of a GPU, and finds a compiler for it.
pub fn prepare(index: usize) -> Result<()> {
    let mut driver = 0;
    // SAFETY: the driver is loaded, as it has counted this GPU, and the pointer is valid.
    unsafe { driver::sys::cuDriverGetVersion(&mut driver) }.result()?;
    let (major, minor) = (driver / 1000, driver % 1000 / 10);
    ensure!(
        driver >= OLDEST_DRIVER,
        "the NVIDIA driver is for CUDA {major}.{minor}; update it to one for 12.8 or later"
    );
    let context = CudaContext::new(index).map_err(|error| {
        anyhow!(
            "the NVIDIA driver reports {:?}; see whether another process fills the GPU",
            error.0
        )
    })?;
    let (generation, model) = context.compute_capability()?;
    find_compiler((10 * generation + model) as u32, major, minor)?;
    // CubeCL is about to use the same context, and would otherwise have to build it again.
    std::mem::forget(context);
    Ok(())
}

/// Has CubeCL compile with an NVRTC that suits an architecture, and a driver of this version.
#[cfg(target_os = "linux")]
fn find_compiler(architecture: u32, major: i32, minor: i32) -> Result<()> {
    let compiler = qat_nvrtc::serve(qat_nvrtc::Target {
        architecture,
        driver: qat_nvrtc::Version { major, minor },
    })?;
    // CubeCL panics if it sees no toolkit, although the compiler ignores which one that is.
    if cubecl::cuda::install::cuda_path().is_none() {
        let root = compiler.root().context("CUDA's headers lie in no folder")?;
        // SAFETY: Rust's readers of the environment take the same lock. One in C on another thread
        // could race with this, once in a process, and CubeCL offers no other way.
        unsafe { std::env::set_var("CUDA_PATH", root.to_string_lossy().as_ref()) };
    }
    Ok(())
}

/// Checks that CubeCL will find a CUDA 12 toolkit.
#[cfg(not(target_os = "linux"))]
fn find_compiler(_architecture: u32, _major: i32, _minor: i32) -> Result<()> {
    // SAFETY: this only loads NVIDIA's compiler library, which any use of CUDA does.
    let has_nvrtc = unsafe { cudarc::nvrtc::sys::is_culib_present() };
    cubecl::cuda::install::cuda_path()
        .filter(|root| has_nvrtc && root.join("include/mma.h").is_file())
        .context("there is no NVRTC to compile kernels with; install a CUDA 12 toolkit, and set CUDA_PATH")?;
    Ok(())
}

/// A stream of our own, in the GPU's primary context, which CubeCL uses too.
struct SideStream(Arc<CudaStream>);

/// Opens a stream beside CubeCL's, on the GPU with this index.
pub fn open_stream(index: usize) -> Result<Box<dyn CudaGpu>> {
    let stream = CudaContext::new(index).and_then(|context| context.new_stream());
    Ok(Box::new(SideStream(stream.map_err(reported)?)))
}

fn reported(error: DriverError) -> anyhow::Error {
    anyhow!("the NVIDIA driver reports {:?}", error.0)
}

// SAFETY: cudarc destroys the stream only when its last `Arc` goes.
unsafe impl CudaGpu for SideStream {
    fn uuid(&self) -> Result<String> {
        let uuid = self.0.context().uuid().map_err(reported)?;
        Ok(uuid.bytes.map(|byte| format!("{byte:02x}")).concat())
    }

    fn nccl_files(&self) -> Vec<PathBuf> {
        #[cfg(target_os = "linux")]
        return qat_nvrtc::Places::of_this_machine().nccl_libraries();
        #[cfg(not(target_os = "linux"))]
        Vec::new()
    }

    fn enter(&self) -> Result<*mut c_void> {
        self.0.context().bind_to_thread().map_err(reported)?;
        Ok(self.0.cu_stream().cast())
    }

    fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream is alive, and the call only asks about it.
        match unsafe { driver::sys::cuStreamQuery(self.0.cu_stream()) } {
            driver::sys::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => status.result().map(|()| true).map_err(reported),
        }
    }
}

/// Buffers of CubeCL's, at their addresses.
struct LentBuffers {
    spans: Vec<(u64, usize)>,
    /// CubeCL's own guards, whose type it does not export.
    _resources: Box<dyn Send>,
}

// SAFETY: CubeCL neither frees nor moves a buffer while its resource is held, and each span is what
// that resource covers.
unsafe impl Loan for LentBuffers {
    fn spans(&self) -> Vec<(u64, usize)> {
        self.spans.clone()
    }
}

/// Finds the addresses of these buffers of floats, and keeps them there.
pub fn lend(client: &Client, buffers: &[Handle]) -> Result<Box<dyn Loan>> {
    let mut spans = Vec::new();
    let mut resources = Vec::new();
    for buffer in buffers {
        let held = client
            .get_resource::<<CudaRuntime as Runtime>::Server>(buffer.clone())
            .map_err(|error| explain(&error))?;
        let bytes = buffer.size_in_used().min(held.resource().size);
        spans.push((held.resource().ptr, bytes as usize / 4));
        resources.push(held);
    }
    Ok(Box::new(LentBuffers {
        spans,
        _resources: Box::new(resources),
    }))
}
