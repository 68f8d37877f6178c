//! A graph with a loss, which is rebuilt when its terms get other weights.

use anyhow::Result;
use qat_graph::Graph;
use qat_passes::backward::finish_gradients_early;
use qat_passes::loss::{Head, Weighting};
use qat_runtime::{Device, Session};

use super::objective::Weighted;

pub struct LossSession {
    pub session: Session,
    weighted: Weighted,
    gradients: Vec<String>,
    is_hurried: bool,
}

impl LossSession {
    /// `gradients` names the outputs that are.
    pub fn new(graph: Graph, gradients: Vec<String>, device: &Device) -> Result<Self> {
        let is_gradient: std::collections::HashSet<&str> = gradients.iter().map(String::as_str).collect();
        let session = Session::new(graph, device)?.with_gradients(|output| is_gradient.contains(output));
        Ok(Self { session, weighted: None, gradients, is_hurried: false })
    }

    /// Finishes each gradient as early as it can, so that it can travel while the others are computed.
    pub fn hurry(&mut self) -> Result<()> {
        self.is_hurried = true;
        self.replace_graph(self.session.graph().clone())
    }

    fn replace_graph(&mut self, mut graph: Graph) -> Result<()> {
        if self.is_hurried {
            graph.sort()?;
            finish_gradients_early(&mut graph);
        }
        self.session = Self::new(graph, self.gradients.clone(), self.session.device())?.session;
        Ok(())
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
            self.replace_graph(graph)?;
            self.weighted = weighted;
        }
        Ok(())
    }
}
