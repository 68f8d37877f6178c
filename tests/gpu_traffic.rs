//! Holds work on a GPU to its budget of launches and transfers. This file has a steady training step,
//! and what the other tests share.

#[path = "gpu_traffic/calibration.rs"]
mod calibration;
#[cfg(feature = "mpi")]
#[path = "gpu_traffic/ranks.rs"]
mod ranks;
#[path = "gpu_traffic/shapes.rs"]
mod shapes;

use std::sync::{Mutex, MutexGuard, PoisonError};

use qat::{
    Batch, CheckpointState, Dataset, Device, DeviceKind, DeviceOptions, GenerateOptions, Precision,
    TrainOptions, Trainer,
};
use qat_graph::{Builder, DType, Extent, Graph, Model, OPSET, Tensor, ValueInfo};
use qat_runtime::gpu::Traffic;
use tempfile::TempDir;

const WIDTH: usize = 16;
/// How many more steps the long run takes than the short one.
const STEPS_COUNTED: u64 = 10;

/// Whether a model has quantizers, and whether their scales are trained.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Quantizers {
    None,
    FixedScales,
    LearnedScales,
}

/// A model whose layers are a MatMul and an activation, each followed by a quantizer if it has any.
fn model(activations: &[&str], quantizers: Quantizers) -> Vec<u8> {
    let b = Builder::default();
    let weight = |layer: usize| {
        let values = (0..WIDTH * WIDTH).map(|at| ((at * at + layer) as f32).sin() * 0.4);
        b.constant(Tensor::from_f32(&[WIDTH, WIDTH], values.collect()))
    };
    let layer = |x: String, (index, &activation): (usize, &&str)| {
        let x = b.op("MatMul", &[&x, &weight(index)]);
        let x = match activation {
            "Clip" => b.op("Clip", &[&x, &b.float(0.0), &b.float(6.0)]),
            kind => b.op(kind, &[&x]),
        };
        let scale = b.float(0.02 + 0.001 * index as f32);
        let zero = b.constant(Tensor::zeros(DType::Int8, &[]));
        let levels = b.op("QuantizeLinear", &[&x, &scale, &zero]);
        if quantizers == Quantizers::None {
            x
        } else {
            b.op("DequantizeLinear", &[&levels, &scale, &zero])
        }
    };
    let y = b.op(
        "MatMul",
        &[
            &activations.iter().enumerate().fold("x".into(), layer),
            &weight(99),
        ],
    );
    let declare = |name| {
        vec![ValueInfo::new(
            name,
            DType::Float32,
            [Extent::Named("n".into()), Extent::Fixed(WIDTH)],
        )]
    };
    let mut graph = Graph {
        nodes: b.take_nodes(),
        inputs: declare("x"),
        outputs: declare(&y),
        ..Graph::default()
    };
    graph.prune();
    encoded(graph)
}

fn encoded(graph: Graph) -> Vec<u8> {
    let model = Model {
        ir_version: 10,
        opsets: vec![(String::new(), OPSET)],
        graph,
        ..Model::default()
    };
    qat_onnx::encode(&model, "").unwrap().model
}

/// Keeps the other tests waiting, as the counts are those of the whole process.
fn counters() -> MutexGuard<'static, ()> {
    static LOCK: Mutex<()> = Mutex::new(());
    LOCK.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Opens a device that computes in float32.
fn open(kind: DeviceKind) -> Device {
    let mut options = DeviceOptions::default();
    options.kind = kind;
    options.precision = Some(Precision::F32);
    Device::new(&options).unwrap()
}

/// The artifacts of a small model without quantizers, whose results no tie can make differ.
fn artifacts() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let model = model(&["Tanh"], Quantizers::None);
    qat::generate_artifacts(&model, &folder, &GenerateOptions::default()).unwrap();
    folder
}

/// So many samples for [`model`], with their labels.
fn samples(count: usize) -> Batch {
    let x = Vec::from_iter((0..count * WIDTH).map(|at| (at as f32).cos()));
    let labels = Vec::from_iter((0..count as i64).map(|at| at % 5));
    let batch = Batch::new().with("x", &[count, WIDTH], &x).unwrap();
    batch.with("labels", &[count], &labels).unwrap()
}

