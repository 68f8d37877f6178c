//! What a column holds, by the look of its cells.

use std::collections::HashSet;

use csv::StringRecord;

use super::numbers::CellValues;

/// What most cells of a column are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ColumnKind {
    /// They are whole numbers.
    Whole,
    /// They are numbers, of which some have a fraction.
    Real,
    /// They are no numbers.
    Words,
}

impl ColumnKind {
    /// Judges a column by most of its cells that are not empty. The others are errors once the
    /// column is read.
    pub fn of(rows: &[StringRecord], column: usize) -> Self {
        let mut filled = 0;
        let mut numbers = 0;
        let mut are_whole = true;
        for cell in rows
            .iter()
            .map(|row| &row[column])
            .filter(|cell| !cell.is_empty())
        {
            filled += 1;
            let values = CellValues::of(cell);
            if let Some(number) = values.any() {
                numbers += 1;
                are_whole &=
                    number.fract() == 0.0 && !(values.is_ambiguous() && cell.contains(','));
            }
        }
        if 2 * numbers <= filled {
            Self::Words
        } else if are_whole {
            Self::Whole
        } else {
            Self::Real
        }
    }
}

/// Whether a column repeats a few short values, as the names of classes do.
pub fn is_categorical(rows: &[StringRecord], column: usize) -> bool {
    const MAX_WORDS: usize = 3;
    let values: HashSet<&str> = rows
        .iter()
        .map(|row| &row[column])
        .filter(|cell| !cell.is_empty())
        .collect();
    values.len() > 1
        && 2 * values.len() <= rows.len()
        && values
            .iter()
            .all(|value| value.split_whitespace().nth(MAX_WORDS).is_none())
}

/// Whether most of a column's cells are running text, and not ids, dates or single words.
pub fn holds_sentences(rows: &[StringRecord], column: usize) -> bool {
    /// More letters than this make a sentence, in a script that sets no spaces between its words.
    const MIN_LETTERS: usize = 6;
    let is_sentence = |cell: &str| {
        cell.split_whitespace()
            .filter(|word| word.contains(char::is_alphabetic))
            .nth(1)
            .is_some()
            || cell
                .chars()
                .filter(|letter| letter.is_alphabetic() && letter.len_utf8() > 2)
                .nth(MIN_LETTERS)
                .is_some()
    };
    2 * rows.iter().filter(|row| is_sentence(&row[column])).count() >= rows.len()
}
