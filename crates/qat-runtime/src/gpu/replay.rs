//! Runs a program on buffers that stay where they are, so that its launches can be captured once
//! and replayed.
//!
//! The outputs lie in an arena, which a run overwrites only if nobody holds them any more. Host
//! inputs are written to fixed buffers. A parameter that the program updates lives at its output's
//! place. Once the inputs have been at the same addresses twice in a row, the run is captured.

use anyhow::Result;
use burn_backend::Backend;
use burn_cubecl::{CubeBackend, CubeGraph};
use cubecl::bytes::Bytes;
use qat_graph::Tensor;
use qat_plan::chain::Kind;

use super::arena::Arena;
use super::engine::GpuEngine;
use super::errors::{explain, first_lines};
use super::exclusive;
use super::schedule::Schedule;
use super::tensors::{self, Address, GpuArray, address};
use super::traffic;
use crate::buffer::Buffer;
use crate::runnable::Runnable;

/// How often a capture may fail before it is given up. The recording may find the memory of the
/// warm-up laid out differently, and a second try has both.
const CAPTURE_ATTEMPTS: u32 = 3;

/// A program on a GPU, with the buffers that stay in place for it and the capture of its launches.
pub struct Replayer {
    program: Schedule,
    /// For each input, the output that replaces it.
    replaced_by: Vec<Option<usize>>,
    /// The memory of the outputs, unless the program rests.
    outputs: Option<Arena>,
    /// A buffer for each input that has come from the host, scalars aside.
    staging: Vec<Option<GpuArray>>,
    /// The positions of the inputs that are scalars from the host, and the memory that they share.
    scalars: Option<(Vec<usize>, Arena)>,
    /// Where the inputs of the last run lay.
    addresses: Vec<Address>,
    /// The capture of a run with those inputs and these outputs.
    graph: Option<Recording>,
    attempts_left: u32,
}

/// A captured run.
struct Recording {
    graph: CubeGraph,
    /// The number of kernels that it launches.
    launches: u64,
}

/// Where an input lies when a run starts.
#[allow(
    clippy::large_enum_variant,
    reason = "nearly all inputs are on the device"
)]
enum InputLocation {
    /// It is on the host.
    Host(Tensor),
    /// It is somewhere on the device.
    Device(GpuArray),
    /// It is the very output that will replace it, which has this position.
    InPlace(usize),
}

impl Replayer {
    /// Wraps a program. Nothing is allocated or captured yet.
    pub fn new(program: Schedule) -> Self {
        let count = program.plan.inputs.len();
        let mut replaced_by = vec![None; count];
        for (input, output) in program.plan.updated_inputs() {
            replaced_by[input] = Some(output);
        }
        Self {
            program,
            replaced_by,
            outputs: None,
            staging: vec![None; count],
            scalars: None,
            addresses: Vec::new(),
            graph: None,
            attempts_left: CAPTURE_ATTEMPTS,
        }
    }

    fn engine(&self) -> GpuEngine {
        GpuEngine::clone(&self.program.engine)
    }

    /// Allocates an arena for the program's outputs.
    fn new_outputs(&self) -> Result<Arena> {
        let plan = &self.program.plan;
        Arena::new(
            &self.engine(),
            plan.outputs
                .iter()
                .map(|&slot| (Kind::of(plan.values[slot].dtype), plan.shape(slot))),
        )
    }

    /// Finds where the buffer for the input at this position lies.
    fn location(&self, outputs: &Arena, input: usize, buffer: Buffer) -> Result<InputLocation> {
        let engine = &self.program.engine;
        let Some(array) = buffer.own_array(engine) else {
            return buffer.into_host().map(InputLocation::Host);
        };
        Ok(match self.replaced_by[input] {
            Some(output) if address(array) == address(&outputs.array(engine, output)) => {
                InputLocation::InPlace(output)
            }
            _ => InputLocation::Device(array.clone()),
        })
    }

