//! Tests max pooling and its gradient.

use qat_expr::WindowAxis;
use qat_kernels_cpu::{Layer, Values};

use crate::support::*;

/// Compares both with the reference, on an input with ties, and if it is of floats with NaN and
/// minus infinity.
fn check(random: &mut Random, [batch, channels]: [usize; 2], axes: [WindowAxis; 3]) {
    let [inputs, outputs, _] = sizes(&axes);
    let mut given = Tensor::exact(random, batch * inputs * channels, 1, |_| 0);
    if matches!(given.values(), Values::Floats(_)) {
        for value in &mut given.numbers {
            *value = match random.between(0, 40) {
                0 => f32::NAN,
                1..8 => f32::NEG_INFINITY,
                _ => *value,
            };
        }
    }
    let x = &given.numbers;
    let dy = random.integers(batch * outputs * channels);

    let mut winners: Vec<Option<usize>> = vec![None; dy.len()];
    for [output, _, input] in connections(&axes) {
        for (image, channel) in (0..batch * channels).map(|at| (at / channels, at % channels)) {
            let winner = &mut winners[(image * outputs + output) * channels + channel];
            let at = (image * inputs + input) * channels + channel;
            if winner.is_none_or(|best| x[at] > x[best] || (x[at].is_nan() && !x[best].is_nan())) {
                *winner = Some(at);
            }
        }
    }
    let expected_y: Vec<f32> = winners
        .iter()
        .map(|winner| winner.map_or(f32::NEG_INFINITY, |at| x[at]))
        .collect();
    let mut expected_dx = vec![0.0; x.len()];
    for (winner, gradient) in winners.iter().zip(&dy) {
        if let Some(at) = *winner {
            expected_dx[at] += gradient;
        }
    }

    let y = run(
        &Layer::max_pool(batch, channels, &axes),
        given.values(),
        given.values(),
        dy.len(),
    );
    let dx = run(
        &Layer::max_pool_gradient(batch, channels, &axes),
        Values::Floats(&dy),
        given.values(),
        x.len(),
    );
    assert_close(&y, &expected_y, 0.0, &format!("y of {channels} x {axes:?}"));
    assert_close(
        &dx,
        &expected_dx,
        0.0,
        &format!("dx of {channels} x {axes:?}"),
    );
}

#[test]
fn odd_shapes_with_ties_and_nan_match_the_reference() {
    let mut random = Random(1);
    for _ in 0..200 {
        let counts = [random.between(1, 2), random.pick(&[1, 3, 16, 37, 115])];
        let axes = random.axes();
        check(&mut random, counts, axes);
    }
}

#[test]
fn images_of_several_tasks_match_the_reference() {
    let mut random = Random(2);
    for axes in [
        square(75, 3, 2, 1),
        square(61, 2, 2, 0),
        square(90, 2, 3, 0),
        [axis(12, 3, 1, 1); 3],
    ] {
        with_threads(3, || check(&mut random, [2, 35], axes));
    }
}
