//! Tests that a run outlasts kills, signals, full disks, other runs and numbers that are not
//! finite.

use std::fs;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use qat_graph::{DType, Tensor};

use crate::float_models::{IMAGE, cnn, quantized, samples};
use crate::support::{
    Scratch, assert_close, batch, bytes, files, integers, model, node, noise, random, read_array,
};

/// Flags that turn on every kind of state that a run keeps between its steps.
const FLAGS: &str = "--data d.npz --eval-data d.npz --batch-size 7 --lr 0.01 --warmup-steps 5 --seed 3 \
         --threads 1 --refit --keep-best --average-steps 6 --dampening 2 --eval-every 9";

/// Returns a folder with 30 samples in `d.npz`, and a 4-bit CNN's artifacts twice: in `a` for the
/// run to interrupt, and in `calm` for an uninterrupted one.
fn scratch() -> Scratch {
    let scratch = Scratch::new();
    let images = samples(30, &IMAGE);
    scratch.write(
        "cnn.onnx",
        bytes(&quantized(&cnn(), &images, |options| {
            options.weights = Some(qat::QuantType::Int4)
        })),
    );
    images
        .with("labels", &[30], &[0, 1, 2].repeat(10))
        .unwrap()
        .save_npz(scratch.path("d.npz"))
        .unwrap();
    for name in ["a", "calm"] {
        scratch.succeeds(&format!("qat-gen cnn.onnx --learn-scales --out {name}"));
    }
    scratch
}

/// Starts a command, and waits until `m.jsonl` has more than `lines` lines or the command has
/// ended.
fn started(scratch: &Scratch, line: &str, lines: usize) -> Child {
    let mut child = scratch
        .command(line)
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let began = Instant::now();
    while lines_of(scratch) <= lines && child.try_wait().unwrap().is_none() {
        assert!(
            began.elapsed() < Duration::from_secs(300),
            "{line} makes no progress"
        );
        std::thread::sleep(Duration::from_micros(200));
    }
    child
}

/// Returns the number of steps in the metrics file `m.jsonl`.
fn lines_of(scratch: &Scratch) -> usize {
    fs::read_to_string(scratch.path("m.jsonl")).map_or(0, |text| text.lines().count())
}

/// Resumes the run in `a`, and asserts that its output and files equal an uninterrupted run's.
#[track_caller]
fn assert_ends_as_the_calm_run(scratch: &Scratch, flags: &str) {
    let calm = scratch.succeeds(&format!("qat train calm {flags} --metrics calm.jsonl"));
    let resumed = scratch.succeeds(&format!("qat train a {flags} --metrics m.jsonl --resume"));
    assert_eq!(resumed, calm.replace("calm", "a"));
    assert!(files(&scratch.path("a")) == files(&scratch.path("calm")));
    assert!(scratch.read("m.jsonl") == scratch.read("calm.jsonl"));
}

#[cfg(unix)]
#[test]
fn a_run_that_is_killed_again_and_again_ends_with_the_bits_of_a_calm_one() {
    // A software GPU takes seconds to start.
    let kills = if crate::support::device().to_string().starts_with("cpu") {
        50
    } else {
        2
    };
    let scratch = scratch();
    let flags = format!("{FLAGS} --steps {}", 12 * kills);
    let mut random = random(1);
    for _ in 0..kills {
        // Some are killed as they start, and the others within a step or a save.
        let line = format!("qat train a {flags} --metrics m.jsonl --save-every 1 --resume");
        let mut child = started(
            &scratch,
            &line,
            (lines_of(&scratch) + random(5)).saturating_sub(1),
        );
        std::thread::sleep(Duration::from_micros(random(3000) as u64));
        child.kill().unwrap();
        let output = child.wait_with_output().unwrap();
        assert!(
            matches!(output.status.code(), None | Some(0)),
            "it failed by itself: {output:?}"
        );
    }
    assert!(lines_of(&scratch) > 0);
    assert_ends_as_the_calm_run(&scratch, &flags);
    scratch.succeeds(&format!("qat train a {flags} --resume"));
    assert!(files(&scratch.path("a")) == files(&scratch.path("calm")));
}

#[cfg(unix)]
#[test]
fn a_signal_saves_the_run_and_no_second_run_can_share_its_folder() {
    let scratch = scratch();
    let flags = "--data d.npz --schedule constant --threads 1";
    for signal in ["INT", "TERM", "HUP"] {
        let child = started(
            &scratch,
            &format!("qat train a {flags} --steps 99999999 --metrics m.jsonl --resume"),
            lines_of(&scratch),
        );
        let refusals = [
            "qat train a --data d.npz --overwrite",
            "qat-gen cnn.onnx --out a",
        ]
        .map(|line| scratch.call(line));
        std::process::Command::new("sh")
            .args(["-c", &format!("kill -{signal} {}", child.id())])
            .status()
            .unwrap();
        let output = child.wait_with_output().unwrap();
        assert!(refusals.iter().all(|refusal| {
            String::from_utf8_lossy(&refusal.stderr).contains("another run is using a")
        }));
        let message = String::from_utf8_lossy(&output.stderr);
        let steps = lines_of(&scratch);
        assert!(
            output.status.code() == Some(1)
                && message.contains(&format!("stopped after step {steps} of")),
            "{message}"
        );
        assert_eq!(
            qat::CheckpointState::load(scratch.path("a/trained.safetensors"))
                .unwrap()
                .step(),
            steps as u64
        );
    }
}

