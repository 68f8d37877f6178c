//! Reverse-mode differentiation. The operators have the rules; this pass orders, prunes and
//! accumulates.

mod control;

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, bail};
use qat_graph::operators::control::is_nested;
use qat_graph::operators::layer::{self, LayerKind};
use qat_graph::operators::quantize::with_inward_gradient;
use qat_graph::operators::{self, Backward, Derivative, tape};
use qat_graph::{Builder, DType, Facts, Graph, Node};

use crate::graph_analysis::reads_only_shape;
use crate::rewrite::free_names;

/// Returns the name of the output that holds a parameter's gradient.
pub fn gradient_name(parameter: &str) -> String {
    format!("{parameter}_grad")
}

/// The places where a gradient departs from its operator's own rule.
#[derive(Default)]
pub struct GradientOverrides {
    /// The outputs of the FakeQuant nodes that pass a clamped value its gradient where descent
    /// leads back to the range.
    pub inward_quantizers: HashSet<String>,
    /// The parameters whose zeros take no gradient.
    pub pruned_weights: HashSet<String>,
}

/// Adds the output `<parameter>_grad` for each parameter that the scalar `loss` depends on. Returns
/// the new graph, and those parameters.
///
/// `batch` names the inputs that hold samples. The graph must have no composite operators.
pub fn differentiate(
    source: &Graph,
    loss: &str,
    parameters: &[String],
    batch: &[String],
    overrides: &GradientOverrides,
) -> Result<(Graph, Vec<String>)> {
    let mut graph = source.clone();
    let outputs: Vec<String> = parameters.iter().map(|name| gradient_name(name)).collect();
    free_names(&mut graph, &outputs)?;
    let facts = Facts::of(&graph)?;
    let b = Builder::beside(&graph);
    for name in &outputs {
        // This keeps the name from being given to another value.
        b.fresh(name);
    }

    b.enter(&gradient_name(loss));
    let batched_input = batch.iter().find(|name| facts[name].rank() > 0);
    let batch_size =
        batched_input.map(|name| b.cast(&b.gather(&b.shape(name), &b.int(0), 0), DType::Float32));
    let mut pass = BackwardPass::new(&graph, &facts, &b, overrides, parameters, batch);
    pass.batch_size = batch_size;
    pass.gradients.insert(loss, b.float(1.0));
    for node in graph.nodes.iter().rev() {
        pass.propagate(node)?;
    }

    let mut reached = Vec::new();
    for (name, output) in parameters.iter().zip(&outputs) {
        let Some(mut gradient) = pass.gradients.remove(name.as_str()) else {
            continue;
        };
        if overrides.pruned_weights.contains(name) {
            // With no gradient and no momentum, a zero stays exactly 0, so the weight is its own
            // mask.
            b.enter(output);
            let zero = b.float(0.0);
            gradient = b.op("Where", &[&b.op("Equal", &[name, &zero]), &zero, &gradient]);
        }
        b.define(output, &gradient);
        reached.push(name.clone());
    }
    let recordings = pass.recordings;
    graph.nodes = with_recordings(graph.nodes, recordings);
    graph.outputs.extend(
        reached
            .iter()
            .map(|name| facts[name].to_info(&gradient_name(name))),
    );
    graph.nodes.extend(b.take_nodes());
    graph.prune();
    Ok((graph, reached))
}

/// Writes the gradients of the scalar `loss` with respect to any `values` of a graph, inner ones
/// too. Returns the name of each gradient, or `None` where none reaches the value.
///
/// An operator that cannot be trained through passes no gradient. The graph must have no composite
/// operators, and `b` must have been made beside it. Its loops are made to record their states.
pub fn write_gradients(
    graph: &mut Graph,
    loss: &str,
    values: &[String],
    b: &Builder,
) -> Result<Vec<Option<String>>> {
    write_gradients_from(graph, loss, b.float(1.0), values, b)
}

