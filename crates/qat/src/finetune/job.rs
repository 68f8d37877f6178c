//! The stages of `finetune`. Rank 0 does all but the training by itself.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::Context;
use qat_graph::Model;
use qat_passes::pipeline::{self, Outline};
use qat_quantize::adapt::{Engine, RoundedBiases};
use qat_ranks::Group;
use qat_store::{Checkpoint, Folder, Staging};

use super::workplace::Workplace;
use super::{FinetuneOptions, Finetuned, Scored, hold_back, recipe};
use crate::data_checks::LabelCheck;
use crate::export::exported;
use crate::generate::create_artifacts;
use crate::loss::{check_data, choose_loss};
use crate::quantize::{ensure_not_input, file_size};
use crate::scoring::score_model;
use crate::training::Finetuning;
use crate::{Dataset, Device, Event, GenerateOptions, ModelSource, TrainOptions, Trainer, model_config};

pub struct Job<'a> {
    pub source: ModelSource<'a>,
    pub data: Dataset,
    pub out: &'a Path,
    pub workplace: &'a mut Workplace,
    pub device: &'a Device,
    pub ranks: &'static Group,
    pub options: FinetuneOptions,
    pub observe: &'a mut dyn FnMut(Event),
    /// Quantizing and generating notice some of the same things.
    pub told: HashSet<String>,
}

/// What rank 0 keeps from before the training for after it.
struct Start {
    model: Model,
    rounded_biases: RoundedBiases,
    float: Option<Model>,
    quantized: Scored,
    float_scores: Option<Scored>,
}

