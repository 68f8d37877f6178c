//! The fast Fourier transform. burn has none for every length, so all devices run it on the host.

use anyhow::Result;
use burn_backend::Backend;
use qat_graph::Tensor;
use qat_graph::operators::fourier::FOURIER;
use rayon::prelude::*;
use rustfft::FftPlanner;
use rustfft::num_complex::Complex;

use crate::array::Array;
use crate::kernel::{Kernel, Setup};

/// The kernel for the Fourier transform, or `None` for another operator.
pub fn kernel<B: Backend>(kind: &str, setup: &Setup<B>) -> Result<Option<Kernel<B>>> {
    if kind != FOURIER {
        return Ok(None);
    }
    let shape = setup.output_shape();
    // In float32, the rounding of a loud frequency would drown the quiet ones, whose logarithms a
    // front end takes.
    let mut planner = FftPlanner::<f64>::new();
    let transform = if setup.node().flag("inverse") {
        planner.plan_fft_inverse(shape[1])
    } else {
        planner.plan_fft_forward(shape[1])
    };
    let device = setup.device.clone();
    Ok(Some(Box::new(move |operands| {
        let mut values = operands.take(0).download()?.into_f32();
        let lengths = [shape[1], transform.get_inplace_scratch_len()];
        values.par_chunks_mut(2 * shape[1]).for_each_init(
            || lengths.map(|length| vec![Complex::default(); length]),
            |[signal, scratch], row| {
                for (number, parts) in signal.iter_mut().zip(row.chunks_exact(2)) {
                    *number = Complex::new(parts[0].into(), parts[1].into());
                }
                transform.process_with_scratch(signal, scratch);
                for (parts, number) in row.chunks_exact_mut(2).zip(signal) {
                    parts.copy_from_slice(&[number.re as f32, number.im as f32]);
                }
            },
        );
        let result = Tensor::from_f32(&shape, values);
        Ok(vec![Array::upload(result, &device)])
    })))
}
