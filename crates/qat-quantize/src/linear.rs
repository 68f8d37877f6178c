//! A layer seen as a matrix with a row for each output channel, which is how equalizing and
//! compensated rounding work on it.

use qat_graph::operators::layer::{self, LayerKind};
use qat_graph::{Node, Tensor};
use qat_targets::layers::is_unscaled;

use crate::float_graph::FloatGraph;

/// A convolution or matrix product of an activation with a weight that no other node reads.
#[derive(Clone, Copy)]
pub struct LinearLayer<'a> {
    pub node: &'a Node,
    pub weight: &'a Tensor,
    pub layout: MatrixLayout,
    /// How many taps a convolution has for each input channel. A matrix product has one.
    pub taps: usize,
    /// The constant that is added to each output channel, by the node itself or by the only node
    /// that reads its output. It is only named if nothing else reads it.
    pub bias: Option<&'a str>,
}

/// How a weight's elements form a matrix.
#[derive(Clone, Copy, Debug)]
pub struct MatrixLayout {
    /// The number of rows.
    pub channels: usize,
    /// The number of columns, which a product sums over.
    pub depth: usize,
    /// The number of equal runs of rows, each of which reads inputs of its own.
    pub groups: usize,
    /// Whether the weight is stored column by column.
    pub is_transposed: bool,
}

impl MatrixLayout {
    /// Returns the position of an element in the stored weight.
    pub fn position(&self, channel: usize, column: usize) -> usize {
        if self.is_transposed {
            column * self.channels + channel
        } else {
            channel * self.depth + column
        }
    }

    /// Returns where the inputs of this row begin, among the columns of all groups side by side.
    pub fn first_input(&self, channel: usize) -> usize {
        channel / (self.channels / self.groups) * self.depth
    }

    /// Calls `visit` with the row and the column of each element, in the order of storage.
    pub fn for_each(&self, mut visit: impl FnMut(usize, usize)) {
        if self.is_transposed {
            for column in 0..self.depth {
                (0..self.channels).for_each(|channel| visit(channel, column));
            }
        } else {
            for channel in 0..self.channels {
                (0..self.depth).for_each(|column| visit(channel, column));
            }
        }
    }
}

impl<'a> LinearLayer<'a> {
    /// Returns the node as such a layer, if it is one.
    pub fn of(float: &FloatGraph<'a>, node: &'a Node) -> Option<Self> {
        let layer = layer::of(node)?;
        let weight = float.weight(node, 1)?;
        let moves_axes = ["transA", "transBatchA", "transBatchB"]
            .iter()
            .any(|flag| node.flag(flag));
        let is_plain = !matches!(
            layer.kind(),
            LayerKind::TransposedConvolution | LayerKind::DeformableConvolution
        ) && is_unscaled(node)
            && !moves_axes
            && float.is_activation(layer.data()?)
            && float.is_activation(node.output(0)?)
            && float.use_def.readers(layer.weight()?).len() == 1;
        let channel_axis = layer.weight_channel_axis(weight.shape().len())?;
        let channels = weight.shape()[channel_axis];
        let groups = usize::try_from(node.int("group").unwrap_or(1)).ok()?;
        if !is_plain || groups == 0 || channels % groups != 0 {
            return None;
        }

        let bias = match layer.bias() {
            Some(name) => {
                let is_vector = |bias: &Tensor| {
                    bias.len() == channels && bias.shape().last() == Some(&channels)
                };
                float
                    .own_constant(name)
                    .filter(|bias| is_vector(bias))
                    .map(|_| name)
            }
            None => Self::bias_after(float, node),
        };
        Some(Self {
            node,
            weight,
            layout: MatrixLayout {
                channels,
                depth: weight.len() / channels,
                groups,
                is_transposed: channel_axis == 1,
            },
            taps: weight.shape()[2..].iter().product(),
            bias,
        })
    }

    /// Returns the constant that an Add, as the only reader of a layer's output, adds to each of
    /// its channels.
    fn bias_after(float: &FloatGraph<'a>, node: &'a Node) -> Option<&'a str> {
        let output = node.output(0)?;
        let add = float.only_reader(output).filter(|next| next.is("Add"))?;
        let axis = layer::of(node)?.output_channel_axis(float.shape(output)?.len())?;
        float.channel_constant(add, output, axis)
    }

    /// Returns the name of its weight.
    pub fn weight_name(&self) -> &'a str {
        &self.node.inputs[1]
    }

    /// Returns the name of its output, which also identifies it.
    pub fn output(&self) -> &'a str {
        &self.node.outputs[0]
    }

    pub fn is_convolution(&self) -> bool {
        layer::kind(self.node) == Some(LayerKind::Convolution)
    }

    /// Whether each channel of its output comes from one row of its weight. An Attention node mixes
    /// them after the product.
    pub fn has_output_channels(&self) -> bool {
        layer::kind(self.node) != Some(LayerKind::Attention)
    }

    /// Returns the axis of the channels in an input or output of this rank.
    pub fn channel_axis(&self, rank: usize) -> usize {
        if self.is_convolution() { 1 } else { rank - 1 }
    }

    /// Returns one value for each channel of its input or output, shaped to broadcast along them.
    pub fn per_channel(&self, values: Vec<f32>) -> Tensor {
        let mut shape = vec![1; self.weight.shape().len() - 1];
        shape[0] = values.len();
        Tensor::from_f32(&shape, values)
    }

    /// Returns the number of channels in its input.
    pub fn input_channels(&self) -> usize {
        self.layout.groups * self.layout.depth / self.taps
    }

    /// Returns the input channel that an element of the matrix multiplies.
    pub fn input_channel(&self, channel: usize, column: usize) -> usize {
        (self.layout.first_input(channel) + column) / self.taps
    }
}
