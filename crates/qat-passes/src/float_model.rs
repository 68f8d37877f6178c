//! What the float model gives to training: its weights to start from, and its outputs to imitate.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, ensure};
use indexmap::IndexMap;
use qat_graph::{DType, Graph, Model, Names, QuantSpec, Tensor, known_dims};

use crate::batch_norm::fold_batch_norm;
use crate::quantizers::{Origin, Quantizer};

/// The float model's values are named so in the graphs and the checkpoint.
pub const PREFIX: &str = "float_model/";

/// The share of a weight's elements that may round to another level, as a quantizer's own arithmetic can differ.
const MOST_MISSES: f64 = 0.01;
/// A candidate is given up after so many elements, if most have missed.
const FIRST_ELEMENTS: usize = 64;

/// Replaces each master that was recovered from integers by the float weight that rounds to those integers, whatever
/// its name. No level changes. Returns the weights that have no match.
pub fn start_from(float: &Graph, quantizers: &[Quantizer], checkpoint: &mut IndexMap<String, Tensor>) -> Vec<String> {
    let folded = fold_batch_norm(float, |name| float.constant(name).cloned());
    let mut by_length = HashMap::<usize, Vec<(&String, &Tensor)>>::new();
    for (name, stored) in folded.iter().chain([float]).flat_map(|graph| &graph.initializers) {
        by_length
            .entry(stored.tensor.len())
            .or_default()
            .extend(stored.tensor.dtype().is_float().then_some((name, &stored.tensor)));
    }
    let (mut seen, mut unmatched) = (HashSet::new(), Vec::new());
    for quantizer in quantizers.iter().filter(|q| q.origin == Origin::IntegerWeight && seen.insert(&q.tensor)) {
        let Some(grid) = Grid::of(quantizer, checkpoint) else { continue };
        let candidates = by_length.get(&grid.master.len()).into_iter().flatten();
        let mut matches: Vec<_> =
            candidates.filter_map(|&(name, tensor)| Some((name, grid.moved_to(tensor)?))).collect();
        // Several can match where few levels are in use, as with a bias near zero.
        matches.retain(|(_, (_, misses))| *misses as f64 <= MOST_MISSES * grid.master.len() as f64);
        match matches
            .into_iter()
            .min_by_key(|(name, (_, misses))| (*misses, !quantizer.tensor.starts_with(name.as_str())))
        {
            Some((_, (moved, _))) => checkpoint[&quantizer.tensor] = moved,
            None => unmatched.extend((grid.master.shape().len() > 1).then(|| quantizer.tensor.clone())),
        }
    }
    unmatched
}

/// Whether this is the float model whose weights a checkpoint holds as its teacher's.
pub fn is_teacher_in(float: &Model, checkpoint: &IndexMap<String, Tensor>) -> bool {
    let stored = checkpoint.iter().filter_map(|(name, tensor)| Some((name.strip_prefix(PREFIX)?, tensor)));
    let mut pairs = stored.filter_map(|(name, tensor)| Some((float.graph.constant(name)?, tensor))).peekable();
    pairs.peek().is_some() && pairs.all(|(own, stored)| own.cast(DType::Float32) == *stored)
}

/// A master weight, and the quantizer on whose levels it lies.
struct Grid {
    spec: QuantSpec,
    master: Tensor,
    scale: Vec<f32>,
    zero_point: Vec<f32>,
}

impl Grid {
    fn of(quantizer: &Quantizer, checkpoint: &IndexMap<String, Tensor>) -> Option<Self> {
        let [master, scale, zero_point] =
            [&quantizer.tensor, &quantizer.scale, &quantizer.zero_point].map(|name| checkpoint.get(name).cloned());
        let (master, scale, zero_point) = (master?, scale?, zero_point?);
        quantizer.spec.check_shapes(&known_dims(master.shape()), &known_dims(scale.shape())).ok()?;
        let (scale, zero_point) = (scale.into_f32(), zero_point.into_f32());
        (scale.len() == zero_point.len()).then_some(Self { spec: quantizer.spec, master, scale, zero_point })
    }

