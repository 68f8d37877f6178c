//! Max and average pooling, and their gradients.

use anyhow::{Result, ensure};
use qat_expr::Dim::Unknown;
use qat_expr::{DType, Dim};

use super::Declared::{self, Int, Ints};
use super::attributes::count_or;
use super::broadcast::agree;
use super::gather::scatter_flat;
use super::window::{AUTO_PAD, Window, WindowAxis};
use super::{Operator, Role};
use crate::context::InferenceContext;
use crate::fact::Fact;
use crate::graph::{Builder, Node};
use crate::tensor::Tensor;

const MAX_POOL_ATTRIBUTES: &[Declared] = &[
    AUTO_PAD,
    Int("ceil_mode"),
    Ints("dilations"),
    Ints("kernel_shape"),
    Ints("pads"),
    Int("storage_order"),
    Ints("strides"),
];
const AVERAGE_ATTRIBUTES: &[Declared] = &[
    AUTO_PAD,
    Int("ceil_mode"),
    Int("count_include_pad"),
    Ints("dilations"),
    Ints("kernel_shape"),
    Ints("pads"),
    Ints("strides"),
];

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("MaxPool", 1..=1, |ctx| {
        let y = ctx
            .input(0)
            .with_shape(pooled(ctx.node, &ctx.input(0).shape)?);
        Ok(vec![y.clone(), y.with_dtype(DType::Int64)])
    })
    .outputs(2)
    .attributes(MAX_POOL_ATTRIBUTES)
    .role(Role::Move)
    .gradient(|g, _| Ok(g.op_like("qat.MaxPoolGrad", &[&g.dy(), g.x(0)], g.ctx.node))),
    // Inputs: dy and x. Each window's gradient goes to its first maximum.
    Operator::new("qat.MaxPoolGrad", 2..=2, |ctx| {
        infer_gradient(ctx, ctx.float_input(1)?.shape.clone())
    })
    .attributes(MAX_POOL_ATTRIBUTES)
    .body(max_gradient_body),
    Operator::new("AveragePool", 1..=1, |ctx| {
        check_overhang(ctx)?;
        Ok(vec![
            ctx.float_input(0)?
                .with_shape(pooled(ctx.node, &ctx.input(0).shape)?),
        ])
    })
    .attributes(AVERAGE_ATTRIBUTES)
    .gradient(|g, _| {
        Ok(g.op_like(
            "qat.AveragePoolGrad",
            &[&g.dy(), &g.shape(g.x(0))],
            g.ctx.node,
        ))
    }),
    // Inputs: dy and the shape of x.
    Operator::new("qat.AveragePoolGrad", 2..=2, |ctx| {
        infer_gradient(ctx, ctx.input(1).as_shape()?)
    })
    .sized_by(&[1])
    .attributes(AVERAGE_ATTRIBUTES)
    .body(average_gradient_body),
    Operator::composite("GlobalAveragePool", 1..=1, |ctx, b| {
        Ok(vec![b.reduce(
            "ReduceMean",
            ctx.name(0),
            &spatial_axes(ctx)?,
            true,
        )])
    }),
    Operator::composite("GlobalMaxPool", 1..=1, expand_global_max_pool),
    Operator::composite("LpPool", 1..=1, expand_norm_pool).attributes(&[
        AUTO_PAD,
        Int("ceil_mode"),
        Ints("dilations"),
        Ints("kernel_shape"),
        Int("p"),
        Ints("pads"),
        Ints("strides"),
    ]),
    Operator::composite("GlobalLpPool", 1..=1, |ctx, b| {
        let axes = spatial_axes(ctx)?;
        norm(ctx, b, |powers| b.reduce("ReduceSum", powers, &axes, true))
    })
    .attributes(&[Int("p")]),
];

/// Writes the `p`-norm, with the sum that `total` writes. A norm of 0 passes no gradient.
fn norm(
    ctx: &InferenceContext,
    b: &Builder,
    total: impl Fn(&str) -> String,
) -> Result<Vec<String>> {
    ctx.float_input(0)?;
    let p = count_or(ctx.node, "p", 2)? as f32;
    let sums = total(&b.op("Pow", &[&b.op("Abs", &[ctx.name(0)]), &b.float(p)]));
    let zero = b.float(0.0);
    let is_zero = b.op("Equal", &[&sums, &zero]);
    let nonzero = b.op("Where", &[&is_zero, &b.float(1.0), &sums]);
    let roots = b.op("Pow", &[&nonzero, &b.float(p.recip())]);
    Ok(vec![b.op("Where", &[&is_zero, &zero, &roots])])
}

/// Pads first, so that every window's mean has the same divisor.
fn expand_norm_pool(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let window = Window::parse(ctx.node, None)?;
    let mut like = ctx.node.clone();
    like.remove_attribute("p");
    let mut unpadded = window.spacing();
    unpadded.push(("kernel_shape", window.kernel.as_slice().into()));
    norm(ctx, b, |powers| {
        let geometry = window.write_geometry(
            b,
            &b.shape(powers),
            &b.op_like("AveragePool", &[powers], &like),
        );
        let means = b.op_with(
            "AveragePool",
            &[&geometry.input_to_reach(b, powers)],
            &unpadded,
        );
        b.scaled(
            &means,
            window.kernel.iter().map(|&size| size as f32).product(),
        )
    })
}

