//! RoiAlign and its gradient. How many pixels a bin reads depends on the regions' values, so every
//! device runs them on the host.

use anyhow::Result;
use burn_backend::Backend;
use qat_graph::Tensor;
use qat_graph::operators::roi_align::{self, ROI_ALIGN_GRAD};
use qat_kernels_cpu::Regions;

use crate::array::Array;
use crate::kernel::{Kernel, Setup};

/// The kernel for RoiAlign or its gradient, or `None` for another operator.
pub fn kernel<B: Backend>(kind: &str, setup: &Setup<B>) -> Result<Option<Kernel<B>>> {
    if !["RoiAlign", ROI_ALIGN_GRAD].contains(&kind) {
        return Ok(None);
    }
    if setup.ctx.present().any(|fact| fact.count() == Some(0)) {
        return Ok(Some(setup.zeros_kernel()));
    }
    let spec = roi_align::spec(setup.node())?;
    let image_shape: [usize; 4] = setup.input_shape(0)[..].try_into()?;
    let shape = setup.output_shape();
    let device = setup.device.clone();
    Ok(Some(Box::new(move |operands| {
        let boxes = operands.take(1).download()?;
        let images = roi_align::images(&operands.take(2).download()?, image_shape[0])?;
        let regions = Regions::new(spec, image_shape, &boxes.to_f32(), &images);
        let dy = operands.optional(3);
        let x = if dy.is_none() || spec.takes_max {
            operands.take(0).download()?.into_f32()
        } else {
            Vec::new()
        };
        let mut result = vec![0.0; shape.iter().product()];
        match dy {
            Some(dy) => regions.gradient(&x, &dy.download()?.to_f32(), &mut result),
            None => regions.pool(&x, &mut result),
        }
        let result = Tensor::from_f32(&shape, result);
        Ok(vec![Array::upload(result, &device)])
    })))
}
