//! Convolution and its gradients on NCDHW tensors: checks, and the choice of algorithm.

mod depthwise;
mod few_channels;
mod input_gradient;
mod padding;
mod patches;

use crate::product::TASK_WORK;
use crate::window::{Sizes, WindowAxis};

/// Tensors are NCDHW, and weights `[out_channels, in_channels / groups, kd, kh, kw]`. 1-D and 2-D convolutions have
/// leading axes of size 1.
#[derive(Clone, Copy, Debug)]
pub struct ConvShape {
    pub batch: usize,
    pub in_channels: usize,
    pub out_channels: usize,
    pub groups: usize,
    pub axes: [WindowAxis; 3],
}

impl ConvShape {
    fn checked_sizes(&self, x: &[f32], weight: &[f32], y: &[f32]) -> Sizes {
        let divides = |channels: usize| self.groups > 0 && channels.is_multiple_of(self.groups);
        assert!(divides(self.in_channels) && divides(self.out_channels), "the groups do not divide {self:?}");
        let sizes = Sizes::of(&self.axes);
        let expected = [
            self.batch * self.in_channels * sizes.input,
            self.out_channels * self.group_inputs() * sizes.taps,
            self.batch * self.out_channels * sizes.output,
        ];
        assert_eq!([x.len(), weight.len(), y.len()], expected, "the input, weight and output do not fit {self:?}");
        sizes
    }

    fn group_inputs(&self) -> usize {
        self.in_channels / self.groups
    }

    fn group_outputs(&self) -> usize {
        self.out_channels / self.groups
    }

    fn is_depthwise(&self) -> bool {
        self.groups > 1 && self.group_inputs() == 1 && self.group_outputs() == 1
    }

    /// Splits the batch into chunks of about `positions` positions, where an image has `per_image`. A chunk is padded
    /// just before its use, while it is in cache.
    fn chunks(&self, sizes: Sizes, per_image: usize, positions: usize) -> Chunks {
        let work = self.out_channels * self.group_inputs() * sizes.taps * sizes.output;
        let most = (positions / per_image).max(TASK_WORK.div_ceil(work));
        let images = self.batch.div_ceil(self.batch.div_ceil(most));
        let count = self.batch.div_ceil(images);
        Chunks { images, count, threads: rayon::current_num_threads().div_ceil(count) }
    }
}

struct Chunks {
    images: usize,
    count: usize,
    /// How many threads each chunk should keep busy.
    threads: usize,
}

/// `y = convolution(x, weight) + bias`.
pub fn conv(shape: &ConvShape, x: &[f32], weight: &[f32], bias: Option<&[f32]>, y: &mut [f32]) {
    let sizes = shape.checked_sizes(x, weight, y);
    assert!(bias.is_none_or(|bias| bias.len() == shape.out_channels), "the bias does not fit {shape:?}");
    if x.is_empty() || weight.is_empty() || y.is_empty() {
        for (index, plane) in y.chunks_mut(sizes.output.max(1)).enumerate() {
            plane.fill(bias.map_or(0.0, |bias| bias[index % shape.out_channels]));
        }
    } else if shape.is_depthwise() {
        depthwise::forward(shape, sizes, x, weight, bias, y);
    } else {
        patches::forward(shape, sizes, x, weight, bias, y);
    }
}

/// The gradient of [`conv`] with respect to `x`.
pub fn conv_input_gradient(shape: &ConvShape, dy: &[f32], weight: &[f32], dx: &mut [f32]) {
    let sizes = shape.checked_sizes(dx, weight, dy);
    if dx.is_empty() || weight.is_empty() || dy.is_empty() {
        dx.fill(0.0);
    } else if shape.is_depthwise() {
        depthwise::input_gradient(shape, sizes, dy, weight, dx);
    } else if shape.group_inputs() <= few_channels::MAX_CHANNELS {
        few_channels::input_gradient(shape, sizes, dy, weight, dx);
    } else {
        input_gradient::by_phases(shape, sizes, dy, weight, dx);
    }
}

/// The gradient of [`conv`] with respect to `weight`.
pub fn conv_weight_gradient(shape: &ConvShape, dy: &[f32], x: &[f32], dweight: &mut [f32]) {
    let sizes = shape.checked_sizes(x, dweight, dy);
    if x.is_empty() || dweight.is_empty() || dy.is_empty() {
        dweight.fill(0.0);
    } else if shape.is_depthwise() {
        depthwise::weight_gradient(shape, sizes, dy, x, dweight);
    } else {
        patches::weight_gradient(shape, sizes, dy, x, dweight);
    }
}
