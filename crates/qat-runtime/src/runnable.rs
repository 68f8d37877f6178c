//! The interface of a compiled plan, whatever engine it is for.

use std::sync::Arc;

use anyhow::Result;
use qat_graph::InferenceContext;
use qat_plan::Plan;

use crate::buffer::Buffer;
use crate::engine::Engine;

/// A callback that receives an output of a run, with its position among the outputs.
pub type OnOutput<'a> = dyn FnMut(usize, Buffer) + Send + 'a;

/// An engine that can make a plan runnable.
pub trait Compile: Engine {
    /// Whether there is a kernel for a node that could also run as its body.
    fn has_optional_kernel(&self, _: &InferenceContext) -> bool {
        false
    }

    /// Chooses a kernel for each step of the plan, and uploads its constants.
    fn compile(self: Arc<Self>, plan: Plan) -> Result<Box<dyn Runnable>>;
}

/// A plan that is ready to run on some engine.
pub trait Runnable: Send + Sync {
    /// Gets ready for a run, so that the run itself is not short of memory for its outputs.
    fn wake(&mut self) -> Result<()> {
        Ok(())
    }

    /// Tells it that another plan's turn has come. It gives up what only speeds up its own runs,
    /// unless there is memory to spare.
    fn rest(&mut self) {}

    /// Starts a run, and returns its outputs. It may return before the device has finished.
    fn start(&mut self, inputs: Vec<Buffer>) -> Result<Vec<Buffer>>;

    /// Does a run whose caller is about to wait for it. A GPU can then do it again, if its results are
    /// spoiled.
    fn run(&mut self, inputs: Vec<Buffer>) -> Result<Vec<Buffer>> {
        self.start(inputs)
    }

    /// Gives outputs to the callback, with their positions, as soon as the run is done with them.
    /// Returns those that it kept.
    fn stream(
        &mut self,
        inputs: Vec<Buffer>,
        _on_output: &mut OnOutput,
    ) -> Result<Vec<(usize, Buffer)>> {
        Ok(self.run(inputs)?.into_iter().enumerate().collect())
    }
}
