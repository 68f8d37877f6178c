//! Softmax cross-entropy and its gradient, on rows of logits.

use rayon::prelude::*;

use crate::chain::{exp, row_maximum, row_sum};
use crate::simd::{Vector, multiversion};
use crate::tasks::GRAIN;

/// How many exponentials the loss computes and sums at a time, on the stack.
pub(crate) const PIECE: usize = 256;

/// Computes the softmax cross-entropy of each row of `logits` against its label. A row whose label
/// is negative has a loss of 0.
pub fn cross_entropy(logits: &[f32], labels: &[i64], losses: &mut [f32]) {
    let classes = class_count(logits, labels, losses.len());
    let rows = logits
        .par_chunks(classes)
        .zip(labels)
        .zip(losses)
        .with_min_len(GRAIN.div_ceil(classes));
    rows.for_each(|((logits, &label), loss)| {
        *loss = usize::try_from(label).map_or(0.0, |label| row_loss(logits, label))
    });
}

/// Computes the logits' gradient `dx` from the gradient `dy` of each row's loss. A row whose label
/// is negative gets zeros.
pub fn cross_entropy_gradient(logits: &[f32], labels: &[i64], dy: &[f32], dx: &mut [f32]) {
    let classes = class_count(logits, labels, dy.len());
    assert_eq!(dx.len(), logits.len());
    let rows = logits
        .par_chunks(classes)
        .zip(dx.par_chunks_mut(classes))
        .zip(labels)
        .zip(dy);
    rows.with_min_len(GRAIN.div_ceil(classes))
        .for_each(
            |(((logits, dx), &label), &dy)| match usize::try_from(label) {
                Ok(label) => row_gradient(logits, label, dy, dx),
                Err(_) => dx.fill(0.0),
            },
        );
}

/// Returns the length of a row, after checking that there are `terms` rows and labels.
fn class_count(logits: &[f32], labels: &[i64], terms: usize) -> usize {
    assert!(
        terms == labels.len() && logits.len().is_multiple_of(terms),
        "the labels do not fit the logits"
    );
    logits.len() / terms
}

/// Writes `exp((logit - peak) * sharpness)` for each logit, and returns their sum.
#[inline(always)]
pub(crate) fn exponentials<V: Vector>(
    logits: &[f32],
    peak: f32,
    sharpness: f32,
    results: &mut [f32],
) -> f32 {
    for (result, logit) in results.iter_mut().zip(logits) {
        *result = exp::<V>((logit - peak) * sharpness);
    }
    row_sum::<V>(&results[..logits.len()])
}

multiversion! {
    /// Returns the loss of one row.
    fn row_loss<V>(logits: &[f32], label: usize) -> f32 {
        let peak = row_maximum(logits);
        let mut piece = [0.0; PIECE];
        let mut sum = 0.0;
        for logits in logits.chunks(PIECE) {
            sum += exponentials::<V>(logits, peak, 1.0, &mut piece);
        }
        sum.ln() - (logits[label] - peak)
    }
}

multiversion! {
    /// Writes `dy * (softmax(logits) - one_hot(label))` for one row.
    fn row_gradient<V>(logits: &[f32], label: usize, dy: f32, dx: &mut [f32]) {
        let factor = dy / exponentials::<V>(logits, row_maximum(logits), 1.0, dx);
        for slope in dx.iter_mut() {
            *slope *= factor;
        }
        dx[label] -= dy;
    }
}
