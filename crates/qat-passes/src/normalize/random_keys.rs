//! Gives each random operator the key from which it [draws](qat_graph::operators::random).

use qat_graph::operators::random::{FINGERPRINT, MODULUS, key_input};
use qat_graph::{Builder, DType, Graph, Node};

/// Adds the keys to a sorted graph and to its subgraphs.
pub fn add(graph: &mut Graph) {
    if !graph.nodes.iter().any(draws) {
        return;
    }
    let b = Builder::beside(graph);
    b.enter("random");
    let numbers = graph.inputs.iter().filter(|info| {
        let dtype = info.dtype;
        dtype.is_some_and(|dtype| dtype.is_float() || dtype.is_integer() || dtype == DType::Bool)
    });
    let names: Vec<&str> = numbers.map(|info| info.name.as_str()).collect();
    let batch = b.op(FINGERPRINT, &names);
    let first = b.take_nodes();
    add_from(graph, &[&batch], &b);
    graph.nodes.splice(0..0, first);
}

/// Whether the node, or one inside it, draws random numbers.
fn draws(node: &Node) -> bool {
    key_input(node).is_some() || node.subgraphs().flat_map(|inner| &inner.nodes).any(draws)
}

/// Adds keys that change with the values `sources`.
fn add_from(graph: &mut Graph, sources: &[&str], b: &Builder) {
    for mut node in std::mem::take(&mut graph.nodes) {
        let is_loop = node.is("Loop");
        for inner in node.subgraphs_mut() {
            let iteration = inner.inputs.first().filter(|_| is_loop);
            let iteration = iteration.map(|info| info.name.clone());
            let sources: Vec<&str> = sources
                .iter()
                .copied()
                .chain(iteration.as_deref())
                .collect();
            add_from(inner, &sources, b);
        }
        if let Some(position) = key_input(&node) {
            let key = b.op_with(FINGERPRINT, sources, &[("salt", salt(&node).into())]);
            node.set_input(position, &key);
            graph.nodes.extend(b.take_nodes());
        }
        graph.nodes.push(node);
    }
}

/// Hashes a node's seed, and the name of its output, which quantizing keeps.
fn salt(node: &Node) -> i64 {
    let seed = node.float("seed").unwrap_or(0.0).to_le_bytes();
    let bytes = node.output(0).unwrap_or_default().bytes().chain(seed);
    bytes.fold(0, |hash, byte| {
        (hash * 16_777_619 + i64::from(byte)) % MODULUS
    })
}
