//! Float buffers for our kernels, and slice views of burn's tensors.
//!
//! The system allocator returns large blocks to the kernel, so fresh ones cost a page fault per 4 KiB: more than a
//! FakeQuant over the same memory. Dead buffers are therefore kept for the next step.

use std::collections::HashMap;
use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, MutexGuard, PoisonError};

use burn_backend::{Shape, TensorData};
use burn_flex::{Flex, FlexTensor, Layout};

use crate::array::Array;
use crate::kernel::Operands;

/// Smaller buffers come from the allocator's own free lists.
const SMALLEST_KEPT: usize = 4096;
/// A size that this many runs have not asked for belongs to an input shape that has passed.
const RUNS_KEPT: u32 = 4;

#[derive(Default)]
pub struct Memory(Mutex<HashMap<usize, Shelf>>);

/// The buffers of one length.
#[derive(Default)]
struct Shelf {
    free: Vec<FlexTensor>,
    /// Taking back no more than was lent keeps burn's own allocations from piling up here.
    lent: usize,
    idle_runs: u32,
}

impl Memory {
    fn shelves(&self) -> MutexGuard<'_, HashMap<usize, Shelf>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A buffer that holds anything.
    pub fn take(&self, length: usize) -> Owned {
        let kept = (length >= SMALLEST_KEPT).then(|| {
            let mut shelves = self.shelves();
            let shelf = shelves.entry(length).or_default();
            (shelf.lent, shelf.idle_runs) = (shelf.lent + 1, 0);
            shelf.free.pop()
        });
        Owned(kept.flatten().unwrap_or_else(|| FlexTensor::from_data(TensorData::new(vec![0f32; length], [length]))))
    }

    pub fn give_back(&self, tensor: FlexTensor) {
        let length = tensor.storage::<f32>().len();
        if length >= SMALLEST_KEPT
            && tensor.is_unique()
            && let Some(shelf) = self.shelves().get_mut(&length).filter(|shelf| shelf.lent > 0)
        {
            shelf.lent -= 1;
            shelf.free.push(tensor.with_layout(Layout::contiguous(Shape::from([length]))));
        }
    }

    pub fn age(&self) {
        self.shelves().retain(|_, shelf| {
            shelf.idle_runs += 1;
            shelf.idle_runs <= RUNS_KEPT
        });
    }

    /// An operand's values in a buffer that may be overwritten: its own if possible, or else a copy.
    pub fn own(&self, operands: &mut Operands<Flex>, index: usize) -> Owned {
        Owned::take_from(operands, index).unwrap_or_else(|| {
            let values = read(operands, index);
            let mut copy = self.take(values.len());
            copy.copy_from_slice(&values);
            copy
        })
    }
}

/// Contiguous floats that nothing else refers to.
pub struct Owned(FlexTensor);

impl Owned {
    /// Takes an operand that is at its last use and fills its buffer.
    pub fn take_from(operands: &mut Operands<Flex>, index: usize) -> Option<Self> {
        let Some(Array::Float(tensor)) = operands.get(index) else { return None };
        let fills_buffer = tensor.as_slice::<f32>()?.len() == tensor.storage::<f32>().len();
        (tensor.is_unique() && fills_buffer).then(|| Self(operands.take(index).float()))
    }

    pub fn into_array(self) -> Array<Flex> {
        Array::Float(self.0)
    }
}

impl Deref for Owned {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        self.0.storage()
    }
}

impl DerefMut for Owned {
    fn deref_mut(&mut self) -> &mut [f32] {
        self.0.storage_mut()
    }
}

/// Contiguous floats, shared with the operand where its layout allows.
pub struct Shared(FlexTensor);

impl Deref for Shared {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        self.0.as_slice().expect("made contiguous when it was read")
    }
}

pub fn read_optional(operands: &Operands<Flex>, index: usize) -> Option<Shared> {
    let tensor = operands.get(index)?.clone().float();
    Some(Shared(if tensor.as_slice::<f32>().is_some() { tensor } else { tensor.to_contiguous() }))
}

/// Leaves the operand in place, so that the program can recycle it.
pub fn read(operands: &Operands<Flex>, index: usize) -> Shared {
    read_optional(operands, index).expect("the shape rule has required this input")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_are_reused_until_their_size_goes_out_of_use() {
        let memory = Memory::default();
        let first = memory.take(SMALLEST_KEPT);
        let address = first.as_ptr();
        memory.give_back(first.0);
        let second = memory.take(SMALLEST_KEPT);
        assert_eq!(second.as_ptr(), address);

        let still_shared = second.0.clone();
        memory.give_back(second.0);
        assert!(memory.shelves()[&SMALLEST_KEPT].free.is_empty());
        memory.give_back(still_shared);
        (0..=RUNS_KEPT).for_each(|_| memory.age());
        assert!(memory.shelves().is_empty());
    }
}
