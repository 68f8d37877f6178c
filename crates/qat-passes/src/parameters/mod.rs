//! Tells weights from the other constants, by their use and values and never by name.

mod pruning;
mod selection;
mod tables;

use std::collections::HashSet;

use qat_graph::operators::{self, Role};
use qat_graph::{Facts, Links, Node, Tensor};

use crate::anatomy::{Anatomy, Regions, keeps_values};
use crate::backward::reaching;
pub use pruning::pruned_weights;
pub use selection::{Pattern, Selection};
use tables::{hides, is_alibi, is_coordinate_grid, is_mask, is_shared_filter, is_sinusoidal, is_uniform};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    /// A weight, bias or embedding. It trains by default.
    Weight,
    /// A scalar, mask, table or statistic that has a gradient. It trains only if it is named exactly.
    Fixed,
}

/// The float constants that a loss may have a gradient for, and normalization statistics, in the graph's order.
/// `hoisted` holds those that were `Constant` nodes, and `loss_on` any values that the user has named for the loss.
pub fn classify(anatomy: &Anatomy, hoisted: &HashSet<String>, loss_on: &[String]) -> Vec<(String, Usage)> {
    let graph = anatomy.links.graph;
    let facts = anatomy.facts;
    // No gradient crosses an ArgMax, so a loss reads what that chose from.
    let mut results = graph.output_names();
    results.extend(anatomy.compared(&graph.output_names()));
    results.extend(loss_on.iter().map(String::as_str).filter(|name| facts.get(name).is_some()));
    let reaching = reaching(graph, facts, &results);
    let judge = Judge { regions: anatomy.regions(), own_loss: anatomy.own_loss(loss_on), links: &anatomy.links, facts };
    let floats = || graph.initializers.iter().filter(|(_, stored)| stored.tensor.dtype().is_float());

    // Most exporters use Constant nodes for fixed tables only, but some keep all weights there.
    let layer_weights = floats().filter(|(name, _)| judge.uses(name).iter().any(is_layer_input));
    let balance: i64 = layer_weights.map(|(name, _)| if hoisted.contains(name) { 1 } else { -1 }).sum();
    let classify = |(name, stored): (&String, &qat_graph::Stored)| {
        let uses = judge.uses(name);
        let usage = if !reaching.contains(name.as_str()) || uses.iter().all(is_setting) {
            uses.iter().any(|&(node, index)| node.is("BatchNormalization") && index > 2).then_some(Usage::Fixed)?
        } else if judge.is_weight(name, &stored.tensor, &uses, hoisted.contains(name) && balance <= 0) {
            Usage::Weight
        } else {
            Usage::Fixed
        };
        Some((name.clone(), usage))
    };
    floats().filter_map(classify).collect()
}

/// A node that reads a value, and the position among its inputs.
type Use<'a> = (&'a Node, usize);

fn is_layer_input(&(node, index): &Use) -> bool {
    operators::find(node).is_some_and(|operator| operator.parameters.contains(&index))
}

fn is_setting(&(node, index): &Use) -> bool {
    operators::find(node).is_some_and(|operator| operator.settings.contains(&index))
}

struct Judge<'a> {
    links: &'a Links<'a>,
    facts: &'a Facts,
    regions: Regions<'a>,
    own_loss: HashSet<&'a str>,
}

