//! Runs a program on buffers that stay where they are, so that its launches can be captured once and replayed.
//!
//! The outputs lie in an arena, which a run overwrites only if nobody holds them any more. Host inputs are written to
//! fixed buffers. A parameter that the program updates lives at its output's place. Once the inputs have been at the
//! same addresses twice in a row, the run is captured.

use anyhow::Result;
use burn_backend::Backend;
use burn_cubecl::{CubeBackend, CubeGraph};
use cubecl::bytes::Bytes;
use qat_graph::Tensor;
use qat_plan::chain::Kind;

use super::arena::Arena;
use super::engine::GpuEngine;
use super::errors::explain;
use super::exclusive;
use super::tensors::{self, Address, GpuArray, address};
use super::traffic;
use crate::Buffer;
use crate::program::{Program, Runnable};

/// The recording may find the memory of the warm-up laid out differently, and a second try has both.
const CAPTURE_ATTEMPTS: u32 = 3;

pub struct Replayer {
    program: Program<GpuEngine>,
    /// For each input, the output that replaces it.
    replaced_by: Vec<Option<usize>>,
    outputs: Option<Arena>,
    /// A buffer for each input that has come from the host, and one for all such scalars, with their positions.
    staging: Vec<Option<GpuArray>>,
    scalars: Option<(Vec<usize>, Arena)>,
    /// Of the inputs of the last run.
    addresses: Vec<Address>,
    /// Of a run with those inputs and these outputs.
    graph: Option<Recording>,
    attempts_left: u32,
}

struct Recording {
    graph: CubeGraph,
    launches: u64,
}

#[allow(clippy::large_enum_variant, reason = "nearly all inputs are on the device")]
enum Source {
    Host(Tensor),
    Device(GpuArray),
    /// The input is the very output that will replace it.
    InPlace(usize),
}

impl Replayer {
    pub fn new(program: Program<GpuEngine>) -> Self {
        let count = program.plan.inputs.len();
        let mut replaced_by = vec![None; count];
        program.plan.updated_inputs().into_iter().for_each(|(input, output)| replaced_by[input] = Some(output));
        let (outputs, scalars, addresses, graph) = Default::default();
        let staging = vec![None; count];
        Self { program, replaced_by, outputs, staging, scalars, addresses, graph, attempts_left: CAPTURE_ATTEMPTS }
    }

    fn engine(&self) -> GpuEngine {
        GpuEngine::clone(&self.program.engine)
    }

    fn new_outputs(&self) -> Result<Arena> {
        let plan = &self.program.plan;
        Arena::new(
            &self.engine(),
            plan.outputs.iter().map(|&slot| (Kind::of(plan.values[slot].dtype), plan.shape(slot))),
        )
    }

    fn source(&self, outputs: &Arena, input: usize, buffer: Buffer) -> Result<Source> {
        let engine = &*self.program.engine;
        let Some(array) = buffer.own_array(engine) else { return buffer.into_host().map(Source::Host) };
        let own = self.replaced_by[input].filter(|&output| address(array) == address(&outputs.array(engine, output)));
        Ok(own.map_or_else(|| Source::Device(array.clone()), Source::InPlace))
    }

    /// Brings each input to where the program reads it.
    fn place(&mut self, sources: Vec<Source>, outputs: &Arena) -> Result<Vec<GpuArray>> {
        let (engine, mut arrays, mut scalars, mut uploaded) = (self.engine(), Vec::new(), Vec::new(), 0);
        for (input, source) in sources.into_iter().enumerate() {
            let own = self.replaced_by[input].map(|output| outputs.array(&engine, output));
            arrays.push(match (source, own) {
                (Source::InPlace(_), own) => own,
                (Source::Device(array), None) => Some(array),
                (Source::Device(array), Some(own)) => {
                    engine.copy(&array, &own);
                    Some(own)
                }
                (Source::Host(tensor), None) if tensor.shape().is_empty() => {
                    scalars.push((input, tensor));
                    None
                }
                (Source::Host(tensor), own) => {
                    let new = || engine.allocate(Kind::of(tensor.dtype()), tensor.shape());
                    let array = own.unwrap_or_else(|| self.staging[input].get_or_insert_with(new).clone());
                    let bytes = tensors::bytes(tensor);
                    uploaded += bytes.len();
                    engine.write(&tensors::of(&array).handle, bytes);
                    Some(array)
                }
            });
        }
        engine.note_run(uploaded)?;
        let mut scalars = self.place_scalars(scalars)?.into_iter();
        Ok(arrays.into_iter().filter_map(|array| array.or_else(|| scalars.next())).collect())
    }

