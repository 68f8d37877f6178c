//! ONNX Runtime's module and optimizer. They run our own graphs, generated from what its files tell.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use qat_base::ErrorKind;
use qat_eval::data::NamedTensors;
use qat_graph::operators::loss::IGNORED_LABEL;
use qat_graph::{Extent, Model, ValueInfo};
use qat_passes::loss::LossKind;
use qat_passes::optimizer::{
    OptimizerOptions, Parameter, ParameterRole, optimizer_graph, state_names,
};
use qat_passes::ort::{self, OrtArtifacts, TrainingSettings};
use qat_store::Folder;

use super::files::implied_eval;
use super::state::{Contents, STORED_MOMENT};
use super::{State, ensure_moments_suit};
use crate::error::{Result, public};
use crate::output::ensure_not_input;
use crate::{Device, Tensor};

/// The label that ONNX Runtime's cross-entropy ignores, unless it is told another.
const THEIR_IGNORED_LABEL: i64 = -1;

/// Runs a training and an eval graph on a [`State`].
pub struct Module {
    /// The files that it was read from. The training graph's is the first.
    files: Vec<PathBuf>,
    settings: TrainingSettings,
    eval: Model,
    /// The eval graph's inputs that a step is given.
    data_inputs: Vec<String>,
    /// Its other inputs.
    parameters: Vec<ValueInfo>,
    state: State,
    device: Device,
    running: Option<Running>,
    /// Whether its next training step overwrites the gradients. Each module of a state has its own.
    resets: bool,
}

/// Our graphs for one revision of the state.
struct Running {
    module: qat_train::module::Module,
    revision: u64,
}

impl Module {
    /// Reads the graphs, and prepares them unless the state is nominal.
    pub fn new(
        training: &Path,
        state: &State,
        eval: Option<&Path>,
        device: &Device,
    ) -> Result<Self> {
        public(ErrorKind::InvalidArtifacts, || {
            let (model, mut files) = qat_onnx::read_with_files(training)?;
            let name = || training.display().to_string();
            let settings = TrainingSettings::of(&model).with_context(name)?;
            let eval = match eval {
                Some(path) => {
                    let (eval, own_files) = qat_onnx::read_with_files(path)?;
                    files.extend(own_files);
                    eval
                }
                None => implied_eval(&model).with_context(name)?,
            };
            let outputs = eval.graph.output_names();
            ensure!(
                (settings.extra_outputs.iter()).all(|name| outputs.contains(&name.as_str())),
                "{} returns {:?}, but the eval graph returns {outputs:?}",
                name(),
                settings.extra_outputs
            );
            let contents = state.lock();
            let inputs = eval.graph.inputs.iter().cloned();
            let (parameters, data_inputs): (Vec<_>, Vec<_>) = inputs
                .filter(|info| eval.graph.constant(&info.name).is_none())
                .partition(|info| contents.parameters.contains_key(&info.name));
            let is_complete = contents.missing.is_empty();
            drop(contents);
            let mut module = Self {
                files,
                settings,
                data_inputs: data_inputs.into_iter().map(|info| info.name).collect(),
                parameters,
                eval,
                state: state.clone(),
                device: device.clone(),
                running: None,
                resets: true,
            };
            if is_complete {
                module.running()?;
            }
            Ok(module)
        })
    }

    /// Returns our graphs, which it generates if the state has changed what they hold.
    fn running(&mut self) -> anyhow::Result<&mut Running> {
        let contents = &mut *self.state.lock();
        if let Some(running) = self
            .running
            .take()
            .filter(|own| own.revision == contents.revision)
        {
            return Ok(self.running.insert(running));
        }
        let theirs = self.artifacts(contents)?;
        let name = || self.files[0].display().to_string();
        let (_, artifacts) = ort::import(&theirs).with_context(name)?;
        contents.add_tensors_of(&artifacts)?;
        let folder = Folder::of_graphs(&artifacts)?;
        let module = qat_train::module::Module::open(folder, &contents.live, &self.device.runtime)?;
        Ok(self.running.insert(Running {
            module,
            revision: contents.revision,
        }))
    }

    /// Returns what the files tell, with the state's present parameters.
    fn artifacts(&self, contents: &Contents) -> anyhow::Result<OrtArtifacts> {
        let value = |info: &ValueInfo| {
            contents.ensure_has_value(&info.name)?;
            Ok((info.name.clone(), contents.value(&info.name)?))
        };
        Ok(OrtArtifacts {
            training: self.settings.clone(),
            eval: self.eval.clone(),
            optimizer: None,
            parameters: self
                .parameters
                .iter()
                .map(value)
                .collect::<anyhow::Result<_>>()?,
        })
    }

