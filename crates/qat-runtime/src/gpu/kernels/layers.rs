//! Softmax, cross-entropy, normalization and pooling.

use anyhow::Result;
use qat_graph::operators::window::Window;
use qat_kernels_gpu::{Lines, Pool, PoolKind};
use qat_plan::chain::Kind;

use super::{GpuEngine, Kernel, Setup, launching};
use crate::check::Check;
use crate::gpu::tensors;

/// The kernel for a softmax, cross-entropy, normalization or pooling step, or `None` for another.
pub fn kernel(kind: &str, engine: &GpuEngine, setup: &Setup) -> Result<Option<Kernel>> {
    let node = setup.node();
    let ctx = &setup.ctx;
    if ctx.present().any(|fact| fact.count() == Some(0)) {
        return Ok(None);
    }
    let along = |default| {
        ctx.axis(default)
            .map(|axis| Lines::along(&setup.input_shape(0), axis))
    };
    let rows = || {
        along(-1).map(|lines| Lines {
            length: lines.length * lines.inner,
            inner: 1,
            ..lines
        })
    };
    let center = node.flag("center");
    Ok(Some(match kind {
        "Softmax" | "LogSoftmax" => {
            let lines = along(-1)?;
            let is_log = kind == "LogSoftmax";
            launching(engine, setup, move |engine, call| {
                let [x] = call.dense(engine);
                engine.gpu.softmax(lines, &x, call.output(0), is_log);
            })
        }
        "qat.CrossEntropy" => {
            let lines = along(1)?;
            let check = engine.check_id(
                Some(node),
                Check::Label {
                    classes: lines.length,
                },
            );
            launching(engine, setup, move |engine, call| {
                engine.gpu.cross_entropy(
                    lines,
                    call.dense(engine).each_ref(),
                    call.output(0),
                    check,
                );
            })
        }
        "qat.CrossEntropyGrad" => {
            let lines = along(1)?;
            launching(engine, setup, move |engine, call| {
                engine.gpu.cross_entropy_backward(
                    lines,
                    call.dense(engine).each_ref(),
                    call.output(0),
                );
            })
        }
        "qat.Standardize" => {
            let lines = rows()?;
            let epsilon = node.float("epsilon").unwrap_or(0.0);
            launching(engine, setup, move |engine, call| {
                // The kernel always writes the reciprocal deviations, even if the step has no such
                // result.
                let inverse = call
                    .outputs
                    .get(1)
                    .cloned()
                    .unwrap_or_else(|| engine.allocate(Kind::Float, &[lines.outer]));
                let [x] = call.dense(engine);
                engine.gpu.standardize(
                    lines,
                    &x,
                    [call.output(0), &tensors::of(&inverse).handle],
                    center,
                    epsilon,
                );
            })
        }
        "qat.StandardizeGrad" => {
            let lines = rows()?;
            launching(engine, setup, move |engine, call| {
                engine.gpu.standardize_backward(
                    lines,
                    call.dense(engine).each_ref(),
                    call.output(0),
                    center,
                );
            })
        }
        "MaxPool" | "AveragePool" | "qat.MaxPoolGrad" | "qat.AveragePoolGrad" => {
            return pooling(kind, engine, setup);
        }
        _ => return Ok(None),
    }))
}

/// The kernel for pooling or its gradient, or `None` for the forms that the plain operator takes.
fn pooling(kind: &str, engine: &GpuEngine, setup: &Setup) -> Result<Option<Kernel>> {
    let node = setup.node();
    let is_max = kind.contains("Max");
    let is_gradient = kind.ends_with("Grad");
    let shape = if is_gradient {
        setup.output_shape()
    } else {
        setup.input_shape(0)
    };
    let axes = Window::parse(node, None)?.axes(&shape)?;
    if !setup.output_dtype().is_float() || setup.wants(1) {
        return Ok(None);
    }
    let pool_kind = if is_max {
        PoolKind::Max
    } else {
        PoolKind::Average {
            counts_padding: node.flag("count_include_pad"),
        }
    };
    let Some(pool) = Pool::new(shape[0] * shape[1], &axes, pool_kind) else {
        return Ok(None);
    };
    Ok(Some(launching(engine, setup, move |engine, call| {
        match (is_gradient, is_max) {
            (false, _) => engine
                .gpu
                .pool(&pool, &call.dense::<1>(engine)[0], call.output(0)),
            (true, false) => {
                engine
                    .gpu
                    .pool_backward(&pool, &call.dense::<1>(engine)[0], None, call.output(0))
            }
            (true, true) => {
                let [dy, x] = call.dense(engine);
                engine
                    .gpu
                    .pool_backward(&pool, &dy, Some(&x), call.output(0));
            }
        }
    })))
}
