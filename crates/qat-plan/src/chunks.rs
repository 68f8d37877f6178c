//! Runs a language model's last product and its loss on a chunk of the tokens at a time.
//!
//! The logits have a row for each token, as long as the vocabulary, and so has their gradient. Each
//! row depends on its own token alone. So the steps that touch such rows can run chunk by chunk,
//! forward and backward, and the whole matrix is never stored.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;

use qat_expr::chain::Slot;
use qat_graph::operators::divergence::{KL_DIVERGENCE, KL_DIVERGENCE_GRAD};
use qat_graph::operators::packed::DEQUANTIZE_PACKED_GRAD;
use qat_graph::operators::{self, Role};
use qat_graph::{Fact, Node, Tensor};

use crate::plan::Plan;
use crate::step::Step;
use crate::uses::Uses;

const LOSSES: [&str; 4] = [
    "qat.CrossEntropy",
    "qat.CrossEntropyGrad",
    KL_DIVERGENCE,
    KL_DIVERGENCE_GRAD,
];

/// The sizes of the chunks.
#[derive(Clone, Copy, Debug)]
pub struct ChunkLimits {
    /// The most logits in a chunk, unless that would leave it fewer than `min_rows`.
    pub max_elements: usize,
    /// The rows that a chunk may always have. Each chunk reads the whole weight.
    pub min_rows: usize,
}

/// What a step makes of one chunk.
#[derive(Clone, Copy, PartialEq)]
enum Part {
    /// Those rows of its result.
    Rows,
    /// One addend of its result, as of a weight's gradient.
    Addend,
}

/// How a step takes part.
struct Member {
    /// How many of its first operands may have a row for each token. It reads the others whole.
    sliced_operands: usize,
    part: Part,
}

/// The steps that run in chunks.
struct Region {
    rows: usize,
    classes: usize,
    /// The members, by their positions in the plan.
    members: BTreeMap<usize, Member>,
    /// The results that only members read.
    inner: HashSet<Slot>,
}

impl Plan {
    /// Cuts the steps around the first loss with too many logits into chunks, if nothing else needs
    /// those logits. The plan must have its backward steps marked, and must not be fused yet.
    pub fn chunk_loss(&mut self, limits: ChunkLimits) {
        let uses = Uses::of(self);
        let chunk_rows =
            |region: &Region| (limits.max_elements / region.classes).max(limits.min_rows);
        let losses = self.steps.iter().filter(|step| step.node.is_any(&LOSSES));
        let Some(region) = losses
            .filter_map(|step| Region::around(self, &uses, step.operand(0)?))
            .find(|region| region.rows > chunk_rows(region))
        else {
            return;
        };
        let Some(is_needed) = region.prerequisites(self, &uses) else {
            return;
        };
        let count = region.rows.div_ceil(chunk_rows(&region));
        let steps = std::mem::take(&mut self.steps);
        let others = |needed: bool| {
            let is_wanted = |index: &usize| is_needed[*index] == needed;
            let indices = (0..steps.len()).filter(|index| !region.members.contains_key(index));
            indices
                .filter(is_wanted)
                .map(|index| steps[index].clone())
                .collect::<Vec<_>>()
        };
        self.steps = others(true);
        let mut writer = ChunkWriter {
            plan: self,
            region: &region,
            steps: &steps,
            results: BTreeMap::new(),
        };
        for chunk in 0..count {
            writer.write_chunk(chunk * region.rows / count..(chunk + 1) * region.rows / count);
        }
        writer.join_results();
        self.steps.extend(others(false));
        self.mark_liveness();
    }
}

