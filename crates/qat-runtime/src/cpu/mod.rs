//! The CPU: the kernels of `qat-kernels-cpu` on an arena, and burn-flex for the operators that they leave out.

mod embedding;
mod layers;
mod optimizer;
mod pool;
mod profile;
mod program;
mod resize;
mod room;
mod slices;
mod steps;

use std::sync::Arc;

use anyhow::Result;
use burn_flex::{Flex, FlexDevice};
use qat_plan::{Fused, Plan};

use crate::array::Array;
use crate::kernel::{Engine, Kernel, Setup};
use crate::operators::recurrent;
use crate::program::Runnable;
use pool::Pool;
pub use profile::{Profiler, StepTime};
use program::CpuProgram;

#[derive(Clone)]
pub struct Cpu {
    pool: Arc<Pool>,
    /// Whether the products of the backward pass may round to bfloat16.
    allows_bf16: bool,
    profiler: Option<Arc<Profiler>>,
}

impl Cpu {
    pub fn new(allows_bf16: bool, profiler: Option<Arc<Profiler>>) -> Self {
        Self { pool: Arc::default(), allows_bf16, profiler }
    }
}

impl Engine for Cpu {
    type Backend = Flex;

    fn device(&self) -> &FlexDevice {
        &FlexDevice
    }

    fn compile(self: Arc<Self>, plan: Plan) -> Result<Box<dyn Runnable>> {
        Ok(Box::new(CpuProgram::new(Cpu::clone(&self), plan)?))
    }

    /// For the steps that take whole tensors.
    fn fused_kernel(&self, setup: &Setup<Flex>) -> Result<Option<Kernel<Flex>>> {
        let (kind, pool) = (setup.node().kind(), Arc::clone(&self.pool));
        match &setup.step.fused {
            Some(Fused::Update(update)) => Ok(Some(optimizer::update(update.clone(), pool))),
            Some(Fused::SumOfSquares(_)) => Ok(Some(optimizer::sum_of_squares(pool))),
            _ if setup.output_dtype().is_float() && kind.contains("Resize") => resize::kernel(&kind, setup, pool),
            // A time loop finishes a run in every step, so it gets a pool that ages by itself.
            _ => recurrent::kernel_on(&kind, setup, || Self::new(self.allows_bf16, None)),
        }
    }

    fn recycle(&self, array: Array<Flex>) {
        if let Array::Float(tensor) = array {
            self.pool.give_back(tensor);
        }
    }
}
