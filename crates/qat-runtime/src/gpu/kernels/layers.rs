//! Matrix products, convolutions and max pooling, each with the chain that follows it.

use anyhow::Result;
use qat_graph::known_dims;
use qat_graph::operators::conv::{groups, window};
use qat_graph::operators::window::Window;
use qat_kernels_gpu::{CheckId, Convolution, ConvolutionPass, Format, Operand};
use qat_plan::{Layer, Plan, Step};

use super::{Values, ViewKernel};

/// The kernel for the layer with this index. Its floats may be rounded to `allowed`.
pub fn kernel(
    plan: &Plan,
    index: usize,
    layer: &Layer,
    allowed: Format,
    check: CheckId,
) -> Result<ViewKernel> {
    let step = &plan.steps[index];
    let node = &step.node;
    let shape = |position: usize| plan.shape(step.operand(position).unwrap_or_default());
    let (pass, x, weight) = match node.kind().as_str() {
        "Conv" => (ConvolutionPass::Forward, shape(0), shape(1)),
        "qat.ConvInputGrad" => (
            ConvolutionPass::InputGradient,
            plan.shape(layer.raw),
            shape(1),
        ),
        "qat.ConvWeightGrad" => (
            ConvolutionPass::WeightGradient,
            shape(1),
            plan.shape(layer.raw),
        ),
        "MaxPool" => {
            let axes = Window::parse(node, None)?.axes(&shape(0))?;
            return Ok(Box::new(move |gpu, step, values| {
                gpu.max_pool(
                    &axes,
                    &operand(step, values, 0),
                    &values.bound_chain(index, check),
                );
            }));
        }
        "qat.MaxPoolGrad" => {
            let axes = Window::parse(node, None)?.axes(&shape(1))?;
            return Ok(Box::new(move |gpu, step, values| {
                let operands = [0, 1].map(|position| operand(step, values, position));
                gpu.max_pool_gradient(
                    &axes,
                    operands.each_ref(),
                    &values.bound_chain(index, check),
                );
            }));
        }
        _ => {
            return Ok(Box::new(move |gpu, step, values| {
                let [a, b] = matrices(step, values);
                gpu.matmul(&a, &b, allowed, &values.bound_chain(index, check));
            }));
        }
    };
    let conv = Convolution {
        axes: window(node, &known_dims(&weight))?.axes(&x)?,
        groups: groups(node)?,
        weight,
    };
    let is_gemm = plan.is_gemm(step);
    Ok(Box::new(move |gpu, step, values| {
        let operands = [0, 1].map(|position| operand(step, values, position));
        let bound = values.bound_chain(index, check);
        if is_gemm {
            gpu.convolution(&conv, pass, operands.each_ref(), allowed, &bound);
        } else {
            gpu.depthwise(&conv, pass, operands.each_ref(), &bound);
        }
    }))
}

/// One of a layer's first two operands.
fn operand<'a>(step: &Step, values: &Values<'a>, position: usize) -> Operand<'a> {
    let slot = step
        .operand(position)
        .expect("the shape rule has required this input");
    values.operand(slot, step.layer().and_then(|layer| layer.levels[position]))
}

/// Both operands of a MatMul or Gemm as batches of matrices, with the same batch axes.
fn matrices<'a>(step: &Step, values: &Values<'a>) -> [Operand<'a>; 2] {
    let mut operands = [0, 1].map(|position| operand(step, values, position));
    let shapes = operands.each_ref().map(|operand| &operand.view.shape[..]);
    let shapes = crate::operators::as_matrices(shapes);
    for (position, (operand, shape)) in operands.iter_mut().zip(shapes).enumerate() {
        operand.view = operand.view.reshaped(&shape);
        if step.node.flag(["transA", "transB"][position]) {
            operand.view = operand.view.clone().transposed();
        }
    }
    let [a, b] = &mut operands;
    for axis in 0..a.view.shape.len() - 2 {
        let size = a.view.shape[axis].max(b.view.shape[axis]);
        a.view.shape[axis] = size;
        b.view.shape[axis] = size;
    }
    operands
}
