//! The determinants and inverses of small matrices.

use anyhow::{Result, ensure};
use qat_expr::{DType, show_dims};

use super::Operator;
use crate::context::InferenceContext;
use crate::fact::Fact;
use crate::graph::Builder;
use crate::tensor::Tensor;

/// The largest matrix whose cofactors are computed. Their time grows with the fifth power of it.
const MAX_SIZE: usize = 16;

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("Det", 1..=1, infer)
        .evaluate(|ctx, dtype, shape| {
            let x = ctx.value(0)?;
            let size = x.shape()[shape.len()];
            let mut values = x.to_f64();
            let determinants = (0..shape.iter().product())
                .map(|index| eliminate(&mut values[index * size * size..], size));
            Ok(Tensor::from_reals(dtype, shape, determinants))
        })
        .gradient(|g, _| Ok(g.mul(&g.unsqueeze(&g.dy(), &[-2, -1]), &cofactors(&g.ctx, g)?))),
    Operator::composite("com.microsoft.Inverse", 1..=1, |ctx, b| {
        let rank = infer(ctx)?[0].rank() + 2;
        let adjugate = b.swap_axes(&cofactors(ctx, b)?, rank, rank - 2, rank - 1);
        let determinant = b.unsqueeze(&b.op("Det", &[ctx.name(0)]), &[-2, -1]);
        Ok(vec![b.div(&adjugate, &determinant)])
    }),
];

fn infer(ctx: &InferenceContext) -> Result<Vec<Fact>> {
    let x = ctx.float_input(0)?;
    let is_square = matches!(x.shape[..], [.., rows, columns] if rows.may_equal(columns));
    ensure!(
        is_square,
        "the shape {} holds no square matrices",
        show_dims(&x.shape)
    );
    Ok(vec![x.with_shape(x.shape[..x.rank() - 2].iter().copied())])
}

/// Returns the determinant of the matrix at the start of `values`, which it makes triangular.
fn eliminate(values: &mut [f64], size: usize) -> f64 {
    let mut determinant = 1.0;
    for column in 0..size {
        let magnitude = |row: &usize| values[row * size + column].abs();
        let best = (column..size).max_by(|a, b| magnitude(a).total_cmp(&magnitude(b)));
        if let Some(row) = best.filter(|&row| row != column) {
            (0..size).for_each(|at| values.swap(row * size + at, column * size + at));
            determinant = -determinant;
        }
        let pivot = values[column * size + column];
        if pivot == 0.0 {
            return 0.0;
        }
        determinant *= pivot;
        for row in column + 1..size {
            let factor = values[row * size + column] / pivot;
            for at in column..size {
                values[row * size + at] -= factor * values[column * size + at];
            }
        }
    }
    determinant
}

/// Writes each element's cofactor: the determinant of the matrix in which the element's row holds
/// only a 1, at its place. Unlike a formula with the inverse, that takes singular matrices too.
fn cofactors(ctx: &InferenceContext, b: &Builder) -> Result<String> {
    let size = ctx
        .input(0)
        .shape
        .last()
        .and_then(|size| size.known())
        .unwrap_or(0);
    ensure!(
        size <= MAX_SIZE,
        "its matrices have {size} rows, and at most {MAX_SIZE} can be inverted or trained through"
    );
    let x = ctx.name(0);
    let positions = b.range(&b.dim(x, -1));
    let is_same = b.op("Equal", &[&b.unsqueeze(&positions, &[1]), &positions]);
    let is_replaced = b.unsqueeze(&is_same, &[1, 3]);
    let units = b.unsqueeze(&b.cast(&is_same, DType::Float32), &[0, 2]);
    let matrices = b.op("Where", &[&is_replaced, &units, &b.unsqueeze(x, &[-4, -3])]);
    Ok(b.op("Det", &[&matrices]))
}
