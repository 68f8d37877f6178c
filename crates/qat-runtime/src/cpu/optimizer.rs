//! The update of all parameters, in place, and the sum behind norm clipping.

use std::sync::Arc;

use burn_flex::Flex;
use qat_graph::operators::optimizer::Hyperparameters;
use qat_kernels_cpu::{self as kernels, AdamW, Sgd};
use qat_plan::{Parameter, Update};

use super::pool::{BufferPool, OwnedFloats, read_floats};
use crate::kernel::{Kernel, single};

/// The number of operands before the first parameter's: the learning rate, the step and the
/// gradients' factor.
const SCALARS: usize = 3;

/// The kernel that sums the squares of all its operands' elements.
pub fn sum_of_squares(pool: Arc<BufferPool>) -> Kernel<Flex> {
    single(move |operands| {
        let of_operand = |index| kernels::sum_of_squares(&read_floats(operands, index));
        let mut sum = pool.take(1);
        sum[0] = (0..operands.inputs.len()).map(of_operand).sum::<f64>() as f32;
        sum.into_array()
    })
}

/// The kernel that updates every parameter. After the scalars, its operands are each parameter's
/// gradient, value and state. Its results are the new values and states.
pub fn update(update: Update, pool: Arc<BufferPool>) -> Kernel<Flex> {
    Box::new(move |operands| {
        let [learning_rate, step, gradient_factor] =
            [0, 1, 2].map(|index| read_floats(operands, index)[0]);
        let rule = UpdateRule {
            update: &update,
            learning_rate,
            step,
            gradient_factor,
        };
        let mut results = Vec::with_capacity(update.parameters.len() * update.tensors);
        for (index, parameter) in update.parameters.iter().enumerate() {
            let first = SCALARS + index * (1 + update.tensors);
            let gradient = read_floats(operands, first);
            let start = results.len();
            results.extend((1..=update.tensors).map(|tensor| pool.own(operands, first + tensor)));
            let [value, state @ ..] = &mut results[start..] else {
                unreachable!("an update has a result")
            };
            if let Some((min, max)) = parameter.scale_range {
                // A scale moves by a factor: the rule finds the change of its logarithm.
                let mut log_changes = pool.take(value.len());
                log_changes.fill(0.0);
                rule.apply(parameter, &gradient, &mut log_changes, state);
                for (scale, log_change) in value.iter_mut().zip(log_changes.iter()) {
                    let moved = *scale * log_change.exp();
                    *scale = if moved.is_nan() {
                        moved
                    } else {
                        moved.max(min).min(max)
                    };
                }
                pool.give_back(log_changes.into_array().float());
            } else {
                rule.apply(parameter, &gradient, value, state);
            }
        }
        Ok(results.into_iter().map(OwnedFloats::into_array).collect())
    })
}

/// The optimizer's settings, with the numbers that change from step to step.
struct UpdateRule<'a> {
    update: &'a Update,
    learning_rate: f32,
    step: f32,
    gradient_factor: f32,
}

impl UpdateRule<'_> {
    /// Moves `weight` and the optimizer's `state` for it by one step of AdamW or SGD.
    fn apply(
        &self,
        parameter: &Parameter,
        gradient: &[f32],
        weight: &mut [f32],
        state: &mut [OwnedFloats],
    ) {
        let Hyperparameters {
            beta1,
            beta2,
            epsilon,
            momentum,
            decays_last,
            corrects_bias,
            ..
        } = self.update.settings;
        let learning_rate = self.learning_rate * parameter.rate_factor;
        let weight_decay = parameter.weight_decay;
        let gradient_factor = self.gradient_factor;
        match state {
            [mean, square] if self.update.is_adamw => {
                // After `i64::MAX` steps, no bias is left to correct.
                let step = if corrects_bias {
                    self.step as i64
                } else {
                    i64::MAX
                };
                let settings = AdamW {
                    learning_rate,
                    beta1,
                    beta2,
                    epsilon,
                    weight_decay,
                    step,
                    gradient_factor,
                    decays_last,
                };
                kernels::adamw(&settings, gradient, weight, mean, square);
            }
            _ => {
                let settings = Sgd {
                    learning_rate,
                    momentum,
                    weight_decay,
                    gradient_factor,
                };
                kernels::sgd(
                    &settings,
                    gradient,
                    weight,
                    state.first_mut().map(|buffer| &mut **buffer),
                );
            }
        }
    }
}
