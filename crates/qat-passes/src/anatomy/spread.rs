//! How widely each channel of an output varies, as far as the last layer's weights tell.

use qat_graph::Node;

use super::{Anatomy, flow, keeps_values};

const KEEPS_SPREAD: [&str; 8] =
    ["Add", "Sub", "Relu", "LeakyRelu", "Clip", "Softplus", "GlobalAveragePool", "ReduceMean"];

pub struct Spread {
    /// What each channel would vary by, if the layer's inputs were independent and varied by 1.
    pub channels: Vec<f32>,
    /// Whether each sample or token has one vector, and not a map of them.
    pub is_dense: bool,
}

impl<'a> Anatomy<'a> {
    pub(super) fn spread(&self, name: &'a str) -> Option<Spread> {
        self.spread_within(name, 32)
    }

    fn spread_within(&self, name: &'a str, depth: usize) -> Option<Spread> {
        let node = self.links.producer(name).filter(|_| depth > 0)?;
        let of = |name| self.spread_within(name, depth - 1);
        if let Some(weight) = flow::weight_of(node, &self.from_data) {
            return self.layer_spread(node, weight);
        }
        let data: Vec<&str> = self.data_inputs(node).collect();
        if node.is("Concat") {
            let parts: Vec<Spread> = data.into_iter().map(of).collect::<Option<_>>()?;
            let is_dense = parts.iter().all(|part| part.is_dense);
            return Some(Spread { channels: parts.into_iter().flat_map(|part| part.channels).collect(), is_dense });
        }
        let mut spread = of(data.first().filter(|_| data.len() == 1)?)?;
        if node.is_any(&["Mul", "Div"]) {
            let factors = self.stored(node.inputs.iter().find(|name| *name != data[0])?)?.0.to_f32();
            [1, spread.channels.len()].contains(&factors.len()).then_some(())?;
            let power = if node.is("Div") { -1 } else { 1 };
            spread
                .channels
                .iter_mut()
                .zip(factors.iter().cycle())
                .for_each(|(own, factor)| *own *= factor.abs().powi(power));
        } else if node.is_any(&["Tanh", "Sigmoid"]) {
            spread.channels.fill(0.25);
        } else if !keeps_values(node) && !node.is_any(&KEEPS_SPREAD) {
            return None;
        }
        spread.is_dense |= node.is_any(&["GlobalAveragePool", "ReduceMean"]);
        Some(spread)
    }

    fn layer_spread(&self, node: &'a Node, weight: &'a str) -> Option<Spread> {
        let (tensor, path) = self.stored(weight).filter(|(tensor, _)| !tensor.is_empty())?;
        let is_turned = path.iter().filter(|node| node.is("Transpose")).count() % 2 == 1;
        let (values, rows) = (tensor.to_f32(), *tensor.shape().first()?);
        let (columns, is_dense) = (values.len() / rows, !node.is("Conv"));
        let by_rows = match node.op_type.as_str() {
            "Conv" => true,
            "Gemm" | "MatMul" if weight == node.inputs[1] => node.flag("transB") != is_turned,
            _ => return None,
        };
        let mut squares = vec![0.0; if by_rows { rows } else { columns }];
        for (row, values) in values.chunks(columns).enumerate() {
            for (column, value) in values.iter().enumerate() {
                squares[if by_rows { row } else { column }] += value * value;
            }
        }
        let is_single = self.facts[&node.outputs[0]].shape.iter().skip(2).all(|size| *size == Some(1));
        Some(Spread { channels: squares.into_iter().map(f32::sqrt).collect(), is_dense: is_dense || is_single })
    }
}
