//! Runs a chain of elementwise work, FakeQuant among it, in one pass over memory.
//!
//! The elements are taken a tile at a time. Each term is a loop over the tile, between registers that stay in L1.

mod access;
mod compile;
mod folds;
mod functions;
mod math;
mod quantize;
mod transfer;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use qat_expr::Element;
use qat_expr::chain::Folding;
use rayon::prelude::*;

use crate::scratch::{Parts, Scratch};
use crate::simd::{Vector, multiversion, prefetch};
use crate::{GRAIN, most_tasks};
use access::Access;
pub use compile::{Expression, Operand};
use compile::{Instruction, Register};
pub(crate) use folds::{row_maximum, row_sum};
use functions::{Argument, BLOCK};
pub(crate) use math::exp;
pub(crate) use transfer::to_bytes;

/// An expression with its tensors, which takes its elements in any order, each once.
pub struct Sink<'a> {
    expression: &'a Expression,
    inputs: Vec<&'a [u8]>,
    outputs: Vec<Parts<'a, u8>>,
    /// For a fold, the results so far of each task.
    partials: Option<Scratch>,
    tasks: usize,
    met_nan: AtomicBool,
}

impl Expression {
    /// The tensors follow the chain's reads and writes, and are aligned to their elements. A read that a layer
    /// provides takes an empty slice.
    pub fn bind<'a>(&'a self, inputs: Vec<&'a [u8]>, outputs: Vec<&'a mut [u8]>) -> Sink<'a> {
        self.check_lengths(&inputs, &outputs);
        let results = self.fold.as_ref().map(|fold| fold.floats());
        // With many results, the tasks' copies of them would outweigh the elements.
        let tasks = most_tasks()
            .min(results.map_or(usize::MAX, |results| (self.count / results).max(2 * GRAIN / results)).max(1));
        let partials = self.fold.as_ref().map(|fold| fold.start(tasks));
        let outputs = outputs.into_iter().map(Parts::of).collect();
        Sink { expression: self, inputs, outputs, partials, tasks, met_nan: AtomicBool::new(false) }
    }
}

impl Sink<'_> {
    /// Runs a chain that no layer feeds.
    pub fn run(mut self) -> bool {
        let Expression { count, tile, .. } = *self.expression;
        assert!(!self.expression.is_fed, "the chain needs a layer");
        self.share(count.div_ceil(tile), GRAIN.div_ceil(tile), |tiles, writer| {
            for start in tiles.map(|index| index * tile) {
                evaluate(writer, start, tile.min(count - start), &[]);
            }
        });
        self.finish()
    }

    /// Completes any fold. Returns false if a level was NaN, which a byte cannot hold.
    pub(crate) fn finish(self) -> bool {
        if let (Some(fold), Some(partials)) = (&self.expression.fold, &self.partials) {
            let output = self.outputs[fold.write];
            // SAFETY: all tasks have ended.
            fold.finish(partials, unsafe { output.get(0, output.len()) });
        }
        !self.met_nan.into_inner()
    }

    pub(crate) fn len(&self) -> usize {
        self.expression.count
    }

    /// What each piece must be a multiple of.
    pub(crate) fn row_length(&self) -> usize {
        self.expression.row
    }

    /// Splits `count` items into consecutive ranges of at least `least`, and does each with a writer of its own.
    pub(crate) fn share(&mut self, count: usize, least: usize, work: impl Fn(Range<usize>, &mut Writer) + Sync) {
        let tasks = self.tasks.min(count / least.max(1)).max(1);
        let threads = rayon::current_num_threads();
        let tasks = if tasks > threads { tasks - tasks % threads } else { tasks };
        let Self { expression, inputs, outputs, met_nan, .. } = self;
        let partials = Parts::of(self.partials.as_deref_mut().unwrap_or_default());
        let each = expression.fold.as_ref().map_or(0, |fold| fold.floats());
        let task = |task: usize| {
            // SAFETY: each task has its own partial results.
            let partials = unsafe { partials.get(task * each, each) };
            let registers = Scratch::new(expression.register_floats);
            let mut writer = Writer { expression, inputs, outputs, partials, registers, met_nan, previous: 0 };
            execute(&mut writer, &expression.once, 0, BLOCK, &[]);
            work(task * count / tasks..(task + 1) * count / tasks, &mut writer);
        };
        if tasks == 1 { task(0) } else { (0..tasks).into_par_iter().with_max_len(1).for_each(task) }
    }
}

/// One task's way into a [`Sink`].
pub(crate) struct Writer<'a> {
    expression: &'a Expression,
    inputs: &'a [&'a [u8]],
    outputs: &'a [Parts<'a, u8>],
    partials: &'a mut [f32],
    registers: Scratch,
    met_nan: &'a AtomicBool,
    /// Where the last tile began.
    previous: usize,
}

