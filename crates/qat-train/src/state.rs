//! All that training changes: parameters, gradients and the optimizer's state.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};
use indexmap::IndexMap;
use qat_graph::{Tensor, ValueInfo};
use qat_runtime::Buffer;
use qat_store::run::RUN_PREFIX;
use qat_store::{Checkpoint, Header};

/// A handle on a [`State`]. A module and its optimizer work on the same one, in place.
#[derive(Clone)]
pub struct SharedState(Arc<Mutex<State>>);

/// A checkpoint whose tensors may lie on a device, with their gradients.
pub struct State {
    /// The weights, scales, zero points, running statistics and the optimizer's moments.
    pub tensors: IndexMap<String, Buffer>,
    /// The gradients so far, by the names of their parameters.
    pub gradients: HashMap<String, Buffer>,
    /// Whether the next training step overwrites the gradients, instead of adding to them.
    pub reset_pending: bool,
    /// The step, the position in the data and the user's properties.
    pub header: Header,
}

/// A state to go back to. It shares its memory with the live one until an update replaces that.
pub(crate) struct Snapshot {
    pub tensors: IndexMap<String, Buffer>,
    pub header: Header,
}

impl SharedState {
    /// Takes a checkpoint's tensors and header, without what belongs to the run that saved it.
    pub fn new(checkpoint: Checkpoint) -> Self {
        let own = checkpoint
            .tensors
            .into_iter()
            .filter(|(name, _)| !name.starts_with(RUN_PREFIX));
        Self(Arc::new(Mutex::new(State {
            tensors: own.map(|(name, tensor)| (name, tensor.into())).collect(),
            gradients: HashMap::new(),
            reset_pending: true,
            header: Header {
                run: None,
                setback: None,
                ..checkpoint.header
            },
        })))
    }

    /// Takes the state for the caller alone.
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns how many updates the optimizer has made.
    pub fn step(&self) -> u64 {
        self.lock().header.step
    }

    /// Fetches the tensors into host memory, and returns them with the header.
    pub fn to_checkpoint(&self) -> Result<Checkpoint> {
        let state = self.lock();
        let tensors = state
            .tensors
            .iter()
            .map(|(name, buffer)| Ok((name.clone(), buffer.to_host()?)));
        Ok(Checkpoint {
            tensors: tensors.collect::<Result<_>>()?,
            header: state.header.clone(),
        })
    }
}

impl State {
    pub(crate) fn snapshot(&self) -> Snapshot {
        Snapshot {
            tensors: self.tensors.clone(),
            header: self.header.clone(),
        }
    }

    pub(crate) fn restore(&mut self, snapshot: Snapshot) {
        self.tensors = snapshot.tensors;
        self.header = snapshot.header;
    }

    /// Adds or replaces these tensors.
    pub(crate) fn set_tensors(&mut self, tensors: impl IntoIterator<Item = (String, Tensor)>) {
        self.tensors.extend(
            tensors
                .into_iter()
                .map(|(name, tensor)| (name, tensor.into())),
        );
    }

    /// Returns the tensor of this name.
    pub fn tensor(&self, name: &str) -> Result<&Buffer> {
        self.tensors
            .get(name)
            .with_context(|| format!("the checkpoint has no tensor '{name}'"))
    }

    /// Checks that there is a tensor of the right type and shape for this input of a graph.
    pub(crate) fn check_holds(&self, input: &ValueInfo) -> Result<()> {
        let tensor = self.tensor(&input.name)?;
        ensure!(
            input.dtype == Some(tensor.dtype()) && input.accepts(tensor.shape()),
            "the checkpoint has '{}' as {} {:?}, where {} {} is needed",
            input.name,
            tensor.dtype(),
            tensor.shape(),
            input
                .dtype
                .map(|dtype| dtype.to_string())
                .unwrap_or_default(),
            input.show_shape()
        );
        Ok(())
    }

    /// Replaces the values of one tensor. Its shape and type stay.
    pub fn set_values(&mut self, name: &str, values: &[f32]) -> Result<()> {
        let old = self.tensor(name)?;
        let shape = old.shape();
        ensure!(
            shape.iter().product::<usize>() == values.len(),
            "'{name}' has shape {shape:?}, but {} values were given",
            values.len()
        );
        let declared = ValueInfo::fixed(name, old.dtype(), shape);
        let new = qat_data::conform(&Tensor::from_f32(shape, values.to_vec()), &declared)?;
        self.tensors[name] = new.into();
        Ok(())
    }
}
