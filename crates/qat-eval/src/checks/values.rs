//! Finds the labels, targets and token ids that would stop a run, before its first step.

use anyhow::{Context, Error, Result, anyhow, ensure};
use qat_base::ErrorKind;
use qat_data::{Dataset, Samples};
use qat_graph::operators::loss::IGNORED_LABEL;
use qat_graph::operators::moves_elements;
use qat_graph::{Graph, Node, Tensor, UseDef};
use qat_passes::analysis::AnalyzedModel;
use qat_passes::loss::{Head, LossKind};
use qat_runtime::Check;

use crate::loss::{ClassWeights, LossOptions, Objective, pass_options};

/// About so many values of an array are read at once.
const VALUES_AT_ONCE: usize = 1 << 20;

/// Checks the training data and any eval data against a model that has no artifacts yet.
///
/// Returns the training data's [`counted_rows`], unless the loss reads no labels.
pub fn check_data(
    model: &AnalyzedModel,
    options: &LossOptions,
    data: &Dataset,
    eval_data: Option<&Dataset>,
) -> Result<Option<Vec<usize>>> {
    let loss = pass_options(options);
    if !loss.kind.reads_labels() {
        // The trainer checks the token ids.
        return Ok(None);
    }
    let (graph, heads) = model.scoring_graph(&loss, None)?;
    let objective = Objective {
        loss: loss.kind,
        heads: &heads,
        inputs: &graph.inputs,
    };
    for data in [data].into_iter().chain(eval_data) {
        check_values(
            objective,
            &graph,
            &objective.adapted(data).select(&graph.inputs)?,
        )?;
    }
    counted_rows(objective, data, options.class_weights.as_ref()).map(Some)
}

/// Names the first sample whose label, target or token id this graph cannot take.
pub fn check_values(objective: Objective, graph: &Graph, samples: &Samples) -> Result<()> {
    if objective.loss.reads_labels() {
        for head in objective.heads {
            let Some(input) = &head.expected else {
                continue;
            };
            check_input(samples, input, |value| {
                fault_of_answer(head.loss(objective.loss), head, value)
            })?;
        }
    }
    for (input, size) in embedding_lookups(graph) {
        let valid = -(size as f64)..size as f64;
        let fault = |index: f64| {
            (!valid.contains(&index)).then(|| Check::Index { size }.error([index as i64, 0]))
        };
        check_input(samples, input, fault)?;
    }
    Ok(())
}

/// Returns the rows that have a term in the loss: a label that is not ignored, with a weight above
/// 0. It is an error if there are none.
pub fn counted_rows(
    objective: Objective,
    data: &Dataset,
    class_weights: Option<&ClassWeights>,
) -> Result<Vec<usize>> {
    let samples = objective.adapted(data).select(objective.inputs)?;
    let has_classes = |head: &Head| head.loss(objective.loss) == LossKind::CrossEntropy;
    let reads_classes = !objective.heads.is_empty() && objective.heads.iter().all(has_classes);
    let counts = |label: &i64| match class_weights {
        _ if *label == IGNORED_LABEL => false,
        Some(ClassWeights::Listed(weights)) => weights.get(*label as usize) != Some(&0.0),
        _ => true,
    };
    let mut has_term = vec![!reads_classes; samples.count()?];
    if reads_classes {
        for (input, _) in objective.answer_inputs() {
            for_each_chunk(&samples.only(input), |rows, labels| {
                let labels_per_row = (labels.len() / rows.len()).max(1);
                for (&row, own) in rows.iter().zip(labels.to_i64().chunks(labels_per_row)) {
                    has_term[row] |= own.iter().any(counts);
                }
                Ok(())
            })?;
        }
    }
    let weights = objective.sample_weights(data, &samples)?;
    let has_weight = |row: usize| weights.as_ref().is_none_or(|weights| weights[row] > 0.0);
    let rows: Vec<usize> = (0..has_term.len())
        .filter(|&row| has_term[row] && has_weight(row))
        .collect();
    ensure!(
        !rows.is_empty(),
        ErrorKind::InvalidData.error(format!(
            "every label of {} is {IGNORED_LABEL} or has the weight 0, \
             so there is nothing to learn",
            samples.origin()
        ))
    );
    Ok(rows)
}

