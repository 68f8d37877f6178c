//! Float models and data for the tests of quantization, and helpers that inspect the results.

use qat::{Batch, QuantizeOptions, Quantized};
use qat_graph::{DType, Model, Node, Tensor, UseDef};

use crate::support::{batch, bytes, device, model, node, noise};

/// The shape of one sample of [`cnn`]: channels, height and width.
pub const IMAGE: [usize; 3] = [2, 6, 6];

/// Returns [`noise`] times `factor`.
pub fn scaled(shape: &[usize], factor: f32) -> Tensor {
    Tensor::from_f32(
        shape,
        noise(shape)
            .to_f32()
            .iter()
            .map(|value| value * factor)
            .collect(),
    )
}

/// Builds a CNN: a stem with BatchNormalization and ReLU6, a residual block, pooling, and a head of
/// three classes.
pub fn cnn() -> Model {
    let vector = |values: [f32; 4]| Tensor::from_f32(&[4], values.to_vec());
    let constants = [
        ("stem.weight", scaled(&[4, 2, 3, 3], 0.5)),
        ("gain", vector([1.0, 8.0, 0.5, 2.0])),
        ("shift", vector([0.1, -0.2, 0.3, 0.0])),
        ("mean", vector([0.2, 0.0, -0.1, 0.3])),
        ("variance", vector([1.0, 0.5, 2.0, 1.5])),
        ("zero", Tensor::scalar(0.0_f32)),
        ("six", Tensor::scalar(6.0_f32)),
        ("block.weight", scaled(&[4, 4, 1, 1], 0.4)),
        ("block.bias", noise(&[4])),
        ("head.weight", scaled(&[3, 16], 0.3)),
        ("head.bias", noise(&[3])),
    ];
    let nodes = [
        node("stem = Conv x stem.weight"),
        node("normal = BatchNormalization stem gain shift mean variance"),
        node("clipped = Clip normal zero six"),
        node("block = Conv clipped block.weight block.bias"),
        node("sum = Add block clipped"),
        node("active = Relu sum"),
        node("pooled = MaxPool active")
            .with("kernel_shape", vec![2_i64, 2])
            .with("strides", vec![2_i64, 2]),
        node("flat = Flatten pooled"),
        node("y = Gemm flat head.weight head.bias").with("transB", 1),
    ];
    model(&IMAGE, &constants, nodes)
}

/// Returns `count` unlabelled samples of this shape, for the input `x`.
pub fn samples(count: usize, shape: &[usize]) -> Batch {
    batch(&[("x", noise(&[&[count], shape].concat()))])
}

/// Quantizes a model with the default options, after `change` has edited them.
pub fn try_quantize(
    float: &Model,
    data: &Batch,
    change: impl FnOnce(&mut QuantizeOptions),
) -> qat::Result<Quantized> {
    let mut options = QuantizeOptions::default();
    change(&mut options);
    qat::quantize(&bytes(float), &data.clone().into(), &device(), &options)
}

/// Quantizes a model as [`try_quantize`] does, which must succeed, and reads the file back.
#[track_caller]
pub fn quantized(float: &Model, data: &Batch, change: impl FnOnce(&mut QuantizeOptions)) -> Model {
    qat_onnx::from_bytes(
        &try_quantize(float, data, change)
            .unwrap()
            .to_bytes()
            .unwrap(),
    )
    .unwrap()
}

/// Lists a model's operators in order, with `Q` for a Q and its DQ. The DQs of constants are left
/// out.
pub fn signature(model: &Model) -> String {
    let nodes = model
        .graph
        .nodes
        .iter()
        .filter(|node| !node.is("DequantizeLinear"));
    nodes
        .map(|node| {
            if node.is("QuantizeLinear") {
                "Q"
            } else {
                &node.op_type
            }
        })
        .collect::<Vec<_>>()
        .join(" ")
}

/// Replaces each Sum by an Identity, which is no barrier to onnxruntime's graph optimizer.
pub fn remove_barriers(model: &mut Model) {
    for node in model.graph.nodes.iter_mut().filter(|node| node.is("Sum")) {
        node.op_type = "Identity".into();
    }
}

/// Returns the node with this name or first output.
#[track_caller]
pub fn named<'a>(model: &'a Model, name: &str) -> &'a Node {
    model
        .graph
        .nodes
        .iter()
        .find(|node| node.name == name || node.output(0) == Some(name))
        .unwrap()
}

/// The inputs and the axis of a DequantizeLinear.
#[derive(Debug, PartialEq)]
pub struct Dequantized {
    /// The quantized type.
    pub dtype: DType,
    /// The scales: one, or one for each channel or block.
    pub scales: Vec<f32>,
    /// The zero point that goes with each scale.
    pub zero_points: Vec<f32>,
    /// The stored integers. An activation has none.
    pub levels: Vec<i64>,
    /// The node's `axis` attribute.
    pub axis: Option<i64>,
}

/// Returns the quantizer on the input `index` of the node whose name or output is `reader`.
pub fn quantizer(model: &Model, reader: &str, index: usize) -> Option<Dequantized> {
    let graph = &model.graph;
    let use_def = UseDef::new(&model.graph);
    let node = use_def
        .producer(named(model, reader).input(index)?)
        .filter(|node| node.is("DequantizeLinear"))?;
    let [scale, zero_point] = [1, 2].map(|index| graph.constant(&node.inputs[index]).unwrap());
    let (stored, _) = use_def.trace_back(&node.inputs[0], |node| node.is("Cast"));
    let levels = graph.constant(stored);
    Some(Dequantized {
        dtype: levels.unwrap_or(zero_point).dtype(),
        scales: scale.to_f32().into_owned(),
        zero_points: zero_point.to_f32().into_owned(),
        levels: levels
            .map(|levels| levels.to_i64().to_vec())
            .unwrap_or_default(),
        axis: node.int("axis"),
    })
}
