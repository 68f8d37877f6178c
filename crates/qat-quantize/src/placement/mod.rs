//! Decides which values get a quantizer, and of what type. The numbers come later.

mod between;
mod masks;

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use indexmap::IndexMap;
use qat_graph::{DType, Node, QuantSpec};
use qat_passes::quantizers::REDUCED_LIMIT;

use crate::layers::{adds_bias_to_sum, channel_axis, depth_axis, has_room_for_bias, is_layer, is_normalization};
use crate::options::Rules;
use crate::range::{Fit, Grid};
use crate::source::Source;
use crate::view::{BRIDGE, has_layers};
use crate::{Granularity, Target};
pub use masks::HIDING;
use qat_targets::{PlacementStyle, Types, is_byte};

/// A smaller table is not worth its error.
const LEAST_TABLE: usize = 1 << 16;

/// A node by its first output, and the position among its inputs.
pub type Read<'a> = (&'a str, usize);

#[derive(Default)]
pub struct Plan<'a> {
    pub activations: IndexMap<&'a str, Activation<'a>>,
    /// The inputs that take the quantized value of an activation that keeps its float value too.
    pub reads: HashSet<Read<'a>>,
    pub weights: IndexMap<Read<'a>, Grid>,
    /// The layers whose bias becomes an int32.
    pub biases: HashSet<&'a str>,
    /// The lookups that read an int8 table, and dequantize the rows that they take.
    pub tables: HashSet<&'a str>,
    /// For the input of each Relu or Clip that a quantizer replaces, that node's output.
    pub absorbed: HashMap<&'a str, &'a str>,
    /// The values on their way into a Softmax, which may hold a mask.
    pub scores: HashSet<&'a str>,
    /// The nodes whose types the user has named.
    pub chosen: HashSet<&'a str>,
    /// How many layers are quantized, and how many there are.
    pub layer_counts: [usize; 2],
    pub notices: Vec<String>,
}

impl<'a> Plan<'a> {
    /// The activation whose range this one has.
    pub fn owner(&self, mut name: &'a str) -> &'a str {
        while let Range::SameAs(input) = self.activations[name].range {
            name = input;
        }
        name
    }

    /// Returns the levels for a lookup table. One that is also a layer's weight under one scale stays one constant.
    pub fn table_grid(&self, table: &str, source: &Source) -> Result<Grid> {
        let grids =
            source.links.readers(table).iter().filter_map(|(node, at)| self.weights.get(&(node.output(0)?, *at)));
        let tied = grids.copied().find(|grid| grid.spec.dtype == DType::Int8 && grid.spec.axis.is_none());
        Ok(tied.unwrap_or(Grid::symmetric(QuantSpec::per_tensor(DType::Int8)?)))
    }

    pub fn reads_quantized(&self, node: &Node, index: usize) -> bool {
        let is_read = || self.reads.contains(&(node.output(0).unwrap_or_default(), index));
        self.activations
            .get(node.inputs[index].as_str())
            .is_some_and(|activation| activation.replaces_float || is_read())
    }
}

pub struct Activation<'a> {
    pub dtype: DType,
    pub range: Range<'a>,
    /// Whether every reader takes the quantized value, so that the node that makes it can end in integers.
    pub replaces_float: bool,
}

#[derive(Clone, Copy)]
pub enum Range<'a> {
    /// `ceiling` is the bound of a Clip that the quantizer replaces.
    Calibrated {
        ceiling: f32,
    },
    Fixed(Fit),
    SameAs(&'a str),
}

struct Placer<'a, 'r> {
    source: &'r Source<'a>,
    rules: &'r Rules<'r>,
    /// The values that hold an attention mask, or scores with one applied.
    masked: HashSet<&'a str>,
    plan: Plan<'a>,
}

