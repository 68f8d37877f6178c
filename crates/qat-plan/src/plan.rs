//! The plan: values of known shapes, and the steps that compute them.

use qat_expr::chain::Slot;
use qat_graph::{Fact, InferenceContext};

use crate::step::Step;

/// A graph for one set of input shapes, as a list of steps.
#[derive(Clone)]
pub struct Plan {
    /// The type and shape of each value, by slot. Every size is known. A fact that holds its value
    /// is a constant, which no step computes.
    pub values: Vec<Fact>,
    /// The graph's inputs, in their order.
    pub inputs: Vec<Slot>,
    /// The steps, in the order in which they run.
    pub steps: Vec<Step>,
    /// The graph's outputs, in their order.
    pub outputs: Vec<Slot>,
}

impl Plan {
    /// Returns a step's node with the facts of its operands, as operator rules take them.
    pub fn ctx<'a>(&'a self, step: &'a Step) -> InferenceContext<'a> {
        let inputs = step
            .operands
            .iter()
            .map(|operand| operand.map(|operand| &self.values[operand.slot]));
        InferenceContext {
            node: &step.node,
            inputs: inputs.collect(),
        }
    }

    /// Returns the shape of a value.
    pub fn shape(&self, slot: Slot) -> Vec<usize> {
        self.values[slot]
            .shape
            .iter()
            .map(|size| size.known().expect("a plan knows every size"))
            .collect()
    }

    /// Returns the constants that a step or an output needs, in the order of their slots.
    pub fn constants(&self) -> Vec<Slot> {
        let operands = self.steps.iter().flat_map(Step::reads);
        let mut slots: Vec<Slot> = operands.chain(self.outputs.iter().copied()).collect();
        slots.retain(|&slot| self.values[slot].value.is_some());
        slots.sort_unstable();
        slots.dedup();
        slots
    }

    /// Marks the steps that only gradients need. `is_gradient` says, by position, which outputs are
    /// gradients.
    pub fn mark_backward(&mut self, is_gradient: impl Fn(usize) -> bool) {
        let mut is_forward = vec![false; self.values.len()];
        for (index, &slot) in self.outputs.iter().enumerate() {
            is_forward[slot] |= !is_gradient(index);
        }
        for step in self.steps.iter_mut().rev() {
            step.is_backward = !step.results.iter().any(|&slot| is_forward[slot]);
            for slot in step.reads() {
                is_forward[slot] |= !step.is_backward;
            }
        }
    }

    /// Drops the steps that nothing depends on, and finds each value's last use.
    pub(crate) fn mark_liveness(&mut self) {
        let mut is_read_later = self.output_flags();
        self.steps.reverse();
        self.steps.retain_mut(|step| {
            step.wanted = step
                .results
                .iter()
                .map(|&slot| is_read_later[slot])
                .collect();
            if !step.wanted.contains(&true) {
                return false;
            }
            for operand in step.operands.iter_mut().rev().flatten() {
                operand.is_last_use = !is_read_later[operand.slot];
                is_read_later[operand.slot] = true;
            }
            true
        });
        self.steps.reverse();
    }

    /// Drops the steps that nothing depends on, and the writes of chains that nothing reads.
    pub(crate) fn drop_unread_writes(&mut self) {
        let mut is_read = self.output_flags();
        for step in self.steps.iter_mut().rev() {
            if let Some(chain) = step.chain() {
                step.set_chain(chain.keeping(|slot| is_read[slot]));
            }
            if step.results.iter().any(|&slot| is_read[slot]) {
                step.reads().for_each(|slot| is_read[slot] = true);
            }
        }
        self.mark_liveness();
    }

    /// Returns, for each value, whether it is an output.
    pub(crate) fn output_flags(&self) -> Vec<bool> {
        let mut is_output = vec![false; self.values.len()];
        for &slot in &self.outputs {
            is_output[slot] = true;
        }
        is_output
    }

    pub(crate) fn add_value(&mut self, fact: Fact) -> Slot {
        self.values.push(fact);
        self.values.len() - 1
    }

    /// Returns whether a value has no elements.
    pub(crate) fn is_empty(&self, slot: Slot) -> bool {
        self.values[slot].count() == Some(0)
    }

    /// Returns the value of a constant that is one number.
    pub fn number(&self, slot: Slot) -> Option<f32> {
        let value = self.values[slot].value.as_ref()?;
        (value.len() == 1).then(|| value.to_f32()[0])
    }

    /// Returns whether a layer is a GEMM, and not depthwise or pooling.
    pub fn is_gemm(&self, step: &Step) -> bool {
        !step.node.op_type.starts_with("MaxPool") && !self.is_depthwise(step)
    }

    /// Returns whether a step is one of the passes of a convolution with a group for each channel.
    pub(crate) fn is_depthwise(&self, step: &Step) -> bool {
        let weight = match step.node.kind().as_str() {
            "Conv" | "qat.ConvInputGrad" => step.operand(1),
            "qat.ConvWeightGrad" => step.layer().map(|layer| layer.raw),
            _ => None,
        };
        let groups = step.node.int("group").unwrap_or(1) as usize;
        weight.is_some_and(|weight| groups > 1 && self.shape(weight)[..2] == [groups, 1])
    }
}
