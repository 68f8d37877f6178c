//! Tests of the training loop's API: `Module`, `Optimizer` and `CheckpointState`.

use qat::{Batch, CheckpointState, Module, Optimizer, OptimizerKind, Property};
use qat_graph::Tensor;

use crate::support::{Opened, assert_close, batch, bytes, model, node, noise, norm, options};

/// Returns a float classifier with 4 features, 2 classes, and the weights `w1` and `w2`.
fn two_layers() -> Vec<u8> {
    let constants = [("w1", noise(&[4, 3])), ("w2", noise(&[3, 2]))];
    bytes(&model(
        &[4],
        &constants,
        ["h = MatMul x w1", "a = Tanh h", "y = MatMul a w2"].map(node),
    ))
}

/// Returns three labelled samples for [`two_layers`].
fn samples() -> Batch {
    batch(&[
        ("x", noise(&[3, 4])),
        ("labels", Tensor::vector(&[1, 0, 1])),
    ])
}

#[test]
fn gradients_stay_readable_after_a_reset_until_the_next_step_overwrites_them() {
    let mut opened = Opened::new(
        &two_layers(),
        &options(|options| options.freeze = vec!["w1".into()]),
    );
    assert!(
        Optimizer::new(&opened.module)
            .unwrap()
            .step()
            .unwrap_err()
            .to_string()
            .contains("train_step first")
    );
    opened.module.train_step(&samples()).unwrap();
    let once = opened.gradient("w2");
    opened.module.train_step(&samples()).unwrap();
    opened.module.lazy_reset_grad();
    assert_eq!(
        opened.gradient("w2"),
        once.iter().map(|value| 2.0 * value).collect::<Vec<_>>()
    );
    opened.module.train_step(&samples()).unwrap();
    assert_eq!(
        (opened.gradient("w2"), opened.state.gradient("w1").unwrap()),
        (once, None)
    );
}

#[test]
fn a_saved_state_goes_on_as_if_it_had_not_stopped() {
    let mut calm = Opened::new(&two_layers(), &Default::default());
    let mut stopped = Opened::new(&two_layers(), &Default::default());
    calm.train(&samples(), 6, 0.01);
    stopped.train(&samples(), 3, 0.01);
    stopped.state.set_property("best", f64::INFINITY);
    let path = stopped.folder.path().join("halfway");
    stopped.state.save(&path).unwrap();

    stopped.state = CheckpointState::load(&path).unwrap();
    stopped.module =
        Module::on_device(&stopped.folder, &stopped.state, &crate::support::device()).unwrap();
    stopped.train(&samples(), 3, 0.01);
    assert_eq!(
        stopped.module.contiguous_parameters(true).unwrap(),
        calm.module.contiguous_parameters(true).unwrap()
    );
    assert_eq!(
        (stopped.state.step(), stopped.state.property("best")),
        (6, Some(Property::Float(f64::INFINITY)))
    );
}

#[test]
fn parameters_go_to_a_flat_buffer_and_back() {
    let mut opened = Opened::new(
        &two_layers(),
        &options(|options| options.train = vec!["w2".into()]),
    );
    assert_eq!(
        [true, false].map(|trainable_only| opened.module.parameters_size(trainable_only)),
        [6, 18]
    );
    opened
        .module
        .copy_buffer_to_parameters(&[0.0; 6], true)
        .unwrap();
    assert_eq!(
        opened.module.contiguous_parameters(false).unwrap(),
        [noise(&[4, 3]).into_f32(), vec![0.0; 6]].concat()
    );
    assert_eq!(
        opened.module.eval_step(&samples()).unwrap().loss,
        2_f32.ln()
    );
    assert!(
        opened
            .module
            .copy_buffer_to_parameters(&[0.0; 5], true)
            .unwrap_err()
            .to_string()
            .contains("5 values")
    );
}

#[test]
fn extra_outputs_come_with_each_step() {
    let mut opened = Opened::new(
        &two_layers(),
        &options(|options| options.extra_outputs = vec!["a".into()]),
    );
    let trained = opened.module.train_step(&samples()).unwrap().outputs;
    assert_eq!(
        trained
            .iter()
            .map(|(name, tensor)| (name, tensor.shape()))
            .collect::<Vec<_>>(),
        [("a", &[3, 3][..])]
    );
    assert_eq!(opened.module.output_names(), ["y", "a"]);
    assert_eq!(
        opened
            .module
            .eval_step(&samples())
            .unwrap()
            .outputs
            .get("a"),
        trained.get("a")
    );
}

#[test]
fn clipping_limits_the_joint_norm_of_an_update() {
    let settings = options(|options| {
        options.optimizer = OptimizerKind::Sgd;
        options.max_grad_norm = Some(0.01);
    });
    let mut opened = Opened::new(&two_layers(), &settings);
    let before = opened.module.contiguous_parameters(true).unwrap();
    opened.train(&samples(), 1, 1.0);
    let change: Vec<f32> = before
        .iter()
        .zip(opened.module.contiguous_parameters(true).unwrap())
        .map(|(a, b)| a - b)
        .collect();
    let gradients = [opened.gradient("w1"), opened.gradient("w2")].concat();
    let clipped: Vec<f32> = gradients
        .iter()
        .map(|gradient| gradient * 0.01 / norm(&gradients))
        .collect();
    assert_close("the update", &change, &clipped, 1e-3, 0.0);
}

#[test]
fn the_graph_on_disk_is_what_runs() {
    let settings = options(|options| options.optimizer = OptimizerKind::Sgd);
    let mut opened = Opened::new(&two_layers(), &settings);
    let path = opened.folder.path().join("optimizer_model.onnx");
    let mut optimizer = qat_onnx::read(&path).unwrap();
    optimizer.graph.nodes = ["w1_next = Neg w1", "w2_next = Identity w2_grad"]
        .map(node)
        .into();
    std::fs::write(&path, bytes(&optimizer)).unwrap();
    opened.train(&samples(), 1, 0.1);
    assert_eq!(
        (opened.parameter("w1")[0], opened.parameter("w2")),
        (-noise(&[1]).to_f32()[0], opened.gradient("w2"))
    );
}

#[test]
fn a_bad_batch_is_an_error_and_training_can_go_on() {
    let mut opened = Opened::new(&two_layers(), &Default::default());
    let mut error = |arrays: &[_]| {
        opened
            .module
            .train_step(&batch(arrays))
            .unwrap_err()
            .to_string()
    };
    assert!(error(&[("x", noise(&[3, 4]))]).contains("the batch lacks 'labels'"));
    assert!(
        error(&[("x", noise(&[3, 5])), ("labels", Tensor::vector(&[0; 3]))]).contains("[3, 5]")
    );
    assert!(
        error(&[("x", noise(&[3, 4])), ("labels", Tensor::vector(&[0; 2]))])
            .contains("the labels have shape [2]")
    );
    assert!(
        error(&[("x", noise(&[0, 4])), ("labels", Tensor::vector(&[]))]).contains("no samples")
    );
    assert_eq!(opened.module.train_step(&samples()).unwrap().loss_terms, 3);
}
