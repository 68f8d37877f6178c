//! Reusable working memory, so that a steady training step allocates nothing and takes no page
//! faults.

use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, PoisonError};

use crate::simd::LINE_FLOATS;

/// The buffers that are not in use. Each one's length is a power of two, and the exponent is the
/// index of its list.
static FREE: Mutex<[Vec<Vec<f32>>; usize::BITS as usize]> =
    Mutex::new([const { Vec::new() }; usize::BITS as usize]);

/// A buffer of floats that starts on a cache line, and whose contents are arbitrary at first.
pub struct Scratch {
    buffer: Vec<f32>,
    start: usize,
    length: usize,
}

impl Scratch {
    /// Takes a buffer from the pool, or allocates one. It goes to the pool when it is dropped.
    pub(crate) fn new(length: usize) -> Self {
        // Pages that are never touched cost nothing, so rounding up is free.
        let capacity = (length + LINE_FLOATS).next_power_of_two();
        let kept =
            FREE.lock().unwrap_or_else(PoisonError::into_inner)[capacity.ilog2() as usize].pop();
        Self::aligned_in(
            kept.unwrap_or_else(|| with_huge_pages(vec![0.0; capacity])),
            length,
        )
    }

    /// Allocates memory that goes back to the system when it is dropped, or returns `None` if there
    /// is not enough.
    pub fn unpooled(length: usize) -> Option<Self> {
        // An odd length is no power of two, which keeps the buffer out of the pool.
        let capacity = (length + LINE_FLOATS) | 1;
        bytemuck::try_zeroed_vec(capacity)
            .ok()
            .map(|buffer| Self::aligned_in(with_huge_pages(buffer), length))
    }

    /// Uses `length` floats of the buffer, from its first cache line on.
    fn aligned_in(buffer: Vec<f32>, length: usize) -> Self {
        let start = (buffer.as_ptr().addr() / size_of::<f32>()).wrapping_neg() % LINE_FLOATS;
        Self {
            buffer,
            start,
            length,
        }
    }
}

/// Asks the system to back a buffer with huge pages, which it may decline. They fault 512 times
/// less often, and strided reads no longer miss the TLB.
pub fn with_huge_pages(mut buffer: Vec<f32>) -> Vec<f32> {
    const HUGE_PAGE: usize = 2 << 20;
    let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut buffer);
    let skipped = (bytes.as_ptr().addr().wrapping_neg() % HUGE_PAGE).min(bytes.len());
    if let pages @ [_, ..] = bytes[skipped..].as_chunks_mut::<HUGE_PAGE>().0 {
        // SAFETY: the range is ours, and this advice leaves its contents alone.
        #[cfg(target_os = "linux")]
        unsafe {
            libc::madvise(
                pages.as_mut_ptr().cast(),
                size_of_val(pages),
                libc::MADV_HUGEPAGE,
            );
        }
        // Other systems have no use for it.
        let _ = pages;
    }
    buffer
}

/// Gives the system back the free memory between the allocator's live blocks. glibc otherwise keeps
/// it, and cannot use it for a block as large as an arena.
pub fn trim_heap() {
    // SAFETY: it takes the allocator's own locks, and touches no block that is in use.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        libc::malloc_trim(0);
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if self.buffer.len().is_power_of_two() {
            let class = self.buffer.len().ilog2() as usize;
            FREE.lock().unwrap_or_else(PoisonError::into_inner)[class]
                .push(std::mem::take(&mut self.buffer));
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
