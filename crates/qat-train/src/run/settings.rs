//! What a resumed run, and each rank of a run, must have in common with the others.

use anyhow::Result;
use qat_base::options::{Settings, settings};
use qat_data::Samples;

use super::{Job, Run};

/// The setting that identifies the training data by its shapes, its preprocessing and its values.
pub const DATA: &str = "`data`";
/// The setting that covers the part of the training data that is read only when it is needed.
pub const DATA_CHECKSUM: &str = "the checksum of the images and large arrays in `data`";
/// The setting that stands for both `epochs` and `steps`.
pub const STEPS: &str = "the number of steps";

/// The options that the ranks must agree on, but that a run may change when it resumes.
const FREE_ON_RESUMING: [&str; 3] = ["`accumulate`", "`resume`", "`save_every`"];

/// Lists all that decides a run's result. It reads all of the data, for its checksums.
pub fn of_run<D>(
    job: &Job<D>,
    total_steps: u64,
    samples: &Samples,
    eval_samples: Option<&Samples>,
) -> Result<Settings> {
    let checksum = |samples: &Samples| Ok(format!("{:08x}", samples.digest(job.observer)?));
    let of_eval_data = |describe: &dyn Fn(&Samples) -> Result<String>| {
        eval_samples.map_or(Ok("none".into()), describe)
    };
    let others = [
        (DATA, samples.identity()?),
        (DATA_CHECKSUM, checksum(samples)?),
        ("`eval_data`", of_eval_data(&Samples::identity)?),
        (
            "the checksum of the images and large arrays in `eval_data`",
            of_eval_data(&checksum)?,
        ),
        (STEPS, total_steps.to_string()),
    ];
    let mut all = settings(job.options)?;
    all.retain(|name, _| !FREE_ON_RESUMING.contains(&name.as_str()));
    all.extend(others.map(|(name, value)| (name.to_owned(), value)));
    if let Some(finetuning) = &job.finetuning {
        all.extend(finetuning.origin.clone());
    }
    Ok(all)
}

impl<D> Run<'_, D> {
    /// Refuses ranks that were started with other artifacts, data or options than rank 0.
    pub(super) fn ensure_ranks_agree(&self) -> Result<()> {
        self.trainer.ranks.ensure_same(|| {
            let hash = self.trainer.module.state.lock().header.artifacts.clone();
            let mut all = settings(self.options)?;
            all.extend(self.settings.clone());
            all.insert("the artifacts' hash".into(), hash.unwrap_or_default());
            all.insert(
                "the version of qat".into(),
                env!("CARGO_PKG_VERSION").into(),
            );
            Ok(all)
        })
    }
}
