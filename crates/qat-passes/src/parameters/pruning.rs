//! Finds the weights that were pruned. Sparse kernels and compression need their zeros to stay.

use std::collections::{HashMap, HashSet};

use indexmap::IndexMap;
use qat_graph::{Tensor, known_dims};

use crate::quantizers::Quantizer;

/// A smaller weight cannot show whether its zeros are chance.
const MIN_ELEMENTS: usize = 64;
/// The least share of zeros that counts as pruning.
const MIN_SHARE: f64 = 0.1;
/// How many times as many zeros there must be as rounding would give.
const MIN_EXCESS: f64 = 3.0;

/// Returns the parameters whose zeros were put there on purpose, and not by rounding or by a fresh
/// start.
pub fn pruned_weights(
    parameters: &[String],
    quantizers: &[Quantizer],
    checkpoint: &IndexMap<String, Tensor>,
) -> HashSet<String> {
    let quantizer_of: HashMap<&String, &Quantizer> =
        quantizers.iter().map(|own| (&own.tensor, own)).collect();
    let is_pruned = |name: &&String| {
        let weight = &checkpoint[*name];
        if !is_sparse(weight) {
            return false;
        }
        // A float is exactly 0 only on purpose, but rounding also gives zeros.
        match quantizer_of
            .get(name)
            .and_then(|quantizer| levels(weight, quantizer, checkpoint))
        {
            Some(levels) => has_excess_zeros(&levels) || has_two_in_four(weight),
            None => true,
        }
    };
    parameters.iter().filter(is_pruned).cloned().collect()
}

/// Whether a matrix or kernel has many zeros among varied values. An identity or all zeros is a
/// fresh start.
fn is_sparse(weight: &Tensor) -> bool {
    if weight.shape().len() < 2 || weight.len() < MIN_ELEMENTS {
        return false;
    }
    let values = weight.to_f32();
    let zeros = values.iter().filter(|&&value| value == 0.0).count();
    let mut others = values.iter().filter(|&&value| value != 0.0);
    zeros as f64 >= MIN_SHARE * values.len() as f64
        && others
            .next()
            .is_some_and(|first| others.any(|value| value != first))
}

/// Returns each element's distance from 0 in steps of its quantizer, if the weight has already been
/// rounded.
fn levels(
    weight: &Tensor,
    quantizer: &Quantizer,
    checkpoint: &IndexMap<String, Tensor>,
) -> Option<Vec<usize>> {
    if !quantizer.spec.dtype.is_integer() {
        return None;
    }
    let scale = checkpoint.get(&quantizer.scale)?;
    quantizer
        .spec
        .check_shapes(&known_dims(weight.shape()), &known_dims(scale.shape()))
        .ok()?;
    let scales = scale.to_f32();
    let level = |(value, at): (&f32, usize)| {
        let steps = (value / scales[at]).abs();
        ((steps - steps.round()).abs() < 0.01).then_some(steps.round() as usize)
    };
    weight
        .to_f32()
        .iter()
        .zip(quantizer.spec.scale_positions(weight.shape()))
        .map(level)
        .collect()
}

/// Whether the level 0 towers over what the two levels on each side of it lead one to expect.
fn has_excess_zeros(levels: &[usize]) -> bool {
    let count = |level: usize| levels.iter().filter(|&&own| own == level).count() as f64;
    // A distance other than 0 stands for two levels.
    let first = count(1) / 2.0 + 1.0;
    let second = count(2) / 2.0 + 1.0;
    // The steeper the histogram, the higher its peak. The square allows for heavy tails.
    let expected = first * (first / second).max(1.0).powi(2);
    count(0) > MIN_EXCESS * expected
}

/// Whether, along some axis, every four elements hold two zeros, and most hold no more.
fn has_two_in_four(weight: &Tensor) -> bool {
    let values = weight.to_f32();
    let shape = weight.shape();
    (0..shape.len())
        .filter(|&axis| shape[axis].is_multiple_of(4))
        .any(|axis| {
            let stride: usize = shape[axis + 1..].iter().product();
            let zeros_in = |group: usize| {
                let first = group / stride * 4 * stride + group % stride;
                (0..4)
                    .filter(|at| values[first + at * stride] == 0.0)
                    .count()
            };
            let groups = || (0..values.len() / 4).map(zeros_in);
            groups().all(|zeros| zeros >= 2)
                && 3 * groups().filter(|&zeros| zeros == 2).count() > values.len() / 4
        })
}
