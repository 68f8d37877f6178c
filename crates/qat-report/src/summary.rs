//! Lists what a model or an artifact folder holds.

use std::collections::HashSet;

use anyhow::Result;
use indexmap::IndexMap;
use qat_base::error::find;
use qat_graph::{DType, Graph, Tensor, ValueInfo};
use qat_passes::analysis::AnalyzedModel;
use qat_passes::float_model::PREFIX;
use qat_passes::integer_forms::{dynamic_activations, lower};
use qat_passes::loss::{Head, LOSS, LOSS_TERMS, LossKind};
use qat_passes::normalize::Unsupported;
use qat_passes::optimizer::OptimizerKind;
use qat_passes::packed::{FrozenWeight, frozen_weights};
use qat_passes::pipeline::{self, Description};
use qat_passes::quantizers::{Origin, Quantizer};
use qat_passes::survey::survey;
use qat_store::{Checkpoint, Folder, GraphFile};
use serde::Serialize;

/// The quantizers and parameters of a model, as training sees them.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// What the data must hold. For artifacts, that includes `labels` or `target`.
    pub inputs: Vec<TensorSummary>,
    /// The model's outputs.
    pub outputs: Vec<TensorSummary>,
    /// The quantizers: one for each FakeQuant that fusion made.
    pub quantizers: Vec<QuantizerSummary>,
    /// The weights that train.
    pub trained: Vec<TensorSummary>,
    /// The scales that train.
    pub learned_scales: Vec<TensorSummary>,
    /// The weights, tables and statistics that do not train.
    pub frozen: Vec<TensorSummary>,
    /// For artifacts, the loss as `qat-gen` spells it.
    pub loss: Option<String>,
    /// For artifacts, the optimizer as `qat-gen` spells it.
    pub optimizer: Option<String>,
    /// For artifacts with a trained checkpoint, how many steps that has taken.
    pub trained_steps: Option<u64>,
    /// Decisions that the user should know of.
    pub notices: Vec<String>,
    /// One line for each node that stops the model from training. The lists above may then be
    /// incomplete.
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
    /// The name of its scale. It is empty for a dynamic quantizer, which finds that in each run.
    pub scale: String,
    /// The name of its zero point in the checkpoint, if that has one.
    pub zero_point: String,
    /// Whether the model had left the zero point out.
    pub zero_point_created: bool,
}

/// Describes an artifact folder, and how far it has been trained.
pub fn of_folder(folder: &Folder) -> Result<Summary> {
    let initial = Checkpoint::load(&folder.initial_checkpoint())?;
    let mut summary = of_artifacts(
        &folder.graph(GraphFile::Eval)?,
        &initial.tensors,
        folder.description(),
    );
    if folder.trained_checkpoint().exists() {
        let header = Checkpoint::load(&folder.trained_checkpoint())?.header;
        match folder.ensure_owns(&header) {
            Ok(_) => summary.trained_steps = Some(header.step),
            Err(problem) => summary.notices.push(problem.to_string()),
        }
    }
    Ok(summary)
}

/// Describes a model as it would train by default. One that cannot is described from its file
/// alone.
pub fn of_model(model: &AnalyzedModel) -> Result<Summary> {
    let error = match model.prepare(&pipeline::Options::default()) {
        Ok(prepared) => {
            return Ok(of_graph(
                &prepared.graph,
                &prepared.checkpoint,
                &prepared.description,
            ));
        }
        Err(error) => error,
    };
    let Some(Unsupported { nodes, advice }) = find(&error) else {
        return Err(error);
    };
    let lowered = lower(model.source())?;
    let graph = &lowered
        .as_ref()
        .map_or(model.source(), |own| &own.model)
        .graph;
    let (tensors, description) = survey(graph)?;
    let caveat = "the model cannot train as it is, \
                  so its quantizers and parameters are listed from the file alone";
    Ok(Summary {
        unsupported: nodes.clone(),
        notices: vec![caveat.into(), advice.clone()],
        ..of_graph(graph, &tensors, &description)
    })
}

/// Describes artifacts by their eval graph, their initial checkpoint and their description.
pub fn of_artifacts(
    eval: &Graph,
    checkpoint: &IndexMap<String, Tensor>,
    description: &Description,
) -> Summary {
    let mut summary = of_graph(eval, checkpoint, description);
    summary.outputs.retain(|output| {
        ![LOSS, LOSS_TERMS].contains(&output.name.as_str()) && !output.name.starts_with(PREFIX)
    });
    let name = |loss| match loss {
        LossKind::CrossEntropy => "cross-entropy",
        LossKind::Mse => "mse",
        LossKind::L1 => "l1",
        LossKind::BceWithLogits => "bce-with-logits",
        LossKind::Ctc => "ctc",
        LossKind::Distill => "distill",
        LossKind::External => "external",
        LossKind::Own => "the model's own",
    };
    let of_head = |head: &Head| Some(format!("{} for '{}'", name(head.own_loss?), head.output));
    let own_losses: Vec<String> = description.heads.iter().filter_map(of_head).collect();
    let loss = if own_losses.is_empty() {
        name(description.loss).into()
    } else {
        own_losses.join(", ")
    };
    let optimizer = if description.optimizer == OptimizerKind::Sgd {
        "sgd"
    } else {
        "adamw"
    };
    Summary {
        loss: Some(loss),
        optimizer: Some(optimizer.into()),
        ..summary
    }
}

