//! Rewrites the float model so that it can take quantizers, without a change to what it computes.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use qat_base::Monitor;
use qat_graph::{DType, Facts, Graph, Model, Names, Node};
use qat_passes::analysis::AnalyzedModel;
use qat_passes::batch_norm::fold_batch_norm;
use qat_passes::normalize::{FloatTypes, flattened};
use qat_targets::layers::is_layer;

use crate::float_graph::FloatGraph;
use crate::inlined::{InlinedGraph, has_nested_layers};
use crate::rules::Rules;

/// The first opset whose quantizers take float16 scales.
const FLOAT16_SCALE_OPSET: i64 = 19;

/// The float model that the quantizers go into.
pub struct PreparedModel {
    /// The model, which shares the caller's analysis if preparing has changed nothing.
    pub analyzed: AnalyzedModel,
    /// The facts of its working graph. Unlike the analysis, they have the value of a constant
    /// expression however large it is, since a weight may be one.
    pub facts: Facts,
    /// Its graph as placement sees it.
    pub inlined: InlinedGraph,
}

/// Flattens the model, raises its opset as far as the quantizers need, names its layers and folds
/// its BatchNormalization.
pub fn prepare(
    float: &AnalyzedModel,
    rules: &Rules,
    monitor: &dyn Monitor,
) -> Result<PreparedModel> {
    let mut opset = rules.min_opset();
    if computes_in_float16(float.source())? {
        opset = opset.max(FLOAT16_SCALE_OPSET);
    }
    if let Some(old) = float.source().opset()
        && old < opset
    {
        monitor.notice(&format!(
            "the opset goes from {old} to {opset}, which quantizers of this kind need"
        ));
    }

    let deployed = float.in_inference_mode();
    let mut model = flattened(deployed.source(), opset)?;
    rename_clashes(&mut model.graph);
    name_layers(&mut model.graph);
    let prepared = PreparedModel::new(deployed.with_source(model))?;
    if rules.options.keep_batch_norm {
        Ok(prepared)
    } else {
        prepared.with_batch_norm_folded()
    }
}

impl PreparedModel {
    fn new(analyzed: AnalyzedModel) -> Result<Self> {
        let working = analyzed.working()?;
        let results = working.results()?;
        let ends: Vec<&str> = results
            .iter()
            .map(|(name, _)| name.as_str())
            .chain(working.graph.output_names())
            .collect();
        let conditions = &working.normalized.conditions;
        Ok(Self {
            facts: Facts::with_all_constants(working.graph)?,
            inlined: InlinedGraph::new(&analyzed.source().graph, conditions, &ends),
            analyzed,
        })
    }

    /// Returns the same model with another graph.
    pub fn with_graph(&self, graph: Graph) -> Result<Self> {
        Self::new(self.analyzed.with_source(Model {
            graph,
            ..self.analyzed.source().clone()
        }))
    }

    /// Returns the graph that the quantizers are placed in.
    pub fn float_graph(&self) -> Result<FloatGraph<'_>> {
        let working = self.analyzed.working()?;
        Ok(FloatGraph::new(&self.inlined.graph, working, &self.facts))
    }

    /// Folds each BatchNormalization that allows it into the layer before it.
    fn with_batch_norm_folded(self) -> Result<Self> {
        let model = self.analyzed.source();
        if !model
            .graph
            .nodes
            .iter()
            .any(|node| node.is("BatchNormalization"))
        {
            return Ok(self);
        }
        let float_types = FloatTypes::of(&model.graph);
        let constant = |name: &str| Some(self.facts.value(name)?.cast(float_types.get(name)));
        let Some(graph) = fold_batch_norm(&model.graph, constant) else {
            return Ok(self);
        };
        let folded = self.analyzed.with_source(Model {
            graph,
            ..model.clone()
        });
        // The old constants are freed before the new ones are computed.
        drop(self);
        Self::new(folded)
    }
}

/// Whether an operator other than a Cast reads a float16 value, whose quantizer would need a
/// float16 scale.
fn computes_in_float16(model: &Model) -> Result<bool> {
    let graph = flattened(model, 0)?.graph;
    let float_types = FloatTypes::of(&graph);
    let nodes = graph
        .with_nested()
        .into_iter()
        .flat_map(|graph| &graph.nodes);
    let mut operands = nodes
        .filter(|node| !node.is("Cast"))
        .flat_map(|node| &node.inputs);
    Ok(operands.any(|name| float_types.get(name) == DType::Float16))
}

/// Renames the values of a branch with layers that are also defined outside it.
///
/// A branch may use a name that its If or a later node defines again, as Optimum's merged decoders
/// do with `logits`. Placement sees a branch and the graph around it as one, so there each value
/// needs a name of its own.
fn rename_clashes(graph: &mut Graph) {
    let mut names = Names::of(graph);
    let mut taken: HashSet<String> = graph.defined_names().map(str::to_owned).collect();
    for node in graph
        .nodes
        .iter_mut()
        .filter(|node| node.is("If") && has_nested_layers(node))
    {
        for branch in node.subgraphs_mut() {
            let clashing = branch.defined_names().filter(|name| taken.contains(*name));
            let renamed: HashMap<String, String> = clashing
                .map(|name| (name.into(), names.fresh(name)))
                .collect();
            branch.rename_values(&|name| renamed.get(name).cloned());
        }
        taken.extend(
            node.subgraphs()
                .flat_map(Graph::defined_names)
                .map(str::to_owned),
        );
    }
}

/// Names each nameless layer after its output. Folding renames outputs, and options and reports
/// need a name that stays.
fn name_layers(graph: &mut Graph) {
    for subgraph in graph.nodes.iter_mut().flat_map(Node::subgraphs_mut) {
        name_layers(subgraph);
    }
    // A layer may be named like a value, so only the nodes' own names count as taken.
    let only_names = graph.nodes.iter().map(|node| Node {
        name: node.name.clone(),
        ..Node::default()
    });
    let mut names = Names::of(&Graph {
        nodes: only_names.collect(),
        ..Graph::default()
    });
    for node in graph
        .nodes
        .iter_mut()
        .filter(|node| node.name.is_empty() && is_layer(node))
    {
        node.name = names.fresh(node.output(0).unwrap_or(&node.op_type));
    }
}
