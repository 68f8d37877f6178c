//! Replaces composite operators by those that they are made of.

use anyhow::{Context, Result};
use qat_graph::{Builder, Facts, Graph, Node, operators};

use crate::control::nest;
use crate::rewrite::with_nodes;

/// Returns the graph as it runs: in primitive operators alone, pruned, and with its regions
/// nested. Every value outside those keeps its name.
pub fn expand_composites(graph: &Graph) -> Result<Graph> {
    let mut expander = Expander {
        builder: Builder::beside(graph),
        facts: Facts::of_sources(graph)?,
        nodes: Vec::new(),
    };
    for node in &graph.nodes {
        // Errors in a plan name a part by its output, which thus tells the user's operator too.
        expander.builder.enter(&format!(
            "{}/{}",
            node.output(0).unwrap_or_default(),
            node.op_type
        ));
        expander.add(node.clone())?;
    }
    let mut expanded = with_nodes(graph, expander.nodes);
    expanded.prune();
    nest(expanded, expander.facts)
}

/// Copies a graph node by node. This is no [rewrite](crate::rewrite), because an expansion may hold
/// composites in its turn, and needs the facts of the nodes written before it.
struct Expander {
    builder: Builder,
    /// The facts of the copy so far.
    facts: Facts,
    /// The nodes of the copy so far.
    nodes: Vec<Node>,
}

impl Expander {
    /// Adds a node to the copy, or the nodes that it is made of.
    fn add(&mut self, node: Node) -> Result<()> {
        self.facts.infer(&node)?;
        let expansion = operators::check(&node)?.expanded(&self.facts.ctx(&node), &self.builder);
        let Some(results) = expansion.with_context(|| node.describe())? else {
            self.nodes.push(node);
            return Ok(());
        };
        for (name, result) in node
            .outputs
            .iter()
            .zip(&results)
            .filter(|(name, _)| !name.is_empty())
        {
            self.builder.define(name, result);
        }
        for part in self.builder.take_nodes() {
            self.add(part).with_context(|| node.describe())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{graph, node, operators};
    use qat_graph::Dim::{Known, Unknown};

    #[test]
    fn composites_go_and_their_outputs_keep_name_and_shape() {
        let source = graph(
            &[3, 4, 4],
            &[],
            [node("p = GlobalAveragePool x"), node("y = Mean p p p")],
        );
        let expanded = expand_composites(&source).unwrap();
        assert_eq!(
            operators(&expanded),
            ["ReduceMean", "Identity", "Add", "Add", "Div", "Identity"]
        );
        assert_eq!(
            Facts::of(&expanded).unwrap()["y"].shape,
            [Unknown, Known(3), Known(1), Known(1)]
        );
    }
}
