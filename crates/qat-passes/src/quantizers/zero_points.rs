//! Gives each QuantizeLinear and DequantizeLinear a zero-point initializer of its own, shaped like its scale, and
//! points it straight at its scale's initializer.

use std::collections::HashSet;

use anyhow::{Context, Result, bail};
use qat_graph::operators::quantize::linear_spec;
use qat_graph::{Facts, Graph, Links, Names, Node, Tensor};

use super::LINEAR;

pub struct WithZeroPoints {
    pub graph: Graph,
    /// The zero points that the model had left out.
    pub created: HashSet<String>,
    /// The scales that must not change: the model computes them from other constants, or has another use for them.
    pub fixed_scales: HashSet<String>,
    /// One line for each scale or zero point that is known only at run time, which training cannot use.
    pub without_value: Vec<String>,
}

pub fn resolve_zero_points(source: &Graph) -> Result<WithZeroPoints> {
    let resolved = resolve(source, Facts::of(source)?)?;
    // Large constant expressions are costly, and are computed only if a scale or zero point may be one.
    if resolved.without_value.is_empty() { Ok(resolved) } else { resolve(source, Facts::with_all_constants(source)?) }
}

/// The scale of every quantizer.
pub fn scale_names(graph: &Graph) -> impl Iterator<Item = &str> {
    graph.nodes.iter().filter(|node| node.is_any(&LINEAR)).filter_map(|node| node.input(1))
}

fn resolve(source: &Graph, facts: Facts) -> Result<WithZeroPoints> {
    let links = Links::new(source);
    let result = WithZeroPoints {
        graph: source.clone(),
        created: HashSet::new(),
        fixed_scales: HashSet::new(),
        without_value: Vec::new(),
    };
    let mut resolver = Resolver { facts, links, names: Names::of(source), claimed: HashSet::new(), result };
    for (index, node) in source.nodes.iter().enumerate().filter(|(_, node)| node.is_any(&LINEAR)) {
        let scale = resolver.scale(node).with_context(|| node.describe())?;
        let zero_point = resolver.zero_point(node).with_context(|| node.describe())?;
        resolver.result.graph.nodes[index].inputs = vec![node.inputs[0].clone(), scale, zero_point];
    }
    resolver.result.graph.prune();
    Ok(resolver.result)
}

struct Resolver<'a> {
    facts: Facts,
    links: Links<'a>,
    names: Names,
    /// The zero points whose names a quantizer has taken for its own.
    claimed: HashSet<&'a str>,
    result: WithZeroPoints,
}

impl<'a> Resolver<'a> {
    fn scale(&mut self, node: &'a Node) -> Result<String> {
        let is_copy = |copy: &Node| copy.is_any(&["Identity", "Cast"]) && self.facts[&copy.inputs[0]].dtype.is_float();
        let (root, _) = self.links.trace_back(&node.inputs[1], is_copy);
        let Some(value) = self.facts.value(root).cloned() else { return Ok(self.unknown(node, 1)) };
        if let Some(bad) = value.to_f32().iter().find(|scale| !(**scale > 0.0 && scale.is_finite())) {
            // A calibrator that meets an attention mask of -inf writes an infinite scale.
            let how = if bad.is_infinite() { ", and exclude any node that reads an infinite mask" } else { "" };
            bail!(
                "its scale '{root}' holds {bad}, but a scale must be positive and finite; quantize the model again{how}"
            );
        }
        if self.links.graph.constant(root).is_some() {
            let readers = self.links.readers_past(root, is_copy);
            if !readers.iter().all(|(reader, index)| reader.is_any(&LINEAR) && *index == 1 || reader.is("Shape")) {
                self.result.fixed_scales.insert(root.into());
            }
            return Ok(root.into());
        }
        let name = self.add(root, value);
        self.result.fixed_scales.insert(name.clone());
        Ok(name)
    }

