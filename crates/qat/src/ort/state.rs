//! The state behind one of ONNX Runtime's checkpoints.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, ensure};
use indexmap::IndexMap;
use qat_base::ErrorKind;
use qat_graph::{Names, ValueInfo};
use qat_passes::pipeline::Artifacts;
use qat_store::ort::OrtCheckpoint;
use qat_store::{Checkpoint, Header};
use qat_train::state::SharedState;

use super::stored_moments;
use crate::error::{Result, public};
use crate::{CheckpointState, Tensor};

/// What marks the name of a moment that was loaded, and that no optimizer has taken yet.
pub(super) const STORED_MOMENT: &str = " stored moment";

/// Parameters, gradients, moments and properties. Clones are handles on the same state.
#[derive(Clone)]
pub struct State(Arc<Mutex<Contents>>);

/// What a [`State`] holds.
pub(super) struct Contents {
    /// The parameters and moments, beside all else that our graphs take.
    pub live: SharedState,
    /// Each parameter's name, and whether it trains.
    pub parameters: IndexMap<String, bool>,
    /// The parameters that have no values yet, as the checkpoint was nominal.
    pub missing: HashSet<String>,
    /// The names of each parameter's moments in `live`.
    pub moments: BTreeMap<String, Vec<String>>,
    /// The parameters that `live` has in another form, such as zero points.
    originals: HashMap<String, qat_graph::Tensor>,
    /// The frozen parameters from which graphs or other tensors were derived.
    built_in: HashSet<String>,
    /// Counts the changes after which a module must generate its graphs again.
    pub revision: u64,
}

impl State {
    pub(super) fn new(checkpoint: OrtCheckpoint) -> Self {
        let trainable = checkpoint.trainable.iter().map(|own| (own.0.clone(), true));
        let frozen = checkpoint.frozen.iter().map(|own| (own.0.clone(), false));
        let parameters = IndexMap::from_iter(trainable.chain(frozen));
        let mut tensors = IndexMap::from_iter(checkpoint.trainable);
        tensors.extend(checkpoint.frozen);
        let mut names = Names::default();
        let mut moments = BTreeMap::<_, Vec<_>>::new();
        for (parameter, stored) in checkpoint.moments {
            for tensor in stored {
                let name = names.fresh(&format!("{parameter}{STORED_MOMENT}"));
                tensors.insert(name.clone(), tensor);
                moments.entry(parameter.clone()).or_default().push(name);
            }
        }
        let header = Header {
            step: checkpoint.step,
            properties: checkpoint.properties,
            ..Header::default()
        };
        let missing = parameters.keys().filter(|_| checkpoint.is_nominal);
        Self(Arc::new(Mutex::new(Contents {
            live: SharedState::new(Checkpoint { tensors, header }),
            missing: missing.cloned().collect(),
            parameters,
            moments,
            originals: HashMap::new(),
            built_in: HashSet::new(),
            revision: 0,
        })))
    }

    /// Makes a state of trainable and frozen parameters.
    pub fn of_parameters(trainable: Vec<(String, Tensor)>, frozen: Vec<(String, Tensor)>) -> Self {
        let inner = |tensors: Vec<(String, Tensor)>| {
            Vec::from_iter(tensors.into_iter().map(|(name, tensor)| (name, tensor.0)))
        };
        Self::new(OrtCheckpoint {
            trainable: inner(trainable),
            frozen: inner(frozen),
            ..OrtCheckpoint::default()
        })
    }

    /// Reads a checkpoint.
    pub fn load(path: &Path) -> Result<Self> {
        public(ErrorKind::InvalidArtifacts, || OrtCheckpoint::load(path)).map(Self::new)
    }

    /// Writes a checkpoint, perhaps without the optimizer's state or without any values. If it fails,
    /// any earlier file is still there.
    pub fn save(&self, path: &Path, with_optimizer: bool, is_nominal: bool) -> Result<()> {
        public(ErrorKind::InvalidArtifacts, || {
            let checkpoint = self.lock().to_checkpoint(with_optimizer)?;
            if is_nominal || !self.lock().missing.is_empty() {
                let mut nominal = checkpoint.to_nominal();
                nominal.properties = checkpoint.properties;
                nominal.save(path)
            } else {
                checkpoint.save(path)
            }
        })
    }

    /// Returns each parameter's name, and whether it trains.
    pub fn parameters(&self) -> Vec<(String, bool)> {
        self.lock().parameters.clone().into_iter().collect()
    }

    /// Returns a copy of a parameter.
    pub fn parameter(&self, name: &str) -> Result<Tensor> {
        public(ErrorKind::InvalidArtifacts, || {
            let contents = self.lock();
            contents.ensure_has_value(name)?;
            contents.value(name).map(Tensor)
        })
    }

