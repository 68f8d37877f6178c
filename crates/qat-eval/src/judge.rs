//! The one way in which a job scores each of its models.

use std::cell::OnceCell;
use std::path::Path;

use anyhow::{Context, Result};
use qat_base::{ErrorKind, WithKind};
use qat_data::Dataset;
use qat_passes::analysis::AnalyzedModel;
use qat_runtime::Device;

use crate::engine::{EngineModel, Library};
use crate::loss::LossOptions;
use crate::scoring::{Evaluation, Scoring, points_below};

/// The data, the loss and the metric by which a job compares its models with the float model.
pub struct Judge<'a> {
    scoring: Scoring<'a>,
    loss: LossOptions,
    data: Dataset,
    float: Option<AnalyzedModel>,
    device: &'a Device,
    float_scores: OnceCell<Evaluation>,
}

impl<'a> Judge<'a> {
    /// Makes a judge. Nothing is computed yet.
    pub fn new(
        scoring: Scoring<'a>,
        loss: LossOptions,
        data: Dataset,
        float: Option<AnalyzedModel>,
        device: &'a Device,
    ) -> Self {
        Self {
            scoring,
            loss,
            data,
            float,
            device,
            float_scores: OnceCell::new(),
        }
    }

    /// Returns the float model, if there is one.
    pub fn float(&self) -> Option<&AnalyzedModel> {
        self.float.as_ref()
    }

    /// Returns a judge that compares with another model, as if that were the float model.
    #[must_use]
    pub fn against(&self, reference: &AnalyzedModel) -> Self {
        let float = Some(reference.clone());
        Self::new(
            self.scoring,
            self.loss.clone(),
            self.data.clone(),
            float,
            self.device,
        )
    }

    /// Scores a model on our runtime.
    pub fn score(&self, model: &AnalyzedModel) -> Result<Evaluation> {
        self.score_as(self.scoring, model)
    }

    /// Returns the float model's scores, if there is one. They are computed once.
    pub fn float_scores(&self) -> Result<Option<&Evaluation>> {
        if let (Some(float), None) = (&self.float, self.float_scores.get()) {
            _ = self.float_scores.set(self.score(float)?);
        }
        Ok(self.float_scores.get())
    }

    /// Returns how many [points](points_below) of the metric a model loses against the float model.
    /// It is negative for a model that does better.
    pub fn points_lost(&self, candidate: &AnalyzedModel) -> Result<f64> {
        let float = self
            .float_scores()?
            .context(
                "a loss of points is measured against the float model; name it with `float_model`",
            )
            .with_kind(ErrorKind::InvalidOption)?;
        // The usual metric can depend on a model's answers, as a detector's agreement does.
        let scoring = Scoring {
            metric: Some(float.metric),
            ..self.scoring
        };
        let value = self.score_as(scoring, candidate)?.value;
        Ok(points_below(float.metric, value, float.value))
    }

    /// Scores and times a model in onnxruntime.
    pub fn score_in(&self, library: &Library, model: &AnalyzedModel) -> Result<Evaluation> {
        let mut loaded = EngineModel::load(library, model.source(), None, model)?;
        self.scoring.score_in_engine(
            &mut loaded,
            &self.loss,
            self.float(),
            &self.data,
            self.device,
        )
    }

    /// Returns a model's [latency](EngineModel::latency_ms) in onnxruntime. It loads the model's
    /// `file`, if that is given.
    pub fn latency_in(
        &self,
        library: &Library,
        model: &AnalyzedModel,
        file: Option<&Path>,
    ) -> Result<f64> {
        EngineModel::load(library, model.source(), file, model)?
            .latency_ms(&self.data, self.scoring.monitor)
    }

    fn score_as(&self, scoring: Scoring, model: &AnalyzedModel) -> Result<Evaluation> {
        scoring.score_model(model, &self.loss, self.float(), &self.data, self.device)
    }
}
