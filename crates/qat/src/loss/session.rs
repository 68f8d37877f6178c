//! A graph with a loss, which is rebuilt when its terms get other weights.

use anyhow::Result;
use qat_graph::Graph;
use qat_passes::loss::{Head, Weighting};
use qat_runtime::{Device, Session};

use super::objective::Weighted;

pub struct LossSession {
    pub session: Session,
    weighted: Weighted,
    gradients: Vec<String>,
}

impl LossSession {
    /// `gradients` names the outputs that are.
    pub fn new(graph: Graph, gradients: Vec<String>, device: &Device) -> Result<Self> {
        let is_gradient: std::collections::HashSet<&str> = gradients.iter().map(String::as_str).collect();
        let session = Session::new(graph, device)?.with_gradients(|output| is_gradient.contains(output));
        Ok(Self { session, weighted: None, gradients })
    }

    /// `source` gives the graph as it first was.
    pub fn weigh(&mut self, weighted: Weighted, heads: &[Head], source: impl FnOnce() -> Result<Graph>) -> Result<()> {
        if weighted != self.weighted {
            let graph = match weighted.clone() {
                Some(classes) => {
                    Weighting { classes, by_sample: true, mean: Some(1.0) }.applied_to(&source()?, heads)?
                }
                None => source()?,
            };
            *self = Self { weighted, ..Self::new(graph, self.gradients.clone(), self.session.device())? };
        }
        Ok(())
    }
}
