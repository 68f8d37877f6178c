use qat_kernels_cpu::{ConvShape, WindowAxis, conv, conv_input_gradient, conv_weight_gradient};

use crate::support::*;

struct Problem {
    shape: ConvShape,
    x: Vec<f32>,
    weight: Vec<f32>,
    bias: Option<Vec<f32>>,
    dy: Vec<f32>,
}

impl Problem {
    fn new(shape: ConvShape, with_bias: bool, mut values: impl FnMut(usize) -> Vec<f32>) -> Self {
        let [input, output, taps] = sizes(&shape.axes);
        Self {
            shape,
            x: values(shape.batch * shape.in_channels * input),
            weight: values(shape.out_channels * shape.in_channels / shape.groups * taps),
            bias: with_bias.then(|| values(shape.out_channels)),
            dy: values(shape.batch * shape.out_channels * output),
        }
    }

    fn run(&self) -> [Vec<f32>; 3] {
        let [mut y, mut dx, mut dweight] = [&self.dy, &self.x, &self.weight].map(|like| garbage(like.len()));
        conv(&self.shape, &self.x, &self.weight, self.bias.as_deref(), &mut y);
        conv_input_gradient(&self.shape, &self.dy, &self.weight, &mut dx);
        conv_weight_gradient(&self.shape, &self.dy, &self.x, &mut dweight);
        [y, dx, dweight]
    }

    fn reference(&self) -> [Vec<f32>; 3] {
        let ConvShape { batch, in_channels, out_channels, groups, axes } = self.shape;
        let [inputs, outputs, taps] = sizes(&axes);
        let connections = connections(&axes);
        let [mut y, mut dx, mut dweight] = [&self.dy, &self.x, &self.weight].map(|like| vec![0.0; like.len()]);
        for plane in 0..batch * out_channels {
            let (image, channel) = (plane / out_channels, plane % out_channels);
            y[plane * outputs..][..outputs].fill(self.bias.as_ref().map_or(0.0, |bias| bias[channel]));
            let (group, group_inputs) = (channel / (out_channels / groups), in_channels / groups);
            for source in 0..group_inputs {
                for [output, tap, input] in &connections {
                    let at_x = (image * in_channels + group * group_inputs + source) * inputs + input;
                    let (at_y, at_weight) = (plane * outputs + output, (channel * group_inputs + source) * taps + tap);
                    y[at_y] += self.x[at_x] * self.weight[at_weight];
                    dx[at_x] += self.dy[at_y] * self.weight[at_weight];
                    dweight[at_weight] += self.dy[at_y] * self.x[at_x];
                }
            }
        }
        [y, dx, dweight]
    }
}

fn shape([batch, in_channels, out_channels, groups]: [usize; 4], axes: [WindowAxis; 3]) -> ConvShape {
    ConvShape { batch, in_channels, out_channels, groups, axes }
}

fn check(shape: ConvShape, random: &mut Random) {
    let problem = Problem::new(shape, random.pick(&[true, false]), |length| random.integers(length));
    for ((actual, expected), name) in problem.run().iter().zip(problem.reference()).zip(["y", "dx", "dweight"]) {
        assert_close(actual, &expected, 0.0, &format!("{name} of {shape:?}"));
    }
}

#[test]
fn odd_shapes_match_the_reference() {
    let mut random = Random(1);
    for _ in 0..200 {
        let groups = random.pick(&[1, 1, 2, 3]);
        let channels = [random.pick(&[1, 3, 8, 17, 35]) * groups, random.pick(&[1, 2, 9, 20, 37]) * groups];
        check(shape([random.between(1, 3), channels[0], channels[1], groups], random.axes()), &mut random);
    }
}

#[test]
fn depthwise_shapes_match_the_reference() {
    let mut random = Random(2);
    for _ in 0..150 {
        let channels = random.between(2, 40);
        check(shape([random.between(1, 3), channels, channels, channels], random.axes()), &mut random);
    }
}

/// Large enough for several chunks, bands, row blocks and panels.
fn large_shapes() -> [ConvShape; 7] {
    [
        shape([3, 3, 18, 1], square(70, 7, 2, 3)),
        shape([5, 9, 17, 1], square(31, 3, 1, 1)),
        shape([5, 67, 70, 1], square(7, 3, 1, 1)),
        shape([7, 20, 33, 1], square(28, 3, 2, 1)),
        shape([3, 70, 66, 1], square(28, 1, 2, 0)),
        shape([2, 19, 19, 19], square(50, 3, 1, 1)),
        shape([2, 5, 5, 5], [axis(14, 3, 1, 1); 3]),
    ]
}

#[test]
fn large_shapes_match_the_reference() {
    for (shape, threads) in large_shapes().into_iter().zip([1, 2, 16, 3].into_iter().cycle()) {
        with_threads(threads, || check(shape, &mut Random(3)));
    }
}

#[test]
fn work_stealing_does_not_change_the_bits() {
    let mut random = Random(4);
    for shape in large_shapes() {
        let problem = Problem::new(shape, true, |length| random.floats(length));
        let run = || with_threads(5, || problem.run().map(|values| bits(&values)));
        assert!(run() == run(), "{shape:?}");
    }
}

#[test]
fn empty_tensors_work() {
    let [unit, normal, _] = square(4, 3, 1, 1);
    for counts in [[0, 2, 2, 1], [2, 0, 2, 1], [2, 2, 0, 1]] {
        check(shape(counts, [unit, normal, normal]), &mut Random(5));
    }
    for empty in [WindowAxis { input: 0, ..normal }, WindowAxis { output: 0, ..normal }] {
        check(shape([2, 2, 2, 1], [unit, normal, empty]), &mut Random(5));
    }
}
