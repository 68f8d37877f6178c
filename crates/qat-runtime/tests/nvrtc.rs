//! Compiles our kernels for NVIDIA GPUs, with none present. It needs NVRTC and CUDA's headers,
//! which `kernels/gpu/cuda_from_wheels.py` provides, and any wgpu adapter to allocate on.
//!
//! A chain's kernel is generated for that chain. The self-test reaches every function, access and
//! store that one is made of, and the corpus adds the chains of real models.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use qat_graph::{Fact, Tensor, ValueInfo};
use qat_kernels_gpu::Traits;
use qat_kernels_gpu::offline::{Collected, Collector};
use qat_passes::analysis::AnalyzedModel;
use qat_passes::loss::{LossKind, LossOptions};
use qat_passes::pipeline::Options;
use qat_runtime::{Buffer, Device, Precision, Session, selftest};
use rayon::prelude::*;

const ARCHITECTURES: [u32; 2] = [80, 90];
/// The thread counts to choose kernels for: an H100's, and so few that every GEMM takes large tiles
/// and no work is split.
const THREADS: [usize; 2] = [132 * 2048, 0];

/// A device that hands its kernels to `collector` in place of running them.
fn device(collector: &Arc<Collector>, threads: usize, precision: Precision) -> Device {
    let traits = Traits {
        divides_exactly: true,
        has_tensor_cores: true,
        threads,
    };
    qat_runtime::gpu::wgpu_adapter()
        .expect("a wgpu adapter")
        .open_offline(traits, precision, collector)
        .unwrap()
}

/// Compiles the kernels that are new since the last call, and returns each with its PTX.
fn compile(collector: &Collector) -> Vec<(Collected, String)> {
    let compile = |kernel: Collected| match kernel.compile() {
        Ok(ptx) => (kernel, ptx),
        Err(error) => panic!("{error:#}"),
    };
    let compiled: Vec<_> = collector.take().into_par_iter().map(compile).collect();
    println!("{} kernels compiled", compiled.len());
    compiled
}

/// A path in the repository.
fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../..")
        .join(path)
}

/// The names of the kernels in the sources below `folder`.
fn declared_kernels(folder: &Path) -> Vec<String> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            names.extend(declared_kernels(&path));
            continue;
        }
        for after_attribute in fs::read_to_string(path)
            .unwrap()
            .split("#[cube(launch")
            .skip(1)
        {
            let (_, signature) = after_attribute.split_once("fn ").unwrap();
            names.push(signature.split(['(', '<']).next().unwrap().into());
        }
    }
    names
}

#[test]
fn every_kernel_compiles_in_every_variant() {
    let collector = Collector::new(&ARCHITECTURES);
    for precision in [Precision::F32, Precision::Tf32, Precision::Bf16] {
        for threads in THREADS {
            let device = device(&collector, threads, precision);
            for check in selftest::checks(precision).unwrap() {
                check.run(&device).unwrap();
            }
        }
        for (kernel, ptx) in compile(&collector) {
            // Only GEMMs reach the tensor cores, only when asked to, and only those are new after
            // float32.
            let format = [("tf32", Precision::Tf32), ("bf16", Precision::Bf16)]
                .into_iter()
                .find(|(name, _)| {
                    ptx.lines()
                        .any(|line| line.contains("mma.sync") && line.contains(name))
                });
            assert_eq!(
                format.map_or(Precision::F32, |(_, format)| format),
                precision,
                "{}",
                kernel.describe()
            );
            if kernel.describe().contains("Ratio") {
                assert!(
                    ptx.contains("div.rn.f32")
                        && !ptx.contains("div.approx")
                        && !ptx.contains("div.full")
                );
            }
            if kernel
                .describe()
                .split_whitespace()
                .collect::<String>()
                .contains("Level(None")
            {
                assert!(
                    ptx.contains("cvt.rni.f32.f32"),
                    "ties must go to even in {}",
                    kernel.describe()
                );
            }
        }
    }
    let reached: BTreeSet<_> = collector
        .names()
        .into_iter()
        .flat_map(|name| name.split("::"))
        .collect();
    for kernel in declared_kernels(&repository("kernels/gpu/src")) {
        assert!(
            reached.contains(kernel.as_str()),
            "the self-test does not reach the kernel {kernel}"
        );
    }
}

#[test]
fn the_chains_of_real_models_compile() {
    let collector = Collector::new(&ARCHITECTURES);
    let device = device(&collector, THREADS[0], Precision::F32);
    for case in [
        "ort_bert",
        "ort_mobilenet",
        "dynamo_llama",
        "script_lstm_gru",
    ] {
        let case = repository("tests/corpus").join(case);
        let options = Options {
            loss: LossOptions {
                kind: LossKind::Mse,
                ..Default::default()
            },
            learn_scales: true,
            ..Default::default()
        };
        let model = AnalyzedModel::from(qat_onnx::read(&case.join("model.onnx")).unwrap());
        let graph = model.generate(&options).unwrap().training;
        let data = qat_data::Dataset::open(&case.join("batch.npz")).unwrap();
        let expected = qat_data::Dataset::open(&case.join("expected.npz")).unwrap();
        let read = |file: &qat_data::Dataset, info: ValueInfo| {
            file.select(&[info]).unwrap().whole().unwrap().remove(0)
        };
        let input = |info: &ValueInfo| match Fact::declared(info).unwrap().sizes() {
            Ok(shape) => Tensor::zeros(info.dtype.unwrap(), &shape),
            Err(_) if info.name == "target" => read(
                &expected,
                ValueInfo {
                    name: "output".into(),
                    ..info.clone()
                },
            ),
            Err(_) => read(&data, info.clone()),
        };
        let inputs = graph.inputs.iter().map(input).map(Buffer::from).collect();
        Session::new(graph, &device).unwrap().run(inputs).unwrap();
    }
    assert!(compile(&collector).len() > 50);
}
