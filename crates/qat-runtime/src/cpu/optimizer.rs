//! The update of all parameters, in place, and the sum behind norm clipping.

use std::sync::Arc;

use burn_flex::Flex;
use qat_graph::operators::optimizer::Hyperparameters;
use qat_kernels_cpu::{self as kernels, AdamW, Sgd};
use qat_plan::Update;

use super::pool::{Owned, Pool, read};
use crate::kernel::{Kernel, single};

/// The learning rate, the step and the gradients' factor.
const SCALARS: usize = 3;

pub fn sum_of_squares(pool: Arc<Pool>) -> Kernel<Flex> {
    single(move |operands| {
        let mut sum = pool.take(1);
        sum[0] =
            (0..operands.inputs.len()).map(|index| kernels::sum_of_squares(&read(operands, index))).sum::<f64>() as f32;
        sum.into_array()
    })
}

pub fn update(update: Update, pool: Arc<Pool>) -> Kernel<Flex> {
    let Hyperparameters { beta1, beta2, epsilon, momentum, decays_last, corrects_bias, .. } = update.settings;
    Box::new(move |operands| {
        let [learning_rate, step, gradient_factor] = [0, 1, 2].map(|index| read(operands, index)[0]);
        let mut results = Vec::with_capacity(update.parameters.len() * update.tensors);
        for (index, parameter) in update.parameters.iter().enumerate() {
            let (first, weight_decay) = (SCALARS + index * (1 + update.tensors), parameter.weight_decay);
            let learning_rate = learning_rate * parameter.rate_factor;
            let (gradient, start) = (read(operands, first), results.len());
            results.extend((1..=update.tensors).map(|tensor| pool.own(operands, first + tensor)));
            let [value, state @ ..] = &mut results[start..] else { unreachable!("an update has a result") };
            let mut apply = |weight: &mut [f32]| match state {
                [mean, square] if update.is_adamw => {
                    let settings = AdamW {
                        learning_rate,
                        beta1,
                        beta2,
                        epsilon,
                        weight_decay,
                        // After so many steps no bias is left to correct.
                        step: if corrects_bias { step as i64 } else { i64::MAX },
                        gradient_factor,
                        decays_last,
                    };
                    kernels::adamw(&settings, &gradient, weight, mean, square);
                }
                _ => {
                    let settings = Sgd { learning_rate, momentum, weight_decay, gradient_factor };
                    kernels::sgd(&settings, &gradient, weight, state.first_mut().map(|buffer| &mut **buffer));
                }
            };
            let Some((least, most)) = parameter.scale_range else {
                apply(value);
                continue;
            };
            let mut changes = pool.take(value.len());
            changes.fill(0.0);
            apply(&mut changes);
            for (scale, change) in value.iter_mut().zip(changes.iter()) {
                let moved = *scale * change.exp();
                *scale = if moved.is_nan() { moved } else { moved.max(least).min(most) };
            }
            pool.give_back(changes.into_array().float());
        }
        Ok(results.into_iter().map(Owned::into_array).collect())
    })
}
