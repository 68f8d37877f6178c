//! The GPU behind the runtime's traits: how it compiles a plan, and holds its arrays.

use std::sync::Arc;

use anyhow::Result;
use burn_cubecl::{CubeBackend, CubeDevice};
use qat_graph::{Node, Tensor};
use qat_plan::Plan;
use qat_plan::chain::Kind;

use super::engine::GpuEngine;
use super::losses::DeviceLosses;
use super::program::{GpuProgram, with_floats};
use super::tensors;
use super::{exclusive, kernels};
use crate::accelerator::{Accelerator, word_count};
use crate::array::Array;
use crate::buffer::Buffer;
use crate::check::Check;
use crate::engine::Engine;
use crate::executor::{Executor, weighted_sum};
use crate::kernel::{Kernel, Setup};
use crate::losses::LossLog;
use crate::runnable::{Compile, Runnable};

impl Executor for GpuEngine {
    fn enter(&self, work: &mut (dyn FnMut() + Send)) {
        exclusive(work);
    }

    fn thread_count(&self) -> Option<usize> {
        None
    }

    fn compile(&self, plan: Plan) -> Result<Box<dyn Runnable>> {
        exclusive(|| Ok(Box::new(GpuProgram::new(self, plan)?) as Box<dyn Runnable>))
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
/// captured, and this one cannot start again with floats.
impl Compile for GpuEngine {
    fn compile(self: Arc<Self>, plan: Plan) -> Result<Box<dyn Runnable>> {
        Ok(Box::new(with_floats(&self, plan)?))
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

    fn check_lengths(&self, node: &Node, lengths: Array<CubeBackend>, steps: usize) -> Result<()> {
        let count = lengths.shape().iter().product();
        let lengths = self.dense(lengths);
        let check = self.check_id(Some(node), Check::SequenceLength { steps });
        self.gpu
            .check_range(&tensors::of(&lengths).handle, count, steps, check);
        Ok(())
    }

    fn fused_kernel(&self, setup: &Setup<CubeBackend>) -> Result<Option<Kernel<CubeBackend>>> {
        kernels::whole(self, setup)
    }
}
