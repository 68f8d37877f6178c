//! Where graphs run.

use std::any::Any;
use std::sync::Arc;

use anyhow::{Context, Result};
use burn_flex::{Flex, FlexDevice};
use qat_plan::Plan;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::Buffer;
use crate::array::Array;
use crate::check::Check;
use crate::cpu::{Cpu, Profiler};
use crate::kernel::{Engine, Plain};
use crate::losses::{HostLosses, LossLog};
use crate::program::Runnable;

/// What the products of the backward pass may round their operands to. The forward pass is always float32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    F32,
    Tf32,
    Bf16,
}

/// Clones share the threads and the memory.
#[derive(Clone)]
pub struct Device {
    name: String,
    precision: Precision,
    pub(crate) executor: Arc<dyn Executor>,
}

impl Device {
    /// Our own kernels, and burn-flex for the rest. `None` takes one thread per core.
    pub fn cpu(threads: Option<usize>) -> Result<Self> {
        Self::cpu_with(threads, Precision::F32, None)
    }

    /// A precision that the CPU has no instructions for gives float32.
    pub fn cpu_with(threads: Option<usize>, precision: Precision, profiler: Option<Arc<Profiler>>) -> Result<Self> {
        let precision =
            if precision == Precision::Bf16 && qat_kernels_cpu::has_bf16() { precision } else { Precision::F32 };
        let engine = Cpu::new(precision == Precision::Bf16, profiler);
        Ok(Self {
            precision,
            ..Self::on_host(format!("cpu ({})", qat_kernels_cpu::instruction_set()), engine, threads)?
        })
    }

    /// burn-flex alone: the reference that our kernels are tested against.
    pub fn reference(threads: Option<usize>) -> Result<Self> {
        Self::on_host("burn-flex".into(), Plain::<Flex>(FlexDevice), threads)
    }

    #[cfg(feature = "ndarray")]
    #[allow(deprecated, reason = "it is an independent second opinion, never the default")]
    pub fn ndarray(threads: Option<usize>) -> Result<Self> {
        Self::on_host("burn-ndarray".into(), Plain::<burn_ndarray::NdArray>(Default::default()), threads)
    }

    fn on_host(name: String, engine: impl Engine, threads: Option<usize>) -> Result<Self> {
        let pool = ThreadPoolBuilder::new().num_threads(threads.unwrap_or(0)).build();
        let threads = pool.context("cannot start the worker threads")?;
        Ok(Self::new(name, Precision::F32, Host { engine: Arc::new(engine), threads }))
    }

    pub(crate) fn new(name: String, precision: Precision, executor: impl Executor + 'static) -> Self {
        Self { name, precision, executor: Arc::new(executor) }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn precision(&self) -> Precision {
        self.precision
    }

    /// `None` for a GPU.
    pub fn thread_count(&self) -> Option<usize> {
        self.executor.thread_count()
    }

    /// Moves a buffer here, so that runs need not copy it.
    pub fn hold(&self, buffer: Buffer) -> Result<Buffer> {
        self.executor.hold(buffer)
    }

    /// Lets later runs reuse the memory of a buffer that is no longer needed.
    pub fn release(&self, buffer: Buffer) {
        self.executor.release(buffer);
    }

    /// Of two float buffers of one shape.
    pub fn weighted_sum(&self, total: Buffer, addend: Buffer, weights: [f32; 2]) -> Result<Buffer> {
        self.install(|| self.executor.weighted_sum(total, addend, weights))
    }

    /// Refuses a gradient that is not finite. A GPU does that in the update itself, and [`Device::check`] tells of it.
    pub fn check_gradient(&self, parameter: &str, gradient: &Buffer) -> Result<()> {
        let bad = self.executor.first_not_finite(gradient)?;
        bad.map_or(Ok(()), |bad| Err(Check::Gradient(vec![parameter.into()]).error([0, bad.to_bits().into()])))
    }

    /// Does `work` on the CPU's threads, or with the GPU to itself. Runs inside it start at once.
    pub fn install<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let (mut work, mut result) = (Some(work), None);
        self.executor.enter(&mut || result = work.take().map(|work| work()));
        result.expect("the executor has done the work")
    }

    /// Reports what went wrong in the runs that were only [started](crate::Session::start). Call it in the same
    /// [`Device::install`], or on a device from [`Device::with_loss_log`], where nobody else can take the error.
    pub fn check(&self) -> Result<()> {
        self.install(|| self.executor.check())
    }

    /// The same device with errors of its own, and a log for the losses of the runs on it.
    pub fn with_loss_log(&self) -> (Self, Box<dyn LossLog>) {
        let (executor, log) = self.install(|| Arc::clone(&self.executor).with_loss_log());
        (Self { executor, ..self.clone() }, log)
    }
}

/// An [`Engine`] with its backend erased, and the way to run it.
pub(crate) trait Executor: Send + Sync {
    fn enter(&self, work: &mut (dyn FnMut() + Send));
    fn thread_count(&self) -> Option<usize>;
    fn compile(&self, plan: Plan) -> Result<Box<dyn Runnable>>;
    fn hold(&self, buffer: Buffer) -> Result<Buffer>;
    fn release(&self, buffer: Buffer);
    fn weighted_sum(&self, total: Buffer, addend: Buffer, weights: [f32; 2]) -> Result<Buffer>;
    fn check(&self) -> Result<()>;
    fn first_not_finite(&self, _: &Buffer) -> Result<Option<f32>> {
        Ok(None)
    }
    fn with_loss_log(self: Arc<Self>) -> (Arc<dyn Executor>, Box<dyn LossLog>);
}

/// An engine on the CPU, whose runs end before they return.
struct Host<E> {
    engine: Arc<E>,
    threads: ThreadPool,
}

impl<E: Engine> Executor for Host<E> {
    fn enter(&self, work: &mut (dyn FnMut() + Send)) {
        self.threads.install(work);
    }

    fn thread_count(&self) -> Option<usize> {
        Some(self.threads.current_num_threads())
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

    fn weighted_sum(&self, total: Buffer, addend: Buffer, weights: [f32; 2]) -> Result<Buffer> {
        weighted_sum(&*self.engine, total, addend, weights)
    }

    fn check(&self) -> Result<()> {
        Ok(())
    }

    fn first_not_finite(&self, buffer: &Buffer) -> Result<Option<f32>> {
        let array = buffer.own_array(&*self.engine).and_then(|array| (array as &dyn Any).downcast_ref::<Array<Flex>>());
        Ok(match array.and_then(|array| if let Array::Float(tensor) = array { tensor.as_slice() } else { None }) {
            Some(values) => qat_kernels_cpu::first_not_finite(values),
            None => qat_kernels_cpu::first_not_finite(&buffer.to_host()?.to_f32()),
        })
    }

    fn with_loss_log(self: Arc<Self>) -> (Arc<dyn Executor>, Box<dyn LossLog>) {
        (self, Box::new(HostLosses::default()))
    }
}

pub(crate) fn weighted_sum<E: Engine>(engine: &E, total: Buffer, addend: Buffer, weights: [f32; 2]) -> Result<Buffer> {
    let (dtype, shape) = (total.dtype(), total.shape().to_vec());
    let weighted = |buffer: Buffer, weight: f32| {
        buffer.into_array(engine).map(|array| if weight == 1.0 { array } else { array * weight })
    };
    let addend = weighted(addend, weights[1])?;
    let sum = weighted(total, weights[0])? + addend.clone();
    engine.recycle(addend);
    Ok(Buffer::new::<E>(dtype, shape, sum))
}
