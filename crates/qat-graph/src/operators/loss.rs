//! The loss operators: `qat.CrossEntropy`, an unreduced softmax cross-entropy with one *term* per
//! label, and ONNX's two, for models that compute their own loss.

use anyhow::{Context, Result, bail, ensure};
use qat_expr::Dim::Known;
pub use qat_expr::IGNORED_LABEL;
use qat_expr::{DType, show_dims};

use super::Declared::{self, Choice, Int};
use super::Operator;
use super::broadcast::agree;
use crate::context::InferenceContext;
use crate::fact::Fact;
use crate::graph::{Builder, Node};
use crate::tensor::Tensor;

/// The attributes of both of ONNX's loss operators.
const ONNX_ATTRIBUTES: &[Declared] = &[
    Int("ignore_index"),
    Choice("reduction", &["none", "sum", "mean"]),
];

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    Operator::composite("NegativeLogLikelihoodLoss", 2..=3, |ctx, b| {
        Ok(vec![likelihood_loss(ctx, b, ctx.name(0))])
    })
    .attributes(ONNX_ATTRIBUTES)
    .settings(&[2]),
    Operator::composite("SoftmaxCrossEntropyLoss", 2..=3, |ctx, b| {
        let log_probabilities = b.op_with("LogSoftmax", &[ctx.name(0)], &[("axis", 1.into())]);
        Ok(vec![
            likelihood_loss(ctx, b, &log_probabilities),
            log_probabilities,
        ])
    })
    .outputs(2)
    .attributes(ONNX_ATTRIBUTES)
    .settings(&[2]),
    // Inputs: logits and labels. The output is shaped like the labels, and is 0 where they are
    // ignored.
    Operator::new("qat.CrossEntropy", 2..=2, |ctx| Ok(vec![terms(ctx)?]))
        .attributes(&[Int("axis")])
        .gradient_of(&[0], |g, _| {
            Ok(g.op_like(
                "qat.CrossEntropyGrad",
                &[g.x(0), g.x(1), &g.dy()],
                g.ctx.node,
            ))
        })
        .body(cross_entropy_body),
    // Inputs: logits, labels and dy.
    Operator::new("qat.CrossEntropyGrad", 3..=3, |ctx| {
        agree(&terms(ctx)?.shape, &ctx.float_input(2)?.shape)?;
        Ok(vec![ctx.input(0).like()])
    })
    .attributes(&[Int("axis")])
    .body(cross_entropy_gradient_body),
];

/// Adds the nodes of the negative log-likelihood loss. The classes are on axis 1, and the optional
/// input 2 holds their weights.
fn likelihood_loss(ctx: &InferenceContext, b: &Builder, log_probabilities: &str) -> String {
    let labels = b.cast(ctx.name(1), DType::Int64);
    let counted = match ctx.node.int("ignore_index") {
        Some(ignored) => b.op("Not", &[&b.op("Equal", &[&labels, &b.int(ignored)])]),
        // All true, in the shape of the labels.
        None => b.op("Equal", &[&labels, &labels]),
    };
    // An ignored label may be out of range, so it gathers class 0 and its term is masked below.
    let classes = b.op("Where", &[&counted, &labels, &b.int(0)]);
    let weights = match ctx.node.input(2) {
        Some(class_weights) => b.gather(class_weights, &classes, 0),
        None => b.float(1.0),
    };
    let picked = b.op_with(
        "GatherElements",
        &[log_probabilities, &b.unsqueeze(&classes, &[1])],
        &[("axis", 1.into())],
    );
    let losses = b.op("Neg", &[&b.op("Squeeze", &[&picked, &b.ints(&[1])])]);
    let terms = b.only_where(&counted, &b.mul(&losses, &weights));
    match ctx.node.text("reduction") {
        Some("none") => terms,
        Some("sum") => b.sum_all(&terms),
        // ONNX's mean divides by the total weight of the counted labels, not by their number.
        _ => b.div(
            &b.sum_all(&terms),
            &b.sum_all(&b.only_where(&counted, &weights)),
        ),
    }
}

/// Infers the type and shape of the unreduced loss, and checks the logits against the labels.
fn terms(ctx: &InferenceContext) -> Result<Fact> {
    let logits = ctx.float_input(0)?;
    let labels = ctx.input(1);
    let class_axis = logits.axis(
        ctx.node
            .int("axis")
            .context("it lacks the attribute 'axis'")?,
    )?;
    let mut needed = logits.shape.clone();
    let classes = needed.remove(class_axis);
    ensure!(classes != Known(0), "its logits have no classes");
    ensure!(
        labels.dtype == DType::Int64,
        "the labels are {}, but must be int64",
        labels.dtype
    );
    let Ok(shape) = agree(&needed, &labels.shape) else {
        bail!(
            "the labels have shape {}, but an output of shape {} needs {}",
            show_dims(&labels.shape),
            show_dims(&logits.shape),
            show_dims(&needed)
        );
    };
    Ok(logits.with_shape(shape))
}

/// The names of two values that the function bodies of CrossEntropy and its gradient derive from
/// the labels. Both have the logits' rank, with size 1 on the class axis.
struct LabelValues {
    class_axis: i64,
    /// Whether each label counts, or is ignored.
    counted: String,
    /// The labels, with each ignored one replaced by 0 so that it is a valid index.
    classes: String,
}

impl LabelValues {
    fn write(node: &Node, b: &Builder) -> Self {
        let class_axis = node.int("axis").unwrap_or(1);
        let labels = b.unsqueeze(&node.inputs[1], &[class_axis]);
        let counted = b.op("Not", &[&b.op("Equal", &[&labels, &b.int(IGNORED_LABEL)])]);
        let classes = b.op("Where", &[&counted, &labels, &b.int(0)]);
        Self {
            class_axis,
            counted,
            classes,
        }
    }
}

/// Writes `-log_softmax(logits)[label]` in standard operators, for other engines to run.
fn cross_entropy_body(node: &Node, b: &Builder) -> Result<Vec<String>> {
    let labels = LabelValues::write(node, b);
    let log_probabilities = b.op_like("LogSoftmax", &[&node.inputs[0]], node);
    let picked = b.op_like(
        "GatherElements",
        &[&log_probabilities, &labels.classes],
        node,
    );
    let terms = b.only_where(&labels.counted, &b.op("Neg", &[&picked]));
    Ok(vec![
        b.op("Squeeze", &[&terms, &b.ints(&[labels.class_axis])]),
    ])
}

/// Writes `(softmax(logits) - one_hot(labels)) * dy`, with 0 where the label is ignored.
fn cross_entropy_gradient_body(node: &Node, b: &Builder) -> Result<Vec<String>> {
    let [logits, _, dy] = node.first_inputs();
    let labels = LabelValues::write(node, b);
    let ones = b.filled(&b.shape(&labels.classes), Tensor::scalar(1.0));
    let zeros = b.zeros(&b.shape(logits));
    let one_hot = b.op_like("ScatterElements", &[&zeros, &labels.classes, &ones], node);
    let weights = b.only_where(&labels.counted, &b.unsqueeze(dy, &[labels.class_axis]));
    let probabilities = b.op_like("Softmax", &[logits], node);
    Ok(vec![b.mul(&b.sub(&probabilities, &one_hot), &weights)])
}
