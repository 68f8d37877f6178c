//! Resize and its gradient. Both are linear, and work on one axis at a time.

mod sampling;
mod target;

use anyhow::{Result, ensure};

use super::Declared::{self, Choice, Float, Int, Ints};
use super::broadcast::agree;
use super::indexing::product_of_sizes;
use super::{Backward, Operator};
use crate::{Builder, DType, Fact, Node, Site, Tensor};
pub use sampling::{AxisWeights, axis_weights};
use target::{Target, crops, keeps_aspect_ratio, resized_axes};

const TRANSFORMATIONS: &[&str] = &[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
];

/// The first is the gradient's own, and tells its body that it has sizes and no scales.
const GRADIENT_ATTRIBUTES: &[Declared] = &[
    Int("by_sizes"),
    Int("antialias"),
    Ints("axes"),
    Choice("coordinate_transformation_mode", TRANSFORMATIONS),
    Float("cubic_coeff_a"),
    Int("exclude_outside"),
    Float("extrapolation_value"),
    Choice("keep_aspect_ratio_policy", &["stretch", "not_larger", "not_smaller"]),
    Choice("mode", &["nearest", "linear", "cubic"]),
    Choice("nearest_mode", &["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
];

pub const OPERATORS: &[Operator] = &[
    Operator::new("Resize", 1..=4, infer_resize)
        .attributes(GRADIENT_ATTRIBUTES.split_at(1).1)
        .settings(&[1, 2, 3])
        // Opset 11 needed empty tensors where later ones leave an input out.
        .expand_for(
            |site| (1..4).any(|index| site.optional(index).is_some() && given(site, index).is_none()),
            |site, b| {
                let name = |index| if index == 0 || given(site, index).is_some() { site.name(index) } else { "" };
                Ok(vec![b.op_like("Resize", &(0..site.inputs.len()).map(name).collect::<Vec<_>>(), site.node)])
            },
        )
        .gradient_of(&[0], resize_gradient),
    // Inputs: dy, then roi, scales and sizes (empty where Resize has none), and the shape of x.
    Operator::new("qat.ResizeGrad", 5..=5, |site| {
        let (dy, shape) = (site.float_input(0)?, site.input(4).as_shape()?);
        agree(&Target::of(site, &shape)?.shape, &dy.shape)?;
        Ok(vec![dy.with_shape(shape)])
    })
    .attributes(GRADIENT_ATTRIBUTES)
    .body(gradient_body),
];

/// An optional input, unless it is empty.
fn given<'a>(site: &Site<'a>, index: usize) -> Option<&'a Fact> {
    site.optional(index).filter(|fact| fact.count() != Some(0))
}

fn is_nearest(node: &Node) -> bool {
    node.text("mode").is_none_or(|mode| mode == "nearest")
}

fn infer_resize(site: &Site) -> Result<Vec<Fact>> {
    let x = site.input(0);
    ensure!(x.dtype.is_float() || is_nearest(site.node), "for {}, only mode = 'nearest' is supported", x.dtype);
    Ok(vec![x.with_shape(Target::of(site, &x.shape)?.shape)])
}

fn resize_gradient(g: &Backward, _: usize) -> Result<String> {
    let or_empty =
        |index| given(&g.site, index).map_or_else(|| g.constant(Tensor::from_f32(&[0], vec![])), |_| g.x(index).into());
    let like = g.site.node.clone().with("axes", resized_axes(g.site.node, g.rank(0))?.as_slice());
    let like = like.with("by_sizes", given(&g.site, 3).is_some());
    Ok(g.op_like("qat.ResizeGrad", &[&g.dy(), &or_empty(1), &or_empty(2), &or_empty(3), &g.shape(g.x(0))], &like))
}

fn gradient_body(node: &Node, b: &Builder) -> Result<Vec<String>> {
    let axes = node.ints("axes").unwrap_or_default();
    let sum_back = |dy: String, (at, &axis): (usize, &i64)| {
        let (outer, inner) = (product_of_sizes(b, &dy, 0, Some(axis)), product_of_sizes(b, &dy, axis + 1, None));
        let weights = weights_in_body(node, b, axes, at);
        let sums = b.op("MatMul", &[&weights, &b.reshape_to(&dy, &[&outer, &b.dim(&dy, axis), &inner])]);
        b.reshape_to(&sums, &[&b.dims(&dy, 0, Some(axis)), &b.dim(&weights, 0), &b.dims(&dy, axis + 1, None)])
    };
    Ok(vec![axes.iter().enumerate().fold(node.inputs[0].clone(), sum_back)])
}

/// What each input position along `axes[at]` gives to each output position: the rows of an identity matrix, resized.
///
/// The rows are laid out as images, the form that onnxruntime takes in every mode. Their height is resized too: like
/// the axis that decides the scale if the aspect ratio is kept, and otherwise from 1 to 2, since onnxruntime merely
/// copies an input whose shape does not change.
fn weights_in_body(node: &Node, b: &Builder, axes: &[i64], at: usize) -> String {
    let [roi, scales, sizes, shape] = [1, 2, 3, 4].map(|index| node.inputs[index].as_str());
    let (inputs, one) = (b.gather(shape, &b.ints(axes), 0), b.ints(&[1]));
    let own = |values: &str, offset: usize| b.gather(values, &b.indices([offset + at]), 0);
    let floats = |values: &[f32]| b.constant(Tensor::from_f32(&[values.len()], values.to_vec()));
    let (height, new_height) = match keeps_aspect_ratio(node).filter(|_| node.flag("by_sizes")) {
        Some(policy) => {
            let [to, from] = [sizes, &inputs].map(|sizes| b.cast(sizes, DType::Float32));
            let deciding = b.op(if policy == "not_larger" { "ArgMin" } else { "ArgMax" }, &[&b.div(&to, &from)]);
            (b.gather(&inputs, &deciding, 0), b.gather(sizes, &deciding, 0))
        }
        None => (one.clone(), b.ints(&[2])),
    };

    let (width, positions) = (own(&inputs, 0), b.range(&own(&inputs, 0)));
    let identity = b.cast(&b.op("Equal", &[&b.unsqueeze(&positions, &[1, 2, 3]), &positions]), DType::Float32);
    let images = b.op("Expand", &[&identity, &b.concat(&[&height, &one], 0)]);
    let roi = match crops(node) {
        true => b.concat(&[&floats(&[0.0]), &own(roi, 0), &floats(&[1.0]), &own(roi, axes.len())], 0),
        false => String::new(),
    };
    let mut like = node.clone().with("axes", vec![2, 3]).with("extrapolation_value", 0.0);
    like.remove_attribute("by_sizes");
    let resized = match node.flag("by_sizes") {
        true => b.op_like("Resize", &[&images, &roi, "", &b.concat(&[&new_height, &own(sizes, 0)], 0)], &like),
        false => b.op_like("Resize", &[&images, &roi, &b.concat(&[&floats(&[2.0]), &own(scales, 0)], 0)], &like),
    };
    b.reshape_to(&b.gather(&resized, &b.int(0), 2), &[&width, &b.dim(&resized, 3)])
}