#[cfg(unix)]
#[test]
fn a_hang_up_changes_nothing_under_nohup() {
    let scratch = scratch();
    let script = format!(
        "trap '' HUP; exec {} train a --data d.npz --steps 300 --metrics m.jsonl",
        env!("CARGO_BIN_EXE_qat")
    );
    let mut shell = std::process::Command::new("sh");
    let mut child = shell
        .args(["-c", &script])
        .current_dir(scratch.path(""))
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    while lines_of(&scratch) < 2 && child.try_wait().unwrap().is_none() {
        std::thread::sleep(Duration::from_micros(200));
    }
    std::process::Command::new("sh")
        .args(["-c", &format!("kill -HUP {}", child.id())])
        .status()
        .unwrap();
    assert!(child.wait().unwrap().success() && lines_of(&scratch) == 300);
}

#[test]
fn resuming_says_what_differs_and_only_a_constant_rate_can_run_longer() {
    let scratch = scratch();
    scratch.succeeds("qat train a --data d.npz --steps 3 --resume");
    let fails = |flags: &str, parts: &[&str]| {
        scratch.fails(&format!("qat train a --resume {flags}"), parts)
    };
    fails(
        "--data d.npz --steps 3 --lr 0.5 --seed 1",
        &["--lr was 0.0001, and is now 0.5", "--seed was 0"],
    );
    fails(
        "--data d.npz --steps 4",
        &["the number of steps was 3, and is now 4", "--overwrite"],
    );
    samples(30, &IMAGE)
        .with("labels", &[30], &[1; 30])
        .unwrap()
        .save_npz(scratch.path("e.npz"))
        .unwrap();
    fails(
        "--data e.npz --steps 3",
        &["--data was 30 samples with the checksum"],
    );
    scratch.fails("qat train a --data d.npz", &["--resume", "--overwrite"]);
    let path = scratch.path("a/trained.safetensors");
    qat::CheckpointState::load(&path)
        .unwrap()
        .save(&path)
        .unwrap();
    fails("--data d.npz --steps 3", &["holds no run"]);

    fs::copy(scratch.path("d.npz"), scratch.path("moved.npz")).unwrap();
    scratch.succeeds(
        "qat train a --data moved.npz --schedule constant \
        --steps 3 --overwrite --metrics m.jsonl",
    );
    assert_ends_as_the_calm_run(
        &scratch,
        "--data d.npz --schedule constant --batch-size 32 --steps 7",
    );
}

#[test]
fn a_damaged_or_newer_checkpoint_is_refused_by_name() {
    let scratch = Scratch::generated();
    scratch.succeeds("qat train a --data batch.npz");
    for name in ["a/trained.safetensors", "a/checkpoint.safetensors"] {
        let mut damaged = scratch.read(name);
        *damaged.last_mut().unwrap() ^= 1;
        scratch.write(name, damaged);
        scratch.fails("qat train a --data batch.npz --resume", &[name, "checksum"]);
    }
    scratch.fails("qat export a", &["a/trained.safetensors", "checksum"]);
    let manifest = String::from_utf8(scratch.read("a/qat_manifest.json")).unwrap();
    scratch.write(
        "a/qat_manifest.json",
        manifest.replace("\"format_version\": 1", "\"format_version\": 77"),
    );
    scratch.fails(
        "qat export a",
        &["qat_manifest.json", "version 77", "up to 1"],
    );
}

#[cfg(unix)]
#[test]
fn a_full_disk_is_found_before_the_first_step_and_leaves_the_last_good_file() {
    let scratch = Scratch::generated();
    scratch.succeeds("qat train a --data batch.npz");
    let before = files(&scratch.path("a"));
    let output = scratch.call_limited(
        "-f 2",
        "qat train a --data batch.npz --steps 9 --save-every 2 --overwrite --device cpu",
    );
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code() == Some(1)
            && message.contains("cannot write a/trained.safetensors: there is no room")
            && !message.contains("step 1"),
        "{message}"
    );
    assert!(files(&scratch.path("a")) == before);
}

