//! Tests of what differs on a GPU: replayed steps, errors that arrive late, and limited memory.

use qat::{CheckpointState, Device, DeviceKind, DeviceOptions, Module, Optimizer};
use qat_graph::{DType, Tensor};

use crate::support::{
    Opened, Scratch, assert_close, batch, bytes, integers, model, node, noise, options,
};

/// Opens a device of this kind.
fn open(kind: DeviceKind) -> Device {
    let mut options = DeviceOptions::default();
    options.kind = kind;
    Device::new(&options).unwrap()
}

/// Builds a float classifier with 6 features and 4 classes.
fn classifier() -> qat_graph::Model {
    let nodes = [
        node("h = Gemm x w b"),
        node("r = Tanh h"),
        node("y = MatMul r v"),
    ];
    model(
        &[6],
        &[
            ("w", noise(&[6, 9])),
            ("b", noise(&[9])),
            ("v", noise(&[9, 4])),
        ],
        nodes,
    )
}

/// Returns a folder with the artifacts of [`classifier`] in `a`, and 50 samples in `data.npz`.
/// `spoil` may change their features and labels first.
fn with_data(spoil: impl FnOnce(&mut [f32], &mut [i64])) -> Scratch {
    let scratch = Scratch::new();
    let mut x = noise(&[50, 6]).into_f32();
    let mut labels = (0..50).map(|at| at % 4).collect::<Vec<_>>();
    spoil(&mut x, &mut labels);
    let data = batch(&[
        ("x", Tensor::from_f32(&[50, 6], x)),
        ("labels", Tensor::vector(&labels)),
    ]);
    data.save_npz(scratch.path("data.npz")).unwrap();
    scratch.write("model.onnx", bytes(&classifier()));
    scratch.succeeds("qat-gen model.onnx --out a --max-grad-norm 0.5");
    scratch
}

/// Returns one field of each line of the metrics file `m.jsonl` that has it.
fn metric(scratch: &Scratch, name: &str) -> Vec<f32> {
    let text = String::from_utf8(scratch.read("m.jsonl")).unwrap();
    let value = |line| {
        serde_json::from_str::<serde_json::Value>(line).unwrap()[name]
            .as_f64()
            .map(|value| value as f32)
    };
    text.lines().filter_map(value).collect()
}

#[test]
fn replayed_steps_follow_the_schedule_through_short_batches_and_evaluations() {
    let scratch = with_data(|_, _| {});
    let [cpu, gpu, again] = ["cpu", "wgpu", "wgpu"].map(|device| {
        let flags = "--epochs 3 --batch-size 6 --lr 0.02 --eval-data data.npz \
            --metrics m.jsonl --overwrite";
        scratch.succeeds(&format!(
            "qat train a --data data.npz {flags} --device {device}"
        ));
        let state = CheckpointState::load(scratch.path("a/trained.safetensors")).unwrap();
        [
            metric(&scratch, "loss"),
            metric(&scratch, "eval_loss"),
            state.parameter("w").unwrap().to_f32(),
        ]
    });
    assert_eq!((gpu[0].len(), gpu[1].len()), (27, 3));
    for (gpu, cpu) in gpu.iter().zip(&cpu) {
        assert_close("the run", gpu, cpu, 1e-5, 0.0);
    }
    assert_eq!(gpu, again);
}

#[test]
fn bad_data_is_found_before_the_first_step_and_a_late_error_names_its_step() {
    let line = "qat train a --data data.npz --batch-size 2 --no-shuffle --device wgpu";
    with_data(|_, labels| labels[31] = 4)
        .fails(line, &["sample 31", "the label 4 is out of range"]);
    with_data(|x, _| x[31 * 6] = f32::NAN).fails(line, &["sample 31 of 'x' holds NaN"]);

    // Tanh hides an infinity from the loss, but not from the weight's gradient.
    let scratch = with_data(|x, _| x[31 * 6] = f32::INFINITY);
    let output = scratch.call(line);
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(1), "{message}");
    for part in [
        "step 16, on data.npz",
        "the gradient of 'w' holds NaN",
        "saved after step 15",
    ] {
        assert!(message.contains(part), "{message}");
    }
    assert_eq!(scratch.json("qat inspect a --json")["trained_steps"], 15);
}

#[test]
fn a_state_moves_between_devices_and_outputs_outlive_replays() {
    let data = batch(&[
        ("x", noise(&[5, 6])),
        ("labels", integers(DType::Int64, &[5], &[0, 1, 2, 3, 0])),
    ]);
    let [mixed, plain] = [DeviceKind::Wgpu, DeviceKind::Cpu].map(|first| {
        let opened = Opened::new(&bytes(&classifier()), &options(|_| {}));
        for kind in [first, DeviceKind::Cpu, first] {
            let mut module = Module::on_device(&opened.folder, &opened.state, &open(kind)).unwrap();
            let mut optimizer = Optimizer::new(&module).unwrap();
            for step in 0..8 {
                // The earlier gradients must survive the run that is added to them.
                let accumulated_batches = if step == 6 { 3 } else { 1 };
                for _ in 0..accumulated_batches {
                    module.train_step(&data).unwrap();
                }
                optimizer.step().unwrap();
                module.lazy_reset_grad();
            }
            opened.state.set_parameter("b", &[0.25; 9]).unwrap();
        }
        [
            opened.parameter("w"),
            opened.parameter("w_exp_avg_sq"),
            opened.gradient("v"),
        ]
    });
    for (mixed, plain) in mixed.iter().zip(&plain) {
        assert_close("the state", mixed, plain, 1e-5, 0.0);
    }
}

#[test]
fn a_gradient_that_is_not_finite_changes_nothing_and_training_can_go_on() {
    let opened = Opened::new(&bytes(&classifier()), &options(|_| {}));
    let mut module =
        Module::on_device(&opened.folder, &opened.state, &open(DeviceKind::Wgpu)).unwrap();
    let mut optimizer = Optimizer::new(&module).unwrap();
    let mut step = |first: f32| {
        let x = Tensor::from_f32(&[1, 6], vec![first, 0.1, 0.2, 0.3, 0.4, 0.5]);
        module.lazy_reset_grad();
        module
            .train_step(&batch(&[("x", x), ("labels", Tensor::vector(&[1]))]))
            .unwrap();
        optimizer.step()
    };
    for _ in 0..5 {
        step(1.0).unwrap();
    }
    let before = opened.parameter("v");
    assert!(
        step(f32::INFINITY)
            .unwrap_err()
            .to_string()
            .contains("the gradient of 'w'")
    );
    assert_eq!(
        (opened.parameter("v"), opened.state.step()),
        (before.clone(), 5)
    );
    step(1.0).unwrap();
    assert_ne!(opened.parameter("v"), before);
}

#[test]
fn a_tensor_beyond_the_largest_buffer_is_refused() {
    let scratch = Scratch::new();
    let shape = Tensor::vector(&[1, 1 << 16, 1 << 15]);
    let nodes = [
        node("wide = Expand x shape"),
        node("waves = Sin wide"),
        node("y = Softmax waves"),
        node("z = ReduceSum y"),
    ];
    scratch.write(
        "wide.onnx",
        bytes(&model(&[1, 1], &[("shape", shape)], nodes)),
    );
    batch(&[("x", noise(&[1, 1, 1]))])
        .save_npz(scratch.path("x.npz"))
        .unwrap();
    scratch.fails(
        "qat run wide.onnx --data x.npz --out y.npz --device wgpu",
        &["8192 MiB", "use a smaller batch size"],
    );
}
