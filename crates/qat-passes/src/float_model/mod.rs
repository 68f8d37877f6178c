//! What the float model gives to training: its weights to start from, and its outputs to imitate.

mod teacher;

use std::collections::{HashMap, HashSet};

use indexmap::IndexMap;
use qat_graph::{DType, Graph, Model, QuantSpec, Tensor, known_dims};

use crate::batch_norm::fold_batch_norm;
use crate::quantizers::{Origin, Quantizer};
pub use teacher::{Teacher, followed_values, following};

/// How the names of the float model's values start in the graphs and the checkpoint.
pub const PREFIX: &str = "float_model/";

/// The share of a weight's elements that may round to another level, as a quantizer's own
/// arithmetic can differ from ours.
const MAX_MISS_SHARE: f64 = 0.01;
/// How many elements of a candidate are compared before it may be given up.
const MIN_COMPARED: usize = 64;

/// Replaces each master weight that was recovered from integers by the float weight that rounds to
/// those integers, whatever its name. No level changes. Returns the weights that have no match.
pub fn start_from(
    float: &Graph,
    quantizers: &[Quantizer],
    checkpoint: &mut IndexMap<String, Tensor>,
) -> Vec<String> {
    // The model may have been quantized with or without its BatchNormalization folded.
    let folded = fold_batch_norm(float, |name| float.constant(name).cloned());
    let mut by_length = HashMap::<usize, Vec<(&String, &Tensor)>>::new();
    for (name, stored) in folded
        .iter()
        .chain([float])
        .flat_map(|graph| &graph.initializers)
    {
        if stored.tensor.dtype().is_float() {
            by_length
                .entry(stored.tensor.len())
                .or_default()
                .push((name, &stored.tensor));
        }
    }

    let mut seen = HashSet::new();
    let mut unmatched = Vec::new();
    for quantizer in quantizers
        .iter()
        .filter(|quantizer| quantizer.origin == Origin::IntegerWeight)
    {
        let name = &quantizer.tensor;
        if !seen.insert(name) {
            continue;
        }
        let Some(master) = MasterWeight::of(quantizer, checkpoint) else {
            continue;
        };
        let candidates = by_length
            .get(&master.values.len())
            .map_or(&[][..], Vec::as_slice);
        if let Some(values) = master.best_match(name, candidates) {
            checkpoint[name] = values;
        } else if master.values.shape().len() > 1 {
            unmatched.push(name.clone());
        }
    }
    unmatched
}

/// Whether this is the float model whose weights a checkpoint holds as its teacher's.
pub fn is_teacher_in(float: &Model, checkpoint: &IndexMap<String, Tensor>) -> bool {
    let stored = checkpoint
        .iter()
        .filter_map(|(name, tensor)| Some((name.strip_prefix(PREFIX)?, tensor)));
    let pairs: Vec<_> = stored
        .filter_map(|(name, tensor)| Some((float.graph.constant(name)?, tensor)))
        .collect();
    !pairs.is_empty()
        && pairs
            .into_iter()
            .all(|(own, stored)| own.cast(DType::Float32) == *stored)
}

/// Returns the float model's constants by the names that a checkpoint has for its teacher's.
pub fn as_teacher_weights(float: &Model) -> IndexMap<String, Tensor> {
    let initializers = float.graph.initializers.iter();
    initializers
        .map(|(name, stored)| (format!("{PREFIX}{name}"), stored.tensor.clone()))
        .collect()
}

/// A master weight, and the quantizer on whose levels it lies.
struct MasterWeight {
    values: Tensor,
    spec: QuantSpec,
    scale: Vec<f32>,
    zero_point: Vec<f32>,
}

/// The outcome of comparing a master weight with a float weight.
struct WeightMatch {
    /// The float weight's elements where they round to the master's levels, and else the master's.
    values: Vec<f32>,
    /// How many of the float weight's elements round to other levels.
    misses: usize,
}

