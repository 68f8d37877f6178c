//! From a float model to a QDQ one: where quantizers go for each target, and what ranges they get.
//!
//! Internal to `qat`, which makes the options and the findings public. The rest has no stable API.

pub mod adapt;
mod calibrate;
mod harm;
mod layers;
mod options;
mod placement;
mod source;
mod view;
mod weight_fits;
mod working;
mod write;

use anyhow::{Result, bail, ensure};
use qat_base::{Monitor, Stage};
use qat_calibration::probe::Progress;
use qat_calibration::range;
use qat_data::Dataset;
use qat_graph::{DType, Encoding, Model, Node};
use qat_passes::normalize::{FloatTypes, flattened, to_inference_mode};
use qat_runtime::Device;

pub use options::{Granularity, LayerTypes, QuantType, QuantizeOptions};
pub use qat_calibration as recovery;
pub use qat_calibration::range::Calibration;
pub use qat_targets::{Finding, Target, Verdict, findings, missing_kernels};
use source::Source;
use view::View;
use working::Working;

/// A larger model keeps its tensors beside the file, which cannot pass 2 GiB.
const MOST_INLINE_BYTES: usize = 3 << 29;

pub struct Quantized {
    pub model: Model,
    /// How many layers have a quantized weight or input, and how many there are.
    pub layers: [usize; 2],
    pub activations: usize,
    pub samples: usize,
    /// Why the target has no integer kernels for these types, if it has none.
    pub missing_kernels: Option<String>,
    pub notices: Vec<String>,
}

/// Whether the model has quantizers, or operators on quantized values.
pub fn is_quantized(model: &Model) -> bool {
    first_quantized(model).is_some()
}

fn first_quantized(model: &Model) -> Option<&Node> {
    let graphs = model.graph.with_nested().into_iter().flat_map(|graph| &graph.nodes);
    let mut nodes = graphs.chain(model.functions.iter().flat_map(|function| &function.nodes));
    nodes.find(|node| {
        ["uantizeLinear", "QLinear", "Integer", "MatMulNBits"].iter().any(|part| node.op_type.contains(part))
    })
}

/// Turns a float model into a QDQ model for `options.target`, calibrating on `data`. The result depends only on the
/// arguments, so calls may run side by side.
pub fn quantize(
    float: &Model,
    data: &Dataset,
    device: &Device,
    options: &QuantizeOptions,
    monitor: &dyn Monitor,
) -> Result<Quantized> {
    if let Some(node) = first_quantized(float) {
        bail!("it is quantized already, with {}; name the float model, or train this one", node.describe());
    }
    let rules = options.rules()?;
    let opset = rules.least_opset().max(if computes_in_float16(float)? { 19 } else { 0 });
    let mut model = flattened(to_inference_mode(float).as_ref().unwrap_or(float), opset)?;
    let missing_kernels = rules.missing_kernels();
    let in_float = |reason: &String| format!("{reason}, so it computes such layers in float on the rounded values");
    let mut notices: Vec<String> = missing_kernels.iter().map(in_float).collect();
    notices.extend(
        float
            .opset()
            .filter(|&old| old < opset)
            .map(|old| format!("the opset goes from {old} to {opset}, which quantizers of this kind need")),
    );
    view::rename_clashes(&mut model.graph);
    layers::name_layers(&mut model.graph);
    let scope = options.scope();
    if !options.keep_batch_norm && model.graph.nodes.iter().any(|node| node.is("BatchNormalization")) {
        let working = Working::new(&model, &scope)?;
        model.graph = Source::new(&model.graph, &working)?.with_batch_norm_folded().unwrap_or(model.graph);
    }
    let working = Working::new(&model, &scope)?;
    let ends: Vec<&str> =
        working.results.iter().map(|(name, _)| name.as_str()).chain(working.graph.output_names()).collect();
    let view = View::new(&model.graph, &working.conditions, &ends);
    let source = Source::new(&view.graph, &working)?;
    let mut plan = placement::place(&source, &rules)?;
    ensure!(
        !plan.weights.is_empty() || !plan.activations.is_empty() || !plan.tables.is_empty(),
        "nothing would be quantized: no Conv, ConvTranspose, Gemm or MatMul in its main graph is left to quantize"
    );
    let run = calibrate::Run { working: &working.graph, data, device };
    let (mut ranges, weights) =
        (calibrate::calibrate(&source, &mut plan, &rules, run, monitor)?, weight_fits::WeightFits::default());
    let checked =
        harm::Check { source: &source, rules: &rules, weights: &weights, run, opset: model.opset().unwrap_or(0) };
    let harms = checked.mend(&mut plan, &mut ranges, &Progress::new(monitor, Stage::CheckingOutputs, 1))?;
    notices.extend([&working.notices, &ranges.notices, &plan.notices, &harms].into_iter().flatten().cloned());
    let numbers = write::Numbers { activations: &ranges.fits, weights: &weights };
    let graph = device.install(|| write::write(&model.graph, &view, &source, &plan, &rules, numbers))?;
    let (layers, activations) = (plan.layer_counts, plan.activations.len());
    let samples = ranges.samples;
    let engine = adapt::Engine { options, data, device, monitor };
    let adapt::Adapted { mut model, notices: of_engine, .. } = engine.adapt(Model { graph, ..model.clone() }, None)?;
    notices.extend(of_engine);
    choose_encoding(&mut model);
    Ok(Quantized { model, layers, activations, samples, missing_kernels, notices })
}

/// Whether an operator other than a Cast reads a float16 value, whose quantizer would need a float16 scale.
fn computes_in_float16(model: &Model) -> Result<bool> {
    let graph = flattened(model, 0)?.graph;
    let types = FloatTypes::of(&graph);
    let nodes = graph.with_nested().into_iter().flat_map(|graph| &graph.nodes);
    let mut operands = nodes.filter(|node| !node.is("Cast")).flat_map(|node| &node.inputs);
    Ok(operands.any(|name| types.get(name) == DType::Float16))
}

/// One file if that can hold the model, wherever the float model kept its tensors.
fn choose_encoding(model: &mut Model) {
    let constants = &mut model.graph.initializers;
    let is_large = constants.values().map(|stored| stored.tensor.bytes().len()).sum::<usize>() > MOST_INLINE_BYTES;
    for stored in constants.values_mut() {
        if is_large && stored.tensor.bytes().len() > 1024 {
            stored.encoding = Encoding::External;
        } else if stored.encoding == Encoding::External {
            stored.encoding = Encoding::Raw;
        }
    }
}
