//! The queue that kernels are launched on, and the limits of a launch.

use cubecl::prelude::*;
use cubecl::server::{Handle, ServerError};
use cubecl::zspace::Tiling;

use crate::guard::Guard;
use crate::instructions::Instructions;
use crate::status::{NEEDS_FLOATS, STATUS_WORDS, Status};
use crate::work::Work;

/// The number of threads in every cube. Any wgpu adapter allows this many.
pub const THREADS: usize = 256;
/// The most 32-bit words in one buffer.
/// Kernels index with 32 bits, and their fast division needs the top one free.
pub const MAX_WORDS: usize = (1 << 31) - (1 << 16);
/// The size of the buffer in which the cubes of a fold hand partial results to each other.
pub const SCRATCH_WORDS: usize = 1 << 18;
/// The most loop iterations that a launch should ask of one thread. Mesa's software driver silently
/// ends a thread's loops after 65,535 in all, so this stays well below.
pub const MAX_ITERATIONS: usize = 1 << 13;
/// The shared memory that the smallest tiles need.
pub const MIN_SHARED_BYTES: usize = 32 << 10;
/// The most cubes along one axis of a launch's grid.
const MAX_CUBES_IN_A_ROW: usize = 65535;

/// The properties of a device that decide between the variants of a kernel.
#[derive(Clone, Copy, Debug)]
pub struct Traits {
    /// The instructions that it has. Only CUDA's divide floats with correct rounding.
    pub instructions: Instructions,
    /// Whether it has tensor cores for bytes, bfloat16 and TF32, and asynchronous copies.
    pub has_tensor_cores: bool,
    /// The most shared memory that a cube may have. It is at least [`MIN_SHARED_BYTES`].
    pub shared_bytes: usize,
    /// Whether kernels check every access against the length of its memory.
    pub is_checked: bool,
    /// About how many threads keep the device busy.
    pub threads: usize,
}

/// A device's queue, and the buffers that all its kernels share.
pub struct Gpu {
    pub(crate) client: Client,
    pub(crate) traits: Traits,
    /// The first fault and the log of losses, as [`Status`] reads them.
    pub(crate) status: Handle,
    /// The partial results of a fold. It is all zeros between launches.
    pub(crate) scratch: Handle,
    /// What takes the launches in place of the device, if anything does.
    #[cfg(feature = "cuda")]
    pub(crate) offline: Option<std::sync::Arc<crate::offline::Collector>>,
}

impl Gpu {
    /// Allocates the shared buffers on the device of `client`.
    pub fn new(client: Client, traits: Traits) -> Self {
        let status = client.empty(4 * STATUS_WORDS);
        let scratch = client.empty(4 * SCRATCH_WORDS);
        let gpu = Self {
            client,
            traits,
            status,
            scratch,
            #[cfg(feature = "cuda")]
            offline: None,
        };
        gpu.reset();
        gpu
    }

    /// A queue that allocates with `client`, but hands every launch to `collector`. `traits` choose
    /// the kernels.
    #[cfg(feature = "cuda")]
    pub fn collecting(
        client: Client,
        traits: Traits,
        collector: &std::sync::Arc<crate::offline::Collector>,
    ) -> Self {
        Self {
            offline: Some(collector.clone()),
            ..Self::new(client, traits)
        }
    }

    /// The same queue, whose faults this one does not see.
    pub fn with_own_status(&self) -> Self {
        Self {
            #[cfg(feature = "cuda")]
            offline: self.offline.clone(),
            ..Self::new(self.client.clone(), self.traits)
        }
    }

    /// CubeCL's handle on the device, which allocates, reads and writes buffers.
    pub fn client(&self) -> &Client {
        &self.client
    }

    /// The properties that kernels are chosen by.
    pub fn traits(&self) -> Traits {
        self.traits
    }

    /// Waits for the device, and reads its first fault and its log.
    pub fn read_status(&self) -> Result<Status, ServerError> {
        Ok(Status::from_bytes(
            &self.client.read_one(self.status.clone())?,
        ))
    }

