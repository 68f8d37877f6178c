//! Forward and backward on one rank's share of a batch, ending with the gradients of the whole.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use qat_base::ErrorKind;
use qat_data::Part;
use qat_eval::step::{StepResult, not_returned};
use qat_graph::{DType, Tensor};
use qat_passes::loss::{LOSS, LOSS_TERMS};
use qat_ranks::Group;
use qat_runtime::{Buffer, StepLoss, ensure_finite_loss};

use super::step::{Gradients, PendingLoss, release_all};
use super::{Module, bind};
use crate::buckets::{AllReduce, Buckets};
use crate::gpu_exchange::GpuExchange;

/// The way in which a rank's gradients meet those of the others.
pub(crate) enum Sharing {
    /// On a CPU, they leave in buckets during the backward pass.
    Buckets(Buckets),
    /// A GPU runs its step as a whole, and they leave after it.
    Gpu(Box<GpuExchange>),
}

impl Module {
    /// Refuses a model whose step would depend on the number of ranks.
    pub(crate) fn check_shareable(&self, ranks: usize, batch_size: usize) -> Result<()> {
        if let Some(statistic) = self.running_statistic() {
            return Err(ErrorKind::UnsupportedModel.error(format!(
                "'{statistic}' is measured on each batch, by a BatchNormalization in training \
                 mode, so ranks cannot divide the batch; use one process"
            )));
        }
        let fixed_size = self.fixed_batch_size.unwrap_or(1);
        ensure!(
            fixed_size <= 1 || batch_size == fixed_size * ranks,
            ErrorKind::InvalidOption.error(format!(
                "the model takes only batches of {fixed_size}, \
                 so {ranks} ranks need `batch_size={}`, and not {batch_size}",
                fixed_size * ranks
            ))
        );
        Ok(())
    }

    /// Prepares the training graph and its gradients for several ranks.
    pub(crate) fn prepare_sharing(&mut self) -> Result<Sharing> {
        if self.device.accelerator().is_some() {
            let exchange = GpuExchange::new(self.parameters_by_gradient()?, &self.device)?;
            return Ok(Sharing::Gpu(Box::new(exchange)));
        }
        self.training.finish_gradients_early()?;
        let buckets = Buckets::new(self.parameters_by_gradient()?);
        Ok(Sharing::Buckets(buckets))
    }

    /// Lists the parameters with their shapes, in the order in which their gradients are finished.
    fn parameters_by_gradient(&self) -> Result<Vec<(String, Vec<usize>)>> {
        let nodes = self.training.session.graph().nodes.iter().enumerate();
        let finished_at: HashMap<&String, usize> = nodes
            .flat_map(|(position, node)| node.outputs.iter().map(move |name| (name, position)))
            .collect();
        let mut gradients = Vec::from_iter(&self.parameter_of);
        gradients.sort_by_key(|&(gradient, parameter)| (finished_at.get(gradient), parameter));
        let state = self.state.lock();
        let with_shape =
            |(_, name): (_, &String)| Ok((name.clone(), state.tensor(name)?.shape().to_vec()));
        gradients.into_iter().map(with_shape).collect()
    }

    /// Replaces the gradients by those of a whole batch, of which this rank has this share.
    ///
    /// An empty share has no parts.
    pub(crate) fn start_shared_gradients(
        &mut self,
        share: &[Part],
        sharing: &mut Sharing,
        ranks: &Group,
    ) -> Result<PendingLoss> {
        release_all(&self.device, &mut self.state.lock().gradients);
        let (StepLoss { loss, terms }, gradients) = match sharing {
            Sharing::Buckets(buckets) => self.share_in_buckets(share, buckets, ranks)?,
            Sharing::Gpu(exchange) => self.share_from_gpu(share, exchange, ranks)?,
        };
        let held = gradients
            .into_iter()
            .map(|(name, gradient)| Ok((name, self.device.hold(gradient)?)));
        self.state.lock().gradients = held.collect::<Result<_>>()?;
        Ok(PendingLoss::known(loss, terms))
    }

