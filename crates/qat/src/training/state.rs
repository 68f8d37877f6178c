//! Parameters, gradients and optimizer state.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, ensure};
use indexmap::IndexMap;
use qat_runtime::Buffer;
use qat_store::{Checkpoint, Folder, Header};

use crate::error::public;
use crate::{Result, Tensor};

/// Before the names of the tensors that only an unfinished run has.
pub const RUN_PREFIX: &str = "qat_run/";

/// All that training changes. A [`Module`](crate::Module) and its [`Optimizer`](crate::Optimizer) work on it in
/// place, and clones are handles on the same state.
///
/// ```
/// # let scratch = tempfile::tempdir()?;
/// # let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../../artifacts/mnist/model.onnx");
/// # let summary = qat::generate_artifacts(model, &scratch, &Default::default())?;
/// # let (folder, name) = (scratch.path(), &summary.trained[0].name);
/// let state = qat::CheckpointState::load(folder.join("checkpoint.safetensors"))?;
/// let halved: Vec<f32> = state.parameter(name)?.to_f32().iter().map(|weight| weight / 2.0).collect();
/// state.set_parameter(name, &halved)?;
/// state.set_property("best_accuracy", 0.97);
/// state.save(folder.join("halved.safetensors"))?;
///
/// let again = qat::CheckpointState::load(folder.join("halved.safetensors"))?;
/// assert_eq!(again.parameter(name)?.to_f32(), halved);
/// assert_eq!(again.property("best_accuracy"), Some(qat::Property::Float(0.97)));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct CheckpointState(Arc<Mutex<State>>);

pub(crate) struct State {
    pub tensors: IndexMap<String, Buffer>,
    pub gradients: HashMap<String, Buffer>,
    /// The next training step overwrites the gradients, instead of adding to them.
    pub reset_pending: bool,
    pub header: Header,
}

/// A state to go back to. It shares its memory with the live one until an update replaces that.
pub(crate) struct Saved {
    pub tensors: IndexMap<String, Buffer>,
    pub header: Header,
}

/// A value that the user keeps with a checkpoint.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Property {
    /// An integer.
    Int(i64),
    /// A float, which may be infinite or NaN.
    Float(f64),
    /// A text.
    Text(String),
}

