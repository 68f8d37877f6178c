use qat_kernels_cpu::{QuantLayout, Quantizer, Source, fake_quant, fake_quant_backward};

use crate::support::*;

fn scale_index(QuantLayout { channels, inner, block, .. }: QuantLayout, index: usize) -> usize {
    let (outer, channel) = (index / inner / channels, index / inner % channels);
    channel.checked_div(block).map_or(channel, |at| (outer * channels.div_ceil(block) + at) * inner + index % inner)
}

fn check(random: &mut Random, layout: QuantLayout) {
    let QuantLayout { outer, channels, inner, block } = layout;
    let length = outer * channels * inner;
    let scales = if block == 0 { channels } else { outer * channels.div_ceil(block) * inner };
    let scale: Vec<f32> = random.floats(scales).iter().map(|value| 0.1 + 0.05 * value).collect();
    let zero_point = random.integers(scales);
    let (min, max) = random.pick(&[(-8.0, 7.0), (0.0, 15.0), (f32::MIN, f32::MAX), (-2147483648.0, 2147483648.0)]);
    let quantizer = Quantizer { layout, scale: &scale, zero_point: &zero_point, min, max };
    let (mut x, dy) = (random.floats(length), random.floats(length));
    // Values on or beside a tie tell a division from a multiplication by the reciprocal.
    for index in (0..length).step_by(3) {
        x[index] = (random.between(0, 30) as f32 - 15.5) * scale[scale_index(layout, index)];
    }

    let (mut expected_y, mut expected_dx, mut sums) = (Vec::new(), Vec::new(), vec![0.0; scales]);
    for index in 0..length {
        let at = scale_index(layout, index);
        let (quotient, z) = (x[index] / scale[at], zero_point[at]);
        let level = quotient.round_ties_even() + z;
        let in_range = (min..=max).contains(&level);
        expected_y.push((level.clamp(min, max) - z) * scale[at]);
        expected_dx.push(if in_range { dy[index] } else { 0.0 });
        let slope = if in_range { quotient.round_ties_even() - quotient } else { level.clamp(min, max) - z };
        sums[at] += f64::from(dy[index] * slope);
    }
    let expected_dscale: Vec<f32> = sums.iter().map(|&sum| sum as f32).collect();
    let tolerance = 5e-5 * (1.0 + (length / scales.max(1)) as f32).sqrt();

    for (in_place, learned) in [(false, false), (false, true), (true, false), (true, true)] {
        let context = format!("{layout:?}, in place: {in_place}");
        let operand = |values| if in_place { Source::InPlace } else { Source::Slice(values) };
        let [mut y, mut dx] = [&x, &dy].map(|values| if in_place { values.clone() } else { garbage(length) });
        let mut dscale = garbage(scales);
        fake_quant(operand(&x), &quantizer, &mut y);
        fake_quant_backward(operand(&dy), &x, &quantizer, &mut dx, learned.then_some(&mut dscale));
        assert!(bits(&y) == bits(&expected_y), "y of {context}");
        assert!(bits(&dx) == bits(&expected_dx), "dx of {context}");
        if learned {
            assert_close(&dscale, &expected_dscale, tolerance, &context);
        }
    }
}

#[test]
fn odd_and_empty_layouts_match_the_reference() {
    let mut random = Random(1);
    for _ in 0..400 {
        let (outer, channels) = (random.pick(&[0, 1, 2, 9]), random.pick(&[0, 1, 3, 16, 37]));
        let (inner, block) = (random.pick(&[0, 1, 1, 2, 9, 49, 70]), random.pick(&[0, 0, 0, 1, 4, 16, 50]));
        check(&mut random, QuantLayout { outer, channels, inner, block });
    }
}

#[test]
fn layouts_that_span_several_tasks_match_the_reference() {
    let layouts =
        [[3, 1, 33331, 0], [3, 7, 5001, 0], [21, 5003, 1, 0], [41, 53, 49, 0], [201, 501, 1, 32], [5, 203, 101, 16]];
    for [outer, channels, inner, block] in layouts {
        with_threads(3, || check(&mut Random(2), QuantLayout { outer, channels, inner, block }));
    }
}

fn quantize<const N: usize>(x: [f32; N], scale: f32) -> [[f32; N]; 2] {
    let layout = QuantLayout { outer: 1, channels: 1, inner: N, block: 0 };
    let quantizer = Quantizer { layout, scale: &[scale], zero_point: &[0.0], min: -128.0, max: 127.0 };
    let (mut y, mut dx) = (x, [1.0; N]);
    fake_quant(Source::InPlace, &quantizer, &mut y);
    fake_quant_backward(Source::InPlace, &x, &quantizer, &mut dx, None);
    [y, dx]
}

#[test]
fn the_division_is_a_true_one() {
    assert_eq!(quantize([1.55], 0.1)[0], [15.0 * 0.1]);
}

#[test]
fn ties_go_to_even() {
    assert_eq!(quantize([0.5, 1.5, 2.5, -0.5, -1.5, -2.5], 1.0)[0], [0.0, 2.0, 2.0, 0.0, -2.0, -2.0]);
}

#[test]
fn nan_stays_and_infinity_clamps() {
    let [y, dx] = quantize([f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 127.4, 127.5, -128.5], 1.0);
    assert_close(&y, &[f32::NAN, 127.0, -128.0, 127.0, 127.0, -128.0], 0.0, "y");
    assert_eq!(dx, [0.0, 0.0, 0.0, 1.0, 0.0, 1.0]);
}

#[test]
fn rounding_is_right_at_every_magnitude() {
    let x = [0.49999997, -0.3, -0.0, 8388607.5, -8388609.0, 2147483648.0, -3e9, 1e30, 1e-40];
    let layout = QuantLayout { outer: 1, channels: 1, inner: x.len(), block: 0 };
    let mut y = x;
    fake_quant(
        Source::InPlace,
        &Quantizer { layout, scale: &[1.0], zero_point: &[0.0], min: f32::MIN, max: f32::MAX },
        &mut y,
    );
    assert_eq!(bits(&y), bits(&x.map(|value| value.round_ties_even() + 0.0)));
}
