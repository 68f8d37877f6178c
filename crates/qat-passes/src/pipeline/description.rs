//! The record of what the passes found and decided, which is kept with the artifacts.

use std::collections::HashSet;

use crate::loss::{Head, LossKind};
use crate::normalize::Scope;
use crate::optimizer::OptimizerKind;
use crate::quantizers::{Quantizer, Ties};

/// Counts the releases that turned the same model and options into other artifacts. The first
/// release of format 1 wrote no such number, and counts as 0.
pub const REVISION: u32 = 1;

/// What the passes found and decided. Training and export read it in place of the model.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Description {
    /// The [`REVISION`] of the passes that wrote the artifacts.
    pub revision: u32,
    /// The kind of loss that the graphs compute.
    pub loss: LossKind,
    /// The outputs that the loss reads. There are none if the model computes its own loss.
    pub heads: Vec<Head>,
    /// The update rule of the optimizer graph.
    pub optimizer: OptimizerKind,
    /// The inputs that come from the data: the model's own, then labels or targets.
    pub data_inputs: Vec<String>,
    /// The values that the training and eval graphs return at the user's request.
    pub extra_outputs: Vec<String>,
    /// The tensors of the checkpoint that train, learned scales included.
    pub parameters: Vec<String>,
    /// Each FakeQuant, and where in the source it came from.
    pub quantizers: Vec<Quantizer>,
    /// The scales and zero points that follow from others.
    pub ties: Ties,
    /// Whether the int8 weights train within a narrower range than the model enforces.
    pub reduced_range: bool,
    /// For artifacts that came from ONNX Runtime, the frozen tensors that its graphs take from its
    /// checkpoint.
    pub ort_frozen: Option<Vec<String>>,
    /// The part of the model that the graphs cover.
    pub scope: Scope,
    /// The class weights that the graphs hold, if any.
    pub class_weights: Vec<f32>,
    /// Whether each run weighs the classes by their counts in its data, unless it is told
    /// otherwise.
    pub balances_classes: bool,
    /// Decisions that the user should know of.
    pub notices: Vec<String>,
}

impl Description {
    /// Whether the scale of any quantizer trains.
    pub fn learns_scales(&self) -> bool {
        let parameters: HashSet<&String> = self.parameters.iter().collect();
        self.quantizers
            .iter()
            .any(|quantizer| parameters.contains(&quantizer.scale))
    }
}
