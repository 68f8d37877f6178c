//! The nodes of QOperator form. Each is a float operator between DequantizeLinear and
//! QuantizeLinear. Where their documents leave room, onnxruntime's CPU kernels decide.

use anyhow::{Context, Result, ensure};
use qat_graph::{Node, Tensor};

use super::constants::Layout;
use super::writer::{Operand, Rule, Writer, output_of, required};

/// The attribute that says whether an image has its channels last.
const CHANNELS_LAST: &str = "channels_last";

/// Returns the rule that lowers a node, if it is of this form.
pub fn rule(node: &Node) -> Option<Rule> {
    let rule: Rule = match (node.domain.as_str(), node.op_type.as_str()) {
        ("" | "ai.onnx" | "com.microsoft", "QLinearConv") => |w, node| conv(w, node, "Conv", 0),
        ("" | "ai.onnx", "QLinearMatMul") => matmul,
        ("com.microsoft", op_type) => match op_type {
            "QLinearConvTranspose" => |w, node| conv(w, node, "ConvTranspose", 1),
            "QGemm" => gemm,
            "QLinearAdd" => |w, node| binary(w, node, "Add"),
            "QLinearMul" => |w, node| binary(w, node, "Mul"),
            "QLinearSigmoid" => |w, node| unary(w, node, "Sigmoid"),
            "QLinearLeakyRelu" => |w, node| unary(w, node, "LeakyRelu"),
            "QLinearGlobalAveragePool" => global_average_pool,
            "QLinearAveragePool" => average_pool,
            "QLinearReduceMean" => reduce_mean,
            "QLinearSoftmax" => softmax,
            "QLinearConcat" => concat,
            "QLinearWhere" => select,
            "NhwcMaxPool" => max_pool,
            _ => return None,
        },
        _ => return None,
    };
    Some(rule)
}

/// Lowers a convolution whose weight has its output channels along `axis`.
fn conv(w: &mut Writer, node: &Node, kind: &str, axis: i64) -> Result<()> {
    let x = Operand::from(node, 0)?;
    let weight = Operand::from(node, 3)?;
    let stored = w.constants.get(weight.levels);
    let rank = stored.map(|stored| stored.shape().len());
    let mut others = vec![w.weight(node, weight, axis)];
    others.extend(bias(w, node, 8, [x.scale, weight.scale]));
    let real = w.real(x);
    let y = on_image(w, node, kind, &real, &others, rank)?;
    w.quantize(node, &y, 6, x.levels)
}

fn matmul(w: &mut Writer, node: &Node) -> Result<()> {
    let a = Operand::from(node, 0)?;
    let data = w.real(a);
    let weight = w.weight(node, Operand::from(node, 3)?, -1);
    let y = w.layer(node, "MatMul", &[&data, &weight], &[]);
    w.quantize(node, &y, 6, a.levels)
}

/// Lowers a QGemm, whose result is a float if it has no scale for that.
fn gemm(w: &mut Writer, node: &Node) -> Result<()> {
    let a = Operand::from(node, 0)?;
    let weight = Operand::from(node, 3)?;
    let axis = if node.flag("transB") { 0 } else { 1 };
    let mut inputs = vec![w.real(a), w.weight(node, weight, axis)];
    inputs.extend(bias(w, node, 6, [a.scale, weight.scale]));
    // The bias joins the sum of the integers, so `alpha` multiplies it too.
    let mut like = node.clone();
    if let Some(alpha) = node.float("alpha") {
        like = like.with("beta", alpha);
    }
    let inputs: Vec<&str> = inputs.iter().map(String::as_str).collect();
    let y = w.layer(&like, "Gemm", &inputs, &[]);
    if node.input(7).is_some() {
        return w.quantize(node, &y, 7, a.levels);
    }
    w.b.define(output_of(node)?, &y);
    Ok(())
}

