//! Tests of the methods that win accuracy back, of `finetune`, which combines them, and of the
//! report.

use qat::{
    Batch, CheckpointState, Event, FinetuneOptions, Finetuned, GenerateOptions, Loss, QuantType,
    QuantizeOptions, Target, TrainOptions, Trainer,
};
use qat_graph::{DType, Model, Tensor};

use crate::float_models::{IMAGE, cnn, quantized, quantizer, samples, signature};
use crate::support::{
    Opened, Scratch, assert_close, batch, bytes, device, integers, model, node, noise, options, run,
};

/// Selects 4-bit weights and activations.
fn four_bits(options: &mut QuantizeOptions) {
    options.weights = Some(QuantType::Int4);
    options.activations = Some(QuantType::UInt4);
    // Poor ranges, and too few samples to compensate the weights, leave more to win back.
    options.calibration_samples = 24;
    options.calibration = Some(qat::Calibration::MinMax);
}

/// Returns images labelled with the class that [`cnn`] predicts, plus `offset` modulo 3.
fn labelled(count: usize, offset: usize) -> Batch {
    let images = samples(count, &IMAGE);
    let scores = run(&cnn(), &samples(count, &IMAGE));
    let best = |row: &[f32]| (0..3).max_by(|&a, &b| row[a].total_cmp(&row[b])).unwrap();
    let labels: Vec<i64> = scores
        .chunks(3)
        .map(|row| ((best(row) + offset) % 3) as i64)
        .collect();
    images.with("labels", &[count], &labels).unwrap()
}

/// A folder with a float model as `float.onnx`, and a quantized one as `model.onnx`.
struct Pair(Scratch);

impl Pair {
    fn new(float: &Model, quantized: &Model) -> Self {
        let scratch = Scratch::new();
        scratch.write("float.onnx", bytes(float));
        scratch.write("model.onnx", bytes(quantized));
        Self(scratch)
    }

    /// Pairs [`cnn`] with its quantization under these options. So few samples leave each weight
    /// at its nearest level, as other tools do.
    fn of_cnn(change: impl FnOnce(&mut QuantizeOptions)) -> Self {
        Self::new(&cnn(), &quantized(&cnn(), &samples(24, &IMAGE), change))
    }

    fn read(&self, name: &str) -> Model {
        qat_onnx::read(&self.0.path(name)).unwrap()
    }

    /// Opens the quantized model's artifacts, generated with the float model.
    fn open(&self, change: impl FnOnce(&mut GenerateOptions)) -> Opened {
        let mut options = options(change);
        options.float_model = Some(self.0.path("float.onnx"));
        Opened::new(&self.0.path("model.onnx"), &options)
    }

    /// Fine-tunes the model in the file `name` briefly, and writes it to `out.onnx`.
    fn finetune(
        &self,
        name: &str,
        data: &Batch,
        change: impl FnOnce(&mut FinetuneOptions),
    ) -> Finetuned {
        let mut options = FinetuneOptions::default();
        options.train.steps = Some(40);
        options.train.batch_size = 16;
        options.generate.float_model = Some(self.0.path("float.onnx"));
        change(&mut options);
        qat::finetune(
            &self.0.path(name),
            &data.clone().into(),
            self.0.path("out.onnx"),
            &device(),
            &options,
            |_| {},
        )
        .unwrap()
    }
}

/// The outcome of [`fit`].
struct Fitted {
    /// The saved state.
    state: CheckpointState,
    /// The validation loss at each evaluation, starting before the first step.
    losses: Vec<f64>,
    /// All notices, joined.
    notices: String,
}

/// Trains with `Trainer`, by default validating on the training data.
fn fit(opened: &Opened, data: &Batch, change: impl FnOnce(&mut TrainOptions)) -> Fitted {
    let mut options = TrainOptions::default();
    let mut losses = Vec::new();
    let mut notices = String::new();
    options.overwrite = true;
    options.eval_data = Some(data.clone().into());
    change(&mut options);
    let observe = |event: Event| match event {
        Event::Evaluated { evaluation, .. } => losses.push(evaluation.loss),
        Event::Notice(text) => notices += text,
        _ => {}
    };
    let report = Trainer::new(&opened.folder, &device())
        .unwrap()
        .fit_with(&data.clone().into(), &options, observe)
        .unwrap();
    Fitted {
        state: CheckpointState::load(report.checkpoint).unwrap(),
        losses,
        notices,
    }
}

