//! A metric of the user's own.

use std::fmt;
use std::sync::Arc;

use qat_base::ErrorKind;

use crate::batch::Batch;

/// The function behind [`Metric::Custom`](crate::Metric::Custom).
/// [`Dataset::with_metric`](crate::Dataset::with_metric) gives it to the data that is scored.
#[derive(Clone)]
pub struct MetricFunction(pub(crate) qat_data::MetricFunction);

impl MetricFunction {
    /// Wraps a function that takes the model's outputs for all scored samples, and then their inputs,
    /// their `labels` or `target`, and each one's `sample_index` in the data.
    ///
    /// It returns a score that is higher for a better model, or `None` to cancel the job.
    ///
    /// ```
    /// # let mnist = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../artifacts/mnist");
    /// let share_of_sevens = qat::MetricFunction::new(|_outputs, data| {
    ///     let labels = data.get("labels")?.to_i64();
    ///     Some(labels.iter().filter(|&&label| label == 7).count() as f64 / labels.len() as f64)
    /// });
    /// let digits = qat::Dataset::open(mnist.join("t10k-images-idx3-ubyte.gz"))?.with_metric(share_of_sevens);
    /// let mut options = qat::EvalOptions::default();
    /// options.metric = Some(qat::Metric::Custom);
    /// let scores = qat::evaluate(mnist.join("model.onnx"), &digits, &qat::Device::auto()?, &options)?;
    /// assert!((scores.value - 0.1).abs() < 0.02);
    /// # Ok::<(), qat::Error>(())
    /// ```
    pub fn new(score: impl Fn(&Batch, &Batch) -> Option<f64> + Send + Sync + 'static) -> Self {
        Self(qat_data::MetricFunction(Arc::new(move |outputs, data| {
            score(&Batch::from_tensors(outputs), &Batch::from_tensors(data))
                .ok_or_else(|| ErrorKind::Cancelled.error("cancelled by the metric"))
        })))
    }
}

impl fmt::Debug for MetricFunction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