    /// Brings each input to where the program reads it.
    fn place(&mut self, locations: Vec<InputLocation>, outputs: &Arena) -> Result<Vec<GpuArray>> {
        let engine = self.engine();
        let mut arrays = Vec::new();
        let mut scalars = Vec::new();
        let mut uploaded = 0;
        for (input, location) in locations.into_iter().enumerate() {
            let own = self.replaced_by[input].map(|output| outputs.array(&engine, output));
            arrays.push(match (location, own) {
                (InputLocation::InPlace(_), own) => own,
                (InputLocation::Device(array), None) => Some(array),
                (InputLocation::Device(array), Some(own)) => {
                    engine.copy(&array, &own);
                    Some(own)
                }
                (InputLocation::Host(tensor), None) if tensor.shape().is_empty() => {
                    scalars.push((input, tensor));
                    None
                }
                (InputLocation::Host(tensor), own) => {
                    let new = || engine.allocate(Kind::of(tensor.dtype()), tensor.shape());
                    let array =
                        own.unwrap_or_else(|| self.staging[input].get_or_insert_with(new).clone());
                    let bytes = tensors::bytes(tensor);
                    uploaded += bytes.len();
                    engine.write(&tensors::of(&array).handle, bytes);
                    Some(array)
                }
            });
        }
        engine.note_run(uploaded)?;
        // The scalars fill the gaps that they have left among the arrays.
        let mut scalars = self.place_scalars(scalars)?.into_iter();
        Ok(arrays
            .into_iter()
            .filter_map(|array| array.or_else(|| scalars.next()))
            .collect())
    }

    /// Uploads the scalar inputs, such as the learning rate and the step, all at once.
    fn place_scalars(&mut self, scalars: Vec<(usize, Tensor)>) -> Result<Vec<GpuArray>> {
        let engine = self.engine();
        let positions = scalars.iter().map(|(input, _)| *input).collect::<Vec<_>>();
        let arena = match self.scalars.take() {
            Some((known, arena)) if known == positions => arena,
            _ => Arena::new(
                &engine,
                scalars
                    .iter()
                    .map(|(_, tensor)| (Kind::of(tensor.dtype()), Vec::new())),
            )?,
        };
        let mut chunks: Vec<_> = arena
            .chunks()
            .iter()
            .map(|chunk| vec![0; chunk.size_in_used() as usize])
            .collect();
        for (index, (_, tensor)) in scalars.into_iter().enumerate() {
            let (chunk, offset) = arena.place(index);
            let bytes = tensors::bytes(tensor);
            chunks[chunk][offset..][..bytes.len()].copy_from_slice(&bytes);
        }
        for (chunk, bytes) in arena.chunks().iter().zip(chunks) {
            engine.write(chunk, Bytes::from_bytes_vec(bytes));
        }
        let arrays = arena.arrays(&engine);
        self.scalars = Some((positions, arena));
        Ok(arrays)
    }

    /// Launches every step, and copies the results that their kernels did not write to `outputs`.
    fn launch(&self, inputs: &[GpuArray], outputs: &[GpuArray]) -> Result<()> {
        let results = self.program.run(inputs.to_vec(), outputs)?;
        for (result, output) in results.iter().zip(outputs) {
            self.program.engine.copy(result, output);
        }
        Ok(())
    }

    /// Runs once, as the warm-up that a capture needs, and then records the same launches without
    /// running them. The inner error says why they could not be recorded.
    fn launch_and_capture(
        &self,
        inputs: &[GpuArray],
        outputs: &[GpuArray],
    ) -> Result<Result<Recording>> {
        let device = &self.program.engine.device;
        let prepared = CubeBackend::graph_prepare(device);
        let warm_up = self
            .launch(inputs, outputs)
            .and_then(|()| self.check(outputs));
        let mut recorded = prepared.map_err(anyhow::Error::from);
        if recorded.is_ok() && warm_up.is_ok() {
            recorded = CubeBackend::graph_start_capture(device).map_err(Into::into);
        }
        let launches = traffic::recorded_launches(|| {
            if recorded.is_ok() && warm_up.is_ok() {
                recorded = self.launch(inputs, outputs);
            }
        });
        // Stopping also ends a capture that was only prepared, so it comes before any error is
        // returned.
        let graph = CubeBackend::graph_stop_capture(device);
        warm_up?;
        Ok(recorded.and_then(|()| {
            Ok(Recording {
                graph: graph?,
                launches,
            })
        }))
    }

    /// Finds a failed allocation or compilation, without waiting for the device.
    fn check(&self, outputs: &[GpuArray]) -> Result<()> {
        let engine = &self.program.engine;
        let handles = outputs.iter().map(|array| &tensors::of(array).handle);
        engine
            .gpu
            .client()
            .check(handles)
            .map_err(|error| engine.fail(explain(&error)))
    }

