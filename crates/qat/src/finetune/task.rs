//! Settles what follows from the model and the data: the loss, the labels, and the held-back data.

use anyhow::{Context, Result};
use indexmap::IndexMap;
use qat_base::options::{Settings, settings};
use qat_base::{ErrorKind, WithKind};
use qat_data::Dataset;
use qat_eval::Judge;
use qat_eval::checks::{LabelCheck, check_data};
use qat_eval::data::describe;
use qat_eval::loss::{Loss, choose_loss, pass_options};
use qat_eval::scoring::{Evaluation, Scored, Scoring, is_better, merit, min_merit, scored};
use qat_eval::text::Transcriber;
use qat_graph::Tensor;
use qat_passes::analysis::AnalyzedModel;
use qat_passes::float_model::as_teacher_weights;
use qat_passes::pipeline::ModelSignature;
use qat_quantize::adapt::EngineAdapter;
use qat_ranks::Group;
use qat_train::options::{part_size, total_steps};

use super::FinetuneOptions;
use super::hold_back::hold_back;
use super::request::{Models, Request};
use crate::model_config;
use crate::output::file_size;
use crate::sequences;

/// A request whose loss and data are settled. Every rank has the same one, and it never changes.
pub struct Task<'a> {
    pub request: &'a Request<'a>,
    /// The request's options with the chosen loss, and with each option in the place that reads it.
    pub options: FinetuneOptions,
    /// The float or QDQ model to fine-tune. Its metadata says how the data is read.
    pub given: AnalyzedModel,
    /// The size of its files.
    pub given_bytes: u64,
    /// The size of the float model's files.
    float_bytes: u64,
    /// The given model's checksum and the options of quantizing it.
    pub origin: Settings,
    /// The float model: the one that the options name, or else the given one if that is float.
    pub float: Option<AnalyzedModel>,
    pub signature: ModelSignature,
    pub training_data: Dataset,
    /// The data that judges the run: the user's eval data, or a part of the data.
    pub held_back: Dataset,
    /// What scores a model on that data, on this rank alone.
    pub judge: Judge<'a>,
    /// The number of updates.
    pub steps: u64,
}

impl<'a> Task<'a> {
    pub fn new(request: &'a Request<'a>, models: Models) -> Result<Self> {
        let Request {
            source, observer, ..
        } = *request;
        let mut options = request.consistent_options();
        let given = AnalyzedModel::new(models.given, pass_options(&options.generate.loss).scope());
        let float = match models.float {
            Some(float) => Some(given.with_source(float)),
            None => (!qat_quantize::is_quantized(given.source())).then(|| given.clone()),
        };
        let signature = given
            .signature(&pass_options(&options.generate.loss))
            .with_kind(ErrorKind::InvalidModel);
        let signature = signature.with_context(|| source.describe())?;

        let model = float.as_ref().unwrap_or(&given);
        let data = model_config::data_for(request.data, given.source(), source)?;
        options.quantize = sequences::suited_to(&data, &options.quantize);
        let transcriber = Transcriber {
            device: request.device,
            monitor: observer,
        };
        let data = sequences::only_needed(&data, model, samples_needed(&options), observer)?;
        let data = transcriber.with_targets(model, &data, &mut options.generate.loss)?;
        let data = data.predicting_next_token(signature.predicts_next_token);
        if options.choose_loss {
            let choice = choose_loss(&options.generate.loss, &signature, &data, float.is_some())?;
            options.generate.loss = choice.options;
            if let Some(reason) = choice.reason {
                observer.notice(&format!("{} {reason}", describe(&data)));
            }
        }
        let loss = &options.generate.loss;

        let labels = LabelCheck {
            model,
            loss: pass_options(loss),
            device: request.device,
            monitor: observer,
        };
        let data = labels.apply(&data)?;
        let matched = |own: &Dataset| {
            let own =
                transcriber.with_targets(model, &own.matched_to(&data)?, &mut loss.clone())?;
            labels.apply(&own.predicting_next_token(signature.predicts_next_token))
        };
        let eval_data = request.eval_data().map(matched).transpose()?;
        let counted_rows = check_data(&given, loss, &data, eval_data.as_ref())
            .with_context(|| source.describe())?;

        let split = hold_back(&data, eval_data, counted_rows, &signature, &options.train)?;
        observer.notices(&split.notice);
        let steps = total_steps(
            &options.train,
            split.training.select(&signature.inputs)?.count()?,
        );
        let mut with_config = given.source().clone();
        model_config::store(&mut with_config, &data.model_config())?;
        let mut origin = settings(&options.quantize)?;
        let is_quantized = qat_quantize::is_quantized(given.source());
        let name = if is_quantized {
            "the QDQ model"
        } else {
            "the float model"
        };
        origin.insert(name.into(), qat_store::describe_model(given.source())?);
        let scoring = Scoring {
            batch_size: part_size(&options.train, request.ranks.size()),
            metric: options.train.metric,
            ranks: Group::alone(),
            monitor: observer,
        };
        let held_back = split.held_back.clone();
        Ok(Self {
            judge: Judge::new(
                scoring,
                loss.clone(),
                held_back,
                float.clone(),
                request.device,
            ),
            given: given.with_source(with_config),
            given_bytes: models.given_bytes,
            float_bytes: models.float_bytes,
            origin,
            training_data: split.training,
            held_back: split.held_back,
            request,
            options,
            float,
            signature,
            steps,
        })
    }

