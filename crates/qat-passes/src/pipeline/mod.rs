//! The passes in their order: from an [`AnalyzedModel`] to the graphs that run.
//!
//! | Method | Gives |
//! |---|---|
//! | [`AnalyzedModel::inference_graph`] | The model alone, ready for the runtime |
//! | [`AnalyzedModel::signature`] | What it takes and gives, for the choice of a loss |
//! | [`AnalyzedModel::scoring_graph`] | The model with a loss |
//! | [`AnalyzedModel::prepare`] | What in it would train |
//! | [`AnalyzedModel::generate`] | The training, eval and optimizer graphs, and a checkpoint |
//!
//! Those that take a loss work in that loss's scope, whatever scope the model was made with.
//!
//! [`AnalyzedModel`]: crate::analysis::AnalyzedModel
//! [`AnalyzedModel::inference_graph`]: crate::analysis::AnalyzedModel::inference_graph
//! [`AnalyzedModel::signature`]: crate::analysis::AnalyzedModel::signature
//! [`AnalyzedModel::scoring_graph`]: crate::analysis::AnalyzedModel::scoring_graph
//! [`AnalyzedModel::prepare`]: crate::analysis::AnalyzedModel::prepare
//! [`AnalyzedModel::generate`]: crate::analysis::AnalyzedModel::generate

mod description;
mod generate;
mod masters;
mod notices;
mod options;
mod packed;
mod prepare;
mod real_output;
mod scoring;
mod signature;
mod teacher;

pub use description::{Description, REVISION};
pub use generate::Artifacts;
pub use options::Options;
pub use prepare::Prepared;
pub use signature::{ModelSignature, ValueSignature};