    /// Launches a captured run again.
    #[allow(
        unsafe_code,
        reason = "CubeCL cannot know that a graph's buffers are still alive"
    )]
    fn replay(&self, Recording { graph, launches }: &Recording) -> Result<()> {
        traffic::count_replay(*launches);
        // SAFETY: the inputs are held by the caller, at the addresses of the capture. The outputs,
        // the constants and the shared buffers are held by `self`, and the graph guards the pages
        // of everything in between. All work is on one stream, under one lock.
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
        self.outputs = None;
        self.scalars = None;
        self.staging.fill(None);
        self.addresses.clear();
    }

    fn start(&mut self, inputs: Vec<Buffer>) -> Result<Vec<Buffer>> {
        let engine = self.engine();
        let mut arena = match self.outputs.take() {
            Some(arena) => arena,
            None => self.new_outputs()?,
        };
        let locations = inputs
            .into_iter()
            .enumerate()
            .map(|(input, buffer)| self.location(&arena, input, buffer));
        let mut locations: Vec<InputLocation> = locations.collect::<Result<_>>()?;
        // Until the run has started well, nothing is known about the next.
        let mut graph = self.graph.take();
        let mut earlier = std::mem::take(&mut self.addresses);
        if arena.is_lent() {
            // Somebody still holds an earlier output, so this run needs new memory, and copies its
            // parameters there.
            for location in &mut locations {
                if let InputLocation::InPlace(output) = *location {
                    *location = InputLocation::Device(arena.array(&engine, output));
                }
            }
            arena = self.new_outputs()?;
            earlier.clear();
        }

        let inputs = self.place(locations, &arena)?;
        let outputs = arena.arrays(&engine);
        let addresses: Vec<Address> = inputs.iter().map(address).collect();
        let is_repeated = addresses == earlier && !earlier.is_empty();
        // A capture for other addresses frees its memory before this run needs any.
        if !is_repeated {
            graph = None;
        }
        if let Some(graph) = graph {
            self.replay(&graph)?;
            self.graph = Some(graph);
        } else if is_repeated && self.attempts_left > 0 {
            match self.launch_and_capture(&inputs, &outputs)? {
                Ok(graph) => self.graph = Some(graph),
                Err(reason) => {
                    self.attempts_left -= 1;
                    engine.gpu.vouch_for(arena.chunks());
                    if self.attempts_left == 0 {
                        engine
                            .capture_failure
                            .get_or_init(|| first_lines(&format!("{reason:#}")));
                    }
                }
            }
        } else {
            self.launch(&inputs, &outputs)?;
            self.check(&outputs)?;
        }
        self.outputs = Some(arena);
        self.addresses = addresses;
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
    use crate::engine::Engine;

    #[test]
    fn a_run_that_cannot_be_captured_still_gives_its_results() {
        let [inputs, outputs] =
            ["x", "y"].map(|name| vec![ValueInfo::fixed(name, DType::Float32, &[2])]);
        let graph = Graph {
            nodes: vec![Node::new("Neg", &["x"], &["y"])],
            inputs,
            outputs,
            ..Graph::default()
        };
        exclusive(|| {
            let engine = crate::gpu::adapters::wgpu_adapter()
                .unwrap()
                .engine(None)
                .unwrap();
            let mut program = Program::new(
                Arc::new(engine.clone()),
                Plan::new(&graph, &[&[2]]).unwrap(),
            )
            .unwrap();
            let negate = program.kernels.remove(0);
            let uploader = engine.clone();
            program.kernels.push(Box::new(move |operands| {
                let results = negate(operands);
                // A capture refuses any upload.
                uploader.upload(Tensor::scalar(0.0));
                results
            }));
            let mut replayer = Replayer::new(program);
            for run in 1..=2 + CAPTURE_ATTEMPTS {
                let x = Tensor::from_f32(&[2], vec![run as f32, 0.5]);
                let y = replayer
                    .start(vec![x.into()])
                    .unwrap()
                    .remove(0)
                    .into_host()
                    .unwrap();
                assert_eq!(*y.to_f32(), [-(run as f32), -0.5]);
                assert!(
                    replayer.graph.is_none() && engine.read_status().unwrap().fault().is_none()
                );
            }
            assert_eq!(replayer.attempts_left, 0);
            let reason = engine.capture_failure.get().unwrap();
            assert!(reason.contains("captur"), "{reason}");
        });
    }
}
