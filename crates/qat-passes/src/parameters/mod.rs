//! Tells weights from the other constants, by their use and values and never by name.

mod classifier;
mod pruning;
mod selection;
mod tables;

use std::collections::HashSet;

use crate::backward::reaching;
use crate::graph_analysis::GraphAnalysis;
use classifier::ParameterClassifier;
pub use pruning::pruned_weights;
pub use selection::{Pattern, Selection};

/// What a float constant is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    /// A weight, bias or embedding. It trains by default.
    Weight,
    /// A scalar, mask, table or statistic. It trains only if it is named exactly.
    Fixed,
}

/// Lists the float constants that a loss may have a gradient for, and normalization statistics, in
/// the graph's order.
///
/// `hoisted` holds the constants that were `Constant` nodes, and `loss_on` any values that the user
/// has named for the loss.
pub fn classify(
    analysis: &GraphAnalysis,
    hoisted: &HashSet<String>,
    loss_on: &[String],
) -> Vec<(String, Usage)> {
    let graph = analysis.use_def.graph;
    let mut results = graph.output_names();
    // No gradient crosses an ArgMax, so a loss reads what that chose from.
    results.extend(analysis.compared(&graph.output_names()));
    results.extend(
        graph
            .defined_names()
            .filter(|name| loss_on.iter().any(|named| named == name)),
    );
    let with_gradient = reaching(graph, analysis.facts, &results);
    ParameterClassifier::new(analysis, with_gradient, hoisted, loss_on).classify_all()
}

#[cfg(test)]
mod tests {
    use qat_graph::{Facts, Graph, Node, Tensor};

    use super::*;
    use crate::testing::{graph, node, weights};

    fn trained(graph: &Graph, hoisted: &[&str]) -> Vec<String> {
        let facts = Facts::of(graph).unwrap();
        let hoisted = hoisted.iter().map(|name| name.to_string()).collect();
        let constants = classify(&GraphAnalysis::new(graph, &facts), &hoisted, &[]);
        Selection::new(&[], &[]).apply(&constants, &[]).unwrap()
    }

    #[test]
    fn weights_train_and_scalars_masks_statistics_and_frequencies_do_not() {
        let constants = [
            ("input_mean", weights(&[2])),
            ("w", weights(&[2, 2])),
            ("fresh_bias", Tensor::from_f32(&[2], vec![0.0; 2])),
            ("half", Tensor::from_f32(&[1], vec![0.5])),
            ("mask", Tensor::from_f32(&[2], vec![0.0, -1e4])),
            ("frequencies", Tensor::from_f32(&[2], vec![1.0, 0.01])),
            ("gain", weights(&[2])),
            ("statistic", weights(&[2])),
            ("head", weights(&[2, 1])),
            ("single_bias", weights(&[1])),
        ];
        let nodes = [
            "centred = Sub x input_mean",
            "a = Gemm centred w fresh_bias",
            "b = Mul a half",
            "c = Add b mask",
            "angles = Mul x frequencies",
            "cosines = Cos angles",
            "d = Mul c cosines",
            "e = BatchNormalization d gain gain statistic statistic",
            "f = MatMul e head",
            "y = Add f single_bias",
        ];
        assert_eq!(
            trained(&graph(&[2], &constants, nodes.map(node)), &[]),
            ["w", "fresh_bias", "gain", "head", "single_bias"]
        );
    }

    #[test]
    fn alibi_and_the_parts_of_a_mask_do_not_train() {
        let constants = [
            ("slopes", Tensor::from_f32(&[2], vec![0.0625, 0.003_906_25])),
            (
                "rounded_mask",
                Tensor::from_f32(&[2], vec![0.0, -99.999_99]),
            ),
            ("lowest", Tensor::scalar(f32::NEG_INFINITY)),
            ("open", Tensor::from_f32(&[2], vec![0.0; 2])),
            ("fresh_token", Tensor::from_f32(&[2], vec![0.0; 2])),
        ];
        let nodes = [
            "hidden = IsNaN x",
            "mask = Where hidden lowest open",
            "filled = Where hidden fresh_token x",
            "y = Sum filled mask slopes rounded_mask",
        ];
        assert_eq!(
            trained(&graph(&[2], &constants, nodes.map(node)), &[]),
            ["fresh_token"]
        );
    }

    #[test]
    fn an_initial_state_trains_unless_it_is_zero() {
        let constants = [
            ("w", weights(&[1, 4, 2])),
            ("r", weights(&[1, 4, 1])),
            ("h", weights(&[1, 3, 1])),
            ("c", Tensor::from_f32(&[1, 3, 1], vec![0.0; 3])),
        ];
        let layer = Node::new("LSTM", &["x", "w", "r", "", "", "h", "c"], &["y"]);
        assert_eq!(
            trained(&graph(&[3, 2], &constants, [layer]), &[]),
            ["w", "r", "h"]
        );
    }

    #[test]
    fn constant_nodes_train_in_layers_or_if_the_model_keeps_its_weights_there() {
        let constants = [
            ("w", weights(&[2, 2])),
            ("b", weights(&[2])),
            ("gain", weights(&[2])),
        ];
        let graph = graph(
            &[2],
            &constants,
            ["a = MatMul x w", "c = Add a b", "y = Mul c gain"].map(node),
        );
        assert_eq!(trained(&graph, &["b", "gain"]), ["w", "b"]);
        assert_eq!(trained(&graph, &["w", "b", "gain"]), ["w", "b", "gain"]);
    }
}
