//! Follows each layer's output channels, and the axis of each Softmax, to where they end up.

use std::cmp::Ordering;
use std::collections::{HashMap, HashSet};

use qat_graph::Dim::{Known, Unknown};
use qat_graph::operators::layer::{self, LayerKind};
use qat_graph::operators::{self, Role, reduce, region, reshape};
use qat_graph::{Dim, Facts, Graph, InferenceContext};

use super::flow;

/// Returns the class axis of each value for which the graph tells it.
pub fn class_axes<'a>(graph: &'a Graph, facts: &Facts) -> HashMap<&'a str, usize> {
    let mut from_data: HashSet<&str> = graph.inputs.iter().map(|info| info.name.as_str()).collect();
    let mut axes = HashMap::new();
    for node in &graph.nodes {
        if flow::reads_only_shape(node)
            || !node
                .inputs
                .iter()
                .any(|name| from_data.contains(name.as_str()))
        {
            continue;
        }
        let ctx = facts.ctx(node);
        for name in flow::outputs(node) {
            let shape = &facts[name].shape;
            let axis = if node.closed_regions().is_empty() {
                own_axis(&ctx, shape.len(), &from_data)
                    .or_else(|| inherited_axis(&ctx, shape, &axes))
            } else {
                let moved = |inner| Some(axes.get(inner)? + shape.len() - facts[inner].rank());
                region::returned_as(node, name).into_iter().find_map(moved)
            };
            if let Some(axis) = axis.filter(|&axis| axis < shape.len()) {
                axes.insert(name, axis);
            }
            from_data.insert(name);
        }
    }
    axes
}

/// Returns the class axis that a Softmax or a layer gives to an output of this rank.
fn own_axis(ctx: &InferenceContext, rank: usize, from_data: &HashSet<&str>) -> Option<usize> {
    if ctx.node.is_any(&["Softmax", "LogSoftmax"]) {
        return ctx.axis(-1).ok();
    }
    let layer = layer::of(ctx.node)?;
    if layer.kind() == LayerKind::MatrixProduct && !from_data.contains(layer.data()?) {
        // The weight is on the left, so its channels are the product's rows.
        return rank.checked_sub(2);
    }
    layer.output_channel_axis(rank)
}

/// Returns where the class axis of the first input that passes one on is in an output of this
/// shape.
fn inherited_axis(
    ctx: &InferenceContext,
    output: &[Dim],
    axes: &HashMap<&str, usize>,
) -> Option<usize> {
    let mut inputs = ctx.node.inputs.iter().enumerate();
    inputs.find_map(|(index, name)| carried_axis(ctx, index, *axes.get(name.as_str())?, output))
}

/// Returns where `axis` of the input at `index` is in an output of this shape.
fn carried_axis(
    ctx: &InferenceContext,
    index: usize,
    axis: usize,
    output: &[Dim],
) -> Option<usize> {
    let node = ctx.node;
    let input = &ctx.input(index).shape;
    let counted_from_end = (axis + output.len()).checked_sub(input.len());
    let role = operators::role(node);
    if role == Role::Elementwise {
        counted_from_end
    } else if index > 0 && !node.is("Concat") {
        None
    } else if role == Role::Reshape {
        reshaped_axis(input, axis, output)
    } else if node.is("Transpose") {
        reshape::permutation(ctx)
            .ok()?
            .iter()
            .position(|&from| from == axis)
    } else if node.is("GatherND") {
        let batch_axes = usize::try_from(node.int("batch_dims").unwrap_or(0)).ok()?;
        let indexed_axes = ctx.input(1).shape.last()?.known()?;
        if axis >= batch_axes + indexed_axes {
            counted_from_end
        } else {
            None
        }
    } else if input.len() == output.len() {
        Some(axis)
    } else if node.is("Gather") {
        match axis.cmp(&ctx.axis(0).ok()?) {
            Ordering::Less => Some(axis),
            Ordering::Equal => None,
            Ordering::Greater => counted_from_end,
        }
    } else if node.op_type.starts_with("Reduce") {
        let removed = reduce::axes(ctx).ok()?;
        let removed_before = removed.iter().filter(|&&other| other < axis).count();
        (!removed.contains(&axis)).then(|| axis - removed_before)
    } else {
        None
    }
}

/// Returns where an axis is after a reshape. It survives where its size does, with as many elements
/// after it or before it.
pub fn reshaped_axis(input: &[Dim], axis: usize, output: &[Dim]) -> Option<usize> {
    if input == output {
        return Some(axis);
    }
    let count = |dims: &[Dim]| dims.iter().copied().product::<Dim>();
    let same_size: Vec<usize> = (0..output.len())
        .filter(|&at| output[at] == input[axis])
        .collect();
    if let [only] = same_size[..] {
        let rest_is_unknown =
            !count(&input[axis + 1..]).is_known() || !count(&output[only + 1..]).is_known();
        if input[axis].known() > Some(1) && rest_is_unknown {
            return Some(only);
        }
    }
    // `x.view(batch, -1)` after global pooling: the sizes are lost, but nothing else can be on the
    // last axis.
    if same_size.is_empty()
        && output == [Unknown, Unknown]
        && axis == 1
        && count(&input[2..]) == Known(1)
    {
        return Some(1);
    }
    let are_as_many = |a: &[Dim], b: &[Dim]| count(a) != Unknown && count(a) == count(b);
    let is_aligned = |&at: &usize| {
        are_as_many(&input[axis + 1..], &output[at + 1..])
            || are_as_many(&input[..axis], &output[..at])
    };
    same_size.into_iter().find(is_aligned)
}

#[cfg(test)]
mod tests {
    use qat_graph::{Node, Tensor};

    use super::*;
    use crate::testing::{graph, node, weights};

    fn axis_after(nodes: &[Node]) -> Option<usize> {
        let constants = [
            ("filters", weights(&[5, 3, 1, 1])),
            ("matrix", weights(&[4, 5])),
            ("rows", Tensor::vector(&[0, 5, 16])),
            ("mixed", Tensor::vector(&[0, 8, 10])),
            ("space", Tensor::vector(&[2, 3])),
        ];
        let graph = graph(&[3, 4, 4], &constants, nodes);
        class_axes(&graph, &Facts::of(&graph).unwrap())
            .get("y")
            .copied()
    }

    #[test]
    fn channels_are_followed_through_layout_changes() {
        let conv = node("c = Conv x filters");
        assert_eq!(axis_after(&[conv.clone(), node("y = Relu c")]), Some(1));
        assert_eq!(
            axis_after(&[
                conv.clone(),
                node("y = Transpose c").with("perm", vec![0, 2, 3, 1])
            ]),
            Some(3)
        );
        assert_eq!(
            axis_after(&[conv.clone(), node("y = Reshape c rows")]),
            Some(1)
        );
        assert_eq!(
            axis_after(&[
                conv.clone(),
                node("y = ReduceMean c space").with("keepdims", 0)
            ]),
            Some(1)
        );
        assert_eq!(
            axis_after(&[conv.clone(), node("y = Softmax c").with("axis", 2)]),
            Some(2)
        );
        assert_eq!(axis_after(&[node("y = MatMul x matrix")]), Some(3));
        assert_eq!(axis_after(&[conv, node("y = Reshape c mixed")]), None);
    }
}
