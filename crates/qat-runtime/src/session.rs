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
    /// The most recently used comes last.
    programs: Vec<(InputShapes, Box<dyn Runnable>)>,
}

impl Session {
    /// The graph must hold no composite operators.
    pub fn new(mut graph: Graph, device: &Device) -> Result<Self> {
        graph.sort()?;
        Ok(Self { graph, device: device.clone(), programs: Vec::new() })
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
        if let Some(position) = self.programs.iter().rposition(|(known, _)| *known == shapes) {
            self.programs[position..].rotate_left(1);
            return Ok(());
        }
        let program = self.device.compile(Plan::new(&self.graph, &shapes)?)?;
        if self.programs.len() == PLANS_KEPT {
            self.programs.remove(0);
        }
        self.programs.push((shapes.into_iter().map(<[usize]>::to_vec).collect(), program));
        Ok(())
    }

    /// Takes the graph's inputs, and returns its outputs, both in the graph's order.
    pub fn run(&mut self, inputs: Vec<Buffer>) -> Result<Vec<Buffer>> {
        self.prepare(&inputs.iter().collect::<Vec<_>>())?;
        let (_, program) = &self.programs[self.programs.len() - 1];
        self.device.install(|| program.run(inputs))
    }
}
