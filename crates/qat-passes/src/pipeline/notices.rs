//! Tells the user how the loss reads the model, and what is kept from training.

use std::collections::HashSet;

use crate::loss::{Head, LossKind, LossOptions};

/// The circumstances of a loss that decide what is said about its heads.
pub struct LossSetting<'a> {
    /// The user's options.
    pub options: &'a LossOptions,
    /// How many outputs the model has.
    pub output_count: usize,
    /// The share of distillation in each term of a label loss. It is 0 without a teacher.
    pub distill_weight: f32,
}

impl LossSetting<'_> {
    /// Says how the loss reads a head, where the user may not expect it.
    pub fn notices(&self, head: &Head) -> Vec<String> {
        let output = &head.output;
        let kind = head.loss(self.options.kind);
        let mut notices = Vec::new();
        if kind.reads_labels() && self.options.on.is_empty() && self.output_count > 1 {
            notices.push(format!(
                "the labels are for the first output only, '{output}'; `loss_on` chooses others"
            ));
        }
        if let Some(operator) = &head.logits_of {
            notices.push(format!(
                "'{output}' comes from a {operator}, so the loss reads its logits"
            ));
        }
        if kind == LossKind::Distill
            && let Some(profile) = &head.profile
        {
            let meaning = profile.meaning;
            let padding = match &profile.mask {
                Some(mask) => format!(", where '{mask}' shows no padding"),
                None => String::new(),
            };
            notices.push(format!(
                "'{output}' is distilled by {meaning}{padding}; `distill` chooses another way"
            ));
        } else if self.distill_weight > 0.0 {
            let weight = self.distill_weight;
            let way = match kind {
                LossKind::CrossEntropy | LossKind::Ctc => "KL divergence",
                LossKind::BceWithLogits => "binary KL divergence",
                _ => "its difference from the float model's",
            };
            notices.push(format!(
                "'{output}' is also distilled, by {way}, as {weight} of the loss"
            ));
        }
        notices
    }
}

/// Says that an output without labels is held to the teacher's.
pub fn held_notice(head: &Head) -> Option<String> {
    let meaning = head.profile.as_ref()?.meaning;
    Some(format!(
        "'{}' has no labels, so it is held to what it was, by {meaning}",
        head.output
    ))
}

/// Says that pruned weights keep their zeros, if any of the parameters is pruned.
pub fn pruning_notice(parameters: &[String], pruned: &HashSet<String>) -> Option<String> {
    let first = parameters.iter().find(|name| pruned.contains(*name))?;
    let count = pruned.len();
    Some(format!(
        "pruned weights keep their zeros: {count}, such as '{first}'; \
         `train_zeros` lets those train"
    ))
}
