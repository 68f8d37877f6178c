//! Writes an LSTM, GRU or RNN node as input projections and a Recurrence for each direction.

use anyhow::{Context, Result, ensure};
use qat_expr::Dim::Known;
use qat_expr::{DType, Dim, show_dims};

use super::QUANTIZED_STATE;
use super::activation::Activation;
use super::cell::{Cell, equal_parts, linear};
use crate::context::InferenceContext;
use crate::graph::{Attribute, Builder};
use crate::operators::broadcast::agree;

// The positions of a layer's inputs.
const X: usize = 0;
const WEIGHTS: usize = 1;
const RECURRENT_WEIGHTS: usize = 2;
const BIASES: usize = 3;
const LENGTHS: usize = 4;
/// The position of the initial hidden state, which an LSTM's cell state follows.
const INITIAL_STATES: usize = 5;
const PEEPHOLES: usize = 7;

/// Expands an LSTM, GRU or RNN node.
pub fn expand(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let layer = RecurrentLayer::read(ctx, b)?;
    let x = layer.swap_layout(ctx.name(X));
    // How many steps each sample has left at each step, as `[time, batch, 1]`.
    let remaining = ctx.node.input(LENGTHS).map(|lengths| {
        let lengths = b.unsqueeze(&b.cast(lengths, DType::Int64), &[1]);
        let steps = b.unsqueeze(&b.range(&b.dim(&x, 0)), &[1, 2]);
        b.sub(&lengths, &steps)
    });
    let without_padding = |sequence: &str| match &remaining {
        Some(remaining) => b.only_where(&b.op("Greater", &[remaining, &b.int(0)]), sequence),
        None => sequence.into(),
    };
    // Padding may hold anything, and a NaN there would reach the weights' gradients.
    let x = without_padding(&x);
    let runs: Vec<_> = (0..layer.directions)
        .map(|index| layer.recurrence(index, &x, remaining.as_deref()))
        .collect();

    // Takes one value from the outputs of each direction, and stacks those along a new axis.
    let joined = |axis: i64, part: &dyn Fn(&[String]) -> String| {
        let parts: Vec<String> = runs
            .iter()
            .map(|run| b.unsqueeze(&part(run), &[axis]))
            .collect();
        b.concat_all(&parts, axis)
    };
    let states = layer.cell.states.len();
    let y = joined(1, &|run| without_padding(&run[states]));
    let mut outputs = vec![if layer.batch_first {
        b.transpose(&y, &[2, 0, 1, 3])
    } else {
        y
    }];
    for state in 0..states {
        let mut last = joined(0, &|run| run[state].clone());
        // onnxruntime ends an empty sequence with zeros, not with the initial state.
        if let Some(lengths) = ctx.node.input(LENGTHS) {
            let has_steps = b.unsqueeze(&b.cast(lengths, DType::Bool), &[1]);
            last = b.only_where(&has_steps, &last);
        }
        outputs.push(layer.swap_layout(&last));
    }
    Ok(outputs)
}

/// An LSTM, GRU or RNN node that is being expanded.
struct RecurrentLayer<'a> {
    ctx: &'a InferenceContext<'a>,
    b: &'a Builder,
    cell: &'static Cell,
    directions: usize,
    /// The size of the hidden state.
    hidden: usize,
    /// Whether the node's tensors have the batch axis first, and not second.
    batch_first: bool,
    /// The activations of all directions, one direction after the other.
    activations: Vec<Activation>,
}

impl<'a> RecurrentLayer<'a> {
    /// Reads the node's attributes, and checks them and its inputs.
    fn read(ctx: &'a InferenceContext<'a>, b: &'a Builder) -> Result<Self> {
        let node = ctx.node;
        let cell = Cell::named(&ctx.node.op_type)?;
        let directions = if node.text("direction") == Some("bidirectional") {
            2
        } else {
            1
        };
        let hidden = match node.int("hidden_size") {
            Some(size) => usize::try_from(size).ok(),
            None => ctx
                .input(RECURRENT_WEIGHTS)
                .shape
                .last()
                .and_then(|size| size.known()),
        };
        let hidden = hidden
            .filter(|size| (1..1 << 28).contains(size))
            .context("it has no valid hidden_size")?;
        ensure!(
            matches!(node.int("layout"), None | Some(0 | 1)),
            "layout must be 0 or 1"
        );
        ensure!(
            node.float("clip").is_none_or(|bound| bound > 0.0),
            "clip must be positive"
        );

        let activations = Activation::all_of(node, &cell.default_activations.repeat(directions))?;
        let given = activations.len();
        let needed = cell.default_activations.len() * directions;
        // ONNX's default for an RNN has two, whatever the direction, and some exporters spell it
        // out.
        ensure!(
            given == needed || node.is("RNN") && given == 2,
            "it needs {needed} activations, not {given}"
        );
        let layer = Self {
            ctx,
            b,
            cell,
            directions,
            hidden,
            batch_first: node.flag("layout"),
            activations,
        };
        layer.check_inputs()?;
        Ok(layer)
    }

