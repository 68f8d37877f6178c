//! A fused plan with its memory layout and its kernels, and the loop that runs its steps.
//!
//! Most values lie in the arena. Those that burn or the caller sees are whole tensors from a pool,
//! which our kernels read and write as slices too, so nothing is copied between the two.

use std::time::Instant;

use anyhow::{Context, Result};
use burn_backend::{AllocationProperty, BoolDType, Bytes, DType, Shape, TensorData};
use burn_flex::{Flex, FlexTensor};
use qat_graph::Tensor;
use qat_plan::chain::Chain;
use qat_plan::memory::{Element, Memory, SPARSE_STEP};
use qat_plan::{Fusions, Plan, Slot, Step};

use super::Cpu;
use super::embedding::GatherGradient;
use super::slices::{Outcome, SlicedKernel, StepSlices, Stored, StoredSlots};
use super::steps;
use crate::array::Array;
use crate::buffer::Buffer;
use crate::engine::Engine;
use crate::kernel::{Kernel, Operands};
use crate::program::choose_kernel;
use crate::runnable::OnOutput;

/// The most tensors that a chain reads and writes, about half of which are scales and zero points.
/// More would no longer find their registers in L1.
const MAX_CHAIN_TENSORS: usize = 20;
/// The longest row that a chain reduces. It keeps a row of every live term in the cache.
const MAX_ROW_LENGTH: usize = 1 << 16;

/// With more bytes of constants than this, those that are mapped from a file leave the memory
/// after each step that reads them.
const MAX_RESIDENT_BYTES: usize = 3 << 30;

/// How a schedule stores the results of quantizers.
#[derive(Clone, Copy, PartialEq)]
pub enum QuantizedStorage {
    /// As one byte for each element, where the readers can take that.
    AsLevels,
    /// As the floats that the levels stand for.
    AsFloats,
}

/// How a run ended, short of an error.
#[derive(Clone, Copy, PartialEq)]
pub enum RunEnd {
    /// Every output has been handed over.
    Finished,
    /// It stopped at a value that cannot be stored as levels.
    NeedsFloats,
}

/// All that a run of a plan needs, but for its inputs and its memory.
pub struct Schedule {
    plan: Plan,
    memory: Memory,
    peak_bytes: usize,
    /// The kernel of each step.
    kernels: Vec<StepKernel>,
    constants: Vec<(Slot, Stored)>,
    /// Whether the constants take more than [`MAX_RESIDENT_BYTES`].
    evicts_constants: bool,
    has_levels: bool,
    /// When each output leaves the run, earliest first.
    handovers: Vec<Handover>,
}

/// The kernel of one step.
enum StepKernel {
    /// It reads and writes slices.
    Sliced(SlicedKernel),
    /// It reads slices, but brings its own result.
    Sparse(GatherGradient),
    /// It takes and returns burn's tensors.
    Whole(Kernel<Flex>),
}

/// The point at which the run is done with an output.
struct Handover {
    /// The number of steps after which nothing writes or reads it any more.
    after_steps: usize,
    /// Its position among the plan's outputs.
    position: usize,
}

impl Schedule {
    /// Fuses the plan, lays out its memory, and chooses its kernels. It fails if the plan does not
    /// fit in memory.
    pub fn new(engine: &Cpu, mut plan: Plan, quantized: QuantizedStorage) -> Result<Self> {
        let limits = Fusions {
            chain_tensors: MAX_CHAIN_TENSORS,
            integer_sums: true,
            max_row_length: MAX_ROW_LENGTH,
            rows_anywhere: true,
            layers: true,
            levels: quantized == QuantizedStorage::AsLevels,
            ..Fusions::default()
        };
        plan.fuse(limits);
        let memory = Memory::plan(&mut plan, limits);
        let peak_bytes = memory.peak_bytes(&plan);
        engine.pool.make_room(peak_bytes)?;
        let kernel = |(index, step): (usize, &Step)| {
            StepKernel::new(engine, &plan, &memory, index).with_context(|| step.node.describe())
        };
        let kernels = plan
            .steps
            .iter()
            .enumerate()
            .map(kernel)
            .collect::<Result<_>>()?;
        let constants = upload_constants(engine, &plan, &memory);
        let bytes_of = |&(slot, _): &(Slot, Stored)| memory.views[slot].bytes();
        let constant_bytes: usize = constants.iter().map(bytes_of).sum();
        let has_levels = plan
            .steps
            .iter()
            .filter_map(Step::any_chain)
            .any(Chain::stores_levels);
        let handovers = handovers(&plan, &memory);
        Ok(Self {
            plan,
            memory,
            peak_bytes,
            kernels,
            evicts_constants: constant_bytes > MAX_RESIDENT_BYTES,
            constants,
            has_levels,
            handovers,
        })
    }

    /// The most bytes that a run holds at once.
    pub fn peak_bytes(&self) -> usize {
        self.peak_bytes
    }

    /// Whether any value is stored as levels. Only then can a run end with [`RunEnd::NeedsFloats`].
    pub fn has_levels(&self) -> bool {
        self.has_levels
    }

