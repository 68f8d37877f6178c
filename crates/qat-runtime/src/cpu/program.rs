//! Runs a plan on the CPU.
//!
//! Most values lie in the arena. Those that burn or the caller sees are whole tensors from a pool, which our kernels
//! read and write as slices too, so nothing is copied between the two.

use std::sync::OnceLock;
use std::time::Instant;

use anyhow::{Context, Result};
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
use crate::program::{Runnable, choose_kernel};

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
    kernels: Vec<StepKernel>,
    constants: Vec<(Slot, Stored)>,
    /// Then a run keeps its inputs, as it may need them again.
    has_levels: bool,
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
    fn start(&mut self, inputs: Vec<Buffer>) -> Result<Vec<Buffer>> {
        let inputs =
            inputs.into_iter().map(|buffer| Stored::of_buffer(buffer, &self.engine)).collect::<Result<Vec<_>>>()?;
        let kept = self.with_levels.has_levels.then(|| inputs.clone());
        if let Some(outputs) = self.with_levels.run(&self.engine, inputs)? {
            return Ok(outputs);
        }
        if self.with_floats.get().is_none() {
            _ = self.with_floats.set(Schedule::new(&self.engine, self.plan.clone(), false)?);
        }
        let outputs = self.with_floats.get().zip(kept).map(|(schedule, inputs)| schedule.run(&self.engine, inputs));
        outputs.transpose()?.flatten().context("a run with floats alone asked for floats")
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
        super::room::ensure_fits(memory.peak_bytes(&plan), engine.pool.held_bytes())?;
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
        Ok(Self { plan, memory, kernels, constants, has_levels })
    }

    /// `None` if a value cannot be stored as levels.
    fn run(&self, engine: &Cpu, inputs: Vec<Stored>) -> Result<Option<Vec<Buffer>>> {
        let mut arena = engine.pool.take_arena(self.memory.arena_bytes)?;
        let outputs = self.run_in(engine, inputs, bytemuck::cast_slice_mut(&mut arena));
        engine.pool.give_back_arena(arena);
        engine.pool.age();
        outputs
    }

    fn run_in(&self, engine: &Cpu, inputs: Vec<Stored>, arena: &mut [u8]) -> Result<Option<Vec<Buffer>>> {
        let mut stored: Vec<Option<Box<Stored>>> = vec![None; self.plan.values.len()];
        let given = self.plan.inputs.iter().copied().zip(inputs);
        self.constants.iter().cloned().chain(given).for_each(|(slot, value)| stored[slot] = Some(Box::new(value)));

        for (index, (step, kernel)) in self.plan.steps.iter().zip(&self.kernels).enumerate() {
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
            let Some(method) = outcome.with_context(|| step.node.describe())? else { return Ok(None) };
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
        let output = |&slot: &Slot| {
            let (view, dtype) = (&self.memory.views[slot], self.plan.values[slot].dtype);
            let value = stored[view.storage].clone().context("a kernel left out one of its outputs")?;
            Ok(Buffer::new::<Cpu>(dtype, view.shape.clone(), value.into_array(engine).reshape(&view.shape)))
        };
        self.plan.outputs.iter().map(output).collect::<Result<_>>().map(Some)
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
