//! Adds a loss: the input `labels` or `target`, and the outputs `loss` and `loss_terms`.

mod distill;
mod held;
mod kinds;
mod labelled;
mod squeeze;
mod weights;

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};
use indexmap::IndexSet;
use qat_graph::operators::loss::IGNORED_LABEL;
use qat_graph::operators::{Role, role};
use qat_graph::{Builder, DType, Facts, Graph, Links, Node, Tensor, ValueInfo};
use serde::{Deserialize, Serialize};

use crate::anatomy::{Anatomy, Meaning, Profile, keeps_values};
use crate::backward::gradient_name;
use crate::normalize::Scope;
use crate::rewrite::free_names;

pub use distill::Distillation;
pub use held::has_unread_outputs;
pub use weights::Weighting;

pub const LOSS: &str = "loss";
pub const LOSS_TERMS: &str = "loss_terms";

/// Part of the artifact format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LossKind {
    #[default]
    CrossEntropy,
    Mse,
    L1,
    BceWithLogits,
    /// Against the float model alone.
    Distill,
    /// The model computes it.
    Own,
    /// The caller computes it, and gives the gradients of the outputs.
    External,
}

impl LossKind {
    pub fn reads_labels(self) -> bool {
        !matches!(self, Self::Distill | Self::Own | Self::External)
    }
}

#[derive(Clone, Debug, Default)]
pub struct LossOptions {
    pub kind: LossKind,
    pub class_axis: Option<i64>,
    /// The values that the loss reads; none means the first output.
    pub on: Vec<String>,
    /// How some outputs are imitated, whatever the graph says; `None` for not at all.
    pub distill: Vec<(String, Option<Meaning>)>,
    /// See [`Weighting::classes`].
    pub class_weights: Vec<f32>,
    /// See [`Scope::fixed_inputs`].
    pub fixed_inputs: Vec<(String, String)>,
}

impl LossOptions {
    pub fn scope(&self) -> Scope {
        Scope { fixed_inputs: self.fixed_inputs.clone(), ends: self.on.clone(), is_whole: false }
    }
}

/// An output that the loss reads. Part of the artifact format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Head {
    pub output: String,
    /// The input that holds its labels or targets, unless it only imitates the float model.
    pub expected: Option<String>,
    /// For cross-entropy.
    pub class_axis: Option<usize>,
    /// `Softmax` or `Sigmoid`, if the output comes from one and the loss reads its input instead.
    pub logits_of: Option<String>,
    /// The output of the eval graph that holds the float model's value for it.
    pub float_output: Option<String>,
    /// With a float model, how the two are compared.
    pub profile: Option<Profile>,
    pub class_count: Option<usize>,
    /// Whether a text is its own labels, one token later.
    pub predicts_next_token: bool,
    /// The value by which a label loss multiplies its terms.
    pub term_weights: Option<String>,
}

impl Head {
    pub fn check_class_weights(&self, kind: LossKind, weights: &[f32]) -> Result<()> {
        if weights.is_empty() {
            return Ok(());
        }
        let classes = match kind {
            LossKind::CrossEntropy => self.class_count.unwrap_or(weights.len()),
            LossKind::BceWithLogits => 2,
            _ => anyhow::bail!("--class-weights is for the losses cross-entropy and bce-with-logits"),
        };
        let (given, output) = (weights.len(), &self.output);
        ensure!(given == classes, "--class-weights has {given} numbers, but '{output}' has {classes} classes");
        let are_valid = weights.iter().all(|weight| *weight >= 0.0 && weight.is_finite())
            && weights.iter().any(|weight| *weight > 0.0);
        ensure!(are_valid, "--class-weights is {weights:?}, but each must be 0 or more, and one above 0");
        Ok(())
    }

    /// The class that the output gives for each term. The first of equal maxima wins.
    pub fn classes(&self, output: &Tensor) -> Option<Vec<i64>> {
        let (axis, values) = (self.class_axis.filter(|&axis| axis < output.shape().len())?, output.to_f32());
        let (classes, inner) = (output.shape()[axis], output.shape()[axis + 1..].iter().product::<usize>());
        let best = |term: usize| {
            let score = |class: usize| values[(term / inner * classes + class) * inner + term % inner];
            (1..classes).fold(0, |best, class| if score(class) > score(best) { class } else { best }) as i64
        };
        Some((0..values.len() / classes.max(1)).map(best).collect())
    }
}

/// A graph that returns `loss` and `loss_terms` before its other outputs.
#[derive(Debug)]
pub struct WithLoss {
    pub graph: Graph,
    /// What the loss reads. There are none if the model computes its own loss.
    pub heads: Vec<Head>,
    /// The outputs without labels that are held to the teacher's.
    pub held: Vec<Head>,
    /// The outputs of the quantizers whose results the loss reads, seen through casts, reshapes and transposes.
    pub last_quantizers: HashSet<String>,
}

