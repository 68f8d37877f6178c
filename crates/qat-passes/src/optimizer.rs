//! Writes the optimizer graph: one update of every parameter.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, ensure};
use qat_graph::operators::optimizer::PARAMETER;
use qat_graph::{Attribute, Builder, DType, Graph, Tensor, ValueInfo};
use serde::{Deserialize, Serialize};

use crate::backward::gradient_name;

pub const LEARNING_RATE: &str = "learning_rate";
pub const STEP: &str = "step";

/// The name of the output that holds a tensor after the update.
pub fn next_name(name: &str) -> String {
    format!("{name}_next")
}

/// Part of the artifact format, for display only: the graph is what runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OptimizerKind {
    #[default]
    AdamW,
    Sgd,
}

#[derive(Clone, Debug, Default)]
pub struct OptimizerOptions {
    pub kind: OptimizerKind,
    /// `None` is PyTorch's default: 0.01 for AdamW, and 0 for SGD.
    pub weight_decay: Option<f32>,
    pub momentum: f32,
    pub max_gradient_norm: Option<f32>,
    /// The learning rate of scales and zero points, as a multiple of the weights'. `None` is 1.
    pub scale_rate_factor: Option<f32>,
    /// Attributes of AdamW, in place of PyTorch's.
    pub adamw: Vec<Attribute>,
}

pub struct Parameter<'a> {
    pub name: &'a str,
    pub shape: &'a [usize],
    pub role: Role,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Weight,
    /// With the most that it may become.
    Scale(f32),
    /// With the span of its levels. A step moves it by the share of those that it would change a scale by.
    ZeroPoint(f32),
}

/// `taken` holds the names of the checkpoint, which the optimizer's state must not use.
pub fn optimizer_graph(parameters: &[Parameter], taken: &[&str], options: &OptimizerOptions) -> Result<Graph> {
    check(options)?;
    let (b, mut graph) = (Builder::default(), Graph { name: "optimizer".into(), ..Graph::default() });
    graph.inputs = vec![ValueInfo::new(LEARNING_RATE, DType::Float32, []), ValueInfo::new(STEP, DType::Int64, [])];
    let mut fixed_names: Vec<String> = vec![LEARNING_RATE.into(), STEP.into()];
    fixed_names
        .extend(parameters.iter().flat_map(|parameter| [gradient_name(parameter.name), next_name(parameter.name)]));
    let checkpoint: HashSet<&str> = taken.iter().copied().collect();
    for name in &fixed_names {
        ensure!(
            !checkpoint.contains(name.as_str()),
            "the model's weight '{name}' has a name that training needs; rename it"
        );
    }
    fixed_names.iter().map(String::as_str).chain(taken.iter().copied()).for_each(|name| _ = b.fresh(name));

    b.enter("clipping");
    let factor = options.max_gradient_norm.map_or_else(|| b.float(1.0), |limit| clipping_factor(&b, parameters, limit));
    let (kind, default_decay, state): (_, _, &[&str]) = match options.kind {
        OptimizerKind::AdamW => ("qat.AdamW", 0.01, &["exp_avg", "exp_avg_sq"]),
        OptimizerKind::Sgd => ("qat.SGD", 0.0, if options.momentum > 0.0 { &["momentum"] } else { &[] }),
    };
    for &Parameter { name, shape, role } in parameters {
        let is_scale = matches!(role, Role::Scale(_));
        b.enter(name);
        let state: Vec<String> = state.iter().map(|suffix| state_name(&b, &format!("{name}_{suffix}"))).collect();
        let (decay, rate_factor) = match (role, options.scale_rate_factor.unwrap_or(1.0)) {
            (Role::Weight, _) => (options.weight_decay.unwrap_or(default_decay), 1.0),
            (Role::Scale(_), factor) => (0.0, factor),
            (Role::ZeroPoint(span), factor) => (0.0, factor * span),
        };
        let mut attributes = match options.kind {
            OptimizerKind::AdamW => vec![("beta1", 0.9), ("beta2", 0.999), ("epsilon", 1e-8), ("weight_decay", decay)],
            OptimizerKind::Sgd => vec![("momentum", options.momentum), ("weight_decay", decay)],
        };
        attributes.extend((rate_factor != 1.0).then_some(("rate_factor", rate_factor)));
        attributes.retain(|(name, _)| options.adamw.iter().all(|given| given.name != *name));
        let own = attributes.into_iter().map(|(name, value)| Attribute::new(name, value));
        let attributes: Vec<_> = own.chain(options.adamw.iter().cloned()).collect();

        // A scale takes the step that a weight of 0 would take, as a change of its logarithm. So it moves in
        // proportion to its size, and stays positive.
        let (start, gradient) = (
            if is_scale { b.constant(Tensor::zeros(DType::Float32, shape)) } else { name.into() },
            gradient_name(name),
        );
        let inputs =
            [LEARNING_RATE, STEP, &factor, &gradient, &start].into_iter().chain(state.iter().map(String::as_str));
        let mut results = b.multi(kind, &inputs.collect::<Vec<_>>(), &attributes, 1 + state.len());
        if let Role::Scale(limit) = role {
            let moved = b.mul(name, &b.op("Exp", &[&results[0]]));
            results[0] = b.op("Clip", &[&moved, &b.float(f32::MIN_POSITIVE), &b.float(limit)]);
        }

        let info = |name: &str| ValueInfo::fixed(name, DType::Float32, shape);
        graph.inputs.extend([name, &gradient].into_iter().chain(state.iter().map(String::as_str)).map(info));
        for (updated, result) in [name].into_iter().chain(state.iter().map(String::as_str)).zip(&results) {
            b.define(&next_name(updated), result);
            graph.outputs.push(info(&next_name(updated)));
        }
    }
    graph.nodes = b.take_nodes();
    Ok(graph)
}

