//! The binaries' allocator: the system's, which also remembers whether an allocation has failed.
//!
//! Rust aborts when most allocations fail. The handler of that signal asks here for the reason.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicBool, Ordering};

static HAS_FAILED: AtomicBool = AtomicBool::new(false);

/// The global allocator of `qat` and `qat-gen`.
pub struct Allocator;

/// Whether the system has refused any allocation so far.
#[cfg(unix)]
pub(crate) fn has_failed() -> bool {
    HAS_FAILED.load(Ordering::Relaxed)
}

fn noting_failure(memory: *mut u8) -> *mut u8 {
    if memory.is_null() {
        HAS_FAILED.store(true, Ordering::Relaxed);
    }
    memory
}

#[allow(unsafe_code)]
// SAFETY: each method hands its arguments to `System`, and returns what that returns.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps the same contract.
        noting_failure(unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps the same contract.
        noting_failure(unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // SAFETY: the caller keeps the same contract, and `memory` came from `System`.
        noting_failure(unsafe { System.realloc(memory, layout, new_size) })
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller keeps the same contract, and `memory` came from `System`.
        unsafe { System.dealloc(memory, layout) }
    }
}
