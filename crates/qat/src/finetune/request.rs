//! What `finetune` was asked to do, and the checks that come before any work.

use std::path::{Path, PathBuf};

use anyhow::Result;
use qat_base::options::settings;
use qat_data::Dataset;
use qat_eval::loss::pass_options;
use qat_eval::scoring::ensure_same_device_kind;
use qat_graph::Model;
use qat_ranks::Group;
use qat_runtime::Device;
use qat_store::{Folder, Staging};
use qat_train::observer::Observer;
use qat_train::options::ensure_may_write;

use super::FinetuneOptions;
use super::workplace::Workplace;
use crate::destination::Destination;
use crate::output::{ensure_not_input, input_size};
use crate::source::ModelSource;

/// The arguments of one `finetune`, with its ranks and its observer.
pub struct Request<'a> {
    pub source: ModelSource<'a>,
    pub data: &'a Dataset,
    /// The ONNX file of the destination.
    pub out: &'a Path,
    pub destination: &'a Destination,
    pub device: &'a Device,
    pub options: &'a FinetuneOptions,
    pub ranks: &'static Group,
    pub observer: &'a Observer<'a>,
}

/// The models that the user has named, as they were read.
pub struct Models {
    /// The float or QDQ model to fine-tune.
    pub given: Model,
    /// The size of its files.
    pub given_bytes: u64,
    /// The float model that the options name.
    pub float: Option<Model>,
    /// The size of its files, or else of the given model's.
    pub float_bytes: u64,
    /// All files that those came from.
    pub files: Vec<PathBuf>,
}

impl Request<'_> {
    /// Reads the model and any float model.
    pub fn read_models(&self) -> Result<Models> {
        let (given, mut files) = self.source.read()?;
        let given_bytes = input_size(&given, &files)?;
        let own_files = files.len();
        let float = self.options.generate.read_float_model(&mut files)?;
        let float_bytes = float
            .as_ref()
            .map(|float| input_size(float, &files[own_files..]));
        Ok(Models {
            float_bytes: float_bytes.unwrap_or(Ok(given_bytes))?,
            given,
            given_bytes,
            float,
            files,
        })
    }

    /// Returns the options, with each that stands in two places copied to the one that reads it.
    pub fn consistent_options(&self) -> FinetuneOptions {
        let mut options = self.options.clone();
        let loss = &mut options.generate.loss;
        options.quantize.loss_on = pass_options(loss).on;
        options.quantize.fixed_inputs.clone_from(&loss.fixed_inputs);
        loss.class_weights = options
            .train
            .class_weights
            .take()
            .or(loss.class_weights.take());
        options.generate.overwrite = options.train.overwrite;
        options
    }

    /// Returns the eval data that the user gave.
    pub fn eval_data(&self) -> Option<&Dataset> {
        self.options.train.eval_data.as_ref().map(|own| &own.inner)
    }

    /// Refuses ranks with other models or options than rank 0. The trainer compares the data.
    pub fn ensure_ranks_agree(&self, model_files: &[PathBuf]) -> Result<()> {
        ensure_same_device_kind(self.device, self.ranks)?;
        let FinetuneOptions {
            quantize,
            generate,
            train,
            choose_loss,
            ..
        } = &self.consistent_options();
        self.ranks.ensure_same(|| {
            let mut all = settings(train)?;
            all.extend(settings(quantize)?);
            all.extend(settings(generate)?);
            all.insert(
                "the model".into(),
                qat_store::describe_contents(model_files)?,
            );
            all.insert("the choice of the loss".into(), choose_loss.to_string());
            all.insert(
                "the search for a learning rate".into(),
                train.learning_rate.is_none().to_string(),
            );
            Ok(all)
        })
    }

    /// Finds what would stop the results from being saved, or would replace an input.
    pub fn check_outputs(&self, model_files: &[PathBuf], workplace: &Workplace) -> Result<()> {
        let FinetuneOptions { train, report, .. } = self.options;
        let mut taken = model_files.to_vec();
        taken.extend(
            [self.data]
                .into_iter()
                .chain(self.eval_data())
                .flat_map(Dataset::files)
                .cloned(),
        );
        self.destination.check(&taken)?;
        taken.extend(self.destination.paths());
        for output in report.iter().chain(&train.metrics_file) {
            ensure_not_input(output, &taken)?;
            // The report is written after the model.
            if report.as_ref() != Some(output) || !self.destination.will_hold(output) {
                Staging::default().create(output)?;
            }
            taken.push(output.to_owned());
        }
        for path in &taken {
            Folder::ensure_not_own_file(workplace.path(), path)?;
        }
        Folder::ensure_replaceable(workplace.lock()?)?;
        ensure_may_write(train, &Folder::trained_checkpoint_in(workplace.path()))
    }
}