impl Region {
    /// Finds every step that touches these logits or another matrix like them. Returns `None` if one
    /// cannot run in chunks.
    fn around(plan: &Plan, uses: &Uses, logits: Slot) -> Option<Self> {
        let classes = plan.shape(logits).pop().filter(|&classes| classes > 1)?;
        let mut region = Self {
            rows: plan.values[logits].count()? / classes,
            classes,
            members: BTreeMap::new(),
            inner: HashSet::new(),
        };
        let mut pending = vec![logits];
        while let Some(slot) = pending.pop() {
            if uses.is_output[slot] {
                return None;
            }
            if !region.inner.insert(slot) {
                continue;
            }
            for &index in uses.readers[slot].iter().chain([&uses.makers[slot]?]) {
                let step = &plan.steps[index];
                let member = region.member(plan, step)?;
                if step
                    .reads()
                    .skip(member.sliced_operands)
                    .any(|read| read == slot)
                {
                    return None;
                }
                let sliced = step.reads().take(member.sliced_operands);
                let result = (member.part == Part::Rows).then_some(step.results[0]);
                pending.extend(
                    sliced
                        .chain(result)
                        .filter(|&slot| region.is_wide(plan, slot)),
                );
                region.members.insert(index, member);
            }
        }
        region.add_linear_readers(plan, uses);
        Some(region)
    }

    fn is_wide(&self, plan: &Plan, slot: Slot) -> bool {
        plan.shape(slot).last() == Some(&self.classes)
            && plan.values[slot].count() == Some(self.rows * self.classes)
    }

    /// Returns how a step that touches a wide value would take part, if it can.
    fn member(&self, plan: &Plan, step: &Step) -> Option<Member> {
        let &[result] = step.results.as_slice() else {
            return None;
        };
        let node = &step.node;
        let rank = |index: usize| {
            step.operand(index)
                .map_or(0, |slot| plan.values[slot].rank())
        };
        let is_one_row = |slot: Slot| plan.shape(slot).iter().rev().skip(1).all(|&size| size == 1);
        let is_wide = |slot: Slot| self.is_wide(plan, slot);
        let reads_wide = is_wide(step.operand(0)?);
        let (fits, sliced_operands, part) = match node.kind().as_str() {
            "MatMul" => (rank(1) == 2, 1, Part::Rows),
            "Gemm" => {
                let sums_rows = node.flag("transA") && !node.flag("transB");
                let has_rows = plan.shape(step.operand(0)?)[0] == self.rows;
                (
                    sums_rows && has_rows && step.operand(2).is_none(),
                    2,
                    Part::Addend,
                )
            }
            "qat.SumToShape" => (reads_wide && is_one_row(result), 1, Part::Addend),
            kind if LOSSES.contains(&kind) => {
                let class_axis = plan.ctx(step).axis(-1).ok()?;
                (reads_wide && class_axis + 1 == rank(0), 3, Part::Rows)
            }
            _ => match operators::role(node) {
                Role::Reshape => (reads_wide && is_wide(result), 1, Part::Rows),
                Role::Elementwise => {
                    let fits =
                        |slot: Slot| is_one_row(slot) || plan.shape(slot) == plan.shape(result);
                    let is_plain = !node.op_type.starts_with("FakeQuant");
                    (is_plain && step.reads().all(fits), usize::MAX, Part::Rows)
                }
                _ => return None,
            },
        };
        fits.then_some(Member {
            sliced_operands,
            part,
        })
    }

    /// Takes in the steps that turn a weight's gradient into that of its scales. They are linear, and
    /// their result is far smaller to add up.
    fn add_linear_readers(&mut self, plan: &Plan, uses: &Uses) {
        let addends = (self.members.iter()).filter(|(_, member)| member.part == Part::Addend);
        let mut pending: Vec<Slot> = addends.map(|(&at, _)| plan.steps[at].results[0]).collect();
        while let Some(slot) = pending.pop() {
            if let Some(reader) = uses.only_reader(slot)
                && plan.steps[reader]
                    .node
                    .is_any(&["Transpose", DEQUANTIZE_PACKED_GRAD])
            {
                let member = Member {
                    sliced_operands: 0,
                    part: Part::Addend,
                };
                self.members.insert(reader, member);
                self.inner.insert(slot);
                pending.push(plan.steps[reader].results[0]);
            }
        }
    }

