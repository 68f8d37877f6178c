//! What comes before the training: the QDQ model, its scores, the recipe and the artifacts.

use anyhow::{Context, Result};
use qat_base::{Monitor, Stage};
use qat_eval::loss::pass_options;
use qat_eval::scoring::Scored;
use qat_passes::analysis::AnalyzedModel;
use qat_passes::pipeline;
use qat_quantize::adapt::RoundedBiases;
use qat_quantize::is_quantized;
use qat_store::Folder;

use super::recipe::{Recipe, Tuning};
use super::request::Request;
use super::task::Task;
use super::workplace::Workplace;
use crate::engine_check::{EngineCheck, Subject};
use crate::generate::create_artifacts;

/// What rank 0 keeps from before the training for after it.
pub struct Start<'a> {
    /// The QDQ model that training starts from, which is the result if training finds nothing
    /// better.
    pub model: qat_graph::Model,
    /// The model that the artifacts were generated from, if a report will need its analysis.
    pub trainable: Option<AnalyzedModel>,
    pub rounded_biases: RoundedBiases,
    /// The scores of `model`.
    pub quantized: Scored,
    /// The scores of the float model.
    pub float: Option<Scored>,
    pub tuning: Tuning,
    /// The check that `model` has passed, and that the result must pass.
    pub engine_check: Option<EngineCheck<'a>>,
}

impl<'a> Start<'a> {
    /// Quantizes, scores, chooses the recipe and writes the artifacts.
    pub fn prepare(task: &Task<'a>, workplace: &mut Workplace) -> Result<Self> {
        let name = task.request.source.describe();
        let engine_check = (!task.options.no_engine_check)
            .then(|| EngineCheck::if_available(&task.options.quantize, task.request.observer))
            .flatten();
        let earlier = source_of_earlier_run(task, workplace)?;
        let model = qdq_model(task, earlier.as_ref().unwrap_or(&task.given))?;
        qat_store::ensure_data_file_is_free(task.request.out, model.source())?;
        let quantized = task.score(&model).with_context(|| name.clone())?;
        let float = task.score_float().context("the float model")?;
        if let Some(check) = &engine_check {
            // Training changes only numbers, so most faults show before the time is spent.
            let subject = Subject {
                model: &model,
                scores: &quantized.evaluation,
                given: &task.given,
            };
            check.verify(&task.judge, subject)?;
        }

        task.request.observer.progress(Stage::Generating, 0, 1)?;
        let scoped = pipeline::Options {
            loss: pass_options(&task.options.generate.loss),
            ..Default::default()
        };
        let prepared = earlier
            .as_ref()
            .unwrap_or(&model)
            .prepare(&scoped)
            .with_context(|| name.clone())?;
        let recipe = Recipe::new(&task.options, &prepared, task.steps, task.float.is_some());
        drop(prepared);

        let (rounded_biases, trainable) = match earlier {
            Some(earlier) => (RoundedBiases::default(), earlier),
            None => {
                let (rounded_biases, trainable) =
                    RoundedBiases::of(model.source(), task.options.quantize.target)?;
                let trainable = model.with_source(trainable);
                // Without a float model, the outputs that have no labels are held to those of the
                // start.
                let teacher = task
                    .float
                    .clone()
                    .or_else(|| task.signature.has_unread_outputs.then(|| model.clone()));
                let summary = create_artifacts(
                    &trainable,
                    teacher,
                    workplace.lock()?,
                    &recipe.generate,
                    &name,
                )?;
                task.request.observer.notices(&summary.notices);
                (rounded_biases, trainable)
            }
        };
        workplace.has_own_artifacts = true;
        let learns_scales = Folder::open(workplace.path())?
            .description()
            .learns_scales();
        Ok(Self {
            model: model.source().clone(),
            trainable: task.options.report.is_some().then_some(trainable),
            tuning: Tuning {
                refit: recipe.tuning.refit && learns_scales,
                ..recipe.tuning
            },
            rounded_biases,
            quantized,
            float,
            engine_check,
        })
    }
}

/// Quantizes a float model, or adapts a QDQ model to the target.
fn qdq_model(task: &Task, given: &AnalyzedModel) -> Result<AnalyzedModel> {
    let Request {
        source,
        device,
        observer,
        ..
    } = *task.request;
    if is_quantized(given.source()) {
        return task
            .adapt_to_engine(given, task.float.as_ref(), &task.training_data)
            .with_context(|| source.describe());
    }
    let quantized = qat_quantize::quantize(
        given,
        &task.training_data,
        device,
        &task.options.quantize,
        observer,
    )
    .with_context(|| format!("cannot quantize {}", source.describe()))?;
    observer.notices(&quantized.notices);
    Ok(quantized.model)
}

/// If the run to resume was begun by an earlier release, returns the QDQ model of its artifacts.
///
/// This release would generate other artifacts, so the run goes on with its own.
fn source_of_earlier_run(task: &Task, workplace: &Workplace) -> Result<Option<AnalyzedModel>> {
    let path = workplace.path();
    if !task.options.train.resume || !Folder::trained_checkpoint_in(path).exists() {
        return Ok(None);
    }
    let Some(folder) = Folder::open(path)
        .ok()
        .filter(|folder| folder.description().revision < pipeline::REVISION)
    else {
        return Ok(None);
    };
    let source = folder.source()?;
    let given = task.given.source();
    let is_same_model = match &task.float {
        Some(float) if !is_quantized(given) => {
            qat_passes::float_model::is_teacher_in(float.source(), &folder.load_initial()?.tensors)
        }
        _ => source.graph == given.graph,
    };
    if !is_same_model {
        return Ok(None);
    }
    task.request.observer.notice(
        "an earlier release began this run, so it goes on with that release's quantizers \
                 and graphs",
    );
    Ok(Some(task.given.with_source(source)))
}
