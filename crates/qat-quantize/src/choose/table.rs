//! The types that each weight may get, and the table of what each costs.

use anyhow::Result;
use indexmap::IndexMap;
use qat_calibration::widths::{LayerWidths, Width};
use qat_graph::DType;
use qat_targets::layers::is_layer;

use super::budget::Choice;
use crate::draft::{Candidate, Draft, WeightRead};
use crate::judge::Effects;

/// Lists each read of a weight with its own grid, and then with any other that it could get.
pub fn weight_options<'a>(draft: &Draft<'a, '_>) -> Result<Vec<WeightRead<'a>>> {
    let reads = draft.weight_reads()?;
    let mut options = reads.clone();
    for read in reads {
        let own = read.grid.spec.dtype;
        let other = if own.bits() < 8 {
            DType::Int8
        } else if own == DType::Int8 && can_narrow(draft, read) {
            DType::Int4
        } else {
            continue;
        };
        options.push(WeightRead {
            grid: draft.grid_for(read, other)?,
            ..read
        });
    }
    Ok(options)
}

/// Whether the target runs an int8 weight as well with 4 bits.
fn can_narrow(draft: &Draft, read: WeightRead) -> bool {
    if draft.placement.tables.contains_key(read.input.node) {
        return draft.float.own_table(read.input.node).is_some()
            && draft.rules.target.can_narrow(draft.rules.types);
    }
    is_layer(draft.node(read.input.node))
        && draft.float.use_def.readers(read.name).len() == 1
        && draft
            .rules
            .target
            .can_narrow(draft.types_for(read, DType::Int8))
}

/// The weights of a draft's layers and lookups, each with the types that it may get.
pub struct WidthTable<'a> {
    /// The name of each weight.
    pub weights: Vec<&'a str>,
    pub layers: Vec<LayerWidths>,
    /// Whether the user has named the type of each.
    pub is_pinned: Vec<bool>,
}

impl<'a> WidthTable<'a> {
    /// Lists the weights that a draft quantizes, with their `options`.
    pub fn new(
        draft: &Draft<'a, '_>,
        options: &[WeightRead<'a>],
        effects: &Effects<'a>,
    ) -> Result<Self> {
        let mut by_weight: IndexMap<&str, Vec<Width>> = IndexMap::new();
        for read in options {
            let elements = draft.weights.float_values(read.name).len();
            by_weight.entry(read.name).or_default().push(Width {
                dtype: read.grid.spec.dtype,
                bytes: draft.weights.get(read.name, &read.grid).bytes(elements),
                error: effects.of_weight(read),
            });
        }
        let mut table = Self {
            weights: Vec::new(),
            layers: Vec::new(),
            is_pinned: Vec::new(),
        };
        for read in draft.weight_reads()? {
            let node = draft.node(read.input.node);
            if !is_layer(node) && !draft.placement.tables.contains_key(read.input.node) {
                continue;
            }
            let Some(mut widths) = by_weight.swap_remove(read.name) else {
                continue;
            };
            widths.sort_by_key(|width| width.dtype.bits());
            widths.dedup_by_key(|width| width.dtype);
            let is_chosen = |width: &Width| width.dtype == read.grid.spec.dtype;
            let input = node.inputs[0].as_str();
            let readers = draft.float.use_def.readers(input).iter();
            let sharing = readers.filter(|(node, _)| is_layer(node)).count();
            let input_error = if draft.placement.activations.contains_key(input) {
                let owner = draft.placement.range_owner(input);
                effects.activations.get(owner).copied().unwrap_or(0.0)
            } else {
                0.0
            };
            table.weights.push(read.name);
            table.is_pinned.push(
                draft.rules.options.weights.is_some()
                    || draft.is_chosen_by_user(Candidate::Weight(read.name)),
            );
            table.layers.push(LayerWidths {
                layer: if node.name.is_empty() {
                    read.name
                } else {
                    &node.name
                }
                .into(),
                chosen: widths.iter().position(is_chosen).unwrap_or(0),
                widths,
                input_error: input_error / sharing.max(1) as f64,
            });
        }
        Ok(table)
    }

    /// Takes all other types from each weight whose type the user has named.
    pub fn pinned(mut self) -> Self {
        for (layer, &is_pinned) in self.layers.iter_mut().zip(&self.is_pinned) {
            if is_pinned {
                layer.widths = vec![layer.widths[layer.chosen]];
                layer.chosen = 0;
            }
        }
        self
    }

    /// Returns the draft that the table was made of, with these types.
    pub fn apply<'d, 'r>(&self, draft: &Draft<'d, 'r>, choice: &Choice) -> Result<Draft<'d, 'r>> {
        let mut draft = draft.clone();
        for ((name, layer), width) in self.weights.iter().zip(&self.layers).zip(choice) {
            match *width {
                Some(width) if width == layer.chosen => {}
                Some(width) => draft.set_weight_type(name, layer.widths[width].dtype)?,
                None => draft.drop_layers(name)?,
            }
        }
        Ok(draft)
    }

    /// Gives each weight of the draft that the table was made of its widest type.
    pub fn choose_widest(&self, draft: &mut Draft) -> Result<()> {
        for (name, layer) in self.weights.iter().zip(&self.layers) {
            if let Some(widest) = layer.widths[layer.chosen + 1..].last() {
                draft.set_weight_type(name, widest.dtype)?;
            }
        }
        Ok(())
    }
}
