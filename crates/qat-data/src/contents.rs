//! What all kinds of data have in common.

use std::fmt::Debug;
use std::path::PathBuf;

use anyhow::Result;
use qat_graph::ValueInfo;

use crate::array::NamedArray;
use crate::classes::Classes;
use crate::column::Column;
use crate::model_config::ModelConfig;
use crate::options::DataOptions;
use crate::preprocessing::{AnswerColumns, TokenizerSettings};
use crate::text_output::Target;

/// How the contents become a model's inputs.
pub struct Reading<'a> {
    /// The given options, completed by the stored ones.
    pub options: &'a DataOptions,
    /// What the model says about its data.
    pub config: &'a ModelConfig,
    /// Whether a text is its own labels.
    pub predicts_next_token: bool,
    /// Whether the model's answer at a token depends on no later one.
    pub is_causal: bool,
    /// Whether all batches of text must have one length.
    pub pads_alike: bool,
    /// Whether arrays are taken as they are, with no search for their samples.
    pub is_one_run: bool,
    /// Takes what the user should know. It may be told the same again.
    pub tell: &'a dyn Fn(String),
}

/// What a file holds, which each kind of data turns into a model's inputs in its own way.
pub trait Contents: Debug + Send + Sync {
    /// Returns a column for each input. Unless they [hold arrays](Contents::holds_arrays), the
    /// contents are asked for inputs whose first axis counts the samples.
    fn columns(&self, inputs: &[ValueInfo], reading: &Reading) -> Result<Vec<Column>>;

    /// Whether the contents have shapes of their own, from which they settle each input's layout.
    fn holds_arrays(&self) -> bool {
        false
    }

    /// Whether one sample of the contents fills a model's only input, which has no batch axis.
    fn is_unbatched(&self, _input: &ValueInfo) -> bool {
        false
    }

    /// Whether they are arrays that these inputs take as they are.
    fn fits_one_run(&self, _inputs: &[ValueInfo]) -> bool {
        false
    }

    /// See [`Dataset::answers`](crate::Dataset::answers).
    fn answers(
        &self,
        inputs: &[ValueInfo],
        prefix: &str,
        reading: &Reading,
    ) -> Option<&'static str>;

    /// Returns the array or the column of this very name.
    fn named(&self, _name: &str) -> Option<NamedArray> {
        None
    }

    /// Returns for each sample in the file the text that a model should write, if that is known.
    /// Contents that have no such texts return none at all.
    fn target_texts(
        &self,
        _inputs: &[ValueInfo],
        _reading: &Reading,
    ) -> Result<Vec<Option<String>>> {
        Ok(Vec::new())
    }

    /// Returns the target of each sample in the file, if they have been given any.
    fn targets(&self) -> Option<&[Target]> {
        None
    }

    /// See [`Dataset::label_guess`](crate::Dataset::label_guess).
    fn label_guess(&self, _inputs: &[ValueInfo], _reading: &Reading) -> Option<LabelGuess> {
        None
    }
}

/// A table's column that is taken for the labels only because no other holds whole numbers.
#[derive(Clone, Debug)]
pub struct LabelGuess {
    /// The name of the column.
    pub column: String,
    /// Its least value.
    pub least: f64,
    /// Its greatest value.
    pub greatest: f64,
    /// Whether it is the table's last column, where labels usually stand.
    pub is_last: bool,
    /// Whether a wrong guess would also feed the model the wrong columns.
    pub shifts_features: bool,
}

/// What a reader has found.
#[derive(Debug)]
pub struct Found {
    /// The data itself.
    pub contents: Box<dyn Contents>,
    /// The files that were read beside the path itself.
    pub files: Vec<PathBuf>,
    /// The names behind the labels, if they had any.
    pub classes: Option<Classes>,
    /// Whether it holds arrays of bytes, which may be pixels.
    pub has_byte_arrays: bool,
    /// The names of a table's columns, in the order in which they feed an input.
    pub column_order: Vec<String>,
    /// The columns of a table that hold the labels or targets.
    pub answer_columns: Option<AnswerColumns>,
    /// How the tokenizer is used, if the data is text.
    pub tokenizer_settings: Option<TokenizerSettings>,
    /// The decisions that the user should know of.
    pub notices: Vec<String>,
}

impl Found {
    /// Describes contents of which there is nothing more to tell.
    pub fn new(contents: impl Contents + 'static) -> Self {
        Self {
            contents: Box::new(contents),
            files: Vec::new(),
            classes: None,
            has_byte_arrays: false,
            column_order: Vec::new(),
            answer_columns: None,
            tokenizer_settings: None,
            notices: Vec::new(),
        }
    }
}
