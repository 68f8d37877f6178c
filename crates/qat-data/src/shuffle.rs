//! The order of the samples in an epoch.

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

/// A permutation of `0..count` that depends only on its arguments.
///
/// It must never change between releases, because a resumed run rebuilds its order from the seed. ChaCha's stream is
/// fixed, but `rand`'s shuffle is not, so the Fisher-Yates here is our own.
pub fn shuffled(count: usize, seed: u64, epoch: u64) -> Vec<usize> {
    let mut key = [0; 32];
    key[..8].copy_from_slice(&seed.to_le_bytes());
    let mut random = ChaCha8Rng::from_seed(key);
    random.set_stream(epoch);
    let mut order: Vec<usize> = (0..count).collect();
    for last in (1..count).rev() {
        // Scaling 64 random bits is biased by at most count / 2^64.
        let chosen = (u128::from(random.next_u64()) * (last as u128 + 1)) >> 64;
        order.swap(last, chosen as usize);
    }
    order
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_order_is_pinned() {
        assert_eq!(shuffled(10, 7, 3), [2, 8, 7, 1, 3, 9, 0, 5, 4, 6]);
    }

    #[test]
    fn each_seed_and_epoch_has_its_own_permutation() {
        let mut order = shuffled(100, 0, 1);
        assert!(order != shuffled(100, 0, 0) && order != shuffled(100, 1, 0) && order != shuffled(100, 1, 1));
        order.sort_unstable();
        assert!(order.into_iter().eq(0..100));
        assert_eq!((shuffled(0, 0, 0), shuffled(1, 0, 0)), (vec![], vec![0]));
    }
}
