//! Finds the keys and values that a decoder returns for its next call.

use qat_graph::Node;
use qat_graph::operators::layer::{self, LayerKind};

use super::flow::{self, Values};
use super::{GraphAnalysis, keeps_values};

/// How many nodes may scale and mask attention's scores before their Softmax.
const MAX_SCORE_ADJUSTMENTS: usize = 7;

/// The way from a value to the attention that reads it.
struct AttentionPath<'a> {
    /// The value, and what it becomes by being moved, joined and scaled.
    values: Vec<&'a str>,
    /// The outputs of the products that take any of those as keys or values.
    products: Vec<&'a str>,
}

impl<'a> GraphAnalysis<'a> {
    /// Whether an output is a cache: something that the model's own attention reads, or that a
    /// fused attention hands back.
    pub fn is_cache(&self, output: &'a str) -> bool {
        let origin = self.origin(output);
        let mut origins = vec![origin];
        if let Some(producer) = self.use_def.producer(origin) {
            if is_fused_attention(producer) && producer.output(0) != Some(origin) {
                return true;
            }
            // Keys and values may be stacked into one output.
            if producer.is("Concat") {
                origins.extend(producer.inputs.iter().map(|name| self.origin(name)));
            }
        }
        let is_attended = |origin: &'a str| !self.attention_path(origin).products.is_empty();
        self.use_def.graph.outputs.len() > 1
            && self.facts[output].rank() >= 3
            && origins.into_iter().any(is_attended)
    }

    /// Returns the caches, the values between them and attention, and the outputs of the products
    /// that read them.
    pub fn cache_values(&self) -> Values<'a> {
        let graph = self.use_def.graph;
        let returned = graph
            .output_names()
            .into_iter()
            .filter(|name| self.is_cache(name));
        let taken = graph
            .inputs
            .iter()
            .filter(|info| info.empty_cache_shape(1).is_some());
        let mut found = Values::new();
        for cache in returned.chain(taken.map(|info| info.name.as_str())) {
            let (origin, moves) = self.use_def.trace_back(cache, keeps_values);
            let path = self.attention_path(origin);
            found.insert(cache);
            found.extend(moves.into_iter().flat_map(flow::outputs));
            found.extend(path.values);
            found.extend(path.products);
        }
        found.retain(|name| {
            self.use_def
                .producer(name)
                .is_none_or(|node| !self.is_layer(node))
        });
        found
    }

    /// Follows a value forward, breadth first, to any attention that takes it as keys or values.
    fn attention_path(&self, origin: &'a str) -> AttentionPath<'a> {
        let mut values = vec![origin];
        let mut products = Vec::new();
        let mut next = 0;
        while let Some(&name) = values.get(next) {
            next += 1;
            for &(node, index) in self.use_def.readers(name) {
                let operands = self.data_inputs(node).count();
                let scales = node.is_any(&["Mul", "Div"]) && operands == 1;
                let moves = index == 0 && keeps_values(node);
                if node.is_any(&["Concat", "Split"]) || scales || moves {
                    let new: Vec<&str> = flow::outputs(node)
                        .filter(|name| !values.contains(name))
                        .collect();
                    values.extend(new);
                } else if index > 0
                    && operands > 1
                    && (is_fused_attention(node) || self.is_attention_product(node))
                {
                    products.push(node.outputs[0].as_str());
                }
            }
        }
        AttentionPath { values, products }
    }

    /// Whether the node is one of attention's two products: a Softmax comes soon before or after
    /// it.
    fn is_attention_product(&self, node: &'a Node) -> bool {
        let is_product = matches!(
            layer::kind(node),
            Some(LayerKind::MatrixProduct | LayerKind::Einsum)
        );
        // Attention multiplies stacks of matrices, which Gemm cannot.
        is_product
            && !node.is("Gemm")
            && (self.follows_softmax(node) || self.leads_to_softmax(node))
    }

    /// Whether the node's first input comes from a Softmax, perhaps through a Where that guards
    /// against rows that are all masked.
    fn follows_softmax(&self, node: &'a Node) -> bool {
        let mut producer = self.origin_node(&node.inputs[0]);
        if let Some(guard) = producer.filter(|node| node.is("Where")) {
            producer = self.use_def.producer(&guard.inputs[2]);
        }
        producer.is_some_and(|node| node.is("Softmax"))
    }

    /// Whether the node's output reaches a Softmax, after being scaled and masked at most.
    fn leads_to_softmax(&self, node: &'a Node) -> bool {
        let adjusts = |node: &Node| {
            keeps_values(node) || node.is_any(&["Add", "Mul", "Div", "Where", "Tanh"])
        };
        let mut scores = vec![node.outputs[0].as_str()];
        for _ in 0..=MAX_SCORE_ADJUSTMENTS {
            let uses = scores.iter().flat_map(|name| self.use_def.readers(name));
            let readers: Vec<&Node> = uses.map(|&(reader, _)| reader).collect();
            if readers.iter().any(|node| node.is("Softmax")) {
                return true;
            }
            scores = readers
                .iter()
                .filter(|node| adjusts(node))
                .map(|node| node.outputs[0].as_str())
                .collect();
        }
        false
    }
}

/// Whether the node computes all of attention as one operator.
pub fn is_fused_attention(node: &Node) -> bool {
    node.op_type.ends_with("Attention")
}
