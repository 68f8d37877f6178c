//! A table of numbers, which feed a model as they are.

use std::io::Read;
use std::path::Path;
use std::sync::{Mutex, OnceLock, PoisonError};

use anyhow::{Context, Result, bail};
use qat_graph::ValueInfo;

use super::{Answer, Table, sample_shape};
use crate::array::{Array, NamedArray};
use crate::column::Column;
use crate::contents::{Contents, Found, LabelGuess, Reading};
use crate::matching::{self, answer_kind, is_answer};
use crate::request::Request;

/// The contents of a table of numbers.
#[derive(Debug)]
struct Features {
    table: Table,
    /// The columns for the inputs that were asked for so far.
    made: Mutex<Vec<(Vec<ValueInfo>, Vec<Column>)>>,
    answers: OnceLock<NamedArray>,
}

/// Reads a table of numbers.
pub fn read(path: &Path, file: impl Read, request: &Request) -> Result<Found> {
    let mut table = Table::read(path, file, request)?;
    table.find_classes(request);
    Ok(table.found(|table| Features {
        table,
        made: Mutex::default(),
        answers: OnceLock::new(),
    }))
}

impl Contents for Features {
    fn is_unbatched(&self, input: &ValueInfo) -> bool {
        matches!(
            input.shape.as_deref(),
            Some([qat_graph::Extent::Fixed(2..)])
        )
    }

    fn columns(&self, inputs: &[ValueInfo], _: &Reading) -> Result<Vec<Column>> {
        let own = own_inputs(inputs);
        let mut features = self.features_for(&own)?.into_iter();
        let places = self.table.places(0..self.table.rows.len());
        let column = |input: &ValueInfo| {
            let column = if is_answer(input) {
                Some(self.answer_for(input, &own)?)
            } else {
                features.next()
            };
            Ok(column
                .context("an input has no column")?
                .with_places(Some(places.clone())))
        };
        inputs.iter().map(column).collect()
    }

    fn answers(&self, inputs: &[ValueInfo], _: &str, _: &Reading) -> Option<&'static str> {
        let has_answer =
            !self.table.answer.columns().is_empty() && !self.answer_is_feature(&own_inputs(inputs));
        has_answer.then(|| answer_kind(self.answer_array()))
    }

    fn named(&self, name: &str) -> Option<NamedArray> {
        self.table.named(name)
    }

    fn label_guess(&self, inputs: &[ValueInfo], _: &Reading) -> Option<LabelGuess> {
        let own = own_inputs(inputs);
        if self.answer_is_feature(&own) {
            return None;
        }
        let shifts_features = self.columns_by_name(&own).is_err();
        self.table.label_guess(shifts_features)
    }
}

/// Returns the inputs of the model itself, without those of the loss.
fn own_inputs(inputs: &[ValueInfo]) -> Vec<ValueInfo> {
    inputs
        .iter()
        .filter(|input| !is_answer(input))
        .cloned()
        .collect()
}

/// Returns how many numbers a sample of this input has, if that is fixed.
fn width(input: &ValueInfo) -> Option<usize> {
    sample_shape(input).map(|shape| shape.iter().product())
}

impl Features {
    fn answer_array(&self) -> &NamedArray {
        self.answers.get_or_init(|| self.table.answers())
    }

    fn answer_for(&self, input: &ValueInfo, own: &[ValueInfo]) -> Result<Column> {
        if self.answer_is_feature(own) {
            bail!(
                "all its columns feed the input '{}', so none is left for the labels",
                own[0].name
            );
        }
        self.answer_array().array()?;
        self.table.check_labels(input)?;
        matching::column(self.answer_array(), input)
    }

    /// Whether the column that seemed to hold the labels feeds one of these inputs.
    fn answer_is_feature(&self, inputs: &[ValueInfo]) -> bool {
        let Answer::Likely { column, .. } = self.table.answer else {
            return false;
        };
        match self.columns_by_name(inputs) {
            Ok(columns) => columns.contains(&column),
            Err(_) => matches!(inputs, [input] if width(input) == Some(self.table.used.len())),
        }
    }

    /// Returns the column of each input's name. A single input takes one only if it takes one
    /// number.
    fn columns_by_name(&self, inputs: &[ValueInfo]) -> Result<Vec<usize>> {
        if let [input] = inputs
            && (width(input) != Some(1) || !self.table.names.contains(&input.name))
        {
            bail!("the input takes all columns");
        }
        let names: Vec<String> = inputs.iter().map(|input| input.name.clone()).collect();
        let columns: Result<Vec<usize>> = self.table.find_all(&names).into_iter().collect();
        columns.context(
            "the model has several inputs, so each needs a column of its name, or else `tokenizer`",
        )
    }

    /// Returns the columns that feed a model's only input, in their order.
    fn columns_by_place(&self, input: &ValueInfo) -> Result<Vec<usize>> {
        let table = &self.table;
        if let Some(mismatch) = &table.mismatch {
            bail!("{mismatch}");
        }
        let takes_all = self.answer_is_feature(std::slice::from_ref(input));
        let columns = if takes_all {
            table.used.clone()
        } else {
            table.beside_answer()
        };
        if let Some(wanted) = width(input).filter(|&wanted| wanted != columns.len()) {
            let advice = match &table.answer {
                Answer::Absent(reason) | Answer::Ambiguous(reason) if wanted < columns.len() => {
                    reason
                }
                _ => "`skip_column` leaves one out, and `tokenizer` reads text",
            };
            bail!(
                "the input '{}' takes {wanted} numbers a sample, but {} columns are there for it: \
                 {}; {advice}",
                input.name,
                columns.len(),
                table.names_of(&columns)
            );
        }
        Ok(columns)
    }

    /// Returns a column for each of the model's own inputs.
    fn features_for(&self, inputs: &[ValueInfo]) -> Result<Vec<Column>> {
        let mut made = self.made.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, columns)) = made.iter().find(|(known, _)| known == inputs) {
            return Ok(columns.clone());
        }
        let sources: Vec<Vec<usize>> = match (self.columns_by_name(inputs), inputs) {
            (Err(_), [input]) => vec![self.columns_by_place(input)?],
            (by_name, _) => by_name?.into_iter().map(|column| vec![column]).collect(),
        };
        let make = |(columns, input): (&Vec<usize>, &ValueInfo)| {
            let array = Array::Loaded(self.table.numbers(columns, input)?);
            matching::column(&NamedArray::new(&input.name, Ok(array)), input)
        };
        let columns: Vec<Column> = sources
            .iter()
            .zip(inputs)
            .map(make)
            .collect::<Result<_>>()?;
        made.push((inputs.to_vec(), columns.clone()));
        Ok(columns)
    }
}
