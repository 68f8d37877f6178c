//! Data, cut into batches.

use std::fmt;
use std::path::Path;

use anyhow::{Context, ensure};
use qat_data::{Feed, ModelConfig, Order};
use qat_graph::{DType, ValueInfo};

use crate::data_checks::check_class_count;
use crate::error::public;
use crate::{Batch, DataOptions, Module, Result, model_config};

/// Samples for training or evaluation: arrays whose first axis counts the samples.
///
/// It comes from a file, or from a [`Batch`] that holds all samples. Clones share the data.
#[derive(Clone)]
pub struct Dataset {
    pub(crate) arrays: qat_data::Dataset,
}

impl Dataset {
    /// Reads an `.npz` or `.safetensors` file or a folder of `.npy` files, with arrays named after the model's inputs
    /// and `labels` or `target`; an IDX image file, with its labels beside it; a folder of images, with a subfolder for
    /// each class or none; or a `.csv`, `.tsv`, `.jsonl` or `.txt` file. Large uncompressed arrays and images are read as
    /// they are needed.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(path, &DataOptions::default())
    }

    /// Like [`Dataset::open`], with settings for images, tables and text.
    pub fn open_with(path: impl AsRef<Path>, options: &DataOptions) -> Result<Self> {
        public(|| Ok(Self { arrays: qat_data::Dataset::open_with(path.as_ref(), options)? }))
    }

    /// Like [`Dataset::open_with`], for a model file or an artifact folder. What the options leave open comes from that:
    /// from the way its training data was read, and from the `config.json`, `preprocessor_config.json` and
    /// `tokenizer_config.json` that came with the model. A new `pixel_range` or `tokenizer` in the options starts afresh.
    ///
    /// [`finetune`](crate::finetune), [`quantize`](crate::quantize), [`evaluate`](crate::evaluate) and a
    /// [`Trainer`](crate::Trainer) read data again in this way if it was opened without a model.
    pub fn open_for(model: impl AsRef<Path>, path: impl AsRef<Path>, options: &DataOptions) -> Result<Self> {
        public(|| {
            let config = options.use_model_config.then(|| model_config::of_path(model.as_ref())).transpose()?;
            let arrays = match config.flatten() {
                Some(config) => qat_data::Dataset::open_for(path.as_ref(), options, &config),
                None => qat_data::Dataset::open_with(path.as_ref(), options),
            };
            Ok(Self { arrays: arrays? })
        })
    }

    /// Reads a file with the name of one class on each line, for [`DataOptions::classes`].
    pub fn read_class_names(path: impl AsRef<Path>) -> Result<Vec<String>> {
        public(|| qat_data::read_class_names(path.as_ref()))
    }

    /// Returns the data as it is read for a model with this configuration.
    pub(crate) fn for_model(&self, config: impl FnOnce() -> anyhow::Result<ModelConfig>) -> anyhow::Result<Self> {
        Ok(Self { arrays: self.arrays.for_model(config)? })
    }

    /// Returns the data with the class numbers and the column order of the training data.
    pub(crate) fn matched_to(&self, training: &Self) -> anyhow::Result<Self> {
        Ok(Self { arrays: self.arrays.matched_to(&training.arrays)? })
    }

    /// `observe` hears, once each, of what is decided when the data meets a model, such as the layout of images.
    #[must_use]
    pub fn with_observer(self, observe: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self { arrays: self.arrays.with_observer(Box::new(observe)) }
    }

    /// Opens other data, such as that for scoring, with the settings, the class numbers and the column order of this.
    pub fn open_alike(&self, path: impl AsRef<Path>) -> Result<Self> {
        public(|| Ok(Self { arrays: self.arrays.open_alike(path.as_ref())? }))
    }

    /// What was decided in reading it, such as the order of the classes.
    pub fn notices(&self) -> &[String] {
        self.arrays.notices()
    }

    /// One pass over the data, in batches for `module`. The last may be short. With a seed, the order is shuffled,
    /// and images are flipped and cropped at random if the options ask for that.
    ///
    /// ```
    /// # let (scratch, mnist) = (tempfile::tempdir()?, concat!(env!("CARGO_MANIFEST_DIR"), "/../../artifacts/mnist"));
    /// # qat::generate_artifacts(&format!("{mnist}/model.onnx"), &scratch, &Default::default())?;
    /// # let state = qat::CheckpointState::load(scratch.path().join("checkpoint.safetensors"))?;
    /// # let mut module = qat::Module::new(&scratch, &state)?;
    /// let digits = qat::Dataset::open(format!("{mnist}/t10k-images-idx3-ubyte.gz"))?;
    /// let mut samples = 0;
    /// for batch in digits.batches(&module, 300, Some(0))? {
    ///     samples += module.eval_step(&batch?)?.loss_terms;
    /// }
    /// assert_eq!(samples, 2000);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn batches(
        &self,
        module: &Module,
        batch_size: usize,
        shuffle_seed: Option<u64>,
    ) -> Result<impl ExactSizeIterator<Item = Result<Batch>> + use<>> {
        public(|| {
            let objective = module.objective();
            let data = objective.adapted(&self.for_model(|| model_config::of_folder(&module.folder))?).arrays;
            let mut inputs = module.data_inputs().to_vec();
            if let (Some(classes), [head]) = (data.classes(), objective.heads)
                && !objective.predicts_next_token()
            {
                check_class_count(classes, head.class_count).with_context(|| self.describe())?;
            }
            let any_shape = |name: &str, dtype| ValueInfo { shape: None, ..ValueInfo::new(name, dtype, []) };
            if let Some(name) = data.answers(&inputs, "").filter(|_| module.is_external()) {
                inputs.push(any_shape(name, if name == "labels" { DType::Int64 } else { DType::Float32 }));
            }
            let mut samples = data.select(&inputs)?;
            let mut names = Vec::from_iter(inputs.into_iter().map(|input| input.name));
            if !names.iter().any(|name| name == qat_data::SAMPLE_WEIGHT)
                && let Some(weights) = data.sample_weights(&samples)?
            {
                samples = samples.with_weights(weights);
                names.push(qat_data::SAMPLE_WEIGHT.into());
            }
            let plain = Order::plain(samples.count()?, checked_batch_size(batch_size)?);
            let is_random = shuffle_seed.is_some();
            let order = Order { seed: shuffle_seed.unwrap_or(0), shuffles: is_random, augments: is_random, ..plain };
            let mut feed = Feed::new(&samples, order, 0..order.steps_per_epoch())?;
            let next = move |_| public(|| Ok(Batch::from_arrays(names.iter().cloned().zip(feed.next_batch()?))));
            Ok((0..order.steps_per_epoch() as usize).map(next))
        })
    }

    /// All of it as one batch, again and again, and the size of that batch.
    pub(crate) fn repeated(&self, inputs: &[ValueInfo]) -> anyhow::Result<(Feed, usize)> {
        let samples = self.arrays.select(inputs)?;
        let count = samples.count()?;
        Ok((Feed::new(&samples, Order::plain(count, count), 0..u64::MAX)?, count))
    }

    /// At most so many samples for a graph with these inputs, in whole batches if it is tied to a batch size.
    pub(crate) fn sample(&self, inputs: &[ValueInfo], most: usize) -> anyhow::Result<Self> {
        let count = self.arrays.select(inputs)?.count()?;
        let unit = qat_data::fixed_batch_size(inputs).unwrap_or(1).max(1);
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

pub(crate) fn checked_batch_size(size: usize) -> anyhow::Result<usize> {
    ensure!(size > 0, "the batch size is 0, but must be at least 1");
    Ok(size)
}
