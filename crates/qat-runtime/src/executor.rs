//! What a [`Device`](crate::device::Device) holds: an engine with its type erased, and the threads
//! that run it.

use std::any::Any;
use std::sync::Arc;

use anyhow::{Context, Result};
use burn_flex::Flex;
use qat_graph::InferenceContext;
use qat_plan::Plan;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::accelerator::Accelerator;
use crate::array::Array;
use crate::buffer::Buffer;
use crate::engine::Engine;
use crate::losses::{HostLosses, LossLog};
use crate::runnable::{Compile, Runnable};

/// An [`Engine`] with its backend erased, and the way to run it.
pub trait Executor: Send + Sync {
    /// Does `work` on the CPU's threads, or with the GPU to itself.
    fn enter(&self, work: &mut (dyn FnMut() + Send));
    /// The number of worker threads, or `None` for a GPU.
    fn thread_count(&self) -> Option<usize>;
    /// What it offers as a GPU, if it is one.
    fn accelerator(&self) -> Option<&dyn Accelerator> {
        None
    }
    /// Whether there is a kernel for a node that could also run as its body.
    fn has_optional_kernel(&self, _: &InferenceContext) -> bool {
        false
    }
    /// Makes a plan runnable on this device.
    fn compile(&self, plan: Plan) -> Result<Box<dyn Runnable>>;
    /// Moves a buffer to this device.
    fn hold(&self, buffer: Buffer) -> Result<Buffer>;
    /// Offers a buffer's memory to later runs.
    fn release(&self, buffer: Buffer);
    /// Frees the memory that is only kept for later runs.
    fn release_kept_memory(&self) {}
    /// Computes `total * weights[0] + addend * weights[1]`.
    fn weighted_sum(&self, total: Buffer, addend: Buffer, weights: [f32; 2]) -> Result<Buffer>;
    /// Waits for the runs that were started, and reports the first that met bad data.
    fn check(&self) -> Result<()>;
    /// A buffer's first value that is NaN or infinite. A device that checks its gradients in the
    /// update gives `None`.
    fn first_not_finite(&self, _: &Buffer) -> Result<Option<f32>> {
        Ok(None)
    }
    /// Why a GPU could not capture a run, if it could not.
    fn capture_failure(&self) -> Option<&str> {
        None
    }
    /// An executor on the same device with errors of its own, and a log for its losses.
    fn with_loss_log(self: Arc<Self>) -> (Arc<dyn Executor>, Box<dyn LossLog>);
}

/// An engine on the CPU, whose runs end before they return.
pub struct HostExecutor<E> {
    engine: Arc<E>,
    threads: ThreadPool,
}

impl<E> HostExecutor<E> {
    /// Starts the worker threads. `None` takes one per core.
    pub fn new(engine: E, threads: Option<usize>) -> Result<Self> {
        let pool = ThreadPoolBuilder::new()
            .num_threads(threads.unwrap_or(0))
            .build();
        let threads = pool.context("cannot start the worker threads")?;
        Ok(Self {
            engine: Arc::new(engine),
            threads,
        })
    }
}

impl<E: Compile> Executor for HostExecutor<E> {
    fn enter(&self, work: &mut (dyn FnMut() + Send)) {
        self.threads.install(work);
    }

    fn thread_count(&self) -> Option<usize> {
        Some(self.threads.current_num_threads())
    }

    fn has_optional_kernel(&self, ctx: &InferenceContext) -> bool {
        self.engine.has_optional_kernel(ctx)
    }

    fn compile(&self, plan: Plan) -> Result<Box<dyn Runnable>> {
        Arc::clone(&self.engine).compile(plan)
    }

    fn hold(&self, buffer: Buffer) -> Result<Buffer> {
        buffer.held_by(&*self.engine)
    }

    fn release(&self, buffer: Buffer) {
        if let Some(array) = buffer.into_own_array(&*self.engine) {
            self.engine.recycle(array);
        }
    }

    fn release_kept_memory(&self) {
        self.engine.release_kept_memory();
    }

    fn weighted_sum(&self, total: Buffer, addend: Buffer, weights: [f32; 2]) -> Result<Buffer> {
        weighted_sum(&*self.engine, total, addend, weights)
    }

    fn check(&self) -> Result<()> {
        Ok(())
    }

    fn first_not_finite(&self, buffer: &Buffer) -> Result<Option<f32>> {
        // burn-flex's dense floats can be read where they lie.
        if let Some(array) = buffer.own_array(&*self.engine)
            && let Some(Array::Float(tensor)) = (array as &dyn Any).downcast_ref::<Array<Flex>>()
            && let Some(values) = tensor.as_slice()
        {
            return Ok(qat_kernels_cpu::first_not_finite(values));
        }
        Ok(qat_kernels_cpu::first_not_finite(
            &buffer.to_host()?.to_f32(),
        ))
    }

    fn with_loss_log(self: Arc<Self>) -> (Arc<dyn Executor>, Box<dyn LossLog>) {
        (self, Box::new(HostLosses::default()))
    }
}

/// Computes `total * weights[0] + addend * weights[1]` with the plain operators of any engine.
pub fn weighted_sum<E: Engine>(
    engine: &E,
    total: Buffer,
    addend: Buffer,
    weights: [f32; 2],
) -> Result<Buffer> {
    let dtype = total.dtype();
    let shape = total.shape().to_vec();
    let weighted = |buffer: Buffer, weight: f32| {
        buffer
            .into_array(engine)
            .map(|array| if weight == 1.0 { array } else { array * weight })
    };
    let addend = weighted(addend, weights[1])?;
    let sum = weighted(total, weights[0])? + addend.clone();
    engine.recycle(addend);
    Ok(Buffer::new::<E>(dtype, shape, sum))
}
