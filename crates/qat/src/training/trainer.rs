//! The whole training loop.

use std::path::Path;
use std::time::Duration;

use qat_base::ErrorKind;
use qat_ranks::Group;
use qat_store::Folder;
use qat_train::observer::{Event, Observer};
use qat_train::run::{Job, TrainReport};

use crate::data_checks::FolderCheck;
use crate::dataset::Dataset;
use crate::device::Device;
use crate::error::{Result, public};
use crate::observe::{Reply, observer};

/// The options of [`Trainer::fit`]. Most are also flags of `qat train`.
///
/// The defaults suit fine-tuning a trained model. [`finetune`](crate::finetune) makes its own
/// choice for each that is `None`.
pub type TrainOptions = qat_train::options::TrainOptions<Dataset>;

/// Trains an artifact folder from its initial checkpoint, and saves `trained.safetensors` in it, as
/// `qat train` does.
///
/// Among several [ranks](crate::Ranks), each takes a share of every batch. All must make the same
/// calls, and get the same result. Rank 0 alone writes files and hears of events.
///
/// ```
/// # let folder = tempfile::tempdir()?;
/// # let mnist = concat!(env!("CARGO_MANIFEST_DIR"), "/../../artifacts/mnist");
/// # qat::generate_artifacts(&format!("{mnist}/model.onnx"), &folder, &Default::default())?;
/// let digits = qat::Dataset::open(format!("{mnist}/train-images-idx3-ubyte.gz"))?;
/// let mut options = qat::TrainOptions::default();
/// options.steps = Some(10);
/// let report = qat::Trainer::new(&folder, &qat::Device::auto()?)?.fit(&digits, &options)?;
/// assert!(report.steps == 10 && report.checkpoint.exists());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Trainer {
    pub(super) inner: qat_train::trainer::Trainer,
}

impl Trainer {
    /// Opens an artifact folder.
    pub fn new(artifacts: impl AsRef<Path>, device: &Device) -> Result<Self> {
        public(ErrorKind::InvalidArtifacts, || {
            let folder = Folder::open(artifacts.as_ref())?;
            Ok(Self {
                inner: qat_train::trainer::Trainer::new(folder, &device.runtime, Group::world()?)?,
            })
        })
    }

    /// Runs the training. Only one run can use a folder at a time.
    ///
    /// An error that leaves the state good saves it first, so that the run can be resumed. A result
    /// that scores far worse on the eval data than the start is an error, and is not saved.
    pub fn fit(self, data: &Dataset, options: &TrainOptions) -> Result<TrainReport> {
        let mut options = options.clone();
        if options.metrics_file.is_none() {
            // Nobody follows the losses, so a GPU need not stop to hand them over.
            options.report_interval = Duration::MAX;
        }
        self.fit_with(data, &options, |_| {})
    }

    /// Like [`Trainer::fit`], and tells `observe` of each [`Event`]. That [may cancel](Reply) the
    /// run.
    pub fn fit_with<R: Reply>(
        self,
        data: &Dataset,
        options: &TrainOptions,
        observe: impl FnMut(Event) -> R,
    ) -> Result<TrainReport> {
        let observer = observer(self.inner.ranks, observe);
        public(ErrorKind::InvalidData, || {
            self.run(data, options, &observer)
        })
    }

    fn run(
        mut self,
        data: &Dataset,
        options: &TrainOptions,
        observer: &Observer,
    ) -> anyhow::Result<TrainReport> {
        let module = &self.inner.module;
        let check = FolderCheck {
            folder: &module.folder,
            device: &module.device,
            monitor: observer,
        };
        let eval_data = options.eval_data.as_ref().map(|own| &own.inner);
        let (data, eval_data) = self
            .inner
            .ranks
            .together(|| check.for_training(&data.inner, eval_data))?;
        Job {
            data: &data,
            eval_data: eval_data.as_ref(),
            options,
            observer,
            finetuning: None,
        }
        .run(&mut self.inner)
    }
}
