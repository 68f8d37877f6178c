//! The training and eval graphs, bound to a state.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use anyhow::{Context, ensure};
use qat_graph::{Graph, ValueInfo};
use qat_passes::backward::gradient_name;
use qat_passes::loss::{LOSS, LOSS_TERMS, LossKind, Weighting};
use qat_passes::optimizer::next_name;
use qat_passes::pipeline::Description;
use qat_runtime::{Buffer, Session, ensure_finite_loss};
use qat_store::{Folder, GraphFile};

use super::state::State;
use crate::error::public;
use crate::export::{exported, model_bytes, write_export};
use crate::fixed_batch::{is_split, join_outputs, more_parts, split_for};
use crate::loss::{LossSession, Objective};
use crate::memory::is_out_of_memory;
use crate::scoring::Scoring;
use crate::{Batch, CheckpointState, ClassWeights, Dataset, Device, Evaluation, ExportOptions, Result};

/// What one step returns.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StepOutput {
    /// The mean loss of the batch.
    pub loss: f32,
    /// How many terms that mean is over.
    pub loss_terms: u64,
    /// The [extra outputs](crate::GenerateOptions::extra_outputs) and, after an eval step, the model's own.
    pub outputs: Batch,
}

impl StepOutput {
    /// The result of a batch, from those of its parts.
    fn join(parts: Vec<Self>) -> anyhow::Result<Self> {
        if let [whole] = parts.as_slice() {
            return Ok(whole.clone());
        }
        let loss_terms: u64 = parts.iter().map(|part| part.loss_terms).sum();
        let loss = parts.iter().map(|part| f64::from(part.loss) * part.loss_terms as f64).sum::<f64>()
            / loss_terms.max(1) as f64;
        Ok(Self {
            loss: loss as f32,
            loss_terms,
            outputs: join_outputs(parts.into_iter().map(|part| part.outputs).collect())?,
        })
    }

    pub(crate) fn download(outputs: impl IntoIterator<Item = (String, Buffer)>) -> anyhow::Result<Self> {
        let (scalars, others): (Vec<_>, Vec<_>) =
            outputs.into_iter().partition(|(name, _)| [LOSS, LOSS_TERMS].contains(&name.as_str()));
        let scalars = Batch::download(scalars)?;
        let scalar = |name| {
            let value = scalars.get(name).and_then(|tensor| tensor.0.to_f64().pop());
            value.with_context(|| not_returned(name))
        };
        Ok(Self {
            loss: scalar(LOSS)? as f32,
            loss_terms: scalar(LOSS_TERMS)? as u64,
            outputs: Batch::download(others)?,
        })
    }
}

/// Runs the training and eval graphs of an artifact folder on a [`CheckpointState`].
///
/// Gradients add up over training steps until [`Module::lazy_reset_grad`], so several batches can make one update:
///
/// ```
/// # let scratch = tempfile::tempdir()?;
/// # let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../../artifacts/mnist/model.onnx");
/// # qat::generate_artifacts(model, &scratch, &Default::default())?;
/// # let state = qat::CheckpointState::load(scratch.path().join("checkpoint.safetensors"))?;
/// # let batch = qat::Batch::new().with("input", &[1, 784], &[0.1_f32; 784])?.with("labels", &[1], &[4])?;
/// let mut module = qat::Module::new(&scratch, &state)?;
/// let name = module.trainable_names().remove(0);
/// module.train_step(&batch)?;
/// let doubled: Vec<f32> = state.gradient(&name)?.unwrap().to_f32().iter().map(|g| 2.0 * g).collect();
/// module.train_step(&batch)?;
/// assert_eq!(state.gradient(&name)?.unwrap().to_f32(), doubled);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Module {
    pub(crate) folder: Folder,
    pub(crate) state: CheckpointState,
    pub(crate) device: Device,
    pub(crate) class_weights: Option<ClassWeights>,
    pub(super) training: LossSession,
    pub(super) eval: LossSession,
    data_inputs: Vec<ValueInfo>,
    /// Those, and then the samples' weights or the gradients of an external loss.
    pub(super) fed_inputs: Vec<ValueInfo>,
    /// What the last forward pass of an external loss took, and the shapes that it gave.
    pub(super) forwarded: Option<(Vec<qat_graph::Tensor>, Vec<Vec<usize>>)>,
    /// The parameter of each output that is a gradient.
    pub(super) gradient_of: HashMap<String, String>,
    /// The tensor that each of some other outputs replaces: a running statistic.
    pub(super) successor_of: HashMap<String, String>,
    /// Into how many parts a training step cuts its batch.
    pub(super) parts: usize,
}

