//! A convolution and its gradients as products, with the groups as the batch. No patch is ever stored.

use cubecl::server::Handle;
use qat_expr::WindowAxis;

use super::axes::{COLUMNS, DEPTH, Dimension, Geometry, dimension, size};
use super::{Product, TensorCores};
use crate::{Gpu, View};

#[derive(Clone, Debug)]
pub struct Convolution {
    pub x: Vec<usize>,
    pub weight: Vec<usize>,
    pub groups: usize,
    pub axes: Vec<WindowAxis>,
    pub cores: Option<TensorCores>,
}

#[derive(Clone, Copy)]
pub enum ConvolutionPass<'a> {
    Forward { x: View<'a>, weight: View<'a>, bias: Option<View<'a>> },
    InputGradient { dy: View<'a>, weight: View<'a> },
    WeightGradient { dy: View<'a>, x: View<'a> },
}

impl Gpu {
    pub fn convolution(&self, conv: &Convolution, pass: ConvolutionPass, result: &Handle) {
        let y: Vec<usize> = [conv.x[0], conv.weight[0]].into_iter().chain(conv.axes.iter().map(|a| a.output)).collect();
        let (geometries, [a, b], bias, shape) = match pass {
            ConvolutionPass::Forward { x, weight, bias } => {
                let geometry =
                    conv.forward(weight.strides, x.strides, bias.map_or(0, |bias| bias.strides[0]), &dense(&y));
                (vec![geometry], [weight, x], bias, &y)
            }
            ConvolutionPass::InputGradient { dy, weight } => {
                (conv.input_gradient(weight.strides, dy.strides, &dense(&conv.x)), [weight, dy], None, &conv.x)
            }
            ConvolutionPass::WeightGradient { dy, x } => {
                (vec![conv.weight_gradient(dy.strides, x.strides, &dense(&conv.weight))], [dy, x], None, &conv.weight)
            }
        };
        for geometry in geometries.into_iter().filter(|geometry| size(&geometry.axes[COLUMNS]) > 0) {
            let (a, b, bias) = (a.handle, b.handle, bias.map(|bias| bias.handle));
            let product = Product { geometry, a, b, bias, alpha: 1.0, beta: 1.0, cores: conv.cores };
            self.product(&product, result, shape.iter().product());
        }
    }
}

fn dense(shape: &[usize]) -> Vec<usize> {
    (1..=shape.len()).map(|axis| shape[axis..].iter().product()).collect()
}

/// A dimension that moves the window by `step`, where one position has the stride `windowed`.
fn sliding(size: usize, [a, y]: [usize; 2], step: isize, windowed: usize) -> Dimension {
    Dimension { size, strides: [a as isize, step * windowed as isize, 0, y as isize], step }
}

impl Geometry {
    fn add_window(&mut self, origin: isize, bound: usize, stride: usize) {
        self.window.push((origin, bound));
        self.starts[1] += origin * stride as isize;
    }
}

/// The arguments are the strides of the tensors.
impl Convolution {
    /// Of one group.
    fn channels(&self) -> (usize, usize) {
        (self.weight[1], self.weight[0] / self.groups)
    }

    fn forward(&self, weight: &[usize], x: &[usize], bias: usize, y: &[usize]) -> Geometry {
        let (inputs, outputs) = self.channels();
        let axes = [
            dimension(self.groups, [outputs * weight[0], inputs * x[1], outputs * bias, outputs * y[1]]),
            dimension(outputs, [weight[0], 0, bias, y[1]]),
            dimension(self.x[0], [0, x[0], 0, y[0]]),
            dimension(inputs, [weight[1], x[1], 0, 0]),
        ];
        let mut geometry = Geometry { axes: axes.map(|first| vec![first]), ..Geometry::default() };
        for (axis, at) in self.axes.iter().zip(2..) {
            geometry.axes[COLUMNS].push(sliding(axis.output, [0, y[at]], axis.stride as isize, x[at]));
            geometry.axes[DEPTH].push(sliding(axis.kernel, [weight[at], 0], axis.dilation as isize, x[at]));
            geometry.add_window(-(axis.pad_before as isize), axis.input, x[at]);
        }
        geometry
    }

    fn weight_gradient(&self, dy: &[usize], x: &[usize], weight: &[usize]) -> Geometry {
        let (inputs, outputs) = self.channels();
        let axes = [
            dimension(self.groups, [outputs * dy[1], inputs * x[1], 0, outputs * weight[0]]),
            dimension(outputs, [dy[1], 0, 0, weight[0]]),
            dimension(inputs, [0, x[1], 0, weight[1]]),
            dimension(self.x[0], [dy[0], x[0], 0, 0]),
        ];
        let mut geometry = Geometry { axes: axes.map(|first| vec![first]), ..Geometry::default() };
        for (axis, at) in self.axes.iter().zip(2..) {
            geometry.axes[COLUMNS].push(sliding(axis.kernel, [0, weight[at]], axis.dilation as isize, x[at]));
            geometry.axes[DEPTH].push(sliding(axis.output, [dy[at], 0], axis.stride as isize, x[at]));
            geometry.add_window(-(axis.pad_before as isize), axis.input, x[at]);
        }
        geometry
    }

    /// The inputs that lie a stride apart meet the same taps. Each such phase is a product with no wasted term.
    fn input_gradient(&self, weight: &[usize], dy: &[usize], x: &[usize]) -> Vec<Geometry> {
        let (inputs, outputs) = self.channels();
        let axes = [
            dimension(self.groups, [outputs * weight[0], outputs * dy[1], 0, inputs * x[1]]),
            dimension(inputs, [weight[1], 0, 0, x[1]]),
            dimension(self.x[0], [0, dy[0], 0, x[0]]),
            dimension(outputs, [weight[0], dy[1], 0, 0]),
        ];
        let mut phases = vec![Geometry { axes: axes.map(|first| vec![first]), ..Geometry::default() }];
        for (axis, at) in self.axes.iter().zip(2..) {
            let WindowAxis { input, output, kernel, stride, dilation, pad_before, .. } = *axis;
            let with_phase = |(mut geometry, phase): (Geometry, usize)| {
                let reach = |tap: usize| (phase + pad_before) as isize - (tap * dilation) as isize;
                let taps: Vec<usize> = (0..kernel).filter(|&tap| reach(tap) % stride as isize == 0).collect();
                let (first, gap) = (taps.first().copied().unwrap_or(0), taps.get(1).map_or(0, |next| next - taps[0]));
                let step = -((gap * dilation / stride) as isize);
                geometry.axes[COLUMNS].push(sliding((input - phase).div_ceil(stride), [0, stride * x[at]], 1, dy[at]));
                geometry.axes[DEPTH].push(sliding(taps.len(), [gap * weight[at], 0], step, dy[at]));
                geometry.add_window(reach(first) / stride as isize, output, dy[at]);
                geometry.starts[0] += (first * weight[at]) as isize;
                geometry.starts[3] += (phase * x[at]) as isize;
                geometry
            };
            let pairs = phases.iter().flat_map(|outer| (0..stride.min(input)).map(|phase| (outer.clone(), phase)));
            phases = pairs.map(with_phase).collect();
        }
        phases
    }
}
