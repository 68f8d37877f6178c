//! The rounded form of each weight, which choosing, the trials and the writer all read.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use qat_calibration::range::{Fit, Grid, fit_weight, parameter_tensors, storable};
use qat_calibration::widths::weight_bytes;
use qat_graph::{DType, QuantSpecExt, Tensor};

use crate::calibrate::min_scale;
use crate::float_graph::FloatGraph;
use crate::rules::Rules;

/// A weight on one grid.
#[derive(Clone)]
pub struct RoundedWeight {
    pub grid: Grid,
    /// One fit for each scale, as the file can hold it.
    pub fits: Vec<Fit>,
    /// The levels, unless each element simply takes its nearest.
    pub levels: Option<Tensor>,
    /// What the layer's bias must gain to go with those levels.
    pub correction: Option<BiasCorrection>,
}

/// The mean error of a rounded weight, which the layer's bias takes back.
#[derive(Clone)]
pub struct BiasCorrection {
    /// The name of the bias.
    pub bias: String,
    /// What each of its elements gains.
    pub offsets: Vec<f32>,
}

impl BiasCorrection {
    /// Returns the corrected values of the bias, as float32.
    pub fn applied_to(&self, bias: &Tensor) -> Tensor {
        let values = bias.to_f32();
        let corrected = values.iter().zip(&self.offsets).map(|(a, b)| a + b);
        Tensor::from_f32(bias.shape(), corrected.collect())
    }
}

impl RoundedWeight {
    /// Returns the float32 values that the levels of this `weight` stand for.
    pub fn values(&self, weight: &Tensor) -> Tensor {
        let spec = self.grid.spec;
        let scale_shape = spec.scale_shape(weight.shape());
        let [scale, zero_point] =
            parameter_tensors(&self.fits, &scale_shape, DType::Float32, spec.dtype);
        let levels = match &self.levels {
            Some(levels) => levels.clone(),
            None => spec.quantize(weight, &scale, &zero_point),
        };
        spec.dequantize(&levels, &scale, &zero_point)
    }

    /// Returns the size of the levels, the scales and the zero points of a weight of this length.
    pub fn bytes(&self, elements: usize) -> u64 {
        weight_bytes(self.grid.spec.dtype, elements, self.fits.len())
    }
}

/// The rounded weights of one float graph, by name and grid.
pub struct Weights<'a, 'r> {
    float: &'r FloatGraph<'a>,
    rules: &'r Rules<'r>,
    known: Mutex<HashMap<String, Vec<Arc<RoundedWeight>>>>,
}

impl<'a, 'r> Weights<'a, 'r> {
    /// Starts with every element of every weight at its nearest level.
    pub fn new(float: &'r FloatGraph<'a>, rules: &'r Rules<'r>) -> Self {
        Self {
            float,
            rules,
            known: Mutex::default(),
        }
    }

    fn known(&self) -> MutexGuard<'_, HashMap<String, Vec<Arc<RoundedWeight>>>> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the float values of a constant that the placement quantizes.
    pub fn float_values(&self, name: &str) -> &'a Tensor {
        self.float
            .constant(name)
            .expect("a placement quantizes only constants as weights")
    }

    /// Returns a weight on this grid. Its scales are fitted on the first request.
    pub fn get(&self, name: &str, grid: &Grid) -> Arc<RoundedWeight> {
        if let Some(known) = self.known().get(name)
            && let Some(found) = known.iter().find(|rounded| rounded.grid == *grid)
        {
            return Arc::clone(found);
        }
        let method = self.rules.method_for(grid.spec.dtype);
        let mut fits = fit_weight(self.float_values(name), grid, method);
        let float_type = self.float.float_type(name).unwrap_or(DType::Float32);
        let least = min_scale(grid, self.rules.target);
        for fit in &mut fits {
            fit.scale = storable(fit.scale.max(least), float_type);
        }
        let nearest = RoundedWeight {
            grid: *grid,
            fits,
            levels: None,
            correction: None,
        };
        self.set(name, nearest)
    }

    /// Makes this the form that a weight has on its grid.
    pub fn set(&self, name: &str, rounded: RoundedWeight) -> Arc<RoundedWeight> {
        let rounded = Arc::new(rounded);
        let mut known = self.known();
        let forms = known.entry(name.into()).or_default();
        forms.retain(|other| other.grid != rounded.grid);
        forms.push(Arc::clone(&rounded));
        rounded
    }
}
