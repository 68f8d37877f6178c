//! Replaces a Loop by a region. A Scan becomes a Loop first.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use indexmap::IndexSet;
use qat_graph::operators::control::{check_depth, subgraphs};
use qat_graph::operators::region;
use qat_graph::{Builder, DType, LOOP_END, Node, Tensor, UseDef, ValueInfo, normalize_axis};

use super::Flattener;
use crate::control::{LoopParts, Scanned, State};

/// The sizes that change from one iteration to the next, each as a state's position and an axis.
type VaryingSizes = BTreeSet<(usize, usize)>;

impl Flattener<'_> {
    pub(super) fn add_loop(&mut self, node: &Node) -> Result<()> {
        check_depth(node)?;
        // An attempt takes a size to stay as it is before the loop, until the body shows otherwise.
        let mut varying = VaryingSizes::new();
        loop {
            let before = self.clone();
            let found = self.attempt_loop(node, &varying)?;
            if found.is_empty() {
                return Ok(());
            }
            *self = before;
            varying.extend(found);
        }
    }

    /// Adds the region of a Loop, and returns the further sizes that turn out to vary.
    fn attempt_loop(&mut self, node: &Node, varying: &VaryingSizes) -> Result<VaryingSizes> {
        let body = self.open(subgraphs(node)?[0])?;
        let mut parts = LoopParts::of(&node.clone().with("body", body))?;
        let (lists, states): (Vec<State>, Vec<State>) = std::mem::take(&mut parts.states)
            .into_iter()
            .partition(|state| self.sequences.contains_key(&state.initial));
        let initial: Vec<String> = states
            .iter()
            .map(|state| self.entered(&state.initial))
            .collect::<Result<_>>()?;
        let depth = self.regions.len();
        let token = self.start_loop(node, &parts)?;
        for (index, (state, initial)) in states.iter().zip(&initial).enumerate() {
            let axes = varying
                .iter()
                .filter(|size| size.0 == index)
                .map(|size| size.1);
            let carry = Node::new(region::CARRY, &[initial, &token], &[&state.current.name])
                .with("index", index)
                .with("varying", &Vec::from_iter(axes)[..]);
            self.push_at(carry, depth + 1)?;
        }
        let use_def = UseDef::new(&parts.body);
        for list in &lists {
            let (origin, _) = use_def.trace_back(&list.next.name, |node| node.is("Identity"));
            self.carry_sequence(list, origin == list.current.name);
        }
        self.add_all(&parts.body.nodes)?;

        let mut found = VaryingSizes::new();
        for (index, state) in states.iter().enumerate() {
            let current = self.fact(&state.current.name)?;
            let either = current.either(self.fact(&state.next.name)?);
            let either = either.with_context(|| format!("its state '{}'", state.current.name))?;
            let axes =
                (0..current.rank()).filter(|&axis| either.shape[axis] != current.shape[axis]);
            found.extend(axes.map(|axis| (index, axis)));
        }
        let mut end = Node::new(LOOP_END, &[&token, &parts.body.outputs[0].name], &[]);
        end.name.clone_from(&node.name);
        end.inputs.extend(initial);
        for state in &states {
            end.inputs.push(state.next.name.clone());
            end.outputs.push(self.named(&state.last));
        }
        for scanned in &parts.scanned {
            end.inputs.push(scanned.row.name.clone());
            end.outputs.push(self.named(&scanned.stack));
        }
        // What the iterations append to a sequence is a scan output too.
        let mut appended = Vec::new();
        for list in &lists {
            let rows = self.appended_in_iteration(list)?;
            appended.push(rows.map(|rows| {
                end.inputs.push(rows);
                end.outputs.push(self.b.fresh(&list.last));
                end.outputs[end.outputs.len() - 1].clone()
            }));
        }
        self.regions.pop();
        if !end.outputs.is_empty() {
            self.push_at(end.with("states", states.len()), depth)?;
        }
        for (list, stack) in lists.iter().zip(appended) {
            self.finish_sequence(list, stack)?;
        }
        Ok(found)
    }

    /// Opens a loop's region, defines the iteration and the condition in it, and returns its token.
    fn start_loop(&mut self, node: &Node, parts: &LoopParts) -> Result<String> {
        // Through these, all of the region depends on the data that any of it reads.
        let mut reads = IndexSet::new();
        for name in node.reads() {
            match self.sequences.get(name) {
                Some(sequence) => reads.extend(sequence.sources()),
                None => reads.extend([name.to_owned()]),
            }
        }
        reads.retain(|name| self.depths.contains_key(name));
        let token = self.b.fresh("loop");
        let iteration = self.b.fresh("iteration");
        let mut start = Node::new(region::LOOP_START, &[], &[&token, &iteration]);
        for name in [&parts.trip_count, &parts.condition]
            .into_iter()
            .chain(&reads)
        {
            start.inputs.push(self.entered(name)?);
        }
        self.push_at(start, self.regions.len() + 1)?;
        self.begin_region(node, &token);

        // Exporters declare each as a scalar or as a vector of one element.
        let as_declared = |b: &Builder, info: &ValueInfo, scalar: &str| {
            let rank = info.shape.as_ref().map_or(0, Vec::len);
            b.define(
                &info.name,
                &b.unsqueeze(scalar, &Vec::from_iter(0..rank as i64)),
            );
        };
        self.write(|b| {
            as_declared(b, &parts.body.inputs[0], &iteration);
            let runs = b.constant(Tensor::from_integers(DType::Bool, &[], vec![1]));
            as_declared(b, &parts.body.inputs[1], &runs);
        })?;
        Ok(token)
    }

    /// Adds a Scan as a Loop that gathers a row of each scan input.
    pub(super) fn add_scan(&mut self, node: &Node) -> Result<()> {
        let body = subgraphs(node)?[0];
        let scan_count = node.int("num_scan_inputs").unwrap_or(0);
        let state_count = usize::try_from(node.inputs.len() as i64 - scan_count).ok();
        let state_count = state_count.filter(|&count| {
            count < node.inputs.len()
                && body.inputs.len() == node.inputs.len()
                && body.outputs.len() >= count.max(node.outputs.len())
        });
        let state_count = state_count.context("its inputs and outputs do not fit its body")?;
        let setting = |name: &str, index: usize| {
            let given = node.ints(name).and_then(|values| values.get(index));
            given.copied().unwrap_or(0)
        };
        let scanned_inputs = &node.inputs[state_count..];
        let mut axes = Vec::new();
        let mut lengths = BTreeSet::new();
        for (index, name) in scanned_inputs.iter().enumerate() {
            let fact = self.fact(name)?;
            let axis = fact.axis(setting("scan_input_axes", index))?;
            axes.push(axis as i64);
            lengths.extend(fact.shape[axis].known());
        }
        ensure!(
            lengths.len() <= 1,
            "its scan inputs have the lengths {lengths:?}"
        );

        let b = self.b;
        let count = self.write(|b| b.gather(&b.shape(&scanned_inputs[0]), &b.int(axes[0]), 0))?;
        let mut parts = LoopParts::new(b, &count, &b.fresh("iteration"));
        for (index, row) in body.inputs[state_count..].iter().enumerate() {
            let position = match setting("scan_input_directions", index) {
                0 => parts.iteration().to_owned(),
                _ => b.sub(&b.int(-1), parts.iteration()),
            };
            let gather = Node::new("Gather", &[&scanned_inputs[index], &position], &[&row.name]);
            b.push(gather.with("axis", axes[index]));
        }
        parts.body.nodes.extend(b.take_nodes());
        parts.body.nodes.extend(body.nodes.iter().cloned());
        parts.body.initializers.clone_from(&body.initializers);
        let output = |index| node.output(index).unwrap_or_default();
        parts.states.extend((0..state_count).map(|index| State {
            initial: node.inputs[index].clone(),
            current: body.inputs[index].clone(),
            next: body.outputs[index].clone(),
            last: output(index).into(),
        }));
        let rows = &body.outputs[state_count..];
        let stacks: Vec<String> = rows.iter().map(|_| b.fresh("stack")).collect();
        parts
            .scanned
            .extend(rows.iter().zip(&stacks).map(|(row, stack)| Scanned {
                row: row.clone(),
                stack: stack.clone(),
            }));
        let as_loop = Node {
            name: node.name.clone(),
            ..parts.into_node()
        };
        self.add_loop(&as_loop)?;
        let tokens = as_loop
            .output(0)
            .and_then(|id| self.control.tokens.remove(id));
        self.control
            .tokens
            .extend(tokens.map(|tokens| (output(0).into(), tokens)));

        for (index, stack) in stacks.iter().enumerate() {
            let rank = self.fact(stack)?.rank();
            let axis = normalize_axis(setting("scan_output_axes", index), rank)?;
            let result = self.named(output(state_count + index));
            self.write(|b| {
                let ordered = match setting("scan_output_directions", index) {
                    0 => stack.clone(),
                    _ => {
                        let [start, end, axis, step] =
                            [-1, i64::MIN, 0, -1].map(|bound| b.ints(&[bound]));
                        b.op("Slice", &[stack, &start, &end, &axis, &step])
                    }
                };
                b.define(&result, &b.move_axis(&ordered, rank, 0, axis));
            })?;
        }
        Ok(())
    }
}
