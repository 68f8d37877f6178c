//! How MatMulNBits stores a weight: column by column, in whole blocks, as unsigned levels packed
//! into bytes.

use qat_graph::{DType, Node, Packing, Tensor};

/// The sizes of a packed weight. Unpacked, it is a matrix of `depth` rows and `columns` columns.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layout {
    /// The length of the axis that the product sums over, which the operator calls `K`.
    pub depth: usize,
    /// The number of output channels, which the operator calls `N`.
    pub columns: usize,
    /// The width of one level.
    pub bits: usize,
    /// How many levels of a column share a scale.
    pub block_size: usize,
}

impl Layout {
    /// Reads the attributes of a MatMulNBits. Returns `None` for sizes that are not valid.
    pub fn of(node: &Node) -> Option<Self> {
        let layout = Self {
            depth: size(node.int("K")?)?,
            columns: size(node.int("N")?)?,
            bits: size(node.int("bits").unwrap_or(4))?,
            block_size: size(node.int("block_size")?)?,
        };
        layout.is_valid().then_some(layout)
    }

    /// Reads the attributes of a GatherBlockQuantized whose table has this type and shape. Returns
    /// `None` unless it picks rows of a matrix, and has its blocks along them.
    pub fn of_table(node: &Node, dtype: DType, shape: &[usize]) -> Option<Self> {
        let &[rows, width] = shape else { return None };
        let axis = |name, default| node.int(name).unwrap_or(default);
        if !matches!(axis("gather_axis", 0), 0 | -2) || !matches!(axis("quantize_axis", 1), 1 | -1)
        {
            return None;
        }
        let bits = match dtype {
            DType::UInt8 => size(node.int("bits").unwrap_or(4))?,
            _ => dtype.bits(),
        };
        let layout = Self {
            depth: size((width * dtype.bits()).checked_div(bits)? as i64)?,
            columns: size(rows as i64)?,
            bits,
            block_size: size(node.int("block_size").unwrap_or(128))?,
        };
        layout.is_valid().then_some(layout)
    }

    /// Whether both MatMulNBits and DequantizeLinear take these sizes.
    pub fn is_valid(&self) -> bool {
        self.packing().is_valid()
    }

    /// How each column is packed.
    pub fn packing(&self) -> Packing {
        Packing {
            bits: self.bits,
            block_size: self.block_size,
            depth: self.depth,
        }
    }

    /// The number of blocks in each column, of which the last may be padded.
    pub fn blocks(&self) -> usize {
        self.packing().blocks()
    }

    /// The shape of the bytes that hold the weight.
    pub fn weight_shape(&self) -> Vec<usize> {
        vec![self.columns, self.blocks(), self.block_size * self.bits / 8]
    }

    /// The shape of the bytes that hold the zero points.
    pub fn zero_point_shape(&self) -> Vec<usize> {
        vec![self.columns, (self.blocks() * self.bits).div_ceil(8)]
    }

    /// The type of the levels. Without zero points they lie around the middle, which a signed type
    /// expresses.
    pub fn level_type(&self, has_zero_points: bool) -> DType {
        match (self.bits, has_zero_points) {
            (2, true) => DType::UInt2,
            (2, false) => DType::Int2,
            (4, true) => DType::UInt4,
            (4, false) => DType::Int4,
            (_, true) => DType::UInt8,
            (_, false) => DType::Int8,
        }
    }

    /// Returns the first `rows` levels of each column of these bytes, as a matrix.
    pub fn unpack(&self, packed: &Tensor, rows: usize, dtype: DType) -> Tensor {
        let bytes = packed.bytes();
        let offset = offset(dtype);
        let level = |at: usize| {
            let (byte, shift) = self.place(at, bytes.len());
            i64::from((bytes[byte] >> shift) & self.mask()) - offset
        };
        Tensor::from_integers(
            dtype,
            &[rows, self.columns],
            (0..rows * self.columns).map(level).collect(),
        )
    }

    /// Returns `packed` with the levels of this matrix written into it. The padding of each column
    /// stays.
    pub fn pack(&self, levels: &Tensor, packed: &Tensor) -> Tensor {
        let mut bytes = packed.bytes().to_vec();
        let offset = offset(levels.dtype());
        for (at, level) in levels.to_i64().iter().enumerate() {
            let (byte, shift) = self.place(at, bytes.len());
            let other_bits = bytes[byte] & !(self.mask() << shift);
            bytes[byte] = other_bits | (((level + offset) as u8) << shift);
        }
        Tensor::from_bytes(DType::UInt8, packed.shape(), bytes).expect("the length has not changed")
    }

    /// Returns the scales as DequantizeLinear takes them, with a row for each block.
    pub fn unpack_scales(&self, scales: &Tensor) -> Tensor {
        scales.reshaped(&[self.columns, self.blocks()]).transposed()
    }

    /// The byte and the bit at which an element of the matrix lies, among `length` bytes.
    fn place(&self, at: usize, length: usize) -> (usize, usize) {
        let row = at / self.columns;
        let column = at % self.columns;
        let column_start = column * (length / self.columns);
        let bit = row * self.bits;
        (column_start + bit / 8, bit % 8)
    }

    /// The lowest bits of a byte, as many as one level has.
    fn mask(&self) -> u8 {
        u8::MAX >> (8 - self.bits)
    }
}

/// Returns a size that came from outside, unless it is 0 or absurd.
fn size(value: i64) -> Option<usize> {
    usize::try_from(value)
        .ok()
        .filter(|size| (1..1 << 28).contains(size))
}

/// Returns what to add to the levels of this type so that they start at 0.
fn offset(dtype: DType) -> i64 {
    dtype.integer_range().map_or(0, |(lowest, _)| -lowest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_are_packed_low_half_first_and_padded_to_whole_blocks() {
        let layout = Layout {
            depth: 3,
            columns: 2,
            bits: 4,
            block_size: 16,
        };
        let levels = Tensor::from_integers(DType::Int4, &[3, 2], vec![-8, 7, 1, 0, -1, 2]);
        let packed = layout.pack(
            &levels,
            &Tensor::zeros(DType::UInt8, &layout.weight_shape()),
        );
        assert_eq!(
            packed.bytes(),
            [0x90, 0x07, 0, 0, 0, 0, 0, 0, 0x8f, 0x0a, 0, 0, 0, 0, 0, 0]
        );
        assert_eq!(layout.unpack(&packed, 3, DType::Int4), levels);
    }
}
