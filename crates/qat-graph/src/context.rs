//! A node together with what is known about its inputs.

use anyhow::{Context, Result, ensure};

use crate::fact::Fact;
use crate::graph::Node;
use crate::tensor::Tensor;

/// A node together with what is known about its inputs. Shape rules, expansions and kernels all
/// start from it.
pub struct InferenceContext<'a> {
    /// The node itself.
    pub node: &'a Node,
    /// What is known about each input, or `None` where it was left out.
    pub inputs: Vec<Option<&'a Fact>>,
}

impl<'a> InferenceContext<'a> {
    /// Returns an input that the operator requires.
    ///
    /// # Panics
    ///
    /// Panics if it was left out, which `operators::check` rules out for a required one.
    pub fn input(&self, index: usize) -> &'a Fact {
        self.optional(index).expect("a required input")
    }

    /// Returns an input, unless it was left out.
    pub fn optional(&self, index: usize) -> Option<&'a Fact> {
        self.inputs.get(index).copied().flatten()
    }

    /// Returns all the inputs that were not left out.
    pub fn present(&self) -> impl Iterator<Item = &'a Fact> + '_ {
        self.inputs.iter().copied().flatten()
    }

    /// Returns the name of an input, which is empty if it was left out.
    pub fn name(&self, index: usize) -> &'a str {
        self.node.input(index).unwrap_or_default()
    }

    /// Returns a required input, and refuses it unless it holds floats.
    pub fn float_input(&self, index: usize) -> Result<&'a Fact> {
        let fact = self.input(index);
        ensure!(
            fact.dtype.is_float(),
            "its input '{}' is {}, but must be float",
            self.name(index),
            fact.dtype
        );
        Ok(fact)
    }

    /// Returns the value of an input, and refuses it unless it follows from constants and shapes.
    pub fn value(&self, index: usize) -> Result<&'a Tensor> {
        let value = self.optional(index).and_then(|fact| fact.value.as_ref());
        value.with_context(|| {
            format!(
                "its input '{}' must follow from constants and shapes",
                self.name(index)
            )
        })
    }

    /// Returns the value of an optional input of integers, under the rule of
    /// [`InferenceContext::value`].
    pub fn ints(&self, index: usize) -> Result<Option<Vec<i64>>> {
        if self.optional(index).is_none() {
            return Ok(None);
        }
        Ok(Some(self.value(index)?.to_i64().into_owned()))
    }

    /// Returns the `axis` attribute, or else `default`, as an axis of the first input.
    pub fn axis(&self, default: i64) -> Result<usize> {
        self.input(0).axis(self.node.int("axis").unwrap_or(default))
    }
}
