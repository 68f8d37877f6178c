//! Lists the quantizers and parameters of a model that the passes refuse.
//!
//! Shapes are unknown past an unsupported node, so this reads what the file itself says, and may
//! differ from what training would decide.

use anyhow::Result;
use indexmap::IndexMap;
use qat_graph::operators::{self, moves_elements};
use qat_graph::{DType, Fact, Facts, Graph, Node, QuantSpec, Tensor, UseDef};

use crate::pipeline::Description;
use crate::quantizers::reader::{Pair, stored_weight};
use crate::quantizers::{Origin, Quantizer, is_linear};

/// Returns the weights and tables, as a checkpoint would hold them, and what is known about them.
pub fn survey(source: &Graph) -> Result<(IndexMap<String, Tensor>, Description)> {
    let mut graph = source.clone();
    graph.sort()?;
    for node in source.nodes.iter().filter(|node| node.is("Constant")) {
        if let (Some(name), Some(value)) = (node.output(0), node.constant_value()) {
            graph.set_constant(name, value);
        }
    }
    let use_def = UseDef::new(&graph);
    let quantizers = distinct_quantizers(&use_def, &known_facts(&graph));

    let mut tensors = IndexMap::new();
    let mut parameters = Vec::new();
    for (name, stored) in &graph.initializers {
        let is_quantized = quantizers.iter().any(|quantizer| quantizer.tensor == *name);
        let is_float_array = stored.tensor.dtype().is_float() && stored.tensor.len() > 1;
        if !is_quantized && !is_float_array {
            continue;
        }
        let usage = usage_of(&use_def, name);
        if usage != Usage::Setting {
            tensors.insert(name.clone(), stored.tensor.cast(DType::Float32));
        }
        if usage == Usage::Parameter {
            parameters.push(name.clone());
        }
    }
    let inputs = graph.inputs.iter().map(|info| info.name.clone());
    let data_inputs = inputs
        .filter(|name| graph.constant(name).is_none())
        .collect();
    Ok((
        tensors,
        Description {
            data_inputs,
            parameters,
            quantizers,
            ..Description::default()
        },
    ))
}

/// Returns what the shape rules give, and where they fail, what the model declares.
fn known_facts(graph: &Graph) -> Facts {
    let mut facts = Facts::default();
    for info in graph
        .inputs
        .iter()
        .chain(&graph.value_infos)
        .chain(&graph.outputs)
    {
        if let Ok(fact) = Fact::declared(info) {
            facts.insert(&info.name, fact);
        }
    }
    for (name, stored) in &graph.initializers {
        facts.insert(name, Fact::constant(stored.tensor.clone()));
    }
    for node in &graph.nodes {
        // A node that the rules refuse leaves its outputs as they are declared.
        _ = facts.infer(node);
    }
    facts
}

/// Lists the graph's quantizers, counting those that treat one tensor alike as one.
fn distinct_quantizers(use_def: &UseDef, facts: &Facts) -> Vec<Quantizer> {
    let mut quantizers: Vec<Quantizer> = Vec::new();
    for found in use_def
        .graph
        .nodes
        .iter()
        .filter_map(|node| quantizer(node, use_def, facts))
    {
        if !quantizers
            .iter()
            .any(|earlier| earlier.tensor == found.tensor && earlier.spec == found.spec)
        {
            quantizers.push(found);
        }
    }
    quantizers
}

/// Describes a DequantizeLinear. Returns `None` for any other node, and where the file does not
/// tell the type or the granularity.
fn quantizer<'a>(dequantize: &'a Node, use_def: &UseDef<'a>, facts: &Facts) -> Option<Quantizer> {
    let pair = Pair::find(dequantize, use_def)?;
    let node = pair.defining_node();
    let mut quantized = pair.tensor()?;
    let mut spec = pair.spec(facts)?;
    // 4-bit levels may be cast to bytes, for an engine's integer kernels.
    let (uncast, _) = use_def.trace_back(quantized, |node| node.is("Cast"));
    if let Some(stored) = use_def.graph.constant(uncast)
        && stored.dtype().bits() < spec.dtype.bits()
        && pair.quantize.is_none()
    {
        quantized = uncast;
        spec = QuantSpec {
            axis: spec.axis,
            block_size: spec.block_size,
            ..QuantSpec::per_tensor(stored.dtype()).ok()?
        };
    }
    let (tensor, origin) = match stored_weight(use_def, quantized) {
        Some(weight) if pair.quantize.is_some() => (weight, Origin::FloatWeight),
        Some(weight) => (weight, Origin::IntegerWeight),
        None => (quantized, Origin::Activation),
    };
    Some(Quantizer {
        tensor: tensor.into(),
        origin,
        output: dequantize.output(0)?.into(),
        spec,
        scale: node.input(1)?.into(),
        scale_copies: Vec::new(),
        zero_point: node
            .input(2)
            .map_or_else(|| format!("{quantized}_zero_point"), str::to_owned),
        zero_point_created: node.input(2).is_none() || dequantize.input(2).is_none(),
    })
}

/// What a constant seems to be for. Of several uses, the later variant wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Usage {
    /// It configures an operator, as a scale or a shape does.
    Setting,
    /// It is data that does not train, such as a running mean.
    Table,
    /// It is a weight or a bias.
    Parameter,
}

/// Judges a constant by the nodes that read it.
fn usage_of(use_def: &UseDef, name: &str) -> Usage {
    let keeps_values = |node: &Node| {
        let is_move = moves_elements(node) && !node.is("Gather");
        is_move || node.is_any(&["Cast", "Clip"]) || is_linear(node)
    };
    // Exporters write parameters as initializers, and fixed numbers as Constant nodes.
    let is_literal = use_def.producer(name).is_some();
    let by_default = if is_literal {
        Usage::Table
    } else {
        Usage::Parameter
    };
    let usage = |(reader, index): (&Node, usize)| match operators::find(reader) {
        _ if reader.is("BatchNormalization") && index > 2 => Usage::Table,
        _ if is_linear(reader) => Usage::Setting,
        Some(operator) if operator.settings.contains(&index) => Usage::Setting,
        Some(operator) if operator.parameters.contains(&index) => Usage::Parameter,
        _ => by_default,
    };
    use_def
        .readers_past(name, keeps_values)
        .into_iter()
        .map(usage)
        .max()
        .unwrap_or(Usage::Setting)
}
