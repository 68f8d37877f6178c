//! What a model or an artifact folder holds.

use std::collections::HashSet;
use std::path::Path;

use anyhow::Context;
use indexmap::IndexMap;
use qat_graph::{Graph, Tensor, ValueInfo};
use qat_passes::float_model::PREFIX;
use qat_passes::loss::{LOSS, LOSS_TERMS, LossKind};
use qat_passes::normalize::Unsupported;
use qat_passes::optimizer::OptimizerKind;
use qat_passes::pipeline::{self, Description};
use qat_passes::quantizers::Origin;
use qat_passes::survey::survey;
use qat_store::{Checkpoint, Folder, GraphFile};
use serde::Serialize;

use crate::Result;
use crate::error::public;

/// The quantizers and parameters of a model, as training sees them.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// What the data must hold. For artifacts, that includes `labels` or `target`.
    pub inputs: Vec<TensorSummary>,
    /// The model's outputs.
    pub outputs: Vec<TensorSummary>,
    /// One for each FakeQuant that fusion made.
    pub quantizers: Vec<QuantizerSummary>,
    /// The weights that train.
    pub trained: Vec<TensorSummary>,
    /// The scales that train.
    pub learned_scales: Vec<TensorSummary>,
    /// The weights, tables and statistics that do not.
    pub frozen: Vec<TensorSummary>,
    /// For artifacts, the loss as `qat-gen` spells it.
    pub loss: Option<String>,
    /// For artifacts, the optimizer as `qat-gen` spells it.
    pub optimizer: Option<String>,
    /// For artifacts with a trained checkpoint, how many steps that has taken.
    pub trained_steps: Option<u64>,
    /// Decisions that the user should know of.
    pub notices: Vec<String>,
    /// One line for each node that stops the model from training. The lists above may then be incomplete.
    pub unsupported: Vec<String>,
}

/// The name and type of a tensor.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TensorSummary {
    /// Its name in the graphs and the checkpoint.
    pub name: String,
    /// The element type, such as `float32`.
    pub dtype: String,
    /// The size of each axis; `None` where it varies.
    pub shape: Vec<Option<usize>>,
}

/// One quantizer.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct QuantizerSummary {
    /// The weight or activation that it quantizes.
    pub tensor: String,
    /// Whether that is a constant of the model.
    pub is_weight: bool,
    /// The quantized type, such as `int8`.
    pub dtype: String,
    /// The lowest level.
    pub min: f64,
    /// The highest level.
    pub max: f64,
    /// The axis along which scales differ; `None` for one scale per tensor.
    pub axis: Option<usize>,
    /// How many positions along `axis` share a scale, for blocked scales.
    pub block_size: Option<usize>,
    /// The name of its scale.
    pub scale: String,
    /// The name of its zero point in the checkpoint.
    pub zero_point: String,
    /// Whether the model had left the zero point out.
    pub zero_point_created: bool,
}

/// Describes an artifact folder, or a model file as it would train by default.
///
/// ```
/// # let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../../artifacts/mnist/model.onnx");
/// let summary = qat::inspect(model)?;
/// assert!(summary.unsupported.is_empty() && summary.trained.len() == 4);
/// # Ok::<(), qat::Error>(())
/// ```
pub fn inspect(path: impl AsRef<Path>) -> Result<Summary> {
    let path = path.as_ref();
    public(|| if path.is_dir() { inspect_folder(path) } else { inspect_model(path) })
}

fn inspect_folder(path: &Path) -> anyhow::Result<Summary> {
    let folder = Folder::open(path)?;
    let initial = Checkpoint::load(&folder.initial_checkpoint())?;
    let mut summary = Summary::of_artifacts(&folder.graph(GraphFile::Eval)?, &initial.tensors, folder.description());
    if folder.trained_checkpoint().exists() {
        let header = Checkpoint::load(&folder.trained_checkpoint())?.header;
        match folder.check_owns(&header) {
            Ok(_) => summary.trained_steps = Some(header.step),
            Err(problem) => summary.notices.push(problem.to_string()),
        }
    }
    Ok(summary)
}

