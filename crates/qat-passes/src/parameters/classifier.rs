//! The rules that decide whether one constant is a weight.

use std::collections::HashSet;

use qat_graph::operators::layer::{self, LayerKind};
use qat_graph::operators::{self, Role};
use qat_graph::{Node, Tensor};

use super::Usage;
use super::tables::{
    hides, is_alibi, is_coordinate_grid, is_mask, is_shared_filter, is_sinusoidal, is_uniform,
};
use crate::graph_analysis::{GraphAnalysis, Regions, keeps_values, reads_only_shape};

/// One place where a constant is computed with.
#[derive(Clone, Copy)]
struct Use<'a> {
    node: &'a Node,
    /// The position of the constant among the node's inputs.
    index: usize,
}

impl Use<'_> {
    /// Whether the operator declares this input to be a parameter, such as a weight or a gain.
    fn is_parameter(&self) -> bool {
        operators::find(self.node).is_some_and(|operator| operator.parameters.contains(&self.index))
    }

    /// Whether the operator declares this input to be a setting, such as the bounds of a Clip.
    fn is_setting(&self) -> bool {
        operators::find(self.node).is_some_and(|operator| operator.settings.contains(&self.index))
    }

    /// Whether this is the running mean or variance of a BatchNormalization.
    fn is_statistic(&self) -> bool {
        self.node.is("BatchNormalization") && self.index > 2
    }

    fn is_in_normalization(&self) -> bool {
        self.node.op_type.ends_with("Normalization")
    }

    fn is_in_convolution(&self) -> bool {
        layer::kind(self.node).is_some_and(LayerKind::is_convolution)
    }

    /// Whether this is the initial hidden state or cell state of a recurrent layer.
    fn is_initial_state(&self) -> bool {
        layer::kind(self.node) == Some(LayerKind::Recurrent) && matches!(self.index, 5 | 6)
    }

    /// Returns the first output of the node, by which sets of nodes name it.
    fn output(&self) -> &str {
        &self.node.outputs[0]
    }
}

/// A float initializer, and the places where it is computed with.
struct FloatConstant<'a> {
    name: &'a str,
    tensor: &'a Tensor,
    uses: Vec<Use<'a>>,
}

impl<'a> FloatConstant<'a> {
    /// Whether any use takes it as a parameter.
    fn is_parameter(&self) -> bool {
        self.uses.iter().any(Use::is_parameter)
    }

    /// Whether it is used, and only in ways for which `holds` is true.
    fn is_only_used(&self, holds: impl Fn(&Use<'a>) -> bool) -> bool {
        !self.uses.is_empty() && self.uses.iter().all(holds)
    }
}

/// Classifies the float constants of one graph.
pub struct ParameterClassifier<'r, 'a> {
    analysis: &'r GraphAnalysis<'a>,
    regions: Regions<'a>,
    /// The outputs of the nodes of the model's own loss.
    own_loss: HashSet<&'a str>,
    /// The values that a loss may have a gradient for.
    with_gradient: HashSet<&'a str>,
    /// The constants that were `Constant` nodes.
    hoisted: &'r HashSet<String>,
}

impl<'r, 'a> ParameterClassifier<'r, 'a> {
    /// Finds the parts of the graph that the rules ask about.
    pub fn new(
        analysis: &'r GraphAnalysis<'a>,
        with_gradient: HashSet<&'a str>,
        hoisted: &'r HashSet<String>,
        loss_on: &[String],
    ) -> Self {
        Self {
            analysis,
            regions: analysis.regions(),
            own_loss: analysis.own_loss(loss_on),
            with_gradient,
            hoisted,
        }
    }

    /// Lists the constants that have a usage, in the graph's order.
    pub fn classify_all(&self) -> Vec<(String, Usage)> {
        let initializers = self.analysis.use_def.graph.initializers.iter();
        let constants: Vec<FloatConstant> = initializers
            .filter(|(_, stored)| stored.tensor.dtype().is_float())
            .map(|(name, stored)| FloatConstant {
                name,
                tensor: &stored.tensor,
                uses: self.uses(name),
            })
            .collect();

        // Most exporters use Constant nodes for fixed tables only, but some keep all weights there.
        let parameters = || constants.iter().filter(|constant| constant.is_parameter());
        let hoisted_count = parameters()
            .filter(|constant| self.hoisted.contains(constant.name))
            .count();
        let keeps_weights_in_nodes = 2 * hoisted_count > parameters().count();

        let mut usages = Vec::new();
        for constant in &constants {
            let has_gradient = self.with_gradient.contains(constant.name)
                && !constant.uses.iter().all(Use::is_setting);
            if !has_gradient && !constant.uses.iter().any(Use::is_statistic) {
                continue;
            }
            let is_literal = self.hoisted.contains(constant.name) && !keeps_weights_in_nodes;
            let is_weight = has_gradient
                && self.is_weight(constant)
                && !(is_literal && self.is_fixed_literal(constant));
            usages.push((
                constant.name.to_owned(),
                if is_weight {
                    Usage::Weight
                } else {
                    Usage::Fixed
                },
            ));
        }
        usages
    }

