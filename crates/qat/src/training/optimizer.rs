//! The optimizer graph, bound to a state.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, bail, ensure};
use qat_graph::{DType, Extent, Tensor};
use qat_passes::backward::gradient_name;
use qat_passes::optimizer::{LEARNING_RATE, STEP, next_name};
use qat_runtime::{Buffer, Session};
use qat_store::GraphFile;

use crate::error::public;
use crate::{CheckpointState, Module, Result};

/// Applies the gradients in a [`Module`]'s state, by running the optimizer graph of its artifacts.
pub struct Optimizer {
    session: Session,
    state: CheckpointState,
    /// Where each input of the graph comes from.
    inputs: Vec<Input>,
    /// The tensor that each output replaces.
    updated: Vec<String>,
    learning_rate: f32,
}

enum Input {
    LearningRate,
    Step,
    GradientOf(String),
    State(String),
}

impl Optimizer {
    /// The learning rate starts at 0.001. Moments and the step come from the state, or start at zero.
    pub fn new(module: &Module) -> Result<Self> {
        public(|| {
            let graph = module.folder.graph(GraphFile::Optimizer)?;
            let parameters = &module.folder.description().parameters;
            let gradients: HashMap<_, _> = parameters.iter().map(|name| (gradient_name(name), name)).collect();
            let taken: HashSet<&String> = graph.inputs.iter().map(|info| &info.name).collect();
            if let Some(name) = parameters.iter().find(|name| !taken.contains(&gradient_name(name))) {
                bail!("{}: the optimizer graph does not update '{name}'", module.folder.damaged());
            }
            let (mut inputs, mut updates, mut state) = (Vec::new(), HashMap::new(), module.state.lock());
            for info in &graph.inputs {
                inputs.push(match (info.name.as_str(), gradients.get(&info.name)) {
                    (LEARNING_RATE, _) => Input::LearningRate,
                    (STEP, _) => Input::Step,
                    (_, Some(&parameter)) => Input::GradientOf(parameter.clone()),
                    (name, None) => {
                        let shape: Option<Vec<usize>> = info.shape.iter().flatten().map(Extent::size).collect();
                        let shape =
                            shape.with_context(|| format!("the optimizer's input '{name}' has no fixed shape"))?;
                        if !state.tensors.contains_key(name) {
                            let zeros = Tensor::try_zeros(info.dtype.unwrap_or(DType::Float32), &shape);
                            state.tensors.insert(
                                name.into(),
                                zeros.with_context(|| format!("the optimizer's '{name}'"))?.into(),
                            );
                        }
                        state.check_holds(info).with_context(|| module.folder.damaged())?;
                        updates.insert(next_name(name), name.to_owned());
                        Input::State(name.into())
                    }
                });
            }
            let updated =
                |name| updates.remove(name).with_context(|| format!("the optimizer's output '{name}' updates nothing"));
            let updated = graph.output_names().into_iter().map(updated).collect::<anyhow::Result<_>>()?;
            let session = Session::new(graph, &module.device.runtime)?;
            Ok(Self { session, state: module.state.clone(), inputs, updated, learning_rate: 1e-3 })
        })
    }

    /// Makes one update. The gradients stay; [`Module::lazy_reset_grad`] clears them.
    /// A gradient that is not finite is an error, and changes nothing.
    pub fn step(&mut self) -> Result<()> {
        public(|| self.update(qat_runtime::Device::check))
    }

    /// `wait` may ask the device whether the update went well.
    pub(super) fn update(&mut self, wait: fn(&qat_runtime::Device) -> anyhow::Result<()>) -> anyhow::Result<()> {
        let (state, rate) = (&mut *self.state.lock(), checked_rate(self.learning_rate)?);
        let (step, device) = (state.header.step.saturating_add(1), self.session.device().clone());
        let bind = |input: &Input| match input {
            Input::LearningRate => Ok(Tensor::scalar(rate).into()),
            Input::Step => Ok(Tensor::from_i64(&[], vec![step as i64]).into()),
            Input::GradientOf(name) => {
                state.gradients.get(name).cloned().context("there are no gradients yet; call train_step first")
            }
            Input::State(name) => state.tensor(name).cloned(),
        };
        let inputs: Vec<Buffer> = self.inputs.iter().map(bind).collect::<anyhow::Result<_>>()?;
        device.install(|| {
            let check = |(input, buffer): (&Input, _)| {
                if let Input::GradientOf(name) = input { device.check_gradient(name, buffer) } else { Ok(()) }
            };
            self.inputs.iter().zip(&inputs).try_for_each(check)
        })?;
        self.session.prepare(&inputs.iter().collect::<Vec<_>>())?;

        // Only a broken device fails to start now. Dropping the state's handles lets the update work in place.
        let placeholder = Buffer::from(Tensor::scalar(f32::NAN));
        self.updated.iter().for_each(|name| state.tensors[name] = placeholder.clone());
        device.install(|| {
            for (name, buffer) in self.updated.iter().zip(self.session.start(inputs)?) {
                state.tensors[name] = buffer;
            }
            wait(&device)
        })?;
        state.header.step = step;
        Ok(())
    }

    /// The rate of the next update.
    pub fn learning_rate(&self) -> f32 {
        self.learning_rate
    }

    /// Sets the rate of the next updates.
    pub fn set_learning_rate(&mut self, rate: f32) {
        self.learning_rate = rate;
    }

    pub(crate) fn completed_steps(&self) -> u64 {
        self.state.step()
    }
}

pub(super) fn checked_rate(rate: f32) -> anyhow::Result<f32> {
    ensure!(rate >= 0.0 && rate.is_finite(), "the learning rate is {rate}, but must be 0 or more");
    Ok(rate)
}
