//! Finds the weights that were exported more than once.

use std::collections::{HashMap, HashSet};

use qat_graph::{Graph, Node, Tensor};

/// Smaller constants may be equal by chance, as gains and biases are before training.
const MIN_ELEMENTS: usize = 1024;

fn is_weight(tensor: &Tensor) -> bool {
    tensor.shape().len() > 1 && tensor.len() >= MIN_ELEMENTS
}

/// Makes equal weights of these graphs take their memory only once.
pub fn share_memory<'a>(graphs: impl Iterator<Item = &'a mut Graph>) {
    let mut known: Vec<Tensor> = Vec::new();
    let all = graphs.flat_map(|graph| graph.initializers.values_mut());
    for stored in all.filter(|stored| is_weight(&stored.tensor)) {
        match known.iter().find(|own| **own == stored.tensor) {
            Some(own) => stored.tensor = own.clone(),
            None => known.push(stored.tensor.clone()),
        }
    }
}

/// Keeps only the first of equal weights, so that all their readers get the same numbers.
pub fn merge_equal_weights(graph: &mut Graph) {
    let mut known: Vec<(&String, &Tensor)> = Vec::new();
    let mut first_names = HashMap::new();
    for (name, stored) in graph
        .initializers
        .iter()
        .filter(|(_, own)| is_weight(&own.tensor))
    {
        match known.iter().find(|(_, own)| **own == stored.tensor) {
            Some((first, _)) => drop(first_names.insert(name.clone(), String::clone(first))),
            None => known.push((name, &stored.tensor)),
        }
    }
    graph
        .initializers
        .retain(|name, _| !first_names.contains_key(name));
    graph.rename_values(&|name| first_names.get(name).cloned());
}

/// Replaces each weight that is the transpose of a lookup's table by a Transpose of that table.
/// Exporters fold that node away in a model whose output layer is tied to its embeddings.
pub fn tie_tables(graph: &mut Graph) {
    let nodes = graph.with_nested().into_iter().flat_map(|own| &own.nodes);
    let lookups = nodes.filter(|node| node.is("Gather"));
    let tables: HashSet<String> = lookups
        .filter_map(|node| node.inputs.first().cloned())
        .collect();
    let matrices = || {
        let all = graph
            .initializers
            .iter()
            .map(|(name, stored)| (name, &stored.tensor));
        all.filter(|(_, tensor)| is_weight(tensor) && tensor.shape().len() == 2)
    };
    let mut transposes = Vec::new();
    for (name, weight) in matrices().filter(|(name, _)| !tables.contains(*name)) {
        let is_source = |(name, table): &(&String, &Tensor)| {
            tables.contains(*name)
                && table.shape().iter().rev().eq(weight.shape())
                && table.transposed() == *weight
        };
        if let Some((table, _)) = matrices().find(is_source) {
            let mut node = Node::new("Transpose", &[table], &[name]).with("perm", vec![1_i64, 0]);
            node.name = format!("{name}_Transpose");
            transposes.push(node);
        }
    }
    for node in &transposes {
        graph.initializers.shift_remove(&node.outputs[0]);
    }
    graph.nodes.splice(0..0, transposes);
}
