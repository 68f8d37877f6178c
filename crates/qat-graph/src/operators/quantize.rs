//! QuantizeLinear and DequantizeLinear, which the fusion pass removes, and FakeQuant, which takes
//! their place.
//!
//! For an integer type, FakeQuant computes `(level - zero_point) * scale` in floats, where the
//! *level* is `clamp(round(x / scale) + zero_point, quant_min, quant_max)`.

use anyhow::{Result, ensure};
use qat_expr::{DType, QuantSpec};

use super::Declared::{self, Float, Int};
use super::broadcast::{agree, sum_to_shape};
use super::gather::{positions, scatter_flat};
use super::{Backward, Operator};
use crate::context::InferenceContext;
use crate::fact::Fact;
use crate::graph::{Builder, Node};
use crate::quantize::QuantSpecExt;
use crate::tensor::Tensor;

/// The attributes of FakeQuant and its gradient, which encode a [`QuantSpec`].
const ATTRIBUTES: &[Declared] = &[
    Int("dtype"),
    Float("quant_min"),
    Float("quant_max"),
    Int("axis"),
    Int("block_size"),
];

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("QuantizeLinear", 2..=3, |ctx| {
        Ok(vec![ctx.input(0).with_dtype(linear_spec(ctx)?.dtype)])
    })
    .attributes(&[
        Int("axis"),
        Int("block_size"),
        Int("output_dtype"),
        Int("precision"),
        Int("saturate"),
    ])
    .settings(&[1, 2]),
    Operator::new("DequantizeLinear", 2..=3, |ctx| {
        linear_spec(ctx)?;
        Ok(vec![ctx.input(0).with_dtype(
            output_dtype(ctx.node).unwrap_or(ctx.input(1).dtype),
        )])
    })
    .attributes(&[Int("axis"), Int("block_size"), Int("output_dtype")])
    .settings(&[1, 2]),
    // Inputs: x, scale and zero point.
    Operator::new("qat.FakeQuant", 3..=3, |ctx| {
        Ok(vec![check_fake_quant(ctx, 0)?.like()])
    })
    .attributes(ATTRIBUTES)
    .settings(&[1, 2])
    .gradient(fake_quant_gradient)
    .body(|node, b| {
        let levels = Levels::write(node, b, 0)?;
        Ok(vec![b.mul(&levels.centred, &levels.scale)])
    }),
    // Inputs: dy, x, scale and zero point. Outputs: the gradient of x and, if asked for, of the
    // scale.
    Operator::new("qat.FakeQuantGrad", 4..=4, |ctx| {
        let x = check_fake_quant(ctx, 1)?;
        agree(&ctx.float_input(0)?.shape, &x.shape)?;
        Ok(vec![x.like(), ctx.input(2).like()])
    })
    .outputs(2)
    .attributes(ATTRIBUTES)
    .body(fake_quant_gradient_body),
    // Marks a value, such as a derived scale, that takes no gradient.
    Operator::new("qat.StopGradient", 1..=1, |ctx| {
        Ok(vec![ctx.input(0).like()])
    })
    .zero_gradient()
    .body(|node, _| Ok(vec![node.inputs[0].clone()])),
];

/// Reads the attribute `output_dtype`, for which 0 means that it is not set.
fn output_dtype(node: &Node) -> Option<DType> {
    node.int("output_dtype")
        .filter(|&number| number != 0)
        .map(DType::from_onnx)
}

/// Returns the quantizer that a QuantizeLinear or DequantizeLinear node describes, and checks the
/// node's inputs against it.
pub fn linear_spec(ctx: &InferenceContext) -> Result<QuantSpec> {
    let node = ctx.node;
    let x = ctx.input(0);
    let scale = ctx.float_input(1)?;
    let zero_point = ctx.optional(2);
    let dtype = if node.is("QuantizeLinear") {
        output_dtype(node)
            .or(zero_point.map(|fact| fact.dtype))
            .unwrap_or(DType::UInt8)
    } else {
        x.dtype
    };
    let saturates = node.int("saturate") != Some(0);
    ensure!(
        saturates || dtype.mini_float().is_none(),
        "quantizing to {dtype} with saturate = 0 is not supported"
    );
    let spec = QuantSpec::of_linear(node, dtype, x, scale)?;
    if let Some(zero_point) = zero_point {
        let name = ctx.name(2);
        let given = zero_point.dtype;
        ensure!(
            given == dtype,
            "its zero point '{name}' is {given}, but the quantized values are {dtype}"
        );
        // onnxruntime's quantizer can pair per-channel scales with one zero point.
        if zero_point.count() != Some(1) {
            spec.check_shapes(&x.shape, &zero_point.shape)?;
        }
    }
    Ok(spec)
}

