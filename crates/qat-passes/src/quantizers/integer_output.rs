//! Gives the loss real numbers to read where a model ends in a QuantizeLinear.

use qat_graph::{DType, Links, Model, Names, Node, ValueInfo};

/// If `output` is quantized: the model with one more output, which dequantizes it, and the name of that.
pub fn dequantize_output(source: &Model, output: &str) -> Option<(Model, String)> {
    let (links, declared) = (Links::new(&source.graph), source.graph.outputs.iter().find(|info| info.name == output)?);
    let (levels, _) = links.trace_back(output, |node| node.is("Identity"));
    let quantize = links.producer(levels).filter(|node| node.op_type == "QuantizeLinear")?;

    let name = Names::of(&source.graph).fresh(&format!("{output}_dequantized"));
    let mut node = Node { domain: quantize.domain.clone(), ..Node::new("DequantizeLinear", &[levels], &[&name]) };
    node.inputs.extend(quantize.inputs.iter().skip(1).cloned());
    node.attributes = quantize.attributes.clone();
    node.attributes.retain(|attribute| ["axis", "block_size"].contains(&attribute.name.as_str()));
    let mut model = source.clone();
    model.graph.nodes.push(node);
    model.graph.outputs.push(ValueInfo { shape: declared.shape.clone(), ..ValueInfo::new(&name, DType::Float32, []) });
    Some((model, name))
}
