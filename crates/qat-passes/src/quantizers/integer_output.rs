//! Gives the loss real numbers to read where a model ends in a QuantizeLinear.

use qat_graph::{DType, Model, Names, Node, UseDef, ValueInfo};

use super::reader::quantize_of;

/// Returns the model with one more output, which dequantizes `output`, and the name of that new
/// output. Returns `None` if `output` is not quantized.
pub fn dequantize_output(source: &Model, output: &str) -> Option<(Model, String)> {
    let declared = source
        .graph
        .outputs
        .iter()
        .find(|info| info.name == output)?;
    let use_def = UseDef::new(&source.graph);
    let (levels, _) = use_def.trace_back(output, |node| node.is("Identity"));
    let quantize = quantize_of(&use_def, levels)?;

    let name = Names::of(&source.graph).fresh(&format!("{output}_dequantized"));
    let mut dequantize = Node::new("DequantizeLinear", &[levels], &[&name]);
    dequantize.domain = quantize.domain.clone();
    dequantize
        .inputs
        .extend(quantize.inputs.iter().skip(1).cloned());
    dequantize.attributes = quantize.attributes.clone();
    dequantize
        .attributes
        .retain(|attribute| ["axis", "block_size"].contains(&attribute.name.as_str()));

    let mut model = source.clone();
    model.graph.nodes.push(dequantize);
    model.graph.outputs.push(ValueInfo {
        shape: declared.shape.clone(),
        ..ValueInfo::new(&name, DType::Float32, [])
    });
    Some((model, name))
}
