//! What comes after the training: the export, its scores, and the report.

use anyhow::Result;
use qat_eval::scoring::{EngineScores, Evaluation, Scored, scored};
use qat_passes::analysis::AnalyzedModel;
use qat_quantize::adapt::with_restored_biases;
use qat_report::Report;
use qat_store::{Checkpoint, Folder};

use super::Finetuned;
use super::request::Request;
use super::start::Start;
use super::task::Task;
use crate::engine_check::Subject;
use crate::export::exported;
use crate::output::folded_size;

/// Writes the better of the trained model and the start, and any report.
pub fn conclude(task: &Task, start: &Start, folder: &Folder) -> Result<Finetuned> {
    let Request {
        source,
        out,
        device,
        observer,
        ..
    } = *task.request;
    let options = &task.options;
    let improvement = improvement(task, start, folder)?;
    let improved =
        improvement.is_some() || start.scores.evaluation.loss < start.quantized.evaluation.loss;
    let (model, trained) = match improvement {
        Some(better) => better,
        None => {
            observer.notice(
                "training found nothing better on the held-back data, \
                 so the result has the numbers that it started with",
            );
            let mut model = start.model.clone();
            if options.export.fold_weights {
                model = qat_passes::export::fold_weights(&model, task.given.scope())?;
            }
            let bytes = task.request.destination.size_of(&model)?;
            let scores = scored(start.scores.evaluation.clone(), bytes);
            (task.given.with_source(model), scores)
        }
    };
    let engine = engine_scores(task, start, &model, &trained.evaluation)?;
    task.request.destination.write(model.source())?;
    let finetuned = Finetuned {
        float: start.float.clone(),
        quantized: start.quantized.clone(),
        trained,
        improved,
        missing_kernels: qat_quantize::missing_kernels(model.source(), options.quantize.target),
        engine,
    };
    drop(model);

    if let (Some(path), Some(trainable)) = (&options.report, &start.trainable) {
        let report = Report {
            title: source.describe(),
            folder,
            source: trainable,
            bytes: folded_size(trainable, out)?,
            widths: &start.widths,
            data: &task.held_back,
            device,
            monitor: observer,
            outcome: Ok(finetuned.outcome()),
            keeps_start: !improved,
        };
        report.write(path)?;
    }
    Ok(finetuned)
}

/// Returns the trained model and its scores, if those beat the start's.
fn improvement(
    task: &Task,
    start: &Start,
    folder: &Folder,
) -> Result<Option<(AnalyzedModel, Scored)>> {
    let checkpoint =
        Checkpoint::load_sharing(&folder.trained_checkpoint(), &task.teacher_weights())?;
    let export = with_restored_biases(exported(folder, &checkpoint, &task.options.export)?);
    drop(checkpoint);
    if export.graph == start.model.graph {
        // The best state was the first one.
        return Ok(None);
    }
    let export = task.adapt_to_engine(&task.given.with_source(export), None, &task.held_back)?;
    // The export itself is scored, so that the promise holds for the file.
    let scored = task.score(&export)?;
    let fits = task
        .options
        .quantize
        .max_size
        .is_none_or(|limit| scored.bytes <= limit.bytes(task.given_bytes));
    let earlier = [&start.scores, &start.quantized];
    let wins = earlier
        .iter()
        .all(|own| task.beats(&scored.evaluation, &own.evaluation));
    Ok((fits && wins).then_some((export, scored)))
}

/// Checks the model that will be written in onnxruntime, if the start was checked there.
fn engine_scores(
    task: &Task,
    start: &Start,
    model: &AnalyzedModel,
    scores: &Evaluation,
) -> Result<Option<EngineScores>> {
    let Some(check) = &start.engine_check else {
        return Ok(None);
    };
    let subject = Subject {
        model,
        scores,
        given: &task.given,
    };
    let named_float = task.options.generate.float_model.as_ref();
    let float = named_float.map_or(task.request.source, Into::into);
    check.measure(&task.judge, subject, float.file().as_deref())
}
