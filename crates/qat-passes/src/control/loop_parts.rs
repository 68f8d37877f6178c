//! A Loop node taken apart, so that states and scan outputs can be added to it.

use anyhow::Result;
use qat_graph::operators::control::LoopLayout;
use qat_graph::operators::tape;
use qat_graph::{Builder, DType, Fact, Graph, Node, ValueInfo};

use super::subgraph;

/// The parts of a Loop.
pub struct LoopParts {
    /// The most iterations, or an empty name if there is no limit.
    pub trip_count: String,
    /// Whether the first iteration runs, or an empty name if it does.
    pub condition: String,
    /// The body. Its inputs are only the iteration and the condition, and its one output is the next
    /// condition.
    pub body: Graph,
    /// The values that each iteration hands to the next.
    pub states: Vec<State>,
    /// The values that are stacked over all iterations.
    pub scanned: Vec<Scanned>,
}

/// A value that each iteration hands to the next.
pub struct State {
    /// Its value before the loop.
    pub initial: String,
    /// Its value at the start of the body.
    pub current: ValueInfo,
    /// Its value at the end of the body.
    pub next: ValueInfo,
    /// Its value after the loop, or an empty name.
    pub last: String,
}

/// A scan output.
pub struct Scanned {
    /// What the body gives in each iteration.
    pub row: ValueInfo,
    /// The stack of those after the loop, or an empty name.
    pub stack: String,
}

impl LoopParts {
    /// Starts a loop whose body is empty, and has this name for the iteration.
    pub fn new(b: &Builder, trip_count: &str, iteration: &str) -> Self {
        let condition = ValueInfo::fixed(&b.fresh("condition"), DType::Bool, &[]);
        let next_condition = ValueInfo::fixed(&b.fresh("condition"), DType::Bool, &[]);
        let body = Graph {
            nodes: vec![Node::new(
                "Identity",
                &[&condition.name],
                &[&next_condition.name],
            )],
            inputs: vec![ValueInfo::fixed(iteration, DType::Int64, &[]), condition],
            outputs: vec![next_condition],
            ..Graph::default()
        };
        Self {
            trip_count: trip_count.into(),
            condition: String::new(),
            body,
            states: Vec::new(),
            scanned: Vec::new(),
        }
    }

    /// Takes a Loop apart.
    pub fn of(node: &Node) -> Result<Self> {
        let layout = LoopLayout::of(node)?;
        let output = |index| node.output(index).unwrap_or_default().to_owned();
        let state = |index: usize| State {
            initial: node.inputs[index + 2].clone(),
            current: layout.states()[index].clone(),
            next: layout.next_states()[index].clone(),
            last: output(index),
        };
        let scanned = |(index, row): (usize, &ValueInfo)| Scanned {
            row: row.clone(),
            stack: output(layout.state_count + index),
        };
        let mut body = layout.body.clone();
        body.inputs.truncate(2);
        body.outputs.truncate(1);
        Ok(Self {
            trip_count: node.input(0).unwrap_or_default().into(),
            condition: node.input(1).unwrap_or_default().into(),
            body,
            states: (0..layout.state_count).map(state).collect(),
            scanned: layout
                .scan_outputs()
                .iter()
                .enumerate()
                .map(scanned)
                .collect(),
        })
    }

    /// Returns the body's name for the number of the iteration.
    pub fn iteration(&self) -> &str {
        &self.body.inputs[0].name
    }

    /// Makes each iteration record a value of the body, and returns the tape. The builder gets the
    /// empty tape, which must come before the loop.
    pub fn record(&mut self, b: &Builder, value: &str, fact: &Fact) -> String {
        let [current, next, last] = std::array::from_fn(|_| b.fresh("tape"));
        self.body
            .nodes
            .push(Node::new(tape::RECORD, &[&current, value], &[&next]));
        self.states.push(State {
            initial: tape::write_new(b, fact),
            current: ValueInfo::untyped(&current),
            next: ValueInfo::untyped(&next),
            last: last.clone(),
        });
        last
    }

    /// Puts the Loop together.
    pub fn into_node(self) -> Node {
        let mut body = self.body;
        let mut node = Node::new("Loop", &[&self.trip_count, &self.condition], &[]);
        for state in self.states {
            node.inputs.push(state.initial);
            body.inputs.push(state.current);
            body.outputs.push(state.next);
            node.outputs.push(state.last);
        }
        for scanned in self.scanned {
            body.outputs.push(scanned.row);
            node.outputs.push(scanned.stack);
        }
        node.with("body", subgraph("body", body))
    }
}
