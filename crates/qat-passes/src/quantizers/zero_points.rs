//! Gives each QuantizeLinear and DequantizeLinear a zero-point initializer of its own, shaped like
//! its scale, and points it straight at its scale's initializer.

use std::collections::HashSet;

use anyhow::{Context, Result, bail};
use qat_graph::operators::quantize::linear_spec;
use qat_graph::{Facts, Graph, Names, Node, Tensor, UseDef};

use super::operators::{is_dequantize, is_linear};

/// A graph in which every Q and DQ has three inputs, and what was learned in making it.
pub struct WithZeroPoints {
    /// The graph, whose scales and zero points are initializers wherever their values are known.
    pub graph: Graph,
    /// The zero points that the model had left out.
    pub created: HashSet<String>,
    /// The scales that must not change: the model computes them from other constants, or has
    /// another use for them.
    pub fixed_scales: HashSet<String>,
    /// One line for each scale or zero point that is known only at run time, which training cannot
    /// use.
    pub without_value: Vec<String>,
}

/// Resolves the scale and the zero point of every Q and DQ. Fails on a scale that is not positive
/// and finite.
pub fn resolve_zero_points(source: &Graph) -> Result<WithZeroPoints> {
    let resolved = resolve(source, Facts::of(source)?)?;
    if resolved.without_value.is_empty() {
        return Ok(resolved);
    }
    // Large constant expressions are costly, and are computed only if a scale or zero point may be
    // one.
    resolve(source, Facts::with_all_constants(source)?)
}

/// Lists the name of the scale of every Q and DQ.
pub fn scale_names(graph: &Graph) -> impl Iterator<Item = &str> {
    graph
        .nodes
        .iter()
        .filter(|node| is_linear(node))
        .filter_map(|node| node.input(1))
}

fn resolve(source: &Graph, facts: Facts) -> Result<WithZeroPoints> {
    let result = WithZeroPoints {
        graph: source.clone(),
        created: HashSet::new(),
        fixed_scales: HashSet::new(),
        without_value: Vec::new(),
    };
    let mut resolver = Resolver {
        facts,
        use_def: UseDef::new(source),
        names: Names::of(source),
        claimed: HashSet::new(),
        result,
    };
    for (index, node) in source
        .nodes
        .iter()
        .enumerate()
        .filter(|(_, node)| is_linear(node))
    {
        let scale = resolver.scale(node).with_context(|| node.describe())?;
        let zero_point = resolver.zero_point(node).with_context(|| node.describe())?;
        resolver.result.graph.nodes[index].inputs = vec![node.inputs[0].clone(), scale, zero_point];
    }
    resolver.result.graph.prune();
    Ok(resolver.result)
}

/// Finds or adds the initializers of each Q and DQ.
struct Resolver<'a> {
    facts: Facts,
    use_def: UseDef<'a>,
    names: Names,
    /// The zero points whose names a quantizer has taken for its own.
    claimed: HashSet<&'a str>,
    result: WithZeroPoints,
}

impl<'a> Resolver<'a> {
    /// Returns the name of the initializer that holds a node's scale, adding one if it is computed.
    fn scale(&mut self, node: &'a Node) -> Result<String> {
        let is_copy = |copy: &Node| {
            copy.is_any(&["Identity", "Cast"]) && self.facts[&copy.inputs[0]].dtype.is_float()
        };
        let (root, _) = self.use_def.trace_back(&node.inputs[1], is_copy);
        let Some(value) = self.facts.value(root).cloned() else {
            self.note_unknown(node, "scale", &node.inputs[1]);
            return Ok(node.inputs[1].clone());
        };
        check_scale(root, &value)?;
        if self.use_def.graph.constant(root).is_none() {
            let name = self.add_constant(root, value);
            self.result.fixed_scales.insert(name.clone());
            return Ok(name);
        }
        let is_use_as_scale = |&(reader, index): &(&Node, usize)| {
            is_linear(reader) && index == 1 || reader.is("Shape")
        };
        if !self
            .use_def
            .readers_past(root, is_copy)
            .iter()
            .all(is_use_as_scale)
        {
            self.result.fixed_scales.insert(root.into());
        }
        Ok(root.into())
    }

    /// Returns the name of an initializer that holds a node's zero point, and no other node's.
    fn zero_point(&mut self, node: &'a Node) -> Result<String> {
        let ctx = self.facts.ctx(node);
        let dtype = linear_spec(&ctx)?.dtype;
        let scale_shape = ctx.input(1).sizes();
        let Some(given) = node.input(2) else {
            // The scale's shape may depend on the data, and one zero point serves a DQ of any
            // length.
            let broadcasts = is_dequantize(node) && node.int("block_size").unwrap_or(0) == 0;
            let shape = if broadcasts {
                scale_shape.unwrap_or_default()
            } else {
                scale_shape?
            };
            let name = self.add_constant(
                &format!("{}_zero_point", node.inputs[0]),
                Tensor::zeros(dtype, &shape),
            );
            self.result.created.insert(name.clone());
            return Ok(name);
        };
        let Some(value) = self.facts.value(given) else {
            self.note_unknown(node, "zero point", given);
            return Ok(given.into());
        };
        let shape = scale_shape?;
        let is_reusable = self
            .use_def
            .graph
            .constant(given)
            .is_some_and(|stored| stored.shape() == shape)
            && self
                .use_def
                .readers(given)
                .iter()
                .all(|(reader, index)| is_linear(reader) && *index == 2);
        if is_reusable && self.claimed.insert(given) {
            return Ok(given.into());
        }
        let repeated = value.take(
            &shape,
            (0..shape.iter().product()).map(|at| at % value.len()),
        );
        Ok(self.add_constant(given, repeated))
    }

