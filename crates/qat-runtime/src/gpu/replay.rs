//! Runs a program on buffers that stay where they are, so that its launches can be captured once
//! and replayed.
//!
//! The outputs lie in an arena, which a run overwrites only if nobody holds them any more. Host
//! inputs are written to fixed buffers. A parameter that the program updates lives at its output's
//! place. A run whose inputs lie where those of an earlier one did is captured. [`kept`] decides how
//! long all that stays.

use std::collections::hash_map::Entry;

use anyhow::Result;
use burn_backend::Backend;
use burn_cubecl::CubeBackend;
use cubecl::bytes::Bytes;
use qat_graph::Tensor;
use qat_plan::Slot;
use qat_plan::chain::Kind;

use super::arena::Arena;
use super::engine::GpuEngine;
use super::errors::{explain, first_lines};
use super::exclusive;
use super::kept::{self, Kept, KnownRun, Outputs, Recording, Shelf};
use super::schedule::Schedule;
use super::tensors::{self, Address, GpuArray, address};
use super::traffic::{self, Event};
use crate::buffer::Buffer;
use crate::memory::is_out_of_memory;
use crate::runnable::Runnable;

/// How often in a row a capture may fail before it is given up. The recording may find the memory of
/// the warm-up laid out differently, and a second try has both.
const CAPTURE_ATTEMPTS: u32 = 3;
/// The words that an optimizer's run takes beside its outputs, roughly: a few sums and scalars.
const UPDATE_WORDS: usize = 1 << 14;

/// A program on a GPU, with the buffers that stay in place for it and the captures of its launches.
pub struct Replayer {
    runner: Runner,
    shelf: Shelf,
}

/// The part of a [`Replayer`] that no other program can take away.
struct Runner {
    program: Schedule,
    /// For each input, the output that replaces it.
    replaced_by: Vec<Option<usize>>,
    attempts_left: u32,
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
        let mut replaced_by = vec![None; program.plan.inputs.len()];
        for (input, output) in program.plan.updated_inputs() {
            replaced_by[input] = Some(output);
        }
        Self {
            runner: Runner {
                program,
                replaced_by,
                attempts_left: CAPTURE_ATTEMPTS,
            },
            shelf: exclusive(Shelf::new),
        }
    }
}

impl Runner {
    fn engine(&self) -> GpuEngine {
        GpuEngine::clone(&self.program.engine)
    }

