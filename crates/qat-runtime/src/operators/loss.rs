//! Softmax cross-entropy and its gradient.

use anyhow::Result;
use burn_backend::Backend;
use burn_backend::tensor::IndexingUpdateOp;
use qat_graph::Tensor;
use qat_graph::operators::loss::IGNORED_LABEL;

use crate::array::Array;
use crate::check::ensure_valid_labels;
use crate::kernel::{Kernel, Setup};

/// The kernel for cross-entropy or its gradient, or `None` for another operator.
pub fn kernel<B: Backend>(kind: &str, setup: &Setup<B>) -> Result<Option<Kernel<B>>> {
    if !matches!(kind, "qat.CrossEntropy" | "qat.CrossEntropyGrad") {
        return Ok(None);
    }
    let axis = setup.ctx.axis(1)?;
    let mut label_shape = setup.input_shape(0);
    let classes = label_shape[axis];
    label_shape[axis] = 1;
    if kind == "qat.CrossEntropy" {
        return Ok(Some(Box::new(move |operands| {
            let (labels, counted) =
                checked_labels(operands.take(1).reshape(&label_shape), classes)?;
            let log_probabilities = operands.take(0).map(|logits| B::log_softmax(logits, axis));
            let picked = log_probabilities.map(|all| B::float_gather(axis, all, labels.int()));
            Ok(vec![(-picked).only_where(counted)])
        })));
    }
    // The gradient is `(softmax(logits) - one_hot(labels)) * dy`.
    Ok(Some(Box::new(move |operands| {
        let (labels, counted) = checked_labels(operands.take(1).reshape(&label_shape), classes)?;
        let dy = operands.take(2).reshape(&label_shape).only_where(counted);
        let weighted = operands.take(0).map(|logits| B::softmax(logits, axis)) * dy.clone();
        let dx = weighted
            .map(|x| B::float_scatter(axis, x, labels.int(), (-dy).float(), IndexingUpdateOp::Add));
        Ok(vec![dx])
    })))
}

/// The labels with ignored ones replaced by 0, and which of them count.
fn checked_labels<B: Backend>(labels: Array<B>, classes: usize) -> Result<(Array<B>, Array<B>)> {
    let device = labels.device();
    let given = labels.download()?;
    let labels = given.to_i64();
    ensure_valid_labels(&labels, classes)?;
    let upload = |each: fn(i64) -> i64| {
        Array::upload(
            Tensor::from_i64(given.shape(), labels.iter().copied().map(each).collect()),
            &device,
        )
    };
    Ok((
        upload(|label| label.max(0)),
        upload(|label| (label != IGNORED_LABEL).into()),
    ))
}
