//! Puts an encoder and a decoder into one graph.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, ensure};
use qat_graph::operators::control::BRANCHES;
use qat_graph::{
    AttributeValue, DECODER_IDS, DECODER_MASK, DType, Extent, Graph, Model, Names, Node, ValueInfo,
};

use super::shared::{merge_equal_weights, tie_tables};
use crate::normalize::{CACHE_SWITCH, flattened};

/// The name of the node that hands the encoder's states to the decoder. It is a Sum of one input,
/// which no quantizer and no change of units crosses, so the encoder's output keeps its meaning.
pub const SEAM: &str = "/encoder_meets_decoder";
/// The names that Optimum gives a decoder's inputs and outputs.
const STATES: &str = "encoder_hidden_states";
const IDS: &str = "input_ids";
const MASK: &str = "attention_mask";
const ENCODER_MASK: &str = "encoder_attention_mask";
const LOGITS: &str = "logits";

/// The joined model, and the way back to its parts.
pub struct Joined {
    pub model: Model,
    /// Each output of the encoder, by its name in the joined model and then by its own.
    pub encoder_outputs: Vec<(String, String)>,
    /// The position of the states among those.
    pub states: usize,
    /// Each input and output of the decoder, likewise.
    pub decoder_interface: Vec<(String, String)>,
    /// All values that the encoder computes.
    pub encoder_values: HashSet<String>,
}

/// Returns a merged decoder's graph without its switch, as it runs on a whole text.
pub fn whole_text_graph(merged: &Graph) -> Option<Graph> {
    let is_switch = |node: &Node| node.is("If") && node.input(0) == Some(CACHE_SWITCH);
    let position = merged.nodes.iter().position(is_switch)?;
    let switch = &merged.nodes[position];
    let AttributeValue::Graph(branch) = switch.attribute(BRANCHES[1])? else {
        return None;
    };
    let mut branch = Graph::clone(branch);
    let outputs = branch.outputs.iter().map(|info| info.name.clone());
    let outer_names: HashMap<String, &String> = outputs.zip(&switch.outputs).collect();
    branch.rename_values(&|name| outer_names.get(name).map(|&own| own.clone()));
    let mut graph = merged.clone();
    graph.nodes.splice(position..=position, branch.nodes);
    graph.initializers.extend(branch.initializers);
    Some(graph)
}

/// Drops the declarations of inner values, of constants, and of inputs that nothing reads.
fn without_needless_declarations(mut graph: Graph) -> Graph {
    graph.prune();
    let read: HashSet<String> = graph.read_counts().into_keys().map(str::to_owned).collect();
    let constants = &graph.initializers;
    (graph.inputs).retain(|info| read.contains(&info.name) && !constants.contains_key(&info.name));
    graph.value_infos.clear();
    graph
}

fn input<'a>(graph: &'a Graph, name: &str) -> Option<&'a ValueInfo> {
    graph.inputs.iter().find(|info| info.name == name)
}

/// Joins an encoder and a decoder that reads a whole text, or a merged one.
pub fn join(encoder: &Model, decoder: &Model) -> Result<Joined> {
    let opset = encoder.opset().max(decoder.opset()).unwrap_or(0);
    let mut model = flattened(encoder, opset)?;
    let decoder = flattened(decoder, opset)?;
    for (domain, version) in &decoder.opsets {
        model.import_opset(domain, *version);
    }
    model.ir_version = model.ir_version.max(decoder.ir_version);
    model.functions.extend(decoder.functions);
    let mut graph = without_needless_declarations(model.graph);
    let mut decoder =
        without_needless_declarations(whole_text_graph(&decoder.graph).unwrap_or(decoder.graph));

    let own_outputs = Vec::from_iter(graph.outputs.iter().map(|info| info.name.clone()));
    let states = own_outputs
        .iter()
        .position(|name| name == "last_hidden_state");
    let states = states.unwrap_or(0);
    ensure_fit(graph.outputs.get(states), &decoder)?;
    let encoder_values = graph.defined_names().map(str::to_owned).collect();
    let decoder_interface = rename_for_joining(&mut decoder, &graph);
    let joined_name = |own: &str| {
        let pair = decoder_interface.iter().find(|(_, name)| name == own);
        pair.map_or(own, |(joined, _)| joined).to_owned()
    };

    let mut seam = Node::new(
        "Sum",
        &[&graph.outputs.remove(states).name],
        &[&joined_name(STATES)],
    );
    seam.name = SEAM.into();
    let batch = graph
        .inputs
        .first()
        .and_then(|info| info.shape.as_ref()?.first().cloned());
    let tokens = [
        batch.unwrap_or(Extent::Unknown),
        Extent::Named("decoder_sequence_length".into()),
    ];
    for name in [DECODER_IDS, DECODER_MASK] {
        let dtype = input(&decoder, name).and_then(|info| info.dtype);
        (graph.inputs).push(ValueInfo::new(
            name,
            dtype.unwrap_or(DType::Int64),
            tokens.clone(),
        ));
    }
    decoder
        .inputs
        .retain(|info| info.name != seam.outputs[0] && input(&graph, &info.name).is_none());
    graph.inputs.extend(decoder.inputs);
    decoder
        .outputs
        .sort_by_key(|info| info.name != joined_name(LOGITS));
    graph.outputs.splice(0..0, decoder.outputs);
    graph.nodes.push(seam);
    graph.nodes.extend(decoder.nodes);
    graph.initializers.extend(decoder.initializers);
    name_nodes_uniquely(&mut graph);
    merge_equal_weights(&mut graph);
    tie_tables(&mut graph);
    Ok(Joined {
        model: Model { graph, ..model },
        encoder_outputs: own_outputs
            .into_iter()
            .map(|name| (name.clone(), name))
            .collect(),
        states,
        decoder_interface,
        encoder_values,
    })
}

