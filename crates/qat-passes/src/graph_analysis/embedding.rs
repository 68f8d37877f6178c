//! Tells whether an output is an embedding, by the normalization that it ends in.

use qat_graph::Node;

use super::{GraphAnalysis, keeps_values};

/// A narrower Tanh is more likely to bound a regression than to end a text's embedding.
const MIN_POOLER_WIDTH: usize = 32;
/// The ends of the names of the operators that normalize each vector.
const VECTOR_NORMALIZATIONS: [&str; 3] =
    ["LayerNormalization", "RMSNormalization", "LpNormalization"];

impl<'a> GraphAnalysis<'a> {
    /// Whether a normalization follows the last layer, with at most a gain, a shift and pooling
    /// after it. `width` is the number of the value's channels.
    pub(super) fn is_embedding(&self, mut name: &'a str, width: Option<usize>) -> bool {
        while let Some(node) = self.use_def.producer(name) {
            let is_pooler =
                node.is("Tanh") && width >= Some(MIN_POOLER_WIDTH) && self.facts[name].rank() == 2;
            if is_pooler || self.normalizes_vectors(node) {
                return true;
            }
            if !keeps_values(node)
                && !node.is_any(&["Add", "Mul", "Div", "ReduceMean", "ReduceSum", "Concat"])
            {
                return false;
            }
            let Some(input) = self.data_inputs(node).next() else {
                return false;
            };
            // A residual sum leads back to a normalization too, but is none itself. TensorFlow,
            // though, ends one with `x * factor + shift`, where both terms depend on the data.
            let is_sum = node.is("Add") && self.data_inputs(node).count() == 2;
            if is_sum && !self.is_scaled_by_norm(input) {
                return false;
            }
            name = input;
        }
        false
    }

    /// Whether the node normalizes each vector: as one operator, or by dividing it by its norm.
    fn normalizes_vectors(&self, node: &'a Node) -> bool {
        let has_varying_factor =
            node.is_any(&["Div", "Mul"]) && self.data_inputs(node).count() == 2;
        VECTOR_NORMALIZATIONS
            .iter()
            .any(|end| node.op_type.ends_with(end))
            || (has_varying_factor && self.data_inputs(node).any(|name| self.is_norm(name)))
    }

    /// Whether a value is a product, of which one factor comes from a norm.
    fn is_scaled_by_norm(&self, name: &'a str) -> bool {
        let Some(node) = self.use_def.producer(name) else {
            return false;
        };
        node.is("Mul") && self.data_inputs(node).any(|name| self.is_norm(name))
    }

    /// Whether a value is a norm or its reciprocal, perhaps kept from zero and multiplied by a
    /// gain.
    fn is_norm(&self, name: &'a str) -> bool {
        let producer_past_guards = |name: &'a str| {
            let is_guard = |node: &Node| {
                keeps_values(node) || node.is_any(&["Add", "Clip", "Max", "Reciprocal"])
            };
            self.use_def
                .producer(self.use_def.trace_back(name, is_guard).0)
        };
        let mut producer = producer_past_guards(name);
        if let Some(scaling) = producer.filter(|node| node.is_any(&["Div", "Mul"])) {
            producer = self.only_data_input(scaling).and_then(producer_past_guards);
        }
        producer.is_some_and(|node| node.is_any(&["Sqrt", "ReduceL2"]))
    }
}
