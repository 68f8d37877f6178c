//! The input gradient, as convolutions of `dy` with input channels along the vectors.
//!
//! Input positions that are equal modulo the stride form a phase, and are reached by the same taps. Each phase is a
//! stride-1 convolution with those taps alone, so no work goes into the zeros of a dilated `dy`.

use rayon::prelude::*;

use super::ConvShape;
use super::padding::{Padding, strides};
use crate::product::{BLOCK_ROWS, Layout, Left, Product, grid};
use crate::window::{Sizes, WindowAxis};

/// Offsets for a chunk of images. A shorter chunk uses the start of `origins` and `targets`.
struct Phase {
    /// For each input position: where its patch starts in the padded `dy`, and where it lies in `dx`.
    origins: Vec<usize>,
    targets: Vec<usize>,
    /// For each output channel and tap: where it lies in a patch, and in the weights.
    elements: Vec<usize>,
    weights: Vec<usize>,
}

/// Enough zeros around `dy` for every tap of every input position.
fn padding(axes: &[WindowAxis; 3]) -> Padding {
    let before = |axis: WindowAxis| ((axis.kernel - 1) * axis.dilation).saturating_sub(axis.pad) / axis.stride;
    Padding {
        original: axes.map(|axis| axis.output),
        before: axes.map(before),
        padded: axes.map(|axis| before(axis) + axis.output.max((axis.input - 1 + axis.pad) / axis.stride + 1)),
    }
}

impl Phase {
    /// The phase that starts at input position `first`.
    fn new(shape: &ConvShape, sizes: Sizes, padding: &Padding, images: usize, first: [usize; 3]) -> Self {
        let axes = shape.axes;
        let (dy_strides, dx_strides) = (padding.strides(), strides(axes.map(|axis| axis.input)));
        let mut elements = grid(&[(shape.group_outputs(), padding.plane())]);
        let mut weights = grid(&[(shape.group_outputs(), shape.group_inputs() * sizes.taps)]);
        let kernel_strides = strides(axes.map(|axis| axis.kernel));
        for (index, axis) in axes.iter().enumerate() {
            let start = first[index] + axis.pad + padding.before[index] * axis.stride;
            let (element_steps, weight_steps): (Vec<usize>, Vec<usize>) = (0..axis.kernel)
                .filter_map(|tap| {
                    let distance = start.checked_sub(tap * axis.dilation)?;
                    let steps = (distance / axis.stride * dy_strides[index], tap * kernel_strides[index]);
                    distance.is_multiple_of(axis.stride).then_some(steps)
                })
                .unzip();
            elements = refine(&elements, &element_steps);
            weights = refine(&weights, &weight_steps);
        }

        let count = |axis: usize| (axes[axis].input - first[axis]).div_ceil(axes[axis].stride);
        let origin = |axis: usize| (count(axis), dy_strides[axis]);
        let target = |axis: usize| (count(axis), axes[axis].stride * dx_strides[axis]);
        let origins = grid(&[(images, shape.out_channels * padding.plane()), origin(0), origin(1), origin(2)]);
        let mut targets = grid(&[(images, shape.in_channels * sizes.input), target(0), target(1), target(2)]);
        let corner: usize = first.iter().zip(dx_strides).map(|(position, stride)| position * stride).sum();
        targets.iter_mut().for_each(|target| *target += corner);
        Self { origins, targets, elements, weights }
    }
}

/// Every sum of an offset and a step, in row-major order.
fn refine(offsets: &[usize], steps: &[usize]) -> Vec<usize> {
    offsets.iter().flat_map(|offset| steps.iter().map(move |step| offset + step)).collect()
}

pub(super) fn by_phases(shape: &ConvShape, sizes: Sizes, dy: &[f32], weight: &[f32], dx: &mut [f32]) {
    let [depth, height, width] = shape.axes.map(|axis| axis.stride.min(axis.input));
    let count = depth * height * width;
    let chunks = shape.chunks(sizes, sizes.input.div_ceil(count), BLOCK_ROWS);
    let padding = padding(&shape.axes);
    let phases: Vec<Phase> = (0..count)
        .map(|index| [index / width / height, index / width % height, index % width])
        .map(|first| Phase::new(shape, sizes, &padding, chunks.images, first))
        .filter(|phase| !phase.elements.is_empty())
        .collect();

    let (input_image, channels) = (shape.in_channels * sizes.input, shape.group_inputs());
    let gradients = dy.par_chunks(chunks.images * shape.out_channels * sizes.output);
    gradients.zip(dx.par_chunks_mut(chunks.images * input_image)).for_each(|(dy, dx)| {
        if phases.len() < count {
            dx.par_chunks_mut(crate::GRAIN).for_each(|part| part.fill(0.0));
        }
        padding.with_padded(dy, |data| {
            for phase in &phases {
                let positions = phase.origins.len() / chunks.images * (dx.len() / input_image);
                let group_stride = shape.group_outputs() * padding.plane();
                let product = Product {
                    groups: shape.groups,
                    columns: channels,
                    left: Left { data, group_stride, rows: &phase.origins[..positions], depth: &phase.elements },
                    right: weight,
                    right_layout: Layout {
                        group_stride: weight.len() / shape.groups,
                        lines: &phase.weights,
                        column_stride: sizes.taps,
                    },
                    bias: None,
                    output_layout: Layout {
                        group_stride: channels * sizes.input,
                        lines: &phase.targets[..positions],
                        column_stride: sizes.input,
                    },
                };
                // SAFETY: the layout picks distinct positions of a dense `[images, groups, channels, positions]` tensor.
                unsafe { product.run(chunks.threads, dx) }
            }
        });
    });
}
