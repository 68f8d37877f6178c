//! Turns a chain into instructions over registers.

use std::collections::HashMap;

use qat_expr::chain::{Chain, Folding, Function, Kind, Store, Term};
use qat_expr::{Element, dense_strides};

use super::access::Access;
use super::folds::FoldState;
use super::functions::BLOCK;
use super::quantize::{Bounds, Quantizer};

/// Long enough to hide the cost of an instruction, and short enough for the live registers to stay in L1.
const TILE: usize = 768;
/// An operand that repeats within so many elements, as a bias does, is laid out once for all tiles.
const LONGEST_PERIOD: usize = 4096;

/// How a chain's read is stored.
#[derive(Clone, Debug)]
pub struct Operand {
    pub element: Element,
    /// For each of the chain's axes; 0 where it broadcasts.
    pub strides: Vec<usize>,
}

/// A chain that is ready to run.
pub struct Expression {
    pub(super) count: usize,
    pub(super) tile: usize,
    /// 1 unless it folds rows.
    pub(super) row: usize,
    pub(super) once: Vec<Instruction>,
    pub(super) each_tile: Vec<Instruction>,
    pub(super) register_floats: usize,
    pub(super) fold: Option<FoldState>,
    pub(super) is_fed: bool,
    /// The reads and the writes that have their elements in the chain's order.
    pub(super) streams: [Vec<(usize, Element)>; 2],
    /// The least bytes of each read and write, and their alignments.
    needs: [Vec<(usize, Element)>; 2],
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    Own,
    /// Holds a period and a tile more.
    Periodic(usize),
    /// Dense floats, which are read in place where they can be.
    Input(usize),
    Given,
}

#[derive(Clone, Copy, Debug)]
pub struct Register {
    /// In floats.
    pub offset: usize,
    pub source: Source,
    /// It is one block, which stands for all.
    pub is_uniform: bool,
}

impl Register {
    pub fn is_borrowed(&self) -> bool {
        matches!(self.source, Source::Input(_) | Source::Given)
    }
}

/// Booleans are the floats 0 and 1. `is_int` is the kind of the last argument.
#[derive(Debug)]
pub enum Instruction {
    Number {
        bits: i64,
        is_int: bool,
        to: usize,
    },
    Load {
        read: usize,
        element: Element,
        access: Access,
        to: Register,
    },
    Apply {
        function: Function,
        is_int: bool,
        arguments: Vec<Register>,
        to: usize,
    },
    /// `to` takes the levels, and their bytes and mask on the way to those two writes.
    Quantize {
        bounds: Bounds,
        arguments: [Register; 4],
        to: [usize; 3],
        bytes: usize,
        mask: Option<usize>,
    },
    /// Makes a whole tile of a uniform register.
    Spread {
        from: usize,
        is_int: bool,
        to: usize,
    },
    FoldRows {
        folding: Folding,
        from: Register,
        to: usize,
    },
    Store {
        write: usize,
        element: Element,
        is_level: bool,
        from: Register,
    },
    StoreRows {
        write: usize,
        access: Access,
        from: Register,
    },
    Fold {
        from: Register,
    },
}

impl Expression {
    /// The chain's axes run in `order`, from the slowest, and so do those of its results. A read that is `None` comes
    /// from a layer. Folded results are row-major.
    pub fn new(chain: &Chain, order: &[usize], reads: &[Option<Operand>]) -> Self {
        assert!(!chain.may_fail() && reads.len() == chain.reads.len());
        let row: usize = chain.row_axes.iter().map(|&axis| chain.shape[axis]).product();
        let is_last = |axis: &&usize| chain.row_axes.contains(axis) || chain.shape[**axis] == 1;
        assert_eq!(order.iter().rev().take_while(is_last).map(|&axis| chain.shape[axis]).product::<usize>(), row);
        let expression = Self {
            count: chain.shape.iter().product(),
            tile: (TILE / row).max(1) * row,
            row,
            once: Vec::new(),
            each_tile: Vec::new(),
            register_floats: 0,
            fold: None,
            is_fed: reads.iter().any(Option::is_none),
            streams: Default::default(),
            needs: [vec![(0, Element::Byte); reads.len()], vec![(0, Element::Byte); chain.writes.len()]],
        };
        let mut compiler =
            Compiler { chain, order, reads, expression, registers: HashMap::new(), free: Default::default() };
        compiler.compile();
        compiler.expression
    }

    pub(super) fn check_lengths(&self, inputs: &[&[u8]], outputs: &[&mut [u8]]) {
        let fits = |bytes: &[u8], &(length, element): &(usize, Element)| {
            bytes.len() >= length && bytes.as_ptr().addr().is_multiple_of(element.bytes(1))
        };
        let [reads, writes] = &self.needs;
        assert!(inputs.len() == reads.len() && inputs.iter().zip(reads).all(|(bytes, need)| fits(bytes, need)));
        assert!(outputs.len() == writes.len() && outputs.iter().zip(writes).all(|(bytes, need)| fits(bytes, need)));
    }
}

