//! Dynamic quantization, and the products of integers.
//!
//! Normalizing turns the usual patterns of ONNX's three operators into float layers between
//! quantizers, through which a gradient passes. The definitions here serve whatever is left.

use anyhow::{Result, ensure};
use qat_expr::{DType, QuantSpec};

use super::{Operator, conv};
use crate::context::InferenceContext;
use crate::graph::Builder;
use crate::quantize::QuantSpecExt;

/// The operator that rounds a value to the uint8 levels that span its own range, and gives floats.
/// A model that finds the scale and the zero point by itself passes them as further inputs.
pub const DYNAMIC_FAKE_QUANT: &str = "qat.DynamicFakeQuant";

/// The greatest level of a dynamic quantizer.
const TOP_LEVEL: f32 = 255.0;

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    Operator::composite("DynamicQuantizeLinear", 1..=1, |ctx, b| {
        ctx.float_input(0)?;
        let range = DynamicRange::write(b, ctx.name(0));
        let levels = b.cast(&range.levels(b, ctx.name(0)), DType::UInt8);
        let zero_point = b.cast(&range.zero_point, DType::UInt8);
        Ok(vec![levels, range.scale, zero_point])
    })
    .outputs(3),
    Operator::composite(DYNAMIC_FAKE_QUANT, 1..=3, |ctx, b| {
        ctx.float_input(0)?;
        let range = match ctx.node.input(1).zip(ctx.node.input(2)) {
            Some((scale, level)) => DynamicRange::new(b, scale, &b.cast(level, DType::Float32)),
            None => DynamicRange::write(b, ctx.name(0)),
        };
        let inputs = [ctx.name(0), &range.scale, &range.zero_point];
        let attributes = QuantSpec::per_tensor(DType::UInt8)?.to_attributes();
        Ok(b.multi("qat.FakeQuant", &inputs, &attributes, 1))
    }),
    Operator::composite("MatMulInteger", 2..=4, |ctx, b| {
        // A vector of the first operand's zero points has one for each row.
        expand_product(ctx, b, "MatMul", [1, 0])
    }),
    Operator::composite("ConvInteger", 2..=4, |ctx, b| {
        expand_product(ctx, b, "Conv", [0, ctx.input(1).rank().saturating_sub(1)])
    })
    .attributes(conv::ATTRIBUTES),
];

/// The scale and the zero point that DynamicQuantizeLinear finds for a value. Both are float
/// scalars, and take no gradient.
pub(super) struct DynamicRange {
    scale: String,
    zero_point: String,
}

impl DynamicRange {
    /// Writes the nodes that find them for `x`.
    pub(super) fn write(b: &Builder, x: &str) -> Self {
        let zero = b.float(0.0);
        let low = b.op("Min", &[&b.reduce("ReduceMin", x, &[], false), &zero]);
        let high = b.op("Max", &[&b.reduce("ReduceMax", x, &[], false), &zero]);
        let step = b.div(&b.sub(&high, &low), &b.float(TOP_LEVEL));
        // onnxruntime gives a tensor of zeros the scale 1.
        let is_flat = b.op("Equal", &[&step, &zero]);
        let scale = b.op("Where", &[&is_flat, &b.float(1.0), &step]);
        let zero_point = b.op("Round", &[&b.div(&b.sub(&zero, &low), &scale)]);
        Self::new(b, &scale, &zero_point)
    }

    fn new(b: &Builder, scale: &str, zero_point: &str) -> Self {
        Self {
            scale: b.op("qat.StopGradient", &[scale]),
            zero_point: b.op("qat.StopGradient", &[zero_point]),
        }
    }

    /// Writes the levels of `x`, as floats.
    fn levels(&self, b: &Builder, x: &str) -> String {
        let steps = b.op("Round", &[&b.div(x, &self.scale)]);
        let unclamped = b.add(&steps, &self.zero_point);
        b.op("Clip", &[&unclamped, &b.float(0.0), &b.float(TOP_LEVEL)])
    }

    /// Writes `x` at its nearest levels, with a gradient that passes straight through.
    pub(super) fn rounded(&self, b: &Builder, x: &str) -> String {
        let centred = b.sub(&self.levels(b, x), &self.zero_point);
        let error = b.sub(&b.mul(&centred, &self.scale), x);
        b.add(x, &b.op("qat.StopGradient", &[&error]))
    }
}

/// Writes a product of integers as the float operator `kind`. For each operand, `trailing_axes`
/// tells how many of its axes follow the one along which a vector of zero points lies.
fn expand_product(
    ctx: &InferenceContext,
    b: &Builder,
    kind: &str,
    trailing_axes: [usize; 2],
) -> Result<Vec<String>> {
    let centred = |index: usize| -> Result<String> {
        let name = ctx.name(index);
        let dtype = ctx.input(index).dtype;
        ensure!(
            matches!(dtype, DType::Int8 | DType::UInt8),
            "its input '{name}' is {dtype}, but must be int8 or uint8"
        );
        let levels = b.cast(name, DType::Float32);
        let Some(fact) = ctx.optional(index + 2) else {
            return Ok(levels);
        };
        let mut zero_point = b.cast(ctx.name(index + 2), DType::Float32);
        if fact.count() == Some(1) {
            zero_point = b.reshape(&zero_point, &b.ints(&[]));
        } else if fact.rank() == 1 {
            let axes: Vec<i64> = (1..=trailing_axes[index] as i64).collect();
            zero_point = b.unsqueeze(&zero_point, &axes);
        }
        Ok(b.sub(&levels, &zero_point))
    };
    let data = centred(0)?;
    let weight = centred(1)?;
    // A float holds a sum exactly up to 2²⁴. With four bits of the data at a time, that is enough
    // for over 4,000 terms of the greatest size.
    let base = b.float(16.0);
    let high = b.op("Floor", &[&b.div(&data, &base)]);
    let low = b.sub(&data, &b.mul(&high, &base));
    let product = |part: &str| b.cast(&b.op_like(kind, &[part, &weight], ctx.node), DType::Int32);
    let shifted = b.mul(&product(&high), &b.cast(&base, DType::Int32));
    Ok(vec![b.add(&shifted, &product(&low))])
}
