//! Tensors with fixed places in a few large buffers, so that one launch or one upload reaches many
//! of them.

use anyhow::Result;
use cubecl::server::Handle;
use qat_plan::chain::Kind;

use super::engine::GpuEngine;
use super::errors::explain;
use super::tensors::{GpuArray, byte_count};

/// The size of an arena's largest buffer, unless one tensor needs more.
/// Larger buffers would save no launch worth having, and be harder to find room for.
const MAX_CHUNK_BYTES: usize = 1 << 30;

/// A list of tensors that lie side by side in a few buffers, its chunks.
pub struct Arena {
    chunks: Vec<Handle>,
    entries: Vec<ArenaEntry>,
}

/// One tensor of an arena.
struct ArenaEntry {
    kind: Kind,
    shape: Vec<usize>,
    chunk: usize,
    /// Its first byte in its chunk.
    offset: usize,
}

impl Arena {
    /// Allocates room for tensors of these kinds and shapes.
    pub fn new(
        engine: &GpuEngine,
        tensors: impl IntoIterator<Item = (Kind, Vec<usize>)>,
    ) -> Result<Self> {
        let client = engine.gpu.client();
        let alignment = client.properties().memory.alignment as usize;
        let max_bytes = engine.largest_buffer().min(MAX_CHUNK_BYTES);
        let mut sizes = Vec::<usize>::new();
        let mut entries = Vec::new();
        for (kind, shape) in tensors {
            let bytes = byte_count(kind, &shape).next_multiple_of(alignment);
            if sizes.last().is_none_or(|used| used + bytes > max_bytes) {
                sizes.push(0);
            }
            let chunk = sizes.len() - 1;
            entries.push(ArenaEntry {
                kind,
                shape,
                chunk,
                offset: sizes[chunk],
            });
            sizes[chunk] += bytes;
        }
        let chunks: Vec<Handle> = sizes.into_iter().map(|size| client.empty(size)).collect();
        client.check(&chunks).map_err(|error| explain(&error))?;
        Ok(Self { chunks, entries })
    }

    /// The buffers that hold the tensors.
    pub fn chunks(&self) -> &[Handle] {
        &self.chunks
    }

    /// A tensor's chunk, and its first byte there.
    pub fn place(&self, index: usize) -> (usize, usize) {
        (self.entries[index].chunk, self.entries[index].offset)
    }

    /// The tensor with this index, as a dense array on its part of its chunk.
    pub fn array(&self, engine: &GpuEngine, index: usize) -> GpuArray {
        let ArenaEntry {
            kind,
            shape,
            chunk,
            offset,
        } = &self.entries[index];
        let chunk = self.chunks[*chunk].clone();
        let end = offset + byte_count(*kind, shape);
        let rest = chunk.size_in_used() - end as u64;
        engine.array(
            *kind,
            shape,
            chunk.offset_start(*offset as u64).offset_end(rest),
        )
    }

    /// All the tensors, in their order.
    pub fn arrays(&self, engine: &GpuEngine) -> Vec<GpuArray> {
        (0..self.entries.len())
            .map(|index| self.array(engine, index))
            .collect()
    }

    /// Whether any of its arrays is still held.
    pub fn is_lent(&self) -> bool {
        !self.chunks.iter().all(Handle::can_mut)
    }
}
