//! Chooses the algorithm for a convolution's pass, and writes the passes as GEMMs whose batch is
//! the groups.

use qat_expr::WindowAxis;

use super::scattered::Scattered;
use super::{Algorithm, Layer, Precision};
use crate::convolution::{Convolution, Pass};
use crate::gemm::{
    BatchOffsets, Gemm, GridAxis, LineSource, Matrix, OperandLayout, OutputRows, PatchAxis, Patches,
};
use crate::window::{Direction, SlidingWindow};
use crate::winograd::Winograd;

impl Layer {
    /// Prepares one pass of a convolution. [`Pass`] says what its operands are.
    pub fn convolution(conv: &Convolution, pass: Pass, precision: Precision) -> Self {
        let weights = conv.out_channels * conv.taps() * conv.group_inputs();
        let length = match pass {
            Pass::Forward => conv.output_pixels() * conv.out_channels,
            Pass::InputGradient => conv.input_pixels() * conv.in_channels,
            Pass::WeightGradient => weights,
        };
        Self {
            algorithm: choose_algorithm(conv, pass, precision),
            multiply_adds: weights * conv.output_pixels(),
            length,
        }
    }
}

fn choose_algorithm(conv: &Convolution, pass: Pass, precision: Precision) -> Algorithm {
    if conv.groups > 1 && conv.group_inputs() == 1 && conv.group_outputs() == 1 {
        let direction = if pass == Pass::InputGradient {
            Direction::Backward
        } else {
            Direction::Forward
        };
        return Algorithm::Depthwise(
            SlidingWindow::new(conv.batch, conv.groups, &conv.axes, direction),
            pass,
        );
    }
    if precision != Precision::Direct
        && let Some(winograd) = Winograd::new(conv, pass)
    {
        return Algorithm::Winograd(Box::new(winograd), pass);
    }
    match Scattered::new(conv, pass, precision) {
        Some(scattered) => Algorithm::Scattered(scattered),
        None => Algorithm::Gemms(gemms(conv, pass, precision)),
    }
}

/// Returns the GEMMs that together give each result of a pass once.
pub(super) fn gemms(conv: &Convolution, pass: Pass, precision: Precision) -> Vec<Gemm> {
    let mut gemms = match pass {
        Pass::Forward => vec![forward(conv)],
        Pass::InputGradient => input_gradient(conv),
        Pass::WeightGradient => vec![weight_gradient(conv)],
    };
    for gemm in &mut gemms {
        gemm.precision = precision;
    }
    gemms
}

/// Returns where each group's GEMM begins, given the distance between groups in the two operands
/// and the result.
fn group_starts(
    conv: &Convolution,
    [left, right, output]: [usize; 3],
    first_output: usize,
) -> Vec<BatchOffsets> {
    let starts = |group| BatchOffsets {
        left: group * left,
        right: group * right,
        output: first_output + group * output,
        channel: group * conv.group_outputs(),
    };
    (0..conv.groups).map(starts).collect()
}

/// Returns the windows of the input, with a line for each output pixel.
fn input_patches(conv: &Convolution) -> LineSource {
    let axes = conv.axes.map(|axis| PatchAxis {
        size: axis.input,
        positions: axis.output,
        taps: axis.kernel,
        origin: -(axis.pad_before as isize),
        step: axis.stride as isize,
        tap_step: axis.dilation as isize,
    });
    Patches {
        axes,
        channels: conv.group_inputs(),
        pixel: conv.in_channels,
    }
    .into_source()
}

/// Returns the GEMM of the input's patches by the transposed weight.
fn forward(conv: &Convolution) -> Gemm {
    let inputs = conv.group_inputs();
    let outputs = conv.group_outputs();
    let depth = conv.taps() * inputs;
    Gemm {
        rows: conv.output_pixels(),
        columns: outputs,
        depth,
        left: OperandLayout::along_depth(input_patches(conv)),
        right: OperandLayout::along_depth(Matrix::plain(depth)),
        batch: group_starts(conv, [inputs, outputs * depth, outputs], 0),
        output: OutputRows::Strided(conv.out_channels),
        precision: Precision::Float32,
    }
}

/// Returns the GEMM of the transposed `dy` by the input's patches.
fn weight_gradient(conv: &Convolution) -> Gemm {
    let inputs = conv.group_inputs();
    let outputs = conv.group_outputs();
    let columns = conv.taps() * inputs;
    Gemm {
        rows: outputs,
        columns,
        depth: conv.output_pixels(),
        left: OperandLayout::across_depth(Matrix::plain(conv.out_channels)),
        right: OperandLayout::across_depth(input_patches(conv)),
        batch: group_starts(conv, [outputs, inputs, outputs * columns], 0),
        output: OutputRows::Strided(columns),
        precision: Precision::Float32,
    }
}

