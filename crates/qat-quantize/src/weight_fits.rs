//! A cache of the weights' scales, which the check of the outputs and the writer both need.

use std::sync::{Mutex, PoisonError};

use qat_calibration::range::{Fit, Grid, fit_weight};
use qat_graph::Tensor;

use crate::rules::Rules;

/// Fits each weight once for each grid.
#[derive(Default)]
pub struct WeightFits(Mutex<Vec<Entry>>);

/// The fits of one weight on one grid.
struct Entry {
    name: String,
    grid: Grid,
    fits: Vec<Fit>,
}

impl WeightFits {
    /// Returns one fit for each scale of the weight that has this name.
    pub fn of(&self, name: &str, weight: &Tensor, grid: &Grid, rules: &Rules) -> Vec<Fit> {
        let entries = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(entry) = entries()
            .iter()
            .find(|entry| entry.name == name && entry.grid == *grid)
        {
            return entry.fits.clone();
        }
        let fits = fit_weight(weight, grid, rules.method_for(grid.spec.dtype));
        entries().push(Entry {
            name: name.into(),
            grid: *grid,
            fits: fits.clone(),
        });
        fits
    }
}
