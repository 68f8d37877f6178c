//! Follows quantized integers through a model, and writes the Q and DQ nodes around its layers.

use std::collections::HashMap;

use anyhow::{Context, Result};
use qat_graph::operators::integer::DYNAMIC_FAKE_QUANT;
use qat_graph::operators::moves_elements;
use qat_graph::{Builder, DType, Model, Node, Tensor};

use super::MultipliedWeight;
use super::constants::{Constants, Layout};
use super::ranges::measured_numbers;
use crate::quantizers::reader::stated_type;
use crate::quantizers::{is_dequantize, is_quantize};

/// Writes the nodes that stand for one node, and that define its outputs.
pub type Rule = fn(&mut Writer, &Node) -> Result<()>;

/// Integers, with the numbers that give them their meaning.
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    pub levels: &'a str,
    pub scale: &'a str,
    pub zero_point: Option<&'a str>,
}

impl<'a> Operand<'a> {
    /// Reads the inputs at these positions: the levels, the scale and the zero point.
    pub fn at(node: &'a Node, [levels, scale, zero_point]: [usize; 3]) -> Result<Self> {
        Ok(Self {
            levels: required(node, levels)?,
            scale: required(node, scale)?,
            zero_point: node.input(zero_point),
        })
    }

    /// Reads the three inputs from this position on.
    pub fn from(node: &'a Node, first: usize) -> Result<Self> {
        Self::at(node, [first, first + 1, first + 2])
    }
}

/// Returns an input that the node must have.
pub fn required(node: &Node, index: usize) -> Result<&str> {
    node.input(index)
        .with_context(|| format!("it lacks input {index}"))
}

/// Returns the node's first output, which it must have.
pub fn output_of(node: &Node) -> Result<&str> {
    node.output(0).context("it has no output")
}

/// What is known about integers that a quantizer has made, however they were moved since.
#[derive(Clone)]
struct Levels {
    dtype: DType,
    /// The scale that they were made with.
    scale: String,
    /// If that scale is found at run time, the value that holds the real numbers.
    dynamic: Option<String>,
}

/// The state of lowering one model.
pub struct Writer {
    /// Takes the nodes that stand for the node at hand.
    pub b: Builder,
    pub constants: Constants,
    /// The opset of the model, at which the new nodes are written.
    pub opset: i64,
    pub weights: Vec<MultipliedWeight>,
    /// The type of each single number that follows from the range of a value.
    pub measured: HashMap<String, DType>,
    levels: HashMap<String, Levels>,
    /// The declared types of the model's inputs.
    input_types: HashMap<String, DType>,
}

impl Writer {
    /// Starts on a sorted model.
    pub fn new(source: &Model) -> Self {
        let constants = Constants::of(&source.graph);
        let inputs = source.graph.inputs.iter();
        Self {
            b: Builder::beside(&source.graph),
            measured: measured_numbers(&source.graph, &constants),
            constants,
            opset: source.opset().unwrap_or(0),
            weights: Vec::new(),
            levels: HashMap::new(),
            input_types: inputs
                .filter_map(|info| Some((info.name.clone(), info.dtype?)))
                .collect(),
        }
    }

    /// Returns the type of some integers, if the model shows it.
    pub fn type_of(&self, name: &str) -> Option<DType> {
        let made = self.levels.get(name).map(|levels| levels.dtype);
        made.or_else(|| self.constants.get(name).map(Tensor::dtype))
            .or_else(|| self.input_types.get(name).copied())
    }

    /// Returns the scale with which a quantizer has made these integers, if one has.
    pub fn scale_of(&self, levels: &str) -> Option<&str> {
        self.levels.get(levels).map(|known| known.scale.as_str())
    }

    /// Writes a node that belongs to no integer form, and follows any levels through it.
    pub fn keep(&mut self, node: Node) {
        // The other branch of an If may have used the same names.
        for name in &node.outputs {
            self.levels.remove(name);
        }
        let (Some(input), Some(output)) = (node.input(0), node.output(0)) else {
            return self.b.push(node);
        };
        if node.is("DynamicQuantizeLinear") {
            let made = Levels {
                dtype: DType::UInt8,
                scale: node.output(1).unwrap_or_default().into(),
                dynamic: Some(self.b.op(DYNAMIC_FAKE_QUANT, &[input])),
            };
            self.levels.insert(output.into(), made);
        } else if is_quantize(&node) {
            let given = node.input(2).and_then(|name| self.type_of(name));
            let measured = [1, 2].map(|index| self.measured.get(node.input(index)?));
            let is_dynamic = measured == [Some(&DType::Float32), Some(&DType::UInt8)];
            let made = Levels {
                dtype: given.or(stated_type(&node)).unwrap_or(DType::UInt8),
                scale: node.input(1).unwrap_or_default().into(),
                dynamic: is_dynamic
                    .then(|| self.b.op(DYNAMIC_FAKE_QUANT, &node.first_inputs::<3>())),
            };
            self.levels.insert(output.into(), made);
        } else if let Some(read) = self.levels.get(input).cloned() {
            if is_dequantize(&node)
                && node.input(1) == Some(&read.scale)
                && let Some(real) = &read.dynamic
            {
                return self.b.define(output, real);
            }
            if moves_elements(&node) || node.is_any(&["Concat", "Pad", "Resize"]) {
                let is_moved = moves_elements(&node) && node.outputs.len() == 1;
                let real = read.dynamic.as_ref().filter(|_| is_moved);
                let moved = Levels {
                    dynamic: real.map(|real| self.b.redo(&node, real)),
                    ..read.clone()
                };
                let count = if node.is("Split") { usize::MAX } else { 1 };
                for name in node.outputs.iter().take(count) {
                    self.levels.insert(name.clone(), moved.clone());
                }
            }
            if node.is("Resize") && node.text("mode").is_some_and(|mode| mode != "nearest") {
                return self.interpolate(&node, read.dtype);
            }
        }
        self.b.push(node);
    }

