//! Decides which values get a quantizer, and of what type. Their scales come later.
//!
//! Layers get theirs in the same way for every target (`layers`). What lies between the layers
//! differs from one target to the next (`between`). Attention masks stay float (`masks`).

mod between;
mod layers;
mod masks;

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use indexmap::IndexMap;
use qat_calibration::range::{Fit, Grid};
use qat_graph::operators::layer::{self, LayerKind};
use qat_graph::operators::moves_elements;
use qat_graph::{DType, Node, QuantSpec};
use qat_targets::layers::is_layer;
use qat_targets::{PlacementStyle, Target, Types, is_byte};

use crate::float_graph::FloatGraph;
use crate::inlined::CROSSING;
use crate::rules::Rules;
use layers::is_normalization;
pub use layers::weight_grid;
pub use masks::MASK_THRESHOLD;

/// The fewest elements of an embedding table that is quantized. A smaller one is not worth its
/// error.
pub const MIN_TABLE_ELEMENTS: usize = 1 << 16;
/// The least share of the model's constants that a table must hold to get 4 bits.
const MIN_NARROW_TABLE_SHARE: f64 = 0.02;

/// One input of one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NodeInput<'a> {
    /// The node's first output, which identifies it.
    pub node: &'a str,
    /// The position among the node's inputs.
    pub index: usize,
}

impl<'a> NodeInput<'a> {
    /// Names the input of a node at this position.
    pub fn of(node: &'a Node, index: usize) -> Self {
        Self {
            node: node.output(0).unwrap_or_default(),
            index,
        }
    }

    /// Names the weight of the layer that has this first output.
    pub fn weight_of(layer: &'a str) -> Self {
        Self {
            node: layer,
            index: 1,
        }
    }
}

/// Where the quantizers go, and their types. It names a node by that node's first output.
#[derive(Clone, Default)]
pub struct Placement<'a> {
    /// The quantizer of each quantized activation, by the activation's name.
    pub activations: IndexMap<&'a str, ActivationQuantizer<'a>>,
    /// The inputs that take the quantized value of an activation that keeps its float value too.
    pub quantized_reads: HashSet<NodeInput<'a>>,
    /// The levels of each constant input that is quantized.
    pub weights: IndexMap<NodeInput<'a>, Grid>,
    /// The layers whose bias becomes an int32.
    pub biases: HashSet<&'a str>,
    /// The lookups that read a quantized table, each with its type. They dequantize only the rows
    /// that they take.
    pub tables: IndexMap<&'a str, DType>,
    /// For the input of each Relu or Clip that a quantizer replaces, that node's output.
    pub absorbed: HashMap<&'a str, &'a str>,
    /// The values on their way into a Softmax, which may hold a mask.
    pub scores: HashSet<&'a str>,
    /// The nodes whose types the user has named.
    pub chosen_by_user: HashSet<&'a str>,
    /// The layers that have a weight, quantized or not.
    pub layers: Vec<&'a Node>,
    pub notices: Vec<String>,
    /// Whether the notices already say that masks stay float.
    has_mask_notice: bool,
}

impl<'a> Placement<'a> {
    /// Whether nothing is quantized.
    pub fn is_empty(&self) -> bool {
        self.weights.is_empty() && self.activations.is_empty() && self.tables.is_empty()
    }

    /// Returns how many layers have a quantized weight or input.
    pub fn quantized_layers(&self) -> usize {
        let is_quantized = |node: &&&Node| {
            self.weights.contains_key(&NodeInput::of(node, 1)) || self.reads_quantized(node, 0)
        };
        self.layers.iter().filter(is_quantized).count()
    }

    /// Makes a node read its first input as a float, if that is to be had. A quantizer that no node
    /// reads any more is dropped.
    pub fn leave_input_float(&mut self, node: &'a Node, float: &FloatGraph) {
        let name = node.inputs[0].as_str();
        self.quantized_reads.remove(&NodeInput::of(node, 0));
        let mut readers = float.use_def.readers(name).iter();
        if !readers.any(|&(reader, index)| self.reads_quantized(reader, index)) {
            self.activations.shift_remove(name);
        }
    }

