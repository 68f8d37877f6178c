//! Matrix products, convolutions and max pooling, each with the chain that follows it.

use anyhow::Result;
use qat_graph::operators::window::Window;
use qat_kernels_gpu::{CheckId, Convolution, ConvolutionPass, Format, Operand};
use qat_plan::{Layer, Plan, Step};

use super::{Values, ViewKernel};
use crate::operators::{ConvGeometry, as_matrices};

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
    let is_gemm = plan.is_gemm(step);
    if let Some(geometry) = ConvGeometry::of_layer(plan, step, layer)? {
        let pass = match node.kind().as_str() {
            "Conv" => ConvolutionPass::Forward,
            "qat.ConvInputGrad" => ConvolutionPass::InputGradient,
            _ => ConvolutionPass::WeightGradient,
        };
        let conv = Convolution {
            weight: geometry.weight,
            groups: geometry.groups,
            axes: geometry.axes,
        };
        return Ok(Box::new(move |gpu, step, values| {
            let [a, b] = [0, 1].map(|position| operand(step, values, position));
            let bound = values.bound_chain(index, check);
            if is_gemm {
                gpu.convolution(&conv, pass, [&a, &b], allowed, &bound);
            } else {
                gpu.depthwise(&conv, pass, [&a, &b], &bound);
            }
        }));
    }
    if is_gemm {
        return Ok(Box::new(move |gpu, step, values| {
            let [a, b] = matrices(step, values);
            gpu.matmul(&a, &b, allowed, &values.bound_chain(index, check));
        }));
    }
    // The gradient of max pooling has the input as its second operand.
    let input = usize::from(!node.is("MaxPool"));
    let x = plan.shape(step.operand(input).unwrap_or_default());
    let axes = Window::parse(node, None)?.axes(&x)?;
    Ok(Box::new(move |gpu, step, values| {
        let x = operand(step, values, input);
        let bound = values.bound_chain(index, check);
        if input == 0 {
            gpu.max_pool(&axes, &x, &bound);
        } else {
            gpu.max_pool_gradient(&axes, [&operand(step, values, 0), &x], &bound);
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
    let shapes = as_matrices(shapes);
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
