//! Chooses one of the candidates for each matrix of a decoder, and makes the model of those.

use anyhow::Result;
use qat_base::Monitor;
use qat_calibration::widths::{LayerWidths, Width};
use qat_passes::analysis::AnalyzedModel;

use super::candidate::Candidate;
use super::decoder::Decoder;
use crate::choose::{Budget, Choice, summary};
use crate::meter::Meter;
use crate::options::FLOAT_LEVEL;
use crate::pipeline::{Quantized, choose_encoding};
use crate::rules::Rules;

/// A decoder whose matrices have been rounded, and the means to choose among the results.
pub struct Chooser<'a, 'r> {
    pub float: &'r AnalyzedModel,
    pub decoder: &'r Decoder<'a>,
    /// The candidates of each matrix, from the smallest up. One that stays float has none.
    pub candidates: &'r [Vec<Candidate>],
    pub rules: &'r Rules<'r>,
    pub meter: &'r Meter<'r>,
}

impl Chooser<'_, '_> {
    /// Fails if even the smallest candidates are over the limit on the size.
    pub fn ensure_smallest_fits(&self) -> Result<()> {
        self.with_budget(|budget| budget.spare_bytes().map(drop))
    }

    /// Returns the model that meets the budget best. It was calibrated on so many samples.
    pub fn choose(&self, samples: usize, monitor: &dyn Monitor) -> Result<Quantized> {
        let choice = self.with_budget(|budget| budget.meet())?;
        let chosen = self.chosen(&choice);
        let options = self.rules.options;
        for (matrix, candidate) in self.decoder.matrices.iter().zip(&chosen) {
            if let Some(candidate) = candidate
                && options.accuracy_level.is_none()
                && candidate.accuracy_level() == FLOAT_LEVEL
            {
                monitor.notice(&format!(
                    "the products with '{}' keep their inputs float, as onnxruntime's rounding of \
                     those would add {:.3} to the KL divergence; `accuracy_level=4` is faster",
                    matrix.name, candidate.input_error
                ));
            }
        }

        let products = self.decoder.sites.values().filter(|site| !site.is_lookup());
        let weights = products.filter_map(|site| site.matrices.last());
        let layers = weights.clone().count();
        let quantized_layers = weights.filter(|&&at| chosen[at].is_some()).count();
        if options.has_budget() {
            let types = chosen.iter().flatten().map(|own| own.packed.format.dtype);
            monitor.notice(&summary(types, layers - quantized_layers));
        }
        Ok(Quantized {
            model: self.model(&choice)?,
            layers,
            quantized_layers,
            activations: 0,
            samples,
            missing_kernels: self.rules.target.runs_in_float(self.rules.types),
            widths: Vec::new(),
        })
    }

    /// Shows `search` the budget, which knows only the matrices that have candidates.
    fn with_budget<T>(&self, search: impl FnOnce(&Budget) -> T) -> T {
        let width = |candidate: &Candidate| Width {
            dtype: candidate.packed.format.dtype,
            bytes: candidate.packed.bytes(),
            error: candidate.error,
        };
        let mut layers = Vec::new();
        let mut is_pinned = Vec::new();
        let all = self.decoder.matrices.iter().zip(self.candidates);
        for (matrix, candidates) in all.filter(|(_, candidates)| !candidates.is_empty()) {
            is_pinned.push(matrix.is_pinned);
            layers.push(LayerWidths {
                layer: matrix.name.clone(),
                widths: candidates.iter().map(width).collect(),
                chosen: 0,
                input_error: 0.0,
            });
        }
        search(&Budget {
            rules: self.rules,
            layers: &layers,
            is_pinned: &is_pinned,
            meter: self.meter,
            write: &|choice| self.model(choice),
        })
    }

    /// Returns the candidate that a budget's choice gives each matrix, or `None` for float.
    fn chosen(&self, choice: &Choice) -> Vec<Option<&Candidate>> {
        let mut widths = choice.iter();
        let all = self.candidates.iter();
        Vec::from_iter(all.map(|own| own.first().and_then(|_| own.get((*widths.next()?)?))))
    }

    fn model(&self, choice: &Choice) -> Result<AnalyzedModel> {
        let named_level = self.rules.options.accuracy_level;
        let chosen = self.chosen(choice).into_iter();
        let packed = Vec::from_iter(chosen.map(|candidate| {
            candidate.map(|own| (&own.packed, named_level.unwrap_or(own.accuracy_level())))
        }));
        let mut model = self.decoder.written(self.float.source(), &packed)?;
        choose_encoding(&mut model)?;
        Ok(self.float.with_source(model))
    }
}
