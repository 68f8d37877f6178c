//! One call of `quantize`, `finetune`, `evaluate` or `inspect`.

use std::ffi::OsString;
use std::sync::Arc;

use pyo3::prelude::*;
use qat_cli::Frontend;

use crate::error::{Kind, raise, without_panic};
use crate::keywords::{Value, definition, with_keywords, words};
use crate::listener::{Listener, Raised};

/// A command whose keywords have been checked.
#[pyclass(frozen)]
pub struct Call {
    command: String,
    words: Vec<OsString>,
}

#[pymethods]
impl Call {
    #[new]
    fn new(command: String, model: OsString, keywords: Vec<(String, Value)>) -> PyResult<Self> {
        let flags = definition(&command)?;
        let mut all = vec![command.as_str().into()];
        for (keyword, value) in &keywords {
            all.extend(words(&flags, keyword, value)?);
        }
        all.extend(["--".into(), model]);
        let call = Self {
            command,
            words: all,
        };
        call.parsed()?;
        Ok(call)
    }

    /// Returns how many samples of `data` it can use, unless it takes all.
    fn samples_needed(&self) -> PyResult<Option<usize>> {
        Ok(self.parsed()?.samples_needed())
    }

    /// Does the work, and returns its result as JSON and as text.
    fn run(
        &self,
        py: Python,
        display: Py<PyAny>,
        metric: Option<Py<PyAny>>,
    ) -> PyResult<(String, String)> {
        let call = self.parsed()?;
        let raised = Raised::default();
        let frontend: Arc<dyn Frontend> = Arc::new(Listener {
            display,
            metric: metric.map(Arc::new),
            raised: raised.clone(),
        });
        let outcome = without_panic(py, || {
            call.run(&frontend).map_err(|error| {
                let kind = error.downcast_ref().map(qat::Error::kind);
                (kind.unwrap_or(Kind::InvalidOption), error.to_string())
            })
        })?;
        if let Some(exception) = raised.take() {
            return Err(exception);
        }
        let answer = outcome.map_err(|(kind, message)| raise(kind, message))?;
        Ok((answer.json, answer.text))
    }
}

impl Call {
    fn parsed(&self) -> PyResult<qat_cli::Call> {
        qat_cli::Call::parse(self.words.clone()).or_else(|error| {
            // The paragraphs after the first tell how to use a command line.
            let text = error.to_string();
            let first = text.split("\n\n").next().unwrap_or_default();
            let words = Vec::from_iter(first.trim_start_matches("error: ").split_whitespace());
            let message = with_keywords(&definition(&self.command)?, &words.join(" "));
            Err(raise(Kind::InvalidOption, message))
        })
    }
}
