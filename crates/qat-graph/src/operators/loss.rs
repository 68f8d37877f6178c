//! Softmax cross-entropy, term by term. The other losses are written in standard operators.

use anyhow::{Context, Result, ensure};

use super::Declared::Int;
use super::Operator;
use super::broadcast::agree;
use crate::{Builder, DType, Fact, Node, Site, Tensor, show_dims};

/// Terms with this label count for nothing, as in PyTorch.
pub const IGNORED_LABEL: i64 = -100;

pub const OPERATORS: &[Operator] = &[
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
