//! Runs the kernels for tensor cores on wgpu, with stand-ins for CUDA's instructions, and with every
//! access checked. Nearly all of the time goes into compiling shaders.

use qat_runtime::gpu::{stand_in, wgpu_adapter};
use qat_runtime::{Precision, selftest};

/// With no threads to keep busy, a GEMM takes the largest tiles that it fills, and float attention is
/// computed in tiles too.
const NO_THREADS: usize = 0;
/// With these, GEMMs split their depth, and folds their terms.
const MANY_THREADS: usize = 1 << 16;
/// The rows of the layers that fill the largest tiles.
const LARGE_ROWS: usize = 248;

/// Runs the self-tests that `is_chosen` takes by their names.
fn passes(precision: Precision, threads: usize, is_chosen: impl Fn(&str) -> bool) {
    let adapter = wgpu_adapter().expect("an adapter; Mesa has one in software");
    let device = adapter.open_as(stand_in(threads, true), precision).unwrap();
    let mut checks = selftest::checks_with(precision, LARGE_ROWS).unwrap();
    checks.retain(|check| is_chosen(&check.name));
    assert!(!checks.is_empty());
    for check in checks {
        let difference = check.difference(&device).unwrap();
        assert!(difference <= check.limit, "{}: {difference}", check.name);
    }
}

#[test]
fn layers_of_levels_are_exact_and_their_gradients_are_close() {
    passes(Precision::Bf16, NO_THREADS, |name| {
        name.to_lowercase().contains("quantized") || name == "Scale gradients between layers"
    });
}

#[test]
fn tf32_takes_floats_and_levels() {
    passes(Precision::Tf32, NO_THREADS, |name| {
        name == "MatMul and Conv in large tiles"
            || name == "Gradients of quantized layers in large tiles"
            || name == "Quantized attention"
    });
}

#[test]
fn cubes_share_the_depth_of_a_weight_gradient() {
    passes(Precision::Bf16, MANY_THREADS, |name| {
        name == "A great depth"
    });
}

#[test]
fn chains_use_warps_and_wide_loads() {
    passes(Precision::Bf16, MANY_THREADS, |name| {
        ["FakeQuant int8", "after Relu", "LayerNormalization"]
            .iter()
            .any(|word| name.contains(word))
    });
}

#[test]
#[ignore = "too slow for CI"]
fn the_whole_self_test_passes_in_every_precision() {
    passes(Precision::Bf16, NO_THREADS, |_| true);
    passes(Precision::Tf32, MANY_THREADS, |_| true);
    passes(Precision::F32, NO_THREADS, |_| true);
}
