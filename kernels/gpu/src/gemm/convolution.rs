//! A convolution and its gradients as GEMMs, with the groups as the batch. No patch is ever
//! stored.

use cubecl::server::Handle;
use qat_expr::WindowAxis;

use super::axes::{COLUMNS, DEPTH, Dimension, Geometry, WindowDimension, dimension, size};
use super::{Gemm, TensorCores};
use crate::gpu::{Gpu, View};

/// The sizes of a convolution, which its three passes share.
#[derive(Clone, Debug)]
pub struct Convolution {
    /// The shape of the forward pass's input.
    pub x: Vec<usize>,
    /// The shape of the weight.
    pub weight: Vec<usize>,
    /// The number of groups that the channels are split into.
    pub groups: usize,
    /// How the window moves along each spatial axis.
    pub axes: Vec<WindowAxis>,
    /// The format in which tensor cores may be used, or `None` for float32.
    pub cores: Option<TensorCores>,
}

/// One of a convolution's three passes, with its operands.
#[derive(Clone, Copy)]
pub enum ConvolutionPass<'a> {
    /// The convolution itself.
    Forward {
        /// The input.
        x: View<'a>,
        /// The weight.
        weight: View<'a>,
        /// The number to add to each output channel, if any.
        bias: Option<View<'a>>,
    },
    /// The gradient of its input.
    InputGradient {
        /// The gradient of the output.
        dy: View<'a>,
        /// The weight.
        weight: View<'a>,
    },
    /// The gradient of its weight.
    WeightGradient {
        /// The gradient of the output.
        dy: View<'a>,
        /// The input.
        x: View<'a>,
    },
}

impl Gpu {
    /// Computes one pass of a convolution into the dense tensor `result`.
    pub fn convolution(&self, conv: &Convolution, pass: ConvolutionPass, result: &Handle) {
        let run = |geometry: Geometry, a: View, b: View, bias: Option<View>, shape: &[usize]| {
            if size(&geometry.axes[COLUMNS]) > 0 {
                let bias = bias.map(|bias| bias.handle);
                let gemm = Gemm {
                    geometry,
                    a: a.handle,
                    b: b.handle,
                    bias,
                    alpha: 1.0,
                    beta: 1.0,
                    cores: conv.cores,
                };
                self.gemm(&gemm, result, shape.iter().product());
            }
        };
        match pass {
            ConvolutionPass::Forward { x, weight, bias } => {
                let mut y = vec![conv.x[0], conv.weight[0]];
                y.extend(conv.axes.iter().map(|axis| axis.output));
                let bias_stride = bias.map_or(0, |bias| bias.strides[0]);
                let geometry =
                    conv.forward(weight.strides, x.strides, bias_stride, &dense_strides(&y));
                run(geometry, weight, x, bias, &y);
            }
            ConvolutionPass::InputGradient { dy, weight } => {
                for geometry in
                    conv.input_gradient(weight.strides, dy.strides, &dense_strides(&conv.x))
                {
                    run(geometry, weight, dy, None, &conv.x);
                }
            }
            ConvolutionPass::WeightGradient { dy, x } => {
                let geometry =
                    conv.weight_gradient(dy.strides, x.strides, &dense_strides(&conv.weight));
                run(geometry, dy, x, None, &conv.weight);
            }
        }
    }
}

/// The strides of a dense tensor of this shape.
fn dense_strides(shape: &[usize]) -> Vec<usize> {
    (1..=shape.len())
        .map(|axis| shape[axis..].iter().product())
        .collect()
}

/// A dimension that moves the window by `step`, where one position has the stride `windowed`.
fn sliding(size: usize, [a, y]: [usize; 2], step: isize, windowed: usize) -> Dimension {
    Dimension {
        size,
        strides: [a as isize, step * windowed as isize, 0, y as isize],
        step,
    }
}

impl Geometry {
    /// Adds a dimension to the window. `stride` is the second operand's along it.
    fn add_window(&mut self, origin: isize, bound: usize, stride: usize) {
        self.window.push(WindowDimension { origin, bound });
        self.starts[1] += origin * stride as isize;
    }
}

/// The geometry of each pass. The arguments are the strides of the tensors.
impl Convolution {
    /// The numbers of input and output channels in one group.
    fn channels(&self) -> (usize, usize) {
        (self.weight[1], self.weight[0] / self.groups)
    }

