//! A table with one sample a row.

mod dialect;
mod features;
mod header;
#[cfg(feature = "images")]
mod images;
mod kinds;
mod lines;
mod numbers;
mod quotes;
#[cfg(feature = "audio")]
mod recordings;
mod roles;

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use csv::StringRecord;
use qat_graph::{DType, Extent, Tensor, ValueInfo};

use crate::array::{Array, NamedArray};
use crate::classes::{ClassSource, Classes, listed, quoted};
use crate::column::Places;
use crate::contents::{Contents, Found};
use crate::encoding::read_all;
use crate::files::{JSON_LINES, has_extension, is_plain_text};
use crate::matching::{LABELS, SAMPLE_WEIGHT};
use crate::options::{DataOptions, DecimalMark};
use crate::preprocessing::AnswerColumns;
use crate::request::Request;
use dialect::Rows;
pub use dialect::line_of;
pub use features::read;
#[cfg(feature = "images")]
pub use images::ImageTable;
use kinds::{ColumnKind, holds_sentences, is_categorical};
#[cfg(feature = "text")]
pub use lines::numbered as numbered_lines;
use numbers::{CellValues, decimal_marks};
#[cfg(feature = "audio")]
pub use recordings::RecordingTable;
pub use roles::Answer;

/// The usual names of a column of labels. The last, `y`, counts only where no other does.
const LABEL_NAMES: [&str; 7] = [
    "label", "labels", "target", "class", "tags", "ner_tags", "y",
];
/// The usual names of a column of texts.
const TEXT_NAMES: [&str; 4] = ["text", "sentence", "tokens", "words"];

/// A table's cells, and which of its columns hold what.
#[derive(Debug)]
pub struct Table {
    /// The cells of each sample.
    pub rows: Vec<StringRecord>,
    /// The names of the columns. Without a header, those are the numbers from 1.
    pub names: Vec<String>,
    kinds: Vec<ColumnKind>,
    /// The decimal mark of each column, or `None` where it is in doubt.
    decimal_marks: Vec<Option<DecimalMark>>,
    /// The columns that are not skipped.
    used: Vec<usize>,
    /// The column that holds the weights of the samples.
    weights: Option<usize>,
    /// Where the labels or targets are.
    pub answer: Answer,
    /// Why its columns are not those that the model was given before, if they are not.
    mismatch: Option<String>,
    /// The classes, if the labels are their names.
    pub classes: Option<Classes>,
    notices: Vec<String>,
}

impl Table {
    /// Reads a table's cells, and settles which columns hold what.
    pub fn read(path: &Path, file: impl Read, request: &Request) -> Result<Self> {
        Self::parse(path, &read_all(file)?, request)
    }

    /// Does what [`Table::read`] does, with the text of the file.
    pub fn parse(path: &Path, text: &str, request: &Request) -> Result<Self> {
        Self::of_rows(parse_rows(path, text, request.options)?, None, request)
    }

    /// Settles which columns hold what. A `reserved` one is neither a feature nor an answer.
    fn of_rows(mut rows: Rows, reserved: Option<usize>, request: &Request) -> Result<Self> {
        if rows.names.is_empty() {
            header::take_header(&mut rows, request)?;
            ensure_no_total(&rows.records)?;
        }
        let Rows {
            records,
            names,
            separator,
            titles,
        } = rows;
        let mut notices = Vec::new();
        if !titles.is_empty() {
            notices.push(format!("the table starts at line {}", line_of(&records[0])));
        }
        let mut table = Self {
            kinds: (0..names.len())
                .map(|column| ColumnKind::of(&records, column))
                .collect(),
            decimal_marks: vec![
                request.options.decimal_mark.or(Some(DecimalMark::Point));
                names.len()
            ],
            rows: records,
            names,
            used: Vec::new(),
            weights: None,
            answer: Answer::Absent(String::new()),
            mismatch: None,
            classes: None,
            notices,
        };
        table.assign_roles(reserved, request)?;
        if request.options.decimal_mark.is_none()
            && let Some(separator) = separator
        {
            let mut numeric = table.used_where(|column| table.kinds[column] != ColumnKind::Words);
            numeric.extend(table.weights);
            for (&column, mark) in
                numeric
                    .iter()
                    .zip(decimal_marks(&table.rows, &numeric, separator))
            {
                table.decimal_marks[column] = mark;
            }
        }
        Ok(table)
    }

