//! The scores that a job ends with, as text for people. The commands and the report show the same.

use qat_eval::scoring::{EngineScores, Evaluation, Interval, Metric, Scored, points_below};

use qat_base::numbers::{bytes, counted, loss_name, milliseconds, percent};

/// The scores of a job's models, with the most telling first. Its wording may change.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Scorecard {
    /// The result with its uncertainty; all models side by side; and then any details.
    pub tables: Vec<ScoreTable>,
    /// Sentences on what the tables do not show.
    pub remarks: Vec<String>,
}

/// One table of a [`Scorecard`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ScoreTable {
    /// What it shows.
    pub title: String,
    /// The heading of each column. There are none if the rows explain themselves.
    pub headings: Vec<String>,
    /// The rows, each with its name in the first cell.
    pub rows: Vec<Vec<String>>,
}

/// What a job has measured.
#[derive(Clone, Copy)]
pub struct Outcome<'a> {
    /// The float model, if there is one.
    pub float: Option<&'a Scored>,
    /// The QDQ model before any training.
    pub quantized: &'a Scored,
    /// The model after training, if there was any.
    pub trained: Option<&'a Scored>,
    /// Whether the losses are those of artifacts, and mixed with distillation.
    pub includes_distillation: bool,
    /// Why the target has no integer kernels for the model's types, if it has none.
    pub missing_kernels: Option<&'a str>,
    /// How the written model does in onnxruntime, if it was checked there.
    pub engine: Option<&'a EngineScores>,
}

/// One number that an [`Evaluation`] may hold.
#[derive(Clone, Copy, PartialEq)]
enum Score {
    /// A metric, or the loss.
    Metric(Metric),
    /// The error against the float model.
    Error,
}

impl Score {
    /// Lists the scores that have a value: the chosen metric first, and the loss last unless it
    /// is that metric and compares with labels.
    fn all_of(scores: &Evaluation, float: Option<&Evaluation>) -> Vec<Self> {
        // A distance from the float model is a loss that means little to a reader.
        let is_distance = float.is_none_or(|float| float.loss == 0.0) && scores.error.is_some();
        let mut all: Vec<Self> = scores
            .values()
            .map(|(metric, _)| Self::Metric(metric))
            .collect();
        all.extend(scores.error.map(|_| Self::Error));
        all.sort_by_key(|&score| match score {
            Self::Metric(Metric::Loss) if is_distance || scores.metric != Metric::Loss => 2,
            Self::Metric(metric) if metric == scores.metric => 0,
            _ => 1,
        });
        all
    }

    fn name(self, includes_distillation: bool) -> String {
        match self {
            Self::Metric(Metric::Accuracy) => "top-1 accuracy".into(),
            Self::Metric(Metric::Agreement) => "agreement with float".into(),
            Self::Metric(Metric::BalancedAccuracy) => "balanced accuracy".into(),
            Self::Metric(Metric::Auc) => "AUC".into(),
            Self::Metric(Metric::Loss) => loss_name(includes_distillation).into(),
            Self::Metric(Metric::KlDivergence) => "KL divergence".into(),
            Self::Metric(Metric::F1) => "F1".into(),
            Self::Metric(Metric::EntityF1) => "entity F1".into(),
            Self::Metric(Metric::Wer) => "word error rate".into(),
            Self::Metric(Metric::Cer) => "character error rate".into(),
            Self::Metric(Metric::Custom) => "your metric".into(),
            Self::Metric(metric) => metric.to_string(),
            Self::Error => "error".into(),
        }
    }

    fn value(self, scores: &Evaluation) -> Option<f64> {
        match self {
            Self::Metric(wanted) => scores
                .values()
                .find_map(|(metric, value)| (metric == wanted).then_some(value)),
            Self::Error => scores.error,
        }
    }

    fn interval(self, scores: &Evaluation) -> Option<Interval> {
        match self {
            Self::Metric(metric) => scores.intervals.of(metric),
            Self::Error => scores.intervals.error,
        }
    }

    fn show(self, value: f64) -> String {
        match self {
            Self::Metric(metric) => metric.show(value),
            Self::Error => percent(value),
        }
    }

    fn cell(self, scores: &Evaluation) -> String {
        self.value(scores)
            .map(|value| self.show(value))
            .unwrap_or_default()
    }
}

