//! A mean that is added up piece by piece, also across ranks.

use serde::{Deserialize, Serialize};

/// A sum and the number of its terms.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Mean {
    sum: f64,
    count: u64,
}

impl Mean {
    /// Makes the mean of `count` terms with this sum.
    pub fn new(sum: f64, count: u64) -> Self {
        Self { sum, count }
    }

    /// Adds one term.
    pub fn add(&mut self, value: f64) {
        self.merge(Self::new(value, 1));
    }

    /// Adds the terms of another mean.
    pub fn merge(&mut self, other: Self) {
        self.sum += other.sum;
        self.count += other.count;
    }

    /// Returns the sum of the terms.
    pub fn sum(self) -> f64 {
        self.sum
    }

    /// Returns the number of terms.
    pub fn count(self) -> u64 {
        self.count
    }

    /// Returns the mean, unless there are no terms.
    pub fn value(self) -> Option<f64> {
        (self.count > 0).then(|| self.sum / self.count as f64)
    }
}

/// Returns the mean of these values, unless there are none.
pub fn mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut total = Mean::default();
    values.for_each(|value| total.add(value));
    total.value()
}
