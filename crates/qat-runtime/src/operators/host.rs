//! Operators that run on the host, in the graph crate's evaluator. These are rare forms that burn
//! lacks or cannot refuse cleanly, such as integer division. A GPU has kernels of its own for them.

use anyhow::Result;
use burn_backend::Backend;
use qat_graph::{Fact, InferenceContext, Tensor, operators};

use crate::array::Array;
use crate::kernel::{Kernel, Setup, constant, sizes};

/// The kernel for any operator that the graph crate can evaluate, or `None` for another.
pub fn kernel<B: Backend>(_: &str, setup: &Setup<B>) -> Result<Option<Kernel<B>>> {
    let Some(evaluate) = operators::find(setup.node()).and_then(|operator| operator.evaluate)
    else {
        return Ok(None);
    };
    let dtype = setup.output_dtype();
    let shape = setup.output_shape();
    // An empty tensor's value follows from its shape.
    let settle = |fact: &Fact| match fact.count() {
        Some(0) => Fact::constant(Tensor::zeros(fact.dtype, &sizes(fact))),
        _ => fact.clone(),
    };
    let settled: Vec<Option<Fact>> = setup
        .ctx
        .inputs
        .iter()
        .map(|fact| fact.map(settle))
        .collect();
    if settled.iter().flatten().all(|fact| fact.value.is_some()) {
        let ctx = InferenceContext {
            node: setup.node(),
            inputs: settled.iter().map(Option::as_ref).collect(),
        };
        return Ok(Some(constant(setup.upload(evaluate(&ctx, dtype, &shape)?))));
    }
    let node = setup.node().clone();
    let device = setup.device.clone();
    let planned: Vec<Option<Fact>> = setup
        .ctx
        .inputs
        .iter()
        .map(|fact| fact.map(Fact::like))
        .collect();
    Ok(Some(Box::new(move |operands| {
        let mut inputs = planned.clone();
        for (index, fact) in inputs.iter_mut().enumerate() {
            let Some(fact) = fact else { continue };
            let tensor: Tensor = operands.take(index).download()?;
            fact.value = Some(tensor.reshaped(&sizes(fact)).cast(fact.dtype));
        }
        let ctx = InferenceContext {
            node: &node,
            inputs: inputs.iter().map(Option::as_ref).collect(),
        };
        Ok(vec![Array::upload(evaluate(&ctx, dtype, &shape)?, &device)])
    })))
}
