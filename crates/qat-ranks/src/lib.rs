//! The processes of one job, which are its ranks: how they find each other, exchange values, and fail together.
//!
//! Internal to `qat`: this crate has no stable API.

mod group;
mod launcher;
mod link;
mod machine;
#[cfg(feature = "mpi")]
mod mpi;
#[cfg(test)]
mod tests;
mod world;

pub use group::{Group, Pending};
pub use link::Link;
pub use machine::Neighbours;

/// All that a transport must do. Every rank makes the same calls in the same order, from one thread.
pub trait Exchange {
    /// This rank's number, and how many there are.
    fn place(&self) -> (usize, usize);

    /// Every rank's bytes, by rank. Their lengths may differ. Ranks wait for each other here, so it should not spin.
    fn gather(&mut self, own: &[u8]) -> anyhow::Result<Vec<Vec<u8>>>;

    /// Gives every rank the same sums, element by element.
    fn sum(&mut self, own: &[f32], sums: &mut [f32]) -> anyhow::Result<()>;
}
