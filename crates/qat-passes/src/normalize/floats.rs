//! Makes every float inside the graph a float32. Inputs and outputs keep their types, behind a
//! Cast.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use qat_graph::{DType, Graph, Names, Node};

use super::float_types::FloatTypes;
use crate::rewrite::with_nodes;

/// Whether this is a float type other than float32.
fn is_other_float(dtype: DType) -> bool {
    dtype.is_float() && dtype != DType::Float32
}

/// Refuses a QuantizeLinear that asks to divide in a coarser type than its scale has, as widening
/// would change its levels.
pub fn check_precision(graph: &Graph, types: &FloatTypes) -> Result<()> {
    for node in graph
        .nodes
        .iter()
        .filter(|node| node.op_type == "QuantizeLinear")
    {
        let Some(precision) = node
            .int("precision")
            .filter(|&code| code != 0)
            .map(DType::from_onnx)
        else {
            continue;
        };
        let scale = types.get(node.input(1).unwrap_or_default());
        ensure!(
            precision == scale || precision.bits() >= 32,
            "{} divides by a {scale} scale in {precision}, which is not supported; \
             remove its attribute 'precision'",
            node.describe()
        );
    }
    Ok(())
}

/// Makes float32 of the float constants, and of the float types that nodes ask for.
pub fn widen(source: &Graph) -> Graph {
    let mut graph = with_nodes(
        source,
        source.nodes.iter().cloned().map(widen_attributes).collect(),
    );
    for stored in graph
        .initializers
        .values_mut()
        .filter(|stored| is_other_float(stored.tensor.dtype()))
    {
        stored.tensor = stored.tensor.cast(DType::Float32);
    }
    graph
}

fn widen_attributes(mut node: Node) -> Node {
    // Its shape rule must see the types, to refuse those whose bits are gone.
    if node.is("BitCast") {
        return node;
    }
    for name in [
        "to",
        "dtype",
        "output_datatype",
        "output_dtype",
        "precision",
    ] {
        if node
            .int(name)
            .is_some_and(|code| is_other_float(DType::from_onnx(code)))
        {
            node = node.with(name, DType::Float32.to_onnx());
        }
    }
    if let Some(value) = node
        .tensor("value")
        .filter(|value| is_other_float(value.dtype()))
    {
        let widened = value.cast(DType::Float32);
        node = node.with("value", widened);
    }
    node
}

/// Puts a Cast after each input and before each output of another float type. Returns the new
/// graph, and for each of those the name of its float32 counterpart.
pub fn cast_at_interface(source: &Graph) -> (Graph, HashMap<String, String>) {
    let cast = |from: &str, to: &str, dtype: DType| {
        Node::new("Cast", &[from], &[to]).with("to", dtype.to_onnx())
    };
    let mut graph = source.clone();
    let mut names = Names::of(source);
    let mut inner_names = HashMap::new();
    for info in source.inputs.iter().chain(&source.outputs) {
        let outer = &info.name;
        let Some(dtype) = info.dtype.filter(|&dtype| is_other_float(dtype)) else {
            continue;
        };
        if source.constant(outer).is_some() || inner_names.contains_key(outer) {
            continue;
        }
        let inner = names.fresh(&format!("{outer}_float32"));
        graph.rename(outer, &inner);
        if source.inputs.iter().any(|input| input.name == *outer) {
            graph.nodes.insert(0, cast(outer, &inner, DType::Float32));
        } else {
            graph.nodes.push(cast(&inner, outer, dtype));
        }
        inner_names.insert(outer.clone(), inner);
    }
    // Renaming has changed these too.
    graph.inputs.clone_from(&source.inputs);
    graph.outputs.clone_from(&source.outputs);
    (graph, inner_names)
}

#[cfg(test)]
mod tests {
    use qat_graph::Facts;

    use super::*;
    use crate::testing::{graph, node, weights};

    #[test]
    fn a_float16_model_computes_in_float32_and_keeps_its_interface() {
        let mut source = graph(
            &[2],
            &[("w", weights(&[2]).cast(DType::Float16))],
            [node("y = Mul x w")],
        );
        source.inputs[0].dtype = Some(DType::Float16);
        source.outputs[0].dtype = Some(DType::Float16);
        let facts = Facts::of(&cast_at_interface(&widen(&source)).0).unwrap();
        let types = ["x", "w", "y_float32", "y"].map(|name| facts[name].dtype);
        assert_eq!(
            types,
            [
                DType::Float16,
                DType::Float32,
                DType::Float32,
                DType::Float16
            ]
        );
    }
}
