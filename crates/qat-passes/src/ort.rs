//! Reads from ONNX Runtime's training artifacts the model and the settings that they were generated with.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use qat_graph::{Attribute, DType, Encoding, Graph, Links, Model, Stored, Tensor, ValueInfo};

use crate::analysis::AnalyzedModel;
use crate::loss::{LossKind, LossOptions};
use crate::optimizer::{OptimizerKind, OptimizerOptions};
use crate::pipeline::{Artifacts, Options};

/// Its built-in losses in prefix notation, over the model's output `y`, the input `t`, and constants.
const LOSSES: [(LossKind, &str); 4] = [
    (LossKind::CrossEntropy, "SoftmaxCrossEntropyLoss y t"),
    (LossKind::Mse, "ReduceMean Pow Sub y t 2"),
    (LossKind::L1, "ReduceMean Abs Sub y t"),
    (LossKind::BceWithLogits, "ReduceMean Neg Add Mul Log Sigmoid y t Mul Log Sub 1 Sigmoid y Sub 1 t"),
];
const GRADIENT_BUFFER: &str = "_grad.accumulation.buffer";
/// Beyond this, the parameters become external data.
const MOST_INLINE_BYTES: usize = 1 << 30;

pub struct OrtArtifacts {
    pub training: Graph,
    pub eval: Model,
    pub optimizer: Option<Graph>,
    /// Trainable and frozen.
    pub parameters: HashMap<String, Tensor>,
}

/// Returns the source model, and our artifacts for it.
pub fn import(ort: &OrtArtifacts) -> Result<(Model, Artifacts)> {
    let trainable: Vec<&str> =
        ort.training.inputs.iter().filter_map(|info| info.name.strip_suffix(GRADIENT_BUFFER)).collect();
    ensure!(!trainable.is_empty(), "the training graph has no gradient buffers, so ONNX Runtime did not write it");
    let whole = with_parameters(ort, &trainable)?;
    let loss = whole.graph.outputs.first().context("the eval graph has no outputs")?.name.clone();
    let options = |loss: LossOptions| {
        anyhow::Ok(Options {
            loss,
            optimizer: optimizer_options(ort.optimizer.as_ref()).context("the optimizer graph")?,
            train: trainable.iter().map(ToString::to_string).collect(),
            freeze: vec!["*".into()],
            trains_batch_norm: ort.training.nodes.iter().any(|node| node.op_type == "BatchNormInternal"),
            train_zeros: true,
            blocks_all_clamped_gradients: true,
            ..Options::default()
        })
    };
    let mut known = None;
    if let Some((model, loss)) = without_loss(&whole, &loss)? {
        // Our losses would look past a last Softmax or Sigmoid, and ONNX Runtime's do not.
        let artifacts = AnalyzedModel::from(model.clone()).generate(&options(loss)?)?;
        known = artifacts.description.heads.iter().all(|head| head.logits_of.is_none()).then_some((model, artifacts));
    }
    let is_known = known.is_some();
    let own = || {
        AnalyzedModel::from(whole.clone()).generate(&options(LossOptions { on: vec![loss], ..LossOptions::default() })?)
    };
    let (model, mut artifacts) = known.map_or_else(|| own().map(|artifacts| (whole.clone(), artifacts)), Ok)?;

    let inputs = ort.eval.graph.inputs.iter().map(|info| &info.name);
    let frozen = inputs.filter(|name| ort.parameters.contains_key(*name) && !trainable.contains(&name.as_str()));
    artifacts.description.ort_frozen = Some(frozen.cloned().collect());
    for (applies, notice) in [
        (
            !is_known,
            "the loss stays part of the model, as it is none of ours; the export has it too, and no accuracy is reported",
        ),
        (ort.optimizer.is_none(), "there is no optimizer graph, so it trains with ONNX Runtime's default AdamW"),
        (ort.training.nodes.iter().any(|node| node.op_type == "DropoutGrad"), "Dropout drops nothing here"),
    ] {
        artifacts.description.notices.extend(applies.then(|| notice.to_owned()));
    }
    Ok((model, artifacts))
}

/// The eval graph with the checkpoint's values as constants.
fn with_parameters(ort: &OrtArtifacts, trainable: &[&str]) -> Result<Model> {
    const ADVICE: &str = "name the checkpoint that belongs to these graphs";
    if let Some(name) = trainable.iter().find(|name| !ort.parameters.contains_key(**name)) {
        bail!("the checkpoint has no parameter '{name}'; {ADVICE}");
    }
    let is_large = ort.parameters.values().map(|tensor| tensor.bytes().len()).sum::<usize>() > MOST_INLINE_BYTES;
    let mut model = ort.eval.clone();
    for info in &ort.eval.graph.inputs {
        let Some(tensor) = ort.parameters.get(&info.name) else { continue };
        let (dtype, shape) = (tensor.dtype(), tensor.shape());
        ensure!(
            info.accepts(shape) && info.dtype == Some(dtype),
            "the checkpoint has '{}' as {dtype} {shape:?}, but the graphs take {}; {ADVICE}",
            info.name,
            info.show_shape()
        );
        let encoding = if is_large && tensor.bytes().len() > 1024 { Encoding::External } else { Encoding::Raw };
        model.graph.initializers.insert(info.name.clone(), Stored { encoding, ..tensor.clone().into() });
    }
    model.graph.inputs.retain(|info| !ort.parameters.contains_key(&info.name));
    model.ir_version = model.ir_version.max(4);
    model.graph.sort()?;
    Ok(model)
}

