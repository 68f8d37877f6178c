//! Resize and its gradient. Both are linear, and work on one axis at a time.

mod sampling;
mod target;

use anyhow::{Result, ensure};
use qat_expr::DType;

use super::Declared::{self, Choice, Float, Int, Ints};
use super::broadcast::agree;
use super::indexing::product_of_sizes;
use super::{Backward, Operator};
use crate::context::InferenceContext;
use crate::fact::Fact;
use crate::graph::{Builder, Node};
use crate::tensor::Tensor;
pub use sampling::{AxisWeights, axis_weights};
use target::{Target, aspect_ratio_policy, crops, resized_axes};

/// The ways in which an output position can map to a place in the input.
const TRANSFORMATIONS: &[&str] = &[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
];

/// The attributes of ResizeGrad. The first is its own, and tells its body that it has sizes and no
/// scales. The rest are those of Resize.
const GRADIENT_ATTRIBUTES: &[Declared] = &[
    Int("by_sizes"),
    Int("antialias"),
    Ints("axes"),
    Choice("coordinate_transformation_mode", TRANSFORMATIONS),
    Float("cubic_coeff_a"),
    Int("exclude_outside"),
    Float("extrapolation_value"),
    Choice(
        "keep_aspect_ratio_policy",
        &["stretch", "not_larger", "not_smaller"],
    ),
    Choice("mode", &["nearest", "linear", "cubic"]),
    Choice(
        "nearest_mode",
        &["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"],
    ),
];

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("Resize", 1..=4, infer_resize)
        .sized_by(&[1, 2, 3])
        .attributes(GRADIENT_ATTRIBUTES.split_at(1).1)
        .settings(&[ROI, SCALES, SIZES])
        // Opset 11 needed empty tensors where later ones leave an input out.
        .expand_for(has_empty_input, without_empty_inputs)
        .gradient_of(&[0], resize_gradient),
    // Inputs: dy, then roi, scales and sizes (empty where Resize has none), and the shape of x.
    Operator::new("qat.ResizeGrad", 5..=5, |ctx| {
        let dy = ctx.float_input(0)?;
        let shape = ctx.input(4).as_shape()?;
        agree(&Target::of(ctx, &shape)?.shape, &dy.shape)?;
        Ok(vec![dy.with_shape(shape)])
    })
    .sized_by(&[1, 2, 3, 4])
    .attributes(GRADIENT_ATTRIBUTES)
    .body(gradient_body),
];

/// The position of the input `roi`, the region that `tf_crop_and_resize` takes.
const ROI: usize = 1;
/// The position of the input `scales`.
const SCALES: usize = 2;
/// The position of the input `sizes`.
const SIZES: usize = 3;

/// Returns an optional input, unless it was left out or is empty.
fn given<'a>(ctx: &InferenceContext<'a>, index: usize) -> Option<&'a Fact> {
    ctx.optional(index).filter(|fact| fact.count() != Some(0))
}

fn has_empty_input(ctx: &InferenceContext) -> bool {
    [ROI, SCALES, SIZES]
        .into_iter()
        .any(|index| ctx.optional(index).is_some() && given(ctx, index).is_none())
}

fn without_empty_inputs(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let name = |index| {
        if index == 0 || given(ctx, index).is_some() {
            ctx.name(index)
        } else {
            ""
        }
    };
    let inputs: Vec<&str> = (0..ctx.inputs.len()).map(name).collect();
    Ok(vec![b.op_like("Resize", &inputs, ctx.node)])
}

fn is_nearest(node: &Node) -> bool {
    node.text("mode").is_none_or(|mode| mode == "nearest")
}

fn infer_resize(ctx: &InferenceContext) -> Result<Vec<Fact>> {
    let x = ctx.input(0);
    ensure!(
        x.dtype.is_float() || is_nearest(ctx.node),
        "for {}, only mode = 'nearest' is supported",
        x.dtype
    );
    Ok(vec![x.with_shape(Target::of(ctx, &x.shape)?.shape)])
}

