//! Keeps onnxruntime from rounding float activations, where that would show in the outputs.
//!
//! onnxruntime turns the product of a float activation and a quantized matrix into a MatMulNBits of
//! accuracy level 4, which rounds the activation to int8 in blocks. An outlier makes its block
//! coarse. A MatMulNBits that states level 1, or a barrier, keeps the activation float.

use std::collections::HashMap;

use anyhow::Result;
use qat_base::Stage;
use qat_calibration::probe::Runner;
use qat_calibration::reference::Reference;
use qat_graph::Dim::Known;
use qat_graph::{Builder, DType, Graph, Model, Node, Tensor};
use qat_passes::analysis::{AnalyzedModel, WorkingGraph};
use qat_passes::packed::{Layout, MATMUL_NBITS};
use qat_targets::layers::is_unscaled;
use qat_targets::{LinearQuantizer, Reader, Target};

use super::patch::{ModelPatch, patched};
use super::{Adapted, EngineAdapter};
use crate::options::{FLOAT_LEVEL, INT8_LEVEL};

/// The most that the rounding may move the outputs, as a share of their variation. It is under 1%
/// by a margin for the samples that were not seen.
const TOLERANCE: f64 = 0.008;
/// The block size that onnxruntime gives a weight that has none.
const DEFAULT_BLOCK_SIZE: usize = 32;
/// The operators that onnxruntime turns into a MatMulNBits.
const PACKABLE: [&str; 2] = ["MatMul", "Gemm"];

/// A model in which no product rounds its activation.
struct WithFloatProducts {
    model: Model,
    /// For each product that would have rounded, by its output, the size of its blocks.
    block_sizes: HashMap<String, usize>,
}

impl EngineAdapter<'_> {
    /// Makes the model keep its activations float, if the user has asked for that or the outputs
    /// show the rounding.
    pub(super) fn choose_accuracy_level(&self, adapted: &mut Adapted) -> Result<()> {
        let level = self.options.checked_accuracy_level()?;
        if self.options.target != Target::Ort || level == Some(INT8_LEVEL) {
            return Ok(());
        }
        let flat = adapted.flattened()?;
        let Some(exact) = with_float_products(&flat) else {
            return Ok(());
        };
        if level == Some(FLOAT_LEVEL) {
            adapted.set_model(exact.model);
            return Ok(());
        }
        if self.data.is_absent() {
            adapted.notices.push(
                "onnxruntime will round the inputs of the matrix products to int8, and without \
                 data nothing shows what that costs; `accuracy_level=1` prevents it"
                    .into(),
            );
            return Ok(());
        }
        let analyzed = adapted
            .model
            .with_scope(&self.options.scope())
            .with_source(flat);
        let distance = self.distance_with_rounding(&analyzed, &exact.block_sizes)?;
        if distance > TOLERANCE {
            adapted.set_model(exact.model);
            adapted.notices.push(format!(
                "onnxruntime would round the inputs of the matrix products to int8, which moves \
                 the outputs by {:.1}%, so the model keeps them float; `accuracy_level=4` allows \
                 the rounding, which is faster",
                100.0 * distance.min(1.0)
            ));
        }
        Ok(())
    }

    /// Runs the model with and without the rounding in these products, and returns how far apart
    /// the results are. That is infinite if it has none to compare.
    fn distance_with_rounding(
        &self,
        model: &AnalyzedModel,
        block_sizes: &HashMap<String, usize>,
    ) -> Result<f64> {
        let working = model.working()?;
        let results = working.results()?;
        if results.is_empty() {
            return Ok(f64::INFINITY);
        }
        let runner = Runner {
            graph: working.graph,
            facts: working.facts,
            data: self.data,
            device: self.device,
            monitor: self.monitor,
        };
        Reference::new(runner, &results, Stage::CheckingOutputs)?
            .distance(&with_rounded_activations(working, block_sizes))
    }
}

