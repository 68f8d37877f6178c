//! Layers: the operators that multiply their data by a weight.
//!
//! An operator declares that it is a layer with [`Operator::layer`](super::Operator::layer), beside
//! its shape rule. Passes ask [`of`] or [`kind`], and keep no lists of their own. Both need only
//! the node, and answer `None` for an unknown operator.

use crate::graph::Node;

/// What a layer computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LayerKind {
    /// A convolution: Conv.
    Convolution,
    /// A transposed convolution: ConvTranspose.
    TransposedConvolution,
    /// A convolution whose taps move with the data: DeformConv.
    DeformableConvolution,
    /// A product of two matrices, or of stacks of them: Gemm, MatMul and ONNX Runtime's
    /// FusedMatMul.
    MatrixProduct,
    /// A product whose equation decides what each axis is: Einsum.
    Einsum,
    /// A recurrent layer: LSTM, GRU and RNN.
    Recurrent,
    /// Attention that projects its own input: ONNX Runtime's Attention. The other attention
    /// operators take ready queries, keys and values, so they are not layers.
    Attention,
}

impl LayerKind {
    /// Whether this is a convolution, plain or transposed.
    pub fn is_convolution(self) -> bool {
        matches!(self, Self::Convolution | Self::TransposedConvolution)
    }
}

/// An operator's declaration that it is a layer. Its kind decides the axes: see [`Layer`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LayerSpec {
    /// What the layer computes.
    pub kind: LayerKind,
    /// The position of the input that holds the data.
    pub data: usize,
    /// The position of the input that holds the weight. Nothing makes that input a constant: a
    /// matrix product may multiply two activations, or have its constant on the left.
    pub weight: usize,
    /// The position of the input that holds the bias, if the operator can take one.
    pub bias: Option<usize>,
}

impl LayerSpec {
    /// Declares a layer that multiplies its first input by its second, and takes no bias.
    pub const fn new(kind: LayerKind) -> Self {
        Self {
            kind,
            data: 0,
            weight: 1,
            bias: None,
        }
    }

    /// Declares that the input at this position is the bias.
    #[must_use]
    pub const fn with_bias(self, position: usize) -> Self {
        Self {
            bias: Some(position),
            ..self
        }
    }
}

/// A node that is a layer, with its operator's declaration.
#[derive(Clone, Copy, Debug)]
pub struct Layer<'a> {
    /// The node itself.
    pub node: &'a Node,
    /// The layer's kind, and the positions of its inputs.
    pub spec: LayerSpec,
}

/// Returns the node as a layer, or `None` if its operator is unknown or is not a layer.
pub fn of(node: &Node) -> Option<Layer<'_>> {
    let spec = super::find(node)?.layer?;
    Some(Layer { node, spec })
}

/// Returns what the node computes, if it is a layer.
pub fn kind(node: &Node) -> Option<LayerKind> {
    of(node).map(|layer| layer.kind())
}

impl<'a> Layer<'a> {
    /// What the layer computes.
    pub fn kind(&self) -> LayerKind {
        self.spec.kind
    }

    /// Whether the operator is one of ONNX's own, and not an extension such as FusedMatMul.
    pub fn is_standard(&self) -> bool {
        self.node.domain.is_empty()
    }

