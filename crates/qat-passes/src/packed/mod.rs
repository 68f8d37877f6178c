//! Reads onnxruntime's MatMulNBits as the DequantizeLinear and MatMul that it stands for, and packs new numbers back.
//! No other pass knows the operator.

mod layout;

use std::collections::{HashMap, HashSet};

use qat_graph::{DType, Graph, Model, Names, Node, Tensor};

use crate::constants::{replace_constants, writable_constants};
pub use layout::Layout;

pub const MATMUL_NBITS: &str = "com.microsoft.MatMulNBits";

/// The positions of the packed weight, the scales and the zero points among its inputs.
const CONSTANTS: std::ops::Range<usize> = 1..4;
const GROUP_INDICES: usize = 4;
const BIAS: usize = 5;

/// A model in QDQ form, and the way back. Its weights, scales and zero points keep their names.
pub struct Unpacked {
    pub model: Model,
    /// Each MatMulNBits, by the name of the MatMul that took its place.
    products: HashMap<String, (Node, Layout)>,
    /// The names of the other nodes that were added.
    added: HashSet<String>,
    packed: HashMap<String, Tensor>,
}

/// Returns `None` if the model has no MatMulNBits. One that QDQ cannot express stays, and is reported as unsupported.
pub fn unpack(source: &Model) -> Option<Unpacked> {
    let nodes: Vec<&Node> = source.graph.with_nested().into_iter().flat_map(|graph| &graph.nodes).collect();
    nodes.iter().find(|node| node.is(MATMUL_NBITS))?;
    let packed = writable_constants(&source.graph);
    let mut readers = HashMap::<&String, Vec<&Node>>::new();
    for node in &nodes {
        node.inputs.iter().for_each(|name| readers.entry(name).or_default().push(node));
    }
    // A constant changes its shape, which every reader must expect.
    let is_read_alike = |node: &Node| {
        let is_alike = |other: &&Node| {
            other.is(MATMUL_NBITS)
                && Layout::of(other) == Layout::of(node)
                && CONSTANTS.into_iter().all(|index| other.input(index) == node.input(index))
        };
        let mut constants = node.inputs.iter().take(CONSTANTS.end).skip(CONSTANTS.start);
        constants.all(|name| name.is_empty() || readers[name].iter().all(is_alike))
    };

    let mut model = source.clone();
    let mut names = Names::of(&source.graph);
    let mut constants = HashMap::new();
    let mut products = HashMap::new();
    let mut added = HashSet::new();
    replace_nodes(&mut model.graph, &mut |node| {
        let layout = Layout::of(node).filter(|_| node.is(MATMUL_NBITS) && is_read_alike(node))?;
        let output = node.output(0)?;
        constants.extend(unpacked_constants(node, &layout, &packed)?);
        let mut nodes = spelled_out(node, &layout, &mut names);
        for own in &mut nodes {
            own.name =
                names.fresh(&format!("{}/{}", if node.name.is_empty() { output } else { &node.name }, own.op_type));
            match own.is("MatMul") {
                true => _ = products.insert(own.name.clone(), (node.clone(), layout)),
                false => _ = added.insert(own.name.clone()),
            }
        }
        Some(nodes)
    });
    replace_constants(&mut model.graph, &constants);
    Some(Unpacked { model, products, added, packed })
}

impl Unpacked {
    /// Gives an export of the unpacked model its MatMulNBits nodes again.
    pub fn repack(&self, mut model: Model) -> Model {
        let trained = writable_constants(&model.graph);
        let mut constants = HashMap::new();
        replace_nodes(&mut model.graph, &mut |node| {
            let Some((product, layout)) = self.products.get(&node.name) else {
                return self.added.contains(&node.name).then(Vec::new);
            };
            let weight = &product.inputs[1];
            let scales = &product.inputs[2];
            constants.insert(weight.clone(), layout.pack(&trained[weight], &self.packed[weight]));
            constants.insert(scales.clone(), trained[scales].transposed().reshaped(self.packed[scales].shape()));
            constants.extend(product.input(3).map(|name| (name.to_owned(), self.packed[name].clone())));
            Some(vec![product.clone()])
        });
        replace_constants(&mut model.graph, &constants);
        model
    }
}

/// Puts what `replacement` returns in the place of a node, in subgraphs too.
fn replace_nodes(graph: &mut Graph, replacement: &mut impl FnMut(&Node) -> Option<Vec<Node>>) {
    for mut node in std::mem::take(&mut graph.nodes) {
        node.subgraphs_mut().for_each(|inner| replace_nodes(inner, replacement));
        graph.nodes.extend(replacement(&node).unwrap_or_else(|| vec![node]));
    }
}

fn unpacked_constants(node: &Node, layout: &Layout, packed: &HashMap<String, Tensor>) -> Option<Vec<(String, Tensor)>> {
    let bytes = |name: &str, shape: Vec<usize>| {
        packed.get(name).filter(|bytes| bytes.dtype() == DType::UInt8 && bytes.len() == shape.iter().product())
    };
    node.input(0).filter(|_| node.input(GROUP_INDICES).is_none())?;
    let dtype = layout.level_type(node.input(3).is_some());
    let weight = bytes(node.input(1)?, layout.weight_shape())?;
    let scales = packed.get(node.input(2)?)?;
    (scales.dtype().is_float() && scales.len() == layout.columns * layout.blocks()).then_some(())?;
    let mut tensors = vec![layout.unpack(weight, layout.depth, dtype), layout.unpack_scales(scales)];
    if let Some(name) = node.input(3) {
        tensors.push(layout.unpack(bytes(name, layout.zero_point_shape())?, layout.blocks(), dtype));
    }
    Some(node.inputs[CONSTANTS.start..].iter().cloned().zip(tensors).collect())
}

fn spelled_out(node: &Node, layout: &Layout, names: &mut Names) -> Vec<Node> {
    let constants: Vec<&str> = CONSTANTS.filter_map(|index| node.input(index)).collect();
    let weight = names.fresh(&format!("{}_dequantized", constants[0]));
    let dequantize =
        Node::new("DequantizeLinear", &constants, &[&weight]).with("axis", 0).with("block_size", layout.block_size);
    let output = &node.outputs[0];
    let Some(bias) = node.input(BIAS) else {
        return vec![dequantize, Node::new("MatMul", &[&node.inputs[0], &weight], &[output])];
    };
    let product = names.fresh(&format!("{output}_product"));
    vec![
        dequantize,
        Node::new("MatMul", &[&node.inputs[0], &weight], &[&product]),
        Node::new("Add", &[&product, bias], &[output]),
    ]
}
