//! The update of one parameter by AdamW or SGD.

use anyhow::Result;
use burn_backend::Backend;
use qat_graph::operators::optimizer::{Hyperparameters, hyperparameters};

use crate::kernel::{Kernel, Setup};

/// The kernel for an optimizer's update, or `None` for another operator.
pub fn kernel<B: Backend>(kind: &str, setup: &Setup<B>) -> Result<Option<Kernel<B>>> {
    Ok(match kind {
        "qat.AdamW" => Some(adamw(hyperparameters(setup.node()))),
        "qat.SGD" => Some(sgd(hyperparameters(setup.node()))),
        _ => None,
    })
}

/// A kernel that returns the new weight and its two moments.
fn adamw<B: Backend>(settings: Hyperparameters) -> Kernel<B> {
    let Hyperparameters {
        beta1,
        beta2,
        epsilon,
        weight_decay,
        rate_factor,
        decays_last,
        corrects_bias,
        ..
    } = settings;
    Box::new(move |operands| {
        let [
            learning_rate,
            step,
            gradient_factor,
            gradient,
            weight,
            mean,
            square,
        ] = std::array::from_fn(|index| operands.take(index));
        let gradient = gradient * gradient_factor;
        let learning_rate = learning_rate * rate_factor;
        let mean = mean * beta1 + gradient.clone() * (1.0 - beta1);
        let square = square * beta2 + gradient.clone() * gradient * (1.0 - beta2);
        let bias_correction = |beta| {
            let beta = if corrects_bias { beta } else { 0.0 };
            -learning_rate
                .scalar_like(beta)
                .map(|beta| B::float_powf(beta, step.clone().float()))
                + 1.0
        };
        let denominator = if decays_last {
            (square.clone().map(B::float_sqrt) + epsilon)
                / bias_correction(beta2).map(B::float_sqrt)
        } else {
            (square.clone() / bias_correction(beta2)).map(B::float_sqrt) + epsilon
        };
        let change = mean.clone() / denominator * (learning_rate.clone() / bias_correction(beta1));
        let decay = learning_rate * -weight_decay + 1.0;
        let weight = if decays_last {
            (weight - change) * decay
        } else {
            weight * decay - change
        };
        Ok(vec![weight, mean, square])
    })
}

/// A kernel that returns the new weight and its momentum.
fn sgd<B: Backend>(settings: Hyperparameters) -> Kernel<B> {
    let Hyperparameters {
        momentum,
        weight_decay,
        rate_factor,
        ..
    } = settings;
    Box::new(move |operands| {
        let [learning_rate, _step, gradient_factor, gradient, weight] =
            std::array::from_fn(|index| operands.take(index));
        let mut direction = gradient * gradient_factor;
        if weight_decay != 0.0 {
            direction = direction + weight.clone() * weight_decay;
        }
        if let Some(buffer) = operands.optional(5) {
            direction = buffer * momentum + direction;
        }
        Ok(vec![
            weight - direction.clone() * (learning_rate * rate_factor),
            direction,
        ])
    })
}
