//! A training step in two halves, around a loss that the caller computes.

use anyhow::{Context, Result, bail, ensure};
use qat_base::ErrorKind;
use qat_data::{Part, slice_along};
use qat_eval::data::{NamedTensors, parts_of};
use qat_eval::joining::Joiner;
use qat_eval::micro_batch::sample_count;
use qat_eval::step::download;
use qat_graph::{DType, Tensor};
use qat_passes::loss::LossKind;

use super::Module;
use super::eval::run_eval_graph;

/// What the backward pass needs to know of the forward pass before it.
#[derive(Clone)]
pub struct ForwardPass {
    batch: Vec<Part>,
    /// The shape of each output that takes a gradient.
    output_shapes: Vec<Vec<usize>>,
}

impl Module {
    /// Runs the model and returns its outputs. The artifacts must have an external loss.
    pub fn forward(&mut self, inputs: &NamedTensors) -> Result<NamedTensors> {
        ensure!(
            self.is_external(),
            ErrorKind::InvalidArtifacts.error(
                "these artifacts have their loss built in; \
                 use train_step, or generate them with `loss=external`"
            )
        );
        self.forward_pass = None;
        let batch = parts_of(inputs, self.data_inputs())?;
        let mut joiner = Joiner::default();
        for part in &self.split(&batch) {
            joiner.add(
                part,
                download(run_eval_graph(
                    &mut self.eval.session,
                    &self.state,
                    &self.fed_inputs,
                    part,
                )?)?,
            );
        }
        let outputs = joiner.finish()?;
        let shapes = self
            .objective()
            .heads
            .iter()
            .map(|head| Some(outputs.get(&head.output)?.shape().to_vec()));
        let output_shapes = shapes
            .collect::<Option<_>>()
            .with_context(|| self.folder.damaged())?;
        self.forward_pass = Some(ForwardPass {
            batch,
            output_shapes,
        });
        Ok(outputs)
    }

    /// Takes the gradients of the last forward pass's outputs, and adds the parameters' gradients
    /// to the state's. An output that is left out has the gradient 0.
    pub fn backward(&mut self, gradients: &NamedTensors) -> Result<()> {
        let ForwardPass {
            mut batch,
            output_shapes,
        } = self
            .forward_pass
            .clone()
            .context("there is no forward pass to go back through; call forward first")?;
        let names: Vec<&String> = self
            .objective()
            .heads
            .iter()
            .map(|head| &head.output)
            .collect();
        if let Some(name) = gradients.keys().find(|name| !names.contains(name)) {
            bail!("'{name}' takes no gradient; these outputs do: {names:?}");
        }
        ensure!(
            !gradients.is_empty(),
            "there is no gradient; give one for any of {names:?}"
        );
        for (name, shape) in names.into_iter().zip(output_shapes) {
            let gradient = match gradients.get(name) {
                Some(given) => given.cast(DType::Float32),
                None => Tensor::zeros(DType::Float32, &shape),
            };
            ensure!(
                gradient.shape() == shape,
                "the gradient of '{name}' has shape {:?}, but the output had {shape:?}",
                gradient.shape()
            );
            ensure!(
                gradient.to_f32().iter().all(|value| value.is_finite()),
                "the gradient of '{name}' holds NaN or infinity"
            );
            add_gradient(&mut batch, gradient);
        }
        self.add_gradients(&batch)?;
        Ok(())
    }

    /// Whether the caller computes the loss.
    pub fn is_external(&self) -> bool {
        self.folder.description().loss == LossKind::External
    }

    /// Refuses artifacts whose graphs do not compute their loss.
    pub(crate) fn ensure_has_loss(&self) -> Result<()> {
        ensure!(
            !self.is_external(),
            ErrorKind::InvalidArtifacts.error(format!(
                "the artifacts in {} have an external loss, which a program computes between \
                 Module::forward and Module::backward; generate them with another `loss` to use \
                 them here",
                self.folder.path().display()
            ))
        );
        Ok(())
    }
}

/// Gives each part of a batch its own samples' share of an output's gradient.
fn add_gradient(batch: &mut [Part], gradient: Tensor) {
    if let [only] = batch {
        return only.push(gradient);
    }
    // The outputs of several parts have been joined along their first axis.
    let rows_per_sample = gradient.shape()[0] / sample_count(batch).max(1);
    let mut start = 0;
    for part in batch {
        let end = start + part.count * rows_per_sample;
        part.push(slice_along(&gradient, 0, start..end));
        start = end;
    }
}
