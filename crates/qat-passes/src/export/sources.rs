//! The constants of the user's graph, with the new values that export gives them.

use std::collections::HashMap;

use qat_graph::{DType, Graph, Tensor};

use crate::constants::{replace_constants, writable_constants};

/// The least positive float16, which is 2⁻²⁴.
const MIN_FLOAT16: f64 = 1.0 / (1 << 24) as f64;
/// The greatest finite float16.
const MAX_FLOAT16: f64 = 65504.0;

/// Collects new values for the constants of a graph, in the types and shapes that they had.
pub struct SourceConstants<'a> {
    /// The graph, which keeps its old constants until [`SourceConstants::finish`].
    pub graph: &'a mut Graph,
    originals: HashMap<String, Tensor>,
    written: HashMap<String, Tensor>,
}

impl<'a> SourceConstants<'a> {
    /// Notes the constants that the graph has now.
    pub fn new(graph: &'a mut Graph) -> Self {
        Self {
            originals: writable_constants(graph),
            graph,
            written: HashMap::new(),
        }
    }

    /// Returns the value that a constant had before the export.
    pub fn original(&self, name: &str) -> Option<&Tensor> {
        self.originals.get(name)
    }

    /// Returns the nearest positive value of the type that this scale is stored in, as float32.
    pub fn storable_scale(&self, name: &str, scale: &Tensor) -> Tensor {
        let dtype = self.original(name).map_or(DType::Float32, Tensor::dtype);
        let limit = |value: f64| match dtype {
            DType::Float16 => value.clamp(MIN_FLOAT16, MAX_FLOAT16),
            _ => value.clamp(0.0, f64::MAX),
        };
        Tensor::from_reals(dtype, scale.shape(), scale.to_f64().into_iter().map(limit))
            .cast(DType::Float32)
    }

    /// Returns `value` in the type and shape of a constant, if that has as many elements.
    pub fn as_stored(&self, name: &str, value: &Tensor) -> Option<Tensor> {
        let original = self
            .original(name)
            .filter(|original| original.len() == value.len())?;
        // A float64 constant that has not changed keeps the digits that float32 lacks.
        if original.dtype() == DType::Float64 && original.to_f32() == value.to_f32() {
            return Some(original.clone());
        }
        Some(value.cast(original.dtype()).reshaped(original.shape()))
    }

    /// Whether writing this would undo an earlier write.
    pub fn would_conflict(&self, name: &str, value: &Tensor) -> bool {
        self.written
            .get(name)
            .is_some_and(|earlier| Some(earlier) != self.as_stored(name, value).as_ref())
    }

    /// Replaces the numbers of a constant, and keeps its type, shape and place in the file.
    pub fn write(&mut self, name: &str, value: &Tensor) {
        if let Some(stored) = self.as_stored(name, value) {
            self.written.insert(name.to_owned(), stored);
        }
    }

    /// Puts the new values in the graph.
    pub fn finish(self) {
        replace_constants(self.graph, &self.written);
    }
}
