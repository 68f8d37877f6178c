//! Operators on the bits of integers.

use anyhow::{Context, Result, bail, ensure};
use qat_expr::DType;

use super::Declared::{Choice, Int};
use super::broadcast::{same_numbers, stretched, zip_numbers};
use super::mask::single_integer;
use super::slice::resized_axis;
use super::{Operator, Role};
use crate::context::InferenceContext;
use crate::fact::Fact;
use crate::graph::{Builder, Node};
use crate::tensor::Tensor;

/// Defines an elementwise operator on this many tensors of one integer type.
const fn on_integers(kind: &'static str, inputs: usize) -> Operator {
    Operator::new(kind, inputs..=inputs, |ctx| {
        let dtype = ctx.input(0).dtype;
        ensure!(dtype.is_integer(), "it cannot compute with {dtype}");
        same_numbers(ctx)
    })
    .role(Role::Elementwise)
    .zero_gradient()
}

/// Defines the operator that combines two inputs as this Rust operator does.
macro_rules! bitwise {
    ($kind:literal, $operator:tt) => {
        on_integers($kind, 2).evaluate(|ctx, dtype, shape| {
            zip_numbers(ctx, dtype, shape, |_, _| f64::NAN, |a, b| Some(a $operator b))
        })
    };
}

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    bitwise!("BitwiseAnd", &),
    bitwise!("BitwiseOr", |),
    bitwise!("BitwiseXor", ^),
    on_integers("BitwiseNot", 1).evaluate(|ctx, dtype, shape| {
        let inverted = ctx.value(0)?.to_i64().iter().map(|x| !x).collect();
        Ok(Tensor::from_integers(dtype, shape, inverted))
    }),
    on_integers("BitShift", 2)
        .attributes(&[Choice("direction", &["LEFT", "RIGHT"])])
        .evaluate(evaluate_shift),
    Operator::new("BitCast", 1..=1, infer_bit_cast)
        .attributes(&[Int("to")])
        .evaluate(|ctx, dtype, shape| Tensor::from_bytes(dtype, shape, ctx.value(0)?.bytes()))
        .zero_gradient(),
    Operator::composite("Pack", 1..=1, expand_pack).attributes(&[
        Int("axis"),
        Int("bits"),
        Int("group_size"),
        Int("output_type"),
        Int("radix"),
    ]),
    Operator::composite("Unpack", 2..=2, expand_unpack).attributes(&[
        Int("axis"),
        Int("bits"),
        Int("group_size"),
        Int("radix"),
    ]),
];

fn evaluate_shift(ctx: &InferenceContext, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    let direction = ctx.node.text("direction");
    let is_left = direction.context("it lacks the attribute 'direction'")? == "LEFT";
    let shift = |(&x, &amount): (&i64, &i64)| {
        // A wider integer takes a shift by all of the bits, which any amount out of range equals.
        let x = if dtype == DType::UInt64 {
            i128::from(x as u64)
        } else {
            x.into()
        };
        let amount = (amount as u64).min(64);
        (if is_left { x << amount } else { x >> amount }) as i64
    };
    let x = stretched(ctx.value(0)?, shape);
    let amounts = stretched(ctx.value(1)?, shape);
    let values = x
        .to_i64()
        .iter()
        .zip(&*amounts.to_i64())
        .map(shift)
        .collect();
    Ok(Tensor::from_integers(dtype, shape, values))
}

fn infer_bit_cast(ctx: &InferenceContext) -> Result<Vec<Fact>> {
    let x = ctx.input(0);
    let to = DType::from_onnx(ctx.node.int("to").context("it lacks the attribute 'to'")?);
    let keeps_bits =
        |dtype: DType| dtype.is_integer() || matches!(dtype, DType::Float32 | DType::Bool);
    ensure!(
        keeps_bits(x.dtype) && keeps_bits(to) && x.dtype.bits() == to.bits(),
        "it cannot read the bits of {} as {to}; every float is computed as a float32",
        x.dtype
    );
    Ok(vec![x.with_dtype(to)])
}

