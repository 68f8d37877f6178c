//! A place where an engine's optimizer mishandles a valid model, and how to prevent that.

use qat_graph::{Node, Tensor};

use crate::finding::Verdict;

/// A place where an optimizer turns a valid QDQ graph into one that fails or computes other values.
pub struct Hazard<'a> {
    /// The node that the optimizer would mishandle.
    pub node: &'a Node,
    /// Whether the model would be refused, or would compute other values.
    pub verdict: Verdict,
    /// What the optimizer would do.
    pub reason: String,
    /// The node and input before which a barrier keeps the optimizer away.
    pub barrier: (&'a Node, usize),
    /// A remedy that changes only numbers, and so keeps the integer kernel.
    pub remedy: Option<Remedy<'a>>,
}

/// A change of numbers that removes a hazard.
pub enum Remedy<'a> {
    /// Brings this int8 constant within the reduced range.
    Narrow(&'a str),
    /// Rounds the float bias of the hazard's node as onnxruntime would.
    RoundBias {
        /// The position of the bias among the node's inputs.
        index: usize,
        /// The scales to round it to: one, or one for each element.
        scales: Vec<f32>,
        /// Whether its values lie on those steps already.
        is_rounded: bool,
    },
    /// Gives a scale this value, which differs in its last bits.
    SetScale(&'a str, Tensor),
    /// Turns the hazard's QuantizeLinear, and the DequantizeLinear nodes that read it, from int8
    /// into uint8.
    MakeUnsigned,
}

impl<'a> Hazard<'a> {
    /// Makes a hazard that only a barrier prevents.
    pub(crate) fn new(
        node: &'a Node,
        verdict: Verdict,
        reason: impl Into<String>,
        barrier: (&'a Node, usize),
    ) -> Self {
        Self {
            node,
            verdict,
            reason: reason.into(),
            barrier,
            remedy: None,
        }
    }

    /// Whether the numbers that the model has now come to no harm, although training could change
    /// that.
    pub fn is_harmless_now(&self) -> bool {
        matches!(
            self.remedy,
            Some(Remedy::RoundBias {
                is_rounded: true,
                ..
            })
        )
    }
}
