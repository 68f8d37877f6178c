//! A chain in the form in which it runs.

use qat_expr::Element;

use super::folds::FoldState;
use super::instruction::Instruction;

/// How a chain's read is stored.
#[derive(Clone, Debug)]
pub struct Operand {
    /// The form of its elements.
    pub element: Element,
    /// Its stride along each of the chain's axes, which is 0 where it broadcasts.
    pub strides: Vec<usize>,
}

/// A chain that has been compiled for the layouts of its tensors.
pub struct Expression {
    /// The number of elements.
    pub(super) count: usize,
    /// The elements in a tile, which is whole rows.
    pub(super) tile: usize,
    /// The elements in a row, which is 1 unless the chain reduces rows.
    pub(super) row: usize,
    /// The instructions that each task runs once, before its tiles.
    pub(super) once: Vec<Instruction>,
    /// The instructions that run for each tile.
    pub(super) each_tile: Vec<Instruction>,
    /// The size of all registers together.
    pub(super) register_floats: usize,
    pub(super) fold: Option<FoldState>,
    /// Whether a layer provides one of the reads.
    pub(super) is_fed: bool,
    pub(super) read_streams: Vec<Stream>,
    pub(super) write_streams: Vec<Stream>,
    pub(super) read_needs: Vec<Need>,
    pub(super) write_needs: Vec<Need>,
}

/// A read or a write that has its elements in the chain's order, and so can be prefetched.
#[derive(Clone, Copy)]
pub struct Stream {
    /// Its position among the reads or the writes.
    pub index: usize,
    pub element: Element,
}

/// What the slice for a read or a write must provide.
#[derive(Clone, Copy)]
pub struct Need {
    bytes: usize,
    alignment: usize,
}

impl Need {
    /// Any slice meets this need.
    pub const NOTHING: Self = Self {
        bytes: 0,
        alignment: 1,
    };

    /// Returns the need for `count` elements.
    pub fn of(element: Element, count: usize) -> Self {
        Self {
            bytes: element.bytes(count),
            alignment: element.bytes(1),
        }
    }

    fn is_met_by(self, slice: &[u8]) -> bool {
        slice.len() >= self.bytes && slice.as_ptr().addr().is_multiple_of(self.alignment)
    }
}

impl Expression {
    /// Panics unless there is a slice for each read and write that is long enough, and aligned.
    pub(super) fn check_lengths(&self, inputs: &[&[u8]], outputs: &[&mut [u8]]) {
        assert!(inputs.len() == self.read_needs.len() && outputs.len() == self.write_needs.len());
        assert!(
            self.read_needs
                .iter()
                .zip(inputs)
                .all(|(need, slice)| need.is_met_by(slice))
        );
        assert!(
            self.write_needs
                .iter()
                .zip(outputs)
                .all(|(need, slice)| need.is_met_by(slice))
        );
    }
}
