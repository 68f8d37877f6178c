//! What a run minimizes: the options, the choice among them, and the weights of samples and classes.

mod choice;
mod data_check;
mod objective;
mod session;

use qat_passes::anatomy::Meaning;
use qat_passes::loss::LossKind;

pub(crate) use choice::choose_loss;
pub(crate) use data_check::check_data;
pub(crate) use objective::{Objective, ensure_has_classes};
pub(crate) use session::LossSession;

/// A loss. Each is a mean over its terms.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Loss {
    /// Softmax cross-entropy against the int64 input `labels`. The label -100 is ignored.
    #[default]
    CrossEntropy,
    /// Squared error against the float input `target`.
    Mse,
    /// Absolute error against `target`.
    L1,
    /// Binary cross-entropy of logits against `target`.
    BceWithLogits,
    /// The difference from the [float model](crate::GenerateOptions::float_model)'s outputs. It needs no labels.
    Distill,
    /// One that you compute, between [`Module::forward`](crate::Module::forward) and
    /// [`Module::backward`](crate::Module::backward).
    External,
}

/// How [`Loss::Distill`] compares an output with the float model's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Distill {
    /// KL divergence, for classes.
    Kl,
    /// Binary KL divergence, for sigmoid scores or their logits.
    BinaryKl,
    /// Cosine distance, for embeddings.
    Cosine,
    /// Squared error, normalized per channel.
    Mse,
    /// The sum of the first and the last, for an output that may or may not hold classes.
    KlAndMse,
    /// The output does not count.
    None,
}

/// How much each class counts in a label loss. A binary loss has two classes.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum ClassWeights {
    /// Inversely to how often it occurs in the data.
    Balanced,
    /// A number for each class.
    Listed(Vec<f32>),
}

/// What a loss reads, and how.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LossOptions {
    /// Which loss.
    pub kind: Loss,
    /// The axis of the output that holds the classes. `None` works it out from the graph.
    pub class_axis: Option<i64>,
    /// The values that the loss reads, instead of the outputs. What follows them may be unsupported. With several,
    /// each has its own input, named `<value>_labels` or `<value>_target`. A single number is taken as the loss itself.
    pub on: Vec<String>,
    /// Outputs by name, each with a way to distil it other than the one that follows from the graph.
    pub distill: Vec<(String, Distill)>,
    /// `None` counts all classes alike.
    pub class_weights: Option<ClassWeights>,
    /// Inputs such as switches, each with the value that it keeps: `true`, `false`, a number, or numbers with commas.
    pub fixed_inputs: Vec<(String, String)>,
}

impl LossOptions {
    pub(crate) fn to_pass_options(&self) -> qat_passes::loss::LossOptions {
        let kind = match self.kind {
            Loss::CrossEntropy => LossKind::CrossEntropy,
            Loss::Mse => LossKind::Mse,
            Loss::L1 => LossKind::L1,
            Loss::BceWithLogits => LossKind::BceWithLogits,
            Loss::Distill => LossKind::Distill,
            Loss::External => LossKind::External,
        };
        let meaning = |way: Distill| match way {
            Distill::Kl => Some(Meaning::Classes),
            Distill::BinaryKl => Some(Meaning::Chances),
            Distill::Cosine => Some(Meaning::Embedding),
            Distill::Mse => Some(Meaning::Numbers),
            Distill::KlAndMse => Some(Meaning::ClassesOrNumbers),
            Distill::None => None,
        };
        qat_passes::loss::LossOptions {
            kind,
            class_axis: self.class_axis,
            on: self.on.clone(),
            distill: self.distill.iter().map(|(name, way)| (name.clone(), meaning(*way))).collect(),
            class_weights: if let Some(ClassWeights::Listed(weights)) = &self.class_weights {
                weights.clone()
            } else {
                Vec::new()
            },
            fixed_inputs: self.fixed_inputs.clone(),
        }
    }
}
