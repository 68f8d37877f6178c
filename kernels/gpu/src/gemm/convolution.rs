//! A convolution and its gradients as GEMMs, with the groups as the batch. No patch is ever stored.
//!
//! Every tensor has its channels last, so that a load takes adjacent channels of one position.

use qat_expr::{WindowAxis, dense_strides};

use super::geometry::{Bounds, Geometry, Layout, ResultLayout};
use crate::axes::{Dimension, Dimensions, dimension};
use crate::chain::BoundChain;
use crate::gpu::Gpu;
use crate::instructions::matrix::Format;
use crate::quantizer::Operand;
use crate::view::View;

/// The sizes of a convolution, which its three passes share.
#[derive(Clone, Debug)]
pub struct Convolution {
    /// The shape of the weight.
    pub weight: Vec<usize>,
    /// The number of groups that the channels are split into.
    pub groups: usize,
    /// How the window moves along each spatial axis.
    pub axes: Vec<WindowAxis>,
}

/// One of a convolution's three passes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConvolutionPass {
    /// The convolution itself, of the input and the weight.
    Forward,
    /// The gradient of its input, from that of its output and the weight.
    InputGradient,
    /// The gradient of its weight, from that of its output and the input.
    WeightGradient,
}

impl Gpu {
    /// Computes one pass of a convolution, and runs a chain on the result. Floats may be rounded to
    /// `allowed`.
    pub fn convolution(
        &self,
        conv: &Convolution,
        pass: ConvolutionPass,
        [a, b]: [&Operand; 2],
        allowed: Format,
        bound: &BoundChain,
    ) {
        let result = dense_strides(&bound.chain.shape, bound.order);
        let parts = match pass {
            ConvolutionPass::Forward => vec![conv.forward(&a.view, &b.view, &result)],
            ConvolutionPass::InputGradient => conv.input_gradient(&a.view, &b.view, &result),
            ConvolutionPass::WeightGradient => vec![conv.weight_gradient(&a.view, &b.view)],
        };
        self.gemms(&parts, [a, b], allowed, bound);
    }
}

/// How a window slides along one axis of an image. Tap `k` of position `p` reads
/// `origin + p * position_step + k * tap_step`.
#[derive(Clone, Copy)]
struct Slide {
    origin: isize,
    positions: usize,
    position_step: isize,
    taps: usize,
    tap_step: isize,
}

/// The inputs along one axis that lie a stride apart, and so meet the same taps.
#[derive(Clone, Copy)]
struct Phase {
    /// The first of them.
    first: usize,
    first_tap: usize,
    /// The distance between their taps.
    tap_gap: usize,
    /// How they read the output's gradient.
    slide: Slide,
}

impl Phase {
    fn new(axis: &WindowAxis, first: usize) -> Self {
        let reach =
            |tap: usize| (first + axis.pad_before) as isize - (tap * axis.dilation) as isize;
        let stride = axis.stride as isize;
        let taps: Vec<usize> = (0..axis.kernel)
            .filter(|&tap| reach(tap) % stride == 0)
            .collect();
        let first_tap = taps.first().copied().unwrap_or(0);
        let tap_gap = taps.get(1).map_or(0, |next| next - first_tap);
        Self {
            first,
            first_tap,
            tap_gap,
            slide: Slide {
                origin: reach(first_tap) / stride,
                positions: (axis.input - first).div_ceil(axis.stride),
                position_step: 1,
                taps: taps.len(),
                tap_step: -((tap_gap * axis.dilation) as isize / stride),
            },
        }
    }
}

impl Convolution {
    /// The number of input channels in one group.
    fn inputs(&self) -> usize {
        self.weight[1]
    }

    /// The number of output channels in one group.
    fn outputs(&self) -> usize {
        self.weight[0] / self.groups
    }

    /// The batch axis of a tensor whose channels have this stride, with so many in a group.
    fn batch(&self, channels: usize, stride: usize) -> Dimensions {
        Dimensions::of(&[self.groups], &[channels * stride])
    }

    /// An image as patches. The free axis is samples and positions, and the depth taps and channels.
    fn patches(&self, image: &View, slides: impl Iterator<Item = Slide>) -> Layout {
        let channels = image.shape[1] / self.groups;
        let mut start = image.start as isize;
        let mut positions = vec![dimension(image.shape[0], image.strides[0])];
        let mut taps = Vec::new();
        let mut window = Vec::new();
        for (slide, axis) in slides.zip(2..) {
            let stride = image.strides[axis] as isize;
            let size = image.shape[axis];
            let last_position = (slide.positions as isize - 1) * slide.position_step;
            let last_tap = (slide.taps as isize - 1) * slide.tap_step;
            let stays_inside = slide.origin + last_tap.min(0) >= 0
                && slide.origin + last_position + last_tap.max(0) < size as isize;
            let coordinate = (!stays_inside).then_some(window.len());
            let sliding = |size: usize, step: isize| Dimension {
                size,
                stride: step * stride,
                moves: coordinate.map(|coordinate| (coordinate, step)),
            };
            positions.push(sliding(slide.positions, slide.position_step));
            taps.push(sliding(slide.taps, slide.tap_step));
            start += slide.origin * stride;
            window.extend(coordinate.map(|_| Bounds {
                origin: slide.origin,
                size,
            }));
        }
        taps.push(dimension(channels, image.strides[1]));
        Layout {
            start,
            batch: self.batch(channels, image.strides[1]),
            free: positions.into_iter().collect(),
            depth: taps.into_iter().collect(),
            window,
        }
    }

