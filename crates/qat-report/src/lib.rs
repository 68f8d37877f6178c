//! What `inspect` and the HTML report show: a model's quantizers and parameters, how a run went,
//! and where the model loses most.
//!
//! Internal to `qat`, which makes the summaries public. The rest has no stable API.

mod chart;
mod contents;
mod page;
pub mod scorecard;
pub mod summary;
mod tradeoff;

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};

pub use contents::Report;

impl Report<'_> {
    /// Measures the model, and writes the report as one HTML file.
    pub fn write(&self, out: &Path) -> Result<()> {
        let html = page::render(self, &self.measure()?);
        qat_store::write_file(out, |file| {
            file.write_all(html.as_bytes()).context("the report")
        })
    }
}
