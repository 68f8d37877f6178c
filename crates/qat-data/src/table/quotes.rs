//! Finds a quote that would swallow the rows after it, which a CSV parser lets pass.

use super::numbers::CellValues;

/// A cell that starts with a quote, but is no properly quoted cell.
pub struct StrayQuote {
    /// Where the quote is, in bytes.
    pub offset: usize,
    /// Whether the cell would run on into later lines.
    pub spans_lines: bool,
}

/// Returns each cell whose opening quote never closes, closes in the middle of a cell, or encloses
/// whole rows.
pub fn stray_quotes(text: &str, separator: u8) -> impl Iterator<Item = StrayQuote> {
    let bytes = text.as_bytes();
    let is_boundary = move |byte: &u8| [separator, b'\r', b'\n'].contains(byte);
    let mut next = 0;
    std::iter::from_fn(move || {
        loop {
            let offset = next + text[next..].find('"')?;
            next = offset + 1;
            if !bytes[..offset].last().is_none_or(is_boundary) {
                continue;
            }
            let closing = closing_quote(text, next);
            next = closing.map_or(text.len(), |at| at + 1);
            let spans_lines = text[offset..next].trim_end().contains(['\r', '\n']);
            let ends_cell = closing.is_some()
                && bytes[next..]
                    .iter()
                    .find(|&&byte| byte != b' ')
                    .is_none_or(is_boundary);
            if !ends_cell || spans_lines && are_rows(whole_lines(text, offset, next), separator) {
                return Some(StrayQuote {
                    offset,
                    spans_lines,
                });
            }
        }
    })
}

/// Finds the first quote from `start` on that is not doubled.
fn closing_quote(text: &str, mut start: usize) -> Option<usize> {
    loop {
        let at = start + text[start..].find('"')?;
        if !text[at + 1..].starts_with('"') {
            return Some(at);
        }
        start = at + 2;
    }
}

/// Widens a range of a text to the lines that it touches.
fn whole_lines(text: &str, start: usize, end: usize) -> &str {
    let start = text[..start].rfind(['\r', '\n']).map_or(0, |at| at + 1);
    let end = text[end..]
        .find(['\r', '\n'])
        .map_or(text.len(), |at| end + at);
    &text[start..end]
}

/// Whether lines that two quotes would join into one row are each a row of their own: they have as
/// many cells, and one column holds a number or a single word in all of them.
fn are_rows(lines: &str, separator: u8) -> bool {
    let lines = lines
        .split(['\r', '\n'])
        .filter(|line| !line.trim().is_empty());
    let rows: Vec<Vec<&str>> = lines
        .map(|line| line.split(char::from(separator)).map(str::trim).collect())
        .collect();
    let width = rows[0].len();
    let is_label = |column: usize| {
        let is_number = |row: &Vec<&str>| CellValues::of(row[column]).any().is_some();
        let is_word =
            |row: &Vec<&str>| !row[column].is_empty() && !row[column].contains([' ', '"']);
        rows.iter().all(is_number) || rows.len() > 2 && rows.iter().all(is_word)
    };
    rows.len() > 1
        && width > 1
        && rows.iter().all(|row| row.len() == width)
        && (0..width).any(is_label)
}
