//! What a model or an artifact folder holds, and the HTML report on it.

use std::path::Path;

use anyhow::Context;
use qat_base::ErrorKind;
use qat_passes::analysis::AnalyzedModel;
use qat_ranks::Group;
use qat_report::Report;
use qat_report::summary::{self, Summary};
use qat_store::{Folder, Staging};
use qat_train::observer::Event;

use crate::dataset::Dataset;
use crate::device::Device;
use crate::error::{Result, public};
use crate::observe::{Reply, observer};

/// Describes an artifact folder, or a model file as it would train by default.
///
/// ```
/// # let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../../artifacts/mnist/model.onnx");
/// let summary = qat::inspect(model)?;
/// assert!(summary.unsupported.is_empty() && summary.trained.len() == 4);
/// # Ok::<(), qat::Error>(())
/// ```
pub fn inspect(path: impl AsRef<Path>) -> Result<Summary> {
    let path = path.as_ref();
    if path.is_dir() {
        return public(ErrorKind::InvalidArtifacts, || {
            summary::of_folder(&Folder::open(path)?)
        });
    }
    public(ErrorKind::InvalidModel, || {
        let model = AnalyzedModel::from(qat_onnx::read(path)?);
        summary::of_model(&model).with_context(|| path.display().to_string())
    })
}

/// Writes a report on an artifact folder, as one HTML file that needs no network and runs no
/// script.
///
/// It has the curves of the run, each quantizer's error before and after it, and the layers whose
/// rounding changes the output most. It reads 64 samples of the data, and no labels.
///
/// ```
/// # let folder = tempfile::tempdir()?;
/// # let mnist = concat!(env!("CARGO_MANIFEST_DIR"), "/../../artifacts/mnist");
/// # qat::generate_artifacts(&format!("{mnist}/model.onnx"), &folder, &Default::default())?;
/// let digits = qat::Dataset::open(format!("{mnist}/t10k-images-idx3-ubyte.gz"))?;
/// let out = folder.path().join("report.html");
/// qat::report(&folder, &digits, &out, &qat::Device::auto()?)?;
/// assert!(std::fs::read_to_string(out)?.contains("Layers that cost most"));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn report(
    artifacts: impl AsRef<Path>,
    data: &Dataset,
    out: impl AsRef<Path>,
    device: &Device,
) -> Result<()> {
    report_with(artifacts, data, out, device, |_| {})
}

/// Like [`report`], and tells `observe` of its progress. That [may cancel](Reply) it.
pub fn report_with<R: Reply>(
    artifacts: impl AsRef<Path>,
    data: &Dataset,
    out: impl AsRef<Path>,
    device: &Device,
    observe: impl FnMut(Event) -> R,
) -> Result<()> {
    let out = out.as_ref();
    public(ErrorKind::InvalidArtifacts, || {
        let folder = Folder::open(artifacts.as_ref())?;
        Folder::ensure_not_own_file(folder.path(), out)?;
        for input in data.inner.files() {
            qat_store::ensure_distinct(out, input)?;
        }
        Staging::default().create(out)?;
        let report = Report {
            title: folder.path().display().to_string(),
            folder: &folder,
            source: &AnalyzedModel::new(folder.source()?, folder.description().scope.clone()),
            data: &data.inner,
            device: &device.runtime,
            monitor: &observer(Group::alone(), observe),
            outcome: None,
        };
        report.write(out)
    })
}
