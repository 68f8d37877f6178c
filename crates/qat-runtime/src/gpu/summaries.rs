//! Statistics of large tensors that no operator computes well, of which only the results come back.

use anyhow::Result;
use cubecl::bytes::Bytes;
use cubecl::server::Handle;

use super::engine::GpuEngine;
use super::{exclusive, tensors};
use crate::accelerator::{BandSums, Bands, BinCounter, Bins};
use crate::buffer::Buffer;

/// The number of a tensor's elements.
fn length(tensor: &Buffer) -> usize {
    tensor.shape().iter().product()
}

/// A tensor's elements as dense floats on the GPU.
fn floats(engine: &GpuEngine, tensor: &Buffer) -> Result<Handle> {
    let array = engine.dense(tensor.clone().into_array(engine)?.to_float());
    Ok(tensors::of(&array).handle.clone())
}

/// A new buffer of so many words, which are all 0.
fn zeros(engine: &GpuEngine, words: usize) -> Handle {
    let handle = engine.gpu.client().empty(4 * words);
    engine.write(&handle, Bytes::from_elems(vec![0_u32; words]));
    handle
}

/// See [`Accelerator::extremes`](crate::accelerator::Accelerator::extremes).
pub fn extremes(engine: &GpuEngine, tensors: &[Buffer]) -> Result<Vec<Option<[f32; 2]>>> {
    if tensors.is_empty() {
        return Ok(Vec::new());
    }
    let keys = zeros(engine, 2 * tensors.len());
    for (at, tensor) in tensors.iter().enumerate() {
        if length(tensor) > 0 {
            let values = floats(engine, tensor)?;
            engine.gpu.find_extremes(&values, length(tensor), &keys, at);
        }
    }
    let keys = engine.read::<u32>(&keys)?;
    let pairs = keys.as_chunks::<2>().0.iter().zip(tensors);
    let found = |(&keys, tensor)| (length(tensor) > 0).then(|| qat_kernels_gpu::extremes_of(keys));
    Ok(pairs.map(found).collect())
}

/// See [`Accelerator::band_sums`](crate::accelerator::Accelerator::band_sums).
pub fn band_sums(
    engine: &GpuEngine,
    bands: Bands,
    values: &Buffer,
    gradients: &Buffer,
) -> Result<Vec<BandSums>> {
    if length(values) == 0 {
        return Ok(Vec::new());
    }
    let samples = values.shape().first().copied().unwrap_or(1);
    let sums = engine.gpu.sum_bands(
        [&floats(engine, values)?, &floats(engine, gradients)?],
        [samples, length(values) / samples],
        bands.extremes.map(f32::recip),
        bands.step,
        bands.count,
    );
    let sums = engine.read::<f32>(&sums)?;
    let of_sample = |sums: &[f32]| {
        let (bands, squares) = sums.as_chunks::<3>();
        BandSums {
            bands: bands.to_vec(),
            squares: squares[0],
        }
    };
    Ok(sums.chunks(sums.len() / samples).map(of_sample).collect())
}

/// Counts in 32 bits on the GPU, and carries them to the host before they can overflow.
pub struct GpuBinCounter {
    engine: GpuEngine,
    bins: Bins,
    /// The counts on the GPU, and the number of values that they hold.
    recent: Option<(Handle, usize)>,
    earlier: Vec<u64>,
}

impl GpuBinCounter {
    /// Starts with no values.
    pub fn new(engine: GpuEngine, bins: Bins) -> Self {
        Self {
            engine,
            bins,
            recent: None,
            earlier: vec![0; bins.count + 1],
        }
    }

    fn carry(&mut self) -> Result<()> {
        if let Some((counts, _)) = self.recent.take() {
            let counts = self.engine.read::<u32>(&counts)?;
            for (total, count) in self.earlier.iter_mut().zip(counts) {
                *total += u64::from(count);
            }
        }
        Ok(())
    }
}

impl BinCounter for GpuBinCounter {
    fn add(&mut self, values: &Buffer) -> Result<()> {
        let count = length(values);
        if count == 0 {
            return Ok(());
        }
        exclusive(|| {
            let would_overflow = |(_, held): &(_, usize)| held + count > u32::MAX as usize;
            if self.recent.as_ref().is_some_and(would_overflow) {
                self.carry()?;
            }
            let engine = &self.engine;
            let bins = self.bins;
            let (counts, held) = self
                .recent
                .get_or_insert_with(|| (zeros(engine, bins.count + 1), 0));
            *held += count;
            let values = floats(engine, values)?;
            engine
                .gpu
                .count_in_bins(&values, count, bins.limits, bins.per_unit, counts);
            Ok(())
        })
    }

