//! Repeats on floats what a model does to quantized integers, so that a gradient can cross it.

use std::collections::{HashMap, HashSet};

use qat_graph::operators::moves_elements;
use qat_graph::{Builder, DType, Facts, Node};

/// Tracks the integers that come from a QuantizeLinear, and their twins in floats.
#[derive(Default)]
pub struct FloatLevels {
    /// The integers that come from a QuantizeLinear.
    quantized: HashSet<String>,
    /// For those that have only been selected from since, the same values as floats.
    floats: HashMap<String, String>,
}

impl FloatLevels {
    /// Notes the output of a QuantizeLinear, and the same levels as floats.
    pub fn start(&mut self, integers: &str, floats: String) {
        self.quantized.insert(integers.into());
        self.floats.insert(integers.into(), floats);
    }

    /// Returns the name of the floats that equal these integers, if there are any.
    pub fn get(&self, integers: &str) -> Option<&String> {
        self.floats.get(integers)
    }

    /// Whether the value was computed from quantized integers in a way that has no gradient.
    pub fn is_lost(&self, integers: &str) -> bool {
        self.quantized.contains(integers) && !self.floats.contains_key(integers)
    }

    /// Follows the levels through a node that is no quantizer, and repeats it on floats if it can.
    pub fn follow(&mut self, node: &Node, facts: &Facts, b: &Builder) {
        let reads_levels = node.inputs.iter().any(|name| self.quantized.contains(name));
        let makes_floats = node
            .outputs
            .iter()
            .any(|name| facts.get(name).is_some_and(|fact| fact.dtype.is_float()));
        if !reads_levels || makes_floats || node.is_any(&["Shape", "Size"]) {
            return;
        }
        if let Some(floats) = self.repeat(node, facts, b) {
            self.floats.extend(node.outputs.iter().cloned().zip(floats));
        }
        self.quantized
            .extend(node.outputs.iter().filter(|name| !name.is_empty()).cloned());
    }

    /// Writes the node again with floats for levels, and returns its outputs. Returns `None` if the
    /// node does more than select among the levels.
    fn repeat(&self, node: &Node, facts: &Facts, b: &Builder) -> Option<Vec<String>> {
        let output_type = facts.get(node.output(0)?)?.dtype;
        if node.is("Cast") {
            let (input_min, input_max) = facts[&node.inputs[0]].dtype.integer_range()?;
            let (output_min, output_max) = output_type.integer_range()?;
            let floats = self.get(&node.inputs[0])?;
            let keeps_levels = output_min <= input_min && input_max <= output_max;
            return keeps_levels.then(|| vec![floats.clone()]);
        }
        let mut inputs = Vec::new();
        for (index, name) in node.inputs.iter().enumerate() {
            let input = match (self.quantized.contains(name), selects_from(node, index)) {
                (true, true) => self.get(name)?.clone(),
                (true, false) => return None,
                (false, true) if !name.is_empty() => b.cast(name, DType::Float32),
                (false, _) => name.clone(),
            };
            inputs.push(input);
        }
        let inputs: Vec<&str> = inputs.iter().map(String::as_str).collect();
        let output_count = if node.is("Split") {
            node.outputs.len()
        } else {
            1
        };
        Some(b.multi(&node.kind(), &inputs, &node.attributes, output_count))
    }
}

/// Whether the elements of this input can appear unchanged in the output of a node that only
/// selects elements.
fn selects_from(node: &Node, index: usize) -> bool {
    match node.op_type.as_str() {
        "Concat" | "Relu" | "Clip" | "Max" | "Min" => true,
        "Pad" => index == 0 || index == 2,
        "Where" => index > 0,
        _ => {
            let takes_nearest =
                node.is("Resize") && node.text("mode").is_none_or(|mode| mode == "nearest");
            index == 0 && (moves_elements(node) || takes_nearest)
        }
    }
}
