//! The CPU: the kernels of `qat-kernels-cpu` on an arena, and burn-flex for the operators that they
//! leave out.
//!
//! A step is either *sliced* or *whole*. A sliced step runs one of our kernels on byte slices,
//! which mostly lie in the arena. A whole step takes and returns burn's tensors.

mod buffer;
mod chain;
mod concat;
mod embedding;
mod layers;
mod optimizer;
mod optional;
mod pool;
mod profile;
mod program;
mod resize;
mod room;
mod schedule;
mod slices;
mod steps;

use std::sync::Arc;

use anyhow::Result;
use burn_flex::{Flex, FlexDevice};
use qat_graph::InferenceContext;
use qat_plan::{Fused, Plan};

use crate::array::Array;
use crate::engine::Engine;
use crate::kernel::{Kernel, Setup};
use crate::operators::recurrent;
use crate::runnable::{Compile, Runnable};
use embedding::SparseGradients;
use pool::BufferPool;
pub use profile::{Profiler, StepTime};
use program::CpuProgram;

/// The engine for the CPU. Clones share their memory.
#[derive(Clone)]
pub struct Cpu {
    pool: Arc<BufferPool>,
    sparse: Arc<SparseGradients>,
    /// What the matrix products and convolutions of the backward pass may round to.
    backward_precision: qat_kernels_cpu::Precision,
    profiler: Option<Arc<Profiler>>,
}

impl Cpu {
    /// An engine that holds no memory yet.
    pub fn new(
        backward_precision: qat_kernels_cpu::Precision,
        profiler: Option<Arc<Profiler>>,
    ) -> Self {
        Self {
            pool: Arc::default(),
            sparse: Arc::default(),
            backward_precision,
            profiler,
        }
    }
}

impl Compile for Cpu {
    fn has_optional_kernel(&self, ctx: &InferenceContext) -> bool {
        optional::has_kernel(ctx)
    }

    fn compile(self: Arc<Self>, plan: Plan) -> Result<Box<dyn Runnable>> {
        Ok(Box::new(CpuProgram::new(Cpu::clone(&self), plan)?))
    }
}

impl Engine for Cpu {
    type Backend = Flex;

    fn device(&self) -> &FlexDevice {
        &FlexDevice
    }

    /// Our kernel for a whole step. Sliced steps find theirs in `steps`.
    fn fused_kernel(&self, setup: &Setup<Flex>) -> Result<Option<Kernel<Flex>>> {
        let kind = setup.node().kind();
        let pool = Arc::clone(&self.pool);
        match &setup.step.fused {
            Some(Fused::Update(update)) => Ok(Some(optimizer::update(update.clone(), pool))),
            Some(Fused::SumOfSquares(_)) => Ok(Some(optimizer::sum_of_squares(pool))),
            // A time loop finishes a run in every step, so it gets a pool that ages by itself.
            _ => recurrent::kernel(&kind, setup, || Self::new(self.backward_precision, None)),
        }
    }

    fn release_kept_memory(&self) {
        self.pool.clear();
        qat_kernels_cpu::trim_heap();
    }

    fn recycle(&self, array: Array<Flex>) {
        if let Array::Float(tensor) = array {
            self.pool.give_back(tensor);
        }
    }
}
