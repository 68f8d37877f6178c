//! A mutable slice that parallel tasks share.

/// A buffer of which several tasks each write their own part. The parts may interleave, so the
/// buffer cannot simply be split.
#[derive(Clone, Copy)]
pub(crate) struct SharedSlice<'a, T> {
    start: *mut T,
    length: usize,
    buffer: std::marker::PhantomData<&'a mut [T]>,
}

// SAFETY: only `SharedSlice::get` reaches the memory, and its callers keep their parts apart.
unsafe impl<T: Send> Sync for SharedSlice<'_, T> {}
// SAFETY: it stands for a `&mut [T]`, which is `Send` if `T` is.
unsafe impl<T: Send> Send for SharedSlice<'_, T> {}

impl<'a, T> SharedSlice<'a, T> {
    /// Borrows the buffer for as long as any copy of the result lives.
    pub fn of(buffer: &'a mut [T]) -> Self {
        Self {
            start: buffer.as_mut_ptr(),
            length: buffer.len(),
            buffer: std::marker::PhantomData,
        }
    }

    /// Returns the length of the whole buffer.
    pub fn len(&self) -> usize {
        self.length
    }

    /// Returns a pointer to element `start`, after checking that `length` elements follow.
    #[inline(always)]
    pub fn pointer(&self, start: usize, length: usize) -> *mut T {
        assert!(
            start <= self.length && length <= self.length - start,
            "a part lies outside its buffer"
        );
        self.start.wrapping_add(start)
    }

    /// Returns `length` elements from `start` on.
    ///
    /// # Safety
    /// Nothing else may use these elements while the slice lives.
    #[inline(always)]
    pub unsafe fn get(&self, start: usize, length: usize) -> &'a mut [T] {
        // SAFETY: `pointer` checks the range, and the caller has it to itself.
        unsafe { std::slice::from_raw_parts_mut(self.pointer(start, length), length) }
    }
}
