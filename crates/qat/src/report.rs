//! What a model or an artifact folder holds, and the HTML report on it.

use std::path::Path;

use anyhow::Context;
use qat_base::ErrorKind;
use qat_eval::data::subsample;
use qat_eval::scoring::{Scored, Scoring, scored};
use qat_passes::analysis::AnalyzedModel;
use qat_ranks::Group;
use qat_report::Report;
use qat_report::scorecard::Outcome;
use qat_report::summary::{self, Summary};
use qat_runtime::memory::PROBE_BATCH_SIZE;
use qat_store::{Checkpoint, Folder, Staging};
use qat_train::module::Module;
use qat_train::observer::Event;
use qat_train::state::SharedState;

use crate::data_checks::FolderCheck;
use crate::dataset::Dataset;
use crate::device::Device;
use crate::error::{Result, public, unless_cancelled};
use crate::observe::{Reply, observer};
use crate::output::{file_size, folded_size};
use crate::source::{ModelSource, names_artifacts};

/// A report on a folder scores at most so many samples.
const SCORED_SAMPLES: usize = 256;

/// Describes an artifact folder, or a model as it would train by default.
///
/// ```
/// # let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../../artifacts/mnist/model.onnx");
/// let summary = qat::inspect(model)?;
/// assert!(summary.unsupported.is_empty() && summary.trained.len() == 4);
/// # Ok::<(), qat::Error>(())
/// ```
pub fn inspect(path: impl AsRef<Path>) -> Result<Summary> {
    let path = path.as_ref();
    if names_artifacts(path) {
        return public(ErrorKind::InvalidArtifacts, || {
            summary::of_folder(&Folder::open(path)?)
        });
    }
    public(ErrorKind::InvalidModel, || {
        let model = AnalyzedModel::from(ModelSource::from(path).read()?.0);
        summary::of_model(&model).with_context(|| path.display().to_string())
    })
}

/// Writes a report on an artifact folder, as one HTML file that needs no network and runs no
/// script.
///
/// It has the scores, the error at other sizes, the layers whose rounding changes the outputs most,
/// the curves of the run, and each quantizer's error. Only the scores need labels.
///
/// ```
/// # let folder = tempfile::tempdir()?;
/// # let mnist = concat!(env!("CARGO_MANIFEST_DIR"), "/../../artifacts/mnist");
/// # qat::generate_artifacts(&format!("{mnist}/model.onnx"), &folder, &Default::default())?;
/// let digits = qat::Dataset::open(format!("{mnist}/t10k-images-idx3-ubyte.gz"))?;
/// let out = folder.path().join("report.html");
/// qat::report(&folder, &digits, &out, &qat::Device::auto()?)?;
/// assert!(std::fs::read_to_string(out)?.contains("Layers that cost most"));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn report(
    artifacts: impl AsRef<Path>,
    data: &Dataset,
    out: impl AsRef<Path>,
    device: &Device,
) -> Result<()> {
    report_with(artifacts, data, out, device, |_| {})
}

/// Like [`report`], and tells `observe` of its progress. That [may cancel](Reply) it.
pub fn report_with<R: Reply>(
    artifacts: impl AsRef<Path>,
    data: &Dataset,
    out: impl AsRef<Path>,
    device: &Device,
    observe: impl FnMut(Event) -> R,
) -> Result<()> {
    let out = out.as_ref();
    public(ErrorKind::InvalidArtifacts, || {
        let folder = Folder::open(artifacts.as_ref())?;
        Folder::ensure_not_own_file(folder.path(), out)?;
        for input in data.inner.files() {
            qat_store::ensure_distinct(out, input)?;
        }
        Staging::default().create(out)?;
        let observer = observer(Group::alone(), observe);
        let source = AnalyzedModel::new(folder.source()?, folder.description().scope.clone());
        let check = FolderCheck {
            folder: &folder,
            device: &device.runtime,
            monitor: &observer,
        };
        let file_bytes = file_size(source.source(), out)?;
        // Data without labels still serves for the rest of the report.
        let scores = unless_cancelled(FolderScores::measure(&check, &data.inner, file_bytes))?;
        let report = Report {
            title: folder.path().display().to_string(),
            folder: &folder,
            source: &source,
            bytes: folded_size(&source, out)?,
            widths: &[],
            data: &data.inner,
            device: &device.runtime,
            monitor: &observer,
            outcome: match &scores {
                Ok(scores) => Ok(scores.outcome()),
                Err(error) => Err(format!("{error:#}")),
            },
            keeps_start: false,
        };
        report.write(out)
    })
}

/// The scores of an artifact folder, before and after any training.
struct FolderScores {
    initial: Scored,
    trained: Option<Scored>,
    includes_distillation: bool,
}

impl FolderScores {
    /// Scores each checkpoint on some of the data. `bytes` is the size of the folder's model.
    fn measure(check: &FolderCheck, data: &qat_data::Dataset, bytes: u64) -> anyhow::Result<Self> {
        let folder = check.folder;
        let data = check.for_scoring(data)?;
        let scoring = Scoring {
            batch_size: PROBE_BATCH_SIZE,
            ranks: Group::alone(),
            metric: None,
            monitor: check.monitor,
        };
        let score = |checkpoint: &Path| {
            let state = SharedState::new(Checkpoint::load(checkpoint)?);
            let mut module = Module::open(folder.clone(), &state, check.device)?;
            let objective = module.objective();
            let includes_distillation = objective.includes_distillation();
            let some = subsample(&objective.adapted(&data), objective.inputs, SCORED_SAMPLES)?;
            anyhow::Ok((
                scored(module.score(&some, scoring)?, bytes),
                includes_distillation,
            ))
        };
        let (initial, includes_distillation) = score(&folder.initial_checkpoint())?;
        let trained = Some(folder.trained_checkpoint()).filter(|path| path.exists());
        Ok(Self {
            initial,
            trained: trained
                .map(|path| score(&path))
                .transpose()?
                .map(|(scores, _)| scores),
            includes_distillation,
        })
    }

    fn outcome(&self) -> Outcome<'_> {
        Outcome {
            float: None,
            quantized: &self.initial,
            trained: self.trained.as_ref(),
            includes_distillation: self.includes_distillation,
            missing_kernels: None,
            engine: None,
        }
    }
}