/// If the loss is one of ours: the model up to what that reads, which comes first among the outputs.
fn without_loss(whole: &Model, loss: &str) -> Result<Option<(Model, LossOptions)>> {
    let links = Links::new(&whole.graph);
    let found = LOSSES.iter().find_map(|&(kind, pattern)| {
        let (mut words, mut bound) = (pattern.split(' '), HashMap::new());
        (matches(&links, loss, &mut words, &mut bound) && words.next().is_none()).then_some((kind, bound))
    });
    let Some((kind, bound)) = found else { return Ok(None) };
    let (output, expected) = (bound["y"], bound["t"]);
    let mut model = whole.clone();
    let declared = whole.graph.outputs.iter().find(|info| info.name == output).cloned();
    model.graph.outputs.retain(|info| ![loss, output].contains(&info.name.as_str()));
    model
        .graph
        .outputs
        .insert(0, declared.clone().unwrap_or(ValueInfo { shape: None, ..ValueInfo::new(output, DType::Float32, []) }));
    model.graph.prune();
    model.graph.drop_stale_declarations(&whole.graph);
    let is_named_as_ours = expected == if kind == LossKind::CrossEntropy { "labels" } else { "target" };
    if !is_named_as_ours || model.graph.read_counts().contains_key(expected) {
        return Ok(None);
    }
    model.graph.inputs.retain(|info| info.name != expected);
    if declared.is_none() {
        model.graph.outputs[0] = AnalyzedModel::from(model.clone()).working()?.facts[output].to_info(output);
    }
    let class_axis = (kind == LossKind::CrossEntropy).then_some(1);
    Ok(Some((model, LossOptions { kind, class_axis, on: vec![output.into()], ..LossOptions::default() })))
}

/// Takes the words of one expression.
fn matches<'a>(
    links: &Links<'a>,
    name: &'a str,
    words: &mut std::str::Split<'static, char>,
    bound: &mut HashMap<&str, &'a str>,
) -> bool {
    match words.next().unwrap_or_default() {
        word @ ("y" | "t") => *bound.entry(word).or_insert(name) == name,
        word @ ("1" | "2") => {
            links.graph.constant(name).is_some_and(|tensor| tensor.to_f32().iter().copied().eq(word.parse()))
        }
        kind => links.producer(name).is_some_and(|node| {
            let is_plain = node.ints("axes").is_none()
                && node.text("reduction").is_none_or(|reduction| reduction == "mean")
                && node.int("ignore_index").is_none_or(|label| label == qat_graph::operators::loss::IGNORED_LABEL);
            node.is(kind)
                && node.output(0) == Some(name)
                && is_plain
                && node.inputs.iter().all(|input| matches(links, input, words, bound))
        }),
    }
}

fn optimizer_options(graph: Option<&Graph>) -> Result<OptimizerOptions> {
    let adamw = |[beta1, beta2, epsilon]: [f32; 3], [mode, corrects]: [i64; 2]| {
        let floats =
            [("beta1", beta1), ("beta2", beta2), ("epsilon", epsilon)].map(|(name, value)| Attribute::new(name, value));
        [&floats[..], &[Attribute::new("adam_mode", mode), Attribute::new("correct_bias", corrects)]].concat()
    };
    let mut options = OptimizerOptions { weight_decay: Some(0.0), ..OptimizerOptions::default() };
    let Some(graph) = graph else {
        return Ok(OptimizerOptions { adamw: adamw([0.9, 0.999, 1e-6], [1, 1]), ..options });
    };
    let mut updates = 0;
    for node in &graph.nodes {
        let float = |name, absent| node.float(name).unwrap_or(absent);
        match node.kind().as_str() {
            "com.microsoft.InplaceClipGradNorm" => options.max_gradient_norm = Some(float("max_norm", 1.0)),
            "com.microsoft.SGDOptimizerV2" => (options.kind, updates) = (OptimizerKind::Sgd, updates + 1),
            "com.microsoft.AdamWOptimizer" => {
                let [beta1, beta2, epsilon] = [float("alpha", 0.9), float("beta", 0.999), float("epsilon", 1e-8)];
                let switches = [node.int("adam_mode").unwrap_or(0), node.int("correct_bias").unwrap_or(1)];
                ensure!(
                    [beta1, beta2].iter().all(|beta| (0.0..1.0).contains(beta))
                        && epsilon >= 0.0
                        && switches.iter().all(|on| (0..=1).contains(on)),
                    "{} has the betas {beta1} and {beta2}, the epsilon {epsilon}, and {switches:?} as its mode and bias correction",
                    node.describe()
                );
                (options.adamw, options.weight_decay) =
                    (adamw([beta1, beta2, epsilon], switches), Some(float("weight_decay", 0.01)));
                updates += 1;
            }
            _ => bail!("{} is not supported; only AdamW, SGD and norm clipping are", node.describe()),
        }
    }
    ensure!(updates == 1, "it has {updates} AdamW or SGD nodes, but needs one");
    Ok(options)
}
