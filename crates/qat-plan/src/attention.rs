//! A step that works through attention's scores tile by tile, and never stores them.

use qat_expr::chain::{Chain, Folding, Slot};

use crate::levels::Levels;

/// One pass over a tensor of shape `[batch axes.., queries, keys]`.
///
/// Thin GEMMs make a tile of it, a chain works on the tile, and each of the chain's writes is summed
/// away along one of the last two axes.
#[derive(Clone, Debug)]
pub struct ScorePass {
    /// The GEMMs whose results the chain reads.
    pub sources: Vec<ScoreSource>,
    /// The work on each score. It reduces no rows itself, but reads what earlier passes have found.
    pub chain: Chain,
    /// What becomes of each of the chain's writes.
    pub sinks: Vec<ScoreSink>,
    /// Whether the results have a row for each key, and not for each query.
    pub keeps_keys: bool,
}

/// A batch of matrices that a [`ScorePass`] multiplies by.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Factor {
    /// The value.
    pub slot: Slot,
    /// Its quantizer, if it is stored as levels. That has one scale.
    pub levels: Option<Levels>,
}

/// A MatMul that gives a number for each query and key.
#[derive(Clone, Debug, PartialEq)]
pub struct ScoreSource {
    /// The result. It is never stored: only the chain reads it.
    pub raw: Slot,
    /// The left and the right operand.
    pub factors: [Factor; 2],
    /// Whether only gradients depend on it.
    pub is_backward: bool,
}

/// A reduction of a term that has a number for each query and key.
#[derive(Clone, Debug)]
pub enum ScoreSink {
    /// Folds each query's row.
    Fold(Folding),
    /// A MatMul of the term, or of its transpose, with another operand.
    MatMul {
        /// The other operand.
        factor: Factor,
        /// Whether that is the left one.
        is_left: bool,
        /// The scale that the term stands for, if the term is a quantizer's level.
        scale: Option<Slot>,
        /// Whether only gradients depend on it.
        is_backward: bool,
    },
}

impl ScorePass {
    /// Yields each operand of a MatMul, and whether that MatMul is part of the backward pass.
    pub(crate) fn factors_mut(&mut self) -> impl Iterator<Item = (&mut Factor, bool)> {
        let of_sources = self.sources.iter_mut().flat_map(|source| {
            let is_backward = source.is_backward;
            source.factors.iter_mut().map(move |own| (own, is_backward))
        });
        let of_sinks = self.sinks.iter_mut().filter_map(|sink| match sink {
            ScoreSink::Fold(_) => None,
            ScoreSink::MatMul {
                factor,
                is_backward,
                ..
            } => Some((factor, *is_backward)),
        });
        of_sources.chain(of_sinks)
    }

    /// Returns every stored value that the pass reads.
    pub(crate) fn reads(&mut self) -> Vec<Slot> {
        let mut slots = Vec::new();
        for (factor, _) in self.factors_mut() {
            slots.push(factor.slot);
            let parameters = factor.levels.map(|own| [own.scale, own.zero_point]);
            slots.extend(parameters.into_iter().flatten());
        }
        for sink in &self.sinks {
            if let ScoreSink::MatMul { scale, .. } = sink {
                slots.extend(*scale);
            }
        }
        let is_stored = |slot: &Slot| self.sources.iter().all(|source| source.raw != *slot);
        let read = self.chain.reads.iter().map(|read| read.slot);
        slots.extend(read.filter(is_stored));
        slots
    }

    /// Returns the number of sinks that are MatMuls.
    pub(crate) fn matmul_sinks(&self) -> usize {
        let is_matmul = |sink: &&ScoreSink| matches!(sink, ScoreSink::MatMul { .. });
        self.sinks.iter().filter(is_matmul).count()
    }
}