    /// The rows are output channels, and the columns samples and output positions. The depth is
    /// input channels and taps.
    fn forward(&self, weight: &[usize], x: &[usize], bias: usize, y: &[usize]) -> Geometry {
        let (inputs, outputs) = self.channels();
        let axes = [
            dimension(
                self.groups,
                [
                    outputs * weight[0],
                    inputs * x[1],
                    outputs * bias,
                    outputs * y[1],
                ],
            ),
            dimension(outputs, [weight[0], 0, bias, y[1]]),
            dimension(self.x[0], [0, x[0], 0, y[0]]),
            dimension(inputs, [weight[1], x[1], 0, 0]),
        ];
        let mut geometry = Geometry {
            axes: axes.map(|first| vec![first]),
            ..Geometry::default()
        };
        for (axis, at) in self.axes.iter().zip(2..) {
            geometry.axes[COLUMNS].push(sliding(
                axis.output,
                [0, y[at]],
                axis.stride as isize,
                x[at],
            ));
            geometry.axes[DEPTH].push(sliding(
                axis.kernel,
                [weight[at], 0],
                axis.dilation as isize,
                x[at],
            ));
            geometry.add_window(-(axis.pad_before as isize), axis.input, x[at]);
        }
        geometry
    }

    /// The rows are output channels, and the columns input channels and taps. The depth is samples
    /// and output positions.
    fn weight_gradient(&self, dy: &[usize], x: &[usize], weight: &[usize]) -> Geometry {
        let (inputs, outputs) = self.channels();
        let axes = [
            dimension(
                self.groups,
                [outputs * dy[1], inputs * x[1], 0, outputs * weight[0]],
            ),
            dimension(outputs, [dy[1], 0, 0, weight[0]]),
            dimension(inputs, [0, x[1], 0, weight[1]]),
            dimension(self.x[0], [dy[0], x[0], 0, 0]),
        ];
        let mut geometry = Geometry {
            axes: axes.map(|first| vec![first]),
            ..Geometry::default()
        };
        for (axis, at) in self.axes.iter().zip(2..) {
            geometry.axes[COLUMNS].push(sliding(
                axis.kernel,
                [0, weight[at]],
                axis.dilation as isize,
                x[at],
            ));
            geometry.axes[DEPTH].push(sliding(
                axis.output,
                [dy[at], 0],
                axis.stride as isize,
                x[at],
            ));
            geometry.add_window(-(axis.pad_before as isize), axis.input, x[at]);
        }
        geometry
    }

    /// The rows are input channels, and the columns samples and input positions. The depth is
    /// output channels and taps.
    ///
    /// The inputs that lie a stride apart meet the same taps. Each such phase is a GEMM with no
    /// wasted term.
    fn input_gradient(&self, weight: &[usize], dy: &[usize], x: &[usize]) -> Vec<Geometry> {
        let (inputs, outputs) = self.channels();
        let axes = [
            dimension(
                self.groups,
                [outputs * weight[0], outputs * dy[1], 0, inputs * x[1]],
            ),
            dimension(inputs, [weight[1], 0, 0, x[1]]),
            dimension(self.x[0], [0, dy[0], 0, x[0]]),
            dimension(outputs, [weight[0], dy[1], 0, 0]),
        ];
        let mut phases = vec![Geometry {
            axes: axes.map(|first| vec![first]),
            ..Geometry::default()
        }];
        for (axis, at) in self.axes.iter().zip(2..) {
            let WindowAxis {
                input,
                output,
                kernel,
                stride,
                dilation,
                pad_before,
                ..
            } = *axis;
            let with_phase = |(mut geometry, phase): (Geometry, usize)| {
                let reach = |tap: usize| (phase + pad_before) as isize - (tap * dilation) as isize;
                let taps: Vec<usize> = (0..kernel)
                    .filter(|&tap| reach(tap) % stride as isize == 0)
                    .collect();
                let first = taps.first().copied().unwrap_or(0);
                let gap = taps.get(1).map_or(0, |next| next - taps[0]);
                let step = -((gap * dilation / stride) as isize);
                geometry.axes[COLUMNS].push(sliding(
                    (input - phase).div_ceil(stride),
                    [0, stride * x[at]],
                    1,
                    dy[at],
                ));
                geometry.axes[DEPTH].push(sliding(taps.len(), [gap * weight[at], 0], step, dy[at]));
                geometry.add_window(reach(first) / stride as isize, output, dy[at]);
                geometry.starts[0] += (first * weight[at]) as isize;
                geometry.starts[3] += (phase * x[at]) as isize;
                geometry
            };
            let pairs = phases
                .iter()
                .flat_map(|outer| (0..stride.min(input)).map(|phase| (outer.clone(), phase)));
            phases = pairs.map(with_phase).collect();
        }
        phases
    }
}
