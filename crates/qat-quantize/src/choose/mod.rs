//! Chooses the type of each quantizer from its effect.
//!
//! `table` lists the types that each weight may get. `harmful` mends the few quantizers that ruin
//! the results, and `budget` meets a limit on size or on the score.

mod budget;
mod harmful;
mod table;

use anyhow::Result;
use qat_base::Monitor;
use qat_calibration::widths::LayerWidths;
use qat_passes::analysis::AnalyzedModel;

use crate::draft::{Draft, WeightRead};
use crate::judge::{Effects, Judge};
use crate::meter::Meter;
pub use budget::{Budget, Choice, summary};
use harmful::mend_harmful;
use table::WidthTable;
pub use table::weight_options;

/// The means to choose the types of a draft's quantizers.
pub struct Chooser<'a, 'r> {
    /// Each read of a weight, with each grid that it has been rounded to.
    pub options: &'r [WeightRead<'a>],
    /// Runs trials, unless the model has no results to compare.
    pub judge: Option<&'r Judge<'r>>,
    pub meter: &'r Meter<'r>,
    /// Turns a draft into the model that would be written.
    pub write: &'r dyn Fn(&Draft) -> Result<AnalyzedModel>,
    pub monitor: &'r dyn Monitor,
}

impl<'a> Chooser<'a, '_> {
    /// Gives each quantizer its final type. Returns each layer with the types that it could have,
    /// if the meter asks for those.
    pub fn choose(
        &self,
        draft: &mut Draft<'a, '_>,
        mut effects: Effects<'a>,
    ) -> Result<Vec<LayerWidths>> {
        let rules = draft.rules;
        let has_budget = rules.options.has_budget();
        if has_budget {
            // What still harms the results at the widest types is not the budget's doing.
            WidthTable::new(draft, self.options, &effects)?
                .pinned()
                .choose_widest(draft)?;
        }
        if let Some(judge) = self.judge {
            for notice in mend_harmful(draft, &mut effects, judge)? {
                self.monitor.notice(&notice);
            }
        }
        if has_budget {
            let table = WidthTable::new(draft, self.options, &effects)?.pinned();
            let budget = Budget {
                rules,
                layers: &table.layers,
                is_pinned: &table.is_pinned,
                meter: self.meter,
                write: &|choice| (self.write)(&table.apply(draft, choice)?),
            };
            let choice = budget.meet()?;
            *draft = table.apply(draft, &choice)?;
            let kept = table.layers.iter().zip(choice);
            let types = kept.filter_map(|(layer, width)| Some(layer.widths[width?].dtype));
            let float_layers = draft.placement.layers.len() - draft.placement.quantized_layers();
            self.monitor.notice(&summary(types, float_layers));
        }
        if !self.meter.lists_widths {
            return Ok(Vec::new());
        }
        Ok(WidthTable::new(draft, self.options, &effects)?.layers)
    }
}
