//! The checked mode, in which every access to a buffer or to shared memory is compared with its
//! length.
//!
//! wgpu moves an index that is too large back inside, and CUDA lets it into the next buffer of the
//! same allocation, so neither shows an overrun by itself.

use std::sync::{Mutex, PoisonError};

use cubecl::intrinsic;
use cubecl::ir::dialect::memory::IndexOp;
use cubecl::ir::dialect::vector::CompositeExtractOp;
use cubecl::ir::pliron::graph::walkers::uninterruptible::immutable::walk_op;
use cubecl::ir::prelude::{
    Context, IRNode, Op, OperationPtrExt, Typed, WALKCONFIG_PREORDER_FORWARD,
};
use cubecl::ir::types::PointerType;
use cubecl::ir::{AddressSpace, OpInserter, SliceMetadata};
use cubecl::prelude::*;

use crate::gpu::{Gpu, buffer};
use crate::status::OVERRUN;

/// The kernels that have been launched with checks. The status names one by its position, plus 1.
static KERNELS: Mutex<Vec<&'static str>> = Mutex::new(Vec::new());

/// The last argument of every kernel, whose last statement is [`Guard::check_accesses`].
#[derive(CubeType, CubeLaunch)]
pub struct Guard {
    /// In the checked mode, one alarm.
    alarms: Sequence<Alarm>,
}

/// Where a kernel reports an overrun, and under which number.
#[derive(CubeType, CubeLaunch)]
pub struct Alarm {
    status: Box<[Atomic<u32>]>,
    kernel: u32,
}

impl Gpu {
    /// The guard for a launch of the kernel with this name.
    pub(crate) fn guard(&self, name: &'static str) -> GuardLaunch {
        let alarm = || {
            let mut kernels = KERNELS.lock().unwrap_or_else(PoisonError::into_inner);
            let position = kernels.iter().position(|known| *known == name);
            let position = position.unwrap_or_else(|| {
                kernels.push(name);
                kernels.len() - 1
            });
            AlarmLaunch::new(buffer(&self.status), position as u32 + 1)
        };
        GuardLaunch::new(self.traits.is_checked.then(alarm).into_iter().collect())
    }
}

/// The name of the kernel that the status holds this number for.
pub fn kernel_name(number: u32) -> Option<&'static str> {
    let kernels = KERNELS.lock().unwrap_or_else(PoisonError::into_inner);
    kernels.get(number.checked_sub(1)? as usize).copied()
}

#[cube]
impl Guard {
    /// In the checked mode, puts a comparison before each access that the kernel has made so far.
    pub fn check_accesses(&mut self) {
        #[unroll]
        for alarm in 0..self.alarms.len() {
            let alarm = self.alarms.index_mut(alarm);
            if has_overrun() {
                alarm.status[OVERRUN].store(alarm.kernel);
            }
        }
    }
}

/// Rewrites the kernel's code, as CubeCL holds it while it compiles, so that each thread keeps a flag.
/// Returns that flag. A branch at each access would take ten times as long to compile.
#[cube]
fn has_overrun() -> bool {
    intrinsic!(|scope| {
        let function = scope.state().entry_func;
        let mut accesses = Vec::new();
        walk_op(
            scope.ctx(),
            &mut accesses,
            &WALKCONFIG_PREORDER_FORWARD,
            function.get_operation(),
            collect_access,
        );
        let mut at_start = OpInserter::new_at_block_start(function.get_entry_block(scope.ctx()));
        let start = Scope::from_context_and_inserter(scope.ctx_mut(), &mut at_start);
        let mut flag = NativeExpand::<bool>::from_lit(&start, false).into_mut(&start);
        for access in accesses {
            let ctx = scope.ctx_mut();
            let list = access.base(ctx).defining_op();
            let Some(field) = list.and_then(|op| op.as_op::<CompositeExtractOp>(ctx)) else {
                continue;
            };
            let slice = field.composite(ctx);
            let position = access.index(ctx);
            let mut inserter = OpInserter::new_before_operation(access.get_operation());
            let before = Scope::from_context_and_inserter(ctx, &mut inserter);
            let [start, length] = [SliceMetadata::OFFSET, SliceMetadata::LENGTH]
                .map(|field| before.extract_field(slice, field).into());
            compare::expand(&before, &mut flag, position.into(), start, length);
        }
        flag
    })
}

/// Adds an operation to the list if it indexes anything but a thread's own registers.
fn collect_access(ctx: &Context, accesses: &mut Vec<IndexOp>, node: IRNode) {
    if let IRNode::Operation(operation) = node
        && let Some(access) = operation.as_op::<IndexOp>(ctx)
    {
        let base = access.base(ctx).get_type(ctx).deref(ctx);
        let pointer = base.downcast_ref::<PointerType>();
        if pointer.is_some_and(|pointer| pointer.address_space != AddressSpace::Local) {
            accesses.push(access);
        }
    }
}

#[cube]
fn compare(has_overrun: &mut bool, position: usize, start: usize, length: usize) {
    *has_overrun |= position - start >= length;
}

#[cfg(all(test, feature = "wgpu"))]
mod tests {
    use super::*;
    use crate::gpu::{MIN_SHARED_BYTES, Traits, launch};
    use crate::instructions::Instructions;

    /// A kernel that reads a buffer, writes shared memory and writes the buffer, at these positions.
    #[cube(launch, create_dummy_kernel)]
    fn touch(words: &mut [u32], read: usize, shared_at: usize, write: usize, guard: &mut Guard) {
        let mut shared = Shared::<[u32]>::new_slice(8usize);
        if UNIT_POS == 0 {
            shared[shared_at] = words[read];
            words[write] = shared[0];
        }
        guard.check_accesses();
    }

    #[test]
    fn an_access_just_past_the_end_is_caught() {
        let client = cubecl::Device::Wgpu(Default::default()).client();
        let traits = Traits {
            instructions: Instructions::Portable,
            has_tensor_cores: false,
            shared_bytes: MIN_SHARED_BYTES,
            is_checked: true,
            threads: 0,
        };
        let gpu = Gpu::new(client, traits);
        let words = gpu.client.create_from_slice(&[0; 4 * 5]);
        let overrun = |read, shared_at, write| {
            gpu.reset();
            launch!(gpu, touch, 1, buffer(&words), read, shared_at, write);
            gpu.read_status().unwrap().overrun()
        };
        assert_eq!(overrun(4, 7, 4), None);
        for caught in [overrun(5, 7, 4), overrun(4, 8, 4), overrun(4, 7, 5)] {
            assert!(caught.unwrap().ends_with("::touch"));
        }
    }
}
