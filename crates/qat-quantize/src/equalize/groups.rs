//! Finds the activations whose channels can be rescaled, and the constants that must follow.

use std::collections::HashSet;

use indexmap::IndexMap;
use qat_graph::Dim::Known;
use qat_graph::{DType, Node};
use qat_targets::PlacementStyle;
use qat_targets::layers::is_layer;

use crate::float_graph::FloatGraph;
use crate::linear::LinearLayer;
use crate::placement::{NodeInput, Placement};

/// The operators whose output is multiplied by any positive number that their input is.
const HOMOGENEOUS: [&str; 3] = ["Relu", "LeakyRelu", "Identity"];
/// The operators that treat each channel of an image by itself, and are homogeneous too.
const POOLS: [&str; 4] = [
    "MaxPool",
    "AveragePool",
    "GlobalAveragePool",
    "GlobalMaxPool",
];

/// Activations whose channels are divided by the same factors.
pub struct Group<'a> {
    pub channels: usize,
    /// The activations, each with the axis of its channels.
    pub values: IndexMap<&'a str, usize>,
    /// The layers that read them, whose weights are multiplied by the factors. Without any, a Mul
    /// after the quantizer does that, and the group has one value.
    pub readers: Vec<LinearLayer<'a>>,
    /// The constants that make them, which are divided. Without any, a Mul before the readers does
    /// that, and the group has one value.
    pub sources: Vec<ChannelConstant<'a>>,
    /// How the channels of the group's one value can be shifted, if they can.
    pub shift: Option<Shift<'a>>,
}

/// A constant with elements for each channel.
#[derive(Clone, Copy)]
pub struct ChannelConstant<'a> {
    pub name: &'a str,
    /// The distance from one channel to the next.
    pub stride: usize,
}

/// The biases that take an offset out of a value, beside those of the layers that read it.
pub struct Shift<'a> {
    /// The bias that the value was made with, which loses the offset.
    pub lowered: &'a str,
    /// The biases of what is added to the value on a skip connection, which gain it.
    pub raised: Vec<&'a str>,
}

/// Finds groups in one placed graph.
pub struct GroupFinder<'a, 'r> {
    pub float: &'r FloatGraph<'a>,
    pub placement: &'r Placement<'a>,
    pub style: PlacementStyle,
    /// The outputs of the tied layers that may be readers, as their table can take the factors.
    pub tied: &'r [&'a str],
}