    /// Returns which steps must run before the first chunk, or `None` if one of them needs a result
    /// of all chunks.
    fn prerequisites(&self, plan: &Plan, uses: &Uses) -> Option<Vec<bool>> {
        let mut is_needed = vec![false; plan.steps.len()];
        for (index, step) in plan.steps.iter().enumerate().rev() {
            let is_member = self.members.contains_key(&index);
            if is_member && is_needed[index] {
                return None;
            }
            if is_member || is_needed[index] {
                let outer = step.reads().filter(|slot| !self.inner.contains(slot));
                for maker in outer.filter_map(|slot| uses.makers[slot]) {
                    is_needed[maker] = true;
                }
            }
        }
        Some(is_needed)
    }
}

/// Appends the steps of each chunk to a plan. Within a chunk, the rows are the first of at most two
/// axes.
struct ChunkWriter<'a> {
    plan: &'a mut Plan,
    region: &'a Region,
    /// The steps as they were.
    steps: &'a [Step],
    /// For each member whose result others read, its rows of each chunk or their sum so far.
    results: BTreeMap<usize, Vec<Slot>>,
}

impl ChunkWriter<'_> {
    fn write_chunk(&mut self, rows: Range<usize>) {
        // What stands for each of the region's results in this chunk.
        let mut parts: HashMap<Slot, Slot> = HashMap::new();
        for (&index, member) in &self.region.members {
            let step = &self.steps[index];
            let result = step.results[0];
            if operators::role(&step.node) == Role::Reshape {
                parts.extend(step.operand(0).map(|slot| (result, parts[&slot])));
                continue;
            }
            let mut operands = Vec::new();
            for (position, slot) in step.reads().enumerate() {
                let is_elementwise = member.sliced_operands == usize::MAX;
                operands.push(match parts.get(&slot) {
                    Some(&part) => part,
                    None if is_elementwise => self.as_row(slot, step),
                    None if position < member.sliced_operands => self.sliced(slot, &rows, step),
                    None => slot,
                });
            }
            let shape = match member.part {
                Part::Rows => self.shape_with_rows(result, rows.len()),
                Part::Addend => self.plan.shape(result),
            };
            let mut node = step.node.clone();
            if node.int("axis").is_some() {
                node = node.with("axis", 1);
            }
            let part = self.push(node, &operands, result, &shape, step);
            parts.insert(result, part);
            if !self.region.inner.contains(&result) {
                self.collect(index, part);
            }
        }
    }

    /// Keeps a chunk's part of a member's result, or adds it to the earlier ones.
    fn collect(&mut self, index: usize, mut part: Slot) {
        let mut parts = self.results.remove(&index).unwrap_or_default();
        if self.region.members[&index].part == Part::Addend
            && let Some(sum) = parts.pop()
        {
            let shape = self.plan.shape(sum);
            part = self.push(node("Add"), &[sum, part], sum, &shape, &self.steps[index]);
        }
        parts.push(part);
        self.results.insert(index, parts);
    }

    /// Gives the steps after the region the values that they read.
    fn join_results(&mut self) {
        for (index, parts) in std::mem::take(&mut self.results) {
            let step = &self.steps[index];
            let result = step.results[0];
            let joined = match parts[..] {
                [sum] => sum,
                _ => {
                    let shape = self.shape_with_rows(result, self.region.rows);
                    self.push(node("Concat").with("axis", 0), &parts, result, &shape, step)
                }
            };
            let shape = self.plan.shape(result);
            self.reshaped(joined, &shape, step);
            if let Some(last) = self.plan.steps.last_mut() {
                last.results = vec![result];
            }
        }
    }

    /// Returns the shape of so many rows of a value. One with a number for each row is a vector.
    fn shape_with_rows(&self, slot: Slot, rows: usize) -> Vec<usize> {
        let mut shape = self.plan.shape(slot);
        let has_last_axis = shape.iter().rev().skip(1).product::<usize>() == self.region.rows;
        let row_length = shape.pop().filter(|_| has_last_axis);
        [rows].into_iter().chain(row_length).collect()
    }

    /// Returns some rows of a value from outside the region.
    fn sliced(&mut self, slot: Slot, rows: &Range<usize>, reader: &Step) -> Slot {
        let flat = self.reshaped(slot, &self.shape_with_rows(slot, self.region.rows), reader);
        let [start, end] = [rows.start, rows.end].map(|bound| self.constant(&[bound]));
        let shape = self.shape_with_rows(slot, rows.len());
        self.push(node("Slice"), &[flat, start, end], slot, &shape, reader)
    }

    /// Returns a value that is the same for every row, such as a bias, as a vector.
    fn as_row(&mut self, slot: Slot, reader: &Step) -> Slot {
        let shape = self.plan.shape(slot);
        if shape.len() <= 1 {
            return slot;
        }
        self.reshaped(slot, &shape[shape.len() - 1..], reader)
    }

    fn reshaped(&mut self, slot: Slot, shape: &[usize], origin: &Step) -> Slot {
        let sizes = self.constant(shape);
        self.push(node("Reshape"), &[slot, sizes], slot, shape, origin)
    }

    fn constant(&mut self, values: &[usize]) -> Slot {
        let values: Vec<i64> = values.iter().map(|&value| value as i64).collect();
        self.plan.add_value(Fact::constant(Tensor::vector(&values)))
    }

    /// Appends a step in the same pass as `origin`. Its result has the type of `like`.
    fn push(
        &mut self,
        node: Node,
        operands: &[Slot],
        like: Slot,
        shape: &[usize],
        origin: &Step,
    ) -> Slot {
        let fact = Fact::fixed(self.plan.values[like].dtype, shape);
        let result = self.plan.add_value(fact);
        self.plan.steps.push(Step {
            is_backward: origin.is_backward,
            ..Step::new(node, operands.iter().copied().map(Some), vec![result])
        });
        result
    }
}

