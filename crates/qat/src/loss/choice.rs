//! The loss that suits a model and its data.

use anyhow::{Result, ensure};
use qat_passes::anatomy::Meaning;
use qat_passes::pipeline::Outline;

use crate::{Dataset, Loss, LossOptions};

/// With the reason, as something that the data does, unless the loss is the usual one.
pub fn choose_loss(
    loss: &LossOptions,
    model: &Outline,
    data: &Dataset,
    has_float: bool,
) -> Result<(Loss, Option<&'static str>)> {
    if !loss.distill.is_empty() {
        return Ok((Loss::Distill, None));
    }
    if model.has_own_loss {
        // The kind is then ignored.
        return Ok((Loss::default(), None));
    }
    let prefix = if loss.on.len() > 1 { format!("{}_", loss.on[0]) } else { String::new() };
    let has_no_classes =
        matches!(model.profile.meaning, Meaning::Embedding | Meaning::Detections) && loss.class_axis.is_none();
    let (kind, reason) = match data.arrays.answers(&model.inputs, &prefix) {
        Some("labels") if has_no_classes && has_float => (
            Loss::Distill,
            "has labels, but the model's output holds no classes, so the loss is its distance from the float model's",
        ),
        Some("labels") if model.has_one_number_a_sample && has_binary_labels(model, data) => (
            Loss::BceWithLogits,
            "has labels of 0 and 1 for one score, so the loss is binary cross-entropy; --loss chooses another",
        ),
        Some("labels") => return Ok((Loss::CrossEntropy, None)),
        Some(_) => (Loss::Mse, "has targets and no labels, so the loss is their squared error; --loss chooses another"),
        None => (Loss::Distill, "has no 'labels' or 'target', so the loss is the distance from the float model"),
    };
    ensure!(
        has_float || kind != Loss::Distill,
        "{} has no array named 'labels' or 'target', and no other labels; add them, or name the float model with --float-model",
        data.describe()
    );
    Ok((kind, Some(reason)))
}

fn has_binary_labels(model: &Outline, data: &Dataset) -> bool {
    let labels = data.arrays.labels(&model.inputs).and_then(|labels| labels.whole().ok()?.pop());
    labels.is_some_and(|labels| labels.to_i64().iter().all(|label| [0, 1].contains(label)))
}
