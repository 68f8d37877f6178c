//! The loss and other metrics over a dataset.

mod answers;
mod comparison;
mod metric;
mod tally;

use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use qat_data::{Feed, Order, Samples, Share, fixed_batch_size};
use qat_graph::{Model, Tensor, ValueInfo};
use qat_passes::loss::LossKind;
use qat_passes::pipeline;
use qat_ranks::Group;
use qat_runtime::{Buffer, ensure_finite_loss};
use qat_store::Folder;

use crate::data_checks::{self, LabelCheck};
use crate::dataset::checked_batch_size;
use crate::error::public;
use crate::fixed_batch::{more_parts, sample_count, split_for};
use crate::loss::{LossSession, Objective, choose_loss};
use crate::memory::is_out_of_memory;
use crate::{CheckpointState, Dataset, Device, Loss, LossOptions, Module, Result, StepOutput, model_config};
pub(crate) use answers::{greatest, threshold};
pub use comparison::Comparison;
pub use metric::{Evaluation, Metric};
use tally::Tally;

/// The settings of [`evaluate`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EvalOptions {
    /// Samples per step; 64 by default. It affects only speed and memory.
    pub batch_size: usize,
    /// The loss for a model file. An artifact folder has its own, and takes only other class weights.
    pub loss: Option<LossOptions>,
    /// Whether the model and the data decide the kind of loss, as in [`finetune`](crate::finetune), even though there
    /// is a `loss`.
    pub choose_loss: bool,
    /// For a model file, the float model to compare its outputs with.
    pub float_model: Option<PathBuf>,
    /// `None` takes the one that suits the model and the data.
    pub metric: Option<Metric>,
    /// Whether the [ranks](crate::Ranks) divide the data among them, as in `qat eval`. All must then make the call.
    pub shared: bool,
}

impl Default for EvalOptions {
    fn default() -> Self {
        Self { batch_size: 64, loss: None, choose_loss: false, float_model: None, metric: None, shared: false }
    }
}

/// Scores a model file, or an artifact folder with its trained checkpoint if it has one.
///
/// ```
/// # let mnist = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../artifacts/mnist");
/// let digits = qat::Dataset::open(mnist.join("t10k-images-idx3-ubyte.gz"))?;
/// let scores = qat::evaluate(mnist.join("model.onnx"), &digits, &qat::Device::auto()?, &Default::default())?;
/// assert!(scores.samples == 2000 && scores.accuracy > Some(0.7));
/// # Ok::<(), qat::Error>(())
/// ```
pub fn evaluate(path: impl AsRef<Path>, data: &Dataset, device: &Device, options: &EvalOptions) -> Result<Evaluation> {
    public(|| {
        let ranks = if options.shared { Group::world()? } else { Group::alone() };
        let scoring = Scoring { batch_size: options.batch_size, metric: options.metric, ranks };
        ranks.together(|| score_path(path.as_ref(), data, device, options, scoring))
    })
}

fn score_path(
    path: &Path,
    data: &Dataset,
    device: &Device,
    options: &EvalOptions,
    scoring: Scoring,
) -> anyhow::Result<Evaluation> {
    let (mut loss, chooses) = (options.loss.clone().unwrap_or_default(), options.choose_loss || options.loss.is_none());
    device.ensure_same_kind(scoring.ranks)?;
    scoring.ranks.ensure_same(|| {
        let files = match path.is_dir() {
            true => vec![Folder::open(path)?.latest_checkpoint()],
            false => [path.to_owned()].into_iter().chain(options.float_model.clone()).collect(),
        };
        Ok([("the model".into(), qat_store::describe_contents(&files)?), ("the loss".into(), format!("{loss:?}"))]
            .into())
    })?;
    if path.is_dir() {
        let folder = Folder::open(path)?;
        let is_own = (chooses || loss.to_pass_options().kind == folder.description().loss)
            && loss.class_axis.is_none()
            && loss.on.len() + loss.distill.len() + loss.fixed_inputs.len() == 0;
        ensure!(
            is_own && options.float_model.is_none(),
            "{} has its loss built in; choose another with qat-gen",
            path.display()
        );
        let mut module = Module::on_device(path, &CheckpointState::load(folder.latest_checkpoint())?, device)?;
        module.class_weights = loss.class_weights.or(module.class_weights);
        return module.score(&data_checks::for_scoring(&folder, data, device)?, scoring);
    }
    let (model, float) = (qat_onnx::read(path)?, options.float_model.as_deref().map(qat_onnx::read).transpose()?);
    let data = &data.for_model(|| model_config::of_model(&model, path.into()))?;
    if chooses {
        let outline = pipeline::outline(&model, &loss.to_pass_options()).with_context(|| path.display().to_string())?;
        let data = Dataset { arrays: data.arrays.predicting_next_token(outline.predicts_next_token) };
        let reason;
        (loss.kind, reason) = choose_loss(&loss, &outline, &data, float.is_some())?;
        reason.into_iter().for_each(|reason| data.arrays.tell(format!("it {reason}")));
    }
    let data = LabelCheck { model: &model, loss: loss.to_pass_options(), device }.apply(data)?;
    score_model(&model, &loss, float.as_ref(), &data, scoring, device).with_context(|| path.display().to_string())
}

