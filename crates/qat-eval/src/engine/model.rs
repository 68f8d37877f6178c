//! A model in the engine: how a batch becomes its inputs, and how long it takes.

use std::collections::HashSet;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use qat_base::{ErrorKind, Monitor, Stage, WithKind};
use qat_data::{Dataset, Part, fixed_batch_size, is_derivable};
use qat_graph::{Model, Node, Tensor, ValueInfo};
use qat_onnxruntime::{Inputs, Library, Session};
use qat_passes::analysis::AnalyzedModel;
use qat_passes::integer_forms::has_integer_form;

/// The first runs allocate memory, and are not timed.
const WARM_UP_RUNS: usize = 2;
/// The latency is the median of at least so many runs.
const MIN_TIMED_RUNS: usize = 5;
/// More runs follow until there are so many, or until they have taken [`TIMING_BUDGET`].
const MAX_TIMED_RUNS: usize = 200;
const TIMING_BUDGET: Duration = Duration::from_millis(250);

/// A model that onnxruntime has loaded, with our analysis of it.
pub struct EngineModel<'a> {
    library: &'a Library,
    /// The model as the engine has it.
    pub(super) source: &'a Model,
    analyzed: &'a AnalyzedModel,
    pub(super) session: Session,
    /// The inputs that the data gives.
    data_inputs: Vec<ValueInfo>,
    /// The inputs that the scope fixes.
    fixed_inputs: Inputs,
}

impl<'a> EngineModel<'a> {
    /// Loads a model, from its `file` if it has one. `analyzed` is the analysis of that model, or
    /// of its [stand-in](super::stand_in()).
    pub fn load(
        library: &'a Library,
        source: &'a Model,
        file: Option<&Path>,
        analyzed: &'a AnalyzedModel,
    ) -> Result<Self> {
        // The engine is about to hold its own copy of the weights.
        let constants = source.graph.initializers.values();
        constants.for_each(|stored| stored.tensor.evict());
        // A pipe has been read to its end.
        let session = match file.filter(|path| path.is_file()) {
            Some(path) => Session::of_file(library, path)?,
            None => Session::of_model(library, source)?,
        };
        let graph = &source.graph;
        let fixed_inputs = analyzed.scope().constants(graph)?;
        let is_from_data = |info: &&ValueInfo| {
            graph.constant(&info.name).is_none()
                && fixed_inputs.iter().all(|(name, _)| *name != info.name)
        };
        let mut data_inputs: Vec<ValueInfo> =
            graph.inputs.iter().filter(is_from_data).cloned().collect();
        // The file may leave a cache's head size open, which the analysis has found.
        let normalized = analyzed.normalized().into_iter();
        for known in normalized.flat_map(|normalized| &normalized.graph.inputs) {
            let own = data_inputs.iter_mut().find(|own| own.name == known.name);
            if let Some(own) = own.filter(|own| !is_derivable(own) && is_derivable(known)) {
                own.shape.clone_from(&known.shape);
            }
        }
        Ok(Self {
            data_inputs,
            library,
            source,
            analyzed,
            session,
            fixed_inputs,
        })
    }

