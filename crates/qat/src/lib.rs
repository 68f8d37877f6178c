//! Quantization-aware training for ONNX models, with no training code.
//!
//! [`finetune`] takes a float or a QDQ model and some data, and does the whole job. Its parts are
//! public too. [`quantize`] makes a QDQ model of a float one, and [`quantize_to_file`] also scores
//! and writes it. [`generate_artifacts`] turns a QDQ model into training, eval and optimizer graphs
//! and a checkpoint. From there, a [`Trainer`] does the rest, or you write the loop:
//!
//! ```
//! use qat::{Batch, CheckpointState, ExportOptions, GenerateOptions, Module, Optimizer};
//!
//! # let scratch = tempfile::tempdir()?;
//! # let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../../artifacts/mnist/model.onnx");
//! # let artifacts = scratch.path().join("artifacts");
//! # let exported = scratch.path().join("trained.onnx");
//! # let pixels: Vec<f32> = (0..2 * 784).map(|at| (at % 5) as f32 / 4.0).collect();
//! # let labels = [3_i64, 7];
//! qat::generate_artifacts(model, &artifacts, &GenerateOptions::default())?;
//! let state = CheckpointState::load(artifacts.join("checkpoint.safetensors"))?;
//! let mut module = Module::new(&artifacts, &state)?;
//! let mut optimizer = Optimizer::new(&module)?;
//!
//! let batch = Batch::new().with("input", &[2, 784], &pixels)?.with("labels", &[2], &labels)?;
//! let loss_before = module.eval_step(&batch)?.loss;
//! for _ in 0..20 {
//!     module.train_step(&batch)?;
//!     optimizer.step()?;
//!     module.lazy_reset_grad();
//! }
//! assert!(module.eval_step(&batch)?.loss < loss_before);
//!
//! state.save(artifacts.join("trained.safetensors"))?;
//! module.export_model_for_inferencing(&exported, &ExportOptions::default())?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The names follow ONNX Runtime's training API. `docs/from-onnx-runtime.md` maps each of its calls
//! to ours.
//!
//! Each command of the `qat` binary is also a function here: [`evaluate`], [`export`],
//! [`import_ort`], [`export_ort_checkpoint`], [`inspect`], [`check_target`], [`report`],
//! [`benchmark`], [`profile`], [`devices`], [`selftest`] and [`Model::run`].
//!
//! Every [`Error`] has a [kind](ErrorKind). Each long job tells an observer of its [`Event`]s, and
//! that [may cancel](Reply) it.
//!
//! With the feature `mpi`, the processes that `mpirun` or `srun` starts train one model together;
//! see [`Ranks`].

mod batch;
mod data_checks;
mod dataset;
mod destination;
mod device;
mod discovery;
mod engine_check;
mod error;
mod evaluate;
mod export;
mod finetune;
mod generate;
mod metric_function;
mod model;
mod model_config;
mod observe;
#[doc(hidden)]
pub mod ort;
mod output;
mod quantize;
mod ranks;
mod report;
mod selftest;
mod sequences;
mod source;
#[cfg(feature = "npz")]
mod spool;
mod training;

pub use batch::{Batch, Element, Tensor};
pub use dataset::Dataset;
pub use device::{Device, DeviceKind, DeviceOptions, Precision};
pub use discovery::{DeviceInfo, devices};
pub use error::{Error, Result};
pub use evaluate::{EvalOptions, evaluate, evaluate_with};
pub use export::{ExportOptions, export};
pub use finetune::{FinetuneOptions, Finetuned, finetune};
pub use generate::{GenerateOptions, OptimizerKind, generate_artifacts};
pub use metric_function::MetricFunction;
pub use model::{Model, ModelOptions};
pub use observe::Reply;
pub use ort::convert::{ImportOptions, export_ort_checkpoint, import_ort};
pub use qat_base::{ErrorKind, Stage};
pub use qat_data::{DataOptions, DecimalMark, Interpolation, Resize};
pub use qat_eval::engine::Engine;
pub use qat_eval::loss::{ClassWeights, Distill, Loss, LossOptions};
pub use qat_eval::scoring::{Comparison, EngineScores, Evaluation, Intervals, Metric, Scored};
pub use qat_quantize::{
    Calibration, Finding, Granularity, LayerTypes, QuantType, QuantizeOptions, SizeLimit, Target,
    Verdict,
};
pub use qat_report::scorecard::{ScoreTable, Scorecard};
pub use qat_report::summary::{QuantizerSummary, Summary, TensorSummary};
pub use qat_train::benchmark::Benchmark;
pub use qat_train::observer::{Event, Progress};
pub use qat_train::profile::{Profile, ProfileRow};
pub use qat_train::run::TrainReport;
pub use qat_train::schedule::Schedule;
pub use quantize::{
    Quantized, QuantizedFile, ScoreOptions, check_target, quantize, quantize_to_file, quantize_with,
};
pub use ranks::Ranks;
pub use report::{inspect, report, report_with};
pub use selftest::{SelfTest, SelfTestCheck, selftest};
pub use source::ModelSource;
#[cfg(feature = "npz")]
pub use spool::Spool;
pub use training::module::{Module, StepOutput};
pub use training::optimizer::{Optimizer, Scheduler};
pub use training::state::{CheckpointState, Property};
pub use training::timing::{benchmark, profile};
pub use training::trainer::{TrainOptions, Trainer};

/// Compiles the README's Rust example with the tests.
#[cfg(doctest)]
#[doc = include_str!("../../../README.md")]
struct Readme;