/// Returns what is wrong with one label or target, if anything is.
fn fault_of_answer(loss: LossKind, head: &Head, value: f64) -> Option<Error> {
    match loss {
        LossKind::CrossEntropy | LossKind::Ctc => {
            let classes = head.class_count?;
            let fits = value == IGNORED_LABEL as f64 || (0.0..classes as f64).contains(&value);
            (!fits).then(|| {
                let fault = Check::Label { classes }.error([value as i64, 0]);
                anyhow!("{fault}; if it marks void pixels or samples, give `ignore_label={value}`")
            })
        }
        LossKind::BceWithLogits if !(0.0..=1.0).contains(&value) => Some(anyhow!(
            "the target {value} is out of range: binary cross-entropy takes 0 to 1"
        )),
        _ => (!value.is_finite()).then(|| anyhow!("the target is {value}")),
    }
}

/// Returns the inputs whose values pick rows of a stored table, each with the number of those rows.
fn embedding_lookups(graph: &Graph) -> Vec<(&str, usize)> {
    let use_def = UseDef::new(graph);
    let input = |name: &str| graph.inputs.iter().find(|info| info.name == name);
    let keeps_table = |node: &Node| node.is_any(&["qat.FakeQuant", "Cast", "Identity"]);
    // Such a node may leave out the very ids that would not fit.
    let drops_ids =
        |node: &&Node| node.is_any(&["Slice", "Gather", "GatherND", "GatherElements", "Split"]);
    let mut lookups = Vec::new();
    for node in graph
        .nodes
        .iter()
        .filter(|node| node.is("Gather") && node.int("axis").unwrap_or(0) == 0)
    {
        let (table, _) = use_def.trace_back(&node.inputs[0], keeps_table);
        let (ids, path) = use_def.trace_back(&node.inputs[1], |node| {
            node.is("Cast") || moves_elements(node)
        });
        let is_integer_input =
            input(ids).is_some_and(|info| info.dtype.is_some_and(|dtype| dtype.is_integer()));
        if !is_integer_input || path.iter().any(drops_ids) {
            continue;
        }
        let stored_rows = graph
            .constant(table)
            .and_then(|table| table.shape().first().copied());
        if let Some(rows) = stored_rows.or_else(|| input(table)?.shape.as_ref()?.first()?.size()) {
            lookups.push((ids, rows));
        }
    }
    lookups.sort_unstable();
    lookups.dedup();
    lookups
}

/// Fails at the first sample in which `fault` finds a value of this input wrong.
fn check_input(samples: &Samples, input: &str, fault: impl Fn(f64) -> Option<Error>) -> Result<()> {
    for_each_chunk(&samples.only(input), |rows, values| {
        for (index, value) in values.to_f64().into_iter().enumerate() {
            let Some(error) = fault(value) else { continue };
            let row = rows[index / (values.len() / rows.len())];
            let place = || {
                format!(
                    "{}, {} of '{input}'",
                    samples.origin(),
                    samples.describe_row(row)
                )
            };
            return Err(ErrorKind::InvalidData.wrap(error)).with_context(place);
        }
        Ok(())
    })
}

/// Reads the only array of these samples piece by piece, and shows `visit` each piece and its rows.
///
/// There is no array for an input that the data does not hold.
fn for_each_chunk(
    samples: &Samples,
    mut visit: impl FnMut(&[usize], &Tensor) -> Result<()>,
) -> Result<()> {
    let Ok(count) = samples.count() else {
        return Ok(());
    };
    let values_per_row = samples.batch(&[0])?.first().map_or(1, Tensor::len);
    let rows = Vec::from_iter(0..count);
    let chunks = rows.chunks(VALUES_AT_ONCE.div_ceil(values_per_row.max(1)));
    for rows in chunks.flat_map(|rows| samples.runs(rows)) {
        for values in samples.batch(rows)? {
            visit(rows, &values)?;
        }
    }
    Ok(())
}