/// Does what [`write_gradients`] does, back from a value `end` of any shape that has this
/// `gradient`.
pub fn write_gradients_from(
    graph: &mut Graph,
    end: &str,
    gradient: String,
    values: &[String],
    b: &Builder,
) -> Result<Vec<Option<String>>> {
    let facts = Facts::of(graph)?;
    let overrides = GradientOverrides::default();
    let mut pass = BackwardPass::new(graph, &facts, b, &overrides, values, &[]);
    pass.gradients.insert(end, gradient);
    for node in graph.nodes.iter().rev() {
        // Only the lack of a rule is an error here.
        _ = pass.propagate(node);
    }
    let gradient_of = |name: &String| pass.gradients.get(name.as_str()).cloned();
    let gradients = values.iter().map(gradient_of).collect();
    let recordings = pass.recordings;
    graph.nodes = with_recordings(std::mem::take(&mut graph.nodes), recordings);
    Ok(gradients)
}

/// For each loop whose gradient has been written, by its first output, the nodes to run in its place.
type Recordings = HashMap<String, Vec<Node>>;

/// Returns the forward nodes with those loops that record their states.
fn with_recordings(nodes: Vec<Node>, mut recordings: Recordings) -> Vec<Node> {
    let replaced = |node: Node| {
        let recording = node.output(0).and_then(|name| recordings.remove(name));
        recording.unwrap_or_else(|| vec![node])
    };
    nodes.into_iter().flat_map(replaced).collect()
}

/// The state of the walk from the loss back to the parameters.
struct BackwardPass<'a> {
    facts: &'a Facts,
    b: &'a Builder,
    overrides: &'a GradientOverrides,
    /// The values that change with the parameters. Only those need a gradient.
    from_parameters: HashSet<&'a str>,
    /// The values that depend on the samples' elements.
    from_batch: HashSet<&'a str>,
    /// The values that a quantizer has rounded, so that they may well be exactly 0.
    rounded: HashSet<&'a str>,
    /// The name of the number of samples, as a float.
    batch_size: Option<String>,
    /// The name of each value's gradient, summed over the readers that have been visited.
    gradients: HashMap<&'a str, String>,
    /// The nodes that join a subgraph's values whose gradients are asked for, by their tapes.
    joins: HashMap<&'a str, &'a Node>,
    recordings: Recordings,
}

impl<'a> BackwardPass<'a> {
    /// Starts a pass that has no gradients yet, and is to find those of `parameters`. `batch` names
    /// the values that hold samples.
    fn new(
        graph: &'a Graph,
        facts: &'a Facts,
        b: &'a Builder,
        overrides: &'a GradientOverrides,
        parameters: &'a [String],
        batch: &'a [String],
    ) -> Self {
        let is_watched =
            |node: &&Node| node.is(tape::JOIN) && parameters.contains(&node.outputs[0]);
        let joins = graph.nodes.iter().filter(is_watched);
        let joins: HashMap<&str, &Node> =
            joins.map(|node| (node.inputs[0].as_str(), node)).collect();
        let from_parameters = downstream(graph, parameters, |node, found| {
            let inputs = differentiable_inputs(node, facts);
            inputs.iter().any(|(_, name)| found.contains(name))
                || node
                    .outputs
                    .iter()
                    .any(|name| joins.contains_key(name.as_str()))
        });
        Self {
            facts,
            b,
            overrides,
            from_parameters,
            from_batch: from_batch(graph, batch),
            rounded: rounded_values(graph),
            batch_size: None,
            gradients: HashMap::new(),
            joins,
            recordings: Recordings::new(),
        }
    }

    /// Adds one reader's part to the gradient of a value.
    fn accumulate(&mut self, name: &'a str, mut gradient: String) {
        if let Some(earlier) = self.gradients.get(name) {
            gradient = self.b.add(earlier, &gradient);
        }
        self.gradients.insert(name, gradient);
    }

