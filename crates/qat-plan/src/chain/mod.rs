//! Elementwise work as one expression: what to read, the terms to compute for each element, and what to write.

mod fold;
mod function;
mod lower;
mod rows;

use qat_graph::DType;

pub use fold::{Fold, Folding};
pub use function::{FloatFormat, Function};
pub(crate) use lower::lower;

use crate::Slot;

/// The three types that a device computes with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Float,
    Int,
    Bool,
}

impl Kind {
    pub fn of(dtype: DType) -> Self {
        match dtype {
            DType::Bool => Self::Bool,
            _ if dtype.is_integer() => Self::Int,
            _ => Self::Float,
        }
    }
}

/// A position in [`Chain::terms`].
pub type TermId = usize;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Term {
    /// An element of [`Chain::reads`] at this position.
    Read(usize),
    /// [`Chain::numbers`] at this position.
    Number(usize),
    /// The arguments come earlier in the chain.
    Apply(Function, Vec<TermId>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Read {
    pub slot: Slot,
    /// The operand's shape with axes of size 1 added, so that it broadcasts over the chain's.
    pub shape: Vec<usize>,
    /// An axis, and how many positions along it share an element.
    pub block: Option<(usize, usize)>,
    /// The operand is the result of a [`Store::Packed`].
    pub is_packed: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Write {
    pub slot: Slot,
    pub term: TermId,
    pub store: Store,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Store {
    Each,
    /// One bit for each element. Only chains read it.
    Packed,
    /// A whole number from 0 to 255, in a byte.
    Level,
    /// A term that is the same along each row, once for the row.
    PerRow,
    Fold(Fold),
}

/// A device may order the bits of a packed result as it likes within groups of this many.
pub const PACKED_GROUP: usize = 1024;

/// The length of a packed result, in words of 32 bits.
pub fn packed_words(elements: usize) -> usize {
    elements.next_multiple_of(PACKED_GROUP) / 32
}

/// A step's operands are its chain's reads, and its results the writes. At most one write is a fold, and then none is
/// packed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Chain {
    pub shape: Vec<usize>,
    /// The axes that [`Function::RowSum`] and [`Function::RowMax`] fold, if the chain has any.
    pub row_axes: Vec<usize>,
    pub reads: Vec<Read>,
    /// The bits of each float32 or int64. They stand apart so that chains which differ only in them share a kernel.
    pub numbers: Vec<i64>,
    pub terms: Vec<(Term, Kind)>,
    pub writes: Vec<Write>,
}

impl Chain {
    /// Copies a tensor, stretched to `shape`.
    pub fn copy(from: &[usize], shape: &[usize], kind: Kind) -> Self {
        let mut chain = Self::over(shape);
        let term = chain.read_broadcast(0, from, kind);
        chain.writes.push(Write { slot: 1, term, store: Store::Each });
        chain
    }

    pub fn zeros(shape: &[usize]) -> Self {
        let mut chain = Self::over(shape);
        let term = chain.float(0.0);
        chain.writes.push(Write { slot: 0, term, store: Store::Each });
        chain
    }

    /// Folds a float tensor.
    pub fn folding(shape: &[usize], fold: Fold) -> Self {
        let mut chain = Self::copy(shape, shape, Kind::Float);
        chain.writes[0].store = Store::Fold(fold);
        chain
    }

    pub fn fold(&self) -> Option<Fold> {
        self.writes.iter().find_map(|write| if let Store::Fold(fold) = write.store { Some(fold) } else { None })
    }

    pub fn stores_levels(&self) -> bool {
        self.writes.iter().any(|write| write.store == Store::Level)
    }

    /// The shape with one element for each row.
    pub fn row_shape(&self) -> Vec<usize> {
        self.shape
            .iter()
            .enumerate()
            .map(|(axis, &size)| if self.row_axes.contains(&axis) { 1 } else { size })
            .collect()
    }

    /// A chain that can fail holds one operator.
    pub fn may_fail(&self) -> bool {
        self.terms.iter().any(|(term, kind)| matches!(term, Term::Apply(function, _) if function.may_fail(*kind)))
    }

    /// The dividend and the divisor, if the chain does nothing else.
    pub(crate) fn division_by_number(&self) -> Option<(Slot, f32)> {
        let [(Term::Read(0), Kind::Float), (Term::Number(0), _), (Term::Apply(Function::Div, order), _)] =
            &self.terms[..]
        else {
            return None;
        };
        (order == &[0, 1]).then(|| (self.reads[0].slot, f32::from_bits(self.numbers[0] as u32)))
    }

    pub(crate) fn over(shape: &[usize]) -> Self {
        Self { shape: shape.to_vec(), ..Self::default() }
    }

    pub fn number_of(&self, term: TermId) -> Option<f32> {
        match self.terms[term] {
            (Term::Number(number), Kind::Float) => Some(f32::from_bits(self.numbers[number] as u32)),
            (Term::Number(number), _) => Some(self.numbers[number] as f32),
            _ => None,
        }
    }

    pub(crate) fn kind(&self, term: TermId) -> Kind {
        self.terms[term].1
    }

    pub(crate) fn read(&mut self, read: Read, kind: Kind) -> TermId {
        let position = position_or_push(&mut self.reads, read);
        position_or_push(&mut self.terms, (Term::Read(position), kind))
    }

    pub(crate) fn read_broadcast(&mut self, slot: Slot, shape: &[usize], kind: Kind) -> TermId {
        let ones = self.shape.len().saturating_sub(shape.len());
        // A single number may have more axes than the result.
        let shape = [&vec![1; ones], &shape[shape.len() + ones - self.shape.len()..]].concat();
        self.read(Read { slot, shape, block: None, is_packed: false }, kind)
    }

    pub(crate) fn number(&mut self, bits: i64, kind: Kind) -> TermId {
        let position = position_or_push(&mut self.numbers, bits);
        position_or_push(&mut self.terms, (Term::Number(position), kind))
    }

    pub(crate) fn float(&mut self, value: f32) -> TermId {
        self.number(value.to_bits().into(), Kind::Float)
    }

    pub(crate) fn apply(&mut self, function: Function, arguments: &[TermId]) -> TermId {
        let kind = function.result(self.kind(arguments[arguments.len() - 1]));
        position_or_push(&mut self.terms, (Term::Apply(function, arguments.to_vec()), kind))
    }

    /// Adds a term of another chain with all that it needs. What this chain writes is not read back.
    pub(crate) fn import(&mut self, other: &Self, term: TermId) -> TermId {
        self.import_all(other, &[term])[0]
    }

    /// Takes over the writes of a chain of the same shape that runs after this one.
    pub(crate) fn absorb(&mut self, other: &Self) {
        if !other.row_axes.is_empty() {
            self.row_axes.clone_from(&other.row_axes);
        }
        let terms = self.import_all(other, &other.writes.iter().map(|write| write.term).collect::<Vec<_>>());
        self.writes.extend(other.writes.iter().zip(terms).map(|(write, term)| Write { term, ..write.clone() }));
    }

    /// Drops the other writes, and all that only they needed.
    pub(crate) fn keeping(&self, is_kept: impl Fn(Slot) -> bool) -> Self {
        let writes = self.writes.iter().filter(|write| is_kept(write.slot)).cloned().collect();
        let mut pruned = Self::over(&self.shape);
        pruned.absorb(&Self { writes, ..self.clone() });
        pruned
    }

    /// The term that a read stands for, if this chain writes that very element.
    pub(crate) fn written(&self, read: &Read) -> Option<TermId> {
        let write = self.writes.iter().find(|write| write.slot == read.slot)?;
        let shape = if write.store == Store::PerRow { self.row_shape() } else { self.shape.clone() };
        (!matches!(write.store, Store::Fold(_)) && read.shape == shape && read.block.is_none()).then_some(write.term)
    }

    fn import_all(&mut self, other: &Self, wanted: &[TermId]) -> Vec<TermId> {
        let mut is_needed = vec![false; other.terms.len()];
        wanted.iter().for_each(|&term| is_needed[term] = true);
        for (index, (term, _)) in other.terms.iter().enumerate().rev() {
            if let (Term::Apply(_, arguments), true) = (term, is_needed[index]) {
                arguments.iter().for_each(|&argument| is_needed[argument] = true);
            }
        }
        let mut new = vec![0; other.terms.len()];
        for (index, (term, kind)) in other.terms.iter().enumerate().filter(|(index, _)| is_needed[*index]) {
            new[index] = match term {
                Term::Read(read) => {
                    let read = &other.reads[*read];
                    self.written(read).unwrap_or_else(|| self.read(read.clone(), *kind))
                }
                Term::Number(number) => self.number(other.numbers[*number], *kind),
                Term::Apply(function, arguments) => {
                    self.apply(*function, &arguments.iter().map(|&argument| new[argument]).collect::<Vec<_>>())
                }
            };
        }
        wanted.iter().map(|&term| new[term]).collect()
    }
}

fn position_or_push<T: PartialEq>(list: &mut Vec<T>, item: T) -> usize {
    list.iter().position(|known| *known == item).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}
