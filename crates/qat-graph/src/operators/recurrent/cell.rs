//! One time step of each kind of layer, after the input projection.
//!
//! The inputs of a Recurrence, with those in brackets depending on its attributes:
//!
//! | Cell | States | Sequences                      | The same in every step                         |
//! |------|--------|--------------------------------|------------------------------------------------|
//! | LSTM | h, c   | x, (remaining)                 | r, (peepholes)                                 |
//! | GRU  | h      | x, x_candidate, (remaining)    | r, r_candidate, candidate_bias                 |
//! | RNN  | h      | x, (remaining)                 | r                                              |
//!
//! `remaining` counts the steps that each sample has left. The outputs are the last states, then
//! those of every step.

use anyhow::{Context, Result, bail, ensure};
use qat_expr::DType;

use super::activation::{Activation, clip};
use super::{QUANTIZED_STATE, TimeLoop};
use crate::graph::{Attribute, Builder, Extent, Graph, Node, ValueInfo};
use crate::operators::integer::DynamicRange;

/// One kind of recurrent layer: the values that its step reads, and the step's equations.
pub struct Cell {
    /// The layer's operator.
    pub name: &'static str,
    /// How many blocks of the hidden size its weights have.
    pub gates: usize,
    /// The activations of one direction, if the layer names none.
    pub default_activations: &'static [&'static str],
    /// The names of the states in the step's graph.
    pub states: &'static [&'static str],
    /// The names of the projected inputs in the step's graph.
    projections: &'static [&'static str],
    /// The name and rank of each weight in the step's graph.
    weights: &'static [(&'static str, usize)],
    /// Writes one step, and returns the next states.
    step: fn(&Step) -> Vec<String>,
}

const CELLS: &[Cell] = &[
    Cell {
        name: "LSTM",
        gates: 4,
        default_activations: &["Sigmoid", "Tanh", "Tanh"],
        states: &["h", "c"],
        projections: &["x"],
        weights: &[("r", 2)],
        step: lstm,
    },
    Cell {
        name: "GRU",
        gates: 3,
        default_activations: &["Sigmoid", "Tanh"],
        states: &["h"],
        projections: &["x", "x_candidate"],
        weights: &[("r", 2), ("r_candidate", 2), ("candidate_bias", 1)],
        step: gru,
    },
    Cell {
        name: "RNN",
        gates: 1,
        default_activations: &["Tanh"],
        states: &["h"],
        projections: &["x"],
        weights: &[("r", 2)],
        step: |step| vec![step.gate(0, &step.recurrent_sum())],
    },
];

impl Cell {
    /// Returns the cell of the operator with this name.
    pub fn named(name: &str) -> Result<&'static Self> {
        let Some(cell) = CELLS.iter().find(|cell| cell.name == name) else {
            bail!("there is no cell '{name}'")
        };
        Ok(cell)
    }
}

/// Builds the loop of a Recurrence from the attributes of that node, or of its gradient.
pub fn forward_loop(node: &Node) -> Result<TimeLoop> {
    let cell = Cell::named(node.text("cell").context("it lacks the attribute 'cell'")?)?;
    let activations = Activation::all_of(node, cell.default_activations)?;
    ensure!(
        activations.len() == cell.default_activations.len(),
        "it has the wrong number of activations"
    );
    let b = Builder::default();
    b.enter("step");
    let mut next = (cell.step)(&Step {
        b: &b,
        node,
        activations,
    });

    let declare =
        |name: &str, dtype, rank| ValueInfo::new(name, dtype, vec![Extent::Unknown; rank]);
    let matrix = |name: &str| declare(name, DType::Float32, 2);
    let mut inputs: Vec<ValueInfo> = cell
        .states
        .iter()
        .chain(cell.projections)
        .copied()
        .map(matrix)
        .collect();
    if node.flag("masked") {
        // A sample rests outside its length, so a reverse loop starts at that sample's own end.
        let is_running = b.op("Greater", &["remaining", &b.int(0)]);
        next = next
            .iter()
            .zip(cell.states)
            .map(|(new, old)| b.op("Where", &[&is_running, new, old]))
            .collect();
        inputs.push(declare("remaining", DType::Int64, 2));
    }
    let states = cell.states.len();
    let sequences = inputs.len() - cell.states.len();
    inputs.extend(
        cell.weights
            .iter()
            .map(|&(name, rank)| declare(name, DType::Float32, rank)),
    );
    if node.flag("peepholes") {
        ensure!(cell.name == "LSTM", "only an LSTM has peepholes");
        inputs.push(declare("peepholes", DType::Float32, 1));
    }
    let outputs = next.iter().chain(&next).map(|name| matrix(name)).collect();
    let step = Graph {
        name: "step".into(),
        nodes: b.take_nodes(),
        inputs,
        outputs,
        ..Graph::default()
    };
    Ok(TimeLoop {
        step,
        states,
        sequences,
        reverse: node.flag("reverse"),
    })
}

