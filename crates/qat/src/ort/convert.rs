//! Turns ONNX Runtime's artifacts into ours, and our checkpoints into its.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use clap::Args;
use qat_base::ErrorKind;
use qat_graph::Tensor;
use qat_passes::optimizer::state_names;
use qat_passes::ort::{OrtArtifacts, TrainingSettings};
use qat_report::summary::{self, Summary};
use qat_store::ort::OrtCheckpoint;
use qat_store::{Checkpoint, Folder, GraphFile, Header};

use super::{ensure_moments_suit, stored_moments};
use crate::error::{Result, public};

/// The options of [`import_ort`]. Each is also a flag of `qat import`.
#[derive(Clone, Debug, Default, Args)]
#[non_exhaustive]
pub struct ImportOptions {
    /// What stands before each file's name, as it was given to ONNX Runtime's generate_artifacts.
    #[arg(long, value_name = "P", required = false)]
    pub prefix: String,
    /// A checkpoint that was saved later, instead of the folder's file 'checkpoint'.
    #[arg(long, value_name = "FILE")]
    pub checkpoint: Option<PathBuf>,
    /// Gives up a trained checkpoint in the output folder that belongs to other artifacts.
    #[arg(long)]
    pub overwrite: bool,
}

/// Turns ONNX Runtime's training artifacts into ours, with the same loss, trainable parameters and
/// optimizer. Its weights, moments, step and properties go to `checkpoint.safetensors`.
///
/// ```
/// # let scratch = tempfile::tempdir()?;
/// # let theirs = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/ort/mlp_qdq");
/// let summary = qat::import_ort(theirs, scratch.path(), &Default::default())?;
/// assert_eq!(summary.trained.len(), 4);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn import_ort(
    ort_folder: impl AsRef<Path>,
    out: impl AsRef<Path>,
    options: &ImportOptions,
) -> Result<Summary> {
    public(ErrorKind::InvalidArtifacts, || {
        import(ort_folder.as_ref(), out.as_ref(), options)
    })
}

fn import(folder: &Path, out: &Path, options: &ImportOptions) -> anyhow::Result<Summary> {
    let file = |name: &str| folder.join(format!("{}{name}", options.prefix));
    let training = file("training_model.onnx");
    let eval = file("eval_model.onnx");
    let optimizer = file("optimizer_model.onnx");
    ensure!(
        training.exists(),
        "{} does not exist; name the folder that ONNX Runtime wrote, and any `prefix`",
        training.display()
    );
    let lock = Folder::lock(out)?;
    // Its graphs have the same names as ours.
    for path in [&training, &eval, &optimizer] {
        Folder::ensure_not_own_file(out, path)?;
    }
    let checkpoint = match &options.checkpoint {
        Some(path) if !path.exists() && folder.join(path).exists() => folder.join(path),
        Some(path) => path.clone(),
        None => file("checkpoint"),
    };
    let OrtCheckpoint {
        trainable,
        frozen,
        is_nominal,
        step,
        moments,
        properties,
    } = OrtCheckpoint::load(&checkpoint)?;
    ensure!(
        !is_nominal,
        "{}: it is a nominal checkpoint, with names but no values; name a full one with `checkpoint`",
        checkpoint.display()
    );
    let settings = TrainingSettings::of(&qat_onnx::read(&training)?);
    let mut training = settings.with_context(|| folder.display().to_string())?;
    // No command shows what a training step returns beside its loss.
    training.extra_outputs.clear();
    let theirs = OrtArtifacts {
        training,
        eval: qat_onnx::read(&eval)?,
        optimizer: if optimizer.exists() {
            Some(qat_onnx::read(&optimizer)?.graph)
        } else {
            None
        },
        parameters: trainable.into_iter().chain(frozen).collect(),
    };
    let (model, mut artifacts) =
        qat_passes::ort::import(&theirs).with_context(|| folder.display().to_string())?;

    if !moments.is_empty() {
        let parameters = &artifacts.description.parameters;
        for (name, state) in parameters
            .iter()
            .zip(state_names(&artifacts.optimizer, parameters))
        {
            let weight = &artifacts.checkpoint[name];
            let stored = moments.get(name).map_or(&[][..], Vec::as_slice);
            ensure_moments_suit(name, weight, stored, state.len())?;
            artifacts
                .checkpoint
                .extend(state.iter().cloned().zip(stored.iter().cloned()));
        }
    }
    let summary = summary::of_artifacts(
        &artifacts.eval,
        &artifacts.checkpoint,
        &artifacts.description,
    );
    Folder::create(
        &lock,
        &model,
        &artifacts,
        Header {
            step,
            properties,
            ..Header::default()
        },
        options.overwrite,
    )?;
    Ok(summary)
}

/// Writes the latest state of an artifact folder as a checkpoint of ONNX Runtime, with the
/// optimizer's state and the properties. It suits that runtime's graphs for the same model and
/// trainable parameters. Returns the step.
pub fn export_ort_checkpoint(artifacts: impl AsRef<Path>, out: impl AsRef<Path>) -> Result<u64> {
    public(ErrorKind::InvalidArtifacts, || {
        let folder = Folder::open(artifacts.as_ref())?;
        Folder::ensure_not_own_file(folder.path(), out.as_ref())?;
        let Checkpoint { tensors, header } = Checkpoint::load(&folder.latest_checkpoint())?;
        let description = folder.description();
        folder.ensure_owns(&header)?;
        header.ensure_no_setback(&folder.latest_checkpoint())?;
        if let Some(learned) = description
            .quantizers
            .iter()
            .find(|q| description.parameters.contains(&q.scale))
        {
            bail!(
                "ONNX Runtime keeps scales in its graphs, so it would miss the learned '{}'; \
                 export the model instead",
                learned.scale
            );
        }
        let source = folder.source()?;
        let optimizer = folder.graph(GraphFile::Optimizer)?;
        let value = |name: &String| {
            let tensor = tensors
                .get(name)
                .or(source.graph.constant(name))
                .with_context(|| folder.damaged())?;
            anyhow::Ok((name.clone(), tensor.clone()))
        };
        let is_frozen = |name: &&String| {
            !description.parameters.contains(name)
                && source.graph.constant(name).is_some()
                && description
                    .quantizers
                    .iter()
                    .all(|q| ![&q.scale, &q.zero_point].contains(name))
        };
        let frozen = description
            .ort_frozen
            .clone()
            .unwrap_or_else(|| tensors.keys().filter(is_frozen).cloned().collect());
        let trainable: Vec<_> = description
            .parameters
            .iter()
            .map(value)
            .collect::<anyhow::Result<_>>()?;

        let moments_of = |((name, weight), state): (&(String, Tensor), &[String])| {
            let moments: Vec<Tensor> = state
                .iter()
                .map(|name| tensors.get(name).cloned())
                .collect::<Option<_>>()?;
            Some((name.clone(), stored_moments(weight, moments)))
        };
        let moments = trainable
            .iter()
            .zip(state_names(&optimizer, &description.parameters))
            .filter_map(moments_of)
            .collect();
        let frozen = frozen.iter().map(value).collect::<anyhow::Result<_>>()?;
        OrtCheckpoint {
            trainable,
            frozen,
            is_nominal: false,
            step: header.step,
            moments,
            properties: header.properties,
        }
        .save(out.as_ref())?;
        Ok(header.step)
    })
}
