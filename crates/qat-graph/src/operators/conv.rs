//! Convolution and its two gradients.

use anyhow::{Context, Result, ensure};

use super::Declared::{self, Int, Ints};
use super::broadcast::{agree, common_type};
use super::window::{AUTO_PAD, Window};
use super::{Backward, Operator};
use crate::operators::layer::{LayerKind, LayerSpec};
use crate::{Builder, Dim, Fact, Node, Site, show_dims};

const ATTRIBUTES: &[Declared] =
    &[AUTO_PAD, Ints("dilations"), Int("group"), Ints("kernel_shape"), Ints("pads"), Ints("strides")];

pub const OPERATORS: &[Operator] = &[
    Operator::new("Conv", 2..=3, infer_conv)
        .attributes(ATTRIBUTES)
        .layer(LayerSpec::new(LayerKind::Convolution).with_bias(2))
        .parameters(&[1, 2])
        .gradient(conv_gradient),
    // Inputs: dy, the weight, and the shape of x.
    Operator::new("qat.ConvInputGrad", 3..=3, |site| {
        let x = site.input(2).as_shape()?;
        agree(&output_shape(site.node, &x, &site.float_input(1)?.shape)?, &site.input(0).shape)?;
        Ok(vec![site.float_input(0)?.with_shape(x)])
    })
    .attributes(ATTRIBUTES)
    // ConvTranspose trains through this.
    .gradient_of(&[0, 1], |g, input| {
        Ok(match input {
            0 => g.op_like("Conv", &[&g.dy(), g.x(1)], g.site.node),
            _ => g.op_like("qat.ConvWeightGrad", &[g.x(0), &g.dy(), &g.shape(g.x(1))], g.site.node),
        })
    })
    .body(input_gradient_body),
    // Inputs: dy, x, and the shape of the weight.
    Operator::new("qat.ConvWeightGrad", 3..=3, |site| {
        let weight = site.input(2).as_shape()?;
        agree(&output_shape(site.node, &site.float_input(1)?.shape, &weight)?, &site.input(0).shape)?;
        Ok(vec![site.float_input(0)?.with_shape(weight)])
    })
    .attributes(ATTRIBUTES)
    .body(weight_gradient_body),
];

pub fn groups(node: &Node) -> Result<usize> {
    let groups = node.int("group").unwrap_or(1);
    usize::try_from(groups).ok().filter(|&groups| groups > 0).with_context(|| format!("group = {groups} is not valid"))
}

pub fn window(node: &Node, weight: &[Dim]) -> Result<Window> {
    ensure!(weight.len() > 2, "its weight of shape {} has no spatial axis", show_dims(weight));
    Window::parse(node, Some(&weight[2..]))
}

fn output_shape(node: &Node, x: &[Dim], weight: &[Dim]) -> Result<Vec<Dim>> {
    let (window, groups) = (window(node, weight)?, groups(node)?);
    let shape = window.output_shape(x, weight[0])?;
    let channels_fit =
        x[1].zip(weight[1]).is_none_or(|(given, per_group)| Some(given) == per_group.checked_mul(groups));
    ensure!(
        channels_fit && weight.len() == x.len() && weight[0].is_none_or(|filters| filters % groups == 0),
        "an input of shape {} does not fit a weight of shape {} with group = {groups}",
        show_dims(x),
        show_dims(weight)
    );
    Ok(shape)
}

fn infer_conv(site: &Site) -> Result<Vec<Fact>> {
    let shape = output_shape(site.node, &site.float_input(0)?.shape, &site.input(1).shape)?;
    if let Some(bias) = site.optional(2) {
        agree(&bias.shape, &shape[1..2]).context("its bias does not fit its weight")?;
    }
    Ok(vec![Fact::new(common_type(site.present())?, shape)])
}

fn conv_gradient(g: &Backward, input: usize) -> Result<String> {
    let window = window(g.site.node, &g.site.input(1).shape)?;
    let like = g.site.node.clone().with("kernel_shape", window.kernel.as_slice());
    Ok(match input {
        0 => g.op_like("qat.ConvInputGrad", &[&g.dy(), g.x(1), &g.shape(g.x(0))], &like),
        1 => g.op_like("qat.ConvWeightGrad", &[&g.dy(), g.x(0), &g.shape(g.x(1))], &like),
        _ => {
            g.reduce("ReduceSum", &g.dy(), &(0..g.rank(0) as i64).filter(|&axis| axis != 1).collect::<Vec<_>>(), false)
        }
    })
}

fn input_gradient_body(node: &Node, b: &Builder) -> Result<Vec<String>> {
    let ([dy, weight, shape], window) =
        ([0, 1, 2].map(|index| node.inputs[index].as_str()), Window::parse(node, None)?);
    let attributes = [window.spacing(), vec![("group", groups(node)?.into())]].concat();
    let spread = b.op_with("ConvTranspose", &[dy, weight], &attributes);
    Ok(vec![window.write_geometry(b, shape, dy).reach_to_input(b, &spread)])
}

/// A convolution of `x` by `dy` that sums over the batch, with strides and dilations exchanged.
fn weight_gradient_body(node: &Node, b: &Builder) -> Result<Vec<String>> {
    let (dy, x, window) = (node.inputs[0].as_str(), node.inputs[1].as_str(), Window::parse(node, None)?);
    let (groups, rank) = (groups(node)?, window.rank() + 2);
    let geometry = window.write_geometry(b, &b.shape(x), dy);
    let per_group = b.div(&b.dim(x, 1), &b.indices([groups]));
    let padded = geometry.input_to_reach(b, x);
    let grouped = b.reshape_to(&padded, &[&b.dim(x, 0), &b.indices([groups]), &per_group, &geometry.reach]);
    let images = b.reshape_to(&b.swap_axes(&grouped, rank + 1, 0, 2), &[&per_group, &b.ints(&[-1]), &geometry.reach]);
    let attributes = [
        ("strides", window.dilations.as_slice().into()),
        ("dilations", window.strides.as_slice().into()),
        ("group", groups.into()),
    ];
    let sums = b.op_with("Conv", &[&images, &b.swap_axes(dy, rank, 0, 1)], &attributes);
    Ok(vec![b.swap_axes(&sums, rank, 0, 1)])
}
