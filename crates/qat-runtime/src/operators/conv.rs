//! Convolution and its gradients. Padding is applied beforehand, so that burn sees none.

use anyhow::Result;
use burn_backend::Backend;
use burn_backend::ops::{ConvOptions, ConvTransposeOptions};
use qat_graph::known_dims;
use qat_graph::operators::conv::{groups, window};
use qat_graph::operators::window::WindowAxis;

use super::pool::{input_to_reach, reach_to_input};
use crate::array::Array;
use crate::kernel::{Kernel, Operands, Setup, binary, single};

/// The sizes of a convolution, whichever of its three passes a step is.
#[derive(Clone)]
pub struct ConvGeometry {
    pub x: Vec<usize>,
    pub weight: Vec<usize>,
    pub groups: usize,
    pub axes: Vec<WindowAxis>,
}

impl ConvGeometry {
    /// `None` if the step is no convolution.
    pub fn of<B: Backend>(kind: &str, setup: &Setup<B>) -> Result<Option<Self>> {
        let (x, weight) = match kind {
            "Conv" => (setup.input_shape(0), setup.input_shape(1)),
            "qat.ConvInputGrad" => (setup.output_shape(), setup.input_shape(1)),
            "qat.ConvWeightGrad" => (setup.input_shape(1), setup.output_shape()),
            _ => return Ok(None),
        };
        let axes = window(setup.node(), &known_dims(&weight))?.axes(&x)?;
        Ok(Some(Self { x, weight, groups: groups(setup.node())?, axes }))
    }

    /// One property of each of `N` spatial axes. A 1-D convolution runs as 2-D, behind an axis of size 1.
    fn each<const N: usize>(&self, property: fn(&WindowAxis) -> usize) -> [usize; N] {
        std::array::from_fn(|axis| (axis + self.axes.len()).checked_sub(N).map_or(1, |axis| property(&self.axes[axis])))
    }

    fn options<const N: usize>(&self) -> ConvOptions<N> {
        ConvOptions::new(self.each(|axis| axis.stride), [0; N], self.each(|axis| axis.dilation), self.groups)
    }

    fn transposed<const N: usize>(&self) -> ConvTransposeOptions<N> {
        ConvTransposeOptions::new(self.each(|a| a.stride), [0; N], [0; N], self.each(|a| a.dilation), self.groups)
    }
}

fn lifted<B: Backend>(x: Array<B>) -> B::FloatTensorPrimitive {
    match x.shape()[..] {
        [outer, channels, length] => x.reshape(&[outer, channels, 1, length]).float(),
        _ => x.float(),
    }
}

pub fn kernel<B: Backend>(kind: &str, setup: &Setup<B>) -> Result<Option<Kernel<B>>> {
    let Some(conv) = ConvGeometry::of(kind, setup)? else { return Ok(None) };
    let is_3d = conv.axes.len() == 3;
    Ok(Some(match kind {
        "Conv" => single(move |operands: &mut Operands<B>| {
            let (x, weight) = (lifted(input_to_reach(operands.take(0), &conv.axes, 0.0)), lifted(operands.take(1)));
            let bias = operands.optional(2).map(Array::float);
            Array::Float(match is_3d {
                true => B::conv3d(x, weight, bias, conv.options()),
                false => B::conv2d(x, weight, bias, conv.options()),
            })
        }),
        "qat.ConvInputGrad" => binary(move |dy, weight| {
            let spread = Array::Float(match is_3d {
                true => B::conv_transpose3d(lifted(dy), lifted(weight), None, conv.transposed()),
                false => B::conv_transpose2d(lifted(dy), lifted(weight), None, conv.transposed()),
            });
            let reach: Vec<usize> =
                conv.x[..2].iter().copied().chain(conv.axes.iter().map(WindowAxis::reach)).collect();
            reach_to_input(spread.reshape(&reach), &conv.axes)
        }),
        _ => binary(move |dy: Array<B>, x| {
            let (weight, x) = (lifted(dy.zeros(&conv.weight)), lifted(input_to_reach(x, &conv.axes, 0.0)));
            Array::Float(match is_3d {
                true => B::conv3d_weight_backward(x, weight, lifted(dy), conv.options()),
                false => B::conv2d_weight_backward(x, weight, lifted(dy), conv.options()),
            })
        }),
    }))
}
