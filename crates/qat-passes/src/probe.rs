//! Follows a graph at sample input sizes, for the questions that symbolic sizes cannot answer as
//! they concern elements: those of a mask or of indices, or a condition's value.

use qat_graph::{Extent, Fact, Facts, Graph, ValueInfo};

/// The sizes to try for the axes that vary, other than the batch axis. Images need multiples of
/// their network's total stride.
pub const SIZES: [usize; 4] = [12, 64, 224, 512];

/// The batch size to try where it may vary. It is a prime, and so unlike most other sizes.
const BATCH_SIZE: usize = 7;

/// Returns the facts of a graph's inputs and initializers, with this batch size and with `size` for
/// every other axis that varies. Without a batch size, the first axis is treated like the others.
pub fn sources(graph: &Graph, batch_size: Option<usize>, size: usize) -> Option<Facts> {
    let mut facts = Facts::of_sources(graph).ok()?;
    for info in &graph.inputs {
        facts.insert(
            &info.name,
            Fact::fixed(info.dtype?, &input_shape(info, batch_size, size)),
        );
    }
    Some(facts)
}

fn input_shape(input: &ValueInfo, batch_size: Option<usize>, size: usize) -> Vec<usize> {
    let mut shape: Vec<usize> = input
        .shape
        .iter()
        .flatten()
        .map(|extent| extent.size().unwrap_or(size))
        .collect();
    if let (Some(first), Some(batch_size)) = (shape.first_mut(), batch_size) {
        *first = batch_size;
    }
    // A decoder's cache is empty, so that its mask has as many columns as there are new tokens.
    let samples = batch_size.or(shape.first().copied()).unwrap_or(1);
    input.empty_cache_shape(samples).unwrap_or(shape)
}

/// Returns the facts of the whole graph at the sizes of [`sources`], if it takes them.
pub fn facts(graph: &Graph, batch_size: Option<usize>, size: usize) -> Option<Facts> {
    let mut facts = sources(graph, batch_size, size)?;
    for node in &graph.nodes {
        facts.infer(node).ok()?;
    }
    Some(facts)
}

/// Returns the facts at the first made-up sizes that the graph takes, with a batch of several
/// samples if the batch size may vary.
pub fn any_facts(graph: &Graph) -> Option<Facts> {
    let mut data = graph
        .inputs
        .iter()
        .filter(|info| info.empty_cache_shape(1).is_none());
    let batch_varies = data.all(|info| {
        info.shape
            .iter()
            .flatten()
            .next()
            .and_then(Extent::size)
            .is_none()
    });
    SIZES
        .into_iter()
        .find_map(|size| facts(graph, batch_varies.then_some(BATCH_SIZE), size))
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;
    use std::path::Path;

    use qat_graph::Dim;

    use super::*;
    use crate::analysis::AnalyzedModel;

    /// Returns a graph's facts at two sample sizes, which differ along every axis that varies.
    fn sampled_twice(graph: &Graph) -> [Facts; 2] {
        let is_tied = |info: &ValueInfo| info.shape.as_ref().unwrap()[0].size().is_some();
        let varies = !graph.inputs.iter().any(is_tied);
        [(7, [12, 64]), (5, [10, 96])].map(|(batch_size, sizes)| {
            let at = |size| facts(graph, varies.then_some(batch_size), size);
            sizes.into_iter().find_map(at).unwrap()
        })
    }

    #[test]
    fn symbolic_sizes_tell_all_that_sample_sizes_do_in_the_corpus() {
        let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/corpus");
        let mut symbolic_count = 0;
        for case in corpus.read_dir().unwrap() {
            let path = case.unwrap().path().join("model.onnx");
            if !path.exists() {
                continue;
            }
            let model = AnalyzedModel::from(qat_onnx::read(&path).unwrap());
            let graph = model.working().unwrap().graph;
            let symbolic = Facts::symbolic(graph).unwrap();
            let samples = sampled_twice(graph);
            let mut meanings = HashMap::new();
            for value in graph.nodes.iter().flat_map(crate::graph_analysis::outputs) {
                for (axis, &size) in symbolic[value].shape.iter().enumerate() {
                    let sampled = samples.each_ref().map(|facts| facts[value].shape[axis]);
                    let place = format!("{}: axis {axis} of '{value}'", path.display());
                    let Dim::Symbolic(term) = size else {
                        assert_eq!(sampled, [size; 2], "{place}");
                        continue;
                    };
                    assert_eq!(*meanings.entry(term).or_insert(sampled), sampled, "{place}");
                    assert_ne!(sampled[0], sampled[1], "{place} could be known");
                    symbolic_count += 1;
                }
            }
        }
        assert!(symbolic_count > 1000);
    }
}
