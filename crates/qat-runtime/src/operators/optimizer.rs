//! The update of one parameter.

use anyhow::Result;
use burn_backend::Backend;
use qat_graph::operators::optimizer::{Hyperparameters, hyperparameters};

use crate::kernel::{Kernel, Setup};

pub fn kernel<B: Backend>(kind: &str, setup: &Setup<B>) -> Result<Option<Kernel<B>>> {
    let Hyperparameters { beta1, beta2, epsilon, momentum, weight_decay, rate_factor, decays_last, corrects_bias } =
        hyperparameters(setup.node());
    Ok(Some(match kind {
        "qat.AdamW" => Box::new(move |operands| {
            let [rate, step, factor, gradient, weight, mean, square] =
                std::array::from_fn(|index| operands.take(index));
            let (gradient, rate) = (gradient * factor, rate * rate_factor);
            let mean = mean * beta1 + gradient.clone() * (1.0 - beta1);
            let square = square * beta2 + gradient.clone() * gradient * (1.0 - beta2);
            let correction = |beta| {
                let beta = if corrects_bias { beta } else { 0.0 };
                -rate.scalar_like(beta).map(|beta| B::float_powf(beta, step.clone().float())) + 1.0
            };
            let spread = match decays_last {
                true => (square.clone().map(B::float_sqrt) + epsilon) / correction(beta2).map(B::float_sqrt),
                false => (square.clone() / correction(beta2)).map(B::float_sqrt) + epsilon,
            };
            let (change, kept) =
                (mean.clone() / spread * (rate.clone() / correction(beta1)), rate * -weight_decay + 1.0);
            Ok(vec![if decays_last { (weight - change) * kept } else { weight * kept - change }, mean, square])
        }),
        "qat.SGD" => Box::new(move |operands| {
            let [rate, _, factor, gradient, weight] = std::array::from_fn(|index| operands.take(index));
            let mut direction = gradient * factor;
            if weight_decay != 0.0 {
                direction = direction + weight.clone() * weight_decay;
            }
            if let Some(buffer) = operands.optional(5) {
                direction = buffer * momentum + direction;
            }
            Ok(vec![weight - direction.clone() * (rate * rate_factor), direction])
        }),
        _ => return Ok(None),
    }))
}
