//! The time loops of recurrent layers. A step is a small program of its own, planned once.

use std::sync::Arc;

use anyhow::{Result, ensure};
use burn_backend::Backend;
use qat_graph::operators::recurrent::{TimeLoop, time_loop};
use qat_graph::{DType, Fact};
use qat_plan::Plan;

use crate::Buffer;
use crate::array::Array;
use crate::kernel::{Engine, Kernel, Plain, Setup, sizes};
use crate::program::{Program, Runnable};

pub fn kernel<B: Backend>(kind: &str, setup: &Setup<B>) -> Result<Option<Kernel<B>>> {
    kernel_on(kind, setup, || Plain(setup.device.clone()))
}

/// The kernel, with its steps on an engine that nothing else uses.
pub fn kernel_on<E: Engine>(
    kind: &str,
    setup: &Setup<E::Backend>,
    engine: impl FnOnce() -> E,
) -> Result<Option<Kernel<E::Backend>>> {
    if !matches!(kind, "qat.Recurrence" | "qat.RecurrenceGrad") {
        return Ok(None);
    }
    let time_loop = time_loop(setup.node())?;
    let inputs = time_loop.step_inputs(&setup.site);
    ensure!(inputs.iter().all(|fact| fact.count() != Some(0)), "the batch is empty");
    let shapes: Vec<Vec<usize>> = inputs.iter().map(sizes).collect();
    let plan = Plan::new(&time_loop.step, &shapes.iter().map(Vec::as_slice).collect::<Vec<_>>())?;
    let steps = Steps {
        program: Program::new(Arc::new(engine()), plan)?,
        count: setup.input_shape(time_loop.states)[0],
        wanted: setup.wanted.to_vec(),
        time_loop,
        inputs,
    };
    Ok(Some(Box::new(move |operands| steps.run((0..steps.inputs.len()).map(|index| operands.take(index)).collect()))))
}

struct Steps<E: Engine> {
    time_loop: TimeLoop,
    program: Program<E>,
    /// As one step sees them.
    inputs: Vec<Fact>,
    count: usize,
    wanted: Vec<bool>,
}

impl<E: Engine> Steps<E> {
    fn run(&self, mut operands: Vec<Array<E::Backend>>) -> Result<Vec<Array<E::Backend>>> {
        let (TimeLoop { states, reverse, .. }, device) = (&self.time_loop, operands[0].device());
        if let Some(remaining) = self.inputs.iter().position(|fact| fact.dtype == DType::Int64) {
            self.check_lengths(operands[remaining].clone().narrow(0, 0, 1))?;
        }
        let mut stacks = vec![Vec::new(); self.wanted.len()];
        for step in 0..self.count {
            let time = if *reverse { self.count - 1 - step } else { step };
            let input = |(index, (operand, fact)): (usize, (&Array<E::Backend>, &Fact))| {
                let (whole, shape) = (operand.clone(), sizes(fact));
                let part = if self.time_loop.is_sequence(index) { whole.narrow(0, time, 1) } else { whole };
                Buffer::new(fact.dtype, shape.clone(), part.reshape(&shape))
            };
            let results = self.program.run(operands.iter().zip(&self.inputs).enumerate().map(input).collect())?;
            for (index, result) in results.into_iter().enumerate() {
                if index < *states {
                    operands[index] = result.into_array(&device)?;
                } else if self.wanted[index] {
                    stacks[index].push(result.into_array(&device)?);
                }
            }
        }

        let output = |(index, mut stack): (usize, Vec<_>)| {
            if *reverse {
                stack.reverse();
            }
            // The first state also stands in for the stacks that nothing reads.
            if stack.is_empty() {
                operands[if index < *states { index } else { 0 }].clone()
            } else {
                Array::concat(stack, 0)
            }
        };
        Ok(stacks.into_iter().enumerate().map(output).collect())
    }

    /// The lengths come from the user's data.
    fn check_lengths(&self, lengths: Array<E::Backend>) -> Result<()> {
        for &length in lengths.download()?.to_i64().iter() {
            let most = self.count as i64;
            ensure!((0..=most).contains(&length), "sequence_lens has {length}, but the input has {most} steps");
        }
        Ok(())
    }
}
