//! The stored form of a run: what a checkpoint holds beside the state, so that training can resume.
//!
//! The field names here are the format. They stand in the header under `run`.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use qat_base::options::{NOT_SET, Settings, with_flags};
use qat_base::{ErrorKind, WithKind};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::header::Header;
use crate::migrations::upgrade_run;

/// Stands before the names of the tensors that only an unfinished run has.
pub const RUN_PREFIX: &str = "qat_run/";
/// Stands before a parameter's name, for its moving average.
pub const AVERAGE_PREFIX: &str = "qat_run/average/";
/// Stands before a tensor's name, for its value in the best state if that differs from the latest.
pub const BEST_PREFIX: &str = "qat_run/best/";

/// Where a run stood when it was saved.
#[derive(Serialize, Deserialize)]
pub struct RunRecord {
    /// All that decides the run's result.
    pub settings: StoredSettings,
    /// The number of updates that the run has made.
    pub completed: u64,
    /// The peak learning rate, which may have come from a search.
    pub peak_rate: f32,
    /// The sums behind the reported mean losses.
    pub totals: LossTotals,
    /// The latest scores on the eval data.
    pub evaluation: Option<StoredScores>,
    /// How many states have gone into the moving average.
    pub average_samples: u64,
    /// The dampening that has built up since it was last applied.
    pub pending_pull: f32,
    /// The best state so far, if the run keeps it.
    pub best: Option<BestRecord>,
    /// Whether the last update still has to be scored, or after the run's last, the result chosen.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_step_open: bool,
    /// Into how many parts a lack of memory has cut the batches. That changes the order of the
    /// sums.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parts: Option<usize>,
    /// Present if a batch has stopped the run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failed_batch: Option<FailedBatch>,
}

impl RunRecord {
    /// Reads a header's `run`, as any release has written it.
    pub fn from_json(mut json: Value) -> Result<Self> {
        upgrade_run(&mut json);
        serde_json::from_value(json)
            .context("it is damaged")
            .with_kind(ErrorKind::InvalidArtifacts)
    }

    /// Returns the value for a header's `run`.
    pub fn to_json(&self) -> Result<Value> {
        Ok(serde_json::to_value(self)?)
    }
}

/// The sums behind the mean losses that a run reports.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct LossTotals {
    /// The sum of this epoch's losses, each weighted by its terms, and the sum of those terms.
    pub epoch: (f64, u64),
    /// The mean loss of the last whole epoch.
    pub last_epoch_loss: Option<f64>,
    /// The sum of the losses since the history's last point.
    pub point: f64,
}

/// The best state of a run. Its tensors stand under [`BEST_PREFIX`].
#[derive(Serialize, Deserialize)]
pub struct BestRecord {
    /// The initial state's merit, which a better state must reach. `None` if the metric decides.
    #[serde(rename = "least_merit", alias = "least_share")]
    pub min_merit: Option<f64>,
    /// The state's scores.
    pub evaluation: StoredScores,
    /// The state's header.
    pub header: Header,
}

/// The training data of a run that stopped at a batch. That batch may be mended before it resumes.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct FailedBatch {
    /// The number of samples in the data.
    pub samples: usize,
    /// The CRC-32 of all samples outside that batch.
    pub checksum_of_others: u32,
}

/// A state's scores on the eval data.
#[derive(Serialize, Deserialize)]
pub struct StoredScores {
    loss: f64,
    accuracy: Option<f64>,
    samples: usize,
    metric: String,
    value: f64,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    outputs: Vec<StoredComparison>,
    /// The confidence intervals, by the name of their score.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    intervals: BTreeMap<String, [f64; 2]>,
    /// Any further metrics, by name.
    #[serde(flatten)]
    others: BTreeMap<String, Option<f64>>,
}

/// How near one output is to the float model's.
#[derive(Serialize, Deserialize)]
struct StoredComparison {
    output: String,
    cosine: f64,
    agreement: Option<f64>,
    sqnr_db: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    error: Option<f64>,
}

/// A run's settings. The format spells each option as a flag, such as `--batch-size`.
#[derive(Serialize, Deserialize)]
pub struct StoredSettings(BTreeMap<String, String>);

/// What the format holds for these options when they are not set.
const UNSET_VALUES: [(&str, &str); 3] = [
    ("--eval-every", "each epoch"),
    ("--metric", "the usual one"),
    ("--class-weights", "those of the artifacts"),
];

impl StoredSettings {
    /// Spells these settings as the format does.
    pub fn new(settings: &Settings) -> Self {
        let stored = |(name, value): (&String, &String)| {
            let name = with_flags(name, |_| Some(' '));
            let unset = UNSET_VALUES
                .iter()
                .find(|(own, _)| *own == name && value == NOT_SET);
            (
                name,
                unset
                    .map_or(value.as_str(), |(_, stored)| stored)
                    .to_owned(),
            )
        };
        Self(settings.iter().map(stored).collect())
    }

    /// The reverse of [`StoredSettings::new`].
    pub fn to_settings(&self) -> Settings {
        let as_option =
            |word: &str| Some(format!("`{}`", word.strip_prefix("--")?.replace('-', "_")));
        let setting = |(name, value): (&String, &String)| {
            let is_unset = UNSET_VALUES.contains(&(name, value));
            (
                respelled(name, as_option),
                if is_unset {
                    NOT_SET.to_owned()
                } else {
                    value.clone()
                },
            )
        };
        self.0.iter().map(setting).collect()
    }
}

/// Replaces each word for which `respell` has another spelling.
fn respelled(text: &str, respell: impl Fn(&str) -> Option<String>) -> String {
    let words: Vec<String> = text
        .split(' ')
        .map(|word| respell(word).unwrap_or_else(|| word.into()))
        .collect();
    words.join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_are_stored_as_the_first_release_spelled_them() {
        let settings = [
            ("`batch_size`", "32"),
            ("`eval_every`", NOT_SET),
            ("the checksum of `eval_data`", "none"),
        ];
        let settings = Settings::from(settings.map(|(name, value)| (name.into(), value.into())));
        let stored = StoredSettings::new(&settings);
        assert_eq!(
            serde_json::to_string(&stored).unwrap(),
            r#"{"--batch-size":"32","--eval-every":"each epoch","the checksum of --eval-data":"none"}"#
        );
        assert_eq!(stored.to_settings(), settings);
    }
}
