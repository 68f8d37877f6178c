//! Finds the zero points that may change, and lets them train.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use indexmap::IndexMap;
use qat_graph::{DType, Graph, Links, Node};
use serde::{Deserialize, Serialize};

use super::{LINEAR, Origin, Quantizer, Tied};
use crate::rewrite::rewrite_nodes;

/// The zero point of the quantizers that share a learned scale. Part of the artifact format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FreeZeroPoint {
    pub scale: String,
    /// The constants of the source that hold it.
    pub copies: Vec<String>,
}

/// Those of activations, where the model shows that its engine takes any. One at the lowest level stays where it may
/// be all that is left of a Relu. `written` is the user's graph, and `resolved` the same with its scales traced.
pub fn free_zero_points(
    tied: &Tied,
    written: &Graph,
    resolved: &Graph,
    unwritable: &HashSet<String>,
) -> Vec<FreeZeroPoint> {
    let value = |quantizer: &Quantizer| {
        tied.graph.constant(&quantizer.zero_point).filter(|z| z.len() == 1).map(|z| z.to_f32()[0])
    };
    let is_off_centre = |q: &Quantizer| {
        value(q).is_some_and(|z| z != q.spec.min && z != ((q.spec.min + q.spec.max) / 2.0).ceil() && z != 0.0)
    };
    let is_activation = |q: &Quantizer| q.origin == Origin::Activation && q.spec.dtype.is_integer();
    // A signed quantizer that starts at its lowest level is not symmetric either.
    if !tied
        .quantizers
        .iter()
        .any(|q| is_activation(q) && (is_off_centre(q) || q.spec.min < 0.0 && value(q) == Some(q.spec.min)))
    {
        return Vec::new();
    }

    let (links, leaders): (_, HashMap<_, _>) = (Links::new(written), tied.ties.scale_copies.iter().cloned().collect());
    let linear = || resolved.nodes.iter().filter(|node| node.is_any(&LINEAR));
    let group_of: HashMap<&str, &String> = linear()
        .map(|node| (node.outputs[0].as_str(), leaders.get(&node.inputs[1]).unwrap_or(&node.inputs[1])))
        .collect();
    let mut groups: IndexMap<&String, Option<Vec<String>>> =
        tied.learned.iter().map(|scale| (scale, Some(Vec::new()))).collect();
    for node in linear() {
        let scale = group_of[node.outputs[0].as_str()];
        let is_own =
            |&(reader, index): &(&Node, usize)| index == 2 && group_of.get(reader.outputs[0].as_str()) == Some(&scale);
        let is_writable = |name: &&str| {
            written.constant(name).is_some() && !unwritable.contains(*name) && links.readers(name).iter().all(is_own)
        };
        let copy = links.producer(&node.outputs[0]).and_then(|node| node.input(2)).filter(is_writable);
        match (groups.get_mut(scale), copy) {
            (Some(Some(copies)), Some(copy)) => {
                copies.extend((!copies.iter().any(|known| known == copy)).then(|| copy.into()))
            }
            (Some(group), None) => *group = None,
            _ => {}
        }
    }
    let (mut firsts, fused) = (HashMap::new(), Links::new(&tied.graph));
    for quantizer in &tied.quantizers {
        let first: &Quantizer = firsts.entry(&quantizer.scale).or_insert(quantizer);
        let is_alike = (quantizer.spec, value(quantizer)) == (first.spec, value(first));
        let is_no_relu = |z: f32| z != quantizer.spec.min || dips_below_zero(&fused, &quantizer.tensor);
        if !(is_alike && is_activation(quantizer) && value(quantizer).is_some_and(is_no_relu)) {
            groups.get_mut(&quantizer.scale).into_iter().for_each(|group| *group = None);
        }
    }
    groups
        .into_iter()
        .filter_map(|(scale, copies)| Some(FreeZeroPoint { scale: scale.clone(), copies: copies? }))
        .collect()
}

/// Whether a value comes from an activation that lets some negatives through on purpose, fused or spelled out.
fn dips_below_zero(links: &Links, name: &str) -> bool {
    const ACTIVATIONS: [&str; 8] =
        ["Gelu", "BiasGelu", "FastGelu", "QuickGelu", "Swish", "HardSwish", "Mish", "LeakyRelu"];
    let Some(last) = links.producer(name) else { return false };
    let makers = |node: &Node| node.inputs.iter().filter_map(|name| links.producer(name)).collect::<Vec<_>>();
    let gates_itself = |gate: &&Node| gate.is_any(&["Sigmoid", "HardSigmoid"]) && last.inputs.contains(&gate.inputs[0]);
    // Gelu spelled out is x · (1 + Erf(..)) · 0.5, in any order.
    let mut arithmetic = vec![last];
    for _ in 0..3 {
        let passed = arithmetic.iter().filter(|node| node.is_any(&["Mul", "Add"]));
        arithmetic.extend(passed.flat_map(|node| makers(node)).collect::<Vec<_>>());
    }
    ACTIVATIONS.contains(&last.op_type.as_str())
        || last.is("Mul") && (makers(last).iter().any(gates_itself) || arithmetic.iter().any(|node| node.is("Erf")))
}

/// Gives each group of [`Ties::zero_points`](super::Ties) one float zero point, which its FakeQuants read rounded.
/// Returns their names.
pub fn learn_zero_points(tied: &mut Tied) -> Result<Vec<String>> {
    let mut shared: IndexMap<&String, Option<String>> =
        tied.ties.zero_points.iter().map(|free| (&free.scale, None)).collect();
    for quantizer in &mut tied.quantizers {
        if let Some(name) = shared.get_mut(&quantizer.scale) {
            quantizer.zero_point = name.get_or_insert(quantizer.zero_point.clone()).clone();
        }
    }
    tied.graph = rewrite_nodes(&tied.graph, |node, b| {
        let mut node = node.clone();
        if let Some(Some(z)) =
            node.inputs.get(1).filter(|_| node.is("qat.FakeQuant")).and_then(|scale| shared.get(scale))
        {
            let [min, max] = ["quant_min", "quant_max"].map(|bound| b.float(node.float(bound).unwrap_or_default()));
            let rounded = b.op("Clip", &[&b.op("Round", &[z]), &min, &max]);
            node.inputs[2] = b.add(z, &b.op("qat.StopGradient", &[&b.sub(&rounded, z)]));
        }
        b.push(node);
        Ok(())
    })?;
    let names: Vec<String> = shared.into_values().flatten().collect();
    for name in &names {
        tied.graph.initializers[name].tensor = tied.graph.initializers[name].tensor.cast(DType::Float32);
    }
    tied.graph.prune();
    Ok(names)
}
