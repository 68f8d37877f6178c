//! What a gradient rule works with.

use std::ops::Deref;

use crate::{Builder, Site};

/// One forward node, seen from the backward pass. It is also the [`Builder`] that the rule writes to.
///
/// Rules may rely on ranks, but take sizes from `Shape` nodes: one training graph serves every input shape.
pub struct Backward<'a> {
    pub site: Site<'a>,
    pub builder: &'a Builder,
    /// The gradient of each output; `None` where the loss does not depend on it.
    pub output_gradients: Vec<Option<String>>,
    /// Which inputs need a gradient.
    pub needed: Vec<bool>,
    /// Which inputs hold a quantizer's values, or their roots, and so are often exactly 0.
    pub rounded: Vec<bool>,
    /// The batch size as a float, if the first input is computed from the batch and not from weights alone.
    pub samples: Option<String>,
}

impl Backward<'_> {
    /// The name of an input.
    pub fn x(&self, index: usize) -> &str {
        self.site.name(index)
    }

    /// The name of the first output.
    pub fn y(&self) -> &str {
        &self.site.node.outputs[0]
    }

    /// The gradient of the first output.
    pub fn dy(&self) -> String {
        self.output_gradient(0)
    }

    pub fn output_gradient(&self, index: usize) -> String {
        let zeros = || self.zeros(&self.shape(&self.site.node.outputs[index]));
        self.output_gradients[index].clone().unwrap_or_else(zeros)
    }

    pub fn rank(&self, index: usize) -> usize {
        self.site.input(index).rank()
    }

    /// For an operator whose slope is infinite where this input is 0. A quantizer can round a variance to that, with its
    /// epsilon, in a model that works all the same. Such places pass nothing.
    pub fn off_pole(&self, gradient: &str, index: usize) -> String {
        match self.rounded[index] {
            true => {
                self.op("Where", &[&self.op("Equal", &[self.x(index), &self.float(0.0)]), &self.float(0.0), gradient])
            }
            false => gradient.into(),
        }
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
