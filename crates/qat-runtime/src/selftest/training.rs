//! Self-tests of the optimizers, and of whole training steps. Each takes enough steps for a GPU to
//! capture one and replay it.

use std::collections::HashMap;

use anyhow::Result;
use qat_graph::{Attribute, DType, Extent, Graph, Model, OPSET, Tensor, ValueInfo};
use qat_passes::analysis::AnalyzedModel;
use qat_passes::backward::gradient_name;
use qat_passes::loss::{LOSS, LOSS_TERMS};
use qat_passes::optimizer::{
    LEARNING_RATE, OptimizerKind, OptimizerOptions, Parameter, ParameterRole, STEP, next_name,
    optimizer_graph,
};
use qat_passes::pipeline::Options;

use super::case::Case;
use super::{CLOSE, SelfTest};
use crate::buffer::Buffer;
use crate::device::Device;
use crate::session::Session;

const STEPS: i64 = 7;
const BATCH_SIZE: usize = 12;
/// The tightest limit for the losses of a quantized model.
/// One activation that rounds to its neighbouring level moves a loss by about a tenth of this.
const LEVELS_APART: f64 = 2e-3;

/// The inputs and outputs of a training step's graphs, by their names.
type NamedValues = HashMap<String, Buffer>;

/// The self-tests of this module. `gemm_limit` allows for the rounding in the gradients of layers.
pub fn checks(gemm_limit: f64) -> Result<Vec<SelfTest>> {
    let adamw = OptimizerOptions::default();
    let sgd = OptimizerOptions {
        kind: OptimizerKind::Sgd,
        ..adamw.clone()
    };
    let clipped = |options: &OptimizerOptions| OptimizerOptions {
        max_gradient_norm: Some(0.5),
        scale_rate_factor: Some(3.0),
        ..options.clone()
    };
    let momentum = OptimizerOptions {
        momentum: 0.9,
        weight_decay: Some(0.1),
        ..clipped(&sgd)
    };
    let variant = |adam_mode: i64, correct_bias: i64| {
        let attributes = vec![
            Attribute::new("adam_mode", adam_mode),
            Attribute::new("correct_bias", correct_bias),
            Attribute::new("epsilon", 0.01_f32),
        ];
        OptimizerOptions {
            adamw: attributes,
            weight_decay: Some(2.0),
            ..adamw.clone()
        }
    };
    let limit = gemm_limit.max(LEVELS_APART);
    Ok(vec![
        updates("AdamW", &adamw)?,
        updates("AdamW with norm clipping", &clipped(&adamw))?,
        updates("ONNX Runtime's AdamW", &variant(1, 1))?,
        updates("AdamW without bias correction", &variant(0, 0))?,
        updates("SGD", &sgd)?,
        updates("SGD with momentum, decay and clipping", &momentum)?,
        steps("Training steps with AdamW", limit, &Options::default())?,
        steps(
            "Training steps with SGD and learned scales",
            limit,
            &Options {
                optimizer: momentum,
                learn_scales: true,
                ..Options::default()
            },
        )?,
    ])
}

/// Runs a graph on named values, and stores its outputs among them: each `_next` in place of what
/// it follows.
fn advance(session: &mut Session, values: &mut NamedValues) -> Result<()> {
    let graph = session.graph();
    let outputs: Vec<String> = graph.outputs.iter().map(|info| info.name.clone()).collect();
    let input = |info: &ValueInfo| match values.get(&info.name) {
        Some(value) => Ok(value.clone()),
        None => {
            Ok(Tensor::zeros(DType::Float32, &qat_graph::Fact::declared(info)?.sizes()?).into())
        }
    };
    let inputs = graph.inputs.iter().map(input).collect::<Result<_>>()?;
    let names: Vec<&str> = outputs
        .iter()
        .map(|name| name.strip_suffix(&next_name("")).unwrap_or(name))
        .collect();
    // With no other handle on an input, the run may update it in place.
    for &name in &names {
        values.remove(name);
    }
    values.extend(
        names
            .into_iter()
            .map(str::to_owned)
            .zip(session.run(inputs)?),
    );
    Ok(())
}

/// Sets the optimizer's learning rate and step count.
fn set_scalars(values: &mut NamedValues, learning_rate: f32, step: i64) {
    // A replay must see each step's own rate.
    values.insert(
        LEARNING_RATE.into(),
        Tensor::scalar(learning_rate / step as f32).into(),
    );
    values.insert(STEP.into(), Tensor::from_i64(&[], vec![step]).into());
}

/// A self-test that compares parameters of every role after some updates with random gradients.
fn updates(name: &str, options: &OptimizerOptions) -> Result<SelfTest> {
    const PARAMETERS: [Parameter; 5] = [
        Parameter {
            name: "weight",
            shape: &[70, 71],
            role: ParameterRole::Weight,
        },
        Parameter {
            name: "bias",
            shape: &[3],
            role: ParameterRole::Weight,
        },
        Parameter {
            name: "scale",
            shape: &[],
            role: ParameterRole::Scale(f32::MAX),
        },
        Parameter {
            name: "capped",
            shape: &[9],
            role: ParameterRole::Scale(0.7),
        },
        Parameter {
            name: "zero_point",
            shape: &[],
            role: ParameterRole::ZeroPoint(15.0),
        },
    ];
    let graph = optimizer_graph(&PARAMETERS, &[], options)?;
    let run = move |device: &Device| {
        let c = Case::new();
        let mut session = Session::new(graph.clone(), device)?;
        let mut values: NamedValues = PARAMETERS
            .iter()
            .map(|p| (p.name.into(), c.random(p.shape, 0.5, 0.7).into()))
            .collect();
        for step in 1..=STEPS {
            set_scalars(&mut values, 0.05, step);
            values.extend(
                PARAMETERS
                    .iter()
                    .map(|p| (gradient_name(p.name), c.random(p.shape, -1.0, 1.0).into())),
            );
            advance(&mut session, &mut values)?;
        }
        PARAMETERS
            .iter()
            .map(|parameter| values[parameter.name].to_host())
            .collect()
    };
    Ok(SelfTest::new(name, CLOSE, Box::new(run)))
}

