//! Writes the optimizer graph: one update of every parameter.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, ensure};
use qat_graph::operators::optimizer::PARAMETER;
use qat_graph::{Attribute, Builder, DType, Graph, Tensor, ValueInfo};

use crate::backward::gradient_name;

/// The name of the input that holds the learning rate.
pub const LEARNING_RATE: &str = "learning_rate";
/// The name of the input that holds the number of the step.
pub const STEP: &str = "step";

/// Returns the name of the output that holds a tensor after the update.
pub fn next_name(name: &str) -> String {
    format!("{name}_next")
}

/// The rule by which parameters are updated.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OptimizerKind {
    /// Adam with decoupled weight decay.
    #[default]
    AdamW,
    /// Stochastic gradient descent, with or without momentum.
    Sgd,
}

/// The optimizer and its settings.
#[derive(Clone, Debug, Default)]
pub struct OptimizerOptions {
    /// The update rule.
    pub kind: OptimizerKind,
    /// The weight decay. `None` is PyTorch's default: 0.01 for AdamW, and 0 for SGD.
    pub weight_decay: Option<f32>,
    /// The momentum of SGD.
    pub momentum: f32,
    /// The joint norm above which the gradients are scaled down.
    pub max_gradient_norm: Option<f32>,
    /// The learning rate of scales and zero points, as a multiple of the weights'. `None` is 1.
    pub scale_rate_factor: Option<f32>,
    /// Attributes of AdamW, in place of PyTorch's defaults.
    pub adamw: Vec<Attribute>,
}

/// A tensor that the optimizer updates.
pub struct Parameter<'a> {
    /// Its name in the checkpoint.
    pub name: &'a str,
    /// Its shape.
    pub shape: &'a [usize],
    /// What it is for, which decides how it moves.
    pub role: ParameterRole,
}

/// What a parameter is for.
#[derive(Clone, Copy, PartialEq)]
pub enum ParameterRole {
    /// A weight, bias or embedding. Only these decay.
    Weight,
    /// A quantizer's scale, with the most that it may become.
    Scale(f32),
    /// The scale of a packed weight, which keeps its sign.
    SignedScale,
    /// A quantizer's zero point, with the span of its levels. A step moves it by the share of those
    /// that it would change a scale by.
    ZeroPoint(f32),
}

/// Builds the graph that takes each parameter with its gradient and state, and gives their next
/// values. `taken` holds the names of the checkpoint, which that state must not use.
pub fn optimizer_graph(
    parameters: &[Parameter],
    taken: &[&str],
    options: &OptimizerOptions,
) -> Result<Graph> {
    options.check()?;
    let b = builder_with_reserved_names(parameters, taken)?;
    b.enter("clipping");
    let gradient_factor = match options.max_gradient_norm {
        Some(limit) => clipping_factor(&b, parameters, limit),
        None => b.float(1.0),
    };
    let mut graph = Graph {
        name: "optimizer".into(),
        inputs: vec![
            ValueInfo::new(LEARNING_RATE, DType::Float32, []),
            ValueInfo::new(STEP, DType::Int64, []),
        ],
        ..Graph::default()
    };
    for parameter in parameters {
        add_update(&mut graph, &b, parameter, &gradient_factor, options);
    }
    graph.nodes = b.take_nodes();
    Ok(graph)
}

/// Returns the names of each parameter's state in an optimizer graph: its two moments, its
/// momentum, or nothing.
pub fn state_names<'a>(graph: &'a Graph, parameters: &[String]) -> Vec<&'a [String]> {
    let mut by_gradient = HashMap::new();
    for update in graph
        .nodes
        .iter()
        .filter(|node| node.is_any(&["qat.AdamW", "qat.SGD"]))
    {
        // An update reads the gradient just before the parameter, and the state after it.
        if let (Some(gradient), Some(state)) = (
            update.input(PARAMETER - 1),
            update.inputs.get(PARAMETER + 1..),
        ) {
            by_gradient.insert(gradient, state);
        }
    }
    parameters
        .iter()
        .map(|name| {
            by_gradient
                .get(gradient_name(name).as_str())
                .copied()
                .unwrap_or_default()
        })
        .collect()
}

