//! The stages of `quantize`, in their order.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use qat_base::{ErrorKind, WithKind};
use qat_data::Dataset;
use qat_eval::Judge;
use qat_eval::checks::LabelCheck;
use qat_eval::loss::{Loss, LossOptions, pass_options};
use qat_eval::scoring::{Evaluation, scored};
use qat_eval::text::{Transcriber, distill_letters};
use qat_onnx::Loading;
use qat_passes::analysis::AnalyzedModel;
use qat_quantize::{Meter, QuantizeOptions};
use qat_runtime::Device;
use qat_train::observer::Observer;

use super::{Quantized, QuantizedFile, ScoreOptions};
use crate::destination::Packaging;
use crate::engine_check::{EngineCheck, Subject};
use crate::error::unless_cancelled;
use crate::model_config;
use crate::output::{file_size, input_size};
use crate::sequences;
use crate::source::ModelSource;

/// A float model that has been read, with its data.
pub struct Job<'a> {
    pub source: ModelSource<'a>,
    /// The float model. Its metadata says how the data is read.
    pub float: AnalyzedModel,
    /// The data as it is read for that model, without any class names that do not fit it.
    pub data: Dataset,
    /// The distance from the float model, within the scope that the options name.
    pub distillation: LossOptions,
    /// The files of the float model and the data.
    inputs: Vec<PathBuf>,
    /// The size of the float model's files.
    input_bytes: u64,
    pub device: &'a Device,
    /// The user's options, with the defaults that suit the data.
    pub options: QuantizeOptions,
    pub observer: &'a Observer<'a>,
}

impl<'a> Job<'a> {
    pub fn new(
        source: ModelSource<'a>,
        data: &Dataset,
        device: &'a Device,
        options: &QuantizeOptions,
        observer: &'a Observer<'a>,
    ) -> Result<Self> {
        let (mut model, mut inputs) = source.load(Loading::OnDemand)?;
        let input_bytes = input_size(&model, &inputs)?;
        let mut distillation = LossOptions::default();
        distillation.kind = Loss::Distill;
        distillation.on.clone_from(&options.loss_on);
        distillation.fixed_inputs.clone_from(&options.fixed_inputs);
        let loss = pass_options(&distillation);
        let float = AnalyzedModel::new(model.clone(), loss.scope());
        let data = model_config::data_for(data, &model, source)?;
        distill_letters(&float, &data, &mut distillation);
        let options = sequences::suited_to(&data, options);
        let data = sequences::only_needed(&data, &float, options.calibration_samples, observer)?;
        let transcriber = Transcriber {
            device,
            monitor: observer,
        };
        let mut data = transcriber.with_decoder_tokens(&float, &data)?;
        // A language model is calibrated on all of a long text, and not only on its start.
        if data.is_text()
            && float
                .signature(&loss)
                .is_ok_and(|signature| signature.predicts_next_token)
        {
            data = data.predicting_next_token(true);
        }
        // The class names go into the model's metadata, so they stay only if they fit the model.
        let data = LabelCheck {
            model: &float,
            loss,
            device,
            monitor: observer,
        }
        .apply(&data)
        .with_kind(ErrorKind::InvalidData)?;
        model_config::store(&mut model, &data.model_config())?;
        inputs.extend_from_slice(data.files());
        Ok(Self {
            source,
            float: float.with_source(model),
            data,
            distillation,
            inputs,
            input_bytes,
            device,
            options,
            observer,
        })
    }

    /// Makes the QDQ model, and scores it only as far as a budget needs that.
    pub fn quantize(&self, packaging: &Packaging) -> Result<qat_quantize::Quantized> {
        let judge = self
            .options
            .max_drop
            .map(|_| self.judge(&ScoreOptions::default()));
        self.quantize_for(packaging, Path::new(""), judge.transpose()?.as_ref())
    }