    fn share_in_buckets(
        &mut self,
        share: &[Part],
        buckets: &Buckets,
        ranks: &Group,
    ) -> Result<(StepLoss, Gradients)> {
        let mut all_reduce = buckets.begin(ranks);
        if share.is_empty() {
            all_reduce.add_nothing();
        } else if !self.try_streaming(&mut all_reduce, share)? {
            // A split batch has no gradient before its last part.
            let (loss, gradients) = self.own_gradients(share, buckets.order())?;
            all_reduce.set_loss(loss);
            for (name, gradient) in buckets.order().zip(gradients) {
                all_reduce.add(name, gradient);
            }
        }
        all_reduce.finish()
    }

    fn share_from_gpu(
        &mut self,
        share: &[Part],
        exchange: &mut GpuExchange,
        ranks: &Group,
    ) -> Result<(StepLoss, Gradients)> {
        let parameters = exchange.parameters();
        let (own_loss, own) = if share.is_empty() {
            let zeros = |(_, shape): &(_, Vec<usize>)| Tensor::zeros(DType::Float32, shape).into();
            (StepLoss::NONE, parameters.iter().map(zeros).collect())
        } else {
            // This waits for the GPU, so that bad data stops all ranks before any has updated.
            self.own_gradients(share, parameters.iter().map(|(name, _)| name.as_str()))?
        };
        let (loss, gradients) = exchange.average(ranks, own_loss, own)?;
        let names = exchange.parameters().iter().map(|(name, _)| name.clone());
        Ok((loss, names.zip(gradients).collect()))
    }

    /// Returns the mean loss of this rank's share, and its gradients for these parameters.
    fn own_gradients<'n>(
        &mut self,
        share: &[Part],
        names: impl Iterator<Item = &'n str>,
    ) -> Result<(StepLoss, Vec<Buffer>)> {
        let result = self.add_gradients(share)?;
        let loss = StepLoss {
            loss: result.loss,
            terms: result.loss_terms,
        };
        let mut gradients = std::mem::take(&mut self.state.lock().gradients);
        let take = |name| gradients.remove(name).with_context(|| not_returned(name));
        Ok((loss, names.map(take).collect::<Result<_>>()?))
    }

    /// Sends each gradient on its way as soon as it is finished. Returns false if that cannot be
    /// done.
    fn try_streaming(&mut self, all_reduce: &mut AllReduce, share: &[Part]) -> Result<bool> {
        let Some(whole) = self.unsplit(share) else {
            return Ok(false);
        };
        let Err(error) = self.stream_into(all_reduce, whole) else {
            return Ok(true);
        };
        // A lack of memory shows before the first output, so nothing has been sent.
        self.split_further_after(error, share)?;
        Ok(false)
    }

    fn stream_into(&mut self, all_reduce: &mut AllReduce, share: &Part) -> Result<()> {
        let session = &mut self.training.session;
        let inputs = bind(session, &mut self.state.lock(), &self.fed_inputs, share)?;
        let names: Vec<String> = session
            .graph()
            .outputs
            .iter()
            .map(|info| info.name.clone())
            .collect();
        let mut scalars = Vec::new();
        let mut loss_outcome = None;
        session.stream(inputs, &mut |position, output| {
            let name = &names[position];
            if let Some(parameter) = self.parameter_of.get(name) {
                all_reduce.add(parameter, output);
            } else if [LOSS, LOSS_TERMS].contains(&name.as_str()) {
                scalars.push((name.clone(), output));
                if scalars.len() == 2 {
                    loss_outcome = Some(StepResult::download(scalars.clone()).and_then(|result| {
                        // A loss that is not finite sends nothing, so that this rank's error is
                        // the first to be heard.
                        ensure_finite_loss(result.loss)?;
                        all_reduce.set_loss(StepLoss {
                            loss: result.loss,
                            terms: result.loss_terms,
                        });
                        Ok(())
                    }));
                }
            }
        })?;
        loss_outcome.with_context(|| not_returned(LOSS))?
    }
}