    pub(crate) fn analyzed(&self) -> &'a AnalyzedModel {
        self.analyzed
    }

    /// Returns the one number of these samples that the file takes, if it takes no other.
    pub(crate) fn fixed_batch_size(&self, data: &Dataset) -> Result<Option<usize>> {
        let samples = data.select(&self.data_inputs)?;
        Ok(samples.fixed_batch_size().filter(|&size| size > 0))
    }

    /// Returns the median of the milliseconds that one sample of the data takes. A model that is
    /// tied to a batch size gets whole batches, and each sample has its share of their time.
    pub fn latency_ms(&mut self, data: &Dataset, monitor: &dyn Monitor) -> Result<f64> {
        let samples = data.select(&self.data_inputs)?;
        let count = samples.count()?;
        let batch_size = samples.fixed_batch_size().unwrap_or(1).max(1);
        let start = Instant::now();
        let mut times = Vec::new();
        for run in 0..WARM_UP_RUNS + MAX_TIMED_RUNS {
            if times.len() >= MIN_TIMED_RUNS && start.elapsed() > TIMING_BUDGET {
                break;
            }
            monitor.progress(Stage::Timing, times.len(), MAX_TIMED_RUNS)?;
            let rows = run * batch_size..(run + 1) * batch_size;
            let batch = samples.parts(&Vec::from_iter(rows.map(|row| row % count.max(1))))?;
            let inputs = self.inputs(&self.data_inputs, &batch[0])?;
            let time = self.session.time(&inputs)?;
            if run >= WARM_UP_RUNS {
                times.push(time);
            }
        }
        times.sort_unstable();
        Ok(1e3 * times[times.len() / 2].as_secs_f64() / batch_size as f64)
    }

    /// Returns the DequantizeLinear nodes that give the real numbers of the file's inner integers.
    /// A model in QOperator form has no floats of its own there.
    pub(super) fn dequantizers(&self) -> Result<Vec<&'a Node>> {
        let graph = &self.source.graph;
        if !has_integer_form(graph) {
            return Ok(Vec::new());
        }
        let in_file: HashSet<&str> = graph.defined_names().collect();
        let fits_file = |node: &&Node| {
            node.is("DequantizeLinear")
                && node.attributes.is_empty()
                && !in_file.contains(node.outputs[0].as_str())
                && node
                    .inputs
                    .iter()
                    .all(|name| in_file.contains(name.as_str()))
        };
        let nodes = self.analyzed.normalized()?.graph.nodes.iter();
        Ok(nodes.filter(fits_file).collect())
    }

    /// Loads a copy of the model that also returns these inner values. They are the file's own, or
    /// the results of [`Self::dequantizers`].
    pub(super) fn session_returning(&self, names: &[&str]) -> Result<Session> {
        let mut copy = self.source.clone();
        let added = self.dequantizers()?.into_iter();
        let wanted = added.filter(|node| names.contains(&node.outputs[0].as_str()));
        copy.graph.nodes.extend(wanted.cloned());
        let outputs = self.source.graph.output_names();
        let inner = names.iter().filter(|name| !outputs.contains(name));
        (copy.graph.outputs).extend(inner.map(|name| ValueInfo::untyped(name)));
        Session::of_model(self.library, &copy)
    }

    /// Returns the model's inputs, from a batch with a tensor for each of `given`. A batch that is
    /// too short for the file is filled up with its own samples.
    pub(super) fn inputs(&self, given: &[ValueInfo], batch: &Part) -> Result<Inputs> {
        let mut inputs = self.fixed_inputs.clone();
        for ValueInfo { name, .. } in &self.data_inputs {
            let position = given.iter().position(|info| info.name == *name);
            let position = position
                .with_context(|| {
                    format!("onnxruntime needs the input '{name}', but nothing gives it")
                })
                .with_kind(ErrorKind::Engine)?;
            let tensor = &batch.tensors[position];
            let filled = match self.filled_size(batch) {
                Some(size) if batch.axes[position] == Some(0) => with_rows(tensor, size),
                _ => tensor.clone(),
            };
            inputs.push((name.clone(), filled));
        }
        Ok(inputs)
    }

    /// Takes from a value the rows of the samples that [`Self::inputs`] has added to a batch.
    pub(super) fn without_filling(&self, value: Tensor, batch: &Part) -> Tensor {
        match (self.filled_size(batch), value.shape().first()) {
            (Some(size), Some(&rows)) if rows % size == 0 => {
                with_rows(&value, rows / size * batch.count)
            }
            _ => value,
        }
    }

    /// Returns the size that a batch is filled up to, if it is too short.
    fn filled_size(&self, batch: &Part) -> Option<usize> {
        fixed_batch_size(&self.data_inputs)
            .filter(|&size| size > batch.count && !batch.is_unbatched)
    }
}

/// Cuts a tensor off after so many rows, or repeats it until it has as many.
fn with_rows(tensor: &Tensor, rows: usize) -> Tensor {
    let shape = [&[rows], &tensor.shape()[1..]].concat();
    let count: usize = shape.iter().product();
    tensor.take(&shape, (0..tensor.len()).cycle().take(count))
}
