//! Folds BatchNormalization into the weights of the layer before it, or makes it use the statistics
//! of its batch.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use qat_graph::operators::layer::{self, Layer, LayerKind};
use qat_graph::{Builder, DType, Facts, Graph, Names, Node, Stored, Tensor, UseDef};

/// The position of the running mean among a BatchNormalization's inputs.
const MEAN: usize = 3;
/// The position of the running variance among those.
const VARIANCE: usize = 4;

/// Returns the graph with each BatchNormalization folded into the layer before it, where that can
/// be done, or `None` if it can nowhere.
///
/// The graph must be sorted. `value` gives the values of its constants.
pub fn fold_batch_norm(source: &Graph, value: impl Fn(&str) -> Option<Tensor>) -> Option<Graph> {
    let use_def = UseDef::new(source);
    let reads = source.read_counts();
    let mut graph = source.clone();
    let mut names = Names::of(source);
    // Each folded layer leaves its own place, and takes that of its normalization.
    let mut removed = HashSet::new();
    let mut replacements = HashMap::new();
    for norm in source
        .nodes
        .iter()
        .filter(|node| node.is("BatchNormalization") && node.outputs.len() == 1)
    {
        let input = norm.input(0).filter(|x| reads.get(x) == Some(&1));
        let Some(layer) = input.and_then(|x| use_def.producer(x)).and_then(layer::of) else {
            continue;
        };
        let Some(bias_index) = layer.spec.bias else {
            continue;
        };
        let Some(folded) = fold(layer, norm, &value) else {
            continue;
        };

        let old_weight = &layer.node.inputs[layer.spec.weight];
        // A constant that only this layer reads keeps its name and its place.
        let mut name_for = |old: Option<&str>, suffix: &str| match old {
            Some(old) if reads[old] == 1 && source.constant(old).is_some() => old.to_owned(),
            _ => names.fresh(&format!("{old_weight}_{suffix}")),
        };
        let weight_name = name_for(layer.weight(), "folded");
        let bias_name = name_for(layer.bias(), "bias");
        let mut node = Node {
            outputs: norm.outputs.clone(),
            ..layer.node.clone()
        };
        node.set_input(layer.spec.weight, &weight_name);
        node.set_input(bias_index, &bias_name);

        // The weight is stored as the old one was, as in an external file.
        let weight = match source.initializers.get(old_weight) {
            Some(old) => Stored {
                tensor: folded.weight,
                ..old.clone()
            },
            None => folded.weight.into(),
        };
        graph.initializers.insert(weight_name, weight);
        graph.initializers.insert(bias_name, folded.bias.into());
        removed.insert(layer.node.outputs[0].as_str());
        replacements.insert(norm.outputs[0].as_str(), node);
    }
    if replacements.is_empty() {
        return None;
    }

    graph.nodes.clear();
    for node in &source.nodes {
        let id = node.output(0).unwrap_or_default();
        if !removed.contains(id) {
            graph
                .nodes
                .push(replacements.remove(id).unwrap_or_else(|| node.clone()));
        }
    }
    graph.prune();
    graph.drop_stale_declarations(source);
    Some(graph)
}

/// A layer's parameters with a normalization folded in.
struct FoldedParameters {
    weight: Tensor,
    bias: Tensor,
}