    /// Runs the steps, and gives each output to `on_output` as soon as the run is done with it.
    pub fn run(
        &self,
        engine: &Cpu,
        inputs: Vec<Stored>,
        on_output: &mut OnOutput,
    ) -> Result<RunEnd> {
        let mut arena = engine.pool.take_arena(self.memory.arena_bytes)?;
        let end = self.run_in(
            engine,
            inputs,
            bytemuck::cast_slice_mut(&mut arena),
            on_output,
        );
        engine.pool.give_back_arena(arena);
        engine.sparse.age();
        engine.pool.age();
        end
    }

    /// Runs the steps in an arena that is large enough.
    fn run_in(
        &self,
        engine: &Cpu,
        inputs: Vec<Stored>,
        arena: &mut [u8],
        on_output: &mut OnOutput,
    ) -> Result<RunEnd> {
        let mut stored: Vec<Option<Box<Stored>>> = vec![None; self.plan.values.len()];
        let given = self.plan.inputs.iter().copied().zip(inputs);
        for (slot, value) in self.constants.iter().cloned().chain(given) {
            stored[slot] = Some(Box::new(value));
        }

        for (index, step) in self.plan.steps.iter().enumerate() {
            self.hand_over(engine, index, &mut stored, on_output)?;
            let began = engine.profiler.is_some().then(Instant::now);
            let outcome = self.run_step(engine, index, &mut stored, arena);
            let method = match outcome.with_context(|| step.node.describe())? {
                Outcome::Done => "",
                Outcome::DoneBy(method) => method,
                Outcome::NeedsFloats => return Ok(RunEnd::NeedsFloats),
            };
            for slot in step.reads().filter(|_| self.evicts_constants) {
                if let Some(constant) = &self.plan.values[self.memory.views[slot].storage].value {
                    constant.evict();
                }
            }
            for &slot in &self.memory.dying[index] {
                if let Some(value) = stored[slot].take()
                    && let Stored::Array(array) = *value
                {
                    engine.recycle(array);
                }
            }
            if let (Some(profiler), Some(began)) = (&engine.profiler, began) {
                let multiply_adds = self.kernels[index].multiply_adds();
                profiler.record(began.elapsed(), step, &self.memory, method, multiply_adds);
            }
        }
        self.hand_over(engine, self.plan.steps.len(), &mut stored, on_output)?;
        Ok(RunEnd::Finished)
    }

    /// Gives away the outputs that are due after so many steps. The run keeps no handle on them, so
    /// whoever takes them may write to them without a copy.
    fn hand_over(
        &self,
        engine: &Cpu,
        steps: usize,
        stored: &mut StoredSlots,
        on_output: &mut OnOutput,
    ) -> Result<()> {
        let first = self
            .handovers
            .partition_point(|handover| handover.after_steps < steps);
        let mut due = self.handovers[first..]
            .iter()
            .take_while(|handover| handover.after_steps == steps)
            .peekable();
        let view = |position: usize| &self.memory.views[self.plan.outputs[position]];
        while let Some(&Handover { position, .. }) = due.next() {
            let own = view(position);
            let dtype = self.plan.values[self.plan.outputs[position]].dtype;
            let is_shared = due
                .peek()
                .is_some_and(|next| view(next.position).storage == own.storage);
            let value = if is_shared {
                stored[own.storage].clone()
            } else {
                stored[own.storage].take()
            };
            let array = value
                .context("a kernel left out one of its outputs")?
                .into_array(engine);
            on_output(
                position,
                Buffer::new::<Cpu>(dtype, own.shape.clone(), array.reshape(&own.shape)),
            );
        }
        Ok(())
    }

    /// Runs the step with this index, and puts the results that lie outside the arena into
    /// `stored`.
    fn run_step(
        &self,
        engine: &Cpu,
        index: usize,
        stored: &mut StoredSlots,
        arena: &mut [u8],
    ) -> Result<Outcome> {
        let step = &self.plan.steps[index];
        if self.memory.is_sliced[index] {
            for slot in step.reads() {
                if let Some(value) = &mut stored[self.memory.views[slot].storage] {
                    value.make_dense();
                }
            }
        }
        match &self.kernels[index] {
            StepKernel::Sliced(kernel) => self.run_sliced(engine, step, kernel, stored, arena),
            StepKernel::Sparse(kernel) => {
                let operands = StepSlices::new(&self.memory, step, stored, arena, &mut []).operands;
                let gradient = kernel.run(&operands, &engine.sparse)?;
                store(stored, step.results[0], Array::Float(gradient));
                Ok(Outcome::Done)
            }
            StepKernel::Whole(kernel) => {
                self.run_whole(engine, index, kernel, stored)?;
                Ok(Outcome::Done)
            }
        }
    }

