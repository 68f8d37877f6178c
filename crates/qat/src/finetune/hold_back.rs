//! Sets aside the validation set: the part of the data that judges a run instead of training it.

use std::collections::BTreeSet;

use anyhow::Result;
use qat_data::Dataset;
use qat_eval::data::{checked_batch_size, min_batch_size};
use qat_eval::micro_batch::token_count;
use qat_graph::{DType, ValueInfo};
use qat_passes::pipeline::ModelSignature;
use qat_train::options::total_steps;

use crate::training::trainer::TrainOptions;

/// At most so many samples are held back, and at most a tenth of them.
const MAX_HELD_BACK: usize = 2000;
/// Even a short run holds back so many, if a tenth of the data allows.
const USUAL_HELD_BACK: usize = 256;
/// A language model has a term for each token, so it usually holds back no more tokens than this.
const USUAL_HELD_BACK_TOKENS: usize = 4096;
/// It holds back at least so many texts, whose differences give the scores their intervals.
const MIN_HELD_BACK_TEXTS: usize = 16;
/// With fewer samples than this, none can be spared.
const MIN_SAMPLES: usize = 20;
/// Each class should show so often among them, if a tenth of the data allows.
const MIN_PER_CLASS: usize = 20;
/// Scoring should stay a small part of a run: one sample for so many that it trains on.
const TRAINED_PER_HELD_BACK: usize = 16;

/// The data in two parts.
pub struct Split {
    pub training: Dataset,
    pub held_back: Dataset,
    /// What the user should know about it.
    pub notice: Option<String>,
}

/// Holds back some of the data, unless there is eval data. Each class has the same share in both
/// parts.
///
/// If only the `counted_rows` have a term in the loss, the samples to score on are drawn from
/// those.
pub fn hold_back(
    data: &Dataset,
    eval_data: Option<Dataset>,
    counted_rows: Option<Vec<usize>>,
    signature: &ModelSignature,
    train: &TrainOptions,
) -> Result<Split> {
    let inputs = &signature.inputs;
    let samples = data.select(inputs)?;
    let total = samples.count()?;
    let batch_size = checked_batch_size(train.batch_size)?;
    if let Some(held_back) = eval_data {
        return Ok(Split {
            training: data.clone(),
            held_back,
            notice: None,
        });
    }
    let candidates = counted_rows.unwrap_or_else(|| (0..total).collect());
    let count = candidates.len();
    let classes = match class_of_each_sample(data, inputs, total) {
        Some(all) => candidates.iter().map(|&row| all[row]).collect(),
        None => vec![0; count],
    };
    let mut sorted = classes.clone();
    sorted.sort_unstable();
    let rarest_count = sorted
        .chunk_by(i64::eq)
        .map(<[i64]>::len)
        .min()
        .unwrap_or(count);
    let trained = usize::try_from(total_steps(train, total))
        .unwrap_or(usize::MAX)
        .saturating_mul(batch_size);
    let wanted = (trained / TRAINED_PER_HELD_BACK)
        .max(usual_count(data, signature)?)
        .max(MIN_PER_CLASS * count / rarest_count);
    let unit = min_batch_size(&samples);
    let held = (count / 10).min(MAX_HELD_BACK).min(wanted) / unit * unit;
    if count < MIN_SAMPLES || held == 0 {
        let samples = if count < total {
            "samples that count"
        } else {
            "samples"
        };
        let notice = format!(
            "with {count} {samples} none is held back, so the scores are those of the training data"
        );
        return Ok(Split {
            training: data.clone(),
            held_back: data.clone(),
            notice: Some(notice),
        });
    }

    let [drawn, _] = qat_data::draw(&classes, held, train.seed);
    let held_rows: BTreeSet<usize> = drawn
        .into_iter()
        .map(|position| candidates[position])
        .collect();
    let (held_back, training): (Vec<usize>, Vec<usize>) =
        (0..total).partition(|row| held_rows.contains(row));
    let notice = format!(
        "{held} of the {total} samples are held back for scoring; `eval_data` names others"
    );
    Ok(Split {
        training: data.subset(&training),
        held_back: data.subset(&held_back),
        notice: Some(notice),
    })
}

/// Returns how many samples even a short run holds back.
fn usual_count(data: &Dataset, signature: &ModelSignature) -> Result<usize> {
    if !signature.predicts_next_token {
        return Ok(USUAL_HELD_BACK);
    }
    let samples = data.select(&signature.inputs)?;
    let first = Vec::from_iter(0..samples.count()?.min(MIN_HELD_BACK_TEXTS));
    let texts = USUAL_HELD_BACK_TOKENS / token_count(&samples.parts(&first)?).max(1);
    Ok(texts.clamp(MIN_HELD_BACK_TEXTS, USUAL_HELD_BACK))
}

/// Returns the classes of all `count` samples, if each has one: as a label, as a target of 0 or 1,
/// or one-hot.
fn class_of_each_sample(data: &Dataset, inputs: &[ValueInfo], count: usize) -> Option<Vec<i64>> {
    let name = data.answers(inputs, "")?;
    let one_per_sample = ValueInfo::new(name, DType::Int64, [None.into()]);
    let answers = data
        .select(&[inputs, &[one_per_sample]].concat())
        .ok()?
        .only(name);
    if answers.count().ok()? != count {
        return None;
    }
    let classes = answers
        .batch(&Vec::from_iter(0..count))
        .ok()?
        .pop()?
        .to_i64()
        .into_owned();
    (name == "labels" || classes.iter().all(|class| [0, 1].contains(class))).then_some(classes)
}
