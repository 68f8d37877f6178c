//! Chooses a learning rate by short runs from the same start.

use anyhow::Result;
use qat_data::{Feed, Order, Samples};

use crate::{Dataset, Schedule, Scheduler, TrainOptions, Trainer};

/// Between one rate and the next.
const FACTOR: f32 = 3.0;
const MOST_TRIALS: usize = 5;
/// A trial that multiplies the loss by more is far too fast, and so many others may be spent on getting away from it.
const WRECKED: f64 = 2.0;
const MOST_RETREATS: usize = 3;
/// A trial takes this share of the run's steps, within these limits.
const SHARE: u64 = 16;
const TRIAL_STEPS: [u64; 2] = [8, 100];
const JUDGING_SAMPLES: usize = 512;

impl Trainer {
    /// Starts from the rate of the options, and goes by the loss on some of `judge`. Returns the best rate, and a line
    /// that tells of the trials. The state ends as it was.
    pub(super) fn search_rate(
        &mut self,
        samples: &Samples,
        order: Order,
        judge: &Dataset,
        options: &TrainOptions,
    ) -> Result<(f32, String)> {
        let steps = (options.total_steps(order.count) / SHARE).clamp(TRIAL_STEPS[0], TRIAL_STEPS[1]);
        // Judging should cost less than the trial.
        let judged = JUDGING_SAMPLES.min(options.batch_size.saturating_mul(steps as usize / 2)).max(64);
        let judge = self.module.judging_sample(judge, judged)?;
        let ranks = self.ranks;
        let start = ranks.together(|| self.module.score(&judge, options.loss_scoring(ranks)))?.loss;
        let (best, mut trials) = walk(options.peak_rate(), start, |rate| {
            self.trial(Feed::new(samples, order, 0..steps)?, &judge, rate, steps, options)
        })?;
        trials.sort_by(|a, b| a.0.total_cmp(&b.0));
        let outcomes: Vec<String> = trials.iter().map(|(rate, loss)| format!("{loss:.4} at {rate:.1e}")).collect();
        let outcomes = outcomes.join(", ");
        Ok((best, format!("the learning rate is {best:.1e}; trials of {steps} steps gave the loss {outcomes}")))
    }

    /// The loss is infinite if the run fails. A fault in the data fails the real run too, and is reported there.
    fn trial(&mut self, mut feed: Feed, judge: &Dataset, rate: f32, steps: u64, options: &TrainOptions) -> Result<f64> {
        let start = self.module.state.lock().saved();
        let scheduler = Scheduler::new(Schedule::Cosine, rate, steps).with_warmup(steps / 8);
        let ranks = self.ranks;
        let scores = ranks.together(|| {
            for step in 1..=steps {
                self.optimizer.set_learning_rate(scheduler.rate_at(step - 1));
                let started = self.start_step(&mut feed);
                let is_due = started.is_err() || step == steps || step % self.losses.capacity() as u64 == 0;
                is_due.then(|| self.losses.take().1).flatten().map_or(started, Err)?;
            }
            self.module.score(judge, options.loss_scoring(ranks))
        });
        self.module.state.lock().restore(start);
        Ok(scores.map_or(f64::INFINITY, |scores| scores.loss))
    }
}

/// Goes from a rate up or down as long as the loss falls. Returns the best rate, and each one tried with its loss.
fn walk(first: f32, start: f64, mut loss_at: impl FnMut(f32) -> Result<f64>) -> Result<(f32, Vec<(f32, f64)>)> {
    let mut best = (first, loss_at(first)?);
    let mut trials = vec![best];
    // Among rates that wreck the model, the order of the losses is chance.
    while best.1 > WRECKED * start && trials.len() <= MOST_RETREATS {
        let rate = best.0 / (FACTOR * FACTOR);
        best = (rate, loss_at(rate)?);
        trials.push(best);
    }
    let (origin, most) = (best.0, trials.len() - 1 + MOST_TRIALS);
    for factor in [1.0 / FACTOR, FACTOR] {
        while trials.len() < most && (best.0 - origin) * (factor - 1.0) >= 0.0 {
            let next = (best.0 * factor, loss_at(best.0 * factor)?);
            trials.push(next);
            if next.1 >= best.1 && best.1.is_finite() {
                break;
            }
            best = next;
        }
    }
    Ok((best.0, trials))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// From the rate 1 and the loss 1, with these losses at the powers of the factor from 1 down.
    fn chosen_power(losses: &[f64]) -> i32 {
        let power = |rate: f32| rate.log(FACTOR).round() as i32;
        power(walk(1.0, 1.0, |rate| Ok(losses[(1 - power(rate)) as usize])).unwrap().0)
    }

    #[test]
    fn the_walk_stops_at_the_least_loss_but_not_among_rates_that_wreck_the_model() {
        assert_eq!(chosen_power(&[0.9, 0.7, 0.8]), 0);
        assert_eq!(chosen_power(&[3.0, 1.1, 0.8, 0.7, 0.9]), -2);
        assert_eq!(chosen_power(&[60.0, 40.0, 190.0, 30.0, 5.0, 0.9, 0.8, 0.95]), -5);
    }
}