impl Module {
    /// Opens an artifact folder on the default device. A state that was trained with other artifacts is refused.
    pub fn new(artifacts: impl AsRef<Path>, state: &CheckpointState) -> Result<Self> {
        Self::on_device(artifacts, state, &Device::auto()?)
    }

    /// Like [`Module::new`], on a device of your choice.
    pub fn on_device(artifacts: impl AsRef<Path>, state: &CheckpointState, device: &Device) -> Result<Self> {
        public(|| Self::open(Folder::open(artifacts.as_ref())?, state, device))
    }

    /// Like [`Module::on_device`], for artifacts that are not on disk. Each file that `qat-gen` wrote comes with its name.
    pub fn from_bytes(files: &[(&str, &[u8])], state: &CheckpointState, device: &Device) -> Result<Self> {
        public(|| Self::open(Folder::from_bytes(files)?, state, device))
    }

    pub(super) fn open(folder: Folder, state: &CheckpointState, device: &Device) -> anyhow::Result<Self> {
        let (hash, description) = (folder.check_owns(&state.lock().header)?, folder.description());
        let gradient_of: HashMap<_, _> =
            description.parameters.iter().map(|name| (gradient_name(name), name.clone())).collect();
        let training = LossSession::new(
            folder.graph(GraphFile::Training)?,
            gradient_of.keys().cloned().collect(),
            &device.runtime,
        )?;
        let (eval, graph) =
            (LossSession::new(folder.graph(GraphFile::Eval)?, Vec::new(), &device.runtime)?, training.session.graph());
        let is_data = |info: &&ValueInfo| description.data_inputs.contains(&info.name);
        let mut locked = state.lock();
        check_graphs(graph, eval.session.graph(), description).with_context(|| folder.damaged())?;
        let mut stored = graph.inputs.iter().filter(|info| !is_data(info));
        stored.try_for_each(|info| locked.check_holds(info)).with_context(|| {
            let path = folder.path().display();
            format!("the checkpoint belongs to other artifacts than those in {path}; load theirs, or run qat-gen again")
        })?;
        locked.header.artifacts = Some(hash);
        let inputs = graph.inputs.iter().filter(|info| !is_data(info));
        let successors = inputs.map(|info| (next_name(&info.name), info.name.clone()));
        let is_external = description.loss == LossKind::External;
        let mut fed_inputs: Vec<ValueInfo> = graph.inputs.iter().filter(is_data).cloned().collect();
        let own = fed_inputs.len().saturating_sub(if is_external { description.heads.len() } else { 0 });
        let data_inputs = fed_inputs[..own].to_vec();
        fed_inputs.push(Weighting::sample_input());
        let listed =
            (!description.class_weights.is_empty()).then(|| ClassWeights::Listed(description.class_weights.clone()));
        Ok(Self {
            successor_of: successors.filter(|(name, _)| !description.extra_outputs.contains(name)).collect(),
            class_weights: listed.or(description.balances_classes.then_some(ClassWeights::Balanced)),
            parts: 1,
            data_inputs,
            fed_inputs,
            forwarded: None,
            gradient_of,
            state: state.clone(),
            device: device.clone(),
            folder,
            training,
            eval,
        })
    }

