//! Parameters, gradients and optimizer state.

use std::path::Path;

use qat_base::ErrorKind;
use qat_store::{Checkpoint, Folder};
use qat_train::state::SharedState;

use crate::batch::Tensor;
use crate::error::{Result, public};

/// All that training changes. A [`Module`](crate::Module) and its [`Optimizer`](crate::Optimizer)
/// work on it in place, and clones are handles on the same state.
///
/// ```
/// # let scratch = tempfile::tempdir()?;
/// # let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../../artifacts/mnist/model.onnx");
/// # let summary = qat::generate_artifacts(model, &scratch, &Default::default())?;
/// # let folder = scratch.path();
/// # let name = &summary.trained[0].name;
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
pub struct CheckpointState {
    pub(crate) inner: SharedState,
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
    /// Reads `checkpoint.safetensors`, `trained.safetensors` or any file that
    /// [`CheckpointState::save`] wrote.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        public(ErrorKind::InvalidArtifacts, || {
            Checkpoint::load(path.as_ref())
        })
        .map(Self::new)
    }

    /// Reads the bytes of such a file.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        public(ErrorKind::InvalidArtifacts, || {
            Checkpoint::from_bytes(bytes)
        })
        .map(Self::new)
    }

    /// Returns what [`CheckpointState::save`] would write.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        public(ErrorKind::InvalidArtifacts, || {
            self.inner.to_checkpoint()?.to_bytes()
        })
    }

    fn new(checkpoint: Checkpoint) -> Self {
        Self {
            inner: SharedState::new(checkpoint),
        }
    }

    /// Writes every tensor, the optimizer's state, the step and the properties, but no gradients.
    /// If it fails, any earlier file is still there. `qat eval` and `qat export` look for
    /// `trained.safetensors` in the artifact folder. The state of a [`Module`](crate::Module)
    /// cannot replace that folder's `checkpoint.safetensors`.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        public(ErrorKind::InvalidArtifacts, || {
            let checkpoint = self.inner.to_checkpoint()?;
            if checkpoint.header.artifacts.is_some() {
                Folder::ensure_not_generated(path.as_ref())?;
            }
            checkpoint.save(path.as_ref())
        })
    }

    /// Returns the names of all tensors: weights, scales, zero points and, once it exists, the
    /// optimizer's state. [`Module::trainable_names`](crate::Module::trainable_names) tells which
    /// of them train.
    pub fn parameter_names(&self) -> Vec<String> {
        self.inner.lock().tensors.keys().cloned().collect()
    }

    /// Returns a copy of one tensor.
    pub fn parameter(&self, name: &str) -> Result<Tensor> {
        public(ErrorKind::InvalidOption, || {
            Ok(Tensor(self.inner.lock().tensor(name)?.to_host()?))
        })
    }

    /// Replaces the values of one tensor. Its shape and type stay.
    pub fn set_parameter(&self, name: &str, values: &[f32]) -> Result<()> {
        public(ErrorKind::InvalidOption, || {
            self.inner.lock().set_values(name, values)
        })
    }

    /// Returns a copy of a parameter's gradient, summed since the last reset. `None` if it is
    /// frozen or no step has run.
    pub fn gradient(&self, name: &str) -> Result<Option<Tensor>> {
        public(ErrorKind::InvalidOption, || {
            let state = self.inner.lock();
            state.tensor(name)?;
            state
                .gradients
                .get(name)
                .map(|gradient| Ok(Tensor(gradient.to_host()?)))
                .transpose()
        })
    }

    /// Returns how many updates the optimizer has made.
    pub fn step(&self) -> u64 {
        self.inner.lock().header.step
    }

    /// Returns the names of the user's properties.
    pub fn property_names(&self) -> Vec<String> {
        self.inner
            .lock()
            .header
            .properties
            .keys()
            .cloned()
            .collect()
    }

    /// Returns one of the user's properties.
    pub fn property(&self, name: &str) -> Option<Property> {
        Some(match self.inner.lock().header.properties.get(name)? {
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
        self.inner
            .lock()
            .header
            .properties
            .insert(name.into(), stored);
    }
}
