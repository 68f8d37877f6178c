//! What comes after the training: the export, its scores, and the report.

use anyhow::Result;
use qat_eval::scoring::is_better;
use qat_graph::Model;
use qat_report::{Outcome, Report, ScoredModel};
use qat_store::{Checkpoint, Folder};

use super::request::Request;
use super::start::Start;
use super::task::Task;
use super::{Finetuned, Scored};
use crate::export::exported;
use crate::output::file_size;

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
    let improved = improvement.is_some();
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
            let bytes = file_size(&model, out)?;
            (
                model,
                Scored {
                    bytes,
                    ..start.quantized.clone()
                },
            )
        }
    };
    qat_store::write_model(out, &model)?;
    let finetuned = Finetuned {
        float: start.float.clone(),
        quantized: start.quantized.clone(),
        trained,
        improved,
        missing_kernels: qat_quantize::missing_kernels(&model, options.quantize.target),
    };

    if let (Some(path), Some(trainable)) = (&options.report, &start.trainable) {
        let report = Report {
            title: source.describe(),
            folder,
            source: trainable,
            data: &task.held_back,
            device,
            monitor: observer,
            outcome: Some(outcome_of(&finetuned)),
        };
        report.write(path)?;
    }
    Ok(finetuned)
}

/// Returns the trained model and its scores, if those beat the start's.
fn improvement(task: &Task, start: &Start, folder: &Folder) -> Result<Option<(Model, Scored)>> {
    let checkpoint = Checkpoint::load(&folder.trained_checkpoint())?;
    let export = start
        .rounded_biases
        .restore(exported(folder, &checkpoint, &task.options.export)?);
    drop(checkpoint);
    if export.graph == start.model.graph {
        // The best state was the first one.
        return Ok(None);
    }
    let export = task.adapt_to_engine(&task.given.with_source(export), None, &task.held_back)?;
    // The export itself is scored, so that the promise holds for the file.
    let scored = task.score(&export)?;
    Ok(is_better(&scored.evaluation, &start.quantized.evaluation)
        .then(|| (export.source().clone(), scored)))
}

fn outcome_of<'a>(finetuned: &'a Finetuned) -> Outcome<'a> {
    let model = |scored: &'a Scored| ScoredModel {
        evaluation: &scored.evaluation,
        bytes: scored.bytes,
    };
    Outcome {
        float: finetuned.float.as_ref().map(model),
        quantized: model(&finetuned.quantized),
        trained: model(&finetuned.trained),
        improved: finetuned.improved,
    }
}
