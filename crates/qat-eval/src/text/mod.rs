//! Models whose answer is a text: what they write for some data, and what they should.
//!
//! `greedy` runs a decoder token by token, on the two sessions of `stepper`. `error_rates` compares
//! texts.

mod error_rates;
mod greedy;
mod stepper;

use anyhow::{Context, Result, ensure};
use qat_base::numbers::counted;
use qat_base::{ErrorKind, Monitor, Stage, WithKind};
use qat_data::{Dataset, Decoding, Letters, Samples, Target, TextOutput, is_derivable};
use qat_graph::{DECODER_IDS, DECODER_MASK, Graph, Tensor, ValueInfo};
use qat_passes::analysis::AnalyzedModel;
use qat_passes::expand::expand_composites;
use qat_runtime::{Buffer, Device, Session};

use crate::loss::{Distill, LossOptions};
use crate::prediction::argmax;
pub use error_rates::ErrorRates;
use greedy::generate;
use stepper::Stepper;

/// So many recordings are decoded side by side. Their encoder takes much memory.
const RECORDINGS_AT_ONCE: usize = 4;
const TEXTS_AT_ONCE: usize = 32;

/// Returns the inputs of a graph that the data itself gives, which leaves out a decoder's.
pub fn source_inputs(graph: &Graph) -> Vec<ValueInfo> {
    let is_source = |input: &&ValueInfo| {
        ![DECODER_IDS, DECODER_MASK].contains(&input.name.as_str()) && !is_derivable(input)
    };
    graph.inputs.iter().filter(is_source).cloned().collect()
}

/// Has a CTC model's logits distilled as classes, which their layer alone may not show them to be.
pub fn distill_letters(model: &AnalyzedModel, data: &Dataset, loss: &mut LossOptions) {
    if let [logits] = &model.source().graph.outputs[..]
        && data.is_for_ctc()
        && loss.distill.is_empty()
        && loss.on.is_empty()
    {
        loss.distill.push((logits.name.clone(), Distill::Kl));
    }
}

/// Runs models that write text.
#[derive(Clone, Copy)]
pub struct Transcriber<'a> {
    /// The device that runs them.
    pub device: &'a Device,
    /// Hears of each batch, and may cancel.
    pub monitor: &'a dyn Monitor,
}

