//! Repeats on floats what a model does to quantized integers, so that a gradient can cross it.

use std::collections::{HashMap, HashSet};

use qat_graph::operators::moves_elements;
use qat_graph::{Builder, DType, Facts, Node};

#[derive(Default)]
pub struct FloatLevels {
    /// The integers that come from a QuantizeLinear.
    quantized: HashSet<String>,
    /// For those that have only been selected from since, the same values as floats.
    floats: HashMap<String, String>,
}

impl FloatLevels {
    pub fn start(&mut self, integers: &str, floats: String) {
        self.quantized.insert(integers.into());
        self.floats.insert(integers.into(), floats);
    }

    pub fn get(&self, integers: &str) -> Option<&String> {
        self.floats.get(integers)
    }

    /// Whether the value was computed from quantized integers in a way that has no gradient.
    pub fn is_lost(&self, integers: &str) -> bool {
        self.quantized.contains(integers) && !self.floats.contains_key(integers)
    }

    /// Takes in any node but a quantizer.
    pub fn follow(&mut self, node: &Node, facts: &Facts, b: &Builder) {
        let reads_levels = node.inputs.iter().any(|name| self.quantized.contains(name));
        let makes_floats = node.outputs.iter().any(|name| facts.get(name).is_some_and(|fact| fact.dtype.is_float()));
        if reads_levels && !makes_floats && !node.is_any(&["Shape", "Size"]) {
            let floats = self.repeat(node, facts, b).unwrap_or_default();
            self.floats.extend(node.outputs.iter().cloned().zip(floats));
            self.quantized.extend(node.outputs.iter().filter(|name| !name.is_empty()).cloned());
        }
    }

    fn repeat(&self, node: &Node, facts: &Facts, b: &Builder) -> Option<Vec<String>> {
        let dtype = facts.get(node.output(0)?)?.dtype;
        if node.is("Cast") {
            let (from, to) = facts[&node.inputs[0]].dtype.integer_range().zip(dtype.integer_range())?;
            return (to.0 <= from.0 && from.1 <= to.1).then_some(vec![self.get(&node.inputs[0])?.clone()]);
        }
        let is_move = moves_elements(node) || node.is("Resize") && node.text("mode").is_none_or(|m| m == "nearest");
        let holds_levels = |index: usize| match node.op_type.as_str() {
            "Concat" | "Relu" | "Clip" | "Max" | "Min" => true,
            "Pad" => index == 0 || index == 2,
            "Where" => index > 0,
            _ => is_move && index == 0,
        };
        let as_float = |(index, name): (usize, &String)| match (self.quantized.contains(name), holds_levels(index)) {
            (true, true) => self.get(name).cloned(),
            (true, false) => None,
            (false, true) if !name.is_empty() => Some(b.cast(name, DType::Float32)),
            (false, _) => Some(name.clone()),
        };
        let inputs: Vec<String> = node.inputs.iter().enumerate().map(as_float).collect::<Option<_>>()?;
        let inputs: Vec<&str> = inputs.iter().map(String::as_str).collect();
        let outputs = if node.is("Split") { node.outputs.len() } else { 1 };
        Some(b.multi(&node.kind(), &inputs, &node.attributes, outputs))
    }
}