pub fn place<'a>(source: &Source<'a>, rules: &Rules) -> Result<Plan<'a>> {
    let (scores, masked) = masks::find(source);
    let mut placer = Placer { source, rules, masked, plan: Plan { scores, ..Plan::default() } };
    let nodes = &source.graph.nodes;
    rules.check_all_match(&nodes.iter().map(|node| (node, placer.weight_name(node))).collect::<Vec<_>>())?;

    let is_live = |node: &&Node| !node.is(BRIDGE) && node.output(0).is_some_and(|name| source.is_activation(name));
    let live: Vec<&Node> = nodes.iter().filter(is_live).collect();
    for &node in &live {
        let is_chosen = rules.exception_for(node, placer.weight_name(node)).is_some();
        placer.plan.chosen.extend(is_chosen.then_some(node.outputs[0].as_str()));
        if is_layer(node) || rules.target == Target::Qnn && is_normalization(node) {
            placer.place_layer(node)?;
        } else if rules.target == Target::Ort && placer.types(node).weights.is_some() && placer.is_lookup(node) {
            let is_large = source.weight(node, 0).is_some_and(|table| table.len() >= LEAST_TABLE);
            placer.plan.tables.extend(is_large.then_some(node.outputs[0].as_str()));
        }
    }
    match rules.target.placement_style() {
        PlacementStyle::BetweenLayers => placer.place_between_layers(&live),
        PlacementStyle::OnSkipConnections => placer.place_on_skip_connections(&live),
        PlacementStyle::AroundAll => placer.place_around_all(&live)?,
    }
    let stays_float = nodes.iter().find(|node| has_layers(node) || node.is_any(&["LSTM", "GRU", "RNN"]));
    placer.plan.notices.extend(stays_float.map(|node| {
        format!("recurrent layers and those inside a loop or an unsettled branch stay float, as in {}", node.describe())
    }));
    Ok(placer.plan)
}

impl<'a> Placer<'a, '_> {
    fn is_lookup(&self, node: &Node) -> bool {
        node.is("Gather") && self.source.weight(node, 0).is_some()
    }

    fn weight_name(&self, node: &'a Node) -> Option<&'a str> {
        let index = usize::from(!self.is_lookup(node));
        node.input(index).filter(|_| (index == 0 || is_layer(node)) && self.source.weight(node, index).is_some())
    }

    fn types(&self, node: &'a Node) -> Types {
        let stays_float = node.output(0).is_some_and(|id| self.source.working.left_float.contains(id));
        self.rules.exception_for(node, self.weight_name(node)).unwrap_or(if stays_float {
            Types::FLOAT
        } else {
            self.rules.types
        })
    }

    fn place_layer(&mut self, node: &'a Node) -> Result<()> {
        let (source, target, id) = (self.source, self.rules.target, node.outputs[0].as_str());
        let (mut types, weight) = (self.types(node), source.weight(node, 1));
        if !node.input(0).is_some_and(|name| source.is_activation(name)) {
            return Ok(());
        }
        let Some(weight) = weight else {
            // Attention multiplies two activations. It does not survive 4 bits, and no engine would gain from them.
            let is_product = node.is("MatMul") && source.is_activation(&node.inputs[1]);
            if let Some(dtype) = types.activations.filter(|dtype| is_product && dtype.bits() >= 8) {
                (0..2).for_each(|index| self.quantize_input(node, index, dtype));
            }
            return Ok(());
        };
        if is_normalization(node) {
            types = Types { weights: types.weights.and(Some(DType::UInt8)), block_size: 0, ..types };
        } else if target == Target::TensorRt && types.block_size > 0 && depth_axis(node, weight.shape().len()).is_none()
        {
            types = Types::FLOAT;
        }
        if is_layer(node) {
            self.plan.layer_counts[0] += usize::from(types != Types::FLOAT);
            self.plan.layer_counts[1] += 1;
        }
        types.activations.into_iter().for_each(|dtype| self.quantize_input(node, 0, dtype));
        let Some(dtype) = types.weights else { return Ok(()) };
        let grid = weight_grid(self.rules, node, dtype, types, weight.shape().len())?;
        self.plan.weights.insert((id, 1), grid);

        // With more bits, or float16 scales, the product of the two scales is too small for a bias. QNN needs one anyway.
        let is_narrow = |input: DType| target == Target::Qnn || has_room_for_bias(input, dtype);
        let channels = grid.spec.axis.map(|axis| weight.shape()[axis]);
        let is_vector = source
            .weight(node, 2)
            .is_some_and(|bias| bias.shape().len() == 1 && channels.is_none_or(|count| count == bias.len()));
        let joins_sum = adds_bias_to_sum(node)
            && is_vector
            && grid.spec.block_size == 0
            && types.activations.is_some_and(is_narrow);
        if joins_sum && target != Target::TensorRt && source.float_type(id) == Some(DType::Float32) {
            self.plan.biases.insert(id);
        }
        Ok(())
    }

    /// Of two layers that read one value, the one with the wider type decides.
    fn quantize_input(&mut self, node: &'a Node, index: usize, dtype: DType) {
        let name = node.inputs[index].as_str();
        if self.plan.activations.get(name).is_none_or(|known| known.dtype.bits() < dtype.bits() && is_layer(node)) {
            let activation = Activation {
                dtype,
                range: own_range(self.source, self.rules.target, name, dtype, f32::INFINITY),
                replaces_float: false,
            };
            self.plan.activations.insert(name, activation);
        }
        self.plan.reads.insert((&node.outputs[0], index));
    }

    /// Ends a node in integers, of the type that its readers want or else of this one. A Relu or Clip that alone reads
    /// the output goes, as the quantizer's clamp does its work. With `shared`, it has that activation's range.
    fn quantize_output(&mut self, output: &'a str, dtype: DType, shared: Option<&'a str>) {
        let reader =
            self.source.only_reader(output).filter(|node| shared.is_none() && self.types(node) != Types::FLOAT);
        let rectifier = reader.and_then(|node| Some((node.output(0)?, self.source.rectifier_bound(node)?)));
        let rectifier = rectifier.filter(|(name, _)| self.source.is_activation(name));
        let (name, ceiling) = rectifier.unwrap_or((output, f32::INFINITY));
        let wanted = self.plan.activations.get(name).map_or(dtype, |known| known.dtype);
        if !wanted.is_integer() || self.rules.target == Target::Ort && !is_byte(wanted) {
            return;
        }
        let range = match shared.filter(|_| wanted == dtype) {
            Some(input) => Range::SameAs(input),
            None if rectifier.is_some() => Range::Calibrated { ceiling },
            None => own_range(self.source, self.rules.target, name, wanted, ceiling),
        };
        self.plan.absorbed.extend(rectifier.map(|_| (output, name)));
        self.plan.activations.insert(name, Activation { dtype: wanted, range, replaces_float: true });
    }
}

