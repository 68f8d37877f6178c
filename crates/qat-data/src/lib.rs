//! Data files to batches: a [`Dataset`] is what a file holds, and [`Samples`] are its arrays matched to a graph's inputs.
//!
//! Internal to `qat`: this crate has no stable API.

mod conform;
mod dataset;
mod formats;
mod image_shape;
mod samples;
mod shuffle;

pub use conform::conform;
pub use dataset::Dataset;
pub use formats::npz::write_npz;
pub use samples::{Samples, fixed_batch_size};
pub use shuffle::shuffled;
