//! Places the values that only sliced steps touch in one buffer, so that those which never live together share bytes.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::collections::binary_heap::{BinaryHeap, PeekMut};

use super::{Memory, SPARSE_STEP};
use crate::{Plan, Slot};

/// A cache line.
const ALIGNMENT: usize = 64;
/// Packing values tightly takes quadratic time, so it is done for so many of the largest.
const MOST_PACKED: usize = 2048;

#[derive(Clone, Copy)]
struct Life {
    slot: Slot,
    bytes: usize,
    first_step: usize,
    last_step: usize,
}

pub fn place(plan: &Plan, memory: &mut Memory) {
    let count = plan.values.len();
    let (mut first, mut last, mut is_private) = (vec![None; count], vec![None; count], vec![true; count]);
    for (index, step) in plan.steps.iter().enumerate() {
        step.results
            .iter()
            .for_each(|&slot| (first[slot], is_private[slot]) = (Some(index), !step.node.is(SPARSE_STEP)));
        for storage in step.reads().chain(step.results.iter().copied()).map(|slot| memory.views[slot].storage) {
            last[storage] = Some(index);
            is_private[storage] &= memory.is_sliced[index];
        }
    }
    plan.outputs.iter().for_each(|&slot| last[memory.views[slot].storage] = None);
    memory.dying = vec![Vec::new(); plan.steps.len()];
    last.iter().enumerate().for_each(|(slot, step)| step.iter().for_each(|&step| memory.dying[step].push(slot)));

    let life = |slot: usize| {
        let bytes = memory.views[slot].bytes().next_multiple_of(ALIGNMENT);
        Some(Life { slot, bytes, first_step: first[slot].filter(|_| is_private[slot])?, last_step: last[slot]? })
    };
    let mut lives: Vec<_> = (0..count).filter_map(life).collect();
    lives.sort_by_key(|life| Reverse(life.bytes));
    let others = lives.split_off(lives.len().min(MOST_PACKED));
    memory.offsets = vec![None; count];
    pack(&lives, memory);
    shelve(others, memory);
}

/// Gives each the lowest gap that stays free for its life.
fn pack(lives: &[Life], memory: &mut Memory) {
    // In the order of their offsets.
    let mut placed: Vec<(usize, Life)> = Vec::new();
    for life in lives {
        let in_the_way =
            placed.iter().filter(|(_, other)| other.first_step <= life.last_step && life.first_step <= other.last_step);
        let offset = in_the_way
            .fold(0, |at, (start, other)| if *start < at + life.bytes { at.max(start + other.bytes) } else { at });
        placed.insert(placed.partition_point(|(start, _)| *start < offset), (offset, *life));
        memory.offsets[life.slot] = Some(offset);
        memory.arena_bytes = memory.arena_bytes.max(offset + life.bytes);
    }
}

/// Gives each the place of a dead value of its size, or else a new one at the end.
fn shelve(mut lives: Vec<Life>, memory: &mut Memory) {
    lives.sort_by_key(|life| life.first_step);
    let mut shelves: HashMap<usize, BinaryHeap<(Reverse<usize>, usize)>> = HashMap::new();
    for Life { slot, bytes, first_step, last_step } in lives {
        let shelf = shelves.entry(bytes).or_default();
        let free = shelf.peek_mut().filter(|soonest| soonest.0.0 < first_step).map(PeekMut::pop);
        let offset = free.map_or(memory.arena_bytes, |(_, offset)| offset);
        shelf.push((Reverse(last_step), offset));
        memory.offsets[slot] = Some(offset);
        memory.arena_bytes = memory.arena_bytes.max(offset + bytes);
    }
}