    /// Makes these buffers, and the shared ones, readable again after a failed capture. That has
    /// run nothing, but CubeCL refuses to read what it would have written, until a launch passes
    /// for a write.
    pub fn vouch_for(&self, handles: &[Handle]) {
        for handle in handles.iter().chain([&self.status, &self.scratch]) {
            launch!(self, leave_as_it_is, 1, buffer(handle), 0);
        }
    }

    /// Forgets that a run has asked for floats, but keeps any fault and the log.
    pub fn forget_need_for_floats(&self) {
        launch!(self, clear_word, 1, buffer(&self.status), NEEDS_FLOATS);
    }

    /// Allocates a buffer that one launch writes and the next reads.
    pub fn temporary(&self, bytes: usize) -> Handle {
        self.count(|| Work::of_bytes(2 * bytes));
        self.client.empty(bytes)
    }

    /// Adds to the work that an offline collector counts. A real device does not ask for it.
    #[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
    pub fn count(&self, work: impl FnOnce() -> Work) {
        #[cfg(feature = "cuda")]
        if let Some(offline) = &self.offline {
            offline.count(work());
        }
    }

    /// Forgets any fault and the log, and makes the shared buffers usable again after a failed
    /// launch.
    pub fn reset(&self) {
        for handle in [&self.status, &self.scratch] {
            self.client.write(
                handle,
                cubecl::bytes::Bytes::from_bytes_vec(vec![0; handle.size_in_used() as usize]),
            );
        }
    }
}

/// A kernel that seems to write to a buffer. `never` is always 0, which the compiler cannot know.
#[cube(launch, create_dummy_kernel)]
fn leave_as_it_is(words: &mut [u32], never: u32, guard: &mut Guard) {
    if never != 0 {
        words[0] = never;
    }
    guard.check_accesses();
}

/// A kernel that sets one word to 0.
#[cube(launch, create_dummy_kernel)]
fn clear_word(words: &mut [u32], at: usize, guard: &mut Guard) {
    if UNIT_POS == 0 {
        words[at] = 0;
    }
    guard.check_accesses();
}

/// A buffer as a kernel's argument. On CUDA nothing checks accesses against its length, so each
/// kernel keeps within its buffers itself.
pub fn buffer(handle: &Handle) -> BufferArg {
    let shape = [handle.size_in_used() as usize / 4].into();
    TensorBinding {
        handle: handle.clone().binding(),
        strides: [1].into(),
        shape,
        tiling: Tiling::UNTILED,
    }
    .into_buffer_arg()
}

/// A grid for so many cubes. It may hold a few more, so each kernel checks its position.
pub fn grid(cubes: usize) -> CubeCount {
    let rows = cubes.div_ceil(MAX_CUBES_IN_A_ROW).max(1);
    CubeCount::Static(cubes.div_ceil(rows) as u32, rows as u32, 1)
}

/// Launches a kernel on so many cubes of [`THREADS`], with its [`Guard`] as a last argument.
///
/// An offline collector evaluates the arguments once for each architecture, so callers pass
/// expressions that make them anew, often by calling a closure.
macro_rules! launch {
    ($gpu:expr, $kernel:ident, $cubes:expr, $($argument:expr),* $(,)?) => {{
        let count = $crate::gpu::grid($cubes);
        let dim = CubeDim::new_1d($crate::gpu::THREADS as u32);
        let guard = || $gpu.guard(concat!(module_path!(), "::", stringify!($kernel)));
        match () {
            #[cfg(feature = "cuda")]
            () if let Some(offline) = &$gpu.offline => offline.add(&$gpu.client, |device, target| {
                Box::new($kernel::create_dummy_kernel(
                    device, target, count.clone(), dim, $($argument,)* guard()
                ))
            }),
            () => $kernel::launch(&$gpu.client, count, dim, $($argument,)* guard()),
        }
    }};
}
pub(crate) use launch;
