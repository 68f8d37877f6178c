//! Tests when attention becomes passes over its scores.

use qat_graph::{Builder, Graph, ValueInfo};

use super::*;
use crate::fusion::Fusions;

const HEADS: [usize; 4] = [2, 3, 10, 8];
const SCORES: usize = 2 * 3 * 10 * 10;
const LIMITS: AttentionLimits = AttentionLimits {
    max_head_size: 8,
    min_float_scores: SCORES,
};

/// Plans attention over the input `x`. `more` makes further outputs from the probabilities.
fn attention(limits: AttentionLimits, more: impl Fn(&Builder, &str) -> Vec<String>) -> Plan {
    let b = Builder::default();
    let scores = b.op("MatMul", &["x", &b.transpose("x", &[0, 1, 3, 2])]);
    let softmax = b.op("Softmax", &[&b.scaled(&scores, 0.5)]);
    let mut outputs = more(&b, &softmax);
    outputs.push(b.op("MatMul", &[&softmax, "x"]));
    let declare = |name: &String| ValueInfo::new(name, DType::Float32, []);
    let graph = Graph {
        nodes: b.take_nodes(),
        inputs: vec![ValueInfo::fixed("x", DType::Float32, &HEADS)],
        outputs: outputs.iter().map(declare).collect(),
        ..Graph::default()
    };
    let mut plan = Plan::new(&graph, &[&HEADS]).unwrap();
    plan.fuse(Fusions {
        chain_tensors: 12,
        max_row_length: usize::MAX,
        layers: true,
        attention: Some(limits),
        ..Fusions::default()
    });
    plan
}

/// Returns the number of sinks of each pass.
fn sinks(plan: &Plan) -> Vec<usize> {
    let passes = plan.steps.iter().filter_map(Step::score_pass);
    passes.map(|pass| pass.sinks.len()).collect()
}

fn stores_scores(plan: &Plan) -> bool {
    let mut slots = plan.steps.iter().flat_map(Step::touched);
    slots.any(|slot| plan.values[slot].count() == Some(SCORES))
}

#[test]
fn a_softmax_takes_a_pass_for_its_maximum_one_for_its_sum_and_one_for_its_product() {
    let plan = attention(LIMITS, |_, _| Vec::new());
    assert_eq!(sinks(&plan), [1, 1, 1]);
    assert!(!stores_scores(&plan));
}

#[test]
fn two_products_of_the_same_scores_share_a_pass() {
    let plan = attention(LIMITS, |b, softmax| {
        let other = b.op("MatMul", &[softmax, &b.op("Tanh", &["x"])]);
        vec![b.op("Transpose", &[&other])]
    });
    assert_eq!(sinks(&plan), [1, 1, 2]);
    // The reader of the first product has moved down with it.
    assert!(plan.steps.last().unwrap().node.is("Transpose"));
}

#[test]
fn scores_that_anything_else_needs_are_stored() {
    let as_output = attention(LIMITS, |_, softmax| vec![softmax.into()]);
    let summed_over_heads = attention(LIMITS, |b, softmax| {
        vec![b.reduce("ReduceSum", softmax, &[1], false)]
    });
    for plan in [as_output, summed_over_heads] {
        assert!(sinks(&plan).is_empty() && stores_scores(&plan));
    }
}

#[test]
fn wide_heads_and_few_float_scores_are_left_to_gemms() {
    let narrow = AttentionLimits {
        max_head_size: 7,
        ..LIMITS
    };
    let only_large = AttentionLimits {
        min_float_scores: SCORES + 1,
        ..LIMITS
    };
    for limits in [narrow, only_large] {
        assert!(sinks(&attention(limits, |_, _| Vec::new())).is_empty());
    }
}
