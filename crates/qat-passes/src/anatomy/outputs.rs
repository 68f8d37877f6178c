//! What an output holds, which decides how it is compared with the float model's.

use std::fmt;

use indexmap::IndexSet;
use qat_graph::operators::{self, Role, reshape};
use qat_graph::{Node, Tensor};
use serde::{Deserialize, Serialize};

use super::class_axis::reshaped_axis;
use super::{Anatomy, Tail, keeps_values};

/// A narrower Tanh is more likely to bound a regression than to end a text's embedding.
const LEAST_EMBEDDING: usize = 32;
/// Layers that give class scores have rows of about one length, which is not great.
const MOST_CLASS_SPREAD: f32 = 8.0;
const MOST_SPREAD_RATIO: f32 = 4.0;

/// Part of the artifact format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Meaning {
    Classes,
    /// Each element is the chance of something, or its logit.
    Chances,
    Embedding,
    Numbers,
    /// A dense layer's output, which nothing shows to be class scores, though it well may be.
    ClassesOrNumbers,
    /// Chances in some channels, and numbers such as boxes in the others.
    Detections,
}

/// As the loss that imitates it.
impl fmt::Display for Meaning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Classes => "KL divergence of its classes",
            Self::Chances => "binary KL divergence of its scores",
            Self::Embedding => "cosine distance, as an embedding",
            Self::Numbers => "squared error (MSE), normalized per channel",
            Self::ClassesOrNumbers => "KL divergence plus normalized squared error, as it may or may not hold classes",
            Self::Detections => {
                "binary KL divergence of its scores, and normalized squared error of its other channels"
            }
        })
    }
}

/// Part of the artifact format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    pub meaning: Meaning,
    /// The axis of its classes, features or channels. `None` if it has one number at each place.
    pub axis: Option<usize>,
    /// In detections, the channels that hold chances.
    pub score_channels: Vec<usize>,
    /// The input whose last columns mark the tokens along its second axis, by each row's greatest value.
    pub mask: Option<String>,
}

impl Profile {
    /// The number of channels in a value of this shape, and how far apart they lie.
    pub fn channels(&self, shape: &[usize]) -> (usize, usize) {
        let axis = self.axis.filter(|&axis| axis < shape.len());
        axis.map_or((1, 1), |axis| (shape[axis], shape[axis + 1..].iter().product()))
    }

    /// Where each vector of channels starts, apart from those of padding.
    pub fn places(&self, shape: &[usize], mask: Option<&Tensor>) -> Vec<usize> {
        let ((channels, stride), count) = (self.channels(shape), shape.iter().product::<usize>());
        let starts = (0..count / channels.max(1)).map(|place| place / stride * channels * stride + place % stride);
        let (Some(mask), &[samples, tokens, ..]) = (mask, shape) else { return starts.collect() };
        let (marks, width) = (mask.to_f32(), mask.len() / samples.max(1));
        if width < tokens || count == 0 {
            return starts.collect();
        }
        let is_token = |row: &[f32]| {
            let top = row.iter().copied().fold(f32::MIN, f32::max);
            row[width - tokens..].iter().map(|&mark| mark == top).collect::<Vec<_>>()
        };
        let counted: Vec<bool> = marks.chunks(width).flat_map(is_token).collect();
        starts.filter(|start| counted[start / (count / (samples * tokens))]).collect()
    }
}

