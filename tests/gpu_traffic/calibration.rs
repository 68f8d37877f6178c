//! Quantizing on a GPU gives what the CPU gives, and leaves the activations on the device.

use qat::{Batch, Calibration, Dataset, DeviceKind, QuantType, QuantizeOptions};
use qat_graph::{Builder, DType, Extent, Graph, Tensor, ValueInfo};
use qat_runtime::gpu::Traffic;

use crate::{counters, encoded, open};

const SIDE: usize = 20;
const CHANNELS: usize = 32;
/// The bytes of the first two layers' activations, for one sample.
const ACTIVATION_BYTES: u64 = (4 * (CHANNELS * SIDE * SIDE + CHANNELS * SIDE * SIDE / 4)) as u64;

/// Numbers between -1 and 1 that follow no pattern.
fn noise(count: usize, seed: u64) -> impl Iterator<Item = f32> {
    let mut state = seed;
    (0..count).map(move |_| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
        (state >> 40) as f32 / (1 << 23) as f32 - 1.0
    })
}

/// A padded convolution, a strided one in groups, and a classifier.
fn model() -> Vec<u8> {
    let b = Builder::default();
    let mut graph = Graph::default();
    let mut weight = |name: &str, shape: &[usize]| {
        let values = noise(shape.iter().product(), shape[1] as u64);
        let tensor = Tensor::from_f32(shape, values.map(|value| 0.2 * value).collect());
        graph.set_constant(name, tensor);
        name.to_owned()
    };
    let pads = ("pads", [1_usize; 4][..].into());
    let first = weight("first", &[CHANNELS, 2, 3, 3]);
    let x = b.op_with("Conv", &["x", &first], std::slice::from_ref(&pads));
    let second = weight("second", &[CHANNELS, CHANNELS / 2, 3, 3]);
    let strides = ("strides", [2_usize; 2][..].into());
    let x = b.op_with(
        "Conv",
        &[&b.op("Relu", &[&x]), &second],
        &[pads, strides, ("group", 2.into())],
    );
    let pooled = b.op("GlobalAveragePool", &[&b.op("Relu", &[&x])]);
    let last = weight("last", &[CHANNELS, 10]);
    let y = b.op("MatMul", &[&b.op("Flatten", &[&pooled]), &last]);
    let declare = |name, sample: &[usize]| {
        let sample = sample.iter().map(|&size| Extent::Fixed(size));
        let shape = [Extent::Named("n".into())].into_iter().chain(sample);
        vec![ValueInfo::new(name, DType::Float32, shape)]
    };
    graph.nodes = b.take_nodes();
    graph.inputs = declare("x", &[2, SIDE, SIDE]);
    graph.outputs = declare(&y, &[10]);
    encoded(graph)
}

/// Images whose neighbouring pixels are alike, so that compensation has something to work with.
fn images(count: usize) -> Dataset {
    let mut level = 0.0;
    let drift = |step: f32| {
        level = 0.95 * level + step;
        level
    };
    let x = Vec::from_iter(noise(count * 2 * SIDE * SIDE, 7).map(drift));
    let batch = Batch::new().with("x", &[count, 2, SIDE, SIDE], &x);
    batch.unwrap().into()
}

/// Quantizes to 4-bit weights, and returns the result's graph with the bytes that were read back.
fn quantized(kind: DeviceKind, samples: usize, calibration: Option<Calibration>) -> (Graph, u64) {
    let mut options = QuantizeOptions::default();
    options.weights = Some(QuantType::Int4);
    options.calibration = calibration;
    let mut bytes = Vec::new();
    let traffic = Traffic::during(|| {
        let result = qat::quantize(&model(), &images(samples), &open(kind), &options);
        bytes = result.unwrap().to_bytes().unwrap();
    });
    let graph = qat_onnx::from_bytes(&bytes).unwrap().graph;
    (graph, traffic.bytes_read)
}

#[test]
fn quantizing_reads_back_only_statistics_and_gives_the_cpus_result() {
    let _counters = counters();
    for calibration in [None, Some(Calibration::Mse)] {
        let (on_cpu, _) = quantized(DeviceKind::Cpu, 32, calibration);
        let (on_gpu, read) = quantized(DeviceKind::Wgpu, 32, calibration);
        assert_eq!(on_gpu.nodes.len(), on_cpu.nodes.len());
        for (name, expected) in &on_cpu.initializers {
            let expected = expected.tensor.to_f32();
            let found = on_gpu.initializers[name].tensor.to_f32();
            let pairs = found.iter().zip(expected.iter());
            let differing = pairs.filter(|&(a, b)| (a - b).abs() > 1e-3 * b.abs());
            // A level that is close to a tie may fall the other way, and others then make up for it.
            let count = differing.count();
            assert!(count <= expected.len() / 50, "{name}: {count} differ");
        }

        // Each of several passes would read back every activation, and some their gradients too.
        let (_, read_for_more) = quantized(DeviceKind::Wgpu, 64, calibration);
        let per_sample = (read_for_more - read) / 32;
        assert!(per_sample < ACTIVATION_BYTES / 4, "{per_sample} bytes");
    }
}
