//! Finds the labels, targets and token ids that would stop a run, before its first step.

use anyhow::{Context, Result, anyhow, ensure};
use qat_data::Samples;
use qat_graph::operators::loss::IGNORED_LABEL;
use qat_graph::operators::moves_elements;
use qat_graph::{Graph, Links, Model, Tensor};
use qat_passes::loss::{Head, LossKind};
use qat_passes::pipeline;
use qat_runtime::Check;

use super::Objective;
use crate::{ClassWeights, Dataset, LossOptions};

/// About so many values of an array are read at once.
const VALUES_AT_ONCE: usize = 1 << 20;

/// Checks the training data and any eval data against a model that has no artifacts yet.
///
/// Returns the [rows of the training data that count](Objective::counted_rows), unless the loss reads no labels.
pub fn check_data(
    model: &Model,
    options: &LossOptions,
    data: &Dataset,
    eval_data: Option<&Dataset>,
) -> Result<Option<Vec<usize>>> {
    let loss = options.to_pass_options();
    if !loss.kind.reads_labels() {
        // The trainer checks the token ids.
        return Ok(None);
    }
    let (graph, heads) = pipeline::scoring_graph(model, &loss, None)?;
    let objective = Objective { loss: loss.kind, heads: &heads, inputs: &graph.inputs };
    for data in [data].into_iter().chain(eval_data) {
        objective.check(&graph, &objective.adapted(data).arrays.select(&graph.inputs)?)?;
    }
    objective.counted_rows(data, options.class_weights.as_ref()).map(Some)
}

impl Objective<'_> {
    /// Names the first sample whose label, target or token id this graph cannot take.
    pub fn check(&self, graph: &Graph, samples: &Samples) -> Result<()> {
        for head in self.heads.iter().filter(|_| self.loss.reads_labels()) {
            let Some(name) = &head.expected else { continue };
            check_values(samples, name, |value| self.fault_of_answer(head, value))?;
        }
        for (name, size) in lookups(graph) {
            let fits = |index: f64| (-(size as f64)..size as f64).contains(&index);
            check_values(samples, name, |index| {
                (!fits(index)).then(|| Check::Index { size }.error([index as i64, 0]))
            })?;
        }
        Ok(())
    }

    /// The rows that have a term in the loss: a label that is not ignored, with a weight above 0. None is an error.
    pub fn counted_rows(&self, data: &Dataset, class_weights: Option<&ClassWeights>) -> Result<Vec<usize>> {
        let samples = self.adapted(data).arrays.select(self.inputs)?;
        let reads_classes = self.loss == LossKind::CrossEntropy && !self.heads.is_empty();
        let counts = |label: &i64| match class_weights {
            _ if *label == IGNORED_LABEL => false,
            Some(ClassWeights::Listed(weights)) => weights.get(*label as usize) != Some(&0.0),
            _ => true,
        };
        let mut has_term = vec![!reads_classes; samples.count()?];
        for name in self.heads.iter().flat_map(|head| &head.expected).filter(|_| reads_classes) {
            for_each_chunk(&samples.only(name), |rows, labels| {
                for (&row, own) in rows.iter().zip(labels.to_i64().chunks((labels.len() / rows.len()).max(1))) {
                    has_term[row] |= own.iter().any(counts);
                }
                Ok(())
            })?;
        }
        let weights = if self.takes_sample_weights() { data.arrays.sample_weights(&samples)? } else { None };
        let is_weighted = |row: usize| weights.as_ref().is_none_or(|weights| weights[row] > 0.0);
        let rows: Vec<usize> = (0..has_term.len()).filter(|&row| has_term[row] && is_weighted(row)).collect();
        ensure!(
            !rows.is_empty(),
            "every label of {} is {IGNORED_LABEL} or has the weight 0, so there is nothing to learn",
            samples.origin()
        );
        Ok(rows)
    }

    fn fault_of_answer(&self, head: &Head, value: f64) -> Option<anyhow::Error> {
        match self.loss {
            LossKind::CrossEntropy => {
                let classes = head.class_count?;
                let fits = value == IGNORED_LABEL as f64 || (0.0..classes as f64).contains(&value);
                (!fits).then(|| Check::Label { classes }.error([value as i64, 0]))
            }
            LossKind::BceWithLogits if !(0.0..=1.0).contains(&value) => {
                Some(anyhow!("the target {value} is out of range: binary cross-entropy takes 0 to 1"))
            }
            _ => (!value.is_finite()).then(|| anyhow!("the target is {value}")),
        }
    }
}

/// The inputs whose values pick rows of a stored table, each with the number of those rows.
fn lookups(graph: &Graph) -> Vec<(&str, usize)> {
    let links = Links::new(graph);
    let input = |name: &str| graph.inputs.iter().find(|info| info.name == name);
    let mut found = Vec::new();
    for node in graph.nodes.iter().filter(|node| node.is("Gather") && node.int("axis").unwrap_or(0) == 0) {
        let (table, _) = links.trace_back(&node.inputs[0], |node| node.is_any(&["qat.FakeQuant", "Cast", "Identity"]));
        let (ids, path) = links.trace_back(&node.inputs[1], |node| node.is("Cast") || moves_elements(node));
        // A Slice or the like may leave out the very values that would not fit.
        let reads_all =
            path.iter().all(|node| !node.is_any(&["Slice", "Gather", "GatherND", "GatherElements", "Split"]));
        let stored_rows = graph.constant(table).and_then(|table| table.shape().first().copied());
        let rows = stored_rows.or_else(|| input(table)?.shape.as_ref()?.first()?.size());
        let is_integer_input = input(ids).is_some_and(|info| info.dtype.is_some_and(|dtype| dtype.is_integer()));
        found.extend(rows.filter(|_| reads_all && is_integer_input).map(|rows| (ids, rows)));
    }
    found.sort_unstable();
    found.dedup();
    found
}

/// Fails at the first sample in which `fault` finds a value of this input wrong.
fn check_values(samples: &Samples, input: &str, fault: impl Fn(f64) -> Option<anyhow::Error>) -> Result<()> {
    for_each_chunk(&samples.only(input), |rows, values| {
        let found = values.to_f64().into_iter().enumerate().find_map(|(at, value)| Some((at, fault(value)?)));
        let Some((at, error)) = found else { return Ok(()) };
        let row = rows[at / (values.len() / rows.len())];
        Err(error).with_context(|| format!("{}, {} of '{input}'", samples.origin(), samples.describe_row(row)))
    })
}

/// Reads the only array of these samples piece by piece. There is none for an input that the data does not hold.
pub(super) fn for_each_chunk(samples: &Samples, mut visit: impl FnMut(&[usize], &Tensor) -> Result<()>) -> Result<()> {
    let Ok(count) = samples.count() else { return Ok(()) };
    let width = samples.batch(&[0])?.first().map_or(1, Tensor::len);
    let rows = Vec::from_iter(0..count);
    for rows in rows.chunks(VALUES_AT_ONCE.div_ceil(width.max(1))) {
        samples.batch(rows)?.iter().try_for_each(|values| visit(rows, values))?;
    }
    Ok(())
}
