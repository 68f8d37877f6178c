//! From a float model to a QDQ one: where quantizers go for each target, and what ranges they get. The same
//! measurements re-fit the quantizers of a model in training, and tell what each layer loses.
//!
//! Internal to `qat`, which makes the options and the findings public. The rest has no stable API.

mod calibrate;
mod findings;
mod layers;
mod options;
mod placement;
mod probe;
mod range;
pub mod recovery;
mod source;
mod target;
mod write;

use anyhow::{Result, bail, ensure};
use qat_data::Dataset;
use qat_graph::{DType, Encoding, Model, Node};
use qat_passes::normalize::{flattened, to_inference_mode};
use qat_passes::pipeline::fused_graph;
use qat_runtime::Device;

pub use findings::{Finding, Verdict, findings};
pub use options::{Calibration, Granularity, LayerTypes, QuantType, QuantizeOptions};
use source::Source;
pub use target::Target;

/// A larger model keeps its tensors beside the file, which cannot pass 2 GiB.
const MOST_INLINE_BYTES: usize = 3 << 29;

pub struct Quantized {
    pub model: Model,
    /// How many layers have a quantized weight or input, and how many there are.
    pub layers: [usize; 2],
    pub activations: usize,
    pub samples: usize,
    pub notices: Vec<String>,
}

/// Whether the model has quantizers, or operators on quantized values.
pub fn is_quantized(model: &Model) -> bool {
    first_quantized(model).is_some()
}

fn first_quantized(model: &Model) -> Option<&Node> {
    let graphs = model.graph.with_nested().into_iter().flat_map(|graph| &graph.nodes);
    let mut nodes = graphs.chain(model.functions.iter().flat_map(|function| &function.nodes));
    nodes.find(|node| ["uantizeLinear", "QLinear", "Integer"].iter().any(|part| node.op_type.contains(part)))
}

/// It holds no state outside its arguments.
pub fn quantize(float: &Model, data: &Dataset, device: &Device, options: &QuantizeOptions) -> Result<Quantized> {
    if let Some(node) = first_quantized(float) {
        bail!("it is quantized already, with {}; name the float model, or train this one", node.describe());
    }
    let rules = options.rules()?;
    let has_halves = |model: &Model| {
        let literals = model.graph.nodes.iter().filter_map(|node| node.tensor("value"));
        let mut constants = model.graph.initializers.values().map(|stored| &stored.tensor).chain(literals);
        constants.any(|tensor| tensor.dtype() == DType::Float16)
    };
    let opset = rules.least_opset().max(if has_halves(float) { 19 } else { 0 });
    let mut model = flattened(to_inference_mode(float).as_ref().unwrap_or(float), opset)?;
    let mut notices = rules.notices();
    notices.extend(
        float
            .opset()
            .filter(|&old| old < opset)
            .map(|old| format!("the opset goes from {old} to {opset}, which quantizers of this kind need")),
    );
    layers::name_layers(&mut model.graph);
    if !options.keep_batch_norm {
        model.graph = Source::new(&model, &fused_graph(&model)?)?.with_batch_norm_folded().unwrap_or(model.graph);
    }

    let working = fused_graph(&model)?;
    let source = Source::new(&model, &working)?;
    let mut plan = placement::place(&source, &rules)?;
    ensure!(
        !plan.weights.is_empty() || !plan.activations.is_empty() || !plan.tables.is_empty(),
        "nothing would be quantized: no Conv, ConvTranspose, Gemm or MatMul in its main graph is left to quantize"
    );
    let ranges = calibrate::calibrate(&source, &mut plan, &rules, calibrate::Run { working: &working, data, device })?;
    notices.extend(ranges.notices.iter().cloned().chain(plan.notices.iter().cloned()));
    let graph = device.install(|| write::write(&source, &plan, &rules, &ranges.fits))?;
    let (layers, activations) = (plan.layer_counts, plan.activations.len());
    let (samples, mut model) = (ranges.samples, Model { graph, ..model.clone() });
    choose_encoding(&mut model);
    Ok(Quantized { model, layers, activations, samples, notices })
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