    /// The input as the patches that the forward pass reads.
    fn input_patches(&self, x: &View) -> Layout {
        let slides = self.axes.iter().map(|axis| Slide {
            origin: -(axis.pad_before as isize),
            positions: axis.output,
            position_step: axis.stride as isize,
            taps: axis.kernel,
            tap_step: axis.dilation as isize,
        });
        self.patches(x, slides)
    }

    /// The samples and positions of an output with these strides.
    fn output_positions(&self, samples: usize, strides: &[usize]) -> Dimensions {
        let spatial = self.axes.iter().zip(&strides[2..]);
        let spatial = spatial.map(|(axis, &stride)| dimension(axis.output, stride));
        [dimension(samples, strides[0])]
            .into_iter()
            .chain(spatial)
            .collect()
    }

    /// The rows are samples and output positions, and the columns output channels.
    fn forward(&self, x: &View, weight: &View, y: &[usize]) -> Geometry {
        let depth = (2..self.weight.len()).chain([1]);
        let depth = depth.map(|axis| dimension(self.weight[axis], weight.strides[axis]));
        Geometry {
            a: self.input_patches(x),
            b: Layout {
                start: weight.start as isize,
                batch: self.batch(self.outputs(), weight.strides[0]),
                free: Dimensions::of(&[self.outputs()], &weight.strides),
                depth: depth.collect(),
                window: Vec::new(),
            },
            result: ResultLayout {
                start: 0,
                batch: self.batch(self.outputs(), 1),
                rows: self.output_positions(x.shape[0], y),
                is_grouped: true,
            },
        }
    }

    /// The rows are output channels, and the columns taps and input channels. The depth is samples and
    /// output positions.
    fn weight_gradient(&self, dy: &View, x: &View) -> Geometry {
        let mut patches = self.input_patches(x);
        std::mem::swap(&mut patches.free, &mut patches.depth);
        let columns = patches.free.size();
        Geometry {
            a: Layout {
                start: dy.start as isize,
                batch: self.batch(self.outputs(), dy.strides[1]),
                free: Dimensions::of(&[self.outputs()], &dy.strides[1..]),
                depth: self.output_positions(dy.shape[0], &dy.strides),
                window: Vec::new(),
            },
            b: patches,
            result: ResultLayout {
                start: 0,
                batch: self.batch(self.outputs(), columns),
                rows: Dimensions::of(&[self.outputs()], &[columns]),
                is_grouped: false,
            },
        }
    }

    /// The rows are samples and input positions, and the columns input channels. Each combination of
    /// phases is a GEMM with no wasted term.
    fn input_gradient(&self, dy: &View, weight: &View, dx: &[usize]) -> Vec<Geometry> {
        let mut combinations: Vec<Vec<Phase>> = vec![Vec::new()];
        for axis in &self.axes {
            let phases = || (0..axis.stride.min(axis.input)).map(|first| Phase::new(axis, first));
            let extended =
                |outer: Vec<Phase>| phases().map(move |last| [&outer[..], &[last]].concat());
            combinations = combinations.into_iter().flat_map(extended).collect();
        }
        let geometry = |phases: &Vec<Phase>| self.of_phases(phases, dy, weight, dx);
        combinations.iter().map(geometry).collect()
    }

    fn of_phases(&self, phases: &[Phase], dy: &View, weight: &View, dx: &[usize]) -> Geometry {
        let mut weight_start = weight.start;
        let mut result_start = 0;
        let mut depth = Vec::new();
        let mut rows = vec![dimension(dy.shape[0], dx[0])];
        for ((phase, axis), at) in phases.iter().zip(&self.axes).zip(2..) {
            weight_start += phase.first_tap * weight.strides[at];
            result_start += phase.first * dx[at];
            depth.push(dimension(
                phase.slide.taps,
                phase.tap_gap * weight.strides[at],
            ));
            rows.push(dimension(phase.slide.positions, axis.stride * dx[at]));
        }
        depth.push(dimension(self.outputs(), weight.strides[0]));
        Geometry {
            a: self.patches(dy, phases.iter().map(|phase| phase.slide)),
            b: Layout {
                start: weight_start as isize,
                batch: self.batch(self.outputs(), weight.strides[0]),
                free: Dimensions::of(&[self.inputs()], &weight.strides[1..]),
                depth: depth.into_iter().collect(),
                window: Vec::new(),
            },
            result: ResultLayout {
                start: result_start,
                batch: self.batch(self.inputs(), 1),
                rows: rows.into_iter().collect(),
                is_grouped: true,
            },
        }
    }
}
