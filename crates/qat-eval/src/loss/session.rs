//! A session on a graph with a loss, which is rebuilt when the loss's terms get other weights.

use std::collections::HashSet;

use anyhow::Result;
use qat_graph::Graph;
use qat_passes::backward::finish_gradients_early;
use qat_passes::loss::{Head, Weighting, is_teachers, teacher_hidden_state, teacher_last_values};
use qat_runtime::{Device, Memo, Remembered, Session};

use super::objective::TermWeights;

/// A training or eval graph that is ready to run.
pub struct LossSession {
    /// The session on the graph with its present weights.
    pub session: Session,
    weights: TermWeights,
    /// The names of the outputs that are gradients.
    gradients: HashSet<String>,
    finishes_gradients_early: bool,
    remembered: Option<Remembered>,
}

impl LossSession {
    /// Prepares a graph for a device. `gradients` names those of its outputs that are gradients.
    pub fn new(graph: Graph, gradients: HashSet<String>, device: &Device) -> Result<Self> {
        Ok(Self {
            session: session_for(graph, &gradients, device)?,
            weights: TermWeights::AsGenerated,
            gradients,
            finishes_gradients_early: false,
            remembered: None,
        })
    }

    /// Finishes each gradient as early as it can, so that it can be sent to other ranks while the
    /// rest are computed.
    pub fn finish_gradients_early(&mut self) -> Result<()> {
        self.finishes_gradients_early = true;
        self.replace_graph(self.session.graph().clone())
    }

    /// Keeps the teacher, if there is one, from running twice on the same data. Its weights must not
    /// change afterwards.
    ///
    /// Of a language model, the last hidden state is kept for each text. That is about as small as
    /// its top few hundred logits, and leaves the loss exact. Of another model, an eval graph keeps
    /// the output for each batch.
    pub fn remember_teacher(
        &mut self,
        heads: &[Head],
        data_inputs: &[String],
        memo: &Memo,
    ) -> Result<()> {
        let graph = self.session.graph();
        // A GPU would have to wait for the host in every step.
        if self.session.device().thread_count().is_none() || self.remembered.is_some() {
            return Ok(());
        }
        let remembering = |value, is_by_sample| Remembered {
            value,
            sample_inputs: data_inputs.to_vec(),
            is_by_sample,
            memo: memo.clone(),
        };
        let by_sample = teacher_hidden_state(graph, heads).map(|value| remembering(value, true));
        let outputs = teacher_last_values(graph, heads).into_iter();
        let by_batch = outputs.map(|value| remembering(value, false));
        let mut choices = by_sample.into_iter().chain(by_batch);
        self.remembered =
            choices.find(|own| own.is_by_sample || own.stands_alone(graph, is_teachers));
        if self.remembered.is_none() {
            return Ok(());
        }
        self.replace_graph(graph.clone())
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
        let session = session_for(graph, &self.gradients, self.session.device())?;
        self.session = match &self.remembered {
            Some(remembered) => session.remembering(remembered)?,
            None => session,
        };
        Ok(())
    }
}

fn session_for(graph: Graph, gradients: &HashSet<String>, device: &Device) -> Result<Session> {
    Ok(Session::new(graph, device)?.with_gradients(|output| gradients.contains(output)))
}
