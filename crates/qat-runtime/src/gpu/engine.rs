//! One user's view of a GPU: its queue, and the faults of its runs.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use anyhow::{Error, Result, ensure};
use burn_cubecl::{CubeBackend, CubeDevice};
use parking_lot::Mutex;
use qat_graph::{Node, Tensor, show_dims};
use qat_kernels_gpu::{CheckId, Fault, Gpu, MOST_WORDS, Status, TensorCores};
use qat_plan::chain::Kind;
use qat_plan::{Fusions, Plan};

use super::errors::explain;
use super::tensors::{self, words};
use super::traffic::{self, Event};
use super::{exclusive, kernels};
use crate::array::Array;
use crate::check::Check;
use crate::kernel::{Engine, Kernel, Setup};

/// More would crowd the registers.
const MOST_CHAIN_TENSORS: usize = 12;
/// A chain's kernel also binds the status and the scratch buffer.
const OTHER_BINDINGS: usize = 2;
/// Uploads wait in host memory until the device takes them, so the host must not run further ahead.
const MOST_PENDING_BYTES: usize = 1 << 28;

#[derive(Clone)]
pub struct GpuEngine(Arc<Shared>);

pub struct Shared {
    pub gpu: Gpu,
    pub device: CubeDevice,
    /// For the products of the backward pass.
    pub cores: Option<TensorCores>,
    /// By [`CheckId`], each with the place that its message names.
    checks: Mutex<Vec<(Option<String>, Check)>>,
    pending_bytes: AtomicUsize,
    /// A run has started since the status was last read.
    is_unchecked: AtomicBool,
}

impl Deref for GpuEngine {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

impl GpuEngine {
    pub fn new(gpu: Gpu, device: CubeDevice, cores: Option<TensorCores>) -> Self {
        let (checks, pending_bytes, is_unchecked) = Default::default();
        Self(Arc::new(Shared { gpu, device, cores, checks, pending_bytes, is_unchecked }))
    }

    pub fn with_own_status(&self) -> Self {
        Self::new(self.gpu.with_own_status(), self.device.clone(), self.cores)
    }

    /// The number under which a kernel raises this check's fault.
    pub fn check_id(&self, node: Option<&Node>, check: Check) -> CheckId {
        let (entry, mut checks) = ((node.map(Node::describe), check), self.checks.lock());
        let known = checks.iter().position(|known| *known == entry);
        known.unwrap_or_else(|| {
            checks.push(entry);
            checks.len() - 1
        }) as CheckId
    }

    /// A run that uploads this much has started.
    pub fn note_run(&self, bytes: usize) -> Result<()> {
        self.is_unchecked.store(true, Ordering::Relaxed);
        if self.pending_bytes.fetch_add(bytes, Ordering::Relaxed) > MOST_PENDING_BYTES {
            self.pending_bytes.store(bytes, Ordering::Relaxed);
            cubecl::future::block_on(self.gpu.client().sync()).map_err(|error| self.fail(explain(&error)))?;
        }
        Ok(())
    }

    /// Waits for the device. After a fault or an error, the status starts afresh.
    pub fn read_status(&self) -> Result<Status> {
        traffic::count(Event::Readback);
        self.pending_bytes.store(0, Ordering::Relaxed);
        self.is_unchecked.store(false, Ordering::Relaxed);
        let status = self.gpu.read_status().map_err(|error| self.fail(explain(&error)))?;
        if status.fault().is_some() {
            self.gpu.reset();
        }
        Ok(status)
    }

    pub fn check_faults(&self) -> Result<()> {
        if !self.is_unchecked.load(Ordering::Relaxed) || self.checks.lock().is_empty() {
            return Ok(());
        }
        self.read_status()?.fault().map_or(Ok(()), |fault| Err(self.describe(fault).0))
    }

    pub fn describe(&self, fault: Fault) -> (Error, Check) {
        let (place, check) = self.checks.lock()[fault.check as usize].clone();
        (place.into_iter().fold(check.error(fault.values), Error::context), check)
    }

    /// A failed launch also marks the shared buffers that it would have written.
    pub fn fail(&self, error: Error) -> Error {
        self.gpu.reset();
        error
    }

    /// The most bytes of one tensor.
    pub fn largest_buffer(&self) -> usize {
        (self.gpu.client().properties().memory.max_page_size as usize).min(4 * MOST_WORDS)
    }
}

/// Some drivers crash if the process ends under a running kernel.
impl Drop for Shared {
    fn drop(&mut self) {
        _ = exclusive(|| cubecl::future::block_on(self.gpu.client().sync()));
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
            chain_tensors: bindings.saturating_sub(OTHER_BINDINGS).min(MOST_CHAIN_TENSORS),
            failures: true,
            ..Fusions::default()
        });
        let most = self.largest_buffer();
        for step in &plan.steps {
            for fact in step.reads().chain(step.results.iter().copied()).map(|slot| &plan.values[slot]) {
                let bytes = fact.count().unwrap_or(0).saturating_mul(4 * words(Kind::of(fact.dtype)));
                ensure!(
                    bytes <= most,
                    qat_plan::OutOfMemory(format!(
                        "{}: a tensor of shape {} takes {} MiB, which does not fit in this device's memory, whose \
                         largest buffer has {} MiB",
                        step.node.describe(),
                        show_dims(&fact.shape),
                        bytes.div_ceil(1 << 20),
                        most >> 20
                    ))
                );
            }
        }
        Ok(())
    }

    fn check_lengths(&self, node: &Node, lengths: Array<CubeBackend>, steps: usize) -> Result<()> {
        let (count, lengths) = (lengths.shape().iter().product(), self.dense(lengths));
        let check = self.check_id(Some(node), Check::SequenceLength { steps });
        self.gpu.check_range(&tensors::of(&lengths).handle, count, steps, check);
        Ok(())
    }

    fn fused_kernel(&self, setup: &Setup<CubeBackend>) -> Result<Option<Kernel<CubeBackend>>> {
        kernels::kernel(self, setup)
    }
}