/// Rewrites each product whose activation onnxruntime would round. Returns `None` if there is none.
fn with_float_products(model: &Model) -> Option<WithFloatProducts> {
    let mut block_sizes = HashMap::new();
    let mut packer = WeightPacker::default();
    let mut model = patched(model, Target::Ort, |reader, patch| {
        for node in &reader.use_def.graph.nodes {
            let Some(weight) = weight_packed_at_load(reader, node) else {
                continue;
            };
            let block_size = if weight.block_size > 0 {
                weight.block_size
            } else {
                DEFAULT_BLOCK_SIZE
            };
            block_sizes.insert(node.outputs[0].clone(), block_size);
            match packer.matmul_nbits(reader, node, &weight, patch) {
                Some(nodes) => patch.replace(node, nodes),
                None => patch.add_barrier(node, 1),
            }
        }
    })?;
    if !packer.packed.is_empty() {
        model.import_opset("com.microsoft", 1);
    }
    Some(WithFloatProducts { model, block_sizes })
}

/// Returns the weight of a product that onnxruntime would turn into a MatMulNBits.
fn weight_packed_at_load<'a>(reader: &Reader<'a>, node: &'a Node) -> Option<LinearQuantizer<'a>> {
    if !node.is_any(&PACKABLE) || node.output(0).is_none() {
        return None;
    }
    let weight = reader.reaching(node, 1)?;
    let is_matrix = weight.is_of_matrix();
    let has_wide_input = reader
        .reaching(node, 0)
        .is_none_or(|input| input.dtype.bits() > 8);
    let has_kernel = weight.dtype.is_integer()
        && weight.dtype.bits() <= 8
        && (weight.block_size == 0
            || (weight.block_size >= 16 && weight.block_size.is_power_of_two()));
    let is_transposed = node.flag("transB") && reader.before(node, 1).is_some();
    (is_matrix && has_wide_input && has_kernel && !is_transposed).then_some(weight)
}

/// Returns the working graph with onnxruntime's rounding before each of these products.
fn with_rounded_activations(working: WorkingGraph, block_sizes: &HashMap<String, usize>) -> Graph {
    let b = Builder::beside(working.graph);
    for old in &working.graph.nodes {
        let mut node = old.clone();
        if old.is_any(&PACKABLE)
            && !old.flag("transA")
            && let Some(&block_size) = block_sizes.get(working.source_name(&old.outputs[0]))
            && let Known(depth) =
                working.facts[&old.inputs[1]].shape[usize::from(old.flag("transB"))]
        {
            node.inputs[0] = round_in_blocks(&b, &old.inputs[0], depth, block_size);
        }
        b.push(node);
    }
    Graph {
        nodes: b.take_nodes(),
        ..working.graph.clone()
    }
}

/// Rounds each block of the last axis of `x`, whose size is `depth`, to 127 steps of the block's
/// greatest magnitude.
fn round_in_blocks(b: &Builder, x: &str, depth: usize, block_size: usize) -> String {
    let last_axis = b.ints(&[-1]);
    let padding = b.indices([0, depth.next_multiple_of(block_size) - depth]);
    let padded = b.op("Pad", &[x, &padding, "", &last_axis]);
    let blocks = b.reshape(&padded, &b.ints(&[-1, block_size as i64]));
    let peaks = b.reduce("ReduceMax", &b.op("Abs", &[&blocks]), &[1], true);
    let steps = b.op(
        "Max",
        &[&b.scaled(&peaks, 1.0 / 127.0), &b.float(f32::MIN_POSITIVE)],
    );
    let levels = b.op("Round", &[&b.div(&blocks, &steps)]);
    let rounded = b.reshape(&b.mul(&levels, &steps), &b.shape(&padded));
    b.op(
        "Slice",
        &[&rounded, &b.ints(&[0]), &b.indices([depth]), &last_axis],
    )
}