/// Returns the values of a tensor of a checkpoint.
fn parameter(state: &CheckpointState, name: &str) -> Vec<f32> {
    state.parameter(name).unwrap().to_f32()
}

#[test]
fn masters_start_from_the_float_weights_without_changing_the_model() {
    let pair = Pair::of_cnn(four_bits);
    let opened = pair.open(|_| {});
    assert_eq!(
        opened.parameter("head.weight_quantized"),
        *cnn().graph.constant("head.weight").unwrap().to_f32()
    );
    assert!(
        opened.summary.notices.is_empty(),
        "{:?}",
        opened.summary.notices
    );
    assert!(bytes(&opened.export()) == pair.0.read("model.onnx"));
}

#[test]
fn distillation_is_the_softened_divergence_and_mixes_with_the_labels() {
    let pair = Pair::of_cnn(four_bits);
    let data = labelled(8, 0);
    let log_softmax = |scores: Vec<f32>| -> Vec<f32> {
        let row = |row: &[f32]| {
            let total = row.iter().map(|x| (x / 2.0).exp()).sum::<f32>().ln();
            row.iter().map(|x| x / 2.0 - total).collect::<Vec<_>>()
        };
        scores.chunks(3).flat_map(row).collect()
    };
    let [ours, theirs] = ["model.onnx", "float.onnx"]
        .map(|name| log_softmax(run(&pair.read(name), &samples(8, &IMAGE))));
    let divergence = 4.0
        * ours
            .iter()
            .zip(&theirs)
            .map(|(q, p)| p.exp() * (p - q))
            .sum::<f32>()
        / 8.0;

    let loss = |data: &Batch, change: fn(&mut GenerateOptions)| {
        pair.open(change).module.train_step(data).unwrap().loss
    };
    let alone = loss(&samples(8, &IMAGE), |options| {
        options.loss.kind = Loss::Distill;
        options.loss.class_axis = Some(1);
    });
    let plain = loss(&data, |_| {});
    let mixed = loss(&data, |options| options.distill_weight = Some(0.25));
    assert_close(
        "the losses",
        &[alone, mixed],
        &[divergence, 0.75 * plain + 0.25 * divergence],
        1e-3,
        0.0,
    );
}

#[test]
fn a_float_model_of_another_shape_is_refused() {
    let other = model(&IMAGE, &[], [node("y = Flatten x")]);
    let pair = Pair::new(&other, &quantized(&cnn(), &samples(4, &IMAGE), |_| {}));
    pair.0.fails(
        "qat-gen model.onnx --out a --loss distill --float-model float.onnx",
        &["'y' has the shape", "72"],
    );
    pair.0.fails(
        "qat-gen model.onnx --out a --loss distill",
        &["--float-model"],
    );
}

#[test]
fn refitting_lowers_the_loss_before_any_step_and_needs_learned_scales() {
    let pair = Pair::of_cnn(four_bits);
    let data = samples(64, &IMAGE);
    let opened = pair.open(|options| {
        options.loss.kind = Loss::Distill;
        options.learn_scales = true;
    });
    let Fitted {
        losses, notices, ..
    } = fit(&opened, &data, |options| {
        options.refit = true;
        options.learning_rate = Some(0.0);
    });
    assert!(
        losses[1] < 0.9 * losses[0] && notices.contains("lowers the loss"),
        "{losses:?} {notices}"
    );

    let scratch = Scratch::generated();
    scratch.fails("qat train a --data batch.npz --refit", &["--learn-scales"]);
}