/// Returns the real numbers of the int32 bias at this position, if the layer has one. Its scale is
/// the product of those of the layer's input and weight.
fn bias(w: &mut Writer, layer: &Node, index: usize, scales: [&str; 2]) -> Option<String> {
    let stored = layer.input(index)?;
    // Another layer with the same integers has another scale.
    let shape = w.constants.get(stored).map(|own| own.shape().to_vec());
    let levels = shape
        .and_then(|shape| {
            w.constants
                .borrow(&w.b, layer, stored, Layout::Same, &shape)
        })
        .unwrap_or_else(|| stored.into());
    let scale = match scales.map(|name| w.constants.get(name)) {
        [Some(input), Some(weight)] if input.len() == 1 => {
            let factor = input.to_f32()[0];
            let product = |scale: &f32| (factor * scale).max(f32::MIN_POSITIVE);
            let products = weight.to_f32().iter().map(product).collect();
            let products = Tensor::from_f32(&[weight.len()], products);
            w.constants.add(&w.b, &format!("{levels}_scale"), products)
        }
        _ => w.b.mul(scales[0], scales[1]),
    };
    let bias = Operand {
        levels: &levels,
        scale: &scale,
        zero_point: None,
    };
    Some(w.real_along(bias, Some(-1)))
}

fn binary(w: &mut Writer, node: &Node, kind: &str) -> Result<()> {
    let first = Operand::from(node, 0)?;
    let left = w.real(first);
    let right = w.real(Operand::from(node, 3)?);
    let y = w.layer(node, kind, &[&left, &right], &[]);
    w.quantize(node, &y, 6, first.levels)
}

fn unary(w: &mut Writer, node: &Node, kind: &str) -> Result<()> {
    with_one_operand(w, node, |w, x| Ok(w.layer(node, kind, &[x], &[])))
}

/// Lowers a node with one operand, from whose real numbers `compute` writes those of the result.
fn with_one_operand(
    w: &mut Writer,
    node: &Node,
    compute: impl FnOnce(&Writer, &str) -> Result<String>,
) -> Result<()> {
    let x = Operand::from(node, 0)?;
    let real = w.real(x);
    let y = compute(w, &real)?;
    w.quantize(node, &y, 3, x.levels)
}

/// Writes an operator that takes its channels first, for a node that may have them last. `rank` is
/// that of the image, for a node that has no `kernel_shape` to show it.
fn on_image(
    w: &Writer,
    node: &Node,
    kind: &str,
    image: &str,
    others: &[String],
    rank: Option<usize>,
) -> Result<String> {
    let apply = |image: &str| {
        let others = others.iter().map(String::as_str);
        let inputs: Vec<&str> = [image].into_iter().chain(others).collect();
        w.layer(node, kind, &inputs, &[CHANNELS_LAST])
    };
    if !node.flag(CHANNELS_LAST) {
        return Ok(apply(image));
    }
    let stated = node.ints("kernel_shape").map(|kernel| kernel.len() + 2);
    let rank = stated.or(rank).filter(|&rank| rank > 2);
    let mut order: Vec<usize> =
        (0..rank.context("it lacks the attribute 'kernel_shape'")?).collect();
    order[1..].rotate_right(1);
    let y = apply(&w.b.transpose(image, &order));
    order[1..].rotate_left(2);
    Ok(w.b.transpose(&y, &order))
}

fn global_average_pool(w: &mut Writer, node: &Node) -> Result<()> {
    // onnxruntime's optimizer moves the channels only in images with two spatial axes.
    with_one_operand(w, node, |w, x| {
        on_image(w, node, "GlobalAveragePool", x, &[], Some(4))
    })
}

fn average_pool(w: &mut Writer, node: &Node) -> Result<()> {
    let mut like = node.clone();
    if let Some(pads) = padding_with_overhang(node) {
        like = like.with("pads", pads).with("ceil_mode", 0);
    }
    with_one_operand(w, node, |w, x| {
        on_image(w, &like, "AveragePool", x, &[], None)
    })
}

