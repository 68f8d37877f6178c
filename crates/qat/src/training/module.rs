//! The training and eval graphs, bound to a state.

use std::path::Path;

use anyhow::ensure;
use qat_base::{ErrorKind, Silent};
use qat_eval::scoring::{Evaluation, Scoring};
use qat_eval::step::StepResult;
use qat_ranks::Group;
use qat_store::Folder;

use super::state::CheckpointState;
use crate::batch::Batch;
use crate::dataset::Dataset;
use crate::device::Device;
use crate::error::{Result, public};
use crate::export::{ExportOptions, exported, write_export};
use crate::output::model_bytes;

/// What one step returns.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StepOutput {
    /// The mean loss of the batch.
    pub loss: f32,
    /// How many terms that mean is over.
    pub loss_terms: u64,
    /// The [extra outputs](crate::GenerateOptions::extra_outputs) and, after an eval step, the
    /// model's own.
    pub outputs: Batch,
}

impl StepOutput {
    fn new(
        StepResult {
            loss,
            loss_terms,
            outputs,
        }: StepResult,
    ) -> Self {
        Self {
            loss,
            loss_terms,
            outputs: Batch::from_tensors(outputs),
        }
    }
}

/// Runs the training and eval graphs of an artifact folder on a [`CheckpointState`].
///
/// Gradients add up over training steps until [`Module::lazy_reset_grad`], so several batches can
/// make one update:
///
/// ```
/// # let scratch = tempfile::tempdir()?;
/// # let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../../artifacts/mnist/model.onnx");
/// # qat::generate_artifacts(model, &scratch, &Default::default())?;
/// # let state = qat::CheckpointState::load(scratch.path().join("checkpoint.safetensors"))?;
/// # let batch = qat::Batch::new().with("input", &[1, 784], &[0.1_f32; 784])?;
/// # let batch = batch.with("labels", &[1], &[4])?;
/// let mut module = qat::Module::new(&scratch, &state)?;
/// let name = module.trainable_names().remove(0);
/// module.train_step(&batch)?;
/// let once = state.gradient(&name)?.unwrap().to_f32();
/// module.train_step(&batch)?;
/// let doubled: Vec<f32> = once.iter().map(|gradient| 2.0 * gradient).collect();
/// assert_eq!(state.gradient(&name)?.unwrap().to_f32(), doubled);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Module {
    pub(crate) inner: qat_train::module::Module,
}

impl Module {
    /// Opens an artifact folder on the default device. A state that was trained with other
    /// artifacts is refused.
    pub fn new(artifacts: impl AsRef<Path>, state: &CheckpointState) -> Result<Self> {
        Self::on_device(artifacts, state, &Device::auto()?)
    }

    /// Like [`Module::new`], on a device of your choice.
    pub fn on_device(
        artifacts: impl AsRef<Path>,
        state: &CheckpointState,
        device: &Device,
    ) -> Result<Self> {
        Self::open(Folder::open(artifacts.as_ref()), state, device)
    }

    /// Like [`Module::on_device`], for artifacts that are not on disk. Each file that `qat-gen`
    /// wrote comes with its name.
    pub fn from_bytes(
        files: &[(&str, &[u8])],
        state: &CheckpointState,
        device: &Device,
    ) -> Result<Self> {
        Self::open(Folder::from_bytes(files), state, device)
    }

    fn open(
        folder: anyhow::Result<Folder>,
        state: &CheckpointState,
        device: &Device,
    ) -> Result<Self> {
        public(ErrorKind::InvalidArtifacts, || {
            Ok(Self {
                inner: qat_train::module::Module::open(folder?, &state.inner, &device.runtime)?,
            })
        })
    }

    /// Runs forward and backward, and adds the gradients to those in the state. A loss that is not
    /// finite is an error, and adds nothing.
    pub fn train_step(&mut self, batch: &Batch) -> Result<StepOutput> {
        public(ErrorKind::InvalidData, || {
            self.inner.train_step(&batch.to_tensors())
        })
        .map(StepOutput::new)
    }

    /// Runs forward only.
    pub fn eval_step(&mut self, batch: &Batch) -> Result<StepOutput> {
        public(ErrorKind::InvalidData, || {
            self.inner.eval_step(&batch.to_tensors())
        })
        .map(StepOutput::new)
    }

