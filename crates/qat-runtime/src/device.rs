//! The devices that graphs run on.

use std::sync::Arc;

use anyhow::Result;
use burn_flex::{Flex, FlexDevice};

use crate::accelerator::Accelerator;
use crate::buffer::Buffer;
use crate::check::Check;
use crate::cpu::{Cpu, Profiler};
use crate::executor::{Executor, HostExecutor};
use crate::losses::LossLog;
use crate::plain::PlainEngine;
use crate::runnable::Compile;

/// The format that the matrix products and convolutions of the backward pass may round their
/// operands to. The forward pass is always float32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// Float32, so nothing is rounded.
    F32,
    /// 16-bit integers with scales, for a gradient that is multiplied by levels. Only CPUs have it.
    Int16,
    /// TensorFloat-32, which has 10 bits of mantissa. Only NVIDIA's tensor cores have it.
    Tf32,
    /// Bfloat16, which has 7 bits of mantissa.
    Bf16,
}

/// A CPU or a GPU that runs graphs. Clones share the threads and the memory.
#[derive(Clone)]
pub struct Device {
    name: String,
    precision: Precision,
    pub(crate) executor: Arc<dyn Executor>,
}

impl Device {
    /// The CPU, with our own kernels and burn-flex for the rest. `None` takes one thread per core.
    pub fn cpu(threads: Option<usize>) -> Result<Self> {
        Self::cpu_with(threads, Precision::F32, None)
    }

    /// Like [`Device::cpu`], with a precision for the backward pass, and a profiler that times each
    /// step. A precision that the CPU has no instructions for gives float32.
    pub fn cpu_with(
        threads: Option<usize>,
        precision: Precision,
        profiler: Option<Arc<Profiler>>,
    ) -> Result<Self> {
        use qat_kernels_cpu::{Precision as Allowed, has_bf16, has_int16};
        let (precision, allowed) = match precision {
            Precision::Int16 if has_int16() => (precision, Allowed::Int16),
            Precision::Bf16 if has_bf16() => (precision, Allowed::Bf16),
            _ => (Precision::F32, Allowed::Float32),
        };
        let name = format!("cpu ({})", qat_kernels_cpu::instruction_set());
        let device = Self::on_host(name, Cpu::new(allowed, profiler), threads)?;
        Ok(Self {
            precision,
            ..device
        })
    }

    /// The CPU with burn-flex alone: the reference that our kernels are tested against.
    pub fn reference(threads: Option<usize>) -> Result<Self> {
        Self::on_host("burn-flex".into(), PlainEngine::<Flex>(FlexDevice), threads)
    }

    /// The CPU with burn-ndarray alone: a second reference for tests.
    #[cfg(feature = "ndarray")]
    #[allow(
        deprecated,
        reason = "it is an independent second opinion, never the default"
    )]
    pub fn ndarray(threads: Option<usize>) -> Result<Self> {
        Self::on_host(
            "burn-ndarray".into(),
            PlainEngine::<burn_ndarray::NdArray>(Default::default()),
            threads,
        )
    }

    fn on_host(name: String, engine: impl Compile, threads: Option<usize>) -> Result<Self> {
        Ok(Self::new(
            name,
            Precision::F32,
            HostExecutor::new(engine, threads)?,
        ))
    }

    pub(crate) fn new(
        name: String,
        precision: Precision,
        executor: impl Executor + 'static,
    ) -> Self {
        Self {
            name,
            precision,
            executor: Arc::new(executor),
        }
    }

    /// The name that users see, with the instruction set or the GPU's model.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The precision of the backward pass, which may be higher than the one asked for.
    pub fn precision(&self) -> Precision {
        self.precision
    }

    /// The number of worker threads, or `None` for a GPU.
    pub fn thread_count(&self) -> Option<usize> {
        self.executor.thread_count()
    }

    /// What it offers as a GPU, if it is one.
    pub fn accelerator(&self) -> Option<&dyn Accelerator> {
        self.executor.accelerator()
    }

    /// Moves a buffer here, so that runs need not copy it.
    pub fn hold(&self, buffer: Buffer) -> Result<Buffer> {
        self.executor.hold(buffer)
    }

    /// Lets later runs reuse the memory of a buffer that is no longer needed.
    pub fn release(&self, buffer: Buffer) {
        self.executor.release(buffer);
    }

    /// Gives the system back the memory that is only kept for later runs.
    pub fn release_kept_memory(&self) {
        self.executor.release_kept_memory();
    }

    /// Computes `total * weights[0] + addend * weights[1]` for two float buffers of one shape.
    pub fn weighted_sum(&self, total: Buffer, addend: Buffer, weights: [f32; 2]) -> Result<Buffer> {
        self.install(|| self.executor.weighted_sum(total, addend, weights))
    }

    /// Refuses a gradient that is not finite. A GPU does that in the update itself, and
    /// [`Device::check`] tells of it.
    pub fn check_gradient(&self, parameter: &str, gradient: &Buffer) -> Result<()> {
        match self.executor.first_not_finite(gradient)? {
            Some(bad) => {
                Err(Check::Gradient(vec![parameter.into()]).error([0, bad.to_bits().into()]))
            }
            None => Ok(()),
        }
    }

    /// Does `work` on the CPU's threads, or with the GPU to itself. Runs inside it start at once.
    pub fn install<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        // A trait object cannot take an `FnOnce` or return a generic value, so both pass through
        // options.
        let mut work = Some(work);
        let mut result = None;
        self.executor.enter(&mut || {
            if let Some(work) = work.take() {
                result = Some(work());
            }
        });
        result.expect("the executor has done the work")
    }

    /// Reports what went wrong in the runs that were only
    /// [started](crate::session::Session::start). Call it in the same [`Device::install`], or on a
    /// device from [`Device::with_loss_log`], where nobody else can take the error.
    pub fn check(&self) -> Result<()> {
        self.install(|| self.executor.check())
    }

    /// Tells the user why a GPU launches the kernels of a run one by one, if it could not capture them.
    pub fn capture_notice(&self) -> Option<String> {
        let reason = self.executor.capture_failure()?;
        Some(format!(
            "the GPU could not capture a step ({reason}), so it launches each kernel by itself, which is slower"
        ))
    }

    /// The same device with errors of its own, and a log for the losses of the runs on it.
    pub fn with_loss_log(&self) -> (Self, Box<dyn LossLog>) {
        let (executor, log) = self.install(|| Arc::clone(&self.executor).with_loss_log());
        (
            Self {
                executor,
                ..self.clone()
            },
            log,
        )
    }
}
