//! Tests of models from real exporters and quantizers, against the recorded outputs of onnxruntime
//! and gradients of PyTorch.

use std::fs;
use std::path::Path;

use qat::{Dataset, Loss};

use crate::support::{Opened, assert_close, device, norm, options, read_array, repository};

/// Compares a case's output, loss and gradients with the recorded ones, and its untrained export
/// with its model.
fn check(case: &Path) {
    let facts: serde_json::Value =
        serde_json::from_slice(&fs::read(case.join("case.json")).unwrap()).unwrap();
    let number = |name: &str| facts[name].as_f64().unwrap() as f32;
    let what = case.display().to_string();
    let loss = match facts["loss"].as_str().unwrap() {
        "mse" => Loss::Mse,
        "l1" => Loss::L1,
        "bce-with-logits" => Loss::BceWithLogits,
        _ => Loss::CrossEntropy,
    };
    let mut opened = Opened::new(
        &case.join("model.onnx"),
        &options(|options| options.loss.kind = loss),
    );
    let data = Dataset::open(case.join("batch.npz")).unwrap();
    let batch = data
        .batches(&opened.module, usize::MAX, None)
        .unwrap()
        .next()
        .unwrap()
        .unwrap();

    let expected = |name: &str| read_array(&case.join("expected.npz"), name).into_f32();
    assert_close(
        &what,
        &opened.output(&batch),
        &expected("output"),
        number("output_tolerance"),
        0.0,
    );
    let loss = opened.module.train_step(&batch).unwrap().loss;
    assert_close(
        &what,
        &[loss],
        &[number("loss_value")],
        number("output_tolerance"),
        0.0,
    );
    let gradients: Vec<_> = opened
        .module
        .trainable_names()
        .into_iter()
        .map(|name| (expected(&format!("grad:{name}")), name))
        .collect();
    let floor = 0.01
        * gradients
            .iter()
            .map(|(gradient, _)| norm(gradient))
            .fold(0.0, f32::max);
    for (gradient, name) in &gradients {
        assert_close(
            &format!("{what}: {name}"),
            &opened.gradient(name),
            gradient,
            number("gradient_tolerance"),
            floor,
        );
    }
    assert!(
        opened.export() == qat_onnx::read(&case.join("model.onnx")).unwrap(),
        "{what}: an untrained export differs"
    );
}

#[test]
fn outputs_gradients_and_untrained_exports() {
    let cases: Vec<_> = fs::read_dir(repository("tests/corpus"))
        .unwrap()
        .map(|case| case.unwrap().path())
        .collect();
    assert!(cases.len() >= 20);
    for case in &cases {
        check(case);
    }
}

#[test]
fn a_trained_export_scores_what_training_did_folded_or_not() {
    for name in [
        "torch_qat_per_channel",
        "ort_resnet_per_channel",
        "external_data",
        "float8",
        "ort_int4_int16",
        "brevitas_w4a4",
    ] {
        let case = repository("tests/corpus").join(name);
        let device = device();
        let mut opened = Opened::new(
            &case.join("model.onnx"),
            &options(|options| options.learn_scales = true),
        );
        let data = Dataset::open(case.join("batch.npz")).unwrap();
        let before = opened.module.evaluate(&data, 64).unwrap();
        opened.train(
            &data
                .batches(&opened.module, 64, None)
                .unwrap()
                .next()
                .unwrap()
                .unwrap(),
            20,
            2e-3,
        );
        let after = opened.module.evaluate(&data, 64).unwrap();
        assert!(after.loss < before.loss, "{name}");
        for fold_weights in [false, true] {
            let path = opened.folder.path().join("out.onnx");
            let mut export = qat::ExportOptions::default();
            export.fold_weights = fold_weights;
            opened
                .module
                .export_model_for_inferencing(&path, &export)
                .unwrap();
            assert_eq!(
                qat::evaluate(&path, &data, &device, &Default::default()).unwrap(),
                after,
                "{name}"
            );
        }
    }
}

#[cfg(feature = "ndarray")]
#[test]
fn burn_ndarray_takes_the_same_step() {
    let case = repository("tests/corpus/ort_resnet_per_channel");
    let step = |kind| {
        let mut opened = Opened::new(
            &case.join("model.onnx"),
            &options(|options| options.optimizer = qat::OptimizerKind::Sgd),
        );
        let mut device = qat::DeviceOptions::default();
        device.kind = kind;
        opened.module = qat::Module::on_device(
            &opened.folder,
            &opened.state,
            &qat::Device::new(&device).unwrap(),
        )
        .unwrap();
        let batch = Dataset::open(case.join("batch.npz"))
            .unwrap()
            .batches(&opened.module, 64, None)
            .unwrap()
            .next()
            .unwrap()
            .unwrap();
        let before = opened.module.contiguous_parameters(true).unwrap();
        opened.train(&batch, 1, 1.0);
        before
            .iter()
            .zip(opened.module.contiguous_parameters(true).unwrap())
            .map(|(old, new)| old - new)
            .collect::<Vec<_>>()
    };
    assert_close(
        "the update",
        &step(qat::DeviceKind::NdArray),
        &step(qat::DeviceKind::Cpu),
        0.0062,
        0.0,
    );
}
