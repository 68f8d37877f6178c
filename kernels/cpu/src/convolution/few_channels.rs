//! The input gradient where input channels would not fill a vector, as in a network's first layer.
//!
//! A product with positions along the vectors gives the gradient of each patch, a band at a time, and those are added
//! to the positions that they came from.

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
    dy.par_chunks(channels * sizes.output)
        .zip(dx.par_chunks_mut(shape.group_inputs() * sizes.input))
        .enumerate()
        .with_min_len(items_per_task(patch * sizes.output))
        .for_each(|(index, (dy, dx))| {
            let data = &weight[index % shape.groups * channels * patch..];
            let transposed = Matrix { data, rows: patch, columns: channels, row_stride: 1, column_stride: patch };
            let mut scratch = Scratch::new(patch * bands.max_outputs);
            dx.fill(0.0);
            for band in &bands.bands {
                let (data, columns) = (&dy[band.outputs.start..], band.outputs.len());
                let dy = Matrix { data, rows: channels, columns, row_stride: sizes.output, column_stride: 1 };
                let patches = &mut scratch[..patch * columns];
                gemm(transposed, dy, None, patches);
                for (patches, dx) in patches.chunks(sizes.taps * columns).zip(dx.chunks_mut(sizes.input)) {
                    scatter(band, patches, &mut dx[band.inputs.clone()]);
                }
            }
        });
}

multiversion! {
    /// Adds one channel's `[taps, outputs]` gradients to the band's inputs.
    fn scatter<V>(band: &Band, patches: &[f32], dx: &mut [f32]) {
        for (outputs, taps) in band.runs() {
            for tap in taps {
                let gradients = &patches[tap.index * band.outputs.len()..][outputs.clone()];
                let dx = &mut dx[tap.input..];
                if band.stride == 1 {
                    dx.iter_mut().zip(gradients).for_each(|(sum, gradient)| *sum += gradient);
                } else {
                    for (step, gradient) in gradients.iter().enumerate() {
                        dx[step * band.stride] += gradient;
                    }
                }
            }
        }
    }
}
