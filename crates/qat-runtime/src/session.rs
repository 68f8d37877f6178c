//! A graph on a device, with a plan for each set of input shapes that it has met lately.

use anyhow::{Result, ensure};
use qat_graph::operators::packed::DEQUANTIZE_PACKED;
use qat_graph::{Graph, InferenceContext};
use qat_plan::{ChunkLimits, OutOfMemory, Plan};

use crate::buffer::Buffer;
use crate::device::Device;
use crate::memo::{Memo, Remembered};
use crate::runnable::Runnable;

/// The most plans that a session keeps.
/// Data of varying sequence length would otherwise collect plans without end.
const MAX_PLANS: usize = 32;

/// The chunks of a large loss: 64 MiB of logits, but enough tokens to keep a GEMM at its full rate.
const CHUNK_LIMITS: ChunkLimits = ChunkLimits {
    max_elements: 1 << 24,
    min_rows: 256,
};

type InputShapes = Vec<Vec<usize>>;

/// Runs one graph on one device, for inputs of any shape.
pub struct Session {
    graph: Graph,
    device: Device,
    /// For each output, whether it is a gradient.
    gradients: Vec<bool>,
    /// The compiled plans, by their input shapes. The most recently used comes last.
    programs: Vec<(InputShapes, Box<dyn Runnable>)>,
    /// The two parts that run in the graph's place, if it remembers a value.
    parts: Option<Box<Parts>>,
}

/// A graph that is cut at a remembered value.
struct Parts {
    before: Session,
    memo: Memo,
    after: Session,
}

impl Parts {
    /// Returns the inputs of the second part.
    fn inputs_after(&mut self, mut inputs: Vec<Buffer>) -> Result<Vec<Buffer>> {
        let compute = || Ok(self.before.start(inputs.clone())?.remove(0));
        inputs.push(self.memo.value(&inputs, compute)?);
        Ok(inputs)
    }
}

impl Session {
    /// Makes a session for a graph, which must hold no composite operators. Nothing is planned
    /// until the inputs' shapes are known.
    pub fn new(mut graph: Graph, device: &Device) -> Result<Self> {
        graph.sort()?;
        Ok(Self {
            gradients: vec![false; graph.outputs.len()],
            graph,
            device: device.clone(),
            programs: Vec::new(),
            parts: None,
        })
    }

    /// Says which outputs are gradients. What only they need is computed in the device's precision.
    #[must_use]
    pub fn with_gradients(self, is_gradient: impl Fn(&str) -> bool) -> Self {
        Self {
            gradients: self
                .graph
                .output_names()
                .into_iter()
                .map(is_gradient)
                .collect(),
            ..self
        }
    }

    /// Makes the session keep a value for each sample that it has run. Call it after
    /// [`Session::with_gradients`].
    pub fn remembering(self, remembered: &Remembered) -> Result<Self> {
        let [before, after] = remembered.cut(&self.graph);
        let parts = Parts {
            memo: Memo::new(remembered, &before),
            before: Self::new(before, &self.device)?,
            after: Self {
                gradients: self.gradients.clone(),
                ..Self::new(after, &self.device)?
            },
        };
        Ok(Self {
            parts: Some(Box::new(parts)),
            ..self
        })
    }

    /// The graph, with its nodes in the order in which they run.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// The device that the graph runs on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The number of plans that the session keeps at present.
    pub fn plans_held(&self) -> usize {
        self.programs.len()
    }

    /// Checks the inputs and plans for their shapes. [`Session::run`] does this too; a caller that
    /// is about to give away its only copy of the inputs calls it first.
    pub fn prepare(&mut self, inputs: &[&Buffer]) -> Result<()> {
        for (info, buffer) in self.graph.inputs.iter().zip(inputs) {
            let name = &info.name;
            let given = buffer.dtype();
            let declared = info.dtype.unwrap_or(given);
            ensure!(
                given == declared,
                "'{name}' is {given}, but the model takes {declared}"
            );
        }
        let shapes: Vec<&[usize]> = inputs.iter().map(|buffer| buffer.shape()).collect();
        let position = self
            .programs
            .iter()
            .rposition(|(known, _)| *known == shapes);
        let is_current = position.is_some_and(|position| position + 1 == self.programs.len());
        if !is_current && let Some((_, previous)) = self.programs.last_mut() {
            previous.rest();
        }
        let position = match position {
            Some(position) => position,
            None => self.add_program(&shapes)?,
        };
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

    /// Like [`Session::run`], but does not wait for a GPU. Bad data then shows in
    /// [`Device::check`].
    pub fn start(&mut self, inputs: Vec<Buffer>) -> Result<Vec<Buffer>> {
        if let Some(parts) = &mut self.parts {
            let inputs = parts.inputs_after(inputs)?;
            return parts.after.start(inputs);
        }
        self.prepare(&inputs.iter().collect::<Vec<_>>())?;
        self.device.clone().install(|| self.current().start(inputs))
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
        self.prepare(&inputs.iter().collect::<Vec<_>>())?;
        let device = self.device.clone();
        let kept = device.install(|| {
            let kept = self.current().stream(inputs, take);
            device.check().and(kept)
        })?;
        for (position, output) in kept {
            take(position, output);
        }
        Ok(())
    }

    /// Plans and compiles the graph for these input shapes, and returns the position of the result.
    fn add_program(&mut self, shapes: &[&[usize]]) -> Result<usize> {
        // Packed weights are there to save memory, which keeping them as floats would undo.
        let has_packed_weights = self.graph.nodes.iter().any(|n| n.is(DEQUANTIZE_PACKED));
        let can_recompute = self.gradients.contains(&true);
        let program = match self.compile(shapes, has_packed_weights) {
            Err(error) if error.is::<OutOfMemory>() && can_recompute && !has_packed_weights => {
                self.compile(shapes, true)?
            }
            program => program?,
        };
        if self.programs.len() == MAX_PLANS {
            self.programs.remove(0);
        }
        self.programs
            .push((shapes.iter().map(|shape| shape.to_vec()).collect(), program));
        Ok(self.programs.len() - 1)
    }

    /// Makes a program, whose backward pass computes cheap values again if it `recomputes`.
    fn compile(&self, shapes: &[&[usize]], recomputes: bool) -> Result<Box<dyn Runnable>> {
        let executor = &self.device.executor;
        let has_kernel = |ctx: &InferenceContext| executor.has_optional_kernel(ctx);
        let mut plan = Plan::with_kernels(&self.graph, shapes, &has_kernel)?;
        plan.mark_backward(|output| self.gradients[output]);
        plan.chunk_loss(CHUNK_LIMITS);
        if recomputes {
            plan.recompute_cheap_values();
        }
        executor.compile(plan)
    }

    /// The program that was prepared last.
    fn current(&mut self) -> &mut dyn Runnable {
        &mut *self
            .programs
            .last_mut()
            .expect("a plan has been prepared")
            .1
    }
}
