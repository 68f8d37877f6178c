//! Data that is already the model's arrays, by their names.

use std::collections::HashMap;

use anyhow::Result;
use qat_graph::ValueInfo;

use crate::array::NamedArray;
use crate::byte_images::scale_byte_images;
use crate::column::Column;
use crate::contents::{Contents, Found, Reading};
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
        }
    }

    /// Wraps the arrays of a file or a folder.
    pub fn found(arrays: Vec<NamedArray>) -> Found {
        let has_byte_arrays = arrays
            .iter()
            .any(|array| array.may_hold_pixels && !is_for_loss(&array.name));
        Found {
            has_byte_arrays,
            ..Found::new(Self {
                are_from_file: true,
                ..Self::in_memory(arrays)
            })
        }
    }
}

impl Contents for Arrays {
    fn columns(&self, inputs: &[ValueInfo], reading: &Reading) -> Result<Vec<Column>> {
        let mut columns: Vec<Column> = assign(&self.arrays, inputs)?
            .into_iter()
            .map(|(_, column)| column)
            .collect();
        if self.are_from_file {
            scale_byte_images(&mut columns, inputs, reading)?;
        }
        if reading.predicts_next_token {
            shift_unshifted_labels(&mut columns, inputs, reading)?;
        }
        Ok(columns)
    }

    fn answers(&self, inputs: &[ValueInfo], prefix: &str, _: &Reading) -> Option<&'static str> {
        let is_there = |noun: &&str| self.positions.contains_key(&format!("{prefix}{noun}"));
        [LABELS, TARGET]
            .into_iter()
            .find(is_there)
            .or_else(|| spare_answer(&self.arrays, inputs))
    }

    fn named(&self, name: &str) -> Option<NamedArray> {
        self.positions.get(name).map(|&at| self.arrays[at].clone())
    }
}
