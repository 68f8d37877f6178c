//! Interprets an expression's instructions, one tile at a time.

use std::slice::from_raw_parts;
use std::sync::atomic::{AtomicBool, Ordering};

use qat_expr::Element;

use super::access::Access;
use super::expression::{Expression, Stream};
use super::functions::{self, Argument, BLOCK};
use super::instruction::{Backing, Instruction, Register};
use super::{folds, quantize, transfer};
use crate::scratch::Scratch;
use crate::shared_slice::SharedSlice;
use crate::simd::{Vector, multiversion, prefetch};
use crate::tasks::GRAIN;

/// One task's way into a [`Sink`](super::Sink), with the registers of that task.
pub(crate) struct SinkWriter<'a> {
    expression: &'a Expression,
    inputs: &'a [&'a [u8]],
    outputs: &'a [SharedSlice<'a, u8>],
    /// The task's results so far, if the chain has a fold.
    partials: &'a mut [f32],
    registers: Scratch,
    met_nan: &'a AtomicBool,
    /// Where the last tile began.
    previous: usize,
}

impl<'a> SinkWriter<'a> {
    /// Takes registers, and fills those that are the same for all tiles.
    pub(super) fn new(
        expression: &'a Expression,
        inputs: &'a [&'a [u8]],
        outputs: &'a [SharedSlice<'a, u8>],
        partials: &'a mut [f32],
        met_nan: &'a AtomicBool,
    ) -> Self {
        let registers = Scratch::new(expression.register_floats);
        let mut writer = Self {
            expression,
            inputs,
            outputs,
            partials,
            registers,
            met_nan,
            previous: 0,
        };
        execute(&mut writer, &expression.once, 0, BLOCK, &[]);
        writer
    }

    /// Takes a layer's results from element `start` on.
    ///
    /// # Safety
    /// No other call for this sink takes any of these elements.
    pub unsafe fn put(&mut self, start: usize, values: &[f32]) {
        let Expression {
            count, tile, row, ..
        } = *self.expression;
        assert!(
            start + values.len() <= count
                && (row == 1 || start.is_multiple_of(row) && values.len().is_multiple_of(row))
        );
        for (index, piece) in values.chunks(tile).enumerate() {
            self.evaluate(start + index * tile, piece.len(), piece);
        }
    }

    /// Runs the chain on one tile, whose elements of the outputs are this task's alone. `given` are
    /// the layer's results for it, if a layer feeds the chain.
    pub(super) fn evaluate(&mut self, start: usize, length: usize, given: &[f32]) {
        let expression = self.expression;
        // Memory is idle while a tile is computed, so the next is asked for now. Tiles mostly come
        // at even distances.
        let distance = start.wrapping_sub(self.previous);
        self.previous = start;
        let next = start
            + if distance < GRAIN {
                distance.max(length)
            } else {
                length
            };
        for &Stream { index, element } in &expression.read_streams {
            prefetch(
                self.inputs[index].as_ptr().addr() + element.bytes(next),
                element.bytes(length),
            );
        }
        for &Stream { index, element } in &expression.write_streams {
            prefetch(
                self.outputs[index].pointer(0, 0).addr() + element.bytes(next),
                element.bytes(length),
            );
        }
        execute(self, &expression.each_tile, start, length, given);
    }

    /// Finds a register's values for the tile at `start`. `is_whole` says that the tile is whole
    /// blocks.
    #[inline(always)]
    fn argument(
        &mut self,
        register: Register,
        start: usize,
        given: &[f32],
        is_whole: bool,
    ) -> Argument {
        let own = self.registers.as_mut_ptr().wrapping_add(register.offset);
        let floats = match register.backing {
            Backing::Own => own.cast_const(),
            Backing::Periodic(period) => own.wrapping_add(start % period),
            Backing::Input(read) if is_whole => {
                self.inputs[read].as_ptr().cast::<f32>().wrapping_add(start)
            }
            Backing::Given if is_whole => given.as_ptr(),
            Backing::Input(_) | Backing::Given => own,
        };
        Argument {
            floats,
            mask: if register.is_uniform { 0 } else { usize::MAX },
        }
    }

    /// Runs instructions on one tile.
    ///
    /// Its unsafe blocks rest on three facts. The compiler has given each register room for a tile
    /// and a block more, and no instruction the register of one of its arguments. `bind` has
    /// checked the tensors' lengths. The tile's elements of the outputs are this task's alone.
    #[inline(always)]
    fn execute<V: Vector>(
        &mut self,
        instructions: &[Instruction],
        start: usize,
        length: usize,
        given: &[f32],
    ) {
        // Whole blocks of floats are read where they lie. A short last block would reach past its
        // tensor.
        let is_whole = length.is_multiple_of(BLOCK);
        let blocks = length.div_ceil(BLOCK);
        let registers = self.registers.as_mut_ptr();
        for instruction in instructions {
            match instruction {
                // SAFETY: the register has room for a block.
                Instruction::Number { bits, is_int, to } => unsafe {
                    functions::fill(*bits, *is_int, registers.add(*to));
                },
                Instruction::Load { to, .. } if is_whole && to.is_borrowed() => {}
                Instruction::Load {
                    to:
                        Register {
                            backing: Backing::Given,
                            offset,
                            ..
                        },
                    ..
                } => {
                    // SAFETY: the register has room for a tile and a vector more.
                    unsafe {
                        transfer::load::<V>(
                            bytemuck::cast_slice(given),
                            Element::Float,
                            &Access::Dense,
                            0,
                            length,
                            registers.add(*offset),
                        );
                    }
                }
                Instruction::Load {
                    read,
                    element,
                    access,
                    to,
                } => {
                    // SAFETY: the register has room for a tile and a vector more, and for a period
                    // too if it is periodic.
                    unsafe {
                        let length = if let Backing::Periodic(period) = to.backing {
                            period + self.expression.tile
                        } else {
                            length
                        };
                        transfer::load::<V>(
                            self.inputs[*read],
                            *element,
                            access,
                            start,
                            length,
                            registers.add(to.offset),
                        );
                    }
                }
                Instruction::Apply {
                    function,
                    is_int,
                    arguments,
                    to,
                } => {
                    // SAFETY: the arguments hold the tile's blocks, and the result has a register
                    // of its own.
                    unsafe {
                        let mut given_arguments = [Argument {
                            floats: registers,
                            mask: 0,
                        }; 4];
                        for (slot, &register) in given_arguments.iter_mut().zip(arguments) {
                            *slot = self.argument(register, start, given, is_whole);
                        }
                        functions::apply::<V>(
                            *function,
                            *is_int,
                            &given_arguments,
                            registers.add(*to),
                            blocks,
                        );
                    }
                }
                Instruction::Quantize {
                    bounds,
                    arguments,
                    to,
                    bytes,
                    mask,
                } => {
                    // SAFETY: the arguments hold the tile's blocks, the three results have
                    // registers of their own, and the task owns these elements of the outputs.
                    unsafe {
                        let arguments = arguments
                            .map(|register| self.argument(register, start, given, is_whole));
                        let to @ [levels, level_bytes, mask_bits] =
                            to.map(|offset| registers.add(offset));
                        // The end of the last block holds anything, so a NaN is looked for again.
                        if !quantize::quantize::<V>(*bounds, arguments, to, blocks)
                            && transfer::has_nan(from_raw_parts(levels, length))
                        {
                            self.met_nan.store(true, Ordering::Relaxed);
                        }
                        self.outputs[*bytes]
                            .pointer(start, length)
                            .copy_from_nonoverlapping(level_bytes.cast(), length);
                        if let Some(mask) = mask {
                            let bits = from_raw_parts(mask_bits.cast(), 2 * blocks);
                            transfer::store_bits(bits, self.outputs[*mask], start, length);
                        }
                    }
                }
                // SAFETY: `from` holds a block, and `to` has room for a tile.
                Instruction::Spread { from, is_int, to } => unsafe {
                    functions::spread(registers.add(*from), *is_int, registers.add(*to), blocks);
                },
                // SAFETY: `from` holds the tile, and `to` is another register with room for it and
                // a vector more.
                Instruction::FoldRows { folding, from, to } => unsafe {
                    let from =
                        from_raw_parts(self.argument(*from, start, given, is_whole).floats, length);
                    folds::spread_rows::<V>(
                        *folding,
                        from,
                        self.expression.row,
                        registers.add(*to),
                    );
                },
                Instruction::Store {
                    write,
                    element,
                    is_level,
                    from,
                } => {
                    // SAFETY: `from` holds the tile in whole blocks, and the task owns these
                    // elements of the output.
                    unsafe {
                        let from = self.argument(*from, start, given, is_whole).floats;
                        if *is_level && transfer::has_nan(from_raw_parts(from, length)) {
                            self.met_nan.store(true, Ordering::Relaxed);
                        }
                        transfer::store::<V>(from, *element, self.outputs[*write], start, length);
                    }
                }
                Instruction::StoreRows {
                    write,
                    access,
                    from,
                } => {
                    // SAFETY: `from` holds the tile, and the task owns its rows, and so their
                    // results.
                    unsafe {
                        let from = self.argument(*from, start, given, is_whole).floats;
                        for at in (0..length).step_by(self.expression.row) {
                            let bytes = (*from.add(at)).to_ne_bytes();
                            self.outputs[*write]
                                .get(4 * access.offset(start + at), 4)
                                .copy_from_slice(&bytes);
                        }
                    }
                }
                // SAFETY: `from` holds the tile.
                Instruction::Fold { from } => unsafe {
                    let from = self.argument(*from, start, given, is_whole).floats;
                    if let Some(fold) = &self.expression.fold {
                        fold.add(from, start, length, self.partials);
                    }
                },
            }
        }
    }
}

multiversion! {
    fn execute<V>(
        writer: &mut SinkWriter,
        instructions: &[Instruction],
        start: usize,
        length: usize,
        given: &[f32],
    ) {
        writer.execute::<V>(instructions, start, length, given);
    }
}
