//! The processes of one job, which are its ranks: how they find each other, exchange values, and
//! fail together. [`Nccl`] lets their GPUs add up numbers without the host.
//!
//! Internal to `qat`: this crate has no stable API.

mod exchange;
mod group;
mod launcher;
mod link;
mod machine;
#[cfg(feature = "mpi")]
mod mpi;
mod nccl;
#[cfg(test)]
mod tests;
mod world;

pub use group::{Group, Pending};
pub use link::Link;
pub use machine::Neighbours;
pub use nccl::Nccl;
