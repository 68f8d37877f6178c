//! The update of one parameter. Both rules follow PyTorch, and AdamW also has ONNX Runtime's
//! variants.
//!
//! Inputs: the learning rate, the step, a factor for the gradient (from norm clipping), the
//! gradient, the parameter and its state. Outputs: the parameter and its state after the update.

use anyhow::{Result, ensure};
use qat_expr::DType;
pub use qat_expr::Hyperparameters;

use super::Declared::{Float, Int};
use super::Operator;
use super::broadcast::agree;
use crate::context::InferenceContext;
use crate::fact::Fact;
use crate::graph::{Builder, Node};

/// The position of the parameter among the inputs.
pub const PARAMETER: usize = 4;

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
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
        .attributes(&[
            Float("momentum"),
            Float("weight_decay"),
            Float("rate_factor"),
        ])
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

fn infer_update(ctx: &InferenceContext) -> Result<Vec<Fact>> {
    ensure!(
        ctx.present()
            .take(3)
            .all(|scalar| scalar.count() == Some(1)),
        "its first three inputs must be scalars"
    );
    ensure!(
        ctx.node.outputs.len() == ctx.present().count() - PARAMETER,
        "it must return its parameter and state"
    );
    let gradient = ctx.float_input(3)?;
    ctx.present()
        .skip(PARAMETER)
        .map(|fact| Ok(gradient.with_shape(agree(&fact.shape, &gradient.shape)?)))
        .collect()
}

fn adamw_body(node: &Node, b: &Builder) -> Result<Vec<String>> {
    let [
        learning_rate,
        step,
        clip_factor,
        gradient,
        weight,
        first_moment,
        second_moment,
    ] = node.first_inputs();
    let Hyperparameters {
        beta1,
        beta2,
        epsilon,
        weight_decay,
        rate_factor,
        decays_last,
        corrects_bias,
        ..
    } = hyperparameters(node);
    let learning_rate = b.scaled(learning_rate, rate_factor);
    let gradient = b.mul(gradient, clip_factor);
    let one = b.float(1.0);
    let moving_average =
        |old: &str, new: &str, beta: f32| b.add(&b.scaled(old, beta), &b.scaled(new, 1.0 - beta));
    let first_moment = moving_average(first_moment, &gradient, beta1);
    let second_moment = moving_average(second_moment, &b.mul(&gradient, &gradient), beta2);

    let bias_correction = |beta: f32| {
        if !corrects_bias {
            return one.clone();
        }
        b.sub(
            &one,
            &b.op("Pow", &[&b.float(beta), &b.cast(step, DType::Float32)]),
        )
    };
    let mut epsilon = b.float(epsilon);
    if decays_last {
        // This variant adds epsilon before the bias correction, which then applies to it too.
        epsilon = b.div(&epsilon, &b.op("Sqrt", &[&bias_correction(beta2)]));
    }
    let variance = b.div(&second_moment, &bias_correction(beta2));
    let denominator = b.add(&b.op("Sqrt", &[&variance]), &epsilon);
    let step_size = b.div(&learning_rate, &bias_correction(beta1));
    let change = b.mul(&step_size, &b.div(&first_moment, &denominator));

    let decay_factor = b.sub(&one, &b.mul(&learning_rate, &b.float(weight_decay)));
    let updated = if decays_last {
        b.mul(&b.sub(weight, &change), &decay_factor)
    } else {
        b.sub(&b.mul(weight, &decay_factor), &change)
    };
    Ok(vec![updated, first_moment, second_moment])
}

fn sgd_body(node: &Node, b: &Builder) -> Result<Vec<String>> {
    let [learning_rate, _step, clip_factor, gradient, weight] = node.first_inputs();
    let Hyperparameters {
        momentum,
        weight_decay,
        rate_factor,
        ..
    } = hyperparameters(node);
    let learning_rate = b.scaled(learning_rate, rate_factor);
    let mut direction = b.mul(gradient, clip_factor);
    if weight_decay != 0.0 {
        direction = b.add(&direction, &b.scaled(weight, weight_decay));
    }
    if let Some(buffer) = node.input(5) {
        direction = b.add(&b.scaled(buffer, momentum), &direction);
    }
    Ok(vec![
        b.sub(weight, &b.mul(&learning_rate, &direction)),
        direction,
    ])
}