macro_rules! properties {
    ($($source:ty => $variant:ident),*) => {$(
        impl From<$source> for Property {
            fn from(value: $source) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}
properties!(i64 => Int, i32 => Int, f64 => Float, f32 => Float, &str => Text, String => Text);

impl CheckpointState {
    /// Reads `checkpoint.safetensors`, `trained.safetensors` or any file that [`CheckpointState::save`] wrote.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        public(|| Checkpoint::load(path.as_ref())).map(Self::of)
    }

    /// Reads the bytes of such a file.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        public(|| Checkpoint::from_bytes(bytes)).map(Self::of)
    }

    /// What [`CheckpointState::save`] would write.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        public(|| self.snapshot()?.to_bytes())
    }

    pub(super) fn of(Checkpoint { tensors, header }: Checkpoint) -> Self {
        // What happens to the state from here on is no longer the run that saved it.
        let (header, own) = (
            Header { run: None, setback: None, ..header },
            tensors.into_iter().filter(|(name, _)| !name.starts_with(RUN_PREFIX)),
        );
        let tensors = own.map(|(name, tensor)| (name, tensor.into())).collect();
        Self(Arc::new(Mutex::new(State { tensors, gradients: HashMap::new(), reset_pending: true, header })))
    }

    /// Writes every tensor, the optimizer's state, the step and the properties, but no gradients. If it fails, any
    /// earlier file is still there. `qat eval` and `qat export` look for `trained.safetensors` in the artifact folder.
    /// The state of a [`Module`](crate::Module) cannot replace that folder's `checkpoint.safetensors`.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        public(|| {
            let checkpoint = self.snapshot()?;
            if checkpoint.header.artifacts.is_some() {
                Folder::ensure_not_generated(path.as_ref())?;
            }
            checkpoint.save(path.as_ref())
        })
    }

    /// The names of all tensors: weights, scales, zero points and, once it exists, the optimizer's state.
    /// [`Module::trainable_names`](crate::Module::trainable_names) tells which of them train.
    pub fn parameter_names(&self) -> Vec<String> {
        self.lock().tensors.keys().cloned().collect()
    }

    /// A copy of one tensor.
    pub fn parameter(&self, name: &str) -> Result<Tensor> {
        public(|| Ok(Tensor(self.lock().tensor(name)?.to_host()?)))
    }

    /// Replaces the values of one tensor. Its shape and type stay.
    pub fn set_parameter(&self, name: &str, values: &[f32]) -> Result<()> {
        public(|| self.lock().set_values(name, values))
    }

    /// A copy of a parameter's gradient, summed since the last reset. `None` if it is frozen or no step has run.
    pub fn gradient(&self, name: &str) -> Result<Option<Tensor>> {
        public(|| {
            let state = self.lock();
            state.tensor(name)?;
            state.gradients.get(name).map(|gradient| Ok(Tensor(gradient.to_host()?))).transpose()
        })
    }

    /// How many updates the optimizer has made.
    pub fn step(&self) -> u64 {
        self.lock().header.step
    }

    /// The names of the user's properties.
    pub fn property_names(&self) -> Vec<String> {
        self.lock().header.properties.keys().cloned().collect()
    }

    /// One of the user's properties.
    pub fn property(&self, name: &str) -> Option<Property> {
        Some(match self.lock().header.properties.get(name)? {
            qat_store::Property::Int(value) => Property::Int(*value),
            qat_store::Property::Float(text) => Property::Float(text.parse().ok()?),
            qat_store::Property::Text(text) => Property::Text(text.clone()),
        })
    }

    /// Adds or replaces a property.
    pub fn set_property(&self, name: &str, value: impl Into<Property>) {
        let stored = match value.into() {
            Property::Int(value) => qat_store::Property::Int(value),
            Property::Float(value) => qat_store::Property::Float(format!("{value:?}")),
            Property::Text(text) => qat_store::Property::Text(text),
        };
        self.lock().header.properties.insert(name.into(), stored);
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn snapshot(&self) -> anyhow::Result<Checkpoint> {
        let state = self.lock();
        let tensors = state.tensors.iter().map(|(name, buffer)| Ok((name.clone(), buffer.to_host()?)));
        Ok(Checkpoint { tensors: tensors.collect::<anyhow::Result<_>>()?, header: state.header.clone() })
    }
}

impl State {
    pub fn saved(&self) -> Saved {
        Saved { tensors: self.tensors.clone(), header: self.header.clone() }
    }

    pub fn restore(&mut self, saved: Saved) {
        Saved { tensors: self.tensors, header: self.header } = saved;
    }

    pub fn note_position(&mut self, epoch: u64, samples_into_epoch: usize) {
        (self.header.epoch, self.header.samples_into_epoch) = (epoch, samples_into_epoch as u64);
    }

    pub fn tensor(&self, name: &str) -> anyhow::Result<&Buffer> {
        self.tensors.get(name).with_context(|| format!("the checkpoint has no tensor '{name}'"))
    }

    /// Checks that there is a tensor for this input of a graph.
    pub fn check_holds(&self, input: &qat_graph::ValueInfo) -> anyhow::Result<()> {
        let (name, tensor) = (&input.name, self.tensor(&input.name)?);
        let (dtype, shape) = (tensor.dtype(), tensor.shape());
        let needed = input.dtype.map(|dtype| dtype.to_string()).unwrap_or_default();
        ensure!(
            input.dtype == Some(dtype) && input.accepts(shape),
            "the checkpoint has '{name}' as {dtype} {shape:?}, where {needed} {} is needed",
            input.show_shape()
        );
        Ok(())
    }

    pub fn set_values(&mut self, name: &str, values: &[f32]) -> anyhow::Result<()> {
        let old = self.tensor(name)?;
        let (shape, given) = (old.shape(), values.len());
        ensure!(
            shape.iter().product::<usize>() == given,
            "'{name}' has shape {shape:?}, but {given} values were given"
        );
        let declared = qat_graph::ValueInfo::fixed(name, old.dtype(), shape);
        let new = qat_data::conform(&qat_graph::Tensor::from_f32(shape, values.to_vec()), &declared)?;
        self.tensors[name] = new.into();
        Ok(())
    }
}
