//! Scores a model file or an artifact folder.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use clap::Args;
use qat_base::error::find;
use qat_base::options::{at_least_one, one_of, settings};
use qat_base::{ErrorKind, WithKind};
use qat_eval::checks::LabelCheck;
use qat_eval::engine::{ENGINES, Engine, EngineModel, Library, stand_in};
use qat_eval::loss::{Loss, LossOptions, choose_loss, pass_options};
use qat_eval::scoring::{Evaluation, METRICS, Metric, Scoring, ensure_same_device_kind};
use qat_eval::text::Transcriber;
use qat_passes::analysis::AnalyzedModel;
use qat_passes::normalize::Unsupported;
use qat_passes::pipeline::ModelSignature;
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
use crate::source::{ModelSource, names_artifacts};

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
    /// For a model file, the engine to run it in, with its default settings; its latency is then
    /// measured too. ORT_DYLIB_PATH names onnxruntime's library. By default our own runtime runs
    /// it.
    #[arg(long, value_parser = one_of(&ENGINES))]
    pub engine: Option<Engine>,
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
            engine: None,
            shared: false,
        }
    }
}

/// Scores a [model](ModelSource::Path), or an artifact folder with its trained checkpoint if it has one.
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
            engine: options.engine,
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
    engine: Option<Engine>,
    loss: LossOptions,
    chooses_loss: bool,
    scoring: Scoring<'a>,
}

impl EvalJob<'_> {
    fn run(&self) -> anyhow::Result<Evaluation> {
        self.ensure_ranks_agree()?;
        if names_artifacts(self.path) {
            self.score_folder()
        } else {
            self.score_file()
        }
    }

    fn ensure_ranks_agree(&self) -> anyhow::Result<()> {
        ensure_same_device_kind(self.device, self.scoring.ranks)?;
        self.scoring.ranks.ensure_same(|| {
            let files = if names_artifacts(self.path) {
                vec![Folder::open(self.path)?.latest_checkpoint()]
            } else {
                [self.path]
                    .into_iter()
                    .chain(self.float_model)
                    .filter_map(|path| ModelSource::from(path).first_file())
                    .collect()
            };
            let mut all = settings(&self.loss)?;
            all.insert("the model".into(), qat_store::describe_contents(&files)?);
            all.insert("`engine`".into(), format!("{:?}", self.engine));
            Ok(all)
        })
    }

    fn score_folder(&self) -> anyhow::Result<Evaluation> {
        ensure!(
            self.engine.is_none(),
            ErrorKind::InvalidOption.error(format!(
                "an `engine` runs a model file, but {} is a folder; export its model first",
                self.path.display()
            ))
        );
        let folder = Folder::open(self.path)?;
        let loss = &self.loss;
        let is_same_kind =
            self.chooses_loss || pass_options(loss).kind == folder.description().loss;
        let has_no_details = loss.class_axis.is_none()
            && loss.on.is_empty()
            && loss.kinds.is_empty()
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
        let library = self.engine.map(|_| Library::load()).transpose()?;
        let source = ModelSource::from(self.path);
        let analyze = |source: ModelSource| {
            anyhow::Ok(AnalyzedModel::new(
                source.read()?.0,
                pass_options(&self.loss).scope(),
            ))
        };
        let given = analyze(source)?;
        let float = self
            .float_model
            .map(|path| analyze(path.into()))
            .transpose()?;
        let data = model_config::data_for(self.data, given.source(), source)?;
        let transcriber = Transcriber {
            device: self.device,
            monitor: self.scoring.monitor,
        };
        let mut completed = self.loss.clone();
        let data =
            transcriber.with_targets(float.as_ref().unwrap_or(&given), &data, &mut completed)?;
        let stand_in = self.stand_in_for(&given);
        let (mut loss, data) = match &stand_in {
            None => self.loss_and_data(&given, float.is_some(), data)?,
            Some(stand_in) => self.loss_and_data_for_stand_in(stand_in, float.as_ref(), data)?,
        };
        loss.ctc_blank = completed.ctc_blank;
        loss.distill = completed.distill;

        let score = || {
            let Some(library) = &library else {
                return self.scoring.score_model(
                    &given,
                    &loss,
                    float.as_ref().map(Into::into),
                    &data,
                    self.device,
                );
            };
            let analyzed = stand_in.as_ref().unwrap_or(&given);
            let file = source.file();
            let mut model = EngineModel::load(library, given.source(), file.as_deref(), analyzed)?;
            self.scoring.score_in_engine(
                &mut model,
                &loss,
                float.as_ref().map(Into::into),
                &data,
                self.device,
            )
        };
        score().with_context(|| source.describe())
    }

    /// Returns a stand-in for a model that only the engine can run.
    fn stand_in_for(&self, model: &AnalyzedModel) -> Option<AnalyzedModel> {
        self.engine?;
        find::<Unsupported>(&model.signature(&pass_options(&self.loss)).err()?)?;
        Some(model.with_source(stand_in(model.source())?))
    }

    /// Settles the loss, and returns it with the data, whose labels have been checked.
    fn loss_and_data(
        &self,
        model: &AnalyzedModel,
        has_float_model: bool,
        data: qat_data::Dataset,
    ) -> anyhow::Result<(LossOptions, qat_data::Dataset)> {
        let loss = self.chosen_loss(&self.signature(model)?, has_float_model, &data)?;
        let check = LabelCheck {
            model,
            loss: pass_options(&loss),
            device: self.device,
            monitor: self.scoring.monitor,
        };
        Ok((loss, check.apply(&data)?))
    }

    /// Does what [`Self::loss_and_data`] does, for a model that says nothing but its shapes. Any
    /// float model tells the rest.
    fn loss_and_data_for_stand_in(
        &self,
        stand_in: &AnalyzedModel,
        float: Option<&AnalyzedModel>,
        data: qat_data::Dataset,
    ) -> anyhow::Result<(LossOptions, qat_data::Dataset)> {
        data.tell("we cannot analyse the model, so it is scored by its outputs alone".into());
        let signature = self.signature(float.unwrap_or(stand_in))?;
        let (mut loss, data) = match float {
            Some(float) => self.loss_and_data(float, true, data)?,
            None => (self.chosen_loss(&signature, false, &data)?, data),
        };
        if loss.kind == Loss::CrossEntropy && loss.class_axis.is_none() {
            loss.class_axis = signature.profile.axis.map(|axis| axis as i64);
        }
        Ok((loss, data))
    }

    fn signature(&self, model: &AnalyzedModel) -> anyhow::Result<ModelSignature> {
        model
            .signature(&pass_options(&self.loss))
            .with_kind(ErrorKind::InvalidModel)
            .with_context(|| self.path.display().to_string())
    }

    fn chosen_loss(
        &self,
        signature: &ModelSignature,
        has_float_model: bool,
        data: &qat_data::Dataset,
    ) -> anyhow::Result<LossOptions> {
        let mut loss = self.loss.clone();
        if self.chooses_loss {
            let labelled = data.predicting_next_token(signature.predicts_next_token);
            let choice = choose_loss(&loss, signature, &labelled, has_float_model)?;
            loss = choice.options;
            if let Some(reason) = choice.reason {
                data.tell(format!("it {reason}"));
            }
        }
        Ok(loss)
    }
}
