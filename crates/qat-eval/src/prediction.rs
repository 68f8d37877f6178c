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

/// Returns the logarithm of each class's probability, from the scores of one term.
pub fn log_probabilities(head: &Head, scores: impl Iterator<Item = f32>) -> Vec<f64> {
    let logits = to_logits(head, scores);
    let answer = argmax(logits.iter().copied());
    let top = logits.get(answer).copied().unwrap_or_default();
    // The top class stays out of the sum, so that a probability near 1 keeps its digits.
    let others = logits
        .iter()
        .enumerate()
        .filter(|(class, _)| *class != answer);
    let log_sum = others
        .map(|(_, logit)| f64::from((logit - top).exp()))
        .sum::<f64>()
        .ln_1p();
    logits
        .iter()
        .map(|logit| f64::from(logit - top) - log_sum)
        .collect()
}

/// Undoes the Sigmoid or Softmax that an output comes from, if it comes from one.
fn to_logits(head: &Head, scores: impl Iterator<Item = f32>) -> Vec<f32> {
    match head.logits_of.as_deref() {
        Some("Sigmoid") => scores
            .map(|p| (p / (1.0 - p)).ln().clamp(-80.0, 80.0))
            .collect(),
        Some(_) => scores.map(|p| p.max(f32::MIN_POSITIVE).ln()).collect(),
        None => scores.collect(),
    }
}