    /// One upload for all, such as the learning rate and the step.
    fn place_scalars(&mut self, scalars: Vec<(usize, Tensor)>) -> Result<Vec<GpuArray>> {
        let (engine, positions) = (self.engine(), scalars.iter().map(|(input, _)| *input).collect::<Vec<_>>());
        let arena = match self.scalars.take() {
            Some((known, arena)) if known == positions => arena,
            _ => Arena::new(&engine, scalars.iter().map(|(_, tensor)| (Kind::of(tensor.dtype()), Vec::new())))?,
        };
        let mut chunks: Vec<_> = arena.chunks().iter().map(|chunk| vec![0; chunk.size_in_used() as usize]).collect();
        for (index, (_, tensor)) in scalars.into_iter().enumerate() {
            let ((chunk, offset), bytes) = (arena.place(index), tensors::bytes(tensor));
            chunks[chunk][offset..][..bytes.len()].copy_from_slice(&bytes);
        }
        arena.chunks().iter().zip(chunks).for_each(|(chunk, bytes)| engine.write(chunk, Bytes::from_bytes_vec(bytes)));
        Ok(self.scalars.insert((positions, arena)).1.arrays(&engine))
    }

    fn launch(&self, inputs: &[GpuArray], outputs: &[GpuArray]) -> Result<()> {
        let results = self.program.run(inputs.to_vec(), outputs)?;
        results.iter().zip(outputs).for_each(|(result, output)| self.program.engine.copy(result, output));
        Ok(())
    }

    /// Runs once, as the warm-up that a capture needs, and then records the same launches without running them.
    fn launch_and_capture(&self, inputs: &[GpuArray], outputs: &[GpuArray]) -> Result<Option<Recording>> {
        let device = &self.program.engine.device;
        let is_prepared = CubeBackend::graph_prepare(device).is_ok();
        let warm_up = self.launch(inputs, outputs).and_then(|()| self.check(outputs));
        let mut is_recorded = is_prepared && warm_up.is_ok() && CubeBackend::graph_start_capture(device).is_ok();
        let launches = traffic::recorded_launches(|| is_recorded = is_recorded && self.launch(inputs, outputs).is_ok());
        // Stopping also ends a capture that was only prepared.
        let graph = CubeBackend::graph_stop_capture(device).ok().filter(|_| is_recorded);
        warm_up.map(|()| graph.map(|graph| Recording { graph, launches }))
    }

    /// Finds a failed allocation or compilation, without waiting for the device.
    fn check(&self, outputs: &[GpuArray]) -> Result<()> {
        let engine = &self.program.engine;
        let handles = outputs.iter().map(|array| &tensors::of(array).handle);
        engine.gpu.client().check(handles).map_err(|error| engine.fail(explain(&error)))
    }

    #[allow(unsafe_code, reason = "CubeCL cannot know that a graph's buffers are still alive")]
    fn replay(&self, Recording { graph, launches }: &Recording) -> Result<()> {
        traffic::count_replay(*launches);
        // SAFETY: the inputs are held by the caller, at the addresses of the capture. The outputs, the constants and
        // the shared buffers are held by `self`, and the graph guards the pages of everything in between. All work
        // is on one stream, under one lock.
        Ok(unsafe { CubeBackend::graph_replay(&self.program.engine.device, graph) }?)
    }
}

