//! Data in memory, cut into batches.

use std::fmt;
use std::path::Path;

use anyhow::ensure;

use crate::error::public;
use crate::{Batch, Module, Result};

/// Samples for training or evaluation: arrays whose first axis counts the samples.
///
/// It comes from a file, or from a [`Batch`] that holds all samples. Clones share the data.
#[derive(Clone)]
pub struct Dataset {
    pub(crate) arrays: qat_data::Dataset,
}

impl Dataset {
    /// Reads an `.npz` file, with arrays named after the model's inputs and `labels` or `target`; or an IDX image
    /// file, gzipped or not, with its labels beside it. IDX bytes are scaled to 0..1 and shaped as the model's input.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        public(|| Ok(Self { arrays: qat_data::Dataset::open(path.as_ref())? }))
    }

    /// One pass over the data, in batches for `module`. The last may be short. With a seed, the order is shuffled.
    ///
    /// ```
    /// # let (scratch, mnist) = (tempfile::tempdir()?, concat!(env!("CARGO_MANIFEST_DIR"), "/../../artifacts/mnist"));
    /// # qat::generate_artifacts(&format!("{mnist}/model.onnx"), &scratch, &Default::default())?;
    /// # let state = qat::CheckpointState::load(scratch.path().join("checkpoint.safetensors"))?;
    /// # let mut module = qat::Module::new(&scratch, &state)?;
    /// let digits = qat::Dataset::open(format!("{mnist}/t10k-images-idx3-ubyte.gz"))?;
    /// let mut samples = 0;
    /// for batch in digits.batches(&module, 300, Some(0))? {
    ///     samples += module.eval_step(&batch)?.loss_terms;
    /// }
    /// assert_eq!(samples, 2000);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn batches(
        &self,
        module: &Module,
        batch_size: usize,
        shuffle_seed: Option<u64>,
    ) -> Result<impl ExactSizeIterator<Item = Batch> + use<>> {
        public(|| {
            let (samples, names) = (self.arrays.select(module.data_inputs())?, module.input_names());
            let rows = epoch_order(samples.count()?, shuffle_seed, 0);
            let batches: Vec<Vec<usize>> =
                rows.chunks(checked_batch_size(batch_size)?).map(<[usize]>::to_vec).collect();
            Ok(batches.into_iter().map(move |rows| Batch::from_arrays(names.iter().cloned().zip(samples.batch(&rows)))))
        })
    }

    /// At most so many samples for a graph with these inputs, in whole batches if it is tied to a batch size.
    pub(crate) fn sample(&self, inputs: &[qat_graph::ValueInfo], most: usize) -> anyhow::Result<Self> {
        let (count, unit) =
            (self.arrays.select(inputs)?.count()?, qat_data::fixed_batch_size(inputs).unwrap_or(1).max(1));
        Ok(Self { arrays: self.arrays.sample(count, (most.min(count) / unit).max(1) * unit) })
    }

    /// How messages name the data.
    pub(crate) fn describe(&self) -> String {
        self.arrays.files().first().map_or("the data".into(), |path| path.display().to_string())
    }
}

impl fmt::Debug for Dataset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Dataset({})", self.describe())
    }
}

impl From<Batch> for Dataset {
    fn from(samples: Batch) -> Self {
        Self { arrays: qat_data::Dataset::from_arrays(samples.arrays()) }
    }
}

pub(crate) fn epoch_order(count: usize, shuffle_seed: Option<u64>, epoch: u64) -> Vec<usize> {
    shuffle_seed.map_or_else(|| (0..count).collect(), |seed| qat_data::shuffled(count, seed, epoch))
}

pub(crate) fn checked_batch_size(size: usize) -> anyhow::Result<usize> {
    ensure!(size > 0, "the batch size is 0, but must be at least 1");
    Ok(size)
}
