//! Checks a device against plain references.

use qat_base::ErrorKind;
use serde::Serialize;

use crate::device::Device;
use crate::error::{Result, public};

/// The result of [`selftest`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SelfTest {
    /// Whether every check passed.
    pub passed: bool,
    /// The checks, in the order that they ran.
    pub checks: Vec<SelfTestCheck>,
    /// The bytes that FakeQuant reads and writes in a second, in billions. It is no part of
    /// passing.
    pub fake_quant_gb_per_s: Option<f64>,
}

/// One kernel, or a few training steps, beside its reference.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SelfTestCheck {
    /// What was compared.
    pub name: String,
    /// Whether it ran, and its difference is within the limit.
    pub passed: bool,
    /// The largest difference of any element, over the largest magnitude in its tensor. `None` if
    /// it did not run.
    pub difference: Option<f64>,
    /// The largest difference that passes. 0 demands the same values.
    pub limit: f64,
    /// What kept it from running.
    pub error: Option<String>,
}

/// Compares each of the device's kernels, forward and backward, with burn's plain operators on the
/// CPU, and a few training steps with the CPU's. `observe` sees each check as it ends.
pub fn selftest(device: &Device, mut observe: impl FnMut(&SelfTestCheck)) -> Result<SelfTest> {
    let mut checks = Vec::new();
    for check in public(ErrorKind::Device, || {
        qat_runtime::selftest::checks(device.runtime.precision())
    })? {
        let difference = check.difference(&device.runtime);
        let result = SelfTestCheck {
            passed: difference
                .as_ref()
                .is_ok_and(|difference| *difference <= check.limit),
            error: difference.as_ref().err().map(|error| format!("{error:#}")),
            difference: difference.ok(),
            limit: check.limit,
            name: check.name,
        };
        observe(&result);
        checks.push(result);
    }
    let fake_quant_gb_per_s = qat_runtime::selftest::fake_quant_rate(&device.runtime)
        .ok()
        .map(|rate| rate / 1e9);
    Ok(SelfTest {
        passed: checks.iter().all(|check| check.passed),
        checks,
        fake_quant_gb_per_s,
    })
}
