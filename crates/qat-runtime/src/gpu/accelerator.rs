//! The GPU behind the trait [`Accelerator`].

use anyhow::Result;

use super::engine::GpuEngine;
use super::stretches::GpuStretches;
use super::summaries::GpuBinCounter;
use super::{exclusive, kept, summaries, tensors};
use crate::accelerator::{Accelerator, BandSums, Bands, BinCounter, Bins, CudaGpu, Stretches};
use crate::buffer::Buffer;

impl Accelerator for GpuEngine {
    fn make_room(&self, words: &[usize]) {
        exclusive(|| kept::make_room(self, words));
    }

    fn keeping_nothing(&self, work: &mut dyn FnMut()) {
        exclusive(|| kept::keeping_nothing(work));
    }

    fn detached(&self, output: Buffer) -> Result<Buffer> {
        let Some(array) = output.own_array(self) else {
            return Ok(output);
        };
        let shape = output.shape().to_vec();
        exclusive(|| {
            let only = (tensors::kind(array), shape.clone());
            let copy = kept::allocate(self, vec![only])?.array(self, 0);
            self.copy(array, &copy);
            Ok(Buffer::new::<Self>(output.dtype(), shape, copy))
        })
    }

    fn extremes(&self, tensors: &[Buffer]) -> Result<Vec<Option<[f32; 2]>>> {
        exclusive(|| summaries::extremes(self, tensors))
    }

    fn bin_counter(&self, bins: Bins) -> Box<dyn BinCounter> {
        Box::new(GpuBinCounter::new(self.clone(), bins))
    }

    fn band_sums(
        &self,
        bands: Bands,
        values: &Buffer,
        gradients: &Buffer,
    ) -> Result<Vec<BandSums>> {
        exclusive(|| summaries::band_sums(self, bands, values, gradients))
    }

    fn stretches(&self, outputs: &[Buffer]) -> Result<Box<dyn Stretches>> {
        Ok(Box::new(GpuStretches::new(self.clone(), outputs)?))
    }

    fn cuda(&self) -> Option<Result<Box<dyn CudaGpu>>> {
        #[cfg(feature = "cuda")]
        if let burn_cubecl::CubeDevice::Cuda(device) = &self.device {
            return Some(super::cuda::open_stream(device.index));
        }
        None
    }
}
