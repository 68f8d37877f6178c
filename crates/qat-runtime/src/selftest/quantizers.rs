//! Self-tests of FakeQuant, which must be exact, and a measure of its speed.

use std::time::{Duration, Instant};

use anyhow::Result;
use qat_graph::{Builder, DType, Graph, QuantSpec, QuantSpecExt, Tensor, ValueInfo};

use super::case::{Case, check};
use super::{CLOSE, SelfTest};
use crate::device::Device;
use crate::session::Session;

/// The shape of the tensor that is quantized.
const SHAPE: [usize; 3] = [5, 37, 29];
/// Which elements share a scale.
#[derive(Clone, Copy)]
struct Granularity {
    axis: Option<usize>,
    block_size: usize,
    scale_shape: &'static [usize],
}

const PER_TENSOR: Granularity = Granularity {
    axis: None,
    block_size: 0,
    scale_shape: &[],
};
const GRANULARITIES: [Granularity; 5] = [
    PER_TENSOR,
    Granularity {
        axis: Some(0),
        block_size: 0,
        scale_shape: &[5],
    },
    Granularity {
        axis: Some(1),
        block_size: 0,
        scale_shape: &[37],
    },
    Granularity {
        axis: Some(2),
        block_size: 0,
        scale_shape: &[29],
    },
    Granularity {
        axis: Some(1),
        block_size: 8,
        scale_shape: &[5, 5, 29],
    },
];
const INTEGERS: [DType; 7] = [
    DType::Int8,
    DType::UInt8,
    DType::Int4,
    DType::UInt4,
    DType::Int16,
    DType::UInt16,
    DType::Int32,
];
const FLOATS: [DType; 4] = [
    DType::Float8E4M3FN,
    DType::Float8E4M3FNUZ,
    DType::Float8E5M2,
    DType::Float8E5M2FNUZ,
];

/// The self-tests of this module.
pub fn checks() -> Result<Vec<SelfTest>> {
    let mut checks = Vec::new();
    for dtype in INTEGERS.into_iter().chain(FLOATS) {
        let spec = QuantSpec::per_tensor(dtype)?;
        // The float formats differ from each other only in constants, and each takes a compilation.
        let some = if FLOATS[1..].contains(&dtype) {
            &GRANULARITIES[..1]
        } else {
            &GRANULARITIES
        };
        checks.push(check(
            &format!("FakeQuant {dtype}, and its mask"),
            0.0,
            |c| {
                some.iter()
                    .map(|&granularity| {
                        Quantizer::new(c, spec, granularity, Scale::Fixed).on_hard_values(c)
                    })
                    .collect()
            },
        )?);
    }
    let spec = QuantSpec::per_tensor(DType::Int8)?;
    let after_activations = |c: &Case, scale| {
        let quantizer = || Quantizer::new(c, spec, PER_TENSOR, scale);
        let x = || c.varying(c.random(&[3, 50_000], -9.0, 9.0));
        let relu = c.op("Relu", &[&x()]);
        let clip = c.op("Clip", &[&x(), &c.float(0.0), &c.float(6.0)]);
        vec![quantizer().apply(c, &relu), quantizer().apply(c, &clip)]
    };
    checks.push(check("FakeQuant after Relu and Clip", 0.0, |c| {
        after_activations(c, Scale::Fixed)
    })?);
    checks.push(check("FakeQuant, then a sum and another", 0.0, |c| {
        let quantizer = Quantizer::new(c, spec, PER_TENSOR, Scale::Fixed);
        let [a, b] = [(); 2].map(|()| quantizer.apply(c, &c.given(c.random(&SHAPE, -3.0, 3.0))));
        // Halving puts every odd sum on a tie.
        vec![quantizer.apply(c, &c.scaled(&c.add(&a, &b), 0.5))]
    })?);
    checks.push(check("Scale gradients after Relu and Clip", CLOSE, |c| {
        after_activations(c, Scale::Learned)
    })?);
    for spec in [spec, QuantSpec::per_tensor(FLOATS[0])?] {
        checks.push(check(
            &format!("Scale gradients of {}", spec.dtype),
            CLOSE,
            |c| {
                let quantize = |granularity| {
                    Quantizer::new(c, spec, granularity, Scale::Learned)
                        .apply(c, &c.varying(c.random(&SHAPE, -9.0, 9.0)))
                };
                GRANULARITIES.map(quantize).into()
            },
        )?);
    }
    Ok(checks)
}

/// Whether a quantizer's scale takes a gradient.
#[derive(Clone, Copy)]
enum Scale {
    Fixed,
    Learned,
}

