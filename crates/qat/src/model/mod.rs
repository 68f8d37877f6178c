//! Running an ONNX model as it is.

#[cfg(feature = "npz")]
mod on_dataset;

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use qat_graph::ValueInfo;
use qat_passes::normalize::Scope;
use qat_runtime::{Buffer, Session};

use crate::error::public;
use crate::fixed_batch::{join_outputs, split_for};
use crate::{Batch, Device, Result};

/// An ONNX model, as a file or in memory. Paths, strings and byte slices convert to it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum ModelSource<'a> {
    /// A file. Its external data, if any, lies beside it.
    Path(&'a Path),
    /// A serialized model with no external data.
    Bytes(&'a [u8]),
}

macro_rules! sources {
    ($variant:ident: $($source:ty),*) => {$(
        impl<'a> From<&'a $source> for ModelSource<'a> {
            fn from(source: &'a $source) -> Self {
                Self::$variant(source.as_ref())
            }
        }
    )*};
}
sources!(Path: Path, PathBuf, str, String);
sources!(Bytes: [u8], Vec<u8>);

impl ModelSource<'_> {
    /// The model, and the files that it came from.
    pub(crate) fn read(self) -> anyhow::Result<(qat_graph::Model, Vec<PathBuf>)> {
        match self {
            Self::Path(path) => qat_onnx::read_with_files(path),
            Self::Bytes(bytes) => Ok((qat_onnx::from_bytes(bytes).with_context(|| self.describe())?, Vec::new())),
        }
    }

    pub(crate) fn describe(self) -> String {
        if let Self::Path(path) = self { path.display().to_string() } else { "the model in memory".into() }
    }
}

/// The settings of [`Model::load_with`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ModelOptions {
    /// See [`LossOptions::fixed_inputs`](crate::LossOptions::fixed_inputs).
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
    fixed: Vec<(String, qat_graph::Tensor)>,
    #[cfg_attr(not(feature = "npz"), allow(dead_code))]
    files: Vec<PathBuf>,
    #[cfg_attr(not(feature = "npz"), allow(dead_code))]
    metadata: Vec<(String, String)>,
}

impl Model {
    /// Reads and prepares a model.
    pub fn load<'a>(model: impl Into<ModelSource<'a>>, device: &Device) -> Result<Self> {
        Self::load_with(model, device, &ModelOptions::default())
    }

    /// Like [`Model::load`], with values for the inputs that switch between branches.
    pub fn load_with<'a>(model: impl Into<ModelSource<'a>>, device: &Device, options: &ModelOptions) -> Result<Self> {
        let source = model.into();
        public(|| {
            let (model, files) = source.read()?;
            let graph = qat_passes::pipeline::inference_graph(&model, &options.fixed_inputs)
                .with_context(|| source.describe())?;
            let fixed =
                Scope { fixed_inputs: options.fixed_inputs.clone(), ..Scope::default() }.constants(&model.graph)?;
            let metadata = qat_onnx::metadata(&model)?;
            let inputs = graph.inputs.clone();
            Ok(Self { inputs, session: Session::new(graph, &device.runtime)?, fixed, files, metadata })
        })
    }

    /// Returns every output by name.
    pub fn run(&mut self, inputs: &Batch) -> Result<Batch> {
        public(|| {
            self.check_fixed(|name| Ok(inputs.get(name).map(|given| given.0.clone())))?;
            self.run_tensors(inputs.select(&self.inputs)?)
        })
    }

    fn check_fixed(&self, given: impl Fn(&str) -> anyhow::Result<Option<qat_graph::Tensor>>) -> anyhow::Result<()> {
        for (name, fixed) in &self.fixed {
            let values = given(name)?.map(|given| given.to_f32().into_owned()).unwrap_or_default();
            let fixed = fixed.to_f32();
            let agrees = values.iter().zip(fixed.iter().cycle()).all(|(given, fixed)| given == fixed);
            ensure!(
                agrees,
                "the data has another '{name}' than {fixed:?}, with which the model was loaded; give it with --fix-input {name}=VALUE"
            );
        }
        Ok(())
    }

    fn run_tensors(&mut self, inputs: Vec<qat_graph::Tensor>) -> anyhow::Result<Batch> {
        let run = |part: Vec<qat_graph::Tensor>| {
            let outputs = self.session.run(part.into_iter().map(Buffer::from).collect())?;
            Batch::download(self.session.graph().outputs.iter().map(|info| info.name.clone()).zip(outputs))
        };
        join_outputs(split_for(&self.inputs, inputs, 1).into_iter().map(run).collect::<anyhow::Result<_>>()?)
    }
}
