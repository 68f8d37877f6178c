//! The attributes that an operator accepts, and how a node's are checked against them.

use anyhow::{Context, Result};

use crate::graph::{AttributeValue, Node};

/// An attribute that an operator accepts, by type and name.
#[derive(Clone, Copy)]
pub enum Declared {
    /// An integer, which may also stand for a switch.
    Int(&'static str),
    /// A list of integers.
    Ints(&'static str),
    /// A float.
    Float(&'static str),
    /// A list of floats.
    Floats(&'static str),
    /// Any string.
    Text(&'static str),
    /// A list of strings.
    Texts(&'static str),
    /// A string that must be one of those listed.
    Choice(&'static str, &'static [&'static str]),
    /// A tensor.
    Value(&'static str),
    /// A graph.
    Subgraph(&'static str),
}

impl Declared {
    /// Returns the attribute's name.
    pub fn name(self) -> &'static str {
        match self {
            Self::Int(name)
            | Self::Ints(name)
            | Self::Float(name)
            | Self::Floats(name)
            | Self::Text(name)
            | Self::Texts(name)
            | Self::Choice(name, _)
            | Self::Value(name)
            | Self::Subgraph(name) => name,
        }
    }

    /// Says why the attribute cannot have this value, or returns `None` if it can.
    pub(super) fn problem_with(self, value: &AttributeValue) -> Option<String> {
        use AttributeValue as Given;
        match (self, value) {
            (Self::Choice(_, choices), Given::Text(text)) if choices.contains(&text.as_str()) => {
                None
            }
            (Self::Choice(name, choices), Given::Text(text)) => Some(format!(
                "{name} = '{text}' is not supported (only {})",
                choices.join(", ")
            )),
            (Self::Int(_), Given::Int(_))
            | (Self::Ints(_), Given::Ints(_))
            | (Self::Float(_), Given::Float(_))
            | (Self::Floats(_), Given::Floats(_))
            | (Self::Text(_), Given::Text(_))
            | (Self::Texts(_), Given::Texts(_))
            | (Self::Value(_), Given::Tensor(_))
            | (Self::Subgraph(_), Given::Graph(_)) => None,
            _ => Some(format!(
                "the attribute '{}' has the wrong type",
                self.name()
            )),
        }
    }
}

/// Reads a required attribute that counts something, and so must be at least 1.
pub fn positive_count(node: &Node, name: &str) -> Result<usize> {
    let count = node
        .int(name)
        .with_context(|| format!("it lacks the attribute '{name}'"))?;
    usize::try_from(count)
        .ok()
        .filter(|&count| count > 0)
        .with_context(|| format!("{name} = {count} is not valid"))
}

/// Reads an attribute as [`positive_count`] does, or returns `default` if the node lacks it.
pub fn count_or(node: &Node, name: &str, default: usize) -> Result<usize> {
    match node.attribute(name) {
        Some(_) => positive_count(node, name),
        None => Ok(default),
    }
}