impl Outcome<'_> {
    /// Puts it into words.
    pub fn scorecard(&self) -> Scorecard {
        let (_, result) = self.result();
        let float = self.float.map(|float| &float.evaluation);
        let scores = Score::all_of(&result.evaluation, float);
        let mut tables = vec![self.lead(&scores), self.models(&scores)];
        tables.extend(self.outputs());
        tables.extend(self.engine.map(|engine| self.in_engine(engine, &scores)));
        let remarks = self.missing_kernels.map(|reason| {
            format!("Smaller, but no faster: {reason}, so it computes such layers in float.")
        });
        Scorecard {
            tables,
            remarks: remarks.into_iter().collect(),
        }
    }

    /// Returns the model that was written, and its name.
    fn result(&self) -> (&'static str, &Scored) {
        match self.trained {
            Some(trained) => ("trained", trained),
            None => ("quantized", self.quantized),
        }
    }

    /// Returns the table that says whether to ship: the result's scores, and how sure they are.
    fn lead(&self, scores: &[Score]) -> ScoreTable {
        let (name, Scored { evaluation, .. }) = self.result();
        let row = |score: &Score| {
            let interval = score
                .interval(evaluation)
                .map(|[low, high]| format!("({} to {})", score.show(low), score.show(high)));
            vec![
                score.name(self.includes_distillation),
                score.cell(evaluation),
                interval.unwrap_or_default(),
                self.beside_float(*score).unwrap_or_default(),
            ]
        };
        let is_telling = |&(position, &score): &(usize, &Score)| {
            position == 0 || score != Score::Metric(Metric::Loss)
        };
        let telling = scores.iter().enumerate().filter(is_telling);
        let has_interval = scores
            .iter()
            .any(|score| score.interval(evaluation).is_some());
        ScoreTable {
            title: format!(
                "The {name} model, on {}{}",
                counted(evaluation.samples, "sample"),
                if has_interval {
                    " (95% confidence intervals)"
                } else {
                    ""
                }
            ),
            headings: Vec::new(),
            rows: telling.map(|(_, score)| row(score)).collect(),
        }
    }

    /// Says how one of the result's scores compares with the float model's, if that tells more.
    fn beside_float(&self, score: Score) -> Option<String> {
        let metric = match score {
            Score::Error => return Some("of how much the float outputs vary".into()),
            Score::Metric(Metric::Agreement) => return None,
            Score::Metric(Metric::KlDivergence) => return Some("from the float model".into()),
            Score::Metric(Metric::Cosine) => return Some("to the float outputs".into()),
            Score::Metric(metric) => metric,
        };
        let float = &self.float?.evaluation;
        if metric.is_error_rate() && float.loss == 0.0 && score.value(float)? == 0.0 {
            return Some("against the float model's text".into());
        }
        let (_, result) = self.result();
        let points = points_below(
            metric,
            score.value(&result.evaluation)?,
            score.value(float)?,
        );
        let of_float = score.cell(float);
        let side = if points > 0.0 { "worse" } else { "better" };
        Some(match metric {
            _ if score.cell(&result.evaluation) == of_float => "the same as float's".into(),
            Metric::Loss | Metric::Perplexity => format!("{side} than float's {of_float}"),
            _ => format!("{:.2} points {side} than float's {of_float}", points.abs()),
        })
    }

    fn models(&self, scores: &[Score]) -> ScoreTable {
        let models = [
            ("float", self.float),
            ("quantized", Some(self.quantized)),
            ("trained", self.trained),
        ];
        let row = |(name, model): (&str, Option<&Scored>)| {
            let model = model?;
            let cells = scores.iter().map(|score| score.cell(&model.evaluation));
            Some(framed(name, cells, [bytes(model.bytes)]))
        };
        ScoreTable {
            title: "Each model".into(),
            headings: framed(
                "",
                scores
                    .iter()
                    .map(|score| score.name(self.includes_distillation)),
                ["size".into()],
            ),
            rows: models.into_iter().filter_map(row).collect(),
        }
    }

    /// Returns the table of the result's outputs, if several were compared with the float model's.
    fn outputs(&self) -> Option<ScoreTable> {
        let (name, result) = self.result();
        let outputs = &result.evaluation.outputs;
        let rows = outputs.iter().map(|own| {
            vec![
                own.output.clone(),
                own.error.map(percent).unwrap_or_default(),
                Metric::Cosine.show(own.cosine),
                own.agreement.map(percent).unwrap_or_default(),
            ]
        });
        (outputs.len() > 1).then(|| ScoreTable {
            title: format!("Each output of the {name} model, beside the float model's"),
            headings: ["", "error", "cosine", "agreement"]
                .map(String::from)
                .into(),
            rows: rows.collect(),
        })
    }

    fn in_engine(&self, engine: &EngineScores, scores: &[Score]) -> ScoreTable {
        // The first score and the distances from float are enough to show that the engine agrees.
        let mut shown = scores[..1].to_vec();
        let distances = [Score::Metric(Metric::KlDivergence), Score::Error];
        shown.extend(scores[1..].iter().filter(|score| distances.contains(score)));
        let row = |name, evaluation, latency_ms: f64| {
            let speed = engine
                .float_latency_ms
                .map(|float_ms| format!("{:.2}×", float_ms / latency_ms));
            let cells = shown.iter().map(|score| score.cell(evaluation));
            framed(
                name,
                cells,
                [milliseconds(latency_ms)].into_iter().chain(speed),
            )
        };
        let float = self.float.zip(engine.float_latency_ms);
        let (name, _) = self.result();
        let rows = [
            float.map(|(float, latency_ms)| row("float", &float.evaluation, latency_ms)),
            (engine.evaluation.latency_ms)
                .map(|latency_ms| row(name, &engine.evaluation, latency_ms)),
        ];
        let timings = ["one sample".into()]
            .into_iter()
            .chain(float.map(|_| "speed".into()));
        ScoreTable {
            title: format!("In onnxruntime {}, on this machine", engine.version),
            headings: framed(
                "",
                shown
                    .iter()
                    .map(|score| score.name(self.includes_distillation)),
                timings,
            ),
            rows: rows.into_iter().flatten().collect(),
        }
    }
}

/// Returns a row of a name, scores and further cells.
fn framed(
    name: &str,
    scores: impl Iterator<Item = String>,
    further: impl IntoIterator<Item = String>,
) -> Vec<String> {
    [name.into()]
        .into_iter()
        .chain(scores)
        .chain(further)
        .collect()
}
