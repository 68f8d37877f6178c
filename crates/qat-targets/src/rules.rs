//! The rules that several engines have in common. Each engine's module picks those that apply.

use anyhow::{Result, bail, ensure};
use qat_graph::DType::{self, Float8E4M3FN};
use qat_graph::Node;
use qat_passes::quantizers::is_quantize;
use qat_passes::quantizers::reader::{LinearQuantizer, QdqReader};

use crate::engine::{Engine, FixedQuantizer, QuantizedLayer};
use crate::finding::{Objections, Verdict};
use crate::layers::{channel_axis, depth_axis, interpolates, shares_quantizer};
use crate::types::{Types, is_byte};

/// How far a bias's scale may lie from the product of its layer's scales, as a share of that.
const BIAS_SCALE_TOLERANCE: f32 = 1e-2;

/// Returns the usual type of activations: float beside weights in blocks, float8 beside float8
/// weights, and else the engine's `integer` type.
pub fn default_activations(
    weights: Option<DType>,
    block_size: usize,
    integer: DType,
) -> Option<DType> {
    if block_size > 0 {
        None
    } else if weights == Some(Float8E4M3FN) {
        weights
    } else {
        Some(integer)
    }
}

/// Fails on a type that the engine does not list, on float8 beside an integer type, and on the
/// pairs of weights and activations that `refused_pairs` lists.
pub fn accept_listed_types(
    engine: &dyn Engine,
    types: Types,
    refused_pairs: &[(DType, DType)],
) -> Result<()> {
    accept_listed_type(engine, "weights", types.weights, engine.weight_types())?;
    accept_listed_type(
        engine,
        "activations",
        types.activations,
        engine.activation_types(),
    )?;
    if let Some((weights, activations)) = types.weights.zip(types.activations) {
        let mixes_float8 = (weights == Float8E4M3FN) != (activations == Float8E4M3FN);
        ensure!(
            !mixes_float8 && !refused_pairs.contains(&(weights, activations)),
            "the target {} takes no {weights} weights with {activations} activations",
            engine.name()
        );
    }
    Ok(())
}

fn accept_listed_type(
    engine: &dyn Engine,
    noun: &str,
    dtype: Option<DType>,
    listed: &[DType],
) -> Result<()> {
    if let Some(dtype) = dtype.filter(|dtype| !listed.contains(dtype)) {
        let names: Vec<String> = listed.iter().map(DType::to_string).collect();
        bail!(
            "the target {} takes no {dtype} {noun}; it takes {}",
            engine.name(),
            names.join(", ")
        );
    }
    Ok(())
}

/// Names the types of a layer, as in "int8 weights with float activations".
pub fn describe_types(types: Types) -> String {
    let name = |dtype: Option<DType>| dtype.map_or("float".into(), |dtype| dtype.to_string());
    format!(
        "{} weights with {} activations",
        name(types.weights),
        name(types.activations)
    )
}

/// Whether the types are those of a kernel that multiplies float activations with small weights in
/// blocks.
pub fn is_weight_only_in_blocks(types: Types) -> bool {
    types.activations.is_none()
        && types.block_size > 0
        && types.weights.is_some_and(|weights| weights.bits() <= 8)
}

/// Returns the quantizer of the range 0 to 1, which a Softmax's output must have.
pub fn softmax_quantizer(dtype: DType) -> Option<FixedQuantizer> {
    let (min, max) = dtype.integer_range()?;
    let scale = 1.0 / (max as f32 - min as f32);
    // QLinearSoftmax rounds the scale's inverse down, and that of the float32 nearest to 1/255 is
    // under 255.
    let scale = if is_byte(dtype) {
        scale.next_down()
    } else {
        scale
    };
    Some(FixedQuantizer {
        scale,
        zero_point: min as f32,
    })
}

/// Refuses a scale that the model computes.
pub fn check_constant_scale(quantizer: &LinearQuantizer, found: &mut Objections) {
    if quantizer.scales.is_empty() {
        found.refused("its scale is not a constant");
    }
}

/// Adds that the engine takes no quantizer of this one's type.
pub fn refuse_type(engine: &dyn Engine, quantizer: &LinearQuantizer, found: &mut Objections) {
    let noun = if quantizer.dtype == DType::Int32 {
        "biases"
    } else if quantizer.weight.is_some() {
        "weights"
    } else {
        "activations"
    };
    found.refused(format!(
        "the target {} takes no {} {noun}",
        engine.name(),
        quantizer.dtype
    ));
}

/// Gives `verdict` to an activation with several scales.
pub fn check_one_activation_scale(
    quantizer: &LinearQuantizer,
    verdict: Verdict,
    found: &mut Objections,
) {
    if quantizer.weight.is_none() && quantizer.scales.len() > 1 {
        found.add(verdict, "an activation must have one scale");
    }
}

