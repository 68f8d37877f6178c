//! Puts the planned quantizers into the graph. Weights become integers behind a DequantizeLinear.

mod branches;

use std::collections::HashMap;

use anyhow::{Context, Result, bail};
use qat_graph::{DType, Graph, Names, Node, QuantSpec, QuantSpecExt, Tensor};

use crate::Target;
use crate::adapt::barrier;
use crate::layers::MAX_BIAS_LEVEL;
use crate::options::Rules;
use crate::placement::{Plan, Range};
use crate::range::{Fit, Grid, parameter_tensors, storable};
use crate::source::Source;
use crate::view::View;
use crate::weight_fits::WeightFits;

pub struct Numbers<'a> {
    pub activations: &'a HashMap<&'a str, Fit>,
    pub weights: &'a WeightFits,
}

/// `source` is of the view.
pub fn write(
    original: &Graph,
    view: &View,
    source: &Source,
    plan: &Plan,
    rules: &Rules,
    numbers: Numbers,
) -> Result<Graph> {
    let graph = Graph { nodes: Vec::new(), ..original.clone() };
    let (dequantized, parameters, weights) = Default::default();
    let names = Names::of(original);
    let mut writer = Writer { view, source, plan, rules, numbers, graph, names, dequantized, parameters, weights };
    for info in &original.inputs {
        writer.quantize_activation(&info.name, &info.name)?;
    }
    writer.add_all(original)?;
    let mut graph = writer.graph;
    if rules.target == Target::Ort {
        branches::move_weights_into_branches(&mut graph);
    }
    graph.prune();
    graph.drop_stale_declarations(original);
    Ok(graph)
}

struct Writer<'a> {
    view: &'a View,
    source: &'a Source<'a>,
    plan: &'a Plan<'a>,
    rules: &'a Rules<'a>,
    numbers: Numbers<'a>,
    graph: Graph,
    names: Names,
    /// For each quantized activation, the output of its DequantizeLinear.
    dequantized: HashMap<&'a str, String>,
    /// The scale and zero point of each activation that has its own.
    parameters: HashMap<&'a str, [String; 2]>,
    /// Those written so far, which layers share where they can.
    weights: Vec<Weight<'a>>,
}

#[derive(Clone)]
struct Weight<'a> {
    name: &'a str,
    spec: QuantSpec,
    /// Whether the constants are stored transposed.
    is_turned: bool,
    scales: Vec<f32>,
    /// The integers, the scale and the zero point.
    constants: [String; 3],
}

impl<'a> Writer<'a> {
    fn add_all(&mut self, graph: &'a Graph) -> Result<()> {
        let plan = self.plan;
        let mut kept =
            graph.nodes.iter().filter(|node| !node.input(0).is_some_and(|name| plan.absorbed.contains_key(name)));
        kept.try_for_each(|node| self.add(node).with_context(|| node.describe()))
    }

    fn add(&mut self, old: &'a Node) -> Result<()> {
        let (mut node, id, plan) = (old.clone(), old.output(0).unwrap_or_default(), self.plan);
        if plan.tables.contains(id) {
            let table = self.weight(&old.inputs[0], &plan.table_grid(&old.inputs[0], self.source)?, &[], false)?;
            let ([levels, scale, zero_point], rows) = (table.constants, self.names.fresh(&format!("{id}_quantized")));
            (node.inputs[0], node.outputs[0]) = (levels, rows.clone());
            self.graph.nodes.push(node);
            self.linear("DequantizeLinear", id, &[rows, scale, zero_point], id, &table.spec);
            return self.quantize_activation(id, id);
        }
        if let Some(taken) = self.view.branches.get(id) {
            self.write_branches(old, taken, &mut node)?;
        }
        for (index, name) in old.inputs.iter().enumerate() {
            if plan.reads_quantized(old, index) {
                node.inputs[index].clone_from(&self.dequantized[name.as_str()]);
            } else if let Some(grid) = plan.weights.get(&(id, index)) {
                self.quantize_weight(old, index, grid, &mut node)?;
            }
        }
        if self.would_hide_blocks(old) && node.inputs[0] == old.inputs[0] {
            node.inputs[0] = self.behind_barrier(&old.inputs[0]);
        }
        let own_name = |name: &'a String| plan.absorbed.get(name.as_str()).copied().unwrap_or(name);
        let outputs: Vec<&str> = old.outputs.iter().map(own_name).collect();
        node.outputs = outputs.iter().map(|name| self.name_before_quantizer(name)).collect();
        self.graph.nodes.push(node.clone());
        outputs.into_iter().zip(&node.outputs).try_for_each(|(name, float)| self.quantize_activation(name, float))
    }

