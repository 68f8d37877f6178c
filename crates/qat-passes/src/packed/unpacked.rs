//! The form in which a weight's levels can train: a DequantizeLinear before each reader.
//!
//! That operator needs positive scales. A block with a negative one is mirrored, levels and zero
//! point alike, and is mirrored back when it is packed again.

use std::collections::HashMap;

use qat_graph::{DType, Model, Names, Node, Tensor};

use super::MATMUL_NBITS;
use super::readers::{Readers, product, replace_nodes, transposed};
use super::weight::PackedWeight;
use crate::constants::{replace_constants, writable_constants};

/// What stands for a scale of 0. It is about the least that float16 holds.
const MIN_SCALE: f64 = 1e-7;

/// A model in QDQ form, and the way back. Its weights, scales and zero points keep their names.
pub struct Unpacked {
    /// The model, with standard operators for each reader of an unpacked weight.
    pub model: Model,
    /// The weights as they were before unpacking.
    weights: Vec<PackedWeight>,
    /// By the name of each node that was added, the source's node if it takes that place again.
    added_nodes: HashMap<String, Option<Node>>,
    /// The zero points that were added.
    added_constants: Vec<String>,
}

/// Spells out the packed weights for which `is_wanted` holds, or returns `None` if there are none.
/// One whose zero points are no levels stays packed.
pub fn unpack(source: &Model, is_wanted: impl Fn(&PackedWeight) -> bool) -> Option<Unpacked> {
    let mut readers = Readers::of(source);
    readers
        .weights
        .retain(|_, weight| is_wanted(weight) && has_whole_zero_points(weight));
    if readers.weights.is_empty() {
        return None;
    }
    let mut model = source.clone();
    let mut names = Names::of(&source.graph);
    let mut constants = HashMap::new();
    let mut added_constants = Vec::new();
    let mut inputs = HashMap::new();
    for (name, weight) in &readers.weights {
        let (levels, zero_points) = levels_and_zero_points(weight);
        constants.insert(name.clone(), levels);
        constants.insert(weight.scales.name.clone(), positive_scales(weight));
        let mut own = vec![name.clone(), weight.scales.name.clone()];
        match (zero_points, &weight.zero_points) {
            (None, _) => {}
            (Some(zero_points), Some(stored)) => {
                constants.insert(stored.name.clone(), zero_points);
                own.push(stored.name.clone());
            }
            (Some(zero_points), None) => {
                let added = names.fresh(&format!("{name}_zero_points"));
                model.graph.set_constant(&added, zero_points);
                own.push(added.clone());
                added_constants.push(added);
            }
        }
        inputs.insert(name, own);
    }
    let replaced = readers.replace(&mut model.graph, &mut names, |node, weight, names| {
        spelled_out(node, &inputs[&weight.levels.name], weight, names)
    });
    replace_constants(&mut model.graph, &constants);

    let mut added_nodes = HashMap::new();
    for (node, mut new_names) in replaced {
        added_nodes.extend(new_names.pop().map(|last| (last, Some(node))));
        added_nodes.extend(new_names.into_iter().map(|name| (name, None)));
    }
    Some(Unpacked {
        model,
        weights: readers.weights.into_values().collect(),
        added_nodes,
        added_constants,
    })
}

impl Unpacked {
    /// Gives an export of the unpacked model its own nodes again, and packs the new numbers.
    pub fn repack(&self, mut model: Model) -> Model {
        let trained = writable_constants(&model.graph);
        replace_nodes(&mut model.graph, &mut |node| {
            let original = self.added_nodes.get(&node.name)?;
            Some(original.iter().cloned().collect())
        });
        let mut constants = HashMap::new();
        for weight in &self.weights {
            let levels = &weight.levels.name;
            let scales = &weight.scales.name;
            constants.insert(levels.clone(), packed_levels(weight, &trained[levels]));
            constants.insert(scales.clone(), signed_scales(weight, &trained[scales]));
            if let Some(stored) = &weight.zero_points {
                constants.insert(stored.name.clone(), stored.tensor.clone());
            }
        }
        replace_constants(&mut model.graph, &constants);
        let initializers = &mut model.graph.initializers;
        initializers.retain(|name, _| !self.added_constants.contains(name));
        model
    }
}

fn has_whole_zero_points(weight: &PackedWeight) -> bool {
    let top = top_level(weight) as f32;
    let mut zero_points = weight.unsigned_zero_points().into_iter().flatten();
    zero_points.all(|level| level.fract() == 0.0 && (0.0..=top).contains(&level))
}

