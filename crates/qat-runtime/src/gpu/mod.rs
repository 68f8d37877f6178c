//! CUDA and wgpu: burn's CubeCL backend, with the kernels of `qat-kernels-gpu` for nearly every
//! step.
//!
//! Nothing here waits for the device unless it must. Bad data raises a fault there, which the host
//! reads later.

mod accelerator;
mod adapters;
mod arena;
#[cfg(feature = "cuda")]
mod cuda;
mod engine;
mod errors;
mod executor;
mod kept;
mod kernels;
mod losses;
mod program;
mod replay;
mod schedule;
mod stretches;
mod summaries;
mod tensors;
mod traffic;

use burn_backend::StreamId;
use parking_lot::ReentrantMutex;

pub use adapters::*;
pub use kept::limit_kept_memory;
pub use traffic::Traffic;

/// Does `work` on the one stream that we use, and keeps other threads off it, as they would spoil a
/// capture.
fn exclusive<T>(work: impl FnOnce() -> T) -> T {
    static LOCK: ReentrantMutex<()> = ReentrantMutex::new(());
    static STREAM: std::sync::LazyLock<StreamId> = std::sync::LazyLock::new(StreamId::allocate);
    let _lock = LOCK.lock();
    STREAM.executes(work)
}
