//! The arena, float buffers for the values outside it, and slice views of burn's tensors.
//!
//! The system allocator returns large blocks to the kernel, so fresh ones cost a page fault per 4
//! KiB: more than a FakeQuant over the same memory. Dead buffers are therefore kept for the next
//! step.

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

/// How many runs a buffer is kept without being asked for. After that, it belongs to an input shape
/// that has passed.
pub const MAX_IDLE_RUNS: u32 = 4;

/// The memory that a CPU device keeps from one run to the next.
#[derive(Default)]
pub struct BufferPool {
    /// The float buffers, by their length.
    shelves: Mutex<HashMap<usize, Shelf>>,
    /// The arena, while no run uses it. The plans of a device take turns with it.
    arena: Mutex<Option<Scratch>>,
    /// The peak of the last large plan that was found to fit.
    checked_peak: AtomicUsize,
}

/// The buffers of one length.
#[derive(Default)]
struct Shelf {
    free: Vec<FlexTensor>,
    /// How many are in use. Taking back no more than was lent keeps burn's own allocations from
    /// piling up here.
    lent: usize,
    /// The number of runs that have ended since one was asked for.
    idle_runs: u32,
}

impl BufferPool {
    fn shelves(&self) -> MutexGuard<'_, HashMap<usize, Shelf>> {
        self.shelves.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn arena(&self) -> MutexGuard<'_, Option<Scratch>> {
        self.arena.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Lends the arena, or a new one if that is smaller than `bytes`.
    pub fn take_arena(&self, bytes: usize) -> Result<Scratch> {
        // One that is too small is freed before its successor is allocated.
        let kept = self.arena().take().filter(|arena| 4 * arena.len() >= bytes);
        let arena = kept.or_else(|| Scratch::unpooled(bytes.div_ceil(4)));
        arena.ok_or_else(|| room::too_much(bytes).into())
    }

    /// Fails unless a plan that takes so many bytes at its peak can run next.
    pub fn make_room(&self, peak_bytes: usize) -> Result<()> {
        // A plan that runs again finds its own buffers.
        if peak_bytes < room::MIN_CHECKED_BYTES
            || self.checked_peak.load(Ordering::Relaxed) == peak_bytes
        {
            return Ok(());
        }
        if !room::fits(peak_bytes) {
            // What is kept was another plan's, and is mostly of other sizes.
            self.clear();
            ensure!(room::fits(peak_bytes), room::too_much(peak_bytes));
        }
        self.checked_peak.store(peak_bytes, Ordering::Relaxed);
        Ok(())
    }

    /// Frees the arena and every buffer that is not in use.
    pub fn clear(&self) {
        self.checked_peak.store(0, Ordering::Relaxed);
        self.shelves().clear();
        *self.arena() = None;
    }

    /// Keeps the arena for the next run.
    pub fn give_back_arena(&self, arena: Scratch) {
        *self.arena() = Some(arena);
    }

    /// Lends a buffer of this length, whose values may be anything.
    pub fn take(&self, length: usize) -> OwnedFloats {
        let kept = {
            let mut shelves = self.shelves();
            let shelf = shelves.entry(length).or_default();
            shelf.lent += 1;
            shelf.idle_runs = 0;
            shelf.free.pop()
        };
        let allocate = || {
            FlexTensor::from_data(TensorData::new(
                with_huge_pages(vec![0.0; length]),
                [length],
            ))
        };
        OwnedFloats(kept.unwrap_or_else(allocate))
    }

    /// Keeps a tensor's buffer for reuse, if nothing else refers to it and one of its length is
    /// lent.
    pub fn give_back(&self, tensor: FlexTensor) {
        let length = tensor.storage::<f32>().len();
        if tensor.is_unique()
            && let Some(shelf) = self
                .shelves()
                .get_mut(&length)
                .filter(|shelf| shelf.lent > 0)
        {
            shelf.lent -= 1;
            shelf
                .free
                .push(tensor.with_layout(Layout::contiguous(Shape::from([length]))));
        }
    }

    /// Counts a finished run, and frees the buffers of the lengths that have gone out of use.
    pub fn age(&self) {
        self.shelves().retain(|_, shelf| {
            shelf.idle_runs += 1;
            shelf.idle_runs <= MAX_IDLE_RUNS
        });
    }

    /// An operand's values in a buffer that may be overwritten: its own if possible, or else a
    /// copy.
    pub fn own(&self, operands: &mut Operands<Flex>, index: usize) -> OwnedFloats {
        OwnedFloats::take_from(operands, index).unwrap_or_else(|| {
            let values = read_floats(operands, index);
            let mut copy = self.take(values.len());
            copy.copy_from_slice(&values);
            copy
        })
    }
}

/// Contiguous floats that nothing else refers to.
pub struct OwnedFloats(FlexTensor);

impl OwnedFloats {
    /// Takes an operand that is at its last use and fills its buffer.
    pub fn take_from(operands: &mut Operands<Flex>, index: usize) -> Option<Self> {
        let Some(Array::Float(tensor)) = operands.get(index) else {
            return None;
        };
        let fills_buffer = tensor.as_slice::<f32>()?.len() == tensor.storage::<f32>().len();
        (tensor.is_unique() && fills_buffer).then(|| Self(operands.take(index).float()))
    }

    /// The floats as an array, which a kernel can return.
    pub fn into_array(self) -> Array<Flex> {
        Array::Float(self.0)
    }
}

impl Deref for OwnedFloats {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        self.0.storage()
    }
}

impl DerefMut for OwnedFloats {
    fn deref_mut(&mut self) -> &mut [f32] {
        self.0.storage_mut()
    }
}

/// Contiguous floats, shared with the operand where its layout allows.
pub struct SharedFloats(FlexTensor);

impl Deref for SharedFloats {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        self.0.as_slice().expect("made contiguous when it was read")
    }
}

/// An operand's values as contiguous floats. It leaves the operand in place, so that the program
/// can recycle it.
pub fn read_floats(operands: &Operands<Flex>, index: usize) -> SharedFloats {
    let tensor = operands
        .get(index)
        .expect("the shape rule has required this input")
        .clone()
        .float();
    SharedFloats(if tensor.as_slice::<f32>().is_some() {
        tensor
    } else {
        tensor.to_contiguous()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const LENGTH: usize = 100;

    #[test]
    fn buffers_are_reused_until_their_size_goes_out_of_use() {
        let pool = BufferPool::default();
        let first = pool.take(LENGTH);
        let address = first.as_ptr();
        pool.give_back(first.0);
        let second = pool.take(LENGTH);
        assert_eq!(second.as_ptr(), address);

        let still_shared = second.0.clone();
        pool.give_back(second.0);
        assert!(pool.shelves()[&LENGTH].free.is_empty());
        pool.give_back(still_shared);
        for _ in 0..=MAX_IDLE_RUNS {
            pool.age();
        }
        assert!(pool.shelves().is_empty());
    }
}
