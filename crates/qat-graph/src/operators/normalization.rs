//! Normalization layers.

use anyhow::{Result, ensure};
use qat_expr::Dim::Known;
use qat_expr::show_dims;

use super::Declared::{self, Float, Int, Ints};
use super::Operator;
use super::attributes::positive_count;
use super::broadcast::{agree, check_fits};
use super::indexing::product_of_sizes;
use super::reduce::root_of_squares;
use super::standardize::{Statistic, standardize};
use crate::context::InferenceContext;
use crate::graph::Builder;

/// The attributes of layer and RMS normalization. Statistics are float32 whatever `stash_type`
/// says, like everything else.
const LAYER_ATTRIBUTES: &[Declared] = &[Int("axis"), Float("epsilon"), Int("stash_type")];

/// Defines RMS normalization under one of its names.
const fn root_mean_square(kind: &'static str) -> Operator {
    Operator::composite(kind, 2..=2, |ctx, b| {
        let normalized = normalize_from_axis(ctx, b, Statistic::RootMeanSquare)?;
        Ok(vec![normalized.y, normalized.inverse_deviation])
    })
    .attributes(LAYER_ATTRIBUTES)
    .parameters(&[1])
}

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    Operator::composite("BatchNormalization", 5..=5, expand_batch_normalization)
        .attributes(&[Float("epsilon"), Float("momentum"), Int("training_mode")])
        .parameters(&[1, 2])
        .settings(&[3, 4]),
    Operator::composite("LayerNormalization", 2..=3, expand_layer_normalization)
        .outputs(3)
        .attributes(LAYER_ATTRIBUTES)
        .parameters(&[1, 2]),
    root_mean_square("RMSNormalization"),
    // ONNX Runtime's name for it, which it registers in the default domain.
    root_mean_square("SimplifiedLayerNormalization").outputs(2),
    root_mean_square("com.microsoft.SimplifiedLayerNormalization").outputs(2),
    Operator::composite(
        "InstanceNormalization",
        3..=3,
        expand_instance_normalization,
    )
    .attributes(&[Float("epsilon")])
    .parameters(&[1, 2]),
    Operator::composite("GroupNormalization", 3..=3, expand_group_normalization)
        .attributes(&[Float("epsilon"), Int("num_groups"), Int("stash_type")])
        .parameters(&[1, 2]),
    Operator::composite("LpNormalization", 1..=1, expand_lp_normalization)
        .attributes(&[Int("axis"), Int("p")]),
    Operator::composite("MeanVarianceNormalization", 1..=1, |ctx, b| {
        ctx.float_input(0)?;
        let axes = ctx.node.ints("axes").unwrap_or(&[0, 2, 3]);
        let mean = |x: &str| b.reduce("ReduceMean", x, axes, true);
        let centered = b.sub(ctx.name(0), &mean(ctx.name(0)));
        let deviation = root_of_squares(b, &mean(&b.mul(&centered, &centered)));
        Ok(vec![b.div(
            &centered,
            &b.add(
                &deviation,
                &b.float(ctx.node.float("epsilon").unwrap_or(1e-9)),
            ),
        )])
    })
    .attributes(&[Ints("axes"), Float("epsilon")]),
    Operator::composite("LRN", 1..=1, expand_local_response).attributes(&[
        Float("alpha"),
        Float("beta"),
        Float("bias"),
        Int("size"),
    ]),
];

fn epsilon(ctx: &InferenceContext) -> f32 {
    ctx.node.float("epsilon").unwrap_or(1e-5)
}

/// A normalization over the last axes of a tensor, with its gain and bias.
pub struct Normalization<'a> {
    /// How many axes are normalized together.
    pub axes: usize,
    /// What the input is divided by.
    pub statistic: Statistic,
    /// What is added under the root, so that the divisor is never 0.
    pub epsilon: f32,
    /// The factor of the normalized values.
    pub gain: &'a str,
    /// What is added after the gain.
    pub bias: Option<&'a str>,
}

/// The outputs of a [`Normalization`].
pub struct Normalized {
    /// The result.
    pub y: String,
    /// The mean of the input.
    pub mean: String,
    /// The reciprocal of the [`Statistic`].
    pub inverse_deviation: String,
}

impl Normalization<'_> {
    /// Writes the normalization of `x`.
    pub fn apply(&self, b: &Builder, x: &str) -> Normalized {
        let (standard, inverse_deviation) =
            standardize(b, x, self.axes, self.statistic, self.epsilon);
        let axes: Vec<i64> = (-(self.axes as i64)..0).collect();
        let mean = b.reduce("ReduceMean", x, &axes, true);
        let y = b.add_bias(&b.mul(&standard, self.gain), self.bias);
        Normalized {
            y,
            mean,
            inverse_deviation,
        }
    }
}

/// Normalizes the first input over the axes from the node's `axis` on.
fn normalize_from_axis(
    ctx: &InferenceContext,
    b: &Builder,
    statistic: Statistic,
) -> Result<Normalized> {
    let x = ctx.float_input(0)?;
    check_fits(ctx, &[1, 2], &x.shape)?;
    let axes = x.rank() - ctx.axis(-1)?;
    let normalization = Normalization {
        axes,
        statistic,
        epsilon: epsilon(ctx),
        gain: ctx.name(1),
        bias: ctx.node.input(2),
    };
    Ok(normalization.apply(b, ctx.name(0)))
}

fn expand_layer_normalization(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let normalized = normalize_from_axis(ctx, b, Statistic::StandardDeviation)?;
    Ok(vec![
        normalized.y,
        normalized.mean,
        normalized.inverse_deviation,
    ])
}