/// Picks each plane's maximum by its position, so that the first maximum takes the gradient.
/// ReduceMax would share it among equal ones.
fn expand_global_max_pool(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let x = ctx.name(0);
    let ones = b.ints(&vec![1; spatial_axes(ctx)?.len()]);
    let any_size = b.ints(&[-1]);
    let plane_size = b.reduce("ReduceProd", &b.dims(x, 2, None), &[], true);
    let planes = b.reshape_to(x, &[&any_size, &plane_size]);
    let first_maximum = b.op_with(
        "ArgMax",
        &[&planes],
        &[("axis", 1.into()), ("keepdims", 0.into())],
    );
    let plane_starts = b.mul(&b.range(&b.dim(&planes, 0)), &b.dim(&planes, 1));
    let positions = b.add(&plane_starts, &first_maximum);
    let maxima = b.gather(&b.reshape(x, &any_size), &positions, 0);
    Ok(vec![
        b.reshape_to(&maxima, &[&b.dims(x, 0, Some(2)), &ones]),
    ])
}

fn spatial_axes(ctx: &InferenceContext) -> Result<Vec<i64>> {
    let rank = ctx.input(0).rank();
    ensure!(rank > 2, "its input has rank {rank}, and no spatial axis");
    Ok((2..rank as i64).collect())
}

/// Returns the shape of a pool's output for an input of shape `x`.
fn pooled(node: &Node, x: &[Dim]) -> Result<Vec<Dim>> {
    Window::parse(node, None)?.output_shape(x, x.get(1).copied().unwrap_or(Unknown))
}

/// Refuses the one form of AveragePool whose result nothing settles.
///
/// With `count_include_pad`, ONNX's reference also counts what `ceil_mode` adds beyond the padding,
/// and onnxruntime does not. PyTorch, which such pools come from, sides with onnxruntime, but it
/// has no dilated average.
fn check_overhang(ctx: &InferenceContext) -> Result<()> {
    if !ctx.node.flag("count_include_pad") {
        return Ok(());
    }
    let Ok(shape) = ctx.input(0).sizes() else {
        return Ok(());
    };
    let axes = Window::parse(ctx.node, None)?.axes(&shape)?;
    let is_disputed = |axis: &WindowAxis| {
        axis.dilation > 1 && axis.reach() > axis.pad_before + axis.input + axis.pad_after
    };
    ensure!(
        !axes.iter().any(is_disputed),
        "ONNX and onnxruntime disagree on count_include_pad for a dilated window that ceil_mode \
         takes past the padding; pad the input explicitly"
    );
    Ok(())
}

/// The shape rule of a pool's gradient, for a forward input of shape `x`.
fn infer_gradient(ctx: &InferenceContext, x: Vec<Dim>) -> Result<Vec<Fact>> {
    agree(&pooled(ctx.node, &x)?, &ctx.input(0).shape)?;
    Ok(vec![ctx.float_input(0)?.with_shape(x)])
}

/// Writes MaxPoolGrad with the indices that MaxPool gives as its second output.
fn max_gradient_body(node: &Node, b: &Builder) -> Result<Vec<String>> {
    let [dy, x] = node.first_inputs();
    let row_major = node.clone().with("storage_order", 0);
    let outputs = b.multi("MaxPool", &[x], &row_major.attributes, 2);
    Ok(vec![scatter_flat(b, dy, &outputs[1], &b.shape(x))])
}

/// Writes AveragePoolGrad with convolutions: one by ones counts each window's terms, and a
/// transposed one hands out the shares.
fn average_gradient_body(node: &Node, b: &Builder) -> Result<Vec<String>> {
    let [dy, shape] = node.first_inputs();
    let window = Window::parse(node, None)?;
    let geometry = window.write_geometry(b, shape, dy);
    let ones = |sizes: &str| {
        b.filled(
            &b.concat(&[&b.ints(&[1, 1]), sizes], 0),
            Tensor::scalar(1.0),
        )
    };
    // It is 1 at each position that counts as a term.
    let counted = if node.flag("count_include_pad") {
        let origin = b.ints(&vec![0; window.rank()]);
        let padding = b.add(&geometry.before, &geometry.after);
        let padded_ones = ones(&b.add(&geometry.input, &padding));
        geometry.reframe(b, &padded_ones, &origin, &origin, &geometry.reach)
    } else {
        geometry.input_to_reach(b, &ones(&geometry.input))
    };
    let taps = ones(&b.indices(window.kernel.clone()));
    let counts = b.op_with("Conv", &[&counted, &taps], &window.spacing());
    let shares = b.div(dy, &counts);
    let planes = b.reshape_to(&shares, &[&b.ints(&[-1, 1]), &b.dims(dy, 2, None)]);
    let spread = b.op_with("ConvTranspose", &[&planes, &taps], &window.spacing());
    Ok(vec![b.reshape(&geometry.reach_to_input(b, &spread), shape)])
}
