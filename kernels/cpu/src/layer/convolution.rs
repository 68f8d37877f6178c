//! A convolution's three passes, mostly as products with the groups as the batch.

use qat_expr::WindowAxis;

use super::{Algorithm, Layer, Pass, Precision, three_axes};
use crate::product::{Matrix, PatchAxis, Patches, Product, Rows, Side, Source, Starts};
use crate::window::Window;
use crate::winograd::Winograd;

/// Images and the weight have their channels last: it is `[outputs, taps.., inputs of a group]`.
#[derive(Clone, Copy, Debug)]
pub struct Convolution {
    pub batch: usize,
    pub in_channels: usize,
    pub out_channels: usize,
    pub groups: usize,
    pub axes: [WindowAxis; 3],
}

impl Layer {
    pub fn convolution(conv: &Convolution, pass: Pass, precision: Precision) -> Self {
        let (inputs, outputs) = conv.group_channels();
        let weights = conv.out_channels * conv.product(|axis| axis.kernel) * inputs;
        let length = match pass {
            Pass::Forward => conv.batch * conv.product(|axis| axis.output) * conv.out_channels,
            Pass::InputGradient => conv.batch * conv.product(|axis| axis.input) * conv.in_channels,
            Pass::WeightGradient => weights,
        };
        let may_transform = pass != Pass::Forward && precision != Precision::Direct;
        let algorithm = if conv.groups > 1 && (inputs, outputs) == (1, 1) {
            Algorithm::Depthwise(Window::new(conv.batch, conv.groups, &conv.axes, pass == Pass::InputGradient), pass)
        } else if let Some(winograd) =
            may_transform.then(|| Winograd::new(conv, pass == Pass::WeightGradient)).flatten()
        {
            Algorithm::Winograd(Box::new(winograd), pass)
        } else {
            let mut products = match pass {
                Pass::Forward => vec![conv.forward()],
                Pass::InputGradient => conv.input_gradient(),
                Pass::WeightGradient => vec![conv.weight_gradient()],
            };
            products.iter_mut().for_each(|product| product.allows_bf16 = precision == Precision::Bf16);
            Algorithm::Products(products)
        };
        Self { algorithm, multiply_adds: weights * conv.batch * conv.product(|axis| axis.output), length }
    }
}

/// The inputs along one axis that lie a stride apart, and so meet the same taps.
#[derive(Clone)]
struct Phase {
    first: usize,
    taps: Vec<usize>,
    of_outputs: PatchAxis,
}

impl Convolution {
    pub fn new(batch: usize, [in_channels, out_channels]: [usize; 2], groups: usize, axes: &[WindowAxis]) -> Self {
        assert!(in_channels.is_multiple_of(groups) && out_channels.is_multiple_of(groups));
        Self { batch, in_channels, out_channels, groups, axes: three_axes(axes) }
    }

    fn group_channels(&self) -> (usize, usize) {
        (self.in_channels / self.groups, self.out_channels / self.groups)
    }

    fn product(&self, size: fn(&WindowAxis) -> usize) -> usize {
        self.axes.iter().map(size).product()
    }

    /// The strides between groups: in the two operands and the result.
    fn groups(&self, [left, right, output]: [usize; 3], first_output: usize) -> Vec<Starts> {
        let channels = self.group_channels().1;
        let starts = |at| Starts {
            left: at * left,
            right: at * right,
            output: first_output + at * output,
            channel: at * channels,
        };
        (0..self.groups).map(starts).collect()
    }

    fn patches(&self) -> Source {
        let axes = self.axes.map(|axis| PatchAxis {
            size: axis.input,
            positions: axis.output,
            taps: axis.kernel,
            origin: -(axis.pad_before as isize),
            step: axis.stride as isize,
            tap_step: axis.dilation as isize,
        });
        Patches { axes, channels: self.group_channels().0, pixel: self.in_channels }.into_source()
    }

