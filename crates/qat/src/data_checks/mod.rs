//! Checks that need both the data and the model, made before any work is done.

mod class_order;
mod labels;
mod samples;

use anyhow::Result;
use qat_graph::Model;
use qat_passes::loss::LossOptions;
use qat_store::{Checkpoint, Folder};

use crate::{Dataset, Device, ExportOptions, Module, TrainOptions, model_config};
pub(crate) use labels::{LabelCheck, check_class_count};
#[cfg(feature = "npz")]
pub(crate) use labels::{Output, check_guess};
pub(crate) use samples::{check_training_samples, not_finite_loss};

/// Returns the training data and the options with their eval data, both read for this module's model and checked
/// against it.
pub(crate) fn for_training(module: &Module, data: &Dataset, options: &TrainOptions) -> Result<(Dataset, TrainOptions)> {
    let folder = &module.folder;
    let check = |data: Dataset| checked_in_folder(folder, &data, &module.device, || folder.source());
    let data = check(data.for_model(|| model_config::of_folder(folder))?)?;
    let eval_data = options.eval_data.as_ref().map(|other| check(other.matched_to(&data)?)).transpose()?;
    Ok((data, TrainOptions { eval_data, ..options.clone() }))
}

/// Returns the data as it is read for a folder's latest state, and checked against that.
pub(crate) fn for_scoring(folder: &Folder, data: &Dataset, device: &Device) -> Result<Dataset> {
    let data = data.for_model(|| Ok(model_config::of_path(folder.path())?.unwrap_or_default()))?;
    checked_in_folder(folder, &data, device, || {
        crate::export::exported(folder, &Checkpoint::load(&folder.latest_checkpoint())?, &ExportOptions::default())
    })
}

/// `model` is called only if the labels leave any doubt.
fn checked_in_folder(
    folder: &Folder,
    data: &Dataset,
    device: &Device,
    model: impl FnOnce() -> Result<Model>,
) -> Result<Dataset> {
    if !labels::are_in_doubt(data) {
        return Ok(data.clone());
    }
    let description = folder.description();
    let loss = LossOptions {
        kind: description.loss,
        class_axis: description.heads.first().and_then(|head| head.class_axis).map(|axis| axis as i64),
        on: description.scope.ends.clone(),
        fixed_inputs: description.scope.fixed_inputs.clone(),
        ..LossOptions::default()
    };
    LabelCheck { model: &model()?, loss, device }.apply(data)
}
