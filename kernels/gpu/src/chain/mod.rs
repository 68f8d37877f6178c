//! A chain of elementwise operators as one kernel, which is compiled for that chain. FakeQuant and
//! its gradient are links like any other, so whatever comes before or after them costs no pass of
//! its own.

mod access;
mod fake_quant;
mod fold;
mod functions;
mod program;

use cubecl::prelude::*;
use cubecl::server::Handle;
use qat_expr::chain::{Chain, PACKED_GROUP};

use crate::gpu::{Gpu, THREADS, View, buffer, launch};
use crate::status::CheckId;
pub use access::{load_at, store};
pub use functions::{apply_pair, widen};
use program::{ChainCode, Tensors, TensorsLaunch};

/// The number of elements that a thread takes at a time. It loads them all before it needs any,
/// which keeps the memory bus full.
const PER_THREAD: usize = PACKED_GROUP / THREADS;

impl Gpu {
    /// Launches a chain.
    /// `inputs` and `outputs` follow the chain's reads and writes. `check` is for an integer
    /// function that fails.
    pub fn chain(&self, chain: &Chain, inputs: &[View], outputs: &[&Handle], check: CheckId) {
        let count: usize = chain.shape.iter().product();
        let layouts: Vec<_> = chain
            .reads
            .iter()
            .zip(inputs)
            .map(|(read, view)| access::InputLayout::of(chain, read, view))
            .collect();
        let program = ChainCode::new(chain, &layouts, self.traits.divides_exactly);
        let tensors = || {
            TensorsLaunch::new(
                layouts
                    .iter()
                    .zip(inputs)
                    .map(|(layout, view)| layout.argument(view.handle))
                    .collect(),
                chain
                    .numbers
                    .iter()
                    .flat_map(|&bits| [bits as u32, (bits >> 32) as u32])
                    .collect(),
                outputs.iter().map(|handle| buffer(handle)).collect(),
                buffer(&self.status),
                check,
            )
        };
        match chain.fold() {
            Some(fold) => self.fold(fold, tensors, &program),
            None => launch!(
                self,
                elementwise,
                count.div_ceil(PACKED_GROUP),
                tensors(),
                count,
                program.clone()
            ),
        }
    }
}

/// The kernel for a chain with no fold. Each cube takes one [`PACKED_GROUP`] of elements.
#[cube(launch, create_dummy_kernel)]
fn elementwise(tensors: &mut Tensors, count: usize, #[comptime] program: ChainCode) {
    let mut elements = Sequence::<usize>::new();
    let mut exist = Sequence::<bool>::new();
    #[unroll]
    for turn in 0..PER_THREAD {
        let element = CUBE_POS * PACKED_GROUP + turn * THREADS + UNIT_POS as usize;
        elements.push(element);
        exist.push(element < count);
    }
    let values = program::run(tensors, &elements, &exist, comptime!(program.clone()));

    #[unroll]
    for write in 0..comptime!(program.writes.len()) {
        if comptime!(program.is_packed(write)) {
            let mut bits = 0u32;
            #[unroll]
            for turn in 0..PER_THREAD {
                let is_set = values[comptime!(program.position(turn, write))].float != 0.0;
                bits |= u32::cast_from(is_set) << turn as u32;
            }
            access::store_packed(
                tensors.outputs.index_mut(write),
                bits,
                CUBE_POS * PACKED_GROUP < count,
            );
        }
    }
}
