//! Trying a graph at made-up input sizes, to learn what its shape arithmetic does.

use qat_graph::{Extent, Fact, Facts, Graph};

/// Sizes for the axes that vary, other than the batch. Images need multiples of their network's total stride.
pub const SIZES: [usize; 4] = [12, 64, 224, 512];

/// The facts of a graph's sources, with this batch size and with `size` for every other axis that varies.
pub fn sources(graph: &Graph, batch: Option<usize>, size: usize) -> Option<Facts> {
    let mut facts = Facts::of_sources(graph).ok()?;
    for info in &graph.inputs {
        let probed = |(axis, extent): (usize, &Extent)| batch.filter(|_| axis == 0).or(extent.size()).unwrap_or(size);
        let shape: Vec<usize> = info.shape.iter().flatten().enumerate().map(probed).collect();
        // The mask then has as many columns as there are new tokens.
        let shape = info.empty_cache_shape(batch.or(shape.first().copied()).unwrap_or(1)).unwrap_or(shape);
        facts.insert(&info.name, Fact::fixed(info.dtype?, &shape));
    }
    Some(facts)
}

/// The facts of the whole graph at such sizes, if it takes them.
pub fn facts(graph: &Graph, batch: Option<usize>, size: usize) -> Option<Facts> {
    let mut facts = sources(graph, batch, size)?;
    graph.nodes.iter().all(|node| facts.infer(node).is_ok()).then_some(facts)
}

/// The facts at the first made-up sizes that the graph takes, with a batch of several samples if it may vary.
pub fn any_facts(graph: &Graph) -> Option<Facts> {
    let mut data = graph.inputs.iter().filter(|info| info.empty_cache_shape(1).is_none());
    let varies = data.all(|info| info.shape.iter().flatten().next().and_then(Extent::size).is_none());
    SIZES.into_iter().find_map(|size| facts(graph, varies.then_some(7), size))
}
