//! Data files to batches: a [`Dataset`] is what a file holds, [`Samples`] are its arrays matched to
//! a graph's inputs, and a [`Feed`] cuts those into batches of [`Part`]s. A [`ModelConfig`] is what a model says
//! about its data.
//!
//! Internal to `qat`, which makes the options public. The rest has no stable API.

// What the readers share has no use in a build without them.
#![cfg_attr(
    not(all(feature = "npz", feature = "images", feature = "audio")),
    allow(dead_code)
)]

mod arrangement;
mod array;
mod arrays;
#[cfg(feature = "audio")]
mod audio;
mod byte_images;
mod class_folders;
mod classes;
mod column;
mod conform;
mod contents;
mod dataset;
mod derived;
mod encoding;
mod feed;
mod files;
mod formats;
mod image_processor;
#[cfg(feature = "images")]
mod images;
mod layout;
mod matching;
mod model_config;
mod next_token;
mod options;
mod part;
mod payload;
mod pixels;
mod preprocessing;
mod request;
mod sample_files;
mod samples;
mod scan;
mod shuffle;
#[cfg(feature = "npz")]
mod spool;
#[cfg(feature = "tables")]
mod table;
#[cfg(feature = "text")]
mod text;
mod text_output;

pub use classes::{ClassSource, Classes, listed, read_class_names};
pub use column::rounded_length;
pub use conform::conform;
pub use contents::LabelGuess;
pub use dataset::{Dataset, MetricFunction};
pub use derived::{derive, is_derivable};
pub use feed::{Feed, Order, Share};
#[cfg(feature = "images")]
pub use formats::idx::read_idx;
#[cfg(feature = "npz")]
pub use formats::npz::write_npz;
pub use layout::{batch_axis, fixed_batch_size};
pub use matching::{SAMPLE_WEIGHT, checked_weights, is_for_loss};
pub use model_config::ModelConfig;
pub use options::{DataOptions, DecimalMark, Interpolation, Resize};
pub use part::{Part, move_axis, slice_along};
pub use preprocessing::Preprocessing;
pub use samples::Samples;
pub use scan::NotFiniteSample;
pub use shuffle::draw;
#[cfg(feature = "npz")]
pub use spool::Spool;
pub use text_output::{Decoding, Generation, Letters, Target, TextOutput};
