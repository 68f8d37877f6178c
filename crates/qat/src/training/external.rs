//! A training step in two halves, around a loss that the caller computes.

use anyhow::{Context, ensure};
use qat_graph::DType;
use qat_passes::loss::LossKind;

use super::module::eval_on;
use crate::error::public;
use crate::fixed_batch::join_outputs;
use crate::{Batch, Module, Result};

impl Module {
    /// For artifacts with [`Loss::External`](crate::Loss::External): runs the model, and returns its outputs.
    pub fn forward(&mut self, inputs: &Batch) -> Result<Batch> {
        public(|| {
            ensure!(
                self.is_external(),
                "these artifacts have their loss built in; use train_step, or generate them with `--loss external`"
            );
            self.forwarded = None;
            let data = inputs.select(self.data_inputs())?;
            let parts = self.parts_of(data.clone()).into_iter();
            let outputs = parts
                .map(|part| Batch::download(eval_on(&mut self.eval.session, &self.state, &self.fed_inputs, part)?));
            let outputs = join_outputs(outputs.collect::<anyhow::Result<_>>()?)?;
            let shapes = self.objective().heads.iter().map(|head| Some(outputs.get(&head.output)?.shape().to_vec()));
            self.forwarded = Some((data, shapes.collect::<Option<_>>().with_context(|| self.folder.damaged())?));
            Ok(outputs)
        })
    }

    /// Takes the gradient of your loss for the outputs of the last [`Module::forward`], each under its output's name,
    /// and adds the parameters' gradients to those in the state. An output that is left out has the gradient 0.
    ///
    /// It runs the model again, so the parameters must not have changed in between.
    pub fn backward(&mut self, gradients: &Batch) -> Result<()> {
        public(|| {
            let (mut data, shapes) =
                self.forwarded.clone().context("there is no forward pass to go back through; call forward first")?;
            let names: Vec<&str> = self.objective().heads.iter().map(|head| head.output.as_str()).collect();
            if let Some((name, _)) = gradients.iter().find(|(name, _)| !names.contains(name)) {
                anyhow::bail!("'{name}' takes no gradient; these outputs do: {names:?}");
            }
            ensure!(gradients.iter().next().is_some(), "there is no gradient; give one for any of {names:?}");
            for (name, shape) in names.into_iter().zip(shapes) {
                let given = gradients.get(name).map(|given| given.0.cast(DType::Float32));
                let gradient = given.unwrap_or_else(|| qat_graph::Tensor::zeros(DType::Float32, &shape));
                ensure!(
                    gradient.shape() == shape,
                    "the gradient of '{name}' has shape {:?}, but the output had {shape:?}",
                    gradient.shape()
                );
                ensure!(
                    gradient.to_f32().iter().all(|value| value.is_finite()),
                    "the gradient of '{name}' holds NaN or infinity"
                );
                data.push(gradient);
            }
            self.train_on(data).map(drop)
        })
    }

    pub(crate) fn is_external(&self) -> bool {
        self.folder.description().loss == LossKind::External
    }

    pub(super) fn ensure_has_loss(&self) -> anyhow::Result<()> {
        ensure!(
            !self.is_external(),
            "the artifacts in {} have an external loss, which a program computes between Module::forward and \
             Module::backward; generate them with another --loss to use them here",
            self.folder.path().display()
        );
        Ok(())
    }
}