/// The names of each parameter's state in an optimizer graph: its two moments, its momentum, or nothing.
pub fn state_names<'a>(graph: &'a Graph, parameters: &[String]) -> Vec<&'a [String]> {
    let updates = graph.nodes.iter().filter(|node| node.is_any(&["qat.AdamW", "qat.SGD"]));
    let by_gradient: HashMap<_, _> =
        updates.filter_map(|node| Some((node.input(PARAMETER - 1)?, node.inputs.get(PARAMETER + 1..)?))).collect();
    parameters.iter().map(|name| by_gradient.get(gradient_name(name).as_str()).copied().unwrap_or_default()).collect()
}

/// A free name that is also free as an output, and reserves both.
fn state_name(b: &Builder, stem: &str) -> String {
    loop {
        let name = b.fresh(stem);
        if b.fresh(&next_name(&name)) == next_name(&name) {
            return name;
        }
    }
}

fn check(options: &OptimizerOptions) -> Result<()> {
    let OptimizerOptions { kind, weight_decay, momentum, max_gradient_norm, scale_rate_factor, .. } = *options;
    let factor = scale_rate_factor.unwrap_or(1.0);
    ensure!(factor >= 0.0 && factor.is_finite(), "the factor of the scales' rate is {factor}, but must be 0 or more");
    let (decay, norm) = (weight_decay.unwrap_or(0.0), max_gradient_norm.unwrap_or(1.0));
    ensure!(decay >= 0.0 && decay.is_finite(), "the weight decay is {decay}, but must be 0 or more");
    ensure!(norm > 0.0 && norm.is_finite(), "the gradient norm limit is {norm}, but must be positive");
    ensure!((0.0..1.0).contains(&momentum), "the momentum is {momentum}, but must be at least 0 and below 1");
    ensure!(momentum == 0.0 || kind == OptimizerKind::Sgd, "momentum is a setting of SGD; add --optimizer sgd");
    Ok(())
}

/// As PyTorch's `clip_grad_norm_`: the norm is that of all gradients together.
fn clipping_factor(b: &Builder, parameters: &[Parameter], limit: f32) -> String {
    let squares = parameters.iter().map(|parameter| gradient_name(parameter.name)).map(|g| b.sum_all(&b.mul(&g, &g)));
    let norm = b.op("Sqrt", &[&squares.fold(b.float(0.0), |total, square| b.add(&total, &square))]);
    b.op("Min", &[&b.div(&b.float(limit), &b.add(&norm, &b.float(1e-6))), &b.float(1.0)])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn interface(options: &OptimizerOptions, taken: &[&str]) -> Result<(Vec<String>, Vec<String>)> {
        let graph = optimizer_graph(&[Parameter { name: "w", shape: &[2], role: Role::Weight }], taken, options)?;
        qat_graph::Facts::of(&graph)?;
        let names = |infos: &[ValueInfo]| infos.iter().map(|info| info.name.clone()).collect();
        Ok((names(&graph.inputs), names(&graph.outputs)))
    }

    #[test]
    fn inputs_and_outputs_follow_the_contract() {
        let sgd = OptimizerOptions { kind: OptimizerKind::Sgd, ..Default::default() };
        let (inputs, outputs) = interface(&sgd, &["w"]).unwrap();
        assert_eq!((inputs.join(" "), outputs.join(" ")), ("learning_rate step w w_grad".into(), "w_next".into()));
        let (_, outputs) = interface(&OptimizerOptions::default(), &["w", "w_exp_avg"]).unwrap();
        assert_eq!(outputs, ["w_next", "w_exp_avg_2_next", "w_exp_avg_sq_next"]);
        let (_, outputs) = interface(&OptimizerOptions::default(), &["w", "w_exp_avg_next"]).unwrap();
        assert_eq!(outputs[1], "w_exp_avg_2_next");
    }

    #[test]
    fn bad_settings_and_clashing_names_are_refused() {
        let error = |options, taken| interface(&options, taken).unwrap_err().to_string();
        assert!(error(OptimizerOptions { momentum: 0.9, ..Default::default() }, &[]).contains("--optimizer sgd"));
        assert!(error(OptimizerOptions { weight_decay: Some(f32::NAN), ..Default::default() }, &[]).contains("NaN"));
        assert!(error(OptimizerOptions::default(), &["step"]).contains("'step'"));
    }
}
