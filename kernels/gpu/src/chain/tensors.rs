//! A chain's tensors inside a kernel: it loads them, computes the terms, and stores the results.

use cubecl::prelude::*;
use qat_expr::chain::{Folding, Store, TermId};

use super::expression::{Context, Expression, evaluate};
use super::functions::{Value, float};
use super::load::{Input, input};
use super::store::{Output, output};
use super::{BoundChain, WIDE};
use crate::gpu::Gpu;
use crate::instructions::Instructions;
use crate::view::Storage;
use crate::window::{Window, WindowInput};

/// Where the raw result of the layer that a chain follows comes from.
#[derive(Clone, Copy)]
pub enum Raw<'a> {
    /// The chain follows none.
    None,
    /// The kernel has it in registers.
    Given,
    /// The chain computes it for each element.
    Window(&'a Window<'a>),
}

impl Raw<'_> {
    /// The number of loop iterations that one element takes.
    pub fn iterations(self) -> usize {
        match self {
            Self::Window(window) => window.rows(),
            Self::None | Self::Given => 1,
        }
    }
}

/// What a chain's kernel is compiled for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ChainCode {
    /// The terms.
    pub expression: Expression,
    /// For each read, its position among the stored inputs, or `None` for a layer's raw result.
    reads: Vec<Option<usize>>,
    /// The term that each output takes, and how it is stored.
    pub writes: Vec<(TermId, StoreMode)>,
    /// The number of adjacent elements that a thread takes at a time.
    pub width: usize,
}

/// How an output is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum StoreMode {
    /// Each thread stores its own elements.
    Each(Storage),
    /// Two threads store a byte of a mask.
    InPairs,
    /// As one float for each row.
    PerRow,
    /// Reduced over some axes.
    Fold(Folding),
}

impl ChainCode {
    /// The code for a kernel whose threads visit the elements in adjacent stretches. The start and the
    /// length of every stretch are multiples of `alignment`.
    pub fn new(bound: &BoundChain, alignment: usize, instructions: Instructions) -> Self {
        let chain = bound.chain;
        let has_pairs =
            alignment.is_multiple_of(2 * WIDE) && instructions != Instructions::Portable;
        let writes = chain.writes.iter().map(|write| {
            let kind = chain.kind(write.term);
            let mode = match write.store {
                Store::Packed if has_pairs => StoreMode::InPairs,
                Store::PerRow => StoreMode::PerRow,
                Store::Fold(fold) => StoreMode::Fold(fold.folding),
                store => StoreMode::Each(Storage::of(store.element(kind), kind)),
            };
            (write.term, mode)
        });
        let mut stored = 0..;
        let reads = bound.inputs.iter();
        Self {
            expression: Expression {
                terms: chain.terms.clone(),
                instructions,
            },
            reads: reads
                .map(|own| own.as_ref().and_then(|_| stored.next()))
                .collect(),
            writes: writes.collect(),
            width: if alignment.is_multiple_of(WIDE) {
                WIDE
            } else {
                1
            },
        }
    }

    /// The write that is a fold, its term and its operation, if there is one.
    pub fn fold(&self) -> Option<(usize, TermId, Folding)> {
        let mut writes = self.writes.iter().enumerate();
        writes.find_map(|(index, &(term, mode))| match mode {
            StoreMode::Fold(folding) => Some((index, term, folding)),
            _ => None,
        })
    }

    /// The code that computes no term after this one, and stores nothing.
    pub fn up_to(&self, term: TermId) -> Self {
        Self {
            expression: self.expression.before(term + 1),
            writes: Vec::new(),
            ..self.clone()
        }
    }
}

impl Gpu {
    /// The tensors of a chain as a kernel's argument.
    pub(crate) fn tensors(&self, bound: &BoundChain, raw: Raw, code: &ChainCode) -> TensorsLaunch {
        let reads = bound.chain.reads.iter().zip(&bound.inputs);
        let inputs =
            reads.filter_map(|(read, view)| Some(input(bound, read, view.as_ref()?, code.width)));
        let outputs = bound.outputs.iter().zip(&code.writes);
        let outputs = outputs.map(|(handle, (_, mode))| {
            let bits = match mode {
                StoreMode::Each(storage) => code.width * storage.bits(),
                StoreMode::InPairs => 2 * WIDE,
                StoreMode::PerRow | StoreMode::Fold(_) => 32,
            };
            output(handle, bits, self.traits.instructions)
        });
        let window = match raw {
            Raw::Window(window) => Some(window.argument()),
            Raw::None | Raw::Given => None,
        };
        TensorsLaunch::new(
            inputs.collect(),
            window.into_iter().collect(),
            outputs.collect(),
            self.context(bound.chain, bound.check),
        )
    }
}

/// The arguments of a chain's kernel.
#[derive(CubeType, CubeLaunch)]
pub struct Tensors {
    inputs: Sequence<Input>,
    /// The window that gives the raw result, if one does.
    window: Sequence<WindowInput>,
    /// The buffer of each write.
    pub outputs: Sequence<Output>,
    /// The constants and the status.
    pub context: Context,
}

#[cube]
impl Tensors {
    /// Computes every term for a thread's elements, from `element` on, and stores the writes that
    /// take each element. Returns the values of all terms, as [`evaluate`] does.
    ///
    /// `raw` has the layer's raw results if they are given, and `rows` the reductions of the row. If a
    /// mask is stored in pairs, all threads of the cube must call it, even those without elements.
    pub fn run(
        &mut self,
        element: usize,
        exists: bool,
        raw: &Sequence<f32>,
        rows: &Sequence<f32>,
        #[comptime] code: ChainCode,
    ) -> Sequence<Value> {
        let width = comptime!(code.width);
        let instructions = comptime!(code.expression.instructions);
        // Element 0 stands in for one past the end, so that no load waits behind a branch.
        let first = select(exists, element, 0usize);
        let mut reads = Sequence::<Value>::new();
        #[unroll]
        for read in 0..comptime!(code.reads.len()) {
            let stored = comptime!(code.reads[read]);
            let values = if comptime!(stored.is_some()) {
                self.inputs[comptime!(stored.unwrap())].load(first, width, instructions)
            } else if comptime!(self.window.len() == 1) {
                let status = &mut self.context.status;
                floats(&self.window[0usize].compute(first, status, width, instructions))
            } else {
                floats(raw)
            };
            #[unroll]
            for lane in 0..width {
                reads.push(values[lane]);
            }
        }
        let expression = comptime!(code.expression.clone());
        let values = evaluate(&mut self.context, &reads, rows, width, expression);
        #[unroll]
        for write in 0..comptime!(code.writes.len()) {
            let mut own = Sequence::<Value>::new();
            #[unroll]
            for lane in 0..width {
                own.push(values[comptime!(code.writes[write].0 * width + lane)]);
            }
            let output = self.outputs.index_mut(write);
            let mode = comptime!(code.writes[write].1);
            match mode {
                StoreMode::Each(storage) => {
                    let status = &mut self.context.status;
                    output.store(element, exists, &own, status, storage, instructions);
                }
                StoreMode::InPairs => output.store_in_pairs(element, exists, &own, instructions),
                _ => {}
            }
        }
        values
    }
}

#[cube]
fn floats(given: &Sequence<f32>) -> Sequence<Value> {
    let mut values = Sequence::<Value>::new();
    #[unroll]
    for lane in 0..given.len() {
        values.push(float(given[lane]));
    }
    values
}
