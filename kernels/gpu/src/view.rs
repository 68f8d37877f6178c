//! Tensors as the kernels take them.

use cubecl::server::Handle;
use qat_expr::Element;
use qat_expr::chain::Kind;

/// How each element of a tensor is stored. A narrow one shares its word with the next ones, from
/// the lowest bit on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Storage {
    /// A float32.
    Float,
    /// An int64.
    Int,
    /// A boolean in a whole word, as burn has it.
    Flag,
    /// A bfloat16.
    Bf16,
    /// A quantizer's level in a byte.
    Level,
    /// A boolean in one bit.
    Bit,
}

impl Storage {
    /// The storage of a plan's value, whose type has this kind.
    pub fn of(element: Element, kind: Kind) -> Self {
        match element {
            Element::Float => Self::Float,
            Element::Int => Self::Int,
            Element::Bf16 => Self::Bf16,
            Element::Bit => Self::Bit,
            Element::Byte if kind == Kind::Bool => Self::Flag,
            Element::Byte => Self::Level,
        }
    }

    /// The storage of burn's tensors of this kind.
    pub fn plain(kind: Kind) -> Self {
        Self::of(Element::of(kind), kind)
    }

    /// The kind that a chain computes with.
    pub fn kind(self) -> Kind {
        match self {
            Self::Float | Self::Bf16 | Self::Level => Kind::Float,
            Self::Int => Kind::Int,
            Self::Flag | Self::Bit => Kind::Bool,
        }
    }

    /// The size of an element.
    pub fn bits(self) -> usize {
        match self {
            Self::Int => 64,
            Self::Float | Self::Flag => 32,
            Self::Bf16 => 16,
            Self::Level => 8,
            Self::Bit => 1,
        }
    }

    /// The size of a buffer for so many elements, in whole words.
    pub fn bytes(self, count: usize) -> usize {
        count.saturating_mul(self.bits()).div_ceil(32) * 4
    }
}

/// A tensor whose elements need not be adjacent.
#[derive(Clone)]
pub struct View<'a> {
    /// The buffer.
    pub handle: &'a Handle,
    /// How each element is stored.
    pub storage: Storage,
    /// The position of the first element in the buffer.
    pub start: usize,
    /// The size of each axis.
    pub shape: Vec<usize>,
    /// The distance between the positions of each axis, in elements.
    pub strides: Vec<usize>,
}

impl<'a> View<'a> {
    /// A tensor that fills its buffer, with the axes in `order` from the slowest.
    pub fn dense(handle: &'a Handle, storage: Storage, shape: &[usize], order: &[usize]) -> Self {
        Self {
            handle,
            storage,
            start: 0,
            shape: shape.to_vec(),
            strides: qat_expr::dense_strides(shape, order),
        }
    }

    /// The same elements in a shape that differs only in axes of size 1, which get the stride 0.
    pub fn reshaped(&self, shape: &[usize]) -> Self {
        Self {
            shape: shape.to_vec(),
            strides: qat_expr::strides_as(&self.shape, &self.strides, shape),
            ..*self
        }
    }

    /// The same elements with the last two axes swapped.
    pub fn transposed(mut self) -> Self {
        let last = self.shape.len() - 1;
        self.shape.swap(last - 1, last);
        self.strides.swap(last - 1, last);
        self
    }
}

/// The order in which the last axis is the fastest.
pub fn row_major(rank: usize) -> Vec<usize> {
    (0..rank).collect()
}
