//! How the elements of a tensor lie in memory.

use crate::chain::Kind;

/// How one element is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    /// A float32.
    Float,
    /// A bfloat16.
    Bf16,
    /// An int64.
    Int,
    /// One byte, which holds a boolean or a quantized level.
    Byte,
    /// One bit. Bits lie in the order of the chain that wrote them, from the lowest of each byte.
    Bit,
}

impl Element {
    /// Returns the plain storage for values of this kind.
    pub fn of(kind: Kind) -> Self {
        match kind {
            Kind::Float => Self::Float,
            Kind::Int => Self::Int,
            Kind::Bool => Self::Byte,
        }
    }

    /// Returns how many bytes `count` elements take.
    pub fn bytes(self, count: usize) -> usize {
        match self {
            Self::Float => 4 * count,
            Self::Bf16 => 2 * count,
            Self::Int => 8 * count,
            Self::Byte => count,
            Self::Bit => count.div_ceil(8),
        }
    }
}

/// Returns the strides of a tensor as an operand of the shape `seen`, which differs from its own only
/// in axes of size 1. Those get 0.
pub fn strides_as(shape: &[usize], strides: &[usize], seen: &[usize]) -> Vec<usize> {
    let axes = shape.iter().zip(strides);
    let mut own = axes
        .filter(|(size, _)| **size != 1)
        .map(|(_, stride)| *stride);
    let stride = |&size: &usize| {
        if size == 1 {
            0
        } else {
            own.next().unwrap_or(0)
        }
    };
    seen.iter().map(stride).collect()
}

/// Returns the strides, in elements, of a tensor without gaps whose axes lie in memory in `order`,
/// from the slowest to the fastest.
pub fn dense_strides(shape: &[usize], order: &[usize]) -> Vec<usize> {
    let mut strides = vec![0; shape.len()];
    let mut stride = 1;
    for &axis in order.iter().rev() {
        strides[axis] = stride;
        stride *= shape[axis];
    }
    strides
}
