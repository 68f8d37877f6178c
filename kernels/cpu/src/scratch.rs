//! Reusable working memory, so that a steady training step takes no page faults.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};

const CACHE_LINE: usize = 64;

thread_local! {
    static FREE: RefCell<Vec<Vec<f32>>> = const { RefCell::new(Vec::new()) };
}

/// A buffer that starts on a cache line, with arbitrary contents.
///
/// It leaves the thread's free list while in use, so a task that rayon runs inside a `join` gets another one.
pub(crate) struct Scratch {
    buffer: Vec<f32>,
    start: usize,
    length: usize,
}

impl Scratch {
    pub fn new(length: usize) -> Self {
        let mut buffer = FREE.with_borrow_mut(Vec::pop).unwrap_or_default();
        let needed = length + CACHE_LINE / size_of::<f32>();
        if buffer.len() < needed {
            buffer = vec![0.0; needed];
        }
        let start = buffer.as_ptr().addr().wrapping_neg() % CACHE_LINE / size_of::<f32>();
        Self { buffer, start, length }
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        FREE.with_borrow_mut(|free| free.push(std::mem::take(&mut self.buffer)));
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
