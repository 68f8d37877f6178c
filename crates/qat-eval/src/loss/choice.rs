//! Chooses the loss that suits a model and its data.

use anyhow::{Result, ensure};
use qat_base::ErrorKind;
use qat_data::Dataset;
use qat_passes::graph_analysis::OutputKind;
use qat_passes::pipeline::ModelSignature;

use super::options::{Loss, LossOptions};
use crate::data::describe;

/// A loss, and why it was chosen.
pub struct LossChoice {
    /// The loss.
    pub kind: Loss,
    /// The rest of a sentence whose subject is the data. `None` if the loss is the expected one.
    pub reason: Option<&'static str>,
}

/// Chooses a loss by the arrays that the data has, and by what the model's output holds.
///
/// `has_float_model` says whether there is a model to distil from.
pub fn choose_loss(
    options: &LossOptions,
    model: &ModelSignature,
    data: &Dataset,
    has_float_model: bool,
) -> Result<LossChoice> {
    let expected = |kind| Ok(LossChoice { kind, reason: None });
    if !options.distill.is_empty() {
        return expected(Loss::Distill);
    }
    if model.has_own_loss {
        // The kind is then ignored.
        return expected(Loss::default());
    }
    let prefix = if options.on.len() > 1 {
        format!("{}_", options.on[0])
    } else {
        String::new()
    };
    let has_no_classes = matches!(
        model.profile.meaning,
        OutputKind::Embedding | OutputKind::Detections
    ) && options.class_axis.is_none();
    let (kind, reason) = match data.answers(&model.inputs, &prefix) {
        Some("labels") if has_no_classes && has_float_model => (
            Loss::Distill,
            "has labels, but the model's output holds no classes, \
             so the loss is its distance from the float model's",
        ),
        Some("labels") if model.has_one_number_a_sample && has_binary_labels(model, data) => (
            Loss::BceWithLogits,
            "has labels of 0 and 1 for one score, so the loss is binary cross-entropy; \
             `loss` chooses another",
        ),
        Some("labels") => return expected(Loss::CrossEntropy),
        Some(_) => (
            Loss::Mse,
            "has targets and no labels, so the loss is their squared error; \
             `loss` chooses another",
        ),
        None => (
            Loss::Distill,
            "has no 'labels' or 'target', so the loss is the distance from the float model",
        ),
    };
    ensure!(
        has_float_model || kind != Loss::Distill,
        ErrorKind::InvalidData.error(format!(
            "{} has no array named 'labels' or 'target', and no other labels; \
             add them, or name the float model with `float_model`",
            describe(data)
        ))
    );
    Ok(LossChoice {
        kind,
        reason: Some(reason),
    })
}

fn has_binary_labels(model: &ModelSignature, data: &Dataset) -> bool {
    let labels = data
        .labels(&model.inputs)
        .and_then(|labels| labels.whole().ok()?.pop());
    labels.is_some_and(|labels| labels.to_i64().iter().all(|label| [0, 1].contains(label)))
}
