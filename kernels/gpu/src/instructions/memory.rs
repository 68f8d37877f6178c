//! Wide and asynchronous moves of words, and the shared memory that tiles lie in.

use cubecl::prelude::*;
use cubecl::server::Handle;

use super::Instructions;
use crate::gpu::{Gpu, THREADS, buffer};

/// The words at the end of a cube's memory through which the stand-in for a tensor core passes the
/// threads' fragments.
pub const EXCHANGE_WORDS: usize = 24 * THREADS;

/// Where a kernel gets its tiles' memory from.
///
/// wgpu allows a cube 32 KiB of shared memory, and CUDA's tiles need more. So the stand-in gives each
/// cube a part of a buffer.
#[derive(CubeType, CubeLaunch)]
pub struct Workspace {
    /// For the stand-in, that buffer.
    buffers: Sequence<Box<[u32]>>,
}

impl Gpu {
    /// Allocates what a [`Workspace`] needs beyond shared memory, for so many cubes and words.
    pub(crate) fn workspace(&self, cubes: usize, words: usize) -> Option<Handle> {
        (self.traits.instructions == Instructions::StandIn)
            .then(|| self.client.empty(4 * cubes * (words + EXCHANGE_WORDS)))
    }
}

impl WorkspaceLaunch {
    /// The argument for what [`Gpu::workspace`] has given.
    pub fn of(handle: &Option<Handle>) -> Self {
        Self::new(handle.iter().map(buffer).collect())
    }
}

#[cube]
impl Workspace {
    /// This cube's memory, which starts at a multiple of 16 bytes. A kernel claims it once.
    #[allow(
        unsafe_code,
        reason = "CubeCL cannot return a borrowed slice of either origin"
    )]
    pub fn claim(&mut self, #[comptime] words: usize) -> Box<[u32]> {
        if comptime!(self.buffers.len() == 1) {
            let length = comptime!(words + EXCHANGE_WORDS);
            let start = CUBE_POS * length;
            // SAFETY: a buffer lasts as long as the kernel.
            unsafe { self.buffers[0usize][start..start + length].as_boxed_unchecked() }
        } else {
            let shared = Shared::<[u32]>::new_aligned_slice(words, 16usize);
            // SAFETY: so does shared memory.
            unsafe { shared.as_boxed_unchecked() }
        }
    }
}

/// Waits for all threads of the cube, and makes their writes to its memory visible.
#[cube]
pub fn barrier(#[comptime] instructions: Instructions) {
    if comptime!(instructions == Instructions::StandIn) {
        sync_storage();
    }
    sync_cube();
}

/// Loads 1, 2 or 4 words at once. The bits of `at` below `count` are ignored, so that a position
/// which is not aligned gives wrong results on every device.
#[cube]
pub fn load_words(
    words: &[u32],
    at: usize,
    #[comptime] count: usize,
    #[comptime] instructions: Instructions,
) -> Sequence<u32> {
    let mut loaded = Sequence::<u32>::new();
    if comptime!(instructions == Instructions::Cuda && count > 1) {
        let size!(N) = count;
        let vector = words.as_vectorized().with_vector_size::<N>()[at / count];
        #[unroll]
        for word in 0..count {
            loaded.push(vector.extract(word));
        }
    } else {
        #[unroll]
        for word in 0..count {
            loaded.push(words[at / count * count + word]);
        }
    }
    loaded
}

/// Stores 1, 2 or 4 words at once, where [`load_words`] finds them.
#[cube]
pub fn store_words(
    words: &mut [u32],
    at: usize,
    values: &Sequence<u32>,
    #[comptime] instructions: Instructions,
) {
    let count = comptime!(values.len());
    if comptime!(instructions == Instructions::Cuda && count > 1) {
        let size!(N) = count;
        let mut vector = Vector::<u32, N>::empty();
        #[unroll]
        for word in 0..count {
            vector.insert(word, values[word]);
        }
        words.as_vectorized_mut().with_vector_size_mut::<N>()[at / count] = vector;
    } else {
        #[unroll]
        for word in 0..count {
            words[at / count * count + word] = values[word];
        }
    }
}

#[cfg(feature = "cuda")]
use cubecl_cpp::cuda::ptx::generic_to_shared;

#[cfg(not(feature = "cuda"))]
#[cube]
fn generic_to_shared<T: CubePrimitive>(_pointer: *const T) -> u32 {
    panic!("only CUDA has such addresses")
}

/// The address that PTX knows a word of shared memory by. It is summed in 32 bits, so that the
/// assembler can make constant offsets part of an instruction.
#[cube]
pub fn shared_address(memory: &[u32], at: usize) -> u32 {
    let first: *const u32 = &memory[0usize];
    generic_to_shared::<u32>(first) + 4 * at as u32
}

/// Starts to copy 1, 2 or 4 words from a buffer to the cube's memory, without holding registers. Words
/// that do not exist become 0. The stand-in copies at once.
#[cube]
pub fn start_copy(
    source: &[u32],
    from: usize,
    exists: bool,
    memory: &mut [u32],
    to: usize,
    #[comptime] count: usize,
    #[comptime] instructions: Instructions,
) {
    let from = select(exists, from, 0usize);
    if comptime!(instructions == Instructions::Cuda) {
        let address = shared_address(&*memory, to);
        let pointer: *const u32 = &source[from];
        // Only copies of 16 bytes can bypass the L1 cache.
        let cache = comptime!(if count == 4 { "cg" } else { "ca" });
        let bytes = comptime!(4 * count as u32);
        let given = select(exists, bytes, 0u32);
        gpu_asm!(
            "cp.async.{cache}.shared.global [{address}], [{pointer}], {bytes}, {given};",
            address = in(_) address, pointer = mem_in(_) pointer, bytes = const bytes,
            given = in(_) given, options(explicit_mem, writes_address_space shared)
        );
    } else {
        let loaded = load_words(source, from, count, instructions);
        let mut words = Sequence::<u32>::new();
        #[unroll]
        for word in 0..count {
            words.push(select(exists, loaded[word], 0u32));
        }
        store_words(memory, to, &words, instructions);
    }
}

/// Closes the group of the copies that have been started since the last one.
#[cube]
pub fn close_copies(#[comptime] instructions: Instructions) {
    if comptime!(instructions == Instructions::Cuda) {
        gpu_asm!("cp.async.commit_group;", options(explicit_mem));
    }
}

/// Waits until no more than the latest so many groups of this thread's copies are under way.
#[cube]
pub fn await_copies(#[comptime] pending: usize, #[comptime] instructions: Instructions) {
    if comptime!(instructions == Instructions::Cuda) {
        gpu_asm!("cp.async.wait_group {pending};", pending = const pending, options(explicit_mem));
    }
}
