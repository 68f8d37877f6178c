//! CSV and TSV as spreadsheets and scripts write them, to rows of equal width.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use csv::{ReaderBuilder, StringRecord, Trim};

use super::numbers::CellValues;
use super::quotes::stray_quotes;

/// Where several fit, the first wins: text has commas far more often than tabs, and so do some
/// countries' numbers.
const SEPARATORS: [u8; 4] = *b"\t;|,";
/// The separator is judged on so many rows.
const FIRST_ROWS: usize = 200;
const MAX_TITLE_ROWS: usize = 10;

/// The cells of a table.
pub struct Rows {
    /// The rows that are not blank, all of one width.
    pub records: Vec<StringRecord>,
    /// The names of the columns, where the format leaves no doubt about them.
    pub names: Vec<String>,
    /// What stands between two cells, or `None` where the format has no such thing.
    pub separator: Option<u8>,
    /// The rows above the table that do not have its shape.
    pub titles: Vec<StringRecord>,
}

/// Returns the line of the file in which a row starts, from 1.
pub fn line_of(record: &StringRecord) -> u64 {
    record.position().map_or(0, csv::Position::line)
}

/// Splits a text into cells. `usual` is the separator that the file's extension stands for, and
/// `is_text_name` tells whether a cell names a column of texts.
pub fn parse(text: &str, usual: u8, is_text_name: &dyn Fn(&str) -> bool) -> Result<Rows> {
    // Excel's way of naming the separator. Its line stays, as an empty one, so that line numbers
    // hold.
    let (named, text) = match text
        .strip_prefix("sep=")
        .map(|rest| (rest.as_bytes(), rest))
    {
        Some(([separator @ ..=127, b'\r' | b'\n', ..], rest)) => (Some(*separator), &rest[1..]),
        _ => (None, text),
    };
    let first_line = text
        .split(['\r', '\n'])
        .map(str::trim)
        .find(|line| !line.is_empty());
    let is_one_column = first_line.is_some_and(|line| is_text_name(line.trim_matches('"')));
    let separator = named.unwrap_or_else(|| {
        if is_one_column {
            usual
        } else {
            find_separator(text, usual)
        }
    });
    if separator != b'\t'
        && let Some(quote) = stray_quotes(text, separator).find(|quote| quote.spans_lines)
    {
        bail!(
            "line {} opens a quote that does not close at the end of its cell, and would swallow \
             the lines after it; close it, or double the quote and put the whole cell in quotes",
            1 + line_ends(text, 0..quote.offset)
        );
    }

    let mut records: Vec<StringRecord> = records(text, separator).collect();
    let width = if is_one_column {
        1
    } else {
        usual_width(records.iter().map(StringRecord::len)).0
    };
    let title_rows = records
        .iter()
        .take(MAX_TITLE_ROWS)
        .take_while(|record| is_title(record, width))
        .count();
    let titles = records.drain(..title_rows).collect();
    ensure!(!records.is_empty(), "it has no rows");
    for record in &mut records {
        let cells = record.len();
        ensure!(
            has_width(record, width),
            "line {} has {cells} cells, but {} {width}; fill it up, or put quotes around cells \
             that hold {:?}",
            line_of(record),
            if is_one_column {
                "the header has"
            } else {
                "most have"
            },
            char::from(separator)
        );
        record.truncate(width);
    }
    // A separator at the end of each line starts no column.
    let filled = (1..width)
        .rfind(|&column| records.iter().any(|record| !record[column].is_empty()))
        .unwrap_or(0)
        + 1;
    for record in &mut records {
        record.truncate(filled);
    }
    Ok(Rows {
        records,
        names: Vec::new(),
        separator: Some(separator),
        titles,
    })
}

/// Whether a row has so many cells, and at most empty ones after them.
fn has_width(record: &StringRecord, width: usize) -> bool {
    record.len() >= width && record.iter().skip(width).all(str::is_empty)
}

/// Whether a row at the top is a caption, and no part of a table of this width.
fn is_title(record: &StringRecord, width: usize) -> bool {
    let mut filled = record.iter().filter(|cell| !cell.is_empty());
    let has_words = filled
        .clone()
        .any(|cell| CellValues::of(cell).any().is_none());
    // pandas leaves the name of its index empty.
    has_words
        && (!has_width(record, width)
            || width > 1 && !record[0].is_empty() && filled.nth(1).is_none())
}

/// Returns the separator that gives the most rows of one width, or the usual one if the table has
/// one column.
fn find_separator(text: &str, usual: u8) -> u8 {
    let fit = |&separator: &u8| {
        let first: Vec<StringRecord> = records(text, separator).take(FIRST_ROWS).collect();
        let (width, agreeing) = usual_width(first.iter().map(StringRecord::len));
        let full_rows = || first.iter().filter(|record| record.len() == width);
        // Sentences hold commas and semicolons too, so a .tsv file is split at those only if that
        // gives a column of numbers or of single words.
        let is_plain = |column: usize| {
            full_rows()
                .skip(1)
                .all(|record| !record[column].contains(' '))
        };
        let is_credible =
            usual != b'\t' || separator == b'\t' || agreeing > 1 && (0..width).any(is_plain);
        if width <= 1 || !is_credible {
            return None;
        }
        let tenths = 10 * agreeing / first.len();
        (tenths >= 5).then_some(tenths)
    };
    if usual == b'\t' && fit(&usual).is_some() {
        return usual;
    }
    let fits = SEPARATORS
        .into_iter()
        .rev()
        .filter_map(|separator| Some((fit(&separator)?, separator)));
    fits.max_by_key(|&(tenths, _)| tenths)
        .map_or(usual, |(_, separator)| separator)
}

/// Returns the most frequent width, and how frequent it is.
fn usual_width(widths: impl Iterator<Item = usize>) -> (usize, usize) {
    let mut counts = BTreeMap::new();
    for width in widths {
        *counts.entry(width).or_insert(0) += 1;
    }
    counts
        .into_iter()
        .max_by_key(|&(_, count)| count)
        .unwrap_or_default()
}

/// Counts the lines that end in these bytes of a text, in LF, CRLF or CR.
fn line_ends(text: &str, offsets: std::ops::Range<usize>) -> u64 {
    let bytes = text.as_bytes();
    offsets
        .filter(|&at| bytes[at] == b'\n' || bytes[at] == b'\r' && bytes.get(at + 1) != Some(&b'\n'))
        .count() as u64
}

/// Returns the rows that are not blank.
fn records(text: &str, separator: u8) -> impl Iterator<Item = StringRecord> {
    // Many tab-separated files do not quote at all, and there a quote is part of its sentence.
    let has_quoting = separator != b'\t' || stray_quotes(text, separator).next().is_none();
    let mut builder = ReaderBuilder::new();
    builder
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .trim(Trim::All)
        .quoting(has_quoting);
    let reader = builder.from_reader(text.as_bytes());
    // The crate's own line numbers lag behind after blank lines and carriage returns.
    let mut counted = 0;
    let mut line = 1;
    let numbered = move |mut record: StringRecord| {
        let mut position = record
            .position()
            .cloned()
            .unwrap_or_else(csv::Position::new);
        let before = position.byte() as usize;
        let start = before
            + text.as_bytes()[before..]
                .iter()
                .take_while(|byte| b"\r\n".contains(byte))
                .count();
        line += line_ends(text, counted..start);
        counted = start;
        record.set_position(Some(position.set_line(line).clone()));
        record
    };
    // Text in memory, read flexibly, gives no errors.
    reader
        .into_records()
        .flatten()
        .filter(|record| record.iter().any(|cell| !cell.is_empty()))
        .map(numbered)
}
