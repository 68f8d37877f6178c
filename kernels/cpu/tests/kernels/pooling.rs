use qat_kernels_cpu::{WindowAxis, max_pool, max_pool_gradient};

use crate::support::*;

fn check(random: &mut Random, planes: usize, axes: [WindowAxis; 3]) {
    let [inputs, outputs, _] = sizes(&axes);
    let mut x = random.integers(planes * inputs);
    for value in &mut x {
        *value = match random.between(0, 40) {
            0 => f32::NAN,
            1..8 => f32::NEG_INFINITY,
            _ => *value,
        };
    }
    let dy = random.integers(planes * outputs);

    let mut winners: Vec<Option<usize>> = vec![None; dy.len()];
    for [output, _, input] in connections(&axes) {
        for plane in 0..planes {
            let (winner, at) = (&mut winners[plane * outputs + output], plane * inputs + input);
            if winner.is_none_or(|best| x[at] > x[best] || (x[at].is_nan() && !x[best].is_nan())) {
                *winner = Some(at);
            }
        }
    }
    let expected_y: Vec<f32> = winners.iter().map(|winner| winner.map_or(f32::NEG_INFINITY, |at| x[at])).collect();
    let mut expected_dx = vec![0.0; x.len()];
    for (winner, gradient) in winners.iter().zip(&dy) {
        if let Some(at) = *winner {
            expected_dx[at] += gradient;
        }
    }

    let (mut y, mut dx) = (vec![99.0; dy.len()], garbage(x.len()));
    max_pool(planes, &axes, &x, &mut y);
    max_pool_gradient(planes, &axes, &dy, &x, &mut dx);
    assert_close(&y, &expected_y, 0.0, &format!("y of {planes} x {axes:?}"));
    assert_close(&dx, &expected_dx, 0.0, &format!("dx of {planes} x {axes:?}"));
}

#[test]
fn odd_shapes_with_ties_and_nan_match_the_reference() {
    let mut random = Random(1);
    for _ in 0..300 {
        let (planes, axes) = (random.between(0, 36), random.axes());
        check(&mut random, planes, axes);
    }
}

#[test]
fn planes_of_several_bands_match_the_reference() {
    for axes in [square(75, 3, 2, 1), square(61, 2, 2, 0), square(90, 2, 3, 0), [axis(12, 3, 1, 1); 3]] {
        check(&mut Random(2), 35, axes);
    }
}
