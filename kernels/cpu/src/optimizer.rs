//! Optimizer updates, each in one pass over memory.

use rayon::prelude::*;

use crate::simd::multiversion;
use crate::tasks::GRAIN;

/// Flushes a tiny optimizer state to zero.
///
/// The state of a weight whose gradient has stopped would decay into the subnormal range and stick
/// there, where many CPUs are a hundred times slower. Values this small cannot move a weight.
#[inline(always)]
fn flushed(state: f32) -> f32 {
    if state.abs() < 1e-30 { 0.0 } else { state }
}

/// The settings of one AdamW update, which follows PyTorch.
#[derive(Clone, Copy, Debug)]
pub struct AdamW {
    /// The learning rate.
    pub learning_rate: f32,
    /// The decay rate for the gradient's running mean.
    pub beta1: f32,
    /// The decay rate for the running mean of the gradient's square.
    pub beta2: f32,
    /// The term that keeps the divisor away from zero.
    pub epsilon: f32,
    /// The decoupled weight decay.
    pub weight_decay: f32,
    /// The number of this update, from 1.
    pub step: i64,
    /// The factor that the gradient is multiplied by first, as for norm clipping.
    pub gradient_factor: f32,
    /// Whether epsilon is added before the bias correction, and the weight decays after its step,
    /// as in ONNX Runtime.
    pub decays_last: bool,
}

/// The parts of an AdamW update that are the same for every element.
struct AdamWFactors {
    decay: f32,
    step_size: f32,
    deviation_correction: f32,
    epsilon: f32,
}

/// Makes one AdamW update of a weight and its two running means, in place.
pub fn adamw(
    settings: &AdamW,
    gradient: &[f32],
    weight: &mut [f32],
    exp_avg: &mut [f32],
    exp_avg_sq: &mut [f32],
) {
    assert_eq!(
        [weight.len(), exp_avg.len(), exp_avg_sq.len()],
        [gradient.len(); 3],
        "adamw: the lengths differ"
    );
    let correction = |beta: f32| 1.0 - f64::from(beta).powf(settings.step as f64);
    let learning_rate = f64::from(settings.learning_rate);
    let decay = 1.0 - learning_rate * f64::from(settings.weight_decay);
    let deviation_correction = correction(settings.beta2).sqrt().recip();
    let (step_factor, epsilon_factor) = if settings.decays_last {
        (decay, deviation_correction)
    } else {
        (1.0, 1.0)
    };
    let factors = AdamWFactors {
        decay: decay as f32,
        step_size: (step_factor * learning_rate / correction(settings.beta1)) as f32,
        deviation_correction: deviation_correction as f32,
        epsilon: (epsilon_factor * f64::from(settings.epsilon)) as f32,
    };
    let state = exp_avg
        .par_chunks_mut(GRAIN)
        .zip(exp_avg_sq.par_chunks_mut(GRAIN));
    gradient
        .par_chunks(GRAIN)
        .zip(weight.par_chunks_mut(GRAIN))
        .zip(state)
        .for_each(|((gradient, weight), (mean, square))| {
            adamw_chunk(settings, &factors, gradient, weight, mean, square)
        });
}

multiversion! {
    /// Does one task's share of [`adamw`].
    fn adamw_chunk<V>(
        settings: &AdamW,
        factors: &AdamWFactors,
        gradient: &[f32],
        weight: &mut [f32],
        mean: &mut [f32],
        square: &mut [f32],
    ) {
        let AdamW {
            beta1,
            beta2,
            gradient_factor,
            ..
        } = *settings;
        let epsilon = factors.epsilon;
        for (((gradient, weight), mean), square) in
            gradient.iter().zip(weight).zip(mean).zip(square)
        {
            let gradient = gradient * gradient_factor;
            *mean = flushed(*mean + (gradient - *mean) * (1.0 - beta1));
            *square = flushed(*square * beta2 + (1.0 - beta2) * gradient * gradient);
            let deviation = square.sqrt() * factors.deviation_correction + epsilon;
            *weight = *weight * factors.decay - factors.step_size * *mean / deviation;
        }
    }
}