    /// Returns the activation whose range this one has. That is itself, unless it shares another's.
    pub fn range_owner(&self, mut name: &'a str) -> &'a str {
        while let RangeRule::SameAs(input) = self.activations[name].range {
            name = input;
        }
        name
    }

    /// Returns the levels for a lookup's table. A table that is also a layer's weight under one
    /// scale takes that weight's levels, so that both stay one constant.
    pub fn table_grid(&self, lookup: &Node, float: &FloatGraph) -> Result<Grid> {
        let dtype = self.tables[lookup.outputs[0].as_str()];
        let is_transpose = |node: &Node| node.is("Transpose");
        let readers = float.use_def.readers_past(&lookup.inputs[0], is_transpose);
        let reads = readers
            .iter()
            .map(|&(node, index)| NodeInput::of(node, index));
        let mut grids = reads.filter_map(|read| self.weights.get(&read));
        match grids.find(|grid| grid.spec.dtype == dtype && grid.spec.axis.is_none()) {
            Some(tied) => Ok(*tied),
            None => Ok(Grid::symmetric(QuantSpec::per_tensor(dtype)?)),
        }
    }

    /// Whether the input of a node at this position is a quantized activation.
    pub fn reads_quantized(&self, node: &Node, index: usize) -> bool {
        let Some(quantizer) = self.activations.get(node.inputs[index].as_str()) else {
            return false;
        };
        quantizer.replaces_float || self.quantized_reads.contains(&NodeInput::of(node, index))
    }

    /// Whether the node is a Relu or Clip that a quantizer replaces.
    pub fn is_absorbed(&self, node: &Node) -> bool {
        node.input(0)
            .is_some_and(|name| self.absorbed.contains_key(name))
    }
}

/// The quantizer that an activation is to get.
#[derive(Clone)]
pub struct ActivationQuantizer<'a> {
    pub dtype: DType,
    pub range: RangeRule<'a>,
    /// Whether every reader takes the quantized value, so that its producer can end in integers.
    pub replaces_float: bool,
}

/// Where the range of an activation's quantizer comes from.
#[derive(Clone, Copy)]
pub enum RangeRule<'a> {
    /// It is measured on data.
    Calibrated {
        /// The bound of a Clip that the quantizer replaces, or infinity.
        ceiling: f32,
    },
    /// The target prescribes it.
    Fixed(Fit),
    /// It is that of this other activation.
    SameAs(&'a str),
}

impl<'a> RangeRule<'a> {
    /// Returns the rule for an activation that has a range of its own: the range that the target
    /// prescribes for its producer, or else a calibrated one.
    pub fn own(
        float: &FloatGraph<'a>,
        target: Target,
        name: &'a str,
        dtype: DType,
        ceiling: f32,
    ) -> Self {
        let (origin, _) = float.use_def.trace_back(name, moves_elements);
        match float
            .use_def
            .producer(origin)
            .and_then(|node| target.fixed_quantizer(node, dtype))
        {
            Some(fixed) => Self::Fixed(Fit {
                scale: fixed.scale,
                zero_point: fixed.zero_point,
            }),
            None => Self::Calibrated { ceiling },
        }
    }
}

/// A placement in the making, with all that it is decided from.
struct Placer<'a, 'r> {
    float: &'r FloatGraph<'a>,
    rules: &'r Rules<'r>,
    /// The nodes that stay float unless the user names them.
    left_float: &'r HashSet<String>,
    /// The values that hold an attention mask, or scores with one applied.
    masked: HashSet<&'a str>,
    placement: Placement<'a>,
}

/// Places the quantizers. The nodes in `left_float` get none, unless the user names them.
pub fn place<'a>(
    float: &FloatGraph<'a>,
    rules: &Rules,
    left_float: &HashSet<String>,
) -> Result<Placement<'a>> {
    let scores = masks::find_scores(float);
    let masked = masks::find_masked(float, &scores);
    let placement = Placement {
        scores,
        ..Placement::default()
    };
    let mut placer = Placer {
        float,
        rules,
        left_float,
        masked,
        placement,
    };
    let nodes = &float.graph.nodes;
    let with_weights: Vec<_> = nodes
        .iter()
        .map(|node| (node, placer.weight_name(node)))
        .collect();
    rules.check_all_match(&with_weights)?;

    let makes_activation = |node: &&Node| {
        !node.is(CROSSING) && node.output(0).is_some_and(|name| float.is_activation(name))
    };
    let live: Vec<&Node> = nodes.iter().filter(makes_activation).collect();
    for &node in &live {
        let id = node.outputs[0].as_str();
        if rules
            .exception_for(node, placer.weight_name(node))
            .is_some()
        {
            placer.placement.chosen_by_user.insert(id);
        }
        if is_layer(node) || (rules.target == Target::Qnn && is_normalization(node)) {
            placer.place_layer(node)?;
        } else if rules.target == Target::Ort
            && let Some(dtype) = placer.table_type(node)
        {
            placer.placement.tables.insert(id, dtype);
        }
    }
    match rules.target.placement_style() {
        PlacementStyle::BetweenLayers => placer.place_between_layers(&live),
        PlacementStyle::OnSkipConnections => placer.place_on_skip_connections(&live),
        PlacementStyle::AroundAll => placer.place_around_all(&live)?,
    }

    if let Some(node) = nodes.iter().find(|node| is_recurrent(node)) {
        let notice = format!("recurrent layers stay float, as in {}", node.describe());
        placer.placement.notices.push(notice);
    }
    Ok(placer.placement)
}