impl Job<'_> {
    fn notice(&mut self, text: &str) {
        if self.told.insert(text.into()) {
            (self.observe)(Event::Notice(text));
        }
    }

    pub fn run(mut self) -> anyhow::Result<Finetuned> {
        let ranks = self.ranks;
        ranks.led("locks its folder", || self.workplace.acquire(self.out))?;
        let (mut given, mut files) = self.source.read()?;
        let float = self.options.generate.read_float_model(&mut files)?;
        self.device.ensure_same_kind(ranks)?;
        self.ensure_ranks_agree(&files)?;
        ranks.led("checks its outputs", || self.check_outputs(files))?;
        let float = float.or_else(|| (!qat_quantize::is_quantized(&given)).then(|| given.clone()));
        let outline = pipeline::outline(&given, &self.options.generate.loss.to_pass_options())
            .with_context(|| self.source.describe())?;
        self.data = self.data.for_model(|| model_config::of_model(&given, self.source))?;
        self.adapt_to(&outline, float.is_some())?;
        self.check_labels(float.as_ref().unwrap_or(&given))?;
        model_config::store(&mut given, &self.data.arrays.model_config())?;
        let FinetuneOptions { generate, train, .. } = &self.options;
        let counted = check_data(&given, &generate.loss, &self.data, train.eval_data.as_ref())
            .with_context(|| self.source.describe())?;
        let (training, held_back, notice) =
            hold_back::split(&self.data, counted, &outline.inputs, &self.options.train)?;
        notice.iter().for_each(|text| self.notice(text));
        let steps = self.options.train.total_steps(training.arrays.select(&outline.inputs)?.count()?);
        let searches_rate = self.options.train.learning_rate.is_none();

        let start = ranks
            .is_lead()
            .then(|| self.prepare(given, float, &outline, [&training, &held_back], steps))
            .transpose()?;
        let folder = self.pass_on()?;
        self.options.train.eval_data = Some(held_back.clone());
        let results = start.iter().map(|start| (self.out, start.quantized.bytes)).collect();
        let finetuning = Finetuning { searches_rate, results };
        Trainer::of(folder.clone(), self.device)?.run(
            &training,
            &self.options.train,
            Some(&finetuning),
            &mut |event| {
                self.workplace.has_trained |= matches!(event, Event::Step(_));
                (self.observe)(event);
            },
        )?;
        ranks
            .led("writes the model", || self.conclude(start.context("only rank 0 has the start")?, &folder, &held_back))
    }

    /// Quantizes, scores, completes the options and writes the artifacts.
    fn prepare(
        &mut self,
        given: Model,
        float: Option<Model>,
        outline: &Outline,
        [training, held_back]: [&Dataset; 2],
        steps: u64,
    ) -> anyhow::Result<Start> {
        let name = self.source.describe();
        let earlier = self.source_of_earlier_run(&given, float.as_ref())?;
        let given = earlier.clone().unwrap_or(given);
        let model = match qat_quantize::is_quantized(&given) {
            true => self.adapt_to_engine(given, float.as_ref(), training).with_context(|| name.clone())?,
            false => self.quantize(&given, training).with_context(|| format!("cannot quantize {name}"))?,
        };
        qat_store::ensure_data_file_is_free(self.out, &model)?;
        let score = |model: &Model| self.score(model, float.as_ref(), held_back);
        let quantized = score(&model).with_context(|| name.clone())?;
        let float_scores = float.as_ref().map(score).transpose().context("the float model")?;

        let scoped = pipeline::Options { loss: self.options.generate.loss.to_pass_options(), ..Default::default() };
        let prepared = pipeline::prepare(earlier.as_ref().unwrap_or(&model), &scoped).with_context(|| name.clone())?;
        recipe::complete(&mut self.options.generate, &mut self.options.train, &prepared, steps, float.is_some());
        drop(prepared);
        if earlier.is_some() {
            let folder = Folder::open(self.workplace.path())?;
            let description = folder.description();
            self.options.train.refit &=
                description.quantizers.iter().any(|own| description.parameters.contains(&own.scale));
            self.workplace.has_own_artifacts = true;
            return Ok(Start { model, rounded_biases: RoundedBiases::default(), float, quantized, float_scores });
        }
        // Without a float model, the outputs that have no labels are held to those of the start.
        let teacher = float.clone().or_else(|| outline.has_unread_outputs.then(|| model.clone()));
        let (rounded_biases, trainable) = RoundedBiases::of(&model, self.options.quantize.target)?;
        self.options.generate.overwrite = self.options.train.overwrite;
        let summary = create_artifacts(&trainable, teacher, self.workplace.lock()?, &self.options.generate, &name)?;
        self.workplace.has_own_artifacts = true;
        summary.notices.iter().for_each(|text| self.notice(text));
        self.options.train.refit &= !summary.learned_scales.is_empty();
        Ok(Start { model, rounded_biases, float, quantized, float_scores })
    }

    /// If the run to resume was begun by an earlier release, the QDQ model of its artifacts.
    ///
    /// This release would generate other artifacts, so the run goes on with its own.
    fn source_of_earlier_run(&mut self, given: &Model, float: Option<&Model>) -> anyhow::Result<Option<Model>> {
        let path = self.workplace.path();
        if !self.options.train.resume || !Folder::trained_checkpoint_in(path).exists() {
            return Ok(None);
        }
        let Some(folder) = Folder::open(path).ok().filter(|folder| folder.description().revision < pipeline::REVISION)
        else {
            return Ok(None);
        };
        let source = folder.source()?;
        let stored = folder.load_initial()?.tensors;
        let is_same_model = match float.filter(|_| !qat_quantize::is_quantized(given)) {
            Some(float) => qat_passes::float_model::is_teacher_in(float, &stored),
            None => source.graph == given.graph,
        };
        if is_same_model {
            self.notice("an earlier release began this run, so it goes on with that release's quantizers and graphs");
        }
        Ok(is_same_model.then_some(source))
    }

    /// Gives every rank the artifacts, and the options that came with them. They need not see rank 0's files.
    fn pass_on(&mut self) -> anyhow::Result<Folder> {
        let TrainOptions { learning_rate, warmup_steps, eval_every, refit, .. } = &mut self.options.train;
        (*learning_rate, *warmup_steps, *eval_every, *refit) =
            self.ranks.led("prepares the model", || Ok((*learning_rate, *warmup_steps, *eval_every, *refit)))?;
        let copy = Folder::copied(self.workplace.path(), |file| {
            let read = || std::fs::read(file).with_context(|| format!("cannot read {}", file.display()));
            self.ranks.send_from_lead("passes the artifacts on", || if file.exists() { read() } else { Ok(Vec::new()) })
        })?;
        copy.map_or_else(|| Folder::open(self.workplace.path()), Ok)
    }

    /// Writes the better of the trained model and the start.
    fn conclude(&mut self, start: Start, folder: &Folder, held_back: &Dataset) -> anyhow::Result<Finetuned> {
        let Start { model: start, rounded_biases, float, quantized, float_scores } = start;
        // The export itself is scored, so that the promise holds for the file.
        let model = exported(folder, &Checkpoint::load(&folder.trained_checkpoint())?, &self.options.export)?;
        let mut model = self.adapt_to_engine(rounded_biases.restore(model), None, held_back)?;
        let mut trained = self.score(&model, float.as_ref(), held_back)?;
        let improved = trained.evaluation.is_better_than(&quantized.evaluation);
        if !improved {
            self.notice("training found nothing better on the held-back data, so the result has the numbers that it started with");
            model = match self.options.export.fold_weights {
                true => {
                    qat_passes::export::fold_weights(&start, &self.options.generate.loss.to_pass_options().scope())?
                }
                false => start,
            };
            trained = Scored { bytes: file_size(&model, self.out)?, ..quantized.clone() };
        }
        qat_store::write_model(self.out, &model)?;
        let missing_kernels = qat_quantize::missing_kernels(&model, self.options.quantize.target);
        let outcome = Finetuned { float: float_scores, quantized, trained, improved, missing_kernels };
        if let Some(report) = &self.options.report {
            crate::report::write(folder, held_back, report, self.device, Some((&outcome, &self.source.describe())))?;
        }
        Ok(outcome)
    }

    fn score(&self, model: &Model, float: Option<&Model>, data: &Dataset) -> anyhow::Result<Scored> {
        let scoring = self.options.train.for_one_of(self.ranks).scoring(Group::alone());
        let evaluation = score_model(model, &self.options.generate.loss, float, data, scoring, self.device)?;
        Ok(Scored { evaluation, bytes: file_size(model, self.out)? })
    }

    /// The trainer compares the data and its own options.
    fn ensure_ranks_agree(&self, model_files: &[PathBuf]) -> anyhow::Result<()> {
        let FinetuneOptions { quantize, generate, train, choose_loss, .. } = &self.options;
        let TrainOptions { learning_rate, warmup_steps, eval_every, refit, .. } = *train;
        self.ranks.ensure_same(|| {
            let facts = [
                ("the model", qat_store::describe_contents(model_files)?),
                ("the way to quantize", format!("{quantize:?}")),
                ("the way to generate", format!("{:?}", GenerateOptions { float_model: None, ..generate.clone() })),
                ("the choice of the loss", choose_loss.to_string()),
                ("--lr", format!("{learning_rate:?}")),
                ("--warmup-steps", format!("{warmup_steps:?}")),
                ("--eval-every", format!("{eval_every:?}")),
                ("--refit", refit.to_string()),
            ];
            Ok(facts.map(|(name, value)| (name.into(), value)).into())
        })
    }

    /// Finds what would stop the results from being saved before the work is done.
    fn check_outputs(&self, mut taken: Vec<PathBuf>) -> anyhow::Result<()> {
        let FinetuneOptions { train, report, .. } = &self.options;
        taken.extend([&self.data].into_iter().chain(&train.eval_data).flat_map(|data| data.arrays.files()).cloned());
        for path in [self.out].into_iter().chain(report.as_deref()).chain(train.metrics_file.as_deref()) {
            ensure_not_input(path, &taken)?;
            Staging::default().create(path)?;
            taken.push(path.to_owned());
        }
        taken.iter().try_for_each(|path| Folder::ensure_not_own_file(self.workplace.path(), path))?;
        Folder::ensure_replaceable(self.workplace.lock()?)?;
        train.check_may_write(&Folder::trained_checkpoint_in(self.workplace.path()))
    }

    /// Settles what depends on the kind of model, and the options that stand in two places.
    fn adapt_to(&mut self, model: &Outline, has_float: bool) -> anyhow::Result<()> {
        let FinetuneOptions { quantize, generate: GenerateOptions { loss, .. }, train, choose_loss: chooses, .. } =
            &mut self.options;
        (quantize.loss_on, quantize.fixed_inputs) = (loss.on.clone(), loss.fixed_inputs.clone());
        loss.class_weights = train.class_weights.take().or(loss.class_weights.take());
        for data in [&mut self.data].into_iter().chain(&mut train.eval_data) {
            data.arrays = data.arrays.predicting_next_token(model.predicts_next_token);
        }
        if *chooses {
            let reason;
            (loss.kind, reason) = choose_loss(loss, model, &self.data, has_float)?;
            reason.into_iter().for_each(|reason| self.notice(&format!("{} {reason}", self.data.describe())));
        }
        Ok(())
    }

    /// Mends what the target would mishandle in a QDQ model that the user brought, or that training has changed.
    fn adapt_to_engine(&mut self, model: Model, float: Option<&Model>, data: &Dataset) -> anyhow::Result<Model> {
        let engine = Engine {
            options: &self.options.quantize,
            data: &data.arrays,
            device: &self.device.runtime,
            monitor: &qat_base::Silent,
        };
        let adapted = engine.adapt(model, float)?;
        adapted.changes.iter().chain(&adapted.notices).for_each(|text| self.notice(text));
        Ok(adapted.model)
    }

    /// Refuses labels that are not this model's, and numbers the eval data's as the training data's are.
    fn check_labels(&mut self, model: &Model) -> anyhow::Result<()> {
        let check = LabelCheck { model, loss: self.options.generate.loss.to_pass_options(), device: self.device };
        self.data = check.apply(&self.data)?;
        if let Some(eval_data) = &mut self.options.train.eval_data {
            *eval_data = check.apply(&eval_data.matched_to(&self.data)?)?;
        }
        Ok(())
    }

    fn quantize(&mut self, float: &Model, data: &Dataset) -> anyhow::Result<Model> {
        let quantized = qat_quantize::quantize(
            float,
            &data.arrays,
            &self.device.runtime,
            &self.options.quantize,
            &qat_base::Silent,
        )?;
        quantized.notices.iter().for_each(|text| self.notice(text));
        Ok(quantized.model)
    }
}
