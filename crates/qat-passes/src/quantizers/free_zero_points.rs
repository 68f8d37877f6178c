//! Finds the zero points that may change, and lets them train.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use indexmap::{IndexMap, IndexSet};
use qat_graph::{Builder, DType, Graph, Node, UseDef};

use super::operators::is_linear;
use super::ties::{FreeZeroPoint, Tied};
use super::{Origin, Quantizer};
use crate::rewrite::{Check, Patch, rewrite};

/// Lists the zero points that may change: those of activations with learned scales, if the model
/// shows that its engine takes any zero point.
///
/// One at the lowest level stays where it may be all that is left of a Relu. `written` is the
/// user's graph, and `resolved` the same with its scales traced. Export cannot change the constants
/// that `unwritable` names.
pub fn free_zero_points(
    tied: &Tied,
    written: &Graph,
    resolved: &Graph,
    unwritable: &HashSet<String>,
) -> Vec<FreeZeroPoint> {
    if !tied
        .quantizers
        .iter()
        .any(|quantizer| is_integer_activation(quantizer) && is_asymmetric(tied, quantizer))
    {
        return Vec::new();
    }
    let held = scales_with_held_zero_points(tied);
    let mut free = writable_zero_points(tied, written, resolved, unwritable);
    free.retain(|zero_point| !held.contains(&zero_point.scale));
    free
}

fn is_integer_activation(quantizer: &Quantizer) -> bool {
    quantizer.origin == Origin::Activation && quantizer.spec.dtype.is_integer()
}

/// Returns the quantizer's zero point, if that is one stored number.
fn zero_point_of(tied: &Tied, quantizer: &Quantizer) -> Option<f32> {
    let stored = tied.graph.constant(&quantizer.zero_point)?;
    (stored.len() == 1).then(|| stored.to_f32()[0])
}

/// Whether the quantizer has a zero point that an engine of symmetric quantizers would not take.
fn is_asymmetric(tied: &Tied, quantizer: &Quantizer) -> bool {
    let Some(zero_point) = zero_point_of(tied, quantizer) else {
        return false;
    };
    let spec = quantizer.spec;
    if zero_point == spec.min {
        // A signed quantizer that starts at its lowest level is not symmetric either.
        return spec.min < 0.0;
    }
    let middle = ((spec.min + spec.max) / 2.0).ceil();
    zero_point != middle && zero_point != 0.0
}

/// Lists the learned scales of which every Q and DQ has a zero point that export can write, and
/// that no quantizer with another scale reads.
fn writable_zero_points(
    tied: &Tied,
    written: &Graph,
    resolved: &Graph,
    unwritable: &HashSet<String>,
) -> Vec<FreeZeroPoint> {
    let use_def = UseDef::new(written);
    let leaders: HashMap<&String, &String> = tied
        .ties
        .scale_copies
        .iter()
        .map(|(copy, scale)| (copy, scale))
        .collect();
    // The scale that leads the group of each Q and DQ, by the node's output.
    let mut scale_of = IndexMap::<&str, &String>::new();
    for node in resolved.nodes.iter().filter(|node| is_linear(node)) {
        let scale = &node.inputs[1];
        scale_of.insert(
            &node.outputs[0],
            leaders.get(scale).copied().unwrap_or(scale),
        );
    }

    let mut copies = HashMap::<&String, IndexSet<&str>>::new();
    let mut refused = HashSet::new();
    for (&output, &scale) in &scale_of {
        let is_in_group = |&(reader, index): &(&Node, usize)| {
            index == 2 && scale_of.get(reader.outputs[0].as_str()) == Some(&scale)
        };
        let is_writable = |name: &&str| {
            written.constant(name).is_some()
                && !unwritable.contains(*name)
                && use_def.readers(name).iter().all(is_in_group)
        };
        let zero_point = use_def.producer(output).and_then(|node| node.input(2));
        if let Some(copy) = zero_point.filter(is_writable) {
            copies.entry(scale).or_default().insert(copy);
        } else {
            refused.insert(scale);
        }
    }
    let free_zero_point = |scale: &String| FreeZeroPoint {
        scale: scale.clone(),
        copies: copies
            .get(scale)
            .into_iter()
            .flatten()
            .map(|&copy| copy.to_owned())
            .collect(),
    };
    tied.learned
        .iter()
        .filter(|scale| !refused.contains(scale))
        .map(free_zero_point)
        .collect()
}

