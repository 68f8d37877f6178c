//! Tests of the binding and of its protocol, with threads for ranks and `stand_in.rs` for NCCL.

#![allow(unsafe_code, reason = "host memory stands in for a GPU's")]

use std::ffi::c_void;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};

use super::*;
use crate::tests::on_ranks;

/// A build of the stand-in. Each is loaded apart, and serves one communicator.
struct StandIn {
    file: PathBuf,
    _folder: tempfile::TempDir,
}

impl StandIn {
    fn new(version: &str, fault: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("libnccl.so.2");
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/src/nccl/stand_in.rs");
        let status = Command::new(std::env::var_os("RUSTC").unwrap_or("rustc".into()))
            .args(["--edition=2024", "--crate-type=cdylib", source, "-o"])
            .arg(&file)
            .envs([("NCCL_VERSION", version), ("NCCL_FAULT", fault)])
            .status();
        assert!(status.unwrap().success());
        Self {
            file,
            _folder: folder,
        }
    }

    fn gpu(&self, number: usize) -> HostGpu {
        HostGpu {
            number,
            files: vec![self.file.with_file_name("absent.so"), self.file.clone()],
            stream: Arc::default(),
        }
    }
}

#[derive(Clone)]
struct HostGpu {
    number: usize,
    files: Vec<PathBuf>,
    /// The number of sums that have not ended.
    stream: Arc<AtomicUsize>,
}

// SAFETY: the `Arc` keeps the stream alive.
unsafe impl CudaGpu for HostGpu {
    fn uuid(&self) -> Result<String> {
        Ok(self.number.to_string())
    }

    fn nccl_files(&self) -> Vec<PathBuf> {
        self.files.clone()
    }

    fn enter(&self) -> Result<*mut c_void> {
        Ok(Arc::as_ptr(&self.stream).cast_mut().cast())
    }

    fn is_idle(&self) -> Result<bool> {
        Ok(self.stream.load(Ordering::SeqCst) == 0)
    }
}

/// Buffers of floats, as their bits.
#[derive(Clone)]
struct HostLoan(Vec<Arc<[AtomicU32]>>);

// SAFETY: the `Arc`s keep the buffers alive, and atomics may be written through a shared pointer.
unsafe impl Loan for HostLoan {
    fn spans(&self) -> Vec<(u64, usize)> {
        let span = |buffer: &Arc<[AtomicU32]>| (buffer.as_ptr() as u64, buffer.len());
        self.0.iter().map(span).collect()
    }
}

fn join(group: &Group, gpu: HostGpu) -> Result<Result<Nccl, String>> {
    Nccl::join_within(Duration::from_secs(3), group, Ok(Box::new(gpu)))
}

/// Returns the sums of these buffers over the ranks, one after another.
fn sum(nccl: &mut Nccl, group: &Group, buffers: &[&[f32]]) -> Result<Result<Vec<f32>, String>> {
    let shared = |floats: &&[f32]| floats.iter().map(|x| AtomicU32::new(x.to_bits())).collect();
    let loan = HostLoan(buffers.iter().map(shared).collect());
    let outcome = nccl.sum(group, Box::new(loan.clone()))?;
    let bits = loan.0.iter().flat_map(|buffer| buffer.iter());
    let floats = bits.map(|bits| f32::from_bits(bits.load(Ordering::SeqCst)));
    Ok(outcome.map(|()| floats.collect()))
}

#[test]
fn every_rank_gets_the_sums_even_after_a_rank_has_failed_outside_nccl() {
    let library = StandIn::new("22703", "");
    let outcomes = on_ranks(|group| {
        let own = group.rank() as f32;
        let mut nccl = join(group, library.gpu(group.rank()))?.unwrap();
        let first = sum(&mut nccl, group, &[&[1.0, own], &[0.5 * own]])?;
        let failed = group.together(|| {
            ensure!(group.rank() != 2, "a bad label");
            sum(&mut nccl, group, &[&[1.0]])
        });
        assert_eq!(format!("{:#}", failed.unwrap_err()), "rank 2: a bad label");
        Ok([first, sum(&mut nccl, group, &[&[own * own]])?])
    });
    let expected = Ok([Ok(vec![3.0, 3.0, 1.5]), Ok(vec![5.0])]);
    assert_eq!(outcomes, [0; 3].map(|_| expected.clone()));
}

#[test]
fn no_rank_uses_nccl_unless_all_can() {
    let library = StandIn::new("22703", "join");
    let older = StandIn::new("2708", "");
    let assert_refused = |gpu: &(dyn Fn(usize) -> HostGpu + Sync), reason: &str| {
        let outcomes = on_ranks(|group| Ok(join(group, gpu(group.rank()))?.err()));
        assert_eq!(outcomes, [0; 3].map(|_| Ok(Some(reason.to_owned()))));
    };
    assert_refused(&|rank| library.gpu(rank % 2), "ranks 0 and 2 share a GPU");
    assert_refused(
        &|rank| [&library, &older, &library][rank].gpu(rank),
        "rank 0 has NCCL 2.27.3, but rank 1 has 2.7.8",
    );
    let without_on_last = |rank| {
        let mut gpu = library.gpu(rank);
        gpu.files.retain(|_| rank != 2);
        gpu
    };
    assert_refused(
        &without_on_last,
        "rank 2: NCCL is not installed; pip install nvidia-nccl-cu12",
    );
    // The other two are stuck in NCCL, where they wait for this one.
    assert_refused(
        &|rank| library.gpu(rank),
        "rank 1: NCCL reports: unhandled system error",
    );
}

#[test]
fn a_sum_that_cannot_end_is_aborted_on_every_rank() {
    for (fault, reason) in [
        ("start", "rank 1: NCCL reports: unhandled system error"),
        ("network", "rank 1: NCCL reports: unhandled system error"),
        ("stall", "NCCL has been stuck for 3s"),
    ] {
        let library = StandIn::new("22703", fault);
        let outcomes = on_ranks(|group| {
            let gpu = library.gpu(group.rank());
            let mut nccl = join(group, gpu.clone())?.unwrap();
            let first = sum(&mut nccl, group, &[&[1.0]])?;
            // A GPU that still waited for the others could not save the run.
            assert!(gpu.is_idle()?);
            assert_eq!(sum(&mut nccl, group, &[&[1.0]])?, first);
            Ok(first.unwrap_err())
        });
        assert!(outcomes.iter().all(|outcome| *outcome == outcomes[0]));
        assert!(
            outcomes[0].as_ref().unwrap().ends_with(reason),
            "{outcomes:?}"
        );
    }
}

#[test]
fn buffers_of_different_lengths_never_reach_nccl() {
    let library = StandIn::new("22703", "");
    let [first, ..] = on_ranks(|group| {
        let mut nccl = join(group, library.gpu(group.rank()))?.unwrap();
        sum(&mut nccl, group, &[&[1.0, 2.0][..1 + group.rank() / 2]])
    });
    let expected = "rank 0 adds up [1] numbers on its GPU, but rank 2 adds up [2] numbers";
    assert!(first.unwrap_err().starts_with(expected));
}

/// It checks the names that we load, and runs without a GPU.
#[test]
#[ignore = "needs QAT_TEST_NCCL, the path of a libnccl.so.2"]
fn nvidias_own_library_has_the_functions() {
    let path = PathBuf::from(std::env::var_os("QAT_TEST_NCCL").unwrap());
    let library = Library::open(&path).unwrap();
    assert!(library.version().unwrap().starts_with("2."));
}