    /// Scores a model on the held-back data, and measures its size.
    pub fn score(&self, model: &AnalyzedModel) -> Result<Scored> {
        let bytes = self.request.destination.size_of(model.source())?;
        Ok(scored(self.judge.score(model)?, bytes))
    }

    /// Scores the float model likewise, if there is one.
    pub fn score_float(&self) -> Result<Option<Scored>> {
        let scores = self.judge.float_scores()?.zip(self.float.as_ref());
        let Some((scores, float)) = scores else {
            return Ok(None);
        };
        let bytes = if self.request.source.is_encoder_decoder() {
            self.float_bytes
        } else {
            file_size(float.source(), self.request.out)?
        };
        Ok(Some(scored(scores.clone(), bytes)))
    }

    /// Whether scores beat the start's by the metric, or by the loss with a metric that chance explains.
    pub fn beats(&self, scores: &Evaluation, start: &Evaluation) -> bool {
        let options = &self.options;
        // A metric that the user has named or set a limit on must not fall at all.
        let is_strict = options.train.metric.is_some() || options.quantize.max_drop.is_some();
        let is_distilled = options.generate.loss.kind == Loss::Distill;
        is_better(scores, start)
            || !is_strict
                && scores.loss < start.loss
                && merit(scores) >= min_merit(start, is_distilled)
    }

    /// Returns the tensors that a checkpoint of this task may share with the float model.
    pub fn teacher_weights(&self) -> IndexMap<String, Tensor> {
        let float = self.float.as_ref();
        float.map_or_else(IndexMap::new, |float| as_teacher_weights(float.source()))
    }

    /// Mends what the target would mishandle in a QDQ model that the user brought, or that training
    /// has changed. Weights that need other scales are rounded from those of `float`.
    pub fn adapt_to_engine(
        &self,
        model: &AnalyzedModel,
        float: Option<&AnalyzedModel>,
        data: &Dataset,
    ) -> Result<AnalyzedModel> {
        let Request {
            device, observer, ..
        } = *self.request;
        let adapted = EngineAdapter {
            options: &self.options.quantize,
            data,
            device,
            monitor: observer,
        }
        .adapt(model, float)?;
        observer.notices(adapted.changes.iter().chain(&adapted.notices));
        Ok(adapted.model)
    }
}

/// Returns how many samples a run can use, with those that it holds back.
fn samples_needed(options: &FinetuneOptions) -> usize {
    let steps = options
        .train
        .steps
        .and_then(|steps| usize::try_from(steps).ok());
    let trained = steps
        .unwrap_or(usize::MAX)
        .saturating_mul(options.train.batch_size);
    let used = trained.max(options.quantize.calibration_samples);
    used.saturating_add(used / 8)
}
