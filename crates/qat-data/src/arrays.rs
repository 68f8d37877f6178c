//! Data that is already the model's arrays, by their names.

use std::collections::HashMap;

use anyhow::Result;
use qat_graph::ValueInfo;

use crate::arrangement::{Arrangement, fit_one_run};
use crate::array::NamedArray;
use crate::byte_images::scale_byte_images;
use crate::column::Column;
use crate::contents::{Contents, Found, Reading};
use crate::layout::Layout;
use crate::matching::{LABELS, TARGET, assign, is_for_loss, spare_answer};
use crate::next_token::shift_unshifted_labels;

/// The contents of a file or a folder of arrays, or those that a program has made.
#[derive(Debug)]
pub struct Arrays {
    arrays: Vec<NamedArray>,
    /// The position of the first array of each name.
    positions: HashMap<String, usize>,
    /// Whether bytes may be images that need a pixel range. A program that makes its own arrays has
    /// no way to state one, and no need.
    are_from_file: bool,
    /// Whether the first axis of every array is known to count the samples.
    are_stacked: bool,
}

impl Arrays {
    /// Wraps the arrays that a program has made.
    pub fn in_memory(arrays: Vec<NamedArray>) -> Self {
        let positions = arrays
            .iter()
            .enumerate()
            .rev()
            .map(|(at, array)| (array.name.clone(), at))
            .collect();
        Self {
            arrays,
            positions,
            are_from_file: false,
            are_stacked: false,
        }
    }

    /// Wraps the arrays of a file or a folder.
    pub fn from_files(arrays: Vec<NamedArray>) -> Self {
        Self {
            are_from_file: true,
            ..Self::in_memory(arrays)
        }
    }

    /// Wraps arrays that have been stacked from a file for each sample.
    pub fn stacked(arrays: Vec<NamedArray>) -> Self {
        Self {
            are_stacked: true,
            ..Self::from_files(arrays)
        }
    }

    /// Describes the arrays of a file.
    pub fn found(arrays: Vec<NamedArray>) -> Found {
        let has_byte_arrays = arrays
            .iter()
            .any(|array| array.may_hold_pixels && !is_for_loss(&array.name));
        Found {
            has_byte_arrays,
            ..Found::new(Self::from_files(arrays))
        }
    }

    /// Finds the samples, and returns them with the inputs as their arrays must fit them.
    fn arranged(
        &self,
        inputs: &[ValueInfo],
        reading: &Reading,
    ) -> Result<(Arrangement, Vec<ValueInfo>)> {
        if reading.is_one_run {
            return Ok((Arrangement::plain(&self.arrays, inputs), inputs.to_vec()));
        }
        let found = Arrangement::find(&self.arrays, inputs, self.are_stacked)?;
        let stored = Layout::all_stored(&found.layouts, inputs);
        Ok((found, stored))
    }
}

impl Contents for Arrays {
    fn columns(&self, inputs: &[ValueInfo], reading: &Reading) -> Result<Vec<Column>> {
        let (found, stored) = self.arranged(inputs, reading)?;
        let mut columns: Vec<Column> = assign(&found.arrays, &stored)?
            .into_iter()
            .map(|(_, column)| column)
            .collect();
        if self.are_from_file {
            scale_byte_images(&mut columns, &stored, reading)?;
        }
        if reading.predicts_next_token {
            shift_unshifted_labels(&mut columns, &stored, reading)?;
        }
        found.notices.into_iter().for_each(reading.tell);
        for (at, column) in columns.iter_mut().enumerate() {
            column.layout = found.layouts[at];
            if found.is_shared[at] {
                *column = Column::picked(vec![column.clone()], vec![(0, 0); found.count].into());
            }
        }
        Ok(columns)
    }

    fn holds_arrays(&self) -> bool {
        true
    }

    fn fits_one_run(&self, inputs: &[ValueInfo]) -> bool {
        fit_one_run(&self.arrays, inputs)
    }

    fn answers(
        &self,
        inputs: &[ValueInfo],
        prefix: &str,
        reading: &Reading,
    ) -> Option<&'static str> {
        let is_there = |noun: &&str| self.positions.contains_key(&format!("{prefix}{noun}"));
        let assigned = || {
            let (found, stored) = self.arranged(inputs, reading)?;
            assign(&found.arrays, &stored)
        };
        [LABELS, TARGET]
            .into_iter()
            .find(is_there)
            .or_else(|| spare_answer(&self.arrays, assigned))
    }

    fn named(&self, name: &str) -> Option<NamedArray> {
        self.positions.get(name).map(|&at| self.arrays[at].clone())
    }
}
