//! What changes in a job whose samples are recordings, or go through a decoder. Each of those costs
//! as much as dozens of images or sentences, and has hundreds of frames or tokens to calibrate on.

use anyhow::Result;
use qat_base::Monitor;
use qat_data::Dataset;
use qat_eval::text::source_inputs;
use qat_passes::analysis::AnalyzedModel;
use qat_quantize::QuantizeOptions;

/// So many recordings are calibrated on by default.
const CALIBRATED_RECORDINGS: usize = 64;
/// So many other samples are, where each needs a decoder's output.
const CALIBRATED_TEXTS: usize = 256;

/// Returns the options with a number of calibration samples that suits the data, unless the user
/// has chosen one.
pub fn suited_to(data: &Dataset, options: &QuantizeOptions) -> QuantizeOptions {
    let mut options = options.clone();
    if options.calibration_samples == QuantizeOptions::default().calibration_samples {
        if data.is_audio() {
            options.calibration_samples = CALIBRATED_RECORDINGS;
        } else if data.lacks_decoder_tokens() {
            options.calibration_samples = CALIBRATED_TEXTS;
        }
    }
    options
}

/// Leaves out the samples that a job would decode and never use: all but `limit` of them.
pub fn only_needed(
    data: &Dataset,
    model: &AnalyzedModel,
    limit: usize,
    monitor: &dyn Monitor,
) -> Result<Dataset> {
    if !data.lacks_decoder_tokens() {
        return Ok(data.clone());
    }
    let count = data
        .select(&source_inputs(model.working()?.graph))?
        .count()?;
    if count <= limit {
        return Ok(data.clone());
    }
    monitor.notice(&format!(
        "the job needs only {limit} of the {count} samples; `calibration_samples` sets how many are \
         calibrated on"
    ));
    Ok(data.sample(count, limit.max(1)))
}
