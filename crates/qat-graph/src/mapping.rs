//! A part of a file that is mapped into memory, so that it is read only when it is used.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;

use memmap2::{Mmap, MmapOptions};

/// A read-only view of some bytes of a file.
pub struct Mapping(Mmap);

impl Mapping {
    pub fn new(file: &File, offset: u64, length: usize) -> io::Result<Self> {
        // SAFETY: Only another process could change the bytes, by writing into a model's file while
        // a job reads it. We replace files by renaming, which leaves a mapping as it was.
        let mapping = unsafe { MmapOptions::new().offset(offset).len(length).map(file) };
        mapping.map(Self)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// Takes the pages that have been read out of this process. Other systems do that when they
    /// need the memory.
    pub fn evict(&self) {
        // SAFETY: The mapping is shared and never written, so the same bytes come back from the
        // file. A failure only leaves the pages where they are.
        #[cfg(unix)]
        unsafe {
            _ = self.0.unchecked_advise(memmap2::UncheckedAdvice::DontNeed);
        }
    }
}