    /// Allocates the results that lie outside the arena, and calls a sliced kernel.
    fn run_sliced(
        &self,
        engine: &Cpu,
        step: &Step,
        kernel: &SlicedKernel,
        stored: &mut StoredSlots,
        arena: &mut [u8],
    ) -> Result<Outcome> {
        let outside = step
            .results
            .iter()
            .filter(|&&slot| self.memory.offsets[slot].is_none());
        let mut results: Vec<(Slot, FlexTensor)> = outside
            .map(|&slot| (slot, self.allocate(engine, slot)))
            .collect();
        let outcome = (kernel.run)(StepSlices::new(
            &self.memory,
            step,
            stored,
            arena,
            &mut results,
        ));
        for (slot, tensor) in results {
            let array = match self.memory.views[slot].element {
                Element::Float => Array::Float(tensor),
                Element::Int => Array::Int(tensor),
                _ => Array::Bool(tensor),
            };
            store(stored, slot, array);
        }
        outcome
    }

    /// A flat tensor for a result outside the arena.
    fn allocate(&self, engine: &Cpu, slot: Slot) -> FlexTensor {
        let view = &self.memory.views[slot];
        let count = view.shape.iter().product();
        match view.element {
            Element::Float => engine.pool.take(count).into_array().float(),
            Element::Int => FlexTensor::zeros(Shape::from([count]), DType::I64),
            _ => FlexTensor::zeros(Shape::from([count]), DType::Bool(BoolDType::Native)),
        }
    }

    /// Calls a kernel that takes and returns burn's tensors.
    fn run_whole(
        &self,
        engine: &Cpu,
        index: usize,
        kernel: &Kernel<Flex>,
        stored: &mut StoredSlots,
    ) -> Result<()> {
        let step = &self.plan.steps[index];
        let operand = |position| {
            let view = &self.memory.views[step.operand(position)?];
            Some(
                stored[view.storage]
                    .clone()?
                    .into_array(engine)
                    .reshape(&view.shape),
            )
        };
        let inputs = (0..step.operands.len()).map(operand).collect();
        let mut operands = Operands {
            inputs,
            destinations: Vec::new(),
        };
        // An operand that dies here is then the kernel's alone, to overwrite.
        for &slot in &self.memory.dying[index] {
            stored[slot] = None;
        }
        let results = kernel(&mut operands)?;
        for ((&slot, array), &is_wanted) in step.results.iter().zip(results).zip(&step.wanted) {
            if is_wanted {
                store(stored, slot, array.reshape(&self.memory.views[slot].shape));
            }
        }
        for array in operands.inputs.into_iter().flatten() {
            engine.recycle(array);
        }
        Ok(())
    }
}

impl StepKernel {
    /// Chooses the kernel for the step with this index.
    fn new(engine: &Cpu, plan: &Plan, memory: &Memory, index: usize) -> Result<Self> {
        let step = &plan.steps[index];
        if !memory.is_sliced[index] {
            choose_kernel(engine, plan, step).map(Self::Whole)
        } else if step.node.is(SPARSE_STEP) && step.fused.is_none() {
            GatherGradient::new(plan, step).map(Self::Sparse)
        } else {
            steps::kernel(engine, plan, memory, index).map(Self::Sliced)
        }
    }

    fn multiply_adds(&self) -> usize {
        match self {
            Self::Sliced(kernel) => kernel.multiply_adds,
            Self::Sparse(_) | Self::Whole(_) => 0,
        }
    }
}

fn store(stored: &mut StoredSlots, slot: Slot, array: Array<Flex>) {
    stored[slot] = Some(Box::new(Stored::Array(array)));
}

/// Returns a constant as an array. A float32 weight stays in the memory that the graph has for it,
/// which spares each plan a copy of the model.
fn shared_constant(engine: &Cpu, value: Tensor) -> Array<Flex> {
    if value.dtype() != qat_graph::DType::Float32 || value.len() <= 1 {
        return engine.upload(value);
    }
    let shape = value.shape().to_vec();
    let bytes = Bytes::from_shared(bytes::Bytes::from_owner(value), AllocationProperty::Native);
    let data = TensorData::from_bytes(bytes, shape, DType::F32);
    Array::Float(FlexTensor::from_data(data))
}

/// Uploads each constant that a step reads or that is an output, once however many views it has.
fn upload_constants(engine: &Cpu, plan: &Plan, memory: &Memory) -> Vec<(Slot, Stored)> {
    let constant = |slot: Slot| {
        let value = plan.values[slot].value.clone()?;
        Some((slot, Stored::Array(shared_constant(engine, value))))
    };
    memory
        .storages_in_use(plan)
        .into_iter()
        .filter_map(constant)
        .collect()
}

/// Finds when each output can leave the run, earliest first. Outputs that share their memory are
/// neighbours.
fn handovers(plan: &Plan, memory: &Memory) -> Vec<Handover> {
    let mut done_after = vec![0; plan.values.len()];
    for (index, step) in plan.steps.iter().enumerate() {
        for slot in step.reads().chain(step.results.iter().copied()) {
            done_after[memory.views[slot].storage] = index + 1;
        }
    }
    let storage = |position: usize| memory.views[plan.outputs[position]].storage;
    let handover = |position| Handover {
        after_steps: done_after[storage(position)],
        position,
    };
    let mut handovers: Vec<Handover> = (0..plan.outputs.len()).map(handover).collect();
    handovers.sort_by_key(|handover| (handover.after_steps, storage(handover.position)));
    handovers
}
