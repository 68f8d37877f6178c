//! Tests of training inside another program: with that program's own loss, and without files.

use qat::{Batch, CheckpointState, Loss, Module, Optimizer};

use crate::float_models::{IMAGE, cnn, quantized, samples};
use crate::support::{Opened, assert_close, bytes, device, files, noise, options};

/// Opens the artifacts of the quantized [`cnn`], with this loss and learned scales.
fn opened(kind: Loss) -> Opened {
    let model = quantized(&cnn(), &samples(8, &IMAGE), |_| {});
    Opened::new(
        &bytes(&model),
        &options(|options| {
            options.loss.kind = kind;
            options.learn_scales = true;
        }),
    )
}

/// Returns four images with regression targets.
fn with_target() -> Batch {
    samples(4, &IMAGE)
        .with("target", &[4, 3], &noise(&[4, 3]).to_f32())
        .unwrap()
}

#[test]
fn an_external_squared_error_gives_the_gradients_of_the_built_in_one() {
    let mut built_in = opened(Loss::Mse);
    let mut external = opened(Loss::External);
    built_in.module.train_step(&with_target()).unwrap();
    let outputs = external
        .module
        .forward(&samples(4, &IMAGE))
        .unwrap()
        .get("y")
        .unwrap()
        .to_f32();
    let slopes: Vec<f32> = outputs
        .iter()
        .zip(noise(&[4, 3]).to_f32().iter())
        .map(|(y, t)| (y - t) / 6.0)
        .collect();
    external
        .module
        .backward(&Batch::new().with("y", &[4, 3], &slopes).unwrap())
        .unwrap();
    assert_eq!(
        external.module.trainable_names(),
        built_in.module.trainable_names()
    );
    for name in built_in.module.trainable_names() {
        assert_close(
            &name,
            &external.gradient(&name),
            &built_in.gradient(&name),
            1e-4,
            1e-4,
        );
    }
}

#[test]
fn calls_that_do_not_fit_the_loss_are_refused() {
    let mut built_in = opened(Loss::Mse).module;
    let mut external = opened(Loss::External);
    let gradient = |name, count: usize, value: f32| {
        Batch::new()
            .with(name, &[count, 3], &vec![value; 3 * count])
            .unwrap()
    };
    let refusal =
        |error: qat::Error, part: &str| assert!(error.to_string().contains(part), "{error}");
    refusal(
        built_in.forward(&with_target()).unwrap_err(),
        "`loss=external`",
    );
    refusal(
        external.module.train_step(&with_target()).unwrap_err(),
        "Module::forward",
    );
    refusal(
        external
            .module
            .backward(&gradient("y", 4, 1.0))
            .unwrap_err(),
        "call forward first",
    );
    external.module.forward(&samples(4, &IMAGE)).unwrap();
    for (wrong, part) in [
        (gradient("z", 4, 1.0), "'z'"),
        (gradient("y", 2, 1.0), "[2, 3]"),
        (gradient("y", 4, f32::NAN), "NaN"),
    ] {
        refusal(external.module.backward(&wrong).unwrap_err(), part);
    }
}

#[test]
fn artifacts_in_memory_train_and_export_as_those_on_disk() {
    let mut on_disk = opened(Loss::Mse);
    let stored = files(on_disk.folder.path());
    let named: Vec<(&str, &[u8])> = stored
        .iter()
        .map(|(name, bytes)| (name.as_str(), bytes.as_slice()))
        .collect();
    let (_, checkpoint) = named
        .iter()
        .find(|(name, _)| *name == "checkpoint.safetensors")
        .unwrap();
    let state = CheckpointState::from_bytes(checkpoint).unwrap();
    let mut module = Module::from_bytes(&named, &state, &device()).unwrap();
    module.train_step(&with_target()).unwrap();
    Optimizer::new(&module).unwrap().step().unwrap();
    on_disk.train(&with_target(), 1, 1e-3);
    assert!(state.to_bytes().unwrap() == on_disk.state.to_bytes().unwrap());
    assert!(module.export_to_bytes(&Default::default()).unwrap() == bytes(&on_disk.export()));

    let without_eval: Vec<_> = named
        .into_iter()
        .filter(|(name, _)| *name != "eval_model.onnx")
        .collect();
    let error = Module::from_bytes(&without_eval, &state, &device())
        .err()
        .unwrap()
        .to_string();
    assert!(error.contains("eval_model.onnx"), "{error}");
}