/// Checks x, scale and zero point, which start at input `first`, and returns x.
fn check_fake_quant<'a>(ctx: &InferenceContext<'a>, first: usize) -> Result<&'a Fact> {
    let spec = QuantSpec::of_fake_quant(ctx.node)?;
    let x = ctx.float_input(first)?;
    spec.check_shapes(&x.shape, &ctx.float_input(first + 1)?.shape)?;
    spec.check_shapes(&x.shape, &ctx.input(first + 2).shape)?;
    Ok(x)
}

/// The gradient rule of FakeQuant: the straight-through estimator for x, that of LSQ (learned step
/// size quantization) for the scale, and that of LSQ+ for the zero point.
fn fake_quant_gradient(g: &Backward, input: usize) -> Result<String> {
    let dy = g.dy();
    let output_count = if g.needed[1] { 2 } else { 1 };
    // The rule runs once per input, but the builder reuses the node, so all three share one.
    let gradients = g.multi(
        "qat.FakeQuantGrad",
        &[&dy, g.x(0), g.x(1), g.x(2)],
        &g.ctx.node.attributes,
        output_count,
    );
    if input == 0 {
        return Ok(gradients[0].clone());
    }
    let spec = QuantSpec::of_fake_quant(g.ctx.node)?;
    let elements = elements_per_scale(g, spec);
    let gradient = if input == 1 {
        gradients[1].clone()
    } else {
        ensure!(
            spec.axis.is_none(),
            "only a zero point for the whole tensor has a gradient"
        );
        // The zero point changes only the clamped values, each with a slope of minus the scale.
        // The gradient of x is `dy` inside the range and 0 outside, so subtracting `dy` picks them.
        let minus_clamped_dy = g.sum_all(&g.sub(&gradients[0], &dy));
        g.reshape(&g.mul(&minus_clamped_dy, g.x(1)), &g.shape(g.x(2)))
    };
    // LSQ's gradient scaling divides by `sqrt(elements * quant_max)`. An empty tensor has no
    // elements, and its gradient of 0 must not become 0 / 0.
    let divisor = g.op(
        "Max",
        &[
            &g.scaled(&elements, spec.max.max(1.0)),
            &g.float(f32::MIN_POSITIVE),
        ],
    );
    Ok(g.div(&gradient, &g.op("Sqrt", &[&divisor])))
}

/// Adds nodes that count the elements that share each scale. Without blocks, an activation's are
/// counted in one sample, so that the count does not depend on the batch size.
fn elements_per_scale(g: &Backward, spec: QuantSpec) -> String {
    if let Some(axis) = spec.axis
        && spec.block_size > 0
    {
        return block_lengths(g, spec, axis as i64);
    }
    let in_batch = g.div(&g.count(g.x(0)), &g.count(g.x(1)));
    match &g.samples {
        Some(batch_size) => g.div(&in_batch, batch_size),
        None => in_batch,
    }
}

/// Extends FakeQuant's straight-through gradient to the clamped values that descent would move back
/// toward the range. It serves the quantizers that the loss reads, where a clamped output would
/// otherwise get no gradient however wrong it is.
pub fn with_inward_gradient(g: &Backward, straight_through: &str) -> String {
    let dy = g.dy();
    // `side` is 1 above the range and -1 below it, and descent moves x along `-dy`. Inside the
    // range `side` does not matter, as `straight_through` is `dy` there.
    let side = g.op("Sign", &[&g.sub(g.x(0), g.y())]);
    let leads_inward = g.op("Greater", &[&g.mul(&side, &dy), &g.float(0.0)]);
    g.op("Where", &[&leads_inward, &dy, straight_through])
}

