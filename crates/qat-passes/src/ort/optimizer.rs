//! ONNX Runtime's optimizer graph, which holds only settings: reads and writes it.

use anyhow::{Result, bail, ensure};
use qat_graph::{Attribute, DType, Graph, Model, Node, ValueInfo};

use super::DOMAIN;
use crate::optimizer::{OptimizerKind, OptimizerOptions};

/// The settings of ONNX Runtime's AdamW, apart from its weight decay.
pub struct AdamWSettings {
    /// The decay of the first moment.
    pub beta1: f32,
    /// The decay of the second moment.
    pub beta2: f32,
    /// What keeps a step's divisor from 0.
    pub epsilon: f32,
    /// 0 for PyTorch's order of decay and update, and 1 for Hugging Face's.
    pub mode: i64,
    /// 1 if the moments are corrected for their start at zero, and else 0.
    pub correct_bias: i64,
}

impl AdamWSettings {
    /// What ONNX Runtime's tools write into an optimizer graph by default.
    pub const DEFAULT: Self = Self {
        beta1: 0.9,
        beta2: 0.999,
        epsilon: 1e-6,
        mode: 1,
        correct_bias: 1,
    };

    /// Reads and checks the attributes of an AdamWOptimizer node.
    fn of(node: &Node) -> Result<Self> {
        let beta1 = node.float("alpha").unwrap_or(0.9);
        let beta2 = node.float("beta").unwrap_or(0.999);
        let epsilon = node.float("epsilon").unwrap_or(1e-8);
        let mode = node.int("adam_mode").unwrap_or(0);
        let correct_bias = node.int("correct_bias").unwrap_or(1);
        let are_valid = [beta1, beta2].iter().all(|beta| (0.0..1.0).contains(beta))
            && epsilon >= 0.0
            && [mode, correct_bias]
                .iter()
                .all(|switch| (0..=1).contains(switch));
        ensure!(
            are_valid,
            "{} has the betas {beta1} and {beta2}, the epsilon {epsilon}, and \
             [{mode}, {correct_bias}] as its mode and bias correction",
            node.describe()
        );
        Ok(Self {
            beta1,
            beta2,
            epsilon,
            mode,
            correct_bias,
        })
    }

    /// Spells the settings as attributes of our own AdamW.
    fn to_attributes(&self) -> Vec<Attribute> {
        vec![
            Attribute::new("beta1", self.beta1),
            Attribute::new("beta2", self.beta2),
            Attribute::new("epsilon", self.epsilon),
            Attribute::new("adam_mode", self.mode),
            Attribute::new("correct_bias", self.correct_bias),
        ]
    }
}

/// Returns the options with which our optimizer does what this graph does. Without a graph, those
/// are the options of ONNX Runtime's default AdamW.
pub fn read_options(graph: Option<&Graph>) -> Result<OptimizerOptions> {
    let mut options = OptimizerOptions {
        weight_decay: Some(0.0),
        ..OptimizerOptions::default()
    };
    let Some(graph) = graph else {
        options.adamw = AdamWSettings::DEFAULT.to_attributes();
        return Ok(options);
    };
    let mut updates = 0;
    for node in &graph.nodes {
        match node.kind().as_str() {
            "com.microsoft.InplaceClipGradNorm" => {
                options.max_gradient_norm = Some(node.float("max_norm").unwrap_or(1.0));
            }
            "com.microsoft.SGDOptimizerV2" => {
                options.kind = OptimizerKind::Sgd;
                updates += 1;
            }
            "com.microsoft.AdamWOptimizer" => {
                options.adamw = AdamWSettings::of(node)?.to_attributes();
                options.weight_decay = Some(node.float("weight_decay").unwrap_or(0.01));
                updates += 1;
            }
            _ => bail!(
                "{} is not supported; only AdamW, SGD and norm clipping are",
                node.describe()
            ),
        }
    }
    ensure!(
        updates == 1,
        "it has {updates} AdamW or SGD nodes, but needs one"
    );
    Ok(options)
}

/// Writes the optimizer graph of AdamW with these settings and a weight decay, or else of SGD.
/// `sequence` declares a sequence of float tensors.
pub fn optimizer_model(
    adamw: Option<(AdamWSettings, f32)>,
    max_norm: Option<f32>,
    sequence: fn(&str) -> ValueInfo,
) -> Result<Model> {
    const FLAG: &str = "updated";
    let mut graph = Graph {
        name: "optimizer".into(),
        inputs: vec![
            ValueInfo::fixed("learning_rate", DType::Float32, &[1]),
            ValueInfo::fixed("step", DType::Int64, &[1]),
        ],
        outputs: vec![ValueInfo::fixed(FLAG, DType::Bool, &[1])],
        ..Graph::default()
    };
    let moments = ["first_order_moments", "second_order_moments"];
    graph
        .inputs
        .extend(["params", "gradients", moments[0]].map(sequence));
    let mut gradients = "gradients";
    if let Some(max_norm) = max_norm {
        let clip = Node::new(
            "com.microsoft.InplaceClipGradNorm",
            &[gradients],
            &["clipped"],
        );
        graph.nodes.push(clip.with("max_norm", max_norm));
        gradients = "clipped";
    }
    graph.nodes.push(match adamw {
        Some((settings, weight_decay)) => {
            graph.inputs.push(sequence(moments[1]));
            let inputs = [["learning_rate", "step"], ["params", gradients], moments].concat();
            Node::new("com.microsoft.AdamWOptimizer", &inputs, &[FLAG])
                .with("alpha", settings.beta1)
                .with("beta", settings.beta2)
                .with("epsilon", settings.epsilon)
                .with("weight_decay", weight_decay)
                .with("adam_mode", settings.mode)
                .with("correct_bias", settings.correct_bias)
        }
        None => {
            let inputs = ["learning_rate", "params", gradients];
            Node::new("com.microsoft.SGDOptimizerV2", &inputs, &[FLAG])
        }
    });
    read_options(Some(&graph))?.check()?;
    Ok(Model {
        ir_version: 8,
        opsets: vec![(String::new(), 17), (DOMAIN.into(), 1)],
        producer: "qat".into(),
        graph,
        ..Model::default()
    })
}
