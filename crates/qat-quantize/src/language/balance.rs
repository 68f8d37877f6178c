//! Rescales the channels inside a gated MLP, which no rotation reaches.
//!
//! A channel whose inputs are large gets larger weights in the down projection, and so finer
//! levels. The up projection takes the inverse factor at no cost, as each of its rows has scales of
//! its own.

use std::collections::BTreeMap;

use qat_graph::{Node, Tensor};

use super::candidate::Measured;
use super::decoder::Decoder;
use super::matrix::{Along, Change, Matrix};

/// The power of a channel's `input² / weight²` that it is scaled by. Many channels are rarely
/// active, so the samples misjudge them, and the ideal power does harm on other text.
const POWER: f32 = 0.1;
/// The most by which a channel is scaled, up or down.
const MAX_FACTOR: f32 = 16.0;

/// Two matrices, of which one reads the other's output times a gate.
pub struct GatedPair {
    up: usize,
    down: usize,
}

/// Lists the gated MLPs of a decoder.
pub fn gated_pairs<'a>(decoder: &Decoder<'a>) -> Vec<GatedPair> {
    let pair_from = |up: &'a Node| {
        let gating = decoder.only_reader(&up.outputs[0])?;
        let down = decoder.only_reader(&gating.outputs[0])?;
        let pair = GatedPair {
            up: decoder.own_matrix(up)?,
            down: decoder.own_matrix(down)?,
        };
        let is_gated = gating.is("Mul")
            && up.input(2).is_none()
            && down.inputs[0] == gating.outputs[0]
            && decoder.matrices[pair.up].rows == decoder.matrices[pair.down].columns;
        is_gated.then_some(pair)
    };
    let sites = decoder.sites.values();
    sites.filter_map(|site| pair_from(site.node)).collect()
}

impl GatedPair {
    /// Rescales the pair, if both of its matrices are among the `measured`.
    pub fn balance(&self, measured: &mut BTreeMap<usize, Measured>, matrices: &mut [Matrix]) {
        let down = measured.get(&self.down);
        let Some(factors) = down
            .filter(|_| measured.contains_key(&self.up))
            .and_then(best_factors)
        else {
            return;
        };
        let inverses: Vec<f32> = factors.iter().map(|factor| factor.recip()).collect();
        for (at, along, of_weights, of_statistics) in [
            (self.down, Along::Rows, &factors, &inverses),
            (self.up, Along::Columns, &inverses, &factors),
        ] {
            if let Some(own) = measured.remove(&at) {
                let change = Change::Scale(of_weights.clone());
                let own = rescaled(own, &matrices[at], along, &change, of_statistics);
                measured.insert(at, own);
                matrices[at].change(along, change);
            }
        }
    }
}

/// Returns the factors for the columns of a matrix.
///
/// Its error is about `Σ input² / factor²` times the square of a step, which is in proportion to
/// `Σ weight² factor²`. That product is least at the fourth root of `input² / weight²`, but see
/// [`POWER`].
fn best_factors(measured: &Measured) -> Option<Vec<f32>> {
    let importance = measured.moments.as_ref()?.importance()?;
    let mut squares = vec![f32::MIN_POSITIVE; importance.len()];
    for row in measured.values.to_f32().chunks(importance.len()) {
        for (square, value) in squares.iter_mut().zip(row) {
            *square += value * value;
        }
    }
    let ratios = importance.iter().zip(squares);
    let wanted: Vec<f32> = ratios
        .map(|(input, weight)| (input / weight).powf(POWER))
        .collect();
    let mut sorted = wanted.clone();
    sorted.sort_by(f32::total_cmp);
    let median = sorted[sorted.len() / 2];
    let bounded = |factor: &f32| (factor / median).clamp(MAX_FACTOR.recip(), MAX_FACTOR);
    median
        .is_normal()
        .then(|| wanted.iter().map(bounded).collect())
}

/// Changes a measured matrix, and multiplies the statistics on that side by these factors.
fn rescaled(
    mut measured: Measured,
    matrix: &Matrix,
    along: Along,
    change: &Change,
    factors: &[f32],
) -> Measured {
    let mut values = measured.values.into_f32();
    matrix.apply(along, change, &mut values);
    measured.values = Tensor::from_f32(&[matrix.rows, matrix.columns], values);
    measured.held_back.rescale(along, factors);
    let covariance = measured.moments.as_mut().and_then(|moments| match along {
        Along::Rows => Some(&mut moments.columns),
        Along::Columns => moments.rows.as_mut(),
    });
    if let Some(covariance) = covariance {
        covariance.rescale(factors);
    }
    measured
}
