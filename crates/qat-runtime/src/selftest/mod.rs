//! Small runs that reach every kernel of a device, to be compared with plain references. Users run
//! them on their own GPU, and tests also compile what they launch for GPUs that are not there.

mod case;
mod kernels;
mod layers;
mod quantizers;
mod training;

use anyhow::{Result, ensure};
use qat_graph::Tensor;

use crate::device::{Device, Precision};
pub use quantizers::fake_quant_rate;

/// The limit for results that differ only because float32 sums were taken in another order.
const CLOSE: f64 = 2e-5;
/// The rows of a layer for which the largest GPU takes its largest tiles.
const LARGE_ROWS: usize = 20_008;

/// Computes a self-test's results on a device.
type RunOnDevice = Box<dyn Fn(&Device) -> Result<Vec<Tensor>>>;

/// One small run whose results on a device are compared with a reference's.
pub struct SelfTest {
    /// What it tests, in the words that users see.
    pub name: String,
    /// The largest [`SelfTest::difference`] that passes.
    pub limit: f64,
    run: RunOnDevice,
    /// Opens the device that a GPU is compared with. The CPU is always compared with burn alone.
    reference: fn(Option<usize>) -> Result<Device>,
}

/// All self-tests. Their limits allow for the rounding that `precision` brings.
pub fn checks(precision: Precision) -> Result<Vec<SelfTest>> {
    checks_with(precision, LARGE_ROWS)
}

/// Like [`checks`], with so many rows in the largest layers: a multiple of 8. A device with few threads
/// takes its largest tiles for fewer rows.
pub fn checks_with(precision: Precision, large_rows: usize) -> Result<Vec<SelfTest>> {
    let gemm_limit = match precision {
        Precision::F32 => CLOSE,
        Precision::Int16 => 2e-4,
        Precision::Tf32 => 2e-3,
        Precision::Bf16 => 1.6e-2,
    };
    let mut checks = quantizers::checks()?;
    checks.extend(kernels::checks(gemm_limit, large_rows)?);
    checks.extend(layers::checks(gemm_limit, large_rows)?);
    checks.extend(training::checks(gemm_limit)?);
    Ok(checks)
}

impl SelfTest {
    fn new(name: &str, limit: f64, run: RunOnDevice) -> Self {
        Self {
            name: name.into(),
            limit,
            run,
            reference: Device::reference,
        }
    }

    /// Computes the test's results on a device.
    pub fn run(&self, device: &Device) -> Result<Vec<Tensor>> {
        (self.run)(device)
    }

    /// Runs on the device and on the reference. Returns the largest difference of any element, over
    /// the largest magnitude in its tensor.
    pub fn difference(&self, device: &Device) -> Result<f64> {
        let reference = if device.thread_count().is_some() {
            Device::reference
        } else {
            self.reference
        };
        let results = self.run(device)?;
        let expected = self.run(&reference(None)?)?;
        ensure!(
            results.len() == expected.len(),
            "there are {} results, not {}",
            results.len(),
            expected.len()
        );
        let mut worst = 0.0_f64;
        for (index, (result, expected)) in results.iter().zip(&expected).enumerate() {
            let result = result.to_f64();
            let expected = expected.to_f64();
            let finite = expected.iter().filter(|x| x.is_finite());
            let largest = finite.fold(f64::MIN_POSITIVE, |max, x| x.abs().max(max));
            for (a, b) in result.into_iter().zip(expected) {
                if a == b || (a.is_nan() && b.is_nan()) {
                    continue;
                }
                ensure!(
                    (a - b).is_finite(),
                    "result {index} holds {a} in place of {b}"
                );
                worst = worst.max((a - b).abs() / largest);
            }
        }
        Ok(worst)
    }
}
