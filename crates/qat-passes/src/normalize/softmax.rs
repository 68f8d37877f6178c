//! Puts a Softmax where an exporter has spelled one out, so that the later passes know it for one.

use anyhow::Result;
use qat_graph::{Facts, Graph, Node};

use crate::graph_analysis::{GraphAnalysis, SpelledSoftmax};
use crate::rewrite::{Check, Patch, rewrite, with_nodes};

/// Returns the graph with a Softmax in place of each set of nodes that computes one, and pruned.
pub fn recognize(source: &Graph) -> Result<Graph> {
    // A later pass says what is wrong with a graph that has no facts.
    let facts = if SpelledSoftmax::may_be_in(source) {
        Facts::of(source).ok()
    } else {
        None
    };
    let mut graph = match facts {
        Some(facts) => with_softmax_nodes(source, &facts)?,
        None => with_nodes(source, source.nodes.clone()),
    };
    graph.prune();
    Ok(graph)
}

fn with_softmax_nodes(graph: &Graph, facts: &Facts) -> Result<Graph> {
    let analysis = GraphAnalysis::new(graph, facts);
    rewrite(graph, Check::Against(facts), |node, b| {
        let Some(spelled) = SpelledSoftmax::exact(&analysis, node) else {
            return Ok(None);
        };
        let softmax = Node::new("Softmax", &[&spelled.logits(b)], &[&node.outputs[0]])
            .with("axis", spelled.axis);
        Ok(Some(Patch::Replace(Node {
            name: node.name.clone(),
            ..softmax
        })))
    })
}

#[cfg(test)]
mod tests {
    use qat_graph::Tensor;

    use super::*;
    use crate::testing::{graph, node};

    /// What is left of these nodes after `x`, of shape `[batch, 3, 3]`.
    fn operators_after(nodes: &[&str]) -> String {
        let constants = [
            ("last", Tensor::vector(&[-1])),
            ("rows", Tensor::vector(&[0, 3, 1])),
            ("columns", Tensor::vector(&[0, 1, 3])),
            ("one", Tensor::scalar(1.0)),
        ];
        let part = |text: &&str| {
            if text.contains("Concat") {
                node(text).with("axis", 2)
            } else {
                node(text)
            }
        };
        let source = graph(
            &[3, 3],
            &constants,
            nodes.iter().map(part).collect::<Vec<_>>(),
        );
        recognize(&source)
            .unwrap()
            .nodes
            .iter()
            .map(Node::kind)
            .collect::<Vec<_>>()
            .join(" ")
    }

    #[test]
    fn only_what_computes_a_softmax_becomes_one() {
        let with_sizes = |shift: &str, sum: &str| {
            let shift = format!("shift = Reshape top {shift}");
            let sum = format!("sums = Reshape sum {sum}");
            let before = [
                "top = ReduceMax x last",
                &shift,
                "d = Sub x shift",
                "e = Exp d",
            ];
            operators_after(
                &[
                    &before[..],
                    &["sum = ReduceSum e last", &sum, "y = Div e sums"],
                ]
                .concat(),
            )
        };
        assert_eq!(with_sizes("rows", "rows"), "Softmax");
        assert_eq!(
            with_sizes("columns", "rows"),
            "ReduceMax Reshape Sub Softmax"
        );
        assert_eq!(
            with_sizes("rows", "columns"),
            "ReduceMax Reshape Sub Exp ReduceSum Reshape Div"
        );
        assert_eq!(
            operators_after(&["p = Sigmoid x", "q = Sub one p", "y = Concat q p"]),
            "Sigmoid Sub Concat"
        );
    }
}