fn of_graph(
    graph: &Graph,
    checkpoint: &IndexMap<String, Tensor>,
    description: &Description,
) -> Summary {
    let quantizers = &description.quantizers;
    let data_inputs = graph
        .inputs
        .iter()
        .filter(|info| description.data_inputs.contains(&info.name));
    let mut summary = Summary {
        inputs: data_inputs.map(of_value).collect(),
        outputs: graph.outputs.iter().map(of_value).collect(),
        quantizers: quantizers.iter().map(of_quantizer).collect(),
        notices: description.notices.clone(),
        ..Summary::default()
    };
    let dynamic = dynamic_activations(graph).into_iter();
    summary.quantizers.extend(dynamic.map(of_dynamic));
    let packed = frozen_weights(graph);
    summary.quantizers.extend(packed.iter().map(of_packed));
    let scales: HashSet<String> = (summary.quantizers.iter())
        .map(|quantizer| quantizer.scale.clone())
        .collect();
    let zero_points: HashSet<String> = (summary.quantizers.iter())
        .map(|quantizer| quantizer.zero_point.clone())
        .collect();
    let trained: HashSet<&String> = description.parameters.iter().collect();
    for (name, tensor) in checkpoint {
        let is_teachers = name.starts_with(PREFIX);
        let list = match (scales.contains(name), trained.contains(name)) {
            _ if is_teachers || zero_points.contains(name) => continue,
            (true, false) => continue,
            (true, true) => &mut summary.learned_scales,
            (false, true) => &mut summary.trained,
            (false, false) => &mut summary.frozen,
        };
        let mut listed = of_value(&ValueInfo::fixed(name, tensor.dtype(), tensor.shape()));
        if let Some(weight) = packed.iter().find(|weight| weight.levels == *name) {
            // The words stand for a matrix of levels.
            listed.dtype = of_packed(weight).dtype;
            listed.shape.pop();
            listed.shape.push(Some(weight.packing.depth));
        }
        list.push(listed);
    }
    summary
}

fn of_value(info: &ValueInfo) -> TensorSummary {
    TensorSummary {
        name: info.name.clone(),
        dtype: info
            .dtype
            .map_or("not a tensor".into(), |dtype| dtype.to_string()),
        shape: info
            .shape
            .iter()
            .flatten()
            .map(|extent| extent.size())
            .collect(),
    }
}

fn of_dynamic(activation: &str) -> QuantizerSummary {
    QuantizerSummary {
        tensor: activation.into(),
        is_weight: false,
        dtype: DType::UInt8.to_string(),
        min: u8::MIN.into(),
        max: u8::MAX.into(),
        axis: None,
        block_size: None,
        scale: String::new(),
        zero_point: String::new(),
        zero_point_created: false,
    }
}

fn of_packed(weight: &FrozenWeight) -> QuantizerSummary {
    let bits = weight.packing.bits;
    // Levels around the middle are what a signed type expresses.
    let (dtype, min) = match weight.zero_points {
        Some(_) => (format!("uint{bits}"), 0.0),
        None => (
            format!("int{bits}"),
            -f64::from(weight.packing.middle_level()),
        ),
    };
    QuantizerSummary {
        tensor: weight.levels.clone(),
        is_weight: true,
        dtype,
        min,
        max: min + f64::from((1 << bits) - 1),
        axis: Some(1),
        block_size: Some(weight.packing.block_size),
        scale: weight.scales.clone(),
        zero_point: weight.zero_points.clone().unwrap_or_default(),
        zero_point_created: false,
    }
}

fn of_quantizer(quantizer: &Quantizer) -> QuantizerSummary {
    let spec = quantizer.spec;
    QuantizerSummary {
        tensor: quantizer.tensor.clone(),
        is_weight: quantizer.origin != Origin::Activation,
        dtype: spec.dtype.to_string(),
        min: spec.min.into(),
        max: f64::from(spec.max).min(spec.top_level()),
        axis: spec.axis,
        block_size: (spec.block_size > 0).then_some(spec.block_size),
        scale: quantizer.scale.clone(),
        zero_point: quantizer.zero_point.clone(),
        zero_point_created: quantizer.zero_point_created,
    }
}
