//! The CPU engine: burn-flex, with the kernels of `qat-kernels-cpu` for the steps where most of the time goes.

mod matmul;
mod memory;
mod pointwise;
mod resize;
mod window;

use std::sync::Arc;

use anyhow::Result;
use burn_flex::{Flex, FlexDevice};

use crate::array::Array;
use crate::kernel::{Engine, Kernel, Setup};
use crate::operators::recurrent;
use memory::Memory;

#[derive(Default)]
pub struct Cpu {
    memory: Arc<Memory>,
}

impl Engine for Cpu {
    type Backend = Flex;

    fn device(&self) -> &FlexDevice {
        &FlexDevice
    }

    fn fused_kernel(&self, setup: &Setup<Flex>) -> Result<Option<Kernel<Flex>>> {
        if !setup.output_dtype().is_float() {
            return Ok(None);
        }
        let kind = setup.node().kind();
        for family in [matmul::kernel, pointwise::kernel, resize::kernel, window::kernel] {
            if let Some(kernel) = family(&kind, setup, Arc::clone(&self.memory))? {
                return Ok(Some(kernel));
            }
        }
        // A time loop finishes a run in every step, so it gets memory that ages by itself.
        recurrent::kernel_on(&kind, setup, Self::default)
    }

    fn recycle(&self, array: Array<Flex>) {
        if let Array::Float(tensor) = array {
            self.memory.give_back(tensor);
        }
    }

    fn finish_run(&self) {
        self.memory.age();
    }
}