fn resize_gradient(g: &Backward, _: usize) -> Result<String> {
    let node = g.ctx.node;
    let or_empty = |index| match given(&g.ctx, index) {
        Some(_) => g.x(index).into(),
        None => g.constant(Tensor::from_f32(&[0], vec![])),
    };
    let like = node
        .clone()
        .with("axes", resized_axes(node, g.rank(0))?.as_slice())
        .with("by_sizes", given(&g.ctx, SIZES).is_some());
    let inputs: [&str; 5] = [
        &g.dy(),
        &or_empty(ROI),
        &or_empty(SCALES),
        &or_empty(SIZES),
        &g.shape(g.x(0)),
    ];
    Ok(g.op_like("qat.ResizeGrad", &inputs, &like))
}

/// Writes ResizeGrad as one matrix product for each resized axis.
fn gradient_body(node: &Node, b: &Builder) -> Result<Vec<String>> {
    let axes = node.ints("axes").unwrap_or_default();
    let mut dy = node.inputs[0].clone();
    for (at, &axis) in axes.iter().enumerate() {
        let outer = product_of_sizes(b, &dy, 0, Some(axis));
        let inner = product_of_sizes(b, &dy, axis + 1, None);
        let weights = weights_in_body(node, b, axes, at);
        let matrices = b.reshape_to(&dy, &[&outer, &b.dim(&dy, axis), &inner]);
        let sums = b.op("MatMul", &[&weights, &matrices]);
        dy = b.reshape_to(
            &sums,
            &[
                &b.dims(&dy, 0, Some(axis)),
                &b.dim(&weights, 0),
                &b.dims(&dy, axis + 1, None),
            ],
        );
    }
    Ok(vec![dy])
}

/// Writes the matrix of what each input position along `axes[at]` gives to each output position.
/// It is the rows of an identity matrix, resized.
///
/// The rows are laid out as images, the form that onnxruntime takes in every mode. Their height is
/// resized too: like the axis that decides the scale if the aspect ratio is kept, and otherwise
/// from 1 to 2, since onnxruntime merely copies an input whose shape does not change.
fn weights_in_body(node: &Node, b: &Builder, axes: &[i64], at: usize) -> String {
    let [_, roi, scales, sizes, shape] = node.first_inputs();
    let by_sizes = node.flag("by_sizes");
    let input_sizes = b.gather(shape, &b.ints(axes), 0);
    let one = b.ints(&[1]);
    let element = |values: &str, index: usize| b.gather(values, &b.indices([index]), 0);
    let float_vector = |value: f32| b.constant(Tensor::from_f32(&[1], vec![value]));
    let (height, new_height) = match aspect_ratio_policy(node) {
        Some(policy) if by_sizes => {
            let ratios = b.div(
                &b.cast(sizes, DType::Float32),
                &b.cast(&input_sizes, DType::Float32),
            );
            let deciding = b.op(
                if policy == "not_larger" {
                    "ArgMin"
                } else {
                    "ArgMax"
                },
                &[&ratios],
            );
            (
                b.gather(&input_sizes, &deciding, 0),
                b.gather(sizes, &deciding, 0),
            )
        }
        _ => (one.clone(), b.ints(&[2])),
    };

    let width = element(&input_sizes, at);
    let positions = b.range(&width);
    let is_diagonal = b.op("Equal", &[&b.unsqueeze(&positions, &[1, 2, 3]), &positions]);
    let identity = b.cast(&is_diagonal, DType::Float32);
    let images = b.op("Expand", &[&identity, &b.concat(&[&height, &one], 0)]);
    let roi = if crops(node) {
        b.concat(
            &[
                &float_vector(0.0),
                &element(roi, at),
                &float_vector(1.0),
                &element(roi, axes.len() + at),
            ],
            0,
        )
    } else {
        String::new()
    };

    let mut like = node
        .clone()
        .with("axes", vec![2, 3])
        .with("extrapolation_value", 0.0);
    like.remove_attribute("by_sizes");
    let resized = if by_sizes {
        let sizes = b.concat(&[&new_height, &element(sizes, at)], 0);
        b.op_like("Resize", &[&images, &roi, "", &sizes], &like)
    } else {
        let scales = b.concat(&[&float_vector(2.0), &element(scales, at)], 0);
        b.op_like("Resize", &[&images, &roi, &scales], &like)
    };
    let first_rows = b.gather(&resized, &b.int(0), 2);
    b.reshape_to(&first_rows, &[&width, &b.dim(&resized, 3)])
}
