//! The update of one parameter. Both rules follow PyTorch, and AdamW also has ONNX Runtime's variants.
//!
//! Inputs: the learning rate, the step, a factor for the gradient (from norm clipping), the gradient, the parameter
//! and its state. Outputs: the parameter and its state after the update.

use anyhow::{Result, ensure};
pub use qat_expr::Hyperparameters;

use super::Declared::{Float, Int};
use super::Operator;
use super::broadcast::agree;
use crate::{Builder, DType, Fact, Node, Site};

/// The position of the parameter among the inputs.
pub const PARAMETER: usize = 4;

pub const OPERATORS: &[Operator] = &[
    Operator::new("qat.AdamW", 7..=7, infer_update)
        .outputs(3)
        .attributes(&[
            Float("beta1"),
            Float("beta2"),
            Float("epsilon"),
            Float("weight_decay"),
            Float("rate_factor"),
            Int("adam_mode"),
            Int("correct_bias"),
        ])
        .body(adamw_body),
    Operator::new("qat.SGD", 5..=6, infer_update)
        .outputs(2)
        .attributes(&[Float("momentum"), Float("weight_decay"), Float("rate_factor")])
        .body(sgd_body),
];

/// Reads the attributes of an AdamW or SGD node.
pub fn hyperparameters(node: &Node) -> Hyperparameters {
    let value = |name, default| node.float(name).unwrap_or(default);
    Hyperparameters {
        beta1: value("beta1", 0.9),
        beta2: value("beta2", 0.999),
        epsilon: value("epsilon", 1e-8),
        momentum: value("momentum", 0.0),
        weight_decay: value("weight_decay", 0.0),
        rate_factor: value("rate_factor", 1.0),
        decays_last: node.flag("adam_mode"),
        corrects_bias: node.int("correct_bias") != Some(0),
    }
}

fn infer_update(site: &Site) -> Result<Vec<Fact>> {
    ensure!(site.present().take(3).all(|scalar| scalar.count() == Some(1)), "its first three inputs must be scalars");
    ensure!(site.node.outputs.len() == site.present().count() - PARAMETER, "it must return its parameter and state");
    let gradient = site.float_input(3)?;
    site.present().skip(PARAMETER).map(|fact| Ok(gradient.with_shape(agree(&fact.shape, &gradient.shape)?))).collect()
}

fn adamw_body(node: &Node, b: &Builder) -> Result<Vec<String>> {
    let [rate, step, factor, gradient, weight, mean, square] = [0, 1, 2, 3, 4, 5, 6].map(|i| node.inputs[i].as_str());
    let Hyperparameters { beta1, beta2, epsilon, weight_decay, rate_factor, decays_last, corrects_bias, .. } =
        hyperparameters(node);
    let rate = &b.scaled(rate, rate_factor);
    let (gradient, one) = (b.mul(gradient, factor), b.float(1.0));
    let average = |old: &str, new: &str, beta: f32| b.add(&b.scaled(old, beta), &b.scaled(new, 1.0 - beta));
    let (mean, square) = (average(mean, &gradient, beta1), average(square, &b.mul(&gradient, &gradient), beta2));
    let correction = |beta: f32| match corrects_bias {
        true => b.sub(&one, &b.op("Pow", &[&b.float(beta), &b.cast(step, DType::Float32)])),
        false => one.clone(),
    };
    let epsilon =
        if decays_last { b.div(&b.float(epsilon), &b.op("Sqrt", &[&correction(beta2)])) } else { b.float(epsilon) };
    let spread = b.add(&b.op("Sqrt", &[&b.div(&square, &correction(beta2))]), &epsilon);
    let change = b.mul(&b.div(rate, &correction(beta1)), &b.div(&mean, &spread));
    let kept = b.sub(&one, &b.mul(rate, &b.float(weight_decay)));
    let updated =
        if decays_last { b.mul(&b.sub(weight, &change), &kept) } else { b.sub(&b.mul(weight, &kept), &change) };
    Ok(vec![updated, mean, square])
}

fn sgd_body(node: &Node, b: &Builder) -> Result<Vec<String>> {
    let [rate, factor, gradient, weight] = [0, 2, 3, 4].map(|index| node.inputs[index].as_str());
    let Hyperparameters { momentum, weight_decay, rate_factor, .. } = hyperparameters(node);
    let rate = &b.scaled(rate, rate_factor);
    let mut direction = b.mul(gradient, factor);
    if weight_decay != 0.0 {
        direction = b.add(&direction, &b.scaled(weight, weight_decay));
    }
    if let Some(buffer) = node.input(5) {
        direction = b.add(&b.scaled(buffer, momentum), &direction);
    }
    Ok(vec![b.sub(weight, &b.mul(rate, &direction)), direction])
}
