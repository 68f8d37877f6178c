//! Reads data for the model of an artifact folder, and checks its labels against that model.

use anyhow::Result;
use qat_base::{ErrorKind, Monitor, WithKind};
use qat_data::Dataset;
use qat_eval::checks::{LabelCheck, are_labels_in_doubt};
use qat_graph::Model;
use qat_passes::analysis::AnalyzedModel;
use qat_passes::loss::LossOptions;
use qat_runtime::Device;
use qat_store::{Checkpoint, Folder};

use crate::export::{ExportOptions, exported};
use crate::model_config;

/// An artifact folder that is about to meet some data.
pub struct FolderCheck<'a> {
    pub folder: &'a Folder,
    pub device: &'a Device,
    pub monitor: &'a dyn Monitor,
}

impl FolderCheck<'_> {
    /// Returns the training data and any eval data, checked against the folder's source model.
    pub fn for_training(
        &self,
        data: &Dataset,
        eval_data: Option<&Dataset>,
    ) -> Result<(Dataset, Option<Dataset>)> {
        let check = |data: Dataset| self.checked(data, || self.folder.source());
        let data = check(data.for_model(|| model_config::of_folder(self.folder))?)?;
        let eval_data = eval_data
            .map(|other| check(other.matched_to(&data)?))
            .transpose()?;
        Ok((data, eval_data))
    }

    /// Returns the data as it is read for the folder's latest state, and checked against that.
    pub fn for_scoring(&self, data: &Dataset) -> Result<Dataset> {
        let folder = self.folder;
        let data =
            data.for_model(|| Ok(model_config::of_path(folder.path())?.unwrap_or_default()))?;
        self.checked(data, || {
            exported(
                folder,
                &Checkpoint::load(&folder.latest_checkpoint())?,
                &ExportOptions::default(),
            )
        })
    }

    /// `model` is called only if the labels leave any doubt.
    fn checked(&self, data: Dataset, model: impl FnOnce() -> Result<Model>) -> Result<Dataset> {
        if !are_labels_in_doubt(&data) {
            return Ok(data);
        }
        let description = self.folder.description();
        let loss = LossOptions {
            kind: description.loss,
            class_axis: description
                .heads
                .first()
                .and_then(|head| head.class_axis)
                .map(|axis| axis as i64),
            on: description.scope.ends.clone(),
            fixed_inputs: description.scope.fixed_inputs.clone(),
            ..LossOptions::default()
        };
        let model = AnalyzedModel::new(model()?, loss.scope());
        let check = LabelCheck {
            model: &model,
            loss,
            device: self.device,
            monitor: self.monitor,
        };
        check.apply(&data).with_kind(ErrorKind::InvalidData)
    }
}
