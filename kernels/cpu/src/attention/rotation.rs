//! The rotary position embedding.

use qat_expr::RotationSpec;
use rayon::prelude::*;

use crate::simd::multiversion;
use crate::tasks::GRAIN;

/// Turns the first features of each of so many `tokens`' heads, a pair for each of the token's
/// cosines and sines. The other features and heads are copied.
pub fn rotate(spec: RotationSpec, tokens: usize, x: &[f32], angles: [&[f32]; 2], y: &mut [f32]) {
    let [cosines, sines] = angles;
    let width = x.len() / tokens;
    let pairs = cosines.len() / tokens;
    assert!(
        y.len() == x.len() && sines.len() == cosines.len() && 2 * pairs * spec.heads <= width,
        "the angles do not fit the heads"
    );
    y.par_chunks_mut(width)
        .zip(x.par_chunks(width))
        .zip(cosines.par_chunks(pairs).zip(sines.par_chunks(pairs)))
        .with_min_len(GRAIN.div_ceil(width))
        .for_each(|((y, x), (cosines, sines))| {
            y.copy_from_slice(x);
            rotate_token(spec, cosines, sines, y);
        });
}

multiversion! {
    fn rotate_token<V>(spec: RotationSpec, cosines: &[f32], sines: &[f32], heads: &mut [f32]) {
        let head_size = heads.len() / spec.heads;
        for head in heads.chunks_exact_mut(head_size).take(spec.turned_heads) {
            let angles = cosines.iter().zip(sines);
            if spec.interleaved {
                for ([real, imaginary], angle) in head.as_chunks_mut().0.iter_mut().zip(angles) {
                    turn(real, imaginary, angle);
                }
            } else {
                let (reals, imaginaries) = head.split_at_mut(cosines.len());
                for ((real, imaginary), angle) in reals.iter_mut().zip(imaginaries).zip(angles) {
                    turn(real, imaginary, angle);
                }
            }
        }
    }
}

#[inline(always)]
fn turn(real: &mut f32, imaginary: &mut f32, (cosine, sine): (&f32, &f32)) {
    let new_real = *real * cosine - *imaginary * sine;
    *imaginary = *real * sine + *imaginary * cosine;
    *real = new_real;
}
