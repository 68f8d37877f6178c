//! Runs a plan on the CPU: with quantized values as bytes where it can, and otherwise with floats.

use anyhow::{Result, ensure};
use qat_plan::Plan;

use super::Cpu;
use super::schedule::{QuantizedStorage, RunEnd, Schedule};
use super::slices::Stored;
use crate::buffer::Buffer;
use crate::runnable::{OnOutput, Runnable};

/// A plan that is ready to run on the CPU.
pub struct CpuProgram {
    engine: Cpu,
    /// The plan as it was given, before any fusion.
    plan: Plan,
    /// The schedule that every run tries first.
    with_levels: Schedule,
    /// The schedule for a run that starts again, once one has. A byte holds no NaN, so a run that
    /// meets one, or a scale that is not positive, needs floats.
    with_floats: Option<Schedule>,
}

impl CpuProgram {
    /// Fuses the plan, lays out its memory, and chooses its kernels.
    pub fn new(engine: Cpu, plan: Plan) -> Result<Self> {
        let with_levels = Schedule::new(&engine, plan.clone(), QuantizedStorage::AsLevels)?;
        Ok(Self {
            engine,
            plan,
            with_levels,
            with_floats: None,
        })
    }

    /// Runs the plan. A run that starts again gives some outputs twice.
    fn run(&mut self, inputs: Vec<Buffer>, on_output: &mut OnOutput) -> Result<()> {
        let inputs = inputs
            .into_iter()
            .map(|buffer| Stored::of_buffer(buffer, &self.engine));
        let inputs: Vec<Stored> = inputs.collect::<Result<_>>()?;
        // A second handle on an input keeps kernels from overwriting it, so it is taken only where
        // it may be needed.
        let kept = self.with_levels.has_levels().then(|| inputs.clone());
        let mut end = self.with_levels.run(&self.engine, inputs, on_output)?;
        if end == RunEnd::NeedsFloats
            && let Some(inputs) = kept
        {
            let schedule = match &mut self.with_floats {
                Some(schedule) => schedule,
                none => none.insert(Schedule::new(
                    &self.engine,
                    self.plan.clone(),
                    QuantizedStorage::AsFloats,
                )?),
            };
            end = schedule.run(&self.engine, inputs, on_output)?;
        }
        ensure!(
            end == RunEnd::Finished,
            "a run with floats alone asked for floats"
        );
        Ok(())
    }
}

impl Runnable for CpuProgram {
    fn wake(&mut self) -> Result<()> {
        self.engine.pool.make_room(self.with_levels.peak_bytes())
    }

    fn start(&mut self, inputs: Vec<Buffer>) -> Result<Vec<Buffer>> {
        let mut outputs = vec![None; self.plan.outputs.len()];
        self.run(inputs, &mut |position, output| {
            outputs[position] = Some(output)
        })?;
        Ok(outputs.into_iter().flatten().collect())
    }

    fn stream(
        &mut self,
        inputs: Vec<Buffer>,
        on_output: &mut OnOutput,
    ) -> Result<Vec<(usize, Buffer)>> {
        let mut is_given = vec![false; self.plan.outputs.len()];
        self.run(inputs, &mut |position, output| {
            if !is_given[position] {
                is_given[position] = true;
                on_output(position, output);
            }
        })?;
        Ok(Vec::new())
    }
}
