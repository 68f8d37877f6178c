//! A table with one sample a row: which columns hold what, and the arrays that they make.

mod dialect;
mod text;

use std::io::Read;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, anyhow, bail, ensure};
use csv::StringRecord;
use qat_graph::{DType, Extent, Tensor, ValueInfo};

use crate::DataOptions;
use crate::array::{Array, Named};
use crate::classes::{self, listed};
use crate::formats::{Contents, Found};
use crate::matching::is_answer;
use dialect::line_of;
use text::Texts;

const LABEL_NAMES: [&str; 5] = ["label", "labels", "target", "class", "y"];
const TEXT_NAMES: [&str; 2] = ["text", "sentence"];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Whole,
    /// Also where a few cells are no numbers, which is an error once the column is read.
    Real,
    Words,
}

#[derive(Debug)]
pub struct Table {
    rows: Vec<StringRecord>,
    has_decimal_comma: bool,
    /// Without a header, the numbers from 1.
    names: Vec<String>,
    kinds: Vec<Kind>,
    /// The columns that are not skipped.
    used: Vec<usize>,
    /// The columns of the answer, or why that is not known.
    answer: Result<Vec<usize>, String>,
    /// Then those columns may be features after all.
    is_guessed: bool,
    classes: Vec<String>,
    texts: Option<Texts>,
    /// The arrays for the inputs that were asked for so far.
    made: Mutex<Vec<(Vec<ValueInfo>, Vec<Named>)>>,
}

impl Table {
    pub fn read(mut file: impl Read, options: &DataOptions) -> Result<Found> {
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        let dialect::Rows { records: rows, has_decimal_comma, title_rows } = dialect::parse(bytes)?;
        let texts = options.tokenizer.as_deref().map(Texts::open).transpose()?;
        let (names, kinds, used, classes, made) = Default::default();
        let mut table = Self {
            rows,
            has_decimal_comma,
            names,
            kinds,
            used,
            answer: Ok(Vec::new()),
            is_guessed: false,
            classes,
            texts,
            made,
        };
        table.take_header(options)?;
        let skipped = table.find_all(&options.skip_columns)?;
        table.used =
            (0..table.names.len()).filter(|at| !skipped.contains(at) && !table.names[*at].is_empty()).collect();
        table.find_answer(options)?;

        let mut notices =
            Vec::from_iter((title_rows > 0).then(|| format!("the table starts at line {}", line_of(&table.rows[0]))));
        if let (Ok([column]), true) = (table.answer.as_deref(), table.is_guessed) {
            notices.push(format!(
                "any labels are taken from the column '{}'; --label-column names another",
                table.names[*column]
            ));
        }
        let (files, classes) = (Vec::from_iter(options.tokenizer.clone()), table.classes.clone());
        Ok(Found { contents: Contents::Table(Box::new(table)), files, classes, notices })
    }

    /// Features are matched to an input by their place, so columns with the other table's names take its order. Those
    /// that share a name keep theirs among each other.
    pub fn order_like(&mut self, other: &Self) {
        let mut left = self.used.clone();
        let take = |name: &String| Some(left.remove(left.iter().position(|&column| self.names[column] == *name)?));
        let ordered = other.names.iter().filter_map(take).collect();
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
            [&LABEL_NAMES[..4], &LABEL_NAMES[4..]].map(|names| self.used_where(|column| is_named(names, column)));
        let guesses = [if self.texts.is_some() { Vec::new() } else { of_kind(Kind::Words) }, of_kind(Kind::Whole)];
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

    /// An array for each of the model's own inputs, and any answers as `y`.
    pub fn arrays_for(&self, inputs: &[ValueInfo], options: &DataOptions) -> Result<Vec<Named>> {
        let own: Vec<ValueInfo> = inputs.iter().filter(|input| !is_answer(input)).cloned().collect();
        let mut made = self.made.lock().unwrap_or_else(PoisonError::into_inner);
        let known = made.iter().position(|(known, _)| *known == own);
        if known.is_none() {
            let arrays = self.make_arrays(&own, options)?;
            made.push((own, arrays));
        }
        let arrays = made[known.unwrap_or(made.len() - 1)].1.clone();
        match arrays.last().map(Named::array) {
            Some(Err(reason)) if inputs.iter().any(is_answer) => Err(reason),
            _ => Ok(arrays),
        }
    }

    fn make_arrays(&self, inputs: &[ValueInfo], options: &DataOptions) -> Result<Vec<Named>> {
        let (mut answer, names) = (self.answer.clone(), inputs.iter().map(|input| input.name.clone()));
        let rest = self.used_where(|column| !answer.iter().flatten().any(|own| *own == column));
        let tensors = match (&self.texts, inputs) {
            (_, []) => Vec::new(),
            (Some(texts), _) => texts.encode(&self.text_cells(&rest, options)?, inputs, options.max_length)?,
            (None, [input]) => {
                let wanted = sample_shape(input).map(|shape| shape.iter().product());
                if self.is_guessed && answer.is_ok() && wanted == Some(self.used.len()) {
                    answer =
                        Err(format!("all its columns feed the input '{}', so none is left for the labels", input.name));
                }
                let columns = if answer.is_ok() { &rest } else { &self.used };
                if let Some(wanted) = wanted.filter(|&wanted| wanted != columns.len()) {
                    let advice = answer
                        .err()
                        .filter(|_| wanted < columns.len())
                        .unwrap_or("--skip-column leaves one out, and --tokenizer reads text".into());
                    bail!(
                        "the input '{}' takes {wanted} numbers a sample, but {} columns are there for it: {}; {advice}",
                        input.name,
                        columns.len(),
                        self.names_of(columns)
                    );
                }
                vec![self.numbers(columns, input)?]
            }
            (None, _) => {
                let columns = self
                    .find_all(&names.clone().collect::<Vec<_>>())
                    .context("the model has several inputs, so each needs a column of its name, or else --tokenizer")?;
                columns
                    .iter()
                    .zip(inputs)
                    .map(|(&column, input)| self.numbers(&[column], input))
                    .collect::<Result<_>>()?
            }
        };
        let answer = answer.map_err(|reason| anyhow!(reason)).and_then(|columns| match columns[..] {
            [column] if !self.classes.is_empty() => {
                classes::labels(self.rows.iter().map(|row| &row[column]), &self.classes)
            }
            _ => self.numbers(&columns, &ValueInfo { shape: None, ..ValueInfo::fixed("y", DType::Float64, &[]) }),
        });
        let arrays = names.zip(tensors).map(|(name, tensor)| Named::new(&name, Ok(Array::Loaded(tensor))));
        Ok(arrays.chain([Named::new("y", answer.map(Array::Loaded))]).collect())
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

    /// Each sample's text, and the second of a pair.
    fn text_cells(&self, rest: &[usize], options: &DataOptions) -> Result<Vec<(&str, Option<&str>)>> {
        let mut columns = self.find_all(&options.text_columns)?;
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
        Ok(self.rows.iter().map(|row| (&row[columns[0]], columns.get(1).map(|&second| &row[second]))).collect())
    }
}

/// If every size after the batch's is fixed.
fn sample_shape(input: &ValueInfo) -> Option<Vec<usize>> {
    let shape: Vec<usize> = input.shape.as_ref()?.get(1..)?.iter().map(Extent::size).collect::<Option<_>>()?;
    qat_graph::element_count(&shape).ok().map(|_| shape)
}
