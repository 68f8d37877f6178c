//! Readies the branches and loops of a float model for their quantizers.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use indexmap::IndexSet;
use qat_base::Stage;
use qat_calibration::probe::{Probe, Progress, Runner};
use qat_graph::{Graph, Names, Node};
use qat_passes::graph_analysis::holds_layers;

use crate::inlined::Subgraphs;

/// The number of samples that run at once.
const BATCH_SIZE: usize = 8;

/// Renames the values of a subgraph with layers that are also defined elsewhere.
///
/// A branch may use a name that its If or a later node defines again, as Optimum's merged decoders
/// do with `logits`. Placement sees a subgraph and the graph around it as one, so there each value
/// needs a name of its own.
pub fn rename_clashes(graph: &mut Graph) {
    fn rename_within(graph: &mut Graph, taken: &mut HashSet<String>, names: &mut Names) {
        for node in graph.nodes.iter_mut().filter(|node| holds_layers(node)) {
            for subgraph in node.subgraphs_mut() {
                let own: IndexSet<&str> = subgraph.defined_names().collect();
                let clashing = own.into_iter().filter(|name| taken.contains(*name));
                let renamed: HashMap<String, String> = clashing
                    .map(|name| (name.into(), names.fresh(name)))
                    .collect();
                subgraph.rename_values(&|name| renamed.get(name).cloned());
                taken.extend(subgraph.defined_names().map(str::to_owned));
                rename_within(subgraph, taken, names);
            }
        }
        // The working graph has the values of the other subgraphs too.
        for node in graph.nodes.iter_mut().filter(|node| !holds_layers(node)) {
            let inner = node.subgraphs().flat_map(Graph::with_nested);
            let own: IndexSet<&str> = inner.flat_map(Graph::defined_names).collect();
            let clashing = own.into_iter().filter(|name| taken.contains(*name));
            let renamed: HashMap<String, String> = clashing
                .map(|name| (name.into(), names.fresh(name)))
                .collect();
            for subgraph in node.subgraphs_mut() {
                subgraph.rename_values(&|name| renamed.get(name).cloned());
            }
        }
    }
    if graph.nodes.iter().any(holds_layers) {
        let mut names = Names::of(graph);
        let mut taken = graph.defined_names().map(str::to_owned).collect();
        rename_within(graph, &mut taken, &mut names);
    }
}

/// Gives each region with layers its own copy of the activations that it takes from outside.
///
/// The copy is calibrated on the samples that the region sees. Its quantizer stands inside, where an
/// engine can fuse it with the layer.
pub fn copy_entering_activations(graph: &mut Graph, subgraphs: Subgraphs, names: &mut Names) {
    for node in graph.nodes.iter_mut().filter(|node| holds_layers(node)) {
        let identity = Node::new(&node.kind(), &[], &[&node.outputs[0]]);
        for subgraph in node.subgraphs_mut() {
            copy_entering_activations(subgraph, subgraphs, names);
            let entering: IndexSet<&str> = subgraphs
                .entering(&identity, subgraph)
                .into_iter()
                .collect();
            let copy = |name: &str| Node::new("Identity", &[name], &[&names.fresh(name)]);
            let copies: Vec<Node> = entering.into_iter().map(copy).collect();
            subgraph.rename_values(&|name| {
                let copy = copies.iter().find(|copy| copy.inputs[0] == name)?;
                Some(copy.outputs[0].clone())
            });
            subgraph.nodes.splice(..0, copies);
        }
    }
}

/// Returns those of these tokens whose regions run on none of the runner's samples.
pub fn idle_regions(runner: Runner, tokens: &[&str]) -> Result<HashSet<String>> {
    let Runner {
        graph,
        facts,
        data,
        device,
        monitor,
    } = runner;
    let mut idle: HashSet<String> = tokens.iter().map(|&token| token.to_owned()).collect();
    let progress = Progress::new(monitor, Stage::Calibrating, 1);
    // Read from outside, a token has an element for each time that its region ran.
    Probe::with_facts(graph, facts, tokens, data, device)?.for_each(
        BATCH_SIZE,
        &progress,
        |_, runs| {
            for (token, _) in tokens.iter().zip(runs).filter(|(_, runs)| !runs.is_empty()) {
                idle.remove(*token);
            }
            Ok(())
        },
    )?;
    Ok(idle)
}
