//! Scores a model on data: its loss, its metrics, and its distance from the float model.
//!
//! [`loss`] says what is minimized and gives data the form that a loss takes. [`checks`] finds data
//! that does not fit the model, before any long work. [`scoring`] runs a graph over a dataset,
//! and [`engine`] lets onnxruntime compute the model's part of that graph. A [`Judge`] scores each
//! model that a job meets in the same way. [`text`] has a model write its transcripts or translations.
//!
//! Internal to `qat`, which makes the loss options and the scores public. The rest has no stable
//! API.

pub mod checks;
pub mod data;
pub mod engine;
pub mod joining;
mod judge;
pub mod loss;
pub mod micro_batch;
mod prediction;
pub mod scoring;
pub mod step;
pub mod text;

pub use judge::Judge;
