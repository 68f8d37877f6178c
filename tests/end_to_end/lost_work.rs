//! Tests that no command loses a file or a run, or hands over a ruined model.

use std::fs;
use std::time::Duration;

use qat::{CheckpointState, Dataset, Event, TrainOptions, Trainer};
use qat_graph::{DType, Extent, Tensor, ValueInfo};

use crate::support::{
    Scratch, batch, bytes, device, files, model, node, repository, uniform, with_inputs,
};

/// Returns a folder with a classifier that is always right in `m.onnx`, its artifacts in `a`, and
/// 300 samples in `d.npz`.
fn scratch() -> Scratch {
    let scratch = Scratch::new();
    let weight = Tensor::from_f32(&[2, 2], vec![4.0, -4.0, 0.1, 0.1]);
    scratch.write(
        "m.onnx",
        bytes(&model(&[2], &[("w", weight)], [node("y = MatMul x w")])),
    );
    save_data(&scratch, "d.npz", |_, label| label);
    scratch.succeeds("qat-gen m.onnx --out a");
    scratch
}

/// Writes 300 labelled samples to the file `name`. `label` gets each sample's index and its right
/// label, and returns the one to store.
fn save_data(scratch: &Scratch, name: &str, label: impl Fn(usize, i64) -> i64) {
    let x = uniform(&[300, 2], 1.0, 1);
    let labels: Vec<i64> = x
        .to_f32()
        .chunks(2)
        .enumerate()
        .map(|(at, row)| label(at, i64::from(row[0] < 0.0)))
        .collect();
    batch(&[("x", x), ("labels", Tensor::vector(&labels))])
        .save_npz(scratch.path(name))
        .unwrap();
}

/// Writes the artifacts of a language model with this vocabulary to `lm`, and these ids with labels
/// to `ids.npz`.
fn save_language_model(scratch: &Scratch, vocabulary: usize, ids: &Tensor) {
    let constants = [
        ("table", uniform(&[vocabulary, 4], 1.0, 1)),
        ("w", uniform(&[4, vocabulary], 1.0, 2)),
    ];
    let nodes = ["e = Gather table ids", "y = MatMul e w"].map(node);
    let input = ValueInfo::new("ids", DType::Int64, [Extent::Unknown, Extent::Unknown]);
    scratch.write(
        "lm.onnx",
        bytes(&with_inputs(model(&[], &constants, nodes), [input])),
    );
    let labels = Tensor::from_i64(ids.shape(), vec![1; ids.len()]);
    batch(&[("ids", ids.clone()), ("labels", labels)])
        .save_npz(scratch.path("ids.npz"))
        .unwrap();
    scratch.succeeds("qat-gen lm.onnx --out lm");
}

#[test]
fn a_refused_finetune_keeps_its_input_and_earlier_artifacts() {
    let scratch = scratch();
    scratch.succeeds("qat-gen model.onnx --out o.onnx.qat-run");
    let line = "qat finetune o.onnx.qat-run/source_model.onnx --data batch.npz --out o.onnx";
    scratch.fails(line, &["an input of this command"]);
    scratch.fails(
        "qat finetune m.onnx --data d.npz --out o.onnx --exclude typo",
        &["typo"],
    );
    scratch.fails(
        "qat finetune m.onnx --data d.npz --out p.onnx --artifacts new/a --freeze typo",
        &["typo"],
    );
    scratch.fails(
        "qat finetune m.onnx --data d.npz --out typo/p.onnx",
        &["does not exist"],
    );
    assert!(
        ["new", "typo"]
            .iter()
            .all(|name| !scratch.path(name).exists())
    );
}

#[test]
fn files_that_we_did_not_write_are_not_replaced() {
    let scratch = scratch();
    let theirs = repository("tests/fixtures/ort/mlp_qdq");
    for name in [
        "training_model.onnx",
        "checkpoint.safetensors",
        "trained.safetensors",
    ] {
        for folder in ["mine", "o.onnx.qat-run"] {
            fs::create_dir_all(scratch.path(folder)).unwrap();
            scratch.write(&format!("{folder}/{name}"), "the user's own");
        }
        for line in [
            "qat-gen m.onnx --out mine --overwrite",
            &format!("qat import {} --out mine", theirs.display()),
            "qat finetune m.onnx --data d.npz --out o.onnx --artifacts mine --overwrite",
            "qat finetune m.onnx --data d.npz --out o.onnx",
        ] {
            scratch.fails(line, &[name, "qat did not write"]);
        }
        for folder in ["mine", "o.onnx.qat-run"] {
            fs::remove_dir_all(scratch.path(folder)).unwrap();
        }
    }
}

