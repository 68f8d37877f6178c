//! Adds the error rates of the texts that a model writes to its other scores.

use anyhow::{Context, Result};
use qat_base::{ErrorKind, WithKind};
use qat_data::{Dataset, Share, TextOutput};
use qat_passes::analysis::AnalyzedModel;
use qat_runtime::Device;

use super::{Evaluation, Scoring};
use crate::text::{ErrorRates, Transcriber, source_inputs};

impl Scoring<'_> {
    /// Returns the same scoring for the runs that read a given text, which tell no error rate.
    pub fn without_error_rates(self) -> Self {
        Self {
            metric: self.metric.filter(|metric| !metric.is_error_rate()),
            ..self
        }
    }

    /// Adds the error rates to a model's scores, if one is the metric or the data is speech.
    pub(super) fn add_error_rates(
        self,
        scores: &mut Evaluation,
        model: &AnalyzedModel,
        float: Option<&AnalyzedModel>,
        data: &Dataset,
        device: &Device,
    ) -> Result<()> {
        let asked = self.metric.filter(|metric| metric.is_error_rate());
        let mut rates = ErrorRates::default();
        if asked.is_some() || data.is_audio() {
            match self.error_rates(model, float, data, device) {
                Ok(own) => rates = own,
                // A model that has left its vocabulary behind still has its other scores.
                Err(error)
                    if asked.is_none()
                        && ErrorKind::of(&error) == Some(ErrorKind::InvalidModel) =>
                {
                    self.monitor
                        .notice(&format!("the scores have no word error rate: {error:#}"));
                }
                Err(error) => return Err(error),
            }
        }
        if let Some([words, characters]) = rates.values() {
            scores.wer = Some(words);
            scores.cer = Some(characters);
            scores.intervals.wer = rates.words.interval_of_positive().filter(|_| words > 0.0);
            scores.intervals.cer = rates
                .characters
                .interval_of_positive()
                .filter(|_| characters > 0.0);
        }
        if let Some(metric) = asked {
            let value = scores.values().find(|(own, _)| *own == metric);
            let missing = || format!("`metric={metric}` needs {}", super::tally::needs_of(metric));
            (scores.metric, scores.value) = value
                .with_context(missing)
                .with_kind(ErrorKind::InvalidOption)?;
        }
        Ok(())
    }

    /// Compares a model's texts with the data's own, or else with the float model's. Each rank takes
    /// its share of the samples.
    fn error_rates(
        self,
        model: &AnalyzedModel,
        float: Option<&AnalyzedModel>,
        data: &Dataset,
        device: &Device,
    ) -> Result<ErrorRates> {
        let mut rates = ErrorRates::default();
        let Some(mut output) = data.text_output()? else {
            return Ok(rates);
        };
        let inputs = source_inputs(model.working()?.graph);
        let given = data.target_texts(&inputs)?;
        let has_texts = given.iter().any(Option::is_some);
        if let (true, TextOutput::Tokens(decoding)) = (has_texts, &mut output) {
            decoding.generation.allow_whole_texts();
        }
        let rows =
            Vec::from_iter((0..given.len()).filter(|&row| !has_texts || given[row].is_some()));
        let share = Share {
            index: self.ranks.rank(),
            readers: self.ranks.size(),
        };
        let rows = &rows[share.of(0..rows.len())];
        let data = data.subset(rows);
        let transcriber = Transcriber {
            device,
            monitor: self.monitor,
        };
        let references = match (float, &output) {
            _ if rows.is_empty() => Vec::new(),
            _ if has_texts => Vec::from_iter(rows.iter().filter_map(|&row| given[row].clone())),
            (None, _) => Vec::new(),
            (Some(float), TextOutput::Letters(_)) => transcriber.texts(float, &data, &output)?,
            (Some(_), TextOutput::Tokens(decoding)) => {
                let samples = data.select(&inputs)?;
                let targets =
                    (0..rows.len()).filter_map(|row| data.target(samples.row_in_file(row)));
                targets
                    .map(|own| decoding.decode(&own.text))
                    .collect::<Result<_>>()?
            }
        };
        let is_reference =
            !has_texts && float.is_some_and(|own| std::ptr::eq(own.source(), model.source()));
        let texts = if is_reference || references.is_empty() {
            references.clone()
        } else {
            transcriber.texts(model, &data, &output)?
        };
        for (reference, text) in references.iter().zip(&texts) {
            rates.add(reference, text);
        }
        let mut total = ErrorRates::default();
        for own in self.ranks.gather("adds up error rates", rates)? {
            total.merge(own);
        }
        Ok(total)
    }
}
