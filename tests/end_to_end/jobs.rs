//! What all jobs have in common: one analysis for each graph, an observer that can cancel, and
//! errors with a kind.

use std::cell::RefCell;
use std::collections::HashSet;
use std::error::Error;
use std::ops::ControlFlow;

use qat::{Dataset, ErrorKind, Event, FinetuneOptions, Finetuned, Stage, TrainOptions, Trainer};
use qat_graph::Tensor;

use crate::support::{Scratch, batch, bytes, device, model, node, noise, repository};

fn float_model() -> Vec<u8> {
    let constants = [("w1", noise(&[4, 8])), ("w2", noise(&[8, 2]))];
    bytes(&model(
        &[4],
        &constants,
        ["h = MatMul x w1", "a = Relu h", "y = MatMul a w2"].map(node),
    ))
}

fn data_with_labels(classes: i64) -> Dataset {
    let labels: Vec<i64> = (0..200).map(|row| row % classes).collect();
    batch(&[("x", noise(&[200, 4])), ("labels", Tensor::vector(&labels))]).into()
}

fn short_job() -> FinetuneOptions {
    let mut options = FinetuneOptions::default();
    options.train.steps = Some(12);
    options
}

/// Runs a `finetune` that is cancelled at the first event for which `cancels` holds.
fn finetune_until(
    scratch: &Scratch,
    options: &FinetuneOptions,
    cancels: impl Fn(Event) -> bool,
) -> qat::Result<Finetuned> {
    let observe = |event: Event| {
        if cancels(event) {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    };
    qat::finetune(
        &float_model(),
        &data_with_labels(2),
        scratch.path("out.onnx"),
        &device(),
        options,
        observe,
    )
}

thread_local! {
    /// The analyses on this thread, each as the fingerprint of its graph and its scope.
    static ANALYSES: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

struct AnalysisLog;

impl log::Log for AnalysisLog {
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        metadata.target() == "qat::analysis"
    }

    fn log(&self, record: &log::Record) {
        if self.enabled(record.metadata()) {
            ANALYSES.with_borrow_mut(|analyses| analyses.push(record.args().to_string()));
        }
    }

    fn flush(&self) {}
}

#[test]
fn a_default_finetune_analyses_each_distinct_graph_once() {
    log::set_logger(&AnalysisLog).unwrap();
    log::set_max_level(log::LevelFilter::Debug);
    let scratch = Scratch::new();
    let mnist = |name: &str| repository(&format!("artifacts/mnist/{name}"));
    let digits = Dataset::open(mnist("t10k-images-idx3-ubyte.gz")).unwrap();
    // Each job meets the given model, the QDQ model that it starts from, and any trained one. A
    // float model is also equalized, and one that was quantized elsewhere trains with its float
    // biases as int32. Before that it is measured without its rounding, and tried with each of two
    // methods.
    for (name, graphs) in [("float.onnx", 3..=4), ("model.onnx", 6..=7)] {
        ANALYSES.take();
        qat::finetune(
            &mnist(name),
            &digits,
            scratch.path("out.onnx"),
            &device(),
            &short_job(),
            |_| {},
        )
        .unwrap();
        let analyses = ANALYSES.take();
        assert_eq!(
            analyses.iter().collect::<HashSet<_>>().len(),
            analyses.len(),
            "{name}: {analyses:#?}"
        );
        assert!(graphs.contains(&analyses.len()), "{name}: {analyses:#?}");
    }
}

#[test]
fn every_stage_reports_its_progress_and_can_be_cancelled() {
    let stages = [
        Stage::CheckingData,
        Stage::Calibrating,
        Stage::CheckingOutputs,
        Stage::Scoring,
        Stage::Generating,
        Stage::Refitting,
        Stage::SearchingLearningRate,
        Stage::MeasuringErrors,
    ];
    for wanted in stages {
        let scratch = Scratch::new();
        let mut options = short_job();
        options.report = Some(scratch.path("report.html"));
        let outcome = finetune_until(&scratch, &options, |event| match event {
            Event::Stage {
                stage, done, total, ..
            } => {
                assert!(done <= total, "{stage}: {done} of {total}");
                stage == wanted
            }
            _ => false,
        });
        let error = outcome.expect_err(&wanted.to_string());
        assert_eq!(error.kind(), ErrorKind::Cancelled, "{wanted}: {error}");
        assert!(
            error
                .to_string()
                .contains(&format!("cancelled while {wanted}")),
            "{error}"
        );
        // Only the report comes after the model is written.
        assert_eq!(
            scratch.path("out.onnx").exists(),
            wanted == Stage::MeasuringErrors,
            "{wanted}"
        );
    }
}

#[test]
fn a_job_that_is_cancelled_in_training_resumes_to_the_same_file() {
    let calm = Scratch::new();
    finetune_until(&calm, &short_job(), |_| false).unwrap();

    let cancelled = Scratch::new();
    let at_step_5 = |event: Event| matches!(event, Event::Step(progress) if progress.step == 5);
    let error = finetune_until(&cancelled, &short_job(), at_step_5).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Cancelled);
    assert!(error.to_string().contains("stopped after step"), "{error}");

    let mut options = short_job();
    options.train.resume = true;
    options.train.seed = 1;
    let other_seed = finetune_until(&cancelled, &options, |_| false).unwrap_err();
    assert_eq!(other_seed.kind(), ErrorKind::Conflict, "{other_seed}");
    options.train.seed = 0;
    finetune_until(&cancelled, &options, |_| false).unwrap();
    assert_eq!(cancelled.read("out.onnx"), calm.read("out.onnx"));
}

