//! Compiles our kernels for NVIDIA GPUs, with none present. It needs a `python3` on the path that
//! has `kernels/nvrtc/requirements.txt`, and any wgpu adapter to allocate on.
//!
//! A chain's kernel is generated for that chain. The self-test reaches every function, access and
//! store that one is made of, and the corpus adds the chains of real models.

mod offline;

use std::collections::BTreeSet;
use std::ffi::CStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use offline::{compile, compiler, device, tensor_for, work_of};
use qat_graph::{Tensor, ValueInfo};
use qat_kernels_gpu::Format;
use qat_kernels_gpu::offline::{Collected, Collector};
use qat_nvrtc::{Compiled, Compiler, Places, Target, Version};
use qat_passes::analysis::AnalyzedModel;
use qat_passes::loss::{LossKind, LossOptions};
use qat_passes::pipeline::Options;
use qat_runtime::accelerator::{Bands, Bins};
use qat_runtime::gpu::H100;
use qat_runtime::{Buffer, Device, Precision, selftest};

const ARCHITECTURES: [u32; 2] = [80, 90];
/// The most registers of a thread. With more, a processor could not hold twelve warps.
const MAX_REGISTERS: usize = 168;
/// The rows with which a device without threads takes its largest tiles.
const LARGE_ROWS: usize = 248;
/// Words from the names of self-tests that together reach every kernel, and every function of a chain.
const ONE_OF_EACH: [&str; 14] = [
    "uantized",
    "attention",
    "between layers",
    "FakeQuant float8e4m3fn,",
    "Elementwise chains",
    "Activations",
    "Comparisons",
    "cross-entropy",
    "Gather",
    "TopK",
    "GRU",
    "AveragePool",
    "Parts of feature maps",
    "Training steps with AdamW",
];

/// A path in the repository.
fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../..")
        .join(path)
}

/// The names of the kernels in the sources below `folder`. Each must end by checking its accesses.
fn declared_kernels(folder: &Path) -> Vec<String> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            names.extend(declared_kernels(&path));
            continue;
        }
        let text = fs::read_to_string(path).unwrap();
        for after_attribute in text.split("\n#[cube(launch").skip(1) {
            let (_, function) = after_attribute.split_once("fn ").unwrap();
            let (name, _) = function.split_once('(').unwrap();
            let (body, _) = function.split_once("\n}\n").unwrap();
            assert!(body.ends_with("guard.check_accesses();"), "{name}");
            names.push(name.into());
        }
    }
    names
}

/// The lines of PTX that lie in a loop: between a label and the last branch back to it.
fn lines_in_loops(ptx: &str) -> Vec<&str> {
    let lines: Vec<&str> = ptx.lines().map(str::trim).collect();
    let mut is_in_loop = vec![false; lines.len()];
    for (start, line) in lines.iter().enumerate() {
        let Some(label) = line.strip_suffix(':') else {
            continue;
        };
        let jump = format!("{label};");
        let is_jump = |line: &&str| line.contains("bra") && line.ends_with(&jump);
        if let Some(end) = lines[start..].iter().rposition(is_jump) {
            is_in_loop[start..start + end].fill(true);
        }
    }
    let pairs = lines.into_iter().zip(is_in_loop);
    pairs
        .filter_map(|(line, is_in)| is_in.then_some(line))
        .collect()
}

/// The word after each `key` in a kernel's description.
fn values_of<'a>(description: &'a str, key: &str) -> Vec<&'a str> {
    let rests = description.split(key).skip(1);
    rests
        .filter_map(|rest| rest.split([',', ' ']).next())
        .collect()
}

/// Compiles the kernels that are new, none of which may spill or take too many registers.
fn compile_within_budget(collector: &Collector) -> Vec<(Collected, Compiled)> {
    let kernels = compile(collector).unwrap();
    println!("{} kernels compiled", kernels.len());
    let mut excesses = Vec::new();
    for (kernel, compiled) in &kernels {
        let registers = compiled.registers().unwrap();
        let spilled = compiled.spilled_bytes().unwrap();
        if registers > MAX_REGISTERS || spilled > 0 {
            let name = kernel.describe();
            excesses.push(format!(
                "{registers} registers, {spilled} bytes spilled: {name}"
            ));
        }
    }
    assert!(excesses.is_empty(), "{}", excesses.join("\n"));
    kernels
}