    /// The name of the data, unless the node is malformed and lacks it.
    pub fn data(&self) -> Option<&'a str> {
        self.node.input(self.spec.data)
    }

    /// The name of the weight, unless the node lacks it.
    pub fn weight(&self) -> Option<&'a str> {
        self.node.input(self.spec.weight)
    }

    /// The name of the bias, if the node has one.
    pub fn bias(&self) -> Option<&'a str> {
        self.node.input(self.spec.bias?)
    }

    /// The axis of a weight of this rank that has one entry for each output channel.
    ///
    /// A grouped ConvTranspose has none, since its channels are spread over two axes. Nor has a
    /// product whose weight is not a matrix, an Einsum, or a recurrent layer.
    pub fn weight_channel_axis(&self, weight_rank: usize) -> Option<usize> {
        match self.kind() {
            LayerKind::Convolution | LayerKind::DeformableConvolution => Some(0),
            LayerKind::TransposedConvolution if self.node.int("group").unwrap_or(1) == 1 => Some(1),
            LayerKind::MatrixProduct | LayerKind::Attention if weight_rank == 2 => {
                Some(if self.node.flag("transB") { 0 } else { 1 })
            }
            _ => None,
        }
    }

    /// The axis of a weight matrix that the product sums over, along which quantization blocks lie.
    /// A convolution has none, since it sums over several axes.
    pub fn weight_depth_axis(&self, weight_rank: usize) -> Option<usize> {
        if self.kind().is_convolution() || self.kind() == LayerKind::DeformableConvolution {
            return None;
        }
        self.weight_channel_axis(weight_rank)
            .map(|channel_axis| 1 - channel_axis)
    }

    /// The axis of an output of this rank that holds the weight's output channels.
    ///
    /// Only convolutions and matrix products have one: the other layers mix or rearrange their
    /// channels after the product.
    pub fn output_channel_axis(&self, output_rank: usize) -> Option<usize> {
        match self.kind() {
            LayerKind::Convolution
            | LayerKind::TransposedConvolution
            | LayerKind::DeformableConvolution => Some(1),
            LayerKind::MatrixProduct => output_rank.checked_sub(1),
            LayerKind::Einsum | LayerKind::Recurrent | LayerKind::Attention => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::operators::all;

    fn node(kind: &str) -> Node {
        Node::new(kind, &["x", "w", "third", "fourth"], &["y"])
    }

    #[test]
    fn exactly_these_operators_are_layers() {
        let mut layers: Vec<_> = all()
            .filter_map(|op| Some((op.kind, kind(&node(op.kind))?)))
            .collect();
        layers.sort_by_key(|&(name, _)| name);
        let expected = [
            ("Conv", LayerKind::Convolution),
            ("ConvTranspose", LayerKind::TransposedConvolution),
            ("DeformConv", LayerKind::DeformableConvolution),
            ("Einsum", LayerKind::Einsum),
            ("GRU", LayerKind::Recurrent),
            ("Gemm", LayerKind::MatrixProduct),
            ("LSTM", LayerKind::Recurrent),
            ("MatMul", LayerKind::MatrixProduct),
            ("RNN", LayerKind::Recurrent),
            ("com.microsoft.Attention", LayerKind::Attention),
            ("com.microsoft.FusedMatMul", LayerKind::MatrixProduct),
            ("com.microsoft.TransposeMatMul", LayerKind::MatrixProduct),
        ];
        assert_eq!(layers, expected);
    }

    #[test]
    fn an_unknown_operator_is_not_a_layer() {
        assert_eq!(kind(&node("Unheard")), None);
        assert_eq!(kind(&node("com.example.Conv")), None);
    }

    #[test]
    fn a_layer_names_its_inputs() {
        let biases = [
            ("Conv", Some("third")),
            ("Gemm", Some("third")),
            ("LSTM", Some("fourth")),
            ("MatMul", None),
        ];
        for (operator, bias) in biases {
            let node = node(operator);
            let layer = of(&node).unwrap();
            assert_eq!(
                (layer.data(), layer.weight(), layer.bias()),
                (Some("x"), Some("w"), bias),
                "{operator}"
            );
        }
        assert_eq!(
            of(&Node::new("Conv", &["x", "w", ""], &["y"]))
                .unwrap()
                .bias(),
            None
        );
    }

    #[test]
    fn the_axes_follow_the_attributes_and_the_rank() {
        // The weight's channel axis, its depth axis, and the output's channel axis.
        let axes = |node: Node, rank: usize| {
            let layer = of(&node).unwrap();
            [
                layer.weight_channel_axis(rank),
                layer.weight_depth_axis(rank),
                layer.output_channel_axis(rank),
            ]
        };
        assert_eq!(axes(node("Conv"), 4), [Some(0), None, Some(1)]);
        assert_eq!(axes(node("ConvTranspose"), 4), [Some(1), None, Some(1)]);
        assert_eq!(
            axes(node("ConvTranspose").with("group", 2), 4),
            [None, None, Some(1)]
        );
        assert_eq!(axes(node("Gemm"), 2), [Some(1), Some(0), Some(1)]);
        assert_eq!(
            axes(node("Gemm").with("transB", true), 2),
            [Some(0), Some(1), Some(1)]
        );
        assert_eq!(axes(node("MatMul"), 3), [None, None, Some(2)]);
        assert_eq!(
            axes(node("com.microsoft.Attention"), 2),
            [Some(1), Some(0), None]
        );
        assert_eq!(axes(node("LSTM"), 3), [None, None, None]);
    }
}
