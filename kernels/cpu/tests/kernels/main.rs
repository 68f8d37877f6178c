//! Compares every kernel with a plain reference, on every instruction set that the processor has.

mod convolution;
mod elementwise;
mod gemm;
mod pooling;
mod quantize;
mod support;

use std::process::Command;

use qat_kernels_cpu::instruction_set;

/// The instruction set is fixed for a process, so the suite runs itself again under the next lower cap.
#[test]
fn narrower_instruction_sets_pass_too() {
    let current = instruction_set();
    if let Ok(expected) = std::env::var("QAT_TEST_EXPECTED_ISA") {
        assert_eq!(current, expected);
    }
    let next = match current {
        "avx512" => "avx2",
        "avx2" => "portable",
        _ => return,
    };
    let mut suite = Command::new(std::env::current_exe().unwrap());
    let output = suite.env("QAT_CPU_ISA", next).env("QAT_TEST_EXPECTED_ISA", next).output().unwrap();
    assert!(output.status.success(), "with {next}: {}\n{}", output.status, String::from_utf8_lossy(&output.stdout));
}
