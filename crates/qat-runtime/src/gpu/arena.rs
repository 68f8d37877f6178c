//! Tensors with fixed places in a few large buffers, so that one launch or one upload reaches many of them.

use anyhow::Result;
use cubecl::server::Handle;
use qat_plan::chain::Kind;

use super::engine::GpuEngine;
use super::errors::explain;
use super::tensors::{GpuArray, byte_count};

/// Larger buffers would save no launch worth having, and be harder to find room for.
const MOST_CHUNK_BYTES: usize = 1 << 30;

pub struct Arena {
    chunks: Vec<Handle>,
    places: Vec<Place>,
}

struct Place {
    kind: Kind,
    shape: Vec<usize>,
    chunk: usize,
    offset: usize,
}

impl Arena {
    pub fn new(engine: &GpuEngine, tensors: impl IntoIterator<Item = (Kind, Vec<usize>)>) -> Result<Self> {
        let client = engine.gpu.client();
        let (alignment, most) = (client.properties().memory.alignment as usize, engine.largest_buffer());
        let (mut sizes, mut places) = (Vec::<usize>::new(), Vec::new());
        for (kind, shape) in tensors {
            let bytes = byte_count(kind, &shape).next_multiple_of(alignment);
            if sizes.last().is_none_or(|used| used + bytes > most.min(MOST_CHUNK_BYTES)) {
                sizes.push(0);
            }
            let chunk = sizes.len() - 1;
            places.push(Place { kind, shape, chunk, offset: sizes[chunk] });
            sizes[chunk] += bytes;
        }
        let chunks: Vec<Handle> = sizes.into_iter().map(|size| client.empty(size)).collect();
        client.check(&chunks).map_err(|error| explain(&error))?;
        Ok(Self { chunks, places })
    }

    pub fn chunks(&self) -> &[Handle] {
        &self.chunks
    }

    /// A tensor's chunk, and its first byte there.
    pub fn place(&self, index: usize) -> (usize, usize) {
        (self.places[index].chunk, self.places[index].offset)
    }

    pub fn array(&self, engine: &GpuEngine, index: usize) -> GpuArray {
        let Place { kind, shape, chunk, offset } = &self.places[index];
        let (chunk, end) = (self.chunks[*chunk].clone(), offset + byte_count(*kind, shape));
        let rest = chunk.size_in_used() - end as u64;
        engine.array(*kind, shape, chunk.offset_start(*offset as u64).offset_end(rest))
    }

    pub fn arrays(&self, engine: &GpuEngine) -> Vec<GpuArray> {
        (0..self.places.len()).map(|index| self.array(engine, index)).collect()
    }

    /// Whether any of its arrays is still held.
    pub fn is_lent(&self) -> bool {
        !self.chunks.iter().all(Handle::can_mut)
    }
}