/// Holds a kernel to exact rounding, and checks that its main loop has
/// the instructions of its format. Returns the formats in which it uses tensor cores.
fn check_code(kernel: &Collected, compiled: &Compiled) -> Vec<Format> {
    let description = kernel.describe();
    let ptx = &compiled.ptx;
    if description.contains("Ratio") {
        assert!(!ptx.contains("div.approx") && !ptx.contains("div.full"));
    }
    if description.contains("Level(None") {
        let has_both = ptx.contains("div.rn.f32") && ptx.contains("cvt.rni.f32.f32");
        assert!(has_both, "ties must go to even in {description}");
    }

    let in_loops = lines_in_loops(ptx);
    let count = |name: &str| in_loops.iter().filter(|line| line.contains(name)).count();
    let mut formats = Vec::new();
    for format in [Format::Bytes, Format::Bf16, Format::Tf32] {
        let instruction = format.instruction().unwrap();
        let is_expected = values_of(&description, "format: ").contains(&&*format!("{format:?}"));
        assert_eq!(ptx.contains(instruction), is_expected, "{description}");
        if !is_expected {
            continue;
        }
        formats.push(format);
        assert!(count(instruction) > 0, "{description}");
        assert_eq!(compiled.local_bytes(), Some(0), "{description}");
        if kernel.name() == "gemm" {
            // An instruction takes eight words of the depth, and a cube has eight warps.
            let depth: usize = values_of(&description, " depth: ")[0].parse().unwrap();
            let steps = depth / format.per_word() / 8;
            let sides = values_of(&description, "free: ").into_iter().take(2);
            let results: usize = sides.map(|side| side.parse::<usize>().unwrap()).product();
            let per_stage = steps * results / (16 * 8) / 8;
            assert_eq!(count(instruction) % per_stage, 0, "{description}");
            assert!(
                format == Format::Tf32 || count("ldmatrix") > 0,
                "{description}"
            );
            let is_async = description.contains("is_async: true");
            assert_eq!(count("cp.async.c") > 0, is_async, "{description}");
        }
    }
    formats
}

/// Compiles what the self-tests with one of these words in their names launch, on a device with so many
/// threads. Checks each new kernel, and that only the formats which the precision allows occur.
fn check_self_tests(
    collector: &Arc<Collector>,
    precision: Precision,
    threads: usize,
    words: &[&str],
) {
    let device = device(collector, threads, precision).unwrap();
    for check in selftest::checks_with(precision, LARGE_ROWS).unwrap() {
        if words.iter().any(|word| check.name.contains(word)) {
            check.run(&device).unwrap();
        }
    }
    let mut has_own_format = false;
    for (kernel, compiled) in compile_within_budget(collector) {
        for format in check_code(&kernel, &compiled) {
            let is_own = format!("{format:?}") == format!("{precision:?}");
            // Levels are exact in bytes, and in attention's bfloat16.
            let is_exact =
                format == Format::Bytes || format == Format::Bf16 && kernel.name() != "gemm";
            assert!(is_own || is_exact, "{}", kernel.describe());
            has_own_format |= is_own;
        }
    }
    assert!(has_own_format || precision == Precision::F32 || threads > 0);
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
fn every_kernel_compiles_within_its_budget() {
    let collector = Collector::new(&ARCHITECTURES);
    summarize(&device(&collector, H100.threads, Precision::Bf16).unwrap());
    // Without threads, every GEMM takes the largest tiles that it fills, and no work is split.
    check_self_tests(&collector, Precision::Bf16, 0, &ONE_OF_EACH);
    check_self_tests(&collector, Precision::Bf16, H100.threads, &["Reductions"]);
    for precision in [Precision::Tf32, Precision::F32] {
        check_self_tests(&collector, precision, 0, &["large tiles", "in attention"]);
    }
    let names = collector.names();
    let reached: BTreeSet<_> = names.iter().flat_map(|name| name.split("::")).collect();
    for kernel in declared_kernels(&repository("kernels/gpu/src")) {
        assert!(
            reached.contains(kernel.as_str()),
            "the self-test does not reach the kernel {kernel}"
        );
    }
}

#[test]
#[ignore = "too slow for CI"]
fn every_variant_of_every_kernel_compiles_within_its_budget() {
    let collector = Collector::new(&ARCHITECTURES);
    for precision in [Precision::Bf16, Precision::Tf32, Precision::F32] {
        for threads in [0, H100.threads] {
            check_self_tests(&collector, precision, threads, &[""]);
        }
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
        compiler(architecture).unwrap();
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

/// Plans the training step of a model of the corpus, with learned scales, and returns its work.
fn training_step(case: &str, collector: &Arc<Collector>) -> qat_kernels_gpu::Work {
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
    let batch = qat_data::Dataset::open(&case.join("batch.npz")).unwrap();
    let expected = qat_data::Dataset::open(&case.join("expected.npz")).unwrap();
    let data = |info: &ValueInfo| match info.name.as_str() {
        "target" => {
            let output = ValueInfo {
                name: "output".into(),
                ..info.clone()
            };
            tensor_for(&expected, &output)
        }
        _ => tensor_for(&batch, info),
    };
    let device = device(collector, H100.threads, Precision::Bf16).unwrap();
    work_of(graph, &device, collector, data).unwrap()
}

#[test]
fn the_dense_layers_of_quantized_models_run_on_tensor_cores() {
    let collector = Collector::new(&[]);
    for case in ["ort_bert", "ort_mobilenet", "ort_resnet_per_channel"] {
        let work = training_step(case, &collector);
        assert!(work.tensor_core_share() >= 0.95, "{case}: {work:?}");
        assert!(work.integer_operations > 0, "{case}: {work:?}");
        // Only attention in tiles repeats anything.
        assert_eq!(work.repeated_operations > 0, case == "ort_bert");
    }
}

#[test]
#[ignore = "too slow for CI"]
fn the_kernels_of_real_models_compile_within_their_budget() {
    let collector = Collector::new(&ARCHITECTURES);
    for case in [
        "ort_bert",
        "ort_mobilenet",
        "dynamo_llama",
        "script_lstm_gru",
    ] {
        training_step(case, &collector);
    }
    let kernels = compile_within_budget(&collector);
    assert!(kernels.len() > 50);
    for (kernel, compiled) in kernels {
        check_code(&kernel, &compiled);
    }
}
