//! A node together with what is known about its inputs.

use anyhow::{Context, Result, ensure};

use super::Fact;
use crate::{Node, Tensor};

pub struct Site<'a> {
    pub node: &'a Node,
    pub inputs: Vec<Option<&'a Fact>>,
}

impl<'a> Site<'a> {
    /// An input that the operator requires. `operators::check` has seen that it is there.
    pub fn input(&self, index: usize) -> &'a Fact {
        self.optional(index).expect("a required input")
    }

    pub fn optional(&self, index: usize) -> Option<&'a Fact> {
        self.inputs.get(index).copied().flatten()
    }

    pub fn present(&self) -> impl Iterator<Item = &'a Fact> + '_ {
        self.inputs.iter().copied().flatten()
    }

    /// The name of an input; empty if it was left out.
    pub fn name(&self, index: usize) -> &'a str {
        self.node.input(index).unwrap_or_default()
    }

    pub fn float_input(&self, index: usize) -> Result<&'a Fact> {
        let fact = self.input(index);
        ensure!(fact.dtype.is_float(), "its input '{}' is {}, but must be float", self.name(index), fact.dtype);
        Ok(fact)
    }

    /// The value of an input that must follow from constants and shapes.
    pub fn value(&self, index: usize) -> Result<&'a Tensor> {
        let value = self.optional(index).and_then(|fact| fact.value.as_ref());
        value.with_context(|| format!("its input '{}' must follow from constants and shapes", self.name(index)))
    }

    /// Like [`Site::value`], for an optional input of integers.
    pub fn ints(&self, index: usize) -> Result<Option<Vec<i64>>> {
        self.optional(index).map(|_| Ok(self.value(index)?.to_i64().into_owned())).transpose()
    }

    /// The `axis` attribute, as an axis of the first input.
    pub fn axis(&self, default: i64) -> Result<usize> {
        self.input(0).axis(self.node.int("axis").unwrap_or(default))
    }
}