#[test]
fn the_external_data_of_a_renamed_model_is_not_replaced() {
    let scratch = Scratch::new();
    let source = repository("tests/corpus/external_data/model.onnx");
    scratch.succeeds(&format!("qat-gen {} --out a", source.display()));
    scratch.succeeds("qat export a --out o.onnx");
    scratch.succeeds("qat export a --out o.onnx");
    fs::rename(scratch.path("o.onnx"), scratch.path("first.onnx")).unwrap();
    scratch.fails(
        "qat export a --out o.onnx",
        &["o.onnx.data", "another model"],
    );
}

#[test]
fn new_artifacts_do_not_orphan_a_trained_checkpoint() {
    let scratch = scratch();
    scratch.succeeds("qat train a --data d.npz");
    scratch.succeeds("qat-gen m.onnx --out a");
    scratch.fails(
        "qat-gen model.onnx --out a",
        &["a/trained.safetensors", "--overwrite"],
    );
    scratch.fails(
        "qat finetune m.onnx --data d.npz --out o.onnx --artifacts a --resume",
        &["--overwrite"],
    );
    assert!(
        scratch
            .succeeds("qat export a")
            .contains("trained for 10 steps")
    );
    scratch.succeeds("qat-gen model.onnx --out a --overwrite");
    scratch.succeeds("qat train a --data batch.npz");
}

#[test]
fn finetune_holds_its_lock_from_its_first_word_to_its_end() {
    let scratch = scratch();
    let mut options = qat::FinetuneOptions::default();
    options.train.steps = Some(2);
    let data = Dataset::open(scratch.path("d.npz")).unwrap();
    let mut is_first = true;
    let intrude = |event: Event| {
        let is_last_step = matches!(event, Event::Step(progress) if progress.step == 2);
        let is_due = is_first || is_last_step;
        is_first = false;
        if is_due {
            scratch.fails(
                "qat finetune m.onnx --data d.npz --out o.onnx --exclude typo",
                &["another run is using"],
            );
        }
    };
    qat::finetune(
        &scratch.path("m.onnx"),
        &data,
        scratch.path("o.onnx"),
        &device(),
        &options,
        intrude,
    )
    .unwrap();
    assert!(scratch.path("o.onnx").exists() && !scratch.path("o.onnx.qat-run").exists());
}

#[test]
fn bad_labels_and_token_ids_are_named_before_the_first_step() {
    let scratch = scratch();
    save_data(
        &scratch,
        "bad.npz",
        |at, label| if at == 287 { 2 } else { label },
    );
    for line in [
        "qat train a --data bad.npz --no-shuffle --steps 1",
        "qat train a --data d.npz --eval-data bad.npz",
        "qat finetune m.onnx --data bad.npz --steps 1 --out o.onnx",
        "qat eval m.onnx --data bad.npz",
    ] {
        scratch.fails(
            line,
            &["bad.npz, sample 287", "the label 2 is out of range"],
        );
    }
    save_language_model(
        &scratch,
        9,
        &Tensor::from_i64(&[3, 2], vec![0, 1, 2, 3, 4, 9]),
    );
    scratch.fails(
        "qat train lm --data ids.npz --no-shuffle --batch-size 1 --steps 1",
        &["sample 2 of 'ids'", "9"],
    );
}

