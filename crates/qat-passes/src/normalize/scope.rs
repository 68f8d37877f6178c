//! The part of a model that is worked on: some inputs may be fixed, and a tail may be left out.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};
use qat_graph::{DType, Graph, Node, Tensor, ValueInfo, operators};
use serde::{Deserialize, Serialize};

use super::support::{self, Unsupported};
use crate::anatomy::{Tail, from_data};

/// The switch of a merged decoder. Without a cache it reads the whole text at once, as training does.
const CACHE_SWITCH: &str = "use_cache_branch";
/// These choose among results or rename them, so what they read is what a loss should.
const SELECTIONS: [&str; 5] = ["NonMaxSuppression", "TopK", "NonZero", "Compress", "Unique"];

/// Part of the artifact format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Scope {
    /// Names, and values as the user wrote them.
    pub fixed_inputs: Vec<(String, String)>,
    /// The values that must be computed. Without any, those are the outputs, or what a tail reads.
    pub ends: Vec<String>,
    /// Whether every output is needed.
    #[serde(skip)]
    pub is_whole: bool,
}

impl Scope {
    /// The inputs of this graph that become constants, and their values.
    pub fn constants(&self, graph: &Graph) -> Result<Vec<(String, Tensor)>> {
        let input = |name: &str| graph.inputs.iter().find(|info| info.name == name);
        let is_unsettled =
            input(CACHE_SWITCH).is_some() && self.fixed_inputs.iter().all(|(name, _)| name != CACHE_SWITCH);
        let given = self.fixed_inputs.iter().map(|(name, text)| (name.as_str(), text.as_str()));
        let constant = |(name, text): (&str, &str)| {
            let names = || graph.inputs.iter().map(|info| &info.name).filter(|name| graph.constant(name).is_none());
            let info = input(name).with_context(|| {
                format!("--fix-input '{name}' names no input; the model has {:?}", names().take(12).collect::<Vec<_>>())
            })?;
            Ok((name.to_owned(), parse(text, info).with_context(|| format!("--fix-input {name}={text}"))?))
        };
        given.chain(is_unsettled.then_some((CACHE_SWITCH, "false"))).map(constant).collect()
    }

    /// Returns a notice if that was not asked for.
    pub(super) fn fix_inputs(&self, graph: &mut Graph) -> Result<Option<String>> {
        let constants = self.constants(graph)?;
        let is_unasked = constants.len() > self.fixed_inputs.len();
        for (name, tensor) in constants {
            graph.inputs.retain(|info| info.name != name);
            graph.set_constant(&name, tensor);
        }
        Ok(is_unasked.then(|| format!("'{CACHE_SWITCH}' is false; --fix-input gives it another value")))
    }

    /// Leaves out the unsupported nodes if nothing needs them, and returns a notice then. The graph must be pruned.
    pub(super) fn cut_tail(&self, graph: &mut Graph) -> Result<Option<String>, Unsupported> {
        let source = graph.clone();
        let varying = from_data(&source);
        let is_obstacle = |node: &Node| {
            let keeps_a_varying_count = node.is("TopK") && node.input(1).is_some_and(|count| varying.contains(count));
            operators::check(node).is_err() || keeps_a_varying_count || node.is("If") && holds_selection(node)
        };
        let Some(first) = source.nodes.iter().find(|node| is_obstacle(node) && !self.is_whole) else {
            return support::check(graph).map(|()| None);
        };
        let tail = Tail::of(&source, is_obstacle);
        let is_defined = |name: &&str| source.defined_names().any(|own| own == *name);
        let named: Vec<&str> = self.ends.iter().map(String::as_str).filter(is_defined).collect();
        let ends = if named.is_empty() { &tail.sources } else { &named };

        let lost = downstream(&source, is_obstacle);
        graph.outputs.retain(|info| !lost.contains(&info.name) || named.contains(&info.name.as_str()));
        for &name in ends {
            let is_new = !graph.output_names().contains(&name);
            graph.outputs.extend(is_new.then(|| ValueInfo { shape: None, ..ValueInfo::new(name, DType::Float32, []) }));
        }
        graph.prune();
        if !named.is_empty() {
            return support::check(graph).map(|()| None);
        }

        let starts_tail = |node: &&Node| is_obstacle(node) && node.reads().iter().all(|name| !lost.contains(*name));
        let loses_floats =
            source.outputs.iter().any(|info| lost.contains(&info.name) && info.dtype.is_some_and(DType::is_float));
        let is_plain = !loses_floats || source.nodes.iter().filter(starts_tail).all(holds_selection);
        let (is_tail, listed) = (!tail.has_layers && !ends.is_empty(), format!("'{}'", ends.join("', '")));
        if is_tail && is_plain {
            let first = first.describe();
            return Ok(Some(format!(
                "the model is cut before {first}, which stays as it is with all after it; what is worked on ends in \
                 {listed}, and --loss-on names other values"
            )));
        }
        *graph = source.clone();
        support::check(&source).map(|()| None).map_err(|mut unsupported| {
            unsupported
                .advice
                .extend(is_tail.then(|| format!(", or name a value before them with --loss-on, such as {listed}")));
            unsupported
        })
    }
}

fn holds_selection(node: &Node) -> bool {
    let selects = |node: &Node| node.is_any(&SELECTIONS) || node.domain == "ai.onnx.ml" || node.op_type.contains("NMS");
    let inner = node.subgraphs().flat_map(Graph::with_nested).flat_map(|graph| &graph.nodes);
    selects(node) || inner.into_iter().any(|node| selects(node) && !node.is("TopK"))
}

fn downstream(graph: &Graph, is_start: impl Fn(&Node) -> bool) -> HashSet<String> {
    let mut found = HashSet::new();
    for node in &graph.nodes {
        if is_start(node) || node.reads().iter().any(|name| found.contains(*name)) {
            found.extend(node.outputs.iter().filter(|name| !name.is_empty()).cloned());
        }
    }
    found
}

/// One number for all elements, or one for each with commas between. A size that varies is 1.
fn parse(text: &str, input: &ValueInfo) -> Result<Tensor> {
    let dtype = input.dtype.filter(|dtype| dtype.bits() > 0).context("that input is no tensor of numbers")?;
    let number = |word: &str| {
        let truth = ["false", "true"].iter().position(|known| word.eq_ignore_ascii_case(known));
        let number = truth.map(|truth| truth as f64).or(word.parse().ok());
        let range = if dtype == DType::Bool { Some((0, 1)) } else { dtype.integer_range() };
        let fits = |number: &f64| {
            range.is_none_or(|(low, high)| number.fract() == 0.0 && (low as f64..=high as f64).contains(number))
        };
        number.filter(fits).with_context(|| format!("'{word}' is no {dtype}"))
    };
    let numbers: Vec<f64> = text.split(',').map(str::trim).map(number).collect::<Result<_>>()?;
    let shape: Vec<usize> = input.shape.iter().flatten().map(|extent| extent.size().unwrap_or(1)).collect();
    let count = Tensor::try_zeros(dtype, &shape)?.len();
    ensure!(
        [1, count].contains(&numbers.len()),
        "the input has shape {}, so give 1 or {count} numbers",
        input.show_shape()
    );
    Ok(Tensor::from_reals(dtype, &shape, numbers.into_iter().cycle().take(count)))
}