/// Adds the loss to a graph. Every value that it reads becomes an output, so that it can be scored.
pub fn add_loss(
    source_anatomy: &Anatomy,
    options: &LossOptions,
    distillation: Option<&Distillation>,
) -> Result<WithLoss> {
    let source = source_anatomy.links.graph;
    let source_facts = source_anatomy.facts;
    let read = read_values(source_anatomy, options)?;
    let mut graph = squeeze::with_fixed_axes(source, source_facts)?;
    let outputs = source.output_names();
    for name in read.iter().filter(|name| !outputs.contains(&name.as_str())) {
        let fact = source_facts
            .get(name)
            .with_context(|| format!("--loss-on '{name}' names no value of the model; its outputs are {outputs:?}"))?;
        graph.outputs.push(fact.to_info(name));
    }
    let own_loss = source_anatomy.named_loss(&options.on).map(|name| take_own_loss(&mut graph, source_facts, name));
    let own_loss = own_loss.transpose()?;
    let expected = if own_loss.is_some() { Vec::new() } else { expected_inputs(&read, options.kind) };
    free_names(&mut graph, &[&[LOSS.into(), LOSS_TERMS.into()], &expected[..]].concat())?;

    // Most graphs have only gained outputs so far, which changes no fact.
    let inferred;
    let anatomy = if graph.nodes == source.nodes && graph.initializers.keys().eq(source.initializers.keys()) {
        source_anatomy.with_other_outputs(&graph)
    } else {
        inferred = Facts::of(&graph)?;
        Anatomy::new(&graph, &inferred)
    };
    let facts = anatomy.facts;
    let b = Builder::beside(&graph);
    b.enter(LOSS);
    let own_outputs = graph.outputs.iter().take_while(|info| outputs.contains(&info.name.as_str())).count();
    let writer = Writer { anatomy: &anatomy, options, b: &b, distillation, own_outputs };
    let main = match (&own_loss, options.kind) {
        (Some(name), _) => writer.own_loss(name),
        (None, LossKind::Distill) => writer.distillation_loss(&read)?,
        (None, LossKind::External) => writer.external_loss(&read, &expected)?,
        (None, _) => writer.label_loss(&read, &expected)?,
    };

    let judged = held::judged_values(&anatomy, &read, own_loss.as_deref());
    let (held, distances): (Vec<Head>, Vec<String>) = writer.held_outputs(&judged)?.into_iter().unzip();
    b.define(LOSS, &sum(&b, [main.mean].into_iter().chain(distances)));
    b.define(LOSS_TERMS, &main.count);

    let loss_nodes = b.take_nodes();
    let last_quantizers = last_quantizers(&anatomy.links, loss_nodes.iter().flat_map(Node::reads).chain(judged));
    let float_outputs: IndexSet<&String> = main.heads.iter().flat_map(|head| &head.float_output).collect();
    let float_outputs: Vec<ValueInfo> = float_outputs.into_iter().map(|name| facts[name].to_info(name)).collect();
    graph.outputs.extend(float_outputs);
    graph.outputs.splice(..0, [ValueInfo::new(LOSS, DType::Float32, []), ValueInfo::new(LOSS_TERMS, DType::Int64, [])]);
    graph.inputs.extend(main.inputs);
    graph.nodes.extend(loss_nodes);
    Ok(WithLoss { graph, heads: main.heads, held, last_quantizers })
}

/// The names of the inputs that hold the labels, targets or gradients of the values that the loss reads.
fn expected_inputs(read: &[String], kind: LossKind) -> Vec<String> {
    let noun = if kind == LossKind::CrossEntropy { "labels" } else { "target" };
    let input = |name: &String| match kind {
        LossKind::Distill => None,
        LossKind::External => Some(gradient_name(name)),
        _ if read.len() == 1 => Some(noun.into()),
        _ => Some(format!("{name}_{noun}")),
    };
    read.iter().filter_map(input).collect()
}

/// The outputs of the FakeQuant nodes that give these values, seen through casts, reshapes and transposes.
fn last_quantizers<'a>(links: &Links<'a>, values: impl Iterator<Item = &'a str>) -> HashSet<String> {
    let rearranges = |node: &Node| role(node) == Role::Reshape || node.is_any(&["Cast", "Transpose"]);
    let origins = values.map(|name| links.trace_back(name, rearranges).0);
    origins.filter(|name| links.producer(name).is_some_and(|node| node.is("qat.FakeQuant"))).map(String::from).collect()
}

fn sum(b: &Builder, parts: impl IntoIterator<Item = String>) -> String {
    parts.into_iter().reduce(|sum, part| b.add(&sum, &part)).unwrap_or_default()
}