    /// Runs forward and backward, and adds the gradients to those in the state.
    /// A loss that is not finite is an error, and adds nothing.
    pub fn train_step(&mut self, batch: &Batch) -> Result<StepOutput> {
        public(|| {
            self.ensure_has_loss()?;
            let (data, weighted) = self.objective().tensors(batch, self.class_weights.as_ref())?;
            self.training
                .weigh(weighted, &self.folder.description().heads, || self.folder.graph(GraphFile::Training))?;
            self.train_on(data)
        })
    }

    /// Runs forward only.
    pub fn eval_step(&mut self, batch: &Batch) -> Result<StepOutput> {
        public(|| {
            self.ensure_has_loss()?;
            let (data, weighted) = self.objective().tensors(batch, self.class_weights.as_ref())?;
            self.eval.weigh(weighted, &self.folder.description().heads, || self.folder.graph(GraphFile::Eval))?;
            loop {
                let outputs = self.parts_of(data.clone()).into_iter().map(|part| {
                    StepOutput::download(eval_on(&mut self.eval.session, &self.state, &self.fed_inputs, part)?)
                });
                match outputs.collect() {
                    Ok(outputs) => return StepOutput::join(outputs),
                    Err(error) => self.split_after(error, &data)?,
                }
            }
        })
    }

    /// Makes the next training step overwrite the gradients. They stay readable until then.
    pub fn lazy_reset_grad(&mut self) {
        self.state.lock().reset_pending = true;
    }

    /// The loss over a whole dataset, and the metric that suits it.
    pub fn evaluate(&mut self, data: &Dataset, batch_size: usize) -> Result<Evaluation> {
        public(|| self.score(data, Scoring { batch_size, metric: None, ranks: qat_ranks::Group::alone() }))
    }

    pub(crate) fn score(&mut self, data: &Dataset, scoring: Scoring) -> anyhow::Result<Evaluation> {
        self.ensure_has_loss()?;
        let (description, eval) = (self.folder.description(), &mut self.eval);
        let objective = Objective { loss: description.loss, heads: &description.heads, inputs: &self.data_inputs };
        let (samples, weighted) = objective.samples(data, self.class_weights.as_ref())?;
        eval.weigh(weighted, objective.heads, || self.folder.graph(GraphFile::Eval))?;
        scoring.run(objective, data, &samples, self.class_weights.is_some(), |tensors| {
            StepOutput::download(eval_on(&mut eval.session, &self.state, &self.fed_inputs, tensors)?)
        })
    }

    /// The samples of a run. Balanced class weights follow from them, and then also hold for scoring.
    pub(super) fn prepare_training(
        &mut self,
        data: &Dataset,
        class_weights: Option<&ClassWeights>,
    ) -> anyhow::Result<qat_data::Samples> {
        let (samples, weighted) = self.objective().samples(data, class_weights.or(self.class_weights.as_ref()))?;
        self.check_samples(&samples)?;
        self.objective().counted_rows(data, class_weights.or(self.class_weights.as_ref()))?;
        self.class_weights = weighted.clone().filter(|classes| !classes.is_empty()).map(ClassWeights::Listed);
        self.training.weigh(weighted, &self.folder.description().heads, || self.folder.graph(GraphFile::Training))?;
        Ok(samples)
    }

    /// At most so many samples of the data by which a trial can be judged, as each has a term in the loss.
    pub(super) fn judging_sample(&self, data: &Dataset, most: usize) -> anyhow::Result<Dataset> {
        let objective = self.objective();
        let data = objective.adapted(data);
        if qat_data::fixed_batch_size(&self.data_inputs).is_some_and(|size| size > 1) {
            // The rows that count need not fill a batch.
            return data.sample(&self.data_inputs, most);
        }
        let rows = objective.counted_rows(&data, self.class_weights.as_ref())?;
        Dataset { arrays: data.arrays.subset(&rows) }.sample(&self.data_inputs, most)
    }

    /// Finds the labels, targets and token ids that would stop a step.
    pub(super) fn check_samples(&self, samples: &qat_data::Samples) -> anyhow::Result<()> {
        self.objective().check(self.eval.session.graph(), samples)
    }

