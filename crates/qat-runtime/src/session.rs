//! A graph on a device, for inputs of any shape.

use anyhow::{Result, ensure};
use qat_graph::Graph;
use qat_graph::operators::sizing::value_sized_nodes;

use crate::buffer::Buffer;
use crate::device::Device;
use crate::memo::Remembered;
use crate::plans::Plans;
use crate::runnable::Runnable;
use crate::split::{SplitGraph, Value};

/// [`Runnable::start`] or [`Runnable::run`].
type RunMethod = fn(&mut (dyn Runnable + 'static), Vec<Buffer>) -> Result<Vec<Buffer>>;

/// Runs one graph on one device, for inputs of any shape.
pub struct Session {
    device: Device,
    plans: Plans,
    /// What runs in place of those plans, if the graph's sizes depend on its values.
    split: Option<SplitGraph>,
    /// The two parts that run in the graph's place, if it remembers a value.
    parts: Option<Box<Parts>>,
}

/// A graph that is cut at a remembered value.
struct Parts {
    before: Session,
    remembered: Remembered,
    /// The positions of the inputs that the value is known by.
    key_inputs: Vec<usize>,
    after: Session,
}

impl Parts {
    /// Returns the inputs of the second part.
    fn inputs_after(&mut self, mut inputs: Vec<Buffer>) -> Result<Vec<Buffer>> {
        let compute = || Ok(self.before.launch(inputs.clone(), Runnable::run)?.remove(0));
        let samples = self
            .key_inputs
            .iter()
            .map(|&position| inputs[position].to_host());
        let value = self
            .remembered
            .recall(&samples.collect::<Result<Vec<_>>>()?, compute)?;
        inputs.push(value);
        Ok(inputs)
    }
}

impl Session {
    /// Makes a session for a graph, which must hold no composite operators. Nothing is planned
    /// until the inputs' shapes are known.
    pub fn new(mut graph: Graph, device: &Device) -> Result<Self> {
        graph.sort()?;
        let must_split = value_sized_nodes(&graph).next().is_some();
        let split = must_split.then(|| SplitGraph::new(&graph, device));
        Ok(Self {
            split: split.transpose()?,
            plans: Plans::new(graph, device),
            device: device.clone(),
            parts: None,
        })
    }

    /// Says which outputs are gradients. What only they need is computed in the device's precision.
    #[must_use]
    pub fn with_gradients(self, is_gradient: impl Fn(&str) -> bool) -> Self {
        let outputs = self.graph().output_names();
        let gradients = outputs.into_iter().map(is_gradient).collect();
        self.with_gradients_at(gradients)
    }

    fn with_gradients_at(mut self, gradients: Vec<bool>) -> Self {
        if let Some(split) = &mut self.split {
            split.mark_gradients(&gradients);
        }
        self.plans.gradients = gradients;
        self
    }

    /// Makes the session keep a value for the data that it has run. Call it after
    /// [`Session::with_gradients`].
    pub fn remembering(self, remembered: &Remembered) -> Result<Self> {
        let [before, after] = remembered.cut(self.graph());
        let parts = Parts {
            remembered: remembered.clone(),
            key_inputs: remembered.key_inputs(&before),
            before: Self::new(before, &self.device)?,
            after: Self::new(after, &self.device)?.with_gradients_at(self.plans.gradients.clone()),
        };
        Ok(Self {
            parts: Some(Box::new(parts)),
            ..self
        })
    }

    /// The graph, with its nodes in the order in which they run.
    pub fn graph(&self) -> &Graph {
        &self.plans.graph
    }

    /// The device that the graph runs on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The number of plans for the whole graph that the session keeps at present.
    pub fn plans_held(&self) -> usize {
        self.plans.count()
    }

    /// Checks the inputs and plans for their shapes. [`Session::run`] does this too; a caller that
    /// is about to give away its only copy of the inputs calls it first.
    pub fn prepare(&mut self, inputs: &[&Buffer]) -> Result<()> {
        self.check(inputs)?;
        if self.split.is_none() {
            self.plans.program(inputs, Vec::new())?;
        }
        Ok(())
    }

    /// Refuses inputs that the graph does not take. A plan checks their shapes when it is made.
    fn check(&self, inputs: &[&Buffer]) -> Result<()> {
        let declared = &self.graph().inputs;
        ensure!(
            inputs.len() == declared.len(),
            "the graph takes {} inputs",
            declared.len()
        );
        for (info, buffer) in declared.iter().zip(inputs) {
            let name = &info.name;
            let given = buffer.dtype();
            let declared = info.dtype.unwrap_or(given);
            ensure!(
                given == declared,
                "'{name}' is {given}, but the model takes {declared}"
            );
            if self.split.is_some() {
                info.check_shape(buffer.shape())?;
            }
        }
        Ok(())
    }

    /// Takes the graph's inputs, and returns its outputs, both in the graph's order.
    pub fn run(&mut self, inputs: Vec<Buffer>) -> Result<Vec<Buffer>> {
        let device = self.device.clone();
        device.install(|| {
            let outputs = self.launch(inputs, Runnable::run);
            device.check().and(outputs)
        })
    }

    /// Like [`Session::run`], but does not wait for a GPU. Bad data then shows in
    /// [`Device::check`].
    pub fn start(&mut self, inputs: Vec<Buffer>) -> Result<Vec<Buffer>> {
        self.launch(inputs, Runnable::start)
    }

    /// Finds the program for these inputs, and runs it by one of its two methods.
    fn launch(&mut self, inputs: Vec<Buffer>, method: RunMethod) -> Result<Vec<Buffer>> {
        if let Some(parts) = &mut self.parts {
            let inputs = parts.inputs_after(inputs)?;
            return parts.after.launch(inputs, method);
        }
        let given: Vec<&Buffer> = inputs.iter().collect();
        self.check(&given)?;
        if let Some(split) = &mut self.split {
            let inputs = inputs.into_iter().map(Value::Tensor).collect();
            let outputs = self.device.install(|| split.run(inputs))?;
            return outputs.into_iter().map(Value::into_tensor).collect();
        }
        let program = self.plans.program(&given, Vec::new())?;
        self.device.install(|| method(program, inputs))
    }

    /// Like [`Session::run`], but gives each output to `take`, with its position. The CPU does that
    /// while it still computes the others, so some may have come before an error.
    pub fn stream(
        &mut self,
        inputs: Vec<Buffer>,
        take: &mut (dyn FnMut(usize, Buffer) + Send),
    ) -> Result<()> {
        if let Some(parts) = &mut self.parts {
            let inputs = parts.inputs_after(inputs)?;
            return parts.after.stream(inputs, take);
        }
        let kept = if self.split.is_some() {
            self.run(inputs)?.into_iter().enumerate().collect()
        } else {
            let given: Vec<&Buffer> = inputs.iter().collect();
            self.check(&given)?;
            let program = self.plans.program(&given, Vec::new())?;
            self.device.install(|| {
                let kept = program.stream(inputs, take);
                self.device.check().and(kept)
            })?
        };
        for (position, output) in kept {
            take(position, output);
        }
        Ok(())
    }
}
