//! The forward pass and the weight gradient, as products with the matrix of input patches, which is never built.
//!
//! Output channels run along the vectors in both. Forward sums over a patch, and the weight gradient over positions.

use rayon::prelude::*;

use super::ConvShape;
use super::padding::Padding;
use crate::product::{BLOCK_ROWS, Layout, Left, Product, grid};
use crate::scratch::Scratch;
use crate::sum_channels;
use crate::window::Sizes;

/// Positions behind each partial weight gradient: enough that summing the partials costs little.
const PARTIAL_POSITIONS: usize = 3200;

/// Offsets for a chunk of images. A shorter chunk uses the start of each table.
struct Patches {
    padding: Padding,
    /// Where each output position's patch starts in the padded input.
    origins: Vec<usize>,
    /// Where each element of a patch lies from there, in the order of the weights.
    elements: Vec<usize>,
    /// Where each output position lies in `y`.
    outputs: Vec<usize>,
    /// Where each element of a patch lies in one output channel's weights.
    weights: Vec<usize>,
}

impl Patches {
    fn new(shape: &ConvShape, sizes: Sizes, images: usize) -> Self {
        let axes = shape.axes;
        let padding = Padding {
            original: axes.map(|axis| axis.input),
            before: axes.map(|axis| axis.pad),
            padded: axes.map(|axis| {
                let reach = (axis.output - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1;
                reach.max(axis.pad + axis.input)
            }),
        };
        let strides = padding.strides();
        let position = |axis: usize| (axes[axis].output, axes[axis].stride * strides[axis]);
        let tap = |axis: usize| (axes[axis].kernel, axes[axis].dilation * strides[axis]);
        Self {
            origins: grid(&[(images, shape.in_channels * padding.plane()), position(0), position(1), position(2)]),
            elements: grid(&[(shape.group_inputs(), padding.plane()), tap(0), tap(1), tap(2)]),
            outputs: grid(&[(images, shape.out_channels * sizes.output), (sizes.output, 1)]),
            weights: grid(&[(shape.group_inputs() * sizes.taps, 1)]),
            padding,
        }
    }

    fn weight_layout(&self, shape: &ConvShape) -> Layout<'_> {
        let patch = self.weights.len();
        Layout { group_stride: shape.group_outputs() * patch, lines: &self.weights, column_stride: patch }
    }

    fn output_layout(&self, shape: &ConvShape, sizes: Sizes, positions: usize) -> Layout<'_> {
        let group_stride = shape.group_outputs() * sizes.output;
        Layout { group_stride, lines: &self.outputs[..positions], column_stride: sizes.output }
    }
}

pub(super) fn forward(shape: &ConvShape, sizes: Sizes, x: &[f32], weight: &[f32], bias: Option<&[f32]>, y: &mut [f32]) {
    let chunks = shape.chunks(sizes, sizes.output, BLOCK_ROWS);
    let patches = Patches::new(shape, sizes, chunks.images);
    let inputs = x.par_chunks(chunks.images * shape.in_channels * sizes.input);
    inputs.zip(y.par_chunks_mut(chunks.images * shape.out_channels * sizes.output)).for_each(|(x, y)| {
        let positions = y.len() / shape.out_channels;
        patches.padding.with_padded(x, |data| {
            let group_stride = shape.group_inputs() * patches.padding.plane();
            let product = Product {
                groups: shape.groups,
                columns: shape.group_outputs(),
                left: Left { data, group_stride, rows: &patches.origins[..positions], depth: &patches.elements },
                right: weight,
                right_layout: patches.weight_layout(shape),
                bias,
                output_layout: patches.output_layout(shape, sizes, positions),
            };
            // SAFETY: the layout is that of a dense `[images, groups, channels, positions]` tensor.
            unsafe { product.run(chunks.threads, y) }
        });
    });
}

pub(super) fn weight_gradient(shape: &ConvShape, sizes: Sizes, dy: &[f32], x: &[f32], dweight: &mut [f32]) {
    let chunks = shape.chunks(sizes, sizes.output, PARTIAL_POSITIONS);
    let patches = Patches::new(shape, sizes, chunks.images);
    let chunk_gradient = |dy: &[f32], x: &[f32], dweight: &mut [f32]| {
        let positions = dy.len() / shape.out_channels;
        patches.padding.with_padded(x, |data| {
            let group_stride = shape.group_inputs() * patches.padding.plane();
            let product = Product {
                groups: shape.groups,
                columns: shape.group_outputs(),
                left: Left { data, group_stride, rows: &patches.elements, depth: &patches.origins[..positions] },
                right: dy,
                right_layout: patches.output_layout(shape, sizes, positions),
                bias: None,
                output_layout: patches.weight_layout(shape),
            };
            // SAFETY: the layout is that of a dense `[groups, channels, patch]` tensor.
            unsafe { product.run(chunks.threads, dweight) }
        });
    };
    if chunks.count == 1 {
        return chunk_gradient(dy, x, dweight);
    }
    let mut partials = Scratch::new(chunks.count * dweight.len());
    dy.par_chunks(chunks.images * shape.out_channels * sizes.output)
        .zip(x.par_chunks(chunks.images * shape.in_channels * sizes.input))
        .zip(partials.par_chunks_mut(dweight.len()))
        .for_each(|((dy, x), partial)| chunk_gradient(dy, x, partial));
    sum_channels(&partials, 1, dweight);
}