    /// Takes out the arena of the outputs, or allocates one.
    fn take_outputs(&self, kept: &mut Kept) -> Result<Outputs> {
        if let Some(outputs) = kept.outputs.take() {
            return Ok(outputs);
        }
        kept.runs.clear();
        kept.note_growth();
        let plan = &self.program.plan;
        let tensor = |&slot: &Slot| (Kind::of(plan.values[slot].dtype), plan.shape(slot));
        let tensors = plan.outputs.iter().map(tensor).collect();
        kept::allocate(&self.engine(), tensors).map(Outputs)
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
    fn place(
        &self,
        kept: &mut Kept,
        locations: Vec<InputLocation>,
        outputs: &Arena,
    ) -> Result<Vec<GpuArray>> {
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
                    let array = match own {
                        Some(own) => own,
                        None => self.staging(kept, input, &tensor)?,
                    };
                    let bytes = tensors::bytes(tensor);
                    uploaded += bytes.len();
                    engine.write_pinned(&tensors::of(&array).handle, bytes);
                    Some(array)
                }
            });
        }
        engine.note_run(uploaded)?;
        // The scalars fill the gaps that they have left among the arrays.
        let mut scalars = self.place_scalars(kept, scalars)?.into_iter();
        Ok(arrays
            .into_iter()
            .filter_map(|array| array.or_else(|| scalars.next()))
            .collect())
    }

    /// The fixed buffer for an input that comes from the host.
    fn staging(&self, kept: &mut Kept, input: usize, tensor: &Tensor) -> Result<GpuArray> {
        let engine = self.engine();
        let arena = match kept.staging.entry(input) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let only = (Kind::of(tensor.dtype()), tensor.shape().to_vec());
                place.insert(kept::allocate(&engine, vec![only])?)
            }
        };
        Ok(arena.array(&engine, 0))
    }

    /// Uploads the scalar inputs, such as the learning rate and the step, all at once.
    fn place_scalars(
        &self,
        kept: &mut Kept,
        scalars: Vec<(usize, Tensor)>,
    ) -> Result<Vec<GpuArray>> {
        let engine = self.engine();
        let positions = scalars.iter().map(|(input, _)| *input).collect::<Vec<_>>();
        let arena = match kept.scalars.take() {
            Some((known, arena)) if known == positions => arena,
            _ => kept::allocate(
                &engine,
                scalars
                    .iter()
                    .map(|(_, tensor)| (Kind::of(tensor.dtype()), Vec::new()))
                    .collect(),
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
        kept.scalars = Some((positions, arena));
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
            .map_err(|error| explain(&error))
    }

    /// Launches a captured run again.
    #[allow(
        unsafe_code,
        reason = "CubeCL cannot know that a graph's buffers are still alive"
    )]
    fn replay(&self, Recording { graph, launches }: &Recording) -> Result<()> {
        traffic::count_replay(*launches);
        // SAFETY: the inputs and the outputs are held by the caller, at the addresses of the capture.
        // The constants and the shared buffers are held by `self`, and the graph guards the pages
        // of everything in between. All work is on one stream, under one lock.
        Ok(unsafe { CubeBackend::graph_replay(&self.program.engine.device, graph) }?)
    }

    /// Launches the kernels one by one, and captures them too if `captures`.
    fn launch_anew(
        &mut self,
        inputs: &[GpuArray],
        arena: &Arena,
        captures: bool,
    ) -> Result<Option<Recording>> {
        let engine = self.engine();
        let outputs = arena.arrays(&engine);
        if !captures || self.attempts_left == 0 {
            self.launch(inputs, &outputs)?;
            return self.check(&outputs).map(|()| None);
        }
        match self.launch_and_capture(inputs, &outputs)? {
            Ok(recording) => {
                traffic::count(Event::Capture);
                self.attempts_left = CAPTURE_ATTEMPTS;
                Ok(Some(recording))
            }
            Err(reason) => {
                self.attempts_left -= 1;
                engine.gpu.vouch_for(arena.chunks());
                if self.attempts_left == 0 {
                    engine
                        .capture_failure
                        .get_or_init(|| first_lines(&format!("{reason:#}")));
                }
                Ok(None)
            }
        }
    }

    /// Does what [`Runner::launch_anew`] does. If memory is short, it gives up every capture and
    /// tries again.
    fn launch_to_fit(
        &mut self,
        kept: &mut Kept,
        inputs: &[GpuArray],
        arena: &Arena,
        captures: bool,
    ) -> Result<Option<Recording>> {
        let engine = self.engine();
        // A second try would update the parameters twice.
        let works_in_place = self.replaced_by.iter().any(Option::is_some);
        if works_in_place {
            kept::make_room(&engine, &[UPDATE_WORDS]);
        }
        let mut outcome = self.launch_anew(inputs, arena, captures);
        if !works_in_place && outcome.as_ref().is_err_and(is_out_of_memory) {
            let had_own = kept.give_up_captures();
            if kept::give_up_all(&engine) || had_own {
                // Unlike a reset, this keeps the faults and the losses of earlier runs.
                engine.gpu.vouch_for(arena.chunks());
                outcome = self.launch_anew(inputs, arena, false);
            }
        }
        outcome.map_err(|error| engine.fail(error))
    }

    /// Starts a run, and returns its outputs.
    fn start(&mut self, kept: &mut Kept, inputs: Vec<Buffer>) -> Result<Vec<Buffer>> {
        let engine = self.engine();
        let mut arena = self.take_outputs(kept)?;
        let locations = inputs
            .into_iter()
            .enumerate()
            .map(|(input, buffer)| self.location(&arena, input, buffer));
        let mut locations: Vec<InputLocation> = locations.collect::<Result<_>>()?;
        if arena.is_lent() {
            // Somebody still holds an earlier output, so this run needs new memory, and copies its
            // parameters there.
            for location in &mut locations {
                if let InputLocation::InPlace(output) = *location {
                    *location = InputLocation::Device(arena.array(&engine, output));
                }
            }
            drop(arena);
            arena = self.take_outputs(kept)?;
        }

        let inputs = self.place(kept, locations, &arena)?;
        let addresses: Vec<Address> = inputs.iter().map(address).collect();
        let recording = match kept.take_run(&engine, &addresses) {
            Some(KnownRun {
                recording: Some(recording),
                ..
            }) => {
                self.replay(&recording)?;
                Some(recording)
            }
            known => {
                let captures = known.is_some() && !addresses.is_empty();
                let recording = self.launch_to_fit(kept, &inputs, &arena, captures)?;
                if recording.is_some() {
                    kept.note_growth();
                }
                recording
            }
        };
        kept.runs.push(KnownRun {
            addresses,
            recording,
        });
        let outputs = self.program.output_buffers(arena.arrays(&engine));
        kept.outputs = Some(arena);
        Ok(outputs)
    }
}

impl Runnable for Replayer {
    fn wake(&mut self) -> Result<()> {
        exclusive(|| {
            self.shelf.with(|kept| {
                kept.outputs = Some(self.runner.take_outputs(kept)?);
                Ok(())
            })
        })
    }

    fn rest(&mut self) {
        exclusive(|| {
            self.shelf.with(|kept| {
                if kept.outputs.is_none() || !kept.may_keep_spares(&self.runner.engine()) {
                    kept.clear();
                }
            });
        });
    }