fn node(kind: &str) -> Node {
    Node::new(kind, &[], &[])
}

#[cfg(test)]
mod tests {
    use qat_graph::{Builder, DType, Graph, ValueInfo};

    use super::*;

    /// Returns the size of the largest result in the plan of a head with 50 classes, on 40 tokens.
    fn largest_result(returns_logits: bool) -> usize {
        let b = Builder::default();
        let logits = b.op("MatMul", &["h", "w"]);
        let axis = [("axis", 2.into())];
        let terms = b.op_with("qat.CrossEntropy", &[&logits, "labels"], &axis);
        let dy = b.op_with("qat.CrossEntropyGrad", &[&logits, "labels", "dy"], &axis);
        let dh = b.op("MatMul", &[&dy, &b.transpose("w", &[1, 0])]);
        let mut outputs = vec![b.sum_all(&terms), dh];
        outputs.extend(returns_logits.then_some(logits));
        let shapes: [&[usize]; 4] = [&[4, 10, 3], &[3, 50], &[4, 10], &[4, 10]];
        let types = [DType::Float32, DType::Float32, DType::Int64, DType::Float32];
        let inputs = ["h", "w", "labels", "dy"]
            .into_iter()
            .zip(types)
            .zip(shapes);
        let graph = Graph {
            nodes: b.take_nodes(),
            inputs: (inputs.map(|((name, dtype), shape)| ValueInfo::fixed(name, dtype, shape)))
                .collect(),
            outputs: (outputs
                .iter()
                .map(|name| ValueInfo::new(name, DType::Float32, [])))
            .collect(),
            ..Graph::default()
        };
        let mut plan = Plan::new(&graph, &shapes).unwrap();
        plan.mark_backward(|output| output == 1);
        plan.chunk_loss(ChunkLimits {
            max_elements: 500,
            min_rows: 1,
        });
        let results = plan.steps.iter().flat_map(|step| &step.results);
        results
            .filter_map(|&slot| plan.values[slot].count())
            .max()
            .unwrap()
    }

    #[test]
    fn no_more_logits_than_a_chunks_are_stored_unless_they_are_an_output() {
        assert_eq!(largest_result(false), 500);
        assert_eq!(largest_result(true), 2000);
    }
}
