//! Folds BatchNormalization into the weights of the layer before it, or makes it use the statistics of its batch.

use std::collections::HashMap;

use anyhow::Result;
use qat_graph::{Builder, DType, Facts, Graph, Links, Names, Node, Stored, Tensor};

/// `None` if there is nothing to fold. The graph must be sorted, and `value` knows its constants.
pub fn fold_batch_norm(source: &Graph, value: impl Fn(&str) -> Option<Tensor>) -> Option<Graph> {
    let (links, reads) = (Links::new(source), source.read_counts());
    let (mut graph, mut names, mut folded) = (source.clone(), Names::of(source), HashMap::new());
    for norm in source.nodes.iter().filter(|node| node.is("BatchNormalization") && node.outputs.len() == 1) {
        let layer = norm.input(0).filter(|x| reads.get(x) == Some(&1)).and_then(|x| links.producer(x));
        let Some((layer, tensors)) = layer.and_then(|layer| Some((layer, fold(layer, norm, &value)?))) else {
            continue;
        };
        let mut node = Node { outputs: norm.outputs.clone(), ..layer.clone() };
        for (index, (tensor, suffix)) in tensors.into_iter().zip(["folded", "bias"]).enumerate() {
            // A constant that only this layer reads keeps its name and its place.
            let old = layer.input(index + 1).filter(|name| reads[name] == 1 && source.constant(name).is_some());
            let name = old.map_or_else(|| names.fresh(&format!("{}_{suffix}", layer.inputs[1])), str::to_owned);
            let like = source.initializers.get(&layer.inputs[1]).filter(|_| index == 0);
            let stored =
                like.map_or_else(|| tensor.clone().into(), |like| Stored { tensor: tensor.clone(), ..like.clone() });
            graph.initializers.insert(name.clone(), stored);
            node.set_input(index + 1, &name);
        }
        folded.extend([(layer.outputs[0].as_str(), None), (norm.outputs[0].as_str(), Some(node))]);
    }
    (!folded.is_empty()).then_some(())?;
    let replace = |node: &Node| folded.remove(node.output(0).unwrap_or_default()).unwrap_or_else(|| Some(node.clone()));
    graph.nodes = source.nodes.iter().filter_map(replace).collect();
    graph.prune();
    graph.drop_stale_declarations(source);
    Some(graph)
}

/// The layer's new weight and bias.
fn fold(layer: &Node, norm: &Node, value: impl Fn(&str) -> Option<Tensor>) -> Option<[Tensor; 2]> {
    let (weight, is_plain) = (value(layer.input(1)?)?, layer.float("beta").is_none_or(|beta| beta == 1.0));
    let [gain, shift, mean, variance] = [1, 2, 3, 4].map(|index| Some(value(norm.input(index)?)?.to_f64()));
    let (gain, shift, mean, variance, shape) = (gain?, shift?, mean?, variance?, weight.shape());
    let (channels, groups) = (gain.len(), usize::try_from(layer.int("group").unwrap_or(1)).ok()?);
    let bias = layer.input(2).map_or(Some(vec![0.0; channels]), |name| Some(value(name)?.to_f64()))?;
    let agree = [&shift, &mean, &variance, &bias].iter().all(|vector| vector.len() == channels);
    (agree && is_plain && shape.len() >= 2 && !weight.is_empty() && !norm.flag("training_mode")).then_some(())?;

    let (slice, taps) = (weight.len() / shape[0], weight.len() / shape[0] / shape[1]);
    let channel_of: Box<dyn Fn(usize) -> usize> = match (layer.kind().as_str(), layer.flag("transB")) {
        ("Conv", _) | ("Gemm", true) if shape[0] == channels => Box::new(|at| at / slice),
        ("ConvTranspose", _) | ("Gemm", false) if shape[1] * groups == channels && shape[0] % groups == 0 => {
            Box::new(|at| at / slice / (shape[0] / groups) * shape[1] + at / taps % shape[1])
        }
        _ => return None,
    };
    let epsilon = f64::from(norm.float("epsilon").unwrap_or(1e-5));
    let factors: Vec<f64> =
        gain.iter().zip(&variance).map(|(gain, variance)| gain / (variance + epsilon).sqrt()).collect();
    let (values, dtype) = (weight.to_f32(), weight.dtype());
    let scaled = values.iter().enumerate().map(|(at, &value)| f64::from(value) * factors[channel_of(at)]);
    let bias = (0..channels).map(|at| (bias[at] - mean[at]) * factors[at] + shift[at]);
    let tensors = [Tensor::from_reals(dtype, shape, scaled), Tensor::from_reals(dtype, &[channels], bias)];
    let is_finite = |tensor: &Tensor| tensor.to_f32().iter().all(|value| value.is_finite());
    (dtype != DType::Float64 && tensors.iter().all(is_finite)).then_some(tensors)
}

/// A running mean or variance.
pub struct Statistic {
    pub stored: String,
    /// The batch's value, which takes its place.
    pub measured: String,
    /// The share of the stored value that an update keeps.
    pub momentum: f32,
}

/// Each BatchNormalization that has statistics of its own normalizes by those of the batch instead.
pub fn with_batch_statistics(source: &Graph) -> Result<(Graph, Vec<Statistic>)> {
    let (facts, links, reads, b) =
        (Facts::of(source)?, Links::new(source), source.read_counts(), Builder::beside(source));
    let mut statistics = Vec::new();
    for mut node in source.nodes.iter().cloned() {
        let is_own = |name: &String| links.producer(name).is_none() && reads[name.as_str()] == 1;
        if node.is("BatchNormalization") && node.inputs[3..].iter().all(is_own) {
            let (x, momentum) = (node.inputs[0].clone(), node.float("momentum").unwrap_or(0.9));
            let axes: Vec<i64> = (0..facts[&x].rank() as i64).filter(|&axis| axis != 1).collect();
            let centred = b.sub(&x, &b.reduce("ReduceMean", &x, &axes, true));
            for (index, terms) in [(3, x), (4, b.mul(&centred, &centred))] {
                let measured = b.reduce("ReduceMean", &terms, &axes, false);
                statistics.push(Statistic {
                    stored: std::mem::replace(&mut node.inputs[index], measured.clone()),
                    measured,
                    momentum,
                });
            }
        }
        b.push(node);
    }
    Ok((Graph { nodes: b.take_nodes(), ..source.clone() }, statistics))
}
