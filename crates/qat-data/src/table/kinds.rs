//! What a column holds, by the look of its cells.

use std::collections::HashSet;

use csv::StringRecord;

use super::numbers::Readings;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ColumnKind {
    Whole,
    Real,
    Words,
}

impl ColumnKind {
    /// Goes by most of the cells that are not empty. The others are errors once the column is read.
    pub fn of(rows: &[StringRecord], column: usize) -> Self {
        let mut filled = 0;
        let mut numbers = 0;
        let mut are_whole = true;
        for cell in rows.iter().map(|row| &row[column]).filter(|cell| !cell.is_empty()) {
            filled += 1;
            let readings = Readings::of(cell);
            if let Some(number) = readings.any() {
                numbers += 1;
                are_whole &= number.fract() == 0.0 && !(readings.is_ambiguous() && cell.contains(','));
            }
        }
        match are_whole {
            _ if 2 * numbers <= filled => Self::Words,
            true => Self::Whole,
            false => Self::Real,
        }
    }
}

/// Whether a column repeats a few short values, as the names of classes do.
pub fn is_categorical(rows: &[StringRecord], column: usize) -> bool {
    const MAX_WORDS: usize = 3;
    let values: HashSet<&str> = rows.iter().map(|row| &row[column]).filter(|cell| !cell.is_empty()).collect();
    values.len() > 1
        && 2 * values.len() <= rows.len()
        && values.iter().all(|value| value.split_whitespace().nth(MAX_WORDS).is_none())
}

/// Whether most of a column's cells are running text, and not ids, dates or single words.
pub fn holds_sentences(rows: &[StringRecord], column: usize) -> bool {
    /// Of a script that sets no spaces between its words.
    const MIN_LETTERS: usize = 6;
    let is_sentence = |cell: &str| {
        cell.split_whitespace().filter(|word| word.contains(char::is_alphabetic)).nth(1).is_some()
            || cell.chars().filter(|letter| letter.is_alphabetic() && letter.len_utf8() > 2).nth(MIN_LETTERS).is_some()
    };
    2 * rows.iter().filter(|row| is_sentence(&row[column])).count() >= rows.len()
}
