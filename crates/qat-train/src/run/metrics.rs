//! The file with one JSON line per step.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, LineWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use qat_eval::scoring::Evaluation;
use qat_store::Staging;
use serde::Serialize;

use crate::observer::Progress;

/// An open metrics file.
///
/// A new file is written in place, so that it can be followed. One that exists is replaced only
/// once the run has saved, unless the run resumes or saves by steps: then it is written in place
/// too.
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
    /// Each metric of the eval data, as `eval_<name>`.
    #[serde(flatten)]
    scores: BTreeMap<String, f64>,
}

impl MetricsFile {
    /// Opens the file. A run that can be resumed gives `kept_steps`, and goes on after the lines
    /// for so many steps.
    pub fn create(path: &Path, kept_steps: Option<u64>) -> Result<Self> {
        let mut staging = Staging::default();
        let cannot_write = || format!("cannot write {}", path.display());
        let file = match (path.is_file(), kept_steps) {
            (true, Some(steps)) => cut_after(path, steps).with_context(cannot_write)?,
            (true, None) => staging.create(path)?,
            (false, _) => File::create(path).with_context(cannot_write)?,
        };
        Ok(Self {
            path: path.to_owned(),
            lines: LineWriter::new(file),
            staging,
        })
    }

    /// Writes a step's line, with any scores that followed it.
    pub fn record(&mut self, progress: &Progress, evaluation: Option<&Evaluation>) -> Result<()> {
        let Progress {
            step,
            epoch,
            loss,
            learning_rate: lr,
            ..
        } = *progress;
        let values = evaluation.into_iter().flat_map(Evaluation::values);
        let scores = values
            .map(|(metric, value)| (format!("eval_{metric}").replace('-', "_"), value))
            .collect();
        let line = serde_json::to_string(&Line {
            step,
            epoch,
            loss,
            lr,
            scores,
        })?;
        writeln!(self.lines, "{line}")
            .with_context(|| format!("cannot write {}", self.path.display()))
    }

    /// Replaces any earlier file by this one, which can still grow.
    pub fn keep(&mut self) -> Result<()> {
        std::mem::take(&mut self.staging).commit()
    }
}

/// Drops the lines of later steps, which a killed run may have left, and opens the file to append.
fn cut_after(path: &Path, last_step: u64) -> io::Result<File> {
    let is_kept = |line: &&[u8]| {
        let step = serde_json::from_slice::<serde_json::Value>(line)
            .ok()
            .and_then(|line| line.get("step")?.as_u64());
        line.ends_with(b"\n") && step.is_some_and(|step| step <= last_step)
    };
    let length: usize = fs::read(path)?
        .split_inclusive(|&byte| byte == b'\n')
        .take_while(is_kept)
        .map(<[u8]>::len)
        .sum();
    File::options()
        .write(true)
        .open(path)?
        .set_len(length as u64)?;
    File::options().append(true).open(path)
}
