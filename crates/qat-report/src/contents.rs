//! Measures what the report shows: each quantizer's error, and each layer's effect on the outputs.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use indexmap::IndexMap;
use qat_base::Monitor;
use qat_calibration::widths::LayerWidths;
use qat_calibration::{CalibrationContext, LayerCosts, QuantizerError, layers_of};
use qat_data::Dataset;
use qat_eval::data::subsample;
use qat_eval::loss::Objective;
use qat_graph::{DType, Graph, ValueInfo};
use qat_passes::analysis::AnalyzedModel;
use qat_passes::quantizers::{Origin, Quantizer};
use qat_runtime::Device;
use qat_runtime::memory::{PROBE_BATCH_SIZE, with_fitting_batch};
use qat_store::{Checkpoint, Folder, GraphFile, History};

use crate::scorecard::Outcome;
use crate::tradeoff::{ModelFacts, Tradeoff};

/// The errors are measured on so many samples.
const SAMPLES: usize = 64;

/// What a report is made from.
pub struct Report<'a> {
    /// The page's heading.
    pub title: String,
    /// The artifacts, trained or not.
    pub folder: &'a Folder,
    /// The model that they were generated from, in their scope.
    pub source: &'a AnalyzedModel,
    /// The size on disk of that model, with its weights stored as integers.
    pub bytes: u64,
    /// The types that the quantizer has weighed for each layer. Without any, they are estimated
    /// from the artifacts.
    pub widths: &'a [LayerWidths],
    /// Data to measure on. It needs no labels.
    pub data: &'a Dataset,
    /// Where the model runs.
    pub device: &'a Device,
    /// Hears of each batch, and may cancel.
    pub monitor: &'a dyn Monitor,
    /// The scores, or why there are none.
    pub outcome: Result<Outcome<'a>, String>,
    /// Whether training has found nothing better than its start, which is then the result.
    pub keeps_start: bool,
}

/// What has been measured for the page.
pub(crate) struct Contents {
    /// `None` before any training.
    pub history: Option<History>,
    /// Whether the losses of the history are mixed with distillation.
    pub includes_distillation: bool,
    /// The number of samples that the errors were measured on.
    pub samples: usize,
    pub quantizers: Vec<QuantizerRow>,
    pub tradeoff: Tradeoff,
}

/// One quantizer's error before and after training.
pub(crate) struct QuantizerRow {
    /// The first layer that reads it.
    pub layer: Option<String>,
    pub quantizer: Quantizer,
    pub before: QuantizerError,
    pub after: Option<QuantizerError>,
}

/// The outputs of each layer's quantizers, by the layer's name.
type Layers = IndexMap<String, Vec<String>>;

impl Report<'_> {
    pub(crate) fn measure(&self) -> Result<Contents> {
        let graph = self.folder.graph(GraphFile::Eval)?;
        let description = self.folder.description();
        let initial = Checkpoint::load(&self.folder.initial_checkpoint())?;
        let trained = self.trained_checkpoint()?;
        let latest = &trained.as_ref().unwrap_or(&initial).tensors;

        let inputs = self.model_inputs(&graph);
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
        let layers = match description.unpacked(self.source.source()) {
            Some(unpacked) => layers_of(&self.source.with_source(unpacked.model))?,
            None => layers_of(self.source)?,
        };
        let costs = match self.widths {
            [] => context(latest, PROBE_BATCH_SIZE).layer_costs(&layers)?,
            given => LayerCosts {
                layers: given.to_vec(),
                other_error: 0.0,
            },
        };

        let objective = Objective {
            loss: description.loss,
            heads: &description.heads,
            inputs: &inputs,
        };
        Ok(Contents {
            history: trained
                .as_ref()
                .map(|trained| trained.header.history.clone()),
            includes_distillation: objective.includes_distillation(),
            samples: data.select(&inputs)?.count()?,
            quantizers: quantizer_rows(&layers, before, after),
            tradeoff: self.tradeoff(&layers, &costs),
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

    /// Returns the inputs of the eval graph that are the model's own.
    fn model_inputs(&self, graph: &Graph) -> Vec<ValueInfo> {
        let source_inputs = &self.source.source().graph.inputs;
        let is_model_input = |info: &&ValueInfo| {
            self.folder.description().data_inputs.contains(&info.name)
                && source_inputs.iter().any(|own| own.name == info.name)
        };
        graph
            .inputs
            .iter()
            .filter(is_model_input)
            .cloned()
            .collect()
    }

    fn tradeoff(&self, layers: &Layers, costs: &LayerCosts) -> Tradeoff {
        let quantizers = &self.folder.description().quantizers;
        let narrow_inputs: HashSet<&String> = quantizers
            .iter()
            .filter(|own| own.origin == Origin::Activation && own.spec.is_narrow())
            .map(|own| &own.output)
            .collect();
        let has_narrow_input = |layer: &str| {
            let mut own = layers.get(layer).into_iter().flatten();
            own.any(|name| narrow_inputs.contains(name))
        };
        // A scale has the type of the floats that it stands for.
        let source = &self.source.source().graph;
        let scale = quantizers
            .iter()
            .find_map(|own| source.constant(&own.scale));
        let model = ModelFacts {
            bytes: self.bytes,
            float_type: scale.map_or(DType::Float32, |scale| scale.dtype()),
            has_narrow_input: &has_narrow_input,
        };
        Tradeoff::new(costs, &model)
    }
}

/// Pairs the quantizers' errors, in the order of the layers, each with its input before its weight.
fn quantizer_rows(
    layers: &Layers,
    before: Vec<(&Quantizer, QuantizerError)>,
    after: Vec<(&Quantizer, QuantizerError)>,
) -> Vec<QuantizerRow> {
    let mut first_reader: HashMap<&String, &String> = HashMap::new();
    for (layer, quantized_values) in layers {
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
    let mut rows: Vec<QuantizerRow> = before.into_iter().map(row).collect();
    rows.sort_by_key(|row| {
        let position = row
            .layer
            .as_ref()
            .and_then(|layer| layers.get_index_of(layer));
        (
            position.unwrap_or(usize::MAX),
            row.quantizer.origin != Origin::Activation,
        )
    });
    rows
}
