//! Normalization layers.

use anyhow::{Context, Result, ensure};

use super::Declared::{self, Float, Int};
use super::Operator;
use super::broadcast::{agree, broadcast};
use super::indexing::product_of_sizes;
use super::reduce::root_of_squares;
use super::standardize::standardize;
use crate::{Builder, Dim, Node, Site, show_dims};

/// Statistics are float32 whatever `stash_type` says, like everything else.
const LAYER_ATTRIBUTES: &[Declared] = &[Int("axis"), Float("epsilon"), Int("stash_type")];

const fn root_mean_square(kind: &'static str) -> Operator {
    Operator::composite(kind, 2..=2, |site, b| {
        let [y, _, inverse_deviation] = expand_layer(site, b, false)?;
        Ok(vec![y, inverse_deviation])
    })
    .attributes(LAYER_ATTRIBUTES)
    .parameters(&[1])
}

pub const OPERATORS: &[Operator] = &[
    Operator::composite("BatchNormalization", 5..=5, expand_batch_normalization)
        .attributes(&[Float("epsilon"), Float("momentum"), Int("training_mode")])
        .parameters(&[1, 2])
        .settings(&[3, 4]),
    Operator::composite("LayerNormalization", 2..=3, |site, b| Ok(expand_layer(site, b, true)?.into()))
        .outputs(3)
        .attributes(LAYER_ATTRIBUTES)
        .parameters(&[1, 2]),
    root_mean_square("RMSNormalization"),
    // ONNX Runtime's name for it, which it registers in the default domain.
    root_mean_square("SimplifiedLayerNormalization").outputs(2),
    root_mean_square("com.microsoft.SimplifiedLayerNormalization").outputs(2),
    Operator::composite("InstanceNormalization", 3..=3, expand_instance_normalization)
        .attributes(&[Float("epsilon")])
        .parameters(&[1, 2]),
    Operator::composite("GroupNormalization", 3..=3, expand_group_normalization)
        .attributes(&[Float("epsilon"), Int("num_groups"), Int("stash_type")])
        .parameters(&[1, 2]),
    Operator::composite("LpNormalization", 1..=1, expand_lp_normalization).attributes(&[Int("axis"), Int("p")]),
    Operator::composite("LRN", 1..=1, expand_local_response).attributes(&[
        Float("alpha"),
        Float("beta"),
        Float("bias"),
        Int("size"),
    ]),
];

/// Checks that those of these inputs that are present broadcast to `shape`, and do not enlarge it.
pub fn check_fits(site: &Site, inputs: &[usize], shape: &[Dim]) -> Result<()> {
    for (index, fact) in inputs.iter().filter_map(|&index| Some((index, site.optional(index)?))) {
        let fits = broadcast(shape, &fact.shape).and_then(|common| agree(&common, shape)).is_ok();
        let (name, given) = (site.name(index), show_dims(&fact.shape));
        ensure!(fits, "its input '{name}' of shape {given} does not fit {}", show_dims(shape));
    }
    Ok(())
}

/// An attribute that is required, and counts something.
pub fn positive_count(node: &Node, name: &str) -> Result<usize> {
    let count = node.int(name).with_context(|| format!("it lacks the attribute '{name}'"))?;
    usize::try_from(count).ok().filter(|&count| count > 0).with_context(|| format!("{name} = {count} is not valid"))
}

pub fn with_bias(b: &Builder, x: &str, bias: Option<&str>) -> String {
    bias.map_or_else(|| x.into(), |bias| b.add(x, bias))
}

fn epsilon(site: &Site) -> f32 {
    site.node.float("epsilon").unwrap_or(1e-5)
}

/// A normalization over the last `axes` axes, with its gain and bias.
pub struct Layer<'a> {
    pub axes: usize,
    pub center: bool,
    pub epsilon: f32,
    pub gain: &'a str,
    pub bias: Option<&'a str>,
}

impl Layer<'_> {
    /// The result, the mean of `x`, and the reciprocal of its deviation.
    pub fn apply(&self, b: &Builder, x: &str) -> [String; 3] {
        let (standard, inverse_deviation) = standardize(b, x, self.axes, self.center, self.epsilon);
        let mean = b.reduce("ReduceMean", x, &(-(self.axes as i64)..0).collect::<Vec<_>>(), true);
        [with_bias(b, &b.mul(&standard, self.gain), self.bias), mean, inverse_deviation]
    }
}

fn expand_layer(site: &Site, b: &Builder, center: bool) -> Result<[String; 3]> {
    let x = site.float_input(0)?;
    check_fits(site, &[1, 2], &x.shape)?;
    let axes = x.rank() - site.axis(-1)?;
    let layer = Layer { axes, center, epsilon: epsilon(site), gain: site.name(1), bias: site.node.input(2) };
    Ok(layer.apply(b, site.name(0)))
}

