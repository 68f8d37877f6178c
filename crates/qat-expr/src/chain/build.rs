//! Builds chains term by term, and merges them. Adding a term that a chain already has returns the
//! one that it has, so common subexpressions are computed once.

use super::fold::Fold;
use super::function::{Function, Kind};
use super::{Chain, Read, Slot, Store, Term, TermId, Write};

impl Chain {
    /// Returns a chain over `shape` that has no terms yet.
    pub fn over(shape: &[usize]) -> Self {
        Self {
            shape: shape.to_vec(),
            ..Self::default()
        }
    }

    /// Returns a chain that copies a tensor of shape `from`, broadcast to `shape`.
    pub fn copy(from: &[usize], shape: &[usize], kind: Kind) -> Self {
        let mut chain = Self::over(shape);
        let term = chain.read_broadcast(0, from, kind);
        chain.writes.push(Write {
            slot: 1,
            term,
            store: Store::Each,
        });
        chain
    }

    /// Returns a chain that fills a float tensor with zeros.
    pub fn zeros(shape: &[usize]) -> Self {
        let mut chain = Self::over(shape);
        let term = chain.float(0.0);
        chain.writes.push(Write {
            slot: 0,
            term,
            store: Store::Each,
        });
        chain
    }

    /// Returns a chain that only reduces a float tensor.
    pub fn folding(shape: &[usize], fold: Fold) -> Self {
        let mut chain = Self::copy(shape, shape, Kind::Float);
        chain.writes[0].store = Store::Fold(fold);
        chain
    }

    /// Adds an operand, and returns the term that reads it.
    pub fn read(&mut self, read: Read, kind: Kind) -> TermId {
        let position = position_or_push(&mut self.reads, read);
        position_or_push(&mut self.terms, (Term::Read(position), kind))
    }

    /// Adds an operand that broadcasts over the chain's shape by numpy's rule, and returns the term
    /// that reads it.
    pub fn read_broadcast(&mut self, slot: Slot, shape: &[usize], kind: Kind) -> TermId {
        let missing_axes = self.shape.len().saturating_sub(shape.len());
        // A single number may have more axes than the result.
        let extra_axes = shape.len().saturating_sub(self.shape.len());
        let shape = [&vec![1; missing_axes], &shape[extra_axes..]].concat();
        self.read(
            Read {
                slot,
                shape,
                block: None,
                is_packed: false,
            },
            kind,
        )
    }

    /// Adds an operand that is a vector along one axis, or one number for `None`, and returns the
    /// term that reads it.
    pub fn read_along(&mut self, slot: Slot, axis: Option<usize>, kind: Kind) -> TermId {
        let size = |own: usize| {
            if Some(own) == axis {
                self.shape[own]
            } else {
                1
            }
        };
        let shape: Vec<usize> = (0..self.shape.len()).map(size).collect();
        self.read_broadcast(slot, &shape, kind)
    }

    /// Adds a constant, given as in [`Chain::numbers`], and returns its term.
    pub fn number(&mut self, bits: i64, kind: Kind) -> TermId {
        let position = position_or_push(&mut self.numbers, bits);
        position_or_push(&mut self.terms, (Term::Number(position), kind))
    }

    /// Adds a float constant, and returns its term.
    pub fn float(&mut self, value: f32) -> TermId {
        self.number(value.to_bits().into(), Kind::Float)
    }

    /// Adds a function of earlier terms, and returns its term.
    pub fn apply(&mut self, function: Function, arguments: &[TermId]) -> TermId {
        let kind = function.result(self.kind(arguments[arguments.len() - 1]));
        position_or_push(
            &mut self.terms,
            (Term::Apply(function, arguments.to_vec()), kind),
        )
    }

    /// Adds a term of another chain with all that it needs. What this chain writes is not read
    /// back.
    pub fn import(&mut self, other: &Self, term: TermId) -> TermId {
        self.import_all(other, &[term])[0]
    }

    /// Takes over the writes of a chain of the same shape that runs after this one.
    pub fn absorb(&mut self, other: &Self) {
        if !other.row_axes.is_empty() {
            self.row_axes.clone_from(&other.row_axes);
        }
        let written: Vec<TermId> = other.writes.iter().map(|write| write.term).collect();
        let imported = self.import_all(other, &written);
        for (write, term) in other.writes.iter().zip(imported) {
            self.writes.push(Write {
                term,
                ..write.clone()
            });
        }
    }

    /// Returns the chain with only the writes for which `is_kept` holds, and only the terms and
    /// operands that those need.
    pub fn keeping(&self, is_kept: impl Fn(Slot) -> bool) -> Self {
        let writes = self
            .writes
            .iter()
            .filter(|write| is_kept(write.slot))
            .cloned()
            .collect();
        let mut pruned = Self::over(&self.shape);
        pruned.absorb(&Self {
            writes,
            ..self.clone()
        });
        pruned
    }

    /// Does [`Chain::import`] for several terms at once.
    fn import_all(&mut self, other: &Self, wanted: &[TermId]) -> Vec<TermId> {
        let is_needed = other.needed_terms(wanted);
        let mut new_ids = vec![0; other.terms.len()];
        for (index, (term, kind)) in other.terms.iter().enumerate() {
            if !is_needed[index] {
                continue;
            }
            new_ids[index] = match term {
                Term::Read(read) => {
                    let read = &other.reads[*read];
                    self.written(read)
                        .unwrap_or_else(|| self.read(read.clone(), *kind))
                }
                Term::Number(number) => self.number(other.numbers[*number], *kind),
                Term::Apply(function, arguments) => {
                    let arguments: Vec<TermId> = arguments
                        .iter()
                        .map(|&argument| new_ids[argument])
                        .collect();
                    self.apply(*function, &arguments)
                }
            };
        }
        wanted.iter().map(|&term| new_ids[term]).collect()
    }

    /// Returns, for each term, whether it is among `wanted` or one of those depends on it.
    fn needed_terms(&self, wanted: &[TermId]) -> Vec<bool> {
        let mut is_needed = vec![false; self.terms.len()];
        for &term in wanted {
            is_needed[term] = true;
        }
        for (index, (term, _)) in self.terms.iter().enumerate().rev() {
            if is_needed[index]
                && let Term::Apply(_, arguments) = term
            {
                for &argument in arguments {
                    is_needed[argument] = true;
                }
            }
        }
        is_needed
    }
}

/// Returns the position of `item` in `list`, after adding it if it is not there.
fn position_or_push<T: PartialEq>(list: &mut Vec<T>, item: T) -> usize {
    if let Some(position) = list.iter().position(|known| *known == item) {
        return position;
    }
    list.push(item);
    list.len() - 1
}