#[test]
fn a_loss_or_gradient_that_is_not_finite_names_the_step_and_the_tensor_and_reaches_no_weight() {
    let scratch = Scratch::new();
    let nodes = ["h = Mul x w", "root = Sqrt h", "y = Neg root"].map(node);
    scratch.write(
        "m.onnx",
        bytes(&model(
            &[2],
            &[("w", Tensor::from_f32(&[2], vec![1.0, 2.0]))],
            nodes,
        )),
    );
    scratch.succeeds("qat-gen m.onnx --out a --loss mse");
    for (bad, cause) in [
        (-1.0, "affected is 'root', with NaN"),
        (0.0, "the gradient of 'w' holds"),
    ] {
        let inputs = Tensor::from_f32(&[3, 2], vec![1.0, 1.0, 1.0, 1.0, 1.0, bad]);
        batch(&[("x", inputs), ("target", noise(&[3, 2]))])
            .save_npz(scratch.path("d.npz"))
            .unwrap();
        let output = scratch.call(
            "qat train a --data d.npz --batch-size 1 --no-shuffle --save-every 1 --overwrite",
        );
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(1)
                && message.contains("step 3, on d.npz")
                && message.contains(cause),
            "{message}"
        );
        let saved = qat::CheckpointState::load(scratch.path("a/trained.safetensors")).unwrap();
        assert!(
            saved.step() == 2
                && saved
                    .parameter("w")
                    .unwrap()
                    .to_f32()
                    .iter()
                    .all(|w| w.is_finite())
        );
    }
}

#[test]
fn a_batch_in_parts_gives_the_same_update() {
    let scratch = Scratch::new();
    let labels = integers(DType::Int64, &[8], &[-100, -100, -100, 1, 2, -100, 4, 5]);
    batch(&[
        ("input", read_array(&scratch.path("batch.npz"), "input")),
        ("labels", labels),
    ])
    .save_npz(scratch.path("d.npz"))
    .unwrap();
    scratch.succeeds("qat-gen model.onnx --out a --optimizer sgd --learn-scales");
    let [start, whole, parts] = ["--lr 0", "--lr 0.1", "--lr 0.1 --accumulate 3"].map(|flags| {
        scratch.succeeds(&format!("qat train a --data d.npz --overwrite {flags}"));
        let state = qat::CheckpointState::load(scratch.path("a/trained.safetensors")).unwrap();
        qat::Module::new(scratch.path("a"), &state)
            .unwrap()
            .contiguous_parameters(true)
            .unwrap()
    });
    let change = |end: &[f32]| {
        end.iter()
            .zip(&start)
            .map(|(end, start)| end - start)
            .collect::<Vec<_>>()
    };
    assert_close("the update", &change(&parts), &change(&whole), 1e-4, 0.0);
}

#[test]
fn finetune_goes_on_beside_its_output_and_leaves_nothing_there() {
    let scratch = scratch();
    let flags = "cnn.onnx --data d.npz --steps 120 --batch-size 8 --threads 1 --save-every 1";
    let mut child = started(
        &scratch,
        &format!("qat finetune {flags} --out out.onnx --metrics m.jsonl"),
        2,
    );
    child.kill().unwrap();
    child.wait().unwrap();
    let resumed = scratch.succeeds(&format!(
        "qat finetune {flags} --out out.onnx --resume --json"
    ));
    assert_eq!(
        resumed,
        scratch.succeeds(&format!("qat finetune {flags} --out calm.onnx --json"))
    );
    assert!(
        scratch.read("out.onnx") == scratch.read("calm.onnx")
            && !scratch.path("out.onnx.qat-run").exists()
    );
}

#[test]
fn finetune_goes_on_with_the_model_that_it_has_quantized_unless_the_options_change() {
    let scratch = Scratch::new();
    scratch.write("float.onnx", bytes(&cnn()));
    samples(200, &IMAGE)
        .save_npz(scratch.path("d.npz"))
        .unwrap();
    let command = "qat finetune float.onnx --data d.npz --steps 120 --batch-size 8 --threads 1 \
                   --save-every 1 --weights int4 --strict --calibration-samples 100";
    let mut child = started(
        &scratch,
        &format!("{command} --out out.onnx --metrics m.jsonl"),
        2,
    );
    child.kill().unwrap();
    child.wait().unwrap();
    let resume = format!("{command} --out out.onnx --resume");
    let refusal = scratch.call(&format!("{resume} --per-tensor"));
    assert!(
        refusal.status.code() == Some(1)
            && String::from_utf8_lossy(&refusal.stderr).contains("--overwrite")
    );

    // Only quantizing says that it leaves samples out.
    let is_quantizing = |line: &str| {
        let output = scratch.call(line);
        assert!(output.status.success(), "{output:?}");
        String::from_utf8_lossy(&output.stderr).contains("calibrating on")
    };
    assert!(!is_quantizing(&resume));
    assert!(is_quantizing(&format!("{command} --out calm.onnx")));
    assert!(scratch.read("out.onnx") == scratch.read("calm.onnx"));
}
