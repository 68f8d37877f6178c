//! Convolution and its gradients. Padding is applied beforehand, so that burn sees none.

use anyhow::Result;
use burn_backend::Backend;
use burn_backend::ops::{ConvOptions, ConvTransposeOptions};
use qat_graph::operators::conv::{groups, window};
use qat_graph::operators::window::WindowAxis;
use qat_graph::{Node, known_dims};
use qat_plan::{Layer, Plan, Step};

use super::pool::{input_to_reach, reach_shape, reach_to_input};
use crate::array::Array;
use crate::kernel::{Kernel, Operands, Setup, binary, single};

/// The sizes of a convolution, whichever of its three passes a step is.
#[derive(Clone)]
pub struct ConvGeometry {
    /// The shape of the forward pass's input.
    pub x: Vec<usize>,
    /// The shape of the weight.
    pub weight: Vec<usize>,
    /// The number of groups that the channels are split into.
    pub groups: usize,
    /// How the window moves along each spatial axis.
    pub axes: Vec<WindowAxis>,
}

impl ConvGeometry {
    /// The geometry of a node, or `None` if it is no convolution. `shape` gives that of its first or
    /// second operand, or for `None` that of its result.
    pub fn of(node: &Node, shape: impl Fn(Option<usize>) -> Vec<usize>) -> Result<Option<Self>> {
        let [x, weight] = match node.kind().as_str() {
            "Conv" => [Some(0), Some(1)],
            "qat.ConvInputGrad" => [None, Some(1)],
            "qat.ConvWeightGrad" => [Some(1), None],
            _ => return Ok(None),
        }
        .map(shape);
        Ok(Some(Self {
            axes: window(node, &known_dims(&weight))?.axes(&x)?,
            groups: groups(node)?,
            x,
            weight,
        }))
    }

    /// The geometry of a fused layer, or `None` if it is no convolution.
    pub fn of_layer(plan: &Plan, step: &Step, layer: &Layer) -> Result<Option<Self>> {
        Self::of(&step.node, |operand| {
            plan.shape(
                operand
                    .and_then(|index| step.operand(index))
                    .unwrap_or(layer.raw),
            )
        })
    }

    /// One property of each of `N` spatial axes. A 1-D convolution runs as 2-D, behind an axis of
    /// size 1.
    fn each<const N: usize>(&self, property: fn(&WindowAxis) -> usize) -> [usize; N] {
        std::array::from_fn(|axis| match (axis + self.axes.len()).checked_sub(N) {
            Some(own_axis) => property(&self.axes[own_axis]),
            None => 1,
        })
    }

    /// burn's options for the forward pass and the weight's gradient.
    fn options<const N: usize>(&self) -> ConvOptions<N> {
        ConvOptions::new(
            self.each(|axis| axis.stride),
            [0; N],
            self.each(|axis| axis.dilation),
            self.groups,
        )
    }

    /// burn's options for the input's gradient, which is a transposed convolution.
    fn transposed<const N: usize>(&self) -> ConvTransposeOptions<N> {
        ConvTransposeOptions::new(
            self.each(|a| a.stride),
            [0; N],
            [0; N],
            self.each(|a| a.dilation),
            self.groups,
        )
    }
}

/// Gives a tensor with one spatial axis a second, of size 1.
fn at_least_2d<B: Backend>(x: Array<B>) -> B::FloatTensorPrimitive {
    match x.shape()[..] {
        [outer, channels, length] => x.reshape(&[outer, channels, 1, length]).float(),
        _ => x.float(),
    }
}

/// The kernel for a convolution or one of its gradients, or `None` for another operator.
pub fn kernel<B: Backend>(kind: &str, setup: &Setup<B>) -> Result<Option<Kernel<B>>> {
    let shape = |operand: Option<usize>| match operand {
        Some(index) => setup.input_shape(index),
        None => setup.output_shape(),
    };
    let Some(conv) = ConvGeometry::of(setup.node(), shape)? else {
        return Ok(None);
    };
    let is_3d = conv.axes.len() == 3;
    Ok(Some(match kind {
        "Conv" => single(move |operands: &mut Operands<B>| {
            let x = at_least_2d(input_to_reach(operands.take(0), &conv.axes, 0.0));
            let weight = at_least_2d(operands.take(1));
            let bias = operands.optional(2).map(Array::float);
            Array::Float(if is_3d {
                B::conv3d(x, weight, bias, conv.options())
            } else {
                B::conv2d(x, weight, bias, conv.options())
            })
        }),
        "qat.ConvInputGrad" => binary(move |dy, weight| {
            let dy = at_least_2d(dy);
            let weight = at_least_2d(weight);
            let padded_dx = Array::Float(if is_3d {
                B::conv_transpose3d(dy, weight, None, conv.transposed())
            } else {
                B::conv_transpose2d(dy, weight, None, conv.transposed())
            });
            reach_to_input(
                padded_dx.reshape(&reach_shape(&conv.x, &conv.axes)),
                &conv.axes,
            )
        }),
        _ => binary(move |dy: Array<B>, x| {
            let weight = at_least_2d(dy.zeros(&conv.weight));
            let x = at_least_2d(input_to_reach(x, &conv.axes, 0.0));
            let dy = at_least_2d(dy);
            Array::Float(if is_3d {
                B::conv3d_weight_backward(x, weight, dy, conv.options())
            } else {
                B::conv2d_weight_backward(x, weight, dy, conv.options())
            })
        }),
    }))
}
