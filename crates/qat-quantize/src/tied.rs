//! Keeps a table that also serves as the output layer's weight one tensor.
//!
//! A lookup takes one scale for all rows, and the layer needs one for each. So equalizing gives each
//! row a gain, which a Mul applies after both, and one scale then suits both.

use anyhow::Result;
use qat_graph::{DType, Node};

use crate::draft::Draft;
use crate::float_graph::FloatGraph;
use crate::placement::{MIN_TABLE_ELEMENTS, NodeInput, Placement};
use crate::weights::RoundedWeight;

/// Returns the layer that multiplies by the rows of a lookup's table, if only lookups read that
/// table otherwise.
fn layer_beside<'a>(float: &FloatGraph<'a>, id: &str) -> Option<&'a Node> {
    let lookup = float.use_def.producer(id)?;
    let (table, _) = float.table_with_rows(lookup)?;
    let lookups = float.lookups_of(table);
    let mut readers = float.use_def.readers(table).iter();
    let &(other, _) = readers.find(|(node, _)| !lookups.contains(node))?;
    let (layer, is_by_rows) = if other.is("Transpose") && other.ints("perm") != Some(&[0, 1]) {
        let layer = float.only_reader(other.output(0)?)?;
        (layer, layer.is("MatMul"))
    } else {
        (other, other.is("Gemm") && other.flag("transB"))
    };
    let is_only = float.read_counts[table] == lookups.len() + 1;
    (is_by_rows && is_only && layer.input(2).is_none()).then_some(layer)
}

/// Returns the layer that multiplies by the rows of a lookup's table, if that and all of the table's
/// lookups can share 8-bit levels, and nothing else reads the table.
pub fn layer_of<'a>(float: &FloatGraph<'a>, placement: &Placement, id: &str) -> Option<&'a Node> {
    let layer = layer_beside(float, id)?;
    let spec = placement.weights.get(&NodeInput::of(layer, 1))?.spec;
    let lookups = float.lookups_of(&float.use_def.producer(id)?.inputs[0]);
    let has_bytes =
        |own: &&Node| placement.tables.get(own.outputs[0].as_str()) == Some(&DType::Int8);
    let is_tied =
        lookups.iter().all(has_bytes) && spec.dtype == DType::Int8 && spec.block_size == 0;
    is_tied.then_some(layer)
}

/// Whether a layer multiplies by the rows of a table that is large enough to be quantized.
pub fn reads_table(float: &FloatGraph, layer: &Node) -> bool {
    let mut lookups = float.graph.nodes.iter().filter(|node| node.is("Gather"));
    float
        .weight(layer, 1)
        .is_some_and(|weight| weight.len() >= MIN_TABLE_ELEMENTS)
        && lookups.any(|lookup| layer_beside(float, &lookup.outputs[0]) == Some(layer))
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
