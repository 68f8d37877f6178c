//! The stages of `finetune`, in their order. Rank 0 does all but the training by itself.

use std::path::Path;

use anyhow::{Context, Result};
use qat_base::ErrorKind;
use qat_base::WithKind;
use qat_store::Folder;
use qat_train::run::{Finetuning, Job};
use qat_train::trainer::Trainer;

use super::Finetuned;
use super::conclusion::conclude;
use super::recipe::Tuning;
use super::request::Request;
use super::start::Start;
use super::task::Task;
use super::workplace::Workplace;

/// Does the whole job. Every rank must call it.
pub fn run(request: &Request, workplace: &mut Workplace) -> Result<Finetuned> {
    let ranks = request.ranks;
    let out = &*request.destination.trial_file();
    ranks.run_on_root("locks its folder", || workplace.acquire(out))?;
    let models = request.read_models()?;
    request.ensure_ranks_agree(&models.files)?;
    ranks.run_on_root("checks its outputs", || {
        request.check_outputs(&models.files, workplace)
    })?;

    // From here on, the loss and the data are settled.
    let task = Task::new(request, models).with_kind(ErrorKind::InvalidData)?;
    // Rank 0 quantizes, chooses the numbers that the user left open, and writes the artifacts.
    let start = if ranks.is_root() {
        Some(Start::prepare(&task, workplace)?)
    } else {
        None
    };
    let on_rank_0 = || start.as_ref().context("only rank 0 has the start");
    let tuning: Tuning = ranks.run_on_root("prepares the model", || Ok(on_rank_0()?.tuning))?;
    let folder = share_artifacts(request, workplace.path())?;

    let training = Job {
        data: &task.training_data,
        eval_data: Some(&task.held_back),
        options: &tuning.applied_to(&task.options.train),
        observer: request.observer,
        finetuning: Some(Finetuning {
            searches_rate: tuning.searches_rate,
            result: start.as_ref().map(|start| (out, start.quantized.bytes)),
            origin: &task.origin,
        }),
    };
    // Each stage has plans of other sizes, and should not add its memory to that of the last.
    request.device.release_kept_memory();
    let initial = folder.load_initial_sharing(&task.teacher_weights())?;
    let mut trainer = Trainer::starting_from(initial, folder.clone(), request.device, ranks)?;
    training
        .run(&mut trainer)
        .with_kind(ErrorKind::InvalidData)?;
    drop(trainer);
    request.device.release_kept_memory();

    ranks.run_on_root("writes the model", || {
        conclude(&task, on_rank_0()?, &folder)
    })
}

/// Gives every rank the artifacts that rank 0 has written. They need not see its files.
fn share_artifacts(request: &Request, path: &Path) -> Result<Folder> {
    let copy = Folder::copied(path, |file| {
        let read =
            || std::fs::read(file).with_context(|| format!("cannot read {}", file.display()));
        request
            .ranks
            .broadcast_from_root("passes the artifacts on", || {
                if file.exists() {
                    read()
                } else {
                    Ok(Vec::new())
                }
            })
    })?;
    copy.map_or_else(|| Folder::open(path), Ok)
}
