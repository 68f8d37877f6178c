//! The settings of a decoder's attention, and of the rotation before it.

/// Causal attention in which groups of query heads share a head of keys and of values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AttentionSpec {
    /// The number of heads of queries.
    pub heads: usize,
    /// The number of heads of keys, and of values. It divides `heads`.
    pub shared_heads: usize,
    /// How many positions a query sees, its own included, if that is limited.
    pub window: Option<i64>,
    /// The factor of the scores, if it is not one over the root of the head size.
    pub scale: Option<f32>,
    /// The bound within which a Tanh keeps the scores, if there is one.
    pub softcap: Option<f32>,
}

impl AttentionSpec {
    /// The number of heads of queries, keys and values together.
    pub fn all_heads(&self) -> usize {
        self.heads + 2 * self.shared_heads
    }

    /// The number of heads of queries that share one of keys.
    pub fn group_size(&self) -> usize {
        self.heads / self.shared_heads
    }
}

/// A rotary position embedding of heads that lie side by side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RotationSpec {
    /// The number of heads.
    pub heads: usize,
    /// How many of them turn, from the first on.
    pub turned_heads: usize,
    /// Whether a pair of features is two neighbours, and not the same place in both halves.
    pub interleaved: bool,
}
