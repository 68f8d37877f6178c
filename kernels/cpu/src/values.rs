//! A layer's operand: floats, or the bytes of a quantized tensor.

use crate::simd::Vector;

/// The elements of a layer's operand.
#[derive(Clone, Copy)]
pub enum Values<'a> {
    /// Plain float32 values.
    Floats(&'a [f32]),
    /// The levels of a quantized tensor, one byte each.
    Levels(Levels<'a>),
}

/// A quantized tensor, in which a byte `b` stands for `(b - zero) * scale`. It has one scale and
/// zero point, or one of each for each channel of a weight.
#[derive(Clone, Copy)]
pub struct Levels<'a> {
    /// The levels.
    pub bytes: &'a [u8],
    /// The scales, which are positive.
    pub scales: &'a [f32],
    /// The zero points, which are whole numbers from 0 to 255.
    pub zeros: &'a [f32],
}

impl Values<'_> {
    /// Returns the number of elements.
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Floats(floats) => floats.len(),
            Self::Levels(levels) => levels.bytes.len(),
        }
    }

    /// Returns the elements after the first `count`.
    pub(crate) fn skipping(self, count: usize) -> Self {
        match self {
            Self::Floats(floats) => Self::Floats(&floats[count..]),
            Self::Levels(levels) => Self::Levels(Levels {
                bytes: &levels.bytes[count..],
                ..levels
            }),
        }
    }

    /// Returns the factor that sums of [`Centred`] values still lack. It is 1 for floats, and where
    /// each channel has its own scale.
    pub(crate) fn common_scale(&self) -> f32 {
        if let Self::Levels(Levels {
            scales: &[scale], ..
        }) = *self
        {
            scale
        } else {
            1.0
        }
    }
}

/// A tensor that loads as floats, or as levels less their one zero point. A kernel is compiled for
/// each of the two.
pub(crate) trait Centred: Copy {
    /// Returns the number of elements.
    fn len(self) -> usize;

    /// Reads `count` elements from `at` on. The other lanes hold some finite number.
    ///
    /// # Safety
    /// `count <= LANES`, and `at + count` is within the tensor.
    unsafe fn read<V: Vector>(self, at: usize, count: usize) -> V;

    /// Does [`Centred::read`] after checking its arguments.
    #[inline(always)]
    fn load<V: Vector>(self, at: usize, count: usize) -> V {
        assert!(count <= V::LANES && at + count <= self.len());
        // SAFETY: the assertion is the condition of `read`.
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
        // SAFETY: the caller keeps `at + count` within the slice, and `count` within a vector.
        unsafe { V::read(self.as_ptr().add(at), count) }
    }
}

/// Levels with their one zero point.
#[derive(Clone, Copy)]
pub(crate) struct CentredLevels<'a> {
    pub bytes: &'a [u8],
    pub zero: f32,
}

impl Centred for CentredLevels<'_> {
    #[inline(always)]
    fn len(self) -> usize {
        self.bytes.len()
    }

    #[inline(always)]
    unsafe fn read<V: Vector>(self, at: usize, count: usize) -> V {
        // SAFETY: the caller keeps `at + count` within the bytes, and `count` within a vector.
        unsafe { V::read_bytes(self.bytes.as_ptr().add(at), count).subtract(V::splat(self.zero)) }
    }
}

/// Evaluates the body with `$name` as the [`Centred`] form of the values.
macro_rules! centred {
    ($values:expr, |$name:ident| $body:expr) => {
        match $values {
            $crate::values::Values::Floats($name) => $body,
            $crate::values::Values::Levels(levels) => {
                let $name = $crate::values::CentredLevels {
                    bytes: levels.bytes,
                    zero: levels.zeros[0],
                };
                $body
            }
        }
    };
}
pub(crate) use centred;