/// The values that the loss reads.
pub fn read_values(anatomy: &Anatomy, options: &LossOptions) -> Result<Vec<String>> {
    let (outputs, is_distill) = (anatomy.links.graph.output_names(), options.kind == LossKind::Distill);
    ensure!(
        options.kind.reads_labels() || options.class_weights.is_empty(),
        "--class-weights is for the losses cross-entropy and bce-with-logits"
    );
    let first = outputs[0];
    // The greatest scores alone are no classes, though a regression may well read them.
    let is_selected = || {
        let maker = anatomy.links.producer(anatomy.links.trace_back(first, keeps_values).0);
        options.kind == LossKind::CrossEntropy && maker.is_some_and(|node| node.is("TopK"))
    };
    let mut read: IndexSet<&str> = match options.on[..] {
        [] if !options.kind.reads_labels() => anatomy.compared(&outputs).into_iter().collect(),
        [] if !anatomy.facts[first].dtype.is_float() || is_selected() || anatomy.is_cache(first) => {
            IndexSet::from([anatomy.compared(&outputs).first().copied().unwrap_or(first)])
        }
        [] => IndexSet::from([first]),
        _ => options.on.iter().map(String::as_str).collect(),
    };
    for (name, meaning) in &options.distill {
        let is_known = anatomy.facts.get(name).is_some_and(|fact| fact.dtype.is_float());
        ensure!(is_known, "--distill '{name}' names no float value of the model; its outputs are {outputs:?}");
        if is_distill {
            _ = if meaning.is_some() { read.insert(name) } else { read.shift_remove(name.as_str()) };
        } else {
            ensure!(
                options.kind.reads_labels() && !read.contains(name.as_str()),
                "--distill says how outputs are imitated without labels, but the loss reads '{name}'; add `--loss distill`"
            );
        }
    }
    ensure!(!read.is_empty(), "the model has no float output that a loss could read; name a value with --loss-on");
    Ok(read.into_iter().map(str::to_owned).collect())
}

/// Takes the model's own loss from its outputs, and gives it a new name, as it is often called `loss`. Returns that.
fn take_own_loss(graph: &mut Graph, facts: &Facts, name: &str) -> Result<String> {
    ensure!(facts[name].dtype.is_float(), "--loss-on '{name}' is not a float");
    ensure!(graph.inputs.iter().all(|info| info.name != name), "--loss-on '{name}' is an input of the model");
    let renamed = Builder::beside(graph).fresh(name);
    graph.outputs.retain(|info| info.name != name);
    graph.nodes.iter_mut().for_each(|node| node.rename_values(&|other| (other == name).then(|| renamed.clone())));
    Ok(renamed)
}

fn counted(b: &Builder, labels: &str) -> String {
    b.op("Not", &[&b.op("Equal", &[labels, &b.int(IGNORED_LABEL)])])
}

struct Writer<'a> {
    anatomy: &'a Anatomy<'a>,
    options: &'a LossOptions,
    b: &'a Builder,
    distillation: Option<&'a Distillation<'a>>,
    /// How many of the graph's outputs are the model's own.
    own_outputs: usize,
}

#[cfg(test)]
mod tests {
    use qat_graph::Extent;

    use super::*;
    use crate::testing::{graph, node, weights};

    fn with_loss(kind: LossKind, classes: usize, tail: &str) -> Result<(Graph, Vec<Head>)> {
        let nodes = [node("loss = MatMul x w"), node(tail), node("y = Identity p")];
        let added = added_to(&graph(&[7, 4], &[("w", weights(&[4, classes]))], nodes), kind)?;
        Ok((added.graph, added.heads))
    }

    fn added_to(graph: &Graph, kind: LossKind) -> Result<WithLoss> {
        let facts = Facts::of(graph)?;
        add_loss(&Anatomy::new(graph, &facts), &LossOptions { kind, ..LossOptions::default() }, None)
    }

    #[test]
    fn labels_have_the_shape_of_the_output_without_its_class_axis() {
        let (graph, heads) = with_loss(LossKind::CrossEntropy, 3, "p = Relu loss").unwrap();
        assert_eq!((graph.inputs[1].name.as_str(), graph.inputs[1].show_shape()), ("labels", "[?, 7]".into()));
        assert_eq!((graph.output_names(), heads[0].class_axis), (vec!["loss", "loss_terms", "y"], Some(2)));
        assert!(Facts::of(&graph).unwrap()["loss"].shape.is_empty());
    }

    #[test]
    fn computed_shapes_hide_neither_the_class_axis_nor_a_fixed_batch() {
        let nodes = ["h = MatMul x w", "sizes = Shape h", "same = Max sizes sizes", "y = Reshape h same"];
        let mut source = graph(&[7, 4], &[("w", weights(&[4, 3]))], nodes.map(node));
        source.inputs[0].shape = Some(vec![Extent::Fixed(1), Extent::Unknown, Extent::Fixed(4)]);
        let WithLoss { graph, heads, .. } = added_to(&source, LossKind::CrossEntropy).unwrap();
        assert_eq!((graph.inputs[1].show_shape(), heads[0].class_axis), ("[1, ?]".into(), Some(2)));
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
            assert_eq!(graph.defined_names().any(|name| name == "p"), logits_of.is_none());
        }
    }

    #[test]
    fn cross_entropy_over_one_class_is_refused() {
        let error = with_loss(LossKind::CrossEntropy, 1, "p = Relu loss").unwrap_err();
        assert!(error.to_string().contains("--loss bce-with-logits"));
    }
}