impl<'a> GroupFinder<'a, '_> {
    /// Returns a group for the input of each quantized layer that has one, and then for the
    /// quantized outputs that are left. No two share a value.
    pub fn groups(&self) -> Vec<Group<'a>> {
        let mut seen = HashSet::new();
        let mut groups = Vec::new();
        for input in self.placement.weights.keys() {
            let node = self.float.use_def.producer(input.node);
            let Some(layer) = node.and_then(|node| self.reader(node)) else {
                continue;
            };
            let value = layer.node.inputs[0].as_str();
            let Some(shape) = self.float.shape(value).filter(|_| seen.insert(value)) else {
                continue;
            };
            let axis = layer.channel_axis(shape.len());
            let start = || Group {
                channels: layer.input_channels(),
                values: IndexMap::from([(value, axis)]),
                readers: Vec::new(),
                sources: Vec::new(),
                shift: None,
            };
            if let Some(mut group) = self.folded(start()).or_else(|| self.with_mul(start())) {
                group.shift = self.shift(&group);
                seen.extend(group.values.keys());
                groups.push(group);
            }
        }
        let others = self
            .placement
            .activations
            .keys()
            .filter(|value| !seen.contains(*value));
        groups.extend(others.filter_map(|value| self.of_output(value)));
        groups
    }

    /// Returns a group for a convolution's quantized output, which a Mul brings back to its units.
    /// That suits one that goes on to a function such as HardSwish.
    fn of_output(&self, value: &'a str) -> Option<Group<'a>> {
        let layer = self.own_layer(self.float.use_def.producer(value)?)?;
        // The output gets another name, by which the user's options would not find it.
        let may_change = self.style == PlacementStyle::BetweenLayers
            && layer.is_convolution()
            && self.placement.activations[value].replaces_float
            && !self.placement.chosen_by_user.contains(value)
            && !self.float.is_read_by_layer(value);
        if !may_change {
            return None;
        }
        Some(Group {
            channels: layer.layout.channels,
            values: IndexMap::from([(value, 1)]),
            readers: Vec::new(),
            sources: self.sources_of(layer.node, value, 1)?,
            shift: None,
        })
    }

    /// Returns a node as a layer whose weight, or the table that it is tied to, may be changed.
    fn reader(&self, node: &'a Node) -> Option<LinearLayer<'a>> {
        let is_tied = node.output(0).is_some_and(|id| self.tied.contains(&id));
        self.own_layer(node)
            .or_else(|| LinearLayer::of(self.float, node).filter(|_| is_tied))
    }

    /// Returns a node as a layer whose weight may be changed.
    fn own_layer(&self, node: &'a Node) -> Option<LinearLayer<'a>> {
        let layer = LinearLayer::of(self.float, node)?;
        self.float.own_constant(layer.weight_name())?;
        (self.float.float_type(layer.output())? == DType::Float32).then_some(layer)
    }

    /// Adds a layer to a group's readers, if it takes its channels along this axis of its input.
    fn add_reader(&self, group: &mut Group<'a>, node: &'a Node, axis: usize) -> Option<()> {
        let layer = self.reader(node)?;
        let rank = self.float.shape(&node.inputs[0])?.len();
        let fits = layer.channel_axis(rank) == axis && layer.input_channels() == group.channels;
        fits.then(|| group.readers.push(layer))
    }

    /// Grows a group until only constants make its values and only layers read them. Rescaling it
    /// then costs nothing when the model runs.
    fn folded(&self, mut group: Group<'a>) -> Option<Group<'a>> {
        let mut next = 0;
        while let Some((&value, &axis)) = group.values.get_index(next) {
            next += 1;
            if !self.is_inner(value)
                || *self.float.shape(value)?.get(axis)? != Known(group.channels)
            {
                return None;
            }
            let producer = self.float.use_def.producer(value)?;
            if let Some(sources) = self.sources_of(producer, value, axis) {
                group.sources.extend(sources);
            } else {
                group.values.extend(self.passed_on(producer, axis)?);
                let bias = self.float.channel_constant(producer, value, axis);
                group.sources.extend(bias.map(vector));
            }
            for &(node, index) in self.float.use_def.readers(value) {
                if is_layer(node) && index == 0 {
                    self.add_reader(&mut group, node, axis)?;
                } else if !node.is("Shape") {
                    group.values.extend(self.passed_on(node, axis)?);
                }
            }
        }
        Some(group)
    }

    /// Whether only nodes of the graph read a value, so that it may change.
    fn is_inner(&self, value: &str) -> bool {
        self.float.read_counts.get(value) == Some(&self.float.use_def.readers(value).len())
    }

    /// Returns the inputs and the output of a node that passes a factor of each channel on.
    fn passed_on(&self, node: &'a Node, axis: usize) -> Option<Vec<(&'a str, usize)>> {
        let [output] = node.outputs.as_slice() else {
            return None;
        };
        let input = node.input(0)?;
        let rank = self.float.shape(output)?.len();
        let mut values = vec![output.as_str()];
        if node.is("Add") {
            let bias = self.float.channel_constant(node, output, axis);
            let terms = node.inputs.iter().map(String::as_str);
            for term in terms.filter(|&term| Some(term) != bias) {
                if !self.float.is_activation(term) || self.float.shape(term)?.len() != rank {
                    return None;
                }
                values.push(term);
            }
        } else if node.is_any(&HOMOGENEOUS) || (axis == 1 && node.is_any(&POOLS)) {
            values.push(input);
        } else if axis == 1 && node.is("Flatten") && node.int("axis").unwrap_or(1) == 1 {
            // The group's check of the channels refuses any image but one of a single pixel.
            values.push(input);
        } else {
            return None;
        }
        Some(values.into_iter().map(|value| (value, axis)).collect())
    }

    /// Returns the constants by which a node makes each channel of a value, if all may be changed
    /// at no cost in precision.
    fn sources_of(
        &self,
        node: &'a Node,
        value: &str,
        axis: usize,
    ) -> Option<Vec<ChannelConstant<'a>>> {
        let has_one_scale = |index: usize| {
            let grid = self.placement.weights.get(&NodeInput::of(node, index));
            grid.is_some_and(|grid| grid.spec.axis.is_none())
        };
        if node.output(0) != Some(value) || (0..node.inputs.len()).any(has_one_scale) {
            return None;
        }
        let rank = self.float.shape(value)?.len();
        if node.is("Mul") {
            return Some(vec![vector(
                self.float.channel_constant(node, value, axis)?,
            )]);
        }
        if !is_layer(node) {
            return Some(
                self.normalization(node, axis)?
                    .into_iter()
                    .map(vector)
                    .collect(),
            );
        }
        let layer = self.own_layer(node)?;
        if !layer.has_output_channels() || layer.channel_axis(rank) != axis {
            return None;
        }
        let mut sources = vec![ChannelConstant {
            name: layer.weight_name(),
            stride: layer.layout.position(1, 0),
        }];
        if node.input(2).is_some() {
            sources.push(vector(layer.bias?));
        }
        Some(sources)
    }

    /// Returns the gain of a normalization along this axis, and then its bias if it has one.
    fn normalization(&self, node: &'a Node, axis: usize) -> Option<Vec<&'a str>> {
        let shape = self.float.shape(node.output(0)?)?;
        let last = shape.len() - 1;
        let (positions, own_axis): (&[usize], usize) = match node.op_type.as_str() {
            "BatchNormalization" | "InstanceNormalization" => (&[1, 2], 1),
            "LayerNormalization" => (&[1, 2], last),
            "RMSNormalization" | "SimplifiedLayerNormalization" => (&[1], last),
            "SkipLayerNormalization" => (&[2, 3], last),
            "SkipSimplifiedLayerNormalization" => (&[2], last),
            _ => return None,
        };
        let names: Vec<&str> = positions.iter().filter_map(|&at| node.input(at)).collect();
        let is_own_vector = |name: &&str| {
            let constant = self.float.own_constant(name);
            constant.is_some_and(|constant| {
                shape[axis]
                    .known()
                    .is_some_and(|size| constant.shape() == [size])
            })
        };
        (axis == own_axis && names.iter().all(is_own_vector)).then_some(names)
    }

    /// Completes a group whose one value gets a Mul on its way to the quantized layers.
    fn with_mul(&self, mut group: Group<'a>) -> Option<Group<'a>> {
        let (&value, &axis) = group.values.first()?;
        let quantizer = self.placement.activations.get(value);
        // The Mul must read a float, and stay float itself.
        let has_float = quantizer.is_none_or(|quantizer| !quantizer.replaces_float);
        if !has_float || self.style == PlacementStyle::AroundAll {
            return None;
        }
        for &(node, index) in self.float.use_def.readers(value) {
            let has_weight = self.placement.weights.contains_key(&NodeInput::of(node, 1));
            if index == 0 && has_weight {
                self.add_reader(&mut group, node, axis)?;
            } else if self.placement.reads_quantized(node, index) {
                return None;
            }
        }
        Some(group)
    }

    /// Finds the biases that can take an offset out of a group's one value.
    fn shift(&self, group: &Group<'a>) -> Option<Shift<'a>> {
        let (&value, &axis) = group.values.first()?;
        // A convolution's padding would have to be shifted too.
        let takes_offset = |layer: &LinearLayer| {
            layer.bias.is_some()
                && layer.taps == 1
                && layer
                    .node
                    .ints("pads")
                    .unwrap_or_default()
                    .iter()
                    .all(|&pad| pad == 0)
        };
        let reads_value = |layer: &LinearLayer| layer.node.inputs[0] == value;
        if !self.is_inner(value)
            || !group
                .readers
                .iter()
                .all(|layer| takes_offset(layer) && reads_value(layer))
        {
            return None;
        }
        let mut raised = Vec::new();
        for &(node, index) in self.float.use_def.readers(value) {
            let is_reader = group
                .readers
                .iter()
                .any(|layer| std::ptr::eq(layer.node, node));
            if (is_reader && index == 0) || node.is("Shape") {
                continue;
            }
            if !node.is("Add") || !group.sources.is_empty() {
                return None;
            }
            let other = node.input(1 - index)?;
            self.float.only_reader(other)?;
            if self.float.shape(other)?.len() != self.float.shape(value)?.len() {
                return None;
            }
            raised.push(self.bias_of(other, axis, group.channels)?);
        }
        Some(Shift {
            lowered: self.bias_of(value, axis, group.channels)?,
            raised,
        })
    }

    /// Returns the constant that was added last to each of a value's channels.
    fn bias_of(&self, value: &'a str, axis: usize, channels: usize) -> Option<&'a str> {
        let node = self.float.use_def.producer(value)?;
        let bias = if node.is("Add") {
            self.float.channel_constant(node, value, axis)?
        } else if node.is("Mul") {
            return None;
        } else {
            self.sources_of(node, value, axis)?.get(1)?.name
        };
        (self.float.constant(bias)?.len() == channels).then_some(bias)
    }
}

fn vector(name: &str) -> ChannelConstant<'_> {
    ChannelConstant { name, stride: 1 }
}