    /// Replaces the values of a parameter. Its shape and type stay.
    pub fn set_parameter(&self, name: &str, tensor: &Tensor) -> Result<()> {
        public(ErrorKind::InvalidData, || self.lock().set(name, &tensor.0))
    }

    /// Returns a trainable parameter's gradient, summed since the last reset.
    pub fn gradient(&self, name: &str) -> Result<Tensor> {
        if let Some(gradient) = self.shared().gradient(name)? {
            return Ok(gradient);
        }
        let Tensor(value) = self.parameter(name)?;
        Ok(Tensor(qat_graph::Tensor::zeros(
            value.dtype(),
            value.shape(),
        )))
    }

    /// Replaces a trainable parameter's gradient.
    pub fn set_gradient(&self, name: &str, gradient: &Tensor) -> Result<()> {
        public(ErrorKind::InvalidData, || {
            let contents = self.lock();
            let gradient = contents.conformed(name, &gradient.0)?;
            (contents.live.lock().gradients).insert(name.into(), gradient.into());
            Ok(())
        })
    }

    /// Returns the same state as the library's own API has it, for its step and properties.
    pub fn shared(&self) -> CheckpointState {
        CheckpointState {
            inner: self.lock().live.clone(),
        }
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Contents> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Contents {
    /// Returns the values of a parameter or a moment.
    pub fn value(&self, name: &str) -> anyhow::Result<qat_graph::Tensor> {
        match self.originals.get(name) {
            Some(tensor) => Ok(tensor.clone()),
            None => self.live.lock().tensor(name)?.to_host(),
        }
    }

    pub fn ensure_has_value(&self, name: &str) -> anyhow::Result<()> {
        ensure!(
            !self.missing.contains(name),
            "the checkpoint is nominal, and has no values for '{name}' yet; give all with \
             copy_buffer_to_parameters(buffer, False)"
        );
        Ok(())
    }

    /// Returns a tensor in the type of a parameter, whose shape it must have.
    fn conformed(
        &self,
        name: &str,
        tensor: &qat_graph::Tensor,
    ) -> anyhow::Result<qat_graph::Tensor> {
        let old = self.value(name)?;
        ensure!(
            old.shape() == tensor.shape() || self.missing.contains(name),
            "'{name}' has the shape {:?}, but the array has {:?}",
            old.shape(),
            tensor.shape()
        );
        qat_data::conform(tensor, &ValueInfo::fixed(name, old.dtype(), tensor.shape()))
    }

    pub fn set(&mut self, name: &str, tensor: &qat_graph::Tensor) -> anyhow::Result<()> {
        (self.parameters.get(name)).with_context(|| format!("there is no parameter '{name}'"))?;
        let new = self.conformed(name, tensor)?;
        if self.built_in.contains(name) {
            if new == self.value(name)? {
                return Ok(());
            }
            self.revision += 1;
        }
        self.originals.remove(name);
        self.missing.remove(name);
        self.live.lock().tensors.insert(name.into(), new.into());
        Ok(())
    }

    /// Adds all that these artifacts take beside the parameters, from which they were generated.
    pub fn add_tensors_of(&mut self, artifacts: &Artifacts) -> anyhow::Result<()> {
        let quantizers = artifacts.description.quantizers.iter();
        (self.built_in).extend(
            quantizers
                .flat_map(|own| [&own.scale, &own.zero_point])
                .cloned(),
        );
        let constants =
            (self.parameters.keys()).filter(|name| !artifacts.checkpoint.contains_key(*name));
        self.built_in.extend(constants.cloned());
        let live = &mut *self.live.lock();
        live.header.artifacts = None;
        for (name, tensor) in &artifacts.checkpoint {
            let old = live.tensors.insert(name.clone(), tensor.clone().into());
            let old = old.map(|old| old.to_host()).transpose()?;
            if let Some(old) = old.filter(|old| old != tensor) {
                self.revision += 1;
                if self.parameters.contains_key(name) {
                    self.built_in.insert(name.clone());
                    self.originals.entry(name.clone()).or_insert(old);
                }
            }
        }
        Ok(())
    }

    fn to_checkpoint(&self, with_optimizer: bool) -> anyhow::Result<OrtCheckpoint> {
        let header = self.live.lock().header.clone();
        let mut checkpoint = OrtCheckpoint {
            step: header.step,
            properties: header.properties,
            ..OrtCheckpoint::default()
        };
        for (name, &trains) in &self.parameters {
            let value = self.value(name)?;
            if with_optimizer && let Some(names) = self.moments.get(name) {
                let moments = names.iter().map(|name| self.value(name));
                let moments = stored_moments(&value, moments.collect::<anyhow::Result<_>>()?);
                checkpoint.moments.insert(name.clone(), moments);
            }
            let list = if trains {
                &mut checkpoint.trainable
            } else {
                &mut checkpoint.frozen
            };
            list.push((name.clone(), value));
        }
        Ok(checkpoint)
    }
}
