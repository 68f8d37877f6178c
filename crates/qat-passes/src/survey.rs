//! The quantizers and parameters of a model that the passes refuse. Shapes are unknown past an unsupported node, so
//! this reads what the file itself says, and may differ from what training would decide.

use crate::pipeline::Description;
use crate::quantizers::{Origin, Quantizer};
use indexmap::IndexMap;
use qat_graph::operators::{self, moves_elements};
use qat_graph::{DType, Fact, Facts, Graph, Links, Node, QuantSpec, Tensor, normalize_axis};

/// Returns the weights and tables, as a checkpoint would hold them, and what is known about them.
pub fn survey(source: &Graph) -> anyhow::Result<(IndexMap<String, Tensor>, Description)> {
    let mut graph = source.clone();
    graph.sort()?;
    for node in source.nodes.iter().filter(|node| node.is("Constant")) {
        if let (Some(name), Some(value)) = (node.output(0), node.constant_value()) {
            graph.set_constant(name, value);
        }
    }
    let surveyor = Surveyor { facts: known_facts(&graph), links: Links::new(&graph) };
    let mut quantizers: Vec<Quantizer> = Vec::new();
    for found in graph.nodes.iter().filter(|node| is_dequantize(node)).filter_map(|node| surveyor.quantizer(node)) {
        if !quantizers.iter().any(|earlier| earlier.tensor == found.tensor && earlier.spec == found.spec) {
            quantizers.push(found);
        }
    }
    let (mut tensors, mut parameters) = (IndexMap::new(), Vec::new());
    for (name, stored) in &graph.initializers {
        let is_quantized = quantizers.iter().any(|quantizer| quantizer.tensor == *name);
        if !is_quantized && (!stored.tensor.dtype().is_float() || stored.tensor.len() <= 1) {
            continue;
        }
        if let Some(trains) = surveyor.trains(name) {
            tensors.insert(name.clone(), stored.tensor.cast(DType::Float32));
            parameters.extend(trains.then(|| name.clone()));
        }
    }
    let data_inputs = graph.inputs.iter().map(|info| info.name.clone()).filter(|name| graph.constant(name).is_none());
    Ok((tensors, Description { data_inputs: data_inputs.collect(), parameters, quantizers, ..Description::default() }))
}

// Both come in ONNX Runtime's domain too.
fn is_quantize(node: &Node) -> bool {
    node.op_type == "QuantizeLinear"
}

fn is_dequantize(node: &Node) -> bool {
    node.op_type == "DequantizeLinear"
}

/// What the shape rules give, and where they fail, what the model declares.
fn known_facts(graph: &Graph) -> Facts {
    let mut facts = Facts::default();
    for info in graph.inputs.iter().chain(&graph.value_infos).chain(&graph.outputs) {
        if let Ok(fact) = Fact::declared(info) {
            facts.insert(&info.name, fact);
        }
    }
    for (name, stored) in &graph.initializers {
        facts.insert(name, Fact::constant(stored.tensor.clone()));
    }
    for node in &graph.nodes {
        _ = facts.infer(node);
    }
    facts
}

struct Surveyor<'a> {
    facts: Facts,
    links: Links<'a>,
}

impl<'a> Surveyor<'a> {
    /// `None` where the file does not tell the type or the granularity.
    fn quantizer(&self, dequantize: &'a Node) -> Option<Quantizer> {
        let passes_levels = |node: &Node| moves_elements(node) || node.is("Clip");
        let (levels, between) = self.links.trace_back(dequantize.input(0)?, passes_levels);
        let quantize = self.links.producer(levels).filter(|node| is_quantize(node));
        let node = quantize.unwrap_or(dequantize);
        let (x, scale) = (if quantize.is_some() { node.input(0)? } else { levels }, node.input(1)?);
        let (root, _) = self.links.trace_back(x, |node| moves_elements(node) && !node.is("Gather"));
        let (tensor, origin) = match (self.links.graph.constant(root), quantize) {
            (Some(_), Some(_)) => (root, Origin::FloatWeight),
            (Some(_), None) => (root, Origin::IntegerWeight),
            (None, _) => (x, Origin::Activation),
        };

        let dtype = match (node.input(2), quantize) {
            (Some(zero_point), _) => self.facts.get(zero_point)?.dtype,
            (None, Some(_)) => {
                node.int("output_dtype").filter(|&code| code != 0).map_or(DType::UInt8, DType::from_onnx)
            }
            (None, None) => self.facts.get(levels)?.dtype,
        };
        let mut spec = QuantSpec::per_tensor(dtype).ok()?;
        if self.facts.get(scale)?.count() != Some(1) {
            let axis = node.int("axis").unwrap_or(1);
            let from_end = || normalize_axis(axis, self.facts.get(node.input(0)?)?.rank()).ok();
            spec.axis = Some(usize::try_from(axis).ok().or_else(from_end)?);
            spec.block_size = node.int("block_size").unwrap_or(0).try_into().ok()?;
        }
        for clip in between.iter().filter(|node| node.is("Clip")) {
            let bound = |index| self.facts.value(clip.input(index)?)?.to_f32().first().copied();
            spec.min = bound(1).map_or(spec.min, |low| spec.min.max(low));
            spec.max = bound(2).map_or(spec.max, |high| spec.max.min(high));
        }
        Some(Quantizer {
            tensor: tensor.into(),
            origin,
            output: dequantize.output(0)?.into(),
            spec,
            scale: scale.into(),
            scale_copies: Vec::new(),
            zero_point: node.input(2).map_or_else(|| format!("{x}_zero_point"), str::to_owned),
            zero_point_created: node.input(2).is_none() || dequantize.input(2).is_none(),
        })
    }

    /// Whether a constant looks like a weight or bias, or else like a fixed table. `None` for a mere setting.
    fn trains(&self, name: &str) -> Option<bool> {
        let keeps_values = |node: &Node| {
            let is_copy = moves_elements(node) && !node.is("Gather") || node.is_any(&["Cast", "Clip"]);
            is_copy || is_quantize(node) || is_dequantize(node)
        };
        let is_literal = self.links.producer(name).is_some();
        let verdict = |(node, index): (&Node, usize)| match operators::find(node) {
            _ if node.is("BatchNormalization") && index > 2 => Some(false),
            _ if is_quantize(node) || is_dequantize(node) => None,
            Some(operator) if operator.settings.contains(&index) => None,
            Some(operator) => Some(operator.parameters.contains(&index) || !is_literal),
            None => Some(!is_literal),
        };
        self.links.readers_past(name, keeps_values).into_iter().filter_map(verdict).max()
    }
}