    fn check_inputs(&self) -> Result<()> {
        let ctx = self.ctx;
        let x = self.ctx.float_input(X)?;
        ensure!(
            x.rank() == 3,
            "its input has shape {}, but must have rank 3",
            show_dims(&x.shape)
        );
        let directions = Known(self.directions);
        let batch = x.shape[usize::from(!self.batch_first)];
        let gates = self.cell.gates;
        let blocks = |count: usize| Known(count * self.hidden);
        let state = if self.batch_first {
            [batch, directions, blocks(1)]
        } else {
            [directions, batch, blocks(1)]
        };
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
            let (Some(fact), name) = (ctx.optional(index), ctx.name(index)) else {
                continue;
            };
            agree(&fact.shape, shape)
                .with_context(|| format!("its input '{name}' has the wrong shape"))?;
            let fits = if index == LENGTHS {
                fact.dtype.is_integer()
            } else {
                fact.dtype == x.dtype
            };
            ensure!(fits, "its input '{name}' cannot be {}", fact.dtype);
        }
        Ok(())
    }

    /// Converts a tensor from the node's layout to the one with the batch second, or back.
    fn swap_layout(&self, x: &str) -> String {
        if self.batch_first {
            self.b.transpose(x, &[1, 0, 2])
        } else {
            x.into()
        }
    }

    /// Writes one direction's Recurrence, and returns its outputs.
    fn recurrence(&self, direction: usize, x: &str, remaining: Option<&str>) -> Vec<String> {
        let (projections, weights) = self.projections_and_weights(direction, x);
        let states: Vec<String> = (0..self.cell.states.len())
            .map(|state| self.initial_state(direction, state, x))
            .collect();
        let mut inputs: Vec<&str> = states
            .iter()
            .chain(&projections)
            .map(String::as_str)
            .collect();
        inputs.extend(remaining);
        inputs.extend(weights.iter().map(String::as_str));
        self.b.multi(
            "qat.Recurrence",
            &inputs,
            &self.attributes(direction),
            2 * states.len(),
        )
    }

    /// Takes one direction's part from a tensor whose first axis holds the directions.
    fn part_of(&self, direction: usize, all: &str) -> String {
        let parts = equal_parts(self.b, all, 0, self.directions);
        self.b
            .op("Squeeze", &[&parts[direction], &self.b.ints(&[0])])
    }

    /// Writes the value that a state starts with, which is zeros unless the node gives one.
    fn initial_state(&self, direction: usize, state: usize, x: &str) -> String {
        let b = self.b;
        match self.ctx.node.input(INITIAL_STATES + state) {
            Some(given) => self.part_of(direction, &self.swap_layout(given)),
            None => b.zeros(&b.concat(&[&b.dim(x, 1), &b.indices([self.hidden])], 0)),
        }
    }

    /// Projects all time steps of `x` at once. Returns the projections, and the weights that each
    /// step reads, both in the order of the cell's inputs.
    fn projections_and_weights(&self, direction: usize, x: &str) -> (Vec<String>, Vec<String>) {
        let b = self.b;
        let node = self.ctx.node;
        let project = |weights: &str, bias: &str| {
            let rows = b.op_with("Flatten", &[x], &[("axis", 2.into())]);
            let projected = linear(b, &[&rows, weights, bias]);
            b.reshape_to(&projected, &[&b.dims(x, 0, Some(2)), &b.dim(weights, 0)])
        };
        // As in ONNX, `w` multiplies the input and `r` the hidden state, and each has a bias.
        let w = self.part_of(direction, self.ctx.name(WEIGHTS));
        let r = self.part_of(direction, self.ctx.name(RECURRENT_WEIGHTS));
        let biases = match node.input(BIASES) {
            Some(biases) => self.part_of(direction, biases),
            None => b.zeros(&b.indices([2 * self.cell.gates * self.hidden])),
        };
        let biases = equal_parts(b, &biases, 0, 2);

        if node.is("GRU") {
            // The reset gate comes between the candidate's two halves, so those stay apart.
            const GATES: usize = 0;
            const CANDIDATE: usize = 1;
            let split = |whole: &str| {
                b.multi(
                    "Split",
                    &[whole, &b.indices([2 * self.hidden, self.hidden])],
                    &[],
                    2,
                )
            };
            let w = split(&w);
            let r = split(&r);
            let w_bias = split(&biases[0]);
            let r_bias = split(&biases[1]);
            let gates = project(&w[GATES], &b.add(&w_bias[GATES], &r_bias[GATES]));
            let candidate = project(&w[CANDIDATE], &w_bias[CANDIDATE]);
            let weights = vec![
                r[GATES].clone(),
                r[CANDIDATE].clone(),
                r_bias[CANDIDATE].clone(),
            ];
            return (vec![gates, candidate], weights);
        }
        let mut weights = vec![r];
        if let Some(peepholes) = node.input(PEEPHOLES) {
            weights.push(self.part_of(direction, peepholes));
        }
        (vec![project(&w, &b.add(&biases[0], &biases[1]))], weights)
    }

    /// Returns the attributes of one direction's Recurrence.
    fn attributes(&self, direction: usize) -> Vec<Attribute> {
        let node = self.ctx.node;
        let count = self.cell.default_activations.len();
        let switches = [
            ("input_forget", node.flag("input_forget")),
            ("linear_before_reset", node.flag("linear_before_reset")),
            ("masked", node.input(LENGTHS).is_some()),
            ("peepholes", node.input(PEEPHOLES).is_some()),
            (QUANTIZED_STATE, node.flag(QUANTIZED_STATE)),
            (
                "reverse",
                direction == 1 || node.text("direction") == Some("reverse"),
            ),
        ];
        let mut attributes = vec![Attribute::new("cell", self.cell.name)];
        attributes.extend(Activation::attributes(
            &self.activations[direction * count..][..count],
        ));
        if let Some(bound) = node.float("clip") {
            attributes.push(Attribute::new("clip", bound));
        }
        for (name, is_on) in switches {
            if is_on {
                attributes.push(Attribute::new(name, true));
            }
        }
        attributes
    }
}
