//! The values that the parts of a split graph pass to each other.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::{Context, Result, bail};

use crate::buffer::Buffer;

/// A value between two parts.
#[derive(Clone)]
pub enum Value {
    /// A tensor.
    Tensor(Buffer),
    /// The tensors that a loop or a branch has recorded.
    Tape(Arc<Vec<Buffer>>),
}

impl Value {
    /// Returns the tensor, and refuses a tape.
    pub fn into_tensor(self) -> Result<Buffer> {
        match self {
            Self::Tensor(buffer) => Ok(buffer),
            Self::Tape(_) => bail!("a tape stands where a tensor must"),
        }
    }

    /// Returns the tape, and refuses a tensor.
    pub fn into_tape(self) -> Result<Arc<Vec<Buffer>>> {
        match self {
            Self::Tape(tape) => Ok(tape),
            Self::Tensor(_) => bail!("a tensor stands where a tape must"),
        }
    }
}

/// The values that are alive, by name.
#[derive(Clone)]
pub struct Values(pub HashMap<String, Value>);

impl Values {
    /// Returns a value.
    pub fn get(&self, name: &str) -> Result<&Value> {
        self.0
            .get(name)
            .with_context(|| format!("'{name}' has no value"))
    }

    /// Returns a value that must be a tensor.
    pub fn tensor(&self, name: &str) -> Result<&Buffer> {
        match self.get(name)? {
            Value::Tensor(buffer) => Ok(buffer),
            Value::Tape(_) => bail!("'{name}' is a tape, but must be a tensor"),
        }
    }

    /// Adds values under these names.
    pub fn define<'a>(
        &mut self,
        names: impl IntoIterator<Item = &'a String>,
        values: impl IntoIterator<Item = Value>,
    ) {
        self.0.extend(names.into_iter().cloned().zip(values));
    }

    /// Drops the values with these names.
    pub fn release(&mut self, names: &HashSet<String>) {
        for name in names {
            self.0.remove(name);
        }
    }
}
