//! The instructions that a chain is compiled to, and the registers that they work on.

use qat_expr::Element;
use qat_expr::chain::{Folding, Function};

use super::access::Access;
use super::quantize::Bounds;

/// Where a register's values for a tile are found.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Backing {
    /// They are in the register.
    Own,
    /// They repeat with this period. The register holds a period and a tile more, so every tile
    /// starts somewhere in it.
    Periodic(usize),
    /// They are the dense floats of this read, which are used in place where they can be.
    Input(usize),
    /// They are a layer's results, which are used in place where they can be.
    Given,
}

/// The place of one term's values, in a task's working memory.
#[derive(Clone, Copy, Debug)]
pub struct Register {
    /// Where the register starts, in floats.
    pub offset: usize,
    pub backing: Backing,
    /// Whether all elements have the same value. The register is then one block, which stands for
    /// all.
    pub is_uniform: bool,
}

impl Register {
    /// Returns whether a tile of whole blocks is used where it lies, without a load.
    pub fn is_borrowed(&self) -> bool {
        matches!(self.backing, Backing::Input(_) | Backing::Given)
    }

    /// Returns whether the register is filled once for each task, instead of for each tile.
    pub fn is_filled_once(&self) -> bool {
        self.is_uniform || matches!(self.backing, Backing::Periodic(_))
    }
}

/// One loop over a tile.
///
/// Booleans are the floats 0 and 1. A `to` or `from` that is a number is the offset of a register,
/// and `read` and `write` are positions among the chain's.
#[derive(Debug)]
pub enum Instruction {
    /// Fills a uniform register with a constant.
    Number { bits: i64, is_int: bool, to: usize },
    /// Copies a read's elements into a register.
    Load {
        read: usize,
        element: Element,
        access: Access,
        to: Register,
    },
    /// Applies a function. `is_int` says whether its last argument is an integer.
    Apply {
        function: Function,
        is_int: bool,
        arguments: Vec<Register>,
        to: usize,
    },
    /// Runs FakeQuant to bytes as one loop. `to` takes the levels, and then their bytes and their
    /// mask on the way to the writes `bytes` and `mask`.
    Quantize {
        bounds: Bounds,
        arguments: [Register; 4],
        to: [usize; 3],
        bytes: usize,
        mask: Option<usize>,
    },
    /// Makes a whole tile of a uniform register.
    Spread {
        from: usize,
        is_int: bool,
        to: usize,
    },
    /// Gives each element the sum or the maximum of its row.
    FoldRows {
        folding: Folding,
        from: Register,
        to: usize,
    },
    /// Stores every element. If they are levels, it also looks for NaN.
    Store {
        write: usize,
        element: Element,
        is_level: bool,
        from: Register,
    },
    /// Stores the first element of each row.
    StoreRows {
        write: usize,
        access: Access,
        from: Register,
    },
    /// Adds the tile to the task's results of the chain's fold.
    Fold { from: Register },
}
