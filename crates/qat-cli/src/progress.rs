//! Shows how training goes: a bar on a terminal, and a line now and then in a log.

use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use qat::{Event, Progress};

use crate::{output, report};

const BAR_INTERVAL: Duration = Duration::from_millis(100);
const LOG_INTERVAL: Duration = Duration::from_secs(10);

pub struct Display {
    bar: ProgressBar,
    last_shown: Option<Instant>,
    /// The losses since then. One batch's loss jumps around too much to read.
    losses: Vec<f32>,
}

impl Display {
    pub fn new() -> Self {
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len}  {msg}").expect("a valid template");
        Self { bar: ProgressBar::no_length().with_style(style), last_shown: None, losses: Vec::new() }
    }

    /// How often it shows a step.
    pub fn interval(&self) -> Duration {
        if self.bar.is_hidden() { LOG_INTERVAL } else { BAR_INTERVAL }
    }

    pub fn show(&mut self, event: Event) {
        match event {
            Event::Step(progress) => self.show_step(progress),
            Event::Evaluated { step, evaluation, .. } => {
                self.beside_bar(|| {
                    output::message(format_args!("step {step}, eval data: {}", report::scores(evaluation)))
                });
            }
            Event::Notice(text) => self.beside_bar(|| output::notice(text)),
            _ => {}
        }
    }

    fn beside_bar(&self, print: impl FnOnce()) {
        // Suspending would draw the bar before it has a length.
        if self.last_shown.is_some() { self.bar.suspend(print) } else { print() }
    }

    fn show_step(&mut self, progress: &Progress) {
        let Progress { step, total_steps, epoch, loss, learning_rate, .. } = *progress;
        self.losses.push(loss);
        if step < total_steps && self.last_shown.is_some_and(|shown| shown.elapsed() < self.interval()) {
            return;
        }
        let loss = self.losses.iter().sum::<f32>() / self.losses.len() as f32;
        if self.last_shown.is_none() {
            // What came before the first step says nothing about the pace.
            self.bar.reset_elapsed();
        }
        let pace = self.bar.elapsed().as_secs_f64() / (step - 1).max(1) as f64;
        let left = Duration::try_from_secs_f64(pace * (total_steps - step) as f64).unwrap_or_default();
        let mut status = format!("epoch {epoch}  loss {loss:.4}  lr {learning_rate:.2e}");
        if (2..total_steps).contains(&step) {
            status += &format!("  {:.1} steps/s  {} left", 1.0 / pace, HumanDuration(left));
        }
        if self.bar.is_hidden() {
            output::message(format_args!("step {step}/{total_steps}  {status}"));
        }
        self.bar.set_length(total_steps);
        self.bar.set_position(step);
        self.bar.set_message(status);
        self.last_shown = Some(Instant::now());
        self.losses.clear();
    }
}

impl Drop for Display {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
