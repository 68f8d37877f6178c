//! The passes in their order: from an [`AnalyzedModel`] to the graphs that run.
//!
//! | Method | Gives |
//! |---|---|
//! | [`AnalyzedModel::inference_graph`] | The model alone, ready for the runtime |
//! | [`AnalyzedModel::outline`] | What it takes and gives, for the choice of a loss |
//! | [`AnalyzedModel::scoring_graph`] | The model with a loss |
//! | [`AnalyzedModel::prepare`] | What in it would train |
//! | [`AnalyzedModel::generate`] | The training, eval and optimizer graphs, and a checkpoint |
//!
//! Those that take a loss work in that loss's scope, whatever scope the model was made with.

mod description;
mod generate;
mod notices;
mod options;
mod outline;
mod prepare;
mod real_output;
mod scoring;
mod teacher;

use anyhow::Result;
use qat_graph::{Graph, Model};

use crate::analysis::AnalyzedModel;
use crate::loss::{Head, LossOptions};
use crate::normalize::Scope;
pub use description::{Description, REVISION};
pub use generate::Artifacts;
pub use options::Options;
pub use outline::Outline;
pub use prepare::Prepared;
pub(crate) use teacher::use_float_model;

/// Analyses a model for [`AnalyzedModel::inference_graph`] alone.
pub fn inference_graph(model: &Model, fixed_inputs: &[(String, String)]) -> Result<Graph> {
    let scope = Scope { fixed_inputs: fixed_inputs.into(), ..Scope::default() };
    AnalyzedModel::new(model.clone(), scope).inference_graph()
}

/// Analyses a model for [`AnalyzedModel::outline`] alone.
pub fn outline(model: &Model, loss: &LossOptions) -> Result<Outline> {
    AnalyzedModel::from(model.clone()).outline(loss)
}

/// Analyses a model for [`AnalyzedModel::scoring_graph`] alone.
pub fn scoring_graph(model: &Model, loss: &LossOptions, float: Option<&Model>) -> Result<(Graph, Vec<Head>)> {
    let float = float.cloned().map(AnalyzedModel::from);
    AnalyzedModel::from(model.clone()).scoring_graph(loss, float.as_ref())
}

/// Analyses a model for [`AnalyzedModel::prepare`] alone.
pub fn prepare(model: &Model, options: &Options) -> Result<Prepared> {
    AnalyzedModel::from(model.clone()).prepare(options)
}

/// Analyses a model for [`AnalyzedModel::generate`] alone.
pub fn generate(model: &Model, options: &Options) -> Result<Artifacts> {
    AnalyzedModel::from(model.clone()).generate(options)
}
