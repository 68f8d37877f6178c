//! The flags that name data and say how to read it.

use std::path::{Path, PathBuf};

use clap::Args;
use qat::{DataOptions, Dataset, Metric};

use super::given::Given;
use crate::frontend::Shared;
use crate::output::Fallible;

#[derive(Args)]
#[command(next_help_heading = "Data")]
pub struct DataFlags {
    /// An .npz, .safetensors, .csv, .tsv, .jsonl or .txt file; an IDX image file; a folder of .npy,
    /// .npz, .pb or .raw files; or a folder of images, with any labels as subfolders, a table or masks
    #[arg(long, required = true, value_name = "PATH")]
    data: Option<PathBuf>,
    /// The classes in the model's order: with commas between them, or as a file with one on each
    /// line [default: the model's, or sorted]
    #[arg(long, value_name = "NAMES|FILE")]
    classes: Option<String>,
    #[command(flatten)]
    options: Given<DataOptions>,
}

impl DataFlags {
    /// Opens the data for a model and its float model. A folder comes first, as it has a tokenizer.
    pub fn open_for_pair(
        self,
        model: &Path,
        float: Option<&Path>,
        frontend: &Shared,
    ) -> Fallible<Dataset> {
        let folder = float.filter(|float| float.is_dir() && !model.is_dir());
        self.open(folder.unwrap_or(model), frontend)
    }

    /// Opens the data for a model or an artifact folder, which supplies what the flags leave
    /// open.
    pub fn open(self, model: &Path, frontend: &Shared) -> Fallible<Dataset> {
        match self.data.clone() {
            Some(path) => self.open_at(&path, model, frontend),
            None => Ok(Dataset::none()),
        }
    }

    /// Whether `--data` was given.
    pub fn names_data(&self) -> bool {
        self.data.is_some()
    }

    /// Does what [`open`](Self::open) does, for the data at another path.
    pub fn open_at(self, path: &Path, model: &Path, frontend: &Shared) -> Fallible<Dataset> {
        let mut options = self.options.options();
        if let Some(classes) = &self.classes {
            options.classes = class_names(classes)?;
        }
        let listener = frontend.clone();
        let data = Dataset::open_for(model, path, &options)?
            .with_observer(move |text| listener.notice(text));
        data.notices().iter().for_each(|text| frontend.notice(text));
        Ok(match frontend.metric() {
            Some(metric) => data.with_metric(metric),
            None => data,
        })
    }
}

/// Opens the data that scores a job, in the way that the job's own `data` was opened.
pub fn open_alike(data: &Dataset, path: &Path, frontend: &Shared) -> qat::Result<Dataset> {
    let eval_data = data.open_alike(path)?;
    eval_data
        .notices()
        .iter()
        .for_each(|text| frontend.notice(text));
    Ok(eval_data)
}

/// Returns the metric to judge by: the front end's own, or else the one that the flag has `given`.
pub fn metric(given: Option<Metric>, frontend: &Shared) -> Option<Metric> {
    frontend.metric().map(|_| Metric::Custom).or(given)
}

/// Reads the names in a file if there is one at this path, and else splits the text at its commas.
fn class_names(given: &str) -> qat::Result<Vec<String>> {
    if Path::new(given).is_file() {
        return Dataset::read_class_names(given);
    }
    Ok(given
        .split(',')
        .map(str::trim)
        .filter(|name| !name.is_empty())
        .map(str::to_owned)
        .collect())
}
