//! Adds a loss: the input `labels` or `target`, and the outputs `loss` and `loss_terms`.

mod class_axis;
mod distill;
mod squeeze;

use anyhow::{Context, Result, ensure};
use indexmap::IndexSet;
use qat_graph::operators::loss::IGNORED_LABEL;
use qat_graph::operators::{self, Role};
use qat_graph::{Builder, DType, Extent, Facts, Graph, Links, Node, Tensor, ValueInfo};
use serde::{Deserialize, Serialize};

use crate::normalize::probe;
use crate::rewrite::free_names;
pub use distill::Distillation;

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
}

#[derive(Clone, Debug, Default)]
pub struct LossOptions {
    pub kind: LossKind,
    pub class_axis: Option<i64>,
    /// The values that the loss reads; none means the first output.
    pub on: Vec<String>,
}

/// An output that the loss reads. Part of the artifact format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Head {
    pub output: String,
    /// The input that holds its labels or targets, unless it only imitates the float model.
    pub expected: Option<String>,
    /// For cross-entropy.
    pub class_axis: Option<usize>,
    /// `Softmax` or `Sigmoid`, if the output comes from one and the loss reads its input instead.
    pub logits_of: Option<String>,
    /// The output of the eval graph that holds the float model's value for it.
    #[serde(default)]
    pub float_output: Option<String>,
}

impl Head {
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
    let (all, is_unlabelled) = (source.outputs.iter().map(|info| &info.name), options.kind == LossKind::Distill);
    let read: IndexSet<&String> = match options.on[..] {
        [] if is_unlabelled => all.filter(|name| facts[name].dtype.is_float()).collect(),
        [] => all.take(1).collect(),
        _ => options.on.iter().collect(),
    };
    ensure!(!read.is_empty(), "the model has no float output to compare with the float model's");
    for &name in read.iter().filter(|name| !source.output_names().contains(&name.as_str())) {
        let outputs = source.output_names();
        let fact = facts
            .get(name)
            .with_context(|| format!("--loss-on '{name}' names no value of the model; its outputs are {outputs:?}"))?;
        graph.outputs.push(fact.to_info(name));
    }
    if !options.on.is_empty() && read.len() == 1 && facts[read[0]].count() == Some(1) && facts[read[0]].rank() <= 1 {
        ensure!(facts[read[0]].dtype.is_float(), "--loss-on '{}' is not a float", read[0]);
        return Ok((add_own_loss(graph, read[0])?, Vec::new()));
    }

    let noun = if options.kind == LossKind::CrossEntropy { "labels" } else { "target" };
    let expected = read.iter().map(|name| if read.len() == 1 { noun.into() } else { format!("{name}_{noun}") });
    let expected: Vec<String> = expected.filter(|_| !is_unlabelled).collect();
    free_names(&mut graph, &[&[LOSS.into(), LOSS_TERMS.into()], &expected[..]].concat())?;
    let (facts, links, b) = (Facts::of(&graph)?, Links::new(&graph), Builder::beside(&graph));
    b.enter(LOSS);
    let writer =
        Writer { facts: &facts, links: &links, options, b: &b, distillation, own_outputs: source.outputs.len() };
    let sum = |parts: Vec<String>| parts.into_iter().reduce(|sum, part| b.add(&sum, &part)).unwrap_or_default();
    let (heads, inputs, loss, count): (Vec<Head>, Vec<ValueInfo>, _, _) = if is_unlabelled {
        let teacher =
            distillation.context("the loss 'distill' needs the float model; name it with --float-model")?.teacher;
        let (heads, means) = read.iter().map(|name| writer.imitation(teacher, name)).collect::<Result<_>>()?;
        (heads, Vec::new(), sum(means), sample_count(&graph, &b))
    } else {
        let written: Vec<Written> =
            read.iter().zip(&expected).map(|(name, expected)| writer.head(name, expected)).collect::<Result<_>>()?;
        let count = sum(written.iter().map(|head| head.count.clone()).collect());
        let divisor = b.cast(&b.op("Max", &[&count, &b.int(1)]), DType::Float32);
        let loss = b.div(&sum(written.iter().map(|head| b.sum_all(&head.terms)).collect()), &divisor);
        let (heads, inputs) = written.into_iter().map(|written| (written.head, written.input)).unzip();
        (heads, inputs, loss, count)
    };
    let float_outputs: IndexSet<&String> = heads.iter().flat_map(|head| &head.float_output).collect();
    graph.outputs.extend(float_outputs.into_iter().map(|name| facts[name].to_info(name)));
    graph.inputs.extend(inputs);
    Ok((with_loss_outputs(graph, &b, &loss, &count), heads))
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
    facts: &'a Facts,
    links: &'a Links<'a>,
    options: &'a LossOptions,
    b: &'a Builder,
    distillation: Option<&'a Distillation<'a>>,
    /// How many of the graph's outputs are the model's own.
    own_outputs: usize,
}

struct Written {
    head: Head,
    input: ValueInfo,
    /// The loss of each term, and how many of them count.
    terms: String,
    count: String,
}

impl<'a> Writer<'a> {
    /// What a loss of this kind reads for an output.
    fn loss_input(&self, output: &'a str, kind: LossKind) -> String {
        let is_classifier = matches!(kind, LossKind::CrossEntropy | LossKind::BceWithLogits);
        // A float16 output is cast from float32, and the loss takes it from before that.
        let is_rounding = |node: &Node| node.is("Cast") && self.facts[&node.outputs[0]].dtype != DType::Float32;
        let logits = self.logits(output).filter(|_| is_classifier);
        logits.map_or_else(|| self.links.trace_back(output, is_rounding).0.into(), |(logits, _)| logits)
    }