#[test]
fn only_an_offset_that_the_target_allows_and_no_relu_needs_is_learned() {
    let float = model(
        &[1],
        &[("w", Tensor::from_f32(&[1, 1], vec![1.0]))],
        ["h = MatMul x w", "r = Relu h", "y = MatMul r w"].map(node),
    );
    let ramp = |low: f32| {
        batch(&[(
            "x",
            Tensor::from_f32(&[32, 1], (0..32).map(|at| low + at as f32 / 8.0).collect()),
        )])
    };
    for (target, moves) in [(Target::Ort, true), (Target::TensorRt, false)] {
        let pair = Pair::new(
            &float,
            &quantized(&float, &ramp(-3.0), |options| options.target = target),
        );
        let mut opened = pair.open(|options| {
            options.loss.kind = Loss::Distill;
            options.learn_scales = true;
            options.learn_zero_points = true;
        });
        opened.train(&ramp(0.0), 30, 0.1);
        let before = pair.read("model.onnx");
        let after = opened.export();
        let moved = |layer| {
            quantizer(&before, layer, 0).unwrap().zero_points
                != quantizer(&after, layer, 0).unwrap().zero_points
        };
        assert_eq!([moved("h"), moved("y")], [moves, false], "{target}");
        assert_close(
            "the export",
            &run(&after, &ramp(-1.0)),
            &opened.output(&ramp(-1.0)),
            1e-6,
            0.0,
        );
    }
}

#[test]
fn refitting_gives_a_level_to_the_negative_values_of_a_gelu_but_never_to_a_relu() {
    let spelled_out = [
        "e = Erf h",
        "s = Add e one",
        "m = Mul h s",
        "a = Mul m half",
    ]
    .map(node)
    .to_vec();
    let tails = [
        (vec![node("a = Gelu h")], true),
        (spelled_out, true),
        (vec![node("a = Relu h")], false),
    ];
    let values = (0..8192)
        .map(|at| {
            if at == 0 {
                6.0
            } else {
                (at as f32).sin() - 0.4
            }
        })
        .collect();
    let data = batch(&[("x", Tensor::from_f32(&[256, 32], values))]);
    let identity = Tensor::from_f32(
        &[32, 32],
        (0..1024).map(|at| f32::from(at % 33 == 0)).collect(),
    );
    let constants = [
        ("w", identity),
        ("one", Tensor::scalar(1.0_f32)),
        ("half", Tensor::scalar(0.5_f32)),
    ];
    for (tail, moves) in tails {
        let float = model(
            &[32],
            &constants,
            [
                vec![node("h = MatMul x w")],
                tail,
                vec![node("y = MatMul a w")],
            ]
            .concat(),
        );
        let start = quantized(&float, &data, |options| {
            options.layers = vec![qat::LayerTypes::new(
                "y",
                QuantType::Int8,
                Some(QuantType::UInt4),
            )];
            options.calibration = Some(qat::Calibration::MinMax);
        });
        assert_eq!(quantizer(&start, "y", 0).unwrap().zero_points, [0.0]);
        let opened = Pair::new(&float, &start).open(|options| {
            options.loss.kind = Loss::Distill;
            options.learn_scales = true;
        });
        let Fitted { state, .. } = fit(&opened, &data, |options| {
            options.refit = true;
            options.learning_rate = Some(0.0);
            options.eval_data = None;
        });
        assert_eq!(parameter(&state, "a_zero_point")[0] > 0.0, moves);
    }
}

#[test]
fn an_average_over_the_whole_run_is_the_mean_of_its_steps() {
    let pair = Pair::of_cnn(|_| {});
    let data = labelled(16, 1);
    let opened = pair.open(|_| {});
    let bias_after = |steps: u64, window: u64| {
        let Fitted { state, .. } = fit(&opened, &data, |options| {
            options.steps = Some(steps);
            options.average_steps = Some(window);
            options.learning_rate = Some(0.01);
            options.schedule = qat::Schedule::Constant;
        });
        parameter(&state, "head.bias_quantized")
    };
    let steps = [1, 2, 3].map(|steps| bias_after(steps, 0));
    let mean: Vec<f32> = (0..3)
        .map(|at| steps.iter().map(|bias| bias[at]).sum::<f32>() / 3.0)
        .collect();
    assert_close("the average", &bias_after(3, 3), &mean, 1e-6, 0.0);
}

#[test]
fn dampening_pulls_four_bit_weights_to_their_levels() {
    let pair = Pair::of_cnn(four_bits);
    let data = labelled(16, 0);
    let opened = pair.open(|_| {});
    let scales = quantizer(&pair.read("model.onnx"), "y", 1).unwrap().scales;
    let distance = |strength: f32| {
        let Fitted { state, .. } = fit(&opened, &data, |options| {
            options.steps = Some(24);
            options.dampening = Some(strength);
            options.eval_data = None;
            options.schedule = qat::Schedule::Constant;
        });
        let steps = parameter(&state, "head.weight_quantized")
            .into_iter()
            .enumerate()
            .map(|(at, w)| w / scales[at / 16]);
        steps
            .map(|steps| (steps - steps.round()).abs())
            .sum::<f32>()
            / 48.0
    };
    assert!(distance(0.0) > 0.15 && distance(300.0) < 0.05);
}

