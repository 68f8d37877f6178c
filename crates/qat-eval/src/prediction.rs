//! Turns a model's scores into its answers.

use qat_passes::loss::Head;

/// Returns the position of the highest score. The first of equal maxima wins.
pub fn argmax(scores: impl Iterator<Item = f32>) -> usize {
    let best = scores
        .enumerate()
        .reduce(|best, next| if next.1 > best.1 { next } else { best });
    best.map_or(0, |(position, _)| position)
}

/// Returns the score above which a binary answer is yes: 0.5 for a probability, and 0 for a logit.
pub fn threshold(head: &Head) -> f32 {
    if head.logits_of.is_some() { 0.5 } else { 0.0 }
}
