//! Average pooling, and max pooling with a window that is too large for a layer.

use anyhow::Result;
use qat_graph::operators::window::Window;
use qat_kernels_gpu::{Pool, PoolKind};

use super::{GpuEngine, Kernel, Setup, launching};

/// The kernel for pooling or its gradient, or `None` for what a plain operator computes.
pub fn kernel(kind: &str, engine: &GpuEngine, setup: &Setup) -> Result<Option<Kernel>> {
    let is_pooling = matches!(
        kind,
        "MaxPool" | "AveragePool" | "qat.MaxPoolGrad" | "qat.AveragePoolGrad"
    );
    if !is_pooling || setup.ctx.present().any(|fact| fact.count() == Some(0)) {
        return Ok(None);
    }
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
                .pool(&pool, call.buffers::<1>()[0], call.output(0)),
            (true, false) => {
                engine
                    .gpu
                    .pool_backward(&pool, call.buffers::<1>()[0], None, call.output(0))
            }
            (true, true) => {
                let [dy, x] = call.buffers();
                engine.gpu.pool_backward(&pool, dy, Some(x), call.output(0));
            }
        }
    })))
}