impl OptimizerOptions {
    /// Refuses settings that are out of range, or that belong to the other optimizer.
    pub(crate) fn check(&self) -> Result<()> {
        if let Some(factor) = self.scale_rate_factor {
            ensure!(
                factor >= 0.0 && factor.is_finite(),
                "the factor of the scales' rate is {factor}, but must be 0 or more"
            );
        }
        if let Some(decay) = self.weight_decay {
            ensure!(
                decay >= 0.0 && decay.is_finite(),
                "the weight decay is {decay}, but must be 0 or more"
            );
        }
        if let Some(norm) = self.max_gradient_norm {
            ensure!(
                norm > 0.0 && norm.is_finite(),
                "the gradient norm limit is {norm}, but must be positive"
            );
        }
        let momentum = self.momentum;
        ensure!(
            (0.0..1.0).contains(&momentum),
            "the momentum is {momentum}, but must be at least 0 and below 1"
        );
        ensure!(
            momentum == 0.0 || self.kind == OptimizerKind::Sgd,
            "momentum is a setting of SGD; add `optimizer=sgd`"
        );
        Ok(())
    }

    /// Returns the operator that makes an update.
    fn operator(&self) -> &'static str {
        match self.kind {
            OptimizerKind::AdamW => "qat.AdamW",
            OptimizerKind::Sgd => "qat.SGD",
        }
    }

    /// Returns the ends of the names of a parameter's state, which are PyTorch's.
    fn state_suffixes(&self) -> &'static [&'static str] {
        match self.kind {
            OptimizerKind::AdamW => &["exp_avg", "exp_avg_sq"],
            OptimizerKind::Sgd if self.momentum > 0.0 => &["momentum"],
            OptimizerKind::Sgd => &[],
        }
    }

    /// Returns the attributes of the update of a parameter with this role.
    fn attributes(&self, role: ParameterRole) -> Vec<Attribute> {
        let default_decay = if self.kind == OptimizerKind::AdamW {
            0.01
        } else {
            0.0
        };
        let decay = if role == ParameterRole::Weight {
            self.weight_decay.unwrap_or(default_decay)
        } else {
            0.0
        };
        let mut settings = match self.kind {
            OptimizerKind::AdamW => vec![
                ("beta1", 0.9),
                ("beta2", 0.999),
                ("epsilon", 1e-8),
                ("weight_decay", decay),
            ],
            OptimizerKind::Sgd => vec![("momentum", self.momentum), ("weight_decay", decay)],
        };
        let scale_rate_factor = self.scale_rate_factor.unwrap_or(1.0);
        let rate_factor = match role {
            ParameterRole::Weight => 1.0,
            ParameterRole::Scale(_) | ParameterRole::SignedScale => scale_rate_factor,
            ParameterRole::ZeroPoint(span) => scale_rate_factor * span,
        };
        if rate_factor != 1.0 {
            settings.push(("rate_factor", rate_factor));
        }
        settings.retain(|(name, _)| self.adamw.iter().all(|given| given.name != *name));
        let defaults = settings
            .into_iter()
            .map(|(name, value)| Attribute::new(name, value));
        defaults.chain(self.adamw.iter().cloned()).collect()
    }
}

/// Returns a builder that hands out none of the names that the contract fixes or that are `taken`.
/// Fails if a name is both.
fn builder_with_reserved_names(parameters: &[Parameter], taken: &[&str]) -> Result<Builder> {
    let mut fixed_names: Vec<String> = vec![LEARNING_RATE.into(), STEP.into()];
    for parameter in parameters {
        fixed_names.extend([gradient_name(parameter.name), next_name(parameter.name)]);
    }
    let is_taken: HashSet<&str> = taken.iter().copied().collect();
    let b = Builder::default();
    for name in &fixed_names {
        ensure!(
            !is_taken.contains(name.as_str()),
            "the model's weight '{name}' has a name that training needs; rename it"
        );
        b.fresh(name);
    }
    for name in taken {
        b.fresh(name);
    }
    Ok(b)
}

