//! Tests the three passes of a convolution, with every algorithm.

use qat_expr::WindowAxis;
use qat_kernels_cpu::{Convolution, Layer, Pass, Precision};

use crate::support::*;

const PASSES: [Pass; 3] = [Pass::Forward, Pass::InputGradient, Pass::WeightGradient];

/// A convolution with its tensors, which have their channels last.
struct Problem {
    conv: Convolution,
    x: Tensor,
    weight: Tensor,
    dy: Tensor,
}

impl Problem {
    /// Returns the lengths of `x`, the weight and `dy`.
    fn lengths(conv: &Convolution) -> [usize; 3] {
        let [input, output, taps] = sizes(&conv.axes);
        let weights = conv.out_channels * taps * conv.in_channels / conv.groups;
        [
            conv.batch * input * conv.in_channels,
            weights,
            conv.batch * output * conv.out_channels,
        ]
    }

    /// Makes tensors whose sums are exact in any order and format.
    fn exact(conv: Convolution, random: &mut Random) -> Self {
        let [x, weights, dy] = Self::lengths(&conv);
        let is_depthwise =
            conv.groups > 1 && [conv.in_channels, conv.out_channels] == [conv.groups; 2];
        let weight = if is_depthwise {
            Tensor::floats(random.integers(weights))
        } else {
            Tensor::exact(random, weights, conv.out_channels, |at| {
                at / (weights / conv.out_channels)
            })
        };
        Self {
            conv,
            x: Tensor::exact(random, x, 1, |_| 0),
            weight,
            dy: Tensor::floats(random.integers(dy)),
        }
    }