    fn finish(mut self: Box<Self>) -> Result<Vec<u64>> {
        exclusive(|| self.carry())?;
        Ok(self.earlier)
    }
}

#[cfg(all(test, feature = "wgpu"))]
mod tests {
    use qat_graph::Tensor;

    use super::*;
    use crate::accelerator::Accelerator;

    fn engine() -> GpuEngine {
        let adapter = crate::gpu::adapters::wgpu_adapter().unwrap();
        exclusive(|| adapter.engine(None)).unwrap()
    }

    /// Values of many sizes between -3 and 5, of which every third is 0.
    fn values(count: usize) -> Vec<f32> {
        let value = |at: usize| 1.0 + 4.0 * (at as f32).sin().powi(3);
        Vec::from_iter((0..count).map(|at| f32::from(at % 3 > 0) * value(at)))
    }

    fn vector(values: &[f32]) -> Buffer {
        Tensor::from_f32(&[values.len()], values.into()).into()
    }

    #[test]
    fn extremes_are_exact_and_show_nan() {
        let many = [values(20_000), vec![-7.5], values(77), vec![6.25]].concat();
        let tensors: [&[f32]; 6] = [
            &many,
            &[-2.0, -3.0],
            &[f32::NEG_INFINITY, 1.0],
            &[],
            &[1.0, f32::NAN],
            &[-f32::NAN, 1.0],
        ];
        let found = engine().extremes(&tensors.map(vector)).unwrap();
        let expected = [[-7.5, 6.25], [-3.0, -2.0], [f32::NEG_INFINITY, 1.0]];
        assert_eq!(found[..3], expected.map(Some));
        assert_eq!(found[3], None);
        assert!(found[4].unwrap()[1].is_nan() && found[5].unwrap()[0].is_nan());
    }

    #[test]
    fn counts_are_those_of_a_plain_loop() {
        let bins = Bins {
            limits: [-2.0, 4.5],
            per_unit: 100.0 / 6.5,
            count: 100,
        };
        let mut counter = engine().bin_counter(bins);
        let mut expected = vec![0; 101];
        for batch in [values(20_011), vec![], vec![f32::NAN, f32::INFINITY, -0.0]] {
            counter.add(&vector(&batch)).unwrap();
            for value in batch {
                let bin = ((value.clamp(-2.0, 4.5) + 2.0) * bins.per_unit) as usize;
                expected[if value == 0.0 { 100 } else { bin.min(99) }] += 1;
            }
        }
        assert_eq!(counter.finish().unwrap(), expected);
    }

    #[test]
    fn band_sums_are_those_of_a_plain_loop() {
        let bands = Bands {
            extremes: [-3.0, 4.0],
            step: 1 << 22,
            count: 7,
        };
        let shape = [3, 1777];
        let values = values(3 * 1777);
        let gradients = Vec::from_iter((0..values.len()).map(|at| (at as f32 * 0.7).cos()));
        let [x, dx] = [&values, &gradients].map(|own| Tensor::from_f32(&shape, own.clone()).into());
        let found = engine().band_sums(bands, &x, &dx).unwrap();
        assert_eq!(found.len(), 3);
        let samples = values.chunks(1777).zip(gradients.chunks(1777));
        for (found, (values, gradients)) in found.iter().zip(samples) {
            let mut expected = [[0.0; 3]; 14];
            let mut squares = 0.0;
            for (&value, &gradient) in values.iter().zip(gradients).filter(|(x, _)| **x != 0.0) {
                let side = usize::from(value > 0.0);
                let size = (value * bands.extremes[side].recip()).min(1.0);
                let band = (1_f32.to_bits() - size.to_bits()) / bands.step;
                let sums = &mut expected[7 * side + band.min(6) as usize];
                *sums = [sums[0] + 1.0, sums[1] + gradient, sums[2] + gradient * size];
                squares += gradient * gradient;
            }
            assert!((found.squares - squares).abs() < 1e-2);
            for (found, expected) in found
                .bands
                .as_flattened()
                .iter()
                .zip(expected.as_flattened())
            {
                assert!((found - expected).abs() < 1e-3, "{found} {expected}");
            }
        }
    }
}
