//! Keeps a table that also serves as the output layer's weight one tensor.
//!
//! A lookup takes one scale for all rows, and the layer needs one for each. So equalizing gives each
//! row a gain, which a Mul applies after both, and one scale then suits both.

use anyhow::Result;
use qat_graph::{DType, Node};

use crate::draft::Draft;
use crate::float_graph::FloatGraph;
use crate::placement::{NodeInput, Placement};
use crate::weights::RoundedWeight;

/// Returns the layer that multiplies by the rows of a lookup's table, if both can share 8-bit
/// levels and nothing else reads the table.
pub fn layer_of<'a>(float: &FloatGraph<'a>, placement: &Placement, id: &str) -> Option<&'a Node> {
    let lookup = float.use_def.producer(id)?;
    let table = lookup.input(0)?;
    let &[(first, _), (second, _)] = float.use_def.readers(table) else {
        return None;
    };
    let other = if first == lookup { second } else { first };
    let (layer, is_by_rows) = if other.is("Transpose") && other.ints("perm") != Some(&[0, 1]) {
        let layer = float.only_reader(other.output(0)?)?;
        (layer, layer.is("MatMul"))
    } else {
        (other, other.is("Gemm") && other.flag("transB"))
    };
    let spec = placement.weights.get(&NodeInput::of(layer, 1))?.spec;
    let is_tied = is_by_rows
        && layer.input(2).is_none()
        && float.read_counts[table] == 2
        && float.table_with_rows(lookup).is_some()
        && placement.tables.get(id) == Some(&DType::Int8)
        && spec.dtype == DType::Int8
        && spec.block_size == 0;
    is_tied.then_some(layer)
}

/// Gives each layer that is tied to a table one scale. The graph must have been equalized.
pub fn share_scales<'a>(float: &FloatGraph<'a>, placement: &mut Placement<'a>) {
    let lookups = placement.tables.keys();
    let layers = Vec::from_iter(lookups.filter_map(|id| layer_of(float, placement, id)));
    for layer in layers {
        placement.weights[&NodeInput::of(layer, 1)].spec.axis = None;
    }
}

/// Gives each tied table the levels that were chosen for its layer.
pub fn share_levels(draft: &Draft) -> Result<()> {
    for id in draft.placement.tables.keys() {
        let lookup = draft.node(id);
        if let Some(layer) = layer_of(draft.float, &draft.placement, id)
            && layer.inputs[1] != lookup.inputs[0]
            && draft.placement.weights[&NodeInput::of(layer, 1)]
                .spec
                .axis
                .is_none()
        {
            let grid = draft.placement.table_grid(lookup, draft.float)?;
            let of_layer = draft.weights.get(&layer.inputs[1], &grid);
            let of_table = RoundedWeight {
                levels: of_layer.levels.as_ref().map(|levels| levels.transposed()),
                correction: None,
                ..RoundedWeight::clone(&of_layer)
            };
            draft.weights.set(&lookup.inputs[0], of_table);
        }
    }
    Ok(())
}
