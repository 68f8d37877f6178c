//! The core of every normalization layer: zero mean and unit variance over the last axes.
//!
//! As one operator it keeps only its result for the backward pass, where a composition would keep
//! every step.

use anyhow::{Result, ensure};
use qat_expr::Dim::Known;

use super::Declared::{Float, Int};
use super::broadcast::{agree, common_type};
use super::{Backward, Operator};
use crate::context::InferenceContext;
use crate::fact::Fact;
use crate::graph::{Attribute, Builder, Node};

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    // A row is all the axes from `axis` on, which counts from the end. Outputs: the result, and the
    // reciprocal of each row's standard deviation.
    Operator::new("qat.Standardize", 1..=1, |ctx| {
        Ok(vec![ctx.float_input(0)?.like(), per_row(ctx)?])
    })
    .outputs(2)
    .attributes(&[Int("axis"), Int("center"), Float("epsilon")])
    .gradient(|g, _| Ok(gradient(g)))
    .body(|node, b| Ok(body(node, b))),
    // Inputs: dy, and both outputs of Standardize.
    Operator::new("qat.StandardizeGrad", 3..=3, |ctx| {
        common_type(ctx.present())?;
        agree(&per_row(ctx)?.shape, &ctx.input(2).shape)?;
        Ok(vec![ctx.float_input(0)?.with_shape(agree(
            &ctx.input(0).shape,
            &ctx.input(1).shape,
        )?)])
    })
    .attributes(&[Int("axis"), Int("center")])
    .body(|node, b| {
        let [dy, y, inverse_deviation] = [0, 1, 2].map(|index| node.inputs[index].as_str());
        let along_y = b.mul(y, &row_mean(b, node, &b.mul(dy, y)));
        Ok(vec![b.mul(
            &b.sub(&centered(b, node, dy), &along_y),
            inverse_deviation,
        )])
    }),
];

/// The statistic by which a normalization divides.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Statistic {
    /// The mean is subtracted, and the rest is divided by its standard deviation.
    StandardDeviation,
    /// The mean stays, and the root mean square stands for the deviation.
    RootMeanSquare,
}

/// Standardizes `x` over its last `axes` axes. Returns the result, and the reciprocal of the
/// statistic.
pub fn standardize(
    b: &Builder,
    x: &str,
    axes: usize,
    statistic: Statistic,
    epsilon: f32,
) -> (String, String) {
    let attributes = [
        Attribute::new("axis", -(axes as i64)),
        Attribute::new("center", statistic == Statistic::StandardDeviation),
        Attribute::new("epsilon", epsilon),
    ];
    let outputs = b.multi("qat.Standardize", &[x], &attributes, 2);
    (outputs[0].clone(), outputs[1].clone())
}

/// Returns the first axis of a row, counted from the end.
fn first_axis(node: &Node) -> i64 {
    node.int("axis").unwrap_or(-1)
}

/// Returns the fact of a tensor that has one value for each row of the first input.
fn per_row(ctx: &InferenceContext) -> Result<Fact> {
    ensure!(first_axis(ctx.node) < 0, "its axis must count from the end");
    let x = ctx.input(0);
    let first = ctx.axis(-1)?;
    Ok(x.with_shape((0..x.rank()).map(|axis| {
        if axis < first {
            x.shape[axis]
        } else {
            Known(1)
        }
    })))
}

fn row_mean(b: &Builder, node: &Node, x: &str) -> String {
    b.reduce(
        "ReduceMean",
        x,
        &(first_axis(node)..0).collect::<Vec<_>>(),
        true,
    )
}

/// Subtracts the mean of each row, if the node centers.
fn centered(b: &Builder, node: &Node, x: &str) -> String {
    if node.flag("center") {
        b.sub(x, &row_mean(b, node, x))
    } else {
        x.into()
    }
}

fn body(node: &Node, b: &Builder) -> Vec<String> {
    let x = centered(b, node, &node.inputs[0]);
    let variance = row_mean(b, node, &b.mul(&x, &x));
    let epsilon = b.float(node.float("epsilon").unwrap_or(0.0));
    let deviation = b.op("Sqrt", &[&b.add(&variance, &epsilon)]);
    vec![b.div(&x, &deviation), b.op("Reciprocal", &[&deviation])]
}

fn gradient(g: &Backward) -> String {
    let node = g.ctx.node;
    let inverse_deviation = node.output(1).unwrap_or_default();
    let attributes = [
        ("axis", first_axis(node).into()),
        ("center", node.flag("center").into()),
    ];
    let through_result = g.op_with(
        "qat.StandardizeGrad",
        &[&g.dy(), g.y(), inverse_deviation],
        &attributes,
    );
    // Few losses depend on the second output too.
    let Some(Some(of_inverse)) = g.output_gradients.get(1) else {
        return through_result;
    };
    let width = g.div(&g.count(g.y()), &g.count(inverse_deviation));
    let factor = g.div(
        &g.mul(of_inverse, &g.mul(inverse_deviation, inverse_deviation)),
        &width,
    );
    g.sub(&through_result, &g.mul(g.y(), &factor))
}
