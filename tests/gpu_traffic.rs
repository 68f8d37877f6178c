//! Holds a steady training step to its budget of launches and transfers. The counts are those of
//! the whole process, so this file has one test.

use qat::{
    Batch, Dataset, Device, DeviceKind, DeviceOptions, GenerateOptions, TrainOptions, Trainer,
};
use qat_graph::{Builder, DType, Extent, Graph, Model, OPSET, Tensor, ValueInfo};
use qat_runtime::gpu::Traffic;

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
    let model = Model {
        ir_version: 10,
        opsets: vec![(String::new(), OPSET)],
        graph,
        ..Model::default()
    };
    qat_onnx::encode(&model, "").unwrap().model
}

/// What each further step adds to a run. The batch is large enough for several cubes to share a
/// scale's gradient.
fn steady_step(activations: &[&str], quantizers: Quantizers) -> Traffic {
    let folder = tempfile::tempdir().unwrap();
    let mut generate = GenerateOptions::default();
    generate.learn_scales = quantizers == Quantizers::LearnedScales;
    qat::generate_artifacts(&model(activations, quantizers), &folder, &generate).unwrap();
    let x: Vec<f32> = (0..1024 * WIDTH).map(|at| (at as f32).cos()).collect();
    let batch = Batch::new()
        .with("x", &[1024, WIDTH], &x)
        .unwrap()
        .with("labels", &[1024], &[3_i64; 1024])
        .unwrap();
    batch.save_npz(folder.path().join("data.npz")).unwrap();
    let data = Dataset::open(folder.path().join("data.npz")).unwrap();

    let mut device = DeviceOptions::default();
    let mut options = TrainOptions::default();
    device.kind = DeviceKind::Wgpu;
    options.batch_size = 512;
    options.overwrite = true;
    let [short, long] = [5, 5 + STEPS_COUNTED].map(|steps| {
        options.steps = Some(steps);
        Traffic::during(|| {
            let device = Device::new(&device).unwrap();
            Trainer::new(&folder, &device)
                .unwrap()
                .fit(&data, &options)
                .unwrap();
        })
    });
    let each = |count: fn(Traffic) -> u64| {
        let added = count(long) - count(short);
        assert_eq!(added % STEPS_COUNTED, 0, "{short:?} {long:?}");
        added / STEPS_COUNTED
    };
    Traffic {
        uploads: each(|traffic| traffic.uploads),
        readbacks: each(|traffic| traffic.readbacks),
        replays: each(|traffic| traffic.replays),
        launches: each(|traffic| traffic.launches),
    }
}

#[test]
fn a_steady_step_stays_on_the_device() {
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
            // One launch each way for each of the three quantizers, its activation and its scale's
            // update included.
            assert_eq!(step.launches, bare + 2 * 3, "{activation}, {quantizers:?}");
        }
    }
    // A further layer adds its three GEMMs, the fold of its weight's gradient, and nothing to the
    // optimizer.
    assert!(steady_step(&["Identity"; 4], Quantizers::None).launches <= bare + 4);
}