/// Writes MatMulNBits nodes that state their level. Unlike a barrier, that keeps onnxruntime's
/// kernel for packed weights.
#[derive(Default)]
struct WeightPacker {
    /// The weights that were packed so far, by name. The branches of a merged decoder share them,
    /// but two branches may also use one name for different weights.
    packed: HashMap<String, Vec<PackedWeight>>,
}

/// The constants of a weight's DequantizeLinear.
#[derive(PartialEq)]
struct UnpackedWeight {
    levels: Tensor,
    scales: Tensor,
    zero_points: Tensor,
}

/// A weight that has been stored for a MatMulNBits.
struct PackedWeight {
    source: UnpackedWeight,
    /// The names of the packed constants, in the order of that node's inputs.
    names: Vec<String>,
}

impl WeightPacker {
    /// Returns the nodes that replace a product with stored integers in blocks, and `None` for any
    /// other product.
    fn matmul_nbits(
        &mut self,
        reader: &Reader,
        node: &Node,
        weight: &LinearQuantizer,
        patch: &mut ModelPatch,
    ) -> Option<Vec<Node>> {
        if reader.before(node, 1).is_none() || !is_unscaled(node) || node.flag("transA") {
            return None;
        }
        let levels = reader.constant(weight.node, 0)?;
        let (spec, [scales, zero_points]) = reader.parameters(weight.node, weight.dtype, levels)?;
        let &[depth, columns] = levels.shape() else {
            return None;
        };
        let layout = Layout {
            depth,
            columns,
            bits: weight.dtype.bits(),
            block_size: spec.block_size,
        };
        if !layout.is_valid() || spec.axis != Some(0) || levels.is_empty() {
            return None;
        }

        let unpacked = UnpackedWeight {
            levels: levels.clone(),
            scales,
            zero_points,
        };
        let constants = self.store(&weight.node.inputs[0], unpacked, &layout, patch);
        let inputs: Vec<&str> = [&node.inputs[0]]
            .into_iter()
            .chain(&constants)
            .map(String::as_str)
            .collect();
        let output = &node.outputs[0];
        let bias = node.input(2);
        let product = if bias.is_some() {
            patch.names.fresh(&format!("{output}_product"))
        } else {
            output.clone()
        };
        let matmul = Node {
            name: node.name.clone(),
            ..Node::new(MATMUL_NBITS, &inputs, &[&product])
        }
        .with("K", depth)
        .with("N", columns)
        .with("bits", layout.bits)
        .with("block_size", layout.block_size)
        .with("accuracy_level", i64::from(FLOAT_LEVEL));
        let mut nodes = vec![matmul];
        if let Some(bias) = bias {
            nodes.push(Node::new("Add", &[&product, bias], &[output]));
        }
        Some(nodes)
    }

    /// Packs and stores a weight, unless that was done before. Returns the names of its constants.
    fn store(
        &mut self,
        name: &str,
        source: UnpackedWeight,
        layout: &Layout,
        patch: &mut ModelPatch,
    ) -> Vec<String> {
        let namesakes = self.packed.entry(name.into()).or_default();
        if let Some(earlier) = namesakes.iter().find(|earlier| earlier.source == source) {
            return earlier.names.clone();
        }
        let UnpackedWeight {
            levels,
            scales,
            zero_points,
        } = &source;
        let pack =
            |levels, shape: Vec<usize>| layout.pack(levels, &Tensor::zeros(DType::UInt8, &shape));
        let mut names = vec![
            patch.add_constant(
                &format!("{name}_packed"),
                pack(levels, layout.weight_shape()),
            ),
            patch.add_constant(&format!("{name}_packed_scale"), scales.transposed()),
        ];
        let is_symmetric = levels.dtype() == layout.level_type(false)
            && zero_points
                .to_i64()
                .iter()
                .all(|&zero_point| zero_point == 0);
        if !is_symmetric {
            let packed = pack(zero_points, layout.zero_point_shape());
            names.push(patch.add_constant(&format!("{name}_packed_zero_point"), packed));
        }
        namesakes.push(PackedWeight {
            source,
            names: names.clone(),
        });
        names
    }
}
