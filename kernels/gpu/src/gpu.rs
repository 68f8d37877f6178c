//! Where kernels are launched.

use cubecl::prelude::*;
use cubecl::server::Handle;
use cubecl::zspace::Tiling;

use crate::status::STATUS_WORDS;

/// Of every cube. Any wgpu adapter allows this many.
pub const THREADS: usize = 256;
/// Kernels index with 32 bits, and their fast division needs the top one free.
pub const MOST_WORDS: usize = (1 << 31) - (1 << 16);
/// For the partial results that the cubes of a fold hand to each other.
pub const SCRATCH_WORDS: usize = 1 << 18;
/// Mesa's software driver silently ends a thread's loops after 65,535 turns in all. Launches stay well below.
pub const MOST_TURNS: usize = 1 << 13;
const MOST_CUBES_IN_A_ROW: usize = 65535;

/// What decides between the variants of a kernel.
#[derive(Clone, Copy, Debug)]
pub struct Traits {
    /// Vulkan, Metal and DirectX allow a quotient to be off by a few bits.
    pub divides_exactly: bool,
    pub has_tensor_cores: bool,
    /// About how many keep the device busy.
    pub threads: usize,
}

/// A device's queue, and the buffers that all its kernels share.
pub struct Gpu {
    pub(crate) client: Client,
    pub(crate) traits: Traits,
    pub(crate) status: Handle,
    /// All zeros between launches.
    pub(crate) scratch: Handle,
    #[cfg(feature = "cuda")]
    pub(crate) offline: Option<std::sync::Arc<crate::offline::Collector>>,
}

impl Gpu {
    pub fn new(client: Client, traits: Traits) -> Self {
        let (status, scratch) = (client.empty(4 * STATUS_WORDS), client.empty(4 * SCRATCH_WORDS));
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

    /// The same queue, whose faults this one does not see.
    pub fn with_own_status(&self) -> Self {
        Self {
            #[cfg(feature = "cuda")]
            offline: self.offline.clone(),
            ..Self::new(self.client.clone(), self.traits)
        }
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    pub fn traits(&self) -> Traits {
        self.traits
    }

    /// A failed capture has run nothing, but CubeCL refuses to read what it would have written. This makes those
    /// buffers, and the shared ones, readable again by passing for a write.
    pub fn vouch_for(&self, handles: &[Handle]) {
        for handle in handles.iter().chain([&self.status, &self.scratch]) {
            launch!(self, leave_as_it_is, 1, buffer(handle), 0);
        }
    }

    /// Forgets any fault and the log, and makes the shared buffers usable again after a failed launch.
    pub fn reset(&self) {
        for handle in [&self.status, &self.scratch] {
            self.client.write(handle, cubecl::bytes::Bytes::from_bytes_vec(vec![0; handle.size_in_used() as usize]));
        }
    }
}

#[cube(launch, create_dummy_kernel)]
fn leave_as_it_is(words: &mut [u32], never: u32) {
    if never != 0 {
        words[0] = never;
    }
}

/// A tensor whose elements need not be adjacent.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub handle: &'a Handle,
    pub shape: &'a [usize],
    /// In elements.
    pub strides: &'a [usize],
}

/// On CUDA nothing checks a kernel's accesses against this length, so each kernel keeps within its buffers itself.
pub fn buffer(handle: &Handle) -> BufferArg {
    let shape = [handle.size_in_used() as usize / 4].into();
    TensorBinding { handle: handle.clone().binding(), strides: [1].into(), shape, tiling: Tiling::UNTILED }
        .into_buffer_arg()
}

/// May hold a few cubes more than asked for.
pub fn grid(cubes: usize) -> CubeCount {
    let rows = cubes.div_ceil(MOST_CUBES_IN_A_ROW).max(1);
    CubeCount::Static(cubes.div_ceil(rows) as u32, rows as u32, 1)
}

/// Launches a kernel on so many cubes of [`THREADS`].
macro_rules! launch {
    ($gpu:expr, $kernel:ident $(::<$element:ty>)?, $cubes:expr, $($argument:expr),* $(,)?) => {{
        let (count, dim) = ($crate::gpu::grid($cubes), CubeDim::new_1d($crate::gpu::THREADS as u32));
        match () {
            #[cfg(feature = "cuda")]
            () if let Some(offline) = &$gpu.offline => offline.add(&$gpu.client, |device, target| {
                Box::new($kernel::create_dummy_kernel$(::<$element>)?(device, target, count.clone(), dim, $($argument),*))
            }),
            () => $kernel::launch$(::<$element>)?(&$gpu.client, count, dim, $($argument),*),
        }
    }};
}
pub(crate) use launch;