    /// Outputs and subgraphs cannot be rewired, so there the quantized value takes over the name.
    fn name_before_quantizer(&mut self, name: &str) -> String {
        let is_pinned =
            self.source.read_counts.get(name).is_some_and(|&count| count > self.source.links.readers(name).len());
        match is_pinned && self.plan.activations.get(name).is_some_and(|activation| activation.replaces_float) {
            true => self.names.fresh(&format!("{name}_float")),
            false => name.into(),
        }
    }

    fn fit(&self, name: &'a str) -> Fit {
        let owner = self.plan.owner(name);
        match (self.numbers.activations[owner], self.plan.activations[owner].range) {
            (fit, Range::Fixed(_)) => fit,
            (fit, _) => Fit { scale: storable(fit.scale, self.float_type(name)), ..fit },
        }
    }

    fn float_type(&self, name: &str) -> DType {
        self.source.float_type(name).unwrap_or(DType::Float32)
    }

    fn quantize_activation(&mut self, name: &'a str, float: &str) -> Result<()> {
        let Some(activation) = self.plan.activations.get(name) else { return Ok(()) };
        let (spec, owner) = (QuantSpec::per_tensor(activation.dtype)?, self.plan.owner(name));
        if !self.parameters.contains_key(owner) {
            let tensors = parameter_tensors(&[self.fit(name)], &[], self.float_type(name), spec.dtype);
            let stored = self.store_parameters(owner, tensors);
            self.parameters.insert(owner, stored);
        }
        let ([scale, zero_point], levels) =
            (self.parameters[owner].clone(), self.names.fresh(&format!("{name}_quantized")));
        let output = if float == name { self.names.fresh(&format!("{name}_dequantized")) } else { name.into() };
        self.linear("QuantizeLinear", name, &[float.into(), scale.clone(), zero_point.clone()], &levels, &spec);
        self.linear("DequantizeLinear", name, &[levels, scale, zero_point], &output, &spec);
        self.dequantized.insert(name, output);
        Ok(())
    }

    /// onnxruntime makes no MatMulNBits of a layer that a Relu or Clip follows.
    fn would_hide_blocks(&self, node: &Node) -> bool {
        let links = &self.source.links;
        let has_blocks = |name: &String| self.has_blocks(name);
        let adds_to_blocks =
            |name| links.producer(name).is_some_and(|add| add.is("Add") && add.inputs.iter().any(has_blocks));
        self.rules.target == Target::Ort
            && node.is_any(&["Relu", "Clip"])
            && (has_blocks(&node.inputs[0]) || adds_to_blocks(&node.inputs[0]))
    }

    fn has_blocks(&self, layer: &str) -> bool {
        self.plan.weights.get(&(layer, 1)).is_some_and(|grid| grid.spec.block_size > 0)
    }

    /// Adds a barrier after a value, and returns its output.
    fn behind_barrier(&mut self, name: &str) -> String {
        let node = barrier(name, &mut self.names);
        let copy = node.outputs[0].clone();
        self.graph.nodes.push(node);
        copy
    }

    /// With the layer's bias, of which each layer has its own copy, as its scale depends on the layer's input.
    fn quantize_weight(&mut self, old: &'a Node, index: usize, grid: &Grid, node: &mut Node) -> Result<()> {
        let has_bias = self.plan.biases.contains(old.outputs[0].as_str())
            && self.plan.activations.contains_key(old.inputs[0].as_str());
        let bias =
            if has_bias { Some((self.finite_constant(&old.inputs[2])?, self.fit(&old.inputs[0]).scale)) } else { None };
        // The weight's scale must be so large that the bias fits an int32, and that the product is a normal float.
        let floor =
            |value: f32, input: f32| (f64::from(value.abs()) / f64::from(MAX_BIAS_LEVEL)).max(2e-38) / f64::from(input);
        let floors: Vec<f32> = bias
            .iter()
            .flat_map(|(bias, input)| {
                bias.to_f32().iter().map(|&value| floor(value, *input) as f32).collect::<Vec<_>>()
            })
            .collect();
        // onnxruntime makes a MatMulNBits only of a weight whose blocks lie along its first axis.
        let is_turned = self.rules.target == Target::Ort && grid.spec.block_size > 0 && old.flag("transB");
        let weight = self.weight(&old.inputs[index], grid, &floors, is_turned)?;
        let stored = QuantSpec { axis: if is_turned { Some(0) } else { weight.spec.axis }, ..weight.spec };
        node.inputs[index] = self.dequantize(weight.name, &weight.constants, &stored);
        if is_turned {
            node.remove_attribute("transB");
        }

        let Some((bias, input_scale)) = bias else { return Ok(()) };
        let (name, spec) =
            (&old.inputs[2], QuantSpec { axis: weight.spec.axis.map(|_| 0), ..QuantSpec::per_tensor(DType::Int32)? });
        let fits: Vec<Fit> =
            weight.scales.iter().map(|scale| Fit { scale: scale * input_scale, zero_point: 0.0 }).collect();
        let constants = self.store_quantized(name, bias, &spec, &fits);
        node.inputs[2] = self.dequantize(name, &constants, &spec);
        Ok(())
    }

