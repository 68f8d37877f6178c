//! Wraps a graph as a model that stock onnxruntime runs: each of our operators gets a body in
//! standard ones.

use anyhow::{Context, Result};
use indexmap::IndexMap;
use qat_graph::{
    Builder, DOMAIN, DType, Function, Graph, Model, Node, OPSET, ValueInfo, operators,
};

/// The first IR version with function overloads.
const IR_VERSION: i64 = 10;

/// Returns a model with this graph, and with a function for each of our operators in it.
///
/// A body cannot compute attributes, so there is one overload for each set of them.
pub fn portable_model(graph: &Graph) -> Result<Model> {
    let mut graph = graph.clone();
    let mut functions = IndexMap::new();
    name_overloads(&mut graph, &mut functions)?;
    Ok(Model {
        ir_version: IR_VERSION,
        opsets: vec![(String::new(), OPSET), (DOMAIN.into(), 1)],
        producer: "qat".into(),
        graph,
        functions: functions.into_values().collect(),
        ..Model::default()
    })
}

/// Gives each node of our operators its overload, also in subgraphs, and collects those functions.
fn name_overloads(graph: &mut Graph, functions: &mut IndexMap<String, Function>) -> Result<()> {
    for node in &mut graph.nodes {
        for subgraph in node.subgraphs_mut() {
            name_overloads(subgraph, functions)?;
        }
        if node.domain != DOMAIN {
            continue;
        }
        let form = format!(
            "{} {} {} {:?}",
            node.op_type,
            node.inputs.len(),
            node.outputs.len(),
            node.attributes
        );
        if !functions.contains_key(&form) {
            let function = write_function(node, format!("v{}", functions.len()))
                .with_context(|| node.describe())?;
            functions.insert(form.clone(), function);
        }
        node.overload.clone_from(&functions[&form].overload);
    }
    Ok(())
}

/// Writes the function that a node of one of our operators calls.
fn write_function(call: &Node, overload: String) -> Result<Function> {
    let body = operators::check(call)?
        .body
        .context("it has no body in standard operators")?;
    let numbered = |stem: &str, count: usize| {
        (0..count)
            .map(|index| format!("{stem}_{index}"))
            .collect::<Vec<_>>()
    };
    let node = Node {
        inputs: numbered("input", call.inputs.len()),
        outputs: numbered("output", call.outputs.len()),
        ..call.clone()
    };
    let builder = Builder::default();
    for (name, result) in node.outputs.iter().zip(body(&node, &builder)?) {
        builder.define(name, &result);
    }
    let outputs = node
        .outputs
        .iter()
        .map(|name| ValueInfo::new(name, DType::Float32, []));
    let mut graph = Graph {
        nodes: builder.take_nodes(),
        outputs: outputs.collect(),
        ..Graph::default()
    };
    graph.prune();
    Ok(Function {
        name: node.op_type,
        domain: node.domain,
        overload,
        inputs: node.inputs,
        outputs: node.outputs,
        attributes: node
            .attributes
            .into_iter()
            .map(|attribute| attribute.name)
            .collect(),
        nodes: graph.nodes,
        opsets: vec![(String::new(), OPSET)],
        ..Function::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{graph, node};

    #[test]
    fn each_of_our_operators_has_a_body() {
        let ours = || {
            operators::all().filter(|operator| {
                operator.kind.starts_with("qat.")
                    && !operators::region::is_marker(&Node::new(operator.kind, &[], &[]))
            })
        };
        assert!(
            ours().count() > 10
                && ours().all(|operator| operator.body.is_some() || operator.is_composite())
        );
    }

    #[test]
    fn nodes_share_a_function_when_their_attributes_agree() {
        let fake_quant = |text, dtype: i32| node(text).with("dtype", dtype);
        let nodes = [
            fake_quant("a = qat.FakeQuant x s z", 2),
            fake_quant("b = qat.FakeQuant a s z", 3),
            fake_quant("y = qat.FakeQuant b s z", 2),
        ];
        let model = portable_model(&graph(&[2], &[], nodes)).unwrap();
        assert_eq!(
            model
                .graph
                .nodes
                .iter()
                .map(|node| node.overload.as_str())
                .collect::<Vec<_>>(),
            ["v0", "v1", "v0"]
        );
        assert!(
            model
                .functions
                .iter()
                .flat_map(|function| &function.nodes)
                .all(|node| node.domain.is_empty())
        );
    }
}
