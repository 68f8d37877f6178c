//! Depthwise convolution. Each lane takes one channel, so every kernel size, stride and dilation vectorizes alike.

use std::ops::Range;

use rayon::prelude::*;

use super::ConvShape;
use crate::scratch::Scratch;
use crate::simd::transpose::{deinterleave, interleave};
use crate::simd::{Vector, lanes, multiversion};
use crate::window::{Bands, Sizes, WINDOWS, store_windows};
use crate::{items_per_task, sum_channels};

const BAND_OUTPUTS: usize = 512;

/// Runs `body` on each vector's worth of channels in an `[images, channels, plane]` output, with the indices of those
/// planes in the whole tensor and of those channels in an image.
fn for_each_block(
    shape: &ConvShape,
    sizes: Sizes,
    output: &mut [f32],
    body: impl Fn(Range<usize>, Range<usize>, &mut [f32]) + Sync,
) {
    let channels = shape.in_channels;
    let plane = output.len() / (shape.batch * channels);
    let images = output.par_chunks_mut(channels * plane).with_min_len(items_per_task(channels * sizes.input));
    images.enumerate().for_each(|(image, output)| {
        let blocks = output.par_chunks_mut(lanes() * plane).with_min_len(items_per_task(lanes() * sizes.input));
        blocks.enumerate().for_each(|(block, output)| {
            let (first, count) = (block * lanes(), output.len() / plane);
            let first_plane = image * channels + first;
            body(first_plane..first_plane + count, first..first + count, output);
        });
    });
}

fn part<'a>(tensor: &'a [f32], planes: &Range<usize>, plane: usize) -> &'a [f32] {
    &tensor[planes.start * plane..planes.end * plane]
}

pub(super) fn forward(shape: &ConvShape, sizes: Sizes, x: &[f32], weight: &[f32], bias: Option<&[f32]>, y: &mut [f32]) {
    let bands = Bands::new(&shape.axes, BAND_OUTPUTS);
    for_each_block(shape, sizes, y, |planes, channels, y| {
        let bias = bias.map_or(&[][..], |bias| part(bias, &channels, 1));
        forward_block(&bands, sizes, part(x, &planes, sizes.input), part(weight, &channels, sizes.taps), bias, y);
    });
}

pub(super) fn input_gradient(shape: &ConvShape, sizes: Sizes, dy: &[f32], weight: &[f32], dx: &mut [f32]) {
    let bands = Bands::new(&shape.axes, BAND_OUTPUTS);
    for_each_block(shape, sizes, dx, |planes, channels, dx| {
        input_gradient_block(&bands, sizes, part(dy, &planes, sizes.output), part(weight, &channels, sizes.taps), dx);
    });
}

pub(super) fn weight_gradient(shape: &ConvShape, sizes: Sizes, dy: &[f32], x: &[f32], dweight: &mut [f32]) {
    let bands = Bands::new(&shape.axes, BAND_OUTPUTS);
    let mut per_image = Scratch::new(shape.batch * dweight.len());
    for_each_block(shape, sizes, &mut per_image, |planes, _, dweight| {
        weight_gradient_block(&bands, sizes, part(dy, &planes, sizes.output), part(x, &planes, sizes.input), dweight);
    });
    sum_channels(&per_image, 1, dweight);
}

/// Cuts scratch memory into vectors for inputs, outputs and taps.
#[inline(always)]
fn split<V: Vector>(scratch: &mut [f32], inputs: usize, outputs: usize) -> [&mut [V]; 3] {
    let (inputs, rest) = V::view(scratch).split_at_mut(inputs);
    let (outputs, taps) = rest.split_at_mut(outputs);
    [inputs, outputs, taps]
}

multiversion! {
    fn forward_block<V>(bands: &Bands, sizes: Sizes, x: &[f32], weight: &[f32], bias: &[f32], y: &mut [f32]) {
        let count = weight.len() / sizes.taps;
        let mut scratch = Scratch::new((bands.max_inputs + bands.max_outputs + sizes.taps) * V::LANES);
        let [inputs, sums, weights] = split::<V>(&mut scratch, bands.max_inputs, bands.max_outputs);
        interleave(weight, sizes.taps, count, sizes.taps, weights, 1);
        let bias = V::load(bias);
        for band in &bands.bands {
            interleave(&x[band.inputs.start..], sizes.input, count, band.inputs.len(), inputs, 1);
            for (outputs, taps) in band.runs() {
                for (index, results) in sums[outputs.clone()].chunks_mut(WINDOWS).enumerate() {
                    let shifts = band.shifts(index * WINDOWS, outputs.len());
                    let mut sums = [bias; WINDOWS];
                    for tap in taps {
                        for (sum, shift) in sums.iter_mut().zip(shifts) {
                            *sum = inputs[tap.input + shift].multiply_add(weights[tap.index], *sum);
                        }
                    }
                    store_windows(sums, results);
                }
            }
            deinterleave(&sums[..band.outputs.len()], &mut y[band.outputs.start..], sizes.output, count);
        }
    }
}

multiversion! {
    fn input_gradient_block<V>(bands: &Bands, sizes: Sizes, dy: &[f32], weight: &[f32], dx: &mut [f32]) {
        let count = weight.len() / sizes.taps;
        let mut scratch = Scratch::new((sizes.input + bands.max_outputs + sizes.taps) * V::LANES);
        let [sums, gradients, weights] = split::<V>(&mut scratch, sizes.input, bands.max_outputs);
        interleave(weight, sizes.taps, count, sizes.taps, weights, 1);
        sums.fill(V::zero());
        for band in &bands.bands {
            interleave(&dy[band.outputs.start..], sizes.output, count, band.outputs.len(), gradients, 1);
            for (outputs, taps) in band.runs() {
                for tap in taps {
                    let (weight, sums) = (weights[tap.index], &mut sums[band.inputs.start + tap.input..]);
                    for (step, gradient) in gradients[outputs.clone()].iter().enumerate() {
                        let sum = &mut sums[step * band.stride];
                        *sum = gradient.multiply_add(weight, *sum);
                    }
                }
            }
        }
        deinterleave(sums, dx, sizes.input, count);
    }
}

multiversion! {
    fn weight_gradient_block<V>(bands: &Bands, sizes: Sizes, dy: &[f32], x: &[f32], dweight: &mut [f32]) {
        let count = dweight.len() / sizes.taps;
        let mut scratch = Scratch::new((bands.max_inputs + bands.max_outputs + sizes.taps) * V::LANES);
        let [inputs, gradients, sums] = split::<V>(&mut scratch, bands.max_inputs, bands.max_outputs);
        sums.fill(V::zero());
        for band in &bands.bands {
            interleave(&x[band.inputs.start..], sizes.input, count, band.inputs.len(), inputs, 1);
            interleave(&dy[band.outputs.start..], sizes.output, count, band.outputs.len(), gradients, 1);
            for (outputs, taps) in band.runs() {
                for tap in taps {
                    let mut sum = V::zero();
                    for (step, gradient) in gradients[outputs.clone()].iter().enumerate() {
                        sum = gradient.multiply_add(inputs[tap.input + step * band.stride], sum);
                    }
                    sums[tap.index] = sums[tap.index].add(sum);
                }
            }
        }
        deinterleave(sums, dweight, sizes.taps, count);
    }
}
