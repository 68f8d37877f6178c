//! Pooling.

use anyhow::{Result, ensure};

use super::Declared::{self, Int, Ints};
use super::broadcast::agree;
use super::gather::scatter_flat;
use super::window::{AUTO_PAD, Window, WindowAxis};
use super::{Operator, Role};
use crate::{Builder, DType, Dim, Fact, Node, Site, Tensor};

const MAX_ATTRIBUTES: &[Declared] = &[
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

pub const OPERATORS: &[Operator] = &[
    Operator::new("MaxPool", 1..=1, |site| {
        let y = site.input(0).with_shape(pooled(site.node, &site.input(0).shape)?);
        Ok(vec![y.clone(), y.with_dtype(DType::Int64)])
    })
    .outputs(2)
    .attributes(MAX_ATTRIBUTES)
    .role(Role::Move)
    .gradient(|g, _| Ok(g.op_like("qat.MaxPoolGrad", &[&g.dy(), g.x(0)], g.site.node))),
    // Inputs: dy and x. Each window's gradient goes to its first maximum.
    Operator::new("qat.MaxPoolGrad", 2..=2, |site| infer_gradient(site, site.float_input(1)?.shape.clone()))
        .attributes(MAX_ATTRIBUTES)
        .body(|node, b| {
            let (dy, x) = (&node.inputs[0], &node.inputs[1]);
            let winners = b.multi("MaxPool", &[x], &node.clone().with("storage_order", 0).attributes, 2);
            Ok(vec![scatter_flat(b, dy, &winners[1], &b.shape(x))])
        }),
    Operator::new("AveragePool", 1..=1, |site| {
        check_overhang(site)?;
        Ok(vec![site.float_input(0)?.with_shape(pooled(site.node, &site.input(0).shape)?)])
    })
    .attributes(AVERAGE_ATTRIBUTES)
    .gradient(|g, _| Ok(g.op_like("qat.AveragePoolGrad", &[&g.dy(), &g.shape(g.x(0))], g.site.node))),
    // Inputs: dy and the shape of x.
    Operator::new("qat.AveragePoolGrad", 2..=2, |site| infer_gradient(site, site.input(1).as_shape()?))
        .attributes(AVERAGE_ATTRIBUTES)
        .body(average_gradient_body),
    Operator::composite("GlobalAveragePool", 1..=1, |site, b| {
        Ok(vec![b.reduce("ReduceMean", site.name(0), &spatial_axes(site)?, true)])
    }),
    // A pool rather than ReduceMax, so that the first maximum takes the gradient.
    Operator::composite("GlobalMaxPool", 1..=1, |site, b| {
        let (x, ones) = (site.name(0), b.ints(&vec![1; spatial_axes(site)?.len()]));
        let flat = b.reshape_to(x, &[&b.ints(&[-1]), &b.reduce("ReduceProd", &b.dims(x, 2, None), &[], true)]);
        let first = b.op_with("ArgMax", &[&flat], &[("axis", 1.into()), ("keepdims", 0.into())]);
        let positions = b.add(&b.mul(&b.range(&b.dim(&flat, 0)), &b.dim(&flat, 1)), &first);
        Ok(vec![
            b.reshape_to(&b.gather(&b.reshape(x, &b.ints(&[-1])), &positions, 0), &[&b.dims(x, 0, Some(2)), &ones]),
        ])
    }),
];

fn spatial_axes(site: &Site) -> Result<Vec<i64>> {
    let rank = site.input(0).rank();
    ensure!(rank > 2, "its input has rank {rank}, and no spatial axis");
    Ok((2..rank as i64).collect())
}

fn pooled(node: &Node, x: &[Dim]) -> Result<Vec<Dim>> {
    Window::parse(node, None)?.output_shape(x, x.get(1).copied().flatten())
}

/// With `count_include_pad`, ONNX's reference also counts what `ceil_mode` adds beyond the padding, and onnxruntime does
/// not. PyTorch, which such pools come from, sides with onnxruntime. It has no dilated average, so nothing settles those.
fn check_overhang(site: &Site) -> Result<()> {
    let (Ok(shape), true) = (site.input(0).sizes(), site.node.flag("count_include_pad")) else { return Ok(()) };
    let is_disputed =
        |axis: &WindowAxis| axis.dilation > 1 && axis.reach() > axis.pad_before + axis.input + axis.pad_after;
    ensure!(
        !Window::parse(site.node, None)?.axes(&shape)?.iter().any(is_disputed),
        "ONNX and onnxruntime disagree on count_include_pad for a dilated window that ceil_mode takes past the \
         padding; pad the input explicitly"
    );
    Ok(())
}

fn infer_gradient(site: &Site, x: Vec<Dim>) -> Result<Vec<Fact>> {
    agree(&pooled(site.node, &x)?, &site.input(0).shape)?;
    Ok(vec![site.float_input(0)?.with_shape(x)])
}

/// Convolving with ones counts each window's terms, and the transposed convolution hands out the shares.
fn average_gradient_body(node: &Node, b: &Builder) -> Result<Vec<String>> {
    let (dy, shape, window) = (&node.inputs[0], &node.inputs[1], Window::parse(node, None)?);
    let geometry = window.write_geometry(b, shape, dy);
    let ones = |sizes: &str| b.filled(&b.concat(&[&b.ints(&[1, 1]), sizes], 0), Tensor::scalar(1.0));
    let counted = if node.flag("count_include_pad") {
        let (origin, padded) = (b.ints(&vec![0; window.rank()]), b.add(&geometry.before, &geometry.after));
        geometry.reframe(b, &ones(&b.add(&geometry.input, &padded)), &origin, &origin, &geometry.reach)
    } else {
        geometry.input_to_reach(b, &ones(&geometry.input))
    };
    let taps = ones(&b.indices(window.kernel.clone()));
    let shares = b.div(dy, &b.op_with("Conv", &[&counted, &taps], &window.spacing()));
    let planes = b.reshape_to(&shares, &[&b.ints(&[-1, 1]), &b.dims(dy, 2, None)]);
    let spread = b.op_with("ConvTranspose", &[&planes, &taps], &window.spacing());
    Ok(vec![b.reshape(&geometry.reach_to_input(b, &spread), shape)])
}
