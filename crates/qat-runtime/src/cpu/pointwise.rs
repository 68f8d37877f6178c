//! The steps that make one pass over memory: FakeQuant, the optimizers, sums. They work in place where they can.

use std::sync::Arc;

use anyhow::Result;
use burn_flex::Flex;
use qat_graph::QuantSpec;
use qat_graph::operators::optimizer::{Hyperparameters, PARAMETER};
use qat_graph::operators::reduce;
use qat_kernels_cpu::{self as kernels, QuantLayout, Quantizer, Source};

use super::memory::{Memory, Owned, read};
use crate::kernel::{Kernel, Operands, Setup, single};

pub fn kernel(kind: &str, setup: &Setup<Flex>, memory: Arc<Memory>) -> Result<Option<Kernel<Flex>>> {
    Ok(match kind {
        "qat.FakeQuant" | "qat.FakeQuantGrad" => fake_quant(setup, kind == "qat.FakeQuantGrad", memory)?,
        "qat.AdamW" => Some(adamw(Hyperparameters::of(setup.node()), memory)),
        "qat.SGD" => Some(sgd(Hyperparameters::of(setup.node()), memory)),
        "Add" if setup.input_shape(0) == setup.input_shape(1) => Some(single(move |operands| {
            let addend = read(operands, 1);
            overwrite(operands, &memory, |x, sum| kernels::add(x, &addend, sum)).into_array()
        })),
        "ReduceSum" => sum(&setup.input_shape(0), &reduce::axes(&setup.site)?, memory),
        "qat.SumToShape" => {
            sum(&setup.input_shape(0), &reduce::summed_axes(&setup.input_shape(0), &setup.output_shape()), memory)
        }
        _ => None,
    })
}

/// Runs a kernel from the first operand into a buffer of its size, which is the operand's own if that dies here.
fn overwrite(operands: &mut Operands<Flex>, memory: &Memory, run: impl FnOnce(Source, &mut [f32])) -> Owned {
    if let Some(mut output) = Owned::take_from(operands, 0) {
        run(Source::InPlace, &mut output);
        return output;
    }
    let input = read(operands, 0);
    let mut output = memory.take(input.len());
    run(Source::Slice(&input), &mut output);
    output
}

fn fake_quant(setup: &Setup<Flex>, is_gradient: bool, memory: Arc<Memory>) -> Result<Option<Kernel<Flex>>> {
    let spec = QuantSpec::of_fake_quant(setup.node())?;
    if !spec.dtype.is_integer() {
        return Ok(None);
    }
    let ([outer, channels, inner], wants_scale) = (spec.split(&setup.output_shape()), setup.wants(1));
    let layout = QuantLayout { outer, channels, inner, block: spec.block_size };
    Ok(Some(Box::new(move |operands| {
        let first = usize::from(is_gradient);
        let (scale, zero_point) = (read(operands, first + 1), read(operands, first + 2));
        let quantizer = Quantizer { layout, scale: &scale, zero_point: &zero_point, min: spec.min, max: spec.max };
        if !is_gradient {
            return Ok(vec![overwrite(operands, &memory, |x, y| kernels::fake_quant(x, &quantizer, y)).into_array()]);
        }
        let (x, mut dscale) = (read(operands, 1), wants_scale.then(|| memory.take(scale.len())));
        let dx = overwrite(operands, &memory, |dy, dx| {
            kernels::fake_quant_backward(dy, &x, &quantizer, dx, dscale.as_deref_mut());
        });
        Ok([dx].into_iter().chain(dscale).map(Owned::into_array).collect())
    })))
}

fn adamw(settings: Hyperparameters, memory: Arc<Memory>) -> Kernel<Flex> {
    let Hyperparameters { beta1, beta2, epsilon, weight_decay, .. } = settings;
    Box::new(move |operands| {
        let [learning_rate, step, gradient_factor] = [0, 1, 2].map(|index| read(operands, index)[0]);
        let step = step as i64;
        let settings = kernels::AdamW { learning_rate, beta1, beta2, epsilon, weight_decay, step, gradient_factor };
        let [mut weight, mut mean, mut square] = [0, 1, 2].map(|index| memory.own(operands, PARAMETER + index));
        kernels::adamw(&settings, &read(operands, 3), &mut weight, &mut mean, &mut square);
        Ok([weight, mean, square].map(Owned::into_array).into())
    })
}

fn sgd(Hyperparameters { momentum, weight_decay, .. }: Hyperparameters, memory: Arc<Memory>) -> Kernel<Flex> {
    Box::new(move |operands| {
        let [learning_rate, gradient_factor] = [0, 2].map(|index| read(operands, index)[0]);
        let settings = kernels::Sgd { learning_rate, momentum, weight_decay, gradient_factor };
        let mut weight = memory.own(operands, PARAMETER);
        let mut buffer = operands.get(PARAMETER + 1).is_some().then(|| memory.own(operands, PARAMETER + 1));
        kernels::sgd(&settings, &read(operands, 3), &mut weight, buffer.as_deref_mut());
        Ok([weight].into_iter().chain(buffer).map(Owned::into_array).collect())
    })
}

/// Takes the sums whose kept axes are adjacent, as in the gradient of a bias.
fn sum(shape: &[usize], axes: &[usize], memory: Arc<Memory>) -> Option<Kernel<Flex>> {
    let is_kept = |axis: &usize| !axes.contains(axis) && shape[*axis] != 1;
    let first = (0..shape.len()).find(is_kept).unwrap_or(0);
    let end = (0..shape.len()).rfind(is_kept).map_or(0, |last| last + 1);
    if shape.contains(&0) || (first..end).any(|axis| axes.contains(&axis) && shape[axis] != 1) {
        return None;
    }
    let (length, inner) = (shape[first..end].iter().product(), shape[end..].iter().product());
    Some(single(move |operands| {
        let mut sums = memory.take(length);
        kernels::sum_channels(&read(operands, 0), inner, &mut sums);
        sums.into_array()
    }))
}
