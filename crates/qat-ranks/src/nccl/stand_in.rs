//! A stand-in for `libnccl.so`, which the tests compile by itself. It is no module of this crate.
//!
//! Its ranks are threads, and its GPU is the host. As in NCCL, joining blocks until all ranks have
//! come, and a sum returns at once and ends only when all ranks have started theirs. A stream is the
//! number of its sums that have not ended.
//!
//! `NCCL_VERSION` and `NCCL_FAULT` at compile time choose its version, and where it fails.

#![allow(non_snake_case)]

use std::collections::VecDeque;
use std::ffi::{c_char, c_int};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Condvar, Mutex};

const SUCCESS: c_int = 0;
const SYSTEM_ERROR: c_int = 2;
const INVALID_ARGUMENT: c_int = 4;
const FAULT: &str = env!("NCCL_FAULT");
/// The rank on which the fault strikes.
const FAULTY_RANK: usize = 1;

#[repr(C)]
#[derive(PartialEq)]
pub struct UniqueId([u8; 128]);

/// The rank that a communicator belongs to.
type Communicator = *mut usize;

/// A sum that one rank has started.
struct Started {
    send: usize,
    receive: usize,
    count: usize,
    stream: usize,
}

/// The waiting sums of each rank that has joined.
static QUEUES: Mutex<Vec<VecDeque<Started>>> = Mutex::new(Vec::new());
static ARRIVAL: Condvar = Condvar::new();

fn the_id() -> UniqueId {
    UniqueId(std::array::from_fn(|at| 255 - at as u8))
}

fn end(sum: &Started) {
    // SAFETY: a stream outlives its communicator.
    unsafe { &*(sum.stream as *const AtomicUsize) }.fetch_sub(1, Ordering::SeqCst);
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetVersion(version: &mut c_int) -> c_int {
    *version = env!("NCCL_VERSION").parse().unwrap();
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetUniqueId(id: &mut UniqueId) -> c_int {
    *id = the_id();
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetErrorString(status: c_int) -> *const c_char {
    match status {
        SYSTEM_ERROR => c"unhandled system error".as_ptr(),
        _ => c"invalid argument".as_ptr(),
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclCommInitRank(
    communicator: &mut Communicator,
    size: c_int,
    id: UniqueId,
    rank: c_int,
) -> c_int {
    if id != the_id() || !(0..size).contains(&rank) {
        return INVALID_ARGUMENT;
    }
    if (FAULT, rank as usize) == ("join", FAULTY_RANK) {
        return SYSTEM_ERROR;
    }
    let mut queues = QUEUES.lock().unwrap();
    queues.push(VecDeque::new());
    ARRIVAL.notify_all();
    drop(ARRIVAL.wait_while(queues, |queues| queues.len() < size as usize));
    *communicator = Box::into_raw(Box::new(rank as usize));
    SUCCESS
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclAllReduce(
    send: *const f32,
    receive: *mut f32,
    count: usize,
    datatype: c_int,
    operation: c_int,
    &rank: &usize,
    stream: &AtomicUsize,
) -> c_int {
    // These are ncclFloat32 and ncclSum.
    if (datatype, operation) != (7, 0) {
        return INVALID_ARGUMENT;
    }
    if (FAULT, rank) == ("start", FAULTY_RANK) {
        return SYSTEM_ERROR;
    }
    stream.fetch_add(1, Ordering::SeqCst);
    let mut queues = QUEUES.lock().unwrap();
    queues[rank].push_back(Started {
        send: send as usize,
        receive: receive as usize,
        count,
        stream: std::ptr::from_ref(stream) as usize,
    });
    if ["network", "stall"].contains(&FAULT) || queues.iter().any(VecDeque::is_empty) {
        return SUCCESS;
    }
    let sums: Vec<Started> = queues.iter_mut().flat_map(VecDeque::pop_front).collect();
    assert!(sums.iter().all(|sum| sum.count == count));
    for at in 0..count {
        // SAFETY: each rank keeps its buffers until its sum has ended.
        unsafe {
            let own = |sum: &Started| *(sum.send as *const f32).add(at);
            let total: f32 = sums.iter().map(own).sum();
            for sum in &sums {
                *(sum.receive as *mut f32).add(at) = total;
            }
        }
    }
    sums.iter().for_each(end);
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclCommGetAsyncError(&rank: &usize, status: &mut c_int) -> c_int {
    let has_failed = (FAULT, rank) == ("network", FAULTY_RANK);
    *status = if has_failed { SYSTEM_ERROR } else { SUCCESS };
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclCommAbort(rank: Box<usize>) -> c_int {
    for sum in QUEUES.lock().unwrap()[*rank].drain(..) {
        end(&sum);
    }
    SUCCESS
}