#[derive(Clone, Copy)]
pub(crate) struct Scoring {
    /// Of all ranks together.
    pub batch_size: usize,
    pub ranks: &'static Group,
    pub metric: Option<Metric>,
}

pub(crate) fn score_model(
    model: &Model,
    options: &LossOptions,
    float: Option<&Model>,
    data: &Dataset,
    scoring: Scoring,
    device: &Device,
) -> anyhow::Result<Evaluation> {
    ensure!(
        options.kind != Loss::External,
        "an external loss is computed by your own program, so there is none to score here"
    );
    let loss = options.to_pass_options();
    let (graph, heads) = pipeline::scoring_graph(model, &loss, float)?;
    let objective = Objective {
        loss: if heads.is_empty() { LossKind::Own } else { loss.kind },
        heads: &heads,
        inputs: &graph.inputs,
    };
    let (samples, weighted) = objective.samples(data, options.class_weights.as_ref())?;
    objective.check(&graph, &samples)?;
    let mut runner = LossSession::new(graph.clone(), Vec::new(), &device.runtime)?;
    runner.weigh(weighted, &heads, || Ok(graph.clone()))?;
    scoring.run(objective, data, &samples, options.class_weights.is_some(), |tensors| {
        let results = runner.session.run(tensors.into_iter().map(Buffer::from).collect())?;
        StepOutput::download(graph.outputs.iter().map(|info| info.name.clone()).zip(results))
    })
}

impl Scoring {
    /// `step` runs an eval graph on a batch of the samples.
    pub fn run(
        self,
        objective: Objective,
        data: &Dataset,
        samples: &Samples,
        weighs_classes: bool,
        mut step: impl FnMut(Vec<Tensor>) -> anyhow::Result<StepOutput>,
    ) -> anyhow::Result<Evaluation> {
        let (inputs, count) = (objective.inputs, samples.count()?);
        // Distillation reads no labels, but they tell the accuracy if the data has them.
        let spare_labels =
            (objective.loss == LossKind::Distill).then(|| objective.adapted(data).arrays.labels(inputs)).flatten();
        let (ranks, batch_size) = (self.ranks, checked_batch_size(self.batch_size)?);
        ranks.ensure_same(|| {
            let facts = [
                ("the data", samples.identity()?),
                ("--batch-size", batch_size.to_string()),
                ("--metric", format!("{:?}", self.metric)),
            ];
            Ok(facts.map(|(name, value)| (name.into(), value)).into())
        })?;
        let order = Order::plain(count, fixed_batch_size(inputs).unwrap_or(batch_size.div_ceil(ranks.size())).max(1));
        let own = Share { index: ranks.rank(), readers: ranks.size() }.of(0..order.steps_per_epoch() as usize);
        let own = own.start as u64..own.end as u64;
        let (mut feed, mut tally) = (Feed::new(samples, order, own.clone())?, Tally::new(objective, self.metric));
        let mut parts = 1;
        for number in own {
            let mut pending = split_with_rows(inputs, order.position(number).1, feed.next_batch()?, parts);
            while let Some((rows, tensors)) = pending.pop() {
                let place = || format!("{}, {}", data.describe(), samples.describe_rows(&Vec::from_iter(rows.clone())));
                let result = match step(tensors.clone()) {
                    Err(error) if is_out_of_memory(&error) && more_parts(inputs, &tensors, 1).is_some() => {
                        parts *= 2;
                        pending.extend(split_with_rows(inputs, rows, tensors, 2));
                        continue;
                    }
                    result => result.with_context(place)?,
                };
                ensure_finite_loss(result.loss)
                    .map_err(|error| data_checks::not_finite_loss(error, samples, &Vec::from_iter(rows.clone())))?;
                let spare = spare_labels.as_ref().and_then(|labels| labels.batch(&Vec::from_iter(rows)).ok()?.pop());
                tally.add(objective, &tensors, spare.as_ref(), &result)?;
            }
        }
        let mut tallies = ranks.gather("adds up scores", tally)?.into_iter();
        let mut tally = tallies.next().context("no rank has scored")?;
        tallies.for_each(|other| tally.merge(other));
        tally.evaluation(objective, count, weighs_classes).with_context(|| data.describe())
    }
}

/// Cuts the batch of these rows into at most so many parts, each with its own rows. The first part comes last.
fn split_with_rows(
    inputs: &[ValueInfo],
    rows: Range<usize>,
    batch: Vec<Tensor>,
    parts: usize,
) -> Vec<(Range<usize>, Vec<Tensor>)> {
    if parts == 1 {
        return vec![(rows, batch)];
    }
    let mut end = rows.end;
    let with_rows = |part: Vec<Tensor>| {
        let own = end - sample_count(&part)..end;
        end = own.start;
        (own, part)
    };
    split_for(inputs, batch, parts).into_iter().rev().map(with_rows).collect()
}
