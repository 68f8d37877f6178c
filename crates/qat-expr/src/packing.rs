//! The format of a weight whose levels stay packed while a model runs and trains.

/// How the rows of a matrix are quantized in blocks, and packed into 64-bit words.
///
/// Levels are unsigned, and fill each word from its lowest bits. A row is padded to whole blocks,
/// and then to whole words. Words are the one integer type that every device holds as it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packing {
    /// The width of one level: 2, 4 or 8.
    pub bits: usize,
    /// How many neighbours in a row share a scale. It is a multiple of [`Packing::MIN_BLOCK_SIZE`].
    pub block_size: usize,
    /// The number of levels in a row, without its padding.
    pub depth: usize,
}

impl Packing {
    /// The smallest block.
    pub const MIN_BLOCK_SIZE: usize = 16;

    /// Whether the kernels take these sizes.
    pub fn is_valid(&self) -> bool {
        matches!(self.bits, 2 | 4 | 8)
            && self.block_size >= Self::MIN_BLOCK_SIZE
            && self.block_size.is_power_of_two()
    }

    /// The number of blocks in a row.
    pub fn blocks(&self) -> usize {
        self.depth.div_ceil(self.block_size)
    }

    /// The number of words in a row.
    pub fn words(&self) -> usize {
        (self.blocks() * self.block_size * self.bits).div_ceil(64)
    }

    /// The zero point of a weight that states none.
    pub fn middle_level(&self) -> u8 {
        1 << (self.bits - 1)
    }
}
