//! Traces a loss that is NaN or infinite back to a sample.

use anyhow::Error;
use qat_base::Silent;
use qat_data::Samples;

/// Adds to the error of a loss that is not finite where in the data it arose.
///
/// That is the first of these rows that is not finite either, or else all of them.
pub fn locate_not_finite_loss(error: Error, samples: &Samples, rows: &[usize]) -> Error {
    let origin = samples.origin();
    match samples
        .scan(rows, &Silent)
        .unwrap_or_default()
        .into_iter()
        .next()
    {
        Some(sample) => error.context(sample).context(origin.to_owned()),
        None => error.context(format!("{origin}, {}", samples.describe_rows(rows))),
    }
}
