//! Finds the QDQ model of the run that is to be resumed, so that nothing is quantized again.
//!
//! That saves time. It also lets a run go on with other threads or on another machine, where the
//! last bits of the statistics differ, and with them the levels of compensated weights.

use anyhow::Result;
use qat_passes::analysis::AnalyzedModel;
use qat_passes::pipeline;
use qat_quantize::is_quantized;
use qat_store::run::RunRecord;
use qat_store::{Checkpoint, Folder};

use super::task::Task;
use super::workplace::Workplace;

/// A run in the workplace that was begun from the task's model.
pub struct SavedRun {
    /// The model that its artifacts were generated from.
    pub trainable: AnalyzedModel,
    /// Whether an earlier release began it. This one would generate other artifacts, so the run
    /// goes on with its own.
    pub is_of_earlier_release: bool,
}

impl SavedRun {
    /// Returns the run to resume, if there is one whose model can be taken over.
    pub fn find(task: &Task, workplace: &Workplace) -> Result<Option<Self>> {
        let path = workplace.path();
        if !task.options.train.resume || !Folder::trained_checkpoint_in(path).exists() {
            return Ok(None);
        }
        // What is wrong with the folder is reported when the run is resumed.
        let Ok(folder) = Folder::open(path) else {
            return Ok(None);
        };
        let is_of_earlier_release = folder.description().revision < pipeline::REVISION;
        if is_of_earlier_release && has_same_model(task, &folder)? {
            task.request.observer.notice(
                "an earlier release began this run, so it goes on with that release's quantizers \
                 and graphs",
            );
        } else if !has_same_origin(task, &folder) {
            return Ok(None);
        }
        Ok(Some(Self {
            trainable: task.given.with_source(folder.source()?),
            is_of_earlier_release,
        }))
    }
}

/// Whether a folder's run says that it began from the task's model, with the task's options.
fn has_same_origin(task: &Task, folder: &Folder) -> bool {
    let header = Checkpoint::load_header(&folder.trained_checkpoint()).unwrap_or_default();
    let Some(Ok(record)) = header.run.map(RunRecord::from_json) else {
        return false;
    };
    let saved = record.settings.to_settings();
    let is_saved = |(name, value): (&String, &String)| saved.get(name) == Some(value);
    task.origin.iter().all(is_saved)
}

/// Whether a folder holds the task's QDQ model, or its float model as the teacher.
fn has_same_model(task: &Task, folder: &Folder) -> Result<bool> {
    let given = task.given.source();
    if is_quantized(given) {
        return Ok(folder.source()?.graph == given.graph);
    }
    let float = task.float.as_ref().unwrap_or(&task.given);
    let initial = folder.load_initial()?;
    Ok(qat_passes::float_model::is_teacher_in(
        float.source(),
        &initial.tensors,
    ))
}