/// A self-test that trains a small model and compares the losses, which fall by far more than the
/// limit.
fn steps(name: &str, limit: f64, options: &Options) -> Result<SelfTest> {
    let artifacts = AnalyzedModel::from(model()).generate(options)?;
    let learning_rate = if options.optimizer.kind == OptimizerKind::Sgd {
        0.1
    } else {
        3e-3
    };
    let run = move |device: &Device| {
        let (device, mut log) = device.with_loss_log();
        let c = Case::new();
        let device = &device;
        let is_gradient = |name: &str| name.ends_with(&gradient_name(""));
        let mut training =
            Session::new(artifacts.training.clone(), device)?.with_gradients(is_gradient);
        let mut optimizer = Session::new(artifacts.optimizer.clone(), device)?;
        let held = |(name, tensor): (&String, &Tensor)| {
            Ok((name.clone(), device.hold(tensor.clone().into())?))
        };
        let mut values: NamedValues = artifacts
            .checkpoint
            .iter()
            .map(held)
            .collect::<Result<_>>()?;
        let batches = [(); 2].map(|()| {
            (
                c.random(&[BATCH_SIZE, 3, 8, 8], -1.0, 1.0),
                c.random_integers(&[BATCH_SIZE], 0, 10),
            )
        });
        for step in 1..=STEPS {
            let (images, labels) = batches[step as usize % 2].clone();
            values.extend([
                ("images".into(), images.into()),
                ("labels".into(), labels.into()),
            ]);
            set_scalars(&mut values, learning_rate, step);
            advance(&mut training, &mut values)?;
            log.add(values[LOSS].clone(), values[LOSS_TERMS].clone())?;
            advance(&mut optimizer, &mut values)?;
        }
        let (losses, error) = log.take();
        match error {
            Some(error) => Err(error),
            None => Ok(losses
                .iter()
                .map(|step| Tensor::scalar(step.loss))
                .collect()),
        }
    };
    Ok(SelfTest {
        reference: Device::cpu,
        ..SelfTest::new(name, limit, Box::new(run))
    })
}

/// A QDQ classifier with one of each common layer.
fn model() -> Model {
    let c = Case::new();
    let quantized = |x: &str, dtype: DType, scale: f32| {
        let [scale, zero_point] =
            [Tensor::scalar(scale), Tensor::zeros(dtype, &[])].map(|value| c.constant(value));
        c.op(
            "DequantizeLinear",
            &[
                &c.op("QuantizeLinear", &[x, &scale, &zero_point]),
                &scale,
                &zero_point,
            ],
        )
    };
    let floats = |shape: &[usize]| c.constant(c.random(shape, -0.3, 0.3));
    let weight = |shape: &[usize]| quantized(&floats(shape), DType::Int8, 0.003);
    let conv = |x: &str, shape: &[usize], groups| {
        c.windowed(
            "Conv",
            &[x, &weight(shape), &floats(&shape[..1])],
            &[("pads", &[1; 4])],
            &[("group", groups)],
        )
    };
    let x = conv(&quantized("images", DType::Int8, 0.008), &[16, 3, 3, 3], 1);
    let x = conv(
        &quantized(&c.op("Relu", &[&x]), DType::UInt8, 0.007),
        &[16, 1, 3, 3],
        16,
    );
    let x = quantized(
        &c.op("Clip", &[&x, &c.float(0.0), &c.float(1.0)]),
        DType::UInt8,
        0.004,
    );
    let x = c.op(
        "Flatten",
        &[&c.windowed(
            "MaxPool",
            &[&x],
            &[("kernel_shape", &[2, 2]), ("strides", &[2, 2])],
            &[],
        )],
    );
    let x = c.op("Gemm", &[&x, &weight(&[256, 24]), &floats(&[24])]);
    let x = c.op(
        "LayerNormalization",
        &[&x, &c.constant(c.random(&[24], 0.8, 1.2)), &floats(&[24])],
    );
    let logits = c.op(
        "MatMul",
        &[
            &quantized(&c.op("Gelu", &[&x]), DType::Int8, 0.02),
            &weight(&[24, 10]),
        ],
    );

    let batched = |name, sample: &[usize]| {
        let sizes = sample.iter().map(|&size| Extent::Fixed(size));
        vec![ValueInfo::new(
            name,
            DType::Float32,
            [Extent::Named("batch".into())].into_iter().chain(sizes),
        )]
    };
    let inputs = batched("images", &[3, 8, 8]);
    let outputs = batched(&logits, &[10]);
    let graph = Graph {
        nodes: c.take_nodes(),
        inputs,
        outputs,
        ..Graph::default()
    };
    Model {
        ir_version: 10,
        opsets: vec![(String::new(), OPSET)],
        graph,
        ..Model::default()
    }
}
