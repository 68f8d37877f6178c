//! The part of the data that judges a run instead of training it.

use std::collections::BTreeSet;

use anyhow::Result;
use qat_graph::ValueInfo;

use crate::dataset::checked_batch_size;
use crate::{Dataset, TrainOptions};

/// Of the samples, at most a tenth and this many are held back.
const MOST_HELD_BACK: usize = 2000;
/// With fewer samples than this, none can be spared.
const LEAST_SAMPLES: usize = 20;
/// A class should show so often among them, as far as a tenth of the data allows.
const LEAST_OF_A_CLASS: usize = 20;

/// Returns the data to train on, that to score on, and a notice. Each class has the same share in both.
///
/// If only the `counted` rows have a term in the loss, the samples to score on are drawn from those.
pub fn split(
    data: &Dataset,
    counted: Option<Vec<usize>>,
    inputs: &[ValueInfo],
    train: &TrainOptions,
) -> Result<(Dataset, Dataset, Option<String>)> {
    let total = data.arrays.select(inputs)?.count()?;
    let batch_size = checked_batch_size(train.batch_size)?;
    if let Some(eval_data) = &train.eval_data {
        return Ok((data.clone(), eval_data.clone(), None));
    }
    let candidates = counted.unwrap_or_else(|| (0..total).collect());
    let count = candidates.len();
    let classes = match classes(data, inputs, total) {
        Some(all) => candidates.iter().map(|&row| all[row]).collect(),
        None => vec![0; count],
    };
    let mut sorted = classes.clone();
    sorted.sort_unstable();
    let rarest = sorted.chunk_by(i64::eq).map(<[i64]>::len).min().unwrap_or(count);
    // Scoring should stay a small part of a short run.
    let affordable = usize::try_from(train.total_steps(total)).unwrap_or(usize::MAX).saturating_mul(batch_size) / 16;
    let wanted = affordable.max(256).max(LEAST_OF_A_CLASS * count / rarest);
    let unit = qat_data::fixed_batch_size(inputs).unwrap_or(1).max(1);
    let held = (count / 10).min(MOST_HELD_BACK).min(wanted) / unit * unit;
    if count < LEAST_SAMPLES || held == 0 {
        let samples = if count < total { "samples that count" } else { "samples" };
        let notice = format!("with {count} {samples} none is held back, so the scores are those of the training data");
        return Ok((data.clone(), data.clone(), Some(notice)));
    }
    let [drawn, _] = qat_data::draw(&classes, held, train.seed);
    let held_rows: BTreeSet<usize> = drawn.into_iter().map(|place| candidates[place]).collect();
    let (held_back, training): (Vec<usize>, Vec<usize>) = (0..total).partition(|row| held_rows.contains(row));
    let [training, held_back] = [training, held_back].map(|rows| Dataset { arrays: data.arrays.subset(&rows) });
    let notice = format!("{held} of the {total} samples are held back for scoring; --eval-data names others");
    Ok((training, held_back, Some(notice)))
}

/// If each sample has one: as a label, as a target of 0 or 1, or one-hot.
fn classes(data: &Dataset, inputs: &[ValueInfo], count: usize) -> Option<Vec<i64>> {
    let input = |name| ValueInfo::new(name, qat_graph::DType::Int64, [None.into()]);
    let name = data.arrays.answers(inputs, "")?;
    let answers = data.arrays.select(&[inputs, &[input(name)]].concat()).ok()?.only(name);
    let classes = answers
        .batch(&Vec::from_iter(0..answers.count().ok().filter(|&own| own == count)?))
        .ok()?
        .pop()?
        .to_i64()
        .into_owned();
    (name == "labels" || classes.iter().all(|class| [0, 1].contains(class))).then_some(classes)
}
