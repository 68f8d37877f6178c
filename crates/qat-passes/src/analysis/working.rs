//! The working graph: a view of a finished analysis, and the questions that it answers.

use std::collections::HashSet;

use anyhow::Result;
use qat_graph::{Facts, Graph};

use crate::control::values_in_regions;
use crate::graph_analysis::{GraphAnalysis, OutputSpec, SharedAnswers};
use crate::normalize::{Normalized, Scope, fact_of_end};

/// The graph that the passes work on, with its shapes and the way back to the source's names.
///
/// It borrows from an [`AnalyzedModel`](super::AnalyzedModel).
#[derive(Clone, Copy)]
pub struct WorkingGraph<'a> {
    /// The normalized graph with FakeQuant in place of Q and DQ. It still has composite operators.
    pub graph: &'a Graph,
    /// The type and shape of each of its values.
    pub facts: &'a Facts,
    /// What normalizing found: the branches that are taken, notices and the source's names.
    pub normalized: &'a Normalized,
    /// The part of the model that the graph covers.
    pub scope: &'a Scope,
    pub(super) answers: &'a SharedAnswers,
}

/// The parts of a model that are better left in float, such as its own loss or a fixed front end.
#[derive(Clone, Debug, Default)]
pub struct FloatParts {
    /// Their nodes, each by the name that its first output has in the source.
    pub nodes: HashSet<String>,
    /// One line for each part, which says where it begins.
    pub notices: Vec<String>,
}

impl<'a> WorkingGraph<'a> {
    /// Returns the means to ask what the graph's parts are for.
    pub fn graph_analysis(&self) -> GraphAnalysis<'a> {
        GraphAnalysis::sharing(self.graph, self.facts, self.answers.clone())
    }

    /// Returns what the source calls a value of this graph.
    pub fn source_name(&self, name: &'a str) -> &'a str {
        self.normalized
            .source_names
            .get(name)
            .map_or(name, String::as_str)
    }

    /// Returns the values that tell how well the model does, each with the way to compare it.
    ///
    /// Fails if the scope ends in a value that the model lacks.
    pub fn results(&self) -> Result<Vec<(String, OutputSpec)>> {
        for name in &self.scope.ends {
            fact_of_end(self.graph, self.facts, name)?;
        }
        Ok(self.graph_analysis().results(&self.ends()))
    }

    /// Returns the values that the scope ends in, which are the outputs unless it names others.
    fn ends(&self) -> Vec<&'a str> {
        if self.scope.ends.is_empty() {
            return self.graph.output_names();
        }
        self.scope.ends.iter().map(String::as_str).collect()
    }

    /// Returns the values that a model must share with this one, if their results are to be compared:
    /// its choices, and the random numbers that it draws outside branches and loops.
    pub(crate) fn shared_values(&self) -> Vec<&'a str> {
        let analysis = self.graph_analysis();
        let mut ends = self.ends();
        ends.retain(|name| self.facts.get(name).is_some());
        let mut shared = analysis.choices(&analysis.floats_of(&ends)).values;
        let inner: HashSet<&str> = values_in_regions(self.graph).collect();
        // Bernoulli and Multinomial draw by a model's own chances, and must differ with those.
        let draws = (self.graph.nodes.iter()).filter(|node| node.op_type.starts_with("Random"));
        let noise = draws.filter_map(|node| node.output(0));
        shared.extend(noise.filter(|name| !inner.contains(name)));
        shared
    }

    /// Finds the parts of the model that should stay float when it is quantized.
    pub fn float_parts(&self) -> FloatParts {
        let analysis = self.graph_analysis();
        let regions = analysis.regions();
        let mut parts = FloatParts::default();
        for (part, values) in [
            (
                "the model's own loss stays",
                &analysis.own_loss(&self.scope.ends),
            ),
            ("the signal's fixed front end stays", &regions.front_end),
            (
                "the convolutions that read a raw waveform stay",
                &analysis.waveform_encoder(),
            ),
            (
                "a vocoder's last stage, whose rounding would be heard, stays",
                &analysis.audible_values(),
            ),
            (
                "the decoding after the last layers stays",
                &regions.decoding,
            ),
            (
                "layers whose weights were computed, not learned, stay",
                &regions.fixed_layers,
            ),
            (
                "the cache of keys and values stays",
                &analysis.cache_values(),
            ),
        ] {
            let is_new = |name: &'a str| {
                values.contains(name) && !parts.nodes.contains(self.source_name(name))
            };
            if let Some(first) = self
                .graph
                .nodes
                .iter()
                .find(|node| node.output(0).is_some_and(is_new))
            {
                parts
                    .notices
                    .push(format!("{part} float, from {} on", first.describe()));
            }
            parts
                .nodes
                .extend(values.iter().map(|name| self.source_name(name).to_owned()));
        }
        parts
    }
}
