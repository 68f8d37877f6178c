//! Adds a loss to a graph: the input `labels` or `target`, and the outputs `loss` and `loss_terms`.

mod distances;
mod distill;
mod head;
mod held;
mod kinds;
mod labelled;
mod options;
mod reads;
mod squeeze;
mod teacher_values;
mod weights;
mod writer;

use std::collections::HashSet;

use anyhow::{Result, ensure};
use indexmap::IndexSet;
use qat_graph::operators::{Role, role};
use qat_graph::{Builder, DType, Facts, Graph, Node, UseDef, ValueInfo};

use crate::backward::gradient_name;
use crate::graph_analysis::GraphAnalysis;
use crate::normalize::fact_of_end;
use crate::rewrite::free_names;
pub use head::Head;
pub use held::has_unread_outputs;
pub use options::{LossKind, LossOptions, NO_CLASSES};
pub use reads::read_values;
pub use teacher_values::{is_teachers, teacher_hidden_state, teacher_last_values};
pub use weights::Weighting;
pub use writer::Distillation;
use writer::LossWriter;

/// The name of the output that holds the mean loss.
pub const LOSS: &str = "loss";
/// The name of the output that holds the number of terms in that mean.
pub const LOSS_TERMS: &str = "loss_terms";

/// A graph with a loss, and what that loss reads.
#[derive(Debug)]
pub struct WithLoss {
    /// The graph. It returns `loss` and `loss_terms` before its other outputs.
    pub graph: Graph,
    /// What the loss reads. There are none if the model computes its own loss.
    pub heads: Vec<Head>,
    /// The outputs without labels that are held to the teacher's.
    pub held: Vec<Head>,
    /// The outputs of the quantizers whose results the loss reads, seen through casts, reshapes and
    /// transposes.
    pub last_quantizers: HashSet<String>,
}

/// Adds a loss to the graph of `source`. Every value that the loss reads becomes an output, so that
/// it can be scored. With `distillation`, that graph holds the teacher too.
pub fn add_loss(
    source: &GraphAnalysis,
    options: &LossOptions,
    distillation: Option<&Distillation>,
) -> Result<WithLoss> {
    let source_graph = source.use_def.graph;
    let source_outputs = source_graph.output_names();
    let read = read_values(source, options)?;

    let mut graph = squeeze::with_fixed_axes(source_graph, source.facts)?;
    for name in read
        .iter()
        .filter(|name| !source_outputs.contains(&name.as_str()))
    {
        graph
            .outputs
            .push(fact_of_end(source_graph, source.facts, name)?.to_info(name));
    }
    let own_loss = match source.named_loss(&options.on) {
        Some(name) => Some(take_own_loss(&mut graph, source.facts, name)?),
        None => None,
    };
    let expected = if own_loss.is_some() {
        Vec::new()
    } else {
        expected_inputs(&read, options)
    };
    free_names(
        &mut graph,
        &[&[LOSS.into(), LOSS_TERMS.into()], &expected[..]].concat(),
    )?;

    // Most graphs have only gained outputs so far, which changes no fact.
    let has_same_values = graph.nodes == source_graph.nodes
        && graph
            .initializers
            .keys()
            .eq(source_graph.initializers.keys());
    let new_facts = if has_same_values {
        None
    } else {
        Some(Facts::of(&graph)?)
    };
    let analysis = match &new_facts {
        Some(facts) => GraphAnalysis::new(&graph, facts),
        None => source.with_other_outputs(&graph),
    };

    let b = Builder::beside(&graph);
    b.enter(LOSS);
    let own_outputs = graph
        .outputs
        .iter()
        .take_while(|info| source_outputs.contains(&info.name.as_str()))
        .count();
    let writer = LossWriter {
        analysis: &analysis,
        options,
        b: &b,
        distillation,
        own_outputs,
    };
    let main = match (&own_loss, options.kind) {
        (Some(name), _) => writer.own_loss(name),
        (None, LossKind::Distill) => writer.distillation_loss(&read)?,
        (None, LossKind::External) => writer.external_loss(&read, &expected)?,
        (None, _) => writer.label_loss(&read, &expected)?,
    };
    let judged = held::judged_values(&analysis, &read, own_loss.as_deref());
    let (held, distances): (Vec<Head>, Vec<String>) =
        writer.held_outputs(&judged)?.into_iter().unzip();
    b.define(LOSS, &writer.sum([main.mean].into_iter().chain(distances)));
    b.define(LOSS_TERMS, &main.count);

    let loss_nodes = b.take_nodes();
    let last_quantizers = last_quantizers(
        &analysis.use_def,
        loss_nodes.iter().flat_map(Node::reads).chain(judged),
    );
    let teacher_outputs = teacher_outputs(&main.heads, analysis.facts);
    let loss_outputs = [
        ValueInfo::new(LOSS, DType::Float32, []),
        ValueInfo::new(LOSS_TERMS, DType::Int64, []),
    ];
    graph.outputs.splice(..0, loss_outputs);
    graph.outputs.extend(teacher_outputs);
    graph.inputs.extend(main.inputs);
    graph.nodes.extend(loss_nodes);
    Ok(WithLoss {
        graph,
        heads: main.heads,
        held,
        last_quantizers,
    })
}