    /// Writes a Resize that interpolates between levels. onnxruntime rounds its results toward 0.
    fn interpolate(&mut self, resize: &Node, dtype: DType) {
        let stem = format!("{}_scale", resize.outputs[0]);
        let one = self.constants.add(&self.b, &stem, Tensor::scalar(1.0));
        let b = &self.b;
        let exact = b.redo(
            resize,
            &b.op("DequantizeLinear", &[&resize.inputs[0], &one]),
        );
        // The margin keeps a whole number whole, whatever the interpolation's rounding errors.
        let size = b.op("Floor", &[&b.add(&b.op("Abs", &[&exact]), &b.float(1e-3))]);
        let error = b.sub(&b.mul(&b.op("Sign", &[&exact]), &size), &exact);
        let whole = b.add(&exact, &b.op("qat.StopGradient", &[&error]));
        b.push(
            Node::new("QuantizeLinear", &[&whole, &one], &[&resize.outputs[0]])
                .with("output_dtype", dtype.to_onnx()),
        );
    }

    /// Returns the real numbers that an operand with one scale stands for.
    pub fn real(&mut self, operand: Operand) -> String {
        self.real_along(operand, None)
    }

    /// Returns the real numbers of an operand whose scales, if it has several, lie along `axis`.
    pub fn real_along(&mut self, operand: Operand, axis: Option<i64>) -> String {
        if let Some(known) = self.levels.get(operand.levels)
            && known.scale == operand.scale
            && let Some(real) = &known.dynamic
        {
            return real.clone();
        }
        let mut inputs = vec![operand.levels, operand.scale];
        inputs.extend(operand.zero_point);
        let attributes = Vec::from_iter(axis.map(|axis| ("axis", axis.into())));
        self.b.op_with("DequantizeLinear", &inputs, &attributes)
    }

    /// Returns the real numbers of the weight of `layer`, whose output channels lie along `axis`.
    pub fn weight(&mut self, layer: &Node, weight: Operand, axis: i64) -> String {
        if self.constants.get(weight.levels).is_some() {
            self.weights.push(MultipliedWeight {
                node: layer.describe(),
                levels: weight.levels.into(),
            });
        }
        let zero_point = weight.zero_point.map(|name| self.as_vector(layer, name));
        let scale = self.as_vector(layer, weight.scale);
        let flat = Operand {
            levels: weight.levels,
            scale: &scale,
            zero_point: zero_point.as_deref(),
        };
        self.real_along(flat, Some(axis))
    }

    /// Returns a constant with several axes as the vector that DequantizeLinear takes, and any other
    /// value as it is.
    pub fn as_vector(&mut self, reader: &Node, name: &str) -> String {
        let stored = self.constants.get(name);
        let length = stored.filter(|own| own.shape().len() > 1).map(Tensor::len);
        length
            .and_then(|length| {
                self.constants
                    .borrow(&self.b, reader, name, Layout::Same, &[length])
            })
            .unwrap_or_else(|| name.into())
    }

    /// Writes the QuantizeLinear that makes the output of `node` from `real`. The scale is the input
    /// at this position, and the zero point follows it. Without that, the type is that of `like`.
    pub fn quantize(&mut self, node: &Node, real: &str, scale: usize, like: &str) -> Result<()> {
        let inputs = [real, required(node, scale)?];
        let mut quantize = Node::new("QuantizeLinear", &inputs, &[output_of(node)?]);
        if let Some(zero_point) = node.input(scale + 1) {
            quantize.inputs.push(zero_point.into());
        } else if let Some(dtype) = self.type_of(like) {
            quantize = quantize.with("output_dtype", dtype.to_onnx());
        }
        self.keep(quantize);
        Ok(())
    }

    /// Writes a float operator under the name of `node`, and with its attributes but for `dropped`.
    /// Returns the name of the result, which is the float model's where the quantizer shows that.
    pub fn layer(&self, node: &Node, kind: &str, inputs: &[&str], dropped: &[&str]) -> String {
        let output = node.output(0).unwrap_or_default();
        let result = match output.strip_suffix("_quantized") {
            Some(stem) if !stem.is_empty() => self.b.fresh(stem),
            _ => self.b.fresh(&format!("{output}_real")),
        };
        let mut layer = in_place_of(node, kind, inputs);
        layer.outputs = vec![result.clone()];
        layer
            .attributes
            .retain(|attribute| !dropped.contains(&attribute.name.as_str()));
        self.b.push(layer);
        result
    }
}

/// Returns a node of another operator that has the name, the attributes and the outputs of `node`.
pub fn in_place_of(node: &Node, kind: &str, inputs: &[&str]) -> Node {
    Node {
        name: node.name.clone(),
        attributes: node.attributes.clone(),
        outputs: node.outputs.clone(),
        ..Node::new(kind, inputs, &[])
    }
}
