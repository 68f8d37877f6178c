//! The order of the samples in an epoch, and the chance in their augmentation.

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

/// A permutation of `0..count` that depends only on its arguments.
///
/// It must never change between releases, because a resumed run rebuilds its order from the seed.
/// ChaCha's stream is fixed, but `rand`'s shuffle is not, so the Fisher-Yates here is our own.
pub fn shuffled(count: usize, seed: u64, epoch: u64) -> Vec<usize> {
    let mut random = Random::new([seed, 0], epoch);
    let mut order: Vec<usize> = (0..count).collect();
    for last in (1..count).rev() {
        order.swap(last, random.up_to(last));
    }
    order
}

/// A stream of random numbers that never changes between releases.
pub struct Random(ChaCha8Rng);

impl Random {
    /// Returns the stream of one sample in one epoch. It is the same in every run, whichever batch
    /// or thread the sample falls to.
    pub fn for_sample(seed: u64, epoch: u64, row: usize) -> Self {
        Self::new([seed, row as u64 + 1], epoch)
    }

    fn new(words: [u64; 2], stream: u64) -> Self {
        let mut key = [0; 32];
        key[..16].copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
        let mut random = ChaCha8Rng::from_seed(key);
        random.set_stream(stream);
        Self(random)
    }

    /// Draws a number from 0 to `max`, both included.
    pub fn up_to(&mut self, max: usize) -> usize {
        // Scaling 64 random bits is biased by at most `max` / 2^64.
        ((u128::from(self.0.next_u64()) * (max as u128 + 1)) >> 64) as usize
    }
}

/// Draws `chosen` places at random, and returns them and the rest. Each key has the same share in
/// both parts.
pub fn draw(keys: &[impl Ord], chosen: usize, seed: u64) -> [Vec<usize>; 2] {
    let count = keys.len();
    let chosen = chosen.min(keys.len());
    // No epoch has this number, so the draw is unrelated to the order of training.
    let mut order = shuffled(count, seed, u64::MAX);
    order.sort_by_key(|&row| &keys[row]);
    let mut drawn = Vec::new();
    let mut rest = Vec::new();
    let mut seen = 0;
    for group in order.chunk_by(|&a, &b| keys[a] == keys[b]) {
        seen += group.len();
        // The share of the places so far that should be drawn, rounded to the nearest.
        let due = (seen as u128 * chosen as u128 + count as u128 / 2) / count as u128;
        let (first, others) = group.split_at(due as usize - drawn.len());
        drawn.extend(first);
        rest.extend(others);
    }
    [drawn, rest]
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
        assert!(
            order != shuffled(100, 0, 0)
                && order != shuffled(100, 1, 0)
                && order != shuffled(100, 1, 1)
        );
        order.sort_unstable();
        assert!(order.into_iter().eq(0..100));
        assert_eq!((shuffled(0, 0, 0), shuffled(1, 0, 0)), (vec![], vec![0]));
    }
}