/// Saves a batch as `data.npz` in a new folder, and opens that.
fn stored(batch: &Batch) -> (TempDir, Dataset) {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("data.npz");
    batch.save_npz(&file).unwrap();
    (folder, Dataset::open(file).unwrap())
}

/// Asserts that two states have the same weights, and the same moments. Those would show a gradient
/// that is off by a factor, which AdamW's step hides.
fn assert_same_parameters(found: &CheckpointState, expected: &CheckpointState) {
    let names = expected.parameter_names();
    assert!(
        names.iter().any(|name| name.ends_with("exp_avg")),
        "{names:?}"
    );
    for name in names {
        let [found, expected] = [found, expected].map(|own| own.parameter(&name).unwrap().to_f32());
        let peak = expected.iter().fold(0.0, |peak, own| own.abs().max(peak));
        for (found, expected) in found.iter().zip(expected) {
            assert!(
                (found - expected).abs() <= 1e-3 * peak,
                "{name}: {found} {expected}"
            );
        }
    }
}

/// What a long run has more than a short one.
fn added(short: Traffic, long: Traffic) -> Traffic {
    Traffic {
        uploads: long.uploads - short.uploads,
        readbacks: long.readbacks - short.readbacks,
        replays: long.replays - short.replays,
        launches: long.launches - short.launches,
        captures: long.captures - short.captures,
        bytes_read: long.bytes_read - short.bytes_read,
    }
}

/// What each further step adds to a run. The batch is large enough for several cubes to share a
/// scale's gradient.
fn steady_step(activations: &[&str], quantizers: Quantizers) -> Traffic {
    let folder = tempfile::tempdir().unwrap();
    let mut generate = GenerateOptions::default();
    generate.learn_scales = quantizers == Quantizers::LearnedScales;
    qat::generate_artifacts(&model(activations, quantizers), &folder, &generate).unwrap();
    let (_data_folder, data) = stored(&samples(1024));

    let mut options = TrainOptions::default();
    options.batch_size = 512;
    options.overwrite = true;
    let [short, long] = [5, 5 + STEPS_COUNTED].map(|steps| {
        options.steps = Some(steps);
        Traffic::during(|| {
            Trainer::new(&folder, &open(DeviceKind::Wgpu))
                .unwrap()
                .fit(&data, &options)
                .unwrap();
        })
    });
    let each = |count: fn(Traffic) -> u64| {
        let added = count(added(short, long));
        assert_eq!(added % STEPS_COUNTED, 0, "{short:?} {long:?}");
        added / STEPS_COUNTED
    };
    Traffic {
        uploads: each(|traffic| traffic.uploads),
        readbacks: each(|traffic| traffic.readbacks),
        replays: each(|traffic| traffic.replays),
        launches: each(|traffic| traffic.launches),
        captures: each(|traffic| traffic.captures),
        bytes_read: each(|traffic| traffic.bytes_read),
    }
}

#[test]
fn a_steady_step_stays_on_the_device() {
    let _counters = counters();
    let bare = steady_step(&["Identity"; 3], Quantizers::None).launches;
    for quantizers in [Quantizers::FixedScales, Quantizers::LearnedScales] {
        for activation in ["Identity", "Relu", "Clip"] {
            let step = steady_step(&[activation; 3], quantizers);
            // x, the labels and the scalars; then the training graph and the optimizer's.
            assert_eq!(
                (step.uploads, step.readbacks, step.replays),
                (3, 0, 2),
                "{activation}"
            );
            // A quantizer and its activation run in a layer's epilogue. A learned scale takes one launch
            // for its gradient, and one more if that needs the layer's own result.
            let each = match (quantizers, activation) {
                (Quantizers::LearnedScales, "Relu") => 1,
                (Quantizers::LearnedScales, _) => 2,
                _ => 0,
            };
            assert_eq!(
                step.launches,
                bare + 3 * each,
                "{activation}, {quantizers:?}"
            );
        }
    }
    // A further layer adds its three GEMMs, the fold of its weight's gradient, and nothing to the
    // optimizer.
    assert!(steady_step(&["Identity"; 4], Quantizers::None).launches <= bare + 4);
}
