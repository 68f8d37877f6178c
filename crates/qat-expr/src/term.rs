//! Integers as expressions in symbols, such as `4 × batch × tokens + 1`.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::{Add, Mul, Neg, Sub};

/// The most symbols in one product.
const MAX_SYMBOLS: usize = 4;

/// The symbols of a product, in falling order and followed by zeros.
type Symbols = [u64; MAX_SYMBOLS];

/// An integer as a factor times a product of symbols, plus an offset.
///
/// A result that has no such form, as the sum of two symbols, becomes a symbol that is named after
/// the operation and its operands. So equal terms are always equal integers, and the same
/// computation always gives equal terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Term {
    /// It is 0 exactly where there are no symbols.
    factor: i64,
    symbols: Symbols,
    offset: i64,
}

impl Term {
    /// Returns the symbol of this name.
    pub fn symbol(name: impl Hash) -> Self {
        let mut hasher = DefaultHasher::new();
        name.hash(&mut hasher);
        let mut symbols = Symbols::default();
        symbols[0] = hasher.finish().max(1);
        Self::new(1, symbols, 0)
    }

    fn new(factor: i64, symbols: Symbols, offset: i64) -> Self {
        if factor == 0 || symbols[0] == 0 {
            return Self::from(offset.saturating_add(factor));
        }
        Self {
            factor,
            symbols,
            offset,
        }
    }

    /// Returns the integer, if the term has no symbols.
    pub fn known(self) -> Option<i64> {
        (self.factor == 0).then_some(self.offset)
    }

    /// Whether the term is below zero, once the sizes that its symbols stand for are large.
    pub fn is_negative(self) -> bool {
        self.known().unwrap_or(self.factor) < 0
    }

    /// Divides, and rounds down. Returns `None` for a divisor that is not above zero.
    pub fn divided_by(self, divisor: Self) -> Option<Self> {
        let quotient = match divisor.known() {
            Some(..=0) => return None,
            Some(divisor) => (self.factor % divisor == 0).then(|| {
                let offset = self.offset.div_euclid(divisor);
                Self::new(self.factor / divisor, self.symbols, offset)
            }),
            None => self.cancelled(divisor),
        };
        Some(quotient.unwrap_or_else(|| Self::symbol(("quotient", self, divisor))))
    }

    /// Returns what is left of the term without a divisor that is one of its factors.
    fn cancelled(self, divisor: Self) -> Option<Self> {
        let (factor, mut symbols) = self.as_product();
        let (divisor, cancelled) = divisor.as_product();
        for symbol in cancelled.into_iter().filter(|&symbol| symbol != 0) {
            let at = symbols.iter().position(|&own| own == symbol)?;
            symbols[at] = 0;
            symbols[at..].rotate_left(1);
        }
        (factor.checked_rem(divisor)? == 0).then(|| Self::new(factor / divisor, symbols, 0))
    }

    /// Returns the term as a factor and symbols alone. A sum becomes a symbol, after the factor that
    /// its parts share is taken out.
    fn as_product(self) -> (i64, Symbols) {
        if self.factor == 0 || self.offset == 0 {
            return (self.factor + self.offset, self.symbols);
        }
        let shared = greatest_common_divisor(self.factor, self.offset);
        let rest = Self::new(self.factor / shared, self.symbols, self.offset / shared);
        (shared, Self::symbol(rest).symbols)
    }

    fn checked_add(self, other: Self) -> Option<Self> {
        let symbols = self.symbols.max(other.symbols);
        let are_alike = self.symbols == other.symbols || self.factor == 0 || other.factor == 0;
        let factor = self.factor.checked_add(other.factor)?;
        let offset = self.offset.checked_add(other.offset)?;
        are_alike.then(|| Self::new(factor, symbols, offset))
    }

    fn checked_mul(self, other: Self) -> Option<Self> {
        if let Some(scale) = other.known() {
            let factor = self.factor.checked_mul(scale)?;
            let offset = self.offset.checked_mul(scale)?;
            return Some(Self::new(factor, self.symbols, offset));
        }
        if self.known().is_some() {
            return other.checked_mul(self);
        }
        let (factor, symbols) = self.as_product();
        let (other_factor, other_symbols) = other.as_product();
        let mut all = [symbols, other_symbols].concat();
        all.sort_unstable_by(|a, b| b.cmp(a));
        let factor = factor.checked_mul(other_factor)?;
        let symbols = *all.first_chunk()?;
        (all[MAX_SYMBOLS] == 0).then(|| Self::new(factor, symbols, 0))
    }
}

/// Returns a divisor of both that is above zero, and is the greatest that an `i64` holds.
fn greatest_common_divisor(a: i64, b: i64) -> i64 {
    match b {
        0 => a.checked_abs().unwrap_or(1),
        _ => greatest_common_divisor(b, a.wrapping_rem(b)),
    }
}

impl From<i64> for Term {
    fn from(offset: i64) -> Self {
        Self {
            factor: 0,
            symbols: Symbols::default(),
            offset,
        }
    }
}

impl Add for Term {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.checked_add(other)
            .unwrap_or_else(|| Self::symbol(("sum", self.min(other), self.max(other))))
    }
}

impl Mul for Term {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        self.checked_mul(other)
            .unwrap_or_else(|| Self::symbol(("product", self.min(other), self.max(other))))
    }
}

impl Neg for Term {
    type Output = Self;

    fn neg(self) -> Self {
        self * Self::from(-1)
    }
}

impl Sub for Term {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self + -other
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn number(value: i64) -> Term {
        value.into()
    }

    #[test]
    fn a_product_cancels_in_whatever_order_it_was_made() {
        let [batch, height, width] = ["batch", "height", "width"].map(Term::symbol);
        let tokens = height * width + number(1);
        let total = number(768) * tokens * batch;
        assert_eq!(total, batch * tokens * number(768));
        let rest = batch * number(12) * tokens;
        assert_eq!(total.divided_by(rest), Some(number(64)));
        assert_eq!((batch * width).divided_by(batch), Some(width));
        assert_eq!(batch.divided_by(width).and_then(Term::known), None);
    }

    #[test]
    fn offsets_add_up_and_round_down() {
        let length = Term::symbol("length");
        assert_eq!(length + number(2) - number(3) + number(1), length);
        assert_eq!(length + number(5) - length, number(5));
        let padded = length * number(4) - number(1);
        assert_eq!(padded.divided_by(number(4)), Some(length - number(1)));
        assert_eq!(length.divided_by(number(0)), None);
    }

    #[test]
    fn other_results_are_equal_only_if_they_were_computed_alike() {
        let [a, b] = ["a", "b"].map(Term::symbol);
        assert_eq!(a + b, b + a);
        assert_ne!(a + b, a * b);
        assert_ne!(a.divided_by(number(2)), a.divided_by(number(3)));
        assert_eq!((number(i64::MAX) + number(1)).known(), None);
        assert_ne!(a * a * a * a * b, a * a * a * a);
    }
}
