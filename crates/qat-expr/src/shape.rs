//! Shapes in which some sizes may be symbolic or unknown.

use std::iter::{Product, Sum};
use std::ops::{Add, Mul};

use crate::term::Term;

/// The size of an axis. A plan knows every size; the passes know ranks and some sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dim {
    /// The size is this number.
    Known(usize),
    /// The size varies, and equals any other that has this term.
    Symbolic(Term),
    /// Nothing is known about the size.
    Unknown,
}

impl Dim {
    /// Returns the size, if it is a known number.
    pub fn known(self) -> Option<usize> {
        match self {
            Self::Known(size) => Some(size),
            _ => None,
        }
    }

    /// Whether the size is a known number.
    pub fn is_known(self) -> bool {
        self.known().is_some()
    }

    /// Whether the size can be equal to another, as it can unless both are known and differ.
    pub fn may_equal(self, other: Self) -> bool {
        self == other || !self.is_known() || !other.is_known()
    }

    /// Returns whichever of two sizes that must be equal tells more.
    pub fn or(self, other: Self) -> Self {
        match (self, other) {
            (Self::Unknown, _) | (Self::Symbolic(_), Self::Known(_)) => other,
            _ => self,
        }
    }

    /// Returns the size as a term, unless nothing is known about it.
    pub fn term(self) -> Option<Term> {
        match self {
            Self::Known(size) => i64::try_from(size).ok().map(Term::from),
            Self::Symbolic(term) => Some(term),
            Self::Unknown => None,
        }
    }

    /// Divides, and rounds down. The result is unknown if the divisor is 0.
    pub fn divided_by(self, divisor: Self) -> Self {
        let terms = self.term().zip(divisor.term());
        terms
            .and_then(|(size, divisor)| size.divided_by(divisor))
            .into()
    }

    /// Combines two sizes by a rule for numbers, or else by one for terms.
    fn combined(
        self,
        other: Self,
        numbers: fn(usize, usize) -> usize,
        terms: fn(Term, Term) -> Term,
    ) -> Self {
        match (self, other) {
            (Self::Known(a), Self::Known(b)) => Self::Known(numbers(a, b)),
            _ => (self.term().zip(other.term()))
                .map(|(a, b)| terms(a, b))
                .into(),
        }
    }
}

impl From<Option<usize>> for Dim {
    fn from(size: Option<usize>) -> Self {
        size.map_or(Self::Unknown, Self::Known)
    }
}

impl From<Option<Term>> for Dim {
    fn from(term: Option<Term>) -> Self {
        term.map_or(Self::Unknown, |term| match term.known() {
            Some(size) => usize::try_from(size).ok().into(),
            None => Self::Symbolic(term),
        })
    }
}

impl Add for Dim {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combined(other, usize::saturating_add, Term::add)
    }
}

impl Mul for Dim {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        self.combined(other, usize::saturating_mul, Term::mul)
    }
}

impl Sum for Dim {
    fn sum<I: Iterator<Item = Self>>(sizes: I) -> Self {
        sizes.fold(Self::Known(0), Self::add)
    }
}

impl Product for Dim {
    fn product<I: Iterator<Item = Self>>(sizes: I) -> Self {
        sizes.fold(Self::Known(1), Self::mul)
    }
}

/// Formats a shape for a message, as in `[?, 784]`.
pub fn show_dims(shape: &[Dim]) -> String {
    let show = |dim: &Dim| dim.known().map_or("?".into(), |size| size.to_string());
    let sizes: Vec<String> = shape.iter().map(show).collect();
    format!("[{}]", sizes.join(", "))
}
