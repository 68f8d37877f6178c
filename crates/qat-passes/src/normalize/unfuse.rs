//! Takes apart ONNX Runtime's FusedConv and FusedGemm, so that their layers are quantized like any
//! other. Its optimizer fuses them again when it loads the model.

use anyhow::Result;
use qat_graph::{Builder, DType, Graph, Node, Tensor};

use super::float_types::FloatTypes;
use crate::rewrite::{Check, Patch, rewrite};

/// Whether the node is a layer together with its activation function.
pub fn is_fused(node: &Node) -> bool {
    node.is_any(&["com.microsoft.FusedConv", "com.microsoft.FusedGemm"])
}

/// Returns a graph of opset `version` with a layer and an activation for each such node.
pub fn unfused(graph: &Graph, version: i64, types: &FloatTypes) -> Result<Graph> {
    rewrite(graph, Check::Impossible, |node, b| {
        let Some(y) = node.output(0).filter(|_| is_fused(node)) else {
            return Ok(None);
        };
        let product = b.fresh(&format!("{y}_linear"));
        let mut layer = Node {
            op_type: node.op_type.replace("Fused", ""),
            domain: String::new(),
            inputs: node.inputs.iter().take(3).cloned().collect(),
            outputs: vec![product.clone()],
            ..node.clone()
        };
        (layer.attributes).retain(|attribute| !attribute.name.starts_with("activation"));
        b.push(layer);
        let sum = b.add_bias(&product, node.input(3));
        let kind = node.text("activation").unwrap_or("Identity");
        let last = Node::new(kind, &[&sum], &[y]);
        Ok(Some(Patch::Replace(with_parameters(
            last,
            node,
            version,
            types.get(y),
            b,
        ))))
    })
}

/// Gives an activation the parameters that the `fused` node has for it.
fn with_parameters(
    mut activation: Node,
    fused: &Node,
    version: i64,
    dtype: DType,
    b: &Builder,
) -> Node {
    let is_clip = activation.is("Clip");
    let names: &[&str] = if is_clip {
        &["min", "max"]
    } else {
        &["alpha", "beta", "gamma"]
    };
    for (index, name) in names.iter().enumerate() {
        let listed = fused
            .floats("activation_params")
            .and_then(|all| all.get(index).copied());
        match listed.or(fused.float(&format!("activation_{name}"))) {
            Some(bound) if is_clip && version >= 11 => {
                activation.set_input(index + 1, &b.constant(Tensor::scalar(bound).cast(dtype)));
            }
            Some(value) => activation = activation.with(name, value),
            None => {}
        }
    }
    activation
}
