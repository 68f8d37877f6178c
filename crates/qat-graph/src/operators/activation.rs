//! Activation functions. Quantized values land exactly on kinks, so each rule says what happens there.

use anyhow::{Result, ensure};

use super::Declared::{Float, Int};
use super::broadcast::{common_type, same_numbers};
use super::math::{times, unary};
use super::{Backward, Operator, Role};
use crate::{Builder, DType, Fact, Site, Tensor};

const fn composite(kind: &'static str, expand: super::definition::Expand) -> Operator {
    Operator::composite(kind, 1..=1, expand).role(Role::Elementwise)
}

pub const OPERATORS: &[Operator] = &[
    // Reading the output lets the input be overwritten. Nothing passes at 0.
    Operator::new("Relu", 1..=1, same_numbers)
        .role(Role::Elementwise)
        .gradient(|g, _| Ok(g.only_where(&positive(g, g.y()), &g.dy()))),
    Operator::new("Clip", 1..=3, infer_clip)
        .role(Role::Elementwise)
        .evaluate(evaluate_clip)
        .gradient_of(&[0], |g, _| Ok(clip_gradient(g))),
    unary("Sigmoid").gradient(|g, _| times(g, &g.mul(g.y(), &g.sub(&g.float(1.0), g.y())))),
    unary("Tanh").gradient(|g, _| times(g, &g.sub(&g.float(1.0), &g.mul(g.y(), g.y())))),
    unary("Softplus").gradient(|g, _| times(g, &g.op("Sigmoid", &[g.x(0)]))),
    composite("LeakyRelu", |site, b| Ok(vec![leaky(site, b, &b.float(alpha(site, 0.01)))]))
        .attributes(&[Float("alpha")]),
    Operator::composite("PRelu", 2..=2, |site, b| Ok(vec![leaky(site, b, site.name(1))]))
        .role(Role::Elementwise)
        .parameters(&[1]),
    composite("HardSigmoid", |site, b| {
        let (alpha, beta) = (alpha(site, 0.2), site.node.float("beta").unwrap_or(0.5));
        let line = b.add(&b.scaled(site.name(0), alpha), &b.float(beta));
        Ok(vec![b.op("Clip", &[&line, &b.float(0.0), &b.float(1.0)])])
    })
    .attributes(&[Float("alpha"), Float("beta")]),
    // Not a composite: PyTorch takes the outer slopes at ±3, where Clip would take the inner one.
    unary("HardSwish").gradient(|g, _| {
        let (x, inner) = (g.x(0), g.add(&g.div(g.x(0), &g.float(3.0)), &g.float(0.5)));
        let above_low = g.only_where(&g.op("Greater", &[x, &g.float(-3.0)]), &inner);
        times(g, &g.op("Where", &[&g.op("Less", &[x, &g.float(3.0)]), &above_low, &g.float(1.0)]))
    }),
    composite("Elu", |site, b| Ok(vec![exponential(site, b, alpha(site, 1.0), 1.0)])).attributes(&[Float("alpha")]),
    composite("Selu", |site, b| {
        let gamma = site.node.float("gamma").unwrap_or(1.050_701);
        Ok(vec![b.scaled(&exponential(site, b, alpha(site, 1.673_263_2), 1.0), gamma)])
    })
    .attributes(&[Float("alpha"), Float("gamma")]),
    composite("Celu", |site, b| {
        let alpha = alpha(site, 1.0);
        ensure!(alpha != 0.0, "alpha = 0 is not valid");
        Ok(vec![exponential(site, b, alpha, alpha.recip())])
    })
    .attributes(&[Float("alpha")]),
    composite("Mish", |site, b| Ok(vec![b.mul(site.name(0), &b.op("Tanh", &[&b.op("Softplus", &[site.name(0)])]))])),
    composite("Softsign", |site, b| {
        Ok(vec![b.div(site.name(0), &b.add(&b.op("Abs", &[site.name(0)]), &b.float(1.0)))])
    }),
    composite("Swish", |site, b| Ok(vec![swish(site, b, alpha(site, 1.0))])).attributes(&[Float("alpha")]),
    composite("com.microsoft.QuickGelu", |site, b| Ok(vec![swish(site, b, alpha(site, 1.702))]))
        .attributes(&[Float("alpha")]),
    // Nothing passes at the threshold.
    composite("ThresholdedRelu", |site, b| {
        Ok(vec![b.only_where(&b.op("Greater", &[site.name(0), &b.float(alpha(site, 1.0))]), site.name(0))])
    })
    .attributes(&[Float("alpha")]),
    // The model trains as it is deployed, so Dropout does nothing.
    Operator::composite("Dropout", 1..=3, |site, b| {
        let training = site.ints(2)?.is_some_and(|mode| mode.iter().any(|&on| on != 0));
        ensure!(!training, "training_mode is on; export the model for inference");
        let kept = Tensor::from_integers(DType::Bool, &[1], vec![1]);
        Ok(vec![site.name(0).into(), b.filled(&b.shape(site.name(0)), kept)])
    })
    .outputs(2)
    .attributes(&[Int("seed")])
    .role(Role::Reshape)
    .settings(&[1, 2]),
];

fn alpha(site: &Site, default: f32) -> f32 {
    site.node.float("alpha").unwrap_or(default)
}

fn positive(b: &Builder, x: &str) -> String {
    b.op("Greater", &[x, &b.float(0.0)])
}

/// The slope applies at 0.
fn leaky(site: &Site, b: &Builder, slope: &str) -> String {
    let x = site.name(0);
    b.op("Where", &[&positive(b, x), x, &b.mul(x, slope)])
}

/// `x` above 0, and `alpha * (exp(rate * x) - 1)` elsewhere, whose slope applies at 0.
fn exponential(site: &Site, b: &Builder, alpha: f32, rate: f32) -> String {
    let (x, above) = (site.name(0), positive(b, site.name(0)));
    // An overflow in the branch that is not taken would still make the gradient NaN.
    let below = b.op("Where", &[&above, &b.float(0.0), x]);
    let curve = b.sub(&b.op("Exp", &[&b.scaled(&below, rate)]), &b.float(1.0));
    b.op("Where", &[&above, x, &b.scaled(&curve, alpha)])
}

fn swish(site: &Site, b: &Builder, alpha: f32) -> String {
    b.mul(site.name(0), &b.op("Sigmoid", &[&b.scaled(site.name(0), alpha)]))
}

fn infer_clip(site: &Site) -> Result<Vec<Fact>> {
    common_type(site.present())?;
    ensure!(site.present().skip(1).all(|bound| bound.count() == Some(1)), "its bounds must be single numbers");
    Ok(vec![site.input(0).like()])
}

fn evaluate_clip(site: &Site, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    let bound = |index, default| site.value(index).map_or(default, |value| value.to_f64()[0]);
    let (min, max) = (bound(1, f64::NEG_INFINITY), bound(2, f64::INFINITY));
    let clip = |x: f64| if x.is_nan() { x } else { x.max(min).min(max) };
    Ok(Tensor::from_reals(dtype, shape, site.value(0)?.to_f64().into_iter().map(clip)))
}

/// The gradient passes wherever the value did, the bounds included.
fn clip_gradient(g: &Backward) -> String {
    g.only_where(&g.op("Equal", &[g.x(0), g.y()]), &g.dy())
}
