//! Compares every kernel with a plain reference, on every instruction set that the processor has.

mod attention;
mod chains;
mod convolution;
mod gemm;
mod loss;
mod optimizer;
mod packed;
mod pooling;
mod support;

/// The instruction set is fixed for a process, so the suite runs itself again under each cap.
#[test]
#[cfg(target_arch = "x86_64")]
fn narrower_instruction_sets_pass_too() {
    use std::arch::is_x86_feature_detected as has;
    if let Ok(expected) = std::env::var("QAT_TEST_EXPECTED_ISA") {
        return assert_eq!(qat_kernels_cpu::instruction_set(), expected);
    }
    let caps = [
        ("avx512", has!("avx512vl")),
        ("avx2vnni", has!("avxvnni")),
        ("avx2", has!("avx2")),
        ("portable", true),
    ];
    for (cap, is_supported) in caps {
        if !is_supported || cap == qat_kernels_cpu::instruction_set() {
            continue;
        }
        let mut suite = std::process::Command::new(std::env::current_exe().unwrap());
        let output = suite
            .env("QAT_CPU_ISA", cap)
            .env("QAT_TEST_EXPECTED_ISA", cap)
            .output()
            .unwrap();
        assert!(
            output.status.success(),
            "with {cap}: {}\n{}",
            output.status,
            String::from_utf8_lossy(&output.stdout)
        );
    }
}
