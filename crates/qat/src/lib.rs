//! Quantization-aware training for ONNX models, with no training code.
//!
//! [`finetune`] takes a float or a QDQ model and some data, and does the whole job. Its parts are public too.
//! [`quantize`] makes a QDQ model of a float one.
//! [`generate_artifacts`] turns a QDQ model into training, eval and optimizer graphs and a checkpoint. From there,
//! a [`Trainer`] does the rest, or you write the loop:
//!
//! ```
//! use qat::{Batch, CheckpointState, ExportOptions, GenerateOptions, Module, Optimizer};
//!
//! # let scratch = tempfile::tempdir()?;
//! # let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../../artifacts/mnist/model.onnx");
//! # let (artifacts, exported) = (scratch.path().join("artifacts"), scratch.path().join("trained.onnx"));
//! # let (pixels, labels) = ((0..2 * 784).map(|at| (at % 5) as f32 / 4.0).collect::<Vec<_>>(), [3_i64, 7]);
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
//! The names follow ONNX Runtime's training API. `docs/from-onnx-runtime.md` maps each of its calls to ours.
//!
//! Each command of the `qat` binary is also a function here:
//! [`evaluate`], [`export`], [`import_ort`], [`export_ort_checkpoint`], [`inspect`], [`check_target`], [`report`],
//! [`benchmark`], [`profile`], [`devices`], [`selftest`] and [`Model::run`].
//!
//! With the feature `mpi`, the processes that `mpirun` or `srun` starts train one model together; see [`Ranks`].

#![warn(missing_docs)]

mod batch;
mod data_checks;
mod dataset;
mod device;
mod discovery;
mod error;
mod export;
mod finetune;
mod fixed_batch;
mod generate;
mod loss;
mod memory;
mod model;
mod model_config;
mod ort;
mod quantize;
mod ranks;
mod report;
mod scoring;
mod selftest;
mod summary;
mod training;

pub use batch::{Batch, Element, Tensor};
pub use dataset::Dataset;
pub use device::{Device, DeviceKind, DeviceOptions, Precision};
pub use discovery::{DeviceInfo, devices};
pub use error::{Error, Result};
pub use export::{ExportOptions, export};
pub use finetune::{FinetuneOptions, Finetuned, Scored, finetune};
pub use generate::{GenerateOptions, OptimizerKind, generate_artifacts};
pub use loss::{ClassWeights, Distill, Loss, LossOptions};
pub use model::{Model, ModelOptions, ModelSource};
pub use ort::{ImportOptions, export_ort_checkpoint, import_ort};
pub use qat_data::{DataOptions, DecimalMark, Interpolation, Resize};
pub use qat_quantize::{Calibration, Finding, Granularity, LayerTypes, QuantType, QuantizeOptions, Target, Verdict};
pub use quantize::{Quantized, check_target, quantize};
pub use ranks::Ranks;
pub use report::report;
pub use scoring::{Comparison, EvalOptions, Evaluation, Metric, evaluate};
pub use selftest::{SelfTest, SelfTestCheck, selftest};
pub use summary::{QuantizerSummary, Summary, TensorSummary, inspect};
pub use training::{
    Benchmark, CheckpointState, Event, Module, Optimizer, Profile, ProfileRow, Progress, Property, Schedule, Scheduler,
    StepOutput, TrainOptions, TrainReport, Trainer, benchmark, profile,
};

/// Compiles the README's Rust example with the tests.
#[cfg(doctest)]
#[doc = include_str!("../../../README.md")]
struct Readme;
