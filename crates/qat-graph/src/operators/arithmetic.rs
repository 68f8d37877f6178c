//! Arithmetic on two or more broadcast tensors.

use anyhow::Result;

use super::Declared::Int;
use super::broadcast::{broadcast_inputs, same_numbers, zip_numbers};
use super::{Backward, MANY, Operator, Role};
use crate::{Builder, DType, Fact, Node, Site, Tensor};

const fn binary(kind: &'static str) -> Operator {
    Operator::new(kind, 2..=2, same_numbers).role(Role::Elementwise)
}

/// Max or Min. The kernels take two inputs, so other counts become a chain.
const fn extremum(kind: &'static str) -> Operator {
    Operator::new(kind, 1..=MANY, same_numbers)
        .role(Role::Elementwise)
        .expand_when(|node| node.inputs.len() != 2, |site, b| Ok(vec![chain(b, &site.node.op_type, site.node)]))
}

pub const OPERATORS: &[Operator] = &[
    binary("Add")
        .evaluate(|site, dtype, shape| zip_numbers(site, dtype, shape, |a, b| a + b, |a, b| Some(a.wrapping_add(b))))
        .gradient(|g, input| Ok(g.unbroadcast(&g.dy(), input))),
    binary("Sub")
        .evaluate(|site, dtype, shape| zip_numbers(site, dtype, shape, |a, b| a - b, |a, b| Some(a.wrapping_sub(b))))
        .gradient(|g, input| {
            let summed = g.unbroadcast(&g.dy(), input);
            Ok(if input == 0 { summed } else { g.op("Neg", &[&summed]) })
        }),
    binary("Mul")
        .evaluate(|site, dtype, shape| zip_numbers(site, dtype, shape, |a, b| a * b, |a, b| Some(a.wrapping_mul(b))))
        .gradient(|g, input| Ok(g.unbroadcast(&g.mul(&g.dy(), g.x(1 - input)), input))),
    binary("Div")
        .evaluate(|site, dtype, shape| zip_numbers(site, dtype, shape, |a, b| a / b, i64::checked_div))
        .gradient(|g, input| {
            let quotient = g.div(&g.dy(), g.x(1));
            Ok(match input {
                0 => g.unbroadcast(&g.off_pole(&quotient, 1), 0),
                _ => g.op("Neg", &[&g.unbroadcast(&g.off_pole(&g.mul(&quotient, g.y()), 1), 1)]),
            })
        }),
    Operator::new("Pow", 2..=2, |site| Ok(vec![site.input(0).with_shape(broadcast_inputs(site)?)]))
        .role(Role::Elementwise)
        .evaluate(|site, dtype, shape| {
            zip_numbers(site, dtype, shape, f64::powf, |a, b| Some(a.wrapping_pow(b.try_into().ok()?)))
        })
        .gradient(pow_gradient),
    // The remainder takes the sign of the dividend with `fmod`, and of the divisor without.
    binary("Mod")
        .attributes(&[Int("fmod")])
        .evaluate(|site, dtype, shape| match site.node.flag("fmod") {
            true => zip_numbers(site, dtype, shape, |a, b| a % b, i64::checked_rem),
            false => zip_numbers(site, dtype, shape, floored_remainder, |a, b| {
                a.checked_rem(b).map(|rest| if rest != 0 && (rest < 0) != (b < 0) { rest + b } else { rest })
            }),
        })
        .gradient(|g, input| {
            let slope = || g.op("Round", &[&g.div(&g.sub(g.y(), g.x(0)), g.x(1))]);
            Ok(g.unbroadcast(&if input == 0 { g.dy() } else { g.mul(&g.dy(), &slope()) }, input))
        }),
    extremum("Max")
        .evaluate(|site, dtype, shape| extremum_value(site, dtype, shape, f64::max, |a, b| Some(a.max(b))))
        .gradient(|g, input| Ok(extremum_gradient(g, input, "Greater"))),
    extremum("Min")
        .evaluate(|site, dtype, shape| extremum_value(site, dtype, shape, f64::min, |a, b| Some(a.min(b))))
        .gradient(|g, input| Ok(extremum_gradient(g, input, "Less"))),
    Operator::composite("Sum", 1..=MANY, |site, b| Ok(vec![chain(b, "Add", site.node)])).role(Role::Elementwise),
    Operator::composite("Mean", 1..=MANY, |site, b| {
        Ok(vec![b.div(&chain(b, "Add", site.node), &b.float(site.inputs.len() as f32))])
    })
    .role(Role::Elementwise),
];

fn chain(b: &Builder, kind: &str, node: &Node) -> String {
    node.inputs[1..].iter().fold(node.inputs[0].clone(), |total, input| b.op(kind, &[&total, input]))
}

fn floored_remainder(a: f64, b: f64) -> f64 {
    let rest = a % b;
    if rest != 0.0 && (rest < 0.0) != (b < 0.0) { rest + b } else { rest }
}

fn extremum_value(
    site: &Site,
    dtype: DType,
    shape: &[usize],
    reals: fn(f64, f64) -> f64,
    integers: fn(i64, i64) -> Option<i64>,
) -> Result<Tensor> {
    site.present().skip(1).try_fold(site.value(0)?.clone(), |best, next| {
        let best = Fact::constant(best);
        zip_numbers(&Site { node: site.node, inputs: vec![Some(&best), Some(next)] }, dtype, shape, reals, integers)
    })
}

/// As in PyTorch, equal inputs share the gradient.
fn extremum_gradient(g: &Backward, input: usize, wins: &str) -> String {
    let (own, other, dy) = (g.x(input), g.x(1 - input), g.dy());
    let tied = g.only_where(&g.op("Equal", &[own, other]), &g.scaled(&dy, 0.5));
    g.unbroadcast(&g.op("Where", &[&g.op(wins, &[own, other]), &dy, &tied]), input)
}

fn pow_gradient(g: &Backward, input: usize) -> Result<String> {
    let (base, exponent) = (g.x(0), g.cast(g.x(1), DType::Float32));
    let is_zero = |x: &str| g.op("Equal", &[x, &g.float(0.0)]);
    // Both formulas meet 0 × ∞ where the true slope is 0, so those places get a harmless base.
    let base_unless = |condition: &str| g.op("Where", &[condition, &g.float(1.0), base]);
    let slope = match input {
        0 => g.mul(&exponent, &g.op("Pow", &[&base_unless(&is_zero(&exponent)), &g.sub(&exponent, &g.float(1.0))])),
        _ => g.mul(g.y(), &g.op("Log", &[&base_unless(&is_zero(base))])),
    };
    let has_pole = input == 0 && g.site.value(1).is_ok_and(|powers| powers.to_f32().iter().all(|&power| power < 1.0));
    let slope = if has_pole { g.off_pole(&slope, 0) } else { slope };
    Ok(g.unbroadcast(&g.mul(&g.dy(), &slope), input))
}
