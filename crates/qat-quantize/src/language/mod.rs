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
//! | `blockwise` | Gathers `statistics` on `batches`, and leaves each matrix `rounded` by them |
//! | `balance` | Rescales the channels of gated MLPs on the way |
//! | `rebuild` | Writes the graph |
//! | `again` | Does the rounding alone, for a model that another tool has packed |

mod again;
mod balance;
mod basis;
mod batches;
mod blockwise;
mod decoder;
mod format;
mod formats;
mod matrix;
mod rebuild;
mod rotate;
mod rounded;
mod statistics;
mod stream;

use anyhow::{Result, ensure};
use qat_base::numbers::counted;
use qat_base::{ErrorKind, Monitor};
use qat_calibration::widths::{LayerWidths, Width};
use qat_data::Dataset;
use qat_passes::analysis::AnalyzedModel;
use qat_passes::normalize::{Scope, flattened};
use qat_runtime::Device;
use qat_targets::Target;

use crate::choose::{Budget, Choice, summary};
use crate::meter::Meter;
use crate::options::{FLOAT_LEVEL, QuantizeOptions};
use crate::pipeline::{Quantized, choose_encoding, tell_of_missing_kernels};
use crate::placement::MIN_TABLE_ELEMENTS;
use crate::rules::Rules;
pub use again::round_again;
use batches::Batches;
use blockwise::{Balancing, Candidate, round_with_data, round_without_data};
use decoder::Decoder;
use rotate::GROUP_QUERY_ATTENTION;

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
    let mut nodes = float.source().graph.nodes.iter();
    let rounds_inputs = rules.target == Target::Ort && rules.types.activations.is_some();
    if rounds_inputs && nodes.any(|node| node.is(GROUP_QUERY_ATTENTION)) {
        monitor.notice(
            "a language model usually errs far less with its weights in blocks and its \
             activations in float, as `block_size=32` gives",
        );
    }
    if !rules.packs_weights() || rules.options.scope() != Scope::default() {
        return Ok(None);
    }
    let float = flat(float)?;
    let source = float.source();
    let Some(mut decoder) = Decoder::of(&float)? else {
        return Ok(None);
    };
    // Other ways serve a toy as well, and leave its table float.
    let is_toy = decoder.vocabulary * decoder.width < MIN_TABLE_ELEMENTS;
    if (is_toy && !meter.input.is_for_genai) || !decoder.assign_formats(rules)? {
        return Ok(None);
    }
    let has_formats = |matrix: &matrix::Matrix| !matrix.formats.is_empty();
    ensure!(
        decoder.matrices.iter().any(has_formats),
        ErrorKind::InvalidOption.error("nothing would be quantized: every layer is left float")
    );
    let accuracy_level = rules.options.checked_accuracy_level()?;
    let missing_kernels = rules.target.runs_in_float(rules.types);
    tell_of_missing_kernels(missing_kernels.as_deref(), monitor);

    decoder.rotate(monitor);
    let (candidates, samples) = if data.is_absent() {
        (round_without_data(&decoder, device, monitor)?, 0)
    } else {
        round(
            &mut decoder,
            data,
            Balancing::On,
            device,
            rules.options,
            monitor,
        )?
    };

    let level_of = |own: &Candidate| accuracy_level.unwrap_or(own.accuracy_level());

    // The budget sees only the matrices that are quantized.
    let quantized: Vec<usize> = (0..candidates.len())
        .filter(|&at| !candidates[at].is_empty())
        .collect();
    let write = |choice: &Choice| {
        let mut packed = vec![None; candidates.len()];
        for (&at, width) in quantized.iter().zip(choice) {
            let candidate = width.map(|width| &candidates[at][width]);
            packed[at] = candidate.map(|own| (&own.packed, level_of(own)));
        }
        let mut model = decoder.written(source, &packed)?;
        choose_encoding(&mut model);
        Ok(float.with_source(model))
    };
    let widths = |&at: &usize| widths(&decoder.matrices[at].name, &candidates[at]);
    let layers: Vec<LayerWidths> = quantized.iter().map(widths).collect();
    let is_pinned = |&at: &usize| decoder.matrices[at].is_pinned;
    let budget = Budget {
        rules,
        layers: &layers,
        is_pinned: &Vec::from_iter(quantized.iter().map(is_pinned)),
        meter,
        write: &write,
    };
    let choice = budget.meet()?;

    for (&at, width) in quantized.iter().zip(&choice) {
        if let Some(own) = width.map(|width| &candidates[at][width])
            && accuracy_level.is_none()
            && own.accuracy_level() == FLOAT_LEVEL
        {
            monitor.notice(&format!(
                "the products with '{}' keep their inputs float, as onnxruntime's rounding of \
                 those would add {:.3} to the KL divergence; `accuracy_level=4` is faster",
                decoder.matrices[at].name, own.input_error
            ));
        }
    }
    let chosen = layers.iter().zip(&choice);
    let types = chosen.filter_map(|(layer, width)| Some(layer.widths[(*width)?].dtype));
    let is_quantized = |site: &&decoder::Site| {
        let own = site.matrices[site.matrices.len() - 1];
        quantized
            .binary_search(&own)
            .is_ok_and(|at| choice[at].is_some())
    };
    let products = decoder.sites.values().filter(|site| !site.is_lookup());
    let layer_count = products.clone().count();
    let quantized_layers = products.filter(is_quantized).count();
    if rules.options.has_budget() {
        monitor.notice(&summary(types, layer_count - quantized_layers));
    }
    Ok(Some(Quantized {
        model: write(&choice)?,
        layers: layer_count,
        quantized_layers,
        activations: 0,
        samples,
        missing_kernels,
        widths: Vec::new(),
    }))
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
    let candidates = round_with_data(decoder, &hollow, batches, balancing, device, monitor)?;
    Ok((candidates, texts))
}

/// Describes the candidates of a matrix to the budget.
fn widths(name: &str, candidates: &[Candidate]) -> LayerWidths {
    let width = |candidate: &Candidate| Width {
        dtype: candidate.packed.format.dtype,
        bytes: candidate.packed.bytes(),
        error: candidate.error,
    };
    LayerWidths {
        layer: name.into(),
        widths: candidates.iter().map(width).collect(),
        chosen: 0,
        input_error: 0.0,
    }
}
