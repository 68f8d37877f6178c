//! The training and eval graphs of an artifact folder, bound to a state.

mod eval;
mod external;
mod not_finite;
mod shared_step;
mod step;

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, ensure};
use qat_base::ErrorKind;
use qat_data::{Dataset, Part, Samples, fixed_batch_size};
use qat_eval::checks::{check_values, counted_rows};
use qat_eval::data::subsample;
use qat_eval::loss::{ClassWeights, LossSession, Objective, TermWeights};
use qat_eval::micro_batch;
use qat_graph::{DType, Graph, Tensor, ValueInfo};
use qat_passes::backward::gradient_name;
use qat_passes::float_model::PREFIX;
use qat_passes::loss::{LOSS, LOSS_TERMS, LossKind, Weighting};
use qat_passes::optimizer::next_name;
use qat_passes::pipeline::Description;
use qat_runtime::memory::is_out_of_memory;
use qat_runtime::{Buffer, Device, Memo, Session};
use qat_store::{Folder, GraphFile};

use crate::state::{SharedState, Snapshot, State};
use external::ForwardPass;
pub(crate) use shared_step::Sharing;

/// Runs the training and eval graphs of an artifact folder on a state.
pub struct Module {
    /// The artifacts.
    pub folder: Folder,
    /// The state that the graphs read, and to which training steps add their gradients.
    pub state: SharedState,
    /// Where the graphs run.
    pub device: Device,
    /// The class weights in use. They start as those of the artifacts.
    pub class_weights: Option<ClassWeights>,
    /// Into how many parts a step cuts its batch. It grows when a batch does not fit in memory.
    pub(crate) parts: usize,
    /// The only number of samples that the graphs take at once, if they take no other.
    pub(crate) fixed_batch_size: Option<usize>,
    training: LossSession,
    eval: LossSession,
    /// The inputs that come from the data: the model's own, then labels or targets.
    data_inputs: Vec<ValueInfo>,
    /// The data inputs, and then the gradients of an external loss or the samples' weights.
    fed_inputs: Vec<ValueInfo>,
    /// The last forward pass of an external loss.
    forward_pass: Option<ForwardPass>,
    /// For each output that is a gradient, the name of its parameter.
    parameter_of: HashMap<String, String>,
    /// For each output that is the next value of a running statistic, the name of that statistic.
    statistic_of: HashMap<String, String>,
}

impl Module {
    /// Prepares a folder's graphs. A state that was trained with other artifacts is refused.
    pub fn open(folder: Folder, state: &SharedState, device: &Device) -> Result<Self> {
        let hash = folder.ensure_owns(&state.lock().header)?;
        let description = folder.description();
        let parameter_of: HashMap<_, _> = description
            .parameters
            .iter()
            .map(|name| (gradient_name(name), name.clone()))
            .collect();
        let gradients = parameter_of.keys().cloned().collect();
        let training = LossSession::new(folder.graph(GraphFile::Training)?, gradients, device)?;
        let eval = LossSession::new(folder.graph(GraphFile::Eval)?, HashSet::new(), device)?;
        let graph = training.session.graph();
        check_graphs(graph, eval.session.graph(), description).with_context(|| folder.damaged())?;

        let is_fed = |info: &ValueInfo| description.data_inputs.contains(&info.name);
        let (mut fed_inputs, stored_inputs): (Vec<_>, Vec<_>) =
            graph.inputs.iter().cloned().partition(is_fed);
        for input in &stored_inputs {
            state.lock().check_holds(input).with_context(|| {
                format!(
                    "the checkpoint belongs to other artifacts than those in {}; \
                     load theirs, or run qat-gen again",
                    folder.path().display()
                )
            })?;
        }
        state.lock().header.artifacts = Some(hash);

        let successors = stored_inputs
            .iter()
            .map(|info| (next_name(&info.name), info.name.clone()));
        let statistic_of = successors
            .filter(|(output, _)| !description.extra_outputs.contains(output))
            .collect();
        let gradient_inputs = if description.loss == LossKind::External {
            description.heads.len()
        } else {
            0
        };
        let data_inputs = fed_inputs[..fed_inputs.len().saturating_sub(gradient_inputs)].to_vec();
        fed_inputs.push(Weighting::sample_input());
        Ok(Self {
            class_weights: generated_class_weights(description),
            state: state.clone(),
            device: device.clone(),
            parts: 1,
            fixed_batch_size: fixed_batch_size(&data_inputs),
            forward_pass: None,
            folder,
            training,
            eval,
            data_inputs,
            fed_inputs,
            parameter_of,
            statistic_of,
        })
    }

