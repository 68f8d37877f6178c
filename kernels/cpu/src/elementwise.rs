//! Arithmetic on slices of one length.

use std::ops::Range;

use rayon::prelude::*;

use crate::GRAIN;
use crate::simd::multiversion;

/// An operand that is either its own slice or already in the output buffer.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    InPlace,
    Slice(&'a [f32]),
}

impl Source<'_> {
    pub(crate) fn fits(self, output: &[f32]) -> bool {
        self.or(output).len() == output.len()
    }

    #[inline(always)]
    pub(crate) fn part(self, range: Range<usize>) -> Self {
        match self {
            Self::InPlace => Self::InPlace,
            Self::Slice(values) => Self::Slice(&values[range]),
        }
    }

    /// The operand's values, given the output buffer.
    #[inline(always)]
    pub(crate) fn or<'b>(self, output: &'b [f32]) -> &'b [f32]
    where
        Self: 'b,
    {
        match self {
            Self::InPlace => output,
            Self::Slice(values) => values,
        }
    }
}

/// `sum = a + b`.
pub fn add(a: Source, b: &[f32], sum: &mut [f32]) {
    assert!(a.fits(sum) && b.len() == sum.len(), "add: the lengths differ");
    sum.par_chunks_mut(GRAIN).enumerate().for_each(|(index, sum)| {
        let range = index * GRAIN..index * GRAIN + sum.len();
        add_chunk(a.part(range.clone()), &b[range], sum);
    });
}

multiversion! {
    fn add_chunk<V>(a: Source, b: &[f32], sum: &mut [f32]) {
        match a {
            Source::InPlace => {
                for (sum, b) in sum.iter_mut().zip(b) {
                    *sum += b;
                }
            }
            Source::Slice(a) => {
                for ((sum, a), b) in sum.iter_mut().zip(a).zip(b) {
                    *sum = a + b;
                }
            }
        }
    }
}