impl<'a> Anatomy<'a> {
    /// What to compare of these outputs: the floats that are no cache, and for any that a TopK or an ArgMax has
    /// selected, what that chose from.
    pub fn compared(&self, outputs: &[&'a str]) -> Vec<&'a str> {
        let tail = Tail::of(self.links.graph, |_| false);
        let own = outputs.iter().copied().filter(|name| !tail.values.contains(name));
        let is_selected = outputs.iter().any(|name| tail.values.contains(name));
        let is_own = |source: &&str| own.clone().any(|name| self.links.trace_back(name, keeps_values).0 == *source);
        let is_ours = |name: &&str| !name.starts_with(crate::float_model::PREFIX);
        let sources = tail.sources.iter().copied().filter(|name| is_selected && is_ours(name) && !is_own(name));
        let all: IndexSet<&str> = own.clone().chain(sources).collect();
        all.into_iter().filter(|name| self.facts[name].dtype.is_float() && !self.is_cache(name)).collect()
    }

    /// The node that computed a value, and those that have rearranged it since.
    pub fn computation(&self, name: &'a str) -> Option<(&'a Node, Vec<&'a Node>)> {
        let rearranges = |node: &Node| operators::role(node) == Role::Reshape || node.is("Transpose");
        let (origin, mut path) =
            self.links.trace_back(name, |node| rearranges(node) || node.is_any(&["qat.FakeQuant", "Cast"]));
        path.retain(|node| rearranges(node));
        Some((self.links.producer(origin)?, path))
    }

    pub fn profile(&self, name: &'a str) -> Profile {
        let (shape, class_axis) = (self.shape(name), self.class_axis(name));
        let mask = self.padding_mask(name).filter(|_| class_axis != Some(1));
        let mixed = |axis: usize| {
            let flags =
                self.chances_along(name, axis).filter(|flags| flags.contains(&true) && flags.contains(&false))?;
            Some((axis, (0..flags.len()).filter(|&channel| flags[channel]).collect()))
        };
        if let Some((axis, score_channels)) = (1..shape.len()).find_map(mixed) {
            return Profile { meaning: Meaning::Detections, axis: Some(axis), score_channels, mask: None };
        }
        let axis = class_axis.or(match shape {
            [] | [_] => None,
            [_, _] if mask.is_some() => None,
            [_, first, _, .., last] if last.is_none_or(|last| last > 4 || *first <= Some(last)) => Some(1),
            _ => Some(shape.len() - 1),
        });
        let width = axis.map_or(Some(1), |axis| shape[axis]);
        let is_read_as_classes = || {
            let (origin, _) = self.links.trace_back(name, |node| operators::role(node) == Role::Reshape);
            let readers = self.links.readers_past(origin, keeps_values);
            readers.iter().any(|(node, _)| node.is_any(&["ArgMax", "Softmax", "LogSoftmax"]))
        };
        let meaning = match self.computation(name) {
            Some((node, _)) if node.is("Sigmoid") => Meaning::Chances,
            Some((node, _)) if node.is_any(&["Softmax", "LogSoftmax"]) && class_axis.is_some() && width != Some(1) => {
                Meaning::Classes
            }
            _ if axis.and_then(|axis| self.chances_along(name, axis)).is_some_and(|all| all.contains(&true)) => {
                Meaning::Chances
            }
            _ if width == Some(1) => Meaning::Numbers,
            _ if self.is_normalized(name, width) => Meaning::Embedding,
            _ if class_axis.is_some() && (self.scores_vocabulary(name) || is_read_as_classes()) => Meaning::Classes,
            _ if class_axis.is_some() && self.may_be_classes(name) => Meaning::ClassesOrNumbers,
            _ => Meaning::Numbers,
        };
        Profile { meaning, axis, score_channels: Vec::new(), mask: mask.map(str::to_owned) }
    }

    /// For a dense layer's output, what each channel along this axis varies by.
    pub fn dense_spread(&self, name: &'a str, axis: Option<usize>) -> Option<Vec<f32>> {
        let spread = self.spread(name).filter(|spread| spread.is_dense)?;
        let fits = axis.map_or(Some(1), |axis| self.shape(name)[axis]) == Some(spread.channels.len());
        (fits && spread.channels.iter().all(|own| own.is_finite())).then_some(spread.channels)
    }

    fn may_be_classes(&self, name: &'a str) -> bool {
        self.dense_spread(name, self.class_axis(name)).is_some_and(|spreads| {
            let most = spreads.iter().copied().fold(0.0, f32::max);
            most <= MOST_CLASS_SPREAD && spreads.iter().all(|&own| own * MOST_SPREAD_RATIO >= most)
        })
    }

    /// Whether a normalization follows the last layer, with at most a gain, a shift and pooling after it.
    fn is_normalized(&self, mut name: &'a str, width: Option<usize>) -> bool {
        let is_length = |name: &'a str| {
            let guards = |node: &Node| keeps_values(node) || node.is_any(&["Add", "Clip", "Max", "Reciprocal"]);
            let mut maker = self.links.producer(self.links.trace_back(name, guards).0);
            if let Some(node) = maker.filter(|node| node.is_any(&["Div", "Mul"])) {
                // One over a root, perhaps with the gain.
                let root = self.data_inputs(node).next().filter(|_| self.data_inputs(node).count() == 1);
                maker = root.and_then(|root| self.links.producer(self.links.trace_back(root, guards).0));
            }
            maker.is_some_and(|node| node.is_any(&["Sqrt", "ReduceL2"]))
        };
        while let Some(node) = self.links.producer(name) {
            let divides = node.is_any(&["Div", "Mul"]) && self.data_inputs(node).count() == 2;
            if ["LayerNormalization", "RMSNormalization", "LpNormalization"]
                .iter()
                .any(|end| node.op_type.ends_with(end))
                || divides && self.data_inputs(node).any(is_length)
                || node.is("Tanh") && width >= Some(LEAST_EMBEDDING) && self.facts[name].rank() == 2
            {
                return true;
            }
            let passes = keeps_values(node) || node.is_any(&["Add", "Mul", "Div", "ReduceMean", "ReduceSum", "Concat"]);
            // A residual sum leads back to a normalization too, but is none itself.
            let is_sum = node.is("Add") && self.data_inputs(node).count() == 2;
            match self.data_inputs(node).next().filter(|_| passes) {
                Some(input) if !is_sum || self.is_scaled_by(input, &is_length) => name = input,
                _ => return false,
            }
        }
        false
    }

    /// TensorFlow ends a normalization with `x * factor + shift`, where both depend on the data.
    fn is_scaled_by(&self, name: &'a str, is_factor: &impl Fn(&'a str) -> bool) -> bool {
        self.links.producer(name).is_some_and(|node| node.is("Mul") && self.data_inputs(node).any(is_factor))
    }