    /// Returns the loss that the graphs compute.
    pub fn objective(&self) -> Objective<'_> {
        objective(&self.folder, &self.data_inputs)
    }

    /// Returns the inputs that come from the data: the model's own, then labels or targets.
    pub fn data_inputs(&self) -> &[ValueInfo] {
        &self.data_inputs
    }

    /// Returns the names of the eval graph's outputs, apart from the loss.
    pub fn output_names(&self) -> Vec<&str> {
        let mut names = self.eval.session.graph().output_names();
        names.retain(|name| ![LOSS, LOSS_TERMS].contains(name));
        names
    }

    /// Lists the trainable parameters, or all float tensors that the graphs take from the state.
    ///
    /// Each comes with its number of elements, in the order of the training graph's inputs.
    pub fn parameters(&self, trainable_only: bool) -> impl Iterator<Item = (&str, usize)> {
        let is_listed = move |info: &&ValueInfo| {
            if trainable_only {
                self.parameter_of.contains_key(&gradient_name(&info.name))
            } else {
                !self.fed_inputs.contains(info) && info.dtype.is_some_and(|dtype| dtype.is_float())
            }
        };
        let size = |info: &ValueInfo| {
            info.shape
                .iter()
                .flatten()
                .map(|extent| extent.size().unwrap_or(0))
                .product()
        };
        let inputs = self.training.session.graph().inputs.iter();
        inputs
            .filter(is_listed)
            .map(move |info| (info.name.as_str(), size(info)))
    }

    /// On a GPU, gives a snapshot its own copy of all that the optimizer updates. If it shared that
    /// memory, the next update would move the parameters, and every step would be captured anew.
    pub(crate) fn detach(&self, snapshot: &mut Snapshot) -> Result<()> {
        let Some(gpu) = self.device.accelerator() else {
            return Ok(());
        };
        let inputs = self.training.session.graph().inputs.iter();
        let is_frozen = |name: &&String| !self.parameter_of.contains_key(&gradient_name(name));
        let frozen: HashSet<&String> = inputs.map(|info| &info.name).filter(is_frozen).collect();
        for (name, tensor) in &mut snapshot.tensors {
            if !frozen.contains(name) {
                *tensor = gpu.detached(tensor.clone())?;
            }
        }
        Ok(())
    }

    /// Returns a running statistic that each training step replaces, if there is one.
    pub(crate) fn running_statistic(&self) -> Option<&String> {
        self.training
            .session
            .graph()
            .outputs
            .iter()
            .find_map(|info| self.statistic_of.get(&info.name))
    }

    /// Checks the data of a run, and returns its samples.
    ///
    /// Balanced class weights follow from those, and then also hold for scoring.
    pub(crate) fn prepare_training(
        &mut self,
        data: &Dataset,
        class_weights: Option<&ClassWeights>,
    ) -> Result<Samples> {
        let class_weights = class_weights.or(self.class_weights.as_ref());
        let (samples, weights) = self.objective().samples(data, class_weights)?;
        self.check_samples(&samples)?;
        self.fixed_batch_size = samples.fixed_batch_size();
        counted_rows(self.objective(), data, class_weights)?;
        self.class_weights = match &weights {
            TermWeights::BySample { classes } if !classes.is_empty() => {
                Some(ClassWeights::Listed(classes.clone()))
            }
            _ => None,
        };
        self.weigh_training_graph(weights)?;
        Ok(samples)
    }

    /// Keeps the teacher from running twice on the same data: in scoring, and in
    /// training too if its samples `come_again`.
    pub(crate) fn remember_teacher(&mut self, come_again: bool) -> Result<()> {
        let Description {
            heads, data_inputs, ..
        } = self.folder.description();
        if come_again {
            self.training
                .remember_teacher(heads, data_inputs, &Memo::default())?;
        }
        self.eval
            .remember_teacher(heads, data_inputs, &Memo::default())
    }

    fn weigh_training_graph(&mut self, weights: TermWeights) -> Result<()> {
        let folder = &self.folder;
        self.training
            .set_weights(weights, &folder.description().heads, || {
                folder.graph(GraphFile::Training)
            })
    }

    /// Draws at most so many samples by which a trial can be judged, as each has a term in the
    /// loss.
    pub(crate) fn judging_sample(&self, data: &Dataset, max_count: usize) -> Result<Dataset> {
        let mut data = self.objective().adapted(data);
        // With a fixed batch size, the rows that count need not fill a batch.
        if self.fixed_batch_size.is_none_or(|size| size <= 1) {
            data = data.subset(&counted_rows(
                self.objective(),
                &data,
                self.class_weights.as_ref(),
            )?);
        }
        subsample(&data, &self.data_inputs, max_count)
    }

    /// Finds the labels, targets and token ids that would stop a step.
    pub(crate) fn check_samples(&self, samples: &Samples) -> Result<()> {
        check_values(self.objective(), self.eval.session.graph(), samples)
    }

    /// Makes each step cut its batch into so many parts.
    pub(crate) fn set_parts(&mut self, parts: usize) -> Result<()> {
        let invalid = |message: String| ErrorKind::InvalidOption.error(message);
        ensure!(
            parts > 0,
            invalid("cannot split a batch into 0 parts".into())
        );
        let fixed_size = self.fixed_batch_size.unwrap_or(1);
        ensure!(
            fixed_size <= 1 || parts == 1,
            invalid(format!(
                "the model takes only batches of {fixed_size}, so `accumulate` cannot split them"
            ))
        );
        self.parts = parts;
        Ok(())
    }

    fn split(&self, batch: &[Part]) -> Vec<Part> {
        micro_batch::split(batch, self.parts)
    }

    fn unsplit<'a>(&self, batch: &'a [Part]) -> Option<&'a Part> {
        micro_batch::unsplit(batch, self.parts)
    }

    /// Cuts this batch and later ones into more parts, if the error says that it did not fit in
    /// memory. Otherwise it returns the error.
    fn split_further_after(&mut self, error: anyhow::Error, batch: &[Part]) -> Result<()> {
        match micro_batch::more_parts(batch, self.parts) {
            Some(parts) if is_out_of_memory(&error) => self.parts = parts,
            _ => return Err(error),
        }
        Ok(())
    }
}

