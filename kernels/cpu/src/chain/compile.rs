//! Turns a chain into instructions over registers.

use std::collections::HashMap;

use qat_expr::chain::{Chain, Fold, Folding, Function, Kind, Store, Term, TermId};
use qat_expr::{Element, dense_strides};

use super::access::Access;
use super::expression::{Expression, Need, Operand, Stream};
use super::folds::FoldState;
use super::functions::BLOCK;
use super::instruction::{Backing, Instruction, Register};
use super::quantize::QuantizeLoop;

/// The elements in a tile. It is long enough to hide the cost of an instruction, and short enough
/// for the live registers to stay in L1.
const TILE: usize = 768;
/// An operand that repeats within so many elements, as a bias does, is laid out once for all tiles.
const MAX_PERIOD: usize = 4096;

impl Expression {
    /// Compiles a chain.
    ///
    /// The chain's axes run in `order`, from the slowest, and so do those of its results, except
    /// that folded results are row-major. Its row axes must come last. A read that is `None` comes
    /// from a layer.
    pub fn new(chain: &Chain, order: &[usize], reads: &[Option<Operand>]) -> Self {
        assert!(!chain.may_fail() && reads.len() == chain.reads.len());
        let row: usize = chain
            .row_axes
            .iter()
            .map(|&axis| chain.shape[axis])
            .product();
        let is_last = |axis: &&usize| chain.row_axes.contains(axis) || chain.shape[**axis] == 1;
        assert_eq!(
            order
                .iter()
                .rev()
                .take_while(is_last)
                .map(|&axis| chain.shape[axis])
                .product::<usize>(),
            row
        );
        let expression = Self {
            count: chain.shape.iter().product(),
            tile: (TILE / row).max(1) * row,
            row,
            once: Vec::new(),
            each_tile: Vec::new(),
            register_floats: 0,
            fold: None,
            is_fed: reads.iter().any(Option::is_none),
            read_streams: Vec::new(),
            write_streams: Vec::new(),
            read_needs: vec![Need::NOTHING; reads.len()],
            write_needs: vec![Need::NOTHING; chain.writes.len()],
        };
        let mut compiler = Compiler {
            chain,
            order,
            reads,
            expression,
            registers: HashMap::new(),
            free_floats: Vec::new(),
            free_ints: Vec::new(),
        };
        compiler.compile();
        compiler.expression
    }
}

/// The state of compiling one chain.
struct Compiler<'a> {
    chain: &'a Chain,
    order: &'a [usize],
    reads: &'a [Option<Operand>],
    expression: Expression,
    /// The register of each term that has been compiled.
    registers: HashMap<TermId, Register>,
    /// The offsets of the tile registers of floats whose terms are dead.
    free_floats: Vec<usize>,
    /// The offsets of the tile registers of integers whose terms are dead.
    free_ints: Vec<usize>,
}

/// Returns the quantizer whose loop computes this term.
fn quantizer_at(quantizers: &[QuantizeLoop], term: TermId) -> Option<&QuantizeLoop> {
    quantizers.iter().find(|quantizer| quantizer.level == term)
}

/// Returns, for each term, the last term that needs it. A term that only a quantizer's loop stands
/// for has none, and is left out.
fn last_uses(
    chain: &Chain,
    quantizers: &[QuantizeLoop],
    plain_writes: &[usize],
) -> Vec<Option<TermId>> {
    let mut last_uses = vec![None; chain.terms.len()];
    for (index, (term, _)) in chain.terms.iter().enumerate().rev() {
        let quantizer = quantizer_at(quantizers, index);
        if quantizer.is_some()
            || plain_writes
                .iter()
                .any(|&write| chain.writes[write].term == index)
        {
            last_uses[index].get_or_insert(index);
        }
        let arguments = match (quantizer, term) {
            (Some(quantizer), _) => quantizer.arguments.into_iter().flatten().collect(),
            (None, Term::Apply(_, arguments)) if last_uses[index].is_some() => arguments.clone(),
            _ => Vec::new(),
        };
        for argument in arguments {
            last_uses[argument].get_or_insert(index);
        }
    }
    last_uses
}

/// Returns the shape of a fold's results, with all the chain's axes.
fn folded_shape(shape: &[usize], fold: &Fold) -> Vec<usize> {
    let folded_size = |(axis, &size): (usize, &usize)| {
        if fold.blocked_axis == Some(axis) {
            size.div_ceil(fold.block)
        } else if fold.axes >> axis & 1 == 1 {
            1
        } else {
            size
        }
    };
    shape.iter().enumerate().map(folded_size).collect()
}

