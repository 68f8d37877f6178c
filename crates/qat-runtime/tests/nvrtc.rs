//! Compiles our kernels for NVIDIA GPUs, with none present. It needs a `python3` on the path that
//! has `kernels/nvrtc/requirements.txt`, and any wgpu adapter to allocate on.
//!
//! A chain's kernel is generated for that chain. The self-test reaches every function, access and
//! store that one is made of, and the corpus adds the chains of real models.

use std::collections::BTreeSet;
use std::ffi::CStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use qat_graph::{Fact, Tensor, ValueInfo};
use qat_kernels_gpu::Traits;
use qat_kernels_gpu::offline::{Collected, Collector};
use qat_nvrtc::{Compiler, Places, Target, Version};
use qat_passes::analysis::AnalyzedModel;
use qat_passes::loss::{LossKind, LossOptions};
use qat_passes::pipeline::Options;
use qat_runtime::accelerator::{Bands, Bins};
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

/// The compiler for an architecture: NVRTC 12 for the older one, and 13 for the newer.
fn compiler(architecture: u32) -> &'static Compiler {
    let major = if architecture < 90 { 12 } else { 13 };
    let driver = Version { major, minor: 0 };
    let compiler = qat_nvrtc::serve(Target {
        architecture,
        driver,
    })
    .unwrap();
    assert_eq!(compiler.version().major, major);
    compiler
}

/// Compiles the kernels that are new since the last call, and returns each with its PTX.
fn compile(collector: &Collector) -> Vec<(Collected, String)> {
    let compile = |kernel: Collected| {
        let source = kernel.source().unwrap();
        match compiler(kernel.architecture).inspect(&source, kernel.architecture) {
            Ok(compiled) => (kernel, compiled.ptx),
            Err(error) => panic!("NVRTC refuses {}: {error:#}", kernel.describe()),
        }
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

/// Launches the kernels of calibration. No graph reaches them, so the self-test does not.
fn summarize(device: &Device) {
    let gpu = device.accelerator().unwrap();
    let x = Buffer::from(Tensor::from_f32(&[1, 2], vec![1.0; 2]));
    let bins = Bins {
        limits: [0.0, 1.0],
        per_unit: 8.0,
        count: 8,
    };
    let bands = Bands {
        extremes: [-1.0, 1.0],
        step: 1 << 20,
        count: 49,
    };
    gpu.extremes(std::slice::from_ref(&x)).unwrap();
    gpu.bin_counter(bins).add(&x).unwrap();
    gpu.band_sums(bands, &x, &x).unwrap();
}

#[test]
fn every_kernel_compiles_in_every_variant() {
    let collector = Collector::new(&ARCHITECTURES);
    summarize(&device(&collector, THREADS[0], Precision::F32));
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

/// Makes the calls that CubeCL makes, and returns what it would hand to the driver, or else the log.
#[allow(unsafe_code, reason = "cudarc marks calling NVRTC as unsafe")]
fn compile_as_cubecl(source: &CStr, architecture: &str) -> Result<Vec<u8>, String> {
    use cudarc::nvrtc::result;
    let program = result::create_program(source, None).unwrap();
    let architecture = format!("--gpu-architecture={architecture}");
    let options = [
        &architecture,
        "--include-path=/nowhere/include",
        "-lineinfo",
    ];
    // SAFETY: the program has been created, and is never destroyed.
    let (compiled, bytes) = unsafe {
        match result::compile_program(program, &options) {
            Ok(()) => (true, result::get_ptx(program)),
            Err(_) => (false, result::get_program_log(program)),
        }
    };
    let bytes: Vec<u8> = bytemuck::cast_vec(bytes.unwrap());
    if compiled {
        Ok(bytes)
    } else {
        Err(CStr::from_bytes_with_nul(&bytes)
            .unwrap()
            .to_str()
            .unwrap()
            .into())
    }
}

#[test]
fn cubecl_gets_machine_code_from_the_compiler_that_suits_each_gpu() {
    let source = c"#include <mma.h>\nextern \"C\" __global__ void negate(float *x) { *x = -*x; }";
    for (architecture, name) in ARCHITECTURES.into_iter().zip(["sm_80", "sm_90a"]) {
        compiler(architecture);
        let cubin = compile_as_cubecl(source, name).unwrap();
        assert!(cubin.starts_with(b"\x7fELF"));
        let log = compile_as_cubecl(c"void broken(", name).unwrap_err();
        assert!(log.contains("expected a"), "{log}");
    }
}

#[test]
fn a_compiled_kernel_is_kept_for_the_next_process() {
    let cache = tempfile::tempdir().unwrap();
    let target = Target {
        architecture: 80,
        driver: Version {
            major: 12,
            minor: 8,
        },
    };
    let cubin = |source: &CStr| {
        let compiler = Compiler::choose(
            &Places::of_this_machine(),
            target,
            Some(cache.path().into()),
        );
        compiler
            .unwrap()
            .cubin(source, &[c"--gpu-architecture=sm_80".into()])
            .unwrap()
    };
    let written = || {
        let files = fs::read_dir(cache.path()).unwrap().map(Result::unwrap);
        BTreeSet::from_iter(
            files.map(|file| (file.path(), file.metadata().unwrap().modified().unwrap())),
        )
    };
    let source = c"extern \"C\" __global__ void fill(float *x) { *x = 1; }";
    let first = cubin(source);
    let before = written();
    assert_eq!((cubin(source), written()), (first.clone(), before.clone()));
    assert_ne!(
        cubin(c"extern \"C\" __global__ void fill(float *x) { *x = 2; }"),
        first
    );
    assert_eq!(written().len(), before.len() + 1);
}

#[test]
fn a_gpu_that_only_the_newer_or_the_older_nvrtc_knows_gets_that_one() {
    let chosen = |architecture, major| {
        let driver = Version { major, minor: 0 };
        let compiler = Compiler::choose(
            &Places::of_this_machine(),
            Target {
                architecture,
                driver,
            },
            None,
        );
        compiler
            .map(|compiler| compiler.version().major)
            .map_err(|error| error.to_string())
    };
    assert_eq!((chosen(70, 13), chosen(121, 13)), (Ok(12), Ok(13)));
    let refusal = chosen(121, 12).unwrap_err();
    assert!(
        refusal.contains("needs a newer driver") && refusal.contains("does not know this GPU"),
        "{refusal}"
    );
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
