//! The engine that runs burn's operators and nothing else.

use std::sync::Arc;

use anyhow::Result;
use burn_backend::Backend;
use qat_plan::Plan;

use crate::engine::Engine;
use crate::kernel::{Kernel, Setup};
use crate::operators::recurrent;
use crate::program::Program;
use crate::runnable::{Compile, Runnable};

/// A burn backend with no kernel of ours added. It is the reference for the other engines.
pub struct PlainEngine<B: Backend>(pub B::Device);

impl<B: Backend> Engine for PlainEngine<B> {
    type Backend = B;

    fn device(&self) -> &B::Device {
        &self.0
    }

    /// Every engine runs the body of a time loop by itself, and so does this one.
    fn fused_kernel(&self, setup: &Setup<B>) -> Result<Option<Kernel<B>>> {
        recurrent::kernel(&setup.node().kind(), setup, || Self(self.0.clone()))
    }
}

impl<B: Backend> Compile for PlainEngine<B> {
    fn compile(self: Arc<Self>, plan: Plan) -> Result<Box<dyn Runnable>> {
        Ok(Box::new(Program::new(self, plan)?))
    }
}
