//! The form in which a weight stays packed: a `qat.DequantizePacked` before each reader.

use std::collections::HashMap;

use indexmap::IndexMap;
use qat_graph::operators::packed::{DEQUANTIZE_PACKED, dequantize_node, packing};
use qat_graph::{Graph, Model, Names, Node, Packing, Tensor, UseDef};

use super::MATMUL_NBITS;
use super::readers::{Readers, product, transposed};
use super::weight::PackedWeight;
use crate::constants::replace_constants;
use crate::float_model::PREFIX;

/// The constants of a weight that stays packed, by their names in a normalized graph.
#[derive(Clone, Debug)]
pub struct FrozenWeight {
    /// How its levels are packed.
    pub packing: Packing,
    /// The words, which have the name of the source's levels.
    pub levels: String,
    /// The scales, which have the name and the order of the source's.
    pub scales: String,
    /// The zero points, unless all lie in the middle.
    pub zero_points: Option<String>,
}

/// Returns the model with standard operators that read its packed weights through
/// `qat.DequantizePacked`, or `None` if it has no such weights.
pub fn freeze(source: &Model) -> Option<Model> {
    let readers = Readers::of(source);
    if readers.weights.is_empty() {
        return None;
    }
    let mut model = source.clone();
    let mut names = Names::of(&source.graph);
    let mut constants = HashMap::new();
    let mut inputs = HashMap::new();
    for (levels, weight) in &readers.weights {
        let shape = [weight.layout.columns, weight.layout.blocks()];
        let scales = &weight.scales;
        constants.insert(levels.clone(), words(weight));
        constants.insert(scales.name.clone(), scales.tensor.reshaped(&shape));
        let mut own = vec![levels.clone(), scales.name.clone()];
        if let Some(zero_points) = weight.unsigned_zero_points() {
            let name = names.fresh(&format!("{levels}_zero_points"));
            let zero_points = Tensor::from_f32(&shape, zero_points);
            model.graph.set_constant(&name, zero_points);
            own.push(name);
        }
        inputs.insert(levels, own);
    }
    readers.replace(&mut model.graph, &mut names, |node, weight, names| {
        let inputs = &inputs[&weight.levels.name];
        if node.is(MATMUL_NBITS) {
            multiplication(node, inputs, weight.layout.packing(), names)
        } else {
            lookup(node, inputs, weight.layout.packing(), names)
        }
    });
    replace_constants(&mut model.graph, &constants);
    Some(model)
}

/// Returns the levels with a row of words for each column.
fn words(weight: &PackedWeight) -> Tensor {
    let columns = weight.layout.columns;
    let row_length = weight.layout.packing().words();
    let bytes = weight.unsigned_bytes();
    let mut words = vec![0_i64; columns * row_length];
    let stored_rows = bytes.chunks(bytes.len() / columns);
    for (row, stored) in words.chunks_mut(row_length).zip(stored_rows) {
        for (word, stored) in row.iter_mut().zip(stored.chunks(8)) {
            let mut whole = [0; 8];
            whole[..stored.len()].copy_from_slice(stored);
            *word = i64::from_le_bytes(whole);
        }
    }
    Tensor::from_i64(&[columns, row_length], words)
}

/// Returns the nodes that compute a MatMulNBits.
fn multiplication(
    node: &Node,
    inputs: &[String],
    packing: Packing,
    names: &mut Names,
) -> Vec<Node> {
    let inputs: Vec<&str> = inputs.iter().map(String::as_str).collect();
    let rows = names.fresh(&format!("{}_dequantized", inputs[0]));
    let (transpose, matrix) = transposed(&rows, names);
    let mut nodes = vec![dequantize_node(&inputs, &rows, packing), transpose];
    nodes.extend(product(node, &matrix, names));
    nodes
}

/// Returns the nodes that compute a GatherBlockQuantized. They unpack only the rows that are used.
fn lookup(node: &Node, inputs: &[String], packing: Packing, names: &mut Names) -> Vec<Node> {
    let indices = &node.inputs[1];
    let gather = |table: &String| {
        let rows = names.fresh(&format!("{table}_rows"));
        Node::new("Gather", &[table, indices], &[&rows])
    };
    let mut nodes: Vec<Node> = inputs.iter().map(gather).collect();
    let rows: Vec<&str> = nodes.iter().map(|node| node.outputs[0].as_str()).collect();
    nodes.push(dequantize_node(&rows, &node.outputs[0], packing));
    nodes
}

/// Lists the weights that stay packed in a normalized graph, or in one that was built from it. Those
/// of a teacher are left out.
pub fn frozen_weights(graph: &Graph) -> Vec<FrozenWeight> {
    let use_def = UseDef::new(graph);
    let mut found = IndexMap::new();
    for node in graph.nodes.iter().filter(|node| node.is(DEQUANTIZE_PACKED)) {
        let stored = |index: usize| {
            let (origin, _) = use_def.trace_back(node.input(index)?, |node| node.is("Gather"));
            use_def
                .producer(origin)
                .is_none()
                .then(|| origin.to_owned())
        };
        if let (Ok(packing), Some(levels), Some(scales)) = (packing(node), stored(0), stored(1))
            && !levels.starts_with(PREFIX)
        {
            let weight = FrozenWeight {
                packing,
                levels: levels.clone(),
                scales,
                zero_points: stored(2),
            };
            found.entry(levels).or_insert(weight);
        }
    }
    found.into_values().collect()
}