fn inspect_model(path: &Path) -> anyhow::Result<Summary> {
    let model = qat_onnx::read(path)?;
    match pipeline::prepare(&model, &pipeline::Options::default()).map_err(anyhow::Error::downcast) {
        Ok(prepared) => Ok(Summary::new(&prepared.graph, &prepared.checkpoint, &prepared.description)),
        Err(Ok(Unsupported { nodes, advice })) => {
            let (tensors, description) = survey(&model.graph).with_context(|| path.display().to_string())?;
            let caveat =
                "the model cannot train as it is, so its quantizers and parameters are listed from the file alone";
            let notices = vec![caveat.into(), advice];
            Ok(Summary { unsupported: nodes, notices, ..Summary::new(&model.graph, &tensors, &description) })
        }
        Err(Err(error)) => Err(error).with_context(|| path.display().to_string()),
    }
}

fn declared(info: &ValueInfo) -> TensorSummary {
    TensorSummary {
        name: info.name.clone(),
        dtype: info.dtype.map_or("not a tensor".into(), |dtype| dtype.to_string()),
        shape: info.shape.iter().flatten().map(|extent| extent.size()).collect(),
    }
}

impl Summary {
    fn new(graph: &Graph, checkpoint: &IndexMap<String, Tensor>, description: &Description) -> Self {
        let quantizers = &description.quantizers;
        let scales: HashSet<&String> = quantizers.iter().map(|quantizer| &quantizer.scale).collect();
        let zero_points: HashSet<&String> = quantizers.iter().map(|quantizer| &quantizer.zero_point).collect();
        let trained: HashSet<&String> = description.parameters.iter().collect();
        let tensors = |is_scale: bool, trains: bool| {
            let chosen = checkpoint.iter().filter(|(name, _)| {
                !name.starts_with(PREFIX)
                    && scales.contains(name) == is_scale
                    && trained.contains(name) == trains
                    && !zero_points.contains(name)
            });
            chosen.map(|(name, tensor)| declared(&ValueInfo::fixed(name, tensor.dtype(), tensor.shape()))).collect()
        };
        let quantizers = quantizers.iter().map(|quantizer| QuantizerSummary {
            tensor: quantizer.tensor.clone(),
            is_weight: quantizer.origin != Origin::Activation,
            dtype: quantizer.spec.dtype.to_string(),
            min: quantizer.spec.min.into(),
            max: f64::from(quantizer.spec.max).min(quantizer.spec.top_level()),
            axis: quantizer.spec.axis,
            block_size: Some(quantizer.spec.block_size).filter(|&size| size > 0),
            scale: quantizer.scale.clone(),
            zero_point: quantizer.zero_point.clone(),
            zero_point_created: quantizer.zero_point_created,
        });
        Self {
            inputs: graph
                .inputs
                .iter()
                .filter(|info| description.data_inputs.contains(&info.name))
                .map(declared)
                .collect(),
            outputs: graph.outputs.iter().map(declared).collect(),
            quantizers: quantizers.collect(),
            trained: tensors(false, true),
            learned_scales: tensors(true, true),
            frozen: tensors(false, false),
            notices: description.notices.clone(),
            ..Self::default()
        }
    }

    pub(crate) fn of_artifacts(eval: &Graph, checkpoint: &IndexMap<String, Tensor>, description: &Description) -> Self {
        let mut summary = Self::new(eval, checkpoint, description);
        summary
            .outputs
            .retain(|output| ![LOSS, LOSS_TERMS].contains(&output.name.as_str()) && !output.name.starts_with(PREFIX));
        summary.loss = Some(match description.loss {
            LossKind::CrossEntropy => "cross-entropy".into(),
            LossKind::Mse => "mse".into(),
            LossKind::L1 => "l1".into(),
            LossKind::BceWithLogits => "bce-with-logits".into(),
            LossKind::Distill => "distill".into(),
            LossKind::External => "external".into(),
            LossKind::Own => "the model's own".into(),
        });
        summary.optimizer = Some(if description.optimizer == OptimizerKind::Sgd { "sgd" } else { "adamw" }.into());
        summary
    }
}
