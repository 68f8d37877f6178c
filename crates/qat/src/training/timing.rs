//! The time of a training step, and where it goes.

use std::path::Path;

use qat_base::ErrorKind;
use qat_ranks::Group;
use qat_store::Folder;
use qat_train::benchmark::Benchmark;
use qat_train::profile::Profile;

use super::trainer::Trainer;
use crate::dataset::Dataset;
use crate::device::Device;
use crate::error::{Result, public};

/// Times the step that a [`Trainer`] takes, with all of `batch` as one batch, for a few seconds.
///
/// Nothing is saved. Several [ranks](crate::Ranks) divide the batch.
pub fn benchmark(
    artifacts: impl AsRef<Path>,
    batch: &Dataset,
    device: &Device,
) -> Result<Benchmark> {
    let mut trainer = Trainer::new(artifacts, device)?.inner;
    let ranks = trainer.ranks;
    public(ErrorKind::InvalidData, || {
        ranks.together(|| qat_train::benchmark::benchmark(&mut trainer, &batch.inner))
    })
}

/// Times each kernel of the step that a [`Trainer`] takes on a CPU, with all of `batch` as one
/// batch.
pub fn profile(artifacts: impl AsRef<Path>, batch: &Dataset, device: &Device) -> Result<Profile> {
    public(ErrorKind::InvalidData, || {
        qat_train::profile::profile(
            Folder::open(artifacts.as_ref())?,
            &batch.inner,
            &device.runtime,
            Group::world()?,
        )
    })
}
