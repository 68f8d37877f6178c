//! A count of what kernels ask of a device.

use std::ops::AddAssign;

use crate::instructions::matrix::Format;

/// The work of some launches. An operation is a multiplication or an addition of a GEMM, as the layer
/// defines it, without the padding of tiles.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Work {
    /// The number of launches.
    pub launches: u64,
    /// The bytes that they read and write, with each tensor counted once for each launch.
    pub bytes: u64,
    /// The operations on bytes, on tensor cores.
    pub integer_operations: u64,
    /// The operations in bfloat16 or TF32, on tensor cores.
    pub rounded_operations: u64,
    /// The operations in float32, without tensor cores.
    pub float_operations: u64,
    /// The operations that make attention's scores again in its further passes. The counts above
    /// leave them out.
    pub repeated_operations: u64,
}

impl Work {
    /// The moving of so many bytes.
    pub fn of_bytes(bytes: usize) -> Self {
        Self {
            bytes: bytes as u64,
            ..Self::default()
        }
    }

    /// So many multiply-adds in one format.
    pub(crate) fn of_products(format: Format, multiply_adds: usize) -> Self {
        let mut work = Self::default();
        *match format {
            Format::Bytes => &mut work.integer_operations,
            Format::Bf16 | Format::Tf32 => &mut work.rounded_operations,
            Format::Float32 => &mut work.float_operations,
        } = 2 * multiply_adds as u64;
        work
    }

    /// The share of the operations that tensor cores do.
    pub fn tensor_core_share(&self) -> f64 {
        let on_cores = self.integer_operations + self.rounded_operations;
        on_cores as f64 / (on_cores + self.float_operations) as f64
    }
}

impl AddAssign for Work {
    fn add_assign(&mut self, other: Self) {
        self.launches += other.launches;
        self.bytes += other.bytes;
        self.integer_operations += other.integer_operations;
        self.rounded_operations += other.rounded_operations;
        self.float_operations += other.float_operations;
        self.repeated_operations += other.repeated_operations;
    }
}