    /// Describes the table for a dataset. `contents` makes a model's inputs of it.
    pub fn found<C: Contents + 'static>(self, contents: impl FnOnce(Self) -> C) -> Found {
        let names = |columns: &[usize]| {
            columns
                .iter()
                .map(|&column| self.names[column].clone())
                .collect()
        };
        let answer_columns = AnswerColumns {
            names: names(self.answer.columns()),
            may_be_features: matches!(self.answer, Answer::Likely { .. }),
        };
        Found {
            classes: self.classes.clone(),
            notices: self.notices.clone(),
            column_order: names(&self.used),
            answer_columns: Some(answer_columns),
            ..Found::new(contents(self))
        }
    }

    /// Returns the line of each of these rows.
    pub fn places(&self, rows: impl Iterator<Item = usize>) -> Places {
        Places::Lines(rows.map(|row| line_of(&self.rows[row])).collect())
    }

    fn names_of(&self, columns: &[usize]) -> String {
        listed(
            &columns
                .iter()
                .map(|&column| &self.names[column])
                .collect::<Vec<_>>(),
        )
    }

    fn used_where(&self, is_wanted: impl Fn(usize) -> bool) -> Vec<usize> {
        self.used
            .iter()
            .copied()
            .filter(|&column| is_wanted(column))
            .collect()
    }

    /// Takes back the guess that a column of sentences holds the labels of files.
    fn ignore_captions(&mut self) {
        if let Answer::Likely { column, .. } = self.answer
            && holds_sentences(&self.rows, column)
            && !is_categorical(&self.rows, column)
        {
            self.answer = self.absent_answer();
            self.notices.clear();
        }
    }

    /// Finds the classes, if the answer is one column of their names.
    pub fn find_classes(&mut self, request: &Request) {
        let &[column] = self.answer.columns() else {
            return;
        };
        let cells = || {
            self.rows
                .iter()
                .map(|row| &row[column])
                .filter(|cell| !cell.is_empty())
        };
        self.classes = if self.kinds[column] == ColumnKind::Words {
            Some(request.classes_for(cells()))
        } else {
            // Numbers are the model's own numbers for its classes, unless those are named by
            // numbers or by truth values.
            let are_names = |known: &Classes| {
                let names_numbers = known
                    .names
                    .iter()
                    .all(|name| CellValues::of(name).any().is_some());
                let numbering = known.numbering();
                let has_all = cells().all(|cell| numbering.get(cell).is_some());
                match known.source {
                    ClassSource::Given => true,
                    ClassSource::Stored => names_numbers,
                    ClassSource::Config | ClassSource::Sorted => has_all,
                }
            };
            request.known_classes().filter(are_names)
        };
    }

    /// Returns the cells of the answer, if that is one column of words.
    pub fn answer_texts(&self) -> Option<Vec<String>> {
        let &[column] = self.answer.columns() else {
            return None;
        };
        let cells = self.rows.iter().map(|row| row[column].to_owned());
        (self.kinds[column] == ColumnKind::Words).then(|| cells.collect())
    }

    /// Returns the answers, as an array that stands for `labels` or `target`.
    pub fn answers(&self) -> NamedArray {
        let answers = match (&self.answer, self.answer.columns(), &self.classes) {
            (Answer::Absent(reason) | Answer::Ambiguous(reason), ..) => Err(anyhow!("{reason}")),
            (_, &[column], Some(classes)) => self.class_numbers(column, classes),
            (_, columns, _) => self.numbers(columns, &any_numbers()),
        };
        NamedArray::new("y", answers.map(Array::Loaded))
    }

    /// Names the line of a label that is no whole number, before a later check could name only its
    /// sample.
    pub fn check_labels(&self, input: &ValueInfo) -> Result<()> {
        match self.answer.columns() {
            &[column] if input.name == LABELS && self.classes.is_none() => {
                self.numbers(&[column], input).map(drop)
            }
            _ => Ok(()),
        }
    }

    fn class_numbers(&self, column: usize, classes: &Classes) -> Result<Tensor> {
        classes.check_order()?;
        let numbering = classes.numbering();
        let number = |row: &StringRecord| {
            let line = line_of(row);
            ensure!(
                !row[column].is_empty(),
                "line {line} has no label in the column {}",
                quoted(&self.names[column])
            );
            classes
                .number(&numbering, &row[column])
                .with_context(|| format!("line {line}"))
        };
        Ok(Tensor::vector(
            &self.rows.iter().map(number).collect::<Result<Vec<_>>>()?,
        ))
    }

    /// Returns the column of this name. Only the weights go by their name alone.
    pub fn named(&self, name: &str) -> Option<NamedArray> {
        if name != SAMPLE_WEIGHT {
            return None;
        }
        let column = self.weights?;
        Some(NamedArray::new(
            name,
            self.numbers(&[column], &any_numbers()).map(Array::Loaded),
        ))
    }

    /// Returns the numbers of these columns in the input's shape, or else as a matrix.
    fn numbers(&self, columns: &[usize], input: &ValueInfo) -> Result<Tensor> {
        let sample =
            sample_shape(input).filter(|shape| shape.iter().product::<usize>() == columns.len());
        let shape = [vec![self.rows.len()], sample.unwrap_or(vec![columns.len()])].concat();
        let dtype = input.dtype.unwrap_or(DType::Float64);
        let mut values = Vec::new();
        for row in &self.rows {
            for &column in columns {
                values.push(self.number(row, column, dtype)?);
            }
        }
        Ok(Tensor::from_reals(
            if dtype == DType::Float32 {
                dtype
            } else {
                DType::Float64
            },
            &shape,
            values,
        ))
    }

    /// Reads one cell as a number that fits `dtype`.
    fn number(&self, row: &StringRecord, column: usize, dtype: DType) -> Result<f64> {
        let values = CellValues::of(&row[column]);
        let fault = match (
            values.value(self.decimal_marks[column]),
            dtype.integer_range(),
        ) {
            (Some(value), Some((low, high)))
                if value.fract() != 0.0 || value < low as f64 || value > high as f64 =>
            {
                format!("where a whole number of the type {dtype} is needed")
            }
            (Some(value), _) => return Ok(value),
            (None, _) if values.is_ambiguous() => {
                "whose mark may stand before its fraction or between its thousands; say which \
                 with `decimal_mark=point` or comma"
                    .into()
            }
            (None, _) => "where a number is needed".into(),
        };
        bail!(
            "line {} has {} in the column {}, {fault}",
            line_of(row),
            quoted(&row[column]),
            quoted(&self.names[column])
        )
    }
}

