//! From a user's model to the working graph: sorted, at one opset, in float32, with its constants as initializers.

mod constants;
mod floats;
mod opset;
mod support;

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};
use qat_graph::{Graph, Model, Node, Opaque};

pub use support::Unsupported;

/// The opsets that a model may have.
pub const OPSETS: std::ops::RangeInclusive<i64> = 10..=29;

pub struct Normalized {
    pub graph: Graph,
    /// The initializers that were `Constant` nodes.
    pub hoisted: HashSet<String>,
}

/// Fails with [`Unsupported`] if the model has operators or attributes that we lack.
pub fn normalize(model: &Model) -> Result<Normalized> {
    let version = model.opset().context("the model imports no standard operators")?;
    let (oldest, newest) = (OPSETS.start(), OPSETS.end());
    ensure!(
        OPSETS.contains(&version),
        "the model has opset {version}, and {oldest} to {newest} are supported; convert it with onnx.version_converter"
    );
    let mut graph = crate::rewrite::with_nodes(&model.graph, model.graph.nodes.iter().map(plain_node).collect());
    ensure!(!graph.outputs.is_empty(), "the model has no outputs");
    graph.sort()?;
    let (mut graph, hoisted) = constants::hoist(&graph);
    graph.prune();
    let graph = opset::raise(&graph, version)?;
    support::check(&graph)?;
    Ok(Normalized { graph: floats::widen(&graph)?, hoisted })
}

/// Drops what does not affect results, and the other spellings of standard operators.
fn plain_node(node: &Node) -> Node {
    let mut node = Node { rest: Opaque::default(), ..node.clone() };
    if node.domain == "ai.onnx" || node.is_any(&["com.microsoft.QuantizeLinear", "com.microsoft.DequantizeLinear"]) {
        node.domain.clear();
    }
    for names in [&mut node.inputs, &mut node.outputs] {
        while names.pop_if(|name| name.is_empty()).is_some() {}
    }
    node
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{graph, model, node};

    #[test]
    fn opsets_out_of_range_are_refused() {
        let error = normalize(&model(graph(&[2], &[], [node("y = Relu x")]), 9)).err().unwrap();
        assert!(error.to_string().contains("opset 9, and 10 to 29 are supported"));
    }
}