    fn zero_point(&mut self, node: &'a Node) -> Result<String> {
        let site = self.facts.site(node);
        let (dtype, shape) = (linear_spec(&site)?.dtype, site.input(1).sizes());
        let Some(given) = node.input(2) else {
            // The scale's shape may depend on the data, and one zero point serves a DQ of any length.
            let broadcasts = node.is("DequantizeLinear") && node.int("block_size").unwrap_or(0) == 0;
            let shape = shape.or_else(|error| if broadcasts { Ok(Vec::new()) } else { Err(error) });
            let name = self.add(&format!("{}_zero_point", node.inputs[0]), Tensor::zeros(dtype, &shape?));
            self.result.created.insert(name.clone());
            return Ok(name);
        };
        let Some(value) = self.facts.value(given) else { return Ok(self.unknown(node, 2)) };
        let shape = shape?;
        let is_reusable = self.links.graph.constant(given).is_some_and(|stored| stored.shape() == shape)
            && self.links.readers(given).iter().all(|(reader, index)| reader.is_any(&LINEAR) && *index == 2);
        if is_reusable && self.claimed.insert(given) {
            return Ok(given.into());
        }
        let value = value.take(&shape, (0..shape.iter().product()).map(|at| at % value.len()));
        Ok(self.add(given, value))
    }

    fn add(&mut self, stem: &str, value: Tensor) -> String {
        let name = self.names.fresh(stem);
        self.result.graph.set_constant(&name, value);
        name
    }

    fn unknown(&mut self, node: &Node, input: usize) -> String {
        let (name, what) = (&node.inputs[input], if input == 1 { "scale" } else { "zero point" });
        self.result.without_value.push(format!("the {what} '{name}' of {} has no value in the model", node.describe()));
        name.clone()
    }
}

#[cfg(test)]
mod tests {
    use qat_graph::{DType, ValueInfo};

    use super::*;
    use crate::testing::{graph, integers, node, producer, quantized_layer};

    fn zero_point<'a>(resolved: &'a WithZeroPoints, output: &str) -> &'a Tensor {
        resolved.graph.constant(&producer(&resolved.graph, output).inputs[2]).unwrap()
    }

    #[test]
    fn an_omitted_zero_point_has_the_type_that_onnx_gives_it() {
        let resolved = resolve_zero_points(&quantized_layer()).unwrap();
        assert_eq!(zero_point(&resolved, "wd"), &Tensor::zeros(DType::Int8, &[2]));
        assert_eq!(zero_point(&resolved, "bd"), &Tensor::zeros(DType::Int32, &[2]));
        assert_eq!(resolved.created, HashSet::from(["w_zero_point".into(), "b_zero_point".into()]));

        for (quantize, dtype) in [
            (node("q = QuantizeLinear x s"), DType::UInt8),
            (node("q = QuantizeLinear x s").with("output_dtype", DType::Int16.to_onnx()), DType::Int16),
        ] {
            let source = graph(&[2], &[("s", Tensor::scalar(0.1))], [quantize, node("y = DequantizeLinear q s")]);
            assert_eq!(zero_point(&resolve_zero_points(&source).unwrap(), "q"), &Tensor::zeros(dtype, &[]));
        }
    }

    #[test]
    fn shared_and_indirect_zero_points_are_resolved_to_one_initializer_each() {
        let constants = [("s", Tensor::scalar(0.1)), ("wide", Tensor::from_i64(&[], vec![-3]))];
        let nodes = [
            node("cast = Cast wide").with("to", DType::Int8.to_onnx()),
            node("z = Identity cast"),
            node("q = QuantizeLinear x s z"),
            node("y = DequantizeLinear q s z"),
        ];
        let resolved = resolve_zero_points(&graph(&[2], &constants, nodes)).unwrap();
        assert_eq!(resolved.graph.nodes.len(), 2);
        assert_ne!(resolved.graph.nodes[0].inputs[2], resolved.graph.nodes[1].inputs[2]);
        assert_eq!([zero_point(&resolved, "q"), zero_point(&resolved, "y")], [&integers(DType::Int8, &[], &[-3]); 2]);
        assert!(resolved.created.is_empty());
    }

    #[test]
    fn a_zero_point_with_no_value_is_named() {
        let mut source = quantized_layer();
        source.initializers.shift_remove("x_zero");
        source.inputs.push(ValueInfo::fixed("x_zero", DType::UInt8, &[]));
        assert!(resolve_zero_points(&source).unwrap().without_value[0].starts_with("the zero point 'x_zero' of"));
    }

    #[test]
    fn scales_must_be_positive_and_finite() {
        for bad in [0.0, -0.5, f32::NAN, f32::INFINITY] {
            let mut source = quantized_layer();
            source.set_constant("w_scale", Tensor::from_f32(&[2], vec![0.1, bad]));
            let message = format!("{:#}", resolve_zero_points(&source).err().unwrap());
            assert!(message.contains(&format!("its scale 'w_scale' holds {bad}")), "{message}");
        }
    }
}