    /// Returns the names of the inputs that a step takes, in their order.
    pub fn input_names(&self) -> &[String] {
        &self.data_inputs
    }

    /// Returns the names of what a training or an eval step returns. The first is the loss.
    pub fn output_names(&self, is_training: bool) -> Vec<String> {
        let mut names =
            Vec::from_iter(self.eval.graph.output_names().into_iter().map(String::from));
        if is_training {
            names.truncate(1);
            names.extend(self.settings.extra_outputs.iter().cloned());
        }
        names
    }

    /// Runs the training or the eval graph. A training step adds its gradients to the state's.
    pub fn step(&mut self, inputs: Vec<Tensor>, is_training: bool) -> Result<Vec<Tensor>> {
        public(ErrorKind::InvalidData, || {
            ensure!(
                inputs.len() == self.data_inputs.len(),
                "a step takes the {} arrays {:?}, but got {}",
                self.data_inputs.len(),
                self.data_inputs,
                inputs.len()
            );
            let tensors = inputs.into_iter().map(|tensor| tensor.0);
            let mut batch = NamedTensors::from_iter(self.data_inputs.iter().cloned().zip(tensors));
            let names = self.output_names(is_training);
            self.state.lock().live.lock().reset_pending = self.resets;
            let module = &mut self.running()?.module;
            let loss = module.folder.description().loss;
            if loss == LossKind::CrossEntropy
                && let Some(labels) = batch.get_mut(loss.expected_name())
            {
                ignore_as_they_do(labels);
            }
            let result = if is_training {
                module.train_step(&batch)
            } else {
                module.eval_step(&batch)
            }?;
            self.resets &= !is_training;
            let value_of = |name: &String| {
                let found = result.outputs.iter().find(|(own, _)| *own == name);
                found.map(|(_, tensor)| tensor.clone())
            };
            // Only a loss with axes is among the outputs.
            let loss =
                value_of(&names[0]).unwrap_or_else(|| qat_graph::Tensor::scalar(result.loss));
            let mut outputs = vec![Tensor(loss)];
            for name in &names[1..] {
                outputs.push(Tensor(
                    value_of(name).with_context(|| format!("the step gave no '{name}'"))?,
                ));
            }
            Ok(outputs)
        })
    }

    /// Makes the next training step overwrite the gradients.
    pub fn lazy_reset_grad(&mut self) {
        self.resets = true;
    }

    /// Lists the trainable parameters or all, in the graphs' order, with their shapes.
    fn shapes(&self, trainable_only: bool) -> Vec<(&str, Vec<usize>)> {
        let contents = self.state.lock();
        let listed = self
            .parameters
            .iter()
            .filter(|info| !trainable_only || contents.parameters[&info.name]);
        let shape = |info: &ValueInfo| {
            info.shape
                .iter()
                .flatten()
                .filter_map(Extent::size)
                .collect()
        };
        listed
            .map(|info| (info.name.as_str(), shape(info)))
            .collect()
    }

    /// Returns the length of [`Module::contiguous_parameters`].
    pub fn parameters_size(&self, trainable_only: bool) -> usize {
        let shapes = self.shapes(trainable_only).into_iter();
        shapes
            .map(|(_, shape)| shape.iter().product::<usize>())
            .sum()
    }

    /// Returns the trainable parameters or all, one after the other.
    pub fn contiguous_parameters(&self, trainable_only: bool) -> Result<Tensor> {
        let mut flat = Vec::new();
        for (name, _) in self.shapes(trainable_only) {
            flat.extend_from_slice(&self.state.parameter(name)?.0.to_f32());
        }
        Ok(Tensor(qat_graph::Tensor::from_f32(&[flat.len()], flat)))
    }

    /// Sets the parameters from a buffer in the order of [`Module::contiguous_parameters`].
    pub fn copy_buffer_to_parameters(&self, buffer: &Tensor, trainable_only: bool) -> Result<()> {
        public(ErrorKind::InvalidData, || {
            let values = buffer.0.to_f32();
            let needed = self.parameters_size(trainable_only);
            ensure!(
                values.len() == needed,
                "the buffer has {} values, but the parameters have {needed}; get_contiguous_parameters \
                 and copy_buffer_to_parameters need the same `trainable_only`",
                values.len()
            );
            let mut rest = &values[..];
            for (name, shape) in self.shapes(trainable_only) {
                let own = rest.split_off(..shape.iter().product()).unwrap_or_default();
                (self.state.lock())
                    .set(name, &qat_graph::Tensor::from_f32(&shape, own.to_vec()))?;
            }
            Ok(())
        })
    }

