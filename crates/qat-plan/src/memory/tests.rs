//! Tests the layouts and the arena of small graphs.

use std::ops::{Range, RangeInclusive};

use qat_graph::{Attribute, Builder, DType, Graph, QuantSpec, QuantSpecExt, ValueInfo};

use super::*;

const IMAGE: [usize; 4] = [2, 8, 6, 6];
const WEIGHT: [usize; 4] = [8, 8, 1, 1];

/// Plans a graph whose inputs are the image `x` and the weight `w`.
fn planned(build: impl Fn(&Builder) -> String) -> (Plan, Memory) {
    let b = Builder::default();
    let outputs = vec![ValueInfo::new(&build(&b), DType::Float32, [])];
    let inputs = vec![
        ValueInfo::fixed("x", DType::Float32, &IMAGE),
        ValueInfo::fixed("w", DType::Float32, &WEIGHT),
    ];
    let graph = Graph {
        nodes: b.take_nodes(),
        inputs,
        outputs,
        ..Graph::default()
    };
    let mut plan = Plan::new(&graph, &[&IMAGE, &WEIGHT]).unwrap();
    let limits = Fusions {
        chain_tensors: 12,
        max_row_length: usize::MAX,
        rows_anywhere: true,
        layers: true,
        levels: true,
        ..Fusions::default()
    };
    plan.fuse(limits);
    let memory = Memory::plan(&mut plan, limits);
    (plan, memory)
}

/// Returns each step's operator. A copy is called Transpose.
fn kinds(plan: &Plan) -> Vec<&str> {
    plan.steps
        .iter()
        .map(|step| step.node.op_type.as_str())
        .collect()
}

fn quantized(b: &Builder, x: &str) -> String {
    let attributes = QuantSpec::per_tensor(DType::UInt8).unwrap().to_attributes();
    b.multi(
        "qat.FakeQuant",
        &[x, &b.float(0.1), &b.float(0.0)],
        &attributes,
        1,
    )
    .remove(0)
}

#[test]
fn convolutions_stay_channels_last_between_the_two_ends() {
    let (plan, memory) =
        planned(|b| b.op("Conv", &[&b.op("Tanh", &[&b.op("Conv", &["x", "w"])]), "w"]));
    assert_eq!(kinds(&plan), ["Transpose", "Conv", "Conv", "Transpose"]);
    assert!(memory.views[plan.steps[1].results[0]].is_dense_in(&[0, 2, 3, 1]));
    assert!(memory.views[plan.outputs[0]].is_dense_in(&[0, 1, 2, 3]));
}

#[test]
fn a_split_is_a_view_and_a_concat_stays_channels_last() {
    let (plan, _) = planned(|b| {
        let map = b.op("Conv", &["x", "w"]);
        let halves = b.multi(
            "Split",
            &[&map, &b.ints(&[4, 4])],
            &[Attribute::new("axis", 1)],
            2,
        );
        let [first, second] = [0, 1].map(|half| b.op("Tanh", &[&halves[half]]));
        b.op("Conv", &[&b.concat(&[&second, &first], 1), "w"])
    });
    let expected = [
        "Transpose",
        "Conv",
        "Tanh",
        "Tanh",
        "Concat",
        "Conv",
        "Transpose",
    ];
    assert_eq!(kinds(&plan), expected);
}

#[test]
fn only_bytes_pass_between_quantized_layers() {
    let (plan, memory) = planned(|b| {
        let weight = quantized(b, "w");
        let hidden = b.op("Relu", &[&b.op("Conv", &[&quantized(b, "x"), &weight])]);
        b.op("Conv", &[&quantized(b, &hidden), &weight])
    });
    let layers: Vec<_> = plan
        .steps
        .iter()
        .filter(|step| step.layer().is_some())
        .collect();
    assert!(
        layers
            .iter()
            .all(|step| step.layer().unwrap().levels.iter().all(Option::is_some))
    );
    assert_eq!(layers[0].results, [layers[1].operand(0).unwrap()]);
    assert_eq!(memory.views[layers[0].results[0]].element, Element::Byte);
}

#[test]
fn transposes_and_reshapes_before_a_gemm_are_views() {
    let (plan, _) = planned(|b| {
        let rows = b.reshape("x", &b.ints(&[2, 8, 36]));
        b.op(
            "Softmax",
            &[&b.op("MatMul", &[&rows, &b.transpose(&rows, &[0, 2, 1])])],
        )
    });
    assert_eq!(kinds(&plan), ["MatMul"]);
}

#[test]
fn values_share_bytes_unless_they_live_together() {
    // Each layer is also read a few layers later, and there are more values than get packed.
    let (plan, memory) = planned(|b| {
        let mut values = vec!["x".to_owned()];
        for index in 0..2200_usize {
            let earlier = &values[index.saturating_sub(if index % 90 == 89 {
                85
            } else {
                index * index % 5
            })];
            values.push(b.add(&b.op("Conv", &[&values[index], "w"]), earlier));
        }
        values.remove(2200)
    });
    struct Placement {
        steps: RangeInclusive<usize>,
        bytes: Range<usize>,
    }
    let placement = |slot: Slot| {
        let first = plan
            .steps
            .iter()
            .position(|step| step.results.contains(&slot))?;
        let last = plan
            .steps
            .iter()
            .rposition(|step| step.reads().any(|read| memory.views[read].storage == slot))?;
        let offset = memory.offsets[slot]?;
        Some(Placement {
            steps: first..=last,
            bytes: offset..offset + memory.views[slot].bytes(),
        })
    };
    let placements: Vec<_> = (0..plan.values.len()).filter_map(placement).collect();
    assert!(
        placements.len() >= 2200 && memory.arena_bytes <= 16 * 4 * IMAGE.iter().product::<usize>()
    );
    for (index, a) in placements.iter().enumerate() {
        for b in &placements[..index] {
            let live_apart = a.steps.end() < b.steps.start() || b.steps.end() < a.steps.start();
            let lie_apart = a.bytes.end <= b.bytes.start || b.bytes.end <= a.bytes.start;
            assert!(
                live_apart || lie_apart,
                "bytes {:?} in steps {:?}",
                a.bytes,
                a.steps
            );
        }
    }
}
