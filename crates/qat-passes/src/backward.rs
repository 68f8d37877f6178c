//! Reverse-mode differentiation. The operators have the rules; this pass orders, prunes and accumulates.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, bail};
use qat_graph::operators::quantize::with_inward_gradient;
use qat_graph::operators::{self, Backward, Derivative};
use qat_graph::{Builder, DType, Facts, Graph, Node};

use crate::rewrite::free_names;

pub fn gradient_name(parameter: &str) -> String {
    format!("{parameter}_grad")
}

/// The float inputs of a node that a gradient can flow into, with their positions.
fn differentiable_inputs<'a>(node: &'a Node, facts: &Facts) -> Vec<(usize, &'a str)> {
    let passes = |index| operators::find(node).is_some_and(|operator| operator.passes_gradient_to(index));
    let inputs = (0..node.inputs.len()).filter_map(|index| Some((index, node.input(index)?)));
    inputs.filter(|&(index, name)| facts[name].dtype.is_float() && passes(index)).collect()
}

/// The values that a gradient of `targets` reaches.
pub fn reaching<'a>(graph: &'a Graph, facts: &Facts, targets: &[&'a str]) -> HashSet<&'a str> {
    let mut reached: HashSet<&str> = targets.iter().copied().filter(|name| facts[name].dtype.is_float()).collect();
    for node in graph.nodes.iter().rev() {
        if node.outputs.iter().any(|name| reached.contains(name.as_str())) {
            reached.extend(differentiable_inputs(node, facts).into_iter().map(|(_, name)| name));
        }
    }
    reached
}

/// `sources`, and the outputs of each node for which `depends` holds, given the values found so far.
fn downstream<'a>(
    graph: &'a Graph,
    sources: &'a [String],
    depends: impl Fn(&Node, &HashSet<&str>) -> bool,
) -> HashSet<&'a str> {
    let mut found: HashSet<&str> = sources.iter().map(String::as_str).collect();
    for node in &graph.nodes {
        if depends(node, &found) {
            found.extend(node.outputs.iter().map(String::as_str).filter(|name| !name.is_empty()));
        }
    }
    found
}

/// The places where a gradient departs from its operator's own rule.
#[derive(Default)]
pub struct GradientOverrides {
    /// The outputs of the FakeQuant nodes that pass a clamped value its gradient where descent leads back to the range.
    pub inward_quantizers: HashSet<String>,
    /// The parameters whose zeros take no gradient.
    pub pruned_weights: HashSet<String>,
}

/// Adds the output `<parameter>_grad` for each parameter that the scalar `loss` depends on, and returns those
/// parameters. `batch` names the inputs that hold samples. The graph must have no composite operators.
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
    let (facts, builder) = (Facts::of(&graph)?, Builder::beside(&graph));
    outputs.iter().for_each(|name| _ = builder.fresh(name));

    let varying = downstream(&graph, parameters, |node, found| {
        differentiable_inputs(node, &facts).iter().any(|(_, name)| found.contains(name))
    });
    let from_batch = downstream(&graph, batch, |node, found| {
        !node.is_any(&["Shape", "Size"]) && node.inputs.iter().any(|name| found.contains(name.as_str()))
    });
    let rounded = downstream(&graph, &[], |node, found| {
        let keeps_zeros = operators::moves_elements(node) || node.is_any(&["Cast", "Sqrt"]);
        node.is("qat.FakeQuant") || keeps_zeros && found.contains(node.inputs[0].as_str())
    });
    builder.enter(&gradient_name(loss));
    let samples = batch
        .iter()
        .find(|name| facts[name].rank() > 0)
        .map(|name| builder.cast(&builder.gather(&builder.shape(name), &builder.int(0), 0), DType::Float32));

    let mut gradients = HashMap::from([(loss, builder.float(1.0))]);
    for node in graph.nodes.iter().rev() {
        let output_gradients: Vec<_> = node.outputs.iter().map(|name| gradients.remove(name.as_str())).collect();
        let mut inputs = differentiable_inputs(node, &facts);
        inputs.retain(|(_, name)| varying.contains(name));
        if inputs.is_empty() || output_gradients.iter().all(Option::is_none) {
            continue;
        }
        let Derivative::Rule(_, rule) = operators::check(node)?.derivative else {
            bail!("{} has no gradient; freeze the parameters before it", node.describe());
        };
        let context = Backward {
            site: facts.site(node),
            builder: &builder,
            output_gradients,
            needed: (0..node.inputs.len()).map(|index| inputs.iter().any(|input| input.0 == index)).collect(),
            rounded: node.inputs.iter().map(|name| rounded.contains(name.as_str())).collect(),
            samples: samples.clone().filter(|_| from_batch.contains(node.inputs[0].as_str())),
        };
        for (index, name) in inputs {
            builder.enter(&gradient_name(name));
            let mut part = rule(&context, index).with_context(|| node.describe())?;
            if index == 0 && overrides.inward_quantizers.contains(context.y()) {
                part = with_inward_gradient(&context, &part);
            }
            let total = gradients.get(name).map_or(part.clone(), |earlier| builder.add(earlier, &part));
            gradients.insert(name, total);
        }
    }

    let mut reached = Vec::new();
    for (name, output) in parameters.iter().zip(&outputs) {
        let Some(mut gradient) = gradients.remove(name.as_str()) else { continue };
        if overrides.pruned_weights.contains(name) {
            // With no gradient and no momentum, a zero stays exactly 0, so the weight is its own mask.
            builder.enter(output);
            let zero = builder.float(0.0);
            gradient = builder.op("Where", &[&builder.op("Equal", &[name, &zero]), &zero, &gradient]);
        }
        builder.define(output, &gradient);
        reached.push(name.clone());
    }
    graph.outputs.extend(reached.iter().map(|name| facts[name].to_info(&gradient_name(name))));
    graph.nodes.extend(builder.take_nodes());
    graph.prune();
    Ok((graph, reached))
}

