//! A layer's operand: floats, or the bytes of a quantized tensor.

use crate::simd::Vector;

#[derive(Clone, Copy)]
pub enum Values<'a> {
    Floats(&'a [f32]),
    Levels(Levels<'a>),
}

/// A byte `b` stands for `(b - zero) * scale`. There is one of each, or one for each channel of a weight.
#[derive(Clone, Copy)]
pub struct Levels<'a> {
    pub bytes: &'a [u8],
    /// Positive.
    pub scales: &'a [f32],
    /// Whole numbers from 0 to 255.
    pub zeros: &'a [f32],
}

impl Values<'_> {
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Floats(floats) => floats.len(),
            Self::Levels(levels) => levels.bytes.len(),
        }
    }

    /// What sums of [`Centred`] values must be multiplied by. It is 1 where each channel has its own.
    pub(crate) fn common_scale(&self) -> f32 {
        if let Self::Levels(Levels { scales: &[scale], .. }) = *self { scale } else { 1.0 }
    }
}

/// Loads a tensor with at most one scale, as floats or as levels less their zero. A kernel is compiled for each.
pub(crate) trait Centred: Copy {
    fn len(self) -> usize;

    /// Lanes past `count` hold some finite number.
    ///
    /// # Safety
    /// `count <= LANES`, and `at + count` is within the tensor.
    unsafe fn read<V: Vector>(self, at: usize, count: usize) -> V;

    #[inline(always)]
    fn load<V: Vector>(self, at: usize, count: usize) -> V {
        assert!(count <= V::LANES && at + count <= self.len());
        // SAFETY: just checked.
        unsafe { self.read(at, count) }
    }
}

impl Centred for &[f32] {
    #[inline(always)]
    fn len(self) -> usize {
        <[f32]>::len(self)
    }

    #[inline(always)]
    unsafe fn read<V: Vector>(self, at: usize, count: usize) -> V {
        unsafe { V::read(self.as_ptr().add(at), count) }
    }
}

/// Bytes and their zero.
impl Centred for (&[u8], f32) {
    #[inline(always)]
    fn len(self) -> usize {
        self.0.len()
    }

    #[inline(always)]
    unsafe fn read<V: Vector>(self, at: usize, count: usize) -> V {
        unsafe { V::read_bytes(self.0.as_ptr().add(at), count).subtract(V::splat(self.1)) }
    }
}

/// Evaluates the body with `$name` as the [`Centred`] form of the values.
macro_rules! centred {
    ($values:expr, |$name:ident| $body:expr) => {
        match $values {
            $crate::Values::Floats($name) => $body,
            $crate::Values::Levels(levels) => {
                let $name = (levels.bytes, levels.zeros[0]);
                $body
            }
        }
    };
}
pub(crate) use centred;
