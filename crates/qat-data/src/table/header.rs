//! Tells whether a table's first row names its columns, or is a sample.

use std::collections::HashSet;

use anyhow::{Result, bail, ensure};
use csv::StringRecord;

use super::dialect::{Rows, line_of};
use super::kinds::{ColumnKind, is_categorical};
use super::numbers::CellValues;
use super::{LABEL_NAMES, TEXT_NAMES};
use crate::classes::listed;
use crate::request::Request;

/// What programs write in place of a value that is missing.
const MISSING_VALUES: [&str; 12] = [
    "na", "n/a", "#n/a", "<na>", "nan", "-nan", "null", "none", "nil", "missing", "inf", "-inf",
];
/// A header's cells seldom have more words, and a text's seldom fewer.
const MAX_NAME_WORDS: usize = 3;

/// Names the columns: by the first row if that is a header, and else by their numbers.
pub fn take_header(rows: &mut Rows, request: &Request) -> Result<()> {
    let width = rows.records[0].len();
    if has_row_above_header(&rows.records, request) {
        rows.titles.push(rows.records.remove(0));
    }
    if !has_header(&rows.records, request)? {
        // With no header between, only a lone phrase above numbers is plainly no sample and no
        // header.
        let may_matter = |title: &&StringRecord| {
            let has_cells = title.iter().filter(|cell| !cell.is_empty()).count() > 1;
            !title[0].starts_with('#') && (has_cells || request.options.tokenizer.is_some())
        };
        if let Some(title) = rows.titles.iter().find(may_matter) {
            let cells = title.iter().filter(|cell| !cell.is_empty()).count();
            bail!(
                "line {} has {cells} cells, but most have {width}; mend or remove it",
                line_of(title)
            );
        }
        rows.names = (1..=width).map(|number| number.to_string()).collect();
        return Ok(());
    }
    let header = rows.records.remove(0);
    ensure!(!rows.records.is_empty(), "it has a header, but no rows");
    let has_words = header
        .iter()
        .any(|cell| CellValues::of(cell).any().is_none());
    if let Some(again) = rows
        .records
        .iter()
        .find(|row| width > 1 && has_words && row.iter().eq(&header))
    {
        bail!("line {} repeats the header; remove it", line_of(again));
    }
    rows.names = header.iter().map(str::to_owned).collect();
    // numpy writes its header as a comment.
    if let Some(name) = header[0].strip_prefix("# ") {
        rows.names[0] = name.to_owned();
    }
    Ok(())
}

/// Whether the first row only groups the columns, which the second names.
fn has_row_above_header(rows: &[StringRecord], request: &Request) -> bool {
    let [first, second, later @ ..] = rows else {
        return false;
    };
    let is_usual_label =
        |column: usize| LABEL_NAMES.contains(&&second[column]) && second[column].len() > 1;
    let names_labels = |column: usize| {
        is_usual_label(column) && later.iter().all(|row| row[column] != second[column])
    };
    request.options.header.is_none()
        && !has_known_name(first, request)
        && first
            .iter()
            .chain(second)
            .all(|cell| number(cell).is_none())
        && (0..second.len()).any(|column| {
            names_labels(column) && ColumnKind::of(later, column) != ColumnKind::Words
        })
}

/// Decides whether the first of these rows is a header, and refuses if the cells leave that in
/// doubt.
fn has_header(rows: &[StringRecord], request: &Request) -> Result<bool> {
    if let Some(given) = request.options.header {
        return Ok(given);
    }
    let first = &rows[0];
    if has_known_name(first, request) {
        return Ok(true);
    }
    let later = &rows[usize::from(rows.len() > 1)..];
    let had_no_header = request
        .stored
        .is_some_and(|stored| super::are_numbers(&stored.column_order));
    match judge_by_cells(first, later, request.options.tokenizer.is_some()) {
        Some(is_header) => Ok(is_header),
        None if had_no_header => Ok(false),
        None => bail!(
            "line {}, with {}, may be a header or a sample; say which with `header` or \
             `header=false`",
            line_of(first),
            listed(&first.iter().collect::<Vec<_>>())
        ),
    }
}

