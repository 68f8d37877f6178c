//! A language model's labels, which must be one token ahead of its input.
//!
//! Hugging Face's collators give the input itself as the labels, and shift them inside the loss.
//! Taken as they are, such labels would teach the model to copy.

use anyhow::Result;
use qat_graph::operators::loss::IGNORED_LABEL;
use qat_graph::{Tensor, ValueInfo};

use crate::array::Array;
use crate::column::{Augmentation, BatchMaker, Column};
use crate::contents::Reading;
use crate::derived::is_mask;
use crate::matching::LABELS;

/// How many samples are looked at to tell whether labels are shifted.
const ROWS_SEEN: usize = 256;

/// Shifts the labels among these columns by one token, if they repeat an input at the same places.
pub fn shift_unshifted_labels(
    columns: &mut [Column],
    inputs: &[ValueInfo],
    reading: &Reading,
) -> Result<()> {
    let Some(at) = inputs.iter().position(|input| input.name == LABELS) else {
        return Ok(());
    };
    let Some(labels) = columns[at]
        .array()
        .filter(|array| matches!(array.shape(), [(1..), (2..)]))
    else {
        return Ok(());
    };
    let seen = labels.spread_rows(ROWS_SEEN)?;
    for (column, input) in columns.iter().zip(inputs) {
        let may_be_ids = input.name != LABELS && !is_mask(&input.name);
        let Some(ids) = column
            .array()
            .filter(|ids| may_be_ids && ids.shape() == labels.shape())
        else {
            continue;
        };
        if repeats(&seen, &ids.spread_rows(ROWS_SEEN)?) {
            (reading.tell)(format!(
                "the labels repeat '{}', so they are shifted to the next token",
                input.name
            ));
            columns[at] = Column::made_by(Shifted(columns[at].clone()), &inputs[at]);
            break;
        }
    }
    Ok(())
}

/// Whether labels are the ids at their own places, and not those at the next. Padding is both, and
/// does not count.
fn repeats(labels: &Tensor, ids: &Tensor) -> bool {
    let length = labels.shape()[1];
    let labels = labels.to_i64();
    let ids = ids.to_i64();
    let mut compared = 0;
    let mut repeated = 0;
    for (labels, ids) in labels.chunks(length).zip(ids.chunks(length)) {
        for (&label, pair) in labels.iter().zip(ids.windows(2)) {
            if label >= 0 && pair[0] != pair[1] {
                compared += 1;
                repeated += usize::from(label == pair[0]);
            }
        }
    }
    10 * repeated > 9 * compared
}

/// Labels of which each has moved one place toward the start. The last place has none.
#[derive(Debug)]
struct Shifted(Column);

impl BatchMaker for Shifted {
    fn count(&self) -> usize {
        self.0.length().unwrap_or(0)
    }

    fn batch(&self, rows: &[usize], whole: &[usize], _: Option<Augmentation>) -> Result<Tensor> {
        let labels = self
            .0
            .rows(rows.iter().copied(), whole.iter().copied(), None, None)?;
        let mut values = labels.to_i64().into_owned();
        for row in values.chunks_mut(labels.shape()[1]) {
            row[0] = IGNORED_LABEL;
            row.rotate_left(1);
        }
        Ok(Tensor::from_i64(labels.shape(), values))
    }

    fn is_loaded(&self) -> bool {
        matches!(self.0.array(), Some(Array::Loaded(_)))
    }

    fn add_to_checksum(&self, sum: &mut crc32fast::Hasher) -> Result<()> {
        sum.update(b"shifted");
        self.0.add_to_checksum(sum)
    }

    fn add_to_digest(&self, rows: &[usize], sum: &mut crc32fast::Hasher) -> Result<()> {
        self.0.add_to_digest(rows, sum)
    }
}
