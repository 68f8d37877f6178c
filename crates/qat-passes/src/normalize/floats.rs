//! Makes every float inside the graph a float32. Inputs and outputs keep their types, behind a Cast.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use qat_graph::{DType, Graph, Names, Node};

use super::FloatTypes;
use crate::rewrite::with_nodes;

fn is_other_float(dtype: DType) -> bool {
    dtype.is_float() && dtype != DType::Float32
}

/// Refuses a QuantizeLinear that asks to divide in a coarser type than its scale has, as widening would change levels.
pub fn check_precision(graph: &Graph, types: &FloatTypes) -> Result<()> {
    for node in graph.nodes.iter().filter(|node| node.op_type == "QuantizeLinear") {
        let Some(precision) = node.int("precision").filter(|&code| code != 0).map(DType::from_onnx) else { continue };
        let scale = types.get(node.input(1).unwrap_or_default());
        ensure!(
            precision == scale || precision.bits() >= 32,
            "{} divides by a {scale} scale in {precision}, which is not supported; remove its attribute 'precision'",
            node.describe()
        );
    }
    Ok(())
}

/// Widens the constants, and the types that nodes ask for.
pub fn widen(source: &Graph) -> Graph {
    let mut graph = with_nodes(source, source.nodes.iter().cloned().map(widen_attributes).collect());
    for stored in graph.initializers.values_mut().filter(|stored| is_other_float(stored.tensor.dtype())) {
        stored.tensor = stored.tensor.cast(DType::Float32);
    }
    graph
}

/// Also returns the inner name of each input and output that got a Cast.
pub fn cast_at_interface(source: &Graph) -> (Graph, HashMap<String, String>) {
    let (mut graph, mut names, mut renamed) = (source.clone(), Names::of(source), HashMap::new());
    let cast = |from: &str, to: &str, dtype: DType| Node::new("Cast", &[from], &[to]).with("to", dtype.to_onnx());
    let is_input = |name: &str| source.inputs.iter().any(|info| info.name == name);
    for info in source.inputs.iter().chain(&source.outputs).filter(|info| source.constant(&info.name).is_none()) {
        let Some(dtype) = info.dtype.filter(|&dtype| is_other_float(dtype) && !renamed.contains_key(&info.name)) else {
            continue;
        };
        let inner = names.fresh(&format!("{}_float32", info.name));
        graph.rename(&info.name, &inner);
        match is_input(&info.name) {
            true => graph.nodes.insert(0, cast(&info.name, &inner, DType::Float32)),
            false => graph.nodes.push(cast(&inner, &info.name, dtype)),
        }
        renamed.insert(info.name.clone(), inner);
    }
    (Graph { inputs: source.inputs.clone(), outputs: source.outputs.clone(), ..graph }, renamed)
}

fn widen_attributes(mut node: Node) -> Node {
    for name in ["to", "output_dtype", "precision"] {
        if node.int(name).is_some_and(|number| is_other_float(DType::from_onnx(number))) {
            node = node.with(name, DType::Float32.to_onnx());
        }
    }
    match node.tensor("value").filter(|value| is_other_float(value.dtype())).map(|value| value.cast(DType::Float32)) {
        Some(value) => node.with("value", value),
        None => node,
    }
}

#[cfg(test)]
mod tests {
    use qat_graph::Facts;

    use super::*;
    use crate::testing::{graph, node, weights};

    #[test]
    fn a_float16_model_computes_in_float32_and_keeps_its_interface() {
        let mut source = graph(&[2], &[("w", weights(&[2]).cast(DType::Float16))], [node("y = Mul x w")]);
        (source.inputs[0].dtype, source.outputs[0].dtype) = (Some(DType::Float16), Some(DType::Float16));
        let facts = Facts::of(&cast_at_interface(&widen(&source)).0).unwrap();
        let types = ["x", "w", "y_float32", "y"].map(|name| facts[name].dtype);
        assert_eq!(types, [DType::Float16, DType::Float32, DType::Float32, DType::Float16]);
    }
}
