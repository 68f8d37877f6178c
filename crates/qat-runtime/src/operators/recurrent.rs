//! The time loops of recurrent layers. A time step is a small program of its own, planned once.

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Result, ensure};
use qat_graph::operators::recurrent::{TimeLoop, time_loop};
use qat_graph::{DType, Fact, Node};
use qat_plan::Plan;

use crate::array::Array;
use crate::buffer::Buffer;
use crate::kernel::{Kernel, Setup, sizes};
use crate::runnable::{Compile, Runnable};

/// The kernel for a time loop or its gradient, or `None` for another operator. `engine` makes the
/// engine for the time steps, which nothing else may use.
pub fn kernel<E: Compile>(
    kind: &str,
    setup: &Setup<E::Backend>,
    engine: impl FnOnce() -> E,
) -> Result<Option<Kernel<E::Backend>>> {
    if !matches!(kind, "qat.Recurrence" | "qat.RecurrenceGrad") {
        return Ok(None);
    }
    let time_loop = time_loop(setup.node())?;
    let inputs = time_loop.step_inputs(&setup.ctx);
    ensure!(
        inputs.iter().all(|fact| fact.count() != Some(0)),
        "the batch is empty"
    );
    let shapes: Vec<Vec<usize>> = inputs.iter().map(sizes).collect();
    let mut plan = Plan::new(
        &time_loop.step,
        &shapes.iter().map(Vec::as_slice).collect::<Vec<_>>(),
    )?;
    plan.mark_backward(|_| setup.step.is_backward);
    let engine = Arc::new(engine());
    let steps = CompiledLoop {
        program: Mutex::new(Arc::clone(&engine).compile(plan)?),
        engine,
        count: setup.input_shape(time_loop.states)[0],
        wanted: setup.step.wanted.to_vec(),
        node: setup.node().clone(),
        time_loop,
        inputs,
    };
    Ok(Some(Box::new(move |operands| {
        let inputs = (0..steps.inputs.len()).map(|index| operands.take(index));
        steps.run(inputs.collect())
    })))
}

/// A time loop with the program for one of its steps.
struct CompiledLoop<E: Compile> {
    node: Node,
    time_loop: TimeLoop,
    engine: Arc<E>,
    program: Mutex<Box<dyn Runnable>>,
    /// The loop's inputs, as one time step sees them.
    inputs: Vec<Fact>,
    /// The number of time steps.
    count: usize,
    /// For each output, whether anything reads it.
    wanted: Vec<bool>,
}

impl<E: Compile> CompiledLoop<E> {
    /// Runs every time step. The first operands are the states, which each step replaces. The
    /// steps' other results are stacked along time.
    fn run(&self, mut operands: Vec<Array<E::Backend>>) -> Result<Vec<Array<E::Backend>>> {
        let TimeLoop {
            states, reverse, ..
        } = &self.time_loop;
        if let Some(remaining) = self
            .inputs
            .iter()
            .position(|fact| fact.dtype == DType::Int64)
        {
            self.engine.check_lengths(
                &self.node,
                operands[remaining].clone().narrow(0, 0, 1),
                self.count,
            )?;
        }
        let mut program = self.program.lock().unwrap_or_else(PoisonError::into_inner);
        let mut stacks = vec![Vec::new(); self.wanted.len()];
        for step in 0..self.count {
            let time = if *reverse {
                self.count - 1 - step
            } else {
                step
            };
            let input = |(index, (operand, fact)): (usize, (&Array<E::Backend>, &Fact))| {
                let whole = operand.clone();
                let shape = sizes(fact);
                let part = if self.time_loop.is_sequence(index) {
                    whole.narrow(0, time, 1)
                } else {
                    whole
                };
                Buffer::new::<E>(fact.dtype, shape.clone(), part.reshape(&shape))
            };
            let results = program.start(
                operands
                    .iter()
                    .zip(&self.inputs)
                    .enumerate()
                    .map(input)
                    .collect(),
            )?;
            for (index, result) in results.into_iter().enumerate() {
                if index < *states {
                    operands[index] = result.into_array(&*self.engine)?;
                } else if self.wanted[index] {
                    stacks[index].push(result.into_array(&*self.engine)?);
                }
            }
        }

        let mut outputs = Vec::with_capacity(stacks.len());
        for (index, mut stack) in stacks.into_iter().enumerate() {
            if *reverse {
                stack.reverse();
            }
            outputs.push(if index < *states {
                operands[index].clone()
            } else if stack.is_empty() {
                // The first state stands in for a stack that nothing reads.
                operands[0].clone()
            } else {
                Array::concat(stack, 0)
            });
        }
        Ok(outputs)
    }
}
