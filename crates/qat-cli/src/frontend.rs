//! Where a command shows what it does: the terminal, or a program that calls it.

use std::sync::Arc;

use indicatif::{ProgressBar, ProgressStyle};

use crate::output;

/// What a command needs of its user while it runs.
pub trait Frontend: Send + Sync {
    /// Shows a line on how the job goes.
    fn message(&self, text: &str);

    /// Shows a decision or a doubt that the user should know of.
    fn notice(&self, text: &str);

    /// Whether it can redraw a bar. A log gets a line now and then instead.
    fn has_bar(&self) -> bool;

    /// Draws the bar.
    fn show_bar(&self, position: u64, length: u64, status: &str);

    /// Removes the bar.
    fn clear_bar(&self);

    /// Whether the job is to end. It is asked about once a batch.
    fn is_cancelled(&self) -> bool {
        false
    }

    /// Whether the process's signals are ours to catch.
    fn owns_signals(&self) -> bool {
        false
    }

    /// Returns the user's own metric, which takes the place of `--metric`.
    fn metric(&self) -> Option<qat::MetricFunction> {
        None
    }
}

/// A front end that a job's parts share.
pub type Shared = Arc<dyn Frontend>;

/// The front end of the binaries, which writes to stderr.
struct Terminal(ProgressBar);

/// Returns the front end of the binaries.
pub fn terminal() -> Shared {
    let style =
        ProgressStyle::with_template("{wide_bar} {pos}/{len}  {msg}").expect("a valid template");
    Arc::new(Terminal(ProgressBar::no_length().with_style(style)))
}

impl Terminal {
    fn beside_bar(&self, print: impl FnOnce()) {
        // Suspending would draw the bar before it has a length.
        if self.0.length().is_some() {
            self.0.suspend(print);
        } else {
            print();
        }
    }
}

impl Frontend for Terminal {
    fn message(&self, text: &str) {
        self.beside_bar(|| output::message(text));
    }

    fn notice(&self, text: &str) {
        self.beside_bar(|| output::notice(text));
    }

    fn has_bar(&self) -> bool {
        !self.0.is_hidden() && !output::is_muted()
    }

    fn show_bar(&self, position: u64, length: u64, status: &str) {
        self.0.set_length(length);
        self.0.set_position(position);
        self.0.set_message(status.to_owned());
    }

    fn clear_bar(&self) {
        self.0.finish_and_clear();
    }

    fn owns_signals(&self) -> bool {
        true
    }
}
