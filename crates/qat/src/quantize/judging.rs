//! Chooses the samples and the loss by which `quantize` scores its result.

use anyhow::{Result, ensure};
use qat_base::{ErrorKind, WithKind};
use qat_data::Dataset;
use qat_eval::Judge;
use qat_eval::checks::LabelCheck;
use qat_eval::data::{describe, samples_for_tokens, subsample};
use qat_eval::loss::{Loss, LossOptions, choose_loss, pass_options};
use qat_eval::scoring::Scoring;
use qat_eval::text::Transcriber;
use qat_passes::pipeline::ModelSignature;
use qat_quantize::{QuantizeOptions, unfitted_samples};
use qat_ranks::Group;

use super::ScoreOptions;
use super::job::Job;
use crate::error::unless_cancelled;
use crate::model_config;

/// Without eval data, one sample in so many is scored, within the two limits below. Scoring runs
/// the float model three times and the result once, and should stay a small part of the job.
const SAMPLES_PER_SCORED: usize = 8;
const MIN_SCORED: usize = 32;
const MAX_SCORED: usize = 128;
/// A language model is scored on about so many tokens at most, as each is a term of its scores.
const MAX_SCORED_TOKENS: usize = 2048;
/// A small batch keeps scoring within the memory that quantizing takes.
const BATCH_SIZE: usize = 4;

impl<'a> Job<'a> {
    /// Returns the judge of this job's models, which has scored the float model already. It goes by
    /// the labels if they fit that model, and otherwise by the distance from it.
    pub fn judge(&self, options: &ScoreOptions) -> Result<Judge<'a>> {
        let signature = self.float.signature(&pass_options(&self.distillation))?;
        let data = self
            .data_to_score(options, &signature)
            .with_kind(ErrorKind::InvalidData)?;
        let loss = choose_loss(&self.distillation, &signature, &data, true)?.options;
        // Labels that the check of the data has left out are still there to be found.
        let lacks_labels = loss.kind == Loss::CrossEntropy
            && !signature.has_own_loss
            && signature.values.len() == 1
            && data.labels(&signature.inputs).is_none();
        if loss.kind == Loss::Distill || lacks_labels {
            return self.tried_judge(options, self.distillation.clone(), data);
        }
        let error = match unless_cancelled(self.judge_by_labels(options, loss, &data))? {
            Ok(judge) => return Ok(judge),
            Err(error) => error,
        };
        let unlabelled = data.ignoring_labels();
        match unless_cancelled(self.tried_judge(options, self.distillation.clone(), unlabelled))? {
            Ok(judge) => {
                self.observer.notice(&format!(
                    "the scores do without the labels of {}: {error:#}",
                    describe(&data)
                ));
                Ok(judge)
            }
            Err(_) => Err(error),
        }
    }

    /// Returns the eval data, or else some samples of the calibration data.
    fn data_to_score(&self, options: &ScoreOptions, signature: &ModelSignature) -> Result<Dataset> {
        let predicts_next_token = signature.predicts_next_token;
        let Some(eval_data) = &options.eval_data else {
            ensure!(!self.data.is_absent(), "there is no `data` or `eval_data`");
            let data = self.data.predicting_next_token(predicts_next_token);
            return samples_to_score(&data, signature, &self.options);
        };
        let eval_data = if self.data.is_absent() {
            model_config::data_for(&eval_data.inner, self.float.source(), self.source)?
        } else {
            eval_data.inner.matched_to(&self.data)?
        };
        let transcriber = Transcriber {
            device: self.device,
            monitor: self.observer,
        };
        let eval_data = transcriber.with_decoder_tokens(&self.float, &eval_data)?;
        let eval_data = eval_data.predicting_next_token(predicts_next_token);
        self.label_check(&self.distillation).apply(&eval_data)
    }

    fn judge_by_labels(
        &self,
        options: &ScoreOptions,
        loss: LossOptions,
        data: &Dataset,
    ) -> Result<Judge<'a>> {
        // A table's column that was only guessed to hold the labels has not been doubted so far.
        let data = if data.may_guess_labels() {
            self.label_check(&loss).apply(data)?
        } else {
            data.clone()
        };
        self.tried_judge(options, loss, data)
    }

    fn label_check(&self, loss: &LossOptions) -> LabelCheck<'_> {
        LabelCheck {
            model: &self.float,
            loss: pass_options(loss),
            device: self.device,
            monitor: self.observer,
        }
    }

    /// Returns a judge, if it can score the float model.
    fn tried_judge(
        &self,
        options: &ScoreOptions,
        loss: LossOptions,
        data: Dataset,
    ) -> Result<Judge<'a>> {
        let scoring = Scoring {
            batch_size: BATCH_SIZE,
            ranks: Group::alone(),
            metric: options.metric,
            monitor: self.observer,
        };
        let judge = Judge::new(scoring, loss, data, Some(self.float.clone()), self.device);
        judge.float_scores().with_kind(ErrorKind::InvalidData)?;
        Ok(judge)
    }
}

/// Draws the samples that are scored where there is no eval data.
fn samples_to_score(
    data: &Dataset,
    signature: &ModelSignature,
    options: &QuantizeOptions,
) -> Result<Dataset> {
    let inputs = &signature.inputs;
    let count = data.select(inputs)?.count()?;
    let mut wanted = (count / SAMPLES_PER_SCORED).clamp(MIN_SCORED, MAX_SCORED);
    if signature.predicts_next_token {
        wanted = wanted.min(samples_for_tokens(data, inputs, MAX_SCORED_TOKENS)?);
    }
    let unfitted = unfitted_samples(data, count, signature.predicts_next_token, options);
    subsample(&unfitted, inputs, wanted)
}
