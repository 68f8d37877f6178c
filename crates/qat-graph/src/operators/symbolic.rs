//! Shape inference with a symbol for each size that varies.
//!
//! The operators' own shape rules carry the symbols along. Where a rule cannot tell a size that
//! follows from the inputs' shapes, it gets a new symbol. So only the sizes that depend on the
//! inputs' values stay unknown.

use std::collections::HashSet;

use anyhow::{Context, Result};
use qat_expr::{DType, Dim, Term};

use super::facts::Facts;
use super::sizing::{is_sized_by_running, reads_only_shape, sizing_inputs};
use super::{Operator, region};
use crate::fact::Fact;
use crate::graph::{BatchAxis, Builder, Extent, Graph, Node, ValueInfo};

impl Facts {
    /// Infers the facts of a sorted graph with symbolic sizes. A decoder's cache counts as empty.
    pub fn symbolic(graph: &Graph) -> Result<Self> {
        let mut facts = Self::of_sources(graph)?;
        let batch = BatchAxis::of(&graph.inputs);
        for info in &graph.inputs {
            let fact = facts[&info.name].with_shape(input_shape(info, batch.as_ref()));
            facts.insert(&info.name, fact);
        }

        let mut inference = Inference {
            facts,
            from_data: graph.inputs.iter().map(|info| info.name.clone()).collect(),
            builder: Builder::beside(graph),
        };
        for node in &graph.nodes {
            inference.add(node).with_context(|| node.describe())?;
        }
        Ok(inference.facts)
    }
}

/// What is known of a graph so far.
struct Inference {
    facts: Facts,
    /// The values whose elements do not follow from the inputs' shapes.
    from_data: HashSet<String>,
    /// It writes the expansions of composite operators.
    builder: Builder,
}

impl Inference {
    fn add(&mut self, node: &Node) -> Result<()> {
        let operator = super::check(node)?;
        if operator.is_composite() {
            return self.add_expansion(operator, node);
        }
        let reads = node.reads();
        let has_unknown_size = |name: &&str| {
            let fact = self.facts.get(name);
            fact.is_some_and(|fact| fact.shape.contains(&Dim::Unknown))
        };
        let is_from_data = |name: &str| self.from_data.contains(name);
        let is_sized_by_values = is_sized_by_running(node)
            || node.is_any(&[region::CARRY, region::LOOP_START])
            || reads.iter().any(has_unknown_size)
            || sizing_inputs(node).any(is_from_data);
        let reads_data = !reads_only_shape(node) && reads.into_iter().any(is_from_data);

        let outputs = node.outputs.iter().zip(self.facts.outputs_of(node)?);
        for (name, mut fact) in outputs.filter(|(name, _)| !name.is_empty()) {
            if !is_sized_by_values {
                name_sizes(name, &mut fact);
            }
            if !is_sized_by_values && !reads_data {
                name_elements(name, &mut fact);
            } else if fact.value.is_none() && !is_all_named(&fact) {
                self.from_data.insert(name.clone());
            }
            self.facts.insert(name, fact);
        }
        Ok(())
    }

    /// Adds a composite by its parts, as only those tell which sizes depend on values.
    fn add_expansion(&mut self, operator: &Operator, node: &Node) -> Result<()> {
        let results = operator.expanded(&self.facts.ctx(node), &self.builder)?;
        for part in self.builder.take_nodes() {
            self.add(&part)?;
        }
        for (name, result) in node.outputs.iter().zip(results.iter().flatten()) {
            if !name.is_empty() {
                self.add(&Node::new("Identity", &[result], &[name]))?;
            }
        }
        Ok(())
    }
}

/// Returns an input's shape. Axes of one name share a symbol, and so do the batch axes of all inputs.
fn input_shape(info: &ValueInfo, batch: Option<&BatchAxis>) -> Vec<Dim> {
    let batch_axis = batch.and_then(|batch| batch.position_in(info));
    let empty_cache = info.empty_cache_shape(1).unwrap_or_default();
    let dim = |(axis, extent): (usize, &Extent)| match extent {
        Extent::Fixed(size) => Dim::Known(*size),
        _ if empty_cache.get(axis) == Some(&0) => Dim::Known(0),
        _ if batch_axis == Some(axis) => Dim::Symbolic(Term::symbol(())),
        Extent::Named(name) => Dim::Symbolic(Term::symbol(name)),
        Extent::Unknown => Dim::Symbolic(Term::symbol((&info.name, axis))),
    };
    info.shape.iter().flatten().enumerate().map(dim).collect()
}

