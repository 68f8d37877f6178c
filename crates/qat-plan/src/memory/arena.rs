//! Places the values that only sliced steps touch in one buffer, so that those which never live
//! together share bytes.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use qat_expr::chain::Slot;

use super::{Memory, SPARSE_STEP};
use crate::plan::Plan;

/// Each value starts on a cache line.
const ALIGNMENT: usize = 64;
/// How many of the largest values are packed tightly, which takes quadratic time.
const MAX_PACKED: usize = 2048;

/// A value in the arena, with the steps from its first use to its last.
#[derive(Clone, Copy)]
struct Life {
    slot: Slot,
    bytes: usize,
    first_step: usize,
    last_step: usize,
}

/// Fills in when each storage dies, which values lie in the arena and where, and the arena's size.
pub fn place(plan: &Plan, memory: &mut Memory) {
    let count = plan.values.len();
    let mut first_steps = vec![None; count];
    let mut last_steps = vec![None; count];
    let mut may_be_in_arena = vec![true; count];
    for (index, step) in plan.steps.iter().enumerate() {
        for &slot in &step.results {
            first_steps[slot] = Some(index);
            may_be_in_arena[slot] = !step.node.is(SPARSE_STEP);
        }
        for storage in step.touched().map(|slot| memory.views[slot].storage) {
            last_steps[storage] = Some(index);
            may_be_in_arena[storage] &= memory.is_sliced[index];
        }
    }
    // Outputs never die.
    for &slot in &plan.outputs {
        last_steps[memory.views[slot].storage] = None;
    }

    memory.dying = vec![Vec::new(); plan.steps.len()];
    let mut lives = Vec::new();
    for slot in 0..count {
        let Some(last_step) = last_steps[slot] else {
            continue;
        };
        memory.dying[last_step].push(slot);
        if may_be_in_arena[slot]
            && let Some(first_step) = first_steps[slot]
        {
            let bytes = memory.views[slot].bytes().next_multiple_of(ALIGNMENT);
            lives.push(Life {
                slot,
                bytes,
                first_step,
                last_step,
            });
        }
    }
    lives.sort_by_key(|life| Reverse(life.bytes));
    let others = lives.split_off(lives.len().min(MAX_PACKED));
    memory.offsets = vec![None; count];
    pack(&lives, memory);
    shelve(others, memory);
}

/// Gives each value the lowest gap that stays free for its life.
fn pack(lives: &[Life], memory: &mut Memory) {
    // The values so far with their offsets, in the order of those.
    let mut placed: Vec<(usize, Life)> = Vec::new();
    for life in lives {
        let in_the_way = placed.iter().filter(|(_, other)| {
            other.first_step <= life.last_step && life.first_step <= other.last_step
        });
        let mut offset = 0;
        for (start, other) in in_the_way {
            if *start < offset + life.bytes {
                offset = offset.max(start + other.bytes);
            }
        }
        placed.insert(
            placed.partition_point(|(start, _)| *start < offset),
            (offset, *life),
        );
        memory.offsets[life.slot] = Some(offset);
        memory.arena_bytes = memory.arena_bytes.max(offset + life.bytes);
    }
}

/// Gives each value the place of a dead value of its size, or else a new one at the end.
fn shelve(mut lives: Vec<Life>, memory: &mut Memory) {
    lives.sort_by_key(|life| life.first_step);
    // For each size, the places so far as their last step and their offset. The one that is free
    // soonest is on top.
    let mut shelves: HashMap<usize, BinaryHeap<(Reverse<usize>, usize)>> = HashMap::new();
    for Life {
        slot,
        bytes,
        first_step,
        last_step,
    } in lives
    {
        let shelf = shelves.entry(bytes).or_default();
        let offset = match shelf.peek() {
            Some(&(Reverse(busy_until), offset)) if busy_until < first_step => {
                shelf.pop();
                offset
            }
            _ => memory.arena_bytes,
        };
        shelf.push((Reverse(last_step), offset));
        memory.offsets[slot] = Some(offset);
        memory.arena_bytes = memory.arena_bytes.max(offset + bytes);
    }
}