/// Moves what follows a gradient's last product up to that. Many models quantize all their weights first, so that no
/// gradient would be finished before the end. The graph must be sorted.
pub fn finish_gradients_early(graph: &mut Graph) {
    let mut feeds_product: HashSet<&str> = HashSet::new();
    let mut stays = vec![false; graph.nodes.len()];
    for (position, node) in graph.nodes.iter().enumerate().rev() {
        let is_product = node.is_any(&["Gemm", "MatMul"]) || node.op_type.contains("Conv");
        stays[position] = is_product || node.outputs.iter().any(|name| feeds_product.contains(name.as_str()));
        feeds_product.extend(node.reads().into_iter().filter(|_| stays[position]));
    }
    let (mut made_at, mut places) = (HashMap::new(), Vec::new());
    for (position, node) in graph.nodes.iter().enumerate() {
        let ready = node.reads().into_iter().filter_map(|name| made_at.get(name).copied()).max().unwrap_or(0);
        places.push(if stays[position] { position } else { ready });
        made_at.extend(node.outputs.iter().map(|name| (name.as_str(), places[position])));
    }
    let mut placed: Vec<_> = places.into_iter().zip(std::mem::take(&mut graph.nodes)).collect();
    placed.sort_by_key(|(place, _)| *place);
    graph.nodes = placed.into_iter().map(|(_, node)| node).collect();
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{graph, node, operators, weights};

    fn two_layers() -> Graph {
        let constants = [("w1", weights(&[2, 2])), ("w2", weights(&[2, 2])), ("unused", weights(&[2]))];
        let nodes =
            [node("w1_grad = Gemm x w1"), node("b = Gemm w1_grad w2"), node("loss = ReduceSum b").with("keepdims", 0)];
        graph(&[2], &constants, nodes)
    }

    fn products_for(parameters: &[&str]) -> (usize, Vec<String>) {
        let parameters: Vec<String> = parameters.iter().map(|name| name.to_string()).collect();
        let (graph, reached) =
            differentiate(&two_layers(), "loss", &parameters, &["x".into()], &Default::default()).unwrap();
        graph.clone().sort().unwrap();
        (operators(&graph).iter().filter(|&&kind| kind == "Gemm").count() - 2, reached)
    }

    #[test]
    fn a_gradient_can_be_finished_before_the_next_product() {
        let lines = ["a = Gemm x w", "b = Gemm a w", "size = Size w", "c = Div a size", "d = Neg b"];
        let mut graph = graph(&[2], &[("w", weights(&[2, 2]))], lines.map(node));
        finish_gradients_early(&mut graph);
        assert_eq!(operators(&graph), ["Gemm", "Size", "Div", "Gemm", "Neg"]);
    }

    #[test]
    fn only_the_needed_gradients_are_written() {
        assert_eq!(products_for(&["w2"]).0, 1);
        assert_eq!(products_for(&["w1"]).0, 2);
        assert_eq!(products_for(&["w1", "w2", "unused"]), (3, vec!["w1".into(), "w2".into()]));
    }
}
