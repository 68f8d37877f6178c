//! Control flow in the nested form that runs, and the way there from
//! [regions](qat_graph::operators::region).

mod loop_parts;
mod nest;

use qat_graph::operators::control::BRANCHES;
use qat_graph::operators::tape;
use qat_graph::{Builder, Fact, Graph, Node, ValueInfo};

pub(crate) use loop_parts::{LoopParts, Scanned, State};
pub(crate) use nest::nest;
pub use nest::values_in_regions;

/// Returns an If with these two branches, the first of which runs for a true condition.
pub(crate) fn if_node(condition: &str, branches: [Graph; 2], outputs: Vec<String>) -> Node {
    let mut node = Node {
        outputs,
        ..Node::new("If", &[condition], &[])
    };
    for (name, branch) in BRANCHES.into_iter().zip(branches) {
        node = node.with(name, subgraph(name, branch));
    }
    node
}

/// Names a subgraph, as ONNX's checker demands, and prunes it.
fn subgraph(name: &str, mut graph: Graph) -> Graph {
    graph.name = name.into();
    graph.prune();
    graph
}

/// Writes a copy of a value for a subgraph to return, and declares it. Each output of a subgraph
/// must be a value of its own, and none from outside.
pub(crate) fn returned(b: &Builder, value: &str, fact: &Fact) -> ValueInfo {
    let copy = b.fresh(value);
    b.define(&copy, value);
    fact.to_info(&copy)
}

/// Makes both branches return a further tape, which holds a value of the one at `side` if that runs,
/// and is otherwise empty. Returns a name for that output of the If.
pub(crate) fn record_in_branch(
    branches: &mut [Graph; 2],
    side: usize,
    value: &str,
    fact: &Fact,
    b: &Builder,
) -> String {
    for (index, branch) in branches.iter_mut().enumerate() {
        let (tape, nodes) = b.apart(|| {
            let empty = tape::write_new(b, fact);
            if index == side {
                b.op(tape::RECORD, &[&empty, value])
            } else {
                empty
            }
        });
        branch.nodes.extend(nodes);
        branch.outputs.push(ValueInfo::untyped(&tape));
    }
    b.fresh("tape")
}
