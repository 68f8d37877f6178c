//! Convolution and its two gradients.

use anyhow::{Context, Result, ensure};
use qat_expr::Dim::Known;
use qat_expr::{Dim, show_dims};

use super::Declared::{self, Int, Ints};
use super::broadcast::{agree, common_type};
use super::layer::{LayerKind, LayerSpec};
use super::window::{AUTO_PAD, Window};
use super::{Backward, Operator};
use crate::context::InferenceContext;
use crate::fact::Fact;
use crate::graph::{Builder, Node};

/// The attributes of every convolution.
pub(super) const ATTRIBUTES: &[Declared] = &[
    AUTO_PAD,
    Ints("dilations"),
    Int("group"),
    Ints("kernel_shape"),
    Ints("pads"),
    Ints("strides"),
];

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("Conv", 2..=3, infer_conv)
        .attributes(ATTRIBUTES)
        .layer(LayerSpec::new(LayerKind::Convolution).with_bias(2))
        .parameters(&[1, 2])
        .gradient(conv_gradient),
    // Inputs: dy, the weight, and the shape of x.
    Operator::new("qat.ConvInputGrad", 3..=3, |ctx| {
        let x = ctx.input(2).as_shape()?;
        agree(
            &output_shape(ctx.node, &x, &ctx.float_input(1)?.shape)?,
            &ctx.input(0).shape,
        )?;
        Ok(vec![ctx.float_input(0)?.with_shape(x)])
    })
    .sized_by(&[2])
    .attributes(ATTRIBUTES)
    // ConvTranspose trains through this.
    .gradient_of(&[0, 1], |g, input| {
        Ok(match input {
            0 => g.op_like("Conv", &[&g.dy(), g.x(1)], g.ctx.node),
            _ => g.op_like(
                "qat.ConvWeightGrad",
                &[g.x(0), &g.dy(), &g.shape(g.x(1))],
                g.ctx.node,
            ),
        })
    })
    .body(input_gradient_body),
    // Inputs: dy, x, and the shape of the weight.
    Operator::new("qat.ConvWeightGrad", 3..=3, |ctx| {
        let weight = ctx.input(2).as_shape()?;
        agree(
            &output_shape(ctx.node, &ctx.float_input(1)?.shape, &weight)?,
            &ctx.input(0).shape,
        )?;
        Ok(vec![ctx.float_input(0)?.with_shape(weight)])
    })
    .sized_by(&[2])
    .attributes(ATTRIBUTES)
    .body(weight_gradient_body),
];

/// Reads the number of groups into which a convolution splits its channels.
pub fn groups(node: &Node) -> Result<usize> {
    let groups = node.int("group").unwrap_or(1);
    usize::try_from(groups)
        .ok()
        .filter(|&groups| groups > 0)
        .with_context(|| format!("group = {groups} is not valid"))
}

/// Reads the sliding window of a convolution whose weight has this shape.
pub fn window(node: &Node, weight: &[Dim]) -> Result<Window> {
    ensure!(
        weight.len() > 2,
        "its weight of shape {} has no spatial axis",
        show_dims(weight)
    );
    Window::parse(node, Some(&weight[2..]))
}

/// Returns the shape of a convolution's output, and checks that its input and weight fit together.
pub fn output_shape(node: &Node, x: &[Dim], weight: &[Dim]) -> Result<Vec<Dim>> {
    let window = window(node, weight)?;
    let groups = groups(node)?;
    let shape = window.output_shape(x, weight[0])?;
    let channels_fit = x[1].may_equal(weight[1] * Known(groups));
    let filters_fit = weight[0]
        .known()
        .is_none_or(|filters| filters % groups == 0);
    ensure!(
        channels_fit && filters_fit && weight.len() == x.len(),
        "an input of shape {} does not fit a weight of shape {} with group = {groups}",
        show_dims(x),
        show_dims(weight)
    );
    Ok(shape)
}

fn infer_conv(ctx: &InferenceContext) -> Result<Vec<Fact>> {
    let shape = output_shape(ctx.node, &ctx.float_input(0)?.shape, &ctx.input(1).shape)?;
    if let Some(bias) = ctx.optional(2) {
        agree(&bias.shape, &shape[1..2]).context("its bias does not fit its weight")?;
    }
    Ok(vec![Fact::new(common_type(ctx.present())?, shape)])
}

fn conv_gradient(g: &Backward, input: usize) -> Result<String> {
    let window = window(g.ctx.node, &g.ctx.input(1).shape)?;
    let like = g
        .ctx
        .node
        .clone()
        .with("kernel_shape", window.kernel.as_slice());
    Ok(match input {
        0 => g.op_like(
            "qat.ConvInputGrad",
            &[&g.dy(), g.x(1), &g.shape(g.x(0))],
            &like,
        ),
        1 => g.op_like(
            "qat.ConvWeightGrad",
            &[&g.dy(), g.x(0), &g.shape(g.x(1))],
            &like,
        ),
        _ => {
            let all_but_channels: Vec<i64> =
                (0..g.rank(0) as i64).filter(|&axis| axis != 1).collect();
            g.reduce("ReduceSum", &g.dy(), &all_but_channels, false)
        }
    })
}

/// Writes ConvInputGrad as a ConvTranspose without padding, cut to the input's size.
fn input_gradient_body(node: &Node, b: &Builder) -> Result<Vec<String>> {
    let [dy, weight, shape] = node.first_inputs();
    let window = Window::parse(node, None)?;
    let mut attributes = window.spacing();
    attributes.push(("group", groups(node)?.into()));
    let spread = b.op_with("ConvTranspose", &[dy, weight], &attributes);
    let geometry = window.write_geometry(b, shape, dy);
    Ok(vec![geometry.reach_to_input(b, &spread)])
}

/// Writes ConvWeightGrad as a convolution of `x` by `dy` that sums over the batch, with the strides
/// and dilations exchanged.
fn weight_gradient_body(node: &Node, b: &Builder) -> Result<Vec<String>> {
    let [dy, x] = node.first_inputs();
    let window = Window::parse(node, None)?;
    let groups = groups(node)?;
    let rank = window.rank() + 2;
    let geometry = window.write_geometry(b, &b.shape(x), dy);
    let per_group = b.div(&b.dim(x, 1), &b.indices([groups]));
    let padded = geometry.input_to_reach(b, x);

    // The batch becomes the channels of each group, and a group's channels become the batch.
    let grouped = b.reshape_to(
        &padded,
        &[
            &b.dim(x, 0),
            &b.indices([groups]),
            &per_group,
            &geometry.reach,
        ],
    );
    let swapped = b.swap_axes(&grouped, rank + 1, 0, 2);
    let images = b.reshape_to(&swapped, &[&per_group, &b.ints(&[-1]), &geometry.reach]);
    let filters = b.swap_axes(dy, rank, 0, 1);
    let attributes = [
        ("strides", window.dilations.as_slice().into()),
        ("dilations", window.strides.as_slice().into()),
        ("group", groups.into()),
    ];
    let sums = b.op_with("Conv", &[&images, &filters], &attributes);
    Ok(vec![b.swap_axes(&sums, rank, 0, 1)])
}
