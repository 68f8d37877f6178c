//! A session on a graph with a loss, which is rebuilt when the loss's terms get other weights.

use std::collections::HashSet;

use anyhow::Result;
use qat_graph::Graph;
use qat_passes::backward::finish_gradients_early;
use qat_passes::loss::{Head, Weighting};
use qat_runtime::{Device, Session};

use super::objective::TermWeights;

/// A training or eval graph that is ready to run.
pub struct LossSession {
    /// The session on the graph with its present weights.
    pub session: Session,
    weights: TermWeights,
    /// The names of the outputs that are gradients.
    gradients: HashSet<String>,
    finishes_gradients_early: bool,
}

impl LossSession {
    /// Prepares a graph for a device. `gradients` names those of its outputs that are gradients.
    pub fn new(graph: Graph, gradients: HashSet<String>, device: &Device) -> Result<Self> {
        Ok(Self {
            session: session_for(graph, &gradients, device)?,
            weights: TermWeights::AsGenerated,
            gradients,
            finishes_gradients_early: false,
        })
    }

    /// Finishes each gradient as early as it can, so that it can be sent to other ranks while the
    /// rest are computed.
    pub fn finish_gradients_early(&mut self) -> Result<()> {
        self.finishes_gradients_early = true;
        self.replace_graph(self.session.graph().clone())
    }

    /// Gives the terms these weights. If they differ from the present ones, `generated` is called
    /// for the graph as it first was.
    pub fn set_weights(
        &mut self,
        weights: TermWeights,
        heads: &[Head],
        generated: impl FnOnce() -> Result<Graph>,
    ) -> Result<()> {
        if weights == self.weights {
            return Ok(());
        }
        let mut graph = generated()?;
        if let TermWeights::BySample { classes } = &weights {
            let weighting = Weighting {
                classes: classes.clone(),
                by_sample: true,
                mean: Some(1.0),
            };
            graph = weighting.applied_to(&graph, heads)?;
        }
        self.replace_graph(graph)?;
        self.weights = weights;
        Ok(())
    }

    fn replace_graph(&mut self, mut graph: Graph) -> Result<()> {
        if self.finishes_gradients_early {
            graph.sort()?;
            finish_gradients_early(&mut graph);
        }
        self.session = session_for(graph, &self.gradients, self.session.device())?;
        Ok(())
    }
}

fn session_for(graph: Graph, gradients: &HashSet<String>, device: &Device) -> Result<Session> {
    Ok(Session::new(graph, device)?.with_gradients(|output| gradients.contains(output)))
}
