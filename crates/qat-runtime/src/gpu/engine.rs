//! One user's view of a GPU: its queue, and the faults of its runs.

use std::ops::Deref;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use anyhow::{Error, Result, anyhow};
use burn_cubecl::CubeDevice;
use parking_lot::Mutex;
use qat_graph::Node;
use qat_kernels_gpu::{CheckId, Fault, Format, Gpu, MAX_WORDS, Status};

use super::errors::explain;
use super::exclusive;
use super::traffic::{self, Event};
use crate::check::Check;

/// The most bytes of uploads that may wait in host memory for the device. It bounds how far the
/// host runs ahead.
const MAX_PENDING_BYTES: usize = 1 << 28;

/// The engine for a GPU. Clones share their state.
#[derive(Clone)]
pub struct GpuEngine(Arc<EngineState>);

/// What the clones of a [`GpuEngine`] share.
pub struct EngineState {
    /// The queue that our kernels are launched on.
    pub gpu: Gpu,
    /// The same device, as burn names it.
    pub device: CubeDevice,
    /// The format that the backward pass's GEMMs round their floats to.
    pub backward_format: Format,
    /// Why a run could not be captured, once that has been given up.
    pub capture_failure: OnceLock<String>,
    /// The checks that kernels may raise, indexed by [`CheckId`].
    checks: Mutex<Vec<PlacedCheck>>,
    /// The bytes uploaded since the host last waited for the device.
    pending_bytes: AtomicUsize,
    /// Whether a run has started since the status was last read.
    is_unchecked: AtomicBool,
}

/// A check, and where in the graph it is made.
#[derive(Clone, PartialEq)]
struct PlacedCheck {
    /// The node that the error message names, if any.
    place: Option<String>,
    check: Check,
}

impl Deref for GpuEngine {
    type Target = EngineState;

    fn deref(&self) -> &EngineState {
        &self.0
    }
}

impl GpuEngine {
    /// An engine on this queue, on which nothing has run yet.
    pub fn new(gpu: Gpu, device: CubeDevice, backward_format: Format) -> Self {
        Self(Arc::new(EngineState {
            gpu,
            device,
            backward_format,
            capture_failure: OnceLock::new(),
            checks: Mutex::default(),
            pending_bytes: AtomicUsize::new(0),
            is_unchecked: AtomicBool::new(false),
        }))
    }

    /// An engine on the same queue, with faults of its own.
    pub fn with_own_status(&self) -> Self {
        Self::new(
            self.gpu.with_own_status(),
            self.device.clone(),
            self.backward_format,
        )
    }

    /// The number under which a kernel raises this check's fault.
    pub fn check_id(&self, node: Option<&Node>, check: Check) -> CheckId {
        let entry = PlacedCheck {
            place: node.map(Node::describe),
            check,
        };
        let mut checks = self.checks.lock();
        if let Some(known) = checks.iter().position(|known| *known == entry) {
            return known as CheckId;
        }
        checks.push(entry);
        (checks.len() - 1) as CheckId
    }

    /// Notes that a run which uploads so many bytes has started, and waits for the device if too
    /// many are pending.
    pub fn note_run(&self, bytes: usize) -> Result<()> {
        self.is_unchecked.store(true, Ordering::Relaxed);
        if self.pending_bytes.fetch_add(bytes, Ordering::Relaxed) > MAX_PENDING_BYTES {
            self.pending_bytes.store(bytes, Ordering::Relaxed);
            cubecl::future::block_on(self.gpu.client().sync())
                .map_err(|error| self.fail(explain(&error)))?;
        }
        Ok(())
    }

    /// Waits for the device, and reads its status. After a fault or an error, the status starts
    /// afresh.
    pub fn read_status(&self) -> Result<Status> {
        let status = self.peek_status()?;
        self.is_unchecked.store(false, Ordering::Relaxed);
        if status.fault().is_some() {
            self.gpu.reset();
        }
        Ok(status)
    }

    /// Waits for the device, and reads its status, in which any fault stays.
    fn peek_status(&self) -> Result<Status> {
        traffic::count(Event::Readback);
        self.pending_bytes.store(0, Ordering::Relaxed);
        let status = self
            .gpu
            .read_status()
            .map_err(|error| self.fail(explain(&error)))?;
        match status.overrun() {
            Some(kernel) => Err(self.fail(anyhow!("the kernel {kernel} went beyond its memory"))),
            None => Ok(status),
        }
    }

    /// Waits for the device, and tells whether a run since the last call has met a value that cannot
    /// be stored as a level.
    pub fn take_need_for_floats(&self) -> Result<bool> {
        let status = self.peek_status()?;
        if status.needs_floats() {
            self.gpu.forget_need_for_floats();
        }
        self.is_unchecked
            .store(status.fault().is_some(), Ordering::Relaxed);
        Ok(status.needs_floats())
    }

    /// Fails with the first fault of the runs since the last look. It waits for the device only if
    /// one is possible.
    pub fn check_faults(&self) -> Result<()> {
        let can_fail = self.gpu.traits().is_checked || !self.checks.lock().is_empty();
        if !(can_fail && self.is_unchecked.load(Ordering::Relaxed)) {
            return Ok(());
        }
        match self.read_status()?.fault() {
            Some(fault) => Err(self.describe(fault).0),
            None => Ok(()),
        }
    }

    /// The error for a fault, and the check that raised it.
    pub fn describe(&self, fault: Fault) -> (Error, Check) {
        let PlacedCheck { place, check } = self.checks.lock()[fault.check as usize].clone();
        let mut error = check.error(fault.values);
        if let Some(place) = place {
            error = error.context(place);
        }
        (error, check)
    }

    /// Passes an error on, after resetting the shared buffers: a failed launch marks all that it
    /// would have written as unreadable.
    pub fn fail(&self, error: Error) -> Error {
        self.gpu.reset();
        error
    }

    /// The most bytes that one tensor may have.
    pub fn largest_buffer(&self) -> usize {
        (self.gpu.client().properties().memory.max_page_size as usize).min(4 * MAX_WORDS)
    }
}

/// Some drivers crash if the process ends under a running kernel.
impl Drop for EngineState {
    fn drop(&mut self) {
        // Nobody is left to hear of an error.
        _ = exclusive(|| cubecl::future::block_on(self.gpu.client().sync()));
    }
}
