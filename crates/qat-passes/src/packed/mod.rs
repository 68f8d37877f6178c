//! Reads onnxruntime's operators for packed weights, MatMulNBits and GatherBlockQuantized. No other
//! pass knows them.
//!
//! A weight has two forms here. With [frozen levels](freeze) it stays packed, and only its scales
//! can train. [Unpacked](unpack), it is the DequantizeLinear that it stands for, and so gets a
//! master weight like any other.

mod frozen;
mod layout;
mod readers;
mod unpacked;
mod weight;

pub use frozen::{FrozenWeight, freeze, frozen_weights};
pub use layout::Layout;
pub use readers::packed_weights;
pub use unpacked::{Unpacked, unpack};
pub use weight::PackedWeight;

/// The name of the operator that multiplies by a packed weight, with its domain.
pub const MATMUL_NBITS: &str = "com.microsoft.MatMulNBits";
/// The name of the operator that looks up rows of a packed table, with its domain.
pub const GATHER_BLOCK_QUANTIZED: &str = "com.microsoft.GatherBlockQuantized";