    /// Turns the gradients of a node's outputs into parts of those of its inputs. All readers of
    /// those outputs must have been visited.
    fn propagate(&mut self, node: &'a Node) -> Result<()> {
        if is_nested(node) {
            return self.propagate_nested(node).with_context(|| node.describe());
        }
        let output_gradients: Vec<_> = node
            .outputs
            .iter()
            .map(|name| self.gradients.get(name.as_str()).cloned())
            .collect();
        let mut inputs = differentiable_inputs(node, self.facts);
        inputs.retain(|(_, name)| self.from_parameters.contains(name));
        if inputs.is_empty() || output_gradients.iter().all(Option::is_none) {
            return Ok(());
        }
        let Derivative::Rule(_, rule) = operators::check(node)?.derivative else {
            bail!(
                "{} has no gradient; freeze the parameters before it",
                node.describe()
            );
        };
        let is_needed = |index: usize| inputs.iter().any(|&(position, _)| position == index);
        let reads_samples = self.from_batch.contains(node.inputs[0].as_str());
        let context = Backward {
            ctx: self.facts.ctx(node),
            builder: self.b,
            output_gradients,
            needed: (0..node.inputs.len()).map(is_needed).collect(),
            rounded: node
                .inputs
                .iter()
                .map(|name| self.rounded.contains(name.as_str()))
                .collect(),
            samples: if reads_samples {
                self.batch_size.clone()
            } else {
                None
            },
        };
        for (index, name) in inputs {
            self.b.enter(&gradient_name(name));
            let mut gradient = rule(&context, index).with_context(|| node.describe())?;
            if index == 0 && self.overrides.inward_quantizers.contains(context.y()) {
                gradient = with_inward_gradient(&context, &gradient);
            }
            self.accumulate(name, gradient);
        }
        Ok(())
    }
}

/// Returns the float inputs of a node that a gradient can flow into, with their positions. The
/// values that its subgraphs capture count as further inputs.
fn differentiable_inputs<'a>(node: &'a Node, facts: &Facts) -> Vec<(usize, &'a str)> {
    let passes =
        |index| operators::find(node).is_some_and(|operator| operator.passes_gradient_to(index));
    let inputs = (0..node.inputs.len()).filter_map(|index| Some((index, node.input(index)?)));
    let captured = node.subgraphs().flat_map(Graph::captured_names);
    inputs
        .chain((node.inputs.len()..).zip(captured))
        .filter(|&(index, name)| facts[name].dtype.is_float() && passes(index))
        .collect()
}

/// Returns the values that a gradient of `targets` reaches.
pub fn reaching<'a>(graph: &'a Graph, facts: &Facts, targets: &[&'a str]) -> HashSet<&'a str> {
    let mut reached: HashSet<&str> = targets
        .iter()
        .copied()
        .filter(|name| facts[name].dtype.is_float())
        .collect();
    for node in graph.nodes.iter().rev() {
        if node
            .outputs
            .iter()
            .any(|name| reached.contains(name.as_str()))
        {
            reached.extend(
                differentiable_inputs(node, facts)
                    .into_iter()
                    .map(|(_, name)| name),
            );
        }
    }
    reached
}

fn from_batch<'a>(graph: &'a Graph, batch: &'a [String]) -> HashSet<&'a str> {
    downstream(graph, batch, |node, found| {
        !reads_only_shape(node) && node.reads().iter().any(|name| found.contains(name))
    })
}

fn rounded_values(graph: &Graph) -> HashSet<&str> {
    downstream(graph, &[], |node, found| {
        let keeps_zeros = operators::moves_elements(node) || node.is_any(&["Cast", "Sqrt"]);
        node.is("qat.FakeQuant") || (keeps_zeros && found.contains(node.inputs[0].as_str()))
    })
}

/// Returns `sources`, and the outputs of each node for which `depends` holds, given the values
/// found so far.
fn downstream<'a>(
    graph: &'a Graph,
    sources: &'a [String],
    depends: impl Fn(&Node, &HashSet<&str>) -> bool,
) -> HashSet<&'a str> {
    let mut found: HashSet<&str> = sources.iter().map(String::as_str).collect();
    for node in &graph.nodes {
        if depends(node, &found) {
            found.extend(
                node.outputs
                    .iter()
                    .map(String::as_str)
                    .filter(|name| !name.is_empty()),
            );
        }
    }
    found
}

