//! One packed weight of a model, and its numbers in the forms that the passes need.

use std::borrow::Cow;

use qat_graph::{DType, Tensor};

use super::layout::Layout;

/// A constant of the source, as it is stored.
#[derive(Clone, Debug, PartialEq)]
pub struct NamedConstant {
    /// Its name.
    pub name: String,
    /// Its value.
    pub tensor: Tensor,
}

/// The constants that make up a packed weight. Their lengths fit the layout.
#[derive(Clone, Debug, PartialEq)]
pub struct PackedWeight {
    /// The sizes. A table has a column for each of its entries.
    pub layout: Layout,
    /// The levels: bytes, or for a table also 4-bit integers.
    pub levels: NamedConstant,
    /// The scale of each block, column by column. It may be negative or 0.
    pub scales: NamedConstant,
    /// The zero points, if there are any: of the levels' type, or floats.
    pub zero_points: Option<NamedConstant>,
}

impl PackedWeight {
    /// The number of elements.
    pub fn count(&self) -> usize {
        self.layout.columns * self.layout.depth
    }

    /// Yields the constants.
    pub(super) fn constants(&self) -> impl Iterator<Item = &NamedConstant> {
        [&self.levels, &self.scales]
            .into_iter()
            .chain(&self.zero_points)
    }

    /// Whether the types and lengths of the constants are those that the layout asks for.
    pub(super) fn is_consistent(&self) -> bool {
        let Layout {
            depth,
            columns,
            bits,
            ..
        } = self.layout;
        let blocks = columns * self.layout.blocks();
        let levels = &self.levels.tensor;
        let has_levels = match levels.dtype() {
            // A table's columns are not padded to whole blocks.
            DType::UInt8 => {
                levels.len() == self.layout.weight_shape().iter().product()
                    || 8 * levels.len() == columns * depth * bits
            }
            DType::Int4 | DType::UInt4 => depth.is_multiple_of(2),
            _ => false,
        };
        let has_zero_points = self.zero_points.as_ref().is_none_or(|given| {
            let dtype = given.tensor.dtype();
            let needed = match dtype {
                DType::UInt8 => self.layout.zero_point_shape().iter().product(),
                _ => blocks,
            };
            (dtype == levels.dtype() || dtype.is_float()) && given.tensor.len() == needed
        });
        let scales = &self.scales.tensor;
        has_levels
            && levels.bytes().len().is_multiple_of(columns)
            && has_zero_points
            && scales.dtype().is_float()
            && scales.len() == blocks
    }

    /// Returns the levels as unsigned numbers, packed into bytes.
    pub(super) fn unsigned_bytes(&self) -> Cow<'_, [u8]> {
        self.with_sign_bits_flipped(self.levels.tensor.bytes())
    }

    /// Returns bytes of unsigned levels in the type and shape of the stored ones.
    pub(super) fn as_stored(&self, bytes: &[u8]) -> Tensor {
        let stored = &self.levels.tensor;
        let bytes = self.with_sign_bits_flipped(bytes);
        Tensor::from_bytes(stored.dtype(), stored.shape(), bytes).expect("the length is the same")
    }

    /// Turns int4 levels into unsigned ones, or back. Levels of other types stay.
    fn with_sign_bits_flipped<'a>(&self, bytes: &'a [u8]) -> Cow<'a, [u8]> {
        match self.levels.tensor.dtype() {
            DType::Int4 => bytes.iter().map(|byte| byte ^ 0x88).collect(),
            _ => bytes.into(),
        }
    }

    /// Returns the zero point of each block as an unsigned level, column by column. It is `None` if
    /// all lie in the middle by default.
    pub(super) fn unsigned_zero_points(&self) -> Option<Vec<f32>> {
        let blocks = self.layout.blocks();
        let Some(NamedConstant { tensor, .. }) = &self.zero_points else {
            let starts_at_zero = self.levels.tensor.dtype() == DType::UInt4;
            return starts_at_zero.then(|| vec![0.0; self.layout.columns * blocks]);
        };
        Some(match tensor.dtype() {
            DType::UInt8 => {
                let matrix = self.layout.unpack(tensor, blocks, DType::UInt8);
                matrix.transposed().into_f32()
            }
            DType::Int4 => tensor.to_f32().iter().map(|level| level + 8.0).collect(),
            _ => tensor.to_f32().into_owned(),
        })
    }
}