struct Compiler<'a> {
    chain: &'a Chain,
    order: &'a [usize],
    reads: &'a [Option<Operand>],
    expression: Expression,
    /// By term.
    registers: HashMap<usize, Register>,
    /// Tile registers of floats, and of integers.
    free: [Vec<usize>; 2],
}

impl Compiler<'_> {
    fn compile(&mut self) {
        let Chain { terms, writes, .. } = self.chain;
        let mut quantizers: Vec<_> = (0..writes.len()).filter_map(|write| Quantizer::find(self.chain, write)).collect();
        quantizers.sort_by_key(|quantizer| quantizer.level);
        quantizers.dedup_by_key(|quantizer| quantizer.level);
        let quantizer_at = |term| quantizers.iter().find(|quantizer| quantizer.level == term);
        let is_plain = |&write: &usize| quantizers.iter().all(|q| q.bytes != write && q.mask != Some(write));
        let plain_writes: Vec<usize> = (0..writes.len()).filter(is_plain).collect();

        // A term that only a quantizer's loop stood for has no last use, and is left out.
        let mut last_uses = vec![None; terms.len()];
        for (index, (term, _)) in terms.iter().enumerate().rev() {
            if quantizer_at(index).is_some() || plain_writes.iter().any(|&write| writes[write].term == index) {
                last_uses[index].get_or_insert(index);
            }
            let arguments = match (quantizer_at(index), term) {
                (Some(quantizer), _) => quantizer.arguments.into_iter().flatten().collect(),
                (None, Term::Apply(_, arguments)) if last_uses[index].is_some() => arguments.clone(),
                _ => Vec::new(),
            };
            arguments.into_iter().for_each(|argument| _ = last_uses[argument].get_or_insert(index));
        }
        for index in (0..terms.len()).filter(|&index| last_uses[index].is_some()) {
            let register = if let Some(found) = quantizer_at(index) { self.quantize(found) } else { self.term(index) };
            self.registers.insert(index, register);
            plain_writes.iter().filter(|&&write| writes[write].term == index).for_each(|&write| self.write(write));
            (0..=index).filter(|&term| last_uses[term] == Some(index)).for_each(|term| self.release(term));
        }
    }

    fn quantize(&mut self, quantizer: &Quantizer) -> Register {
        let Quantizer { bounds, bytes, mask, .. } = *quantizer;
        let Expression { count, tile, .. } = self.expression;
        let arguments = quantizer.arguments.map(|term| match term {
            Some(term) => self.registers[&term],
            None => self.number(0, false),
        });
        let levels = self.allocate(false, false);
        let to = [levels.offset, self.reserve(tile / 4, false), self.reserve(tile / 32, false)];
        self.declare_write(bytes, Element::Byte, count);
        mask.into_iter().for_each(|mask| self.declare_write(mask, Element::Bit, count));
        self.emit(false, Instruction::Quantize { bounds, arguments, to, bytes, mask });
        levels
    }

    fn number(&mut self, bits: i64, is_int: bool) -> Register {
        let to = self.allocate(is_int, true);
        self.emit(true, Instruction::Number { bits, is_int, to: to.offset });
        to
    }

    fn is_int(&self, term: usize) -> bool {
        self.chain.terms[term].1 == Kind::Int
    }

    /// Loads and stores may run a block past the end.
    fn reserve(&mut self, elements: usize, is_int: bool) -> usize {
        let offset = self.expression.register_floats;
        self.expression.register_floats += (elements.next_multiple_of(BLOCK) + BLOCK) * (1 + usize::from(is_int));
        offset
    }

    fn allocate(&mut self, is_int: bool, is_uniform: bool) -> Register {
        let kept = if is_uniform { None } else { self.free[usize::from(is_int)].pop() };
        let offset =
            kept.unwrap_or_else(|| self.reserve(if is_uniform { BLOCK } else { self.expression.tile }, is_int));
        Register { offset, source: Source::Own, is_uniform }
    }

    fn release(&mut self, term: usize) {
        let (register, is_int) = (self.registers[&term], self.is_int(term));
        if !register.is_uniform && !matches!(register.source, Source::Periodic(_)) {
            self.free[usize::from(is_int)].push(register.offset);
        }
    }

    fn emit(&mut self, is_once: bool, instruction: Instruction) {
        if is_once { &mut self.expression.once } else { &mut self.expression.each_tile }.push(instruction);
    }

    fn term(&mut self, index: usize) -> Register {
        let is_int = self.is_int(index);
        match &self.chain.terms[index].0 {
            Term::Number(number) => self.number(self.chain.numbers[*number], is_int),
            Term::Read(read) => self.load(*read, is_int),
            Term::Apply(function @ (Function::RowSum | Function::RowMax), arguments) => {
                let (from, to) = (self.whole(arguments[0]), self.allocate(false, false));
                let folding = if *function == Function::RowSum { Folding::Sum } else { Folding::Max };
                self.emit(false, Instruction::FoldRows { folding, from, to: to.offset });
                to
            }
            Term::Apply(function, terms) => {
                let arguments: Vec<Register> = terms.iter().map(|&term| self.registers[&term]).collect();
                let to = self.allocate(is_int, arguments.iter().all(|register| register.is_uniform));
                let is_int = self.is_int(terms[terms.len() - 1]);
                self.emit(to.is_uniform, Instruction::Apply { function: *function, is_int, arguments, to: to.offset });
                to
            }
        }
    }

    fn load(&mut self, read: usize, is_int: bool) -> Register {
        let Some(Operand { element, strides }) = &self.reads[read] else {
            let to = Register { source: Source::Given, ..self.allocate(false, false) };
            self.emit(false, Instruction::Load { read, element: Element::Float, access: Access::Dense, to });
            return to;
        };
        let (element, access) =
            (*element, Access::new(&self.chain.shape, self.order, strides, self.chain.reads[read].block));
        assert_eq!(element == Element::Int, is_int);
        self.expression.needs[0][read] = (element.bytes(access.reach(self.expression.count)), element);
        self.expression.streams[0].extend((access == Access::Dense).then_some((read, element)));
        let to = match access.period() {
            Some(1) => self.allocate(is_int, true),
            Some(period) if period <= LONGEST_PERIOD && !is_int && self.expression.count > 4 * period => {
                let offset = self.reserve(period + self.expression.tile, false);
                Register { offset, source: Source::Periodic(period), is_uniform: false }
            }
            _ if access == Access::Dense && element == Element::Float => {
                Register { source: Source::Input(read), ..self.allocate(false, false) }
            }
            _ => self.allocate(is_int, false),
        };
        self.emit(
            to.is_uniform || matches!(to.source, Source::Periodic(_)),
            Instruction::Load { read, element, access, to },
        );
        to
    }

    /// The term with a value for each element.
    fn whole(&mut self, term: usize) -> Register {
        let (register, is_int) = (self.registers[&term], self.is_int(term));
        if !register.is_uniform {
            return register;
        }
        let to =
            Register { offset: self.reserve(self.expression.tile, is_int), source: Source::Own, is_uniform: false };
        self.emit(false, Instruction::Spread { from: register.offset, is_int, to: to.offset });
        to
    }

    fn write(&mut self, write: usize) {
        let (chain, count) = (self.chain, self.expression.count);
        let (term, store) = (chain.writes[write].term, chain.writes[write].store);
        let (from, own) = (self.whole(term), Element::of(chain.terms[term].1));
        let row_major: Vec<usize> = (0..chain.shape.len()).collect();
        let kept = |shape: &[usize], block| {
            let strides = dense_strides(shape, &row_major).into_iter().zip(shape);
            let strides: Vec<usize> = strides.map(|(stride, &size)| if size == 1 { 0 } else { stride }).collect();
            Access::new(&chain.shape, self.order, &strides, block)
        };
        let each = |element, is_level| (Instruction::Store { write, element, is_level, from }, count, element);
        let (instruction, length, element) = match store {
            Store::Each => each(own, false),
            Store::Level => each(Element::Byte, true),
            Store::Packed => each(Element::Bit, false),
            Store::PerRow => {
                let access = kept(&chain.row_shape(), None);
                (Instruction::StoreRows { write, access, from }, count / self.expression.row, own)
            }
            Store::Fold(fold) => {
                let size = |(axis, &size): (usize, &usize)| match fold.blocked_axis == Some(axis) {
                    true => size.div_ceil(fold.block),
                    false => {
                        if fold.axes >> axis & 1 == 1 {
                            1
                        } else {
                            size
                        }
                    }
                };
                let shape: Vec<usize> = chain.shape.iter().enumerate().map(size).collect();
                let access = kept(&shape, fold.blocked_axis.map(|axis| (axis, fold.block)));
                let results = shape.iter().product();
                self.expression.fold = Some(FoldState { write, access, results, fold, is_int: own == Element::Int });
                (Instruction::Fold { from }, results, own)
            }
        };
        self.declare_write(write, element, length);
        self.emit(false, instruction);
    }

    fn declare_write(&mut self, write: usize, element: Element, length: usize) {
        self.expression.needs[1][write] = (element.bytes(length), element);
        self.expression.streams[1].extend((length == self.expression.count).then_some((write, element)));
    }
}