    /// Adds an initializer under a new name that starts with `stem`, and returns that name.
    fn add_constant(&mut self, stem: &str, value: Tensor) -> String {
        let name = self.names.fresh(stem);
        self.result.graph.set_constant(&name, value);
        name
    }

    /// Records that a node's scale or zero point is known only at run time.
    fn note_unknown(&mut self, node: &Node, role: &str, name: &str) {
        self.result.without_value.push(format!(
            "the {role} '{name}' of {} has no value in the model",
            node.describe()
        ));
    }
}

fn check_scale(name: &str, scale: &Tensor) -> Result<()> {
    if let Some(bad) = scale
        .to_f32()
        .iter()
        .find(|value| !(**value > 0.0 && value.is_finite()))
    {
        // A calibrator that meets an attention mask of -inf writes an infinite scale.
        let advice = if bad.is_infinite() {
            ", and exclude any node that reads an infinite mask"
        } else {
            ""
        };
        bail!(
            "its scale '{name}' holds {bad}, but a scale must be positive and finite; \
             quantize the model again{advice}"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use qat_graph::{DType, ValueInfo};

    use super::*;
    use crate::testing::{graph, integers, node, producer, quantized_layer};

    fn zero_point<'a>(resolved: &'a WithZeroPoints, output: &str) -> &'a Tensor {
        resolved
            .graph
            .constant(&producer(&resolved.graph, output).inputs[2])
            .unwrap()
    }

    #[test]
    fn an_omitted_zero_point_has_the_type_that_onnx_gives_it() {
        let resolved = resolve_zero_points(&quantized_layer()).unwrap();
        assert_eq!(
            zero_point(&resolved, "wd"),
            &Tensor::zeros(DType::Int8, &[2])
        );
        assert_eq!(
            zero_point(&resolved, "bd"),
            &Tensor::zeros(DType::Int32, &[2])
        );
        assert_eq!(
            resolved.created,
            HashSet::from(["w_zero_point".into(), "b_zero_point".into()])
        );

        for (quantize, dtype) in [
            (node("q = QuantizeLinear x s"), DType::UInt8),
            (
                node("q = QuantizeLinear x s").with("output_dtype", DType::Int16.to_onnx()),
                DType::Int16,
            ),
        ] {
            let source = graph(
                &[2],
                &[("s", Tensor::scalar(0.1))],
                [quantize, node("y = DequantizeLinear q s")],
            );
            assert_eq!(
                zero_point(&resolve_zero_points(&source).unwrap(), "q"),
                &Tensor::zeros(dtype, &[])
            );
        }
    }

    #[test]
    fn shared_and_indirect_zero_points_are_resolved_to_one_initializer_each() {
        let constants = [
            ("s", Tensor::scalar(0.1)),
            ("wide", Tensor::from_i64(&[], vec![-3])),
        ];
        let nodes = [
            node("cast = Cast wide").with("to", DType::Int8.to_onnx()),
            node("z = Identity cast"),
            node("q = QuantizeLinear x s z"),
            node("y = DequantizeLinear q s z"),
        ];
        let resolved = resolve_zero_points(&graph(&[2], &constants, nodes)).unwrap();
        assert_eq!(resolved.graph.nodes.len(), 2);
        assert_ne!(
            resolved.graph.nodes[0].inputs[2],
            resolved.graph.nodes[1].inputs[2]
        );
        assert_eq!(
            [zero_point(&resolved, "q"), zero_point(&resolved, "y")],
            [&integers(DType::Int8, &[], &[-3]); 2]
        );
        assert!(resolved.created.is_empty());
    }

    #[test]
    fn a_zero_point_with_no_value_is_named() {
        let mut source = quantized_layer();
        source.initializers.shift_remove("x_zero");
        source
            .inputs
            .push(ValueInfo::fixed("x_zero", DType::UInt8, &[]));
        assert!(
            resolve_zero_points(&source).unwrap().without_value[0]
                .starts_with("the zero point 'x_zero' of")
        );
    }

    #[test]
    fn scales_must_be_positive_and_finite() {
        for bad in [0.0, -0.5, f32::NAN, f32::INFINITY] {
            let mut source = quantized_layer();
            source.set_constant("w_scale", Tensor::from_f32(&[2], vec![0.1, bad]));
            let message = format!("{:#}", resolve_zero_points(&source).err().unwrap());
            assert!(
                message.contains(&format!("its scale 'w_scale' holds {bad}")),
                "{message}"
            );
        }
    }
}
