//! Reads and replaces the constants of a user's graph, be they initializers or `Constant` nodes.

use std::collections::HashMap;

use qat_graph::{AttributeValue, Graph, Tensor};

/// Returns the constants that a name identifies: those of the graph and of its branches, unless two
/// places define the name. What both branches of an If hold alike is one constant.
pub fn writable_constants(graph: &Graph) -> HashMap<String, Tensor> {
    let mut found = HashMap::new();
    collect(graph, None, &mut found);
    found
        .into_iter()
        .filter_map(|(name, value)| Some((name.to_owned(), value?)))
        .collect()
}

/// Records each name that a graph or its subgraphs define: with its value if it is a constant that
/// is defined once, and else with `None`. `sibling` is the branch before this one in the same node.
fn collect<'a>(
    graph: &'a Graph,
    sibling: Option<&Graph>,
    found: &mut HashMap<&'a str, Option<Tensor>>,
) {
    let mut record = |name: &'a str, value: Option<Tensor>| {
        found
            .entry(name)
            .and_modify(|earlier| *earlier = None)
            .or_insert(value);
    };
    for (name, stored) in &graph.initializers {
        let is_in_sibling = sibling.and_then(|other| other.constant(name)) == Some(&stored.tensor);
        if !is_in_sibling {
            record(name, Some(stored.tensor.clone()));
        }
    }
    for node in &graph.nodes {
        for name in &node.outputs {
            record(name, node.constant_value());
        }
    }
    for node in &graph.nodes {
        let mut earlier = None;
        for branch in node.subgraphs() {
            collect(branch, earlier, found);
            earlier = Some(branch);
        }
    }
}

/// Gives these constants new values, wherever the graph or its subgraphs hold them.
pub fn replace_constants(graph: &mut Graph, values: &HashMap<String, Tensor>) {
    for (name, stored) in &mut graph.initializers {
        if let Some(value) = values.get(name) {
            stored.tensor = value.clone();
        }
    }
    for node in &mut graph.nodes {
        for branch in node.subgraphs_mut() {
            replace_constants(branch, values);
        }
        let Some(value) = node.output(0).and_then(|name| values.get(name).cloned()) else {
            continue;
        };
        match &mut node.attributes[0].value {
            AttributeValue::Tensor(stored) => stored.tensor = value,
            AttributeValue::Float(number) => *number = value.to_f32()[0],
            AttributeValue::Floats(numbers) => *numbers = value.into_f32(),
            _ => {}
        }
    }
}