/// Checks that only quantizers read a layer's output.
pub fn check_quantized_output(reader: &QdqReader, layer: &QuantizedLayer, found: &mut Objections) {
    if !reader.ends_in_integers(layer.node) {
        found.unfused("its output is not quantized, or is also read as a float");
    }
}

/// Refuses a layer whose two types the engine takes each by itself, but not together.
///
/// A type that is wrong by itself is reported at its quantizer, and weights alone are only unfused.
pub fn check_combination(engine: &dyn Engine, layer: &QuantizedLayer, found: &mut Objections) {
    let types = layer.types();
    let are_listed = types
        .weights
        .is_some_and(|dtype| engine.weight_types().contains(&dtype))
        && types
            .activations
            .is_some_and(|dtype| engine.activation_types().contains(&dtype));
    if are_listed && let Err(error) = engine.accept_types(types) {
        found.refused(error.to_string());
    }
}

/// Gives `verdict` to a layer whose weight has its scales along another axis than that of the
/// output channels, or its blocks along another than the one that is summed over.
pub fn check_weight_axis(
    layer: &Node,
    weight: &LinearQuantizer,
    verdict: Verdict,
    found: &mut Objections,
) {
    let Some(stored) = weight.weight else { return };
    let wanted = if weight.block_size > 0 {
        depth_axis(layer, stored.rank)
    } else {
        channel_axis(layer, stored.rank)
    };
    if let Some((axis, wanted)) = weight.axis().zip(wanted)
        && axis != wanted
    {
        found.add(
            verdict,
            format!("its weight's scales lie along axis {axis}, not {wanted}"),
        );
    }
}

/// Gives `verdict` to a layer whose quantized bias cannot join its integer sum.
pub fn check_bias_scale(
    reader: &QdqReader,
    layer: &QuantizedLayer,
    verdict: Verdict,
    found: &mut Objections,
) {
    if let Some((input, weight)) = layer.input.as_ref().zip(layer.weight())
        && has_other_bias_scale(reader, layer.node, input, weight)
    {
        found.add(
            verdict,
            "its bias is no int32 whose scale is the input's times the weight's",
        );
    }
}

/// Whether a layer's bias is quantized, but not to int32 with the product of the layer's scales.
pub fn has_other_bias_scale(
    reader: &QdqReader,
    layer: &Node,
    input: &LinearQuantizer,
    weight: &LinearQuantizer,
) -> bool {
    let Some(bias) = reader.before(layer, 2) else {
        return false;
    };
    let [input_scale] = input.scales[..] else {
        return false;
    };
    let beta = layer.float("beta").unwrap_or(1.0);
    let products = weight
        .scales
        .iter()
        .cycle()
        .map(|scale| scale * input_scale * beta);
    let differs =
        |(scale, product): (&f32, f32)| (scale - product).abs() > BIAS_SCALE_TOLERANCE * product;
    bias.dtype != DType::Int32 || bias.scales.iter().zip(products).any(differs)
}

/// What lies between a Conv and a node that reads its output.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ConvPath {
    /// No QuantizeLinear lies between them.
    Direct,
    /// A QuantizeLinear lies between them.
    Quantized,
}

/// Describes each input of a node that comes from a Conv, perhaps through quantizers and a
/// BatchNormalization.
pub fn paths_from_convs(reader: &QdqReader, node: &Node) -> Vec<ConvPath> {
    let lies_between =
        |node: &Node| node.op_type.ends_with("uantizeLinear") || node.is("BatchNormalization");
    let mut paths = Vec::new();
    for input in &node.inputs {
        let (start, between) = reader.use_def.trace_back(input, lies_between);
        if reader
            .use_def
            .producer(start)
            .is_some_and(|producer| producer.is("Conv"))
        {
            let is_quantized = between.into_iter().any(is_quantize);
            paths.push(if is_quantized {
                ConvPath::Quantized
            } else {
                ConvPath::Direct
            });
        }
    }
    paths
}

/// Checks a node between layers for an engine that keeps such values in integers: that it is no
/// BatchNormalization left over from a Conv, and that it keeps its quantizer if it only moves
/// elements.
pub fn check_between_layers(reader: &QdqReader, node: &Node, found: &mut Objections) {
    if node.is("BatchNormalization") && !paths_from_convs(reader, node).is_empty() {
        found.unfused("it is not folded into the Conv before it");
    } else if shares_quantizer(node) && !interpolates(node) && changes_quantizer(reader, node) {
        found.unfused(
            "its output has another quantizer than its input, so the values are converted",
        );
    }
}

/// Whether a node has one quantizer on an activation that it reads, and another on its output.
fn changes_quantizer(reader: &QdqReader, node: &Node) -> bool {
    let ends = reader.before(node, 0).zip(reader.after(node));
    ends.is_some_and(|(input, output)| input.weight.is_none() && !input.equals(&output))
}
