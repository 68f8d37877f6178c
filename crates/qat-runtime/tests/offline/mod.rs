//! Runs graphs for an H100 that is not there. `tests/nvrtc.rs` and `examples/gpu_work.rs` share it.

use std::sync::Arc;

use anyhow::{Context, Result};
use qat_graph::{Fact, Graph, Tensor, ValueInfo};
use qat_kernels_gpu::offline::{Collected, Collector};
use qat_kernels_gpu::{Traits, Work};
use qat_nvrtc::{Compiled, Compiler, Target, Version};
use qat_passes::backward::gradient_name;
use qat_runtime::gpu::{H100, Traffic, wgpu_adapter};
use qat_runtime::{Buffer, Device, Precision, Session};
use rayon::prelude::*;

/// A device that chooses kernels as an H100 with so many threads would, and hands them to `collector`
/// in place of running them.
pub fn device(collector: &Arc<Collector>, threads: usize, precision: Precision) -> Result<Device> {
    let adapter = wgpu_adapter().context("wgpu has no adapter to allocate on")?;
    adapter.open_offline(Traits { threads, ..H100 }, precision, collector)
}

/// The compiler for an architecture: NVRTC 12 for one before `sm_90`, and 13 from there on.
pub fn compiler(architecture: u32) -> Result<&'static Compiler> {
    let major = if architecture < 90 { 12 } else { 13 };
    let compiler = qat_nvrtc::serve(Target {
        architecture,
        driver: Version { major, minor: 0 },
    })?;
    anyhow::ensure!(
        compiler.version().major == major,
        "NVRTC {major} is missing"
    );
    Ok(compiler)
}

/// Compiles the kernels that are new since the last call.
pub fn compile(collector: &Collector) -> Result<Vec<(Collected, Compiled)>> {
    let compile = |kernel: Collected| {
        let source = kernel.source().with_context(|| kernel.describe())?;
        let compiled = compiler(kernel.architecture)?.inspect(&source, kernel.architecture);
        let compiled = compiled.with_context(|| format!("NVRTC refuses {}", kernel.describe()))?;
        Ok((kernel, compiled))
    };
    collector.take().into_par_iter().map(compile).collect()
}

/// The work of one run of a graph. Inputs of a fixed shape are zeros, and `data` gives the others.
pub fn work_of(
    graph: Graph,
    device: &Device,
    collector: &Collector,
    data: impl Fn(&ValueInfo) -> Result<Tensor>,
) -> Result<Work> {
    let input = |info: &ValueInfo| {
        let fact = Fact::declared(info)?;
        let tensor = match fact.sizes() {
            Ok(shape) => Tensor::zeros(fact.dtype, &shape),
            Err(_) => data(info)?,
        };
        anyhow::Ok(Buffer::from(tensor))
    };
    let inputs = graph.inputs.iter().map(input).collect::<Result<_>>()?;
    let is_gradient = |name: &str| name.ends_with(&gradient_name(""));
    let mut session = Session::new(graph, device)?.with_gradients(is_gradient);
    collector.take_work();
    let mut outcome = Ok(());
    // Only burn's kernels are really launched.
    let traffic = Traffic::during(|| outcome = session.run(inputs).map(drop));
    outcome?;
    let mut work = collector.take_work();
    work.launches += traffic.launches;
    Ok(work)
}

/// The tensor in a file for one of a graph's inputs.
pub fn tensor_for(file: &qat_data::Dataset, info: &ValueInfo) -> Result<Tensor> {
    Ok(file.select(std::slice::from_ref(info))?.whole()?.remove(0))
}
