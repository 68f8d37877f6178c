//! Estimates how widely each channel of an output varies, from the last layer's weights.

use qat_graph::Dim::Known;
use qat_graph::Node;
use qat_graph::operators::layer::{self, LayerKind};

use super::{GraphAnalysis, flow, keeps_values};

/// The operators that leave the spread about as it was.
const KEEPS_SPREAD: [&str; 8] = [
    "Add",
    "Sub",
    "Relu",
    "LeakyRelu",
    "Clip",
    "Softplus",
    "GlobalAveragePool",
    "ReduceMean",
];
/// How many nodes are searched back for a layer.
const MAX_DEPTH: usize = 32;
/// The spread that is assumed after a Tanh or a Sigmoid.
const BOUNDED_SPREAD: f32 = 0.25;

/// How widely the channels of a value vary.
struct Spread {
    /// What each channel would vary by, if the layer's inputs were independent and varied by 1.
    channels: Vec<f32>,
    /// Whether each sample or token has one vector, and not a map of them.
    is_dense: bool,
}

impl<'a> GraphAnalysis<'a> {
    /// Returns what each channel along this axis varies by, if the value is a dense layer's output.
    pub fn dense_spread(&self, name: &'a str, axis: Option<usize>) -> Option<Vec<f32>> {
        let Spread { channels, is_dense } = self.spread(name, MAX_DEPTH)?;
        let fits = is_dense && self.width(name, axis) == Some(channels.len());
        (fits && channels.iter().all(|spread| spread.is_finite())).then_some(channels)
    }

    /// Returns the size of a value's axis of channels, which is 1 if it has none.
    pub(super) fn width(&self, name: &str, axis: Option<usize>) -> Option<usize> {
        axis.map_or(Some(1), |axis| self.shape(name)[axis].known())
    }

    /// Returns the spread of a value that lies at most `depth` nodes after a layer's input.
    fn spread(&self, name: &'a str, depth: usize) -> Option<Spread> {
        let depth = depth.checked_sub(1)?;
        let node = self.use_def.producer(name)?;
        if let Some(weight) = flow::weight_of(node, &self.from_data) {
            return self.layer_spread(node, weight);
        }
        if node.is("Concat") {
            let mut joined = Spread {
                channels: Vec::new(),
                is_dense: true,
            };
            for input in self.data_inputs(node) {
                let part = self.spread(input, depth)?;
                joined.channels.extend(part.channels);
                joined.is_dense &= part.is_dense;
            }
            return Some(joined);
        }

        let input = self.only_data_input(node)?;
        let mut spread = self.spread(input, depth)?;
        if node.is_any(&["Mul", "Div"]) {
            let (factors, _) = self.stored(node.inputs.iter().find(|name| *name != input)?)?;
            if factors.len() != 1 && factors.len() != spread.channels.len() {
                return None;
            }
            let power = if node.is("Div") { -1 } else { 1 };
            for (channel, factor) in spread
                .channels
                .iter_mut()
                .zip(factors.to_f32().iter().cycle())
            {
                *channel *= factor.abs().powi(power);
            }
        } else if node.is_any(&["Tanh", "Sigmoid"]) {
            spread.channels.fill(BOUNDED_SPREAD);
        } else if !keeps_values(node) && !node.is_any(&KEEPS_SPREAD) {
            return None;
        }
        spread.is_dense |= node.is_any(&["GlobalAveragePool", "ReduceMean"]);
        Some(spread)
    }

    /// Returns the spread of a layer's output: the norm of each output channel's weights.
    fn layer_spread(&self, node: &'a Node, weight: &'a str) -> Option<Spread> {
        let layer = layer::of(node).filter(|layer| layer.is_standard())?;
        let (tensor, moves) = self
            .stored(weight)
            .filter(|(tensor, _)| !tensor.is_empty())?;
        let is_transposed = moves.iter().filter(|node| node.is("Transpose")).count() % 2 == 1;
        let channels_are_rows = match layer.kind() {
            LayerKind::Convolution => true,
            LayerKind::MatrixProduct if layer.weight() == Some(weight) => {
                node.flag("transB") != is_transposed
            }
            _ => return None,
        };

        let rows = *tensor.shape().first()?;
        let columns = tensor.len() / rows;
        let mut squares = vec![0.0; if channels_are_rows { rows } else { columns }];
        for (row, values) in tensor.to_f32().chunks(columns).enumerate() {
            for (column, value) in values.iter().enumerate() {
                squares[if channels_are_rows { row } else { column }] += value * value;
            }
        }
        let has_one_place = self.facts[&node.outputs[0]]
            .shape
            .iter()
            .skip(2)
            .all(|size| *size == Known(1));
        Some(Spread {
            channels: squares.into_iter().map(f32::sqrt).collect(),
            is_dense: layer.kind() == LayerKind::MatrixProduct || has_one_place,
        })
    }
}
