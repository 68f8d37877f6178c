//! Divides a scoring graph between the engine, which computes the model's values, and our runtime,
//! which computes the loss and the float model.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use qat_data::Part;
use qat_graph::{DType, Facts, Graph, Names, Node, Tensor, ValueInfo};
use qat_onnxruntime::Session;
use qat_passes::float_model::followed_values;
use qat_passes::loss::{LOSS, LOSS_TERMS};

use super::model::EngineModel;
use super::stand_in::placeholder_name;

/// The engine's part of a scoring graph.
pub struct Split<'a, 'm> {
    model: &'a mut EngineModel<'m>,
    /// The inputs of the whole graph, for each of which a batch has a tensor.
    batch_inputs: &'a [ValueInfo],
    /// The values that the engine gives: the file's outputs, and then inner ones.
    values: Vec<EngineValue>,
    /// A second session for inner values, such as the logits before a Softmax. Returning them can
    /// change what the engine fuses, so the outputs come from the file as it is.
    inner_session: Option<Session>,
}

struct EngineValue {
    /// Its name in the file.
    source_name: String,
    /// Whether it comes from the file as it is.
    is_output: bool,
    /// Its type in the scoring graph, which has float32 in place of float16.
    dtype: DType,
}

impl<'a, 'm> Split<'a, 'm> {
    /// Returns the engine's part of the graph, and the rest. That takes the
    /// [engine's values](Self::engine_values) before the inputs of the whole.
    pub fn new(model: &'a mut EngineModel<'m>, whole: &'a Graph) -> Result<(Self, Graph)> {
        let facts = Facts::of(whole)?;
        let outputs = model.source.graph.output_names();
        let mut source_names = model.analyzed().normalized()?.source_names.clone();
        let followed = followed_values(whole);
        // Other sizes and indices may be ours alone, as where we have freed the batch size.
        source_names.retain(|name, _| {
            followed.contains(name.as_str())
                || facts.get(name).is_some_and(|fact| fact.dtype.is_float())
        });
        for &output in &outputs {
            source_names.insert(output.into(), output.into());
            source_names.insert(placeholder_name(output), output.into());
        }
        let mut in_file: HashSet<&str> = model.source.graph.defined_names().collect();
        let dequantizers = model.dequantizers()?.into_iter();
        in_file.extend(dequantizers.map(|node| node.outputs[0].as_str()));
        source_names.retain(|name, source_name| {
            ![LOSS, LOSS_TERMS].contains(&name.as_str()) && in_file.contains(source_name.as_str())
        });

        let mut border = border(whole, &source_names);
        // A second session would draw other numbers, and could make other choices.
        let is_output = |name: &str| followed.is_empty() && outputs.contains(&&*source_names[name]);
        border.sort_by_key(|name| !is_output(name));
        let value = |&name: &&str| EngineValue {
            source_name: source_names[name].clone(),
            is_output: is_output(name),
            dtype: facts[name].dtype,
        };
        let values: Vec<EngineValue> = border.iter().map(value).collect();
        let inner_names = names_of(&values, false);
        let inner_session = (!inner_names.is_empty())
            .then(|| model.session_returning(&inner_names))
            .transpose()?;
        let split = Self {
            model,
            batch_inputs: &whole.inputs,
            values,
            inner_session,
        };
        Ok((split, taking_as_inputs(whole, &facts, &border)))
    }

    /// Runs the engine on a batch.
    pub fn engine_values(&mut self, batch: &Part) -> Result<Vec<Tensor>> {
        let inputs = self.model.inputs(self.batch_inputs, batch)?;
        let outputs = names_of(&self.values, true);
        let mut tensors = Vec::new();
        if !outputs.is_empty() {
            tensors = self.model.session.run(&inputs, &outputs)?;
        }
        if let Some(session) = &mut self.inner_session {
            tensors.extend(session.run(&inputs, &names_of(&self.values, false))?);
        }
        let conformed = |(tensor, value): (Tensor, &EngineValue)| {
            self.model.without_filling(tensor, batch).cast(value.dtype)
        };
        Ok(tensors
            .into_iter()
            .zip(&self.values)
            .map(conformed)
            .collect())
    }
}

/// Returns the file's names for the outputs among these values, or for the others.
fn names_of(values: &[EngineValue], is_output: bool) -> Vec<&str> {
    values
        .iter()
        .filter(|value| value.is_output == is_output)
        .map(|value| value.source_name.as_str())
        .collect()
}

/// Walks back from a sorted graph's outputs, and returns the first of the `available` values on
/// each path.
fn border<'g>(graph: &'g Graph, available: &HashMap<String, String>) -> Vec<&'g str> {
    let mut needed: HashSet<&str> = graph.output_names().into_iter().collect();
    let mut border = Vec::new();
    for node in graph.nodes.iter().rev() {
        let (given, computed): (Vec<&str>, Vec<&str>) = node
            .outputs
            .iter()
            .map(String::as_str)
            .filter(|name| !name.is_empty() && needed.contains(name))
            .partition(|&name| available.contains_key(name));
        border.extend(given);
        if !computed.is_empty() {
            needed.extend(node.reads());
        }
    }
    border
}

/// Returns the graph with a new input for each of these values, before its own inputs.
fn taking_as_inputs(graph: &Graph, facts: &Facts, values: &[&str]) -> Graph {
    let mut names = Names::of(graph);
    let mut rest = graph.clone();
    for output in rest.nodes.iter_mut().flat_map(|node| &mut node.outputs) {
        if values.contains(&output.as_str()) {
            *output = names.fresh(output);
        }
    }
    for (position, &value) in values.iter().enumerate() {
        let input = names.fresh(value);
        rest.inputs.insert(position, facts[value].to_info(&input));
        rest.nodes
            .insert(position, Node::new("Identity", &[&input], &[value]));
    }
    rest.prune();
    rest
}

#[cfg(test)]
mod tests {
    use qat_graph::Extent;

    use super::*;

    #[test]
    fn the_rest_computes_nothing_that_the_engine_gives_or_that_only_leads_there() {
        let vector = |name| ValueInfo::new(name, DType::Float32, [Extent::Fixed(4)]);
        let whole = Graph {
            inputs: vec![vector("x")],
            outputs: vec![vector("distance"), vector("y")],
            nodes: vec![
                Node::new("Relu", &["x"], &["hidden"]),
                Node::new("Neg", &["hidden"], &["logits"]),
                Node::new("Softmax", &["logits"], &["y"]),
                Node::new("Abs", &["x"], &["float"]),
                Node::new("Sub", &["logits", "float"], &["distance"]),
            ],
            ..Graph::default()
        };
        let available = ["hidden", "logits", "y"].map(|name| (name.into(), name.into()));
        let border = border(&whole, &available.into());
        assert_eq!(border, ["y", "logits"]);

        let rest = taking_as_inputs(&whole, &Facts::of(&whole).unwrap(), &border);
        let operators: Vec<&str> = rest.nodes.iter().map(|node| &*node.op_type).collect();
        assert_eq!(operators, ["Identity", "Identity", "Abs", "Sub"]);
        assert_eq!(rest.nodes[1].inputs[0], rest.inputs[1].name);
        assert_eq!(rest.inputs[2].name, "x");
    }
}
