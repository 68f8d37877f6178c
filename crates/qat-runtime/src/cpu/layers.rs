//! Matrix products, convolutions and max pooling. Each hands its results to an epilogue: the chain
//! of elementwise operators that follows it.

use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use qat_graph::operators::window::Window;
use qat_kernels_cpu::{Convolution, Layer, Matrices, Pass, Precision, Values};
use qat_plan::memory::Memory;
use qat_plan::{Levels, Plan, Slot, Step};

use super::chain::BoundChain;
use super::slices::{OperandSlices, Outcome, SlicedKernel, StepSlices};
use crate::operators::{ConvGeometry, as_matrices};

/// The kernel for a fused layer and its epilogue.
pub fn kernel(
    plan: &Plan,
    memory: &Memory,
    step: &Step,
    fused: &qat_plan::Layer,
    epilogue: BoundChain,
    backward_precision: Precision,
) -> Result<SlicedKernel> {
    let precision = if step.is_backward {
        backward_precision
    } else if fused.levels == [None; 2] && !fused.epilogue.quantizes() {
        Precision::Float32
    } else {
        // Larger rounding errors would move more values to another level than an engine's.
        Precision::Direct
    };
    // Max pooling has one operand, and ignores the second.
    let second = usize::from(!step.node.is("MaxPool"));
    let slots = [0, second].map(|index| {
        step.operand(index)
            .expect("the shape rule has required this input")
    });
    let layer = layer(plan, memory, step, slots, fused, precision)?;
    let operand = |index: usize| {
        let channels = |levels: Levels| {
            levels
                .axis
                .map_or(1, |axis| memory.views[slots[index]].shape[axis])
        };
        LayerOperand {
            slot: slots[index],
            levels: fused.levels[index],
            numbers: vec![0.0; 2 * fused.levels[index].map_or(0, channels)],
        }
    };
    let multiply_adds = layer.multiply_adds();
    let operands = Mutex::new([operand(0), operand(second)]);
    let run = Box::new(move |call: StepSlices| {
        let [a, b] = &mut *operands.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(a) = a.values(&call.operands) else {
            return Ok(Outcome::NeedsFloats);
        };
        let Some(b) = b.values(&call.operands) else {
            return Ok(Outcome::NeedsFloats);
        };
        let is_stored = layer.run(a, b, epilogue.sink(&call.operands, call.results));
        Ok(if is_stored {
            Outcome::DoneBy(layer.method(a, b))
        } else {
            Outcome::NeedsFloats
        })
    });
    Ok(SlicedKernel { run, multiply_adds })
}

/// One of a layer's two operands.
struct LayerOperand {
    slot: Slot,
    /// How it is quantized, if it is stored as levels and not as floats.
    levels: Option<Levels>,
    /// Room for the scales, and then the zero points, so that a run allocates none.
    numbers: Vec<f32>,
}

impl LayerOperand {
    /// The operand as the kernels take it, or `None` if they cannot use its scales or zero points.
    fn values<'a>(&'a mut self, operands: &OperandSlices<'a>) -> Option<Values<'a>> {
        let Some(levels) = self.levels else {
            return Some(Values::Floats(operands.get(self.slot)));
        };
        let channels = self.numbers.len() / 2;
        let (scales, zeros) = self.numbers.split_at_mut(channels);
        operands.read_numbers(levels.scale, scales);
        operands.read_numbers(levels.zero_point, zeros);
        for zero in zeros.iter_mut() {
            *zero += f32::from(levels.offset);
        }
        // Two scales are multiplied, which must neither overflow nor vanish.
        let is_valid = scales.iter().all(|scale| (1e-18..1e18).contains(scale))
            && zeros.iter().all(|&zero| f32::from(zero as u8) == zero);
        is_valid.then(|| {
            Values::Levels(qat_kernels_cpu::Levels {
                bytes: operands.bytes(self.slot),
                scales,
                zeros,
            })
        })
    }
}

/// Prepares the kernel of `qat-kernels-cpu` for a step whose operands lie in `slots`.
fn layer(
    plan: &Plan,
    memory: &Memory,
    step: &Step,
    slots: [Slot; 2],
    fused: &qat_plan::Layer,
    precision: Precision,
) -> Result<Layer> {
    let node = &step.node;
    if let Some(conv) = ConvGeometry::of_layer(plan, step, fused)? {
        let pass = match node.kind().as_str() {
            "Conv" => Pass::Forward,
            "qat.ConvInputGrad" => Pass::InputGradient,
            _ => Pass::WeightGradient,
        };
        let channels = [conv.x[1], conv.weight[0]];
        let conv = Convolution::new(conv.x[0], channels, conv.groups, &conv.axes);
        return Ok(Layer::convolution(&conv, pass, precision));
    }
    if plan.is_gemm(step) {
        let channel_axis = fused.levels[1].and_then(|levels| levels.axis);
        let [a, b] = matrices(memory, step, slots, channel_axis);
        return Ok(Layer::gemm(a, b, precision));
    }
    let x = plan.shape(slots[1]);
    let axes = Window::parse(node, None)?.axes(&x)?;
    let prepare = if node.is("MaxPool") {
        Layer::max_pool
    } else {
        Layer::max_pool_gradient
    };
    Ok(prepare(x[0], x[1], &axes))
}

/// Describes both operands of a MatMul or Gemm as batches of matrices, with the same batch axes.
fn matrices(
    memory: &Memory,
    step: &Step,
    slots: [Slot; 2],
    channel_axis: Option<usize>,
) -> [Matrices; 2] {
    let shapes = as_matrices(slots.map(|slot| &memory.views[slot].shape[..]));
    let rank = shapes[0].len();
    let [mut a, mut b] = [0, 1].map(|index| {
        let view = &memory.views[slots[index]];
        let shape = shapes[index].clone();
        let mut matrices = Matrices {
            strides: view.strides_as(&shape),
            shape,
            channel_axis: channel_axis.unwrap_or(0),
        };
        if step.node.flag(["transA", "transB"][index]) {
            matrices.shape.swap(0, 1);
            matrices.strides.swap(0, 1);
            matrices.channel_axis ^= 1;
        }
        matrices
    });
    for axis in 0..rank - 2 {
        let size = a.shape[axis].max(b.shape[axis]);
        a.shape[axis] = size;
        b.shape[axis] = size;
    }
    [a, b]
}
