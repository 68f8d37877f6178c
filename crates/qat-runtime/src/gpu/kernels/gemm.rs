//! Matrix products and convolutions. Their kernels take any strides, so a transpose before them is
//! free.

use anyhow::Result;
use qat_kernels_gpu::{Convolution, ConvolutionPass, MatMul};

use super::{GpuEngine, Kernel, Setup, launching};
use crate::gpu::tensors::view;
use crate::operators::{ConvGeometry, MatMulShapes};

/// The kernel for MatMul, Gemm, or any pass of a convolution, or `None` for another operator.
pub fn kernel(kind: &str, engine: &GpuEngine, setup: &Setup) -> Result<Option<Kernel>> {
    let node = setup.node();
    let cores = if setup.step.is_backward {
        engine.cores
    } else {
        None
    };
    if let Some(ConvGeometry {
        x,
        weight,
        groups,
        axes,
    }) = ConvGeometry::of(kind, setup)?
    {
        let convolution = Convolution {
            x,
            weight,
            groups,
            axes,
            cores,
        };
        let kind = kind.to_owned();
        return Ok(Some(launching(engine, setup, move |engine, call| {
            let [first, second] = [0, 1].map(|index| view(call.input(index)));
            let pass = match kind.as_str() {
                "Conv" => ConvolutionPass::Forward {
                    x: first,
                    weight: second,
                    bias: call.optional(2).map(view),
                },
                "qat.ConvInputGrad" => ConvolutionPass::InputGradient {
                    dy: first,
                    weight: second,
                },
                _ => ConvolutionPass::WeightGradient {
                    dy: first,
                    x: second,
                },
            };
            engine.gpu.convolution(&convolution, pass, call.output(0));
        })));
    }
    Ok(Some(match kind {
        "MatMul" => {
            let shapes = MatMulShapes::of(setup);
            launching(engine, setup, move |engine, call| {
                let (a, b) = shapes.align(call.input(0).clone(), call.input(1).clone());
                let matmul = MatMul {
                    a: view(&a),
                    b: view(&b),
                    bias: None,
                    alpha: 1.0,
                    beta: 0.0,
                    cores,
                };
                engine.gpu.matmul(&matmul, call.output(0));
            })
        }
        "Gemm" => {
            let orders =
                ["transA", "transB"].map(|name| if node.flag(name) { [1, 0] } else { [0, 1] });
            let [alpha, beta] = ["alpha", "beta"].map(|name| node.float(name).unwrap_or(1.0));
            let shape = setup.output_shape();
            launching(engine, setup, move |engine, call| {
                let [a, b] = [0, 1].map(|index| call.input(index).clone().permute(&orders[index]));
                let bias = match call.optional(2) {
                    Some(bias) if beta != 0.0 => Some(bias.clone().expand(&shape)),
                    _ => None,
                };
                let matmul = MatMul {
                    a: view(&a),
                    b: view(&b),
                    bias: bias.as_ref().map(view),
                    alpha,
                    beta,
                    cores,
                };
                engine.gpu.matmul(&matmul, call.output(0));
            })
        }
        _ => return Ok(None),
    }))
}