    /// Makes the QDQ model for this path. A limit on its score needs the `judge`.
    fn quantize_for(
        &self,
        packaging: &Packaging,
        out: &Path,
        judge: Option<&Judge>,
    ) -> Result<qat_quantize::Quantized> {
        let meter = Meter {
            input: self.source.as_input(self.input_bytes),
            bytes: &|model| packaging.size_of(model, out),
            points_lost: &|model| judge.context("the model has no score")?.points_lost(model),
            lists_widths: false,
        };
        qat_quantize::quantize(
            &self.float,
            &self.data,
            self.device,
            &self.options,
            &meter,
            self.observer,
        )
        .with_context(|| format!("cannot quantize {}", self.source.describe()))
    }

    /// Returns the QDQ model as the API has it, with all notices so far.
    pub fn account_of(
        &self,
        quantized: &qat_quantize::Quantized,
        packaging: Packaging,
    ) -> Quantized {
        Quantized {
            packaging,
            model: quantized.model.source().clone(),
            inputs: self.inputs.clone(),
            layers: quantized.layers,
            quantized_layers: quantized.quantized_layers,
            activations: quantized.activations,
            samples: quantized.samples,
            notices: self.observer.notices_so_far(),
        }
    }

    /// Quantizes, scores, checks the result in the engine, and writes it.
    pub fn write(mut self, out: &Path, scoring: &ScoreOptions) -> Result<QuantizedFile> {
        let eval_data = scoring.eval_data.as_ref().map(|own| &own.inner);
        self.inputs
            .extend(eval_data.into_iter().flat_map(Dataset::files).cloned());
        let data = eval_data.into_iter().chain([&self.data]);
        let packaging = Packaging::of(self.source, data, self.observer)?;
        let destination = packaging.at(out)?;
        destination.check(&self.inputs)?;
        let out = destination.model_file();
        let check = (!scoring.no_engine_check)
            .then(|| EngineCheck::if_available(&self.options, self.observer))
            .flatten();
        let judge = match unless_cancelled(self.judge(scoring))? {
            Err(error)
                if scoring.eval_data.is_some()
                    || scoring.metric.is_some()
                    || self.options.max_drop.is_some() =>
            {
                return Err(error.context(format!("cannot score {}", self.source.describe())));
            }
            // Quantizing says better what is wrong with a model or its data, so this has to wait.
            judge => judge,
        };

        let quantized = self.quantize_for(&packaging, out, judge.as_ref().ok())?;
        let bytes = destination.size_of(quantized.model.source())?;
        let mut outcome = QuantizedFile {
            model: self.account_of(&quantized, packaging),
            bytes,
            float: None,
            quantized: None,
            improved: false,
            missing_kernels: quantized.missing_kernels.clone(),
            engine: None,
        };
        if let Some((judge, scores)) = self.scores_of(&quantized.model, judge)? {
            let subject = Subject {
                model: &quantized.model,
                scores: &scores,
                given: &self.float,
            };
            if let Some(check) = check {
                check.verify_parts(destination.packaging(), quantized.model.source())?;
                outcome.engine = check.measure(&judge, subject, self.source.file().as_deref())?;
            }
            let float_bytes = if self.source.is_encoder_decoder() {
                self.input_bytes
            } else {
                file_size(self.float.source(), out)?
            };
            let of_float = judge.float_scores()?;
            outcome.float = of_float.map(|scores| scored(scores.clone(), float_bytes));
            outcome.quantized = Some(scored(scores, bytes));
        }
        outcome.model.notices = self.observer.notices_so_far();
        destination.write(quantized.model.source())?;
        Ok(outcome)
    }

    /// Returns the judge with a model's scores, or else gives a notice of why there are none.
    fn scores_of(
        &self,
        model: &AnalyzedModel,
        judge: Result<Judge<'a>>,
    ) -> Result<Option<(Judge<'a>, Evaluation)>> {
        let with_scores = |judge: Judge<'a>| judge.score(model).map(|scores| (judge, scores));
        let outcome = unless_cancelled(judge.and_then(with_scores))?;
        if let Err(error) = &outcome {
            self.observer.notice(&format!(
                "the result is neither scored nor checked: {error:#}"
            ));
        }
        Ok(outcome.ok())
    }
}
