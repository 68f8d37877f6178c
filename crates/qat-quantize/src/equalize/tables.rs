//! Gives each row of a lookup table a gain of its own, so that one scale suits all rows.
//!
//! No quantizer with a scale for each row can follow a Gather. A second Gather, of the gains, and a
//! Mul do the same for 4 bytes a row.

use anyhow::Result;
use qat_calibration::range::{Grid, fit_weight};
use qat_graph::{DType, Node, QuantSpec, Tensor};

use super::rewrite::Rewrite;
use crate::rules::Rules;

/// Divides each row of the table that the `lookups` read by a gain, and multiplies their outputs by that.
/// The output of a layer that is `tied` to the table is multiplied too. If that layer's input has
/// been equalized, the columns first take its factors, which the lookups then undo.
pub fn add_gains(
    lookups: &[&Node],
    tied: Option<&Node>,
    dtype: DType,
    rules: &Rules,
    rewrite: &mut Rewrite,
) -> Result<()> {
    let name = &lookups[0].inputs[0];
    let factors = tied.and_then(|layer| rewrite.tied_factors.remove(&layer.outputs[0]));
    let column_gains = factors.map(|factors| {
        rewrite.update(name, |position, value| {
            value * factors[position % factors.len()]
        });
        let inverses = factors.iter().map(|factor| factor.recip()).collect();
        let inverses = Tensor::from_f32(&[factors.len()], inverses);
        rewrite.add_constant(&format!("{name}_column_gains"), inverses)
    });
    let table = rewrite.constant(name).clone();
    let by_row = Grid::symmetric(QuantSpec {
        axis: Some(0),
        ..QuantSpec::per_tensor(dtype)?
    });
    let scales: Vec<f32> = fit_weight(&table, &by_row, rules.method_for(dtype))
        .iter()
        .map(|fit| fit.scale)
        .collect();
    // The table keeps the size of its values, for which learning rates are chosen.
    let mean = scales.iter().map(|&scale| f64::from(scale)).sum::<f64>() / scales.len() as f64;
    let gains: Vec<f32> = scales.iter().map(|scale| scale / mean as f32).collect();
    let width = table.shape()[1];
    rewrite.update(name, |position, value| value / gains[position / width]);

    if let Some(layer) = tied {
        let by_channel = Tensor::from_f32(&[gains.len()], gains.clone());
        rewrite.add_mul_after(layer, by_channel);
    }
    let stored = rewrite.add_constant(
        &format!("{name}_gains"),
        Tensor::from_f32(&[gains.len(), 1], gains),
    );
    for lookup in lookups {
        restore_rows(lookup, &stored, column_gains.as_deref(), rewrite);
    }
    Ok(())
}

/// Multiplies the rows that a lookup takes by their `gains`, and by any gains of the columns.
fn restore_rows(lookup: &Node, gains: &str, column_gains: Option<&str>, rewrite: &mut Rewrite) {
    let output = &lookup.outputs[0];
    let rows = rewrite.names.fresh(&format!("{output}_rows"));
    let row_gains = rewrite.names.fresh(&format!("{output}_gains"));
    let gather = rewrite.named(Node::new(
        "Gather",
        &[gains, &lookup.inputs[1]],
        &[&row_gains],
    ));
    let mut after = vec![gather];
    let mut scaled = rows.clone();
    if let Some(gains) = column_gains {
        scaled = rewrite.names.fresh(&format!("{output}_columns"));
        after.push(rewrite.named(Node::new("Mul", &[&rows, gains], &[&scaled])));
    }
    after.push(rewrite.named(Node::new("Mul", &[&scaled, &row_gains], &[output])));
    let edit = rewrite.edit(lookup);
    edit.node.outputs[0] = rows;
    edit.after = after;
}
