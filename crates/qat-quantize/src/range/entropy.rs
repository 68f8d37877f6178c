//! TensorRT's calibration: the clipping after which quantizing changes a histogram least.

use std::ops::Range;

const CANDIDATES: usize = 256;

/// The bins to keep, which reach equally far from the bin `zero` on both sides, as far as there are any.
pub fn best_bins(counts: &[u64], zero: usize, levels: usize) -> Range<usize> {
    let reach = zero.max(counts.len() - zero);
    let around = |reach: usize| zero.saturating_sub(reach)..counts.len().min(zero + reach);
    // With about one bin a level, quantizing would seem to cost nothing.
    let candidates = (1..=CANDIDATES).rev().map(|step| around(reach * step / CANDIDATES));
    let scored = candidates
        .filter(|kept| kept.len() >= (2 * levels).max(128))
        .map(|kept| (divergence(counts, &kept, levels), kept));
    scored.min_by(|a, b| a.0.total_cmp(&b.0)).map_or(0..counts.len(), |(_, kept)| kept)
}

/// Between the clipped histogram, whose ends hold all that lay beyond, and the kept bins merged into levels.
fn divergence(counts: &[u64], kept: &Range<usize>, levels: usize) -> f64 {
    let (inner, sum) = (&counts[kept.clone()], |counts: &[u64]| counts.iter().sum::<u64>() as f64);
    let mut clipped = inner.to_vec();
    clipped[0] += counts[..kept.start].iter().sum::<u64>();
    clipped[inner.len() - 1] += counts[kept.end..].iter().sum::<u64>();
    let (total, mut result) = (sum(counts).max(1.0), 0.0);
    for level in 0..levels {
        let bins = level * inner.len() / levels..(level + 1) * inner.len() / levels;
        let filled = || clipped[bins.clone()].iter().filter(|count| **count > 0).map(|&count| count as f64);
        // Not scaled up to the total, or keeping a single filled bin would be a perfect match.
        let merged = (sum(&inner[bins.clone()]) / filled().count().max(1) as f64).max(1e-4);
        result += filled().map(|count| count / total * (count / merged).ln()).sum::<f64>();
    }
    result
}