/// Returns the levels for a weight of this type and rank, in a layer with the activations and blocks of `types`.
pub fn weight_grid(rules: &Rules, node: &Node, dtype: DType, types: Types, rank: usize) -> Result<Grid> {
    let mut spec = QuantSpec::per_tensor(dtype)?;
    let options = rules.options;
    let block_size = types.block_size;
    let is_signed = spec.min < 0.0;
    let takes_channels = match rules.target {
        Target::Qnn => is_signed && (dtype == DType::Int4 || depth_axis(node, rank).is_none()),
        _ => true,
    };
    match depth_axis(node, rank).filter(|_| block_size > 0) {
        Some(axis) => (spec.axis, spec.block_size) = (Some(axis), block_size),
        None => {
            spec.axis =
                channel_axis(node, rank).filter(|_| takes_channels && options.granularity != Granularity::PerTensor)
        }
    }
    let can_saturate = types.activations.is_some_and(is_byte) && spec.block_size == 0;
    if dtype == DType::Int8 && (options.reduce_range || can_saturate && options.avoids_saturation()) {
        spec.min = -REDUCED_LIMIT;
        spec.max = REDUCED_LIMIT;
    }
    // The channels of a layer must share one zero point.
    let is_symmetric = is_signed || spec.axis.is_some() && spec.block_size == 0;
    Ok(if is_symmetric { Grid::symmetric(spec) } else { Grid { spec, zero_point: None } })
}

pub fn own_range<'a>(source: &Source<'a>, target: Target, name: &'a str, dtype: DType, ceiling: f32) -> Range<'a> {
    let (origin, _) = source.links.trace_back(name, qat_graph::operators::moves_elements);
    let fixed = source.links.producer(origin).and_then(|node| target.fixed_fit(node, dtype));
    fixed.map_or(Range::Calibrated { ceiling }, |fixed| {
        Range::Fixed(Fit { scale: fixed.scale, zero_point: fixed.zero_point })
    })
}
