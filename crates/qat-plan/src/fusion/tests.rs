//! Tests which steps fusion leaves of small graphs.

use qat_expr::chain::{Chain, Store};
use qat_graph::{Attribute, Builder, DType, Graph, QuantSpec, QuantSpecExt, ValueInfo};

use super::*;
use crate::step::Step;

const SHAPE: [usize; 2] = [4, 4];

/// Returns the fused plan of a graph whose inputs `x`, `dy` and `w` are matrices.
fn fused(chain_tensors: usize, build: impl Fn(&Builder) -> Vec<String>) -> Plan {
    let b = Builder::default();
    let outputs = build(&b)
        .iter()
        .map(|name| ValueInfo::new(name, DType::Float32, []))
        .collect();
    let inputs = ["x", "dy", "w"]
        .map(|name| ValueInfo::fixed(name, DType::Float32, &SHAPE))
        .into();
    let graph = Graph {
        nodes: b.take_nodes(),
        inputs,
        outputs,
        ..Graph::default()
    };
    let mut plan = Plan::new(&graph, &[&SHAPE[..]; 3]).unwrap();
    plan.fuse(Fusions {
        chain_tensors,
        ..Fusions::default()
    });
    plan
}

/// Shows each step as its operator, or a chain as the number of its reads and a letter for each
/// write.
fn steps(plan: &Plan) -> Vec<String> {
    let letter = |store| match store {
        Store::Bf16 => 'h',
        Store::Each => 'e',
        Store::Packed => 'p',
        Store::Level => 'l',
        Store::PerRow => 'r',
        Store::Fold(_) => 'f',
    };
    let show = |step: &Step| match step.chain() {
        Some(chain) => {
            format!(
                "{}{}",
                chain.reads.len(),
                chain
                    .writes
                    .iter()
                    .map(|w| letter(w.store))
                    .collect::<String>()
            )
        }
        None => step.node.kind(),
    };
    plan.steps.iter().map(show).collect()
}

fn quantizer() -> Vec<Attribute> {
    QuantSpec::per_tensor(DType::UInt8).unwrap().to_attributes()
}

#[test]
fn a_chain_writes_only_what_others_read() {
    let plan = fused(8, |b| {
        let shared = b.op("Exp", &[&b.add("x", "w")]);
        vec![b.op("MatMul", &[&b.op("Tanh", &[&b.mul(&shared, "x")]), &shared])]
    });
    assert_eq!(steps(&plan), ["2ee", "MatMul"]);
}

#[test]
fn a_chain_does_not_move_past_its_reader_or_outgrow_the_device() {
    let around_a_gemm = |b: &Builder| {
        let first = b.op("Exp", &["x"]);
        vec![b.add(&first, &b.op("MatMul", &[&first, "w"]))]
    };
    assert_eq!(steps(&fused(8, around_a_gemm)), ["1e", "MatMul", "2e"]);
    assert_eq!(
        steps(&fused(3, |b| vec![b.add(&b.add("x", "w"), "dy")])),
        ["2e", "2e"]
    );
}

#[test]
fn a_quantizer_and_its_activation_save_one_mask() {
    let plan = fused(8, |b| {
        let positive = b.op("Relu", &["x"]);
        let scale = b.float(0.1);
        let zero = b.float(0.0);
        let y = b
            .multi(
                "qat.FakeQuant",
                &[&positive, &scale, &zero],
                &quantizer(),
                1,
            )
            .remove(0);
        let dy = b.op("MatMul", &[&y, "dy"]);
        let passed = b
            .multi(
                "qat.FakeQuantGrad",
                &[&dy, &positive, &scale, &zero],
                &quantizer(),
                1,
            )
            .remove(0);
        vec![b.only_where(&b.op("Greater", &[&positive, &zero]), &passed)]
    });
    assert_eq!(steps(&plan), ["1ep", "MatMul", "2e"]);
    assert!(plan.steps[2].reads().all(|slot| slot != plan.inputs[0]));
}

#[test]
fn sums_and_their_divisors_join_the_chain_that_makes_their_terms() {
    let plan = fused(8, |b| {
        let dx = b.mul("dy", "x");
        vec![
            b.op("MatMul", &[&dx, "w"]),
            b.div(&b.reduce("ReduceSum", &dx, &[0], false), &b.float(3.0)),
        ]
    });
    assert_eq!(steps(&plan), ["2ef", "MatMul"]);
    assert_eq!(
        plan.steps[0]
            .chain()
            .and_then(Chain::fold)
            .map(|fold| (fold.results(), fold.divisor)),
        Some((4, 3.0))
    );
}

#[test]
fn updates_become_one_step_that_may_work_in_place() {
    let update = |b: &Builder, weight| {
        b.op(
            "qat.SGD",
            &[&b.float(0.1), &b.int(1), &b.float(1.0), "dy", weight],
        )
    };
    let plan = fused(8, |b| vec![update(b, "x"), update(b, "w")]);
    assert_eq!(
        (steps(&plan), plan.updated_inputs()),
        (vec!["qat.SGD".into()], vec![(0, 0), (2, 1)])
    );
    let plan = fused(8, |b| {
        vec![update(b, "x"), update(b, "w"), b.op("Transpose", &["w"])]
    });
    assert_eq!(plan.updated_inputs(), [(0, 0)]);
}
