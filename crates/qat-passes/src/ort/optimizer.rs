//! Reads the optimizer's settings from ONNX Runtime's optimizer graph.

use anyhow::{Result, bail, ensure};
use qat_graph::{Attribute, Graph, Node};

use crate::optimizer::{OptimizerKind, OptimizerOptions};

/// The settings of ONNX Runtime's AdamW, apart from its weight decay.
struct AdamWSettings {
    beta1: f32,
    beta2: f32,
    epsilon: f32,
    /// 0 for PyTorch's order of decay and update, and 1 for Hugging Face's.
    mode: i64,
    /// 1 if the moments are corrected for their start at zero, and else 0.
    correct_bias: i64,
}

impl AdamWSettings {
    /// What ONNX Runtime's tools write into an optimizer graph by default.
    const DEFAULT: Self = Self {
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
