//! What the passes share.

use anyhow::{Context, Result, ensure};
use qat_graph::{Builder, Graph, Node};

/// A graph whose nodes are those that `write` puts in the builder for each of the old ones.
pub fn rewrite_nodes<'a>(graph: &'a Graph, mut write: impl FnMut(&'a Node, &Builder) -> Result<()>) -> Result<Graph> {
    let builder = Builder::beside(graph);
    for node in &graph.nodes {
        builder.enter(node.output(0).unwrap_or_default());
        write(node, &builder).with_context(|| node.describe())?;
    }
    Ok(with_nodes(graph, builder.take_nodes()))
}

pub fn with_nodes(graph: &Graph, nodes: Vec<Node>) -> Graph {
    Graph {
        name: graph.name.clone(),
        nodes,
        initializers: graph.initializers.clone(),
        inputs: graph.inputs.clone(),
        outputs: graph.outputs.clone(),
        ..Graph::default()
    }
}

/// Applies a pass to each subgraph, innermost first, and then to the graph itself.
pub fn with_subgraphs(graph: &Graph, pass: &impl Fn(&Graph) -> Result<Graph>) -> Result<Graph> {
    let mut graph = graph.clone();
    for inner in graph.nodes.iter_mut().flat_map(Node::subgraphs_mut) {
        *inner = with_subgraphs(inner, pass)?;
    }
    pass(&graph)
}

/// Renames any inner value that has one of the names that the artifact contract fixes.
pub fn free_names(graph: &mut Graph, reserved: &[String]) -> Result<()> {
    let defined: std::collections::HashSet<&str> = graph.defined_names().collect();
    let taken: Vec<&String> = reserved.iter().filter(|name| defined.contains(name.as_str())).collect();
    for name in taken {
        let is_public = graph.inputs.iter().chain(&graph.outputs).any(|info| info.name == *name);
        ensure!(
            !is_public,
            "the model's input, output or weight '{name}' has a name that training needs; rename it, or if the model \
             computes its own loss, name that with --loss-on"
        );
        let other = Builder::beside(graph).fresh(name);
        graph.rename(name, &other);
    }
    Ok(())
}