    /// With any share of distillation in its terms.
    fn head(&self, output: &'a str, expected: &str) -> Result<Written> {
        let (mut written, kind, b) = (self.labelled_head(output, expected)?, self.options.kind, self.b);
        let Some(&Distillation { teacher, weight, .. }) = self.distillation.filter(|settings| settings.weight > 0.0)
        else {
            return Ok(written);
        };
        let float = self.counterpart(teacher, output)?;
        let mut terms =
            distill::terms(b, kind, [output, float].map(|name| self.loss_input(name, kind)), written.head.class_axis);
        if kind == LossKind::CrossEntropy {
            terms = b.only_where(&counted(b, expected), &terms);
        }
        written.terms = b.add(&b.scaled(&written.terms, 1.0 - weight), &b.scaled(&terms, weight));
        written.head.float_output = Some(float.into());
        Ok(written)
    }

    fn labelled_head(&self, output: &'a str, expected: &str) -> Result<Written> {
        let (fact, kind, b) = (&self.facts[output], self.options.kind, self.b);
        ensure!(fact.dtype.is_float(), "the loss reads the output '{output}', which is {} and not float", fact.dtype);
        let is_classifier = matches!(kind, LossKind::CrossEntropy | LossKind::BceWithLogits);
        let logits = self.logits(output).filter(|_| is_classifier);
        let y = &self.loss_input(output, kind);
        let mut head = Head {
            output: output.into(),
            expected: Some(expected.into()),
            float_output: None,
            class_axis: None,
            logits_of: logits.as_ref().map(|(_, activation)| activation.op_type.clone()),
        };

        let mut shape: Vec<Extent> = fact.shape.iter().map(|&dim| dim.into()).collect();
        let declared =
            self.links.graph.outputs.iter().find(|info| info.name == output).and_then(|info| info.shape.as_ref());
        for (extent, declared) in shape.iter_mut().zip(declared.into_iter().flatten()) {
            if let (Extent::Unknown, Extent::Named(_)) = (&extent, declared) {
                extent.clone_from(declared);
            }
        }
        if let Some((first, size)) = shape.first_mut().zip(self.tied_batch_size(output, declared)) {
            *first = Extent::Fixed(size);
        }
        if kind == LossKind::CrossEntropy {
            let axis = self.class_axis(output)?;
            head.class_axis = Some(axis);
            shape.remove(axis);
            let terms = b.op_with("qat.CrossEntropy", &[y, expected], &[("axis", axis.into())]);
            let count = b.sum_all(&b.cast(&counted(b, expected), DType::Int64));
            return Ok(Written { head, input: ValueInfo::new(expected, DType::Int64, shape), terms, count });
        }

        // Reshaping refuses a target of another size, which would otherwise broadcast.
        let target = b.reshape(expected, &b.shape(y));
        let error = || b.sub(y, &target);
        let terms = match kind {
            LossKind::Mse => b.op("Pow", &[&error(), &b.float(2.0)]),
            LossKind::L1 => b.op("Abs", &[&error()]),
            _ => b.sub(&b.op("Softplus", &[y]), &b.mul(y, &target)),
        };
        Ok(Written { head, input: ValueInfo::new(expected, DType::Float32, shape), terms, count: b.op("Size", &[y]) })
    }

    /// If the output comes from a Softmax or Sigmoid: that node's input in the output's layout, and the node.
    fn logits(&self, output: &'a str) -> Option<(String, &'a Node)> {
        let rearranges = |node: &Node| operators::role(node) == Role::Reshape || node.is("Transpose");
        let (name, path) =
            self.links.trace_back(output, |node| rearranges(node) || node.is_any(&["qat.FakeQuant", "Cast"]));
        let activation = self.links.producer(name).filter(|node| node.is_any(&["Softmax", "Sigmoid"]))?;
        let logits = path.into_iter().filter(|node| rearranges(node));
        Some((logits.fold(activation.inputs[0].clone(), |x, node| self.b.redo(node, &x)), activation))
    }

    /// Where too few sizes are known to follow an axis through a reshape, made-up ones show it.
    fn find_class_axis(&self, output: &str) -> Option<usize> {
        let under = |facts: &Facts| class_axis::class_axes(self.links.graph, facts).get(output).copied();
        under(self.facts).or_else(|| under(&probe::any_facts(self.links.graph)?))
    }

    /// The first size of an output, if the inputs are tied to a batch size and the output has it too.
    fn tied_batch_size(&self, output: &str, declared: Option<&Vec<Extent>>) -> Option<usize> {
        let mut sizes = self.links.graph.inputs.iter().map(|info| info.shape.as_ref()?.first()?.size());
        let batch = sizes.next()?.filter(|&first| sizes.all(|size| size == Some(first)))?;
        let own = match probe::any_facts(self.links.graph) {
            Some(facts) => *facts[output].shape.first()?,
            None => declared?.first()?.size(),
        };
        own.filter(|&own| own == batch)
    }

    fn class_axis(&self, output: &str) -> Result<usize> {
        let fact = &self.facts[output];
        let shape = qat_graph::show_dims(&fact.shape);
        let axis = match self.options.class_axis {
            Some(axis) => {
                fact.axis(axis).with_context(|| format!("--class-axis does not fit '{output}', of shape {shape}"))?
            }
            None => self.find_class_axis(output).with_context(|| {
                format!(
                    "cannot tell which axis of '{output}', of shape {shape}, holds the classes; name it with \
                     --class-axis, or choose another --loss"
                )
            })?,
        };
        ensure!(
            fact.shape[axis] != Some(1),
            "'{output}', of shape {shape}, has one class on axis {axis}, so cross-entropy would always be 0; \
             use --loss bce-with-logits or mse, or name another --class-axis"
        );
        Ok(axis)
    }
}

#[cfg(test)]
mod tests {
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
