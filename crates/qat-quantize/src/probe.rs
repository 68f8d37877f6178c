//! Runs a graph over data for the sake of its inner values.

use anyhow::{Context, Result};
use qat_data::{Dataset, Samples, fixed_batch_size};
use qat_graph::{Facts, Graph, Names, Node, Tensor};
use qat_passes::expand::expand_composites;
use qat_runtime::{Buffer, Device, Session};

pub struct Probe {
    session: Session,
    samples: Samples,
}

impl Probe {
    /// The data needs only the inputs that these values depend on.
    pub fn new(source: &Graph, values: &[&str], data: &Dataset, device: &Device) -> Result<Self> {
        let (facts, mut names) = (Facts::of(source)?, Names::of(source));
        let mut graph = Graph { outputs: Vec::new(), ..source.clone() };
        for &value in values {
            let (fact, copy) =
                (facts.get(value).with_context(|| format!("no value is named '{value}'"))?, names.fresh(value));
            graph.nodes.push(Node::new("Identity", &[value], &[&copy]));
            graph.outputs.push(fact.to_info(&copy));
        }
        graph.prune();
        let read_counts = graph.read_counts();
        graph.inputs =
            graph.inputs.iter().filter(|info| read_counts.contains_key(info.name.as_str())).cloned().collect();
        Ok(Self { samples: data.select(&graph.inputs)?, session: Session::new(expand_composites(&graph)?, device)? })
    }

    /// Gives `visit` the values for each batch, and the number in the file of that batch's first sample. A model that
    /// is tied to a batch size has that one, and its last batch is filled up from the start of the data.
    pub fn for_each(
        &mut self,
        batch_size: usize,
        mut visit: impl FnMut(usize, Vec<Tensor>) -> Result<()> + Send,
    ) -> Result<()> {
        let (count, fixed) = (self.samples.count()?, fixed_batch_size(&self.session.graph().inputs));
        let (size, device) = (fixed.unwrap_or(batch_size).max(1), self.session.device().clone());
        for start in (0..count).step_by(size) {
            let end = if fixed.is_some() { start + size } else { count.min(start + size) };
            let (rows, first): (Vec<usize>, _) =
                ((start..end).map(|row| row % count).collect(), self.samples.row_in_file(start));
            let values = self.session.run(self.samples.batch(&rows)?.into_iter().map(Buffer::from).collect());
            let values = values.with_context(|| format!("running on sample {first} of {}", self.samples.origin()))?;
            let values = values.into_iter().map(Buffer::into_host).collect::<Result<_>>()?;
            device.install(|| visit(first, values))?;
        }
        Ok(())
    }
}
