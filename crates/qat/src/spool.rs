//! Data that comes batch by batch.

use std::path::{Path, PathBuf};

use qat_base::ErrorKind;
use qat_onnx::Loading;
use qat_store::Folder;

use crate::batch::Batch;
use crate::error::{Result, public};
use crate::source::{ModelSource, names_artifacts};

/// Writes batches that come one after another to disk, where they become a [`Dataset`](crate::Dataset).
///
/// A job draws samples at random and reads them several times, which a stream does not allow.
///
/// ```
/// # let scratch = tempfile::tempdir()?;
/// # let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../../artifacts/mnist/model.onnx");
/// let mut spool = qat::Spool::new(model, scratch.path().join("data"))?;
/// for label in 0..10_i64 {
///     let pixels = qat::Batch::new().with("input", &[2, 784], &[0.5_f32; 2 * 784])?;
///     spool.push(&pixels.with("labels", &[2], &[label; 2])?)?;
/// }
/// let data = qat::Dataset::open(spool.finish()?)?;
/// assert_eq!(qat::evaluate(model, &data, &qat::Device::auto()?, &Default::default())?.samples, 20);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Spool(qat_data::Spool);

impl Spool {
    /// Starts on the data for a model or an artifact folder. It creates `folder`, which must not
    /// exist.
    pub fn new(model: impl AsRef<Path>, folder: impl AsRef<Path>) -> Result<Self> {
        let path = model.as_ref();
        public(ErrorKind::InvalidModel, || {
            let graph = if names_artifacts(path) {
                Folder::open(path)?.source()?.graph
            } else {
                ModelSource::from(path).load(Loading::OnDemand)?.0.graph
            };
            let mut inputs = graph.inputs.clone();
            inputs.retain(|input| graph.constant(&input.name).is_none());
            qat_data::Spool::new(folder.as_ref(), inputs).map(Self)
        })
    }

    /// Returns the names of the model's inputs, in their order.
    pub fn input_names(&self) -> Vec<String> {
        Vec::from_iter(self.0.inputs().iter().map(|input| input.name.clone()))
    }

    /// Adds a batch, or one sample without its batch axis.
    pub fn push(&mut self, batch: &Batch) -> Result<()> {
        let arrays = Vec::from_iter(batch.to_tensors());
        public(ErrorKind::InvalidData, || self.0.push(arrays))
    }

    /// Returns how many samples have been added.
    pub fn samples(&self) -> usize {
        self.0.count()
    }

    /// Whether all samples have the same shapes. Only those that do can share a run.
    pub fn is_uniform(&self) -> bool {
        self.0.is_uniform()
    }

    /// Ends the data, and returns the path at which to open it.
    pub fn finish(self) -> Result<PathBuf> {
        public(ErrorKind::InvalidData, || self.0.finish())
    }
}