/// Writes the update of one parameter, and declares its inputs and outputs in the graph.
fn add_update(
    graph: &mut Graph,
    b: &Builder,
    parameter: &Parameter,
    gradient_factor: &str,
    options: &OptimizerOptions,
) {
    let &Parameter { name, shape, role } = parameter;
    b.enter(name);
    let gradient = gradient_name(name);
    let suffixes = options.state_suffixes().iter();
    let state: Vec<String> = suffixes
        .map(|suffix| fresh_state_name(b, &format!("{name}_{suffix}")))
        .collect();
    let state: Vec<&str> = state.iter().map(String::as_str).collect();

    // A scale takes the step that a weight of 0 would take, as a change of its logarithm. So it
    // moves in proportion to its size, and stays positive.
    let start = match role {
        ParameterRole::Scale(_) => b.constant(Tensor::zeros(DType::Float32, shape)),
        // These are too many to store zeros for.
        ParameterRole::SignedScale => b.mul(name, &b.float(0.0)),
        _ => name.into(),
    };
    let inputs = [
        &[LEARNING_RATE, STEP, gradient_factor, &gradient, &start],
        &state[..],
    ]
    .concat();
    let mut results = b.multi(
        options.operator(),
        &inputs,
        &options.attributes(role),
        1 + state.len(),
    );
    if role == ParameterRole::SignedScale {
        // The step is one of the scale itself, and a negative scale grows as its magnitude shrinks.
        let step = b.mul(&results[0], &b.op("Sign", &[name]));
        results[0] = b.mul(name, &b.op("Exp", &[&step]));
    }
    if let ParameterRole::Scale(limit) = role {
        let moved = b.mul(name, &b.op("Exp", &[&results[0]]));
        results[0] = b.op(
            "Clip",
            &[&moved, &b.float(f32::MIN_POSITIVE), &b.float(limit)],
        );
    }

    let declare = |name: &str| ValueInfo::fixed(name, DType::Float32, shape);
    graph.inputs.extend(
        [name, &gradient]
            .into_iter()
            .chain(state.iter().copied())
            .map(declare),
    );
    for (updated, result) in [name].into_iter().chain(state).zip(&results) {
        b.define(&next_name(updated), result);
        graph.outputs.push(declare(&next_name(updated)));
    }
}

/// Returns a free name whose [`next_name`] is free too, and reserves both.
fn fresh_state_name(b: &Builder, stem: &str) -> String {
    loop {
        let name = b.fresh(stem);
        if b.fresh(&next_name(&name)) == next_name(&name) {
            return name;
        }
    }
}

/// Writes the factor that brings the gradients' norm down to `limit`. As in PyTorch's
/// `clip_grad_norm_`, that is the norm of all gradients together.
fn clipping_factor(b: &Builder, parameters: &[Parameter], limit: f32) -> String {
    let mut squares = b.float(0.0);
    for parameter in parameters {
        let gradient = gradient_name(parameter.name);
        squares = b.add(&squares, &b.sum_all(&b.mul(&gradient, &gradient)));
    }
    let norm = b.op("Sqrt", &[&squares]);
    b.op(
        "Min",
        &[
            &b.div(&b.float(limit), &b.add(&norm, &b.float(1e-6))),
            &b.float(1.0),
        ],
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn interface(options: &OptimizerOptions, taken: &[&str]) -> Result<(Vec<String>, Vec<String>)> {
        let graph = optimizer_graph(
            &[Parameter {
                name: "w",
                shape: &[2],
                role: ParameterRole::Weight,
            }],
            taken,
            options,
        )?;
        qat_graph::Facts::of(&graph)?;
        let names = |infos: &[ValueInfo]| infos.iter().map(|info| info.name.clone()).collect();
        Ok((names(&graph.inputs), names(&graph.outputs)))
    }

    #[test]
    fn inputs_and_outputs_follow_the_contract() {
        let sgd = OptimizerOptions {
            kind: OptimizerKind::Sgd,
            ..Default::default()
        };
        let (inputs, outputs) = interface(&sgd, &["w"]).unwrap();
        assert_eq!(
            (inputs.join(" "), outputs.join(" ")),
            ("learning_rate step w w_grad".into(), "w_next".into())
        );
        let (_, outputs) = interface(&OptimizerOptions::default(), &["w", "w_exp_avg"]).unwrap();
        assert_eq!(outputs, ["w_next", "w_exp_avg_2_next", "w_exp_avg_sq_next"]);
        let (_, outputs) =
            interface(&OptimizerOptions::default(), &["w", "w_exp_avg_next"]).unwrap();
        assert_eq!(outputs[1], "w_exp_avg_2_next");
    }

    #[test]
    fn bad_settings_and_clashing_names_are_refused() {
        let error = |options, taken| interface(&options, taken).unwrap_err().to_string();
        assert!(
            error(
                OptimizerOptions {
                    momentum: 0.9,
                    ..Default::default()
                },
                &[]
            )
            .contains("`optimizer=sgd`")
        );
        assert!(
            error(
                OptimizerOptions {
                    weight_decay: Some(f32::NAN),
                    ..Default::default()
                },
                &[]
            )
            .contains("NaN")
        );
        assert!(error(OptimizerOptions::default(), &["step"]).contains("'step'"));
    }
}