impl Transcriber<'_> {
    /// Gives each sample the tokens that its decoder reads, if the data lacks
    /// them. They are those of the data's own text, or else those that this model generates.
    pub fn with_decoder_tokens(self, model: &AnalyzedModel, data: &Dataset) -> Result<Dataset> {
        if !data.lacks_decoder_tokens() {
            return Ok(data.clone());
        }
        let Some(output @ TextOutput::Tokens(decoding)) = &data.text_output()? else {
            return Ok(data.clone());
        };
        let inputs = source_inputs(model.working()?.graph);
        let samples = data.select(&inputs)?;
        let texts = data.target_texts(&inputs)?;
        let has_text = Vec::from_iter(texts.iter().map(Option::is_some));
        match has_text.iter().filter(|&&has| !has).count() {
            0 => {}
            all if all == texts.len() => data.tell(
                "it has no target texts, so the decoder reads the float model's greedy output"
                    .into(),
            ),
            some => data.tell(format!(
                "the float model's greedy output stands in for the text of {}",
                counted(some, "sample")
            )),
        }
        let mut targets = self.generate(model, data, decoding, &has_text)?;
        for (row, (target, text)) in targets.iter_mut().zip(&texts).enumerate() {
            let Some(text) = text else { continue };
            target.text = decoding.encode(text)?;
            target.is_generated = false;
            let room = decoding.generation.max_length - target.prompt.len() + 1;
            ensure!(
                target.text.len() <= room,
                ErrorKind::InvalidData.error(format!(
                    "{}: the text for {} has {} tokens, and the decoder takes {room}",
                    samples.origin(),
                    samples.describe_row(row),
                    target.text.len()
                ))
            );
        }
        data.with_targets(&samples, targets, output)
    }

    /// Does what [`Self::with_decoder_tokens`] does, for a job with this loss. For a CTC model, it
    /// makes labels of any transcripts, and gives the loss its blank. Without any, it settles how
    /// the logits are distilled.
    pub fn with_targets(
        self,
        model: &AnalyzedModel,
        data: &Dataset,
        loss: &mut LossOptions,
    ) -> Result<Dataset> {
        if !data.is_for_ctc() || !data.is_audio() {
            return self.with_decoder_tokens(model, data);
        }
        let inputs = source_inputs(model.working()?.graph);
        let texts = data.target_texts(&inputs)?;
        if texts.iter().all(Option::is_none) {
            distill_letters(model, data, loss);
            return Ok(data.clone());
        }
        let Some(output @ TextOutput::Letters(letters)) = &data.text_output()? else {
            return Ok(data.clone());
        };
        loss.ctc_blank.get_or_insert(letters.blank);
        let samples = data.select(&inputs)?;
        let spelled = Vec::from_iter(
            texts
                .iter()
                .map(|text| Some(letters.encode(text.as_ref()?))),
        );
        let lacking =
            Vec::from_iter((0..spelled.len()).filter(|&row| !matches!(spelled[row], Some(Ok(_)))));
        let mut stand_ins = Vec::new().into_iter();
        if let Some(&first) = lacking.first() {
            let reason = match &spelled[first] {
                Some(Err(error)) => error.to_string(),
                _ => "it has none of its own".into(),
            };
            data.tell(format!(
                "the float model's text stands in for that of {}, such as {}: {reason}",
                counted(lacking.len(), "sample"),
                samples.describe_row(first)
            ));
            stand_ins = self
                .spell(model, &data.subset(&lacking), letters)?
                .into_iter();
        }
        let target = |own: Option<Result<Vec<u32>>>| {
            let own = own.and_then(Result::ok);
            Ok(Target {
                is_generated: own.is_none(),
                text: own
                    .map_or_else(|| letters.encode(&stand_ins.next().unwrap_or_default()), Ok)?,
                prompt: Vec::new(),
            })
        };
        let targets = spelled.into_iter().map(target).collect::<Result<_>>()?;
        data.with_targets(&samples, targets, output)
    }

    /// Returns the text that a model writes for each sample.
    pub fn texts(
        self,
        model: &AnalyzedModel,
        data: &Dataset,
        output: &TextOutput,
    ) -> Result<Vec<String>> {
        match output {
            TextOutput::Letters(letters) => self.spell(model, data, letters),
            TextOutput::Tokens(decoding) => {
                let targets = self.generate(model, data, decoding, &[])?;
                targets
                    .iter()
                    .map(|own| decoding.decode(&own.text))
                    .collect()
            }
        }
    }

    /// Generates each sample's tokens. One that `has_text` gets only its prompt.
    fn generate(
        self,
        model: &AnalyzedModel,
        data: &Dataset,
        decoding: &Decoding,
        has_text: &[bool],
    ) -> Result<Vec<Target>> {
        let working = model.working()?;
        let mut stepper = Stepper::new(working.graph, working.facts, self.device)
            .with_kind(ErrorKind::InvalidModel)?;
        let samples = data.select(&source_inputs(working.graph))?;
        let size = if data.is_text() {
            TEXTS_AT_ONCE
        } else {
            RECORDINGS_AT_ONCE
        };
        self.for_each_part(&samples, size, |rows, inputs| {
            let wants_text =
                Vec::from_iter(rows.iter().map(|&row| has_text.get(row) != Some(&true)));
            generate(&mut stepper, inputs, &decoding.generation, &wants_text)
        })
    }

    /// Returns the text of the best class of each frame, for a CTC model.
    fn spell(
        self,
        model: &AnalyzedModel,
        data: &Dataset,
        letters: &Letters,
    ) -> Result<Vec<String>> {
        let mut graph = model.working()?.graph.clone();
        graph.outputs.truncate(1);
        graph.prune();
        let samples = data.select(&graph.inputs)?;
        let mut session = Session::new(expand_composites(&graph)?, self.device)?;
        self.for_each_part(&samples, 1, |rows, inputs| {
            let logits = session.run(inputs.into_iter().map(Buffer::from).collect())?;
            let logits = logits
                .into_iter()
                .next()
                .context("the model has no output")?
                .into_host()?;
            let &[count, frames @ (1..), classes @ (1..)] = logits.shape() else {
                anyhow::bail!(
                    "a CTC model gives [samples, frames, letters], but this one {:?}",
                    logits.shape()
                );
            };
            ensure!(
                count == rows.len(),
                "the model gives {count} results for {} samples",
                rows.len()
            );
            let scores = logits.to_f32();
            let best = Vec::from_iter(
                scores
                    .chunks(classes)
                    .map(|own| argmax(own.iter().copied()) as u32),
            );
            Ok(best.chunks(frames).map(|own| letters.decode(own)).collect())
        })
    }

    /// Passes over the samples in batches, and collects what `run` gives for each sample.
    fn for_each_part<T>(
        self,
        samples: &Samples,
        batch_size: usize,
        mut run: impl FnMut(&[usize], Vec<Tensor>) -> Result<Vec<T>>,
    ) -> Result<Vec<T>> {
        let count = samples.count()?;
        let fixed_size = samples.fixed_batch_size();
        let size = fixed_size.unwrap_or(batch_size).max(1);
        let mut results = Vec::new();
        for start in (0..count).step_by(size) {
            self.monitor.progress(Stage::Decoding, start, count)?;
            // A model that is tied to a batch size has its last batch filled up.
            let end = if fixed_size.is_some() {
                start + size
            } else {
                count.min(start + size)
            };
            let rows = Vec::from_iter((start..end).map(|row| row % count));
            for rows in samples.runs(&rows) {
                let own = run(rows, samples.batch(rows)?);
                results.extend(own.with_context(|| {
                    format!("{}, {}", samples.origin(), samples.describe_rows(rows))
                })?);
            }
        }
        self.monitor.progress(Stage::Decoding, count, count)?;
        results.truncate(count);
        Ok(results)
    }
}
