//! A graph whose sizes can be planned, with a program for each set of them that it has met lately.

use anyhow::Result;
use qat_graph::operators::packed::DEQUANTIZE_PACKED;
use qat_graph::{Fact, Graph, InferenceContext, Tensor};
use qat_plan::{ChunkLimits, OutOfMemory, Plan, Slot};

use crate::accelerator::word_count;
use crate::buffer::Buffer;
use crate::device::Device;
use crate::runnable::Runnable;

/// The most plans that are kept for one graph.
/// Data of varying sequence length would otherwise collect plans without end.
pub const MAX_PLANS: usize = 32;

/// The chunks of a large loss: 64 MiB of logits, but enough tokens to keep a GEMM at its full rate.
const CHUNK_LIMITS: ChunkLimits = ChunkLimits {
    max_elements: 1 << 24,
    min_rows: 256,
};

/// A value that the graph reads beside its inputs, and that a plan takes as a constant.
pub type Known = (String, Tensor);

/// A compiled plan, and what it was made for.
struct Compiled {
    shapes: Vec<Vec<usize>>,
    known: Vec<Known>,
    program: Box<dyn Runnable>,
}

/// The plans of one graph on one device.
pub struct Plans {
    /// The graph, which is sorted.
    pub graph: Graph,
    /// For each output, whether it is a gradient.
    pub gradients: Vec<bool>,
    device: Device,
    /// The most recently used comes last.
    compiled: Vec<Compiled>,
}

impl Plans {
    /// Takes a sorted graph, none of whose outputs counts as a gradient yet.
    pub fn new(graph: Graph, device: &Device) -> Self {
        Self {
            gradients: vec![false; graph.outputs.len()],
            graph,
            device: device.clone(),
            compiled: Vec::new(),
        }
    }

    /// The number of plans that are kept at present.
    pub fn count(&self) -> usize {
        self.compiled.len()
    }

    /// Returns the program for these inputs, ready to run. It is compiled if need be.
    pub fn program(
        &mut self,
        inputs: &[&Buffer],
        known: Vec<Known>,
    ) -> Result<&mut (dyn Runnable + 'static)> {
        let shapes: Vec<&[usize]> = inputs.iter().map(|buffer| buffer.shape()).collect();
        let position = self
            .compiled
            .iter()
            .rposition(|compiled| compiled.shapes == shapes && compiled.known == known);
        let is_current = position.is_some_and(|position| position + 1 == self.compiled.len());
        if !is_current && let Some(previous) = self.compiled.last_mut() {
            previous.program.rest();
        }
        match position {
            Some(position) => self.compiled[position..].rotate_left(1),
            None => {
                let program = self.compile_to_fit(inputs, &known)?;
                if self.compiled.len() == MAX_PLANS {
                    self.compiled.remove(0);
                }
                self.compiled.push(Compiled {
                    shapes: shapes.iter().map(|shape| shape.to_vec()).collect(),
                    known,
                    program,
                });
            }
        }
        let current = self.compiled.last_mut().expect("one was found or added");
        current.program.wake()?;
        Ok(&mut *current.program)
    }

    /// Makes a program, whose backward pass computes cheap values again if memory is short.
    fn compile_to_fit(&self, inputs: &[&Buffer], known: &[Known]) -> Result<Box<dyn Runnable>> {
        let inputs: Vec<Fact> = inputs
            .iter()
            .map(|buffer| Fact::fixed(buffer.dtype(), buffer.shape()))
            .collect();
        let executor = &self.device.executor;
        let has_kernel = |ctx: &InferenceContext| executor.has_optional_kernel(ctx);
        let compile = |recomputes: bool| {
            let mut plan = Plan::with_kernels(&self.graph, &inputs, known, &has_kernel)?;
            plan.mark_backward(|output| self.gradients[output]);
            plan.chunk_loss(CHUNK_LIMITS);
            if recomputes {
                plan.recompute_cheap_values();
            }
            if let Some(gpu) = executor.accelerator() {
                gpu.make_room(&constant_words(&plan));
            }
            executor.compile(plan)
        };
        // Packed weights are there to save memory, which keeping them as floats would undo.
        let has_packed_weights = self.graph.nodes.iter().any(|n| n.is(DEQUANTIZE_PACKED));
        let can_recompute = self.gradients.contains(&true);
        match compile(has_packed_weights) {
            Err(error) if error.is::<OutOfMemory>() && can_recompute && !has_packed_weights => {
                compile(true)
            }
            program => program,
        }
    }
}

/// The number of 32-bit words that each of a plan's constants takes on a GPU.
fn constant_words(plan: &Plan) -> Vec<usize> {
    let words = |slot: Slot| word_count(plan.values[slot].dtype, &plan.shape(slot));
    plan.constants().into_iter().map(words).collect()
}