#[test]
fn batch_normalization_is_estimated_anew_from_the_data() {
    let constants = [
        ("gain", 1.0),
        ("shift", 0.0),
        ("mean", 5.0),
        ("variance", 9.0),
    ]
    .map(|(name, value)| (name, Tensor::from_f32(&[2], vec![value; 2])));
    let pair = Pair::new(
        &cnn(),
        &model(
            &[2],
            &constants,
            [node("y = BatchNormalization x gain shift mean variance")],
        ),
    );
    let column = |[a, b]: [f32; 2]| Tensor::from_f32(&[32, 2], [a, a, b, b].repeat(16));
    let opened = Opened::new(
        &pair.0.path("model.onnx"),
        &options(|options| options.loss.kind = Loss::Mse),
    );
    let Fitted { losses, .. } = fit(
        &opened,
        &batch(&[("x", column([1.0, 5.0])), ("target", column([-1.0, 1.0]))]),
        |options| {
            options.reestimate_batch_norm = true;
            options.learning_rate = Some(0.0);
        },
    );
    assert!(losses[0] > 0.5 && losses[1] < 1e-3, "{losses:?}");
}

#[test]
fn finetune_takes_a_float_model_to_a_better_quantized_one_without_labels() {
    let pair = Pair::of_cnn(|_| {});
    let data = samples(200, &IMAGE);
    let outcome = pair.finetune("float.onnx", &data, |options| {
        four_bits(&mut options.quantize);
        options.generate.float_model = None;
    });
    assert!(
        outcome.improved && outcome.trained.evaluation.samples == 20,
        "{outcome:?}"
    );
    assert!(
        outcome.trained.evaluation.loss < 0.8 * outcome.quantized.evaluation.loss,
        "{outcome:?}"
    );
    assert_eq!(outcome.trained.bytes, pair.0.read("out.onnx").len() as u64);
    assert_eq!(
        quantizer(&pair.read("out.onnx"), "block", 1).unwrap().dtype,
        DType::Int4
    );
}

#[test]
fn finetune_keeps_the_quantizers_of_a_qdq_model_and_scores_the_file_that_it_writes() {
    let pair = Pair::of_cnn(four_bits);
    let data = labelled(96, 1);
    let outcome = pair.finetune("model.onnx", &data, |options| {
        options.quantize.weights = Some(QuantType::Int16);
        options.train.eval_data = Some(data.clone().into());
        options.generate.distill_weight = Some(0.0);
    });
    let before = pair.read("model.onnx");
    let after = pair.read("out.onnx");
    let types = |model: &Model| {
        model
            .graph
            .initializers
            .values()
            .map(|stored| stored.tensor.dtype())
            .collect::<Vec<_>>()
    };
    assert!(
        outcome.improved
            && signature(&before) == signature(&after)
            && types(&before) == types(&after)
    );
    let scores = qat::evaluate(
        pair.0.path("out.onnx"),
        &data.into(),
        &device(),
        &Default::default(),
    )
    .unwrap();
    assert_eq!(scores.accuracy, outcome.trained.evaluation.accuracy);
}

#[test]
fn finetune_returns_its_input_when_training_only_harms() {
    let pair = Pair::of_cnn(|_| {});
    let outcome = pair.finetune("model.onnx", &labelled(64, 1), |options| {
        options.train.eval_data = Some(labelled(64, 0).into());
        options.train.learning_rate = Some(0.1);
        options.train.keep_best = false;
        // Fitting reads no labels, and so would still gain.
        options.train.refit = false;
        options.generate.distill_weight = Some(0.0);
    });
    assert!(!outcome.improved && outcome.trained.evaluation == outcome.quantized.evaluation);
    assert!(pair.0.read("out.onnx") == pair.0.read("model.onnx"));
}

#[test]
fn the_best_state_is_kept_instead_of_the_last() {
    let pair = Pair::of_cnn(|_| {});
    let wrong = labelled(32, 1);
    let Fitted { state, losses, .. } = fit(&pair.open(|_| {}), &wrong, |options| {
        options.eval_data = Some(labelled(32, 0).into());
        options.keep_best = true;
        options.epochs = 6;
        options.learning_rate = Some(0.1);
    });
    assert!(
        losses[1..].iter().all(|loss| *loss > losses[0]) && state.step() == 0,
        "{losses:?}"
    );
}

