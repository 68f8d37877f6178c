//! The memory that programs keep on a GPU from one run to the next, and when they give it up.
//!
//! A capture holds all the memory of its run, and shares none of it with another. So the programs
//! for other shapes keep theirs only while half of the device is free, and every program gives its
//! captures up before any allocation is reported to have failed.
//!
//! Everything here is called under [`exclusive`].

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use anyhow::Result;
use burn_cubecl::CubeGraph;
use cubecl::MemoryScope;
use parking_lot::Mutex;
use qat_plan::chain::Kind;

use super::adapters::Adapter;
use super::arena::Arena;
use super::engine::GpuEngine;
use super::exclusive;
use super::tensors::{Address, Allocation, allocation};
use crate::memory::is_out_of_memory;

/// The memory of a device that does not tell its own, as most adapters of wgpu do not.
const ASSUMED_MEMORY: u64 = 2 << 30;
/// The most runs that one program knows. The optimizer meets one for each plan of the training graph.
const MAX_KNOWN_RUNS: usize = crate::plans::MAX_PLANS;

/// The shelves of all programs.
static SHELVES: Mutex<Vec<Weak<Mutex<Kept>>>> = Mutex::new(Vec::new());
/// The limit from [`limit_kept_memory`].
static LIMIT: AtomicU64 = AtomicU64::new(u64::MAX);
/// Whether any program may be keeping more than its next run needs.
static HAS_SPARES: AtomicBool = AtomicBool::new(false);
/// Whether runs are inside [`keeping_nothing`].
static KEEPS_NOTHING: AtomicBool = AtomicBool::new(false);

/// What one program keeps between its runs.
#[derive(Default)]
pub struct Kept {
    /// The memory of the outputs.
    pub outputs: Option<Outputs>,
    /// The buffer of each input that has come from the host, scalars aside, by its position.
    pub staging: HashMap<usize, Arena>,
    /// The positions of the inputs that are scalars from the host, and the memory that they share.
    pub scalars: Option<(Vec<usize>, Arena)>,
    /// The runs that have written to those outputs. The most recent comes last.
    pub runs: Vec<KnownRun>,
    allowance: Allowance,
}

/// The arena of a program's outputs. When it goes, so do the captures that read it, which could not
/// be replayed again but would hold its memory.
pub struct Outputs(pub Arena);

/// A run that may come again.
pub struct KnownRun {
    /// Where its inputs lay.
    pub addresses: Vec<Address>,
    /// Its capture, once it has come again.
    pub recording: Option<Recording>,
}

/// A captured run.
pub struct Recording {
    /// The launches, which guard all the memory that they touch.
    pub graph: CubeGraph,
    /// The number of kernels that it launches.
    pub launches: u64,
}

/// Whether a program may keep *spares*: memory for other runs than the one at hand.
#[derive(Clone, Copy, Default, PartialEq)]
enum Allowance {
    /// The program has grown since the device's memory was last looked at.
    #[default]
    Open,
    Granted,
    /// This is final, as programs that took turns at the memory would capture more than they replay.
    Refused,
}

/// The place of a program's [`Kept`] between its runs, where other programs can make it shrink.
pub struct Shelf(Arc<Mutex<Kept>>);

impl Shelf {
    /// An empty shelf.
    pub fn new() -> Self {
        let kept = Arc::default();
        let mut shelves = SHELVES.lock();
        shelves.retain(|shelf| shelf.strong_count() > 0);
        shelves.push(Arc::downgrade(&kept));
        Self(kept)
    }

    /// Every shelf that is in use.
    fn all() -> Vec<Self> {
        let shelves = SHELVES.lock();
        shelves.iter().filter_map(Weak::upgrade).map(Self).collect()
    }

    /// Does `work` on the contents. They are off the shelf meanwhile, so `work` may go through all
    /// shelves.
    pub fn with<T>(&self, work: impl FnOnce(&mut Kept) -> T) -> T {
        let mut kept = std::mem::take(&mut *self.0.lock());
        let result = work(&mut kept);
        *self.0.lock() = kept;
        result
    }
}

impl Kept {
    /// Notes that the program holds more memory than before.
    pub fn note_growth(&mut self) {
        if self.allowance == Allowance::Granted {
            self.allowance = Allowance::Open;
        }
    }

    /// Whether the device has room for this program to keep spares.
    pub fn may_keep_spares(&mut self, engine: &GpuEngine) -> bool {
        if self.allowance == Allowance::Open {
            self.allowance = if is_within_limit(engine) {
                HAS_SPARES.store(true, Ordering::Relaxed);
                Allowance::Granted
            } else {
                Allowance::Refused
            };
        }
        self.allowance == Allowance::Granted
    }

    /// Takes out the known run whose inputs lay at these addresses. If there is none, it drops the
    /// runs that should not hold memory beside a new one.
    pub fn take_run(&mut self, engine: &GpuEngine, addresses: &[Address]) -> Option<KnownRun> {
        if let Some(at) = self.runs.iter().position(|run| run.addresses == addresses) {
            return Some(self.runs.remove(at));
        }
        if self.runs.is_empty() {
            return None;
        }
        // Only the outputs of other programs come back to a place that they have left.
        let lasting = lasting_allocations();
        self.runs.retain(|run| {
            let mut pairs = run.addresses.iter().zip(addresses);
            pairs.all(|(old, new)| old == new || lasting.contains(&old.allocation))
        });
        if self.runs.len() == MAX_KNOWN_RUNS {
            self.runs.remove(0);
        }
        if !self.runs.is_empty() && !self.may_keep_spares(engine) {
            self.runs.clear();
        }
        None
    }

