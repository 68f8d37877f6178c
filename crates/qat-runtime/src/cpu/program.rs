//! Runs a plan on the CPU.
//!
//! Most values lie in the arena. Those that burn or the caller sees are whole tensors from a pool, which our kernels
//! read and write as slices too, so nothing is copied between the two.

use std::sync::OnceLock;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use burn_backend::{BoolDType, DType, Shape};
use burn_flex::{Flex, FlexTensor};
use qat_plan::memory::{Element, Memory, SPARSE_STEP};
use qat_plan::{Fusions, Plan, Slot, Step};

use super::slices::{Call, Stored};
use super::steps::{self, SlicedKernel};
use super::{Cpu, embedding};
use crate::Buffer;
use crate::array::Array;
use crate::kernel::{Engine, Kernel, Operands};
use crate::program::{Runnable, Take, choose_kernel};

/// More would no longer find their registers in L1.
const CHAIN_TENSORS: usize = 12;

pub struct CpuProgram {
    engine: Cpu,
    /// As it was given.
    plan: Plan,
    with_levels: Schedule,
    /// A byte holds no NaN, so a run that meets one, or a scale that is not positive, starts again with floats.
    with_floats: OnceLock<Schedule>,
}

struct Schedule {
    plan: Plan,
    memory: Memory,
    peak_bytes: usize,
    kernels: Vec<StepKernel>,
    constants: Vec<(Slot, Stored)>,
    /// Then a run keeps its inputs, as it may need them again.
    has_levels: bool,
    /// The outputs' positions, each after how many steps nothing writes or reads it any more, in that order.
    handovers: Vec<(usize, usize)>,
}

enum StepKernel {
    Sliced(SlicedKernel),
    /// It also works on slices, but brings its own result.
    Sparse(embedding::Gradient),
    Whole(Kernel<Flex>),
}

impl CpuProgram {
    pub fn new(engine: Cpu, plan: Plan) -> Result<Self> {
        Ok(Self {
            with_levels: Schedule::new(&engine, plan.clone(), true)?,
            with_floats: OnceLock::new(),
            engine,
            plan,
        })
    }
}

impl Runnable for CpuProgram {
    fn wake(&mut self) -> Result<()> {
        self.engine.pool.make_room(self.with_levels.peak_bytes)
    }

    fn start(&mut self, inputs: Vec<Buffer>) -> Result<Vec<Buffer>> {
        let mut outputs = vec![None; self.plan.outputs.len()];
        self.run(inputs, &mut |position, output| outputs[position] = Some(output))?;
        Ok(outputs.into_iter().flatten().collect())
    }

    fn stream(&mut self, inputs: Vec<Buffer>, take: &mut Take) -> Result<Vec<(usize, Buffer)>> {
        let mut is_given = vec![false; self.plan.outputs.len()];
        let mut take_once = |position: usize, output| {
            if !std::mem::replace(&mut is_given[position], true) {
                take(position, output);
            }
        };
        self.run(inputs, &mut take_once).map(|()| Vec::new())
    }
}

impl CpuProgram {
    /// A run that starts again gives some outputs twice.
    fn run(&self, inputs: Vec<Buffer>, take: &mut Take) -> Result<()> {
        let inputs =
            inputs.into_iter().map(|buffer| Stored::of_buffer(buffer, &self.engine)).collect::<Result<Vec<_>>>()?;
        let kept = self.with_levels.has_levels.then(|| inputs.clone());
        if self.with_levels.run(&self.engine, inputs, take)? {
            return Ok(());
        }
        if self.with_floats.get().is_none() {
            _ = self.with_floats.set(Schedule::new(&self.engine, self.plan.clone(), false)?);
        }
        let again = self.with_floats.get().zip(kept).map(|(schedule, inputs)| schedule.run(&self.engine, inputs, take));
        ensure!(again.transpose()? == Some(true), "a run with floats alone asked for floats");
        Ok(())
    }
}

