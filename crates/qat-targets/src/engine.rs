//! What the module of each engine must tell.

use anyhow::Result;
use qat_graph::{DType, Model, Node, ValueInfo};
use qat_passes::integer_forms::is_integer_form;
use qat_passes::quantizers::reader::{LinearQuantizer, QdqReader};

use crate::finding::{Finding, Objections};
use crate::hazard::Hazard;
use crate::types::Types;

/// What an engine loads, fuses and computes.
///
/// The `check_` methods add only what is particular to the engine. The caller has already checked
/// what ONNX itself demands.
pub trait Engine {
    /// The name by which options and messages know the engine.
    fn name(&self) -> &'static str;

    /// Where it wants quantizers.
    fn placement_style(&self) -> PlacementStyle;

    /// The types that it takes for weights.
    fn weight_types(&self) -> &'static [DType];

    /// The types that it takes for activations.
    fn activation_types(&self) -> &'static [DType];

    /// The narrowest range that an activation or a weight may have.
    fn min_range(&self) -> f32 {
        0.0
    }

    /// Returns the block size for weights of this type where none is asked for. 0 is no blocks.
    fn default_block_size(&self, _weights: Option<DType>) -> usize {
        0
    }

    /// Returns the type of activations that suits these weights, or `None` for float.
    fn default_activations(&self, weights: Option<DType>, block_size: usize) -> Option<DType>;

    /// Fails if it refuses a layer of these types.
    fn accept_types(&self, types: Types) -> Result<()>;

    /// Says for what it has no integer kernel, if it runs a layer of these types in float.
    fn missing_kernel(&self, types: Types) -> Option<String>;

    /// Returns the type in which its integer kernels take a weight of these types, if the weight
    /// must be cast to that.
    fn cast_for_kernel(&self, _types: Types) -> Option<DType> {
        None
    }

    /// Whether a product of two activations, as in attention, is worth quantizing for it.
    fn gains_from_integer_attention(&self) -> bool {
        true
    }

    /// Whether it takes a Transpose after a weight's quantizer into the weight, unless that has blocks.
    fn folds_transposed_weights(&self) -> bool {
        false
    }

    /// Returns the quantizer that it prescribes for this node's output, if it prescribes one.
    fn fixed_quantizer(&self, _node: &Node, _dtype: DType) -> Option<FixedQuantizer> {
        None
    }

    /// Checks an input of the model that is no constant.
    fn check_input(&self, _input: &ValueInfo, _found: &mut Objections) {}

    /// Checks the nodes of QOperator form and of dynamic quantization. By default they are refused.
    fn check_integer_forms(&self, model: &Model) -> Result<Vec<Finding>> {
        let refusal = |node: &Node| {
            let mut found = Objections::default();
            found.refused(format!(
                "the target {} takes only QDQ models; quantize the float model for it",
                self.name()
            ));
            found.about(|| node.describe())
        };
        let graphs = model.graph.with_nested().into_iter();
        let nodes = graphs.flat_map(|graph| &graph.nodes);
        Ok(nodes
            .filter(|node| is_integer_form(node))
            .flat_map(refusal)
            .collect())
    }

    /// Checks a quantizer by itself.
    fn check_quantizer(
        &self,
        reader: &QdqReader,
        quantizer: &LinearQuantizer,
        found: &mut Objections,
    );

    /// Checks a layer whose input or weight is quantized.
    fn check_layer(&self, reader: &QdqReader, layer: &QuantizedLayer, found: &mut Objections);

    /// Checks a node that is neither a layer nor a DequantizeLinear.
    fn check_operator(&self, reader: &QdqReader, node: &Node, found: &mut Objections);

    /// Lists the places in one graph that its optimizer would mishandle.
    fn hazards<'a>(&self, _reader: &QdqReader<'a>) -> Vec<Hazard<'a>> {
        Vec::new()
    }
}

/// Where an engine wants quantizers, beyond those on the inputs of layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PlacementStyle {
    /// Around the operators between layers for which it has integer kernels.
    BetweenLayers,
    /// On skip connections, and nowhere else.
    OnSkipConnections,
    /// Around every operator.
    AroundAll,
}

/// The scale and zero point that an engine prescribes for an operator's output.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FixedQuantizer {
    /// The distance between the values of two neighbouring levels.
    pub scale: f32,
    /// The level that stands for 0.
    pub zero_point: f32,
}

/// A layer, with the quantizers on its two operands.
pub struct QuantizedLayer<'a> {
    /// The layer's node.
    pub node: &'a Node,
    /// The quantizer of its first input.
    pub input: Option<LinearQuantizer<'a>>,
    /// The quantizer of its second input, which may be an activation too.
    pub second_input: Option<LinearQuantizer<'a>>,
}

impl<'a> QuantizedLayer<'a> {
    /// The types of its operands.
    pub fn types(&self) -> Types {
        Types {
            weights: self.second_input.as_ref().map(|quantizer| quantizer.dtype),
            activations: self.input.as_ref().map(|quantizer| quantizer.dtype),
            block_size: self
                .second_input
                .as_ref()
                .map_or(0, |quantizer| quantizer.block_size),
        }
    }

    /// The quantizer of its second input, if that input is a constant.
    pub fn weight(&self) -> Option<&LinearQuantizer<'a>> {
        self.second_input
            .as_ref()
            .filter(|quantizer| quantizer.weight.is_some())
    }
}
