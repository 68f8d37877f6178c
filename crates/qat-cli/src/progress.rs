//! Shows how a job goes: a bar on a terminal, and a line now and then in a log.

use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use qat::{Event, Progress, Stage};
use qat_base::numbers::loss_name;

use crate::{output, report};

/// The time between two redraws of the bar.
const BAR_INTERVAL: Duration = Duration::from_millis(100);
/// The time between two lines on the training steps in a log.
const LOG_INTERVAL: Duration = Duration::from_secs(10);
/// The other stages get a line in a log once the job has been silent for so long.
const MAX_SILENCE: Duration = Duration::from_secs(5);

/// The observer that shows a job's events to the user.
pub struct Display {
    bar: ProgressBar,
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
    pub fn new() -> Self {
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len}  {msg}")
            .expect("a valid template");
        Self {
            bar: ProgressBar::no_length().with_style(style),
            quiet_since: Instant::now(),
            last_step_shown: None,
            losses: Vec::new(),
            first_step: None,
        }
    }

    /// Returns how often it shows a training step.
    pub fn interval(&self) -> Duration {
        if self.bar.is_hidden() {
            LOG_INTERVAL
        } else {
            BAR_INTERVAL
        }
    }

    /// Turns the display into a callback. The bar disappears when that is dropped.
    pub fn into_observer(mut self) -> impl FnMut(Event) {
        move |event| match event {
            Event::Step(progress) => self.show_step(progress),
            Event::Stage {
                stage, done, total, ..
            } => self.show_stage(stage, done, total),
            Event::Evaluated {
                step,
                evaluation,
                includes_distillation,
                ..
            } => self.beside_bar(|| {
                output::message(format_args!(
                    "step {step}, eval data: {}",
                    report::scores(evaluation, loss_name(includes_distillation))
                ));
            }),
            Event::Notice(text) => self.beside_bar(|| output::notice(text)),
            _ => {}
        }
    }

    fn beside_bar(&mut self, print: impl FnOnce()) {
        // Suspending would draw the bar before it has a length.
        if self.bar.length().is_some() {
            self.bar.suspend(print);
        } else {
            print();
        }
        self.quiet_since = Instant::now();
    }

    fn show_stage(&mut self, stage: Stage, done: usize, total: usize) {
        let interval = if self.bar.is_hidden() {
            MAX_SILENCE
        } else {
            BAR_INTERVAL
        };
        if output::is_muted() || self.quiet_since.elapsed() < interval {
            return;
        }
        if self.bar.is_hidden() {
            output::message(format_args!("{stage}: {done}/{total}"));
        }
        self.set_bar(done as u64, total as u64, stage.to_string());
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
        self.quiet_since = Instant::now();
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
        if self.bar.is_hidden() {
            output::message(format_args!("step {step}/{total_steps}  {status}"));
        }
        self.set_bar(step, total_steps, status);
        self.last_step_shown = Some(Instant::now());
        self.losses.clear();
    }

    fn set_bar(&mut self, position: u64, length: u64, status: String) {
        self.bar.set_length(length);
        self.bar.set_position(position);
        self.bar.set_message(status);
        self.quiet_since = Instant::now();
    }
}

impl Drop for Display {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
