//! The optimizer graph of an artifact folder, bound to a state.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, bail, ensure};
use qat_base::ErrorKind;
use qat_graph::{DType, Extent, Graph, Tensor, ValueInfo};
use qat_passes::backward::gradient_name;
use qat_passes::optimizer::{LEARNING_RATE, STEP, next_name};
use qat_runtime::{Buffer, Device, Session};
use qat_store::GraphFile;

use crate::module::Module;
use crate::state::{SharedState, State};

/// Applies the gradients in a module's state, by running the optimizer graph of its artifacts.
pub struct Optimizer {
    /// The learning rate of the next update. It starts at 0.001.
    pub learning_rate: f32,
    session: Session,
    state: SharedState,
    /// Where each input of the graph comes from.
    inputs: Vec<Input>,
    /// The tensor of the state that each output replaces.
    updated: Vec<String>,
}

enum Input {
    LearningRate,
    Step,
    GradientOf(String),
    State(String),
}

impl Optimizer {
    /// Prepares the optimizer graph. Moments that the state lacks start at zero.
    pub fn new(module: &Module) -> Result<Self> {
        Self::with_graph(module, module.folder.graph(GraphFile::Optimizer)?)
    }

    /// Does what [`new`](Self::new) does, for another optimizer graph than the folder's.
    pub fn with_graph(module: &Module, graph: Graph) -> Result<Self> {
        let folder = &module.folder;
        let parameters = &folder.description().parameters;
        let input_names: HashSet<&String> = graph.inputs.iter().map(|info| &info.name).collect();
        if let Some(name) = parameters
            .iter()
            .find(|name| !input_names.contains(&gradient_name(name)))
        {
            bail!(
                "{}: the optimizer graph does not update '{name}'",
                folder.damaged()
            );
        }

        let parameter_of: HashMap<_, _> = parameters
            .iter()
            .map(|name| (gradient_name(name), name))
            .collect();
        let mut state = module.state.lock();
        let mut inputs = Vec::new();
        let mut replaced_by = HashMap::new();
        for info in &graph.inputs {
            inputs.push(match (info.name.as_str(), parameter_of.get(&info.name)) {
                (LEARNING_RATE, _) => Input::LearningRate,
                (STEP, _) => Input::Step,
                (_, Some(&parameter)) => Input::GradientOf(parameter.clone()),
                (name, None) => {
                    add_zeros_if_missing(&mut state, info)?;
                    state.check_holds(info).with_context(|| folder.damaged())?;
                    replaced_by.insert(next_name(name), name.to_owned());
                    Input::State(name.into())
                }
            });
        }
        let replaced = |name| {
            replaced_by
                .remove(name)
                .with_context(|| format!("the optimizer's output '{name}' updates nothing"))
        };
        let updated = graph
            .output_names()
            .into_iter()
            .map(replaced)
            .collect::<Result<_>>()?;
        let session = Session::new(graph, &module.device)?;
        Ok(Self {
            learning_rate: 1e-3,
            session,
            state: module.state.clone(),
            inputs,
            updated,
        })
    }

    /// Makes one update and waits for it. A gradient that is not finite is an error, and changes
    /// nothing.
    pub fn step(&mut self) -> Result<()> {
        self.update(Device::check)
    }

    /// Starts one update, without waiting for a GPU.
    pub(crate) fn start_update(&mut self) -> Result<()> {
        self.update(|_| Ok(()))
    }

    /// Returns how many updates have been made.
    pub fn completed_steps(&self) -> u64 {
        self.state.step()
    }

    /// `wait` may ask the device whether the update went well, before the step counts.
    fn update(&mut self, wait: fn(&Device) -> Result<()>) -> Result<()> {
        let state = &mut *self.state.lock();
        let rate = checked_rate(self.learning_rate)?;
        let step = state.header.step.saturating_add(1);
        let device = self.session.device().clone();
        let buffer_for = |input: &Input| match input {
            Input::LearningRate => Ok(Tensor::scalar(rate).into()),
            Input::Step => Ok(Tensor::from_i64(&[], vec![step as i64]).into()),
            Input::GradientOf(name) => state
                .gradients
                .get(name)
                .cloned()
                .context("there are no gradients yet; call train_step first"),
            Input::State(name) => state.tensor(name).cloned(),
        };
        let inputs: Vec<Buffer> = self.inputs.iter().map(buffer_for).collect::<Result<_>>()?;
        device.install(|| {
            for (input, buffer) in self.inputs.iter().zip(&inputs) {
                if let Input::GradientOf(name) = input {
                    device.check_gradient(name, buffer)?;
                }
            }
            self.session.prepare(&inputs.iter().collect::<Vec<_>>())?;

            // Only a broken device fails to start now. Dropping the state's handles lets the update
            // work in place.
            let placeholder = Buffer::from(Tensor::scalar(f32::NAN));
            for name in &self.updated {
                state.tensors[name] = placeholder.clone();
            }
            for (name, buffer) in self.updated.iter().zip(self.session.start(inputs)?) {
                state.tensors[name] = buffer;
            }
            wait(&device)
        })?;
        state.header.step = step;
        Ok(())
    }
}

fn add_zeros_if_missing(state: &mut State, input: &ValueInfo) -> Result<()> {
    let name = &input.name;
    let shape: Option<Vec<usize>> = input.shape.iter().flatten().map(Extent::size).collect();
    let shape =
        shape.with_context(|| format!("the optimizer's input '{name}' has no fixed shape"))?;
    if !state.tensors.contains_key(name) {
        let zeros = Tensor::try_zeros(input.dtype.unwrap_or(DType::Float32), &shape);
        let zeros = zeros.with_context(|| format!("the optimizer's '{name}'"))?;
        state.tensors.insert(name.clone(), zeros.into());
    }
    Ok(())
}

/// Returns the learning rate, unless it is negative or not finite.
pub(crate) fn checked_rate(rate: f32) -> Result<f32> {
    ensure!(
        rate >= 0.0 && rate.is_finite(),
        ErrorKind::InvalidOption.error(format!(
            "the learning rate is {rate}, but must be 0 or more"
        ))
    );
    Ok(rate)
}