/// What a cell's equations are written with.
struct Step<'a> {
    b: &'a Builder,
    node: &'a Node,
    activations: Vec<Activation>,
}

impl Step<'_> {
    /// Applies the layer's clip to `x`, and then the activation at this position.
    fn gate(&self, position: usize, x: &str) -> String {
        let clipped = match self.node.float("clip") {
            Some(bound) => clip(self.b, x, -bound, bound),
            None => x.into(),
        };
        self.activations[position].apply(self.b, &clipped)
    }

    /// Writes the projected input plus the projected hidden state, for all gates at once.
    fn recurrent_sum(&self) -> String {
        let h = if self.node.flag(QUANTIZED_STATE) {
            DynamicRange::write(self.b, "h").rounded(self.b, "h")
        } else {
            "h".into()
        };
        self.b.add("x", &linear(self.b, &[&h, "r"]))
    }
}

/// Writes a Gemm whose weight has a row for each output.
pub fn linear(b: &Builder, inputs: &[&str]) -> String {
    b.op_with("Gemm", inputs, &[("transB", 1.into())])
}

/// Splits `x` along an axis into this many parts of one size.
pub fn equal_parts(b: &Builder, x: &str, axis: i64, count: usize) -> Vec<String> {
    let attributes = [
        Attribute::new("axis", axis),
        Attribute::new("num_outputs", count),
    ];
    if count == 1 {
        vec![x.into()]
    } else {
        b.multi("Split", &[x], &attributes, count)
    }
}

fn lstm(step: &Step) -> Vec<String> {
    // The order of the gates in ONNX's weights and peepholes.
    const INPUT: usize = 0;
    const OUTPUT: usize = 1;
    const FORGET: usize = 2;
    const CANDIDATE: usize = 3;

    let b = step.b;
    let sums = equal_parts(b, &step.recurrent_sum(), 1, 4);
    let gate = |index: usize, c: &str| {
        if !step.node.flag("peepholes") {
            return step.gate(0, &sums[index]);
        }
        let peepholes = equal_parts(b, "peepholes", 0, 3);
        step.gate(0, &b.add(&sums[index], &b.mul(c, &peepholes[index])))
    };
    let input = gate(INPUT, "c");
    let forget = if step.node.flag("input_forget") {
        b.sub(&b.float(1.0), &input)
    } else {
        gate(FORGET, "c")
    };
    let remembered = b.mul(&forget, "c");
    let candidate = step.gate(1, &sums[CANDIDATE]);
    let c = b.add(&remembered, &b.mul(&input, &candidate));
    let output = gate(OUTPUT, &c);
    // As in onnxruntime, the clip leaves the cell state alone.
    let h = b.mul(&output, &step.activations[2].apply(b, &c));
    vec![h, c]
}

fn gru(step: &Step) -> Vec<String> {
    let b = step.b;
    let gates = equal_parts(b, &step.gate(0, &step.recurrent_sum()), 1, 2);
    let update = &gates[0];
    let reset = &gates[1];
    let recurrent = |h: &str| linear(b, &[h, "r_candidate", "candidate_bias"]);
    let recalled = if step.node.flag("linear_before_reset") {
        b.mul(reset, &recurrent("h"))
    } else {
        recurrent(&b.mul(reset, "h"))
    };
    let candidate = step.gate(1, &b.add("x_candidate", &recalled));
    vec![b.add(&candidate, &b.mul(update, &b.sub("h", &candidate)))]
}
