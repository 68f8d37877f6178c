//! The values of a run, as our kernels take them.

use cubecl::server::Handle;
use qat_kernels_gpu::{BoundChain, CheckId, Operand, Parameter, Storage, View};
use qat_plan::chain::{Chain, Kind};
use qat_plan::memory::Memory;
use qat_plan::{Levels, Plan, Slot};

/// The values that a step may read and write.
pub struct Values<'a> {
    /// The plan.
    pub plan: &'a Plan,
    /// Its layout.
    pub memory: &'a Memory,
    /// The buffer of each value that owns memory and is alive, by slot.
    pub buffers: &'a [Option<Handle>],
}

/// How the elements of a value are stored.
pub fn storage(plan: &Plan, memory: &Memory, slot: Slot) -> Storage {
    Storage::of(
        memory.views[slot].element,
        Kind::of(plan.values[slot].dtype),
    )
}

impl<'a> Values<'a> {
    /// The buffer that a value lies in.
    pub fn buffer(&self, slot: Slot) -> &'a Handle {
        self.buffers[self.memory.views[slot].storage]
            .as_ref()
            .expect("a value has its buffer while steps touch it")
    }

    /// A value, where it lies.
    pub fn view(&self, slot: Slot) -> View<'a> {
        let view = &self.memory.views[slot];
        View {
            handle: self.buffer(slot),
            storage: storage(self.plan, self.memory, slot),
            start: view.part_start.unwrap_or(0),
            shape: view.shape.clone(),
            strides: view.strides.clone(),
        }
    }

    /// A scale or a zero point.
    pub fn parameter(&self, slot: Slot) -> Parameter<'a> {
        match self.plan.number(slot) {
            Some(number) => Parameter::Known(number),
            None => Parameter::Stored(self.view(slot)),
        }
    }

    /// An operand of a layer, which may be stored as levels.
    pub fn operand(&self, slot: Slot, levels: Option<Levels>) -> Operand<'a> {
        let view = self.view(slot);
        match levels {
            None => Operand::plain(view),
            Some(levels) => Operand {
                view,
                scale: self.parameter(levels.scale),
                zero_point: self.parameter(levels.zero_point),
                offset: levels.offset,
            },
        }
    }

    /// The view of each of a chain's reads, or `None` for those that are `unstored`.
    pub fn reads(&self, chain: &Chain, unstored: &[Slot]) -> Vec<Option<View<'a>>> {
        let view = |slot: Slot| (!unstored.contains(&slot)).then(|| self.view(slot));
        chain.reads.iter().map(|read| view(read.slot)).collect()
    }

    /// The chain of the step with this index, or its layer's epilogue, with its tensors.
    pub fn bound_chain(&self, index: usize, check: CheckId) -> BoundChain<'a> {
        let step = &self.plan.steps[index];
        let chain = step.any_chain().expect("the step has a chain");
        let raw = step.layer().map(|layer| layer.raw);
        BoundChain {
            chain,
            order: &self.memory.orders[index],
            inputs: self.reads(chain, raw.as_slice()),
            outputs: step.results.iter().map(|&slot| self.buffer(slot)).collect(),
            check,
        }
    }
}
