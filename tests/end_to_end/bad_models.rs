//! Tests that models that are damaged or past the limits are refused quickly, under a memory cap.
#![cfg(unix)]

use std::os::unix::fs::symlink;
use std::{fs, thread};

use qat_graph::{DType, Encoding, Graph, Model, Tensor};

use crate::support::{Scratch, batch, bytes, model, node, noise, random, repository};

/// The `ulimit` arguments that cap memory at 4 GiB, given in KiB, and end a hang after 20 CPU
/// seconds.
const CAP: &str = "-v 4194304; ulimit -t 20";
/// The command that runs the model under test.
const RUN: &str = "qat run m.onnx --data d.npz --out o.npz --device cpu --threads 2";

/// Returns a folder with four samples of two features, and their targets, in `d.npz`.
fn with_data() -> Scratch {
    let scratch = Scratch::new();
    batch(&[("x", noise(&[4, 2])), ("target", noise(&[4, 2]))])
        .save_npz(scratch.path("d.npz"))
        .unwrap();
    scratch
}

/// Asserts that a command line, run under [`CAP`], exits with 1 and prints all of `parts`.
#[track_caller]
fn assert_refused(scratch: &Scratch, line: &str, parts: &[&str]) {
    let output = scratch.call_limited(CAP, line);
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code() == Some(1) && parts.iter().all(|part| message.contains(part)),
        "{message}"
    );
}

#[test]
fn five_hundred_damaged_models_run_or_are_refused() {
    let scratch = Scratch::new();
    let mut random = random(7);
    let mut refused = 0;
    for case in [
        "ort_defaults",
        "opset_11",
        "blocked_int4",
        "zero_point_constant_node",
        "ort_unet",
    ] {
        let folder = repository("tests/corpus").join(case);
        let whole = fs::read(folder.join("model.onnx")).unwrap();
        fs::copy(folder.join("batch.npz"), scratch.path("d.npz")).unwrap();
        for _ in 0..100 {
            let mut damaged = whole.clone();
            let at = random(whole.len());
            if random(10) == 0 {
                damaged.truncate(at)
            } else {
                damaged[at] ^= 1 + random(255) as u8
            }
            scratch.write("m.onnx", &damaged);
            let output = scratch.call_limited(CAP, RUN);
            assert!(
                matches!(output.status.code(), Some(0 | 1)),
                "{case}, byte {at}: {output:?}"
            );
            refused += usize::from(!output.status.success());
        }
    }
    assert!((100..500).contains(&refused), "{refused}");
}

#[test]
fn malformed_graphs_and_those_past_the_limits_are_refused_by_name() {
    let scratch = with_data();
    let sizes = |sizes: &[i64]| [("shape", Tensor::vector(sizes))];
    let mut twice = model(&[2], &[], [node("y = Neg x")]);
    twice.graph.inputs.push(twice.graph.inputs[0].clone());
    let nested = |depth: usize| {
        let branch = |inner: Graph, _| {
            let choice = node("y = If yes")
                .with("then_branch", inner)
                .with("else_branch", model(&[], &[], [node("y = Neg x")]).graph);
            Graph {
                inputs: Vec::new(),
                ..model(&[], &[], [choice]).graph
            }
        };
        let graph = (0..depth).fold(model(&[], &[], [node("y = Neg x")]).graph, branch);
        model(
            &[2],
            &[("yes", Tensor::zeros(DType::Bool, &[]))],
            graph.nodes,
        )
    };
    let cases: [(Model, &[&str]); 7] = [
        (
            model(&[2], &[], ["a = Add x y", "y = Neg a"].map(node)),
            &["cycle"],
        ),
        (
            model(&[2], &[], ["y = Neg x", "y = Abs x"].map(node)),
            &["'y'", "already defined"],
        ),
        (twice, &["two inputs are named 'x'"]),
        (
            model(
                &[2],
                &sizes(&[1 << 40, 1 << 40, 1, 2]),
                [node("y = Expand x shape")],
            ),
            &["Expand", "too large"],
        ),
        (
            model(
                &[2],
                &sizes(&[1 << 30, 1, 2]),
                ["e = Expand x shape", "y = Exp e"].map(node),
            ),
            &["takes 32768 MiB"],
        ),
        (
            model(&[2], &sizes(&[1; 40]), [node("y = Expand x shape")]),
            &["40 axes", "limit is 32"],
        ),
        (nested(40), &["nest deeper than the limit of 30"]),
    ];
    for (bad, parts) in cases {
        // Unoptimized, the writer outgrows a test's stack on nesting that no reader would pass to
        // it.
        let writer = thread::Builder::new()
            .stack_size(16 << 20)
            .spawn(move || bytes(&bad));
        scratch.write("m.onnx", writer.unwrap().join().unwrap());
        assert_refused(&scratch, RUN, parts);
    }
    assert!(qat_onnx::from_bytes(&bytes(&nested(30))).is_ok());

    // These bytes encode the sizes of `w`, and then its type. The first size becomes 3.
    let whole = bytes(&model(
        &[2],
        &[("w", noise(&[1, 2]))],
        [node("y = Mul x w")],
    ));
    let at = whole
        .windows(6)
        .position(|window| window == [8, 1, 8, 2, 16, 1])
        .unwrap();
    scratch.write("m.onnx", [&whole[..at], &[8, 3], &whole[at + 2..]].concat());
    assert_refused(&scratch, RUN, &["'w'", "holds 8 bytes", "needs 24"]);
}

