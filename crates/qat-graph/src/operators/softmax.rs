//! Softmax and LogSoftmax.

use anyhow::Result;

use super::Declared::Int;
use super::{Backward, Operator};

const fn along_axis(kind: &'static str) -> Operator {
    Operator::new(kind, 1..=1, |site| {
        site.axis(-1)?;
        Ok(vec![site.float_input(0)?.like()])
    })
    .attributes(&[Int("axis")])
}

pub const OPERATORS: &[Operator] = &[
    along_axis("Softmax").gradient(|g, _| Ok(g.mul(g.y(), &g.sub(&g.dy(), &total(g, &g.mul(&g.dy(), g.y()))?)))),
    along_axis("LogSoftmax").gradient(|g, _| Ok(g.sub(&g.dy(), &g.mul(&g.op("Exp", &[g.y()]), &total(g, &g.dy())?)))),
];

fn total(g: &Backward, value: &str) -> Result<String> {
    Ok(g.reduce("ReduceSum", value, &[g.site.axis(-1)? as i64], true))
}
