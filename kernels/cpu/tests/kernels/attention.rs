//! Tests attention, its gradient and the rotation against plain loops.

use qat_expr::{AttentionSpec, RotationSpec};
use qat_kernels_cpu::{Attention, rotate};

use crate::support::*;

/// Returns the result of attention, and the gradient of its packed heads.
fn reference(attention: Attention, dy: &[f32]) -> [Vec<f32>; 2] {
    let Attention {
        spec,
        length,
        head_size,
        packed: x,
        ..
    } = attention;
    let scale = spec.scale.unwrap_or((head_size as f32).powf(-0.5));
    let dot = |a: &[f32], b: &[f32]| (0..head_size).map(|at| a[at] * b[at]).sum::<f32>();
    let start = |token: usize, head: usize| (token * spec.all_heads() + head) * head_size;
    let mut y = vec![0.0; dy.len()];
    let mut dx = vec![0.0; x.len()];
    for (row, dy) in dy.chunks(head_size).enumerate() {
        let token = row / spec.heads;
        let query = start(token, row % spec.heads);
        let key_head = spec.heads + row % spec.heads / spec.group_size();
        let is_seen = |other: &usize| {
            let behind = attention.query_positions[token] - attention.key_positions[*other];
            (0..spec.window.unwrap_or(i64::MAX)).contains(&behind)
        };
        let first = token / length * length;
        // For each key that the query sees: where it and its value lie, its score, and that score's
        // slope in the product.
        let mut terms = Vec::new();
        for other in (first..first + length).filter(is_seen) {
            let key = start(other, key_head);
            let score = scale * dot(&x[query..], &x[key..]);
            let (score, slope) = match spec.softcap {
                Some(cap) => (cap * (score / cap).tanh(), (score / cap).cosh().powi(-2)),
                None => (score, 1.0),
            };
            let value = start(other, key_head + spec.shared_heads);
            terms.push((key, value, score.exp(), scale * slope));
        }
        let total: f32 = terms.iter().map(|term| term.2).sum();
        let y = &mut y[row * head_size..][..head_size];
        for &(_, value, weight, _) in &terms {
            for at in 0..head_size {
                y[at] += weight / total * x[value + at];
                dx[value + at] += weight / total * dy[at];
            }
        }
        for &(key, value, weight, slope) in &terms {
            let of_product = weight / total * (dot(dy, &x[value..]) - dot(dy, y)) * slope;
            for at in 0..head_size {
                dx[query + at] += of_product * x[key + at];
                dx[key + at] += of_product * x[query + at];
            }
        }
    }
    [y, dx]
}

#[test]
fn attention_and_its_gradient_match_the_reference() {
    let mut random = Random(1);
    for _ in 0..40 {
        let shared_heads = random.between(1, 2);
        let spec = AttentionSpec {
            heads: shared_heads * random.between(1, 3),
            shared_heads,
            window: random.pick(&[None, Some(1), Some(20)]),
            scale: random.pick(&[None, Some(0.3)]),
            softcap: random.pick(&[None, Some(0.8)]),
        };
        let length = random.pick(&[1, 5, 36, 37, 90]);
        let head_size = random.pick(&[1, 7, 16, 40]);
        let key_positions: Vec<i64> = (0..2).flat_map(|_| 0..length as i64).collect();
        // The second sample ends in padding.
        let mut query_positions = key_positions.clone();
        for position in &mut query_positions[length..] {
            *position = (*position).min(length as i64 / 2);
        }
        let attention = Attention {
            spec,
            length,
            head_size,
            packed: &random.floats(2 * length * spec.all_heads() * head_size),
            query_positions: &query_positions,
            key_positions: &key_positions,
        };
        let dy = random.floats(2 * length * spec.heads * head_size);
        let [expected_y, expected_dx] = reference(attention, &dy);
        let mut y = garbage(dy.len());
        let mut dx = garbage(attention.packed.len());
        attention.run(&mut y);
        attention.gradient(&dy, &mut dx);
        let context = format!("{spec:?}, {length} tokens, heads of {head_size}");
        assert_close(&y, &expected_y, 1e-5, &context);
        assert_close(&dx, &expected_dx, 1e-4, &context);
    }
}

#[test]
fn rotation_turns_the_first_pairs_of_the_first_heads() {
    const HEAD_SIZE: usize = 44;
    const PAIRS: usize = 19;
    let mut random = Random(2);
    let tokens = 5;
    let x = random.floats(tokens * 3 * HEAD_SIZE);
    let [cosines, sines] = [(); 2].map(|()| random.floats(tokens * PAIRS));
    for interleaved in [false, true] {
        let mut expected = x.clone();
        for (angle, (cosine, sine)) in cosines.iter().zip(&sines).enumerate() {
            let pair = angle % PAIRS;
            let places = if interleaved {
                [2 * pair, 2 * pair + 1]
            } else {
                [pair, pair + PAIRS]
            };
            for head in 0..2 {
                let [real, imaginary] =
                    places.map(|at| (angle / PAIRS * 3 + head) * HEAD_SIZE + at);
                expected[real] = x[real] * cosine - x[imaginary] * sine;
                expected[imaginary] = x[real] * sine + x[imaginary] * cosine;
            }
        }
        let spec = RotationSpec {
            heads: 3,
            turned_heads: 2,
            interleaved,
        };
        let mut y = garbage(x.len());
        rotate(spec, tokens, &x, [&cosines, &sines], &mut y);
        assert_eq!(y, expected);
    }
}