/// Returns the whole lines at the start of a file. Bad bytes are left for its reader to report.
fn first_lines(path: &Path) -> Option<String> {
    const FIRST_BYTES: u64 = 64 << 10;
    let mut bytes = Vec::new();
    let mut start = std::fs::File::open(path).ok()?.take(FIRST_BYTES);
    start.read_to_end(&mut bytes).ok()?;
    let mut text = encoding_rs::UTF_8.decode(&bytes).0.into_owned();
    if start.limit() == 0 {
        text.truncate(text.rfind(['\n', '\r'])?);
    }
    Some(text)
}

fn parse_rows(path: &Path, text: &str, options: &DataOptions) -> Result<Rows> {
    if is_plain_text(path) {
        ensure!(
            options.tokenizer.is_some(),
            "a .txt file holds one text on each line; name its tokenizer.json with `tokenizer`"
        );
        return lines::plain(text);
    }
    if has_extension(path, &JSON_LINES) {
        return lines::json(text);
    }
    let is_text_name = |cell: &str| {
        let is_given = options
            .text_columns
            .iter()
            .any(|name| name == cell && name.parse::<usize>().is_err());
        is_given
            || TEXT_NAMES
                .iter()
                .any(|name| cell.eq_ignore_ascii_case(name))
    };
    dialect::parse(
        text,
        if has_extension(path, &["tsv"]) {
            b'\t'
        } else {
            b','
        },
        &is_text_name,
    )
}

/// Refuses a last row that sums up the others, as a spreadsheet's does.
fn ensure_no_total(rows: &[StringRecord]) -> Result<()> {
    let Some((last, others)) = rows.split_last() else {
        return Ok(());
    };
    let says_total = |cell: &str| {
        ["total", "totals", "sum"].contains(&cell.trim_end_matches(':').to_lowercase().as_str())
    };
    let is_sum = |column: usize| {
        let sum: f64 = others
            .iter()
            .filter_map(|row| CellValues::of(&row[column]).any())
            .sum();
        CellValues::of(&last[column])
            .any()
            .is_some_and(|total| sum != 0.0 && (total / sum - 1.0).abs() < 1e-3)
    };
    let is_total = others.len() > 1 && last.iter().any(says_total) && (0..last.len()).any(is_sum);
    ensure!(
        !is_total,
        "line {} is the total of the others, and no sample; remove it",
        line_of(last)
    );
    Ok(())
}

/// Whether these are the names of a table that has no header.
fn are_numbers(names: &[String]) -> bool {
    !names.is_empty()
        && names
            .iter()
            .all(|name| name.parse::<usize>().is_ok_and(|number| number > 0))
}

/// Returns an input that takes numbers of any value and shape.
fn any_numbers() -> ValueInfo {
    ValueInfo {
        shape: None,
        ..ValueInfo::fixed("y", DType::Float64, &[])
    }
}

/// Returns an input's sizes after the batch's, if all are fixed.
fn sample_shape(input: &ValueInfo) -> Option<Vec<usize>> {
    let shape: Vec<usize> = input
        .shape
        .as_ref()?
        .get(1..)?
        .iter()
        .map(Extent::size)
        .collect::<Option<_>>()?;
    qat_graph::element_count(&shape).ok().map(|_| shape)
}
