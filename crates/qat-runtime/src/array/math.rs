//! Arithmetic, comparisons and reductions. Operands broadcast as in numpy.

use std::ops::{Add, Div, Mul, Neg, Sub};

use burn_backend::Backend;

use super::Array;

impl<B: Backend> Array<B> {
    /// Stretches both operands to their common shape.
    pub fn broadcast_with(self, other: Self) -> (Self, Self) {
        let (a, b) = self.align_ranks(other);
        let shape: Vec<usize> = a
            .shape()
            .into_iter()
            .zip(b.shape())
            .map(|(a, b)| if a == 1 { b } else { a })
            .collect();
        (a.expand(&shape), b.expand(&shape))
    }

    /// Gives both operands the rank of the higher one, as burn broadcasts only sizes.
    fn align_ranks(self, other: Self) -> (Self, Self) {
        let rank = self.shape().len().max(other.shape().len());
        (self.with_rank(rank), other.with_rank(rank))
    }

    /// Takes `chosen` where `condition` holds, and `self` elsewhere.
    pub fn replaced(self, condition: Self, chosen: Self) -> Self {
        let (base, chosen) = self.broadcast_with(chosen);
        let (base, condition) = base.broadcast_with(condition);
        let chosen = chosen.expand(&base.shape());
        let mask = condition.bool();
        match base {
            Self::Float(tensor) => Self::Float(B::float_mask_where(tensor, mask, chosen.float())),
            Self::Int(tensor) => Self::Int(B::int_mask_where(tensor, mask, chosen.int())),
            Self::Bool(tensor) => Self::Bool(B::bool_mask_where(tensor, mask, chosen.bool())),
        }
    }

    /// Keeps `self` where `condition` holds, and gives 0 elsewhere.
    pub fn only_where(self, condition: Self) -> Self {
        let (values, condition) = self.broadcast_with(condition);
        values.map(|tensor| B::float_mask_fill(tensor, B::bool_not(condition.bool()), 0.0.into()))
    }

    /// Marks the elements that are NaN.
    pub fn is_nan(&self) -> Self {
        Self::Bool(B::float_is_nan(self.clone().float(), self.bool_dtype()))
    }

    /// Marks where `self` takes over from `best` in a search for the maximum: NaN wins, and equals
    /// do not.
    pub fn beats(&self, best: &Self) -> Self {
        let greater = self.clone().greater(best.clone());
        if self.is_float() {
            greater.or(self.is_nan())
        } else {
            greater
        }
    }

    /// The larger of each pair of elements, or NaN if either is.
    pub fn maximum(self, other: Self) -> Self {
        let wins = other.beats(&self);
        self.replaced(wins, other)
    }

    /// The smaller of each pair of elements, or NaN if either is.
    pub fn minimum(self, other: Self) -> Self {
        let less = self.clone().greater(other.clone());
        let wins = if other.is_float() {
            less.or(other.is_nan())
        } else {
            less
        };
        self.replaced(wins, other)
    }

    /// The logical conjunction.
    pub fn and(self, other: Self) -> Self {
        let (a, b) = self.broadcast_with(other);
        Self::Bool(B::bool_and(a.bool(), b.bool()))
    }

    /// The logical disjunction.
    pub fn or(self, other: Self) -> Self {
        let (a, b) = self.broadcast_with(other);
        Self::Bool(B::bool_or(a.bool(), b.bool()))
    }

    /// The logical negation.
    pub fn inverted(self) -> Self {
        Self::Bool(B::bool_not(self.bool()))
    }

    /// Limits every element to `min..=max`.
    pub fn clamp(self, min: f32, max: f32) -> Self {
        self.map(|tensor| B::float_clamp(tensor, min.into(), max.into()))
    }

    /// Sums over these axes. It keeps the rank, as all reductions here do.
    pub fn sum(self, axes: &[usize]) -> Self {
        self.reduce(axes, |x, axis| {
            x.map_number(|t| B::float_sum_dim(t, axis), |t| B::int_sum_dim(t, axis))
        })
    }

    /// Applies a reduction over one axis to each of `axes` that has more than one position.
    pub fn reduce(self, axes: &[usize], along: impl Fn(Self, usize) -> Self) -> Self {
        let shape = self.shape();
        axes.iter()
            .rev()
            .filter(|&&axis| shape[axis] != 1)
            .fold(self, |array, &axis| along(array, axis))
    }
}

/// Defines methods that compare two arrays, from the float and integer forms of burn's functions.
macro_rules! comparisons {
    ($($name:ident: $float:ident | $int:ident),*) => {
        impl<B: Backend> Array<B> {$(
            /// Compares each pair of elements.
            pub fn $name(self, other: Self) -> Self {
                let dtype = self.bool_dtype();
                let (a, b) = self.align_ranks(other);
                if a.is_float() {
                    Self::Bool(B::$float(a.float(), b.float(), dtype))
                } else {
                    Self::Bool(B::$int(a.int(), b.int(), dtype))
                }
            }
        )*}
    };
}
comparisons! {
    equal: float_equal | int_equal,
    greater: float_greater | int_greater,
    at_least: float_greater_equal | int_greater_equal
}

/// Implements an operator between two arrays, and between an array and a number.
macro_rules! arithmetic {
    ($($operator:ident::$method:ident: $float:ident | $int:ident, $scalar:ident;)*) => {$(
        impl<B: Backend> $operator for Array<B> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                let (a, b) = self.align_ranks(other);
                if a.is_float() {
                    Self::Float(B::$float(a.float(), b.float()))
                } else {
                    Self::Int(B::$int(a.int(), b.int()))
                }
            }
        }

        impl<B: Backend> $operator<f32> for Array<B> {
            type Output = Self;

            fn $method(self, number: f32) -> Self {
                self.map(|tensor| B::$scalar(tensor, number.into()))
            }
        }
    )*};
}
arithmetic! {
    Add::add: float_add | int_add, float_add_scalar;
    Sub::sub: float_sub | int_sub, float_sub_scalar;
    Mul::mul: float_mul | int_mul, float_mul_scalar;
    Div::div: float_div | int_div, float_div_scalar;
}

impl<B: Backend> Neg for Array<B> {
    type Output = Self;

    fn neg(self) -> Self {
        self.map_number(B::float_neg, B::int_neg)
    }
}
