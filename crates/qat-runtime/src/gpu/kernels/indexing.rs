//! Gather, scatter and TopK, with their indices checked on the device.

use anyhow::Result;
use qat_graph::operators::scatter::reduction;
use qat_kernels_gpu::{Lines, Scatter};
use qat_plan::chain::{Function, Kind};

use super::{GpuEngine, Kernel, Setup, launching};
use crate::check::Check;
use crate::gpu::tensors::words;

/// The kernel for an operator that takes or makes indices, or `None` for another.
pub fn kernel(kind: &str, engine: &GpuEngine, setup: &Setup) -> Result<Option<Kernel>> {
    let node = setup.node();
    let shape = setup.output_shape();
    let check = |lines: Lines| engine.check_id(Some(node), Check::Index { size: lines.length });
    let indices = || setup.input_shape(1).iter().product::<usize>();
    Ok(Some(match kind {
        "Gather" => {
            let lines = Lines::along(&setup.input_shape(0), setup.ctx.axis(0)?);
            let lines = Lines {
                inner: lines.inner * words(Kind::of(setup.output_dtype())),
                ..lines
            };
            let check = check(lines);
            let count = indices();
            launching(engine, setup, move |engine, call| {
                engine
                    .gpu
                    .gather(lines, call.buffers(), count, call.output(0), check);
            })
        }
        "qat.GatherGrad" => {
            let lines = Lines::along(
                &shape,
                setup.results[0].axis(node.int("axis").unwrap_or(0))?,
            );
            let scatter = Scatter {
                lines,
                indices: indices(),
                kind: Kind::Float,
                function: Some(Function::Add),
            };
            let check = check(lines);
            let count = shape.iter().product();
            launching(engine, setup, move |engine, call| {
                let [dy, indices] = call.buffers();
                engine.gpu.clear(call.output(0), count);
                engine
                    .gpu
                    .scatter(scatter, [indices, dy], call.output(0), check);
            })
        }
        "qat.ScatterRows" => {
            let function = match reduction(node) {
                "add" => Some(Function::Add),
                "mul" => Some(Function::Mul),
                "max" => Some(Function::Max),
                "min" => Some(Function::Min),
                _ => None,
            };
            let lines = Lines::along(&shape, 0);
            let kind = Kind::of(setup.output_dtype());
            let check = check(lines);
            let scatter = Scatter {
                lines,
                indices: indices(),
                kind,
                function,
            };
            launching(engine, setup, move |engine, call| {
                let [_, rows, updates] = call.buffers();
                engine.copy(call.input(0), &call.outputs[0]);
                engine
                    .gpu
                    .scatter(scatter, [rows, updates], call.output(0), check);
            })
        }
        "qat.TopKIndices" => {
            let axis = setup.ctx.axis(-1)?;
            let kind = Kind::of(setup.ctx.input(0).dtype);
            let lines = Lines::along(&setup.input_shape(0), axis);
            let is_largest = node.int("largest") != Some(0);
            launching(engine, setup, move |engine, call| {
                let [x] = call.buffers();
                engine
                    .gpu
                    .top_k(lines, x, kind, is_largest, shape[axis], call.output(0));
            })
        }
        _ => return Ok(None),
    }))
}
