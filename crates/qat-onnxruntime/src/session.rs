//! One model, loaded in onnxruntime.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ort::session::{SessionInputValue, SessionOutputs};
use qat_base::{ErrorKind, WithKind};
use qat_graph::{Model, Tensor};
use tempfile::TempDir;

use crate::library::Library;
use crate::values::{to_tensor, to_value};

/// A tensor for each of a model's inputs, with that input's name.
pub type Inputs = Vec<(String, Tensor)>;

/// A model that onnxruntime has loaded under its default settings, for its CPU provider.
pub struct Session {
    inner: ort::session::Session,
    /// The copy of a model with external data, which onnxruntime may map and not read.
    _folder: Option<TempDir>,
}

impl Session {
    /// Loads a model file.
    pub fn of_file(library: &Library, path: &Path) -> Result<Self> {
        Self::load(library, |builder| builder.commit_from_file(path))
    }

    /// Loads the very bytes that a file of this model would have.
    pub fn of_model(library: &Library, model: &Model) -> Result<Self> {
        const DATA_NAME: &str = "model.onnx.data";
        let encoded = qat_onnx::encode_in_pieces(model, DATA_NAME)?;
        let Some(data) = &encoded.data else {
            let bytes = encoded.model.concat();
            return Self::load(library, |builder| builder.commit_from_memory(&bytes));
        };
        let copy = || {
            let folder = tempfile::tempdir()?;
            for (name, pieces) in [("model.onnx", &encoded.model), (DATA_NAME, data)] {
                let mut file = File::create(folder.path().join(name))?;
                pieces.iter().try_for_each(|piece| file.write_all(piece))?;
            }
            std::io::Result::Ok(folder)
        };
        let folder = copy().context("cannot copy the model to a temporary folder")?;
        Ok(Self {
            inner: Self::of_file(library, &folder.path().join("model.onnx"))?.inner,
            _folder: Some(folder),
        })
    }

    fn load(
        library: &Library,
        commit: impl FnOnce(
            &mut ort::session::builder::SessionBuilder,
        ) -> ort::Result<ort::session::Session>,
    ) -> Result<Self> {
        let inner = ort::session::Session::builder(&library.environment)
            .and_then(|mut builder| commit(&mut builder))
            .with_context(|| format!("onnxruntime {} cannot load it", library.version()))
            .with_kind(ErrorKind::Engine)?;
        Ok(Self {
            inner,
            _folder: None,
        })
    }

    /// Runs the whole model, and returns the outputs of these names.
    pub fn run(&mut self, inputs: &Inputs, names: &[&str]) -> Result<Vec<Tensor>> {
        let (outputs, _) = self.timed_run(inputs)?;
        let fetch = |name: &&str| {
            let value = outputs.get(name).context("onnxruntime does not return it");
            value
                .and_then(to_tensor)
                .with_context(|| format!("the output '{name}'"))
                .with_kind(ErrorKind::Engine)
        };
        names.iter().map(fetch).collect()
    }

    /// Runs the whole model, and returns how long that took, without any copying of ours.
    pub fn time(&mut self, inputs: &Inputs) -> Result<Duration> {
        Ok(self.timed_run(inputs)?.1)
    }

    fn timed_run(&mut self, inputs: &Inputs) -> Result<(SessionOutputs<'_>, Duration)> {
        let mut values = Vec::new();
        for (name, tensor) in inputs {
            let value = to_value(tensor)
                .with_context(|| format!("the input '{name}'"))
                .with_kind(ErrorKind::Engine)?;
            values.push((name.as_str(), SessionInputValue::from(value)));
        }
        let start = Instant::now();
        let outputs = self
            .inner
            .run(values)
            .context("onnxruntime cannot run it")
            .with_kind(ErrorKind::Engine)?;
        Ok((outputs, start.elapsed()))
    }
}
