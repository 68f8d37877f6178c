//! CSV and TSV as spreadsheets and scripts write them, to rows of equal width.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, ensure};
use csv::{ReaderBuilder, StringRecord, Trim};

/// Where several fit, the first wins: text has commas far more often than tabs, and so do some countries' numbers.
const SEPARATORS: [u8; 4] = *b"\t;|,";
/// The separator is judged on so many rows.
const FIRST_ROWS: usize = 200;
const MOST_TITLE_ROWS: usize = 10;

pub struct Rows {
    pub records: Vec<StringRecord>,
    /// Of the columns, where the format leaves no doubt about them.
    pub names: Vec<String>,
    pub has_decimal_comma: bool,
    pub title_rows: usize,
}

pub fn line_of(record: &StringRecord) -> u64 {
    record.position().map_or(0, csv::Position::line)
}

pub fn parse(text: &str) -> Result<Rows> {
    // Excel's way of naming the separator. Its line stays, as an empty one, so that line numbers hold.
    let (named, text) = match text.strip_prefix("sep=").map(|rest| (rest.as_bytes(), rest)) {
        Some(([separator @ ..=127, b'\r' | b'\n', ..], rest)) => (Some(*separator), &rest[1..]),
        _ => (None, text),
    };
    let fit = |&separator: &u8| {
        let widths: Vec<usize> = records(text, separator).take(FIRST_ROWS).map(|record| record.len()).collect();
        let (width, agreeing) = usual(widths.iter().copied());
        (width > 1).then(|| 10 * agreeing / widths.len()).filter(|&tenths| tenths >= 5)
    };
    let separator = named
        .or_else(|| SEPARATORS.into_iter().rev().max_by_key(fit).filter(|found| fit(found).is_some()))
        .unwrap_or(b',');

    let mut records: Vec<StringRecord> = records(text, separator).collect();
    let (width, _) = usual(records.iter().map(StringRecord::len));
    let is_title = |record: &&StringRecord| {
        let mut filled = record.iter().filter(|cell| !cell.is_empty());
        let has_words = filled.clone().any(|cell| cell.parse::<f64>().is_err());
        // pandas leaves the name of its index empty.
        has_words && (record.len() != width || width > 1 && !record[0].is_empty() && filled.nth(1).is_none())
    };
    let title_rows = records.iter().take(MOST_TITLE_ROWS).take_while(is_title).count();
    records.drain(..title_rows);
    ensure!(!records.is_empty(), "it has no rows");
    for record in &mut records {
        let (line, cells) = (line_of(record), record.len());
        ensure!(
            cells >= width && record.iter().skip(width).all(str::is_empty),
            "line {line} has {cells} cells, but most have {width}; fill it up, or put quotes around cells that hold {:?}",
            char::from(separator)
        );
        record.truncate(width);
    }
    Ok(Rows { records, names: Vec::new(), has_decimal_comma: separator == b';', title_rows })
}

/// The most frequent width, and how frequent it is.
fn usual(widths: impl Iterator<Item = usize>) -> (usize, usize) {
    let mut counts = BTreeMap::new();
    widths.for_each(|width| *counts.entry(width).or_insert(0) += 1);
    counts.into_iter().max_by_key(|&(_, count)| count).unwrap_or_default()
}

/// Without those that are blank.
fn records(text: &str, separator: u8) -> impl Iterator<Item = StringRecord> {
    let mut builder = ReaderBuilder::new();
    builder.delimiter(separator).has_headers(false).flexible(true).trim(Trim::All);
    let reader = builder.quoting(separator != b'\t' || has_regular_quotes(text)).from_reader(text.as_bytes());
    // The crate's own line numbers lag behind after blank lines and carriage returns.
    let (mut counted, mut line) = (0, 1);
    let numbered = move |mut record: StringRecord| {
        let (bytes, mut position) = (text.as_bytes(), record.position().cloned().unwrap_or_else(csv::Position::new));
        let before = position.byte() as usize;
        let start = before + bytes[before..].iter().take_while(|byte| b"\r\n".contains(byte)).count();
        let ends_line = |&at: &usize| bytes[at] == b'\n' || bytes[at] == b'\r' && bytes.get(at + 1) != Some(&b'\n');
        (line, counted) = (line + (counted..start).filter(ends_line).count() as u64, start);
        record.set_position(Some(position.set_line(line).clone()));
        record
    };
    // Text in memory, read flexibly, gives no errors.
    reader.into_records().flatten().filter(|record| record.iter().any(|cell| !cell.is_empty())).map(numbered)
}

/// Whether each quote in tab-separated text opens a cell, closes one, or is doubled within one. Many such files do not
/// quote at all, and there a sentence that starts with a quote would swallow the lines after it.
fn has_regular_quotes(text: &str) -> bool {
    let (pieces, breaks): (Vec<&str>, _) = (text.split('"').collect(), ['\t', '\r', '\n']);
    let is_between_cells = |(at, piece): (usize, &&str)| {
        piece.is_empty()
            || (at == 0 || piece.starts_with(breaks)) && (at + 1 == pieces.len() || piece.ends_with(breaks))
    };
    pieces.len() % 2 == 1 && pieces.iter().enumerate().step_by(2).all(is_between_cells)
}

pub fn decode(bytes: Vec<u8>) -> Result<String> {
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let (units, odd) = rest.as_chunks();
        let text = char::decode_utf16(units.iter().map(|&pair| unit(pair))).collect::<Result<String, _>>();
        text.ok().filter(|_| odd.is_empty()).context("its UTF-16 is damaged")
    };
    match &bytes[..] {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        _ => String::from_utf8(bytes).map_err(|error| {
            let before = &error.as_bytes()[..error.utf8_error().valid_up_to()];
            anyhow!("line {} is not UTF-8; save the file in that encoding", before.split(|&byte| byte == b'\n').count())
        }),
    }
}
