//! Softmax cross-entropy and its gradient.

use anyhow::Result;
use burn_backend::Backend;
use burn_backend::tensor::IndexingUpdateOp;
use qat_graph::Tensor;
use qat_graph::operators::loss::IGNORED_LABEL;

use crate::array::Array;
use crate::check::Check;
use crate::kernel::{Kernel, Setup};

pub fn kernel<B: Backend>(kind: &str, setup: &Setup<B>) -> Result<Option<Kernel<B>>> {
    if !matches!(kind, "qat.CrossEntropy" | "qat.CrossEntropyGrad") {
        return Ok(None);
    }
    let (axis, mut terms) = (setup.site.axis(1)?, setup.input_shape(0));
    let classes = std::mem::replace(&mut terms[axis], 1);
    Ok(Some(if kind == "qat.CrossEntropy" {
        Box::new(move |operands| {
            let (labels, counted) = checked_labels(operands.take(1).reshape(&terms), classes)?;
            let picked =
                operands.take(0).map(|logits| B::float_gather(axis, B::log_softmax(logits, axis), labels.int()));
            Ok(vec![(-picked).only_where(counted)])
        })
    } else {
        Box::new(move |operands| {
            let (labels, counted) = checked_labels(operands.take(1).reshape(&terms), classes)?;
            let weights = operands.take(2).reshape(&terms).only_where(counted);
            let weighted = operands.take(0).map(|logits| B::softmax(logits, axis)) * weights.clone();
            Ok(vec![
                weighted.map(|x| B::float_scatter(axis, x, labels.int(), (-weights).float(), IndexingUpdateOp::Add)),
            ])
        })
    }))
}

/// The labels with ignored ones replaced by 0, and which of them count.
fn checked_labels<B: Backend>(labels: Array<B>, classes: usize) -> Result<(Array<B>, Array<B>)> {
    let (device, given) = (labels.device(), labels.download()?);
    let labels = given.to_i64();
    if let Some(label) = labels.iter().find(|&&label| label != IGNORED_LABEL && !(0..classes as i64).contains(&label)) {
        return Err(Check::Label { classes }.error([*label, 0]));
    }
    let upload = |each: fn(i64) -> i64| {
        Array::upload(Tensor::from_i64(given.shape(), labels.iter().copied().map(each).collect()), &device)
    };
    Ok((upload(|label| label.max(0)), upload(|label| (label != IGNORED_LABEL).into())))
}
