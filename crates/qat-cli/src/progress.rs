//! Shows how a job goes: a bar on a terminal, and a line now and then in a log.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use indicatif::HumanDuration;
use qat::{Event, Progress, Stage};
use qat_base::numbers::loss_name;

use crate::frontend::Shared;
use crate::report;

/// The time between two redraws of the bar.
const BAR_INTERVAL: Duration = Duration::from_millis(100);
/// The time between two lines on the training steps in a log.
const LOG_INTERVAL: Duration = Duration::from_secs(10);
/// The other stages get a line in a log once the job has been silent for so long.
const MAX_SILENCE: Duration = Duration::from_secs(5);

/// The observer that shows a job's events to the user.
pub struct Display {
    frontend: Shared,
    has_bar: bool,
    /// The latest of these: the start of the job, the last output, and the last training step.
    quiet_since: Instant,
    /// When a training step was last shown.
    last_step_shown: Option<Instant>,
    /// The losses since then. One batch's loss jumps around too much to read.
    losses: Vec<f32>,
    /// The number of the first step that was seen, and when. The pace counts from there.
    first_step: Option<(u64, Instant)>,
}

impl Display {
    /// Makes a display that has shown nothing yet.
    pub fn new(frontend: &Shared) -> Self {
        Self {
            frontend: frontend.clone(),
            has_bar: frontend.has_bar(),
            quiet_since: Instant::now(),
            last_step_shown: None,
            losses: Vec::new(),
            first_step: None,
        }
    }

    /// Returns how often it shows a training step.
    pub fn interval(&self) -> Duration {
        if self.has_bar {
            BAR_INTERVAL
        } else {
            LOG_INTERVAL
        }
    }

    /// Turns the display into a callback. The bar disappears when that is dropped.
    pub fn into_observer(mut self) -> impl FnMut(Event) -> ControlFlow<()> {
        move |event| {
            self.show(event);
            if self.frontend.is_cancelled() {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        }
    }

    fn show(&mut self, event: Event) {
        match event {
            Event::Step(progress) => self.show_step(progress),
            Event::Stage {
                stage, done, total, ..
            } if self.is_stage_due() => self.show_stage(stage, done, total),
            Event::Evaluated {
                step,
                evaluation,
                includes_distillation,
                ..
            } => {
                let scores = report::scores(evaluation, loss_name(includes_distillation));
                self.frontend
                    .message(&format!("step {step}, eval data: {scores}"));
            }
            Event::Notice(text) => self.frontend.notice(text),
            _ => return,
        }
        self.quiet_since = Instant::now();
    }

    fn is_stage_due(&self) -> bool {
        self.quiet_since.elapsed()
            >= if self.has_bar {
                BAR_INTERVAL
            } else {
                MAX_SILENCE
            }
    }

    fn show_stage(&self, stage: Stage, done: usize, total: usize) {
        if self.has_bar {
            self.frontend
                .show_bar(done as u64, total as u64, &stage.to_string());
        } else {
            self.frontend.message(&format!("{stage}: {done}/{total}"));
        }
    }

    fn show_step(&mut self, progress: &Progress) {
        let Progress {
            step,
            total_steps,
            epoch,
            loss,
            learning_rate,
            ..
        } = *progress;
        self.losses.push(loss);
        if step < total_steps
            && self
                .last_step_shown
                .is_some_and(|shown| shown.elapsed() < self.interval())
        {
            return;
        }
        let loss = self.losses.iter().sum::<f32>() / self.losses.len() as f32;
        let name = loss_name(progress.includes_distillation);
        let loss = qat_base::numbers::loss(loss.into());
        let mut status = format!("epoch {epoch}  {name} {loss}  lr {learning_rate:.2e}");
        let (first_step, began) = *self.first_step.get_or_insert((step, Instant::now()));
        if first_step < step && step < total_steps {
            let seconds_per_step = began.elapsed().as_secs_f64() / (step - first_step) as f64;
            let left = Duration::try_from_secs_f64(seconds_per_step * (total_steps - step) as f64)
                .unwrap_or_default();
            status += &format!(
                "  {:.1} steps/s  {} left",
                1.0 / seconds_per_step,
                HumanDuration(left)
            );
        }
        if self.has_bar {
            self.frontend.show_bar(step, total_steps, &status);
        } else {
            self.frontend
                .message(&format!("step {step}/{total_steps}  {status}"));
        }
        self.last_step_shown = Some(Instant::now());
        self.losses.clear();
    }
}

impl Drop for Display {
    fn drop(&mut self) {
        self.frontend.clear_bar();
    }
}
