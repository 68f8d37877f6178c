//! A plan with a kernel for each step.

use std::sync::Arc;

use anyhow::{Context, Result};
use qat_graph::{Fact, Tensor};
use qat_plan::{Plan, Slot, Step};

use crate::array::Array;
use crate::kernel::{Engine, Kernel, Operands, Setup, sizes};
use crate::{Buffer, operators};

/// A [`Program`] for any engine.
pub trait Runnable: Send + Sync {
    fn run(&self, inputs: Vec<Buffer>) -> Result<Vec<Buffer>>;
}

pub struct Program<E: Engine> {
    engine: Arc<E>,
    plan: Plan,
    shapes: Vec<Vec<usize>>,
    kernels: Vec<Kernel<E::Backend>>,
    constants: Vec<(Slot, Array<E::Backend>)>,
}

impl<E: Engine> Program<E> {
    pub fn new(engine: Arc<E>, plan: Plan) -> Result<Self> {
        let choose = |step: &Step| choose_kernel(&*engine, &plan, step).with_context(|| step.node.describe());
        let kernels = plan.steps.iter().map(choose).collect::<Result<_>>()?;
        let upload = |slot: Slot| Some((slot, Array::upload(plan.values[slot].value.clone()?, engine.device())));
        let constants = plan.constants().into_iter().filter_map(upload).collect();
        Ok(Self { shapes: plan.values.iter().map(sizes).collect(), engine, plan, kernels, constants })
    }
}

fn choose_kernel<E: Engine>(engine: &E, plan: &Plan, step: &Step) -> Result<Kernel<E::Backend>> {
    let results: Vec<&Fact> = step.results.iter().map(|&slot| &plan.values[slot]).collect();
    let setup = Setup { site: plan.site(step), results, wanted: &step.wanted, device: engine.device() };
    if setup.results.iter().all(|fact| fact.count() == Some(0)) {
        let empty: Vec<_> = setup.results.iter().map(|f| setup.upload(Tensor::zeros(f.dtype, &sizes(f)))).collect();
        return Ok(Box::new(move |_| Ok(empty.clone())));
    }
    engine.fused_kernel(&setup)?.map_or_else(|| operators::kernel(&setup), Ok)
}

impl<E: Engine> Runnable for Program<E> {
    fn run(&self, inputs: Vec<Buffer>) -> Result<Vec<Buffer>> {
        let mut slots = vec![None; self.plan.values.len()];
        for (slot, array) in &self.constants {
            slots[*slot] = Some(array.clone());
        }
        for (&slot, buffer) in self.plan.inputs.iter().zip(inputs) {
            slots[slot] = Some(buffer.into_array(self.engine.device())?);
        }

        let mut operands = Operands(Vec::new());
        for (step, kernel) in self.plan.steps.iter().zip(&self.kernels) {
            operands.0.extend(step.operands.iter().map(|operand| {
                operand.and_then(|operand| match operand.is_last_use {
                    true => slots[operand.slot].take(),
                    false => slots[operand.slot].clone(),
                })
            }));
            let results = kernel(&mut operands).with_context(|| step.node.describe())?;
            for ((&slot, &wanted), array) in step.results.iter().zip(&step.wanted).zip(results) {
                slots[slot] = wanted.then(|| array.reshape(&self.shapes[slot]));
            }
            operands.0.drain(..).flatten().for_each(|array| self.engine.recycle(array));
        }
        self.engine.finish_run();

        let output = |&slot: &Slot| {
            let array = slots[slot].clone().context("a kernel left out one of its outputs")?;
            Ok(Buffer::new(self.plan.values[slot].dtype, self.shapes[slot].clone(), array))
        };
        self.plan.outputs.iter().map(output).collect()
    }
}
