//! Measures where the time of a training step goes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use indexmap::IndexMap;
use qat_base::ErrorKind;
use qat_data::{Dataset, Feed, Order};
use qat_eval::data::describe;
use qat_ranks::Group;
use qat_runtime::{Device, Peaks, Profiler, StepTime};
use qat_store::Folder;
use serde::Serialize;

use crate::benchmark::TIMING_LEARNING_RATE;
use crate::trainer::Trainer;

const WARM_UP_STEPS: usize = 2;
const MIN_STEPS: usize = 3;
const MIN_TIME: Duration = Duration::from_secs(1);

/// The time of each kernel in a training step, beside the machine's peak rates.
///
/// Rates are in billions a second, and a multiply-add is two operations.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Profile {
    /// Each kind of kernel, the costliest first.
    pub kernels: Vec<ProfileRow>,
    /// Each launch of a kernel, under the name of the value that it makes, the costliest first.
    pub layers: Vec<ProfileRow>,
    /// The machine's measured peak in float32.
    pub peak_gflops: f64,
    /// Its peak for GEMMs of quantized values, if the CPU computes those in integers.
    pub peak_integer_gops: Option<f64>,
    /// Its peak in bfloat16, if the CPU has that.
    pub peak_bf16_gflops: Option<f64>,
    /// Its memory bandwidth: the bytes that a large copy reads and writes.
    pub peak_gb_per_s: f64,
    /// The most memory that the process has held so far, where the system tells.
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
    /// The rate of a GEMM or a convolution. It counts the operations of the plain algorithm, so
    /// Winograd's can exceed the peak.
    pub gflops: Option<f64>,
    /// The memory rate, counting each operand and result once. What is still in a cache can exceed
    /// the peak.
    pub gb_per_s: f64,
    /// The greater of its two rates, each over the machine's peak for it.
    pub share_of_peak: f64,
}

/// Times each kernel of a folder's training step on a CPU, with all of `batch` as one batch.
pub fn profile(
    folder: Folder,
    batch: &Dataset,
    device: &Device,
    ranks: &'static Group,
) -> Result<Profile> {
    let Some(threads) = device.thread_count() else {
        return Err(ErrorKind::Device.error("only the CPU can be profiled; use the device cpu"));
    };
    let profiler = Arc::<Profiler>::default();
    let device = Device::cpu_with(
        Some(threads),
        device.precision(),
        Some(Arc::clone(&profiler)),
    )?;
    let mut trainer = Trainer::new(folder, &device, ranks)?;
    trainer.optimizer.learning_rate = TIMING_LEARNING_RATE;
    let samples = batch.select(trainer.module.data_inputs())?;
    let count = samples.count()?;
    let mut feed = Feed::new(&samples, Order::plain(count, count), 0..u64::MAX)?;

    let began = Instant::now();
    let mut runs = Vec::new();
    while runs.len() < WARM_UP_STEPS + MIN_STEPS || began.elapsed() < MIN_TIME {
        trainer
            .start_step(&mut feed)
            .with_context(|| format!("a step on {}", describe(batch)))?;
        runs.push(profiler.take());
    }
    drop(feed);
    let peak_memory_mib = peak_memory_mib();
    drop(trainer);
    let steps = medians(&runs[WARM_UP_STEPS..]);
    let peaks = device.install(Peaks::measure);

    let mut kinds = IndexMap::<_, Vec<&StepTime>>::new();
    for step in &steps {
        kinds
            .entry((&step.kernel, step.method))
            .or_default()
            .push(step);
    }
    let sorted = |mut rows: Vec<ProfileRow>| {
        rows.sort_by(|a, b| b.ms.total_cmp(&a.ms));
        rows
    };
    Ok(Profile {
        kernels: sorted(
            kinds
                .values()
                .map(|steps| row(steps, None, &peaks))
                .collect(),
        ),
        layers: sorted(
            steps
                .iter()
                .map(|step| row(&[step], Some(step.place.clone()), &peaks))
                .collect(),
        ),
        peak_gflops: peaks.float_operations / 1e9,
        peak_integer_gops: peaks.integer_operations.map(|rate| rate / 1e9),
        peak_bf16_gflops: peaks.bf16_operations.map(|rate| rate / 1e9),
        peak_gb_per_s: peaks.bytes / 1e9,
        peak_memory_mib,
    })
}

/// Returns each launch of a kernel with its median time over the runs.
fn medians(runs: &[Vec<StepTime>]) -> Vec<StepTime> {
    let median = |(index, step): (usize, &StepTime)| {
        let mut times: Vec<Duration> = runs
            .iter()
            .filter_map(|run| Some(run.get(index)?.time))
            .collect();
        times.sort_unstable();
        StepTime {
            time: times[times.len() / 2],
            ..step.clone()
        }
    };
    runs[0].iter().enumerate().map(median).collect()
}

/// Adds up launches of one kind of kernel.
fn row(steps: &[&StepTime], layer: Option<String>, peaks: &Peaks) -> ProfileRow {
    let seconds = steps
        .iter()
        .map(|step| step.time.as_secs_f64())
        .sum::<f64>()
        .max(1e-9);
    let rate = |count: fn(&StepTime) -> usize| {
        steps.iter().map(|step| count(step) as f64).sum::<f64>() / seconds
    };
    let operations = rate(|step| 2 * step.multiply_adds);
    let bytes = rate(|step| step.bytes);
    let StepTime { kernel, method, .. } = steps[0];
    let peak = match *method {
        "int8" | "int16" => peaks.integer_operations,
        "rounded" => peaks.rounded_operations,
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
        share_of_peak: (operations / peak.unwrap_or(peaks.float_operations))
            .max(bytes / peaks.bytes),
    }
}

fn peak_memory_mib() -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kib = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:"))?
        .trim()
        .strip_suffix("kB")?;
    Some(kib.trim().parse::<f64>().ok()? / 1024.0)
}