/// A FakeQuant with random scales and zero points.
struct Quantizer {
    spec: QuantSpec,
    scales: Tensor,
    /// The name of the input that holds the scales.
    scale: String,
    /// The name of the input that holds the zero points.
    zero_point: String,
}

impl Quantizer {
    fn new(c: &Case, spec: QuantSpec, granularity: Granularity, scale: Scale) -> Self {
        let Granularity {
            axis,
            block_size,
            scale_shape,
        } = granularity;
        let scales = c.random(scale_shape, 0.02, 0.09);
        let zero_points =
            c.random_integers(scale_shape, 0, if spec.dtype.is_integer() { 5 } else { 1 });
        let scale = match scale {
            Scale::Fixed => c.given(scales.clone()),
            Scale::Learned => c.varying(scales.clone()),
        };
        let zero_point = c.given(zero_points.cast(spec.dtype.widened()));
        Self {
            spec: QuantSpec {
                axis,
                block_size,
                ..spec
            },
            scales,
            scale,
            zero_point,
        }
    }

    /// Adds a node that quantizes `x`, and returns the name of its result.
    fn apply(&self, b: &Builder, x: &str) -> String {
        b.multi(
            "qat.FakeQuant",
            &[x, &self.scale, &self.zero_point],
            &self.spec.to_attributes(),
            1,
        )
        .remove(0)
    }

    /// Quantizes values on ties and a bit or two beside them, in and out of range, and some that
    /// are not finite.
    fn on_hard_values(&self, c: &Case) -> String {
        let reach = self.spec.max.min(1e6) * 1.2 + 4.0;
        let levels = c.random(&SHAPE, -1.0, 1.0);
        let nudges = c.random_integers(&SHAPE, -2, 3);
        let levels = levels.to_f32();
        let nudges = nudges.to_i64();
        let scales = self.scales.to_f32();
        let tie = |level: f32| match self.spec.dtype.mini_float() {
            Some(format) => {
                let half_step = 1_u32 << (22 - format.mantissa_bits);
                f32::from_bits((level.powi(9) * reach).to_bits() & !(half_step - 1))
            }
            None => (level * reach).floor() + 0.5,
        };
        let value = |(at, scale): (usize, usize)| {
            let on_tie = tie(levels[at]) * scales[scale];
            if on_tie.is_normal() {
                f32::from_bits(on_tie.to_bits().wrapping_add(nudges[at] as u32))
            } else {
                0.0
            }
        };
        let mut values: Vec<f32> = self
            .spec
            .scale_positions(&SHAPE)
            .enumerate()
            .map(value)
            .collect();
        values[..4].copy_from_slice(&[f32::NAN, f32::INFINITY, f32::NEG_INFINITY, -0.0]);
        self.apply(c, &c.varying(Tensor::from_f32(&SHAPE, values)))
    }
}

/// The bytes that FakeQuant reads and writes in a second, on a tensor that is too large for a cache
/// unless that would take too long.
pub fn fake_quant_rate(device: &Device) -> Result<f64> {
    let rate = timed_fake_quant(device, 1 << 20)?;
    if rate < 2e9 {
        Ok(rate)
    } else {
        timed_fake_quant(device, 1 << 26).or(Ok(rate))
    }
}

/// The bytes that FakeQuant reads and writes in a second, on a tensor of `count` floats.
fn timed_fake_quant(device: &Device, count: usize) -> Result<f64> {
    let b = Builder::default();
    let attributes = QuantSpec::per_tensor(DType::Int8)?.to_attributes();
    let y = b
        .multi(
            "qat.FakeQuant",
            &["x", &b.float(0.03), &b.float(0.0)],
            &attributes,
            1,
        )
        .remove(0);
    let first = b.op("Slice", &[&y, &b.ints(&[0]), &b.ints(&[1])]);
    let inputs = vec![ValueInfo::fixed("x", DType::Float32, &[count])];
    let outputs = vec![ValueInfo::fixed(&first, DType::Float32, &[1])];
    let mut session = Session::new(
        Graph {
            nodes: b.take_nodes(),
            inputs,
            outputs,
            ..Graph::default()
        },
        device,
    )?;
    let x = device.hold(
        Tensor::from_f32(
            &[count],
            (0..count).map(|at| (at % 997) as f32 * 0.004).collect(),
        )
        .into(),
    )?;
    let mut time = |runs: u32| -> Result<Duration> {
        let start = Instant::now();
        for _ in 1..runs {
            session.start(vec![x.clone()])?;
        }
        // Reading the last run's result waits for all of them.
        session.run(vec![x.clone()])?.remove(0).into_host()?;
        Ok(start.elapsed() / runs)
    };
    // The first runs compile the kernel, and capture it.
    time(3)?;
    Ok(8.0 * count as f64 / time(20)?.as_secs_f64())
}