    /// Finds where a constant's values are computed with. A lookup by the data counts as such a
    /// place, though it only moves them.
    fn uses(&self, name: &str) -> Vec<Use<'a>> {
        let is_lookup =
            |node: &Node| node.is("Gather") && self.analysis.facts.value(&node.inputs[1]).is_none();
        let readers = self
            .analysis
            .use_def
            .readers_past(name, |node| keeps_values(node) && !is_lookup(node));
        let uses = readers.into_iter().map(|(node, index)| Use { node, index });
        uses.filter(|used| !reads_only_shape(used.node)).collect()
    }

    /// Whether a constant with a gradient is a weight, as far as its uses and values tell.
    fn is_weight(&self, constant: &FloatConstant<'a>) -> bool {
        if self.lies_outside_learned_layers(constant) || self.belongs_to_own_loss(constant) {
            return false;
        }
        if constant.tensor.len() <= 1 {
            return !constant.tensor.shape().is_empty() && self.is_bias(constant);
        }
        let normalizes_input = constant.uses.iter().all(|used| self.normalizes_input(used));
        !self.follows_formula(constant) && !self.is_filler(constant) && !normalizes_input
    }

    /// Whether a constant stays fixed because the exporter wrote it as a literal, in a `Constant`
    /// node. Only a parameter or a bias does not.
    fn is_fixed_literal(&self, constant: &FloatConstant<'a>) -> bool {
        // A normalization with no gain or shift of its own is exported with literal ones and zeros
        // in their place.
        let is_stand_in = constant.tensor.len() > 1
            && constant.uses.iter().all(Use::is_in_normalization)
            && is_uniform(constant.tensor);
        is_stand_in || (!constant.is_parameter() && !self.is_bias(constant))
    }

    /// Whether the constant serves only fixed layers, a front end, or the decoding of results.
    fn lies_outside_learned_layers(&self, constant: &FloatConstant<'a>) -> bool {
        constant.is_only_used(|used| {
            if self.regions.fixed_layers.contains(used.output()) {
                return true;
            }
            !used.is_parameter()
                && !self.is_bias_at(used, constant.tensor)
                && self.regions.holds_table(used.node, constant.tensor)
        })
    }

