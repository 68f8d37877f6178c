//! Entropy calibration, as TensorRT does it: finds the clipping after which quantizing changes a
//! histogram least.

use std::ops::Range;

/// How many clippings are tried, evenly spaced.
const CANDIDATES: usize = 256;

/// Returns the bins to keep for a quantizer with so many levels. They reach equally far from
/// `zero_bin` on both sides, as far as there are any.
pub fn best_bins(counts: &[u64], zero_bin: usize, levels: usize) -> Range<usize> {
    let max_reach = zero_bin.max(counts.len() - zero_bin);
    let around_zero =
        |reach: usize| zero_bin.saturating_sub(reach)..counts.len().min(zero_bin + reach);
    // With about one bin a level, quantizing would seem to cost nothing.
    let min_bins = (2 * levels).max(128);
    let best = (1..=CANDIDATES)
        .rev()
        .map(|step| around_zero(max_reach * step / CANDIDATES))
        .filter(|kept| kept.len() >= min_bins)
        .map(|kept| (divergence(counts, &kept, levels), kept))
        .min_by(|(a, _), (b, _)| a.total_cmp(b));
    best.map_or(0..counts.len(), |(_, kept)| kept)
}

/// Returns the KL divergence between two histograms: the clipped one, whose end bins also hold all
/// that lay beyond them, and the `kept` bins merged into levels.
fn divergence(counts: &[u64], kept: &Range<usize>, levels: usize) -> f64 {
    let sum = |counts: &[u64]| counts.iter().sum::<u64>();
    let inner = &counts[kept.clone()];
    let mut clipped = inner.to_vec();
    clipped[0] += sum(&counts[..kept.start]);
    clipped[inner.len() - 1] += sum(&counts[kept.end..]);

    let total = (sum(counts) as f64).max(1.0);
    let mut divergence = 0.0;
    for level in 0..levels {
        let bins = level * inner.len() / levels..(level + 1) * inner.len() / levels;
        let filled = || {
            clipped[bins.clone()]
                .iter()
                .filter(|count| **count > 0)
                .map(|&count| count as f64)
        };
        // This is not scaled up to the total, or keeping one filled bin would be a perfect match.
        let merged = (sum(&inner[bins.clone()]) as f64 / filled().count().max(1) as f64).max(1e-4);
        divergence += filled()
            .map(|count| count / total * (count / merged).ln())
            .sum::<f64>();
    }
    divergence
}
