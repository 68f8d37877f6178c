//! Chooses the values that are compared with the float model's, and works out what each holds.

use indexmap::IndexSet;
use qat_graph::Dim::{Known, Unknown};
use qat_graph::Node;
use qat_graph::operators::fourier::LOG_SPECTRUM;
use qat_graph::operators::{self, Role};

use super::profile::{OutputKind, OutputSpec};
use super::tail::Tail;
use super::{GraphAnalysis, keeps_values};
use crate::float_model::PREFIX;

/// The most that a class's score is taken to vary by.
const MAX_CLASS_SPREAD: f32 = 8.0;
/// How many times more than another such a score may vary.
const MAX_SPREAD_RATIO: f32 = 4.0;
/// One class in so many may lie beyond those limits at either end, as one that training never saw.
const CLASSES_PER_OUTLIER: usize = 20;
/// About what a feature varies by after global pooling, if each of its places varies by 1.
const POOLED_SPREAD: f32 = 0.25;
/// The last axis of an image may hold its channels only if it is no longer than this.
const MAX_IMAGE_CHANNELS: usize = 4;

impl<'a> GraphAnalysis<'a> {
    /// Returns what to compare of these outputs: their [floats](Self::floats_of), and what the
    /// [choices](Self::choices) that shape those were made from.
    pub fn compared(&self, outputs: &[&'a str]) -> Vec<&'a str> {
        let floats = self.floats_of(outputs);
        let is_new = |source: &&str| floats.iter().all(|name| self.origin(name) != *source);
        let mut sources = self.choices(&floats).sources;
        sources.retain(is_new);
        [floats, sources].concat()
    }

    /// Returns the floats among these outputs that are no cache, and for any that a TopK or an
    /// ArgMax has selected, what that chose from. A spectrum stands for its waveform.
    pub fn floats_of(&self, outputs: &[&'a str]) -> Vec<&'a str> {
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
        for spectrum in computed.iter().filter_map(|name| self.spectrum_node(name)) {
            compared.shift_remove(spectrum.inputs[0].as_str());
        }
        compared
            .into_iter()
            .filter(|name| self.facts[name].dtype.is_float() && !self.is_cache(name))
            .collect()
    }

    /// Returns the node that makes a value, if that is the spectrum of a waveform.
    fn spectrum_node(&self, name: &str) -> Option<&'a Node> {
        (self.use_def.producer(name)).filter(|node| node.is(LOG_SPECTRUM))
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
        if self.spectrum_node(name).is_some() {
            return OutputSpec {
                meaning: OutputKind::Numbers,
                axis: Some(1),
                score_channels: Vec::new(),
                mask: None,
            };
        }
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
            // A signal's length varies, and its number of channels does not.
            [_, _, _] if matches!(self.facts[name].shape[..], [_, Known(_), Unknown]) => Some(1),
            [_, second, _, .., last] => {
                let is_longer =
                    |last| second != Unknown && second.known().is_none_or(|size| size > last);
                let has_channels_last = last
                    .known()
                    .is_some_and(|last| last <= MAX_IMAGE_CHANNELS && is_longer(last));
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
        let probabilities = self.probabilities(name);
        let has_classes =
            comes_from(&["Softmax", "LogSoftmax"]) || probabilities == Some("Softmax");
        if has_classes && has_class_axis && width != Some(1) {
            OutputKind::Classes
        } else if probabilities == Some("Sigmoid") || holds_chances() {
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

    /// Whether a value comes from a dense layer whose channels vary about alike, and not greatly.
    /// Layers that give class scores are like that.
    fn may_be_classes(&self, name: &'a str) -> bool {
        let Some(mut spreads) = self.dense_spread(name, self.class_axis(name)) else {
            return false;
        };
        spreads.sort_by(f32::total_cmp);
        let outliers = spreads.len() / CLASSES_PER_OUTLIER;
        let least = spreads[outliers];
        let greatest = spreads[spreads.len() - 1 - outliers];
        // An image classifier makes up for its small features with large weights.
        let input_spread = if self.reads_pooled_features(name) {
            POOLED_SPREAD
        } else {
            1.0
        };
        greatest * input_spread <= MAX_CLASS_SPREAD && least * MAX_SPREAD_RATIO >= greatest
    }

    /// Whether the last layer before a value reads means over the places of a map.
    fn reads_pooled_features(&self, name: &'a str) -> bool {
        let (output, _) = self
            .use_def
            .trace_back(name, |node| keeps_values(node) || node.is("Add"));
        self.use_def
            .producer(output)
            .filter(|node| self.is_layer(node))
            .and_then(|layer| self.origin_node(self.only_data_input(layer)?))
            .is_some_and(|node| node.is_any(&["GlobalAveragePool", "AveragePool", "ReduceMean"]))
    }
}

#[cfg(test)]
mod tests {
    use qat_graph::{Facts, Tensor};

    use super::*;
    use crate::testing::{graph, node};

    /// Returns what a dense layer gives whose rows have these norms, and whose input comes from
    /// this operator.
    fn meaning_of(norms: &[f32], operator: &str) -> OutputKind {
        let weight = norms.iter().flat_map(|norm| [norm / 2.0; 4]).collect();
        let constants = [("w", Tensor::from_f32(&[norms.len(), 4], weight))];
        let nodes = [
            node(&format!("features = {operator} x")),
            node("flat = Flatten features"),
            node("y = Gemm flat w").with("transB", 1),
        ];
        let graph = graph(&[4, 1, 1], &constants, nodes);
        let facts = Facts::of(&graph).unwrap();
        GraphAnalysis::new(&graph, &facts).profile("y").meaning
    }

    #[test]
    fn large_weights_give_classes_only_on_pooled_features() {
        let pooled = meaning_of(&[9.0, 12.0], "GlobalAveragePool");
        assert_eq!(pooled, OutputKind::ClassesOrNumbers);
        assert_eq!(meaning_of(&[9.0, 12.0], "Relu"), OutputKind::Numbers);
        let prices = meaning_of(&[90.0, 120.0], "GlobalAveragePool");
        assert_eq!(prices, OutputKind::Numbers);
    }

    #[test]
    fn a_few_odd_rows_among_many_still_give_classes() {
        let mut norms = [3.0; 40];
        norms[..2].copy_from_slice(&[0.1, 20.0]);
        assert_eq!(meaning_of(&norms, "Relu"), OutputKind::ClassesOrNumbers);
        assert_eq!(meaning_of(&norms[..4], "Relu"), OutputKind::Numbers);
    }
}