    /// A running statistic that each training step replaces, if there is one.
    pub(super) fn running_statistic(&self) -> Option<&String> {
        self.training.session.graph().outputs.iter().find_map(|info| self.successor_of.get(&info.name))
    }

    pub(crate) fn objective(&self) -> Objective<'_> {
        let description = self.folder.description();
        Objective { loss: description.loss, heads: &description.heads, inputs: &self.data_inputs }
    }

    /// What a [`Batch`] must hold: the model's inputs, then `labels` or `target`.
    pub fn input_names(&self) -> Vec<String> {
        self.data_inputs.iter().map(|info| info.name.clone()).collect()
    }

    /// What [`StepOutput::outputs`] holds after an eval step.
    pub fn output_names(&self) -> Vec<String> {
        let names = self.eval.session.graph().output_names().into_iter();
        names.filter(|name| ![LOSS, LOSS_TERMS].contains(name)).map(str::to_owned).collect()
    }

    /// The parameters that train, learned scales included.
    pub fn trainable_names(&self) -> Vec<String> {
        self.flat_order(true).map(|(name, _)| name.to_owned()).collect()
    }

    /// The length of [`Module::contiguous_parameters`].
    pub fn parameters_size(&self, trainable_only: bool) -> usize {
        self.flat_order(trainable_only).map(|(_, size)| size).sum()
    }

    /// The trainable parameters, or all float tensors that the graphs take, one after the other in the order of the
    /// training graph's inputs.
    pub fn contiguous_parameters(&self, trainable_only: bool) -> Result<Vec<f32>> {
        let mut flat = Vec::with_capacity(self.parameters_size(trainable_only));
        for (name, _) in self.flat_order(trainable_only) {
            flat.extend(self.state.parameter(name)?.to_f32());
        }
        Ok(flat)
    }

    /// The reverse of [`Module::contiguous_parameters`].
    pub fn copy_buffer_to_parameters(&mut self, mut buffer: &[f32], trainable_only: bool) -> Result<()> {
        public(|| {
            let (given, needed) = (buffer.len(), self.parameters_size(trainable_only));
            ensure!(given == needed, "the buffer has {given} values, but the parameters have {needed}");
            let mut state = self.state.lock();
            self.flat_order(trainable_only)
                .try_for_each(|(name, size)| state.set_values(name, buffer.split_off(..size).unwrap_or_default()))
        })
    }

    /// Writes the source model with the state's numbers. Its operators, names, opset and types stay as they were.
    pub fn export_model_for_inferencing(&self, path: impl AsRef<Path>, options: &ExportOptions) -> Result<()> {
        public(|| write_export(&self.folder, &self.state.snapshot()?, path.as_ref(), options))
    }

    /// The same model as a file would hold it.
    pub fn export_to_bytes(&self, options: &ExportOptions) -> Result<Vec<u8>> {
        public(|| model_bytes(&exported(&self.folder, &self.state.snapshot()?, options)?))
    }

    pub(crate) fn data_inputs(&self) -> &[ValueInfo] {
        &self.data_inputs
    }

    pub(super) fn split_batches(&mut self, parts: usize) -> anyhow::Result<()> {
        ensure!(parts > 0, "cannot split a batch into 0 parts");
        let fixed = qat_data::fixed_batch_size(&self.data_inputs).filter(|&size| size > 1 && parts > 1);
        ensure!(
            fixed.is_none(),
            "the model takes only batches of {}, so --accumulate cannot split them",
            fixed.unwrap_or(0)
        );
        self.parts = parts;
        Ok(())
    }

    pub(super) fn parts_of(&self, data: Vec<qat_graph::Tensor>) -> Vec<Vec<qat_graph::Tensor>> {
        split_for(&self.data_inputs, data, self.parts)
    }

    fn flat_order(&self, trainable_only: bool) -> impl Iterator<Item = (&str, usize)> {
        let chosen = move |info: &&ValueInfo| match trainable_only {
            true => self.gradient_of.contains_key(&gradient_name(&info.name)),
            false => !self.fed_inputs.contains(info) && info.dtype.is_some_and(|dtype| dtype.is_float()),
        };
        let size = |info: &ValueInfo| info.shape.iter().flatten().map(|extent| extent.size().unwrap_or(0)).product();
        self.training.session.graph().inputs.iter().filter(chosen).map(move |info| (info.name.as_str(), size(info)))
    }

    /// Cuts this batch and later ones into more parts if the error says that it did not fit. Otherwise returns the error.
    pub(super) fn split_after(&mut self, error: anyhow::Error, data: &[qat_graph::Tensor]) -> anyhow::Result<()> {
        match more_parts(&self.data_inputs, data, self.parts).filter(|_| is_out_of_memory(&error)) {
            Some(parts) => self.parts = parts,
            None => return Err(error),
        }
        Ok(())
    }

    /// Adds the gradients of a batch to the state's. `data` holds a tensor of the right type for each input that is fed.
    pub(super) fn train_on(&mut self, data: Vec<qat_graph::Tensor>) -> anyhow::Result<StepOutput> {
        loop {
            match self.train_in_parts(data.clone()) {
                Err(error) => self.split_after(error, &data)?,
                output => return output,
            }
        }
    }

    fn train_in_parts(&mut self, data: Vec<qat_graph::Tensor>) -> anyhow::Result<StepOutput> {
        let (shared, device) = (self.state.clone(), self.device.runtime.clone());
        let (state, parts) = (&mut *shared.lock(), self.parts_of(data));
        if state.reset_pending {
            state.gradients.drain().for_each(|(_, gradient)| device.release(gradient));
        }
        let (mut outputs, mut gradients, mut terms) = (Vec::new(), HashMap::new(), 0);
        for part in parts {
            let results = self.training.session.run(bind(&self.training.session, state, &self.fed_inputs, part)?)?;
            let (part_gradients, statistics, others) = self.sort_results(results);
            let output = StepOutput::download(others)?;
            ensure_finite_loss(output.loss)?;
            state.tensors.extend(statistics);
            // A running mean over the terms so far.
            terms += output.loss_terms;
            let share = output.loss_terms as f32 / terms.max(1) as f32;
            accumulate(
                &device,
                &mut gradients,
                part_gradients,
                if self.is_external() { [1.0; 2] } else { [1.0 - share, share] },
            )?;
            outputs.push(output);
        }
        let output = StepOutput::join(outputs)?;
        accumulate(&device, &mut state.gradients, gradients, [1.0, 1.0])?;
        state.reset_pending = false;
        Ok(output)
    }

    /// Replaces the gradients by those of this batch, without waiting for a GPU. Returns the loss and its terms.
    pub(crate) fn start_on(&mut self, data: Vec<qat_graph::Tensor>) -> anyhow::Result<[Buffer; 2]> {
        self.lazy_reset_grad();
        if !is_split(&self.data_inputs, &data, self.parts) {
            match self.start_whole(data.clone()) {
                Err(error) => self.split_after(error, &data)?,
                scalars => return scalars,
            }
        }
        // The host weighs the parts by their terms.
        let StepOutput { loss, loss_terms, .. } = self.train_on(data)?;
        let terms = qat_graph::Tensor::from_i64(&[], vec![loss_terms as i64]);
        Ok([qat_graph::Tensor::scalar(loss).into(), terms.into()])
    }

    fn start_whole(&mut self, data: Vec<qat_graph::Tensor>) -> anyhow::Result<[Buffer; 2]> {
        let state = &mut *self.state.lock();
        state.gradients.drain().for_each(|(_, gradient)| self.device.runtime.release(gradient));
        let results = self.training.session.start(bind(&self.training.session, state, &self.fed_inputs, data)?)?;
        let (gradients, statistics, others) = self.sort_results(results);
        state.tensors.extend(statistics);
        (state.gradients, state.reset_pending) = (gradients, false);
        let scalar = |name| others.iter().find(|(output, _)| output == name).map(|(_, buffer)| buffer.clone());
        Ok([
            scalar(LOSS).with_context(|| not_returned(LOSS))?,
            scalar(LOSS_TERMS).with_context(|| not_returned(LOSS_TERMS))?,
        ])
    }

    /// The gradients and the new statistics by their tensors, and the other outputs by their own names.
    fn sort_results(&self, results: Vec<Buffer>) -> (Gradients, Named, Named) {
        let (mut gradients, mut statistics, mut others) = (HashMap::new(), Vec::new(), Vec::new());
        for (info, buffer) in self.training.session.graph().outputs.iter().zip(results) {
            match (self.gradient_of.get(&info.name), self.successor_of.get(&info.name)) {
                (Some(parameter), _) => _ = gradients.insert(parameter.clone(), buffer),
                (None, Some(statistic)) => statistics.push((statistic.clone(), buffer)),
                (None, None) => others.push((info.name.clone(), buffer)),
            }
        }
        (gradients, statistics, others)
    }
}

