//! If, Loop and Scan, and the guard that stands in for an If whose condition follows from shapes.
//!
//! Normalization turns all three into [regions](super::region). The graphs that run have If and
//! Loop again, in the plain form that [`LoopLayout`] describes.

use anyhow::{Context, Result, bail, ensure};
use qat_expr::DType;

use super::Declared::{Int, Ints, Subgraph};
use super::{MANY, Operator, Role};
use crate::context::InferenceContext;
use crate::fact::Fact;
use crate::graph::{AttributeValue, Builder, Graph, Node, ValueInfo};

/// The attributes of an If that hold its branches: for a true condition, and for a false one.
pub const BRANCHES: [&str; 2] = ["then_branch", "else_branch"];

/// The most loops that may lie inside each other. The time to infer their shapes can double with each.
const MAX_LOOP_DEPTH: usize = 8;

/// The operators of this family. The shapes of If and Loop come from [`Facts`](crate::Facts), which
/// sees the values that their subgraphs capture.
pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("If", 1..=1, infer_outside_graph)
        .outputs(MANY)
        .attributes(&[Subgraph(BRANCHES[0]), Subgraph(BRANCHES[1])])
        .sized_by_running(),
    // The trip count and the condition may be left out, which no variadic input may.
    Operator::new("Loop", 0..=MANY - 1, infer_outside_graph)
        .outputs(MANY)
        .attributes(&[Subgraph("body")])
        .sized_by_running(),
    Operator::new("Scan", 1..=MANY, infer_outside_graph)
        .outputs(MANY)
        .attributes(&[
            Subgraph("body"),
            Int("num_scan_inputs"),
            Ints("scan_input_axes"),
            Ints("scan_input_directions"),
            Ints("scan_output_axes"),
            Ints("scan_output_directions"),
        ]),
    // Inputs: the result of a branch, and the condition, which must equal `value`.
    Operator::new("qat.Assume", 2..=2, infer_assume)
        .attributes(&[Int("value")])
        .role(Role::Reshape)
        .sized_by(&[1])
        .evaluate(|ctx, _, _| ctx.value(0).cloned())
        .gradient_of(&[0], |g, _| Ok(g.dy()))
        .body(assume_body),
];

fn infer_outside_graph(_: &InferenceContext) -> Result<Vec<Fact>> {
    bail!("its shapes are known only within a normalized graph")
}

/// Whether the node is an If or a Loop.
pub fn is_nested(node: &Node) -> bool {
    node.is_any(&["If", "Loop"])
}

/// Returns the two branches of an If, in the order of [`BRANCHES`], or the body of a Loop or Scan.
pub fn subgraphs(node: &Node) -> Result<Vec<&Graph>> {
    let names: &[&str] = match node.kind().as_str() {
        "If" => &BRANCHES,
        "Loop" | "Scan" => &["body"],
        _ => &[],
    };
    let subgraph = |name: &&str| match node.attribute(name) {
        Some(AttributeValue::Graph(graph)) => Ok(&**graph),
        _ => bail!("it lacks its {name}"),
    };
    names.iter().map(subgraph).collect()
}

/// Refuses a node whose loops are nested too deeply.
pub fn check_depth(node: &Node) -> Result<()> {
    fn depth(node: &Node) -> usize {
        let inner = node.subgraphs().flat_map(|graph| &graph.nodes).map(depth);
        inner.max().unwrap_or(0) + usize::from(node.is_any(&["Loop", "Scan"]))
    }
    let depth = depth(node);
    ensure!(
        depth <= MAX_LOOP_DEPTH,
        "it has {depth} loops inside each other, and at most {MAX_LOOP_DEPTH} are supported"
    );
    Ok(())
}

/// The roles of the inputs and outputs of a Loop and of its body.
///
/// | | Inputs | Outputs |
/// |---|---|---|
/// | The node | trip count, condition, initial states | final states, stacked scan outputs |
/// | Its body | iteration, condition, states | condition, next states, scan outputs |
pub struct LoopLayout<'a> {
    /// The body.
    pub body: &'a Graph,
    /// The number of values that each iteration hands to the next.
    pub state_count: usize,
}

impl<'a> LoopLayout<'a> {
    /// Checks that a Loop and its body agree.
    pub fn of(node: &'a Node) -> Result<Self> {
        let body = *subgraphs(node)?.first().context("it has no body")?;
        let state_count = node.inputs.len().saturating_sub(2);
        if let Some(missing) = (2..node.inputs.len()).find(|&index| node.input(index).is_none()) {
            bail!("it lacks input {missing}");
        }
        ensure!(
            body.inputs.len() == state_count + 2
                && body.outputs.len() > state_count.max(node.outputs.len()),
            "its body's {} inputs and {} outputs do not fit {state_count} states and {} results",
            body.inputs.len(),
            body.outputs.len(),
            node.outputs.len()
        );
        Ok(Self { body, state_count })
    }

    /// Returns the body's inputs that hold the states.
    pub fn states(&self) -> &'a [ValueInfo] {
        &self.body.inputs[2..]
    }

    /// Returns the body's outputs that hold the next states.
    pub fn next_states(&self) -> &'a [ValueInfo] {
        &self.body.outputs[1..=self.state_count]
    }

    /// Returns the body's outputs that are stacked.
    pub fn scan_outputs(&self) -> &'a [ValueInfo] {
        &self.body.outputs[self.state_count + 1..]
    }
}

/// Returns the value of a condition, if it is known.
pub fn truth(condition: &Fact) -> Option<bool> {
    Some(*condition.value.as_ref()?.to_i64().first()? != 0)
}

/// Returns how often a loop runs, if that follows from its trip count and from its conditions before
/// and after an iteration.
pub fn iteration_count(
    trip_count: Option<&Fact>,
    first: Option<&Fact>,
    next: &Fact,
) -> Option<usize> {
    let never_stops = first.map_or(Some(true), truth)? && truth(next)?;
    let count = *trip_count?.value.as_ref()?.to_i64().first()?;
    never_stops.then_some(count.max(0) as usize)
}

/// Returns the fact of a scan output, from that of its rows.
pub fn stacked(row: &Fact, count: Option<usize>) -> Fact {
    row.with_shape([count.into()].into_iter().chain(row.shape.iter().copied()))
}

fn infer_assume(ctx: &InferenceContext) -> Result<Vec<Fact>> {
    if let Ok(condition) = ctx.value(1) {
        let assumed = ctx.node.flag("value");
        ensure!(
            condition.to_i64().iter().all(|&on| (on != 0) == assumed),
            "for this input the model takes a branch of an If that it does not take for usual \
             ones; avoid such inputs, or their shape"
        );
    }
    Ok(vec![ctx.input(0).like()])
}

/// Indexes an axis of size 1 with 0 if the assumption holds, and otherwise with 1, which fails in
/// any engine.
fn assume_body(node: &Node, b: &Builder) -> Result<Vec<String>> {
    let [result, condition] = node.first_inputs();
    let actual = b.reshape(&b.cast(condition, DType::Int64), &b.ints(&[]));
    let assumed = b.int(node.flag("value").into());
    let mismatch = b.op("Abs", &[&b.sub(&actual, &assumed)]);
    Ok(vec![b.gather(&b.unsqueeze(result, &[0]), &mismatch, 0)])
}
