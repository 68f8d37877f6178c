//! Checks a device against plain references.

use serde::Serialize;

use crate::error::public;
use crate::{Device, Result};

/// The result of [`selftest`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SelfTest {
    /// Whether every check passed.
    pub passed: bool,
    /// In the order that they ran.
    pub checks: Vec<SelfTestCheck>,
    /// The bytes that FakeQuant reads and writes in a second, in billions. It is no part of passing.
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
    /// The largest difference of any element, over the largest magnitude in its tensor. `None` if it did not run.
    pub difference: Option<f64>,
    /// 0 demands the same values.
    pub limit: f64,
    /// What kept it from running.
    pub error: Option<String>,
}

/// Compares each of the device's kernels, forward and backward, with burn's plain operators on the CPU, and a few
/// training steps with the CPU's. `observe` sees each check as it ends.
pub fn selftest(device: &Device, mut observe: impl FnMut(&SelfTestCheck)) -> Result<SelfTest> {
    let checks = public(|| qat_runtime::selftest::checks(device.runtime.precision()))?.into_iter().map(|check| {
        let (difference, error) = match check.difference(&device.runtime) {
            Ok(difference) => (Some(difference), None),
            Err(error) => (None, Some(format!("{error:#}"))),
        };
        let passed = difference.is_some_and(|difference| difference <= check.limit);
        let result = SelfTestCheck { name: check.name, passed, difference, limit: check.limit, error };
        observe(&result);
        result
    });
    let checks: Vec<_> = checks.collect();
    let fake_quant_gb_per_s = qat_runtime::selftest::fake_quant_rate(&device.runtime).ok().map(|rate| rate / 1e9);
    Ok(SelfTest { passed: checks.iter().all(|check| check.passed), checks, fake_quant_gb_per_s })
}
