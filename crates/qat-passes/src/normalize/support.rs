//! Finds every node that we cannot run, so that the user hears of all at once.

use std::fmt;

use qat_graph::{Graph, operators};

const QUANTIZE_WEIGHTS: &str =
    "onnxruntime's MatMulNBitsQuantizer and quant_format=QuantFormat.QDQ";

/// A way to write a quantized model other than with Q and DQ.
struct QuantizedForm {
    /// How the names of its operators start.
    prefixes: &'static [&'static str],
    /// What is said of a model in this form.
    description: &'static str,
    /// The tool that would write the same model with Q and DQ.
    remedy: &'static str,
}

const OTHER_FORMS: [QuantizedForm; 1] = [QuantizedForm {
    prefixes: &[
        "MatMulNBits",
        "MatMulBnb4",
        "MatMulFpQ4",
        "GatherBlockQuantized",
    ],
    description: "has packed weights",
    remedy: QUANTIZE_WEIGHTS,
}];

/// The error for a model with nodes that cannot be run, or trained through.
#[derive(Debug)]
pub struct Unsupported {
    /// One line for each node, which says what is wrong with it.
    pub nodes: Vec<String>,
    /// What the user can do about them.
    pub advice: String,
}

impl fmt::Display for Unsupported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "{} of the model's nodes cannot be used:",
            self.nodes.len()
        )?;
        for line in &self.nodes {
            writeln!(f, "  {line}")?;
        }
        f.write_str(&self.advice)
    }
}

impl std::error::Error for Unsupported {}

/// Fails if any of the graph's own nodes has an operator or an attribute that we lack.
pub fn check(graph: &Graph) -> Result<(), Unsupported> {
    let mut nodes = Vec::new();
    for node in &graph.nodes {
        if let Err(problem) = operators::check(node) {
            nodes.push(format!("{}: {problem}", node.describe()));
        }
    }
    if nodes.is_empty() {
        return Ok(());
    }
    let general = "docs/operators.md lists what is supported; export the model without the rest";
    Err(Unsupported {
        nodes,
        advice: other_quantized_form(graph).unwrap_or_else(|| general.into()),
    })
}

/// Names the form of a model that is quantized but not QDQ, and the way to a QDQ one.
fn other_quantized_form(graph: &Graph) -> Option<String> {
    for QuantizedForm {
        prefixes,
        description,
        remedy,
    } in OTHER_FORMS
    {
        let mut kinds = graph.nodes.iter().map(|node| &node.op_type);
        if let Some(kind) =
            kinds.find(|kind| prefixes.iter().any(|prefix| kind.starts_with(prefix)))
        {
            return Some(format!(
                "the model {description} ({kind}), and training needs QDQ form; \
                 quantize the float model again with {remedy}"
            ));
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{graph, node};

    #[test]
    fn lists_every_unknown_operator_and_attribute() {
        let nodes = [
            node("a = RegexFullMatch x"),
            node("b = Relu a").with("sharpness", 2),
            node("c = Softmax b").with("axis", 1.5),
            node("y = example.Thing c"),
        ];
        let expected = [
            "the RegexFullMatch node that makes 'a': this operator is not supported",
            "the Relu node that makes 'b': the attribute 'sharpness' is unknown",
            "the Softmax node that makes 'c': the attribute 'axis' has the wrong type",
            "the example.Thing node that makes 'y': this operator is not supported",
        ];
        assert_eq!(check(&graph(&[2], &[], nodes)).unwrap_err().nodes, expected);
    }

    #[test]
    fn other_quantized_forms_are_named_with_their_remedy() {
        let packed = node("y = com.microsoft.MatMulNBits x");
        let advice = check(&graph(&[2], &[], [packed])).unwrap_err().advice;
        assert!(advice.contains("packed weights (MatMulNBits)"), "{advice}");
        assert!(advice.contains("QuantFormat.QDQ"), "{advice}");
    }
}