/// Whether a cell is a usual name for a column, one that an option gives, or one that the model's
/// earlier data had.
fn has_known_name(first: &StringRecord, request: &Request) -> bool {
    let options = request.options;
    let stored = request
        .stored
        .iter()
        .flat_map(|stored| &stored.column_order);
    let named = options
        .label_columns
        .iter()
        .chain(&options.text_columns)
        .chain(&options.skip_columns)
        .chain(stored);
    let named: HashSet<&str> = named.map(String::as_str).collect();
    first
        .iter()
        .filter(|cell| number(cell).is_none())
        .any(|cell| {
            let is_usual = LABEL_NAMES
                .iter()
                .chain(&TEXT_NAMES)
                .any(|name| cell.eq_ignore_ascii_case(name));
            is_usual && cell.len() > 1 || named.contains(cell)
        })
}

fn number(cell: &str) -> Option<f64> {
    CellValues::of(cell).any()
}

/// Whether a cell may name a column of numbers. A sample would have a missing value there, or a
/// misspelt number.
fn is_word(cell: &str) -> bool {
    cell.contains(char::is_alphabetic)
        && number(cell).is_none()
        && !MISSING_VALUES
            .iter()
            .any(|missing| cell.eq_ignore_ascii_case(missing))
}

/// Returns whether the first row is a header, or `None` if it may be either.
fn judge_by_cells(first: &StringRecord, later: &[StringRecord], holds_texts: bool) -> Option<bool> {
    let kinds: Vec<ColumnKind> = (0..first.len())
        .map(|column| ColumnKind::of(later, column))
        .collect();
    // pandas numbers the columns that have no names, and leaves that of its index empty.
    let has_index = first[0].is_empty();
    if first
        .iter()
        .skip(usize::from(has_index))
        .enumerate()
        .all(|(at, cell)| cell == at.to_string())
    {
        return judge_numbered(first.len(), has_index, &kinds, later);
    }
    let above_numbers: Vec<&str> = first
        .iter()
        .zip(&kinds)
        .filter(|(_, kind)| **kind != ColumnKind::Words)
        .map(|(cell, _)| cell)
        .collect();
    if above_numbers.is_empty() {
        return judge_words(first, later);
    }
    let numbers: Vec<f64> = above_numbers
        .iter()
        .filter_map(|cell| number(cell))
        .collect();
    let words = above_numbers.iter().filter(|cell| is_word(cell)).count();
    let is_sentence = |cell: &str| cell.split_whitespace().count() > 2 * MAX_NAME_WORDS;
    // Years or wavelengths, which rise from one column to the next.
    let is_scale = numbers.len() > 2 && numbers.is_sorted_by(|a, b| a < b)
        || matches!(numbers[..], [a, b] if b == a + 1.0);
    match numbers.len() {
        // Dates or times may name columns too.
        0 if words == 0
            && above_numbers.len() > 1
            && above_numbers
                .iter()
                .all(|cell| cell.contains(char::is_numeric)) =>
        {
            None
        }
        _ if words == 0 => Some(false),
        0 if holds_texts && first.iter().any(is_sentence) => None,
        0 => Some(true),
        count if words > count => Some(true),
        _ if is_scale => None,
        // Reading the row then names the cell that is no number.
        _ => Some(false),
    }
}

/// Judges a first row of 0, 1, 2 and so on.
fn judge_numbered(
    width: usize,
    has_index: bool,
    kinds: &[ColumnKind],
    later: &[StringRecord],
) -> Option<bool> {
    let recurs = |column: usize| {
        later
            .iter()
            .any(|row| number(&row[column]) == Some(column as f64))
    };
    let is_within = |column: usize| {
        let values = || later.iter().filter_map(|row| number(&row[column]));
        kinds[column] == ColumnKind::Whole
            && values().any(|value| (value - column as f64).abs() <= width as f64)
    };
    if has_index || kinds.contains(&ColumnKind::Words) {
        Some(true)
    } else if width > 2 {
        (!(0..width).all(is_within)).then_some(true)
    } else {
        (kinds.contains(&ColumnKind::Whole) || (0..width).any(recurs)).then_some(false)
    }
}

/// Judges the first row of a table that has no column of numbers.
fn judge_words(first: &StringRecord, later: &[StringRecord]) -> Option<bool> {
    let recurs = |column: usize| {
        !first[column].is_empty() && later.iter().any(|row| row[column] == first[column])
    };
    let is_own_row = std::ptr::eq(first, &later[0]);
    let is_sentence = |cell: &str| {
        cell.split_whitespace().count() > MAX_NAME_WORDS || cell.ends_with(['.', '!', '?', '。'])
    };
    if is_own_row || (0..first.len()).any(recurs) || first.iter().any(is_sentence) {
        Some(false)
    } else {
        // A class that only the first row has is the name of their column.
        (first.len() > 1 && (0..first.len()).any(|column| is_categorical(later, column)))
            .then_some(true)
    }
}
