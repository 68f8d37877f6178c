//! Chooses a learning rate by short runs from the same start.

use anyhow::Result;
use qat_base::numbers::{self, loss_name};
use qat_base::{Stage, Within};
use qat_data::{Dataset, Order, Samples};
use qat_eval::scoring::{Metric, Scoring};

use crate::schedule::{LearningRates, Schedule};
use crate::trainer::Trainer;

/// The ratio between one rate and the next.
const FACTOR: f32 = 3.0;
const MAX_TRIALS: usize = 5;
/// A trial that multiplies the loss by more than this has diverged.
const DIVERGED: f64 = 2.0;
/// So many further trials may be spent on getting away from rates that diverge.
const MAX_RETREATS: usize = 3;
/// A trial takes one step for so many of the run's, within the limits below.
const RUN_STEPS_PER_TRIAL_STEP: u64 = 16;
const MIN_TRIAL_STEPS: u64 = 8;
const MAX_TRIAL_STEPS: u64 = 100;
const MIN_JUDGING_SAMPLES: usize = 64;
const MAX_JUDGING_SAMPLES: usize = 512;

/// The run for which a learning rate is sought.
pub struct RateSearch<'a> {
    pub samples: &'a Samples,
    pub order: Order,
    pub total_steps: u64,
    /// How the run scores. Its monitor hears of each step of the trials.
    pub scoring: Scoring<'a>,
}

/// A learning rate, and the loss after a short run with it.
#[derive(Clone, Copy)]
struct Trial {
    rate: f32,
    loss: f64,
}

impl RateSearch<'_> {
    /// Starts from `first_rate`, and goes by the loss on some samples of `judge`.
    ///
    /// Returns the best rate, and a notice that tells of the trials. The state ends as it was.
    pub fn run(
        &self,
        trainer: &mut Trainer,
        first_rate: f32,
        judge: &Dataset,
    ) -> Result<(f32, String)> {
        let steps = self.trial_steps();
        // Judging should cost less than the trial.
        let affordable = self.order.batch_size.saturating_mul(steps as usize / 2);
        let judge = trainer.module.judging_sample(
            judge,
            affordable.clamp(MIN_JUDGING_SAMPLES, MAX_JUDGING_SAMPLES),
        )?;
        let start = trainer
            .ranks
            .together(|| self.loss_on(&judge, trainer, &self.after(1, 0)))?;
        let mut number = 0;
        let (best, mut trials) = walk(first_rate, start, |rate| {
            number += 1;
            self.trial(trainer, &judge, rate, number)
        })?;
        trials.sort_by(|a, b| a.rate.total_cmp(&b.rate));
        let outcomes: Vec<String> = trials
            .iter()
            .map(|Trial { rate, loss }| format!("{} at {rate:.1e}", numbers::loss(*loss)))
            .collect();
        let outcomes = outcomes.join(", ");
        let loss = loss_name(trainer.module.objective().includes_distillation());
        Ok((
            best,
            format!(
                "the learning rate is {best:.1e}; trials of {steps} steps gave the {loss} {outcomes}"
            ),
        ))
    }

    fn trial_steps(&self) -> u64 {
        (self.total_steps / RUN_STEPS_PER_TRIAL_STEP).clamp(MIN_TRIAL_STEPS, MAX_TRIAL_STEPS)
    }

    /// Returns the monitor for what follows so many steps of the trial of this number.
    fn after(&self, number: usize, completed: u64) -> Within<'_> {
        let steps = self.trial_steps() as usize;
        Within {
            monitor: self.scoring.monitor,
            stage: Stage::SearchingLearningRate,
            done: (number - 1) * steps + completed as usize,
            total: number.max(MAX_TRIALS) * steps,
        }
    }

    fn loss_on(&self, judge: &Dataset, trainer: &mut Trainer, monitor: &Within) -> Result<f64> {
        let scoring = Scoring {
            metric: Some(Metric::Loss),
            monitor,
            ..self.scoring
        };
        Ok(trainer.module.score(judge, scoring)?.loss)
    }

    /// Makes the trial of this number, from 1, and returns its loss.
    ///
    /// That is infinite if the trial fails. A fault in the data fails the real run too, and is
    /// reported there.
    fn trial(
        &self,
        trainer: &mut Trainer,
        judge: &Dataset,
        rate: f32,
        number: usize,
    ) -> Result<f64> {
        let steps = self.trial_steps();
        let rates = LearningRates {
            schedule: Schedule::Cosine,
            peak_rate: rate,
            total_steps: steps,
            warmup_steps: steps / 8,
        };
        let report = |completed: u64| self.after(number, completed).report();
        let mut feed = trainer.feed(self.samples, self.order, 0..steps)?;
        let start = trainer.module.state.lock().snapshot();
        let loss = trainer.ranks.together(|| {
            for step in 1..=steps {
                trainer.optimizer.learning_rate = rates.after(step - 1);
                let error = report(step - 1)
                    .and_then(|()| trainer.start_step(&mut feed))
                    .err();
                let is_log_full = step.is_multiple_of(trainer.losses.capacity() as u64);
                if error.is_some() || step == steps || is_log_full {
                    trainer.wait(error)?;
                }
            }
            self.loss_on(judge, trainer, &self.after(number, steps))
        });
        trainer.module.state.lock().restore(start);
        // A job that was cancelled during the trial fails here.
        report(steps)?;
        Ok(loss.unwrap_or(f64::INFINITY))
    }
}

/// Goes down or up from a rate for as long as the loss falls. Returns the best rate, and all
/// trials.
fn walk(
    first_rate: f32,
    start_loss: f64,
    mut loss_at: impl FnMut(f32) -> Result<f64>,
) -> Result<(f32, Vec<Trial>)> {
    let mut try_rate = |rate: f32| {
        anyhow::Ok(Trial {
            rate,
            loss: loss_at(rate)?,
        })
    };
    let mut best = try_rate(first_rate)?;
    let mut trials = vec![best];
    // Among rates that diverge, the order of the losses is chance.
    while best.loss > DIVERGED * start_loss && trials.len() <= MAX_RETREATS {
        best = try_rate(best.rate / (FACTOR * FACTOR))?;
        trials.push(best);
    }
    let origin = best.rate;
    let max_trials = trials.len() - 1 + MAX_TRIALS;
    for factor in [1.0 / FACTOR, FACTOR] {
        if factor > 1.0 && best.rate < origin {
            // Lower rates have done better, so higher ones need no trial.
            break;
        }
        while trials.len() < max_trials {
            let next = try_rate(best.rate * factor)?;
            trials.push(next);
            if next.loss >= best.loss && best.loss.is_finite() {
                break;
            }
            best = next;
        }
    }
    Ok((best.rate, trials))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Walks from the rate 1 and the loss 1. The losses are at the factor's powers from 1 down.
    fn chosen_power(losses: &[f64]) -> i32 {
        let power = |rate: f32| rate.log(FACTOR).round() as i32;
        power(
            walk(1.0, 1.0, |rate| Ok(losses[(1 - power(rate)) as usize]))
                .unwrap()
                .0,
        )
    }

    #[test]
    fn the_walk_stops_at_the_least_loss_but_not_among_rates_that_wreck_the_model() {
        assert_eq!(chosen_power(&[0.9, 0.7, 0.8]), 0);
        assert_eq!(chosen_power(&[3.0, 1.1, 0.8, 0.7, 0.9]), -2);
        assert_eq!(
            chosen_power(&[60.0, 40.0, 190.0, 30.0, 5.0, 0.9, 0.8, 0.95]),
            -5
        );
    }
}
