//! Chooses the loss that suits a model and its data.

use anyhow::{Result, ensure};
use qat_base::ErrorKind;
use qat_data::Dataset;
use qat_graph::{DType, ValueInfo};
use qat_passes::graph_analysis::OutputKind;
use qat_passes::pipeline::{ModelSignature, ValueSignature};

use super::options::{Loss, LossOptions};
use crate::data::describe;

/// So many samples show whether an output's answers are all 0 or 1.
const SAMPLES_SEEN: usize = 1024;

/// A loss, and why it was chosen.
pub struct LossChoice {
    /// The options, with the chosen loss.
    pub options: LossOptions,
    /// The rest of a sentence whose subject is the data. `None` if the loss is the expected one.
    pub reason: Option<String>,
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
    let choice = |kind, reason| LossChoice {
        options: LossOptions {
            kind,
            ..options.clone()
        },
        reason,
    };
    let expected = |kind| Ok(choice(kind, None));
    if !options.distill.is_empty() && options.kinds.is_empty() {
        return expected(Loss::Distill);
    }
    if model.has_own_loss {
        // The kind is then ignored.
        return expected(Loss::default());
    }
    let has_answers = |value: &ValueSignature| {
        let prefix = format!("{}_", value.name);
        data.answers(&model.inputs, &prefix).is_some()
    };
    let has_several = model.values.len() > 1 && model.values.iter().any(has_answers);
    if has_several || !options.kinds.is_empty() {
        return Ok(choose_for_each(options, model, data));
    }
    let answers = data.answers(&model.inputs, "");
    let answers = answers.filter(|_| model.values.len() == 1);
    let has_no_classes = matches!(
        model.profile.meaning,
        OutputKind::Embedding | OutputKind::Detections
    ) && options.class_axis.is_none();
    let (kind, reason) = match answers {
        Some("labels") if data.is_for_ctc() => (
            Loss::Ctc,
            "has texts for a CTC model, so the loss is CTC; `loss` chooses another",
        ),
        Some("labels") if has_no_classes && has_float_model => (
            Loss::Distill,
            "has labels, but the model's output holds no classes, \
             so the loss is its distance from the float model's",
        ),
        Some("labels") if model.has_one_number_a_sample && are_binary(model, data, "labels") => (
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
    Ok(choice(kind, Some(reason.into())))
}

/// Chooses a loss for each value that the options give none.
fn choose_for_each(options: &LossOptions, model: &ModelSignature, data: &Dataset) -> LossChoice {
    let mut chosen = options.clone();
    let mut reasons = Vec::new();
    let is_open = |value: &&ValueSignature| {
        model.values.len() > 1 && options.kinds.iter().all(|(name, _)| *name != value.name)
    };
    for value in model.values.iter().filter(is_open) {
        let loss = loss_for(value, model, data);
        chosen.kinds.push((value.name.clone(), loss));
        reasons.push(format!("{loss} for '{}'", value.name));
    }
    let mut losses = chosen.kinds.iter().map(|(_, loss)| *loss);
    chosen.kind = losses.next().unwrap_or_default();
    let are_alike = losses.all(|loss| loss == chosen.kind);
    let is_expected = reasons.is_empty() || are_alike && chosen.kind == Loss::CrossEntropy;
    if are_alike {
        chosen.kinds.clone_from(&options.kinds);
    }
    let reason = format!(
        "has arrays that suit the loss {}; `loss_for` chooses another",
        reasons.join(", ")
    );
    LossChoice {
        options: chosen,
        reason: (!is_expected).then_some(reason),
    }
}

/// Returns the loss for one of several values. Without an array for it, that is the loss whose
/// array the error should ask for.
fn loss_for(value: &ValueSignature, model: &ModelSignature, data: &Dataset) -> Loss {
    let prefix = format!("{}_", value.name);
    let noun = data.answers(&model.inputs, &prefix);
    let may_be_binary = match noun {
        Some("labels") => value.has_one_number_a_sample,
        _ => value.meaning == OutputKind::Chances,
    };
    match noun {
        Some(noun) if may_be_binary && are_binary(model, data, &format!("{prefix}{noun}")) => {
            Loss::BceWithLogits
        }
        Some("labels") => Loss::CrossEntropy,
        None if !value.has_one_number_a_sample && value.meaning != OutputKind::Numbers => {
            Loss::CrossEntropy
        }
        _ => Loss::Mse,
    }
}

/// Whether the labels or targets of this name are all 0 or 1, as far as some samples show.
fn are_binary(model: &ModelSignature, data: &Dataset, name: &str) -> bool {
    let input = ValueInfo {
        shape: None,
        ..ValueInfo::new(name, DType::Float32, [])
    };
    let check = || {
        let all = data.select(&[&model.inputs[..], &[input]].concat())?;
        let answers = all.only(name);
        let count = answers.count()?;
        for row in (0..count).step_by(count.div_ceil(SAMPLES_SEEN)) {
            let values = answers.batch(&[row])?.remove(0).into_f32();
            if values.iter().any(|value| ![0.0, 1.0].contains(value)) {
                return Ok(false);
            }
        }
        anyhow::Ok(true)
    };
    check().unwrap_or(false)
}
