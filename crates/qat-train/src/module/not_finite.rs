//! Looks for NaN and infinity in the data, the parameters and the forward pass.

use anyhow::Result;
use qat_base::error::find;
use qat_base::{Monitor, Silent};
use qat_data::{Dataset, NotFiniteSample, Part, Samples};
use qat_eval::data::min_batch_size;
use qat_eval::scoring::Scoring;
use qat_graph::{Facts, Graph, Names, Node, Tensor};
use qat_ranks::Group;
use qat_runtime::{Buffer, Device, Session};
use qat_store::GraphFile;

use super::Module;

/// The name of a tensor that holds a bad value, and the first such value.
type BadValue = (String, f32);

fn first_bad_value<'a>(
    tensors: impl Iterator<Item = (&'a String, Result<Tensor>)>,
    is_bad: fn(f32) -> bool,
) -> Result<Option<BadValue>> {
    for (name, tensor) in tensors {
        if let Some(&bad) = tensor?.to_f32().iter().find(|&&value| is_bad(value)) {
            return Ok(Some((name.clone(), bad)));
        }
    }
    Ok(None)
}

/// Minus infinity does not count, as masks hold it on purpose.
fn is_nan_or_plus_infinity(value: f32) -> bool {
    value.is_nan() || value == f32::INFINITY
}

impl Module {
    /// Reads these rows of the samples, and fails at one whose NaN or infinity reaches the loss.
    pub(crate) fn check_finite_samples(
        &mut self,
        data: &Dataset,
        samples: &Samples,
        rows: &[usize],
        monitor: &dyn Monitor,
    ) -> Result<()> {
        let batch_size = min_batch_size(samples);
        let scoring = Scoring {
            batch_size,
            metric: None,
            ranks: Group::alone(),
            monitor: &Silent,
        };
        for suspect in samples.scan(rows, monitor)? {
            // One sample may fail for reasons that a run would not have, such as its weight of 0.
            if let Err(error) = self.score(&data.subset(&vec![suspect.row; batch_size]), scoring)
                && find::<NotFiniteSample>(&error).is_some()
            {
                return Err(error);
            }
        }
        Ok(())
    }

    /// Finds the first trainable parameter that holds NaN or infinity.
    pub(crate) fn first_not_finite_parameter(&self) -> Result<Option<BadValue>> {
        let state = self.state.lock();
        let names = self.folder.description().parameters.iter();
        let tensors = names.map(|name| (name, state.tensor(name).and_then(Buffer::to_host)));
        first_bad_value(tensors, |value| !value.is_finite())
    }

    /// Finds where a batch's loss stops being finite: in the data, in a parameter, or in a value of
    /// the forward pass.
    pub(crate) fn first_not_finite_value(&self, batch: Vec<Part>) -> Result<Option<BadValue>> {
        let names = || self.data_inputs.iter().map(|info| &info.name);
        let in_data = first_bad_value(
            batch
                .iter()
                .flat_map(|part| names().zip(part.tensors.iter().cloned().map(Ok))),
            is_nan_or_plus_infinity,
        )?;
        let found = in_data.or(self.first_not_finite_parameter()?);
        if found.is_some() || batch.is_empty() {
            return Ok(found);
        }

        let eval = self.folder.graph(GraphFile::Eval)?;
        let (graph, values) = returning_every_float(&eval)?;
        let mut session = Session::new(graph, &Device::cpu(None)?)?;
        let stored = self.state.to_checkpoint()?.tensors;
        for part in self.split(&batch) {
            let input =
                |name: &String| match self.data_inputs.iter().position(|info| info.name == *name) {
                    Some(position) => part.tensors[position].clone(),
                    None => stored[name].clone(),
                };
            let outputs = session.run(
                eval.inputs
                    .iter()
                    .map(|info| input(&info.name).into())
                    .collect(),
            )?;
            let tensors = values
                .iter()
                .copied()
                .zip(outputs.into_iter().map(Buffer::into_host));
            if let Some(found) = first_bad_value(tensors, is_nan_or_plus_infinity)? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }
}

/// Returns a graph whose outputs are all float values that this one computes, and their names.
fn returning_every_float(source: &Graph) -> Result<(Graph, Vec<&String>)> {
    let facts = Facts::of(source)?;
    let is_computed_float = |name: &&String| {
        facts
            .get(name)
            .is_some_and(|fact| fact.dtype.is_float() && fact.value.is_none())
    };
    let values: Vec<&String> = source
        .nodes
        .iter()
        .flat_map(|node| &node.outputs)
        .filter(is_computed_float)
        .collect();
    let mut names = Names::of(source);
    let mut graph = Graph {
        outputs: Vec::new(),
        ..source.clone()
    };
    for &name in &values {
        let copy = names.fresh(name);
        graph.nodes.push(Node::new("Identity", &[name], &[&copy]));
        graph.outputs.push(facts[name].to_info(&copy));
    }
    Ok((graph, values))
}
