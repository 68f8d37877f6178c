//! Samples for training or evaluation, from a file or from memory.

use std::fmt;
use std::path::Path;

use qat_base::ErrorKind;
use qat_data::DataOptions;
use qat_eval::data::describe;

use crate::batch::Batch;
use crate::error::{Result, public};
use crate::metric_function::MetricFunction;
use crate::model_config;

/// Samples for training or evaluation: arrays whose first axis counts the samples.
///
/// It comes from a file, or from a [`Batch`] that holds all samples. Clones share the data.
#[derive(Clone)]
pub struct Dataset {
    pub(crate) inner: qat_data::Dataset,
}

impl Dataset {
    /// Reads an `.npz` or `.safetensors` file or a folder of `.npy` files, with arrays named after
    /// the model's inputs and `labels` or `target`; an IDX image file, with its labels beside it; a
    /// folder of images, with a subfolder for each class or none; or a `.csv`, `.tsv`, `.jsonl` or
    /// `.txt` file. Large uncompressed arrays and images are read as they are needed.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(path, &DataOptions::default())
    }

    /// Like [`Dataset::open`], with settings for images, tables and text.
    pub fn open_with(path: impl AsRef<Path>, options: &DataOptions) -> Result<Self> {
        public(ErrorKind::InvalidData, || {
            Ok(Self {
                inner: qat_data::Dataset::open_with(path.as_ref(), options)?,
            })
        })
    }

    /// Like [`Dataset::open_with`], for a model file or an artifact folder. What the options leave
    /// open comes from that: from the way its training data was read, and from the `config.json`,
    /// `preprocessor_config.json` and `tokenizer_config.json` that came with the model. A new
    /// `pixel_range` or `tokenizer` in the options starts afresh.
    ///
    /// [`finetune`](crate::finetune), [`quantize`](crate::quantize), [`evaluate`](crate::evaluate)
    /// and a [`Trainer`](crate::Trainer) read data again in this way if it was opened without a
    /// model.
    pub fn open_for(
        model: impl AsRef<Path>,
        path: impl AsRef<Path>,
        options: &DataOptions,
    ) -> Result<Self> {
        public(ErrorKind::InvalidData, || {
            let config = if options.use_model_config {
                model_config::of_path(model.as_ref())?
            } else {
                None
            };
            let inner = match config {
                Some(config) => qat_data::Dataset::open_for(path.as_ref(), options, &config)?,
                None => qat_data::Dataset::open_with(path.as_ref(), options)?,
            };
            Ok(Self { inner })
        })
    }

    /// Returns no data at all. With it, [`quantize`](crate::quantize) can round weights, but cannot
    /// calibrate activations, make up for the weights' errors or score its result.
    pub fn none() -> Self {
        Self {
            inner: qat_data::Dataset::absent(),
        }
    }

    /// Reads a file with the name of one class on each line, for [`DataOptions::classes`].
    pub fn read_class_names(path: impl AsRef<Path>) -> Result<Vec<String>> {
        public(ErrorKind::InvalidData, || {
            qat_data::read_class_names(path.as_ref())
        })
    }

    /// Sets a callback that hears, once each, of what is decided when the data meets a model, such
    /// as the layout of images.
    #[must_use]
    pub fn with_observer(self, observe: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self {
            inner: self.inner.with_observer(Box::new(observe)),
        }
    }

    /// Sets the function by which [`Metric::Custom`](crate::Metric::Custom) scores a model on this
    /// data, on any part of it that is held back, and on data that is [opened alike](Self::open_alike).
    #[must_use]
    pub fn with_metric(self, metric: MetricFunction) -> Self {
        Self {
            inner: self.inner.with_metric(metric.0),
        }
    }

    /// Opens other data, such as that for scoring, with the settings, the class numbers and the
    /// column order of this.
    pub fn open_alike(&self, path: impl AsRef<Path>) -> Result<Self> {
        public(ErrorKind::InvalidData, || {
            Ok(Self {
                inner: self.inner.open_alike(path.as_ref())?,
            })
        })
    }

    /// Returns what was decided in reading it, such as the order of the classes.
    pub fn notices(&self) -> &[String] {
        self.inner.notices()
    }
}

impl fmt::Debug for Dataset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Dataset({})", describe(&self.inner))
    }
}

impl From<Batch> for Dataset {
    fn from(samples: Batch) -> Self {
        Self {
            inner: qat_data::Dataset::from_arrays(Vec::from_iter(samples.to_tensors())),
        }
    }
}