impl Writer<'_> {
    /// Takes a layer's results from element `start` on.
    ///
    /// # Safety
    /// No other call for this sink takes any of these elements.
    pub unsafe fn put(&mut self, start: usize, values: &[f32]) {
        let Expression { count, tile, row, .. } = *self.expression;
        assert!(
            start + values.len() <= count
                && (row == 1 || start.is_multiple_of(row) && values.len().is_multiple_of(row))
        );
        for (index, piece) in values.chunks(tile).enumerate() {
            evaluate(self, start + index * tile, piece.len(), piece);
        }
    }

    #[inline(always)]
    fn argument(&mut self, register: Register, start: usize, given: &[f32], is_whole: bool) -> Argument {
        let own = self.registers.as_mut_ptr().wrapping_add(register.offset);
        let floats = match register.source {
            compile::Source::Own => own.cast_const(),
            compile::Source::Periodic(period) => own.wrapping_add(start % period),
            compile::Source::Input(read) if is_whole => self.inputs[read].as_ptr().cast::<f32>().wrapping_add(start),
            compile::Source::Given if is_whole => given.as_ptr(),
            compile::Source::Input(_) | compile::Source::Given => own,
        };
        Argument { floats, mask: if register.is_uniform { 0 } else { usize::MAX } }
    }

    #[inline(always)]
    fn execute<V: Vector>(&mut self, instructions: &[Instruction], start: usize, length: usize, given: &[f32]) {
        // Whole blocks of floats are read where they lie. A short last block would reach past its tensor.
        let (is_whole, blocks) = (length.is_multiple_of(BLOCK), length.div_ceil(BLOCK));
        let registers = self.registers.as_mut_ptr();
        for instruction in instructions {
            // SAFETY, for all below: the compiler has given each register room for a tile and a vector more, and no
            // instruction the register of one of its arguments. `bind` has checked the tensors' lengths, and the
            // caller owns these elements of the outputs.
            match instruction {
                Instruction::Number { bits, is_int, to } => unsafe {
                    functions::fill(*bits, *is_int, registers.add(*to));
                },
                Instruction::Load { to, .. } if is_whole && to.is_borrowed() => {}
                Instruction::Load { to: Register { source: compile::Source::Given, offset, .. }, .. } => unsafe {
                    transfer::load::<V>(
                        bytemuck::cast_slice(given),
                        Element::Float,
                        &Access::Dense,
                        0,
                        length,
                        registers.add(*offset),
                    );
                },
                Instruction::Load { read, element, access, to } => unsafe {
                    let length = if let compile::Source::Periodic(period) = to.source {
                        period + self.expression.tile
                    } else {
                        length
                    };
                    transfer::load::<V>(self.inputs[*read], *element, access, start, length, registers.add(to.offset));
                },
                Instruction::Apply { function, is_int, arguments, to } => unsafe {
                    let mut given_arguments = [Argument { floats: registers, mask: 0 }; 4];
                    for (slot, &register) in given_arguments.iter_mut().zip(arguments) {
                        *slot = self.argument(register, start, given, is_whole);
                    }
                    functions::apply::<V>(*function, *is_int, &given_arguments, registers.add(*to), blocks);
                },
                Instruction::Quantize { bounds, arguments, to, bytes, mask } => unsafe {
                    let arguments = arguments.map(|register| self.argument(register, start, given, is_whole));
                    let to = to.map(|offset| registers.add(offset));
                    // The end of the last block holds anything, so a NaN is looked for again.
                    if !quantize::quantize::<V>(*bounds, arguments, to, blocks)
                        && transfer::has_nan(std::slice::from_raw_parts(to[0], length))
                    {
                        self.met_nan.store(true, Ordering::Relaxed);
                    }
                    self.outputs[*bytes].pointer(start, length).copy_from_nonoverlapping(to[1].cast(), length);
                    if let Some(mask) = mask {
                        let bits = std::slice::from_raw_parts(to[2].cast(), 2 * blocks);
                        transfer::store_bits(bits, self.outputs[*mask], start, length);
                    }
                },
                Instruction::Spread { from, is_int, to } => unsafe {
                    functions::spread(registers.add(*from), *is_int, registers.add(*to), blocks);
                },
                Instruction::FoldRows { folding, from, to } => unsafe {
                    let from = std::slice::from_raw_parts(self.argument(*from, start, given, is_whole).floats, length);
                    folds::spread_rows::<V>(*folding == Folding::Max, from, self.expression.row, registers.add(*to));
                },
                Instruction::Store { write, element, is_level, from } => unsafe {
                    let from = self.argument(*from, start, given, is_whole).floats;
                    if *is_level && transfer::has_nan(std::slice::from_raw_parts(from, length)) {
                        self.met_nan.store(true, Ordering::Relaxed);
                    }
                    transfer::store::<V>(from, *element, self.outputs[*write], start, length);
                },
                Instruction::StoreRows { write, access, from } => unsafe {
                    let from = self.argument(*from, start, given, is_whole).floats;
                    for at in (0..length).step_by(self.expression.row) {
                        let bytes = (*from.add(at)).to_ne_bytes();
                        self.outputs[*write].get(4 * access.offset(start + at), 4).copy_from_slice(&bytes);
                    }
                },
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
    fn execute<V>(writer: &mut Writer, instructions: &[Instruction], start: usize, length: usize, given: &[f32]) {
        writer.execute::<V>(instructions, start, length, given);
    }
}

fn evaluate(writer: &mut Writer, start: usize, length: usize, given: &[f32]) {
    // Memory is idle while a tile is computed, so the next is asked for now. Tiles mostly come at even distances.
    let (expression, distance) =
        (writer.expression, start.wrapping_sub(std::mem::replace(&mut writer.previous, start)));
    let next = start + if distance < GRAIN { distance.max(length) } else { length };
    for &(read, element) in &expression.streams[0] {
        prefetch(writer.inputs[read].as_ptr().addr() + element.bytes(next), element.bytes(length));
    }
    for &(write, element) in &expression.streams[1] {
        prefetch(writer.outputs[write].pointer(0, 0).addr() + element.bytes(next), element.bytes(length));
    }
    execute(writer, &expression.each_tile, start, length, given);
}
