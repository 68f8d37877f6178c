//! Running an ONNX model as it is.

#[cfg(feature = "npz")]
mod on_dataset;

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use clap::Args;
use qat_base::ErrorKind;
use qat_base::options::assignment;
use qat_data::Part;
use qat_eval::data::{NamedTensors, parts_of};
use qat_eval::joining::Joiner;
use qat_eval::micro_batch::{split, unsplit};
use qat_eval::step::download;
use qat_graph::{Facts, Tensor, ValueInfo};
use qat_passes::analysis::AnalyzedModel;
use qat_passes::normalize::Scope;
use qat_runtime::{Buffer, Session};

use crate::batch::Batch;
use crate::device::Device;
use crate::error::{Result, public};
use crate::source::ModelSource;

/// The options of [`Model::load_with`].
#[derive(Clone, Debug, Default, Args)]
#[non_exhaustive]
pub struct ModelOptions {
    /// Inputs such as switches, each with the one value that it keeps. That settles any If which
    /// depends on it.
    ///
    /// See [`LossOptions::fixed_inputs`](crate::LossOptions::fixed_inputs).
    #[arg(long = "fix-input", value_name = "NAME=VALUE", value_parser = assignment)]
    pub fixed_inputs: Vec<(String, String)>,
}

/// A model that is ready to run, with each quantizer computed as ONNX defines it.
///
/// ```
/// # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../artifacts/mnist/model.onnx");
/// let mut model = qat::Model::load(path, &qat::Device::auto()?)?;
/// let outputs = model.run(&qat::Batch::new().with("input", &[3, 784], &[0.0_f32; 3 * 784])?)?;
/// assert_eq!(outputs.get("logits").unwrap().shape(), [3, 10]);
/// # Ok::<(), qat::Error>(())
/// ```
pub struct Model {
    session: Session,
    inputs: Vec<ValueInfo>,
    /// The inputs that have become constants.
    fixed: Vec<(String, Tensor)>,
    #[cfg_attr(not(feature = "npz"), allow(dead_code))]
    files: Vec<PathBuf>,
    #[cfg_attr(not(feature = "npz"), allow(dead_code))]
    metadata: Vec<(String, String)>,
    /// The file beside which its configuration would lie.
    #[cfg_attr(not(feature = "npz"), allow(dead_code))]
    neighbour: Option<PathBuf>,
}

impl Model {
    /// Reads and prepares a model.
    pub fn load<'a>(model: impl Into<ModelSource<'a>>, device: &Device) -> Result<Self> {
        Self::load_with(model, device, &ModelOptions::default())
    }

    /// Like [`Model::load`], with values for the inputs that switch between branches.
    pub fn load_with<'a>(
        model: impl Into<ModelSource<'a>>,
        device: &Device,
        options: &ModelOptions,
    ) -> Result<Self> {
        let source = model.into();
        public(ErrorKind::InvalidModel, || {
            let (model, files) = source.read()?;
            let model = AnalyzedModel::new(
                model,
                Scope {
                    fixed_inputs: options.fixed_inputs.clone(),
                    ..Scope::default()
                },
            );
            let graph = model.inference_graph().with_context(|| source.describe())?;
            Ok(Self {
                fixed: model.scope().constants(&model.source().graph)?,
                metadata: qat_onnx::metadata(model.source())?,
                inputs: graph.inputs.clone(),
                session: Session::new(graph, &device.runtime)?,
                neighbour: source.neighbour(),
                files,
            })
        })
    }

    /// Runs the model, and returns every output by name.
    pub fn run(&mut self, inputs: &Batch) -> Result<Batch> {
        let inputs = inputs.to_tensors();
        public(ErrorKind::InvalidData, || {
            self.check_fixed(|name| Ok(inputs.get(name).cloned()))?;
            self.outputs_of(&parts_of(&inputs, &self.inputs)?)
                .map(Batch::from_tensors)
        })
    }

    /// Refuses data that has another value for a fixed input. `given` looks an input up in the
    /// data.
    fn check_fixed(
        &self,
        given: impl Fn(&str) -> anyhow::Result<Option<Tensor>>,
    ) -> anyhow::Result<()> {
        for (name, fixed) in &self.fixed {
            let Some(given) = given(name)? else { continue };
            let fixed = fixed.to_f32();
            ensure!(
                given
                    .to_f32()
                    .iter()
                    .zip(fixed.iter().cycle())
                    .all(|(given, fixed)| given == fixed),
                "the data has another '{name}' than {fixed:?}, with which the model was loaded; \
                 give it with `fix_input={name}=VALUE`"
            );
        }
        Ok(())
    }

    /// Makes the means to join this model's outputs.
    fn joiner(&self) -> Joiner {
        let batch = qat_data::batch_axis(&self.inputs);
        let axis = |info: &ValueInfo| Some((info.name.clone(), batch.as_ref()?.named_in(info)?));
        let mut joiner = Joiner::default();
        joiner.declared_axes = self
            .session
            .graph()
            .outputs
            .iter()
            .filter_map(axis)
            .collect();
        joiner
    }

    /// Runs one batch, sample by sample if the model takes no more, and keeps its outputs.
    fn run_batch(&mut self, batch: &[Part], joiner: &mut Joiner) -> anyhow::Result<()> {
        for part in split(batch, 1) {
            let inputs = part.tensors.iter().cloned().map(Buffer::from).collect();
            let outputs = self.session.run(inputs)?;
            let names = self
                .session
                .graph()
                .outputs
                .iter()
                .map(|info| info.name.clone());
            joiner.add(&part, download(names.zip(outputs))?);
        }
        Ok(())
    }

    /// Runs one batch, and returns the outputs of all its parts.
    fn outputs_of(&mut self, batch: &[Part]) -> anyhow::Result<NamedTensors> {
        let mut joiner = self.joiner();
        if unsplit(batch, 1).is_none() {
            joiner.uneven = self.uneven_outputs(&split(batch, 1)[0]);
        }
        self.run_batch(batch, &mut joiner)?;
        joiner.finish()
    }

    /// Returns the outputs whose sizes the shapes of these inputs leave open.
    fn uneven_outputs(&self, part: &Part) -> HashSet<String> {
        let mut graph = self.session.graph().clone();
        for (info, tensor) in graph.inputs.iter_mut().zip(&part.tensors) {
            *info = ValueInfo::fixed(&info.name, tensor.dtype(), tensor.shape());
        }
        // The run itself reports shapes that do not fit.
        let Ok(facts) = Facts::of(&graph) else {
            return HashSet::new();
        };
        let names = graph.outputs.into_iter().map(|info| info.name);
        names.filter(|name| facts[name].sizes().is_err()).collect()
    }
}
