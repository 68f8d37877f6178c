//! Adds a loss: the input `labels` or `target`, and the outputs `loss` and `loss_terms`.

mod distill;
mod labelled;
mod squeeze;
mod weights;

use anyhow::{Context, Result, ensure};
use indexmap::IndexSet;
use qat_graph::operators::loss::IGNORED_LABEL;
use qat_graph::{Builder, DType, Facts, Graph, Tensor, ValueInfo};
use serde::{Deserialize, Serialize};

use crate::anatomy::{Anatomy, Meaning, Profile, keeps_values};
use crate::backward::gradient_name;
use crate::normalize::Scope;
use crate::rewrite::free_names;
use labelled::Written;

pub use distill::Distillation;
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

/// Every value that the loss reads becomes an output, so that it can be scored. There are no heads if the model
/// computes its own loss.
pub fn add_loss(
    source: &Graph,
    options: &LossOptions,
    distillation: Option<&Distillation>,
) -> Result<(Graph, Vec<Head>)> {
    let (mut graph, facts) = (squeeze::with_fixed_axes(source)?, Facts::of(source)?);
    let own_outputs = source.outputs.len();
    let read = read_values(&Anatomy::new(source, &facts), options)?;
    for name in read.iter().filter(|name| !source.output_names().contains(&name.as_str())) {
        let outputs = source.output_names();
        let fact = facts
            .get(name)
            .with_context(|| format!("--loss-on '{name}' names no value of the model; its outputs are {outputs:?}"))?;
        graph.outputs.push(fact.to_info(name));
    }
    if let [only] = read.as_slice()
        && !options.on.is_empty()
        && facts[only].count() == Some(1)
        && facts[only].rank() <= 1
    {
        ensure!(facts[only].dtype.is_float(), "--loss-on '{only}' is not a float");
        return Ok((add_own_loss(graph, only)?, Vec::new()));
    }

    let noun = if options.kind == LossKind::CrossEntropy { "labels" } else { "target" };
    let expected = read.iter().filter(|_| options.kind != LossKind::Distill).map(|name| match options.kind {
        LossKind::External => gradient_name(name),
        _ if read.len() == 1 => noun.into(),
        _ => format!("{name}_{noun}"),
    });
    let expected: Vec<String> = expected.collect();
    free_names(&mut graph, &[&[LOSS.into(), LOSS_TERMS.into()], &expected[..]].concat())?;

    let (facts, b) = (Facts::of(&graph)?, Builder::beside(&graph));
    b.enter(LOSS);
    let writer = Writer { anatomy: &Anatomy::new(&graph, &facts), options, b: &b, distillation, own_outputs };
    let sum = |parts: Vec<String>| parts.into_iter().reduce(|sum, part| b.add(&sum, &part)).unwrap_or_default();
    let (heads, inputs, loss, count): (Vec<Head>, Vec<ValueInfo>, _, _) = match options.kind {
        LossKind::Distill => {
            let teacher =
                distillation.context("the loss 'distill' needs the float model; name it with --float-model")?.teacher;
            let (heads, means) = read.iter().map(|name| writer.imitation(teacher, name)).collect::<Result<_>>()?;
            (heads, Vec::new(), sum(means), sample_count(&graph, &b))
        }
        // The gradient of this sum of products, for each output, is what the caller gave.
        LossKind::External => {
            let pairs = || read.iter().zip(&expected);
            let product = |at: usize| {
                let (name, gradient) = (&read[at], &expected[at]);
                ensure!(facts[name].dtype.is_float(), "'{name}' is {}, and has no gradient", facts[name].dtype);
                Ok(b.sum_all(&b.mul(&writer.loss_input(name, options.kind), gradient)))
            };
            let head = |(name, gradient): (&String, &String)| Head {
                output: name.clone(),
                expected: Some(gradient.clone()),
                ..Head::default()
            };
            let inputs = pairs().map(|(name, gradient)| facts[name].with_dtype(DType::Float32).to_info(gradient));
            let products = (0..read.len()).map(product).collect::<Result<_>>()?;
            (pairs().map(head).collect(), inputs.collect(), sum(products), sample_count(&graph, &b))
        }
        _ => {
            let written: Vec<Written> = read
                .iter()
                .zip(&expected)
                .map(|(name, expected)| writer.head(name, expected))
                .collect::<Result<_>>()?;
            let count = sum(written.iter().map(|head| head.count.clone()).collect());
            let divisor = b.cast(&b.op("Max", &[&count, &b.int(1)]), DType::Float32);
            let loss = b.div(&sum(written.iter().map(|head| b.sum_all(&head.terms)).collect()), &divisor);
            let (heads, inputs) = written.into_iter().map(|written| (written.head, written.input)).unzip();
            (heads, inputs, loss, count)
        }
    };
    let float_outputs: IndexSet<&String> = heads.iter().flat_map(|head| &head.float_output).collect();
    graph.outputs.extend(float_outputs.into_iter().map(|name| facts[name].to_info(name)));
    graph.inputs.extend(inputs);
    Ok((with_loss_outputs(graph, &b, &loss, &count), heads))
}

/// The values that the loss reads.
pub fn read_values(anatomy: &Anatomy, options: &LossOptions) -> Result<Vec<String>> {
    let (outputs, is_distill) = (anatomy.links.graph.output_names(), options.kind == LossKind::Distill);
    ensure!(
        is_distill || options.distill.is_empty(),
        "--distill says how outputs are imitated without labels; add `--loss distill`"
    );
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
        _ = if meaning.is_some() { read.insert(name) } else { read.shift_remove(name.as_str()) };
    }
    ensure!(!read.is_empty(), "the model has no float output that a loss could read; name a value with --loss-on");
    Ok(read.into_iter().map(str::to_owned).collect())
}

fn sample_count(graph: &Graph, b: &Builder) -> String {
    let batched = graph.inputs.iter().find(|info| info.shape.as_ref().is_some_and(|shape| !shape.is_empty()));
    batched.map_or_else(|| b.int(1), |info| b.gather(&b.shape(&info.name), &b.int(0), 0))
}

/// Each sample counts as one term.
fn add_own_loss(mut graph: Graph, name: &str) -> Result<Graph> {
    let own = Builder::beside(&graph).fresh(name);
    graph.outputs.retain(|info| info.name != name);
    ensure!(graph.inputs.iter().all(|info| info.name != name), "--loss-on '{name}' is an input of the model");
    graph.nodes.iter_mut().for_each(|node| node.rename_values(&|other| (other == name).then(|| own.clone())));
    free_names(&mut graph, &[LOSS.into(), LOSS_TERMS.into()])?;
    let b = Builder::beside(&graph);
    b.enter(LOSS);
    let count = sample_count(&graph, &b);
    Ok(with_loss_outputs(graph, &b, &b.reshape(&b.cast(&own, DType::Float32), &b.ints(&[])), &count))
}

fn with_loss_outputs(mut graph: Graph, b: &Builder, loss: &str, count: &str) -> Graph {
    b.define(LOSS, loss);
    b.define(LOSS_TERMS, count);
    graph.nodes.extend(b.take_nodes());
    graph.outputs.splice(..0, [ValueInfo::new(LOSS, DType::Float32, []), ValueInfo::new(LOSS_TERMS, DType::Int64, [])]);
    graph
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
        add_loss(
            &graph(&[7, 4], &[("w", weights(&[4, classes]))], nodes),
            &LossOptions { kind, ..LossOptions::default() },
            None,
        )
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
        let (graph, heads) = add_loss(&source, &LossOptions::default(), None).unwrap();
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
