//! Reads onnxruntime's MatMulNBits as the DequantizeLinear and MatMul that it stands for, and packs
//! new numbers back. No other pass knows the operator.

mod layout;

use std::collections::{HashMap, HashSet};

use qat_graph::{DType, Graph, Model, Names, Node, Tensor};

use crate::constants::{replace_constants, writable_constants};
pub use layout::Layout;

/// The operator's name, with its domain.
pub const MATMUL_NBITS: &str = "com.microsoft.MatMulNBits";

// The positions of its inputs.
const DATA: usize = 0;
const WEIGHT: usize = 1;
const SCALES: usize = 2;
const ZERO_POINTS: usize = 3;
const GROUP_INDICES: usize = 4;
const BIAS: usize = 5;

/// The inputs that unpacking gives another shape.
const CONSTANTS: [usize; 3] = [WEIGHT, SCALES, ZERO_POINTS];

/// A model in QDQ form, and the way back. Its weights, scales and zero points keep their names.
pub struct Unpacked {
    /// The model, with a DequantizeLinear and a MatMul for each MatMulNBits.
    pub model: Model,
    /// Each MatMulNBits, by the name of the MatMul that took its place.
    products: HashMap<String, (Node, Layout)>,
    /// The names of the other nodes that were added.
    added: HashSet<String>,
    /// The constants of the source, as they were before unpacking.
    packed: HashMap<String, Tensor>,
}

/// Spells out each MatMulNBits of a model, or returns `None` if it has none. One that QDQ cannot
/// express stays, and is reported as unsupported.
pub fn unpack(source: &Model) -> Option<Unpacked> {
    let nodes: Vec<&Node> = source
        .graph
        .with_nested()
        .into_iter()
        .flat_map(|graph| &graph.nodes)
        .collect();
    if !nodes.iter().any(|node| node.is(MATMUL_NBITS)) {
        return None;
    }
    let packed = writable_constants(&source.graph);
    let mut readers = HashMap::<&str, Vec<&Node>>::new();
    for node in nodes {
        for name in &node.inputs {
            readers.entry(name).or_default().push(node);
        }
    }

    let mut model = source.clone();
    let mut names = Names::of(&source.graph);
    let mut constants = HashMap::new();
    let mut products = HashMap::new();
    let mut added = HashSet::new();
    replace_nodes(&mut model.graph, &mut |node| {
        if !node.is(MATMUL_NBITS) || !is_read_alike(node, &readers) {
            return None;
        }
        let layout = Layout::of(node)?;
        let output = node.output(0)?;
        constants.extend(unpacked_constants(node, &layout, &packed)?);
        let stem = if node.name.is_empty() {
            output
        } else {
            &node.name
        };
        let mut replacements = spelled_out(node, &layout, &mut names);
        for replacement in &mut replacements {
            replacement.name = names.fresh(&format!("{stem}/{}", replacement.op_type));
            if replacement.is("MatMul") {
                products.insert(replacement.name.clone(), (node.clone(), layout));
            } else {
                added.insert(replacement.name.clone());
            }
        }
        Some(replacements)
    });
    replace_constants(&mut model.graph, &constants);
    Some(Unpacked {
        model,
        products,
        added,
        packed,
    })
}

impl Unpacked {
    /// Gives an export of the unpacked model its MatMulNBits nodes again.
    pub fn repack(&self, mut model: Model) -> Model {
        let trained = writable_constants(&model.graph);
        let mut constants = HashMap::new();
        replace_nodes(&mut model.graph, &mut |node| {
            if self.added.contains(&node.name) {
                return Some(Vec::new());
            }
            let (product, layout) = self.products.get(&node.name)?;
            let weight = &product.inputs[WEIGHT];
            let scales = &product.inputs[SCALES];
            constants.insert(
                weight.clone(),
                layout.pack(&trained[weight], &self.packed[weight]),
            );
            constants.insert(
                scales.clone(),
                trained[scales]
                    .transposed()
                    .reshaped(self.packed[scales].shape()),
            );
            if let Some(zero_points) = product.input(ZERO_POINTS) {
                constants.insert(zero_points.to_owned(), self.packed[zero_points].clone());
            }
            Some(vec![product.clone()])
        });
        replace_constants(&mut model.graph, &constants);
        model
    }
}

