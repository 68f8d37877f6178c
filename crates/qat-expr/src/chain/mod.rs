//! Elementwise work as one expression: what to read, the terms to compute for each element, and
//! what to write.
//!
//! A planner lowers operators to a [`Chain`] each and merges neighbours. A kernel then runs a chain
//! in one pass over memory, on its own or as the epilogue of a GEMM.

mod build;
mod fold;
mod function;

use crate::layout::Element;
pub use fold::{Fold, Folding};
pub use function::{FloatFormat, Function, Kind};

/// Identifies a tensor. In a plan it is a position among the plan's values.
pub type Slot = usize;

/// A position in [`Chain::terms`].
pub type TermId = usize;

/// One value that a chain has for each element.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Term {
    /// An element of the operand at this position in [`Chain::reads`].
    Read(usize),
    /// The constant at this position in [`Chain::numbers`].
    Number(usize),
    /// A function of terms that come earlier in the chain.
    Apply(Function, Vec<TermId>),
}

/// An operand of a chain.
#[derive(Clone, Debug, PartialEq)]
pub struct Read {
    /// The tensor that is read.
    pub slot: Slot,
    /// The operand's shape with axes of size 1 added, so that it broadcasts over the chain's.
    pub shape: Vec<usize>,
    /// For a blocked scale or zero point: an axis, and how many positions along it share an
    /// element.
    pub block: Option<(usize, usize)>,
    /// Whether the operand is the result of a [`Store::Packed`].
    pub is_packed: bool,
}

/// A result of a chain.
#[derive(Clone, Debug, PartialEq)]
pub struct Write {
    /// The tensor that is written.
    pub slot: Slot,
    /// The term whose values it gets.
    pub term: TermId,
    /// The form in which it gets them.
    pub store: Store,
}

/// The form in which a chain stores a term.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Store {
    /// Stores every element, in the term's kind.
    Each,
    /// Stores a boolean as one bit for each element. Only chains read such a result.
    Packed,
    /// Stores a whole number from 0 to 255 in a byte.
    Level,
    /// Stores a float rounded to bfloat16. Only GEMMs read such a result.
    Bf16,
    /// Stores a term that is the same along each row once for the row.
    PerRow,
    /// Stores a reduction of the term.
    Fold(Fold),
}

impl Store {
    /// Returns how each element of a term of this kind is stored.
    pub fn element(self, kind: Kind) -> Element {
        match self {
            Self::Level => Element::Byte,
            Self::Packed => Element::Bit,
            Self::Bf16 => Element::Bf16,
            Self::Each | Self::PerRow | Self::Fold(_) => Element::of(kind),
        }
    }
}

/// Returns the length of a packed result, in words of 32 bits.
pub fn packed_words(elements: usize) -> usize {
    elements.div_ceil(32)
}

/// An expression that is computed for each element of a shape.
///
/// The step that runs it has its reads as operands and its writes as results. At most one write is
/// a fold, and then none is packed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Chain {
    /// The shape whose elements the chain visits.
    pub shape: Vec<usize>,
    /// The axes that [`Function::RowSum`] and [`Function::RowMax`] reduce, if the chain has any.
    pub row_axes: Vec<usize>,
    /// The operands.
    pub reads: Vec<Read>,
    /// The bits of each float32 or int64 constant. They stand apart from the terms so that chains
    /// which differ only in them share a kernel.
    pub numbers: Vec<i64>,
    /// The terms with their kinds, each after its arguments. No two are equal.
    pub terms: Vec<(Term, Kind)>,
    /// The results.
    pub writes: Vec<Write>,
}

impl Chain {
    /// Returns the chain's reduction, if it has one.
    pub fn fold(&self) -> Option<Fold> {
        self.writes.iter().find_map(|write| match write.store {
            Store::Fold(fold) => Some(fold),
            _ => None,
        })
    }

    /// Returns whether a quantizer is among the terms.
    pub fn quantizes(&self) -> bool {
        let mut terms = self.terms.iter();
        terms.any(|(term, _)| matches!(term, Term::Apply(Function::Ratio(_), _)))
    }

    /// Returns whether any result is a [`Store::Level`].
    pub fn stores_levels(&self) -> bool {
        self.writes.iter().any(|write| write.store == Store::Level)
    }

    /// Returns the shape that has one element for each row.
    pub fn row_shape(&self) -> Vec<usize> {
        let mut shape = self.shape.clone();
        for &axis in &self.row_axes {
            shape[axis] = 1;
        }
        shape
    }

    /// Returns whether some operands have no result. Such a chain holds a single operator, so that
    /// a failure can name its node.
    pub fn may_fail(&self) -> bool {
        self.terms.iter().any(
            |(term, kind)| matches!(term, Term::Apply(function, _) if function.may_fail(*kind)),
        )
    }

    /// Returns the dividend and the divisor, if the chain only divides a tensor by a constant.
    pub fn division_by_number(&self) -> Option<(Slot, f32)> {
        let [
            (Term::Read(0), Kind::Float),
            (Term::Number(0), _),
            (Term::Apply(Function::Div, arguments), _),
        ] = &self.terms[..]
        else {
            return None;
        };
        (arguments == &[0, 1]).then(|| (self.reads[0].slot, f32::from_bits(self.numbers[0] as u32)))
    }

    /// Returns the value of a term that is a constant.
    pub fn number_of(&self, term: TermId) -> Option<f32> {
        match self.terms[term] {
            (Term::Number(number), Kind::Float) => {
                Some(f32::from_bits(self.numbers[number] as u32))
            }
            (Term::Number(number), _) => Some(self.numbers[number] as f32),
            _ => None,
        }
    }

    /// Returns the arguments of a term that applies `function`.
    pub fn arguments_of(&self, term: TermId, function: Function) -> Option<&[TermId]> {
        match &self.terms[term].0 {
            Term::Apply(applied, arguments) if *applied == function => Some(arguments),
            _ => None,
        }
    }

    /// Returns the kind of a term.
    pub fn kind(&self, term: TermId) -> Kind {
        self.terms[term].1
    }

    /// Returns the term that another chain's read stands for, if this chain writes that very
    /// element.
    pub fn written(&self, read: &Read) -> Option<TermId> {
        let write = self.writes.iter().find(|write| write.slot == read.slot)?;
        let has_shape = match write.store {
            Store::Fold(_) | Store::Bf16 => false,
            Store::PerRow => read.shape == self.row_shape(),
            Store::Each | Store::Packed | Store::Level => read.shape == self.shape,
        };
        (has_shape && read.block.is_none()).then_some(write.term)
    }
}
