//! Chooses a learning rate by short runs from the same start.

use anyhow::Result;
use qat_data::{Feed, Order, Samples};

use crate::{Dataset, Schedule, Scheduler, TrainOptions, Trainer};

/// Between one rate and the next.
const FACTOR: f32 = 3.0;
const MOST_TRIALS: usize = 5;
/// A trial takes this share of the run's steps, within these limits.
const SHARE: u64 = 16;
const TRIAL_STEPS: [u64; 2] = [8, 100];
const JUDGING_SAMPLES: usize = 512;

impl Trainer {
    /// Walks from the rate of the options, up or down, as long as the loss on some of `judge` falls. Returns the best
    /// rate, and a line that tells of the trials. The state ends as it was.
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
        let judge = self.module.objective().adapted(judge).sample(self.module.data_inputs(), judged)?;
        let mut trial = |rate: f32| {
            anyhow::Ok((rate, self.trial(Feed::new(samples, order, 0..steps)?, &judge, rate, steps, options)?))
        };
        let mut trials = vec![trial(options.peak_rate())?];
        let mut best = trials[0];
        for factor in [1.0 / FACTOR, FACTOR] {
            while trials.len() < MOST_TRIALS && (best.0 - trials[0].0) * (factor - 1.0) >= 0.0 {
                let next = trial(best.0 * factor)?;
                trials.push(next);
                if next.1 >= best.1 && best.1.is_finite() {
                    break;
                }
                best = next;
            }
        }
        trials.sort_by(|a, b| a.0.total_cmp(&b.0));
        let outcomes: Vec<String> = trials.iter().map(|(rate, loss)| format!("{loss:.4} at {rate:.1e}")).collect();
        Ok((
            best.0,
            format!(
                "the learning rate is {:.1e}; trials of {steps} steps gave the loss {}",
                best.0,
                outcomes.join(", ")
            ),
        ))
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
