//! What all kinds of data have in common.

use std::fmt::Debug;
use std::path::PathBuf;

use anyhow::Result;
use qat_graph::ValueInfo;
use serde::{Deserialize, Serialize};

use crate::DataOptions;
use crate::array::Named;
use crate::matching::{LABELS, TARGET, assign, spare_answer};
use crate::samples::Column;

/// Part of the checkpoint format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Arrays,
    Images,
    /// Of numbers or of texts.
    Table,
}

/// How the contents become a model's inputs.
pub struct Reading<'a> {
    pub options: &'a DataOptions,
    /// Whether a text is its own labels.
    pub predicts_next_token: bool,
    /// Whether all batches of text must have one length.
    pub pads_alike: bool,
    /// Takes what the user should know. It may be told the same again.
    pub tell: &'a dyn Fn(String),
}

pub trait Contents: Debug + Send + Sync {
    /// One for each input.
    fn columns(&self, inputs: &[ValueInfo], reading: &Reading) -> Result<Vec<Column>>;

    /// See [`Dataset::answers`](crate::Dataset::answers).
    fn answers(&self, inputs: &[ValueInfo], prefix: &str, reading: &Reading) -> Option<&'static str>;

    /// The array or the column of this very name.
    fn named(&self, _name: &str) -> Option<Named> {
        None
    }
}

#[derive(Debug)]
pub struct Found {
    pub contents: Box<dyn Contents>,
    /// Those that were read beside the path itself.
    pub files: Vec<PathBuf>,
    /// The names behind the labels, if they had any.
    pub classes: Vec<String>,
    /// The names of a table's columns, in the order in which they feed an input.
    pub column_order: Vec<String>,
    pub notices: Vec<String>,
}

impl Found {
    pub fn new(contents: impl Contents + 'static) -> Self {
        let (files, classes, column_order, notices) = Default::default();
        Self { contents: Box::new(contents), files, classes, column_order, notices }
    }
}

impl Contents for Vec<Named> {
    fn columns(&self, inputs: &[ValueInfo], _: &Reading) -> Result<Vec<Column>> {
        Ok(assign(self, inputs)?.into_iter().map(|(_, column)| column).collect())
    }

    fn answers(&self, inputs: &[ValueInfo], prefix: &str, _: &Reading) -> Option<&'static str> {
        let is_there = |noun: &&str| self.named(&format!("{prefix}{noun}")).is_some();
        [LABELS, TARGET].into_iter().find(is_there).or_else(|| spare_answer(self, inputs))
    }

    fn named(&self, name: &str) -> Option<Named> {
        self.iter().find(|array| array.name == name).cloned()
    }
}
