//! Our softmax cross-entropy, term by term, and ONNX's loss operators, for models that compute their own loss.

use anyhow::{Context, Result, ensure};
pub use qat_expr::IGNORED_LABEL;

use super::Declared::{self, Choice, Int};
use super::Operator;
use super::broadcast::agree;
use crate::{Builder, DType, Fact, Node, Site, Tensor, show_dims};

const ONNX_ATTRIBUTES: &[Declared] = &[Int("ignore_index"), Choice("reduction", &["none", "sum", "mean"])];

pub const OPERATORS: &[Operator] = &[
    Operator::composite("NegativeLogLikelihoodLoss", 2..=3, |site, b| Ok(vec![likelihood_loss(site, b, site.name(0))]))
        .attributes(ONNX_ATTRIBUTES)
        .settings(&[2]),
    Operator::composite("SoftmaxCrossEntropyLoss", 2..=3, |site, b| {
        let log_probabilities = b.op_with("LogSoftmax", &[site.name(0)], &[("axis", 1.into())]);
        Ok(vec![likelihood_loss(site, b, &log_probabilities), log_probabilities])
    })
    .outputs(2)
    .attributes(ONNX_ATTRIBUTES)
    .settings(&[2]),
    // Inputs: logits and labels. The output is shaped like the labels, and is 0 where they are ignored.
    Operator::new("qat.CrossEntropy", 2..=2, |site| Ok(vec![terms(site)?]))
        .attributes(&[Int("axis")])
        .gradient_of(&[0], |g, _| Ok(g.op_like("qat.CrossEntropyGrad", &[g.x(0), g.x(1), &g.dy()], g.site.node)))
        .body(|node, b| {
            let (axis, counted, classes) = write_labels(node, b);
            let log_probabilities = b.op_like("LogSoftmax", &[&node.inputs[0]], node);
            let picked = b.op("Neg", &[&b.op_like("GatherElements", &[&log_probabilities, &classes], node)]);
            Ok(vec![b.op("Squeeze", &[&b.only_where(&counted, &picked), &b.ints(&[axis])])])
        }),
    // Inputs: logits, labels and dy.
    Operator::new("qat.CrossEntropyGrad", 3..=3, |site| {
        agree(&terms(site)?.shape, &site.float_input(2)?.shape)?;
        Ok(vec![site.input(0).like()])
    })
    .attributes(&[Int("axis")])
    .body(|node, b| {
        let ((axis, counted, classes), logits) = (write_labels(node, b), &node.inputs[0]);
        let ones = b.filled(&b.shape(&classes), Tensor::scalar(1.0));
        let one_hot = b.op_like("ScatterElements", &[&b.zeros(&b.shape(logits)), &classes, &ones], node);
        let weights = b.only_where(&counted, &b.unsqueeze(&node.inputs[2], &[axis]));
        Ok(vec![b.mul(&b.sub(&b.op_like("Softmax", &[logits], node), &one_hot), &weights)])
    }),
];

/// The classes are on axis 1, and input 2 may weigh them.
fn likelihood_loss(site: &Site, b: &Builder, log_probabilities: &str) -> String {
    let labels = b.cast(site.name(1), DType::Int64);
    let counted = match site.node.int("ignore_index") {
        Some(ignored) => b.op("Not", &[&b.op("Equal", &[&labels, &b.int(ignored)])]),
        None => b.op("Equal", &[&labels, &labels]),
    };
    let classes = b.op("Where", &[&counted, &labels, &b.int(0)]);
    let weights = site.node.input(2).map_or_else(|| b.float(1.0), |weights| b.gather(weights, &classes, 0));
    let picked = b.op_with("GatherElements", &[log_probabilities, &b.unsqueeze(&classes, &[1])], &[("axis", 1.into())]);
    let terms = b.only_where(&counted, &b.mul(&b.op("Neg", &[&b.op("Squeeze", &[&picked, &b.ints(&[1])])]), &weights));
    match site.node.text("reduction") {
        Some("none") => terms,
        Some("sum") => b.sum_all(&terms),
        _ => b.div(&b.sum_all(&terms), &b.sum_all(&b.only_where(&counted, &weights))),
    }
}

fn terms(site: &Site) -> Result<Fact> {
    let (logits, labels) = (site.float_input(0)?, site.input(1));
    let mut shape = logits.shape.clone();
    let classes = shape.remove(logits.axis(site.node.int("axis").context("it lacks the attribute 'axis'")?)?);
    ensure!(classes != Some(0), "its logits have no classes");
    ensure!(labels.dtype == DType::Int64, "the labels are {}, but must be int64", labels.dtype);
    let (given, output, needed) = (show_dims(&labels.shape), show_dims(&logits.shape), show_dims(&shape));
    let shape = agree(&shape, &labels.shape).ok();
    let mismatch = || format!("the labels have shape {given}, but an output of shape {output} needs {needed}");
    Ok(logits.with_shape(shape.with_context(mismatch)?))
}

/// The class axis, which labels count, and the labels with ignored ones replaced by 0. Both have the logits' rank.
fn write_labels(node: &Node, b: &Builder) -> (i64, String, String) {
    let axis = node.int("axis").unwrap_or(1);
    let labels = b.unsqueeze(&node.inputs[1], &[axis]);
    let counted = b.op("Not", &[&b.op("Equal", &[&labels, &b.int(IGNORED_LABEL)])]);
    let classes = b.op("Where", &[&counted, &labels, &b.int(0)]);
    (axis, counted, classes)
}