    /// Drops the captures, for good if they are spares. Returns whether there were any.
    pub fn give_up_captures(&mut self) -> bool {
        let had_any = self.runs.drain(..).any(|run| run.recording.is_some());
        if had_any || self.allowance == Allowance::Granted {
            self.allowance = Allowance::Refused;
        }
        had_any
    }

    /// Frees all that it holds.
    pub fn clear(&mut self) {
        self.runs.clear();
        self.outputs = None;
        self.staging.clear();
        self.scalars = None;
    }
}

impl Outputs {
    fn allocations(&self) -> Vec<Allocation> {
        self.chunks().iter().map(allocation).collect()
    }
}

impl Deref for Outputs {
    type Target = Arena;

    fn deref(&self) -> &Arena {
        &self.0
    }
}

impl Drop for Outputs {
    fn drop(&mut self) {
        let own = self.allocations();
        let is_own = |address: &Address| own.contains(&address.allocation);
        for shelf in Shelf::all() {
            shelf.with(|kept| kept.runs.retain(|run| !run.addresses.iter().any(is_own)));
        }
    }
}

/// The allocations that hold the outputs of the programs that are not running.
fn lasting_allocations() -> Vec<Allocation> {
    let of_shelf =
        |shelf: &Shelf| shelf.with(|kept| kept.outputs.as_ref().map(Outputs::allocations));
    Shelf::all().iter().filter_map(of_shelf).flatten().collect()
}

/// The bytes that this process has taken from a device.
fn reserved_bytes(engine: &GpuEngine) -> u64 {
    let report = engine.gpu.client().memory_report(MemoryScope::Device);
    report.usage().bytes_reserved
}

/// Returns the memory that nothing uses to the driver.
fn clean_up(engine: &GpuEngine) {
    // This is refused only during a capture, and the memory then counts as taken.
    _ = engine.gpu.client().memory_cleanup();
}

/// Whether at most half of the device's memory is in use.
fn is_within_limit(engine: &GpuEngine) -> bool {
    let memory = engine.gpu.client().properties().memory.max_memory();
    let limit = (memory.unwrap_or(ASSUMED_MEMORY) / 2).min(LIMIT.load(Ordering::Relaxed));
    if reserved_bytes(engine) > limit {
        clean_up(engine);
    }
    reserved_bytes(engine) <= limit
}

/// Makes the programs that are not running free what they can. Returns whether any had something.
pub fn give_up_all(engine: &GpuEngine) -> bool {
    let mut has_freed = false;
    for shelf in Shelf::all() {
        shelf.with(|kept| {
            has_freed |= kept.give_up_captures();
            // Outputs that somebody holds would stay anyway, and the program would need a second set.
            if kept.outputs.as_ref().is_some_and(|arena| !arena.is_lent()) {
                kept.clear();
                has_freed = true;
            }
        });
    }
    HAS_SPARES.store(false, Ordering::Relaxed);
    clean_up(engine);
    has_freed
}

/// Allocates an arena, at the cost of what other programs keep if need be.
pub fn allocate(engine: &GpuEngine, tensors: Vec<(Kind, Vec<usize>)>) -> Result<Arena> {
    match Arena::new(engine, tensors.clone()) {
        Err(error) if is_out_of_memory(&error) && give_up_all(engine) => {
            Arena::new(engine, tensors)
        }
        arena => arena,
    }
}

/// Sees to it that spares are not in the way of buffers with so many 32-bit words. It is for work
/// that cannot be tried twice.
pub fn make_room(engine: &GpuEngine, words: &[usize]) {
    if !HAS_SPARES.load(Ordering::Relaxed) {
        return;
    }
    let client = engine.gpu.client();
    let trial: Vec<_> = words
        .iter()
        .map(|&words| client.empty(words.max(1).saturating_mul(4)))
        .collect();
    if client.check(&trial).is_err() {
        drop(trial);
        give_up_all(engine);
    }
}

/// Does `work`, whose runs keep no memory and capture nothing.
pub fn keeping_nothing(work: impl FnOnce()) {
    let before = KEEPS_NOTHING.swap(true, Ordering::Relaxed);
    work();
    KEEPS_NOTHING.store(before, Ordering::Relaxed);
}

/// Whether this is inside [`keeping_nothing`].
pub fn keeps_nothing() -> bool {
    KEEPS_NOTHING.load(Ordering::Relaxed)
}

/// Lowers the memory in use up to which programs keep spares, so that a test can reach it.
pub fn limit_kept_memory(bytes: Option<u64>) {
    LIMIT.store(bytes.unwrap_or(u64::MAX), Ordering::Relaxed);
}

impl Adapter {
    /// The bytes of this GPU's memory that tensors and captures hold.
    pub fn held_bytes(&self) -> Result<u64> {
        exclusive(|| {
            let engine = self.engine(None)?;
            clean_up(&engine);
            Ok(reserved_bytes(&engine))
        })
    }
}