impl<'a> Judge<'a> {
    /// Where a constant's values are computed with. A lookup by the data counts as such a place.
    fn uses(&self, name: &str) -> Vec<Use<'a>> {
        let is_lookup = |node: &Node| node.is("Gather") && self.facts.value(&node.inputs[1]).is_none();
        let mut uses = self.links.readers_past(name, |node| keeps_values(node) && !is_lookup(node));
        uses.retain(|(node, _)| !node.is_any(&["Shape", "Size"]));
        uses
    }

    fn is_weight(&self, name: &str, tensor: &Tensor, uses: &[Use<'a>], is_literal: bool) -> bool {
        let is_bias = |&(node, index): &Use<'a>| match node.is("Add") {
            true => self.layer_before(&node.inputs[1 - index]).is_some_and(|outputs| outputs == Some(tensor.len())),
            false => index == 2 && is_layer_input(&(node, index)),
        };
        let is_table = |used: &Use<'a>| {
            self.regions.fixed_layers.contains(used.0.outputs[0].as_str())
                || !is_layer_input(used) && !is_bias(used) && self.regions.holds_table(used.0, tensor)
        };
        if !uses.is_empty() && uses.iter().all(is_table) {
            return false;
        }
        // Training a constant of the model's own loss would lower that loss without improving the model.
        let shapes_loss = |used: &Use<'a>| {
            self.own_loss.contains(used.0.outputs[0].as_str())
                && !is_bias(used)
                && !used.0.op_type.ends_with("Normalization")
        };
        if uses.iter().any(|used| shapes_loss(used) && is_layer_input(used))
            || !uses.is_empty() && uses.iter().all(shapes_loss)
        {
            return false;
        }
        if tensor.len() <= 1 {
            return !tensor.shape().is_empty() && uses.iter().any(is_bias);
        }
        // A normalization with no gain or shift of its own is exported with literal ones and zeros in their place.
        let is_stand_in = is_literal && uses.iter().all(|(node, _)| node.op_type.ends_with("Normalization"));
        if is_stand_in && is_uniform(tensor) {
            return false;
        }
        let in_layer = uses.iter().any(is_layer_input);
        let in_product = uses.iter().any(|used| is_layer_input(used) && !used.0.is("Gather"));
        !(self.is_rotary(name, tensor)
            || !in_product && (is_mask(tensor) || is_sinusoidal(tensor))
            || !in_layer && !uses.iter().any(is_bias) && is_coordinate_grid(tensor)
            || uses.iter().all(|(node, _)| node.is_any(&["Conv", "ConvTranspose"])) && is_shared_filter(tensor)
            || is_alibi(tensor)
            || is_uniform(tensor) && uses.iter().all(|used| self.is_open_side_of_mask(used))
            || is_default_state(tensor, uses)
            || self.links.readers_past(name, keeps_values).iter().any(|(node, _)| node.is("Trilu"))
                && is_uniform(tensor)
            || uses.iter().all(|used| self.normalizes_input(used))
            || is_literal && !in_layer && !uses.iter().any(is_bias))
    }

    /// If a value comes straight from a layer, how many output channels that has.
    fn layer_before(&self, name: &'a str) -> Option<Option<usize>> {
        let layer = self.links.producer(self.links.trace_back(name, keeps_values).0)?;
        let shape = &self.facts[&layer.outputs[0]].shape;
        match layer.op_type.as_str() {
            "MatMul" | "Gemm" => shape.last().copied(),
            "Conv" | "ConvTranspose" => shape.get(1).copied(),
            _ => None,
        }
    }

    /// The zeros in `Where(hidden, -inf, zeros)`.
    fn is_open_side_of_mask(&self, &(node, index): &Use<'a>) -> bool {
        let other = || self.facts.value(self.links.trace_back(&node.inputs[3 - index], keeps_values).0);
        node.is("Where") && index > 0 && other().is_some_and(|other| other.to_f32().iter().all(|&value| hides(value)))
    }

    /// A mean or deviation that the model applies to its raw input.
    fn normalizes_input(&self, &(node, index): &Use<'a>) -> bool {
        let before_any_layer = |node: &Node| keeps_values(node) || operators::role(node) == Role::Elementwise;
        let (origin, _) = self.links.trace_back(&node.inputs[0], before_any_layer);
        node.is_any(&["Sub", "Div"]) && index == 1 && self.links.graph.inputs.iter().any(|info| info.name == origin)
    }

    /// Frequencies on their way to Sin and Cos, or a table of sines or cosines whose first position has angle 0.
    fn is_rotary(&self, name: &str, tensor: &Tensor) -> bool {
        let values = tensor.to_f32();
        let (first_row, later_rows) = values.split_at(tensor.shape()[tensor.shape().len() - 1]);
        let starts_flat = [0.0, 1.0].iter().any(|&flat| first_row.iter().all(|value| (value - flat).abs() < 0.01));
        let reaches_one = || later_rows.iter().any(|value| value.abs() > 0.8 && value.abs() < 0.999);
        if starts_flat && reaches_one() && values.iter().all(|value| value.abs() <= 1.01) {
            let uses = self.links.readers_past(name, |node| keeps_values(node) || node.is("Concat"));
            return uses.iter().all(|(node, _)| node.is_any(&["Mul", "Concat", "Shape"]));
        }
        let is_descending = values.is_sorted_by(|a, b| a >= b) && values[0] > values[values.len() - 1];
        is_descending && values[values.len() - 1] >= 0.0 && self.only_feeds_angles(name)
    }

    fn only_feeds_angles(&self, name: &str) -> bool {
        let (mut pending, mut seen) = (vec![name], HashSet::new());
        while let Some(name) = pending.pop() {
            for (node, _) in self.links.readers(name).iter().filter(|(node, _)| !node.is_any(&["Sin", "Cos", "Shape"]))
            {
                if !keeps_values(node) && !node.is_any(&["Mul", "Div", "MatMul", "Einsum", "Concat"]) {
                    return false;
                }
                pending.extend(node.outputs.iter().map(String::as_str).filter(|output| seen.insert(*output)));
            }
        }
        seen.is_disjoint(&self.links.graph.output_names().into_iter().collect())
    }
}

/// The zeros that exporters store for a recurrent layer that was given no initial state.
fn is_default_state(tensor: &Tensor, uses: &[Use]) -> bool {
    uses.iter().all(|(node, index)| node.is_any(&["LSTM", "GRU", "RNN"]) && matches!(index, 5 | 6))
        && tensor.to_f32().iter().all(|&value| value == 0.0)
}

#[cfg(test)]
mod tests {
    use qat_graph::Graph;

    use super::*;
    use crate::testing::{graph, node, weights};

    fn trained(graph: &Graph, hoisted: &[&str]) -> Vec<String> {
        let facts = Facts::of(graph).unwrap();
        let hoisted = hoisted.iter().map(|name| name.to_string()).collect();
        let constants = classify(&Anatomy::new(graph, &facts), &hoisted, &[]);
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
            ("rounded_mask", Tensor::from_f32(&[2], vec![0.0, -99.999_99])),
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
        assert_eq!(trained(&graph(&[2], &constants, nodes.map(node)), &[]), ["fresh_token"]);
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
        assert_eq!(trained(&graph(&[3, 2], &constants, [layer]), &[]), ["w", "r", "h"]);
    }

    #[test]
    fn constant_nodes_train_in_layers_or_if_the_model_keeps_its_weights_there() {
        let constants = [("w", weights(&[2, 2])), ("b", weights(&[2])), ("gain", weights(&[2]))];
        let graph = graph(&[2], &constants, ["a = MatMul x w", "c = Add a b", "y = Mul c gain"].map(node));
        assert_eq!(trained(&graph, &["b", "gain"]), ["w", "b"]);
        assert_eq!(trained(&graph, &["w", "b", "gain"]), ["w", "b", "gain"]);
    }
}