#[test]
fn the_command_ends_with_a_table_and_refuses_before_the_work_what_it_could_not_finish() {
    let Pair(scratch) = Pair::of_cnn(four_bits);
    labelled(64, 0).save_npz(scratch.path("d.npz")).unwrap();
    samples(64, &IMAGE)
        .save_npz(scratch.path("unlabelled.npz"))
        .unwrap();
    let table = scratch
        .succeeds("qat finetune float.onnx --data d.npz --steps 8 --out out.onnx")
        .to_lowercase();
    assert!(
        [
            "float",
            "quantized",
            "trained",
            "accuracy",
            "size",
            "100.00%"
        ]
        .iter()
        .all(|part| table.contains(part)),
        "{table}"
    );

    scratch.fails(
        "qat finetune model.onnx --data unlabelled.npz --out out.onnx",
        &["unlabelled.npz", "--float-model"],
    );
    scratch.fails(
        "qat finetune model.onnx --data d.npz --out model.onnx",
        &["model.onnx"],
    );
    scratch.fails(
        "qat finetune model.onnx --data d.npz --float-model float.onnx --out float.onnx",
        &["float.onnx"],
    );
    scratch.fails(
        "qat finetune model.onnx --data d.npz --out new.onnx --report d.npz",
        &["d.npz"],
    );
}

#[test]
fn the_report_needs_no_network_keeps_names_as_text_and_names_a_flag_that_works() {
    let hostile = "<script>alert(\"&\")</script>";
    let constants = [("first", noise(&[8, 8])), ("second", noise(&[8, 3]))];
    let mut float = model(
        &[8],
        &constants,
        ["h = MatMul x first", "y = MatMul h second"].map(node),
    );
    float.graph.nodes[0].name = hostile.into();
    let Pair(scratch) = Pair::new(&float, &float);
    let labels = integers(DType::Int64, &[30], &[0, 1, 2].repeat(10));
    batch(&[("x", noise(&[30, 8])), ("labels", labels)])
        .save_npz(scratch.path("d.npz"))
        .unwrap();
    scratch.succeeds(
        "qat finetune float.onnx --data d.npz --layer y=int4 --steps 8 \
         --out o.onnx --artifacts a --report r.html",
    );
    scratch.succeeds("qat report a --data d.npz --out again.html");
    for name in ["r.html", "again.html"] {
        let page = String::from_utf8(scratch.read(name)).unwrap();
        assert!(
            page.contains("&lt;script&gt;alert(&quot;&amp;&quot;)")
                && page.matches("<svg").count() == 4
        );
        assert!(
            ["<script", "http:", "https:", "src=", "NaN"]
                .iter()
                .all(|part| !page.contains(part))
        );
        let flags = ["--layer &#39;y=int8&#39;", "--exclude &#39;&lt;script"]
            .map(|flag| page.find(flag).unwrap());
        assert!(flags[0] < flags[1], "the 4-bit layer costs most");
    }
    scratch.succeeds(&format!(
        "qat quantize float.onnx --data d.npz --out o.onnx \
        --layer y=int8 --exclude {hostile}"
    ));
}

#[test]
fn compensated_weights_keep_their_scales_in_training_and_plain_ones_learn_theirs() {
    let pair = Pair::of_cnn(|_| {});
    let data = samples(200, &IMAGE);
    let [plain, compensated] = [24, 180].map(|count| {
        pair.finetune("float.onnx", &data, |options| {
            options.quantize.weights = Some(QuantType::Int4);
            options.quantize.strict = true;
            options.quantize.calibration_samples = count;
            options.artifacts = Some(pair.0.path(&format!("from{count}")));
        });
        let manifest = pair.0.read(&format!("from{count}/qat_manifest.json"));
        let manifest: serde_json::Value = serde_json::from_slice(&manifest).unwrap();
        let parameters = manifest["parameters"].as_array().unwrap();
        ["head.weight_scale", "x_scale"].map(|scale| parameters.contains(&scale.into()))
    });
    assert_eq!([plain, compensated], [[true, true], [false, true]]);
}
