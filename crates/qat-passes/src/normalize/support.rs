//! Finds every node that we cannot run, so that the user hears of all at once.

use std::fmt;

use qat_graph::{Graph, operators};

#[derive(Debug)]
pub struct Unsupported {
    /// One line for each node.
    pub nodes: Vec<String>,
    /// What the user can do about them.
    pub advice: String,
}

impl fmt::Display for Unsupported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} of the model's nodes cannot be used:", self.nodes.len())?;
        self.nodes.iter().try_for_each(|line| writeln!(f, "  {line}"))?;
        f.write_str(&self.advice)
    }
}

impl std::error::Error for Unsupported {}

pub fn check(graph: &Graph) -> Result<(), Unsupported> {
    let problem = |node| operators::check(node).err().map(|problem| format!("{}: {problem}", node.describe()));
    let nodes: Vec<String> = graph.nodes.iter().filter_map(problem).collect();
    if nodes.is_empty() {
        return Ok(());
    }
    let general = "docs/operators.md lists what is supported; export the model without the rest";
    Err(Unsupported { nodes, advice: other_quantized_form(graph).unwrap_or_else(|| general.into()) })
}

/// Names the form of a model that is quantized but not QDQ, and the way to a QDQ one.
fn other_quantized_form(graph: &Graph) -> Option<String> {
    const STATIC: &str = "onnxruntime.quantization.quantize_static and quant_format=QuantFormat.QDQ";
    const WEIGHT_ONLY: &str = "onnxruntime's MatMulNBitsQuantizer and quant_format=QuantFormat.QDQ";
    let forms: [(&[&str], &str, &str); 4] = [
        (&["DynamicQuantize"], "uses dynamic quantization", STATIC),
        (&["QLinear", "QGemm", "QAttention", "QEmbedLayerNormalization"], "is in QOperator form", STATIC),
        (&["MatMulInteger", "ConvInteger"], "is in integer-operator form", STATIC),
        (&["MatMulNBits", "MatMulBnb4", "MatMulFpQ4", "GatherBlockQuantized"], "has packed weights", WEIGHT_ONLY),
    ];
    forms.into_iter().find_map(|(prefixes, form, remedy)| {
        let kind =
            &graph.nodes.iter().find(|node| prefixes.iter().any(|prefix| node.op_type.starts_with(prefix)))?.op_type;
        Some(format!(
            "the model {form} ({kind}), and training needs QDQ form; quantize the float model again with {remedy}"
        ))
    })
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
        assert_eq!(check(&graph(&[2], &[], nodes)).unwrap_err().nodes, expected);
    }

    #[test]
    fn other_quantized_forms_are_named_with_their_remedy() {
        for (kind, form) in [
            ("QLinearConv", "QOperator form"),
            ("QLinearMatMul", "QOperator form"),
            ("MatMulInteger", "integer-operator form"),
            ("DynamicQuantizeLinear", "dynamic quantization"),
            ("com.microsoft.MatMulNBits", "packed weights (MatMulNBits)"),
        ] {
            let advice = check(&graph(&[2], &[], [node(&format!("y = {kind} x"))])).unwrap_err().advice;
            assert!(advice.contains(form) && advice.contains("QuantFormat.QDQ"), "{advice}");
        }
    }
}
