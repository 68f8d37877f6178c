//! A table with one sample a row, and which of its columns hold what.

mod dialect;
mod features;
mod lines;

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use csv::StringRecord;
use qat_graph::{DType, Extent, Tensor, ValueInfo};

use crate::DataOptions;
use crate::array::{Array, Named};
use crate::classes::{self, listed};
use crate::contents::{Contents, Found};
use crate::formats::{JSON_LINES, has_extension, is_plain_text};
use crate::matching::SAMPLE_WEIGHT;
pub use dialect::line_of;
pub use features::read;

const LABEL_NAMES: [&str; 7] = ["label", "labels", "target", "class", "tags", "ner_tags", "y"];
const TEXT_NAMES: [&str; 4] = ["text", "sentence", "tokens", "words"];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Whole,
    /// Also where a few cells are no numbers, which is an error once the column is read.
    Real,
    Words,
}

#[derive(Debug)]
pub struct Table {
    pub rows: Vec<StringRecord>,
    has_decimal_comma: bool,
    /// Without a header, the numbers from 1.
    pub names: Vec<String>,
    kinds: Vec<Kind>,
    /// The columns that are not skipped.
    used: Vec<usize>,
    weights: Option<usize>,
    /// The columns of the answer, or why that is not known.
    pub answer: Result<Vec<usize>, String>,
    /// Then those columns may be features after all.
    is_guessed: bool,
    pub classes: Vec<String>,
    notices: Vec<String>,
}

impl Table {
    pub fn read(path: &Path, mut file: impl Read, options: &DataOptions) -> Result<Self> {
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        let text = dialect::decode(bytes)?;
        let text = text.trim_start_matches('\u{feff}');
        let dialect::Rows { records: rows, names, has_decimal_comma, title_rows } = match path {
            _ if is_plain_text(path) => {
                ensure!(
                    options.tokenizer.is_some(),
                    "a .txt file holds one text on each line; name its tokenizer.json with --tokenizer"
                );
                lines::plain(text)?
            }
            _ if has_extension(path, &JSON_LINES) => lines::json(text)?,
            _ => dialect::parse(text)?,
        };
        let (kinds, used, classes, notices) = Default::default();
        let mut table = Self {
            rows,
            has_decimal_comma,
            names,
            kinds,
            used,
            weights: None,
            answer: Ok(Vec::new()),
            is_guessed: false,
            classes,
            notices,
        };
        if table.names.is_empty() {
            table.take_header(options)?;
        } else {
            table.kinds = (0..table.names.len()).map(|column| table.kind_of(&table.rows, column)).collect();
        }
        let skipped = table.find_all(&options.skip_columns)?;
        let is_used = |at: &usize| !skipped.contains(at) && !["", SAMPLE_WEIGHT].contains(&table.names[*at].as_str());
        table.used = (0..table.names.len()).filter(is_used).collect();
        table.weights = table.names.iter().position(|name| name == SAMPLE_WEIGHT).filter(|at| !skipped.contains(at));
        table.find_answer(options)?;
        table.notices.extend((title_rows > 0).then(|| format!("the table starts at line {}", line_of(&table.rows[0]))));
        if let (Ok([column]), true) = (table.answer.as_deref(), table.is_guessed) {
            let name = &table.names[*column];
            table.notices.push(format!("any labels are taken from the column '{name}'; --label-column names another"));
        }
        Ok(table)
    }

