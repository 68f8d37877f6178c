//! Runs a plan on a GPU: with quantized values as bytes where it can, and otherwise with floats.
//!
//! A byte holds no NaN, and the host only hears of one if it waits. So it waits for a program's first
//! run, and for any whose caller waits anyway. If that has met one, the program takes floats from then
//! on. In any other run, the NaN counts as a loss that is not finite.

use anyhow::Result;
use qat_kernels_gpu::{Format, MAX_INTEGER_DEPTH};
use qat_plan::{AttentionLimits, Fusions, Plan};

use super::engine::GpuEngine;
use super::exclusive;
use super::replay::Replayer;
use super::schedule::Schedule;
use crate::buffer::Buffer;
use crate::runnable::Runnable;

/// The most tensors that merging gives a chain. More would crowd the registers.
const MAX_CHAIN_TENSORS: usize = 12;
/// The most buffers that a kernel binds beside a chain's tensors: a GEMM's operands with their scales
/// and zero points, and the status.
const OTHER_BINDINGS: usize = 7;
/// The fewest buffers that a kernel must be able to bind for levels to be stored.
const MIN_BINDINGS_FOR_LEVELS: usize = 16;
/// The scores for each thread of the device from which float attention is worth computing in tiles.
const MIN_FLOAT_SCORES_PER_THREAD: usize = 256;

/// A plan that is ready to run on a GPU.
pub struct GpuProgram {
    engine: GpuEngine,
    replayer: Replayer,
    /// The plan as it was given, for as long as the replayer's stores levels.
    plan: Option<Plan>,
    /// Whether a run has been seen to need no floats.
    is_tried: bool,
}

impl GpuProgram {
    /// Fuses the plan, and chooses its kernels.
    pub fn new(engine: &GpuEngine, plan: Plan) -> Result<Self> {
        let schedule = Schedule::new(engine, plan.clone(), fusions(engine))?;
        Ok(Self {
            engine: engine.clone(),
            plan: schedule.has_levels().then_some(plan),
            replayer: Replayer::new(schedule),
            is_tried: false,
        })
    }
}

impl Runnable for GpuProgram {
    fn wake(&mut self) -> Result<()> {
        self.replayer.wake()
    }

    fn rest(&mut self) {
        self.replayer.rest();
    }

    fn start(&mut self, inputs: Vec<Buffer>) -> Result<Vec<Buffer>> {
        if self.is_tried {
            self.replayer.start(inputs)
        } else {
            self.run(inputs)
        }
    }

    fn run(&mut self, inputs: Vec<Buffer>) -> Result<Vec<Buffer>> {
        let Some(plan) = &self.plan else {
            return self.replayer.start(inputs);
        };
        let outputs = self.replayer.start(inputs.clone())?;
        if !exclusive(|| self.engine.take_need_for_floats())? {
            self.is_tried = true;
            return Ok(outputs);
        }
        drop(outputs);
        self.replayer = Replayer::new(with_floats(&self.engine, plan.clone())?);
        self.plan = None;
        self.replayer.start(inputs)
    }
}

/// A schedule that stores no levels.
pub fn with_floats(engine: &GpuEngine, plan: Plan) -> Result<Schedule> {
    let limits = Fusions {
        levels: false,
        ..fusions(engine)
    };
    Schedule::new(engine, plan, limits)
}

/// What the kernels can do on this device.
fn fusions(engine: &GpuEngine) -> Fusions {
    let traits = engine.gpu.traits();
    let bindings = engine.gpu.client().properties().hardware.max_bindings as usize;
    let attention = AttentionLimits {
        max_head_size: traits.max_head_size(AttentionLimits::MAX_MATMULS),
        min_float_scores: MIN_FLOAT_SCORES_PER_THREAD * traits.threads,
    };
    Fusions {
        chain_tensors: (bindings.saturating_sub(OTHER_BINDINGS) / 2).min(MAX_CHAIN_TENSORS),
        failures: true,
        integer_sums: false,
        max_row_length: usize::MAX,
        rows_anywhere: false,
        layers: true,
        levels: bindings >= MIN_BINDINGS_FOR_LEVELS,
        channel_scales_to_depth: Some(if traits.has_tensor_cores {
            MAX_INTEGER_DEPTH
        } else {
            0
        }),
        bf16_backward: engine.backward_format == Format::Bf16,
        attention: traits.has_tensor_cores.then_some(attention),
        depthwise_channels_last: true,
    }
}
