//! Reusable working memory, so that a steady training step allocates nothing and takes no page faults.

use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, PoisonError};

const LINE_FLOATS: usize = crate::simd::LINE_FLOATS;

/// By the power of two that their length is.
static FREE: Mutex<[Vec<Vec<f32>>; usize::BITS as usize]> = Mutex::new([const { Vec::new() }; usize::BITS as usize]);

/// Floats that start on a cache line, with arbitrary contents.
pub struct Scratch {
    buffer: Vec<f32>,
    start: usize,
    length: usize,
}

impl Scratch {
    pub(crate) fn new(length: usize) -> Self {
        // Pages that are never touched cost nothing, so rounding up is free.
        let capacity = (length + LINE_FLOATS).next_power_of_two();
        let kept = FREE.lock().unwrap_or_else(PoisonError::into_inner)[capacity.ilog2() as usize].pop();
        Self::on(kept.unwrap_or_else(|| with_huge_pages(vec![0.0; capacity])), length)
    }

    /// Memory that goes back to the system when it is dropped. `None` if there is not enough.
    pub fn unpooled(length: usize) -> Option<Self> {
        let capacity = (length + LINE_FLOATS) | 1;
        bytemuck::try_zeroed_vec(capacity).ok().map(|buffer| Self::on(with_huge_pages(buffer), length))
    }

    fn on(buffer: Vec<f32>, length: usize) -> Self {
        let start = (buffer.as_ptr().addr() / size_of::<f32>()).wrapping_neg() % LINE_FLOATS;
        Self { buffer, start, length }
    }
}

/// They fault 512 times less often, and strided reads no longer miss the TLB. The system may decline.
pub fn with_huge_pages(mut buffer: Vec<f32>) -> Vec<f32> {
    const HUGE_PAGE: usize = 2 << 20;
    let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut buffer);
    let skipped = (bytes.as_ptr().addr().wrapping_neg() % HUGE_PAGE).min(bytes.len());
    if let pages @ [_, ..] = bytes[skipped..].as_chunks_mut::<HUGE_PAGE>().0 {
        // SAFETY: the range is ours, and this advice leaves its contents alone.
        #[cfg(target_os = "linux")]
        unsafe {
            libc::madvise(pages.as_mut_ptr().cast(), size_of_val(pages), libc::MADV_HUGEPAGE);
        }
        let _ = pages;
    }
    buffer
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if self.buffer.len().is_power_of_two() {
            let class = self.buffer.len().ilog2() as usize;
            FREE.lock().unwrap_or_else(PoisonError::into_inner)[class].push(std::mem::take(&mut self.buffer));
        }
    }
}

impl Deref for Scratch {
    type Target = [f32];

    #[inline(always)]
    fn deref(&self) -> &[f32] {
        &self.buffer[self.start..][..self.length]
    }
}

impl DerefMut for Scratch {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.buffer[self.start..][..self.length]
    }
}

/// A buffer of which several tasks each write their own part.
#[derive(Clone, Copy)]
pub(crate) struct Parts<'a, T> {
    start: *mut T,
    length: usize,
    buffer: std::marker::PhantomData<&'a mut [T]>,
}

// SAFETY: only `Parts::get` reaches the memory, and its callers keep their parts apart.
unsafe impl<T: Send> Sync for Parts<'_, T> {}
// SAFETY: as above.
unsafe impl<T: Send> Send for Parts<'_, T> {}

impl<'a, T> Parts<'a, T> {
    pub fn of(buffer: &'a mut [T]) -> Self {
        Self { start: buffer.as_mut_ptr(), length: buffer.len(), buffer: std::marker::PhantomData }
    }

    pub fn len(&self) -> usize {
        self.length
    }

    #[inline(always)]
    pub fn pointer(&self, start: usize, length: usize) -> *mut T {
        assert!(start <= self.length && length <= self.length - start, "a part lies outside its buffer");
        self.start.wrapping_add(start)
    }

    /// # Safety
    /// Nothing else uses these elements while the slice lives.
    #[inline(always)]
    pub unsafe fn get(&self, start: usize, length: usize) -> &'a mut [T] {
        unsafe { std::slice::from_raw_parts_mut(self.pointer(start, length), length) }
    }
}
