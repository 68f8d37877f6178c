//! The flags of training. [`TrainOptions`] defines all but the path of the eval data.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use qat::{Dataset, TrainOptions};

use super::data::{metric, open_alike};
use super::given::Given;
use crate::frontend::Shared;

// A doc comment here would become a command's help.
#[derive(Args)]
#[command(next_help_heading = "Training")]
pub struct TrainFlags {
    /// Data to score before training and after each epoch, read like that of --data
    #[arg(long, value_name = "PATH")]
    eval_data: Option<PathBuf>,
    #[command(flatten)]
    given: Given<TrainOptions>,
}

impl TrainFlags {
    /// Returns the command's `defaults` with the given flags, and without eval data.
    pub fn plain(&self, defaults: TrainOptions) -> TrainOptions {
        let mut options = self.given.over(defaults);
        if self.given.has("epochs") {
            options.steps = None;
        }
        options
    }

    /// Returns the command's `defaults` with the given flags, and opens the eval data like `data`.
    ///
    /// `shown_every` is how often the progress of the steps is shown.
    pub fn over(
        self,
        defaults: TrainOptions,
        data: &Dataset,
        shown_every: Duration,
        frontend: &Shared,
    ) -> qat::Result<TrainOptions> {
        let mut options = self.plain(defaults);
        options.metric = metric(options.metric, frontend);
        if let Some(path) = self.eval_data {
            options.eval_data = Some(open_alike(data, &path, frontend)?);
        }
        // A metrics file is followed while it grows.
        let is_followed = options.metrics_file.is_some();
        options.report_interval = if is_followed {
            shown_every.min(options.report_interval)
        } else {
            shown_every
        };
        Ok(options)
    }
}