    fn start(&mut self, inputs: Vec<Buffer>) -> Result<Vec<Buffer>> {
        self.shelf.with(|kept| {
            let outputs = self.runner.start(kept, inputs);
            if outputs.is_err() || kept::keeps_nothing() {
                kept.clear();
            }
            outputs
        })
    }
}

impl Drop for Replayer {
    fn drop(&mut self) {
        exclusive(|| self.shelf.with(Kept::clear));
    }
}

#[cfg(all(test, feature = "wgpu"))]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicBool, Ordering};

    use qat_graph::{DType, Graph, Node, ValueInfo};
    use qat_plan::Plan;

    use super::*;
    use crate::engine::Engine;
    use crate::gpu::losses::DeviceLosses;
    use crate::gpu::program::with_floats;
    use crate::gpu::schedule::StepKernel;
    use crate::kernel::unary;
    use crate::losses::LossLog;

    fn engine() -> GpuEngine {
        let adapter = crate::gpu::adapters::wgpu_adapter().unwrap();
        adapter.engine(None).unwrap()
    }

    /// A program that negates two numbers. `meddle` sees its kernel's input, and may replace it.
    fn negation(
        engine: &GpuEngine,
        meddle: impl Fn(&GpuEngine, &mut GpuArray) + Send + Sync + 'static,
    ) -> Replayer {
        let [inputs, outputs] =
            ["x", "y"].map(|name| vec![ValueInfo::fixed(name, DType::Float32, &[2])]);
        let graph = Graph {
            nodes: vec![Node::new("Neg", &["x"], &["y"])],
            inputs,
            outputs,
            ..Graph::default()
        };
        let plan = Plan::new(&graph, &[&[2]]).unwrap();
        let mut program = with_floats(engine, plan).unwrap();
        let engine = engine.clone();
        program.kernels[0] = StepKernel::Whole(unary(move |mut x| {
            meddle(&engine, &mut x);
            x * -1.0
        }));
        Replayer::new(program)
    }

    fn negate(replayer: &mut Replayer, number: f32) -> Result<()> {
        let x = Tensor::from_f32(&[2], vec![number, 0.5]);
        let y = replayer.start(vec![x.into()])?.remove(0).into_host()?;
        assert_eq!(*y.to_f32(), [-number, -0.5]);
        Ok(())
    }

    fn has_capture(shelf: &Shelf) -> bool {
        shelf.with(|kept| kept.runs.iter().any(|run| run.recording.is_some()))
    }

    #[test]
    fn a_run_that_cannot_be_captured_still_gives_its_results() {
        exclusive(|| {
            let engine = engine();
            // A capture refuses any upload.
            let mut replayer = negation(&engine, |engine, _| {
                engine.upload(Tensor::scalar(0.0));
            });
            for run in 1..=2 + CAPTURE_ATTEMPTS {
                negate(&mut replayer, run as f32).unwrap();
                assert!(!has_capture(&replayer.shelf));
                assert!(engine.read_status().unwrap().fault().is_none());
            }
            assert_eq!(replayer.runner.attempts_left, 0);
            let reason = engine.capture_failure.get().unwrap();
            assert!(reason.contains("captur"), "{reason}");
        });
    }

    #[test]
    fn captures_are_given_up_before_a_lack_of_memory_is_reported() {
        exclusive(|| {
            let engine = engine();
            let mut log = DeviceLosses::new(engine.clone());
            let terms = Tensor::from_i64(&[], vec![7]);
            log.add(Tensor::scalar(1.5).into(), terms.into()).unwrap();

            let mut resting = negation(&engine, |_, _| {});
            for run in 0..3 {
                negate(&mut resting, run as f32).unwrap();
            }
            resting.rest();
            assert!(has_capture(&resting.shelf));
            let resting = Arc::new(resting);

            // An allocation that truly fails stands for a device that the capture has filled.
            let is_full = Arc::new(AtomicBool::new(false));
            let mut needy = negation(&engine, {
                let resting = Arc::clone(&resting);
                let is_full = Arc::clone(&is_full);
                move |engine, x| {
                    if has_capture(&resting.shelf) || is_full.load(Ordering::Relaxed) {
                        let size = engine.gpu.client().properties().memory.max_page_size;
                        let failed = engine.gpu.client().empty(2 * size as usize);
                        *x = engine.array(Kind::Float, &[2], failed.offset_end(2 * size - 8));
                    }
                }
            });
            negate(&mut needy, 1.0).unwrap();
            assert!(!has_capture(&resting.shelf));
            let (losses, error) = log.take();
            assert!(error.is_none());
            assert_eq!(Vec::from_iter(losses.iter().map(|step| step.loss)), [1.5]);

            is_full.store(true, Ordering::Relaxed);
            assert!(is_out_of_memory(&negate(&mut needy, 2.0).unwrap_err()));
            is_full.store(false, Ordering::Relaxed);
            negate(&mut needy, 3.0).unwrap();
        });
    }
}
