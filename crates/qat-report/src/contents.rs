//! Measures what the report shows: each quantizer's error, and each layer's effect on the output.

use std::collections::HashMap;

use anyhow::Result;
use qat_base::Monitor;
use qat_calibration::{CalibrationContext, LayerCost, QuantizerError, layers_of};
use qat_data::Dataset;
use qat_eval::data::subsample;
use qat_eval::memory::{PROBE_BATCH_SIZE, with_fitting_batch};
use qat_graph::DType;
use qat_passes::analysis::AnalyzedModel;
use qat_passes::quantizers::{Origin, Quantizer};
use qat_runtime::Device;
use qat_store::{Checkpoint, Folder, GraphFile, History};

use crate::scorecard::Scorecard;

/// The model runs on so many samples, once for each layer.
const SAMPLES: usize = 64;

/// What a report is made from.
pub struct Report<'a> {
    /// The page's heading.
    pub title: String,
    /// The artifacts, trained or not.
    pub folder: &'a Folder,
    /// The model that they were generated from, in their scope.
    pub source: &'a AnalyzedModel,
    /// Data to measure on. It needs no labels.
    pub data: &'a Dataset,
    /// Where the model runs.
    pub device: &'a Device,
    /// Hears of each batch, and may cancel.
    pub monitor: &'a dyn Monitor,
    /// The scores, if the report is that of a `finetune`.
    pub outcome: Option<Outcome>,
}

/// How a `finetune` has ended.
pub struct Outcome {
    /// The scores of its models.
    pub scorecard: Scorecard,
    /// Whether training found anything better than its start.
    pub improved: bool,
}

/// All that the page shows.
pub(crate) struct Contents<'a> {
    pub title: &'a str,
    pub outcome: Option<&'a Outcome>,
    /// `None` before any training.
    pub history: Option<History>,
    /// The number of samples that the errors were measured on.
    pub samples: usize,
    pub quantizers: Vec<QuantizerRow>,
    /// The layers, the costliest first, each with the flag that would widen it.
    pub costs: Vec<(LayerCost, String)>,
}

/// One quantizer's error before and after training.
pub(crate) struct QuantizerRow {
    /// The first layer that reads it.
    pub layer: Option<String>,
    pub quantizer: Quantizer,
    pub before: QuantizerError,
    pub after: Option<QuantizerError>,
}

impl Report<'_> {
    pub(crate) fn measure(&self) -> Result<Contents<'_>> {
        let graph = self.folder.graph(GraphFile::Eval)?;
        let description = self.folder.description();
        let initial = Checkpoint::load(&self.folder.initial_checkpoint())?;
        let trained = self.trained_checkpoint()?;
        let latest = &trained.as_ref().unwrap_or(&initial).tensors;

        let source_inputs = &self.source.source().graph.inputs;
        let is_model_input = |name: &String| {
            description.data_inputs.contains(name)
                && source_inputs.iter().any(|info| info.name == *name)
        };
        let inputs: Vec<_> = graph
            .inputs
            .iter()
            .filter(|info| is_model_input(&info.name))
            .cloned()
            .collect();
        let data = subsample(self.data, &inputs, SAMPLES)?;
        let context = |tensors, batch_size| CalibrationContext {
            graph: &graph,
            description,
            tensors,
            data: &data,
            batch_size,
            device: self.device,
            monitor: self.monitor,
        };
        let layers = layers_of(self.source)?;
        let errors = |tensors| {
            with_fitting_batch(PROBE_BATCH_SIZE, |size| {
                context(tensors, size).quantizer_errors()
            })
        };
        let before = errors(&initial.tensors)?;
        let after = if trained.is_some() {
            errors(latest)?
        } else {
            Vec::new()
        };
        let costs = with_fitting_batch(PROBE_BATCH_SIZE, |size| {
            context(latest, size).layer_costs(&layers)
        })?;

        let mut first_reader: HashMap<&String, &String> = HashMap::new();
        for (layer, quantized_values) in &layers {
            for name in quantized_values {
                first_reader.entry(name).or_insert(layer);
            }
        }
        let mut after = after.into_iter().map(|(_, error)| error);
        let row = |(quantizer, before): (&Quantizer, _)| QuantizerRow {
            layer: first_reader
                .get(&quantizer.output)
                .map(|layer| layer.to_string()),
            quantizer: quantizer.clone(),
            before,
            after: after.next(),
        };
        let mut quantizers: Vec<QuantizerRow> = before.into_iter().map(row).collect();
        // In the order of the layers, each with its input before its weight.
        quantizers.sort_by_key(|row| {
            let position = row
                .layer
                .as_ref()
                .and_then(|layer| layers.get_index_of(layer));
            (
                position.unwrap_or(usize::MAX),
                row.quantizer.origin != Origin::Activation,
            )
        });
        let with_flag = |cost: LayerCost| {
            let own = description
                .quantizers
                .iter()
                .filter(|quantizer| layers[&cost.layer].contains(&quantizer.output));
            let flag = widening_flag(&cost.layer, own);
            (cost, flag)
        };
        Ok(Contents {
            title: &self.title,
            outcome: self.outcome.as_ref(),
            history: trained
                .as_ref()
                .map(|trained| trained.header.history.clone()),
            samples: data.select(&inputs)?.count()?,
            quantizers,
            costs: costs.into_iter().map(with_flag).collect(),
        })
    }

    fn trained_checkpoint(&self) -> Result<Option<Checkpoint>> {
        let path = self.folder.trained_checkpoint();
        if !path.exists() {
            return Ok(None);
        }
        let checkpoint = Checkpoint::load(&path)?;
        self.folder.ensure_owns(&checkpoint.header)?;
        Ok(Some(checkpoint))
    }
}

/// Returns the flag, ready for a shell, that gives a layer with these quantizers wider types.
///
/// Four bits become eight. Every target takes a float layer, so that is the step after eight.
fn widening_flag<'a>(layer: &str, quantizers: impl Iterator<Item = &'a Quantizer>) -> String {
    let quoted = |text: &str| format!("'{}'", text.replace('\'', r"'\''"));
    let is_narrow =
        |own: &&Quantizer| own.spec.dtype != DType::Int32 && own.spec.max - own.spec.min < 32.0;
    let narrow: Vec<&Quantizer> = quantizers.filter(is_narrow).collect();
    if narrow
        .iter()
        .any(|quantizer| quantizer.origin == Origin::Activation)
    {
        format!("--layer {}", quoted(&format!("{layer}=int8,uint8")))
    } else if !narrow.is_empty() {
        format!("--layer {}", quoted(&format!("{layer}=int8")))
    } else {
        format!("--exclude {}", quoted(layer))
    }
}
