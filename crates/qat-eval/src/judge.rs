//! The one way in which a job scores each of its models.

use std::cell::OnceCell;
use std::path::Path;

use anyhow::{Context, Result};
use qat_base::{ErrorKind, WithKind};
use qat_data::Dataset;
use qat_passes::analysis::AnalyzedModel;
use qat_runtime::{Device, Memo};

use crate::engine::{EngineModel, Library};
use crate::loss::LossOptions;
use crate::scoring::{Evaluation, Scoring, Teacher, points_below};

/// The data, the loss and the metric by which a job compares its models with the float model.
pub struct Judge<'a> {
    scoring: Scoring<'a>,
    loss: LossOptions,
    data: Dataset,
    float: Option<AnalyzedModel>,
    device: &'a Device,
    float_scores: OnceCell<Evaluation>,
    /// The float model's outputs, which every model is compared with.
    memo: Memo,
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
            memo: Memo::default(),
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
        self.scoring.without_error_rates().score_in_engine(
            &mut loaded,
            &self.loss,
            self.teacher(),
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

    fn teacher(&self) -> Option<Teacher<'_>> {
        let memo = Some(&self.memo);
        self.float().map(|model| Teacher { model, memo })
    }

    fn score_as(&self, scoring: Scoring, model: &AnalyzedModel) -> Result<Evaluation> {
        scoring.score_model(model, &self.loss, self.teacher(), &self.data, self.device)
    }
}

#[cfg(test)]
mod tests {
    use qat_base::Silent;
    use qat_graph::{DType, Extent, Graph, Model, Node, Tensor, ValueInfo};
    use qat_ranks::Group;

    use super::*;
    use crate::scoring::Metric;

    /// Makes a classifier that answers 1 for an input above the threshold, and else 0.
    fn classifier(threshold: f32) -> AnalyzedModel {
        let rows_of = |width| [Extent::Named("batch".into()), Extent::Fixed(width)];
        let mut graph = Graph {
            inputs: vec![ValueInfo::new("x", DType::Float32, rows_of(1))],
            outputs: vec![ValueInfo::new("y", DType::Float32, rows_of(2))],
            nodes: vec![Node::new("Gemm", &["x", "w", "b"], &["y"])],
            ..Graph::default()
        };
        graph.set_constant("w", Tensor::from_f32(&[1, 2], vec![0.0, 1.0]));
        graph.set_constant("b", Tensor::from_f32(&[2], vec![threshold, 0.0]));
        AnalyzedModel::from(Model {
            opsets: vec![(String::new(), 21)],
            graph,
            ..Model::default()
        })
    }

    #[test]
    fn points_are_lost_against_the_float_model_by_the_metric() {
        let data = Dataset::from_arrays(vec![
            (
                "x".into(),
                Tensor::from_f32(&[4, 1], vec![0.0, 1.0, 2.0, 3.0]),
            ),
            ("labels".into(), Tensor::vector(&[0, 0, 1, 1])),
        ]);
        let device = Device::cpu(Some(1)).unwrap();
        let points_lost = |metric, threshold| {
            let scoring = Scoring {
                batch_size: 3,
                ranks: Group::alone(),
                metric,
                monitor: &Silent,
            };
            // It gets three of the four right.
            let float = Some(classifier(0.5));
            let judge = Judge::new(
                scoring,
                LossOptions::default(),
                data.clone(),
                float,
                &device,
            );
            judge.points_lost(&classifier(threshold)).unwrap()
        };
        assert_eq!(points_lost(None, 3.5), 25.0);
        assert_eq!(points_lost(None, 1.5), -25.0);
        assert_eq!(points_lost(Some(Metric::Agreement), 3.5), 75.0);
        assert!(points_lost(Some(Metric::Loss), 3.5) > 0.0);
    }
}