fn is_recurrent(node: &Node) -> bool {
    layer::kind(node) == Some(LayerKind::Recurrent)
}

impl<'a> Placer<'a, '_> {
    /// Whether the node takes rows from a constant table, as an embedding does.
    fn is_lookup(&self, node: &Node) -> bool {
        node.is("Gather") && self.float.weight(node, 0).is_some()
    }

    /// Returns the type of a node's table, if it is a lookup in a large one that is to be
    /// quantized.
    ///
    /// 4 bits are enough only where each row gets a gain. Nor are they worth their error in a table
    /// that is a small part of the model, such as that of the positions.
    fn table_type(&self, node: &'a Node) -> Option<DType> {
        let elements = self.float.weight(node, 0)?.len();
        if !self.is_lookup(node) || elements < MIN_TABLE_ELEMENTS {
            return None;
        }
        let constants = self.float.working.graph.initializers.values();
        let all_elements: usize = constants.map(|stored| stored.tensor.len()).sum();
        let is_narrow = self.types(node).weights?.bits() < 8
            && self.float.own_table(&node.outputs[0]).is_some()
            && elements as f64 >= MIN_NARROW_TABLE_SHARE * all_elements as f64;
        Some(if is_narrow { DType::Int4 } else { DType::Int8 })
    }

    /// Returns the name of a lookup's table, or of a layer's constant weight.
    fn weight_name(&self, node: &'a Node) -> Option<&'a str> {
        if self.is_lookup(node) {
            node.input(0)
        } else if is_layer(node) && self.float.weight(node, 1).is_some() {
            node.input(1)
        } else {
            None
        }
    }

    /// Returns the types that the rules give a node.
    fn types(&self, node: &'a Node) -> Types {
        if let Some(types) = self.rules.exception_for(node, self.weight_name(node)) {
            types
        } else if node
            .output(0)
            .is_some_and(|id| self.left_float.contains(id))
        {
            Types::FLOAT
        } else {
            self.rules.types
        }
    }

    /// Makes a node read the quantized value of one of its inputs. Of two layers that read one
    /// value, the one with the wider type decides.
    fn quantize_input(&mut self, node: &'a Node, index: usize, dtype: DType) {
        let name = node.inputs[index].as_str();
        let known = self.placement.activations.get(name);
        if known.is_none_or(|known| known.dtype.bits() < dtype.bits() && is_layer(node)) {
            let range = RangeRule::own(self.float, self.rules.target, name, dtype, f32::INFINITY);
            self.placement.activations.insert(
                name,
                ActivationQuantizer {
                    dtype,
                    range,
                    replaces_float: false,
                },
            );
        }
        self.placement
            .quantized_reads
            .insert(NodeInput::of(node, index));
    }

    /// Ends a node in integers, of the type that its readers want or else of `dtype`.
    ///
    /// With `shared`, the output has the range of that activation. Otherwise a Relu or Clip that
    /// alone reads the output is dropped, as the quantizer's clamp does its work.
    fn quantize_output(&mut self, output: &'a str, dtype: DType, shared: Option<&'a str>) {
        let rectifier = if shared.is_none() {
            self.rectifier_after(output)
        } else {
            None
        };
        let name = rectifier.map_or(output, |rectifier| rectifier.output);
        let wanted = self
            .placement
            .activations
            .get(name)
            .map_or(dtype, |known| known.dtype);
        if !wanted.is_integer() || (self.rules.target == Target::Ort && !is_byte(wanted)) {
            return;
        }
        let range = if let Some(rectifier) = rectifier {
            self.placement.absorbed.insert(output, name);
            RangeRule::Calibrated {
                ceiling: rectifier.bound,
            }
        } else if let Some(input) = shared
            && wanted == dtype
        {
            RangeRule::SameAs(input)
        } else {
            RangeRule::own(self.float, self.rules.target, name, wanted, f32::INFINITY)
        };
        self.placement.activations.insert(
            name,
            ActivationQuantizer {
                dtype: wanted,
                range,
                replaces_float: true,
            },
        );
    }

    /// Returns the Relu or Clip that alone reads a value, if a quantizer may replace it.
    fn rectifier_after(&self, name: &str) -> Option<Rectifier<'a>> {
        let reader = self
            .float
            .only_reader(name)
            .filter(|node| self.types(node) != Types::FLOAT)?;
        let output = reader
            .output(0)
            .filter(|output| self.float.is_activation(output))?;
        Some(Rectifier {
            output,
            bound: self.float.rectifier_bound(reader)?,
        })
    }
}

/// A Relu, or a Clip whose lower bound is 0.
#[derive(Clone, Copy)]
struct Rectifier<'a> {
    output: &'a str,
    /// The upper bound, which is infinity for a Relu.
    bound: f32,
}
