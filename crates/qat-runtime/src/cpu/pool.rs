//! The arena, float buffers for the values outside it, and slice views of burn's tensors.
//!
//! The system allocator returns large blocks to the kernel, so fresh ones cost a page fault per 4 KiB: more than a
//! FakeQuant over the same memory. Dead buffers are therefore kept for the next step.

use std::collections::HashMap;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Result, ensure};
use burn_backend::{Shape, TensorData};
use burn_flex::{Flex, FlexTensor, Layout};
use qat_kernels_cpu::{Scratch, with_huge_pages};

use super::room;
use crate::array::Array;
use crate::kernel::Operands;

/// A size that this many runs have not asked for belongs to an input shape that has passed.
pub const RUNS_KEPT: u32 = 4;

#[derive(Default)]
pub struct Pool {
    shelves: Mutex<HashMap<usize, Shelf>>,
    /// The plans of a device take turns with it.
    arena: Mutex<Option<Scratch>>,
    /// The peak of the last large plan that was found to fit.
    checked_peak: AtomicUsize,
    pub sparse: super::embedding::Sparse,
}

/// The buffers of one length.
#[derive(Default)]
struct Shelf {
    free: Vec<FlexTensor>,
    /// Taking back no more than was lent keeps burn's own allocations from piling up here.
    lent: usize,
    idle_runs: u32,
}

impl Pool {
    fn shelves(&self) -> MutexGuard<'_, HashMap<usize, Shelf>> {
        self.shelves.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn take_arena(&self, bytes: usize) -> Result<Scratch> {
        let kept =
            self.arena.lock().unwrap_or_else(PoisonError::into_inner).take().filter(|arena| 4 * arena.len() >= bytes);
        kept.or_else(|| Scratch::unpooled(bytes.div_ceil(4))).ok_or_else(|| room::too_much(bytes).into())
    }

    /// Fails unless a plan that takes so many bytes at its peak can run next.
    pub fn make_room(&self, peak_bytes: usize) -> Result<()> {
        // A plan that runs again finds its own buffers.
        if peak_bytes < room::MIN_CHECKED || self.checked_peak.load(Ordering::Relaxed) == peak_bytes {
            return Ok(());
        }
        if !room::fits(peak_bytes) {
            // What is kept was another plan's, and is mostly of other sizes.
            self.checked_peak.store(0, Ordering::Relaxed);
            self.shelves().clear();
            self.arena.lock().unwrap_or_else(PoisonError::into_inner).take();
            ensure!(room::fits(peak_bytes), room::too_much(peak_bytes));
        }
        self.checked_peak.store(peak_bytes, Ordering::Relaxed);
        Ok(())
    }

    pub fn give_back_arena(&self, arena: Scratch) {
        *self.arena.lock().unwrap_or_else(PoisonError::into_inner) = Some(arena);
    }

    /// A buffer that holds anything.
    pub fn take(&self, length: usize) -> Owned {
        let kept = {
            let mut shelves = self.shelves();
            let shelf = shelves.entry(length).or_default();
            (shelf.lent, shelf.idle_runs) = (shelf.lent + 1, 0);
            shelf.free.pop()
        };
        Owned(
            kept.unwrap_or_else(|| {
                FlexTensor::from_data(TensorData::new(with_huge_pages(vec![0.0; length]), [length]))
            }),
        )
    }

    pub fn give_back(&self, tensor: FlexTensor) {
        let length = tensor.storage::<f32>().len();
        if tensor.is_unique()
            && let Some(shelf) = self.shelves().get_mut(&length).filter(|shelf| shelf.lent > 0)
        {
            shelf.lent -= 1;
            shelf.free.push(tensor.with_layout(Layout::contiguous(Shape::from([length]))));
        }
    }

    pub fn age(&self) {
        self.sparse.age();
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

/// Leaves the operand in place, so that the program can recycle it.
pub fn read(operands: &Operands<Flex>, index: usize) -> Shared {
    let tensor = operands.get(index).expect("the shape rule has required this input").clone().float();
    Shared(if tensor.as_slice::<f32>().is_some() { tensor } else { tensor.to_contiguous() })
}

#[cfg(test)]
mod tests {
    use super::*;

    const LENGTH: usize = 100;

    #[test]
    fn buffers_are_reused_until_their_size_goes_out_of_use() {
        let pool = Pool::default();
        let first = pool.take(LENGTH);
        let address = first.as_ptr();
        pool.give_back(first.0);
        let second = pool.take(LENGTH);
        assert_eq!(second.as_ptr(), address);

        let still_shared = second.0.clone();
        pool.give_back(second.0);
        assert!(pool.shelves()[&LENGTH].free.is_empty());
        pool.give_back(still_shared);
        (0..=RUNS_KEPT).for_each(|_| pool.age());
        assert!(pool.shelves().is_empty());
    }
}
