//! Replaces composite operators by those that they are made of.

use anyhow::{Context, Result};
use qat_graph::{Builder, Facts, Graph, Node, operators};

use crate::rewrite::with_nodes;

pub fn expand_composites(graph: &Graph) -> Result<Graph> {
    let mut expander =
        Expander { builder: Builder::beside(graph), facts: Facts::of_sources(graph)?, nodes: Vec::new() };
    for node in &graph.nodes {
        // Errors in a plan name a part by its output, which thus tells the user's operator too.
        expander.builder.enter(&format!("{}/{}", node.output(0).unwrap_or_default(), node.op_type));
        expander.add(node.clone())?;
    }
    let mut expanded = with_nodes(graph, expander.nodes);
    expanded.prune();
    Ok(expanded)
}

struct Expander {
    builder: Builder,
    facts: Facts,
    nodes: Vec<Node>,
}

impl Expander {
    fn add(&mut self, node: Node) -> Result<()> {
        self.facts.infer(&node)?;
        let expansion = operators::check(&node)?.expanded(&self.facts.site(&node), &self.builder);
        let Some(results) = expansion.with_context(|| node.describe())? else {
            self.nodes.push(node);
            return Ok(());
        };
        for (name, result) in node.outputs.iter().zip(&results).filter(|(name, _)| !name.is_empty()) {
            self.builder.define(name, result);
        }
        self.builder.take_nodes().into_iter().try_for_each(|part| self.add(part)).with_context(|| node.describe())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{graph, node, operators};

    #[test]
    fn composites_go_and_their_outputs_keep_name_and_shape() {
        let source = graph(&[3, 4, 4], &[], [node("p = GlobalAveragePool x"), node("y = Mean p p p")]);
        let expanded = expand_composites(&source).unwrap();
        assert_eq!(operators(&expanded), ["ReduceMean", "Identity", "Add", "Add", "Div", "Identity"]);
        assert_eq!(Facts::of(&expanded).unwrap()["y"].shape, [None, Some(3), Some(1), Some(1)]);
    }
}
