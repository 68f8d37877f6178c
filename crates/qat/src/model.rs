//! Running an ONNX model as it is.

use std::path::{Path, PathBuf};

use anyhow::Context;
use qat_data::{Feed, Order};
use qat_graph::ValueInfo;
use qat_runtime::{Buffer, Session};

use crate::dataset::checked_batch_size;
use crate::error::public;
use crate::fixed_batch::{join_outputs, split_for};
use crate::{Batch, Dataset, Device, Result};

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
    files: Vec<PathBuf>,
}

impl Model {
    /// Reads and prepares a model.
    pub fn load<'a>(model: impl Into<ModelSource<'a>>, device: &Device) -> Result<Self> {
        let source = model.into();
        public(|| {
            let (model, files) = source.read()?;
            let graph = qat_passes::pipeline::inference_graph(&model).with_context(|| source.describe())?;
            Ok(Self { inputs: graph.inputs.clone(), session: Session::new(graph, &device.runtime)?, files })
        })
    }

    /// Returns every output by name.
    pub fn run(&mut self, inputs: &Batch) -> Result<Batch> {
        public(|| self.run_tensors(inputs.select(&self.inputs)?))
    }

    /// Runs on a dataset and writes every output to an `.npz` file. With no batch size, the arrays go in whole.
    pub fn run_to_npz(&mut self, data: &Dataset, batch_size: Option<usize>, out: impl AsRef<Path>) -> Result<Batch> {
        let outputs = public(|| {
            for input in self.files.iter().chain(data.arrays.files()) {
                qat_store::ensure_distinct(out.as_ref(), input)?;
            }
            let samples = data.arrays.select(&self.inputs)?;
            let outputs = match batch_size {
                None => self.run_tensors(samples.whole()?),
                Some(size) => self.run_in_batches(&samples, checked_batch_size(size)?),
            };
            outputs.with_context(|| format!("running on {}", data.describe()))
        })?;
        outputs.save_npz(out)?;
        Ok(outputs)
    }

    fn run_tensors(&mut self, inputs: Vec<qat_graph::Tensor>) -> anyhow::Result<Batch> {
        let run = |part: Vec<qat_graph::Tensor>| {
            let outputs = self.session.run(part.into_iter().map(Buffer::from).collect())?;
            Batch::download(self.session.graph().outputs.iter().map(|info| info.name.clone()).zip(outputs))
        };
        join_outputs(split_for(&self.inputs, inputs, 1).into_iter().map(run).collect::<anyhow::Result<_>>()?)
    }

    fn run_in_batches(&mut self, samples: &qat_data::Samples, size: usize) -> anyhow::Result<Batch> {
        let order = Order::plain(samples.count()?, size);
        let mut feed = Feed::new(samples, order, 0..order.steps_per_epoch())?;
        join_outputs(
            (0..order.steps_per_epoch())
                .map(|_| self.run_tensors(feed.next_batch()?))
                .collect::<anyhow::Result<_>>()?,
        )
    }
}