/// Whether all readers of the constants of a MatMulNBits read them as it does. Unpacking changes
/// their shapes, which every reader must expect.
fn is_read_alike(node: &Node, readers: &HashMap<&str, Vec<&Node>>) -> bool {
    let is_alike = |other: &&Node| {
        other.is(MATMUL_NBITS)
            && Layout::of(other) == Layout::of(node)
            && CONSTANTS
                .into_iter()
                .all(|index| other.input(index) == node.input(index))
    };
    let mut constants = CONSTANTS.into_iter().filter_map(|index| node.input(index));
    constants.all(|name| readers[name].iter().all(is_alike))
}

/// Puts what `replacement` returns in the place of a node, in subgraphs too. A node for which it
/// returns `None` stays.
fn replace_nodes(graph: &mut Graph, replacement: &mut impl FnMut(&Node) -> Option<Vec<Node>>) {
    for mut node in std::mem::take(&mut graph.nodes) {
        for inner in node.subgraphs_mut() {
            replace_nodes(inner, replacement);
        }
        match replacement(&node) {
            Some(nodes) => graph.nodes.extend(nodes),
            None => graph.nodes.push(node),
        }
    }
}

/// Returns the weight, the scales and any zero points of a MatMulNBits by name, as
/// DequantizeLinear takes them. Returns `None` if QDQ cannot express the node.
fn unpacked_constants(
    node: &Node,
    layout: &Layout,
    packed: &HashMap<String, Tensor>,
) -> Option<Vec<(String, Tensor)>> {
    if node.input(DATA).is_none() || node.input(GROUP_INDICES).is_some() {
        return None;
    }
    let bytes = |name: &str, shape: Vec<usize>| {
        packed
            .get(name)
            .filter(|bytes| bytes.dtype() == DType::UInt8 && bytes.len() == shape.iter().product())
    };
    let weight = bytes(node.input(WEIGHT)?, layout.weight_shape())?;
    let scales = packed.get(node.input(SCALES)?)?;
    if !scales.dtype().is_float() || scales.len() != layout.columns * layout.blocks() {
        return None;
    }
    let zero_points = node.input(ZERO_POINTS);
    let dtype = layout.level_type(zero_points.is_some());
    let mut tensors = vec![
        layout.unpack(weight, layout.depth, dtype),
        layout.unpack_scales(scales),
    ];
    if let Some(name) = zero_points {
        tensors.push(layout.unpack(
            bytes(name, layout.zero_point_shape())?,
            layout.blocks(),
            dtype,
        ));
    }
    Some(node.inputs[WEIGHT..].iter().cloned().zip(tensors).collect())
}

/// Returns the DequantizeLinear, the MatMul and any Add that compute a MatMulNBits.
fn spelled_out(node: &Node, layout: &Layout, names: &mut Names) -> Vec<Node> {
    let constants: Vec<&str> = CONSTANTS
        .into_iter()
        .filter_map(|index| node.input(index))
        .collect();
    let weight = names.fresh(&format!("{}_dequantized", constants[0]));
    let dequantize = Node::new("DequantizeLinear", &constants, &[&weight])
        .with("axis", 0)
        .with("block_size", layout.block_size);
    let data = &node.inputs[DATA];
    let output = &node.outputs[0];
    let Some(bias) = node.input(BIAS) else {
        return vec![dequantize, Node::new("MatMul", &[data, &weight], &[output])];
    };
    let product = names.fresh(&format!("{output}_product"));
    vec![
        dequantize,
        Node::new("MatMul", &[data, &weight], &[&product]),
        Node::new("Add", &[&product, bias], &[output]),
    ]
}