    fn forward(&self) -> Product {
        let (inputs, outputs) = self.group_channels();
        let depth = self.product(|axis| axis.kernel) * inputs;
        Product {
            rows: self.batch * self.product(|axis| axis.output),
            columns: outputs,
            depth,
            left: Side::new(self.patches(), true),
            right: Side::new(Matrix::plain(depth), true),
            batch: self.groups([inputs, outputs * depth, outputs], 0),
            output: Rows::Apart(self.out_channels),
            allows_bf16: false,
        }
    }

    fn weight_gradient(&self) -> Product {
        let (inputs, outputs) = self.group_channels();
        let columns = self.product(|axis| axis.kernel) * inputs;
        Product {
            rows: outputs,
            columns,
            depth: self.batch * self.product(|axis| axis.output),
            left: Side::new(Matrix::plain(self.out_channels), false),
            right: Side::new(self.patches(), false),
            batch: self.groups([outputs, inputs, outputs * columns], 0),
            output: Rows::Apart(columns),
            allows_bf16: false,
        }
    }

    /// A product for each combination of the axes' phases, so that no term is wasted on the gaps of a stride.
    fn input_gradient(&self) -> Vec<Product> {
        let [depths, heights, widths] = self.axes.map(|axis| phases(&axis));
        let mut products = Vec::new();
        for depth in &depths {
            for height in &heights {
                products.extend(widths.iter().map(|width| self.phase_gradient([depth, height, width])));
            }
        }
        products
    }

    fn phase_gradient(&self, phases: [&Phase; 3]) -> Product {
        let (inputs, outputs) = self.group_channels();
        let (mut taps, mut first, mut grid) = (vec![0], 0, [(self.batch, 1); 4]);
        for (index, (axis, phase)) in self.axes.iter().zip(phases).enumerate() {
            taps = taps.iter().flat_map(|outer| phase.taps.iter().map(move |tap| outer * axis.kernel + tap)).collect();
            first = first * axis.input + phase.first;
            grid[..=index].iter_mut().for_each(|(_, stride)| *stride *= axis.input);
            grid[index + 1] = (phase.of_outputs.positions, axis.stride);
        }
        let grid = grid.map(|(count, stride)| (count, stride * self.in_channels));
        let stride = self.product(|axis| axis.kernel) * inputs;
        let weights = Matrix { starts: taps.iter().map(|tap| tap * inputs).collect(), lines: outputs, stride };
        let patches =
            Patches { axes: phases.map(|phase| phase.of_outputs), channels: outputs, pixel: self.out_channels };
        Product {
            rows: grid.iter().map(|(count, _)| count).product(),
            columns: inputs,
            depth: taps.len() * outputs,
            left: Side::new(patches.into_source(), true),
            right: Side::new(Source::Matrix(weights), false),
            batch: self.groups([outputs, outputs * stride, inputs], first * self.in_channels),
            output: if self.product(|axis| axis.stride) == 1 {
                Rows::Apart(self.in_channels)
            } else {
                Rows::Grid(grid)
            },
            allows_bf16: false,
        }
    }
}

fn phases(axis: &WindowAxis) -> Vec<Phase> {
    let stride = axis.stride as isize;
    let phase = |first: usize| {
        let output_of = |tap: usize| (first + axis.pad_before) as isize - (tap * axis.dilation) as isize;
        // From the last tap on, so that the outputs are read in their order.
        let taps: Vec<usize> = (0..axis.kernel).rev().filter(|&tap| output_of(tap) % stride == 0).collect();
        let [origin, next] = [0, 1].map(|at| taps.get(at).map_or(0, |&tap| output_of(tap) / stride));
        let (positions, tap_step) =
            ((axis.input - first).div_ceil(axis.stride), if taps.len() > 1 { next - origin } else { 0 });
        Phase {
            first,
            of_outputs: PatchAxis { size: axis.output, positions, taps: taps.len(), origin, step: 1, tap_step },
            taps,
        }
    };
    (0..axis.stride.min(axis.input)).map(phase).collect()
}
