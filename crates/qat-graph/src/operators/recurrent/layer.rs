//! Writes an LSTM, GRU or RNN node as input projections and a Recurrence for each direction.

use anyhow::{Context, Result, ensure};

use super::activation::Activation;
use super::cell::{Cell, equal_parts, linear};
use crate::operators::broadcast::agree;
use crate::{Attribute, Builder, DType, Dim, Site, show_dims};

const X: usize = 0;
const WEIGHTS: usize = 1;
const RECURRENT_WEIGHTS: usize = 2;
const BIASES: usize = 3;
const LENGTHS: usize = 4;
/// The hidden state, and after it an LSTM's cell state.
const INITIAL_STATES: usize = 5;
const PEEPHOLES: usize = 7;

pub fn expand(site: &Site, b: &Builder) -> Result<Vec<String>> {
    let layer = Layer::read(site, b)?;
    let x = layer.swap_layout(site.name(X));
    let remaining = site.node.input(LENGTHS).map(|lengths| {
        b.sub(&b.unsqueeze(&b.cast(lengths, DType::Int64), &[1]), &b.unsqueeze(&b.range(&b.dim(&x, 0)), &[1, 2]))
    });
    let without_padding = |sequence: &str| match &remaining {
        Some(remaining) => b.only_where(&b.op("Greater", &[remaining, &b.int(0)]), sequence),
        None => sequence.into(),
    };
    // Padding may hold anything, and a NaN there would reach the weights' gradients.
    let x = without_padding(&x);
    let runs: Vec<_> = (0..layer.directions).map(|index| layer.recurrence(index, &x, remaining.as_deref())).collect();

    let joined = |axis: i64, part: &dyn Fn(&[String]) -> String| {
        let parts: Vec<String> = runs.iter().map(|run| b.unsqueeze(&part(run), &[axis])).collect();
        b.concat(&parts.iter().map(String::as_str).collect::<Vec<_>>(), axis)
    };
    let states = layer.cell.states.len();
    let y = joined(1, &|run| without_padding(&run[states]));
    let mut outputs = vec![if layer.batch_first { b.transpose(&y, &[2, 0, 1, 3]) } else { y }];
    for state in 0..states {
        let mut last = joined(0, &|run| run[state].clone());
        // onnxruntime ends an empty sequence with zeros, not with the initial state.
        if let Some(lengths) = site.node.input(LENGTHS) {
            last = b.only_where(&b.unsqueeze(&b.cast(lengths, DType::Bool), &[1]), &last);
        }
        outputs.push(layer.swap_layout(&last));
    }
    Ok(outputs)
}

struct Layer<'a> {
    site: &'a Site<'a>,
    b: &'a Builder,
    cell: &'static Cell,
    directions: usize,
    hidden: usize,
    batch_first: bool,
    activations: Vec<Activation>,
}

impl<'a> Layer<'a> {
    fn read(site: &'a Site<'a>, b: &'a Builder) -> Result<Self> {
        let (node, cell) = (site.node, Cell::named(&site.node.op_type)?);
        let directions = if node.text("direction") == Some("bidirectional") { 2 } else { 1 };
        let hidden = match node.int("hidden_size") {
            Some(size) => usize::try_from(size).ok(),
            None => site.input(RECURRENT_WEIGHTS).shape.last().copied().flatten(),
        };
        let hidden = hidden.filter(|size| (1..1 << 28).contains(size)).context("it has no valid hidden_size")?;
        ensure!(matches!(node.int("layout"), None | Some(0 | 1)), "layout must be 0 or 1");
        ensure!(node.float("clip").is_none_or(|bound| bound > 0.0), "clip must be positive");

        let activations = Activation::all_of(node, &cell.default_activations.repeat(directions))?;
        let (given, needed) = (activations.len(), cell.default_activations.len() * directions);
        // ONNX's default for an RNN has two, whatever the direction, and some exporters spell it out.
        ensure!(given == needed || node.is("RNN") && given == 2, "it needs {needed} activations, not {given}");
        let layer = Self { site, b, cell, directions, hidden, batch_first: node.flag("layout"), activations };
        layer.check_inputs()?;
        Ok(layer)
    }

