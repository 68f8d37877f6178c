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
use budget::Budget;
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
    /// Gives each quantizer its final type. Returns each layer with the types that it could have.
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
        let table = WidthTable::new(draft, self.options, &effects)?;
        if !has_budget {
            return Ok(table.layers);
        }

        let budget = Budget {
            max_bytes: rules.max_bytes,
            max_drop: rules.options.max_drop,
            meter: self.meter,
            write: self.write,
        };
        *draft = budget.meet(draft, &table.pinned())?;
        let table = WidthTable::new(draft, self.options, &effects)?;
        let float_layers = draft.placement.layers.len() - draft.placement.quantized_layers();
        self.monitor.notice(&table.summary(float_layers));
        Ok(table.layers)
    }
}