impl Schedule {
    fn new(engine: &Cpu, mut plan: Plan, levels: bool) -> Result<Self> {
        plan.fuse(Fusions {
            chain_tensors: CHAIN_TENSORS,
            failures: false,
            integer_sums: true,
            rows: true,
            layers: true,
            levels,
        });
        let memory = Memory::plan(&mut plan);
        let peak_bytes = memory.peak_bytes(&plan);
        engine.pool.make_room(peak_bytes)?;
        let kernel = |(index, step): (usize, &Step)| {
            let kernel = match memory.is_sliced[index] {
                true if step.node.is(SPARSE_STEP) && step.fused.is_none() => {
                    embedding::Gradient::new(&plan, step).map(StepKernel::Sparse)
                }
                true => steps::kernel(&plan, &memory, index, engine.allows_bf16).map(StepKernel::Sliced),
                false => choose_kernel(engine, &plan, step).map(StepKernel::Whole),
            };
            kernel.with_context(|| step.node.describe())
        };
        let kernels = plan.steps.iter().enumerate().map(kernel).collect::<Result<_>>()?;
        let mut storages: Vec<Slot> =
            plan.steps.iter().flat_map(Step::reads).chain(plan.outputs.iter().copied()).collect();
        storages.iter_mut().for_each(|slot| *slot = memory.views[*slot].storage);
        storages.sort_unstable();
        storages.dedup();
        let constant = |slot: Slot| Some((slot, Stored::Array(engine.upload(plan.values[slot].value.clone()?))));
        let constants = storages.into_iter().filter_map(constant).collect();
        let has_levels = plan.steps.iter().filter_map(Step::any_chain).any(qat_plan::chain::Chain::stores_levels);
        Ok(Self { handovers: handovers(&plan, &memory), plan, memory, peak_bytes, kernels, constants, has_levels })
    }

    /// False if a value cannot be stored as levels.
    fn run(&self, engine: &Cpu, inputs: Vec<Stored>, take: &mut Take) -> Result<bool> {
        let mut arena = engine.pool.take_arena(self.memory.arena_bytes)?;
        let outcome = self.run_in(engine, inputs, bytemuck::cast_slice_mut(&mut arena), take);
        engine.pool.give_back_arena(arena);
        engine.pool.age();
        outcome
    }

    fn run_in(&self, engine: &Cpu, inputs: Vec<Stored>, arena: &mut [u8], take: &mut Take) -> Result<bool> {
        let mut stored: Vec<Option<Box<Stored>>> = vec![None; self.plan.values.len()];
        let given = self.plan.inputs.iter().copied().zip(inputs);
        self.constants.iter().cloned().chain(given).for_each(|(slot, value)| stored[slot] = Some(Box::new(value)));

        for (index, (step, kernel)) in self.plan.steps.iter().zip(&self.kernels).enumerate() {
            self.hand_over(engine, index, &mut stored, take)?;
            let began = engine.profiler.is_some().then(Instant::now);
            for slot in step.reads().filter(|_| self.memory.is_sliced[index]) {
                stored[self.memory.views[slot].storage].iter_mut().for_each(|value| value.make_dense());
            }
            let outcome = match kernel {
                StepKernel::Sparse(gradient) => {
                    let operands = Call::new(&self.memory, step, &stored, arena, &mut []).operands;
                    let result = gradient.run(&operands, &engine.pool.sparse);
                    result
                        .map(|tensor| stored[step.results[0]] = Some(Box::new(Stored::Array(Array::Float(tensor)))))
                        .map(|()| Some(""))
                }
                StepKernel::Sliced(kernel) => self.run_sliced(engine, step, kernel, &mut stored, arena),
                StepKernel::Whole(kernel) => self.run_whole(engine, index, kernel, &mut stored).map(|()| Some("")),
            };
            let Some(method) = outcome.with_context(|| step.node.describe())? else { return Ok(false) };
            for value in self.memory.dying[index].iter().filter_map(|&slot| stored[slot].take()) {
                if let Stored::Array(array) = *value {
                    engine.recycle(array);
                }
            }
            if let (Some(profiler), Some(began)) = (&engine.profiler, began) {
                let multiply_adds = if let StepKernel::Sliced(kernel) = kernel { kernel.multiply_adds } else { 0 };
                profiler.record(began.elapsed(), step, &self.memory, method, multiply_adds);
            }
        }
        self.hand_over(engine, self.plan.steps.len(), &mut stored, take).map(|()| true)
    }