/// Borrows only these two parts of a module, so that its sessions stay free.
fn objective<'a>(folder: &'a Folder, inputs: &'a [ValueInfo]) -> Objective<'a> {
    let description = folder.description();
    Objective {
        loss: description.loss,
        heads: &description.heads,
        inputs,
    }
}

fn generated_class_weights(description: &Description) -> Option<ClassWeights> {
    if description.class_weights.is_empty() {
        description
            .balances_classes
            .then_some(ClassWeights::Balanced)
    } else {
        Some(ClassWeights::Listed(description.class_weights.clone()))
    }
}

/// Refuses graphs that were not generated together with this description.
fn check_graphs(training: &Graph, eval: &Graph, description: &Description) -> Result<()> {
    let inputs: HashSet<&String> = training.inputs.iter().map(|info| &info.name).collect();
    let outputs: HashSet<&str> = training.output_names().into_iter().collect();
    for name in description
        .data_inputs
        .iter()
        .chain(&description.parameters)
    {
        ensure!(
            inputs.contains(name),
            "the training graph does not take '{name}'"
        );
    }
    for name in &description.parameters {
        ensure!(
            outputs.contains(gradient_name(name).as_str()),
            "the training graph has no gradient for '{name}'"
        );
    }
    for info in &eval.inputs {
        ensure!(
            inputs.contains(&info.name),
            "the eval graph takes '{}', and the training graph does not",
            info.name
        );
    }
    Ok(())
}

/// Whether a tensor of the state is a teacher's weight or packed levels, which the CPU reads where
/// they lie. They are then neither copied to be saved, nor held beside the float model's own.
fn stays_on_host(input: &ValueInfo, device: &Device) -> bool {
    let never_changes = input.name.starts_with(PREFIX) || input.dtype == Some(DType::Int64);
    never_changes && device.thread_count().is_some()
}

/// Returns the inputs of a session's graph in its order, from a batch and the state.
///
/// `fed` names the batch's tensors. Those of the state move to the device for good.
fn bind(
    session: &Session,
    state: &mut State,
    fed: &[ValueInfo],
    batch: &Part,
) -> Result<Vec<Buffer>> {
    ensure!(batch.count > 0, "the batch has no samples");
    let mut batch: HashMap<&str, Tensor> = fed
        .iter()
        .map(|info| info.name.as_str())
        .zip(batch.tensors.iter().cloned())
        .collect();
    let buffer_for = |info: &ValueInfo| match batch.remove(info.name.as_str()) {
        Some(tensor) => Ok(tensor.into()),
        None if stays_on_host(info, session.device()) => state.tensor(&info.name).cloned(),
        None => {
            let held = session.device().hold(state.tensor(&info.name)?.clone())?;
            state.tensors[&info.name] = held.clone();
            Ok(held)
        }
    };
    session.graph().inputs.iter().map(buffer_for).collect()
}