    /// `contents` makes a model's inputs of it.
    pub fn found<C: Contents + 'static>(self, contents: impl FnOnce(Self) -> C) -> Found {
        let column_order = self.used.iter().map(|&column| self.names[column].clone()).collect();
        Found {
            classes: self.classes.clone(),
            notices: self.notices.clone(),
            column_order,
            ..Found::new(contents(self))
        }
    }

    /// Features are matched to an input by their place, so columns with the other table's names take its order. Those
    /// that share a name keep theirs among each other.
    fn order_like(&mut self, other: &[String]) {
        let mut left = self.used.clone();
        let take = |name: &String| Some(left.remove(left.iter().position(|&column| self.names[column] == *name)?));
        let ordered = other.iter().filter_map(take).collect();
        if left.is_empty() {
            self.used = ordered;
        }
    }

    fn number(&self, cell: &str) -> Option<f64> {
        let truth = || ["false", "true"].iter().position(|word| cell.eq_ignore_ascii_case(word)).map(|at| at as f64);
        let with_comma = || self.has_decimal_comma.then(|| cell.replace(',', ".").parse().ok())?;
        cell.parse().ok().or_else(with_comma).or_else(truth).filter(|number| number.is_finite())
    }

    fn kind_of(&self, rows: &[StringRecord], column: usize) -> Kind {
        let numbers = rows.iter().filter_map(|row| self.number(&row[column]));
        match numbers.fold((0, true), |(count, are_whole), number| (count + 1, are_whole && number.fract() == 0.0)) {
            (count, _) if 2 * count <= rows.len() => Kind::Words,
            (_, true) => Kind::Whole,
            _ => Kind::Real,
        }
    }

    /// The first row is a header if it has a word above numbers, or the name of a column.
    fn take_header(&mut self, options: &DataOptions) -> Result<()> {
        let (first, later) = (&self.rows[0], &self.rows[usize::from(self.rows.len() > 1)..]);
        let kinds: Vec<Kind> = (0..first.len()).map(|column| self.kind_of(later, column)).collect();
        let is_name = |(cell, kind): (&str, &Kind)| {
            let mut given = options.label_columns.iter().chain(&options.text_columns).chain(&options.skip_columns);
            let is_known =
                LABEL_NAMES.iter().chain(&TEXT_NAMES).any(|name| cell.eq_ignore_ascii_case(name)) && cell.len() > 1;
            self.number(cell).is_none()
                && (*kind != Kind::Words && !cell.is_empty() || is_known || given.any(|name| name == cell))
        };
        // pandas numbers the columns that have no names, and leaves that of its index empty.
        let numbered = first.iter().skip(usize::from(first[0].is_empty()));
        let is_numbered = first.len() > 2 && numbered.enumerate().all(|(at, cell)| cell == at.to_string());
        if is_numbered || first.iter().zip(&kinds).any(is_name) {
            (self.names, self.kinds) = (self.rows.remove(0).iter().map(str::to_owned).collect(), kinds);
            ensure!(!self.rows.is_empty(), "it has a header, but no rows");
        } else {
            self.names = (1..=first.len()).map(|number| number.to_string()).collect();
            self.kinds = (0..self.names.len()).map(|column| self.kind_of(&self.rows, column)).collect();
        }
        Ok(())
    }

    fn names_of(&self, columns: &[usize]) -> String {
        listed(&columns.iter().map(|&column| &self.names[column]).collect::<Vec<_>>())
    }

    /// By their names, or else their numbers from 1.
    fn find_all(&self, wanted: &[String]) -> Result<Vec<usize>> {
        let find = |name: &String| {
            let named: Vec<usize> = (0..self.names.len()).filter(|&column| self.names[column] == *name).collect();
            ensure!(named.len() <= 1, "several columns are named '{name}'; give the number of one");
            let numbered = name.parse::<usize>().ok().filter(|number| (1..=self.names.len()).contains(number));
            let column = named.first().copied().or(numbered.map(|number| number - 1));
            column.with_context(|| format!("it has no column '{name}'; its columns are {}", listed(&self.names)))
        };
        wanted.iter().map(find).collect()
    }

    fn used_where(&self, is_wanted: impl Fn(usize) -> bool) -> Vec<usize> {
        self.used.iter().copied().filter(|&column| is_wanted(column)).collect()
    }

    fn find_answer(&mut self, options: &DataOptions) -> Result<()> {
        let is_named =
            |names: &[&str], column: usize| names.iter().any(|name| self.names[column].eq_ignore_ascii_case(name));
        let of_kind = |kind| self.used_where(|column| self.kinds[column] == kind);
        // `y` may be a coordinate, so it counts only where no other name does.
        let named =
            [&LABEL_NAMES[..6], &LABEL_NAMES[6..]].map(|names| self.used_where(|column| is_named(names, column)));
        let guesses =
            [if options.tokenizer.is_some() { Vec::new() } else { of_kind(Kind::Words) }, of_kind(Kind::Whole)];
        let (given, guess) = (self.find_all(&options.label_columns)?, named.iter().all(Vec::is_empty));
        self.is_guessed = given.is_empty() && guess;
        self.answer = match named.into_iter().chain(guesses).find(|columns| !columns.is_empty()) {
            _ if !given.is_empty() => Ok(given),
            Some(only) if only.len() == 1 => Ok(only),
            Some(several) => Err(format!(
                "the labels may be in any of the columns {}; name one with --label-column",
                self.names_of(&several)
            )),
            None => Err(format!(
                "none of the columns {} is named 'label'; name one with --label-column",
                self.names_of(&self.used)
            )),
        };
        Ok(())
    }

    /// If the answer is one column of names.
    pub fn find_classes(&mut self, options: &DataOptions) -> Result<()> {
        if let Ok(&[column]) = self.answer.as_deref()
            && (self.kinds[column] == Kind::Words || !options.classes.is_empty())
        {
            if let Some(row) = self.rows.iter().find(|row| row[column].is_empty()) {
                bail!("line {} has no label in the column '{}'", line_of(row), self.names[column]);
            }
            self.classes = classes::in_order(self.rows.iter().map(|row| &row[column]), &options.classes)?;
        }
        Ok(())
    }

    /// The answers, as an array that stands for `labels` or `target`.
    pub fn answers(&self, columns: Result<Vec<usize>, String>) -> Named {
        let answers = columns.map_err(|reason| anyhow!(reason)).and_then(|columns| match columns[..] {
            [column] if !self.classes.is_empty() => {
                classes::labels(self.rows.iter().map(|row| &row[column]), &self.classes)
            }
            _ => self.numbers(&columns, &any_numbers()),
        });
        Named::new("y", answers.map(Array::Loaded))
    }

    /// Only the weights go by their name alone.
    pub fn named(&self, name: &str) -> Option<Named> {
        let column = self.weights.filter(|_| name == SAMPLE_WEIGHT)?;
        Some(Named::new(name, self.numbers(&[column], &any_numbers()).map(Array::Loaded)))
    }

    fn beside_answer(&self) -> Vec<usize> {
        self.used_where(|column| !self.answer.iter().flatten().any(|own| *own == column))
    }

    /// In the input's shape, or else as a matrix.
    fn numbers(&self, columns: &[usize], input: &ValueInfo) -> Result<Tensor> {
        let sample = sample_shape(input).filter(|shape| shape.iter().product::<usize>() == columns.len());
        let (shape, mut values) = ([vec![self.rows.len()], sample.unwrap_or(vec![columns.len()])].concat(), Vec::new());
        for (row, &column) in self.rows.iter().flat_map(|row| columns.iter().map(move |column| (row, column))) {
            values.push(self.number(&row[column]).with_context(|| {
                format!(
                    "line {} has '{}' in the column '{}', where a number is needed",
                    line_of(row),
                    &row[column],
                    self.names[column]
                )
            })?);
        }
        let is_single = input.dtype == Some(DType::Float32);
        Ok(Tensor::from_reals(if is_single { DType::Float32 } else { DType::Float64 }, &shape, values))
    }

    /// That of each sample's text, and that of the second of a pair.
    pub fn text_columns(&self, options: &DataOptions) -> Result<Vec<usize>> {
        let (mut columns, rest) = (self.find_all(&options.text_columns)?, self.beside_answer());
        if columns.is_empty() {
            columns = self.used_where(|column| rest.contains(&column) && self.kinds[column] == Kind::Words);
            let named =
                self.used_where(|column| TEXT_NAMES.iter().any(|name| self.names[column].eq_ignore_ascii_case(name)));
            columns = if named.len() == 1 { named } else { columns };
            ensure!(
                columns.len() == 1,
                "the columns with text are {}; name one with --text-column, or two for pairs",
                self.names_of(&columns)
            );
        }
        Ok(columns)
    }
}

fn any_numbers() -> ValueInfo {
    ValueInfo { shape: None, ..ValueInfo::fixed("y", DType::Float64, &[]) }
}

/// If every size after the batch's is fixed.
fn sample_shape(input: &ValueInfo) -> Option<Vec<usize>> {
    let shape: Vec<usize> = input.shape.as_ref()?.get(1..)?.iter().map(Extent::size).collect::<Option<_>>()?;
    qat_graph::element_count(&shape).ok().map(|_| shape)
}
