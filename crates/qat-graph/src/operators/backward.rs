//! The context in which a gradient rule runs.

use std::ops::Deref;

use crate::context::InferenceContext;
use crate::graph::Builder;

/// One forward node, seen from the backward pass. It is also the [`Builder`] that the rule writes
/// to.
///
/// Rules may rely on ranks, but take sizes from `Shape` nodes: one training graph serves every
/// input shape.
pub struct Backward<'a> {
    /// The forward node, and what is known about its inputs.
    pub ctx: InferenceContext<'a>,
    /// The builder that receives the gradient's nodes.
    pub builder: &'a Builder,
    /// The gradient of each output, or `None` where the loss does not depend on it.
    pub output_gradients: Vec<Option<String>>,
    /// Whether each input needs a gradient.
    pub needed: Vec<bool>,
    /// Whether each input holds a quantizer's values, or their roots, and so is often exactly 0.
    pub rounded: Vec<bool>,
    /// The batch size as a float, if the first input is computed from the batch and not from
    /// weights alone.
    pub samples: Option<String>,
}

impl Backward<'_> {
    /// Returns the name of an input.
    pub fn x(&self, index: usize) -> &str {
        self.ctx.name(index)
    }

    /// Returns the name of the first output.
    pub fn y(&self) -> &str {
        &self.ctx.node.outputs[0]
    }

    /// Returns the gradient of the first output.
    pub fn dy(&self) -> String {
        self.output_gradient(0)
    }

    /// Returns the gradient of an output, which is zeros if the loss does not depend on it.
    pub fn output_gradient(&self, index: usize) -> String {
        match &self.output_gradients[index] {
            Some(gradient) => gradient.clone(),
            None => self.zeros(&self.shape(&self.ctx.node.outputs[index])),
        }
    }

    /// Returns the rank of an input.
    pub fn rank(&self, index: usize) -> usize {
        self.ctx.input(index).rank()
    }

    /// Clears `gradient` where the input at `index` is 0, if that input is a rounded one.
    ///
    /// This is for operators whose slope is infinite at 0. A quantizer can round a variance to 0,
    /// with its epsilon, in a model that works all the same.
    pub fn zero_at_pole(&self, gradient: &str, index: usize) -> String {
        if !self.rounded[index] {
            return gradient.into();
        }
        let zero = self.float(0.0);
        let is_at_pole = self.op("Equal", &[self.x(index), &zero]);
        self.op("Where", &[&is_at_pole, &zero, gradient])
    }

    /// Sums a gradient that has the output's shape down to that of a broadcast input.
    pub fn unbroadcast(&self, gradient: &str, index: usize) -> String {
        self.sum_like(gradient, self.x(index))
    }
}

impl Deref for Backward<'_> {
    type Target = Builder;

    fn deref(&self) -> &Builder {
        self.builder
    }
}
