//! Prints what a training step asks of an H100, counted from its plan, as the table in `docs/gpu.md`
//! has it. No GPU is needed, only what `tests/nvrtc.rs` needs.
//!
//! Each argument is a folder that `benches.make_benchmarks` has written.

#[path = "../tests/offline/mod.rs"]
mod offline;

use std::path::PathBuf;

use anyhow::Result;
use qat_graph::Graph;
use qat_kernels_gpu::Work;
use qat_kernels_gpu::offline::Collector;
use qat_passes::analysis::AnalyzedModel;
use qat_passes::pipeline::Options;
use qat_runtime::Precision;
use qat_runtime::gpu::H100;

fn main() -> Result<()> {
    println!(
        "| Workload | Precision | Launches | MB moved | int8 GOP | TF32 or bf16 GOP | float32 GOP | On tensor cores \
         | Repeated GOP | Kernels | Most registers |"
    );
    println!("|---|---|---|---|---|---|---|---|---|---|---|");
    for folder in std::env::args_os().skip(1).map(PathBuf::from) {
        let model = AnalyzedModel::from(qat_onnx::read(&folder.join("model.onnx"))?);
        let artifacts = model.generate(&Options::default())?;
        let batch = qat_data::Dataset::open(&folder.join("batch.npz"))?;
        for (name, precision) in [("tf32", Precision::Tf32), ("bf16", Precision::Bf16)] {
            let graphs = [&artifacts.training, &artifacts.optimizer];
            let workload = folder.file_name().unwrap_or_default().display();
            println!(
                "| `{workload}` | `{name}` | {} |",
                counts(graphs, &batch, precision)?
            );
        }
    }
    Ok(())
}

/// The cells of the table for one run of each graph.
fn counts(graphs: [&Graph; 2], batch: &qat_data::Dataset, precision: Precision) -> Result<String> {
    let collector = Collector::new(&[90]);
    let device = offline::device(&collector, H100.threads, precision)?;
    let mut work = Work::default();
    for graph in graphs {
        let data = |info: &_| offline::tensor_for(batch, info);
        work += offline::work_of(graph.clone(), &device, &collector, data)?;
    }
    let kernels = offline::compile(&collector)?;
    let registers = kernels
        .iter()
        .filter_map(|(_, compiled)| compiled.registers());
    let giga = |count: u64| count as f64 / 1e9;
    Ok(format!(
        "{} | {:.0} | {:.2} | {:.2} | {:.2} | {:.1}% | {:.2} | {} | {}",
        work.launches,
        work.bytes as f64 / 1e6,
        giga(work.integer_operations),
        giga(work.rounded_operations),
        giga(work.float_operations),
        100.0 * work.tensor_core_share(),
        giga(work.repeated_operations),
        kernels.len(),
        registers.max().unwrap_or(0),
    ))
}
