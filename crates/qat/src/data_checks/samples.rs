//! Finds, before the first step, the samples that would stop a run.

use anyhow::{Error, Result};
use qat_data::{NotFiniteSample, Order, Samples, fixed_batch_size};
use qat_ranks::Group;

use crate::scoring::Scoring;
use crate::{Dataset, Module};

/// Reads this rank's share of the samples, and has the model score any that is not finite.
pub fn check_training_samples(
    module: &mut Module,
    data: &Dataset,
    samples: &Samples,
    order: Order,
    steps: u64,
) -> Result<()> {
    // A run may be given more steps when it resumes, and a sample that is mended then would be a change of its data.
    // But decoding is slow, and the digest has already found every image that is not whole.
    let steps = if samples.are_image_files() { steps } else { u64::MAX };
    let suspects = samples.scan(&order.rows_within(steps), &|text| data.arrays.tell(text))?;
    let batch_size = fixed_batch_size(module.data_inputs()).unwrap_or(1).max(1);
    for suspect in suspects {
        let alone = Dataset { arrays: data.arrays.subset(&vec![suspect.row; batch_size]) };
        // One sample may fail for reasons that a run would not have, such as its weight of 0.
        if let Err(error) = module.score(&alone, Scoring { batch_size, metric: None, ranks: Group::alone() })
            && error.is::<NotFiniteSample>()
        {
            return Err(error);
        }
    }
    Ok(())
}

/// Adds to the error of a loss that is not finite where in the data it arose: in the one of these samples that is not
/// finite either, if there is one.
pub fn not_finite_loss(error: Error, samples: &Samples, rows: &[usize]) -> Error {
    let origin = samples.origin();
    match samples.scan(rows, &|_| {}).unwrap_or_default().into_iter().next() {
        Some(sample) => error.context(sample).context(origin.to_owned()),
        None => error.context(format!("{origin}, {}", samples.describe_rows(rows))),
    }
}