    /// Writes the part of the model that these values need, with the state's numbers.
    pub fn export(&self, path: &Path, outputs: &[String]) -> Result<()> {
        public(ErrorKind::InvalidOption, || {
            ensure_not_input(path, &self.files)?;
            let model = ort::with_parameters(&self.artifacts(&self.state.lock())?)?;
            qat_store::write_model(path, &ort::with_outputs(&model, outputs)?)
        })
    }
}

/// Replaces the label that ONNX Runtime ignores by the one that we do.
fn ignore_as_they_do(labels: &mut qat_graph::Tensor) {
    if !labels.dtype().is_float() && labels.to_i64().contains(&THEIR_IGNORED_LABEL) {
        let ours = |&label| {
            if label == THEIR_IGNORED_LABEL {
                IGNORED_LABEL
            } else {
                label
            }
        };
        let values = labels.to_i64().iter().map(ours).collect();
        *labels = qat_graph::Tensor::from_i64(labels.shape(), values);
    }
}

/// Updates the parameters of a [`Module`]'s state, as an optimizer graph's file says.
pub struct Optimizer {
    options: OptimizerOptions,
    /// It is made at the first step, when even a nominal state has its values.
    inner: Option<qat_train::optimizer::Optimizer>,
}

impl Optimizer {
    /// Reads the optimizer graph.
    pub fn new(path: &Path, module: &mut Module) -> Result<Self> {
        public(ErrorKind::InvalidArtifacts, || {
            let graph = qat_onnx::read(path)?.graph;
            let options =
                ort::read_options(Some(&graph)).with_context(|| path.display().to_string())?;
            let inner = module
                .running
                .is_some()
                .then(|| bind(&options, module))
                .transpose()?;
            Ok(Self { options, inner })
        })
    }

    /// Makes one update of the module that it was made for.
    pub fn step(&mut self, module: &mut Module, learning_rate: f32) -> Result<()> {
        public(ErrorKind::InvalidOption, || {
            let inner = match &mut self.inner {
                Some(inner) => inner,
                none => none.insert(bind(&self.options, module)?),
            };
            inner.learning_rate = learning_rate;
            inner.step()
        })
    }
}

/// Makes our optimizer for a module, and gives the state's moments the names that it takes.
fn bind(
    options: &OptimizerOptions,
    module: &mut Module,
) -> anyhow::Result<qat_train::optimizer::Optimizer> {
    let state = module.state.clone();
    let module = &module.running()?.module;
    let contents = &mut *state.lock();
    let names = &module.folder.description().parameters;
    let weights = names.iter().map(|name| contents.value(name));
    let weights = weights.collect::<anyhow::Result<Vec<_>>>()?;
    let parameters = names.iter().zip(&weights).map(|(name, weight)| Parameter {
        name,
        shape: weight.shape(),
        role: ParameterRole::Weight,
    });
    let taken = Vec::from_iter(module.parameters(false).map(|(name, _)| name));
    let graph = optimizer_graph(&Vec::from_iter(parameters), &taken, options)?;

    let needed = state_names(&graph, names);
    let mut moved = Vec::new();
    for ((name, weight), needed) in names.iter().zip(&weights).zip(&needed) {
        if let Some(old) = contents.moments.get(name).filter(|old| !old.is_empty()) {
            let stored = old.iter().map(|name| contents.value(name));
            let stored = stored.collect::<anyhow::Result<Vec<_>>>()?;
            ensure_moments_suit(name, weight, &stored, needed.len())?;
            moved.extend(
                needed
                    .iter()
                    .cloned()
                    .zip(stored.into_iter().map(Into::into)),
            );
        }
    }
    let mut live = contents.live.lock();
    for (name, needed) in names.iter().zip(needed) {
        let old = contents.moments.insert(name.clone(), needed.to_vec());
        for old in old
            .iter()
            .flatten()
            .filter(|old| old.contains(STORED_MOMENT))
        {
            live.tensors.swap_remove(old);
        }
    }
    live.tensors.extend(moved);
    drop(live);
    qat_train::optimizer::Optimizer::with_graph(module, graph)
}