impl MasterWeight {
    /// Takes a quantizer's weight from the checkpoint, if that holds it with parameters that fit.
    fn of(quantizer: &Quantizer, checkpoint: &IndexMap<String, Tensor>) -> Option<Self> {
        let values = checkpoint.get(&quantizer.tensor)?;
        let scale = checkpoint.get(&quantizer.scale)?;
        let zero_point = checkpoint.get(&quantizer.zero_point)?;
        quantizer
            .spec
            .check_shapes(&known_dims(values.shape()), &known_dims(scale.shape()))
            .ok()?;
        (scale.len() == zero_point.len()).then(|| Self {
            values: values.clone(),
            spec: quantizer.spec,
            scale: scale.clone().into_f32(),
            zero_point: zero_point.clone().into_f32(),
        })
    }

    /// Returns new values for the master of this name, from the candidate with the fewest misses.
    fn best_match(&self, name: &str, candidates: &[(&String, &Tensor)]) -> Option<Tensor> {
        let max_misses = MAX_MISS_SHARE * self.values.len() as f64;
        let matches = candidates
            .iter()
            .filter_map(|&(candidate_name, candidate)| {
                let found = self
                    .compare(candidate)
                    .filter(|found| found.misses as f64 <= max_misses)?;
                Some((candidate_name, candidate, found))
            });
        // Several can match where few levels are in use, as with a bias near zero. The name decides
        // then.
        let (_, candidate, found) = matches.min_by_key(|(candidate_name, _, found)| {
            (found.misses, !name.starts_with(candidate_name.as_str()))
        })?;
        let shape = self.values.shape();
        if found.values == *candidate.to_f32() {
            // Sharing its memory spares a large model a copy.
            return Some(candidate.cast(DType::Float32).reshaped(shape));
        }
        Some(Tensor::from_f32(shape, found.values))
    }

    /// Compares a float weight of the same length with the master. A matrix may be transposed.
    fn compare(&self, candidate: &Tensor) -> Option<WeightMatch> {
        let values = candidate.to_f32();
        if let Some(found) = self.compare_elements(|at| values[at]) {
            return Some(found);
        }
        match *self.values.shape() {
            [rows, columns] if candidate.shape() == [columns, rows] => {
                self.compare_elements(|at| values[at % columns * rows + at / columns])
            }
            _ => None,
        }
    }

    /// Compares the master with the element that `candidate` gives for each position. It gives up
    /// once a quarter have missed.
    fn compare_elements(&self, candidate: impl Fn(usize) -> f32) -> Option<WeightMatch> {
        let mut found = WeightMatch {
            values: Vec::new(),
            misses: 0,
        };
        let scale_positions = self.spec.scale_positions(self.values.shape());
        for (index, (&old, at)) in self.values.to_f32().iter().zip(scale_positions).enumerate() {
            let new = candidate(index);
            let level = |x| self.spec.level(x, self.scale[at], self.zero_point[at]);
            // An int32 level can be finer than a float.
            let has_same_level = level(new) == level(old) && level(old).abs() < 1e6;
            found.values.push(if has_same_level { new } else { old });
            if !has_same_level && (new - old).abs() > 1e-5 * old.abs() {
                found.misses += 1;
            }
            if index >= MIN_COMPARED && 4 * found.misses >= index {
                return None;
            }
        }
        Some(found)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::AnalyzedModel;
    use crate::pipeline::Options;
    use crate::testing::{graph, model, node, quantized_layer};

    #[test]
    fn masters_are_matched_by_their_values_and_keep_their_levels() {
        let mut prepared = AnalyzedModel::from(model(quantized_layer(), 13))
            .prepare(&Options::default())
            .unwrap();
        let matrix = |values: [f32; 4]| Tensor::from_f32(&[2, 2], values.to_vec());
        let constants = [
            ("w", matrix([1.0, 2.0, 3.0, 4.0])),
            ("other", matrix([40.0, -0.8, 5.05, -15.9])),
        ];
        let float = graph(&[2], &constants, [node("y = Gemm x w other")]);
        assert!(
            start_from(
                &float,
                &prepared.description.quantizers,
                &mut prepared.checkpoint
            )
            .is_empty()
        );
        assert_eq!(prepared.checkpoint["w"], constants[1].1);

        let stranger = graph(&[2], &constants[..1], [node("y = Gemm x w")]);
        assert_eq!(
            start_from(
                &stranger,
                &prepared.description.quantizers,
                &mut prepared.checkpoint
            ),
            ["w"]
        );
    }
}
