//! The input gradient where input channels would not fill a vector, as in a network's first layer.
//!
//! A product with positions along the vectors gives the gradient of each patch, a band at a time, and those are added
//! to the positions that they came from. The sums are kept by phase, position `p` at `[p % stride, p / stride]`, so that
//! a tap's targets are adjacent at any stride.

use rayon::prelude::*;

use super::ConvShape;
use crate::scratch::Scratch;
use crate::simd::multiversion;
use crate::window::{Band, Bands, Sizes};
use crate::{Matrix, gemm, items_per_task};

/// Input channels per group up to which this is the faster way.
pub(super) const MAX_CHANNELS: usize = 7;

const BAND_OUTPUTS: usize = 384;

pub(super) fn input_gradient(shape: &ConvShape, sizes: Sizes, dy: &[f32], weight: &[f32], dx: &mut [f32]) {
    let bands = Bands::new(&shape.axes, BAND_OUTPUTS);
    let (patch, channels) = (shape.group_inputs() * sizes.taps, shape.group_outputs());
    let stride = shape.axes[2].stride.min(sizes.input);
    let phase = sizes.input.div_ceil(stride);
    dy.par_chunks(channels * sizes.output)
        .zip(dx.par_chunks_mut(shape.group_inputs() * sizes.input))
        .enumerate()
        .with_min_len(items_per_task(patch * sizes.output))
        .for_each(|(index, (dy, dx))| {
            let data = &weight[index % shape.groups * channels * patch..];
            let transposed = Matrix { data, rows: patch, columns: channels, row_stride: 1, column_stride: patch };
            let mut scratch = Scratch::new(patch * bands.max_outputs);
            let mut sums = Scratch::new(shape.group_inputs() * stride * phase);
            sums.fill(0.0);
            for band in &bands.bands {
                let (data, columns) = (&dy[band.outputs.start..], band.outputs.len());
                let dy = Matrix { data, rows: channels, columns, row_stride: sizes.output, column_stride: 1 };
                let patches = &mut scratch[..patch * columns];
                gemm(transposed, dy, None, patches);
                scatter(band, sizes.taps, patches, [stride, phase], &mut sums);
            }
            for (sums, dx) in sums.chunks(stride * phase).zip(dx.chunks_mut(sizes.input)) {
                for (first, sums) in sums.chunks(phase).enumerate() {
                    dx[first..].iter_mut().step_by(stride).zip(sums).for_each(|(dx, sum)| *dx = *sum);
                }
            }
        });
}

multiversion! {
    /// Adds a band's `[channels, taps, outputs]` gradients to `[channels, stride, phase]` sums.
    fn scatter<V>(band: &Band, taps: usize, patches: &[f32], sums_shape: [usize; 2], sums: &mut [f32]) {
        let ([stride, phase], outputs) = (sums_shape, band.outputs.len());
        let channels = sums.len() / (stride * phase);
        for (run, run_taps) in band.runs() {
            for tap in run_taps {
                let position = band.inputs.start + tap.input;
                let target = position % stride * phase + position / stride;
                for channel in 0..channels {
                    let gradients = &patches[(channel * taps + tap.index) * outputs..][run.clone()];
                    let sums = &mut sums[channel * stride * phase + target..][..run.len()];
                    // Windows at the border come one at a time, and a masked store would stall the next load.
                    if let ([sum], [gradient]) = (&mut *sums, gradients) {
                        *sum += gradient;
                        continue;
                    }
                    for (sums, gradients) in sums.chunks_mut(V::LANES).zip(gradients.chunks(V::LANES)) {
                        V::load(sums).add(V::load(gradients)).store(sums);
                    }
                }
            }
        }
    }
}
