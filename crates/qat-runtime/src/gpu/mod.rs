//! CUDA and wgpu: burn's CubeCL backend, with the kernels of `qat-kernels-gpu` for nearly every step.
//!
//! Nothing here waits for the device unless it must. Bad data raises a fault there, which the host reads later.

mod adapters;
mod arena;
mod engine;
mod errors;
mod kernels;
mod losses;
mod replay;
mod tensors;
mod traffic;

use std::sync::Arc;

use anyhow::Result;
use burn_backend::StreamId;
use parking_lot::ReentrantMutex;
use qat_plan::Plan;

use crate::device::{Executor, weighted_sum};
use crate::program::{Program, Runnable};
use crate::{Buffer, LossLog};
pub use adapters::*;
use engine::GpuEngine;
pub use traffic::Traffic;

/// Does `work` on the one stream that we use, and keeps other threads off it, as they would spoil a capture.
fn exclusive<T>(work: impl FnOnce() -> T) -> T {
    static LOCK: ReentrantMutex<()> = ReentrantMutex::new(());
    static STREAM: std::sync::LazyLock<StreamId> = std::sync::LazyLock::new(StreamId::allocate);
    let _lock = LOCK.lock();
    STREAM.executes(work)
}

impl Executor for GpuEngine {
    fn enter(&self, work: &mut (dyn FnMut() + Send)) {
        exclusive(work);
    }

    fn thread_count(&self) -> Option<usize> {
        None
    }

    fn compile(&self, plan: Plan) -> Result<Box<dyn Runnable>> {
        exclusive(|| Ok(Box::new(replay::Replayer::new(Program::new(Arc::new(self.clone()), plan)?)) as _))
    }

    fn hold(&self, buffer: Buffer) -> Result<Buffer> {
        exclusive(|| buffer.held_by(self))
    }

    fn release(&self, _: Buffer) {}

    fn weighted_sum(&self, total: Buffer, addend: Buffer, weights: [f32; 2]) -> Result<Buffer> {
        weighted_sum(self, total, addend, weights)
    }

    fn check(&self) -> Result<()> {
        self.check_faults()
    }

    fn with_loss_log(self: Arc<Self>) -> (Arc<dyn Executor>, Box<dyn LossLog>) {
        let engine = self.with_own_status();
        (Arc::new(engine.clone()), Box::new(losses::DeviceLosses::new(engine)))
    }
}