fn expand_instance_normalization(site: &Site, b: &Builder) -> Result<Vec<String>> {
    let x = site.float_input(0)?;
    ensure!(x.rank() > 2, "its input of shape {} has no spatial axis", show_dims(&x.shape));
    for fact in site.present().skip(1) {
        agree(&fact.shape, &x.shape[1..2])?;
    }
    let [gain, bias] = [1, 2].map(|index| per_channel(b, site.name(index), x.rank()));
    let layer = Layer { axes: x.rank() - 2, center: true, epsilon: epsilon(site), gain: &gain, bias: Some(&bias) };
    let [y, ..] = layer.apply(b, site.name(0));
    Ok(vec![y])
}

/// Opset 18 has a gain and a bias for each group, and later ones for each channel. Their length tells which.
fn expand_group_normalization(site: &Site, b: &Builder) -> Result<Vec<String>> {
    let (x, groups) = (site.float_input(0)?, positive_count(site.node, "num_groups")?);
    ensure!(x.rank() > 1, "its input of shape {} has no channel axis", show_dims(&x.shape));
    if let Some(channels) = x.shape[1] {
        ensure!(channels.is_multiple_of(groups), "its {channels} channels do not form {groups} equal groups");
    }
    for fact in site.present().skip(1).filter(|fact| fact.shape != [Some(groups)]) {
        agree(&fact.shape, &x.shape[1..2])?;
    }
    let (input, count) = (site.name(0), b.indices([groups]));
    let members = b.div(&b.dim(input, 1), &count);
    let grouped = b.reshape_to(input, &[&b.dim(input, 0), &count, &members, &b.dims(input, 2, None)]);
    let shape = b.ints(&[vec![groups as i64, -1], vec![1; x.rank() - 2]].concat());
    let [gain, bias] = [1, 2].map(|index| b.reshape(site.name(index), &shape));
    let layer = Layer { axes: x.rank() - 1, center: true, epsilon: epsilon(site), gain: &gain, bias: Some(&bias) };
    let [y, ..] = layer.apply(b, &grouped);
    Ok(vec![b.reshape(&y, &b.shape(input))])
}

/// Divides by a power of the mean square over neighbouring channels.
fn expand_local_response(site: &Site, b: &Builder) -> Result<Vec<String>> {
    let (fact, x, size) = (site.float_input(0)?, site.name(0), positive_count(site.node, "size")? as i64);
    ensure!(fact.rank() > 1, "its input of shape {} has no channel axis", show_dims(&fact.shape));
    let setting = |name, default| site.node.float(name).unwrap_or(default);
    let shape = [b.dim(x, 0), b.ints(&[1]), b.dim(x, 1), product_of_sizes(b, x, 2, None)];
    let squares = b.reshape_to(&b.mul(x, x), &shape.each_ref().map(String::as_str));
    let padded = b.op("Pad", &[&squares, &b.ints(&[0, 0, (size - 1) / 2, 0, 0, 0, size / 2, 0])]);
    let means = b.op_with("AveragePool", &[&padded], &[("kernel_shape", vec![size, 1].into())]);
    let base =
        b.add(&b.scaled(&b.reshape(&means, &b.shape(x)), setting("alpha", 1e-4)), &b.float(setting("bias", 1.0)));
    Ok(vec![b.div(x, &b.op("Pow", &[&base, &b.float(setting("beta", 0.75))]))])
}

/// A zero vector stays as it is.
fn expand_lp_normalization(site: &Site, b: &Builder) -> Result<Vec<String>> {
    let (x, axis, order) = (site.name(0), site.axis(-1)? as i64, site.node.int("p").unwrap_or(2));
    ensure!(matches!(order, 1 | 2), "p = {order} is not supported (only 1, 2)");
    let total = |terms: &str| b.reduce("ReduceSum", terms, &[axis], true);
    let norm = if order == 1 { total(&b.op("Abs", &[x])) } else { root_of_squares(b, &total(&b.mul(x, x))) };
    Ok(vec![b.div(x, &b.op("Where", &[&b.op("Equal", &[&norm, &b.float(0.0)]), &b.float(1.0), &norm]))])
}

/// Shapes one value per channel so that it broadcasts over a tensor of this rank.
pub fn per_channel(b: &Builder, values: &str, rank: usize) -> String {
    b.unsqueeze(values, &(1..rank as i64 - 1).collect::<Vec<_>>())
}

/// The inference behaviour. Folding to one gain and one shift first rounds as onnxruntime does.
fn expand_batch_normalization(site: &Site, b: &Builder) -> Result<Vec<String>> {
    ensure!(!site.node.flag("training_mode"), "training_mode is on; export the model for inference");
    let x = site.float_input(0)?;
    for fact in site.present().skip(1) {
        agree(&fact.shape, &[x.shape.get(1).copied().unwrap_or(Some(1))])?;
    }
    let [input, scale, bias, mean, variance] = [0, 1, 2, 3, 4].map(|index| site.name(index));
    let deviation = b.op("Sqrt", &[&b.add(variance, &b.float(epsilon(site)))]);
    let gain = b.mul(&b.op("Reciprocal", &[&deviation]), scale);
    let shift = b.sub(bias, &b.mul(mean, &gain));
    Ok(vec![b.add(&b.mul(input, &per_channel(b, &gain, x.rank())), &per_channel(b, &shift, x.rank()))])
}
