//! The format of a checkpoint's header. The names and the order of these fields are the bytes of
//! the file.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use qat_base::ErrorKind;
use serde::{Deserialize, Serialize};

/// All that a checkpoint holds beside its tensors. A file may lack any field.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Header {
    /// The hash of the artifacts that this state was trained with. The initial checkpoint has none,
    /// as it is part of that hash.
    pub artifacts: Option<String>,
    /// The number of completed updates.
    pub step: u64,
    /// The number of completed passes over the data.
    pub epoch: u64,
    /// The number of samples taken from the next pass.
    pub samples_into_epoch: u64,
    /// The seed of the run's random choices.
    pub seed: u64,
    /// The values that the user has stored, by name.
    pub properties: BTreeMap<String, Property>,
    /// The losses and scores of the run so far.
    #[serde(skip_serializing_if = "History::is_empty")]
    pub history: History,
    /// The record that an unfinished run needs in order to go on from here.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run: Option<serde_json::Value>,
    /// The two scores in words, if the run had scored this state as far worse than its start.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub setback: Option<String>,
    /// How the training data was read, unless it was arrays. `qat-data` defines its format.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub preprocessing: Option<serde_json::Value>,
}

impl Header {
    /// Refuses to hand over a state that its own run has scored as ruined.
    pub fn ensure_no_setback(&self, path: &Path) -> Result<()> {
        let Some(setback) = &self.setback else {
            return Ok(());
        };
        Err(ErrorKind::Diverged.error(format!(
            "{} is far worse than its start: {setback}; resume the run, or train with a lower `lr`",
            path.display()
        )))
    }
}

/// How a run went, for its report.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct History {
    /// Steps, each with the mean training loss since the one before.
    pub losses: Vec<(u64, f64)>,
    /// Steps, each with the loss on the eval data and the value of any other metric.
    pub scores: Vec<(u64, f64, Option<f64>)>,
    /// The name of that metric.
    pub metric: String,
}

impl History {
    fn is_empty(&self) -> bool {
        self.losses.is_empty() && self.scores.is_empty()
    }
}

/// A value that the user keeps in a checkpoint.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Property {
    /// A whole number.
    Int(i64),
    /// A float, kept as text because JSON has no infinity or NaN.
    Float(String),
    /// A string.
    Text(String),
}
