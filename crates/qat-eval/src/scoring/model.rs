//! Scores a model that has no artifacts, on our runtime or in an engine.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use qat_base::ErrorKind;
use qat_data::{Dataset, Part};
use qat_graph::{Graph, Tensor};
use qat_passes::analysis::AnalyzedModel;
use qat_passes::loss::{Head, LossKind};
use qat_runtime::{Buffer, Device, Memo};

use super::{Evaluation, Scoring};
use crate::checks::check_values;
use crate::engine::{EngineModel, Split};
use crate::loss::{Loss, LossOptions, LossSession, Objective, pass_options};
use crate::step::StepResult;

/// The float model that a model is compared with.
#[derive(Clone, Copy)]
pub struct Teacher<'a> {
    /// The model.
    pub model: &'a AnalyzedModel,
    /// Where its outputs are kept, if it will see the same data again.
    pub memo: Option<&'a Memo>,
}

impl<'a> From<&'a AnalyzedModel> for Teacher<'a> {
    fn from(model: &'a AnalyzedModel) -> Self {
        Self { model, memo: None }
    }
}

/// A model with a loss, and with the float model that it is compared with.
struct ScoringGraph<'a> {
    graph: Graph,
    heads: Vec<Head>,
    options: &'a LossOptions,
    memo: Option<&'a Memo>,
}

impl<'a> ScoringGraph<'a> {
    fn new(
        model: &AnalyzedModel,
        options: &'a LossOptions,
        teacher: Option<Teacher<'a>>,
    ) -> Result<Self> {
        ensure!(
            options.kind != Loss::External,
            ErrorKind::InvalidOption.error(
                "an external loss is computed by your own program, \
                 so there is none to score here"
            )
        );
        let float = teacher.map(|teacher| teacher.model);
        let (graph, heads) = model.scoring_graph(&pass_options(options), float)?;
        Ok(Self {
            graph,
            heads,
            options,
            memo: teacher.and_then(|teacher| teacher.memo),
        })
    }

    fn objective(&self) -> Objective<'_> {
        Objective {
            loss: if self.heads.is_empty() {
                LossKind::Own
            } else {
                pass_options(self.options).kind
            },
            heads: &self.heads,
            inputs: &self.graph.inputs,
        }
    }
}

impl Scoring<'_> {
    /// Scores a model that has no artifacts. With a `teacher`, it also compares their outputs.
    pub fn score_model(
        self,
        model: &AnalyzedModel,
        options: &LossOptions,
        teacher: Option<Teacher>,
        data: &Dataset,
        device: &Device,
    ) -> Result<Evaluation> {
        let whole = ScoringGraph::new(model, options, teacher)?;
        let inputs_for = |part: &Part| Ok(part.tensors.clone());
        let mut scores = self.without_error_rates().score_graph(
            &whole,
            &whole.graph,
            data,
            device,
            inputs_for,
        )?;
        drop(whole);
        let float = teacher.map(|teacher| teacher.model);
        self.add_error_rates(&mut scores, model, float, data, device)?;
        Ok(scores)
    }

    /// Does what [`Scoring::score_model`] does, with the model's values from an engine, and then
    /// times the model. The loss and the float model stay on the `device`.
    pub fn score_in_engine(
        self,
        model: &mut EngineModel,
        options: &LossOptions,
        teacher: Option<Teacher>,
        data: &Dataset,
        device: &Device,
    ) -> Result<Evaluation> {
        let whole = ScoringGraph::new(model.analyzed(), options, teacher)?;
        // We may have freed a batch size that the file still fixes.
        let data_for_model = whole.objective().adapted(data);
        let fixed_size = model.fixed_batch_size(&data_for_model)?;
        let scoring = Self {
            batch_size: fixed_size.map_or(self.batch_size, |size| size * self.ranks.size()),
            ..self
        };
        let (mut split, rest) = Split::new(model, &whole.graph)?;
        let mut scores = scoring.score_graph(&whole, &rest, data, device, move |part| {
            Ok([split.engine_values(part)?, part.tensors.clone()].concat())
        })?;
        scores.latency_ms = Some(model.latency_ms(&data_for_model, self.monitor)?);
        Ok(scores)
    }

    /// Scores with `part`, which gives the outputs of `whole`. `inputs_for` turns a batch into the
    /// inputs of that part.
    fn score_graph(
        self,
        whole: &ScoringGraph,
        part: &Graph,
        data: &Dataset,
        device: &Device,
        mut inputs_for: impl FnMut(&Part) -> Result<Vec<Tensor>>,
    ) -> Result<Evaluation> {
        let objective = whole.objective();
        let class_weights = whole.options.class_weights.as_ref();
        let (samples, weights) = objective.samples(data, class_weights)?;
        check_values(objective, &whole.graph, &samples)?;

        let mut eval = LossSession::new(part.clone(), HashSet::new(), device)?;
        eval.set_weights(weights, &whole.heads, || Ok(part.clone()))?;
        if let Some(memo) = whole.memo {
            let inputs = Vec::from_iter(whole.graph.inputs.iter().map(|info| info.name.clone()));
            eval.remember_teacher(&whole.heads, &inputs, memo)?;
        }
        let step = |batch: &Part| {
            let inputs = inputs_for(batch)?.into_iter().map(Buffer::from).collect();
            let outputs = eval.session.run(inputs)?;
            let names = part.outputs.iter().map(|info| info.name.clone());
            StepResult::download(names.zip(outputs))
        };
        self.run(objective, data, &samples, class_weights.is_some(), step)
    }
}
