//! A graph on a device, with a plan for each set of input shapes that it has met lately.

use anyhow::{Result, ensure};
use qat_graph::Graph;
use qat_plan::Plan;

use crate::program::Runnable;
use crate::{Buffer, Device};

/// Data of varying sequence length would otherwise collect plans without end.
const PLANS_KEPT: usize = 32;

type InputShapes = Vec<Vec<usize>>;

pub struct Session {
    graph: Graph,
    device: Device,
    /// For each output, whether it is a gradient.
    gradients: Vec<bool>,
    /// The most recently used comes last.
    programs: Vec<(InputShapes, Box<dyn Runnable>)>,
}

impl Session {
    /// The graph must hold no composite operators.
    pub fn new(mut graph: Graph, device: &Device) -> Result<Self> {
        graph.sort()?;
        Ok(Self { gradients: vec![false; graph.outputs.len()], graph, device: device.clone(), programs: Vec::new() })
    }

    /// Says which outputs are gradients. What only they need is computed in the device's precision.
    #[must_use]
    pub fn with_gradients(self, is_gradient: impl Fn(&str) -> bool) -> Self {
        Self { gradients: self.graph.output_names().into_iter().map(is_gradient).collect(), ..self }
    }

    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn plans_held(&self) -> usize {
        self.programs.len()
    }

    /// Checks the inputs and plans for their shapes. [`Session::run`] does this too; a caller that is about to give
    /// away its only copy of the inputs calls it first.
    pub fn prepare(&mut self, inputs: &[&Buffer]) -> Result<()> {
        for (info, buffer) in self.graph.inputs.iter().zip(inputs) {
            let (name, given) = (&info.name, buffer.dtype());
            let declared = info.dtype.unwrap_or(given);
            ensure!(given == declared, "'{name}' is {given}, but the model takes {declared}");
        }
        let shapes: Vec<&[usize]> = inputs.iter().map(|buffer| buffer.shape()).collect();
        let position = self.programs.iter().rposition(|(known, _)| *known == shapes);
        if position.is_none_or(|position| position + 1 < self.programs.len()) {
            self.programs.last_mut().into_iter().for_each(|(_, program)| program.rest());
        }
        let position = position.map_or_else(|| self.add_program(&shapes), Ok)?;
        self.programs[position..].rotate_left(1);
        self.current().wake()
    }

    /// Takes the graph's inputs, and returns its outputs, both in the graph's order.
    pub fn run(&mut self, inputs: Vec<Buffer>) -> Result<Vec<Buffer>> {
        let device = self.device.clone();
        device.install(|| {
            let outputs = self.start(inputs);
            device.check().and(outputs)
        })
    }

    /// Like [`Session::run`], but does not wait for a GPU. Bad data then shows in [`Device::check`].
    pub fn start(&mut self, inputs: Vec<Buffer>) -> Result<Vec<Buffer>> {
        self.prepare(&inputs.iter().collect::<Vec<_>>())?;
        self.device.clone().install(|| self.current().start(inputs))
    }

    /// Like [`Session::run`], but gives each output to `take`, with its position. The CPU does that while it still
    /// computes the others, so some may have come before an error.
    pub fn stream(&mut self, inputs: Vec<Buffer>, take: &mut (dyn FnMut(usize, Buffer) + Send)) -> Result<()> {
        self.prepare(&inputs.iter().collect::<Vec<_>>())?;
        let device = self.device.clone();
        let kept = device.install(|| {
            let kept = self.current().stream(inputs, take);
            device.check().and(kept)
        })?;
        kept.into_iter().for_each(|(position, output)| take(position, output));
        Ok(())
    }

    /// Returns its position.
    fn add_program(&mut self, shapes: &[&[usize]]) -> Result<usize> {
        let mut plan = Plan::new(&self.graph, shapes)?;
        plan.mark_backward(|output| self.gradients[output]);
        let program = self.device.executor.compile(plan)?;
        if self.programs.len() == PLANS_KEPT {
            self.programs.remove(0);
        }
        self.programs.push((shapes.iter().map(|shape| shape.to_vec()).collect(), program));
        Ok(self.programs.len() - 1)
    }

    fn current(&mut self) -> &mut dyn Runnable {
        &mut *self.programs.last_mut().expect("a plan has been prepared").1
    }
}
