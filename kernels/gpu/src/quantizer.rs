//! An operand of a layer, with the scale and zero point that turn its levels into floats.

use cubecl::prelude::*;
use qat_expr::chain::Kind;

use crate::chain::load_at;
use crate::gpu::buffer;
use crate::instructions::{WHOLE_NUMBER_BASE, WHOLE_NUMBER_BITS};
use crate::status::ask_for_floats;
use crate::view::{Storage, View};

/// An operand whose element `x` stands for `(x - offset - zero_point) * scale`. Only levels in bytes
/// have a zero point and an offset.
#[derive(Clone)]
pub struct Operand<'a> {
    /// The elements.
    pub view: View<'a>,
    /// The scale.
    pub scale: Parameter<'a>,
    /// The zero point.
    pub zero_point: Parameter<'a>,
    /// What has been added to each level to make it a byte.
    pub offset: u8,
}

/// A scale or a zero point.
#[derive(Clone)]
pub enum Parameter<'a> {
    /// One number that the host knows.
    Known(f32),
    /// One number on the device, or one for each output channel.
    Stored(View<'a>),
}

impl<'a> Operand<'a> {
    /// An operand whose elements stand for themselves.
    pub fn plain(view: View<'a>) -> Self {
        Self {
            view,
            scale: Parameter::Known(1.0),
            zero_point: Parameter::Known(0.0),
            offset: 0,
        }
    }

    /// The same quantizer with another view of the elements.
    pub fn seen_as(&self, view: View<'a>) -> Self {
        Self {
            view,
            ..self.clone()
        }
    }

    /// Its scale and zero point as a kernel's argument.
    pub(crate) fn quantizer(&self) -> QuantizerLaunch {
        let zero = match self.view.storage {
            Storage::Level => self.zero_point.argument(self.offset.into()),
            _ => Parameter::Known(0.0).argument(0.0),
        };
        QuantizerLaunch::new(self.scale.argument(0.0), zero)
    }
}

impl Parameter<'_> {
    /// The numbers, each plus `shift`, as a kernel's argument.
    pub(crate) fn argument(&self, shift: f32) -> NumbersLaunch {
        match self {
            Self::Known(number) => NumbersLaunch::new([].into_iter().collect(), number + shift),
            Self::Stored(view) => {
                let along = view.shape.iter().position(|&size| size > 1);
                let stride = along.map_or(0, |axis| view.strides[axis]);
                let words = buffer(view.handle);
                let stored = StoredNumbersLaunch::new(words, view.start, stride, view.storage);
                NumbersLaunch::new([stored].into_iter().collect(), shift)
            }
        }
    }
}

/// A [`Parameter`] as the kernels see it: a number, plus what may be stored.
#[derive(CubeType, CubeLaunch)]
pub struct Numbers {
    stored: Sequence<StoredNumbers>,
    known: f32,
}

/// The stored part of [`Numbers`].
#[derive(CubeType, CubeLaunch)]
pub struct StoredNumbers {
    words: Box<[u32]>,
    start: usize,
    stride: usize,
    #[cube(comptime)]
    storage: Storage,
}

#[cube]
impl Numbers {
    /// The number for a channel.
    pub fn get(&self, channel: usize) -> f32 {
        let mut number = self.known;
        #[unroll]
        for index in 0..self.stored.len() {
            let own = &self.stored[index];
            let value = load_at(&own.words, own.start + channel * own.stride, own.storage);
            if comptime!(own.storage.kind() == Kind::Int) {
                number += f32::cast_from(i32::cast_from(value.int));
            } else {
                number += value.float;
            }
        }
        number
    }
}

/// The scale and zero point of an [`Operand`] as the kernels see them.
#[derive(CubeType, CubeLaunch)]
pub struct Quantizer {
    /// The scale.
    pub scale: Numbers,
    /// The byte that stands for 0.
    pub zero: Numbers,
}

#[cube]
impl Quantizer {
    /// The byte that stands for 0 in a channel. If no byte does, the run asks for floats.
    pub fn zero_byte(&self, channel: usize, status: &mut [Atomic<u32>]) -> u32 {
        let zero = self.zero.get(channel);
        let byte = u32::reinterpret(zero + WHOLE_NUMBER_BASE) - WHOLE_NUMBER_BITS;
        if byte > 255 || zero.floor() != zero {
            ask_for_floats(status);
        }
        byte
    }
}
