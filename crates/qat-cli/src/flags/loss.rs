use clap::{Args, ValueEnum};
use qat::{ClassWeights, Distill, Metric};

use super::non_negative;

pub const METRICS: [Metric; 8] = {
    use Metric::*;
    [Accuracy, BalancedAccuracy, F1, Auc, Perplexity, Cosine, Agreement, Loss]
};

#[derive(Args)]
pub struct LossFlags {
    /// The loss: cross-entropy reads the array `labels`, distill only the float model, external is for your own Rust
    /// code, and the others read `target` [default: cross-entropy in qat-gen, and otherwise what suits the data]
    #[arg(long)]
    loss: Option<Loss>,
    /// The value that the loss reads, or the model's own loss; what follows it may be unsupported [default: the first
    /// output, or all for distill]. If repeated, each value has its own array, named TENSOR_labels or TENSOR_target
    #[arg(long, value_name = "TENSOR")]
    loss_on: Vec<String>,
    /// The axis of the output that holds the classes [default: worked out from the graph]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    class_axis: Option<i64>,
    /// How an output imitates the float model's: kl, binary-kl, cosine, mse, kl+mse or none. Without --loss, it
    /// implies --loss distill. May be repeated [default: worked out from the graph]
    #[arg(long, value_name = "OUTPUT=KIND", value_parser = distill)]
    distill: Vec<(String, Distill)>,
    /// How much each class counts: inversely to its frequency, or a number for each
    #[arg(long, value_name = "balanced|LIST", value_parser = class_weights)]
    class_weights: Option<ClassWeights>,
    #[command(flatten)]
    switches: SwitchFlags,
}

#[derive(Args)]
pub struct SwitchFlags {
    /// Give an input such as a switch one value, which settles any If that depends on it. May be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = assignment)]
    pub fix_input: Vec<(String, String)>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Loss {
    CrossEntropy,
    Mse,
    L1,
    BceWithLogits,
    Distill,
    External,
}

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.rsplit_once('=').ok_or("expected a name, '=' and a value")?;
    Ok((name.into(), value.into()))
}

fn distill(text: &str) -> Result<(String, Distill), &'static str> {
    let (output, kind) = assignment(text)?;
    let kind = match kind.as_str() {
        "kl" => Distill::Kl,
        "binary-kl" => Distill::BinaryKl,
        "cosine" => Distill::Cosine,
        "mse" => Distill::Mse,
        "kl+mse" => Distill::KlAndMse,
        "none" => Distill::None,
        _ => return Err("the kind must be kl, binary-kl, cosine, mse, kl+mse or none"),
    };
    Ok((output, kind))
}

pub fn class_weights(text: &str) -> Result<ClassWeights, &'static str> {
    if text == "balanced" {
        return Ok(ClassWeights::Balanced);
    }
    let listed = text.split(',').map(|number| non_negative(number.trim())).collect::<Result<_, _>>();
    listed
        .map(ClassWeights::Listed)
        .map_err(|_| "expected 'balanced', or a number of 0 or more for each class, such as 1,20")
}

impl LossFlags {
    pub fn names_kind(&self) -> bool {
        self.loss.is_some()
    }

    pub fn options(self) -> qat::LossOptions {
        let mut options = qat::LossOptions::default();
        options.kind = match self.loss {
            None if !self.distill.is_empty() => qat::Loss::Distill,
            None | Some(Loss::CrossEntropy) => qat::Loss::CrossEntropy,
            Some(Loss::Mse) => qat::Loss::Mse,
            Some(Loss::L1) => qat::Loss::L1,
            Some(Loss::BceWithLogits) => qat::Loss::BceWithLogits,
            Some(Loss::Distill) => qat::Loss::Distill,
            Some(Loss::External) => qat::Loss::External,
        };
        (options.class_axis, options.on, options.distill) = (self.class_axis, self.loss_on, self.distill);
        (options.class_weights, options.fixed_inputs) = (self.class_weights, self.switches.fix_input);
        options
    }
}
