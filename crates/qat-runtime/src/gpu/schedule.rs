//! A fused plan with its storage types and its kernels, and the loop that launches its steps.
//!
//! Each value that owns memory has a buffer from its step to its last use. Chains and layers read views
//! of those buffers. The other steps take and return dense arrays, as burn's operators do.

use anyhow::{Context, Result, ensure};
use burn_cubecl::CubeBackend;
use cubecl::server::Handle;
use qat_graph::show_dims;
use qat_kernels_gpu::{MAX_WORDS, Work};
use qat_plan::chain::{Chain, Kind};
use qat_plan::memory::Memory;
use qat_plan::{Fusions, OutOfMemory, Plan, Slot, Step};

use super::engine::GpuEngine;
use super::kernels::{self, Values, ViewKernel, storage};
use super::tensors::{self, GpuArray};
use crate::buffer::Buffer;
use crate::engine::Engine;
use crate::kernel::{Kernel, Operands};
use crate::program::choose_kernel;
use crate::runnable::Runnable;

/// All that a run of a plan needs, but for its inputs.
pub struct Schedule {
    /// The engine that the kernels run on.
    pub engine: GpuEngine,
    /// The plan, as it has been fused.
    pub plan: Plan,
    memory: Memory,
    /// The kernel of each step.
    pub kernels: Vec<StepKernel>,
    constants: Vec<(Slot, Handle)>,
}

/// The kernel of one step.
pub enum StepKernel {
    /// It reads views, and fills the buffers that it is given.
    OnViews(ViewKernel),
    /// It takes and returns dense arrays.
    Whole(Kernel<CubeBackend>),
}

impl Schedule {
    /// Fuses the plan, lays it out, chooses its kernels, and uploads its constants.
    pub fn new(engine: &GpuEngine, mut plan: Plan, limits: Fusions) -> Result<Self> {
        plan.fuse(limits);
        let memory = Memory::plan(&mut plan, limits);
        let kernel = |(index, step): (usize, &Step)| {
            ensure_fits(engine, &plan, &memory, step)?;
            let kernel = match kernels::on_views(engine, &plan, &memory, index) {
                Ok(Some(kernel)) => Ok(StepKernel::OnViews(kernel)),
                Ok(None) => choose_kernel(engine, &plan, step).map(StepKernel::Whole),
                Err(error) => Err(error),
            };
            kernel.with_context(|| step.node.describe())
        };
        let kernels = plan.steps.iter().enumerate().map(kernel);
        let kernels = kernels.collect::<Result<_>>()?;
        let upload = |slot: Slot| {
            let array = engine.upload(plan.values[slot].value.clone()?);
            Some((slot, tensors::of(&array).handle.clone()))
        };
        let constants = memory.storages_in_use(&plan).into_iter().filter_map(upload);
        Ok(Self {
            engine: engine.clone(),
            constants: constants.collect(),
            plan,
            memory,
            kernels,
        })
    }

    /// Whether any value is stored as levels. Only then can a run ask for floats.
    pub fn has_levels(&self) -> bool {
        let mut chains = self.plan.steps.iter().filter_map(Step::any_chain);
        chains.any(Chain::stores_levels)
    }

    /// Launches every step, and returns the plan's outputs.
    ///
    /// `destinations` is empty, or offers a dense array for each output, which its kernel is free to
    /// ignore.
    pub fn run(&self, inputs: Vec<GpuArray>, destinations: &[GpuArray]) -> Result<Vec<GpuArray>> {
        let mut buffers = vec![None; self.plan.values.len()];
        for (slot, handle) in &self.constants {
            buffers[*slot] = Some(handle.clone());
        }
        for (&slot, array) in self.plan.inputs.iter().zip(inputs) {
            buffers[slot] = Some(self.dense_buffer(array));
        }
        for (&slot, destination) in self.plan.outputs.iter().zip(destinations) {
            // Until a step has made its result, the slot holds the place for it.
            let place = || tensors::of(destination).handle.clone();
            buffers[self.memory.views[slot].storage].get_or_insert_with(place);
        }
        for (index, step) in self.plan.steps.iter().enumerate() {
            self.engine.gpu.count(|| self.bytes_moved(step));
            match &self.kernels[index] {
                StepKernel::OnViews(kernel) => self.run_on_views(step, kernel, &mut buffers),
                StepKernel::Whole(kernel) => self
                    .run_whole(index, kernel, &mut buffers)
                    .with_context(|| step.node.describe())?,
            }
            for &slot in &self.memory.dying[index] {
                buffers[slot] = None;
            }
        }
        let output = |&slot: &Slot| {
            self.array(slot, &buffers)
                .context("a kernel left out one of its outputs")
        };
        self.plan.outputs.iter().map(output).collect()
    }

