//! Finds every node that we cannot run, so that the user hears of all at once.

use std::fmt;

use qat_graph::{Graph, operators};

/// One line for each unsupported node.
#[derive(Debug)]
pub struct Unsupported(pub Vec<String>);

impl fmt::Display for Unsupported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} of the model's nodes cannot be used:", self.0.len())?;
        self.0.iter().try_for_each(|line| writeln!(f, "  {line}"))?;
        write!(f, "docs/operators.md lists what is supported; export the model without the rest")
    }
}

impl std::error::Error for Unsupported {}

pub fn check(graph: &Graph) -> Result<(), Unsupported> {
    let problem = |node| operators::check(node).err().map(|problem| format!("{}: {problem}", node.describe()));
    let problems: Vec<String> = graph.nodes.iter().filter_map(problem).collect();
    if problems.is_empty() { Ok(()) } else { Err(Unsupported(problems)) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{graph, node};

    #[test]
    fn lists_every_unknown_operator_and_attribute() {
        let nodes = [
            node("a = Det x"),
            node("b = Relu a").with("sharpness", 2),
            node("c = Softmax b").with("axis", 1.5),
            node("y = example.Thing c"),
        ];
        let expected = [
            "the Det node that makes 'a': this operator is not supported",
            "the Relu node that makes 'b': the attribute 'sharpness' is unknown",
            "the Softmax node that makes 'c': the attribute 'axis' has the wrong type",
            "the example.Thing node that makes 'y': this operator is not supported",
        ];
        assert_eq!(check(&graph(&[2], &[], nodes)).unwrap_err().0, expected);
    }
}
