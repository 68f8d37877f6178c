//! The outputs of a run as whole stretches of memory, so that one transfer or one sum among ranks
//! reaches many of them.

use std::ops::Range;

use anyhow::{Context, Result};
use cubecl::bytes::Bytes;
use cubecl::server::Handle;
use indexmap::IndexMap;

use super::engine::GpuEngine;
use super::errors::explain;
use super::exclusive;
use super::tensors::{self, Allocation, allocation};
use crate::accelerator::{Loan, Stretches};
use crate::buffer::Buffer;

/// Float tensors that fill the chunks of an arena.
pub struct GpuStretches {
    engine: GpuEngine,
    chunks: Vec<Handle>,
    /// Each tensor's chunk, and its floats there.
    places: Vec<(usize, Range<usize>)>,
}

impl GpuStretches {
    /// Takes all the outputs of one run.
    pub fn new(engine: GpuEngine, outputs: &[Buffer]) -> Result<Self> {
        let mut chunks = IndexMap::<Allocation, Handle>::new();
        let mut places = Vec::new();
        for output in outputs {
            let array = output
                .own_array(&engine)
                .context("an output is not on the GPU")?;
            let mut chunk = tensors::of(array).handle.clone();
            let start = chunk.offset_start.take().unwrap_or(0) as usize / 4;
            chunk.offset_end = None;
            let (at, _) = chunks.insert_full(allocation(&chunk), chunk);
            places.push((at, start..start + output.shape().iter().product::<usize>()));
        }
        Ok(Self {
            engine,
            chunks: chunks.into_values().collect(),
            places,
        })
    }
}

impl Stretches for GpuStretches {
    fn read(&self) -> Result<Vec<f32>> {
        let read = |chunk| exclusive(|| self.engine.read::<f32>(chunk));
        let chunks: Vec<Vec<f32>> = self.chunks.iter().map(read).collect::<Result<_>>()?;
        let tensors = self
            .places
            .iter()
            .map(|(at, own)| &chunks[*at][own.clone()]);
        Ok(Vec::from_iter(tensors).concat())
    }

    fn write(&self, mut elements: &[f32]) {
        let blank = |chunk: &Handle| vec![0.0_f32; chunk.size_in_used() as usize / 4];
        let mut chunks: Vec<_> = self.chunks.iter().map(blank).collect();
        for (at, own) in &self.places {
            let (first, rest) = elements.split_at(own.len());
            chunks[*at][own.clone()].copy_from_slice(first);
            elements = rest;
        }
        for (chunk, floats) in self.chunks.iter().zip(chunks) {
            exclusive(|| self.engine.write_pinned(chunk, Bytes::from_elems(floats)));
        }
    }

    fn lend(&self) -> Result<Box<dyn Loan>> {
        exclusive(|| {
            let client = self.engine.gpu.client();
            // The borrower works on another stream, and CubeCL has no event that it could wait for.
            cubecl::future::block_on(client.sync_buffers(&self.chunks))
                .map_err(|error| explain(&error))?;
            #[cfg(feature = "cuda")]
            return super::cuda::lend(client, &self.chunks);
            #[cfg(not(feature = "cuda"))]
            anyhow::bail!("only CUDA tells where a buffer lies")
        })
    }
}
