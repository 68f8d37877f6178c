//! Looks for NaN and infinity.

use anyhow::Result;
use qat_graph::{Facts, Graph, Names, Node, Tensor};
use qat_runtime::{Buffer, Device, Session};
use qat_store::GraphFile;

use crate::Module;

/// A tensor's name, and its first such value.
type Found = Option<(String, f32)>;

fn first_among<'a>(
    tensors: impl Iterator<Item = (&'a String, Result<Tensor>)>,
    is_bad: fn(f32) -> bool,
) -> Result<Found> {
    for (name, tensor) in tensors {
        if let Some(&bad) = tensor?.to_f32().iter().find(|&&value| is_bad(value)) {
            return Ok(Some((name.clone(), bad)));
        }
    }
    Ok(None)
}

impl Module {
    pub(super) fn first_not_finite_parameter(&self) -> Result<Found> {
        let (state, names) = (self.state.lock(), self.folder.description().parameters.iter());
        first_among(names.map(|name| (name, state.tensor(name).and_then(Buffer::to_host))), |value| !value.is_finite())
    }

    /// Among the data, the parameters, and the values of the forward pass on the first part of the batch that has one.
    /// Minus infinity does not count in a value, as masks hold it on purpose.
    pub(super) fn first_not_finite_value(&self, batch: Vec<Tensor>) -> Result<Found> {
        let (names, is_bad) = (self.input_names(), |value: f32| value.is_nan() || value == f32::INFINITY);
        let in_data = first_among(names.iter().zip(batch.iter().cloned().map(Ok)), is_bad)?;
        let found = in_data.or(self.first_not_finite_parameter()?);
        if found.is_some() || batch.is_empty() {
            return Ok(found);
        }
        let eval = self.folder.graph(GraphFile::Eval)?;
        let (facts, mut fresh, mut graph) =
            (Facts::of(&eval)?, Names::of(&eval), Graph { outputs: Vec::new(), ..eval.clone() });
        let outputs = eval.nodes.iter().flat_map(|node| &node.outputs);
        let values: Vec<&String> = outputs
            .filter(|name| facts.get(name).is_some_and(|fact| fact.dtype.is_float() && fact.value.is_none()))
            .collect();
        for &name in &values {
            let copy = fresh.fresh(name);
            graph.nodes.push(Node::new("Identity", &[name], &[&copy]));
            graph.outputs.push(facts[name].to_info(&copy));
        }
        let (mut session, stored) = (Session::new(graph, &Device::cpu(None)?)?, self.state.snapshot()?.tensors);
        for part in self.parts_of(batch) {
            let given =
                |name: &String| names.iter().position(|own| own == name).map_or_else(|| &stored[name], |at| &part[at]);
            let results = session.run(eval.inputs.iter().map(|info| given(&info.name).clone().into()).collect())?;
            if let found @ Some(_) =
                first_among(values.iter().copied().zip(results.into_iter().map(Buffer::into_host)), is_bad)?
            {
                return Ok(found);
            }
        }
        Ok(None)
    }
}