#[test]
fn errors_have_the_kind_of_their_cause() {
    let scratch = Scratch::new();
    let folder = scratch.path("artifacts");
    let generate =
        |model: &[u8]| qat::generate_artifacts(model, &folder, &Default::default()).map(drop);
    let fit = |data: &Dataset, change: fn(&mut TrainOptions)| {
        let mut options = TrainOptions::default();
        change(&mut options);
        Trainer::new(&folder, &device())?
            .fit(data, &options)
            .map(drop)
    };
    let kind = |outcome: qat::Result<()>| outcome.unwrap_err().kind();

    let missing = qat::inspect(scratch.path("missing.onnx")).unwrap_err();
    assert_eq!(missing.kind(), ErrorKind::Io);
    let cause = missing
        .source()
        .and_then(|cause| cause.downcast_ref::<std::io::Error>());
    assert_eq!(
        cause.map(std::io::Error::kind),
        Some(std::io::ErrorKind::NotFound)
    );

    assert_eq!(kind(generate(b"not a model")), ErrorKind::InvalidModel);
    assert_eq!(
        kind(generate(&bytes(&model(
            &[4],
            &[],
            [node("y = StringSplit x")]
        )))),
        ErrorKind::UnsupportedModel
    );
    generate(&float_model()).unwrap();
    let data = data_with_labels(2);
    assert_eq!(
        kind(fit(&data_with_labels(3), |_| {})),
        ErrorKind::InvalidData
    );
    assert_eq!(
        kind(fit(&data, |options| options.batch_size = 0)),
        ErrorKind::InvalidOption
    );
    assert_eq!(
        kind(fit(&data, |options| options.learning_rate = Some(1e30))),
        ErrorKind::Diverged
    );
    fit(&data, |options| options.overwrite = true).unwrap();
    assert_eq!(kind(fit(&data, |_| {})), ErrorKind::Conflict);
    scratch.write("artifacts/checkpoint.safetensors", "damaged");
    assert_eq!(
        kind(fit(&data, |options| options.overwrite = true)),
        ErrorKind::InvalidArtifacts
    );
}

#[test]
fn each_training_flag_is_known_to_resuming_or_cannot_change_the_result() {
    const NOT_STORED: [&str; 8] = [
        "epochs",
        "steps",
        "metrics",
        "accumulate",
        "save-every",
        "resume",
        "overwrite",
        "help",
    ];
    let scratch = Scratch::generated();
    scratch.succeeds("qat train a --data batch.npz --steps 1");
    let header = String::from_utf8_lossy(&scratch.read("a/trained.safetensors")).into_owned();
    let command = <TrainOptions as clap::Args>::augment_args(clap::Command::new("train"));
    let flags: Vec<&str> = command
        .get_arguments()
        .filter_map(clap::Arg::get_long)
        .collect();
    let help = scratch.succeeds("qat train --help");
    assert!(flags.len() > NOT_STORED.len());
    for flag in flags {
        assert!(help.contains(&format!("--{flag}")), "{flag}");
        assert_eq!(
            header.contains(&format!(r#"\"--{flag}\":"#)),
            !NOT_STORED.contains(&flag),
            "{flag}"
        );
    }
}
