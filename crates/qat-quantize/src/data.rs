//! Checks the calibration data, and draws the samples that are used.

use anyhow::{Result, bail, ensure};
use qat_base::{ErrorKind, Stage};
use qat_calibration::probe::Runner;
use qat_data::{Dataset, draw};

use crate::options::QuantizeOptions;
use crate::placement::Placement;

/// With fewer samples than this, none can be spared to judge a method, so none is fitted.
const MIN_SAMPLES: usize = 32;
/// The same for recordings, each of which has hundreds of frames.
const MIN_RECORDINGS: usize = 8;
/// One sample in so many is held back.
const SAMPLES_PER_HELD_BACK: usize = 4;
/// At most so many are.
const MAX_HELD_BACK: usize = 64;
/// The most samples that the methods are fitted on.
const MAX_FITTED: usize = 256;

/// The samples that quantizing uses.
pub struct CalibrationData {
    /// All of them, which give the activations' extremes.
    pub all: Dataset,
    pub count: usize,
    /// Those that the methods are fitted on, if there are enough.
    pub fitting: Option<Dataset>,
    /// Others, which judge the methods. Without fitting, they are all.
    pub held_back: Dataset,
}

impl CalibrationData {
    /// Checks the runner's data, and draws up to `max_samples` of it.
    pub fn new(runner: Runner, placement: &Placement, max_samples: usize) -> Result<Self> {
        let total = if runner.data.is_absent() {
            ensure!(
                placement.activations.is_empty(),
                ErrorKind::InvalidOption.error(
                    "the activations need `data` to be calibrated on; without any, `block_size=32` \
                     or `activations=none` quantizes the weights alone"
                )
            );
            0
        } else {
            check_data(runner, placement, max_samples)?
        };
        let count = total.min(max_samples);
        if count < total {
            runner.monitor.notice(&format!(
                "calibrating on {count} of the {total} samples; `calibration_samples` sets how many"
            ));
        }
        let rows = SampleRows::new(runner.data, total, max_samples);
        Ok(Self {
            all: runner.data.subset(&rows.all),
            count,
            fitting: (!rows.fitting.is_empty()).then(|| runner.data.subset(&rows.fitting)),
            held_back: runner.data.subset(&rows.held_back),
        })
    }
}

/// The rows that the parts of [`CalibrationData`] have in the data.
pub struct SampleRows {
    all: Vec<usize>,
    pub fitting: Vec<usize>,
    pub held_back: Vec<usize>,
}

impl SampleRows {
    fn new(data: &Dataset, total: usize, max_samples: usize) -> Self {
        let min_samples = if data.is_audio() {
            MIN_RECORDINGS
        } else {
            MIN_SAMPLES
        };
        let rows = Self::of_texts(total, max_samples);
        if rows.all.len() >= min_samples {
            return rows;
        }
        Self {
            fitting: Vec::new(),
            held_back: rows.all.clone(),
            all: rows.all,
        }
    }

    /// Draws the samples of a language model. Each has many tokens, so even one is enough to fit
    /// on.
    pub fn of_texts(total: usize, max_samples: usize) -> Self {
        let [all, _] = draw(&vec![(); total], max_samples, 0);
        let share = (all.len() / SAMPLES_PER_HELD_BACK).min(MAX_HELD_BACK);
        // A draw comes in a random order.
        let (held_back, rest) = all.split_at(share.max(usize::from(all.len() > 1)));
        Self {
            fitting: rest[..rest.len().min(MAX_FITTED)].to_vec(),
            held_back: held_back.to_vec(),
            all,
        }
    }
}

/// Returns those of the data's `total` samples that quantizing fits no weights on, if there are
/// any. Only they give an honest score. `are_texts` says that the model is a language model.
pub fn unfitted_samples(
    data: &Dataset,
    total: usize,
    are_texts: bool,
    options: &QuantizeOptions,
) -> Dataset {
    let rows = if are_texts && total > 1 {
        SampleRows::of_texts(total, options.calibration_samples)
    } else {
        SampleRows::new(data, total, options.calibration_samples)
    };
    data.subset(&Vec::from_iter(
        (0..total).filter(|row| !rows.fitting.contains(row)),
    ))
}

/// Fails on data that is not finite, and warns of data that is constant. Returns how many samples
/// there are.
///
/// It looks at all samples if they are in memory, and otherwise at those that calibration takes.
fn check_data(runner: Runner, placement: &Placement, max_samples: usize) -> Result<usize> {
    let inputs = &runner.graph.inputs;
    let all = runner.data.select(inputs)?;
    let count = all.count()?;
    let origin = all.origin();
    let checked = if all.is_loaded() {
        all.clone()
    } else {
        runner.data.sample(count, max_samples).select(inputs)?
    };
    let checked_count = checked.count()?;

    let first = checked.batch(&[0])?;
    let mut varies_within_sample = false;
    let mut varies_between_samples = false;
    for row in 0..checked_count {
        let sample = checked.batch(&[row])?;
        for (input, tensor) in inputs.iter().zip(&sample) {
            let name = &input.name;
            let values = tensor.to_f32();
            let is_mask =
                |value: f32| value == f32::NEG_INFINITY && placement.scores.contains(name.as_str());
            if let Some(bad) = values
                .iter()
                .find(|&&value| !value.is_finite() && !is_mask(value))
            {
                bail!(ErrorKind::InvalidData.error(format!(
                    "{origin}: sample {} of '{name}' holds {bad}; calibration needs finite data",
                    checked.row_in_file(row)
                )));
            }
            varies_within_sample =
                varies_within_sample || values.iter().any(|value| *value != values[0]);
        }
        varies_between_samples = varies_between_samples || sample != first;
        runner
            .monitor
            .progress(Stage::CheckingData, row + 1, checked_count)?;
    }
    let are_all_alike = checked_count > 1 && !varies_between_samples;
    if are_all_alike || (count == 1 && !varies_within_sample) {
        runner.monitor.notice(&format!(
            "{origin} is constant, as all its samples are the same, so the ranges may not suit \
             real data"
        ));
    }
    Ok(count)
}
