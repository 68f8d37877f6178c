//! The options of a loss, as users give them.

use std::fmt;
use std::str::FromStr;

use clap::Args;
use qat_base::options::{assignment, non_negative, one_of};
use qat_passes::graph_analysis::OutputKind;
use qat_passes::loss::LossKind;
use serde::{Serialize, Serializer};

/// A loss. Each is a mean over its terms.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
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
    /// The difference from the float model's outputs. It needs no labels.
    Distill,
    /// A loss that you compute, between `Module::forward` and `Module::backward`.
    External,
    /// Connectionist temporal classification: logits for each frame against the int64 input
    /// `labels`, whose rows hold letters and are filled up with -100.
    Ctc,
}

impl Loss {
    const ALL: [Self; 7] = [
        Self::CrossEntropy,
        Self::Mse,
        Self::L1,
        Self::BceWithLogits,
        Self::Ctc,
        Self::Distill,
        Self::External,
    ];

    fn pass_kind(self) -> LossKind {
        match self {
            Self::CrossEntropy => LossKind::CrossEntropy,
            Self::Mse => LossKind::Mse,
            Self::L1 => LossKind::L1,
            Self::BceWithLogits => LossKind::BceWithLogits,
            Self::Ctc => LossKind::Ctc,
            Self::Distill => LossKind::Distill,
            Self::External => LossKind::External,
        }
    }
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Parses `TENSOR=LOSS`.
fn value_with_loss(text: &str) -> Result<(String, Loss), &'static str> {
    let (value, name) = assignment(text)?;
    let is_meant = |loss: &Loss| {
        loss.pass_kind().reads_labels() && *loss != Loss::Ctc && loss.to_string() == name
    };
    let loss = Loss::ALL.into_iter().find(is_meant);
    Ok((
        value,
        loss.ok_or("the loss must be cross-entropy, mse, l1 or bce-with-logits")?,
    ))
}

/// How [`Loss::Distill`] compares an output with the float model's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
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
    /// The sum of KL divergence and squared error, for an output that may or may not hold classes.
    #[serde(rename = "kl+mse")]
    KlAndMse,
    /// The output does not count.
    None,
}

impl Distill {
    const ALL: [Self; 6] = [
        Self::Kl,
        Self::BinaryKl,
        Self::Cosine,
        Self::Mse,
        Self::KlAndMse,
        Self::None,
    ];

    /// Returns the kind of output that is compared in this way.
    fn output_kind(self) -> Option<OutputKind> {
        match self {
            Self::Kl => Some(OutputKind::Classes),
            Self::BinaryKl => Some(OutputKind::Chances),
            Self::Cosine => Some(OutputKind::Embedding),
            Self::Mse => Some(OutputKind::Numbers),
            Self::KlAndMse => Some(OutputKind::ClassesOrNumbers),
            Self::None => None,
        }
    }
}

impl fmt::Display for Distill {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Parses `OUTPUT=KIND`.
fn distilled_output(text: &str) -> Result<(String, Distill), &'static str> {
    let (output, name) = assignment(text)?;
    let kind = Distill::ALL
        .into_iter()
        .find(|kind| kind.to_string() == name);
    Ok((
        output,
        kind.ok_or("the kind must be kl, binary-kl, cosine, mse, kl+mse or none")?,
    ))
}

/// How much each class counts in a label loss. A binary loss has two classes.
///
/// It parses from `balanced`, or from numbers with commas between them.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum ClassWeights {
    /// Each class counts inversely to how often it occurs in the data.
    Balanced,
    /// A number for each class.
    Listed(Vec<f32>),
}

impl FromStr for ClassWeights {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text == "balanced" {
            return Ok(Self::Balanced);
        }
        let weights: Result<_, _> = text
            .split(',')
            .map(|number| non_negative(number.trim()))
            .collect();
        weights.map(Self::Listed).map_err(
            |_| "expected 'balanced', or a number of 0 or more for each class, such as 1,20",
        )
    }
}

impl Serialize for ClassWeights {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Balanced => serializer.serialize_str("balanced"),
            Self::Listed(weights) => serializer.collect_str(&format_args!("{weights:?}")),
        }
    }
}