/// Returns a GEMM for each combination of the axes' phases, so that no term is wasted on the gaps
/// of a stride.
fn input_gradient(conv: &Convolution) -> Vec<Gemm> {
    let [depths, heights, widths] = conv.axes.map(|axis| Phase::all(&axis));
    let mut gemms = Vec::new();
    for depth in &depths {
        for height in &heights {
            for width in &widths {
                gemms.push(phase_gradient(conv, [depth, height, width]));
            }
        }
    }
    gemms
}

/// Returns the GEMM for the input pixels in these phases: patches of `dy` by the weights of the
/// taps that those pixels meet.
fn phase_gradient(conv: &Convolution, phases: [&Phase; 3]) -> Gemm {
    let inputs = conv.group_inputs();
    let outputs = conv.group_outputs();
    // These three grow axis by axis. The grid's strides count pixels until the end.
    let mut taps = vec![0];
    let mut first_pixel = 0;
    let mut grid = [GridAxis {
        count: conv.batch,
        stride: 1,
    }; 4];
    for (index, (axis, phase)) in conv.axes.iter().zip(phases).enumerate() {
        taps = taps
            .iter()
            .flat_map(|outer| phase.taps.iter().map(move |tap| outer * axis.kernel + tap))
            .collect();
        first_pixel = first_pixel * axis.input + phase.first;
        for slower in &mut grid[..=index] {
            slower.stride *= axis.input;
        }
        grid[index + 1] = GridAxis {
            count: phase.of_outputs.positions,
            stride: axis.stride,
        };
    }
    for axis in &mut grid {
        axis.stride *= conv.in_channels;
    }
    let is_strided = conv.axes.iter().any(|axis| axis.stride != 1);
    let stride = conv.taps() * inputs;
    let weights = Matrix {
        starts: taps.iter().map(|tap| tap * inputs).collect(),
        lines: outputs,
        stride,
    };
    let patches = Patches {
        axes: phases.map(|phase| phase.of_outputs),
        channels: outputs,
        pixel: conv.out_channels,
    };
    Gemm {
        rows: grid.iter().map(|axis| axis.count).product(),
        columns: inputs,
        depth: taps.len() * outputs,
        left: OperandLayout::along_depth(patches.into_source()),
        right: OperandLayout::across_depth(LineSource::Matrix(weights)),
        batch: group_starts(
            conv,
            [outputs, outputs * stride, inputs],
            first_pixel * conv.in_channels,
        ),
        output: if is_strided {
            OutputRows::Grid(grid)
        } else {
            OutputRows::Strided(conv.in_channels)
        },
        precision: Precision::Float32,
    }
}

/// The inputs along one axis that lie a stride apart, and so meet the same taps.
struct Phase {
    /// The first of these inputs.
    first: usize,
    /// The taps that they meet, from the last.
    taps: Vec<usize>,
    /// The outputs that each of them goes into, as a window over `dy`.
    of_outputs: PatchAxis,
}

impl Phase {
    fn all(axis: &WindowAxis) -> Vec<Self> {
        (0..axis.stride.min(axis.input))
            .map(|first| Self::starting_at(axis, first))
            .collect()
    }

    fn starting_at(axis: &WindowAxis, first: usize) -> Self {
        let stride = axis.stride as isize;
        // Where a window would have to start for this tap to meet the first input.
        let window_start =
            |tap: usize| (first + axis.pad_before) as isize - (tap * axis.dilation) as isize;
        // From the last tap on, so that the outputs are read in their order.
        let taps: Vec<usize> = (0..axis.kernel)
            .rev()
            .filter(|&tap| window_start(tap) % stride == 0)
            .collect();
        let origin = taps.first().map_or(0, |&tap| window_start(tap) / stride);
        let tap_step = taps
            .get(1)
            .map_or(0, |&tap| window_start(tap) / stride - origin);
        let positions = (axis.input - first).div_ceil(axis.stride);
        let of_outputs = PatchAxis {
            size: axis.output,
            positions,
            taps: taps.len(),
            origin,
            step: 1,
            tap_step,
        };
        Self {
            first,
            taps,
            of_outputs,
        }
    }
}
