//! Scores a model file or an artifact folder.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use clap::Args;
use qat_base::options::{at_least_one, one_of, settings};
use qat_base::{ErrorKind, WithKind};
use qat_eval::checks::LabelCheck;
use qat_eval::loss::{LossOptions, choose_loss, pass_options};
use qat_eval::scoring::{Evaluation, METRICS, Metric, Scoring, ensure_same_device_kind};
use qat_passes::analysis::AnalyzedModel;
use qat_ranks::Group;
use qat_store::{Checkpoint, Folder};
use qat_train::module::Module;
use qat_train::observer::Event;
use qat_train::state::SharedState;

use crate::data_checks::FolderCheck;
use crate::dataset::Dataset;
use crate::device::Device;
use crate::error::{Result, public};
use crate::model_config;
use crate::observe::{Reply, observer};
use crate::source::ModelSource;

/// The options of [`evaluate`].
#[derive(Clone, Debug, Args)]
#[non_exhaustive]
pub struct EvalOptions {
    /// Samples per step; 64 by default. It affects only speed and memory.
    #[arg(long, value_name = "N", required = false, value_parser = at_least_one::<usize>())]
    pub batch_size: usize,
    /// The loss for a model file. An artifact folder has its own, and takes only other class
    /// weights.
    #[arg(skip)]
    pub loss: Option<LossOptions>,
    /// Whether the model and the data decide the kind of loss, as in [`finetune`](crate::finetune),
    /// even though there is a `loss`.
    #[arg(skip)]
    pub choose_loss: bool,
    /// For a model file, the float model to compare each output with.
    #[arg(long, value_name = "FLOAT")]
    pub float_model: Option<PathBuf>,
    /// What to judge by. By default, what suits the model and the data.
    #[arg(long, value_parser = one_of(&METRICS))]
    pub metric: Option<Metric>,
    /// Whether the [ranks](crate::Ranks) divide the data among them, as in `qat eval`. All must
    /// then make the call.
    #[arg(skip)]
    pub shared: bool,
}

impl Default for EvalOptions {
    fn default() -> Self {
        Self {
            batch_size: 64,
            loss: None,
            choose_loss: false,
            float_model: None,
            metric: None,
            shared: false,
        }
    }
}

/// Scores a model file, or an artifact folder with its trained checkpoint if it has one.
///
/// ```
/// # let mnist = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../artifacts/mnist");
/// let digits = qat::Dataset::open(mnist.join("t10k-images-idx3-ubyte.gz"))?;
/// let device = qat::Device::auto()?;
/// let scores = qat::evaluate(mnist.join("model.onnx"), &digits, &device, &Default::default())?;
/// assert!(scores.samples == 2000 && scores.accuracy > Some(0.7));
/// # Ok::<(), qat::Error>(())
/// ```
pub fn evaluate(
    path: impl AsRef<Path>,
    data: &Dataset,
    device: &Device,
    options: &EvalOptions,
) -> Result<Evaluation> {
    evaluate_with(path, data, device, options, |_| {})
}

/// Like [`evaluate`], and tells `observe` of its progress. That [may cancel](Reply) it.
pub fn evaluate_with<R: Reply>(
    path: impl AsRef<Path>,
    data: &Dataset,
    device: &Device,
    options: &EvalOptions,
    observe: impl FnMut(Event) -> R,
) -> Result<Evaluation> {
    public(ErrorKind::InvalidData, || {
        let ranks = if options.shared {
            Group::world()?
        } else {
            Group::alone()
        };
        let observer = observer(ranks, observe);
        let job = EvalJob {
            path: path.as_ref(),
            data: &data.inner,
            device: &device.runtime,
            float_model: options.float_model.as_deref(),
            loss: options.loss.clone().unwrap_or_default(),
            chooses_loss: options.choose_loss || options.loss.is_none(),
            scoring: Scoring {
                batch_size: options.batch_size,
                metric: options.metric,
                ranks,
                monitor: &observer,
            },
        };
        ranks.together(|| job.run())
    })
}

/// One call of [`evaluate`], with its defaults resolved.
struct EvalJob<'a> {
    path: &'a Path,
    data: &'a qat_data::Dataset,
    device: &'a qat_runtime::Device,
    float_model: Option<&'a Path>,
    loss: LossOptions,
    chooses_loss: bool,
    scoring: Scoring<'a>,
}

impl EvalJob<'_> {
    fn run(&self) -> anyhow::Result<Evaluation> {
        self.ensure_ranks_agree()?;
        if self.path.is_dir() {
            self.score_folder()
        } else {
            self.score_file()
        }
    }

    fn ensure_ranks_agree(&self) -> anyhow::Result<()> {
        ensure_same_device_kind(self.device, self.scoring.ranks)?;
        self.scoring.ranks.ensure_same(|| {
            let files = if self.path.is_dir() {
                vec![Folder::open(self.path)?.latest_checkpoint()]
            } else {
                [self.path]
                    .into_iter()
                    .chain(self.float_model)
                    .map(Path::to_owned)
                    .collect()
            };
            let mut all = settings(&self.loss)?;
            all.insert("the model".into(), qat_store::describe_contents(&files)?);
            Ok(all)
        })
    }

    fn score_folder(&self) -> anyhow::Result<Evaluation> {
        let folder = Folder::open(self.path)?;
        let loss = &self.loss;
        let is_same_kind =
            self.chooses_loss || pass_options(loss).kind == folder.description().loss;
        let has_no_details = loss.class_axis.is_none()
            && loss.on.is_empty()
            && loss.distill.is_empty()
            && loss.fixed_inputs.is_empty();
        ensure!(
            is_same_kind && has_no_details && self.float_model.is_none(),
            ErrorKind::InvalidOption.error(format!(
                "{} has its loss built in; choose another with qat-gen",
                self.path.display()
            ))
        );
        let state = SharedState::new(Checkpoint::load(&folder.latest_checkpoint())?);
        let mut module =
            Module::open(folder, &state, self.device).with_kind(ErrorKind::InvalidArtifacts)?;
        module.class_weights = loss.class_weights.clone().or(module.class_weights);
        let check = FolderCheck {
            folder: &module.folder,
            device: self.device,
            monitor: self.scoring.monitor,
        };
        module.score(&check.for_scoring(self.data)?, self.scoring)
    }

    fn score_file(&self) -> anyhow::Result<Evaluation> {
        let source = ModelSource::from(self.path);
        let mut loss = self.loss.clone();
        let analyze = |source: ModelSource| {
            anyhow::Ok(AnalyzedModel::new(
                source.read()?.0,
                pass_options(&loss).scope(),
            ))
        };
        let model = analyze(source)?;
        let float = self
            .float_model
            .map(|path| analyze(path.into()))
            .transpose()?;
        let data = self
            .data
            .for_model(|| model_config::of_model(model.source(), source))?;
        let signature = model
            .signature(&pass_options(&loss))
            .with_kind(ErrorKind::InvalidModel);
        let signature = signature.with_context(|| source.describe())?;
        if self.chooses_loss {
            let labelled = data.predicting_next_token(signature.predicts_next_token);
            let choice = choose_loss(&loss, &signature, &labelled, float.is_some())?;
            loss.kind = choice.kind;
            if let Some(reason) = choice.reason {
                data.tell(format!("it {reason}"));
            }
        }
        let check = LabelCheck {
            model: &model,
            loss: pass_options(&loss),
            device: self.device,
            monitor: self.scoring.monitor,
        };
        let data = check.apply(&data)?;
        self.scoring
            .score_model(&model, &loss, float.as_ref(), &data, self.device)
            .with_context(|| source.describe())
    }
}
