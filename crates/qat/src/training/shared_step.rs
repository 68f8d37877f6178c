//! Forward and backward on one rank's part of a batch, ending with the gradients of the whole.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use qat_graph::Tensor;
use qat_passes::loss::{LOSS, LOSS_TERMS};
use qat_ranks::Group;
use qat_runtime::{Buffer, StepLoss, ensure_finite_loss};

use super::buckets::{Averaging, Buckets};
use super::module::{bind, not_returned};
use crate::fixed_batch::is_split;
use crate::{Module, StepOutput};

impl Module {
    /// Refuses a model whose step would depend on the number of ranks.
    pub(super) fn check_shareable(&self, ranks: usize, batch_size: usize) -> Result<()> {
        if let Some(statistic) = self.running_statistic() {
            anyhow::bail!(
                "'{statistic}' is measured on each batch, by a BatchNormalization in training mode, so ranks cannot \
                 divide the batch; use one process"
            );
        }
        let fixed = qat_data::fixed_batch_size(self.data_inputs()).unwrap_or(1);
        ensure!(
            fixed <= 1 || batch_size == fixed * ranks,
            "the model takes only batches of {fixed}, so {ranks} ranks need --batch-size {}, and not {batch_size}",
            fixed * ranks
        );
        Ok(())
    }

    pub(super) fn prepare_sharing(&mut self) -> Result<Buckets> {
        self.training.hurry()?;
        let (graph, state) = (self.training.session.graph(), self.state.lock());
        let nodes = graph.nodes.iter().enumerate();
        let finished_at: HashMap<&String, usize> =
            nodes.flat_map(|(position, node)| node.outputs.iter().map(move |name| (name, position))).collect();
        let mut gradients = Vec::from_iter(&self.gradient_of);
        gradients.sort_by_key(|&(gradient, name)| (finished_at.get(gradient), name));
        let shaped = |(_, name): (_, &String)| Ok((name.clone(), state.tensor(name)?.shape().to_vec()));
        gradients.into_iter().map(shaped).collect::<Result<_>>().map(Buckets::new)
    }

    /// Like [`Module::start_on`]. An empty part has no tensors.
    pub(super) fn start_on_part(&mut self, part: Vec<Tensor>, buckets: &Buckets, ranks: &Group) -> Result<[Buffer; 2]> {
        let (mut averaging, device) = (buckets.begin(ranks), self.device.runtime.clone());
        self.state.lock().gradients.drain().for_each(|(_, gradient)| device.release(gradient));
        if part.is_empty() {
            averaging.add_nothing();
        } else if !self.try_streaming(&mut averaging, &part)? {
            // A GPU runs its step as a whole, and a split batch has no gradient before its last part.
            let StepOutput { loss, loss_terms, .. } = self.train_on(part)?;
            averaging.set_loss(StepLoss { loss, terms: loss_terms });
            let mut gradients = std::mem::take(&mut self.state.lock().gradients);
            for name in buckets.order() {
                let gradient = gradients.remove(name).with_context(|| not_returned(name))?;
                let is_on_gpu = device.thread_count().is_none();
                averaging.add(name, if is_on_gpu { gradient.into_host()?.into() } else { gradient });
            }
        }
        let (StepLoss { loss, terms }, gradients) = averaging.finish()?;
        let held = gradients.into_iter().map(|(name, gradient)| Ok((name, device.hold(gradient)?)));
        self.state.lock().gradients = held.collect::<Result<_>>()?;
        Ok([Tensor::scalar(loss).into(), Tensor::from_i64(&[], vec![terms as i64]).into()])
    }

    /// Sends each gradient on its way as soon as it is finished, where that can be done. Returns whether it was.
    fn try_streaming(&mut self, averaging: &mut Averaging, part: &[Tensor]) -> Result<bool> {
        if self.device.runtime.thread_count().is_none() || is_split(self.data_inputs(), part, self.parts) {
            return Ok(false);
        }
        match self.stream_into(averaging, part.to_vec()) {
            Ok(()) => Ok(true),
            // A lack of memory shows before the first output.
            Err(error) => self.split_after(error, part).map(|()| false),
        }
    }

    fn stream_into(&mut self, averaging: &mut Averaging, part: Vec<Tensor>) -> Result<()> {
        let session = &mut self.training.session;
        let inputs = bind(session, &mut self.state.lock(), &self.fed_inputs, part)?;
        let names: Vec<String> = session.graph().outputs.iter().map(|info| info.name.clone()).collect();
        let (mut scalars, mut outcome) = (Vec::new(), None);
        session.stream(inputs, &mut |position, output| {
            let name = &names[position];
            if let Some(parameter) = self.gradient_of.get(name) {
                averaging.add(parameter, output);
            } else if [LOSS, LOSS_TERMS].contains(&name.as_str()) {
                scalars.push((name.clone(), output));
                // A loss that is not finite sends nothing, so that this rank's error is the first to be heard.
                outcome = (scalars.len() == 2).then(|| {
                    let StepOutput { loss, loss_terms, .. } = StepOutput::download(scalars.clone())?;
                    ensure_finite_loss(loss).map(|()| averaging.set_loss(StepLoss { loss, terms: loss_terms }))
                });
            }
        })?;
        outcome.with_context(|| not_returned(LOSS))?
    }
}