    /// The run keeps no handle on them, so whoever takes them may write to them without a copy.
    fn hand_over(&self, engine: &Cpu, steps: usize, stored: &mut [Option<Box<Stored>>], take: &mut Take) -> Result<()> {
        let first = self.handovers.partition_point(|(after, _)| *after < steps);
        let mut due = self.handovers[first..].iter().take_while(|(after, _)| *after == steps).peekable();
        let view = |position: usize| &self.memory.views[self.plan.outputs[position]];
        while let Some(&(_, position)) = due.next() {
            let (own, dtype) = (view(position), self.plan.values[self.plan.outputs[position]].dtype);
            let is_shared = due.peek().is_some_and(|(_, next)| view(*next).storage == own.storage);
            let value = if is_shared { stored[own.storage].clone() } else { stored[own.storage].take() };
            let array = value.context("a kernel left out one of its outputs")?.into_array(engine);
            take(position, Buffer::new::<Cpu>(dtype, own.shape.clone(), array.reshape(&own.shape)));
        }
        Ok(())
    }

    fn run_sliced(
        &self,
        engine: &Cpu,
        step: &Step,
        kernel: &SlicedKernel,
        stored: &mut [Option<Box<Stored>>],
        arena: &mut [u8],
    ) -> Result<Option<&'static str>> {
        let outside = step.results.iter().filter(|&&slot| self.memory.offsets[slot].is_none());
        let mut results: Vec<(Slot, FlexTensor)> = outside.map(|&slot| (slot, self.allocate(engine, slot))).collect();
        let outcome = (kernel.run)(Call::new(&self.memory, step, stored, arena, &mut results));
        for (slot, tensor) in results {
            let array = match self.memory.views[slot].element {
                Element::Float => Array::Float(tensor),
                Element::Int => Array::Int(tensor),
                _ => Array::Bool(tensor),
            };
            stored[slot] = Some(Box::new(Stored::Array(array)));
        }
        outcome
    }

    fn allocate(&self, engine: &Cpu, slot: Slot) -> FlexTensor {
        let view = &self.memory.views[slot];
        let count = view.shape.iter().product();
        match view.element {
            Element::Float => engine.pool.take(count).into_array().float(),
            Element::Int => FlexTensor::zeros(Shape::from([count]), DType::I64),
            _ => FlexTensor::zeros(Shape::from([count]), DType::Bool(BoolDType::Native)),
        }
    }

    fn run_whole(
        &self,
        engine: &Cpu,
        index: usize,
        kernel: &Kernel<Flex>,
        stored: &mut [Option<Box<Stored>>],
    ) -> Result<()> {
        let step = &self.plan.steps[index];
        let operand = |position| {
            let view = &self.memory.views[step.operand(position)?];
            Some(stored[view.storage].clone()?.into_array(engine).reshape(&view.shape))
        };
        let mut operands =
            Operands { inputs: (0..step.operands.len()).map(operand).collect(), destinations: Vec::new() };
        // An operand that dies here is then the kernel's alone, to overwrite.
        self.memory.dying[index].iter().for_each(|&slot| stored[slot] = None);
        let results = kernel(&mut operands)?;
        for (&slot, array) in
            step.results.iter().zip(results).zip(&step.wanted).filter_map(|(pair, wanted)| wanted.then_some(pair))
        {
            stored[slot] = Some(Box::new(Stored::Array(array.reshape(&self.memory.views[slot].shape))));
        }
        operands.inputs.into_iter().flatten().for_each(|array| engine.recycle(array));
        Ok(())
    }
}

/// Outputs that share their memory are neighbours.
fn handovers(plan: &Plan, memory: &Memory) -> Vec<(usize, usize)> {
    let mut done_after = vec![0; plan.values.len()];
    for (index, step) in plan.steps.iter().enumerate() {
        step.reads()
            .chain(step.results.iter().copied())
            .for_each(|slot| done_after[memory.views[slot].storage] = index + 1);
    }
    let storage = |position: usize| memory.views[plan.outputs[position]].storage;
    let mut handovers: Vec<_> =
        (0..plan.outputs.len()).map(|position| (done_after[storage(position)], position)).collect();
    handovers.sort_by_key(|&(after, position)| (after, storage(position)));
    handovers
}