    fn finite_constant(&self, name: &str) -> Result<&'a Tensor> {
        let tensor = self.source.constant(name).with_context(|| format!("'{name}' is no constant"))?;
        match tensor.to_f32().iter().find(|value| !value.is_finite()) {
            Some(bad) => bail!("its constant '{name}' holds {bad}; mend the model, or --exclude the node"),
            None => Ok(tensor),
        }
    }

    /// `floors` holds the least scale for each output channel, or nothing.
    fn weight(&mut self, name: &'a str, grid: &Grid, floors: &[f32], is_turned: bool) -> Result<Weight<'a>> {
        let suits = |known: &&Weight| {
            known.name == name
                && (known.spec, known.is_turned) == (grid.spec, is_turned)
                && floors.iter().zip(known.scales.iter().cycle()).all(|(floor, scale)| floor <= scale)
        };
        if let Some(known) = self.weights.iter().find(suits) {
            return Ok(known.clone());
        }
        let (tensor, float) = (self.finite_constant(name)?, self.float_type(name));
        let mut fits = self.numbers.weights.of(name, tensor, grid, self.rules);
        for (channel, floor) in floors.iter().enumerate() {
            let scale = &mut fits[if grid.spec.axis.is_some() { channel } else { 0 }].scale;
            *scale = scale.max(*floor);
        }
        let least = 1.0001 * self.rules.target.least_range() / grid.steps();
        fits.iter_mut().for_each(|fit| fit.scale = storable(fit.scale.max(least), float));
        let constants = self.store_quantized(name, tensor, &grid.spec, &fits);
        for stored in constants.iter().filter(|_| is_turned) {
            let turned = self.graph.initializers[stored].tensor.transposed();
            self.graph.set_constant(stored, turned);
        }
        let weight =
            Weight { name, spec: grid.spec, is_turned, scales: fits.iter().map(|fit| fit.scale).collect(), constants };
        self.weights.push(weight.clone());
        Ok(weight)
    }

    fn store_quantized(&mut self, name: &str, tensor: &Tensor, spec: &QuantSpec, fits: &[Fit]) -> [String; 3] {
        let [scale, zero_point] =
            parameter_tensors(fits, &spec.scale_shape(tensor.shape()), self.float_type(name), spec.dtype);
        let levels = self.store(&format!("{name}_quantized"), spec.quantize(tensor, &scale, &zero_point));
        let [scale, zero_point] = self.store_parameters(name, [scale, zero_point]);
        [levels, scale, zero_point]
    }

    fn store_parameters(&mut self, name: &str, [scale, zero_point]: [Tensor; 2]) -> [String; 2] {
        [self.store(&format!("{name}_scale"), scale), self.store(&format!("{name}_zero_point"), zero_point)]
    }

    fn store(&mut self, stem: &str, tensor: Tensor) -> String {
        let name = self.names.fresh(stem);
        self.graph.set_constant(&name, tensor);
        name
    }

    fn dequantize(&mut self, name: &str, constants: &[String; 3], spec: &QuantSpec) -> String {
        let output = self.names.fresh(&format!("{name}_dequantized"));
        self.linear("DequantizeLinear", name, constants, &output, spec);
        output
    }

    fn linear(&mut self, kind: &str, name: &str, inputs: &[String; 3], output: &str, spec: &QuantSpec) {
        let mut node = Node::new(kind, &inputs.each_ref().map(String::as_str), &[output]);
        node.name = self.names.fresh(&format!("{name}_{kind}"));
        node.attributes = spec.to_attributes();
        node.attributes.retain(|attribute| ["axis", "block_size"].contains(&attribute.name.as_str()));
        self.graph.nodes.push(node);
    }
}