/// Computes the parameters with which a layer does the work of the normalization after it too.
fn fold(
    layer: Layer,
    norm: &Node,
    value: impl Fn(&str) -> Option<Tensor>,
) -> Option<FoldedParameters> {
    let scales_bias = layer.node.float("beta").is_some_and(|beta| beta != 1.0);
    if scales_bias || norm.flag("training_mode") {
        return None;
    }
    let weight = value(layer.weight()?)?;
    let dtype = weight.dtype();
    if weight.shape().len() < 2 || weight.is_empty() || dtype == DType::Float64 {
        return None;
    }
    let vector = |name: &str| Some(value(name)?.to_f64());
    let gain = vector(norm.input(1)?)?;
    let shift = vector(norm.input(2)?)?;
    let mean = vector(norm.input(MEAN)?)?;
    let variance = vector(norm.input(VARIANCE)?)?;
    let channels = gain.len();
    let bias = match layer.bias() {
        Some(name) => vector(name)?,
        None => vec![0.0; channels],
    };
    if [&shift, &mean, &variance, &bias]
        .iter()
        .any(|vector| vector.len() != channels)
    {
        return None;
    }

    let channel_of = output_channels(layer, weight.shape(), channels)?;
    let epsilon = f64::from(norm.float("epsilon").unwrap_or(1e-5));
    let factors: Vec<f64> = gain
        .iter()
        .zip(&variance)
        .map(|(gain, variance)| gain / (variance + epsilon).sqrt())
        .collect();
    let values = weight.to_f32();
    let scaled = values
        .iter()
        .enumerate()
        .map(|(at, &value)| f64::from(value) * factors[channel_of(at)]);
    let shifted = (0..channels).map(|at| (bias[at] - mean[at]) * factors[at] + shift[at]);
    let folded = FoldedParameters {
        weight: Tensor::from_reals(dtype, weight.shape(), scaled),
        bias: Tensor::from_reals(dtype, &[channels], shifted),
    };
    let is_finite = |tensor: &Tensor| tensor.to_f32().iter().all(|value| value.is_finite());
    (is_finite(&folded.weight) && is_finite(&folded.bias)).then_some(folded)
}

/// Returns the function from an element's position in a layer's weight to its output channel, if a
/// weight of this shape has that many `channels`.
fn output_channels(
    layer: Layer,
    shape: &[usize],
    channels: usize,
) -> Option<Box<dyn Fn(usize) -> usize>> {
    let has_channels_first = match layer.kind() {
        LayerKind::Convolution => true,
        LayerKind::TransposedConvolution => false,
        LayerKind::MatrixProduct => layer.node.flag("transB"),
        _ => return None,
    };
    let groups = usize::try_from(layer.node.int("group").unwrap_or(1)).ok()?;
    let rows = shape[0];
    let columns = shape[1];
    let taps: usize = shape[2..].iter().product();
    let row_length = columns * taps;
    if has_channels_first && rows == channels {
        Some(Box::new(move |at| at / row_length))
    } else if !has_channels_first && columns * groups == channels && rows.is_multiple_of(groups) {
        // Each group of rows has output channels of its own.
        Some(Box::new(move |at| {
            at / row_length / (rows / groups) * columns + at / taps % columns
        }))
    } else {
        None
    }
}

/// A running mean or variance.
pub struct Statistic {
    /// The name of the constant that holds it.
    pub stored: String,
    /// The name of the batch's value, which takes its place.
    pub measured: String,
    /// The share of the stored value that an update keeps.
    pub momentum: f32,
}

/// Makes each BatchNormalization that has statistics of its own normalize by those of the batch
/// instead. Returns the new graph, and the statistics that it no longer reads.
pub fn with_batch_statistics(source: &Graph) -> Result<(Graph, Vec<Statistic>)> {
    let facts = Facts::of(source)?;
    let use_def = UseDef::new(source);
    let reads = source.read_counts();
    let is_own = |name: &String| use_def.producer(name).is_none() && reads[name.as_str()] == 1;
    let b = Builder::beside(source);
    let mut statistics = Vec::new();
    for mut node in source.nodes.iter().cloned() {
        if node.is("BatchNormalization") && node.inputs[MEAN..].iter().all(is_own) {
            let x = node.inputs[0].clone();
            let momentum = node.float("momentum").unwrap_or(0.9);
            let axes: Vec<i64> = (0..facts[&x].rank() as i64)
                .filter(|&axis| axis != 1)
                .collect();
            let centred = b.sub(&x, &b.reduce("ReduceMean", &x, &axes, true));
            let squares = b.mul(&centred, &centred);
            for (index, terms) in [(MEAN, x), (VARIANCE, squares)] {
                let measured = b.reduce("ReduceMean", &terms, &axes, false);
                let stored = std::mem::replace(&mut node.inputs[index], measured.clone());
                statistics.push(Statistic {
                    stored,
                    measured,
                    momentum,
                });
            }
        }
        b.push(node);
    }
    Ok((
        Graph {
            nodes: b.take_nodes(),
            ..source.clone()
        },
        statistics,
    ))
}
