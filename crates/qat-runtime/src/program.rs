//! A plan with a kernel for each step.

use std::sync::Arc;

use anyhow::{Context, Result};
use qat_graph::{Fact, Tensor};
use qat_plan::{Plan, Slot, Step};

use crate::array::Array;
use crate::kernel::{Engine, Kernel, Operands, Setup, sizes};
use crate::{Buffer, operators};

pub type Take<'a> = dyn FnMut(usize, Buffer) + Send + 'a;

/// A [`Program`] for any engine.
pub trait Runnable: Send + Sync {
    /// Gets ready for a run, so that the run itself is not short of memory for its outputs.
    fn wake(&mut self) -> Result<()> {
        Ok(())
    }

    /// Gives up what only speeds up repeated runs, because another plan's turn has come.
    fn rest(&mut self) {}

    /// May return before the device has finished.
    fn start(&mut self, inputs: Vec<Buffer>) -> Result<Vec<Buffer>>;

    /// Gives outputs to `take`, with their positions, as soon as the run is done with them. Returns those that it kept.
    fn stream(&mut self, inputs: Vec<Buffer>, _take: &mut Take) -> Result<Vec<(usize, Buffer)>> {
        Ok(self.start(inputs)?.into_iter().enumerate().collect())
    }
}

pub struct Program<E: Engine> {
    pub engine: Arc<E>,
    pub plan: Plan,
    shapes: Vec<Vec<usize>>,
    pub kernels: Vec<Kernel<E::Backend>>,
    constants: Vec<(Slot, Array<E::Backend>)>,
}

impl<E: Engine> Program<E> {
    pub fn new(engine: Arc<E>, mut plan: Plan) -> Result<Self> {
        engine.adapt(&mut plan)?;
        let choose = |step: &Step| choose_kernel(&*engine, &plan, step).with_context(|| step.node.describe());
        let kernels = plan.steps.iter().map(choose).collect::<Result<_>>()?;
        let upload = |slot: Slot| Some((slot, engine.upload(plan.values[slot].value.clone()?)));
        let constants = plan.constants().into_iter().filter_map(upload).collect();
        Ok(Self { shapes: plan.values.iter().map(sizes).collect(), engine, plan, kernels, constants })
    }

    /// `destinations` is empty, or offers a place for each output, which its kernel is free to ignore.
    pub fn run(
        &self,
        inputs: Vec<Array<E::Backend>>,
        destinations: &[Array<E::Backend>],
    ) -> Result<Vec<Array<E::Backend>>> {
        let mut slots = vec![None; self.plan.values.len()];
        for (slot, array) in &self.constants {
            slots[*slot] = Some(array.clone());
        }
        self.plan.inputs.iter().zip(inputs).for_each(|(&slot, array)| slots[slot] = Some(array));
        for (&slot, destination) in self.plan.outputs.iter().zip(destinations) {
            // Until a step has made its result, the slot holds the place for it.
            slots[slot].get_or_insert_with(|| destination.clone());
        }

        let mut operands = Operands { inputs: Vec::new(), destinations: Vec::new() };
        for (step, kernel) in self.plan.steps.iter().zip(&self.kernels) {
            operands.inputs.extend(step.operands.iter().map(|operand| {
                operand.and_then(|operand| match operand.is_last_use {
                    true => slots[operand.slot].take(),
                    false => slots[operand.slot].clone(),
                })
            }));
            operands.destinations.splice(.., step.results.iter().map(|&slot| slots[slot].take()));
            let results = kernel(&mut operands).with_context(|| step.node.describe())?;
            for ((&slot, &wanted), array) in step.results.iter().zip(&step.wanted).zip(results) {
                slots[slot] = wanted.then(|| array.reshape(&self.shapes[slot]));
            }
            operands.inputs.drain(..).flatten().for_each(|array| self.engine.recycle(array));
        }
        let output = |&slot: &Slot| slots[slot].clone().context("a kernel left out one of its outputs");
        self.plan.outputs.iter().map(output).collect()
    }

    pub fn output_buffers(&self, arrays: Vec<Array<E::Backend>>) -> Vec<Buffer> {
        let buffer = |(&slot, array): (&Slot, _)| {
            Buffer::new::<E>(self.plan.values[slot].dtype, self.shapes[slot].clone(), array)
        };
        self.plan.outputs.iter().zip(arrays).map(buffer).collect()
    }
}

pub fn choose_kernel<E: Engine>(engine: &E, plan: &Plan, step: &Step) -> Result<Kernel<E::Backend>> {
    let results: Vec<&Fact> = step.results.iter().map(|&slot| &plan.values[slot]).collect();
    let upload = |tensor| engine.upload(tensor);
    let setup = Setup { site: plan.site(step), step, results, device: engine.device(), uploader: &upload };
    if setup.results.iter().all(|fact| fact.count() == Some(0)) {
        let empty: Vec<_> = setup.results.iter().map(|f| setup.upload(Tensor::zeros(f.dtype, &sizes(f)))).collect();
        return Ok(Box::new(move |_| Ok(empty.clone())));
    }
    engine.fused_kernel(&setup)?.map_or_else(|| operators::kernel(&setup), Ok)
}

impl<E: Engine> Runnable for Program<E> {
    fn start(&mut self, inputs: Vec<Buffer>) -> Result<Vec<Buffer>> {
        let inputs = inputs.into_iter().map(|buffer| buffer.into_array(&*self.engine)).collect::<Result<_>>()?;
        Ok(self.output_buffers(self.run(inputs, &[])?))
    }
}