/// Returns the scales whose zero points must stay: their quantizers differ from each other, are not
/// all of integer activations, or may stand for a Relu.
fn scales_with_held_zero_points(tied: &Tied) -> HashSet<&String> {
    let use_def = UseDef::new(&tied.graph);
    let mut first_with_scale = HashMap::new();
    let mut held = HashSet::new();
    for quantizer in &tied.quantizers {
        let first: &Quantizer = first_with_scale
            .entry(&quantizer.scale)
            .or_insert(quantizer);
        let zero_point = zero_point_of(tied, quantizer);
        let is_alike = quantizer.spec == first.spec && zero_point == zero_point_of(tied, first);
        let is_no_relu = |level: f32| {
            level != quantizer.spec.min || dips_below_zero(&use_def, &quantizer.tensor)
        };
        if !(is_alike && is_integer_activation(quantizer) && zero_point.is_some_and(is_no_relu)) {
            held.insert(&quantizer.scale);
        }
    }
    held
}

/// Whether a value comes from an activation that lets some negatives through on purpose, fused or
/// spelled out.
fn dips_below_zero(use_def: &UseDef, name: &str) -> bool {
    const ACTIVATIONS: [&str; 8] = [
        "Gelu",
        "BiasGelu",
        "FastGelu",
        "QuickGelu",
        "Swish",
        "HardSwish",
        "Mish",
        "LeakyRelu",
    ];
    let Some(last) = use_def.producer(name) else {
        return false;
    };
    ACTIVATIONS.contains(&last.op_type.as_str())
        || last.is("Mul") && (is_self_gated(use_def, last) || is_near_erf(use_def, last, 3))
}

/// Whether a Mul multiplies a value by a sigmoid of that value, as Swish does.
fn is_self_gated(use_def: &UseDef, product: &Node) -> bool {
    let mut factors = product
        .inputs
        .iter()
        .filter_map(|name| use_def.producer(name));
    factors.any(|gate| {
        gate.is_any(&["Sigmoid", "HardSigmoid"]) && product.inputs.contains(&gate.inputs[0])
    })
}

/// Whether an Erf leads to this node through at most `steps` Mul and Add nodes, this one included.
/// Gelu spelled out is x · (1 + Erf(..)) · 0.5, in any order.
fn is_near_erf(use_def: &UseDef, node: &Node, steps: usize) -> bool {
    if node.is("Erf") {
        return true;
    }
    let mut operands = node.inputs.iter().filter_map(|name| use_def.producer(name));
    steps > 0
        && node.is_any(&["Mul", "Add"])
        && operands.any(|operand| is_near_erf(use_def, operand, steps - 1))
}

/// Gives each group of [`Ties::zero_points`](super::Ties) one float zero point, which its FakeQuant
/// nodes read rounded. Returns the names of those zero points.
pub fn learn_zero_points(tied: &mut Tied) -> Result<Vec<String>> {
    // By its scale, each group's zero point, which is that of its first quantizer.
    let mut shared: IndexMap<&String, Option<String>> = tied
        .ties
        .zero_points
        .iter()
        .map(|free| (&free.scale, None))
        .collect();
    for quantizer in &mut tied.quantizers {
        if let Some(name) = shared.get_mut(&quantizer.scale) {
            quantizer.zero_point = name.get_or_insert(quantizer.zero_point.clone()).clone();
        }
    }
    tied.graph = rewrite(&tied.graph, Check::ByInference, |node, b| {
        if node.is("qat.FakeQuant")
            && let Some(Some(zero_point)) = shared.get(&node.inputs[1])
        {
            let mut patched = node.clone();
            patched.inputs[2] = write_rounded(node, zero_point, b);
            return Ok(Some(Patch::Replace(patched)));
        }
        Ok(None)
    })?;
    let names: Vec<String> = shared.into_values().flatten().collect();
    for name in &names {
        let stored = &mut tied.graph.initializers[name];
        stored.tensor = stored.tensor.cast(DType::Float32);
    }
    tied.graph.prune();
    Ok(names)
}

/// Writes the nodes that round a float zero point to a level of this FakeQuant. The gradient passes
/// straight through them.
fn write_rounded(fake_quant: &Node, zero_point: &str, b: &Builder) -> String {
    let min = b.float(fake_quant.float("quant_min").unwrap_or_default());
    let max = b.float(fake_quant.float("quant_max").unwrap_or_default());
    let rounded = b.op("Clip", &[&b.op("Round", &[zero_point]), &min, &max]);
    let correction = b.op("qat.StopGradient", &[&b.sub(&rounded, zero_point)]);
    b.add(zero_point, &correction)
}
