//! The GPU behind the runtime's traits: how it adapts a plan, chooses kernels and runs them.

use std::sync::Arc;

use anyhow::{Result, ensure};
use burn_cubecl::{CubeBackend, CubeDevice};
use qat_graph::{Node, Tensor, show_dims};
use qat_plan::chain::Kind;
use qat_plan::{Fusions, Plan};

use super::engine::GpuEngine;
use super::losses::DeviceLosses;
use super::replay::Replayer;
use super::tensors::{self, words};
use super::{exclusive, kernels};
use crate::accelerator::{Accelerator, word_count};
use crate::array::Array;
use crate::buffer::Buffer;
use crate::check::Check;
use crate::engine::Engine;
use crate::executor::{Executor, weighted_sum};
use crate::kernel::{Kernel, Setup};
use crate::losses::LossLog;
use crate::program::Program;
use crate::runnable::{Compile, Runnable};

/// The most tensors that a chain reads and writes. More would crowd the registers.
const MAX_CHAIN_TENSORS: usize = 12;
/// The buffers that a chain's kernel binds beside its tensors: the status and the scratch buffer.
const OTHER_BINDINGS: usize = 2;

impl Executor for GpuEngine {
    fn enter(&self, work: &mut (dyn FnMut() + Send)) {
        exclusive(work);
    }

    fn thread_count(&self) -> Option<usize> {
        None
    }

    fn compile(&self, plan: Plan) -> Result<Box<dyn Runnable>> {
        exclusive(|| {
            let program = Program::new(Arc::new(self.clone()), plan)?;
            Ok(Box::new(Replayer::new(program)) as Box<dyn Runnable>)
        })
    }

    fn accelerator(&self) -> Option<&dyn Accelerator> {
        Some(self)
    }

    fn hold(&self, buffer: Buffer) -> Result<Buffer> {
        if buffer.own_array(self).is_none() {
            self.make_room(&[word_count(buffer.dtype(), buffer.shape())]);
        }
        exclusive(|| buffer.held_by(self))
    }

    fn release(&self, _: Buffer) {}

    fn weighted_sum(&self, total: Buffer, addend: Buffer, weights: [f32; 2]) -> Result<Buffer> {
        // Two products, and their sum.
        self.make_room(&[word_count(total.dtype(), total.shape()); 3]);
        weighted_sum(self, total, addend, weights)
    }

    fn check(&self) -> Result<()> {
        self.check_faults()
    }

    fn capture_failure(&self) -> Option<&str> {
        self.capture_failure.get().map(String::as_str)
    }

    fn with_loss_log(self: Arc<Self>) -> (Arc<dyn Executor>, Box<dyn LossLog>) {
        let engine = self.with_own_status();
        (
            Arc::new(engine.clone()),
            Box::new(DeviceLosses::new(engine)),
        )
    }
}

/// A program that runs inside another, as a time loop's step does. The outer one is what gets
/// captured, so this needs no [`Replayer`].
impl Compile for GpuEngine {
    fn compile(self: Arc<Self>, plan: Plan) -> Result<Box<dyn Runnable>> {
        Ok(Box::new(Program::new(self, plan)?))
    }
}

impl Engine for GpuEngine {
    type Backend = CubeBackend;

    fn device(&self) -> &CubeDevice {
        &self.device
    }

    fn upload(&self, tensor: Tensor) -> Array<CubeBackend> {
        let array = self.allocate(Kind::of(tensor.dtype()), tensor.shape());
        self.write(&tensors::of(&array).handle, tensors::bytes(tensor));
        array
    }

    fn download(array: Array<CubeBackend>) -> Result<Tensor> {
        exclusive(|| tensors::download(array))
    }

    fn adapt(&self, plan: &mut Plan) -> Result<()> {
        let bindings = self.gpu.client().properties().hardware.max_bindings as usize;
        plan.fuse(Fusions {
            chain_tensors: bindings
                .saturating_sub(OTHER_BINDINGS)
                .min(MAX_CHAIN_TENSORS),
            failures: true,
            ..Fusions::default()
        });
        let max_bytes = self.largest_buffer();
        for step in &plan.steps {
            for fact in step
                .reads()
                .chain(step.results.iter().copied())
                .map(|slot| &plan.values[slot])
            {
                let bytes = fact
                    .count()
                    .unwrap_or(0)
                    .saturating_mul(4 * words(Kind::of(fact.dtype)));
                ensure!(
                    bytes <= max_bytes,
                    qat_plan::OutOfMemory(format!(
                        "{}: a tensor of shape {} takes {} MiB, which does not fit in this \
                         device's memory, whose largest buffer has {} MiB",
                        step.node.describe(),
                        show_dims(&fact.shape),
                        bytes.div_ceil(1 << 20),
                        max_bytes >> 20
                    ))
                );
            }
        }
        Ok(())
    }

    fn check_lengths(&self, node: &Node, lengths: Array<CubeBackend>, steps: usize) -> Result<()> {
        let count = lengths.shape().iter().product();
        let lengths = self.dense(lengths);
        let check = self.check_id(Some(node), Check::SequenceLength { steps });
        self.gpu
            .check_range(&tensors::of(&lengths).handle, count, steps, check);
        Ok(())
    }

    fn fused_kernel(&self, setup: &Setup<CubeBackend>) -> Result<Option<Kernel<CubeBackend>>> {
        kernels::kernel(self, setup)
    }
}