impl Compiler<'_> {
    /// Emits the terms in their order, each followed by its writes.
    fn compile(&mut self) {
        let Chain { terms, writes, .. } = self.chain;
        let mut quantizers: Vec<_> = (0..writes.len())
            .filter_map(|write| QuantizeLoop::find(self.chain, write))
            .collect();
        quantizers.sort_by_key(|quantizer| quantizer.level);
        quantizers.dedup_by_key(|quantizer| quantizer.level);
        let is_plain = |&write: &usize| {
            quantizers
                .iter()
                .all(|quantizer| quantizer.bytes != write && quantizer.mask != Some(write))
        };
        let plain_writes: Vec<usize> = (0..writes.len()).filter(is_plain).collect();

        let last_uses = last_uses(self.chain, &quantizers, &plain_writes);
        for index in (0..terms.len()).filter(|&index| last_uses[index].is_some()) {
            let register = match quantizer_at(&quantizers, index) {
                Some(quantizer) => self.quantize(quantizer),
                None => self.term(index),
            };
            self.registers.insert(index, register);
            for &write in plain_writes
                .iter()
                .filter(|&&write| writes[write].term == index)
            {
                self.write(write);
            }
            for dead in (0..=index).filter(|&term| last_uses[term] == Some(index)) {
                self.release(dead);
            }
        }
    }

    /// Emits a quantizer's loop with its writes, and returns the register of its levels.
    fn quantize(&mut self, quantizer: &QuantizeLoop) -> Register {
        let QuantizeLoop {
            bounds,
            bytes,
            mask,
            ..
        } = *quantizer;
        let Expression { count, tile, .. } = self.expression;
        let arguments = quantizer.arguments.map(|term| match term {
            Some(term) => self.registers[&term],
            None => self.number(0, Kind::Float),
        });
        let levels = self.tile_register(Kind::Float);
        let to = [
            levels.offset,
            self.reserve(tile / 4, Kind::Float),
            self.reserve(tile / 32, Kind::Float),
        ];
        self.declare_write(bytes, Element::Byte, count);
        if let Some(mask) = mask {
            self.declare_write(mask, Element::Bit, count);
        }
        self.emit_for_each_tile(Instruction::Quantize {
            bounds,
            arguments,
            to,
            bytes,
            mask,
        });
        levels
    }

    /// Emits a constant, and returns its register.
    fn number(&mut self, bits: i64, kind: Kind) -> Register {
        let to = self.uniform_register(kind);
        self.emit_filling(
            to,
            Instruction::Number {
                bits,
                is_int: kind == Kind::Int,
                to: to.offset,
            },
        );
        to
    }

    /// Makes room for so many elements, and returns their offset. It adds a block, because loads
    /// and stores may run that far past the end.
    fn reserve(&mut self, elements: usize, kind: Kind) -> usize {
        let offset = self.expression.register_floats;
        let floats_each = if kind == Kind::Int { 2 } else { 1 };
        self.expression.register_floats += (elements.next_multiple_of(BLOCK) + BLOCK) * floats_each;
        offset
    }

    fn free_list(&mut self, kind: Kind) -> &mut Vec<usize> {
        if kind == Kind::Int {
            &mut self.free_ints
        } else {
            &mut self.free_floats
        }
    }

    /// Returns a register for a tile, which is that of a dead term if there is one.
    fn tile_register(&mut self, kind: Kind) -> Register {
        let offset = self
            .free_list(kind)
            .pop()
            .unwrap_or_else(|| self.reserve(self.expression.tile, kind));
        Register {
            offset,
            backing: Backing::Own,
            is_uniform: false,
        }
    }

    /// Returns a new register for a value that all elements share.
    fn uniform_register(&mut self, kind: Kind) -> Register {
        Register {
            offset: self.reserve(BLOCK, kind),
            backing: Backing::Own,
            is_uniform: true,
        }
    }

    /// Lets later terms reuse a term's register, unless it must last for all tiles.
    fn release(&mut self, term: TermId) {
        let register = self.registers[&term];
        if !register.is_filled_once() {
            self.free_list(self.chain.kind(term)).push(register.offset);
        }
    }

    fn emit_for_each_tile(&mut self, instruction: Instruction) {
        self.expression.each_tile.push(instruction);
    }

    /// Emits the instruction that fills a register, to run as often as that register needs.
    fn emit_filling(&mut self, register: Register, instruction: Instruction) {
        if register.is_filled_once() {
            self.expression.once.push(instruction);
        } else {
            self.emit_for_each_tile(instruction);
        }
    }

    /// Emits a term, and returns its register.
    fn term(&mut self, index: TermId) -> Register {
        let kind = self.chain.kind(index);
        match &self.chain.terms[index].0 {
            Term::Number(number) => self.number(self.chain.numbers[*number], kind),
            Term::Read(read) => self.load(*read, kind),
            Term::Apply(function @ (Function::RowSum | Function::RowMax), arguments) => {
                let from = self.whole_tile(arguments[0]);
                let to = self.tile_register(Kind::Float);
                let folding = if *function == Function::RowSum {
                    Folding::Sum
                } else {
                    Folding::Max
                };
                self.emit_filling(
                    to,
                    Instruction::FoldRows {
                        folding,
                        from,
                        to: to.offset,
                    },
                );
                to
            }
            Term::Apply(function, terms) => {
                let arguments: Vec<Register> =
                    terms.iter().map(|&term| self.registers[&term]).collect();
                let is_uniform = arguments.iter().all(|register| register.is_uniform);
                let to = if is_uniform {
                    self.uniform_register(kind)
                } else {
                    self.tile_register(kind)
                };
                let is_int = self.chain.kind(terms[terms.len() - 1]) == Kind::Int;
                self.emit_filling(
                    to,
                    Instruction::Apply {
                        function: *function,
                        is_int,
                        arguments,
                        to: to.offset,
                    },
                );
                to
            }
        }
    }

    /// Emits the load of a read, and returns its register.
    fn load(&mut self, read: usize, kind: Kind) -> Register {
        let Some(operand) = &self.reads[read] else {
            let to = Register {
                backing: Backing::Given,
                ..self.tile_register(Kind::Float)
            };
            self.emit_filling(
                to,
                Instruction::Load {
                    read,
                    element: Element::Float,
                    access: Access::Dense,
                    to,
                },
            );
            return to;
        };
        let element = operand.element;
        let access = Access::new(
            &self.chain.shape,
            self.order,
            &operand.strides,
            self.chain.reads[read].block,
        );
        assert_eq!(element == Element::Int, kind == Kind::Int);
        self.expression.read_needs[read] = Need::of(element, access.reach(self.expression.count));
        if access == Access::Dense {
            self.expression.read_streams.push(Stream {
                index: read,
                element,
            });
        }
        let to = match access.period() {
            Some(1) => self.uniform_register(kind),
            Some(period)
                if period <= MAX_PERIOD
                    && kind != Kind::Int
                    && self.expression.count > 4 * period =>
            {
                let offset = self.reserve(period + self.expression.tile, Kind::Float);
                Register {
                    offset,
                    backing: Backing::Periodic(period),
                    is_uniform: false,
                }
            }
            _ if access == Access::Dense && element == Element::Float => Register {
                backing: Backing::Input(read),
                ..self.tile_register(Kind::Float)
            },
            _ => self.tile_register(kind),
        };
        self.emit_filling(
            to,
            Instruction::Load {
                read,
                element,
                access,
                to,
            },
        );
        to
    }

    /// Returns a register that has the term's value for each element of a tile, even if it is
    /// uniform.
    fn whole_tile(&mut self, term: TermId) -> Register {
        let register = self.registers[&term];
        if !register.is_uniform {
            return register;
        }
        let kind = self.chain.kind(term);
        let to = Register {
            offset: self.reserve(self.expression.tile, kind),
            backing: Backing::Own,
            is_uniform: false,
        };
        self.emit_filling(
            to,
            Instruction::Spread {
                from: register.offset,
                is_int: kind == Kind::Int,
                to: to.offset,
            },
        );
        to
    }

    /// Emits one of the chain's writes.
    fn write(&mut self, write: usize) {
        let chain = self.chain;
        let count = self.expression.count;
        let term = chain.writes[write].term;
        let store = chain.writes[write].store;
        let from = self.whole_tile(term);
        let element = store.element(chain.kind(term));
        let (instruction, length) = match store {
            Store::Each | Store::Level | Store::Packed => (
                Instruction::Store {
                    write,
                    element,
                    is_level: store == Store::Level,
                    from,
                },
                count,
            ),
            Store::Bf16 => unreachable!("the CPU asks for no bfloat16"),
            Store::PerRow => {
                let access = self.reduced_access(&chain.row_shape(), None);
                (
                    Instruction::StoreRows {
                        write,
                        access,
                        from,
                    },
                    count / self.expression.row,
                )
            }
            Store::Fold(fold) => {
                let shape = folded_shape(&chain.shape, &fold);
                let access =
                    self.reduced_access(&shape, fold.blocked_axis.map(|axis| (axis, fold.block)));
                let results = shape.iter().product();
                self.expression.fold = Some(FoldState {
                    write,
                    access,
                    results,
                    fold,
                    is_int: element == Element::Int,
                });
                (Instruction::Fold { from }, results)
            }
        };
        self.declare_write(write, element, length);
        self.emit_for_each_tile(instruction);
    }

    /// Returns the access from each element to its result, in a row-major tensor of the reduced
    /// `shape`.
    fn reduced_access(&self, shape: &[usize], block: Option<(usize, usize)>) -> Access {
        let row_major: Vec<usize> = (0..shape.len()).collect();
        let strides = dense_strides(shape, &row_major).into_iter().zip(shape);
        let strides: Vec<usize> = strides
            .map(|(stride, &size)| if size == 1 { 0 } else { stride })
            .collect();
        Access::new(&self.chain.shape, self.order, &strides, block)
    }

    /// Records that a write has `length` elements of this form.
    fn declare_write(&mut self, write: usize, element: Element, length: usize) {
        self.expression.write_needs[write] = Need::of(element, length);
        if length == self.expression.count {
            self.expression.write_streams.push(Stream {
                index: write,
                element,
            });
        }
    }
}