    /// For each place along an axis, whether it holds what a Sigmoid gave, moved at most.
    fn chances_along(&self, name: &'a str, axis: usize) -> Option<Vec<bool>> {
        let size = (*self.shape(name).get(axis)?)?;
        let is_whole = |node: &Node| keeps_values(node) || node.is("Split");
        let mut origin = name;
        while let Some(node) = self.links.producer(origin).filter(|node| is_whole(node)) {
            origin = &node.inputs[0];
        }
        let maker = self.links.producer(origin);
        if maker.is_none_or(|node| !node.is("Concat")) {
            return Some(vec![maker.is_some_and(|node| node.is("Sigmoid")); size]);
        }
        let node = self.links.producer(name)?;
        let (site, input) = (self.probed().unwrap_or(self.facts).site(node), node.input(0)?);
        if node.is("Concat") {
            let parts: Vec<_> = node.inputs.iter().map(|part| self.chances_along(part, axis)).collect::<Option<_>>()?;
            return Some(match site.axis(0).ok()? == axis {
                true => parts.concat(),
                false => (0..size).map(|at| parts.iter().all(|part| part.get(at) == Some(&true))).collect(),
            });
        }
        let from = match operators::role(node) {
            _ if node.is("Transpose") => reshape::permutation(&site).ok()?[axis],
            Role::Reshape => reshaped_axis(self.shape(name), axis, self.shape(input))?,
            _ if self.shape(input).len() == self.shape(name).len() => axis,
            _ => return None,
        };
        self.chances_along(input, from).filter(|flags| flags.len() == size)
    }
}