/// What a loss reads, and how.
#[derive(Clone, Debug, Default, Args, Serialize)]
#[non_exhaustive]
pub struct LossOptions {
    /// The loss: cross-entropy reads the array 'labels', distill only the float model, external is
    /// for your own Rust code, and the others read 'target'. Unless it is given, qat-gen takes
    /// cross-entropy, and other commands what suits the data.
    #[arg(id = "loss", long, value_name = "LOSS", required = false, value_parser = one_of(&Loss::ALL))]
    #[serde(rename = "loss")]
    pub kind: Loss,
    /// The axis of the output that holds the classes. By default it is worked out from the graph.
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub class_axis: Option<i64>,
    /// The class that stands for no letter in the CTC loss. By default it is the `pad_token_id` of a
    /// model that is trained on transcripts, and otherwise 0.
    #[arg(long, value_name = "N")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ctc_blank: Option<u32>,
    /// The values that the loss reads, or the model's own loss; what follows them may be
    /// unsupported. By default it reads the first output, or all for distill. With several values,
    /// each has its own array, named TENSOR_labels or TENSOR_target.
    #[arg(long = "loss-on", value_name = "TENSOR")]
    #[serde(rename = "loss_on")]
    pub on: Vec<String>,
    /// Values that the loss reads, each with a loss of its own: cross-entropy, mse, l1 or
    /// bce-with-logits. They need no `loss_on`.
    #[arg(long = "loss-for", value_name = "TENSOR=LOSS", value_parser = value_with_loss)]
    #[serde(rename = "loss_for", skip_serializing_if = "Vec::is_empty")]
    pub kinds: Vec<(String, Loss)>,
    /// Outputs by name, each with the way in which it imitates the float model's: kl, binary-kl,
    /// cosine, mse, kl+mse or none. By default that follows from the graph. It implies
    /// `loss=distill`, unless a loss is given.
    #[arg(long, value_name = "OUTPUT=KIND", value_parser = distilled_output)]
    pub distill: Vec<(String, Distill)>,
    /// How much each class counts: inversely to its frequency, or a number for each. By default
    /// all count alike.
    #[arg(long, value_name = "balanced|LIST")]
    pub class_weights: Option<ClassWeights>,
    /// Inputs such as switches, each with the one value that it keeps. That settles any If which
    /// depends on it.
    ///
    /// A value is `true`, `false`, a number, or numbers with commas.
    #[arg(long = "fix-input", value_name = "NAME=VALUE", value_parser = assignment)]
    #[serde(rename = "fix_input")]
    pub fixed_inputs: Vec<(String, String)>,
}

/// Returns the options in the form that the graph passes take.
///
/// Balanced class weights are left out, as they follow from the data.
pub fn pass_options(options: &LossOptions) -> qat_passes::loss::LossOptions {
    let mut on = options.on.clone();
    for (name, _) in &options.kinds {
        if !on.contains(name) {
            on.push(name.clone());
        }
    }
    let with_kind = |name: &String| {
        let own = options.kinds.iter().rfind(|(value, _)| value == name);
        let loss = own.map_or(options.kind, |(_, loss)| *loss);
        (name.clone(), loss.pass_kind())
    };
    let mut kind = options.kind.pass_kind();
    let mut kinds: Vec<(String, LossKind)> = on.iter().map(with_kind).collect();
    // Beside a loss without labels they stay, for the passes to refuse.
    let are_alike = kinds.windows(2).all(|pair| pair[0].1 == pair[1].1);
    if options.kinds.is_empty() || kind.reads_labels() && are_alike {
        kind = kinds.first().map_or(kind, |(_, own)| *own);
        kinds.clear();
    }
    let class_weights = match &options.class_weights {
        Some(ClassWeights::Listed(weights)) => weights.clone(),
        Some(ClassWeights::Balanced) | None => Vec::new(),
    };
    qat_passes::loss::LossOptions {
        kind,
        kinds,
        class_axis: options.class_axis,
        ctc_blank: options.ctc_blank.unwrap_or(0),
        on,
        distill: options
            .distill
            .iter()
            .map(|(name, way)| (name.clone(), way.output_kind()))
            .collect(),
        class_weights,
        fixed_inputs: options.fixed_inputs.clone(),
    }
}
