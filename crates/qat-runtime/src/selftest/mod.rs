//! Small runs that reach every kernel of a device, to be compared with plain references. Users run them on their own
//! GPU, and tests also compile what they launch for GPUs that are not there.

mod case;
mod kernels;
mod quantizers;
mod training;

use anyhow::{Result, ensure};
use qat_graph::Tensor;

use crate::{Device, Precision};
pub use quantizers::fake_quant_rate;

/// Of sums in float32, in another order.
const CLOSE: f64 = 2e-5;

type Run = Box<dyn Fn(&Device) -> Result<Vec<Tensor>>>;

pub struct Check {
    pub name: String,
    /// For [`Check::difference`].
    pub limit: f64,
    run: Run,
    /// For a GPU. The CPU is always compared with burn alone.
    reference: fn(Option<usize>) -> Result<Device>,
}

/// The limits allow for the rounding that `precision` brings.
pub fn checks(precision: Precision) -> Result<Vec<Check>> {
    let products = match precision {
        Precision::F32 => CLOSE,
        Precision::Tf32 => 2e-3,
        Precision::Bf16 => 1.6e-2,
    };
    Ok([quantizers::checks()?, kernels::checks(products)?, training::checks(products)?].into_iter().flatten().collect())
}

impl Check {
    fn new(name: &str, limit: f64, run: Run) -> Self {
        Self { name: name.into(), limit, run, reference: Device::reference }
    }

    pub fn run(&self, device: &Device) -> Result<Vec<Tensor>> {
        (self.run)(device)
    }

    /// The largest difference of any element, over the largest magnitude in its tensor.
    pub fn difference(&self, device: &Device) -> Result<f64> {
        let reference = if device.thread_count().is_some() { Device::reference } else { self.reference };
        let (results, expected) = (self.run(device)?, self.run(&reference(None)?)?);
        ensure!(results.len() == expected.len(), "there are {} results, not {}", results.len(), expected.len());
        let mut worst = 0.0_f64;
        for (index, (result, expected)) in results.iter().zip(&expected).enumerate() {
            let (result, expected) = (result.to_f64(), expected.to_f64());
            let largest =
                expected.iter().filter(|x| x.is_finite()).fold(f64::MIN_POSITIVE, |most, x| x.abs().max(most));
            for (a, b) in result.into_iter().zip(expected).filter(|(a, b)| a != b && !(a.is_nan() && b.is_nan())) {
                ensure!((a - b).is_finite(), "result {index} holds {a} in place of {b}");
                worst = worst.max((a - b).abs() / largest);
            }
        }
        Ok(worst)
    }
}
