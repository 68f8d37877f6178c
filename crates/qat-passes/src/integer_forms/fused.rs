//! onnxruntime's fused layers with quantized weights. Each gives floats.

use anyhow::{Context, Result, bail};
use qat_graph::Node;
use qat_graph::operators::integer::DYNAMIC_FAKE_QUANT;
use qat_graph::operators::recurrent::QUANTIZED_STATE;

use super::constants::Layout;
use super::writer::{Operand, Rule, Writer, in_place_of, output_of, required};

/// Returns the rule that lowers a node, if it is one of these layers.
pub fn rule(node: &Node) -> Option<Rule> {
    if node.domain != "com.microsoft" {
        return None;
    }
    let rule: Rule = match node.op_type.as_str() {
        "DynamicQuantizeMatMul" => dynamic_matmul,
        "MatMulIntegerToFloat" => matmul_to_float,
        "QAttention" => attention,
        "QEmbedLayerNormalization" => embedding,
        "DynamicQuantizeLSTM" => lstm,
        _ => return None,
    };
    Some(rule)
}

/// Returns an optional input, with the empty name if it is left out.
fn optional(node: &Node, index: usize) -> &str {
    node.input(index).unwrap_or_default()
}

fn dynamic_matmul(w: &mut Writer, node: &Node) -> Result<()> {
    let data = w.b.op(DYNAMIC_FAKE_QUANT, &[required(node, 0)?]);
    let weight = w.weight(node, Operand::from(node, 1)?, -1);
    biased_product(w, node, [&data, &weight], 4)
}

fn matmul_to_float(w: &mut Writer, node: &Node) -> Result<()> {
    let mut a = Operand::at(node, [0, 2, 4])?;
    let mut b = Operand::at(node, [1, 3, 5])?;
    // onnxruntime's optimizer may write the two scales in either order.
    if w.scale_of(a.levels) == Some(b.scale) {
        std::mem::swap(&mut a.scale, &mut b.scale);
    }
    let data = w.real(a);
    let weight = w.weight(node, b, -1);
    biased_product(w, node, [&data, &weight], 6)
}

/// Defines the node's output as a product, plus any float bias at this position.
fn biased_product(w: &Writer, node: &Node, operands: [&str; 2], bias: usize) -> Result<()> {
    let product = w.layer(node, "MatMul", &operands, &[]);
    let y = w.b.add_bias(&product, node.input(bias));
    w.b.define(output_of(node)?, &y);
    Ok(())
}

fn attention(w: &mut Writer, node: &Node) -> Result<()> {
    let x = w.real(Operand::at(node, [0, 3, 6])?);
    let weight = w.weight(node, Operand::at(node, [1, 4, 7])?, 1);
    let [bias, mask, past] = [2, 5, 8].map(|index| optional(node, index));
    let inputs = [&x, &weight, bias, mask, past];
    w.b.push(in_place_of(node, "com.microsoft.Attention", &inputs));
    Ok(())
}

/// Lowers BERT's first layer, whose three tables, gain and bias are all quantized.
fn embedding(w: &mut Writer, node: &Node) -> Result<()> {
    let mut inputs = vec![required(node, 0)?.to_owned(), optional(node, 1).into()];
    for index in 2..7 {
        inputs.push(match node.input(index) {
            Some(_) => w.real(Operand::at(node, [index, index + 6, index + 11])?),
            None => String::new(),
        });
    }
    inputs.push(optional(node, 7).into());
    let inputs: Vec<&str> = inputs.iter().map(String::as_str).collect();
    let kind = "com.microsoft.EmbedLayerNormalization";
    w.b.push(in_place_of(node, kind, &inputs));
    Ok(())
}

/// Lowers an LSTM that quantizes its whole input at once, and its hidden state at each step.
fn lstm(w: &mut Writer, node: &Node) -> Result<()> {
    let x = w.b.op(DYNAMIC_FAKE_QUANT, &[required(node, 0)?]);
    let of_input = lstm_weight(w, node, Operand::at(node, [1, 8, 9])?)?;
    let of_state = lstm_weight(w, node, Operand::at(node, [2, 10, 11])?)?;
    let mut inputs = vec![x.as_str(), &of_input, &of_state];
    inputs.extend((3..8).map(|index| optional(node, index)));
    w.b.push(in_place_of(node, "LSTM", &inputs).with(QUANTIZED_STATE, true));
    Ok(())
}

/// Returns the real numbers of an LSTM's weight, which is stored with each direction's matrix
/// transposed. The levels are turned back, so that they match those of a float model.
fn lstm_weight(w: &mut Writer, node: &Node, weight: Operand) -> Result<String> {
    let name = weight.levels;
    let shape_of = |name| w.constants.get(name).map(|own| own.shape().to_vec());
    let Some(&[directions, depth, channels]) = shape_of(name).as_deref() else {
        bail!("its weight '{name}' must be a constant with three axes");
    };
    // A matrix of scales has one for each direction and channel, and a vector one for each direction.
    let is_per_channel = shape_of(weight.scale).is_some_and(|shape| shape.len() == 2);
    let stacked = [directions, channels, depth];
    let rows = [directions * channels, depth];
    let shape: &[usize] = if is_per_channel { &rows } else { &stacked };
    let levels = w
        .constants
        .borrow(&w.b, node, name, Layout::Transposed, shape)
        .with_context(|| format!("its weight '{name}' is no constant of the model"))?;
    let turned = Operand {
        levels: &levels,
        ..weight
    };
    let real = w.weight(node, turned, 0);
    Ok(if is_per_channel {
        w.b.reshape(&real, &w.b.indices(stacked))
    } else {
        real
    })
}