/// Moves each node that feeds no product to the earliest place where it can run. The graph must be
/// sorted.
///
/// That finishes a gradient right after its last product. Many models quantize all their weights
/// first, so that otherwise no gradient would be finished before the end.
pub fn finish_gradients_early(graph: &mut Graph) {
    let mut feeds_product: HashSet<&str> = HashSet::new();
    let mut stays = vec![false; graph.nodes.len()];
    for (position, node) in graph.nodes.iter().enumerate().rev() {
        if is_product(node)
            || node
                .outputs
                .iter()
                .any(|name| feeds_product.contains(name.as_str()))
        {
            stays[position] = true;
            feeds_product.extend(node.reads());
        }
    }

    // A node that moves takes the place of the last node that it reads. The sort is stable, so it
    // comes after that one.
    let mut made_at = HashMap::new();
    let mut places = Vec::new();
    for (position, node) in graph.nodes.iter().enumerate() {
        let ready_at = node
            .reads()
            .into_iter()
            .filter_map(|name| made_at.get(name).copied())
            .max()
            .unwrap_or(0);
        let place = if stays[position] { position } else { ready_at };
        places.push(place);
        made_at.extend(node.outputs.iter().map(|name| (name.as_str(), place)));
    }
    let mut placed: Vec<_> = places
        .into_iter()
        .zip(std::mem::take(&mut graph.nodes))
        .collect();
    placed.sort_by_key(|(place, _)| *place);
    graph.nodes = placed.into_iter().map(|(_, node)| node).collect();
}

/// Whether the node is a matrix product, a convolution, or the gradient of a convolution.
fn is_product(node: &Node) -> bool {
    layer::kind(node) == Some(LayerKind::MatrixProduct) || node.op_type.contains("Conv")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{graph, node, operators, weights};

    fn two_layers() -> Graph {
        let constants = [
            ("w1", weights(&[2, 2])),
            ("w2", weights(&[2, 2])),
            ("unused", weights(&[2])),
        ];
        let nodes = [
            node("w1_grad = Gemm x w1"),
            node("b = Gemm w1_grad w2"),
            node("loss = ReduceSum b").with("keepdims", 0),
        ];
        graph(&[2], &constants, nodes)
    }

    fn products_for(parameters: &[&str]) -> (usize, Vec<String>) {
        let parameters: Vec<String> = parameters.iter().map(|name| name.to_string()).collect();
        let (graph, reached) = differentiate(
            &two_layers(),
            "loss",
            &parameters,
            &["x".into()],
            &Default::default(),
        )
        .unwrap();
        graph.clone().sort().unwrap();
        (
            operators(&graph)
                .iter()
                .filter(|&&kind| kind == "Gemm")
                .count()
                - 2,
            reached,
        )
    }

    #[test]
    fn a_gradient_can_be_finished_before_the_next_product() {
        let lines = [
            "a = Gemm x w",
            "b = Gemm a w",
            "size = Size w",
            "c = Div a size",
            "d = Neg b",
        ];
        let mut graph = graph(&[2], &[("w", weights(&[2, 2]))], lines.map(node));
        finish_gradients_early(&mut graph);
        assert_eq!(operators(&graph), ["Gemm", "Size", "Div", "Gemm", "Neg"]);
    }

    #[test]
    fn only_the_needed_gradients_are_written() {
        assert_eq!(products_for(&["w2"]).0, 1);
        assert_eq!(products_for(&["w1"]).0, 2);
        assert_eq!(
            products_for(&["w1", "w2", "unused"]),
            (3, vec!["w1".into(), "w2".into()])
        );
    }
}
