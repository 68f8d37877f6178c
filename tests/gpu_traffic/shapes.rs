//! Runs whose shapes take turns end up replayed, in bounded memory.

use std::path::Path;

use qat::{CheckpointState, Dataset, DeviceKind, Module, Optimizer, TrainOptions, Trainer};
use qat_runtime::gpu::{Traffic, limit_kept_memory, wgpu_adapter};

use crate::{added, artifacts, counters, open, samples, stored};

/// What two further epochs add to a run of four.
fn two_epochs(data: &Dataset, change: impl FnOnce(&mut TrainOptions)) -> Traffic {
    let folder = artifacts();
    let mut options = TrainOptions::default();
    options.batch_size = 8;
    options.overwrite = true;
    change(&mut options);
    let [short, long] = [4, 6].map(|epochs| {
        options.epochs = epochs;
        Traffic::during(|| {
            let trainer = Trainer::new(&folder, &open(DeviceKind::Wgpu)).unwrap();
            trainer.fit(data, &options).unwrap();
        })
    });
    added(short, long)
}

#[test]
fn short_last_batches_and_validation_are_replayed() {
    let _counters = counters();
    let (_folder, data) = stored(&samples(21));
    // These are among the training samples, so each epoch gives a new best state.
    let (_folder, eval_data) = stored(&samples(11));
    for (keep_best, average_steps) in [(false, None), (true, None), (true, Some(4))] {
        let traffic = two_epochs(&data, |options| {
            options.eval_data = Some(eval_data.clone());
            options.keep_best = keep_best;
            options.average_steps = average_steps;
        });
        // An epoch has three steps of two graphs each, and two batches to score.
        assert_eq!(
            (traffic.captures, traffic.replays),
            (0, 2 * (3 * 2 + 2)),
            "{keep_best} {average_steps:?}"
        );
    }
}

#[test]
fn the_parts_of_a_split_batch_are_replayed() {
    let _counters = counters();
    let (_folder, data) = stored(&samples(16));
    let traffic = two_epochs(&data, |options| options.accumulate = 2);
    assert_eq!((traffic.captures, traffic.replays), (0, 2 * 2 * 2));
}

/// A module with its optimizer, which are fed batches of any size.
struct Loop {
    state: CheckpointState,
    module: Module,
    optimizer: Optimizer,
}

impl Loop {
    fn new(folder: &Path, kind: DeviceKind) -> Self {
        let state = CheckpointState::load(folder.join("checkpoint.safetensors")).unwrap();
        let module = Module::on_device(folder, &state, &open(kind)).unwrap();
        Self {
            optimizer: Optimizer::new(&module).unwrap(),
            state,
            module,
        }
    }

    /// Makes a step for each of these sizes, so many times over.
    fn rounds(&mut self, count: usize, sizes: &[usize]) -> Traffic {
        Traffic::during(|| {
            for size in sizes.repeat(count) {
                self.module.train_step(&samples(size)).unwrap();
                self.optimizer.step().unwrap();
                self.module.lazy_reset_grad();
            }
        })
    }
}

/// Trains on the GPU for four rounds, checks the result against the CPU's, and returns the traffic of
/// the last round with the memory that is then held.
fn last_of_four_rounds(sizes: &[usize]) -> (Traffic, u64) {
    let folder = artifacts();
    let mut on_cpu = Loop::new(folder.path(), DeviceKind::Cpu);
    on_cpu.rounds(4, sizes);
    let mut on_gpu = Loop::new(folder.path(), DeviceKind::Wgpu);
    on_gpu.rounds(3, sizes);
    let traffic = on_gpu.rounds(1, sizes);
    crate::assert_same_parameters(&on_gpu.state, &on_cpu.state);
    (traffic, wgpu_adapter().unwrap().held_bytes().unwrap())
}

#[test]
fn alternating_shapes_are_replayed_as_far_as_memory_allows() {
    let _counters = counters();
    let sizes = [3, 9, 4, 7, 12, 5];
    let within = |limit| {
        limit_kept_memory(limit);
        let outcome = last_of_four_rounds(&sizes);
        limit_kept_memory(None);
        outcome
    };
    let (traffic, most) = within(None);
    let all = 2 * sizes.len() as u64;
    assert_eq!((traffic.captures, traffic.replays), (0, all));

    let (traffic, least) = within(Some(0));
    assert_eq!((traffic.captures, traffic.replays), (0, 0));

    // The shapes that came first stay replayed, and the others do not displace them.
    let limit = least.midpoint(most);
    let (traffic, held) = within(Some(limit));
    assert_eq!(traffic.captures, 0);
    assert!((1..all).contains(&traffic.replays), "{traffic:?}");
    let one_step = (most - least) / sizes.len() as u64;
    assert!(held <= limit + one_step, "{held} of {least} to {most}");
}
