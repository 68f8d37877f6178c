//! The plain way to run a plan: a kernel for each step, and an array for each value.

use std::sync::Arc;

use anyhow::{Context, Result};
use qat_graph::Fact;
use qat_plan::{Plan, Slot, Step};

use crate::array::Array;
use crate::buffer::Buffer;
use crate::engine::Engine;
use crate::kernel::{Kernel, Operands, Setup, sizes};
use crate::operators;
use crate::runnable::Runnable;

/// A plan with a kernel for each step.
pub struct Program<E: Engine> {
    /// The engine that the kernels run on.
    engine: Arc<E>,
    /// The plan, which has not been fused.
    plan: Plan,
    /// The shape of the value in each slot.
    shapes: Vec<Vec<usize>>,
    /// The kernel of each step.
    kernels: Vec<Kernel<E::Backend>>,
    /// The plan's constants, already on the device.
    constants: Vec<(Slot, Array<E::Backend>)>,
}

impl<E: Engine> Program<E> {
    /// Chooses the kernels, and uploads the constants.
    pub fn new(engine: Arc<E>, plan: Plan) -> Result<Self> {
        let choose = |step: &Step| {
            choose_kernel(&*engine, &plan, step).with_context(|| step.node.describe())
        };
        let kernels = plan.steps.iter().map(choose).collect::<Result<_>>()?;
        let upload = |slot: Slot| Some((slot, engine.upload(plan.values[slot].value.clone()?)));
        let constants = plan.constants().into_iter().filter_map(upload).collect();
        let shapes = plan.values.iter().map(sizes).collect();
        Ok(Self {
            engine,
            plan,
            shapes,
            kernels,
            constants,
        })
    }

    /// Runs every step, and returns the plan's outputs.
    fn run_steps(&self, inputs: Vec<Array<E::Backend>>) -> Result<Vec<Array<E::Backend>>> {
        let mut slots = vec![None; self.plan.values.len()];
        for (slot, array) in &self.constants {
            slots[*slot] = Some(array.clone());
        }
        for (&slot, array) in self.plan.inputs.iter().zip(inputs) {
            slots[slot] = Some(array);
        }

        let mut operands = Operands {
            inputs: Vec::new(),
            destinations: Vec::new(),
        };
        for (step, kernel) in self.plan.steps.iter().zip(&self.kernels) {
            operands.inputs.extend(step.operands.iter().map(|&operand| {
                let operand = operand?;
                let value = &mut slots[operand.slot];
                if operand.is_last_use {
                    value.take()
                } else {
                    value.clone()
                }
            }));
            let results = kernel(&mut operands).with_context(|| step.node.describe())?;
            for ((&slot, &wanted), array) in step.results.iter().zip(&step.wanted).zip(results) {
                slots[slot] = wanted.then(|| array.reshape(&self.shapes[slot]));
            }
            for array in operands.inputs.drain(..).flatten() {
                self.engine.recycle(array);
            }
        }
        let output = |&slot: &Slot| {
            slots[slot]
                .clone()
                .context("a kernel left out one of its outputs")
        };
        self.plan.outputs.iter().map(output).collect()
    }

    /// Gives the outputs of a run their planned types and shapes.
    fn output_buffers(&self, arrays: Vec<Array<E::Backend>>) -> Vec<Buffer> {
        let buffer = |(&slot, array): (&Slot, _)| {
            Buffer::new::<E>(
                self.plan.values[slot].dtype,
                self.shapes[slot].clone(),
                array,
            )
        };
        self.plan.outputs.iter().zip(arrays).map(buffer).collect()
    }
}

/// The engine's own kernel for a step if it has one, and otherwise the plain operator.
pub fn choose_kernel<E: Engine>(
    engine: &E,
    plan: &Plan,
    step: &Step,
) -> Result<Kernel<E::Backend>> {
    let results: Vec<&Fact> = step
        .results
        .iter()
        .map(|&slot| &plan.values[slot])
        .collect();
    let upload = |tensor| engine.upload(tensor);
    let setup = Setup {
        ctx: plan.ctx(step),
        step,
        results,
        device: engine.device(),
        uploader: &upload,
    };
    if setup.results.iter().all(|fact| fact.count() == Some(0)) {
        return Ok(setup.zeros_kernel());
    }
    match engine.fused_kernel(&setup)? {
        Some(kernel) => Ok(kernel),
        None => operators::kernel(&setup),
    }
}

impl<E: Engine> Runnable for Program<E> {
    fn start(&mut self, inputs: Vec<Buffer>) -> Result<Vec<Buffer>> {
        let inputs = inputs
            .into_iter()
            .map(|buffer| buffer.into_array(&*self.engine))
            .collect::<Result<_>>()?;
        Ok(self.output_buffers(self.run_steps(inputs)?))
    }
}