    /// The candidate's values where they have the master's level, and how many do not. A matrix may be transposed.
    fn moved_to(&self, candidate: &Tensor) -> Option<(Tensor, usize)> {
        let (values, shape) = (candidate.to_f32(), self.master.shape());
        let straight = self.moved(|at| values[at]);
        let (moved, misses) = match *shape {
            [rows, columns] if candidate.shape() == [columns, rows] && straight.is_none() => {
                self.moved(|at| values[at % columns * rows + at / columns])
            }
            _ => straight,
        }?;
        // Sharing its memory spares a large model a copy.
        let tensor = if moved == *values {
            candidate.cast(DType::Float32).reshaped(shape)
        } else {
            Tensor::from_f32(shape, moved)
        };
        Some((tensor, misses))
    }

    fn moved(&self, candidate: impl Fn(usize) -> f32) -> Option<(Vec<f32>, usize)> {
        let (master, mut values, mut misses) = (self.master.to_f32(), Vec::new(), 0);
        for (index, (&old, at)) in master.iter().zip(self.spec.scale_positions(self.master.shape())).enumerate() {
            let (new, level) = (candidate(index), |x| self.spec.level(x, self.scale[at], self.zero_point[at]));
            // An int32 level can be finer than a float.
            let is_same = level(new) == level(old) && level(old).abs() < 1e6;
            misses += usize::from(!is_same && (new - old).abs() > 1e-5 * old.abs());
            values.push(if is_same { new } else { old });
            (index < FIRST_ELEMENTS || 4 * misses < index).then_some(())?;
        }
        Some((values, misses))
    }
}

/// The float model within another graph.
pub struct Teacher {
    /// By their names in the float model.
    values: HashMap<String, String>,
    outputs: Vec<String>,
}

impl Teacher {
    /// Adds the float model's nodes and constants to the graph, with the same inputs.
    pub fn attach(graph: &mut Graph, float: &Graph) -> Result<Self> {
        let (mut float, mut names, mut values) = (float.clone(), Names::of(graph), HashMap::new());
        for (position, input) in float.inputs.iter().enumerate() {
            let by_position = graph.inputs.get(position).filter(|_| graph.inputs.len() == float.inputs.len());
            let own = graph.inputs.iter().find(|info| info.name == input.name).or(by_position);
            let own = own.filter(|own| own.dtype == input.dtype).map(|own| own.name.clone());
            ensure!(
                own.is_some(),
                "the float model's input '{}' is no input of the quantized model, or has another type",
                input.name
            );
            values.extend(own.map(|own| (input.name.clone(), own)));
        }
        for name in float.defined_names() {
            values.entry(name.to_owned()).or_insert_with(|| names.fresh(&format!("{PREFIX}{name}")));
        }
        float.rename_values(&|name| values.get(name).cloned());
        float.nodes.iter_mut().for_each(|node| node.name.clear());
        graph.nodes.append(&mut float.nodes);
        graph.initializers.extend(float.initializers);
        Ok(Self { values, outputs: float.outputs.into_iter().map(|info| info.name).collect() })
    }

    pub fn value(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(String::as_str)
    }

    pub fn output(&self, name: &str) -> Option<&str> {
        self.value(name).filter(|own| self.outputs.iter().any(|output| output == own))
    }

    pub fn output_at(&self, position: usize) -> Option<&str> {
        self.outputs.get(position).map(String::as_str)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pipeline::{Options, prepare};
    use crate::testing::{graph, model, node, quantized_layer};

    #[test]
    fn masters_are_matched_by_their_values_and_keep_their_levels() {
        let mut prepared = prepare(&model(quantized_layer(), 13), &Options::default()).unwrap();
        let matrix = |values: [f32; 4]| Tensor::from_f32(&[2, 2], values.to_vec());
        let constants = [("w", matrix([1.0, 2.0, 3.0, 4.0])), ("other", matrix([40.0, -0.8, 5.05, -15.9]))];
        let float = graph(&[2], &constants, [node("y = Gemm x w other")]);
        assert!(start_from(&float, &prepared.description.quantizers, &mut prepared.checkpoint).is_empty());
        assert_eq!(prepared.checkpoint["w"], constants[1].1);

        let stranger = graph(&[2], &constants[..1], [node("y = Gemm x w")]);
        assert_eq!(start_from(&stranger, &prepared.description.quantizers, &mut prepared.checkpoint), ["w"]);
    }
}
