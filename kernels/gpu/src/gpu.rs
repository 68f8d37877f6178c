//! The queue that kernels are launched on, and the limits of a launch.

use cubecl::prelude::*;
use cubecl::server::{Handle, ServerError};
use cubecl::zspace::Tiling;

use crate::status::{STATUS_WORDS, Status};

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
/// The most cubes along one axis of a launch's grid.
const MAX_CUBES_IN_A_ROW: usize = 65535;

/// The properties of a device that decide between the variants of a kernel.
#[derive(Clone, Copy, Debug)]
pub struct Traits {
    /// Whether float division is correctly rounded.
    /// Vulkan, Metal and DirectX allow a quotient to be off by a few bits.
    pub divides_exactly: bool,
    /// Whether it has tensor cores for both TF32 and bfloat16.
    pub has_tensor_cores: bool,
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
fn leave_as_it_is(words: &mut [u32], never: u32) {
    if never != 0 {
        words[0] = never;
    }
}

/// A tensor whose elements need not be adjacent.
#[derive(Clone, Copy)]
pub struct View<'a> {
    /// The buffer, from the tensor's first element on.
    pub handle: &'a Handle,
    /// The size of each axis.
    pub shape: &'a [usize],
    /// The distance between the positions of each axis, in elements.
    pub strides: &'a [usize],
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

/// Launches a kernel on so many cubes of [`THREADS`].
///
/// An offline collector evaluates the arguments once for each architecture, so callers pass
/// expressions that make them anew, often by calling a closure.
macro_rules! launch {
    ($gpu:expr, $kernel:ident $(::<$element:ty>)?, $cubes:expr, $($argument:expr),* $(,)?) => {{
        let count = $crate::gpu::grid($cubes);
        let dim = CubeDim::new_1d($crate::gpu::THREADS as u32);
        match () {
            #[cfg(feature = "cuda")]
            () if let Some(offline) = &$gpu.offline => offline.add(&$gpu.client, |device, target| {
                Box::new($kernel::create_dummy_kernel$(::<$element>)?(
                    device, target, count.clone(), dim, $($argument),*
                ))
            }),
            () => $kernel::launch$(::<$element>)?(&$gpu.client, count, dim, $($argument),*),
        }
    }};
}
pub(crate) use launch;
