//! Rewrites the float model so that it can take quantizers, without a change to what it computes.

use std::collections::HashSet;

use anyhow::Result;
use qat_base::Monitor;
use qat_calibration::probe::Runner;
use qat_graph::{DType, Facts, Graph, Model, Names, Node};
use qat_passes::analysis::AnalyzedModel;
use qat_passes::batch_norm::fold_batch_norm;
use qat_passes::graph_analysis::holds_layers;
use qat_passes::normalize::{FloatTypes, flattened};
use qat_targets::layers::is_layer;

use crate::float_graph::FloatGraph;
use crate::inlined::{InlinedGraph, Subgraphs};
use crate::regions::{copy_entering_activations, idle_regions, rename_clashes};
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
    /// The tokens of the regions that stay float, as the data never reaches them.
    idle: HashSet<String>,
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
    let prepared = PreparedModel::new(deployed.with_source(model), HashSet::new())?;
    let prepared = prepared.with_entering_activations_copied()?;
    if rules.options.keep_batch_norm {
        Ok(prepared)
    } else {
        prepared.with_batch_norm_folded()
    }
}

impl PreparedModel {
    fn new(analyzed: AnalyzedModel, idle: HashSet<String>) -> Result<Self> {
        let working = analyzed.working()?;
        let results = working.results()?;
        let ends: Vec<&str> = results
            .iter()
            .map(|(name, _)| name.as_str())
            .chain(working.graph.output_names())
            .collect();
        let facts = Facts::with_all_constants(working.graph)?;
        let subgraphs = Subgraphs {
            control: &working.normalized.control,
            facts: &facts,
            idle: &idle,
        };
        Ok(Self {
            inlined: InlinedGraph::new(&analyzed.source().graph, subgraphs, &ends),
            facts,
            idle,
            analyzed,
        })
    }

    /// Returns the same model with another graph.
    pub fn with_graph(&self, graph: Graph) -> Result<Self> {
        let analyzed = self.analyzed.with_source(Model {
            graph,
            ..self.analyzed.source().clone()
        });
        Self::new(analyzed, self.idle.clone())
    }

    /// Returns each node with layers that has become regions, with the tokens of those.
    fn regions_with_layers(&self) -> Result<Vec<(&Node, &[String])>> {
        let tokens = &self.analyzed.normalized()?.control.tokens;
        let graphs = self.analyzed.source().graph.with_nested().into_iter();
        let nodes = graphs
            .flat_map(|graph| &graph.nodes)
            .filter(|node| holds_layers(node));
        Ok(nodes
            .filter_map(|node| Some((node, &tokens.get(node.output(0)?)?[..])))
            .collect())
    }

    fn with_entering_activations_copied(self) -> Result<Self> {
        if self.regions_with_layers()?.is_empty() {
            return Ok(self);
        }
        let mut graph = self.analyzed.source().graph.clone();
        let subgraphs = Subgraphs {
            control: &self.analyzed.normalized()?.control,
            facts: &self.facts,
            idle: &self.idle,
        };
        let mut names = Names::of(&graph);
        copy_entering_activations(&mut graph, subgraphs, &mut names);
        self.with_graph(graph)
    }

    /// Returns the model without the branches and loops that the runner's samples never reach, if
    /// there are any. Nothing could be calibrated in them.
    pub fn without_idle_regions(&self, runner: Runner) -> Result<Option<Self>> {
        let mut regions = self.regions_with_layers()?;
        regions.retain(|(_, tokens)| runner.facts.get(&tokens[0]).is_some());
        if regions.is_empty() {
            return Ok(None);
        }
        let tokens = regions.iter().flat_map(|(_, tokens)| *tokens);
        let idle = idle_regions(runner, &Vec::from_iter(tokens.map(String::as_str)))?;
        let has_idle =
            |(_, tokens): &(&Node, &[String])| tokens.iter().any(|token| idle.contains(token));
        let Some((node, _)) = regions.into_iter().find(has_idle) else {
            return Ok(None);
        };
        runner.monitor.notice(&format!(
            "no calibration sample reaches a part of {}, so the layers that only that part has \
             stay float; add such samples to quantize them",
            node.describe()
        ));
        Self::new(self.analyzed.clone(), idle).map(Some)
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
        Self::new(folded, HashSet::new())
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
