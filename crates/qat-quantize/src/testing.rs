//! What the tests of several modules share.

use qat_graph::Tensor;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// Returns seeded random values between -1 and 1.
pub fn noise(shape: &[usize], seed: u64) -> Tensor {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let values = (0..shape.iter().product()).map(|_| random.random_range(-1.0..1.0));
    Tensor::from_f32(shape, values.collect())
}
