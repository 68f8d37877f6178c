//! Points a loss at real numbers where the model's output holds quantized integers.

use crate::analysis::AnalyzedModel;
use crate::loss::LossOptions;

/// The model to which a loss is added, and the options that name its values.
pub struct LossSubject {
    /// The model, in the loss's scope.
    pub model: AnalyzedModel,
    /// The user's options, with any quantized output replaced by its real counterpart.
    pub loss: LossOptions,
    /// The name of the output that was added to dequantize the user's, if one was.
    pub real_output: Option<String>,
}

impl LossSubject {
    /// Chooses the variant of a model that this loss can read.
    pub fn new(model: &AnalyzedModel, loss: &LossOptions) -> Self {
        let model = model.with_scope(&loss.scope());
        let mut loss = loss.clone();
        let Some(output) = model.real_output() else {
            return Self {
                model,
                loss,
                real_output: None,
            };
        };
        loss.on = vec![output.real.clone()];
        for (name, _) in &mut loss.distill {
            if *name == output.quantized {
                name.clone_from(&output.real);
            }
        }
        Self {
            model: output.model.clone(),
            loss,
            real_output: Some(output.real.clone()),
        }
    }
}
