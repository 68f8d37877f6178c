//! Chooses the values that are compared with the float model's, and works out what each holds.

use indexmap::IndexSet;
use qat_graph::Node;
use qat_graph::operators::{self, Role};

use super::profile::{OutputKind, OutputSpec};
use super::tail::Tail;
use super::{GraphAnalysis, keeps_values};
use crate::float_model::PREFIX;

/// The greatest norm that a row of a layer that gives class scores is taken to have.
const MAX_CLASS_SPREAD: f32 = 8.0;
/// How many times longer than another such a row may be.
const MAX_SPREAD_RATIO: f32 = 4.0;
/// The last axis of an image may hold its channels only if it is no longer than this.
const MAX_IMAGE_CHANNELS: usize = 4;

impl<'a> GraphAnalysis<'a> {
    /// Returns what to compare of these outputs: the floats that are no cache, and for any that a
    /// TopK or an ArgMax has selected, what that chose from.
    pub fn compared(&self, outputs: &[&'a str]) -> Vec<&'a str> {
        let tail = Tail::of(self.use_def.graph, |_| false);
        let (selected, computed): (Vec<&str>, Vec<&str>) =
            outputs.iter().partition(|name| tail.values.contains(*name));
        let mut compared: IndexSet<&str> = computed.iter().copied().collect();
        if !selected.is_empty() {
            for source in tail.sources {
                let is_teachers = source.starts_with(PREFIX);
                let is_an_output = computed.iter().any(|name| self.origin(name) == source);
                if !is_teachers && !is_an_output {
                    compared.insert(source);
                }
            }
        }
        compared
            .into_iter()
            .filter(|name| self.facts[name].dtype.is_float() && !self.is_cache(name))
            .collect()
    }

    /// Returns the node that computed a value, and those that have rearranged it since.
    pub fn computation(&self, name: &'a str) -> Option<(&'a Node, Vec<&'a Node>)> {
        let rearranges =
            |node: &Node| operators::role(node) == Role::Reshape || node.is("Transpose");
        let (origin, mut path) = self.use_def.trace_back(name, |node| {
            rearranges(node) || node.is_any(&["qat.FakeQuant", "Cast"])
        });
        path.retain(|node| rearranges(node));
        Some((self.use_def.producer(origin)?, path))
    }

    /// Works out what a value holds, and how that is laid out.
    pub fn profile(&self, name: &'a str) -> OutputSpec {
        if let Some(detections) = self.detections(name) {
            return detections;
        }
        let class_axis = self.class_axis(name);
        // The second axis cannot count both classes and tokens.
        let mask = if class_axis == Some(1) {
            None
        } else {
            self.padding_mask(name)
        };
        let axis = class_axis.or_else(|| self.likely_channel_axis(name, mask));
        OutputSpec {
            meaning: self.meaning(name, axis),
            axis,
            score_channels: Vec::new(),
            mask: mask.map(str::to_owned),
        }
    }

    /// Describes a value in which some channels hold probabilities and others do not.
    fn detections(&self, name: &'a str) -> Option<OutputSpec> {
        for axis in 1..self.shape(name).len() {
            let Some(is_chance) = self.chances_along(name, axis) else {
                continue;
            };
            if is_chance.contains(&true) && is_chance.contains(&false) {
                let score_channels = (0..is_chance.len())
                    .filter(|&channel| is_chance[channel])
                    .collect();
                return Some(OutputSpec {
                    meaning: OutputKind::Detections,
                    axis: Some(axis),
                    score_channels,
                    mask: None,
                });
            }
        }
        None
    }

    /// Guesses the axis of the channels from the shape, where no layer or Softmax tells it.
    fn likely_channel_axis(&self, name: &str, padding_mask: Option<&str>) -> Option<usize> {
        let shape = self.shape(name);
        match *shape {
            [] | [_] => None,
            // Each token has one number.
            [_, _] if padding_mask.is_some() => None,
            [_, second, _, .., last] => {
                let has_channels_last =
                    last.is_some_and(|last| last <= MAX_IMAGE_CHANNELS && second > Some(last));
                Some(if has_channels_last {
                    shape.len() - 1
                } else {
                    1
                })
            }
            _ => Some(shape.len() - 1),
        }
    }

    /// Works out what a value with this axis of channels stands for. The surest signs come first.
    fn meaning(&self, name: &'a str, axis: Option<usize>) -> OutputKind {
        let width = self.width(name, axis);
        let has_class_axis = self.class_axis(name).is_some();
        let last_node = self.computation(name).map(|(node, _)| node);
        let comes_from = |kinds: &[&str]| last_node.is_some_and(|node| node.is_any(kinds));
        let holds_chances = || {
            let is_chance = axis.and_then(|axis| self.chances_along(name, axis));
            is_chance.is_some_and(|is_chance| is_chance.contains(&true))
        };
        if comes_from(&["Softmax", "LogSoftmax"]) && has_class_axis && width != Some(1) {
            OutputKind::Classes
        } else if comes_from(&["Sigmoid"]) || holds_chances() {
            OutputKind::Chances
        } else if width == Some(1) {
            OutputKind::Numbers
        } else if self.is_embedding(name, width) {
            OutputKind::Embedding
        } else if has_class_axis && (self.scores_vocabulary(name) || self.is_read_as_classes(name))
        {
            OutputKind::Classes
        } else if has_class_axis && self.may_be_classes(name) {
            OutputKind::ClassesOrNumbers
        } else {
            OutputKind::Numbers
        }
    }

    /// Whether the graph itself takes the ArgMax or the Softmax of a value.
    fn is_read_as_classes(&self, name: &'a str) -> bool {
        let (origin, _) = self
            .use_def
            .trace_back(name, |node| operators::role(node) == Role::Reshape);
        let readers = self.use_def.readers_past(origin, keeps_values);
        readers
            .iter()
            .any(|(node, _)| node.is_any(&["ArgMax", "Softmax", "LogSoftmax"]))
    }

    /// Whether a value comes from a dense layer whose rows have about one length, which is not
    /// great. Layers that give class scores are like that.
    fn may_be_classes(&self, name: &'a str) -> bool {
        let Some(spreads) = self.dense_spread(name, self.class_axis(name)) else {
            return false;
        };
        let greatest = spreads.iter().copied().fold(0.0, f32::max);
        greatest <= MAX_CLASS_SPREAD
            && spreads
                .iter()
                .all(|&spread| spread * MAX_SPREAD_RATIO >= greatest)
    }
}
