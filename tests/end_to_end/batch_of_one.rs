//! Tests that a model exported at batch size 1 gives each sample of a larger batch the result that
//! the sample gets alone.

use qat_graph::{Extent, Node, Tensor};

use crate::support::{Opened, assert_close, batch, bytes, model, node, noise, options, run};

/// Asserts that a model with the nodes `middle` keeps its samples apart, and trains at any batch
/// size. They must compute `z` from `x2`, of shape `[1, 4, 6]`, or `rows`, of shape `[4, 6]`.
fn check(middle: &[Node]) {
    let integers: [(_, &[i64]); 6] = [
        ("zero", &[0]),
        ("flat", &[1, -1]),
        ("twice", &[2, 1]),
        ("last", &[-1]),
        ("start", &[-99]),
        ("picks", &[3, 0]),
    ];
    let mut constants = integers
        .map(|(name, values)| (name, Tensor::vector(values)))
        .to_vec();
    constants.extend([
        ("gain", noise(&[6])),
        ("token", noise(&[1, 6])),
        ("table", noise(&[4, 6])),
        ("update", noise(&[2, 6])),
        ("tuples", Tensor::from_i64(&[2, 2], vec![0, 2, 0, 1])),
        ("first", Tensor::from_i64(&[], vec![0])),
        ("step", Tensor::from_i64(&[], vec![1])),
    ]);
    let head = ["x2 = Mul x gain", "rows = Squeeze x2 zero"].map(node);
    let mut source = model(
        &[4, 6],
        &constants,
        [&head, middle, &[node("y = Reshape z flat")]].concat(),
    );
    source.graph.inputs[0].shape.as_mut().unwrap()[0] = Extent::Fixed(1);

    let all = noise(&[3, 4, 6]);
    let alone = |row: usize| {
        run(
            &source,
            &batch(&[("x", all.take(&[1, 4, 6], row * 24..(row + 1) * 24))]),
        )
    };
    let expected: Vec<f32> = (0..3).flat_map(alone).collect();
    assert_close(
        &middle[0].describe(),
        &run(&source, &batch(&[("x", all)])),
        &expected,
        1e-6,
        0.0,
    );
    let options = options(|options| options.loss.kind = qat::Loss::Mse);
    assert_eq!(
        Opened::new(&bytes(&source), &options).summary.inputs[0].shape[0],
        None,
        "{}",
        middle[0].describe()
    );
}

#[test]
fn work_along_the_axis_of_the_samples_stays_within_each() {
    check(&[node("z = Concat token rows").with("axis", 0)]);
    check(&[node("z = Tile rows twice")]);
    check(&[node("z = Slice x2 last start zero last")]);
    check(&[node("z = Slice rows last start zero last")]);
    check(&[node("z = Softmax rows").with("axis", 0)]);
    check(&[node("z = ReduceMean rows zero")]);
    check(&[node("z = Add rows table")]);
    check(&[node("t = Transpose rows"), node("z = MatMul t rows")]);
}

#[test]
fn indices_address_their_own_sample() {
    check(&[node("z = Gather rows picks")]);
    check(&[node("best = ArgMax rows"), node("z = Gather rows best")]);
    check(&[node("z = GatherND x2 tuples")]);
    check(&[node("z = ScatterND x2 tuples update")]);
}

#[test]
fn positions_count_within_a_sample() {
    let positions = [
        "sizes = Shape rows",
        "length = Gather sizes first",
        "counted = Range first length step",
    ];
    let rest = [
        node("column = Unsqueeze counted last"),
        node("real = Cast column").with("to", 1),
        node("z = Add rows real"),
    ];
    check(&[positions.map(node), rest].concat());
}

#[test]
fn a_first_axis_that_varies_may_be_pooled_on_purpose() {
    let mut source = model(&[1], &[], [node("y = ReduceSum x zero")]);
    source.graph.set_constant("zero", Tensor::vector(&[0]));
    assert_eq!(
        run(
            &source,
            &batch(&[("x", Tensor::from_f32(&[2, 1], vec![1.0, 2.0]))])
        ),
        [3.0]
    );
}
