//! Arithmetic on tensors that lie on a device, written as a small graph.

use anyhow::{Context, Result};
use qat_graph::{Builder, Extent, Facts, Graph, Node, ValueInfo};
use qat_passes::expand::expand_composites;
use qat_runtime::{Buffer, Device, Session};

/// A small graph that is written when it is first run, and then serves inputs of any size.
///
/// A model has a few for each layer, and they take turns. So none keeps memory on a GPU.
///
/// Running or dropping one takes the GPU's lock. [`Device::install`] holds that while it waits for its
/// worker threads, so those must do neither.
#[derive(Default)]
pub struct Formula {
    /// A session for each list of the inputs' types and ranks.
    sessions: Vec<(Vec<ValueInfo>, Session)>,
}

impl Formula {
    /// Runs the formula, and returns its results on the device. `write` gets the names of the inputs,
    /// and returns those of the results. It must always write the same for the same ranks.
    pub fn run(
        &mut self,
        device: &Device,
        inputs: Vec<Buffer>,
        write: impl FnOnce(&Builder, &[String]) -> Vec<String>,
    ) -> Result<Vec<Buffer>> {
        let declare = |(at, input): (usize, &Buffer)| {
            let shape = vec![Extent::Unknown; input.shape().len()];
            ValueInfo::new(&format!("input{at}"), input.dtype(), shape)
        };
        let declared = Vec::from_iter(inputs.iter().enumerate().map(declare));
        let known = self.sessions.iter().position(|(own, _)| *own == declared);
        let at = known.unwrap_or(self.sessions.len());
        if known.is_none() {
            let graph = Graph {
                inputs: declared.clone(),
                ..Graph::default()
            };
            let b = Builder::beside(&graph);
            let names = Vec::from_iter(declared.iter().map(|info| info.name.clone()));
            let results = write(&b, &names);
            let session = session(graph, &b, &results, device)?;
            self.sessions.push((declared, session));
        }
        let (_, session) = &mut self.sessions[at];
        let Some(gpu) = device.accelerator() else {
            return session.run(inputs);
        };
        let mut inputs = Some(inputs);
        let mut results = None;
        gpu.keeping_nothing(&mut || results = inputs.take().map(|inputs| session.run(inputs)));
        results.context("the GPU has run nothing")?
    }
}

/// Makes a session that computes these values of a graph and of the builder's further nodes.
pub(crate) fn session(
    mut graph: Graph,
    b: &Builder,
    values: &[String],
    device: &Device,
) -> Result<Session> {
    graph.nodes.extend(b.take_nodes());
    let facts = Facts::of(&graph)?;
    for value in values {
        let copy = b.fresh(value);
        graph.nodes.push(Node::new("Identity", &[value], &[&copy]));
        graph.outputs.push(facts[value].to_info(&copy));
    }
    Session::new(expand_composites(&graph)?, device)
}
