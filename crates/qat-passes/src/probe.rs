//! Tries a graph at made-up input sizes, to learn what its shape arithmetic does.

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