/// Whole numbers that are written as several digits, with the least significant first.
#[derive(Clone, Copy)]
struct Digits {
    radix: i64,
    count: i64,
}

impl Digits {
    fn bits(count: i64) -> Self {
        Self { radix: 2, count }
    }

    /// Returns the codes that Pack joins into one number, and the bits that it stores of that.
    fn of_groups(node: &Node) -> Result<[Self; 2]> {
        let (radix, count) = match ["bits", "radix", "group_size"].map(|name| node.int(name)) {
            [Some(bits @ 1..=8), None, None] => (1 << bits, 1),
            [None, Some(radix @ 2..=256), Some(count @ 1..=62)] => (radix, count),
            _ => bail!("it needs 1 to 8 bits, or else a radix of 2 to 256 and a group_size"),
        };
        let limit = (radix.checked_pow(count as u32))
            .with_context(|| format!("{count} digits of radix {radix} do not fit an int64"))?;
        let width = (limit - 1).ilog2() + 1;
        Ok([Self { radix, count }, Self::bits(width.into())])
    }

    fn place_values(self, b: &Builder) -> String {
        let powers = (0..self.count).map(|place| self.radix.pow(place as u32));
        b.ints(&powers.collect::<Vec<_>>())
    }

    /// Replaces each number along the last axis by its digits.
    fn split(self, b: &Builder, numbers: &str) -> String {
        let shifted = b.div(&b.unsqueeze(numbers, &[-1]), &self.place_values(b));
        let digits = b.op("Mod", &[&shifted, &b.int(self.radix)]);
        let length = b.mul(&b.dim(numbers, -1), &b.int(self.count));
        b.reshape_to(&digits, &[&b.dims(numbers, 0, Some(-1)), &length])
    }

    /// Joins the digits along the last axis into numbers, with zeros to complete the last.
    fn join(self, b: &Builder, digits: &str) -> String {
        let count = b.ints(&[self.count]);
        let numbers = b.div(&b.add(&b.dim(digits, -1), &b.int(self.count - 1)), &count);
        let padded = resized_axis(b, digits, -1, &b.mul(&numbers, &count));
        let rows = b.reshape_to(&padded, &[&b.dims(digits, 0, Some(-1)), &numbers, &count]);
        b.reduce(
            "ReduceSum",
            &b.mul(&rows, &self.place_values(b)),
            &[-1],
            false,
        )
    }
}

/// Applies `convert` along the node's axis, in int64, and gives a result of this type.
fn along_axis(
    ctx: &InferenceContext,
    b: &Builder,
    dtype: DType,
    convert: impl Fn(&str) -> String,
) -> Result<Vec<String>> {
    let axis = ctx.axis(-1)?;
    let rank = ctx.input(0).rank();
    let x = b.swap_axes(&b.cast(ctx.name(0), DType::Int64), rank, axis, rank - 1);
    Ok(vec![b.cast(
        &b.swap_axes(&convert(&x), rank, axis, rank - 1),
        dtype,
    )])
}

fn word(dtype: DType) -> Result<Digits> {
    ensure!(
        matches!(dtype, DType::UInt8 | DType::UInt32),
        "its words are {dtype}, but must be uint8 or uint32"
    );
    Ok(Digits::bits(dtype.bits() as i64))
}

fn expand_pack(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let [group, stored] = Digits::of_groups(ctx.node)?;
    let dtype = (ctx.node.int("output_type")).map_or(DType::UInt8, DType::from_onnx);
    let word = word(dtype)?;
    along_axis(ctx, b, dtype, |codes| {
        word.join(b, &stored.split(b, &group.join(b, codes)))
    })
}

fn expand_unpack(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let [group, stored] = Digits::of_groups(ctx.node)?;
    let word = word(ctx.input(0).dtype)?;
    let count = b.unsqueeze(&single_integer(ctx, b, 1)?, &[0]);
    along_axis(ctx, b, DType::UInt8, |words| {
        resized_axis(
            b,
            &group.split(b, &stored.join(b, &word.split(b, words))),
            -1,
            &count,
        )
    })
}
