//! Tests of odd paths, mixed-up artifacts, and models that can only be inspected.

use std::fs;

use qat_graph::Tensor;

use crate::support::{Opened, Scratch, batch, bytes, model, node, noise, repository};

#[test]
fn files_that_an_input_refers_to_are_inputs_too() {
    let scratch = Scratch::new();
    for name in ["model.onnx", "model.onnx.data", "batch.npz"] {
        fs::copy(
            repository("tests/corpus/external_data").join(name),
            scratch.path(name),
        )
        .unwrap();
    }
    scratch.fails(
        "qat run model.onnx --data batch.npz --out model.onnx.data",
        &["an input of this command"],
    );

    let images = "t10k-images-idx3-ubyte.gz";
    let labels = "t10k-labels-idx1-ubyte.gz";
    for name in ["model.onnx", images, labels] {
        fs::copy(repository("artifacts/mnist").join(name), scratch.path(name)).unwrap();
    }
    scratch.succeeds("qat-gen model.onnx --out a");
    for line in [
        format!("qat run model.onnx --data {images} --out {labels}"),
        format!("qat train a --data {images} --metrics {labels}"),
        format!("qat train a --data {images} --metrics a/trained.safetensors"),
        "qat export a --out a/../a/trained.safetensors".into(),
    ] {
        scratch.fails(&line, &["an input of this command"]);
    }
    scratch.fails("qat export a --out new/", &["name a file"]);
}

#[cfg(unix)]
#[test]
fn an_output_keeps_its_link_its_permissions_and_its_kind() {
    use std::os::unix::fs::{FileTypeExt, PermissionsExt, symlink};

    let scratch = Scratch::generated();
    scratch.write("private.onnx", "old");
    fs::set_permissions(
        scratch.path("private.onnx"),
        fs::Permissions::from_mode(0o600),
    )
    .unwrap();
    symlink("private.onnx", scratch.path("link.onnx")).unwrap();
    scratch.succeeds("qat export a --out link.onnx");
    assert!(
        scratch.path("link.onnx").is_symlink()
            && qat_onnx::read(&scratch.path("private.onnx")).is_ok()
    );
    assert_eq!(
        fs::metadata(scratch.path("private.onnx"))
            .unwrap()
            .permissions()
            .mode()
            & 0o777,
        0o600
    );

    let pipe = scratch.path("pipe");
    assert!(
        std::process::Command::new("mkfifo")
            .arg(&pipe)
            .status()
            .unwrap()
            .success()
    );
    let reader = std::thread::spawn(move || fs::read(pipe).unwrap());
    scratch.succeeds("qat export a --out pipe");
    assert!(
        fs::metadata(scratch.path("pipe"))
            .unwrap()
            .file_type()
            .is_fifo()
    );
    assert_eq!(reader.join().unwrap(), scratch.read("private.onnx"));
}

#[test]
fn files_of_other_artifacts_are_refused() {
    let scratch = Scratch::generated();
    fs::copy(
        repository("tests/corpus/ort_bert/model.onnx"),
        scratch.path("other.onnx"),
    )
    .unwrap();
    scratch.succeeds("qat-gen other.onnx --out b");
    for name in [
        "training_model.onnx",
        "eval_model.onnx",
        "optimizer_model.onnx",
        "checkpoint.safetensors",
        "qat_manifest.json",
    ] {
        let path = format!("a/{name}");
        let own = scratch.read(&format!("a/{name}"));
        scratch.write(&path, scratch.read(&format!("b/{name}")));
        scratch.fails("qat train a --data batch.npz", &["run qat-gen again"]);
        scratch.write(&path, own);
    }
}

#[test]
fn a_module_cannot_save_over_the_initial_checkpoint() {
    let opened = Opened::new(
        &repository("tests/corpus/ort_defaults/model.onnx"),
        &Default::default(),
    );
    let error = opened
        .state
        .save(opened.folder.path().join("checkpoint.safetensors"))
        .unwrap_err();
    assert!(
        error.to_string().contains("save as trained.safetensors"),
        "{error}"
    );
}

#[test]
fn data_with_only_ignored_labels_is_refused() {
    let scratch = Scratch::generated();
    for (file, labels) in [("none.npz", [-100, -100]), ("some.npz", [-100, 3])] {
        batch(&[
            ("input", noise(&[2, 32])),
            ("labels", Tensor::vector(&labels)),
        ])
        .save_npz(scratch.path(file))
        .unwrap();
    }
    scratch.fails(
        "qat train a --data none.npz",
        &["none.npz", "nothing to learn"],
    );
    scratch.succeeds("qat train a --data some.npz --batch-size 1 --no-shuffle");
}

#[test]
fn a_weight_that_is_not_finite_is_named_before_any_step() {
    let scratch = Scratch::new();
    let constants = [
        ("w", noise(&[4, 2])),
        ("b", Tensor::from_f32(&[2], vec![0.0, f32::NAN])),
    ];
    scratch.write(
        "nan.onnx",
        bytes(&model(&[4], &constants, [node("y = Gemm x w b")])),
    );
    batch(&[("x", noise(&[1, 4])), ("labels", Tensor::vector(&[0]))])
        .save_npz(scratch.path("d.npz"))
        .unwrap();
    scratch.succeeds("qat-gen nan.onnx --out a");
    scratch.fails(
        "qat train a --data d.npz",
        &["'b' holds NaN before any training"],
    );
}

#[test]
fn a_tensor_too_large_for_memory_is_an_error() {
    let scratch = Scratch::new();
    let nodes = [node("big = Expand x sizes"), node("y = Relu big")];
    scratch.write(
        "big.onnx",
        bytes(&model(
            &[1],
            &[("sizes", Tensor::vector(&[1 << 23, 1, 1 << 24]))],
            nodes,
        )),
    );
    batch(&[("x", noise(&[1, 1]))])
        .save_npz(scratch.path("one.npz"))
        .unwrap();
    scratch.fails(
        "qat run big.onnx --data one.npz --out y.npz",
        &["Expand", "does not fit in memory"],
    );
}

#[test]
fn inspect_lists_quantizers_and_parameters_beside_unsupported_nodes() {
    let scratch = Scratch::new();
    for case in [
        "ort_resnet_per_channel",
        "zero_point_omitted",
        "blocked_int4",
        "brevitas_w4a4",
        "one_q_two_dq",
    ] {
        let path = repository("tests/corpus").join(case).join("model.onnx");
        let mut model = qat_onnx::read(&path).unwrap();
        // No shape is known past the first node.
        let input = model.graph.inputs[0].name.clone();
        model.graph.rename(&input, "hidden");
        model.graph.inputs[0].name = "raw".into();
        model
            .graph
            .nodes
            .insert(0, node("hidden = example.Unknown raw"));
        model.graph.value_infos.clear();
        scratch.write("odd.onnx", bytes(&model));

        let lists = |summary: qat::Summary| {
            let quantizers = summary.quantizers.iter().map(|q| {
                let name = if q.is_weight { &q.tensor } else { &q.scale };
                format!(
                    "{name} {:?}",
                    (
                        &q.dtype,
                        q.min,
                        q.max,
                        q.axis,
                        q.block_size,
                        q.zero_point_created
                    )
                )
            });
            let mut lines: Vec<String> = quantizers.collect();
            lines.extend(summary.trained.iter().map(|tensor| format!("{tensor:?}")));
            lines.sort();
            lines
        };
        let odd = qat::inspect(scratch.path("odd.onnx")).unwrap();
        assert_eq!(odd.unsupported.len(), 1);
        assert_eq!(lists(odd), lists(qat::inspect(&path).unwrap()), "{case}");
    }
}
