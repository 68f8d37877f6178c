//! Fixes the head size of a key-value cache whose declaration leaves it open.
//!
//! onnxruntime-genai's builder gives that axis a name. An empty cache can only be made, and the
//! graph only tried at made-up sizes, once the number is known.

use qat_graph::Dim::Known;
use qat_graph::operators::group_query::{GROUP_QUERY_ATTENTION, PAST};
use qat_graph::{Extent, Facts, Graph};

/// Gives each input that a GroupQueryAttention reads as its past the head size of that node.
pub fn fix(graph: &mut Graph) {
    if !graph
        .nodes
        .iter()
        .any(|node| node.is(GROUP_QUERY_ATTENTION))
    {
        return;
    }
    // Later stages report what cannot be inferred.
    let Ok(mut facts) = Facts::of_sources(graph) else {
        return;
    };
    for node in &graph.nodes {
        let Ok(outputs) = facts.infer(node) else {
            continue;
        };
        if !node.is(GROUP_QUERY_ATTENTION) {
            continue;
        }
        let heads = node.int("num_heads").unwrap_or(1) as usize;
        let Known(hidden) = outputs[0].shape[2] else {
            continue;
        };
        let caches = [node.input(PAST), node.input(PAST + 1)];
        for info in &mut graph.inputs {
            let last = info.shape.as_mut().and_then(|shape| shape.last_mut());
            if let Some(last) = last.filter(|_| caches.contains(&Some(&info.name))) {
                *last = Extent::Fixed(hidden / heads);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use qat_graph::{DType, ValueInfo};

    use super::*;
    use crate::testing::{graph, integers, node};

    #[test]
    fn a_named_head_size_becomes_a_number() {
        let attention = node("y = com.microsoft.GroupQueryAttention x _ _ past.0 past.1 last")
            .with("num_heads", 2)
            .with("kv_num_heads", 1);
        let constants = [("last", integers(DType::Int32, &[1], &[2]))];
        let mut graph = graph(&[3, 32], &constants, [attention]);
        for name in ["past.0", "past.1"] {
            let named = |name: &str| Extent::Named(name.into());
            let shape = [named("batch"), Extent::Fixed(1), named("p"), named("size")];
            graph
                .inputs
                .push(ValueInfo::new(name, DType::Float32, shape));
        }
        assert_eq!(graph.inputs[2].empty_cache_shape(5), None);
        fix(&mut graph);
        assert_eq!(graph.inputs[2].empty_cache_shape(5), Some(vec![5, 1, 0, 8]));
    }
}
