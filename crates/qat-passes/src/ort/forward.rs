//! Recovers the model with its loss from a training graph that ONNX Runtime has written.

use anyhow::{Context, Result};
use qat_graph::{Builder, DType, Model, Node};

use super::{GRADIENT_BUFFER, GRADIENT_FLAG, RESET};

/// Returns the eval graph that a training graph implies, with the standard operators that
/// ONNX Runtime had replaced.
pub fn forward_part(training: &Model) -> Result<Model> {
    let mut model = training.clone();
    let graph = &mut model.graph;
    (graph.outputs).retain(|info| !info.name.ends_with(GRADIENT_FLAG));
    (graph.inputs).retain(|info| !info.name.ends_with(GRADIENT_BUFFER) && info.name != RESET);
    graph.prune();
    let b = Builder::beside(graph);
    for node in std::mem::take(&mut graph.nodes) {
        let standard = standard_form(&node, &b).with_context(|| node.describe())?;
        b.push(standard.unwrap_or(node));
    }
    graph.nodes = b.take_nodes();
    graph.value_infos.clear();
    Ok(model)
}

/// Returns the standard node that gives the first result of one of ONNX Runtime's training nodes.
fn standard_form(node: &Node, b: &Builder) -> Result<Option<Node>> {
    let output = node.output(0).unwrap_or_default();
    let renamed = |op_type: &str| Node {
        inputs: node.inputs.clone(),
        attributes: node.attributes.clone(),
        ..Node::new(op_type, &[], &[output])
    };
    Ok(Some(match node.op_type.as_str() {
        "FakeQuant" => {
            let input = |index| node.input(index).context("it lacks an input");
            let is_signed = node.int("quant_min").is_some_and(|lowest| lowest < 0);
            let dtype = if is_signed { DType::Int8 } else { DType::UInt8 };
            let zero_point = b.cast(input(2)?, dtype);
            let levels = b.op("QuantizeLinear", &[input(0)?, input(1)?, &zero_point]);
            Node::new(
                "DequantizeLinear",
                &[&levels, input(1)?, &zero_point],
                &[output],
            )
        }
        "BatchNormInternal" => {
            let mut norm = renamed("BatchNormalization");
            norm.remove_attribute("training_mode");
            norm
        }
        "ConcatTraining" => renamed("Concat"),
        // These gained outputs for their gradients.
        "Dropout" | "LayerNormalization" | "MaxPool" => renamed(&node.op_type),
        _ => return Ok(None),
    }))
}