/// Gives each unknown size of a value a symbol of its own.
fn name_sizes(name: &str, fact: &mut Fact) {
    for (axis, dim) in fact.shape.iter_mut().enumerate() {
        *dim = dim.or(Dim::Symbolic(Term::symbol((name, axis))));
    }
}

/// Gives each unknown element of a value that may serve as a shape a symbol of its own.
fn name_elements(name: &str, fact: &mut Fact) {
    if fact.dtype == DType::Int64
        && fact.value.is_none()
        && let Ok(mut terms) = fact.terms()
    {
        for (at, term) in terms.iter_mut().enumerate() {
            term.get_or_insert_with(|| Term::symbol((name, "element", at)));
        }
        fact.partial = Some(terms);
    }
}

/// Whether each element of a value has a term, as the sizes have that are picked from the shape of a
/// value beside one that depends on data.
fn is_all_named(fact: &Fact) -> bool {
    fact.partial
        .as_ref()
        .is_some_and(|terms| !terms.contains(&None))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensor::Tensor;

    /// Returns the symbolic shapes of an input of `[batch, 2, length]`, and of what is built from it.
    fn shapes(build: impl Fn(&Builder) -> String) -> [Vec<Dim>; 2] {
        let builder = Builder::default();
        let output = build(&builder);
        let named = |name: &str| Extent::Named(name.into());
        let shape = [named("batch"), Extent::Fixed(2), named("length")];
        let graph = Graph {
            nodes: builder.take_nodes(),
            inputs: vec![ValueInfo::new("x", DType::Float32, shape)],
            ..Graph::default()
        };
        let facts = Facts::symbolic(&graph).unwrap();
        ["x", &output].map(|name| facts[name].shape.clone())
    }

    #[test]
    fn a_free_size_of_a_reshape_follows_from_the_others() {
        let [x, y] = shapes(|b| {
            let rows = b.mul(&b.dim("x", 0), &b.dim("x", 2));
            b.reshape_to("x", &[&rows, &b.ints(&[-1])])
        });
        assert_eq!(y, [x[0] * x[2], Dim::Known(2)]);
    }

    #[test]
    fn sizes_survive_other_types() {
        let [x, y] = shapes(|b| {
            let sizes = b.cast(&b.cast(&b.shape("x"), DType::Int32), DType::Float32);
            let factors = b.constant(Tensor::from_f32(&[3], vec![1.0, 1.5, 2.0]));
            let scaled = b.op("Floor", &[&b.mul(&sizes, &factors)]);
            b.filled(&b.cast(&scaled, DType::Int64), Tensor::vector(&[0]))
        });
        assert_eq!(y, [x[0], Dim::Known(3), x[2] * Dim::Known(2)]);
    }

    #[test]
    fn a_window_of_any_length_keeps_the_size_that_is_padded_for_it() {
        let [x, y] = shapes(|b| {
            let padded = b.op("Pad", &["x", &b.ints(&[0, 0, 15999, 0, 0, 0])]);
            let weight = b.constant(Tensor::zeros(DType::Float32, &[3, 2, 16000]));
            b.op("Conv", &[&padded, &weight])
        });
        assert_eq!(y, [x[0], Dim::Known(3), x[2]]);
    }

    #[test]
    fn a_slice_has_a_known_size_only_where_any_input_gives_that() {
        let length = |start, end| {
            let bounds = |b: &Builder| [start, end, 2].map(|bound| b.ints(&[bound]));
            let [x, y] = shapes(|b| {
                let [start, end, axis] = bounds(b);
                b.op("Slice", &["x", &start, &end, &axis])
            });
            (x[2], y[2])
        };
        let (whole, rest) = length(1, i64::MAX);
        assert_eq!(rest + Dim::Known(1), whole);
        assert_eq!(length(-1, i64::MAX).1, Dim::Known(1));
        assert!(matches!(length(0, 8).1, Dim::Symbolic(_)));
    }

    #[test]
    fn only_a_size_that_depends_on_values_stays_unknown() {
        let [_, y] = shapes(|b| b.op("Neg", &[&b.op("NonZero", &["x"])]));
        assert_eq!(y, [Dim::Known(3), Dim::Unknown]);
        let [_, y] = shapes(|b| {
            let is_kept = b.reshape(&b.cast("x", DType::Bool), &b.ints(&[-1]));
            b.op("Compress", &["x", &is_kept])
        });
        assert_eq!(y, [Dim::Unknown]);
        let [_, y] = shapes(|b| {
            let side = b.op("Sqrt", &[&b.cast(&b.dim("x", 2), DType::Float32)]);
            b.filled(&b.cast(&side, DType::Int64), Tensor::vector(&[0]))
        });
        assert!(matches!(y[..], [Dim::Symbolic(_)]));
    }
}
