//! Works out which float type each value has in the user's model.
//!
//! It needs no shape rules, so it also takes graphs with operators that we cannot run.

use std::collections::HashMap;

use qat_graph::{DType, Graph, Node};

/// The operators that read floats and give none.
const LEAVE_FLOATS: [&str; 15] = [
    "Shape",
    "Size",
    "ArgMax",
    "ArgMin",
    "NonZero",
    "NonMaxSuppression",
    "Equal",
    "Less",
    "LessOrEqual",
    "Greater",
    "GreaterOrEqual",
    "IsNaN",
    "IsInf",
    "QuantizeLinear",
    "DynamicQuantizeLinear",
];

/// The float type of each value of a graph and of its subgraphs.
pub struct FloatTypes(HashMap<String, DType>);

impl FloatTypes {
    /// Follows the declared types through a sorted graph.
    pub fn of(graph: &Graph) -> Self {
        let mut types = Self(HashMap::new());
        types.add(graph);
        types
    }

    /// Returns the type of a float value. One whose type nothing shows counts as float32.
    pub fn get(&self, name: &str) -> DType {
        self.0.get(name).copied().unwrap_or(DType::Float32)
    }

    /// Records the types of the values in a graph and its subgraphs.
    fn add(&mut self, graph: &Graph) {
        let declared = graph
            .inputs
            .iter()
            .filter_map(|info| Some((&info.name, info.dtype?)));
        let stored = graph
            .initializers
            .iter()
            .map(|(name, stored)| (name, stored.tensor.dtype()));
        let floats = declared.chain(stored).filter(|(_, dtype)| dtype.is_float());
        self.0
            .extend(floats.map(|(name, dtype)| (name.clone(), dtype)));
        for node in &graph.nodes {
            for inner in node.subgraphs() {
                self.add(inner);
            }
            for (index, name) in node.outputs.iter().enumerate() {
                if let Some(dtype) = self
                    .output_type(node, index)
                    .filter(|dtype| dtype.is_float())
                {
                    self.0.insert(name.clone(), dtype);
                }
            }
        }
    }

    /// Returns the type that a node states for an output, or else that of its first float input.
    fn output_type(&self, node: &Node, index: usize) -> Option<DType> {
        let known = |name: &String| self.0.get(name).copied();
        if let Some(inner) = node.subgraphs().next() {
            // A Loop's body gives its condition first.
            let output = inner.outputs.get(index + usize::from(node.is("Loop")))?;
            return known(&output.name);
        }
        if node.is_any(&LEAVE_FLOATS) || (index > 0 && node.is_any(&["TopK", "MaxPool", "Dropout"]))
        {
            return None;
        }
        let asked = ["to", "dtype", "output_datatype", "output_dtype"]
            .iter()
            .find_map(|name| node.int(name).filter(|&code| code != 0));
        let stated = asked
            .map(DType::from_onnx)
            .or(node.tensor("value").map(|value| value.dtype()));
        // CastLike gives the type of its second input.
        let first_input = usize::from(node.is("CastLike"));
        stated.or_else(|| node.inputs.iter().skip(first_input).find_map(known))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{graph, node};

    #[test]
    fn a_type_passes_through_arithmetic_but_not_through_a_comparison() {
        let half = node("half = Cast x").with("to", DType::Float16.to_onnx());
        let nodes = [
            half,
            node("sum = Add half half"),
            node("less = Less sum half"),
            node("y = Where less x x"),
        ];
        let types = FloatTypes::of(&graph(&[2], &[], nodes));
        assert_eq!(
            [types.get("sum"), types.get("y")],
            [DType::Float16, DType::Float32]
        );
    }
}
