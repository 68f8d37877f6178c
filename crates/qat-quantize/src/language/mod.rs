//! Quantizes the weights of a causal language model into the packed form that onnxruntime-genai
//! runs: MatMulNBits, and GatherBlockQuantized for the table.
//!
//! Such a model may be larger than the memory, so only one block's weights are read at a time.
//!
//! | Module | Does |
//! |---|---|
//! | `decoder` | Finds the matrices, each of which is a `matrix` that is computed on demand |
//! | `formats` | Gives each the `format`s that the options allow |
//! | `rotate` | Changes the `basis` of the table, of the residual `stream` and of attention's values |
//! | `random_texts` | Stands in for data where there is none |
//! | `blockwise` | Gathers `statistics` on `batches`, and has each matrix `rounded` to a `candidate` in each format |
//! | `balance` | Rescales the channels of gated MLPs on the way |
//! | `choice` | Takes one of those, by any budget |
//! | `rebuild` | Writes the graph |
//! | `again` | Does the rounding alone, for a model that another tool has packed |

mod again;
mod balance;
mod basis;
mod batches;
mod blockwise;
mod candidate;
mod choice;
mod decoder;
mod format;
mod formats;
mod matrix;
mod random_texts;
mod rebuild;
mod rotate;
mod rounded;
mod statistics;
mod stream;

use anyhow::{Context, Result, ensure};
use qat_base::numbers::counted;
use qat_base::{ErrorKind, Monitor};
use qat_data::Dataset;
use qat_passes::analysis::AnalyzedModel;
use qat_passes::normalize::{Scope, flattened};
use qat_runtime::Device;

use crate::meter::Meter;
use crate::options::QuantizeOptions;
use crate::pipeline::{Quantized, tell_of_missing_kernels};
use crate::placement::MIN_TABLE_ELEMENTS;
use crate::rules::Rules;
pub use again::round_again;
use batches::Batches;
use blockwise::{Balancing, round_with_data, round_without_data};
use candidate::Candidate;
use choice::Chooser;
use decoder::Decoder;

/// Does what [`quantize`](crate::quantize) does, if the model is a plain decoder and the rules ask
/// for packed weights. Otherwise returns `None`.
pub fn quantize(
    float: &AnalyzedModel,
    data: &Dataset,
    device: &Device,
    rules: &Rules,
    meter: &Meter,
    monitor: &dyn Monitor,
) -> Result<Option<Quantized>> {
    if !rules.packs_weights()
        || meter.input.is_encoder_decoder
        || rules.options.scope() != Scope::default()
    {
        return Ok(None);
    }
    let float = flat(float)?;
    let Some(mut decoder) = Decoder::of(&float)? else {
        return Ok(None);
    };
    // Other ways serve a toy as well, and leave its table float.
    let is_toy = decoder.vocabulary * decoder.width < MIN_TABLE_ELEMENTS;
    if (is_toy && !meter.input.is_for_genai) || !decoder.assign_formats(rules)? {
        return Ok(None);
    }
    ensure!(
        decoder.matrices.iter().any(|own| !own.formats.is_empty()),
        ErrorKind::InvalidOption.error("nothing would be quantized: every layer is left float")
    );
    rules.options.checked_accuracy_level()?;
    tell_of_missing_kernels(rules.target.runs_in_float(rules.types).as_deref(), monitor);

    let made_up = data
        .is_absent()
        .then(|| decoder.random_texts(device))
        .flatten();
    if made_up.is_some() {
        monitor.notice(
            "without `data`, the rounding errors are compensated on random tokens; real text gives \
             a more exact model",
        );
    }
    let texts = made_up.as_ref().unwrap_or(data);
    // A rotation spreads the gains' outliers over all inputs, and only compensation steers the
    // errors clear of those. With nearest levels, SmolLM2 errs nearly twice as much after one.
    if !texts.is_absent() {
        decoder.rotate(monitor);
    }
    if rules.max_bytes.is_some() {
        let smallest = |matrix| Vec::from_iter(Candidate::smallest(matrix));
        let before_the_work = Chooser {
            float: &float,
            decoder: &decoder,
            candidates: &Vec::from_iter(decoder.matrices.iter().map(smallest)),
            rules,
            meter,
        };
        before_the_work.ensure_smallest_fits()?;
    }
    let (candidates, samples) = if texts.is_absent() {
        (round_without_data(&decoder, device, monitor)?, 0)
    } else {
        round(
            &mut decoder,
            texts,
            Balancing::On,
            device,
            rules.options,
            monitor,
        )?
    };
    let chooser = Chooser {
        float: &float,
        decoder: &decoder,
        candidates: &candidates,
        rules,
        meter,
    };
    let own_samples = if made_up.is_some() { 0 } else { samples };
    chooser.choose(own_samples, monitor).map(Some)
}

/// Returns a model as it is deployed, and without functions.
fn flat(model: &AnalyzedModel) -> Result<AnalyzedModel> {
    let deployed = model.in_inference_mode();
    Ok(deployed.with_source(flattened(deployed.source(), 0)?))
}

/// Rounds each matrix to each of its formats on some of the data. Also returns how many samples
/// that took.
fn round(
    decoder: &mut Decoder,
    data: &Dataset,
    balancing: Balancing,
    device: &Device,
    options: &QuantizeOptions,
    monitor: &dyn Monitor,
) -> Result<(Vec<Vec<Candidate>>, usize)> {
    let hollow = decoder.hollow();
    let batches = Batches::new(data, &hollow.graph.inputs, decoder.vocabulary, options)?;
    let texts = batches.texts;
    if texts < batches.available {
        monitor.notice(&format!(
            "calibrating on {texts} of the {} samples, with {}; `calibration_samples` sets how many",
            batches.available,
            counted(batches.tokens, "token")
        ));
    }
    let origin = batches.origin.clone();
    let candidates = round_with_data(decoder, &hollow, batches, balancing, device, monitor)
        .with_context(|| format!("calibrating on {origin}"))?;
    Ok((candidates, texts))
}
