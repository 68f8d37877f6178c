//! Data files to batches: a [`Dataset`] is what a file holds, [`Samples`] are its arrays matched to a graph's inputs,
//! and a [`Feed`] cuts those into batches.
//!
//! Internal to `qat`, which makes the options public. The rest has no stable API.

mod array;
mod classes;
mod conform;
mod dataset;
mod feed;
mod formats;
mod images;
mod matching;
mod options;
mod samples;
mod shuffle;
mod table;

pub use conform::conform;
pub use dataset::Dataset;
pub use feed::{Feed, Order};
pub use formats::npz::write_npz;
pub use formats::read_idx;
pub use options::{DataOptions, Resize};
pub use samples::{Samples, fixed_batch_size};
