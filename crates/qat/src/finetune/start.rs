//! What comes before the training: the QDQ model, its scores, the recipe and the artifacts.

use anyhow::{Context, Result, ensure};
use qat_base::{ErrorKind, Monitor, Stage};
use qat_calibration::widths::LayerWidths;
use qat_eval::loss::pass_options;
use qat_eval::scoring::Scored;
use qat_passes::analysis::AnalyzedModel;
use qat_passes::pipeline;
use qat_quantize::adapt::{with_integer_biases, with_restored_biases};
use qat_quantize::{Meter, is_quantized};
use qat_store::Folder;

use super::fitting::fitted;
use super::recipe::{Recipe, Tuning};
use super::request::Request;
use super::saved_run::SavedRun;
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
    /// The scores of `model`.
    pub scores: Scored,
    /// The scores of the QDQ model before it was fitted. Only one that the user brought is.
    pub quantized: Scored,
    /// The scores of the float model.
    pub float: Option<Scored>,
    pub tuning: Tuning,
    /// The types that each layer could have, if quantizing has measured them for the report.
    pub widths: Vec<LayerWidths>,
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
        let saved = SavedRun::find(task, workplace)?;
        let (model, widths) = match &saved {
            Some(saved) if saved.is_of_earlier_release => qdq_model(task, &saved.trainable)?,
            Some(saved) => {
                let model = with_restored_biases(saved.trainable.source().clone());
                (saved.trainable.with_source(model), Vec::new())
            }
            None => qdq_model(task, &task.given)?,
        };
        qat_store::ensure_data_file_is_free(task.request.out, model.source())?;
        let scores = task.score(&model).with_context(|| name.clone())?;
        let (quantized, (model, scores)) = match &saved {
            _ if !is_quantized(task.given.source()) => (scores.clone(), (model, scores)),
            Some(_) => (
                task.score(&qdq_model(task, &task.given)?.0)?,
                (model, scores),
            ),
            None => (scores.clone(), fitted(task, model, scores)?),
        };
        let float = task.score_float().context("the float model")?;
        if let Some(check) = &engine_check {
            // Training changes only numbers, so most faults show before the time is spent.
            let subject = Subject {
                model: &model,
                scores: &scores.evaluation,
                given: &task.given,
            };
            check.verify(&task.judge, subject)?;
            check.verify_parts(task.request.destination.packaging(), model.source())?;
        }

        task.request.observer.progress(Stage::Generating, 0, 1)?;
        let has_artifacts = saved
            .as_ref()
            .is_some_and(|saved| saved.is_of_earlier_release);
        let trainable = match saved {
            Some(saved) => saved.trainable,
            None => model.with_source(with_integer_biases(
                model.source(),
                task.options.quantize.target,
            )?),
        };
        let recipe = recipe_for(task, &trainable).with_context(|| name.clone())?;
        if !has_artifacts {
            // Without a float model, the outputs that have no labels are held to those of the
            // start.
            let teacher = task
                .float
                .clone()
                .or_else(|| task.signature.has_unread_outputs.then(|| model.clone()));
            let passes = pipeline::Options {
                fixed_scales: recipe.fixed_scales,
                is_from_float_model: !is_quantized(task.given.source()),
                ..recipe.generate.to_pass_options(teacher)
            };
            let lock = workplace.lock()?;
            let summary = create_artifacts(&trainable, &passes, lock, &recipe.generate, &name)?;
            task.request.observer.notices(&summary.notices);
        }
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
            scores,
            quantized,
            float,
            widths,
            engine_check,
        })
    }
}

/// Chooses all that the options leave open for training this model.
fn recipe_for(task: &Task, trainable: &AnalyzedModel) -> Result<Recipe> {
    let scoped = pipeline::Options {
        loss: pass_options(&task.options.generate.loss),
        ..Default::default()
    };
    let prepared = trainable.prepare(&scoped)?;
    Recipe::new(
        &task.options,
        &prepared,
        task.steps,
        task.float.as_ref(),
        task.training_data.is_audio(),
    )
}

/// Quantizes a float model, or adapts a QDQ model to the target. Returns the result with
/// [`Start::widths`].
fn qdq_model(task: &Task, given: &AnalyzedModel) -> Result<(AnalyzedModel, Vec<LayerWidths>)> {
    let Request {
        source,
        device,
        observer,
        ..
    } = *task.request;
    let options = &task.options.quantize;
    if is_quantized(given.source()) {
        ensure!(
            options.max_size.is_none() && options.max_drop.is_none(),
            ErrorKind::InvalidOption.error(format!(
                "{} is quantized already, and `max_size` and `max_drop` need the float model",
                source.describe()
            ))
        );
        let model = task
            .adapt_to_engine(given, task.float.as_ref(), &task.training_data)
            .with_context(|| source.describe())?;
        return Ok((model, Vec::new()));
    }
    let meter = Meter {
        input: source.as_input(task.given_bytes),
        bytes: &|model| task.request.destination.size_of(model),
        points_lost: &|model| task.judge.points_lost(model),
        lists_widths: task.options.report.is_some(),
    };
    let quantized = qat_quantize::quantize(
        given,
        &task.training_data,
        device,
        options,
        &meter,
        observer,
    )
    .with_context(|| format!("cannot quantize {}", source.describe()))?;
    Ok((quantized.model, quantized.widths))
}