#[test]
fn a_run_saves_by_the_clock_and_ends_with_the_same_bits() {
    let scratch = scratch();
    scratch.succeeds("qat-gen m.onnx --out calm");
    let data = Dataset::open(scratch.path("d.npz")).unwrap();
    let mut saved_steps = Vec::new();
    for (folder, interval) in [
        ("calm", TrainOptions::default().save_interval),
        ("a", Duration::ZERO),
    ] {
        let mut options = TrainOptions::default();
        options.save_interval = interval;
        let checkpoint = scratch.path(folder).join("trained.safetensors");
        let look = |event: Event| {
            if matches!(event, Event::Step(progress) if progress.step == progress.total_steps) {
                saved_steps.push(
                    CheckpointState::load(&checkpoint)
                        .ok()
                        .map(|state| state.step()),
                );
            }
        };
        Trainer::new(scratch.path(folder), &device())
            .unwrap()
            .fit_with(&data, &options, look)
            .unwrap();
    }
    assert!(
        matches!(saved_steps[..], [None, Some(1..10)]),
        "{saved_steps:?}"
    );
    assert!(files(&scratch.path("a")) == files(&scratch.path("calm")));
}

#[cfg(target_os = "linux")]
#[test]
fn an_error_that_leaves_the_state_good_saves_it_to_resume_with_the_same_bits() {
    let scratch = scratch();
    scratch.succeeds("qat-gen m.onnx --out calm");
    for flags in [
        "",
        " --eval-data d.npz --eval-every 1 --keep-best --average-steps 3",
    ] {
        scratch.succeeds(&format!("qat train calm --data d.npz --overwrite{flags}"));
        let failed = scratch.call(&format!(
            "qat train a --data d.npz --overwrite --metrics /dev/full{flags}"
        ));
        let message = String::from_utf8_lossy(&failed.stderr);
        assert!(
            failed.status.code() == Some(1) && message.contains("the run was saved after step 1"),
            "{message}"
        );
        scratch.succeeds(&format!("qat train a --data d.npz --resume{flags}"));
        assert!(
            files(&scratch.path("a")) == files(&scratch.path("calm")),
            "{flags}"
        );
    }
}

#[test]
fn a_state_that_scores_far_worse_than_its_start_is_not_handed_over() {
    let scratch = scratch();
    save_data(&scratch, "swapped.npz", |_, label| 1 - label);
    let ruin = "qat train a --data swapped.npz --eval-data d.npz --lr 1 --epochs 3";
    scratch.fails(
        ruin,
        &[
            "far worse",
            "the accuracy on the eval data went from 1.0000 to 0.",
            "--keep-best",
        ],
    );
    scratch.fails(
        &format!("{ruin} --metric loss"),
        &["far worse", "the loss on the eval data"],
    );

    assert_eq!(
        scratch
            .call(&format!("{ruin} --save-every 10"))
            .status
            .code(),
        Some(1)
    );
    scratch.fails("qat export a", &["a/trained.safetensors is far worse"]);
    scratch.succeeds(&format!("{ruin} --keep-best --overwrite"));
    assert_eq!(
        scratch.json("qat eval a --data d.npz --json")["accuracy"],
        1.0
    );
    scratch.succeeds("qat export a");
}

#[cfg(target_os = "linux")]
#[test]
fn a_batch_that_does_not_fit_in_memory_is_split_and_gives_the_same_update() {
    let scratch = Scratch::new();
    // The hidden values of all samples take 320 MB.
    let constants = [
        ("w", uniform(&[4, 2000], 1.0, 1)),
        ("head", uniform(&[2000, 2], 0.02, 2)),
    ];
    let nodes = ["h = MatMul x w", "r = Relu h", "y = MatMul r head"].map(node);
    scratch.write("m.onnx", bytes(&model(&[1250, 4], &constants, nodes)));
    let arrays = [
        ("x", uniform(&[32, 1250, 4], 1.0, 3)),
        ("labels", Tensor::from_i64(&[32, 1250], vec![1; 40_000])),
    ];
    batch(&arrays).save_npz(scratch.path("d.npz")).unwrap();
    scratch.succeeds("qat-gen m.onnx --out a --optimizer sgd");
    let line = "qat train a --data d.npz --eval-data d.npz --lr 0.001 \
        --overwrite --device cpu --threads 1";
    let weights = || {
        CheckpointState::load(scratch.path("a/trained.safetensors"))
            .unwrap()
            .parameter("head")
            .unwrap()
            .to_f32()
    };
    let limited = scratch.call_limited("-v 550000", line);
    let message = String::from_utf8_lossy(&limited.stderr);
    assert!(
        limited.status.success() && message.contains("runs in parts"),
        "{message}"
    );
    let split = weights();
    scratch.succeeds(line);
    crate::support::assert_close("the weights", &split, &weights(), 1e-4, 0.0);
}