    fn check_inputs(&self) -> Result<()> {
        let (site, x) = (self.site, self.site.float_input(X)?);
        ensure!(x.rank() == 3, "its input has shape {}, but must have rank 3", show_dims(&x.shape));
        let (directions, batch) = (Some(self.directions), x.shape[usize::from(!self.batch_first)]);
        let (gates, blocks) = (self.cell.gates, |count: usize| Some(count * self.hidden));
        let state = if self.batch_first { [batch, directions, blocks(1)] } else { [directions, batch, blocks(1)] };
        let shapes: [(usize, &[Dim]); 7] = [
            (WEIGHTS, &[directions, blocks(gates), x.shape[2]]),
            (RECURRENT_WEIGHTS, &[directions, blocks(gates), blocks(1)]),
            (BIASES, &[directions, blocks(2 * gates)]),
            (LENGTHS, &[batch]),
            (INITIAL_STATES, &state),
            (INITIAL_STATES + 1, &state),
            (PEEPHOLES, &[directions, blocks(3)]),
        ];
        for (index, shape) in shapes {
            let (Some(fact), name) = (site.optional(index), site.name(index)) else { continue };
            agree(&fact.shape, shape).with_context(|| format!("its input '{name}' has the wrong shape"))?;
            let fits = if index == LENGTHS { fact.dtype.is_integer() } else { fact.dtype == x.dtype };
            ensure!(fits, "its input '{name}' cannot be {}", fact.dtype);
        }
        Ok(())
    }

    /// Goes between the node's layout and the one with the batch second.
    fn swap_layout(&self, x: &str) -> String {
        if self.batch_first { self.b.transpose(x, &[1, 0, 2]) } else { x.into() }
    }

    /// The outputs of one direction's Recurrence.
    fn recurrence(&self, direction: usize, x: &str, remaining: Option<&str>) -> Vec<String> {
        let (b, node, hidden) = (self.b, self.site.node, self.hidden);
        let own = |all: &str| b.op("Squeeze", &[&equal_parts(b, all, 0, self.directions)[direction], &b.ints(&[0])]);
        let initial = |state| match node.input(INITIAL_STATES + state) {
            Some(given) => own(&self.swap_layout(given)),
            None => b.zeros(&b.concat(&[&b.dim(x, 1), &b.indices([hidden])], 0)),
        };
        let project = |weights: &str, bias: &str| {
            let rows = linear(b, &[&b.op_with("Flatten", &[x], &[("axis", 2.into())]), weights, bias]);
            b.reshape_to(&rows, &[&b.dims(x, 0, Some(2)), &b.dim(weights, 0)])
        };
        let (w, r) = (own(self.site.name(WEIGHTS)), own(self.site.name(RECURRENT_WEIGHTS)));
        let biases = node.input(BIASES).map_or_else(|| b.zeros(&b.indices([2 * self.cell.gates * hidden])), own);
        let biases = equal_parts(b, &biases, 0, 2);
        let (projections, weights) = if node.is("GRU") {
            // The reset gate comes between the candidate's two halves, so those stay apart.
            let [w, r, w_bias, r_bias] = [&w, &r, &biases[0], &biases[1]]
                .map(|whole| b.multi("Split", &[whole, &b.indices([2 * hidden, hidden])], &[], 2));
            let projections = vec![project(&w[0], &b.add(&w_bias[0], &r_bias[0])), project(&w[1], &w_bias[1])];
            (projections, [&r[..], &r_bias[1..]].concat())
        } else {
            let weights = [r].into_iter().chain(node.input(PEEPHOLES).map(own));
            (vec![project(&w, &b.add(&biases[0], &biases[1]))], weights.collect())
        };

        let states: Vec<String> = (0..self.cell.states.len()).map(initial).collect();
        let inputs = states.iter().chain(&projections).map(String::as_str).chain(remaining);
        let inputs: Vec<&str> = inputs.chain(weights.iter().map(String::as_str)).collect();
        b.multi("qat.Recurrence", &inputs, &self.attributes(direction), 2 * states.len())
    }

    fn attributes(&self, direction: usize) -> Vec<Attribute> {
        let (node, count) = (self.site.node, self.cell.default_activations.len());
        let switches = [
            ("input_forget", node.flag("input_forget")),
            ("linear_before_reset", node.flag("linear_before_reset")),
            ("masked", node.input(LENGTHS).is_some()),
            ("peepholes", node.input(PEEPHOLES).is_some()),
            ("reverse", direction == 1 || node.text("direction") == Some("reverse")),
        ];
        let mut attributes = vec![Attribute::new("cell", self.cell.name)];
        attributes.extend(Activation::attributes(&self.activations[direction * count..][..count]));
        attributes.extend(node.float("clip").map(|bound| Attribute::new("clip", bound)));
        attributes.extend(switches.iter().filter(|switch| switch.1).map(|switch| Attribute::new(switch.0, true)));
        attributes
    }
}
