//! Where the time of a training step goes.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use indexmap::IndexMap;
use qat_runtime::{Peaks, Profiler, StepTime};
use serde::Serialize;

use crate::error::public;
use crate::{Dataset, Device, Result, Trainer};

const WARM_UP_STEPS: usize = 2;
const LEAST_STEPS: usize = 3;
const LEAST_TIME: Duration = Duration::from_secs(1);

/// The result of [`profile`]. Rates are in billions a second, and a multiply-add is two operations.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Profile {
    /// Each kind of kernel, the costliest first.
    pub kernels: Vec<ProfileRow>,
    /// Each launch of a kernel, under the name of the value that it makes, the costliest first.
    pub layers: Vec<ProfileRow>,
    /// The machine's measured peak in float32.
    pub peak_gflops: f64,
    /// The same for products of levels, if the CPU computes those in integers.
    pub peak_integer_gops: Option<f64>,
    /// The same in bfloat16, if the CPU has that.
    pub peak_bf16_gflops: Option<f64>,
    /// The bytes that a large copy reads and writes.
    pub peak_gb_per_s: f64,
    /// The most that the process has held so far, where the system tells.
    pub peak_memory_mib: Option<f64>,
}

/// A kernel's cost in one step.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ProfileRow {
    /// The kernel, with its arithmetic or algorithm.
    pub kernel: String,
    /// In [`Profile::layers`], the value that it makes.
    pub layer: Option<String>,
    /// How often it runs.
    pub calls: usize,
    /// The sum of the calls' median times.
    pub ms: f64,
    /// For a product or a convolution, in operations of the plain algorithm, so Winograd's can exceed the peak.
    pub gflops: Option<f64>,
    /// Counting each operand and result once. What is still in a cache can exceed the peak.
    pub gb_per_s: f64,
    /// The greater of its two rates, each over the machine's peak for it.
    pub share_of_peak: f64,
}

/// Times each kernel of the step that a [`Trainer`] takes on a CPU, with all of `batch` as one batch.
pub fn profile(artifacts: impl AsRef<Path>, batch: &Dataset, device: &Device) -> Result<Profile> {
    let profiler = Arc::<Profiler>::default();
    let runtime = public(|| {
        let threads = device.runtime.thread_count().context("only the CPU can be profiled; use the device cpu")?;
        qat_runtime::Device::cpu_with(Some(threads), device.runtime.precision(), Some(Arc::clone(&profiler)))
    })?;
    let mut trainer = Trainer::new(artifacts, &Device { runtime: runtime.clone(), notices: Vec::new() })?;
    trainer.optimizer.set_learning_rate(1e-5);
    let runs = public(|| {
        let ((mut feed, _), began, mut runs) =
            (batch.repeated(trainer.module.data_inputs())?, Instant::now(), Vec::new());
        while runs.len() < WARM_UP_STEPS + LEAST_STEPS || began.elapsed() < LEAST_TIME {
            trainer.start_step(&mut feed).with_context(|| format!("a step on {}", batch.describe()))?;
            runs.push(profiler.take());
        }
        Ok(runs.split_off(WARM_UP_STEPS))
    })?;
    let peak_memory_mib = peak_memory_mib();
    drop(trainer);
    let (steps, peaks) = (medians(&runs), runtime.install(Peaks::measure));

    let mut kinds = IndexMap::<_, Vec<&StepTime>>::new();
    steps.iter().for_each(|step| kinds.entry((&step.kernel, step.method)).or_default().push(step));
    let sorted = |mut rows: Vec<ProfileRow>| {
        rows.sort_by(|a, b| b.ms.total_cmp(&a.ms));
        rows
    };
    Ok(Profile {
        kernels: sorted(kinds.values().map(|steps| row(steps, None, &peaks)).collect()),
        layers: sorted(steps.iter().map(|step| row(&[step], Some(step.place.clone()), &peaks)).collect()),
        peak_gflops: peaks.float_operations / 1e9,
        peak_integer_gops: peaks.integer_operations.map(|rate| rate / 1e9),
        peak_bf16_gflops: peaks.bf16_operations.map(|rate| rate / 1e9),
        peak_gb_per_s: peaks.bytes / 1e9,
        peak_memory_mib,
    })
}

fn medians(runs: &[Vec<StepTime>]) -> Vec<StepTime> {
    let median = |(index, step): (usize, &StepTime)| {
        let mut times: Vec<Duration> = runs.iter().filter_map(|run| Some(run.get(index)?.time)).collect();
        times.sort_unstable();
        StepTime { time: times[times.len() / 2], ..step.clone() }
    };
    runs[0].iter().enumerate().map(median).collect()
}

/// The steps are of one kind.
fn row(steps: &[&StepTime], layer: Option<String>, peaks: &Peaks) -> ProfileRow {
    let seconds = steps.iter().map(|step| step.time.as_secs_f64()).sum::<f64>().max(1e-9);
    let rate = |count: fn(&StepTime) -> usize| steps.iter().map(|step| count(step) as f64).sum::<f64>() / seconds;
    let (operations, bytes) = (rate(|step| 2 * step.multiply_adds), rate(|step| step.bytes));
    let StepTime { kernel, method, .. } = steps[0];
    let peak = match *method {
        "int8" | "int16" => peaks.integer_operations,
        "bf16" => peaks.bf16_operations,
        _ => None,
    };
    ProfileRow {
        kernel: format!("{kernel} {method}").trim_end().into(),
        layer,
        calls: steps.len(),
        ms: 1e3 * seconds,
        gflops: (operations > 0.0).then_some(operations / 1e9),
        gb_per_s: bytes / 1e9,
        share_of_peak: (operations / peak.unwrap_or(peaks.float_operations)).max(bytes / peaks.bytes),
    }
}

fn peak_memory_mib() -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.trim().strip_suffix("kB")?;
    Some(kib.trim().parse::<f64>().ok()? / 1024.0)
}