/// Refuses a decoder that does not take tokens of any number, and these states of the encoder.
fn ensure_fit(states: Option<&ValueInfo>, decoder: &Graph) -> Result<()> {
    let states = states.context("the encoder has no output")?;
    let taken = input(decoder, STATES).with_context(|| {
        format!(
            "it reads no input '{STATES}', so it cannot start a text; add Optimum's \
             decoder_model.onnx or decoder_model_merged.onnx"
        )
    })?;
    let width = |info: &ValueInfo| info.shape.as_ref()?.last()?.size();
    ensure!(
        width(states)
            .zip(width(taken))
            .is_none_or(|(given, taken)| given == taken),
        "the encoder gives '{}', of shape {}, but the decoder's '{STATES}' has {}",
        states.name,
        states.show_shape(),
        taken.show_shape()
    );
    let ids = input(decoder, IDS).or(input(decoder, DECODER_IDS));
    let ids = ids.with_context(|| format!("it reads no input '{IDS}'"))?;
    ensure!(
        ids.shape
            .as_ref()
            .is_none_or(|shape| shape.len() == 2 && shape[1].size().is_none()),
        "its '{}' has the shape {}; export it with a sequence length that varies",
        ids.name,
        ids.show_shape()
    );
    Ok(())
}

/// Gives the decoder's inputs the names that they have in the joined model, and a new name to each
/// other value that has one of the encoder's. Returns [`Joined::decoder_interface`].
fn rename_for_joining(decoder: &mut Graph, encoder: &Graph) -> Vec<(String, String)> {
    let nested = encoder.with_nested().into_iter();
    let taken: HashSet<&str> = nested.flat_map(Graph::defined_names).collect();
    let both = Graph {
        nodes: [&encoder.nodes[..], &decoder.nodes].concat(),
        ..decoder.clone()
    };
    let mut names = Names::of(&both);
    let mut new_names = HashMap::new();
    for name in decoder
        .with_nested()
        .into_iter()
        .flat_map(Graph::defined_names)
    {
        let is_input = input(decoder, name).is_some();
        let new_name = match name {
            IDS if is_input => DECODER_IDS.to_owned(),
            MASK if is_input => DECODER_MASK.to_owned(),
            ENCODER_MASK if is_input && input(encoder, MASK).is_some() => MASK.to_owned(),
            _ if taken.contains(name) => names.fresh(&format!("decoder/{name}")),
            _ => continue,
        };
        new_names.entry(name.to_owned()).or_insert(new_name);
    }
    let own_names = decoder
        .inputs
        .iter()
        .chain(&decoder.outputs)
        .map(|info| &info.name);
    let pair = |own: &String| (new_names.get(own).unwrap_or(own).clone(), own.clone());
    let interface = own_names.map(pair).collect();
    decoder.rename_values(&|name| new_names.get(name).cloned());
    interface
}

/// Gives each node a name of its own, by which it is found again after quantizing.
fn name_nodes_uniquely(graph: &mut Graph) {
    let mut names = Names::of(graph);
    let mut seen = HashSet::new();
    for node in &mut graph.nodes {
        if node.name.is_empty() || !seen.insert(node.name.clone()) {
            let stem = [&node.name, &node.op_type]
                .into_iter()
                .find(|own| !own.is_empty());
            node.name = names.fresh(stem.map_or("node", String::as_str));
        }
    }
}