    /// Whether training the constant would lower the model's own loss without improving the model.
    fn belongs_to_own_loss(&self, constant: &FloatConstant<'a>) -> bool {
        let shapes_loss = |used: &Use<'a>| {
            self.own_loss.contains(used.output())
                && !self.is_bias_at(used, constant.tensor)
                && !used.is_in_normalization()
        };
        constant
            .uses
            .iter()
            .any(|used| shapes_loss(used) && used.is_parameter())
            || constant.is_only_used(shapes_loss)
    }

    /// Whether the values are those of a known table: of positions, a mask, or a fixed filter.
    fn follows_formula(&self, constant: &FloatConstant<'a>) -> bool {
        let tensor = constant.tensor;
        let is_multiplied = constant
            .uses
            .iter()
            .any(|used| used.is_parameter() && !used.node.is("Gather"));
        self.is_rotary(constant)
            || (!is_multiplied && (is_mask(tensor) || is_sinusoidal(tensor)))
            || (!constant.is_parameter() && !self.is_bias(constant) && is_coordinate_grid(tensor))
            || (constant.uses.iter().all(Use::is_in_convolution) && is_shared_filter(tensor))
            || is_alibi(tensor)
    }

    /// Whether the constant is one value that fills a part of a mask, or the zeros that exporters
    /// store for a recurrent layer that was given no initial state.
    fn is_filler(&self, constant: &FloatConstant<'a>) -> bool {
        if !is_uniform(constant.tensor) {
            return false;
        }
        let readers = self
            .analysis
            .use_def
            .readers_past(constant.name, keeps_values);
        readers.iter().any(|(node, _)| node.is("Trilu"))
            || constant
                .uses
                .iter()
                .all(|used| self.is_open_side_of_mask(used))
            || (constant.uses.iter().all(Use::is_initial_state)
                && constant.tensor.to_f32()[0] == 0.0)
    }

    /// Whether any use takes the constant as a bias.
    fn is_bias(&self, constant: &FloatConstant<'a>) -> bool {
        constant
            .uses
            .iter()
            .any(|used| self.is_bias_at(used, constant.tensor))
    }

    /// Whether this use takes the tensor as an operator's bias, or adds one element of it to each
    /// output channel of a layer.
    fn is_bias_at(&self, used: &Use<'a>, tensor: &Tensor) -> bool {
        if used.node.is("Add") {
            let other = &used.node.inputs[1 - used.index];
            return self.channels_of_layer_before(other) == Some(tensor.len());
        }
        used.index == 2 && used.is_parameter()
    }

    /// Returns the number of output channels of the layer that a value comes straight from.
    fn channels_of_layer_before(&self, name: &'a str) -> Option<usize> {
        let layer =
            layer::of(self.analysis.origin_node(name)?).filter(|layer| layer.is_standard())?;
        let shape = &self.analysis.facts[&layer.node.outputs[0]].shape;
        shape.get(layer.output_channel_axis(shape.len())?)?.known()
    }

    /// Whether this use is that of the zeros in `Where(hidden, -inf, zeros)`.
    fn is_open_side_of_mask(&self, used: &Use<'a>) -> bool {
        if !used.node.is("Where") || used.index == 0 {
            return false;
        }
        let other_side = self.analysis.origin(&used.node.inputs[3 - used.index]);
        self.analysis
            .facts
            .value(other_side)
            .is_some_and(|other| other.to_f32().iter().all(|&value| hides(value)))
    }

    /// Whether this use is that of a mean or deviation that the model applies to its raw input.
    fn normalizes_input(&self, used: &Use<'a>) -> bool {
        if !used.node.is_any(&["Sub", "Div"]) || used.index != 1 {
            return false;
        }
        let use_def = &self.analysis.use_def;
        let is_no_layer =
            |node: &Node| keeps_values(node) || operators::role(node) == Role::Elementwise;
        let (origin, _) = use_def.trace_back(&used.node.inputs[0], is_no_layer);
        use_def.graph.inputs.iter().any(|info| info.name == origin)
    }

    /// Whether the constant belongs to a rotary embedding: frequencies on their way to Sin and Cos,
    /// or a table of sines or cosines whose first position has angle 0.
    fn is_rotary(&self, constant: &FloatConstant) -> bool {
        let values = constant.tensor.to_f32();
        let shape = constant.tensor.shape();
        let (first_row, later_rows) = values.split_at(shape[shape.len() - 1]);
        let starts_flat = [0.0, 1.0]
            .iter()
            .any(|&flat| first_row.iter().all(|value| (value - flat).abs() < 0.01));
        let reaches_one = || {
            later_rows
                .iter()
                .any(|value| value.abs() > 0.8 && value.abs() < 0.999)
        };
        if starts_flat && reaches_one() && values.iter().all(|value| value.abs() <= 1.01) {
            let readers = self.analysis.use_def.readers_past(constant.name, |node| {
                keeps_values(node) || node.is("Concat")
            });
            return readers
                .iter()
                .all(|(node, _)| node.is_any(&["Mul", "Concat", "Shape"]));
        }
        let last = values[values.len() - 1];
        let is_descending = values.is_sorted_by(|a, b| a >= b) && values[0] > last;
        is_descending && last >= 0.0 && self.only_feeds_angles(constant.name)
    }

    /// Whether every path from a value ends in a Sin or a Cos, with only products on the way.
    fn only_feeds_angles(&self, name: &str) -> bool {
        let use_def = &self.analysis.use_def;
        let mut pending = vec![name];
        let mut seen = HashSet::new();
        while let Some(name) = pending.pop() {
            for (node, _) in use_def.readers(name) {
                if node.is_any(&["Sin", "Cos", "Shape"]) {
                    continue;
                }
                if !keeps_values(node)
                    && !node.is_any(&["Mul", "Div", "MatMul", "Einsum", "Concat"])
                {
                    return false;
                }
                for output in &node.outputs {
                    if seen.insert(output.as_str()) {
                        pending.push(output);
                    }
                }
            }
        }
        !use_def
            .graph
            .output_names()
            .iter()
            .any(|output| seen.contains(output))
    }
}
