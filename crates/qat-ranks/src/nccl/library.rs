//! One copy of NVIDIA's NCCL, loaded by its path, and the few of its functions that we call.

#![allow(unsafe_code, reason = "it loads and calls a C library")]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::Path;
use std::ptr::null_mut;

use anyhow::{Context, Result, bail, ensure};
use qat_runtime::accelerator::{CudaGpu, Loan};

/// `ncclResult_t`, which is 0 on success.
type Status = c_int;
/// `ncclComm_t`.
type RawCommunicator = *mut c_void;

/// `ncclFloat32`.
const FLOAT32: c_int = 7;
/// `ncclSum`.
const SUM: c_int = 0;
/// `NCCL_UNIQUE_ID_BYTES`.
const ID_BYTES: usize = 128;

/// `ncclUniqueId`, by which the ranks of a communicator find each other.
#[repr(C)]
struct UniqueId([u8; ID_BYTES]);

/// The functions of a loaded NCCL, with the signatures of `nccl.h`.
#[derive(Clone, Copy)]
pub struct Library {
    get_version: unsafe extern "C" fn(*mut c_int) -> Status,
    get_unique_id: unsafe extern "C" fn(*mut UniqueId) -> Status,
    get_error_string: unsafe extern "C" fn(Status) -> *const c_char,
    init_rank: unsafe extern "C" fn(*mut RawCommunicator, c_int, UniqueId, c_int) -> Status,
    get_async_error: unsafe extern "C" fn(RawCommunicator, *mut Status) -> Status,
    abort: unsafe extern "C" fn(RawCommunicator) -> Status,
    all_reduce: unsafe extern "C" fn(
        *const c_void,
        *mut c_void,
        usize,
        c_int,
        c_int,
        RawCommunicator,
        *mut c_void,
    ) -> Status,
}

impl Library {
    /// Loads the library at this path, for good: NCCL starts threads that outlive its communicators.
    pub fn open(path: &Path) -> Result<Self> {
        // SAFETY: loading runs the library's initializers, as any use of NCCL does. Each signature is
        // that of nccl.h, and the functions stay valid as the library is never unloaded.
        unsafe {
            let library = Box::leak(Box::new(libloading::Library::new(path)?));
            Ok(Self {
                get_version: *library.get("ncclGetVersion")?,
                get_unique_id: *library.get("ncclGetUniqueId")?,
                get_error_string: *library.get("ncclGetErrorString")?,
                init_rank: *library.get("ncclCommInitRank")?,
                get_async_error: *library.get("ncclCommGetAsyncError")?,
                abort: *library.get("ncclCommAbort")?,
                all_reduce: *library.get("ncclAllReduce")?,
            })
        }
    }

    /// Returns its version, as in `2.27.3`.
    pub fn version(&self) -> Result<String> {
        let mut code = 0;
        // SAFETY: the pointer is valid.
        self.check(unsafe { (self.get_version)(&mut code) })?;
        // Before 2.9, the minor number had one digit.
        let major = if code < 10_000 { 1000 } else { 10_000 };
        Ok(format!(
            "{}.{}.{}",
            code / major,
            code % major / 100,
            code % 100
        ))
    }

    /// Makes the id for a new communicator, which all its ranks must be given.
    pub fn new_id(&self) -> Result<Vec<u8>> {
        let mut id = UniqueId([0; ID_BYTES]);
        // SAFETY: the pointer is valid for a whole id.
        self.check(unsafe { (self.get_unique_id)(&mut id) })?;
        Ok(id.0.into())
    }

    fn check(&self, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: NCCL returns a static string for any number.
        let words = unsafe { CStr::from_ptr((self.get_error_string)(status)) };
        bail!("NCCL reports: {}", words.to_string_lossy())
    }
}

/// One rank's end of a group of GPUs. It stays on the thread that has made it.
pub struct Communicator {
    raw: RawCommunicator,
    library: Library,
    /// The stream of `gpu`.
    stream: *mut c_void,
    gpu: Box<dyn CudaGpu>,
    /// The memory of the sum that is under way.
    loan: Option<Box<dyn Loan>>,
}

impl Communicator {
    /// Joins the other ranks, and blocks until all have come.
    pub fn new(
        library: Library,
        gpu: Box<dyn CudaGpu>,
        id: &[u8],
        rank: usize,
        size: usize,
    ) -> Result<Self> {
        let id = UniqueId(id.try_into().context("rank 0 has sent no id")?);
        let size = size.try_into()?;
        let rank = rank.try_into()?;
        let stream = gpu.enter()?;
        let mut raw = null_mut();
        // SAFETY: the pointer is valid, and NCCL checks the numbers.
        library.check(unsafe { (library.init_rank)(&mut raw, size, id, rank) })?;
        Ok(Self {
            raw,
            library,
            stream,
            gpu,
            loan: None,
        })
    }

    /// Starts to replace each float of a loan by its sum over the ranks.
    pub fn start_sum(&mut self, loan: Box<dyn Loan>) -> Result<()> {
        ensure!(self.loan.is_none(), "an earlier sum has not ended");
        for (address, count) in self.loan.insert(loan).spans() {
            let floats = address as *mut c_void;
            let all_reduce = self.library.all_reduce;
            // SAFETY: the communicator and the stream are alive. The loan covers these floats, and is
            // held until the stream is idle or the communicator has been aborted.
            let status =
                unsafe { all_reduce(floats, floats, count, FLOAT32, SUM, self.raw, self.stream) };
            self.library.check(status)?;
        }
        Ok(())
    }

    /// Whether the sum has ended. It is an error if it never will, as after a network's failure.
    pub fn has_summed(&mut self) -> Result<bool> {
        // A sum that has failed may leave the stream idle, so errors are looked for afterwards.
        let is_idle = self.gpu.is_idle()?;
        let mut status = 0;
        // SAFETY: the communicator is alive, and the pointer is valid.
        let asked = unsafe { (self.library.get_async_error)(self.raw, &mut status) };
        self.library.check(asked)?;
        self.library.check(status)?;
        if is_idle {
            self.loan = None;
        }
        Ok(is_idle)
    }
}

/// Unlike `ncclCommDestroy`, aborting waits for no other rank, and stops a sum that is stuck.
impl Drop for Communicator {
    fn drop(&mut self) {
        // SAFETY: the communicator is alive and never used again, and no other thread has it.
        unsafe { (self.library.abort)(self.raw) };
    }
}
