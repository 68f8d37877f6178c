//! Chooses the values that a loss reads.

use anyhow::{Result, ensure};
use indexmap::IndexSet;

use super::options::{LossKind, LossOptions, NO_CLASSES};
use crate::graph_analysis::GraphAnalysis;

/// Returns the values that the loss reads: those that the user has named, or else the default for
/// its kind. There is at least one.
pub fn read_values(analysis: &GraphAnalysis, options: &LossOptions) -> Result<Vec<String>> {
    let reads_labels = options.kind.reads_labels();
    ensure!(reads_labels || options.class_weights.is_empty(), NO_CLASSES);
    ensure!(
        reads_labels || options.kinds.is_empty(),
        "`loss_for` gives an output a loss with labels or targets, but `loss` reads none; leave \
         one of them out"
    );
    let outputs = analysis.use_def.graph.output_names();
    let mut read: IndexSet<&str> = if !options.on.is_empty() {
        options.on.iter().map(String::as_str).collect()
    } else if reads_labels {
        IndexSet::from([labelled_value(analysis, options.kind)])
    } else {
        analysis.compared(&outputs).into_iter().collect()
    };

    for (name, meaning) in &options.distill {
        let is_known = analysis
            .facts
            .get(name)
            .is_some_and(|fact| fact.dtype.is_float());
        ensure!(
            is_known,
            "`distill` '{name}' names no float value of the model; its outputs are {outputs:?}"
        );
        if options.kind != LossKind::Distill {
            ensure!(
                reads_labels && !read.contains(name.as_str()),
                "`distill` says how outputs are imitated without labels, but the loss reads \
                 '{name}'; add `loss=distill`"
            );
        } else if meaning.is_some() {
            read.insert(name);
        } else {
            read.shift_remove(name.as_str());
        }
    }
    ensure!(
        !read.is_empty(),
        "the model has no float output that a loss could read; name a value with `loss_on`"
    );
    Ok(read.into_iter().map(str::to_owned).collect())
}

/// Returns the value that labels are for by default. That is the first output, unless it is a cache
/// or a selection, such as the best class.
fn labelled_value<'a>(analysis: &GraphAnalysis<'a>, kind: LossKind) -> &'a str {
    let outputs = analysis.use_def.graph.output_names();
    let first = outputs[0];
    // The greatest scores alone are no classes, though a regression may well read them.
    let is_selection = kind == LossKind::CrossEntropy
        && analysis
            .origin_node(first)
            .is_some_and(|node| node.is("TopK"));
    if analysis.facts[first].dtype.is_float() && !is_selection && !analysis.is_cache(first) {
        return first;
    }
    analysis
        .compared(&outputs)
        .first()
        .copied()
        .unwrap_or(first)
}