fn expand_instance_normalization(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let x = ctx.float_input(0)?;
    ensure!(
        x.rank() > 2,
        "its input of shape {} has no spatial axis",
        show_dims(&x.shape)
    );
    for fact in ctx.present().skip(1) {
        agree(&fact.shape, &x.shape[1..2])?;
    }
    let normalization = Normalization {
        axes: x.rank() - 2,
        statistic: Statistic::StandardDeviation,
        epsilon: epsilon(ctx),
        gain: &per_channel(b, ctx.name(1), x.rank()),
        bias: Some(&per_channel(b, ctx.name(2), x.rank())),
    };
    Ok(vec![normalization.apply(b, ctx.name(0)).y])
}

/// Expands GroupNormalization. Opset 18 has a gain and a bias for each group, and later ones for
/// each channel. Their length tells which.
fn expand_group_normalization(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let x = ctx.float_input(0)?;
    let groups = positive_count(ctx.node, "num_groups")?;
    ensure!(
        x.rank() > 1,
        "its input of shape {} has no channel axis",
        show_dims(&x.shape)
    );
    if let Known(channels) = x.shape[1] {
        ensure!(
            channels.is_multiple_of(groups),
            "its {channels} channels do not form {groups} equal groups"
        );
    }
    for fact in ctx
        .present()
        .skip(1)
        .filter(|fact| fact.shape != [Known(groups)])
    {
        agree(&fact.shape, &x.shape[1..2])?;
    }
    let input = ctx.name(0);
    let count = b.indices([groups]);
    let members = b.div(&b.dim(input, 1), &count);
    let grouped = b.reshape_to(
        input,
        &[&b.dim(input, 0), &count, &members, &b.dims(input, 2, None)],
    );
    let shape = b.ints(&[vec![groups as i64, -1], vec![1; x.rank() - 2]].concat());
    let normalization = Normalization {
        axes: x.rank() - 1,
        statistic: Statistic::StandardDeviation,
        epsilon: epsilon(ctx),
        gain: &b.reshape(ctx.name(1), &shape),
        bias: Some(&b.reshape(ctx.name(2), &shape)),
    };
    let y = normalization.apply(b, &grouped).y;
    Ok(vec![b.reshape(&y, &b.shape(input))])
}

/// Expands LRN, which divides by a power of the mean square over neighbouring channels.
fn expand_local_response(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let fact = ctx.float_input(0)?;
    let size = positive_count(ctx.node, "size")? as i64;
    ensure!(
        fact.rank() > 1,
        "its input of shape {} has no channel axis",
        show_dims(&fact.shape)
    );
    let alpha = ctx.node.float("alpha").unwrap_or(1e-4);
    let beta = ctx.node.float("beta").unwrap_or(0.75);
    let bias = ctx.node.float("bias").unwrap_or(1.0);

    // With the channels as the rows of an image, a pool takes the means.
    let x = ctx.name(0);
    let shape = [
        b.dim(x, 0),
        b.ints(&[1]),
        b.dim(x, 1),
        product_of_sizes(b, x, 2, None),
    ];
    let squares = b.reshape(&b.mul(x, x), &b.concat_all(&shape, 0));
    let padded = b.op(
        "Pad",
        &[
            &squares,
            &b.ints(&[0, 0, (size - 1) / 2, 0, 0, 0, size / 2, 0]),
        ],
    );
    let pooled = b.op_with(
        "AveragePool",
        &[&padded],
        &[("kernel_shape", vec![size, 1].into())],
    );
    let means = b.reshape(&pooled, &b.shape(x));
    let base = b.add(&b.scaled(&means, alpha), &b.float(bias));
    Ok(vec![b.div(x, &b.op("Pow", &[&base, &b.float(beta)]))])
}

/// Expands LpNormalization. A zero vector stays as it is.
fn expand_lp_normalization(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let x = ctx.name(0);
    let axis = ctx.axis(-1)? as i64;
    let order = ctx.node.int("p").unwrap_or(2);
    ensure!(
        matches!(order, 1 | 2),
        "p = {order} is not supported (only 1, 2)"
    );
    let total = |terms: &str| b.reduce("ReduceSum", terms, &[axis], true);
    let norm = if order == 1 {
        total(&b.op("Abs", &[x]))
    } else {
        root_of_squares(b, &total(&b.mul(x, x)))
    };
    let is_zero = b.op("Equal", &[&norm, &b.float(0.0)]);
    let divisor = b.op("Where", &[&is_zero, &b.float(1.0), &norm]);
    Ok(vec![b.div(x, &divisor)])
}

/// Shapes one value per channel so that it broadcasts over a tensor of this rank.
fn per_channel(b: &Builder, values: &str, rank: usize) -> String {
    b.unsqueeze(values, &(1..rank as i64 - 1).collect::<Vec<_>>())
}

/// Expands BatchNormalization as it runs in inference. Folding its inputs to one gain and one shift
/// first rounds as onnxruntime does.
fn expand_batch_normalization(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    ensure!(
        !ctx.node.flag("training_mode"),
        "training_mode is on; export the model for inference"
    );
    let x = ctx.float_input(0)?;
    let channels = x.shape.get(1).copied().unwrap_or(Known(1));
    for fact in ctx.present().skip(1) {
        agree(&fact.shape, &[channels])?;
    }
    let [input, scale, bias, mean, variance] = ctx.node.first_inputs();
    let deviation = b.op("Sqrt", &[&b.add(variance, &b.float(epsilon(ctx)))]);
    let gain = b.mul(&b.op("Reciprocal", &[&deviation]), scale);
    let shift = b.sub(bias, &b.mul(mean, &gain));
    let scaled = b.mul(input, &per_channel(b, &gain, x.rank()));
    Ok(vec![b.add(&scaled, &per_channel(b, &shift, x.rank()))])
}
