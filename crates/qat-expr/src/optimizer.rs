//! Describes an optimizer's update of many parameters, for the kernels that carry it out.

/// The hyperparameters of AdamW and SGD. Each rule ignores those of the other.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Hyperparameters {
    /// AdamW's decay rate for the gradient's running mean.
    pub beta1: f32,
    /// AdamW's decay rate for the running mean of the gradient's square.
    pub beta2: f32,
    /// The term that keeps AdamW's divisor away from zero.
    pub epsilon: f32,
    /// SGD's decay rate for its velocity.
    pub momentum: f32,
    /// The weight decay, which is decoupled from the gradient in AdamW and part of it in SGD.
    pub weight_decay: f32,
    /// The factor on the learning rate for this parameter.
    pub rate_factor: f32,
    /// Whether AdamW adds epsilon before the bias correction, and decays the weight after its step.
    /// ONNX Runtime calls this `adam_mode` 1.
    pub decays_last: bool,
    /// Whether AdamW corrects the bias that its running means have from starting at zero.
    pub corrects_bias: bool,
}

/// One optimizer step for many parameters.
///
/// Its operands are the learning rate, the step number and the gradients' factor, and then each
/// parameter's gradient, value and state. Its results are each parameter's new value and state.
#[derive(Clone, Debug)]
pub struct Update {
    /// Whether the rule is AdamW. Otherwise it is SGD.
    pub is_adamw: bool,
    /// The hyperparameters that all parameters share. The weight decay and the learning rate's
    /// factor come from each [`Parameter`] instead.
    pub settings: Hyperparameters,
    /// The number of results for each parameter: its value and its state tensors.
    pub tensors: usize,
    /// The parameters, in the order of the operands.
    pub parameters: Vec<Parameter>,
    /// Whether an earlier step has read all the gradients, to find their norm.
    pub follows_norm: bool,
}

/// What an [`Update`] does differently for each parameter.
#[derive(Clone, Debug)]
pub struct Parameter {
    /// The parameter's name, for messages.
    pub name: String,
    /// The parameter's weight decay.
    pub weight_decay: f32,
    /// The factor on the learning rate for this parameter.
    pub rate_factor: f32,
    /// The range that the parameter stays in, if it is a learned scale. A scale moves in the log
    /// domain: its logarithm changes by the step that a weight of 0 would take.
    pub scale_range: Option<(f32, f32)>,
}
