//! Tests of what reaches a terminal or a pipe.

use qat_graph::Tensor;

use crate::support::{Scratch, batch, bytes, model, node, uniform};

#[test]
fn names_cannot_steer_the_terminal_and_json_keeps_them() {
    let scratch = Scratch::new();
    let name = "y\u{1b}[31m\u{9b}\u{7}\r\u{202e}\nerror: forged";
    let mut layer = node("y = MatMul x w");
    layer.outputs[0] = name.into();
    scratch.write(
        "m.onnx",
        bytes(&model(&[4], &[("w", uniform(&[4, 3], 1.0, 1))], [layer])),
    );
    batch(&[
        ("x", uniform(&[30, 4], 1.0, 2)),
        ("labels", Tensor::vector(&[0, 1, 2].repeat(10))),
    ])
    .save_npz(scratch.path("d.npz"))
    .unwrap();
    for line in [
        "qat inspect m.onnx",
        "qat inspect m.onnx --json",
        "qat finetune m.onnx --data d.npz --steps 2 --out o.onnx",
        "qat-gen m.onnx --out a --class-axis 5",
    ] {
        let output = scratch.call(line);
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(text.contains("y\\u001b[31m\\u009b"), "{line}: {text}");
        assert!(
            !text.contains(['\u{1b}', '\u{9b}', '\u{7}', '\r', '\u{202e}']),
            "{line}: {text}"
        );
        assert!(
            !text.lines().any(|line| line.starts_with("error: forged")),
            "{line}: {text}"
        );
    }
    assert_eq!(
        scratch.json("qat inspect m.onnx --json")["outputs"][0]["name"],
        name
    );
}

#[cfg(unix)]
#[test]
fn a_file_on_stdout_arrives_whole() {
    let scratch = Scratch::generated();
    for line in [
        "qat export a --out",
        "qat finetune model.onnx --data batch.npz --steps 2 --out",
        "qat run model.onnx --data batch.npz --out",
    ] {
        scratch.succeeds(&format!("{line} file"));
        let piped = scratch.call(&format!("{line} /dev/stdout"));
        assert!(
            piped.status.success() && piped.stdout == scratch.read("file"),
            "{line}"
        );
    }
}