    /// For artifacts with [`Loss::External`](crate::Loss::External): runs the model, and returns
    /// its outputs.
    pub fn forward(&mut self, inputs: &Batch) -> Result<Batch> {
        public(ErrorKind::InvalidData, || {
            self.inner.forward(&inputs.to_tensors())
        })
        .map(Batch::from_tensors)
    }

    /// Takes the gradient of your loss for the outputs of the last [`Module::forward`], and adds
    /// the parameters' gradients to those in the state.
    ///
    /// Each gradient stands under its output's name. An output that is left out has the gradient 0.
    /// It runs the model again, so the parameters must not have changed in between.
    pub fn backward(&mut self, gradients: &Batch) -> Result<()> {
        public(ErrorKind::InvalidData, || {
            self.inner.backward(&gradients.to_tensors())
        })
    }

    /// Makes the next training step overwrite the gradients. They stay readable until then.
    pub fn lazy_reset_grad(&mut self) {
        self.inner.lazy_reset_grad();
    }

    /// Returns the loss over a whole dataset, and the metric that suits it.
    pub fn evaluate(&mut self, data: &Dataset, batch_size: usize) -> Result<Evaluation> {
        let scoring = Scoring {
            batch_size,
            metric: None,
            ranks: Group::alone(),
            monitor: &Silent,
        };
        public(ErrorKind::InvalidData, || {
            self.inner.score(&data.inner, scoring)
        })
    }

    /// Returns what a [`Batch`] must hold: the model's inputs, then `labels` or `target`.
    pub fn input_names(&self) -> Vec<String> {
        self.inner
            .data_inputs()
            .iter()
            .map(|info| info.name.clone())
            .collect()
    }

    /// Returns what [`StepOutput::outputs`] holds after an eval step.
    pub fn output_names(&self) -> Vec<String> {
        self.inner
            .output_names()
            .into_iter()
            .map(str::to_owned)
            .collect()
    }

    /// Returns the names of the parameters that train, learned scales included.
    pub fn trainable_names(&self) -> Vec<String> {
        self.inner
            .parameters(true)
            .map(|(name, _)| name.to_owned())
            .collect()
    }

    /// Returns the length of [`Module::contiguous_parameters`].
    pub fn parameters_size(&self, trainable_only: bool) -> usize {
        self.inner
            .parameters(trainable_only)
            .map(|(_, size)| size)
            .sum()
    }

    /// Returns the trainable parameters, or all float tensors that the graphs take, one after the
    /// other in the order of the training graph's inputs.
    pub fn contiguous_parameters(&self, trainable_only: bool) -> Result<Vec<f32>> {
        public(ErrorKind::Device, || {
            let mut flat = Vec::with_capacity(self.parameters_size(trainable_only));
            let state = self.inner.state.lock();
            for (name, _) in self.inner.parameters(trainable_only) {
                flat.extend_from_slice(&state.tensor(name)?.to_host()?.to_f32());
            }
            Ok(flat)
        })
    }

    /// Sets the parameters from a buffer in the order of [`Module::contiguous_parameters`].
    pub fn copy_buffer_to_parameters(
        &mut self,
        mut buffer: &[f32],
        trainable_only: bool,
    ) -> Result<()> {
        public(ErrorKind::InvalidOption, || {
            let needed = self.parameters_size(trainable_only);
            ensure!(
                buffer.len() == needed,
                "the buffer has {} values, but the parameters have {needed}",
                buffer.len()
            );
            let mut state = self.inner.state.lock();
            for (name, size) in self.inner.parameters(trainable_only) {
                state.set_values(name, buffer.split_off(..size).unwrap_or_default())?;
            }
            Ok(())
        })
    }

    /// Writes the source model with the state's numbers. Its operators, names, opset and types stay
    /// as they were.
    pub fn export_model_for_inferencing(
        &self,
        path: impl AsRef<Path>,
        options: &ExportOptions,
    ) -> Result<()> {
        public(ErrorKind::InvalidArtifacts, || {
            write_export(
                &self.inner.folder,
                &self.inner.state.to_checkpoint()?,
                path.as_ref(),
                options,
            )
        })
    }

    /// Returns the same model as a file would hold it.
    pub fn export_to_bytes(&self, options: &ExportOptions) -> Result<Vec<u8>> {
        public(ErrorKind::InvalidArtifacts, || {
            model_bytes(&exported(
                &self.inner.folder,
                &self.inner.state.to_checkpoint()?,
                options,
            )?)
        })
    }
}
