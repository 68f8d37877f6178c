//! Convolution and max pooling.

use std::sync::Arc;

use anyhow::Result;
use burn_flex::Flex;
use qat_graph::operators::window::{Window, WindowAxis};
use qat_kernels_cpu as kernels;

use super::memory::{Memory, read, read_optional};
use crate::kernel::{Kernel, Operands, Setup, single};
use crate::operators::ConvGeometry;

pub fn kernel(kind: &str, setup: &Setup<Flex>, memory: Arc<Memory>) -> Result<Option<Kernel<Flex>>> {
    type Fill = Box<dyn Fn(&Operands<Flex>, &mut [f32]) + Send + Sync>;
    let pool = |x: Vec<usize>| anyhow::Ok((x[0] * x[1], three_axes(&Window::parse(setup.node(), None)?.axes(&x)?)));
    let conv = ConvGeometry::of(kind, setup)?.map(|conv| kernels::ConvShape {
        batch: conv.x[0],
        in_channels: conv.x[1],
        out_channels: conv.weight[0],
        groups: conv.groups,
        axes: three_axes(&conv.axes),
    });
    let fill: Fill = match (kind, conv) {
        ("Conv", Some(shape)) => Box::new(move |operands, y| {
            kernels::conv(&shape, &read(operands, 0), &read(operands, 1), read_optional(operands, 2).as_deref(), y);
        }),
        ("qat.ConvInputGrad", Some(shape)) => Box::new(move |operands, dx| {
            kernels::conv_input_gradient(&shape, &read(operands, 0), &read(operands, 1), dx)
        }),
        ("qat.ConvWeightGrad", Some(shape)) => Box::new(move |operands, dw| {
            kernels::conv_weight_gradient(&shape, &read(operands, 0), &read(operands, 1), dw)
        }),
        ("MaxPool", _) if !setup.wants(1) => {
            let (planes, axes) = pool(setup.input_shape(0))?;
            Box::new(move |operands, y| kernels::max_pool(planes, &axes, &read(operands, 0), y))
        }
        ("qat.MaxPoolGrad", _) => {
            let (planes, axes) = pool(setup.output_shape())?;
            Box::new(move |operands, dx| {
                kernels::max_pool_gradient(planes, &axes, &read(operands, 0), &read(operands, 1), dx);
            })
        }
        _ => return Ok(None),
    };
    let length = setup.output_shape().iter().product();
    Ok(Some(single(move |operands| {
        let mut output = memory.take(length);
        fill(operands, &mut output);
        output.into_array()
    })))
}

fn three_axes(axes: &[WindowAxis]) -> [kernels::WindowAxis; 3] {
    let mut all = [kernels::WindowAxis { input: 1, output: 1, kernel: 1, stride: 1, dilation: 1, pad: 0 }; 3];
    for (slot, axis) in all[3 - axes.len()..].iter_mut().zip(axes) {
        let WindowAxis { input, output, kernel, stride, dilation, pad_before, .. } = *axis;
        *slot = kernels::WindowAxis { input, output, kernel, stride, dilation, pad: pad_before };
    }
    all
}
