//! The keys and values that a decoder returns for its next call.

use qat_graph::Node;

use super::flow::{self, Values};
use super::{Anatomy, keeps_values};

impl<'a> Anatomy<'a> {
    /// Whether an output is something that the model's own attention reads, or that a fused one hands back.
    pub fn is_cache(&self, output: &'a str) -> bool {
        let mut origins = vec![self.links.trace_back(output, keeps_values).0];
        let maker = self.links.producer(origins[0]);
        if maker.is_some_and(|node| is_fused_attention(node) && node.output(0) != Some(origins[0])) {
            return true;
        }
        // Keys and values may be stacked into one output.
        if let Some(stack) = maker.filter(|node| node.is("Concat")) {
            origins.extend(stack.inputs.iter().map(|name| self.links.trace_back(name, keeps_values).0));
        }
        let is_attended = |origin: &&'a str| !self.attention_reading(origin).1.is_empty();
        self.links.graph.outputs.len() > 1 && self.facts[output].rank() >= 3 && origins.iter().any(is_attended)
    }

    /// The caches, the values between them and attention, and the outputs of the products that read them.
    pub fn cache_values(&self) -> Values<'a> {
        let graph = self.links.graph;
        let returned = graph.output_names().into_iter().filter(|name| self.is_cache(name));
        let taken = graph.inputs.iter().filter(|info| info.empty_cache_shape(1).is_some());
        let mut found = Values::new();
        for name in returned.chain(taken.map(|info| info.name.as_str())) {
            let (origin, path) = self.links.trace_back(name, keeps_values);
            let (between, products) = self.attention_reading(origin);
            found.extend(path.into_iter().flat_map(flow::outputs).chain(between).chain(products).chain([name]));
        }
        found.retain(|name| self.links.producer(name).is_none_or(|node| !self.is_layer(node)));
        found
    }

    /// What a value becomes by being moved, joined and scaled, and the products that take that as keys or values.
    fn attention_reading(&self, origin: &'a str) -> (Vec<&'a str>, Vec<&'a str>) {
        let (mut between, mut products, mut next) = (vec![origin], Vec::new(), 0);
        while let Some(&name) = between.get(next) {
            next += 1;
            for &(node, index) in self.links.readers(name) {
                let operands = self.data_inputs(node).count();
                let scales = node.is_any(&["Mul", "Div"]) && operands == 1;
                if node.is_any(&["Concat", "Split"]) || scales || index == 0 && keeps_values(node) {
                    let new: Vec<&str> = flow::outputs(node).filter(|name| !between.contains(name)).collect();
                    between.extend(new);
                } else if index > 0 && operands > 1 && (is_fused_attention(node) || self.is_attention_product(node)) {
                    products.push(node.outputs[0].as_str());
                }
            }
        }
        (between, products)
    }

    /// Whether a Softmax comes soon before or after it.
    fn is_attention_product(&self, node: &'a Node) -> bool {
        let adjusts = |node: &Node| keeps_values(node) || node.is_any(&["Add", "Mul", "Div", "Where", "Tanh"]);
        let takes_weights = || {
            let is_guard = |node: &Node| node.is("Where");
            let (origin, _) = self.links.trace_back(&node.inputs[0], keeps_values);
            let maker = self.links.producer(origin);
            let guarded = maker.filter(|node| is_guard(node)).and_then(|node| self.links.producer(&node.inputs[2]));
            maker.into_iter().chain(guarded).any(|node| node.is("Softmax"))
        };
        let gives_scores = || {
            let mut values = vec![node.outputs[0].as_str()];
            (0..8).any(|_| {
                let readers: Vec<&Node> =
                    values.iter().flat_map(|name| self.links.readers(name)).map(|r| r.0).collect();
                values = readers.iter().filter(|node| adjusts(node)).map(|node| node.outputs[0].as_str()).collect();
                readers.iter().any(|node| node.is("Softmax"))
            })
        };
        node.is_any(&["MatMul", "Einsum", "com.microsoft.FusedMatMul"]) && (takes_weights() || gives_scores())
    }
}

pub fn is_fused_attention(node: &Node) -> bool {
    node.op_type.ends_with("Attention")
}