pub(super) fn not_returned(name: &str) -> String {
    format!("the graph does not return '{name}'; run qat-gen again")
}

/// Refuses graphs that were not generated together with this description.
fn check_graphs(training: &Graph, eval: &Graph, description: &Description) -> anyhow::Result<()> {
    let inputs: HashSet<&String> = training.inputs.iter().map(|info| &info.name).collect();
    let outputs: HashSet<&str> = training.output_names().into_iter().collect();
    for name in description.data_inputs.iter().chain(&description.parameters) {
        ensure!(inputs.contains(name), "the training graph does not take '{name}'");
    }
    for name in &description.parameters {
        ensure!(outputs.contains(gradient_name(name).as_str()), "the training graph has no gradient for '{name}'");
    }
    for info in &eval.inputs {
        ensure!(inputs.contains(&info.name), "the eval graph takes '{}', and the training graph does not", info.name);
    }
    Ok(())
}

type Gradients = HashMap<String, Buffer>;
type Named = Vec<(String, Buffer)>;

/// Replaces each total by a weighted sum of itself and the new gradient. One that is not there yet is the new gradient.
fn accumulate(
    device: &qat_runtime::Device,
    totals: &mut Gradients,
    new: Gradients,
    weights: [f32; 2],
) -> anyhow::Result<()> {
    for (name, gradient) in new {
        let total = match totals.remove(&name) {
            Some(earlier) => device.weighted_sum(earlier, gradient, weights)?,
            None => gradient,
        };
        totals.insert(name, total);
    }
    Ok(())
}