/// Takes the model's own loss from its outputs, and gives it a new name, as it is often called
/// `loss`. Returns the new name.
fn take_own_loss(graph: &mut Graph, facts: &Facts, name: &str) -> Result<String> {
    ensure!(
        facts[name].dtype.is_float(),
        "`loss_on` '{name}' is not a float"
    );
    ensure!(
        graph.inputs.iter().all(|info| info.name != name),
        "`loss_on` '{name}' is an input of the model"
    );
    let renamed = Builder::beside(graph).fresh(name);
    graph.outputs.retain(|info| info.name != name);
    for node in &mut graph.nodes {
        node.rename_values(&|other| (other == name).then(|| renamed.clone()));
    }
    Ok(renamed)
}

/// Names the inputs that hold the labels, targets or gradients of the values that the loss reads.
fn expected_inputs(read: &[String], options: &LossOptions) -> Vec<String> {
    let noun = |name: &str| options.kind_for(name).expected_name();
    match options.kind {
        LossKind::Distill => Vec::new(),
        LossKind::External => read.iter().map(|name| gradient_name(name)).collect(),
        _ if read.len() == 1 => vec![noun(&read[0]).into()],
        _ => read
            .iter()
            .map(|name| format!("{name}_{}", noun(name)))
            .collect(),
    }
}

/// Returns the outputs of the FakeQuant nodes that give these values, seen through casts, reshapes
/// and transposes.
fn last_quantizers<'a>(
    use_def: &UseDef<'a>,
    values: impl Iterator<Item = &'a str>,
) -> HashSet<String> {
    let rearranges =
        |node: &Node| role(node) == Role::Reshape || node.is_any(&["Cast", "Transpose"]);
    let origins = values.map(|name| use_def.trace_back(name, rearranges).0);
    origins
        .filter(|name| {
            use_def
                .producer(name)
                .is_some_and(|node| node.is("qat.FakeQuant"))
        })
        .map(String::from)
        .collect()
}

/// Declares the float model's values for these heads as outputs, each once.
fn teacher_outputs(heads: &[Head], facts: &Facts) -> Vec<ValueInfo> {
    let names: IndexSet<&String> = heads
        .iter()
        .filter_map(|head| head.float_output.as_ref())
        .collect();
    names
        .into_iter()
        .map(|name| facts[name].to_info(name))
        .collect()
}

#[cfg(test)]
mod tests {
    use qat_graph::Extent;

    use super::*;
    use crate::testing::{graph, node, weights};

    fn with_loss(kind: LossKind, classes: usize, tail: &str) -> Result<(Graph, Vec<Head>)> {
        let nodes = [
            node("loss = MatMul x w"),
            node(tail),
            node("y = Identity p"),
        ];
        let added = added_to(
            &graph(&[7, 4], &[("w", weights(&[4, classes]))], nodes),
            kind,
        )?;
        Ok((added.graph, added.heads))
    }

    fn added_to(graph: &Graph, kind: LossKind) -> Result<WithLoss> {
        let facts = Facts::of(graph)?;
        add_loss(
            &GraphAnalysis::new(graph, &facts),
            &LossOptions {
                kind,
                ..LossOptions::default()
            },
            None,
        )
    }

    #[test]
    fn labels_have_the_shape_of_the_output_without_its_class_axis() {
        let (graph, heads) = with_loss(LossKind::CrossEntropy, 3, "p = Relu loss").unwrap();
        assert_eq!(
            (graph.inputs[1].name.as_str(), graph.inputs[1].show_shape()),
            ("labels", "[?, 7]".into())
        );
        assert_eq!(
            (graph.output_names(), heads[0].class_axis),
            (vec!["loss", "loss_terms", "y"], Some(2))
        );
        assert!(Facts::of(&graph).unwrap()["loss"].shape.is_empty());
    }

    #[test]
    fn computed_shapes_hide_neither_the_class_axis_nor_a_fixed_batch() {
        let nodes = [
            "h = MatMul x w",
            "sizes = Shape h",
            "same = Max sizes sizes",
            "y = Reshape h same",
        ];
        let mut source = graph(&[7, 4], &[("w", weights(&[4, 3]))], nodes.map(node));
        source.inputs[0].shape = Some(vec![Extent::Fixed(1), Extent::Unknown, Extent::Fixed(4)]);
        let WithLoss { graph, heads, .. } = added_to(&source, LossKind::CrossEntropy).unwrap();
        assert_eq!(
            (graph.inputs[1].show_shape(), heads[0].class_axis),
            ("[1, ?]".into(), Some(2))
        );
    }

    #[test]
    fn only_classification_losses_read_logits() {
        for (kind, tail, logits_of) in [
            (LossKind::CrossEntropy, "p = Softmax loss", Some("Softmax")),
            (LossKind::BceWithLogits, "p = Sigmoid loss", Some("Sigmoid")),
            (LossKind::Mse, "p = Sigmoid loss", None),
        ] {
            let (mut graph, heads) = with_loss(kind, 3, tail).unwrap();
            assert_eq!(heads[0].logits_of.as_deref(), logits_of);
            graph.outputs.truncate(1);
            graph.prune();
            assert_eq!(
                graph.defined_names().any(|name| name == "p"),
                logits_of.is_none()
            );
        }
    }

    #[test]
    fn cross_entropy_over_one_class_is_refused() {
        let error = with_loss(LossKind::CrossEntropy, 1, "p = Relu loss").unwrap_err();
        assert!(error.to_string().contains("`loss=bce-with-logits`"));
    }
}
