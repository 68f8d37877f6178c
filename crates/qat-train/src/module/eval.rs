//! Runs the eval graph, on a batch or on a whole dataset.

use anyhow::Result;
use qat_data::{Dataset, Part};
use qat_eval::data::NamedTensors;
use qat_eval::loss::TermWeights;
use qat_eval::scoring::{Evaluation, Scoring};
use qat_eval::step::StepResult;
use qat_graph::ValueInfo;
use qat_runtime::{Buffer, Session};
use qat_store::GraphFile;

use super::{Module, bind, objective};
use crate::state::SharedState;

impl Module {
    /// Runs forward only, on a batch that the user made.
    pub fn eval_step(&mut self, batch: &NamedTensors) -> Result<StepResult> {
        self.ensure_has_loss()?;
        let (batch, weights) = self.objective().parts(batch, self.class_weights.as_ref())?;
        self.weigh_eval_graph(weights)?;
        loop {
            let parts = self.split(&batch);
            let results = parts.iter().map(|part| {
                StepResult::download(run_eval_graph(
                    &mut self.eval.session,
                    &self.state,
                    &self.fed_inputs,
                    part,
                )?)
            });
            match results.collect() {
                Ok(results) => return StepResult::join(&parts, results),
                Err(error) => self.split_further_after(error, &batch)?,
            }
        }
    }

    /// Scores the present state on a dataset.
    pub fn score(&mut self, data: &Dataset, scoring: Scoring) -> Result<Evaluation> {
        self.ensure_has_loss()?;
        let (samples, weights) = self
            .objective()
            .samples(data, self.class_weights.as_ref())?;
        self.weigh_eval_graph(weights)?;
        let objective = objective(&self.folder, &self.data_inputs);
        scoring.run(
            objective,
            data,
            &samples,
            self.class_weights.is_some(),
            |batch| {
                StepResult::download(run_eval_graph(
                    &mut self.eval.session,
                    &self.state,
                    &self.fed_inputs,
                    batch,
                )?)
            },
        )
    }

    fn weigh_eval_graph(&mut self, weights: TermWeights) -> Result<()> {
        let folder = &self.folder;
        self.eval
            .set_weights(weights, &folder.description().heads, || {
                folder.graph(GraphFile::Eval)
            })
    }
}

/// Returns the eval graph's outputs by name. `fed` names the batch's tensors.
pub(super) fn run_eval_graph(
    eval: &mut Session,
    state: &SharedState,
    fed: &[ValueInfo],
    batch: &Part,
) -> Result<Vec<(String, Buffer)>> {
    let inputs = bind(eval, &mut state.lock(), fed, batch)?;
    let outputs = eval.run(inputs)?;
    Ok(eval
        .graph()
        .outputs
        .iter()
        .map(|info| info.name.clone())
        .zip(outputs)
        .collect())
}