    /// Gives the outputs of a run their planned types and shapes.
    pub fn output_buffers(&self, arrays: Vec<GpuArray>) -> Vec<Buffer> {
        let buffer = |(&slot, array): (&Slot, _)| {
            Buffer::new::<GpuEngine>(self.plan.values[slot].dtype, self.plan.shape(slot), array)
        };
        self.plan.outputs.iter().zip(arrays).map(buffer).collect()
    }

    fn run_on_views(&self, step: &Step, kernel: &ViewKernel, buffers: &mut [Option<Handle>]) {
        for &slot in &step.results {
            let bytes = bytes_of(&self.plan, &self.memory, slot);
            buffers[slot].get_or_insert_with(|| self.engine.gpu.client().empty(bytes));
        }
        let values = Values {
            plan: &self.plan,
            memory: &self.memory,
            buffers,
        };
        kernel(&self.engine.gpu, step, &values);
    }

    fn run_whole(
        &self,
        index: usize,
        kernel: &Kernel<CubeBackend>,
        buffers: &mut [Option<Handle>],
    ) -> Result<()> {
        let step = &self.plan.steps[index];
        let operand = |position| self.array(step.operand(position)?, buffers);
        let mut operands = Operands {
            inputs: (0..step.operands.len()).map(operand).collect(),
            destinations: step
                .results
                .iter()
                .map(|&slot| self.array(slot, buffers))
                .collect(),
        };
        // An operand that dies here is then the kernel's alone, to overwrite.
        for &slot in &self.memory.dying[index] {
            buffers[slot] = None;
        }
        let results = kernel(&mut operands)?;
        for ((&slot, array), &is_wanted) in step.results.iter().zip(results).zip(&step.wanted) {
            buffers[slot] = is_wanted.then(|| self.dense_buffer(array));
        }
        Ok(())
    }

    /// A dense value as an array, if it has a buffer.
    fn array(&self, slot: Slot, buffers: &[Option<Handle>]) -> Option<GpuArray> {
        let view = &self.memory.views[slot];
        let kind = Kind::of(self.plan.values[slot].dtype);
        Some(
            self.engine
                .array(kind, &view.shape, buffers[view.storage].clone()?),
        )
    }

    fn dense_buffer(&self, array: GpuArray) -> Handle {
        tensors::of(&self.engine.dense(array)).handle.clone()
    }

    /// The bytes of a step's results, and of the elements that it reads.
    fn bytes_moved(&self, step: &Step) -> Work {
        let mut slots: Vec<Slot> = step.reads().chain(step.results.clone()).collect();
        slots.sort_unstable();
        slots.dedup();
        let bytes = |slot: Slot| {
            let owner = self.memory.views[slot].storage;
            // A view may be a part of its buffer, or repeat it.
            bytes_of(&self.plan, &self.memory, slot).min(bytes_of(&self.plan, &self.memory, owner))
        };
        Work::of_bytes(slots.into_iter().map(bytes).sum())
    }
}

/// The number of a value's elements.
fn count_of(memory: &Memory, slot: Slot) -> usize {
    let sizes = memory.views[slot].shape.iter();
    sizes.fold(1, |count, &size| count.saturating_mul(size))
}

/// The size of a buffer for a value.
fn bytes_of(plan: &Plan, memory: &Memory, slot: Slot) -> usize {
    storage(plan, memory, slot).bytes(count_of(memory, slot))
}

/// Refuses a step with a tensor that no buffer of the device holds, or no kernel can index.
fn ensure_fits(engine: &GpuEngine, plan: &Plan, memory: &Memory, step: &Step) -> Result<()> {
    let max_bytes = engine.largest_buffer();
    // A layer's raw result reaches memory where its depth is split.
    let raw = step.layer().map(|layer| layer.raw);
    for slot in step.reads().chain(step.results.clone()).chain(raw) {
        let bytes = match count_of(memory, slot) {
            count @ MAX_WORDS.. => count.saturating_mul(4),
            _ => bytes_of(plan, memory, slot),
        };
        ensure!(
            bytes <= max_bytes,
            OutOfMemory(format!(
                "{}: a tensor of shape {} takes {} MiB, which does not fit in this device's memory, \
                 whose largest buffer has {} MiB",
                step.node.describe(),
                show_dims(&plan.values[slot].shape),
                bytes.div_ceil(1 << 20),
                max_bytes >> 20
            ))
        );
    }
    Ok(())
}

/// A schedule that runs inside another, as a time loop's step does. The outer one is what gets
/// captured.
impl Runnable for Schedule {
    fn start(&mut self, inputs: Vec<Buffer>) -> Result<Vec<Buffer>> {
        let inputs = inputs
            .into_iter()
            .map(|buffer| buffer.into_array(&self.engine));
        let outputs = Self::run(self, inputs.collect::<Result<_>>()?, &[])?;
        Ok(self.output_buffers(outputs))
    }
}
