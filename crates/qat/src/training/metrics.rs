//! The file with one JSON line per step.

use std::fs::File;
use std::io::{LineWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use qat_store::Staging;
use serde::Serialize;

use crate::{Evaluation, Progress};

/// A new file is written in place, so that it can be followed. One that exists is replaced only by a run that ends well.
pub struct MetricsFile {
    path: PathBuf,
    lines: LineWriter<File>,
    staging: Staging,
}

#[derive(Serialize)]
struct Line {
    step: u64,
    epoch: u64,
    loss: f32,
    lr: f32,
    #[serde(skip_serializing_if = "Option::is_none")]
    eval_loss: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    eval_accuracy: Option<f64>,
}

impl MetricsFile {
    pub fn create(path: &Path) -> Result<Self> {
        let mut staging = Staging::default();
        let file = match path.is_file() {
            true => staging.create(path)?,
            false => File::create(path).with_context(|| format!("cannot write {}", path.display()))?,
        };
        Ok(Self { path: path.to_owned(), lines: LineWriter::new(file), staging })
    }

    pub fn record(&mut self, progress: &Progress, evaluation: Option<&Evaluation>) -> Result<()> {
        let Progress { step, epoch, loss, learning_rate: lr, .. } = *progress;
        let (eval_loss, eval_accuracy) =
            (evaluation.map(|scores| scores.loss), evaluation.and_then(|scores| scores.accuracy));
        let line = serde_json::to_string(&Line { step, epoch, loss, lr, eval_loss, eval_accuracy })?;
        writeln!(self.lines, "{line}").with_context(|| format!("cannot write {}", self.path.display()))
    }

    pub fn finish(self) -> Result<()> {
        self.staging.commit()
    }
}