#[test]
fn a_step_that_cannot_fit_even_in_parts_says_how_much_it_needs() {
    let scratch = with_data();
    // Each value of one sample takes 1 GiB, and the backward pass needs them all.
    let constants = [
        ("w", noise(&[1, 2])),
        ("shape", Tensor::vector(&[1 << 27, 1, 2])),
        ("first", Tensor::vector(&[0])),
        ("m", noise(&[2, 2])),
    ];
    let layers = [
        "h = Mul x w",
        "e = Expand h shape",
        "a = MatMul e m",
        "b = MatMul a m",
        "c = MatMul b m",
        "d = MatMul c m",
    ]
    .map(node);
    let nodes = [
        &layers[..],
        &[node("y = ReduceMax d first").with("keepdims", 0)],
    ]
    .concat();
    scratch.write("m.onnx", bytes(&model(&[2], &constants, nodes)));
    scratch.succeeds("qat-gen m.onnx --out a --loss mse");
    assert_refused(
        &scratch,
        "qat train a --data d.npz --device cpu --threads 2",
        &["a step needs", "MiB", "smaller samples"],
    );
}

#[test]
fn external_data_stays_inside_the_folder_but_a_hugging_face_cache_opens() {
    let scratch = with_data();
    let mut source = model(&[2], &[("w", noise(&[2]))], [node("y = Mul x w")]);
    source.graph.initializers[0].encoding = Encoding::External;
    for name in ["blobs", "snapshots/main", "other"] {
        fs::create_dir_all(scratch.path(name)).unwrap();
    }
    let encoded = qat_onnx::encode(&source, "m.data").unwrap();
    scratch.write("blobs/1", &encoded.model);
    scratch.write("blobs/2", encoded.data.unwrap());
    symlink("../../blobs/1", scratch.path("snapshots/main/m.onnx")).unwrap();
    symlink("../../blobs/2", scratch.path("snapshots/main/m.data")).unwrap();
    scratch.succeeds("qat inspect snapshots/main/m.onnx");

    scratch.write("other/m.onnx", &encoded.model);
    symlink("../blobs/2", scratch.path("other/m.data")).unwrap();
    scratch.fails(
        "qat inspect other/m.onnx",
        &["'w'", "'m.data' is a link that leads outside"],
    );
    for location in ["../blobs/2", scratch.path("blobs/2").to_str().unwrap()] {
        scratch.write(
            "other/m.onnx",
            qat_onnx::encode(&source, location).unwrap().model,
        );
        scratch.fails(
            "qat inspect other/m.onnx",
            &[location, "outside the model's folder"],
        );
    }
}