pub(super) fn eval_on(
    eval: &mut Session,
    state: &CheckpointState,
    names: &[ValueInfo],
    data: Vec<qat_graph::Tensor>,
) -> anyhow::Result<Named> {
    let inputs = bind(eval, &mut state.lock(), names, data)?;
    let outputs = eval.run(inputs)?;
    Ok(eval.graph().outputs.iter().map(|info| info.name.clone()).zip(outputs).collect())
}

/// The inputs of a graph in its order. Tensors of the state move to the device for good.
pub(super) fn bind(
    session: &Session,
    state: &mut State,
    names: &[ValueInfo],
    data: Vec<qat_graph::Tensor>,
) -> anyhow::Result<Vec<Buffer>> {
    ensure!(data.first().is_none_or(|tensor| tensor.shape().first() != Some(&0)), "the batch has no samples");
    let mut data: HashMap<&str, _> = names.iter().map(|info| info.name.as_str()).zip(data).collect();
    let bind = |info: &ValueInfo| match data.remove(info.name.as_str()) {
        Some(tensor) => Ok(tensor.into()),
        None => {
            let held = session.device().hold(state.tensor(&info.name)?.clone())?;
            state.tensors[&info.name] = held.clone();
            Ok(held)
        }
    };
    session.graph().inputs.iter().map(bind).collect()
}
