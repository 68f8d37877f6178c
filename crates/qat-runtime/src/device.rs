//! Where graphs run: an engine and its threads.

use std::sync::Arc;

use anyhow::{Context, Result};
use burn_flex::{Flex, FlexDevice};
use qat_plan::Plan;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::Buffer;
use crate::cpu::Cpu;
use crate::kernel::{Engine, Plain};
use crate::program::{Program, Runnable};

/// Clones share the threads and the memory.
#[derive(Clone)]
pub struct Device {
    name: String,
    engine: Arc<dyn AnyEngine>,
    threads: Arc<ThreadPool>,
}

impl Device {
    /// burn-flex with our own kernels. `None` takes one thread per core.
    pub fn cpu(threads: Option<usize>) -> Result<Self> {
        Self::new(format!("cpu ({})", qat_kernels_cpu::instruction_set()), Cpu::default(), threads)
    }

    /// burn-flex alone: the reference that our CPU kernels are tested against.
    pub fn reference(threads: Option<usize>) -> Result<Self> {
        Self::new("burn-flex".into(), Plain::<Flex>(FlexDevice), threads)
    }

    #[cfg(feature = "ndarray")]
    #[allow(deprecated, reason = "it is an independent second opinion, never the default")]
    pub fn ndarray(threads: Option<usize>) -> Result<Self> {
        Self::new("burn-ndarray".into(), Plain::<burn_ndarray::NdArray>(Default::default()), threads)
    }

    fn new(name: String, engine: impl Engine, threads: Option<usize>) -> Result<Self> {
        let pool = ThreadPoolBuilder::new().num_threads(threads.unwrap_or(0)).build();
        Ok(Self { name, engine: Arc::new(engine), threads: Arc::new(pool.context("cannot start the worker threads")?) })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn thread_count(&self) -> usize {
        self.threads.current_num_threads()
    }

    /// Moves a buffer here, so that runs need not copy it.
    pub fn hold(&self, buffer: Buffer) -> Result<Buffer> {
        self.engine.hold(buffer)
    }

    /// Lets later runs reuse the memory of a buffer that is no longer needed.
    pub fn release(&self, buffer: Buffer) {
        self.engine.release(buffer);
    }

    /// Of two float buffers of one shape.
    pub fn weighted_sum(&self, total: Buffer, addend: Buffer, weights: [f32; 2]) -> Result<Buffer> {
        self.install(|| self.engine.weighted_sum(total, addend, weights))
    }

    /// Does `work` on the device's threads. Runs inside it start at once, without waking a thread each.
    pub fn install<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.threads.install(work)
    }

    pub(crate) fn compile(&self, plan: Plan) -> Result<Box<dyn Runnable>> {
        Arc::clone(&self.engine).compile(plan)
    }
}

/// An [`Engine`] with its backend erased.
trait AnyEngine: Send + Sync {
    fn compile(self: Arc<Self>, plan: Plan) -> Result<Box<dyn Runnable>>;
    fn hold(&self, buffer: Buffer) -> Result<Buffer>;
    fn release(&self, buffer: Buffer);
    fn weighted_sum(&self, total: Buffer, addend: Buffer, weights: [f32; 2]) -> Result<Buffer>;
}

impl<E: Engine> AnyEngine for E {
    fn compile(self: Arc<Self>, plan: Plan) -> Result<Box<dyn Runnable>> {
        Ok(Box::new(Program::new(self, plan)?))
    }

    fn hold(&self, buffer: Buffer) -> Result<Buffer> {
        Ok(Buffer::new(buffer.dtype(), buffer.shape().to_vec(), buffer.into_array::<E::Backend>(self.device())?))
    }

    fn release(&self, buffer: Buffer) {
        if let Ok(array) = buffer.into_array(self.device()) {
            self.recycle(array);
        }
    }

    fn weighted_sum(&self, total: Buffer, addend: Buffer, weights: [f32; 2]) -> Result<Buffer> {
        let (dtype, shape) = (total.dtype(), total.shape().to_vec());
        let weighted = |buffer: Buffer, weight: f32| {
            buffer
                .into_array::<E::Backend>(self.device())
                .map(|array| if weight == 1.0 { array } else { array * weight })
        };
        let addend = weighted(addend, weights[1])?;
        let sum = weighted(total, weights[0])? + addend.clone();
        self.recycle(addend);
        Ok(Buffer::new(dtype, shape, sum))
    }
}