/// Returns the padding that takes the place of `ceil_mode` in a pool that counts its padding.
/// Unlike AveragePool, the integer kernel divides an overhanging window by its whole size.
fn padding_with_overhang(pool: &Node) -> Option<Vec<i64>> {
    let is_explicit = pool.text("auto_pad").is_none_or(|mode| mode == "NOTSET");
    if !(pool.flag("ceil_mode") && pool.flag("count_include_pad") && is_explicit) {
        return None;
    }
    let kernel = pool.ints("kernel_shape")?;
    let unpadded = || vec![0; 2 * kernel.len()];
    let mut pads = pool.ints("pads").map_or_else(unpadded, <[i64]>::to_vec);
    let ends = pads.iter_mut().skip(kernel.len());
    for ((end, stride), size) in ends.zip(pool.ints("strides")?).zip(kernel) {
        // No window starts in the padding.
        let widened = end.saturating_add(stride.saturating_sub(1));
        *end = widened.min(size.saturating_sub(1));
    }
    Some(pads)
}

/// Lowers the MaxPool of integers with their channels last.
fn max_pool(w: &mut Writer, node: &Node) -> Result<()> {
    let like = node.clone().with(CHANNELS_LAST, 1);
    let y = on_image(w, &like, "MaxPool", required(node, 0)?, &[], None)?;
    w.b.define(output_of(node)?, &y);
    Ok(())
}

fn reduce_mean(w: &mut Writer, node: &Node) -> Result<()> {
    with_one_operand(w, node, |w, x| {
        let axes = w.b.ints(node.ints("axes").unwrap_or_default());
        Ok(w.layer(node, "ReduceMean", &[x, &axes], &["axes"]))
    })
}

/// Lowers a QLinearSoftmax, which names the opset whose Softmax it follows.
fn softmax(w: &mut Writer, node: &Node) -> Result<()> {
    /// From this opset on, Softmax works along one axis, and not over all from that one on.
    const ONE_AXIS: i64 = 13;
    /// A smaller shortfall of the results is within their rounding.
    const MIN_SHORTFALL: f32 = 0.005;

    let axis = node.int("axis").unwrap_or(-1);
    let own_opset = node.int("opset").unwrap_or(w.opset);
    let is_alike = axis == -1 || (own_opset < ONE_AXIS) == (w.opset < ONE_AXIS);
    ensure!(
        is_alike || own_opset < ONE_AXIS,
        "it follows opset {own_opset}, and the model has only {}",
        w.opset
    );
    // The kernel multiplies by the inverse of the result's scale, rounded down.
    let scale = w.constants.get(required(node, 3)?);
    let scale = scale.and_then(|scale| scale.to_f32().first().copied());
    let factor = scale
        .map(|scale| (1.0 / scale).floor() * scale)
        .filter(|factor| 1.0 - factor > MIN_SHORTFALL);
    with_one_operand(w, node, |w, x| {
        let along = |x: &str, axis: i64| {
            let like = node.clone().with("axis", axis);
            w.layer(&like, "Softmax", &[x], &["opset"])
        };
        let y = if is_alike {
            along(x, axis)
        } else {
            let rows = w.b.op_with("Flatten", &[x], &[("axis", axis.into())]);
            w.b.reshape(&along(&rows, -1), &w.b.shape(x))
        };
        Ok(w.b.scaled(&y, factor.unwrap_or(1.0)))
    })
}

/// Lowers a QLinearConcat, whose inputs start with the numbers of its result.
fn concat(w: &mut Writer, node: &Node) -> Result<()> {
    let first = required(node, 2)?;
    let mut parts = Vec::new();
    for start in (2..node.inputs.len()).step_by(3) {
        parts.push(w.real(Operand::from(node, start)?));
    }
    let parts: Vec<&str> = parts.iter().map(String::as_str).collect();
    let y = w.layer(node, "Concat", &parts, &[]);
    w.quantize(node, &y, 0, first)
}

/// Lowers a QLinearWhere.
fn select(w: &mut Writer, node: &Node) -> Result<()> {
    let first = Operand::from(node, 1)?;
    let if_true = w.real(first);
    let if_false = w.real(Operand::from(node, 4)?);
    let y = w.layer(
        node,
        "Where",
        &[required(node, 0)?, &if_true, &if_false],
        &[],
    );
    w.quantize(node, &y, 7, first.levels)
}
