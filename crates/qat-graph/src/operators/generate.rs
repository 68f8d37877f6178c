//! Operators that make a tensor from attributes and shapes.

use anyhow::{Context, Result, ensure};
use qat_expr::DType;

use super::Declared::{Float, Floats, Int, Ints, Value};
use super::Operator;
use super::broadcast::{common_type, stretched};
use crate::context::Site;
use crate::fact::Fact;
use crate::tensor::Tensor;

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("Constant", 0..=0, |site| {
        Ok(vec![Fact::constant(site.node.constant_value().context("it must have exactly one numeric value")?)])
    })
    .attributes(&[Value("value"), Float("value_float"), Floats("value_floats"), Int("value_int"), Ints("value_ints")])
    .zero_gradient(),
    Operator::new("Shape", 1..=1, infer_shape).attributes(&[Int("start"), Int("end")]).zero_gradient(),
    Operator::new("Size", 1..=1, |site| Ok(vec![Fact::integers(&[], vec![site.input(0).count().map(|n| n as i64)])]))
        .zero_gradient(),
    Operator::new("ConstantOfShape", 1..=1, |site| {
        Ok(vec![Fact::new(filler(site)?.dtype(), site.input(0).as_shape()?)])
    })
    .attributes(&[Value("value")])
    .evaluate(|site, _, shape| Ok(stretched(&filler(site)?, shape)))
    .zero_gradient(),
    Operator::new("Range", 3..=3, infer_range)
        .attributes(&[Int("stash_type")])
        .evaluate(evaluate_range)
        .zero_gradient(),
];

fn infer_shape(site: &Site) -> Result<Vec<Fact>> {
    let shape = &site.input(0).shape;
    let rank = shape.len() as i64;
    let bound = |name, default| {
        let axis = site.node.int(name).unwrap_or(default);
        let from_start = if axis < 0 { axis + rank } else { axis };
        from_start.clamp(0, rank) as usize
    };
    let sizes = shape.get(bound("start", 0)..bound("end", rank)).unwrap_or_default();
    Ok(vec![Fact::integers(&[sizes.len()], sizes.iter().map(|size| size.map(|size| size as i64)).collect())])
}

/// Returns the scalar with which a ConstantOfShape fills its output.
fn filler(site: &Site) -> Result<Tensor> {
    let value = site.node.tensor("value").cloned().unwrap_or_else(|| Tensor::scalar(0.0));
    ensure!(value.len() == 1, "its value has {} elements, but must have one", value.len());
    Ok(value.reshaped(&[]))
}

fn infer_range(site: &Site) -> Result<Vec<Fact>> {
    let dtype = common_type(site.present())?;
    ensure!(site.present().all(|fact| fact.count() == Some(1)), "its inputs must be single numbers");
    let known = |index| site.value(index).ok().map(|value| value.to_f64()[0]);
    let (Some(start), Some(limit), Some(step)) = (known(0), known(1), known(2)) else {
        return Ok(vec![Fact::new(dtype, [None])]);
    };
    ensure!(step != 0.0, "its step is 0");
    Ok(vec![Fact::fixed(dtype, &[((limit - start) / step).ceil() as usize])])
}

fn evaluate_range(site: &Site, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    let start = site.value(0)?.to_f64()[0];
    let step = site.value(2)?.to_f64()[0];
    Ok(Tensor::from_reals(dtype, shape, (0..shape[0]).map(|index| start + index as f64 * step)))
}
