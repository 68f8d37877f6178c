//! From a checkpoint back to the user's model.

use std::path::Path;

use anyhow::Context;
use clap::Args;
use qat_base::ErrorKind;
use qat_store::{Checkpoint, Folder};

use crate::error::{Result, public};
use crate::model_config;

/// The options of an export.
#[derive(Clone, Debug, Default, Args)]
#[non_exhaustive]
pub struct ExportOptions {
    /// Stores float weights that lie behind a Q and a DQ as integers behind the DQ, which makes the
    /// file smaller.
    #[arg(long)]
    pub fold_weights: bool,
}

/// Writes the source model of an artifact folder with the numbers of `trained.safetensors`, or of
/// the initial checkpoint if there is none. Returns how many steps those were trained for.
///
/// Its metadata also says how the training data was read. Tensors that the source kept as external
/// data go to `<out>.data`.
pub fn export(
    artifacts: impl AsRef<Path>,
    out: impl AsRef<Path>,
    options: &ExportOptions,
) -> Result<u64> {
    public(ErrorKind::InvalidArtifacts, || {
        let folder = Folder::open(artifacts.as_ref())?;
        let checkpoint = Checkpoint::load(&folder.latest_checkpoint())?;
        folder.ensure_owns(&checkpoint.header)?;
        checkpoint
            .header
            .ensure_no_setback(&folder.latest_checkpoint())?;
        write_export(&folder, &checkpoint, out.as_ref(), options)?;
        Ok(checkpoint.header.step)
    })
}

/// Writes a folder's source model with a checkpoint's numbers.
pub(crate) fn write_export(
    folder: &Folder,
    checkpoint: &Checkpoint,
    out: &Path,
    options: &ExportOptions,
) -> anyhow::Result<()> {
    Folder::ensure_not_own_file(folder.path(), out)?;
    qat_store::write_model(out, &exported(folder, checkpoint, options)?)
}

/// Returns a folder's source model with a checkpoint's numbers.
pub(crate) fn exported(
    folder: &Folder,
    checkpoint: &Checkpoint,
    options: &ExportOptions,
) -> anyhow::Result<qat_graph::Model> {
    let mut model =
        qat_passes::export::export(&folder.source()?, folder.description(), &checkpoint.tensors)
            .with_context(|| {
                format!("cannot export the artifacts in {}", folder.path().display())
            })?;
    model_config::store_training(&mut model, &checkpoint.header)?;
    if options.fold_weights {
        qat_passes::export::fold_weights(&model, &folder.description().scope)
    } else {
        Ok(model)
    }
}
