//! Passes over all samples: for a checksum of their contents, and to find bad ones before they stop
//! a run.

use std::collections::HashSet;
use std::fmt;
use std::iter::repeat;

use anyhow::{Context, Result};
use qat_base::{Monitor, Stage};

use crate::column::Column;
use crate::samples::Samples;

/// A sample that holds NaN or infinity.
#[derive(Debug)]
pub struct NotFiniteSample {
    /// Its place among the [`Samples`].
    pub row: usize,
    /// What messages call it.
    place: String,
    input: String,
    value: f32,
}

impl fmt::Display for NotFiniteSample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of '{}' holds {}", self.place, self.input, self.value)
    }
}

impl Samples {
    /// Returns a checksum of every byte that [`Samples::checksum`] may have left out.
    ///
    /// An image file that is empty, cut short or damaged is an error.
    pub fn digest(&self, monitor: &dyn Monitor) -> Result<u32> {
        const ROWS_AT_ONCE: usize = 1024;
        let rows: Vec<usize> = (0..self.count()?)
            .map(|row| self.row_in_file(row))
            .collect();
        let mut sum = crc32fast::Hasher::new();
        in_chunks(&rows, ROWS_AT_ONCE, monitor, |rows| {
            self.columns
                .iter()
                .try_for_each(|(_, column)| column.add_to_digest(rows, &mut sum))
        })
        .with_context(|| self.origin().to_owned())?;
        Ok(sum.finalize())
    }

    /// Reads these samples as a run would, so that one that cannot be read is an error now.
    ///
    /// Returns, for each input, the first sample with NaN, the first with infinity and the first
    /// with minus infinity. Only the model can tell whether those are errors: masks hold the last
    /// on purpose.
    pub fn scan(&self, rows: &[usize], monitor: &dyn Monitor) -> Result<Vec<NotFiniteSample>> {
        const ROWS_AT_ONCE: usize = 32;
        let mut found = Vec::new();
        let mut kinds = HashSet::new();
        in_chunks(rows, ROWS_AT_ONCE, monitor, |rows| {
            let columns = || self.columns.iter().filter(|(_, column)| may_be_bad(column));
            let alike = rows.chunk_by(|&a, &b| self.are_alike(a, b));
            for (rows, (name, column)) in alike.flat_map(|rows| repeat(rows).zip(columns())) {
                let in_file = rows.iter().map(|&row| self.row_in_file(row));
                let batch = column.rows(in_file.clone(), in_file.clone(), None, None)?;
                if !batch.dtype().is_float() {
                    continue;
                }
                let values = batch.to_f32();
                for (at, &value) in values
                    .iter()
                    .enumerate()
                    .filter(|(_, value)| !value.is_finite())
                {
                    if kinds.insert((name, value.is_nan(), value > 0.0)) {
                        let row = rows[at / (values.len() / rows.len())];
                        let input = column.input.name.clone();
                        found.push(NotFiniteSample {
                            row,
                            place: self.describe_row(row),
                            input,
                            value,
                        });
                    }
                }
            }
            Ok(())
        })
        .with_context(|| self.origin().to_owned())?;
        // NaN is never meant where infinity may be, so it is the likelier cause of an error.
        found.sort_by_key(|sample| (!sample.value.is_nan(), sample.value < 0.0));
        Ok(found)
    }
}

/// Whether reading a column can show a fault. What is in memory has been read and converted
/// already, and only floats can then be at fault.
fn may_be_bad(column: &Column) -> bool {
    !column.is_loaded() || column.array().is_some_and(|array| array.dtype().is_float())
}

/// Shows `visit` the rows in chunks of this size, and reports the progress.
fn in_chunks(
    rows: &[usize],
    size: usize,
    monitor: &dyn Monitor,
    mut visit: impl FnMut(&[usize]) -> Result<()>,
) -> Result<()> {
    for (number, chunk) in rows.chunks(size).enumerate() {
        monitor.progress(Stage::CheckingData, number * size, rows.len())?;
        visit(chunk)?;
    }
    Ok(())
}