    /// Returns the result of each pass, with its method.
    fn run(&self, precision: Precision) -> [(Vec<f32>, &'static str); 3] {
        PASSES.map(|pass| {
            let [a, b, like] = match pass {
                Pass::Forward => [&self.x, &self.weight, &self.dy],
                Pass::InputGradient => [&self.dy, &self.weight, &self.x],
                Pass::WeightGradient => [&self.dy, &self.x, &self.weight],
            };
            let layer = Layer::convolution(&self.conv, pass, precision);
            (
                run(&layer, a.values(), b.values(), like.numbers.len()),
                layer.method(a.values(), b.values()),
            )
        })
    }

    /// Returns the result of each pass, term by term.
    fn reference(&self) -> [Vec<f32>; 3] {
        let Convolution {
            batch,
            in_channels,
            out_channels,
            groups,
            axes,
        } = self.conv;
        let [inputs, outputs, taps] = sizes(&axes);
        let group_inputs = in_channels / groups;
        let [x, weight, dy] = [&self.x, &self.weight, &self.dy].map(|tensor| &tensor.numbers[..]);
        let [mut y, mut dx, mut dweight] = [dy, x, weight].map(|like| vec![0.0; like.len()]);
        for [output, tap, input] in connections(&axes) {
            for (image, channel) in
                (0..batch * out_channels).map(|at| (at / out_channels, at % out_channels))
            {
                let first_x = (image * inputs + input) * in_channels
                    + channel / (out_channels / groups) * group_inputs;
                let at_y = (image * outputs + output) * out_channels + channel;
                for (at_x, at_weight) in
                    (first_x..first_x + group_inputs).zip((channel * taps + tap) * group_inputs..)
                {
                    y[at_y] += x[at_x] * weight[at_weight];
                    dx[at_x] += dy[at_y] * weight[at_weight];
                    dweight[at_weight] += dy[at_y] * x[at_x];
                }
            }
        }
        [y, dx, dweight]
    }
}

fn shape(
    [batch, in_channels, out_channels, groups]: [usize; 4],
    axes: [WindowAxis; 3],
) -> Convolution {
    Convolution {
        batch,
        in_channels,
        out_channels,
        groups,
        axes,
    }
}

/// Compares each pass with the reference, and returns their methods. Only Winograd's transforms and
/// a rounded operand make them inexact.
fn check(conv: Convolution, precision: Precision, random: &mut Random) -> [&'static str; 3] {
    let problem = Problem::exact(conv, random);
    let results = problem.run(precision);
    for (((actual, method), expected), pass) in results.iter().zip(problem.reference()).zip(PASSES)
    {
        let largest = expected
            .iter()
            .fold(0.0, |largest, value| value.abs().max(largest));
        let tolerance = match *method {
            "winograd" => 1e-5 * largest,
            "rounded" => 1e-4 * largest,
            _ => 0.0,
        };
        assert_close(
            actual,
            &expected,
            tolerance,
            &format!("{pass:?} by {method} of {conv:?}"),
        );
    }
    results.map(|(_, method)| method)
}

#[test]
fn odd_shapes_match_the_reference() {
    let mut random = Random(1);
    for _ in 0..200 {
        let groups = random.pick(&[1, 1, 2, 3]);
        let channels = [
            random.pick(&[1, 3, 8, 17, 35]) * groups,
            random.pick(&[1, 2, 9, 20, 37]) * groups,
        ];
        let conv = shape(
            [random.between(1, 3), channels[0], channels[1], groups],
            random.axes(),
        );
        check(conv, random.pick(&PRECISIONS), &mut random);
    }
}

#[test]
fn long_kernels_and_wide_padding_match_the_reference() {
    let mut random = Random(3);
    let mut checked = 0;
    while checked < 300 {
        let groups = random.pick(&[1, 1, 1, 2]);
        let inputs = random.pick(&[1, 1, 3, 8, 16, 33, 130]) * groups;
        let outputs = random.pick(&[1, 2, 8, 19]) * groups;
        let conv = shape(
            [random.between(1, 2), inputs, outputs, groups],
            random.extreme_axes(),
        );
        // The reference is slow.
        if Layer::convolution(&conv, Pass::Forward, Precision::Float32).multiply_adds() < 2_000_000
        {
            check(conv, random.pick(&PRECISIONS), &mut random);
            checked += 1;
        }
    }
}

/// The packed operands of these fill their buffers to the last line.
#[test]
fn blocks_and_chunks_of_the_greatest_size_match_the_reference() {
    let mut random = Random(5);
    for _ in 0..120 {
        let (positions, outputs) =
            random.pick(&[(768, 2), (768, 9), (1536, 2), (512, 3), (7, 384), (12, 768)]);
        let (kernel, inputs) = random.pick(&[(1, 256), (32, 8), (16, 32), (51, 5), (3, 43)]);
        let window = WindowAxis {
            output: positions,
            ..axis(positions, kernel, 1, kernel / 2)
        };
        let conv = shape(
            [1, inputs, outputs, 1],
            [axis(1, 1, 1, 0), axis(1, 1, 1, 0), window],
        );
        with_threads(1, || check(conv, random.pick(&PRECISIONS), &mut random));
    }
}

#[test]
fn depthwise_shapes_match_the_reference() {
    let mut random = Random(2);
    for _ in 0..150 {
        let channels = random.pick(&[2, 7, 16, 21, 32, 40, 70, 115]);
        let conv = shape(
            [random.between(1, 3), channels, channels, channels],
            random.axes(),
        );
        assert_eq!(check(conv, Precision::Float32, &mut random), ["direct"; 3]);
    }
}

/// Returns convolutions that are large enough for several chunks, blocks and tasks.
fn large_shapes() -> [Convolution; 9] {
    [
        shape([3, 3, 18, 1], square(70, 7, 2, 3)),
        shape([5, 9, 17, 1], square(31, 3, 1, 1)),
        shape([5, 67, 70, 1], square(7, 3, 1, 1)),
        shape([7, 20, 33, 1], square(28, 3, 2, 1)),
        shape([3, 70, 66, 1], square(28, 1, 2, 0)),
        shape([2, 16, 100, 1], square(41, 1, 1, 0)),
        shape([2, 19, 19, 19], square(50, 3, 1, 1)),
        shape([3, 48, 48, 48], square(37, 3, 2, 1)),
        shape([2, 5, 5, 5], [axis(14, 3, 1, 1); 3]),
    ]
}

#[test]
fn large_shapes_match_the_reference() {
    for (index, conv) in large_shapes().into_iter().enumerate() {
        let threads = [1, 2, 16, 3][index % 4];
        let precision = [Precision::Float32, Precision::Bf16][index % 3 / 2];
        with_threads(threads, || {
            check(conv, precision, &mut Random(index as u64))
        });
    }
}

#[test]
fn rounded_gradients_match_the_reference() {
    let mut random = Random(7);
    let mut methods = Vec::new();
    for _ in 0..24 {
        let groups = random.pick(&[1, 1, 2]);
        let [inputs, outputs] = [0; 2].map(|_| groups * random.pick(&[33, 40]));
        let window = square(
            random.between(9, 14),
            random.pick(&[1, 3]),
            random.between(1, 2),
            1,
        );
        let conv = shape([2, inputs, outputs, groups], window);
        methods.push(check(conv, Precision::Int16, &mut random));
    }
    for pass in 1..3 {
        let is_rounded = methods.iter().any(|own| own[pass] == "rounded");
        assert_eq!(is_rounded, qat_kernels_cpu::has_int16());
    }
}

#[test]
fn scattered_results_of_several_rounds_match_the_reference() {
    for (batch, groups) in [(6, 1), (5, 2)] {
        let conv = shape([batch, 4, 8, groups], square(230, 2, 2, 1));
        check(conv, Precision::Float32, &mut Random(batch as u64));
    }
}

#[test]
fn winograd_matches_the_reference() {
    let mut random = Random(6);
    for (counts, size, pad) in [
        ([9, 32, 48, 1], 14, 1),
        ([3, 48, 32, 1], 29, 0),
        ([1, 32, 32, 1], 109, 2),
    ] {
        let methods = with_threads(3, || {
            check(
                shape(counts, square(size, 3, 1, pad)),
                Precision::Float32,
                &mut random,
            )
        });
        assert_eq!(methods, ["winograd"; 3]);
    }
}

#[test]
fn work_stealing_does_not_change_the_bits() {
    let mut random = Random(4);
    for conv in large_shapes()
        .into_iter()
        .chain([shape([9, 32, 48, 1], square(14, 3, 1, 1))])
    {
        let [x, weight, dy] =
            Problem::lengths(&conv).map(|length| Tensor::floats(random.floats(length)));
        let problem = Problem {
            conv,
            x,
            weight,
            dy,
        };
        let run = || {
            with_threads(5, || {
                problem
                    .run(Precision::Float32)
                    .map(|(values, _)| bits(&values))
            })
        };
        assert!(run() == run(), "{conv:?}");
    }
}