#[cfg(target_os = "linux")]
#[test]
fn running_out_of_memory_anywhere_is_an_error_and_no_abort() {
    let scratch = Scratch::new();
    let weight = Tensor::zeros(DType::Float32, &[4096, 4096]);
    scratch.write(
        "wide.onnx",
        bytes(&model(&[4096], &[("w", weight)], [node("y = MatMul x w")])),
    );
    batch(&[("x", uniform(&[1, 4096], 1.0, 1))])
        .save_npz(scratch.path("d.npz"))
        .unwrap();
    let line = "qat quantize wide.onnx --data d.npz --out o.onnx --device cpu --threads 1";
    let codes = [250, 300, 350].map(|megabytes| {
        scratch
            .call_limited(&format!("-v {megabytes}000"), line)
            .status
            .code()
    });
    assert!(
        codes.contains(&Some(1)) && codes.iter().all(|code| matches!(code, Some(0 | 1))),
        "{codes:?}"
    );
}

#[test]
fn a_run_that_a_sample_has_stopped_resumes_once_that_alone_is_mended() {
    let scratch = Scratch::new();
    let nodes = ["h = Mul x w", "y = Sqrt h"].map(node);
    scratch.write(
        "m.onnx",
        bytes(&model(
            &[2],
            &[("w", Tensor::from_f32(&[2], vec![1.0, 2.0]))],
            nodes,
        )),
    );
    let save = |changes: &[(usize, f32)]| {
        let mut values = vec![1.0; 40];
        for &(sample, value) in changes {
            values[2 * sample] = value;
        }
        let arrays = [
            ("x", Tensor::from_f32(&[20, 2], values)),
            ("target", uniform(&[20, 2], 1.0, 1)),
        ];
        batch(&arrays).save_npz(scratch.path("d.npz")).unwrap();
    };
    let train = |folder: &str| {
        format!("qat train {folder} --data d.npz --batch-size 2 --no-shuffle --lr 0.01 --resume")
    };
    for name in ["a", "calm"] {
        scratch.succeeds(&format!("qat-gen m.onnx --out {name} --loss mse"));
    }

    save(&[(13, -1.0)]);
    let message = String::from_utf8(scratch.call(&train("a")).stderr).unwrap();
    assert!(
        message.contains("the loss is NaN") && message.contains("saved after step 6"),
        "{message}"
    );
    save(&[(13, 3.0), (2, 3.0)]);
    scratch.fails(&train("a"), &["--data was"]);
    save(&[(13, 3.0)]);
    for name in ["a", "calm"] {
        scratch.succeeds(&train(name));
    }
    assert!(files(&scratch.path("a")) == files(&scratch.path("calm")));
}

#[test]
fn trials_and_held_back_samples_are_drawn_from_those_that_count() {
    let scratch = scratch();
    let x = uniform(&[300, 2], 1.0, 1);
    for counted in [3, 30] {
        let weights = Tensor::from_f32(
            &[300],
            (0..300).map(|row| f32::from(row < counted)).collect(),
        );
        let arrays = [
            ("x", x.clone()),
            ("labels", Tensor::vector(&[0, 1].repeat(150))),
            ("sample_weight", weights),
        ];
        batch(&arrays)
            .save_npz(scratch.path("weighted.npz"))
            .unwrap();
        save_data(&scratch, "ignored.npz", |row, label| {
            if row < counted { label } else { -100 }
        });
        for data in ["weighted.npz", "ignored.npz"] {
            let outcome = scratch.json(&format!(
                "qat finetune m.onnx --data {data} --steps 40 --out o.onnx --json"
            ));
            assert_eq!(
                outcome["trained"]["evaluation"]["samples"],
                if counted == 3 { 300 } else { 3 }
            );
        }
    }
}
