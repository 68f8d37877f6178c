//! Follows the output channels of each weighted layer, and the axis of each Softmax, to where they end up.

use std::collections::{HashMap, HashSet};

use qat_graph::operators::{self, Role, reduce, reshape};
use qat_graph::{Dim, Facts, Graph, Node, Site};

/// The class axis of each value for which the graph tells.
pub fn class_axes<'a>(graph: &'a Graph, facts: &Facts) -> HashMap<&'a str, usize> {
    let mut from_data: HashSet<&str> = graph.inputs.iter().map(|info| info.name.as_str()).collect();
    let mut axes = HashMap::new();
    for node in &graph.nodes {
        if node.is_any(&["Shape", "Size"]) || !node.inputs.iter().any(|name| from_data.contains(name.as_str())) {
            continue;
        }
        let site = facts.site(node);
        for name in node.outputs.iter().filter(|name| !name.is_empty()) {
            let shape = &facts[name].shape;
            let inherited = || {
                let mut known =
                    node.inputs.iter().enumerate().filter_map(|(index, x)| Some((index, *axes.get(x.as_str())?)));
                known.find_map(|(index, axis)| carried(&site, index, axis, shape))
            };
            let own = own_axis(&site, shape.len(), from_data.contains(node.inputs[0].as_str()));
            if let Some(axis) = own.or_else(inherited).filter(|&axis| axis < shape.len()) {
                axes.insert(name.as_str(), axis);
            }
            from_data.insert(name);
        }
    }
    axes
}

fn own_axis(site: &Site, rank: usize, data_comes_first: bool) -> Option<usize> {
    match site.node.op_type.as_str() {
        "Softmax" | "LogSoftmax" => site.axis(-1).ok(),
        "Conv" | "ConvTranspose" => Some(1),
        "Gemm" | "MatMul" | "FusedMatMul" => rank.checked_sub(if data_comes_first { 1 } else { 2 }),
        _ => None,
    }
}

/// Where `axis` of the input at `index` is in an output of this shape.
fn carried(site: &Site, index: usize, axis: usize, output: &[Dim]) -> Option<usize> {
    let (node, input): (&Node, _) = (site.node, &site.input(index).shape);
    match operators::role(node) {
        Role::Elementwise => (axis + output.len()).checked_sub(input.len()),
        _ if index > 0 && !node.is("Concat") => None,
        Role::Reshape => reshaped_axis(input, axis, output),
        _ if node.is("Transpose") => reshape::permutation(site).ok()?.iter().position(|&from| from == axis),
        _ if node.is("GatherND") => {
            let indexed =
                usize::try_from(node.int("batch_dims").unwrap_or(0)).ok()? + (*site.input(1).shape.last()?)?;
            (axis >= indexed).then(|| axis + output.len() - input.len())
        }
        _ if input.len() == output.len() => Some(axis),
        _ if node.is("Gather") => match axis.cmp(&site.axis(0).ok()?) {
            std::cmp::Ordering::Less => Some(axis),
            std::cmp::Ordering::Equal => None,
            std::cmp::Ordering::Greater => (axis + output.len()).checked_sub(input.len()),
        },
        _ if node.op_type.starts_with("Reduce") => {
            let removed = reduce::axes(site).ok()?;
            (!removed.contains(&axis)).then(|| axis - removed.iter().filter(|&&other| other < axis).count())
        }
        _ => None,
    }
}

/// An axis survives a reshape where its size does, with as many elements after it or before it.
pub fn reshaped_axis(input: &[Dim], axis: usize, output: &[Dim]) -> Option<usize> {
    let count = |dims: &[Dim]| dims.iter().copied().product::<Dim>();
    let equal = |a: &[Dim], b: &[Dim]| count(a).is_some() && count(a) == count(b);
    let aligned = |&at: &usize| equal(&input[axis + 1..], &output[at + 1..]) || equal(&input[..axis], &output[..at]);
    let same_size: Vec<usize> = (0..output.len()).filter(|&at| output[at] == input[axis]).collect();
    match same_size[..] {
        _ if input == output => Some(axis),
        [only] if input[axis] > Some(1) && count(&input[axis + 1..]).and(count(&output[only + 1..])).is_none() => {
            Some(only)
        }
        // `x.view(batch, -1)` after global pooling: the sizes are lost, but nothing else can be on the last axis.
        [] if output == [None, None] && axis == 1 && count(&input[2..]) == Some(1) => Some(1),
        _ => same_size.into_iter().find(aligned),
    }
}

#[cfg(test)]
mod tests {
    use qat_graph::Tensor;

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
        class_axes(&graph, &Facts::of(&graph).unwrap()).get("y").copied()
    }

    #[test]
    fn channels_are_followed_through_layout_changes() {
        let conv = node("c = Conv x filters");
        assert_eq!(axis_after(&[conv.clone(), node("y = Relu c")]), Some(1));
        assert_eq!(axis_after(&[conv.clone(), node("y = Transpose c").with("perm", vec![0, 2, 3, 1])]), Some(3));
        assert_eq!(axis_after(&[conv.clone(), node("y = Reshape c rows")]), Some(1));
        assert_eq!(axis_after(&[conv.clone(), node("y = ReduceMean c space").with("keepdims", 0)]), Some(1));
        assert_eq!(axis_after(&[conv.clone(), node("y = Softmax c").with("axis", 2)]), Some(2));
        assert_eq!(axis_after(&[node("y = MatMul x matrix")]), Some(3));
        assert_eq!(axis_after(&[conv, node("y = Reshape c mixed")]), None);
    }
}
