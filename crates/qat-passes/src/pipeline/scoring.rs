//! The graphs that only run forward: for inference, and for scoring on data.

use anyhow::{Context, Result};
use qat_graph::{Facts, Graph};

use super::real_output::LossSubject;
use super::teacher::matching_float_model;
use crate::analysis::AnalyzedModel;
use crate::expand::expand_composites;
use crate::float_model::Teacher;
use crate::graph_analysis::GraphAnalysis;
use crate::loss::{Distillation, Head, LossOptions, add_loss};
use crate::normalize::Scope;

impl AnalyzedModel {
    /// Builds a graph for the runtime with all of the model's outputs. Of the scope, only the fixed
    /// inputs count.
    pub fn inference_graph(&self) -> Result<Graph> {
        let whole = Scope {
            ends: Vec::new(),
            is_whole: true,
            ..self.scope().clone()
        };
        expand_composites(&self.with_scope(&whole).fused()?.graph)
    }

    /// Builds a graph for the runtime with a loss, and returns it with the heads that the loss
    /// reads. Beside a label loss, the float model only gives its outputs.
    pub fn scoring_graph(
        &self,
        loss: &LossOptions,
        float: Option<&Self>,
    ) -> Result<(Graph, Vec<Head>)> {
        let LossSubject { model, loss, .. } = LossSubject::new(self, loss);
        let with_loss = match float {
            None => add_loss(&model.working()?.graph_analysis(), &loss, None)?,
            Some(float) => {
                let mut graph = model.fused()?.graph.clone();
                let teacher =
                    attach_teacher(&mut graph, float, &loss).context("the float model")?;
                let distillation = Distillation {
                    teacher: &teacher,
                    weight: 0.0,
                    holds_unread_outputs: false,
                };
                let facts = Facts::of(&graph)?;
                add_loss(
                    &GraphAnalysis::new(&graph, &facts),
                    &loss,
                    Some(&distillation),
                )?
            }
        };
        Ok((expand_composites(&with_loss.graph)?, with_loss.heads))
    }
}

/// Adds to a quantized graph the part of the float model that matches it.
fn attach_teacher(graph: &mut Graph, float: &AnalyzedModel, loss: &LossOptions) -> Result<Teacher> {
    let float = matching_float_model(float, graph, loss);
    Teacher::attach(graph, &float.working()?)
}
