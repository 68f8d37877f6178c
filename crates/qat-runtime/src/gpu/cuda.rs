//! Makes sure of what CubeCL takes for granted on CUDA: a driver, a context and a compiler.

#![allow(
    unsafe_code,
    reason = "cudarc marks loading a library and calling it as unsafe"
)]

use anyhow::{Context, Result, anyhow, bail, ensure};
use cudarc::driver::{self, CudaContext, DriverError};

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
