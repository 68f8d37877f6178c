//! The transport between the ranks, which is MPI outside of tests.

use anyhow::Result;

/// All that a transport must do. Every rank makes the same calls in the same order, from one
/// thread.
pub trait Exchange {
    /// Returns this rank's number, from 0.
    fn rank(&self) -> usize;

    /// Returns the number of ranks.
    fn size(&self) -> usize;

    /// Returns every rank's bytes, by rank. Their lengths may differ. Ranks wait for each other
    /// here, so it should not spin.
    fn gather(&mut self, own: &[u8]) -> Result<Vec<Vec<u8>>>;

    /// Gives every rank the same sums, element by element.
    fn sum(&mut self, own: &[f32], sums: &mut [f32]) -> Result<()>;
}
