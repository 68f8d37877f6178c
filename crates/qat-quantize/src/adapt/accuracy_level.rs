//! onnxruntime turns the product of a float activation and a quantized matrix into a MatMulNBits of accuracy level 4,
//! which rounds the activation to int8 in blocks. An outlier makes its block coarse, so where the outputs show that
//! rounding, the model is made to keep its activations float.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use qat_base::Stage;
use qat_calibration::probe::Progress;
use qat_graph::{Builder, DType, Facts, Graph, Model, Node, Tensor};
use qat_passes::packed::{Layout, MATMUL_NBITS};

use super::Engine;
use super::patch::{Patch, patched};
use crate::Target;
use crate::calibrate::Run;
use crate::harm::Reference;
use crate::layers::is_unscaled;
use crate::working::Working;
use qat_targets::{Quantizer, Reader};

/// The most that the rounding may move the outputs, as a share of their variation. It is under 1% by a margin for the
/// samples that were not seen.
const TOLERANCE: f64 = 0.008;
/// The block size that onnxruntime gives a weight that has none.
const DEFAULT_BLOCK_SIZE: usize = 32;
const FLOAT_LEVEL: u8 = 1;
const INT8_LEVEL: u8 = 4;

/// Returns a model that keeps its activations float, and a notice; or `None` if the model can stay as it is.
pub fn with_exact_products(model: &Model, engine: &Engine) -> Result<Option<(Model, Option<String>)>> {
    let level = engine.options.accuracy_level;
    if let Some(level) = level {
        ensure!([FLOAT_LEVEL, INT8_LEVEL].contains(&level), "the accuracy level is {level}, but must be 1 or 4");
    }
    if engine.options.target != Target::Ort || level == Some(INT8_LEVEL) {
        return Ok(None);
    }
    let mut block_sizes = HashMap::new();
    let mut packer = Packer::default();
    let exact = patched(model, Target::Ort, |reader, patch| {
        for node in &reader.links.graph.nodes {
            let Some(weight) = packed_at_load(reader, node) else { continue };
            let block_size = if weight.block_size > 0 { weight.block_size } else { DEFAULT_BLOCK_SIZE };
            block_sizes.insert(node.outputs[0].clone(), block_size);
            match packer.matmul_nbits(reader, node, &weight, patch) {
                Some(nodes) => patch.replace(node, nodes),
                None => patch.add_barrier(node, 1),
            }
        }
    });
    let Some(mut exact) = exact else { return Ok(None) };
    if !packer.stored.is_empty() && exact.opsets.iter().all(|(domain, _)| domain != "com.microsoft") {
        exact.opsets.push(("com.microsoft".into(), 1));
    }
    if level == Some(FLOAT_LEVEL) {
        return Ok(Some((exact, None)));
    }
    let distance = distance_with_rounding(model, &block_sizes, engine)?;
    let notice = format!(
        "onnxruntime would round the inputs of the matrix products to int8, which moves the outputs by {:.1}%, so the \
         model keeps them float; --accuracy-level 4 allows the rounding, which is faster",
        100.0 * distance.min(1.0)
    );
    Ok((distance > TOLERANCE).then_some((exact, Some(notice))))
}

/// Returns the weight of a product that onnxruntime would turn into a MatMulNBits.
fn packed_at_load<'a>(reader: &Reader<'a>, node: &'a Node) -> Option<Quantizer<'a>> {
    node.output(0).filter(|_| node.is_any(&["MatMul", "Gemm"]))?;
    let weight = reader.reaching(node, 1).filter(|weight| weight.constant.is_some_and(|(_, rank)| rank == 2))?;
    let has_wide_input = reader.reaching(node, 0).is_none_or(|input| input.dtype.bits() > 8);
    let has_kernel = weight.dtype.is_integer()
        && weight.dtype.bits() <= 8
        && (weight.block_size == 0 || weight.block_size >= 16 && weight.block_size.is_power_of_two());
    let is_transposed = node.flag("transB") && reader.before(node, 1).is_some();
    (has_wide_input && has_kernel && !is_transposed).then_some(weight)
}

/// Runs the model with and without the rounding, in the products that have these outputs.
fn distance_with_rounding(model: &Model, block_sizes: &HashMap<String, usize>, engine: &Engine) -> Result<f64> {
    let working = Working::new(model, &engine.options.scope())?;
    let facts = Facts::of(&working.graph)?;
    let b = Builder::beside(&working.graph);
    for mut node in working.graph.nodes.iter().cloned() {
        let block_size =
            block_sizes.get(working.source_name(&node.outputs[0])).filter(|_| node.is_any(&["MatMul", "Gemm"]));
        if let Some(&block_size) = block_size
            && let Some(depth) = facts[&node.inputs[1]].shape[usize::from(node.flag("transB"))]
            && !node.flag("transA")
        {
            node.inputs[0] = rounded_in_blocks(&b, &node.inputs[0], depth, block_size);
        }
        b.push(node);
    }
    let rounding = Graph { nodes: b.take_nodes(), ..working.graph.clone() };
    let run = Run { working: &working.graph, data: engine.data, device: engine.device };
    if working.results.is_empty() {
        return Ok(f64::INFINITY);
    }
    let progress = Progress::new(engine.monitor, Stage::CheckingOutputs, 1);
    Reference::new(run, &working.results, &progress)?.distance(&rounding)
}