/// Writes how many elements each block holds, shaped to broadcast over the scale. The last block
/// may be short.
fn block_lengths(g: &Backward, spec: QuantSpec, axis: i64) -> String {
    let size = g.int(spec.block_size as i64);
    let axis_length = g.dim(g.x(0), axis);
    let block_starts = g.mul(&g.range(&g.dim(g.x(1), axis)), &size);
    let remaining = g.sub(&axis_length, &block_starts);
    let lengths = g.cast(&g.op("Min", &[&remaining, &size]), DType::Float32);
    spread(
        g,
        &QuantSpec {
            block_size: 0,
            ..spec
        },
        &lengths,
        g.x(0),
    )
}

/// Shapes a scale or zero point so that it broadcasts over `x`. A blockwise one is repeated for
/// each element of its block.
pub fn spread(b: &Builder, spec: &QuantSpec, parameter: &str, x: &str) -> String {
    let Some(axis) = spec.axis.map(|axis| axis as i64) else {
        return b.reshape(parameter, &b.ints(&[]));
    };
    if spec.block_size > 0 {
        let block_indices = b.div(&b.range(&b.dim(x, axis)), &b.int(spec.block_size as i64));
        return b.gather(parameter, &block_indices, axis);
    }
    let trailing_ones = b.filled(&b.shape(&b.dims(x, axis + 1, None)), Tensor::vector(&[1]));
    b.reshape_to(parameter, &[&b.ints(&[-1]), &trailing_ones])
}

/// The names of the intermediate values that the function bodies of FakeQuant and its gradient both
/// need.
struct Levels {
    spec: QuantSpec,
    /// The scale, shaped to broadcast over `x`.
    scale: String,
    /// The quotient `x / scale`.
    ratio: String,
    /// The clamped level, less the zero point.
    centred: String,
    /// Where clamping changed nothing.
    inside: String,
}

impl Levels {
    /// Writes the shared values. The node's inputs x, scale and zero point start at `first`.
    fn write(node: &Node, b: &Builder, first: usize) -> Result<Self> {
        let spec = QuantSpec::of_fake_quant(node)?;
        let x = node.inputs[first].as_str();
        let scale = spread(b, &spec, &node.inputs[first + 1], x);
        let zero_point = spread(
            b,
            &spec,
            &b.cast(&node.inputs[first + 2], DType::Float32),
            x,
        );
        let ratio = b.div(x, &scale);
        let is_integer = spec.dtype.is_integer();
        // Integers are rounded before clamping, and small floats after it, by a cast there and
        // back.
        let rounded = if is_integer {
            b.op("Round", &[&ratio])
        } else {
            ratio.clone()
        };
        let unclamped = b.add(&rounded, &zero_point);
        let clamped = b.op(
            "Clip",
            &[&unclamped, &b.float(spec.min), &b.float(spec.max)],
        );
        let level = if is_integer {
            clamped.clone()
        } else {
            b.cast(&b.cast(&clamped, spec.dtype), DType::Float32)
        };
        let centred = b.sub(&level, &zero_point);
        let inside = b.op("Equal", &[&clamped, &unclamped]);
        Ok(Self {
            spec,
            scale,
            ratio,
            centred,
            inside,
        })
    }
}

/// Writes FakeQuantGrad in standard operators, for other engines to run.
fn fake_quant_gradient_body(node: &Node, b: &Builder) -> Result<Vec<String>> {
    let [dy, x, scale] = node.first_inputs();
    let levels = Levels::write(node, b, 1)?;
    let shape = b.shape(scale);
    // The slope in the scale is the rounding error inside the range, and the level outside it.
    let slope = b.sub(
        &levels.centred,
        &b.only_where(&levels.inside, &levels.ratio),
    );
    let terms = b.mul(dy, &slope);
    let sums = if levels.spec.block_size == 0 {
        b.reshape(&sum_to_shape(b, &terms, &b.shape(&levels.scale)), &shape)
    } else {
        // Blocks do not broadcast, so each term is added at the index of the scale that it used.
        let scale_positions = spread(b, &levels.spec, &positions(b, &shape), x);
        scatter_flat(b, &terms, &scale_positions, &shape)
    };
    Ok(vec![b.only_where(&levels.inside, dy), sums])
}