/// The settings of one SGD update, which follows PyTorch.
#[derive(Clone, Copy, Debug)]
pub struct Sgd {
    /// The learning rate.
    pub learning_rate: f32,
    /// The decay rate of the momentum buffer.
    pub momentum: f32,
    /// The share of the weight that is added to its gradient.
    pub weight_decay: f32,
    /// The factor that the gradient is multiplied by first, as for norm clipping.
    pub gradient_factor: f32,
}

impl Sgd {
    /// Returns the scaled gradient with the weight decay added.
    #[inline(always)]
    fn direction(&self, gradient: f32, weight: f32) -> f32 {
        let gradient = gradient * self.gradient_factor;
        // Zero times an infinite weight would be NaN.
        if self.weight_decay == 0.0 {
            gradient
        } else {
            gradient + self.weight_decay * weight
        }
    }
}

/// Makes one SGD update, in place. No multiply-add is fused, so plain SGD is exactly
/// `w - learning_rate * g`.
pub fn sgd(
    settings: &Sgd,
    gradient: &[f32],
    weight: &mut [f32],
    momentum_buffer: Option<&mut [f32]>,
) {
    assert_eq!(weight.len(), gradient.len(), "sgd: the lengths differ");
    let chunks = gradient.par_chunks(GRAIN).zip(weight.par_chunks_mut(GRAIN));
    match momentum_buffer {
        None => chunks.for_each(|(gradient, weight)| plain_chunk(settings, gradient, weight)),
        Some(buffer) => {
            assert_eq!(
                buffer.len(),
                gradient.len(),
                "sgd: the momentum buffer's length differs"
            );
            chunks
                .zip(buffer.par_chunks_mut(GRAIN))
                .for_each(|((gradient, weight), buffer)| {
                    momentum_chunk(settings, gradient, weight, buffer)
                });
        }
    }
}

multiversion! {
    /// Does one task's share of [`sgd`] without momentum.
    fn plain_chunk<V>(settings: &Sgd, gradient: &[f32], weight: &mut [f32]) {
        for (&gradient, weight) in gradient.iter().zip(weight) {
            *weight -= settings.learning_rate * settings.direction(gradient, *weight);
        }
    }
}

multiversion! {
    /// Does one task's share of [`sgd`] with momentum.
    fn momentum_chunk<V>(settings: &Sgd, gradient: &[f32], weight: &mut [f32], buffer: &mut [f32]) {
        for ((&gradient, weight), buffer) in gradient.iter().zip(weight).zip(buffer) {
            *buffer = flushed(settings.momentum * *buffer + settings.direction(gradient, *weight));
            *weight -= settings.learning_rate * *buffer;
        }
    }
}

/// Returns the sum of the values' squares. It adds in a fixed order, whatever the number of
/// threads.
pub fn sum_of_squares(values: &[f32]) -> f64 {
    values
        .par_chunks(GRAIN)
        .map(chunk_squares)
        .collect::<Vec<_>>()
        .into_iter()
        .map(f64::from)
        .sum()
}

/// Returns the first value that is NaN or infinite.
pub fn first_not_finite(values: &[f32]) -> Option<f32> {
    let search = |chunk: &[f32]| chunk.iter().copied().find(|value| !value.is_finite());
    // The sum of squares is a vectorized test that rules out most chunks.
    values
        .par_chunks(GRAIN)
        .filter(|chunk| !chunk_squares(chunk).is_finite())
        .find_map_first(search)
}

multiversion! {
    /// Returns the sum of the squares of one chunk.
    fn chunk_squares<V>(values: &[f32]) -> f32 {
        let mut sum = V::zero();
        for lanes in values.chunks(V::LANES) {
            sum = V::load(lanes).multiply_add(V::load(lanes), sum);
        }
        sum.sum()
    }
}
