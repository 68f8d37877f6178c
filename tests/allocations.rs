//! A steady training step on the CPU allocates no tensor. What it does allocate are lists of its
//! operands, so that total must not change with the sizes of the tensors. The counts are those of
//! the whole process, so this file has one test.

use std::alloc::System;
use std::path::Path;

use qat::{
    Batch, Dataset, Device, DeviceKind, DeviceOptions, Event, ModelSource, TrainOptions, Trainer,
};
use qat_graph::{Builder, DType, Extent, Graph, Model, OPSET, Tensor, ValueInfo};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const STEPS: usize = 6;

/// The bytes that the last step allocates, with each batch so many copies of these arrays.
fn steady_bytes<'a>(
    model: impl Into<ModelSource<'a>>,
    arrays: &[(String, Tensor)],
    copies: usize,
) -> usize {
    let repeated = |batch: Batch, (name, array): &(String, Tensor)| {
        let shape = [&[STEPS * copies * array.shape()[0]], &array.shape()[1..]].concat();
        if array.dtype().is_float() {
            batch.with(name, &shape, &array.to_f32().repeat(STEPS * copies))
        } else {
            batch.with(name, &shape, &array.to_i64().repeat(STEPS * copies))
        }
    };
    let data = Dataset::from(arrays.iter().try_fold(Batch::new(), repeated).unwrap());
    let folder = tempfile::tempdir().unwrap();
    let mut device = DeviceOptions::default();
    let mut options = TrainOptions::default();
    qat::generate_artifacts(model, &folder, &Default::default()).unwrap();
    device.kind = DeviceKind::Cpu;
    device.threads = Some(1);
    options.batch_size = copies * arrays[0].1.shape()[0];

    let mut totals = Vec::with_capacity(STEPS);
    let observe = |event: Event| {
        if matches!(event, Event::Step(_)) {
            totals.push(ALLOCATOR.stats().bytes_allocated);
        }
    };
    Trainer::new(&folder, &Device::new(&device).unwrap())
        .unwrap()
        .fit_with(&data, &options, observe)
        .unwrap();
    totals[STEPS - 1] - totals[STEPS - 2]
}

/// A model with an embedding, a plain and a depthwise convolution, and a MatMul, all with weights
/// that grow with the width.
fn model_of_width(width: usize) -> Vec<u8> {
    let b = Builder::default();
    let quantized = |x: &str| {
        let scale = b.float(0.01);
        let zero = b.constant(Tensor::zeros(DType::Int8, &[]));
        b.op(
            "DequantizeLinear",
            &[&b.op("QuantizeLinear", &[x, &scale, &zero]), &scale, &zero],
        )
    };
    let weight = |shape: &[usize]| {
        let values = (0..shape.iter().product()).map(|at: usize| (at as f32).sin() * 0.1);
        b.constant(Tensor::from_f32(shape, values.collect()))
    };
    let x = quantized(&b.transpose(&b.gather(&weight(&[50, width]), "x", 0), &[0, 3, 1, 2]));
    let x = quantized(&b.op(
        "Conv",
        &[
            &x,
            &quantized(&weight(&[width, width, 3, 3])),
            &weight(&[width]),
        ],
    ));
    let x = b.op_with(
        "Conv",
        &[&x, &quantized(&weight(&[width, 1, 3, 3]))],
        &[("group", (width as i64).into())],
    );
    let y = b.op(
        "MatMul",
        &[
            &quantized(&b.op("Flatten", &[&x])),
            &quantized(&weight(&[4 * width, width])),
        ],
    );
    let declare = |name, dtype, sample: &[usize]| {
        let sizes = sample.iter().map(|&size| Extent::Fixed(size));
        vec![ValueInfo::new(
            name,
            dtype,
            [Extent::Named("n".into())].into_iter().chain(sizes),
        )]
    };
    let inputs = declare("x", DType::Int64, &[6, 6]);
    let outputs = declare(&y, DType::Float32, &[width]);
    let graph = Graph {
        nodes: b.take_nodes(),
        inputs,
        outputs,
        ..Graph::default()
    };
    let model = Model {
        ir_version: 10,
        opsets: vec![(String::new(), OPSET)],
        graph,
        ..Model::default()
    };
    qat_onnx::encode(&model, "").unwrap().model
}

#[test]
fn a_steady_step_allocates_no_tensor() {
    for case in [
        "ort_defaults",
        "ort_resnet_per_channel",
        "ort_mobilenet",
        "ort_bert",
    ] {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("../../tests/corpus")
            .join(case);
        let model = folder.join("model.onnx");
        let batch = qat_data::Dataset::open(&folder.join("batch.npz")).unwrap();
        let mut inputs = qat_onnx::read(&model).unwrap().graph.inputs;
        inputs.push(ValueInfo {
            shape: None,
            ..ValueInfo::new("labels", DType::Int64, [])
        });
        let names = inputs.iter().map(|input| input.name.clone());
        let arrays: Vec<_> = names
            .zip(batch.select(&inputs).unwrap().whole().unwrap())
            .collect();
        assert_eq!(
            steady_bytes(&model, &arrays, 2),
            steady_bytes(&model, &arrays, 5),
            "{case}"
        );
    }
    let arrays = [
        ("x".into(), Tensor::zeros(DType::Int64, &[2, 6, 6])),
        ("labels".into(), Tensor::vector(&[1, 2])),
    ];
    assert_eq!(
        steady_bytes(&model_of_width(24), &arrays, 1),
        steady_bytes(&model_of_width(72), &arrays, 1)
    );
}