/// Rounds each block of the last axis of `x` to 127 steps of its greatest magnitude.
fn rounded_in_blocks(b: &Builder, x: &str, depth: usize, block_size: usize) -> String {
    let last_axis = b.ints(&[-1]);
    let padded = b.op("Pad", &[x, &b.indices([0, depth.next_multiple_of(block_size) - depth]), "", &last_axis]);
    let blocks = b.reshape(&padded, &b.ints(&[-1, block_size as i64]));
    let peaks = b.reduce("ReduceMax", &b.op("Abs", &[&blocks]), &[1], true);
    let steps = b.op("Max", &[&b.scaled(&peaks, 1.0 / 127.0), &b.float(f32::MIN_POSITIVE)]);
    let rounded = b.mul(&b.op("Round", &[&b.div(&blocks, &steps)]), &steps);
    b.op("Slice", &[&b.reshape(&rounded, &b.shape(&padded)), &b.ints(&[0]), &b.indices([depth]), &last_axis])
}

/// Writes MatMulNBits nodes that state their level, which keeps onnxruntime's kernel for packed weights.
#[derive(Default)]
struct Packer {
    /// The weights that were packed so far, by name. The branches of a merged decoder share them.
    stored: HashMap<String, Vec<PackedWeight>>,
}

struct PackedWeight {
    /// The levels, scales and zero points, as two branches may use one name for different weights.
    tensors: [Tensor; 3],
    /// The names of the packed constants.
    names: Vec<String>,
}

impl Packer {
    /// Returns the nodes for a product with stored integers in blocks, and `None` for any other.
    fn matmul_nbits(
        &mut self,
        reader: &Reader,
        node: &Node,
        weight: &Quantizer,
        patch: &mut Patch,
    ) -> Option<Vec<Node>> {
        reader.before(node, 1).filter(|_| is_unscaled(node) && !node.flag("transA"))?;
        let levels = reader.constant(weight.node, 0)?;
        let (spec, [scales, zero_points]) = reader.parameters(weight.node, weight.dtype, levels)?;
        let &[depth, columns] = levels.shape() else { return None };
        let layout = Layout { depth, columns, bits: weight.dtype.bits(), block_size: spec.block_size };
        (layout.is_valid() && spec.axis == Some(0) && !levels.is_empty()).then_some(())?;

        let constants = self.store(&weight.node.inputs[0], [levels.clone(), scales, zero_points], &layout, patch);
        let inputs: Vec<&str> = [&node.inputs[0]].into_iter().chain(&constants).map(String::as_str).collect();
        let output = &node.outputs[0];
        let product =
            if node.input(2).is_some() { patch.names.fresh(&format!("{output}_product")) } else { output.clone() };
        let packed = Node { name: node.name.clone(), ..Node::new(MATMUL_NBITS, &inputs, &[&product]) }
            .with("K", depth)
            .with("N", columns)
            .with("bits", layout.bits)
            .with("block_size", layout.block_size)
            .with("accuracy_level", i64::from(FLOAT_LEVEL));
        let add = node.input(2).map(|bias| Node::new("Add", &[&product, bias], &[output]));
        Some([packed].into_iter().chain(add).collect())
    }

    fn store(&mut self, name: &str, tensors: [Tensor; 3], layout: &Layout, patch: &mut Patch) -> Vec<String> {
        let known = self.stored.entry(name.into()).or_default();
        if let Some(earlier) = known.iter().find(|earlier| earlier.tensors == tensors) {
            return earlier.names.clone();
        }
        let [levels, scales, zero_points] = &tensors;
        let pack = |levels, shape: Vec<usize>| layout.pack(levels, &Tensor::zeros(DType::UInt8, &shape));
        let mut names = vec![
            patch.add_constant(&format!("{name}_packed"), pack(levels, layout.weight_shape())),
            patch.add_constant(&format!("{name}_packed_scale"), scales.transposed()),
        ];
        let is_symmetric = levels.dtype() == layout.level_type(false) && zero_points.to_i64().iter().all(|&z| z == 0);
        if !is_symmetric {
            let packed = pack(zero_points, layout.zero_point_shape());
            names.push(patch.add_constant(&format!("{name}_packed_zero_point"), packed));
        }
        known.push(PackedWeight { tensors, names: names.clone() });
        names
    }
}
