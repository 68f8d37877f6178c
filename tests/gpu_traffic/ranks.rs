//! Among ranks, a step stays replayed and computes what one process does. The sums go through the
//! host here, in NCCL's place; all that comes before and after them is the same.

use std::path::PathBuf;
use std::process::Command;

use qat::{CheckpointState, Dataset, DeviceKind, TrainOptions, Trainer};
use qat_runtime::gpu::Traffic;

use crate::{added, artifacts, assert_same_parameters, counters, open, samples, stored};

/// The variables in which the ranks are told of the artifacts and of the data.
const PATHS: [&str; 2] = ["QAT_TEST_ARTIFACTS", "QAT_TEST_DATA"];
/// The ranks talk through shared memory alone, and may outnumber the cores.
const MPIRUN: &str = "--allow-run-as-root --oversubscribe --mca pml ob1 --mca btl self,vader -n 2";

/// An epoch of 11 samples has two batches that the ranks share unevenly, and one that leaves the
/// second rank nothing.
fn options(epochs: u64) -> TrainOptions {
    let mut options = TrainOptions::default();
    options.batch_size = 5;
    options.epochs = epochs;
    options.overwrite = true;
    options
}

#[test]
fn two_ranks_replay_their_steps_and_end_where_one_process_does() {
    let _counters = counters();
    let folder = artifacts();
    let (data_folder, data) = stored(&samples(11));
    let trained = || CheckpointState::load(folder.path().join("trained.safetensors")).unwrap();
    let trainer = Trainer::new(&folder, &open(DeviceKind::Cpu)).unwrap();
    trainer.fit(&data, &options(6)).unwrap();
    let expected = trained();
    std::fs::remove_file(folder.path().join("trained.safetensors")).unwrap();

    let paths = [folder.path(), &data_folder.path().join("data.npz")];
    let job = Command::new("mpirun")
        .args(MPIRUN.split(' '))
        .arg(std::env::current_exe().unwrap())
        .args(["--ignored", "--exact", "ranks::one_rank"])
        .envs(PATHS.into_iter().zip(paths))
        .output()
        .unwrap();
    let [said, errors] = [&job.stdout, &job.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(job.status.success(), "{said}{errors}");
    assert_same_parameters(&trained(), &expected);
}

#[test]
#[ignore = "the test above starts it, under mpirun"]
fn one_rank() {
    let [folder, data] = PATHS.map(|name| PathBuf::from(std::env::var_os(name).unwrap()));
    let data = Dataset::open(data).unwrap();
    let [short, long] = [4, 6].map(|epochs| {
        Traffic::during(|| {
            let trainer = Trainer::new(&folder, &open(DeviceKind::Wgpu)).unwrap();
            trainer.fit(&data, &options(epochs)).unwrap();
        })
    });
    // Each step replays the training graph if the rank has samples, the weighing, and the optimizer.
    let per_epoch = [9, 8][qat::Ranks::join().unwrap().index()];
    let traffic = added(short, long);
    assert_eq!((traffic.captures, traffic.replays), (0, 2 * per_epoch));
}