impl Runnable for Replayer {
    fn wake(&mut self) -> Result<()> {
        if self.outputs.is_none() {
            self.outputs = Some(exclusive(|| self.new_outputs())?);
        }
        Ok(())
    }

    /// A graph holds on to all the memory of its run.
    fn rest(&mut self) {
        exclusive(|| self.graph = None);
        (self.outputs, self.scalars) = (None, None);
        self.staging.fill(None);
        self.addresses.clear();
    }

    fn start(&mut self, inputs: Vec<Buffer>) -> Result<Vec<Buffer>> {
        let (engine, mut arena) = (self.engine(), self.outputs.take().map_or_else(|| self.new_outputs(), Ok)?);
        let sources = inputs.into_iter().enumerate().map(|(input, buffer)| self.source(&arena, input, buffer));
        let mut sources: Vec<Source> = sources.collect::<Result<_>>()?;
        // Until the run has started well, nothing is known about the next.
        let (graph, mut earlier) = (self.graph.take(), std::mem::take(&mut self.addresses));
        if arena.is_lent() {
            for source in &mut sources {
                if let Source::InPlace(output) = *source {
                    *source = Source::Device(arena.array(&engine, output));
                }
            }
            arena = self.new_outputs()?;
            earlier.clear();
        }

        let (inputs, outputs) = (self.place(sources, &arena)?, arena.arrays(&engine));
        let addresses: Vec<Address> = inputs.iter().map(address).collect();
        let is_repeated = addresses == earlier && !earlier.is_empty();
        self.graph = match graph.filter(|_| is_repeated) {
            Some(graph) => self.replay(&graph).map(|()| Some(graph))?,
            None if is_repeated && self.attempts_left > 0 => {
                let graph = self.launch_and_capture(&inputs, &outputs)?;
                if graph.is_none() {
                    self.attempts_left -= 1;
                    engine.gpu.vouch_for(arena.chunks());
                }
                graph
            }
            None => self.launch(&inputs, &outputs).and_then(|()| self.check(&outputs)).map(|()| None)?,
        };
        (self.outputs, self.addresses) = (Some(arena), addresses);
        Ok(self.program.output_buffers(outputs))
    }
}

impl Drop for Replayer {
    fn drop(&mut self) {
        self.rest();
    }
}

#[cfg(all(test, feature = "wgpu"))]
mod tests {
    use std::sync::Arc;

    use qat_graph::{DType, Graph, Node, ValueInfo};
    use qat_plan::Plan;

    use super::*;
    use crate::kernel::Engine;

    #[test]
    fn a_run_that_cannot_be_captured_still_gives_its_results() {
        let [inputs, outputs] = ["x", "y"].map(|name| vec![ValueInfo::fixed(name, DType::Float32, &[2])]);
        let graph = Graph { nodes: vec![Node::new("Neg", &["x"], &["y"])], inputs, outputs, ..Graph::default() };
        exclusive(|| {
            let engine = crate::gpu::wgpu_adapter().unwrap().engine(None).unwrap();
            let mut program = Program::new(Arc::new(engine.clone()), Plan::new(&graph, &[&[2]]).unwrap()).unwrap();
            let (negate, uploader) = (program.kernels.remove(0), engine.clone());
            program.kernels.push(Box::new(move |operands| {
                let results = negate(operands);
                uploader.upload(Tensor::scalar(0.0));
                results
            }));
            let mut replayer = Replayer::new(program);
            for run in 1..=2 + CAPTURE_ATTEMPTS {
                let x = Tensor::from_f32(&[2], vec![run as f32, 0.5]);
                let y = replayer.start(vec![x.into()]).unwrap().remove(0).into_host().unwrap();
                assert_eq!(*y.to_f32(), [-(run as f32), -0.5]);
                assert!(replayer.graph.is_none() && engine.read_status().unwrap().fault().is_none());
            }
            assert_eq!(replayer.attempts_left, 0);
        });
    }
}
