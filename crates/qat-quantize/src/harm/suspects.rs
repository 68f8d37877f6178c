//! The quantizers of a plan: how some of them are tried alone, and how one is widened or left out.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use indexmap::IndexSet;
use qat_graph::{Builder, DType, Graph, Node, QuantSpec, QuantSpecExt};

use super::Check;
use crate::Target;
use crate::calibrate::Ranges;
use crate::layers::is_layer;
use crate::placement::{Plan, Range, Read, own_range, weight_grid};
use crate::range::{Fit, Grid, parameter_tensors};
use qat_targets::Types;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Suspect<'a> {
    /// With those that share its range.
    Activation(&'a str),
    /// Wherever it is read, as a table too.
    Weight(&'a str),
}

impl<'a> Check<'a, '_> {
    fn node(&self, id: &str) -> &'a Node {
        self.source.links.producer(id).expect("a plan names nodes of its graph")
    }

    /// Each read of a quantized constant, with that constant's name.
    fn weights(&self, plan: &Plan<'a>) -> Result<Vec<(Read<'a>, &'a str, Grid)>> {
        let mut reads: Vec<(Read, Grid)> = plan.weights.iter().map(|(read, grid)| (*read, *grid)).collect();
        for id in self.source.graph.nodes.iter().filter_map(|node| plan.tables.get(node.output(0)?)) {
            reads.push(((*id, 0), plan.table_grid(&self.node(id).inputs[0], self.source)?));
        }
        Ok(reads.into_iter().map(|(read, grid)| (read, self.node(read.0).inputs[read.1].as_str(), grid)).collect())
    }

    pub(super) fn suspects(&self, plan: &Plan<'a>) -> Result<Vec<Suspect<'a>>> {
        let activations = plan.activations.keys().map(|name| Suspect::Activation(plan.owner(name)));
        let weights = self.weights(plan)?.into_iter().map(|(_, name, _)| Suspect::Weight(name));
        Ok(activations.chain(weights).collect::<IndexSet<_>>().into_iter().collect())
    }

    /// The working graph with only these quantizers.
    pub(super) fn with_only(&self, chosen: &[Suspect<'a>], plan: &Plan<'a>, ranges: &Ranges) -> Result<Graph> {
        let (working, chosen): (_, HashSet<&Suspect>) = (self.source.working, chosen.iter().collect());
        let (mut graph, b) = (Graph { nodes: Vec::new(), ..working.graph.clone() }, Builder::beside(&working.graph));
        let mut round = |x: &str, spec: QuantSpec, fits: &[Fit], shape: &[usize]| {
            let names = parameter_tensors(fits, shape, DType::Float32, spec.dtype.widened()).map(|tensor| {
                let name = b.fresh("parameter");
                graph.set_constant(&name, tensor);
                name
            });
            b.multi("qat.FakeQuant", &[x, &names[0], &names[1]], &spec.to_attributes(), 1).swap_remove(0)
        };
        let mut weights: HashMap<Read, _> =
            self.weights(plan)?.into_iter().map(|(read, name, grid)| (read, (name, grid))).collect();
        weights.retain(|_, (name, _)| chosen.contains(&Suspect::Weight(name)));
        let activation = |value: &str| {
            let (name, activation) = plan.activations.get_key_value(working.source_name(value))?;
            let (owner, spec) = (plan.owner(name), QuantSpec::per_tensor(activation.dtype).ok()?);
            chosen
                .contains(&Suspect::Activation(owner))
                .then(|| (spec, [ranges.fits[owner]], activation.replaces_float))
        };
        for old in &working.graph.nodes {
            let (mut node, id) = (old.clone(), working.source_name(&old.outputs[0]));
            for (index, input) in old.inputs.iter().enumerate() {
                let is_read = |is_whole: bool| {
                    if is_whole {
                        self.source.links.producer(working.source_name(input)).is_none()
                    } else {
                        plan.reads.contains(&(id, index))
                    }
                };
                if let Some(((name, grid), tensor)) =
                    weights.get(&(id, index)).and_then(|own| Some((own, self.source.constant(own.0)?)))
                {
                    let fits = self.run.device.install(|| self.weights.of(name, tensor, grid, self.rules));
                    node.inputs[index] = round(input, grid.spec, &fits, &grid.spec.scale_shape(tensor.shape()));
                } else if let Some((spec, fit, _)) = activation(input).filter(|(.., is_whole)| is_read(*is_whole)) {
                    node.inputs[index] = round(input, spec, &fit, &[]);
                }
            }
            let is_float = |name: &&String| {
                self.source.links.producer(working.source_name(name)).is_some()
                    && !(old.is("Cast") && old.int("to") != Some(1))
            };
            let ends: Vec<_> = (old.outputs.iter().enumerate().filter(|(_, name)| is_float(name)))
                .filter_map(|(index, name)| Some((index, name, activation(name).filter(|(.., is_whole)| *is_whole)?)))
                .collect();
            ends.iter().for_each(|(index, name, _)| node.outputs[*index] = b.fresh(name));
            b.push(node.clone());
            for (index, name, (spec, fit, _)) in ends {
                b.define(name, &round(&node.outputs[index], spec, &fit, &[]));
            }
        }
        graph.nodes = b.take_nodes();
        Ok(graph)
    }

    /// Whether the user has named its type.
    pub(super) fn is_chosen(&self, suspect: Suspect<'a>, plan: &Plan<'a>) -> bool {
        let (Suspect::Activation(name) | Suspect::Weight(name)) = suspect;
        self.source
            .links
            .readers(name)
            .iter()
            .any(|(node, _)| node.output(0).is_some_and(|id| plan.chosen.contains(id)))
    }

    /// The number of quantized weights and of their elements, in all or under one name.
    pub(super) fn weight_sizes(&self, plan: &Plan<'a>, only: Option<&str>) -> [usize; 2] {
        let names = plan.weights.keys().map(|(id, index)| self.node(id).inputs[*index].as_str());
        let names: HashSet<&str> = names.filter(|name| only.is_none_or(|only| only == *name)).collect();
        [names.len(), names.iter().filter_map(|name| self.source.constant(name)).map(|weight| weight.len()).sum()]
    }

    /// Gives it a wider type, or leaves it out if the target has none. Returns that type.
    pub(super) fn relieve(
        &self,
        suspect: Suspect<'a>,
        plan: &mut Plan<'a>,
        ranges: &mut Ranges<'a>,
    ) -> Result<Option<DType>> {
        match suspect {
            Suspect::Activation(owner) => self.relieve_activation(owner, plan, ranges),
            Suspect::Weight(name) => self.relieve_weight(name, plan),
        }
    }

    fn relieve_activation(
        &self,
        owner: &'a str,
        plan: &mut Plan<'a>,
        ranges: &mut Ranges<'a>,
    ) -> Result<Option<DType>> {
        let (target, has_words) = (self.rules.target, self.rules.target == Target::Qnn && self.opset >= 21);
        let sharing: Vec<&str> = plan.activations.keys().copied().filter(|name| plan.owner(name) == owner).collect();
        let wider = match plan.activations[owner].dtype {
            DType::Int4 | DType::UInt4 => DType::UInt8,
            DType::UInt8 if has_words => DType::UInt16,
            DType::Int8 if has_words => DType::Int16,
            _ => {
                plan.activations.retain(|name, _| !sharing.contains(name));
                plan.absorbed.retain(|_, output| *output != owner);
                return Ok(None);
            }
        };
        sharing.iter().for_each(|name| plan.activations[name].dtype = wider);
        let activation = &mut plan.activations[owner];
        let ceiling = if let Range::Calibrated { ceiling } = activation.range { ceiling } else { f32::INFINITY };
        activation.range = own_range(self.source, target, owner, wider, ceiling);
        ranges.cover(owner, activation, self.source, target)?;
        // The int8 weights that now meet 8-bit activations could saturate.
        for (layer, _) in
            sharing.iter().flat_map(|name| self.source.links.readers(name)).filter(|(node, _)| is_layer(node))
        {
            let read = (layer.outputs[0].as_str(), 1);
            let is_byte =
                plan.weights.get(&read).is_some_and(|grid| grid.spec.dtype == DType::Int8 && grid.spec.block_size == 0);
            if let Some(weight) = self.source.weight(layer, 1).filter(|_| is_byte) {
                plan.weights[&read] = self.byte_grid(layer, weight.shape().len(), plan)?;
            }
        }
        Ok(Some(wider))
    }

    /// Returns the levels for an int8 weight of this layer, beside the activations that the plan now gives it.
    fn byte_grid(&self, layer: &Node, rank: usize, plan: &Plan<'a>) -> Result<Grid> {
        let activations = plan.activations.get(layer.inputs[0].as_str()).map(|activation| activation.dtype);
        weight_grid(self.rules, layer, DType::Int8, Types { activations, ..Types::FLOAT }, rank)
    }

    fn relieve_weight(&self, name: &'a str, plan: &mut Plan<'a>) -> Result<Option<DType>> {
        let (rank, mut wider) = (self.source.constant(name).map_or(0, |weight| weight.shape().len()), None);
        for (read, _, grid) in self.weights(plan)?.into_iter().filter(|(_, own, _)| *own == name) {
            if grid.spec.dtype.bits() < 8 {
                wider = Some(DType::Int8);
                plan.weights[&read] = self.byte_grid(self.node(read.0), rank, plan)?;
            } else if !plan.tables.remove(read.0) {
                plan.weights.shift_remove(&read);
                plan.biases.remove(read.0);
                let is_float = is_layer(self.node(read.0)) && !plan.reads_quantized(self.node(read.0), 0);
                plan.layer_counts[0] -= usize::from(is_float);
            }
        }
        Ok(wider)
    }
}