fn top_level(weight: &PackedWeight) -> i64 {
    (1 << weight.layout.bits) - 1
}

/// Returns the levels and any zero points as DequantizeLinear takes them.
fn levels_and_zero_points(weight: &PackedWeight) -> (Tensor, Option<Tensor>) {
    let layout = &weight.layout;
    let stored = weight.unsigned_zero_points();
    let scales = weight.scales.tensor.to_f32();
    let has_zero_points = stored.is_some() || scales.iter().any(|scale| *scale < 0.0);
    let dtype = layout.level_type(has_zero_points);
    let levels = layout.unpack(&unsigned_tensor(weight), layout.depth, dtype);
    if !has_zero_points {
        return (levels, None);
    }
    let middle = f32::from(layout.packing().middle_level());
    let zero_points = stored.unwrap_or_else(|| vec![middle; scales.len()]);
    let zero_points = layout.unpack_scales(&Tensor::from_f32(&[scales.len()], zero_points));
    (
        mirrored(weight, &levels, layout.block_size),
        Some(mirrored(weight, &zero_points.cast(dtype), 1)),
    )
}

fn unsigned_tensor(weight: &PackedWeight) -> Tensor {
    let bytes = weight.unsigned_bytes();
    Tensor::from_bytes(DType::UInt8, &[bytes.len()], bytes).expect("the shape is the length")
}

/// Mirrors the levels of the blocks whose stored scale is negative. The matrix has so many rows for
/// each block.
fn mirrored(weight: &PackedWeight, matrix: &Tensor, rows_per_block: usize) -> Tensor {
    let columns = weight.layout.columns;
    let scales = weight
        .layout
        .unpack_scales(&weight.scales.tensor)
        .into_f32();
    let mut levels = matrix.to_i64().into_owned();
    for (row, levels) in levels.chunks_mut(columns).enumerate() {
        let scales = &scales[row / rows_per_block * columns..];
        for (level, _) in levels.iter_mut().zip(scales).filter(|(_, s)| **s < 0.0) {
            *level = top_level(weight) - *level;
        }
    }
    Tensor::from_integers(matrix.dtype(), matrix.shape(), levels)
}

fn packed_levels(weight: &PackedWeight, trained: &Tensor) -> Tensor {
    let levels = mirrored(weight, trained, weight.layout.block_size);
    let packed = weight.layout.pack(&levels, &unsigned_tensor(weight));
    weight.as_stored(packed.bytes())
}

fn positive_scales(weight: &PackedWeight) -> Tensor {
    let scales = weight.layout.unpack_scales(&weight.scales.tensor);
    let positive = |scale: f64| if scale == 0.0 { MIN_SCALE } else { scale.abs() };
    let values = scales.to_f64().into_iter().map(positive);
    Tensor::from_reals(scales.dtype(), scales.shape(), values)
}

/// Gives trained scales the signs and the order of the stored ones. A scale of 0 stays so.
fn signed_scales(weight: &PackedWeight, trained: &Tensor) -> Tensor {
    let stored = &weight.scales.tensor;
    let signed = |(new, old): (f64, f64)| if old == 0.0 { old } else { new.copysign(old) };
    let pairs = trained
        .transposed()
        .to_f64()
        .into_iter()
        .zip(stored.to_f64());
    Tensor::from_reals(stored.dtype(), stored.shape(), pairs.map(signed))
}

/// Returns the nodes that compute a reader, from a DequantizeLinear of these inputs on.
fn spelled_out(
    node: &Node,
    inputs: &[String],
    weight: &PackedWeight,
    names: &mut Names,
) -> Vec<Node> {
    let inputs: Vec<&str> = inputs.iter().map(String::as_str).collect();
    let matrix = names.fresh(&format!("{}_dequantized", inputs[0]));
    let dequantize = Node::new("DequantizeLinear", &inputs, &[&matrix])
        .with("axis", 0)
        .with("block_size", weight.layout.block_size);
    if node.is(MATMUL_NBITS) {
        return [vec![dequantize], product(node, &matrix, names)].concat();
    }
    let (transpose, table) = transposed(&matrix, names);
    let gather = Node::new("Gather", &[&table, &node.inputs[1]], &[&node.outputs[0]]);
    vec![dequantize, transpose, gather]
}
