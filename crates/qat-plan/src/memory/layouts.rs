//! Gives each value its strides, in the order of the steps, and lets layers take over the chains
//! that follow them.

use std::cmp::Reverse;
use std::collections::HashMap;

use qat_expr::chain::{Chain, Kind, Read, Slot, Store};
use qat_graph::Node;
use qat_graph::operators::slice::{self, Span};
use qat_graph::operators::{self, Role, reshape};

use super::strides::{ending_in, order_of, row_major};
use super::{Element, Memory, View, dense_strides, takes_slices};
use crate::attention::{ScorePass, ScoreSink};
use crate::fusion::Fusions;
use crate::plan::Plan;
use crate::step::{Operand, Step};
use crate::uses::Uses;

/// The most results of a fold in an epilogue. Each task of a layer keeps its own copy of them.
const MAX_FOLDED_RESULTS: usize = 1 << 13;
/// The longest row that a GEMM hands to its epilogue whole.
const MAX_GEMM_ROW_LENGTH: usize = 1 << 10;

/// Rewrites the plan's steps, and returns their views and orders. The arena is still empty.
pub fn assign(plan: &mut Plan, limits: Fusions) -> Memory {
    finish_gradients_early(plan);
    let uses = Uses::of(plan);
    let steps = std::mem::take(&mut plan.steps);
    let views = (0..plan.values.len()).map(|slot| {
        let shape = plan.shape(slot);
        let element = Element::of(Kind::of(plan.values[slot].dtype));
        View {
            storage: slot,
            part_start: None,
            element,
            strides: dense_strides(&shape, &row_major(shape.len())),
            shape,
        }
    });
    let views = views.collect();
    let mut layouts = Layouts {
        plan,
        limits,
        uses,
        views,
        placed: Vec::new(),
        layers: HashMap::new(),
        copies: HashMap::new(),
    };
    for step in steps {
        layouts.place(step);
    }
    for output in 0..layouts.plan.outputs.len() {
        layouts.plan.outputs[output] = layouts.dense(layouts.plan.outputs[output]);
    }

    let Layouts { views, placed, .. } = layouts;
    let mut orders = Vec::new();
    let mut is_sliced = Vec::new();
    for OrderedStep {
        step,
        order,
        sliced,
    } in placed.into_iter().flatten()
    {
        plan.steps.push(step);
        orders.push(order);
        is_sliced.push(sliced);
    }
    Memory {
        views,
        orders,
        is_sliced,
        offsets: Vec::new(),
        arena_bytes: 0,
        dying: Vec::new(),
    }
}

/// Moves each chain that finishes a gradient up to just after the last step that it reads.
///
/// The training graph masks the weights' gradients at its very end, which would keep a second copy
/// of each until then.
fn finish_gradients_early(plan: &mut Plan) {
    let uses = Uses::of(plan);
    let mut places: Vec<usize> = Vec::new();
    for (index, step) in plan.steps.iter().enumerate() {
        let finishes_gradient = step.is_backward
            && step.chain().is_some()
            && step.results.iter().any(|&slot| uses.is_output[slot]);
        let ready = step
            .reads()
            .filter_map(|slot| uses.makers[slot])
            .map(|maker| places[maker])
            .max();
        places.push(if finishes_gradient {
            ready.unwrap_or(index)
        } else {
            index
        });
    }
    let mut steps: Vec<_> = places
        .into_iter()
        .zip(std::mem::take(&mut plan.steps))
        .collect();
    // The sort is stable, so steps with one place keep their order.
    steps.sort_by_key(|(place, _)| *place);
    plan.steps = steps.into_iter().map(|(_, step)| step).collect();
}

/// A step of the new plan, with its entries of [`Memory::orders`] and [`Memory::is_sliced`].
struct OrderedStep {
    step: Step,
    order: Vec<usize>,
    sliced: bool,
}

/// The state of laying one plan out.
struct Layouts<'a> {
    plan: &'a mut Plan,
    limits: Fusions,
    /// The uses in the plan as it was given.
    uses: Uses,
    views: Vec<View>,
    /// The steps so far, with `None` where a layer has moved down.
    placed: Vec<Option<OrderedStep>>,
    /// The position of each layer that could still take a chain, by its result.
    layers: HashMap<Slot, usize>,
    /// The copies so far, by the value that they copy and their order of axes.
    copies: HashMap<(Slot, Vec<usize>), Slot>,
}

impl Layouts<'_> {
    /// Adds the next step, after any copies that it needs. A step that becomes a view is dropped.
    fn place(&mut self, mut step: Step) {
        let has_elements = step
            .touched()
            .all(|slot| !self.views[slot].shape.contains(&0));
        if let Some(chain) = step.chain().cloned() {
            let placed = match self.as_epilogue(&chain) {
                Some(layer) => layer,
                None => OrderedStep {
                    order: self.order_for(&chain),
                    step,
                    sliced: true,
                },
            };
            self.push(placed);
        } else if step.layer().is_some() {
            let order = self.prepare_layer(&mut step);
            self.layers.insert(step.results[0], self.placed.len());
            self.push(OrderedStep {
                step,
                order,
                sliced: true,
            });
        } else if let Some(pass) = step.score_pass() {
            self.order_like_heads(pass);
            self.push(OrderedStep {
                step,
                order: Vec::new(),
                sliced: true,
            });
        } else if has_elements && let Some(view) = self.view(&step) {
            self.views[step.results[0]] = view;
        } else if has_elements && let Some(parts) = self.split_views(&step) {
            for (&slot, view) in step.results.iter().zip(parts) {
                self.views[slot] = view;
            }
        } else if let Some(count) = self.operands_in_any_order(&step, has_elements) {
            self.place_in_any_order(step, count);
        } else {
            let sliced = has_elements && step.fused.is_none() && takes_slices(&step.node);
            if sliced && step.node.op_type.starts_with("CrossEntropy") {
                self.prepare_loss(&mut step);
            } else {
                self.make_operands_dense(&mut step, 0);
            }
            self.push(OrderedStep {
                step,
                order: Vec::new(),
                sliced,
            });
        }
    }

    /// Lays the results of a pass's MatMuls out like its queries or keys, so that joining their heads
    /// again is a view.
    fn order_like_heads(&mut self, pass: &ScorePass) {
        let Some(source) = pass.sources.first() else {
            return;
        };
        let rank = pass.chain.shape.len();
        let like = &self.views[source.factors[usize::from(pass.keeps_keys)].slot];
        let mut strides = like.strides[..rank - 2].to_vec();
        strides.push(like.strides[rank - 2 + usize::from(pass.keeps_keys)]);
        let mut order = row_major(rank - 1);
        order.sort_by_key(|&axis| Reverse(strides[axis]));
        order.push(rank - 1);
        for (sink, write) in pass.sinks.iter().zip(&pass.chain.writes) {
            if let ScoreSink::MatMul { is_left, .. } = *sink {
                let view = &mut self.views[write.slot];
                let mut shape = view.shape.clone();
                // With the scores on the right, the result has its features before its tokens.
                let features = rank - 1 - usize::from(is_left);
                shape.swap(features, rank - 1);
                view.strides = dense_strides(&shape, &order);
                view.strides.swap(features, rank - 1);
            }
        }
    }

    /// If a step's kernel takes its axes in any order, returns how many operands must share that.
    fn operands_in_any_order(&self, step: &Step, has_elements: bool) -> Option<usize> {
        if step.fused.is_some() {
            return None;
        }
        if step.node.is("Concat") {
            return has_elements.then_some(step.operands.len());
        }
        // The other operands of a Resize are constants, and may be empty.
        let is_filled =
            |slot: Slot| self.plan.values[slot].dtype.is_float() && !self.plan.is_empty(slot);
        let is_resize = step.node.is_any(&["Resize", "qat.ResizeGrad"]);
        (is_resize && is_filled(step.operand(0)?) && is_filled(step.results[0])).then_some(1)
    }

    /// Adds a step whose result and first `count` operands lie in the order of the largest of those.
    fn place_in_any_order(&mut self, mut step: Step, count: usize) {
        let views = step.reads().take(count).map(|slot| &self.views[slot]);
        let largest = views.max_by_key(|view| view.bytes()).and_then(View::order);
        let result = &mut self.views[step.results[0]];
        let order = largest.unwrap_or_else(|| row_major(result.shape.len()));
        result.strides = dense_strides(&result.shape, &order);
        for index in 0..count {
            self.replace_operand(&mut step, index, |_| order.clone());
        }
        self.push(OrderedStep {
            step,
            order,
            sliced: true,
        });
    }

    /// Gives a loss its logits with the classes last. Their gradient lies the same way.
    fn prepare_loss(&mut self, step: &mut Step) {
        let class_axis = self.plan.ctx(step).axis(1).ok();
        self.replace_operand(step, 0, |rank| ending_in(rank, class_axis.as_slice()));
        self.make_operands_dense(step, 1);
        if step.node.is("qat.CrossEntropyGrad") {
            let logits = step.reads().next().unwrap_or_default();
            self.views[step.results[0]].strides = self.views[logits].strides.clone();
        }
    }

    /// Makes the operands from position `first` on row-major.
    fn make_operands_dense(&mut self, step: &mut Step, first: usize) {
        for index in first..step.operands.len() {
            self.replace_operand(step, index, row_major);
        }
    }

    /// Appends a step, and gives the results of its chain their form and its order.
    fn push(&mut self, placed: OrderedStep) {
        if let Some(chain) = placed.step.any_chain() {
            for write in &chain.writes {
                let view = &mut self.views[write.slot];
                if matches!(write.store, Store::Fold(_) | Store::PerRow) {
                    continue;
                }
                view.element = write.store.element(chain.kind(write.term));
                view.shape = chain.shape.clone();
                view.strides = dense_strides(&chain.shape, &placed.order);
            }
        }
        self.placed.push(Some(placed));
    }

    /// Returns the result of a step that only looks at its operand in another way.
    fn view(&mut self, step: &Step) -> Option<View> {
        if step.fused.is_some() {
            return None;
        }
        let x = step.operand(0)?;
        let shape = self.plan.shape(step.results[0]);
        let source = self.views[x].clone();
        let strides = if step.node.is("Transpose") {
            reshape::permutation(&self.plan.ctx(step))
                .ok()?
                .iter()
                .map(|&axis| source.strides[axis])
                .collect()
        } else if step.node.is("Expand") {
            source.strides_as(
                &[
                    vec![1; shape.len() - source.shape.len()],
                    source.shape.clone(),
                ]
                .concat(),
            )
        } else if step.node.is("Slice") {
            return source.sliced(&slice::spans(&self.plan.ctx(step), &source.shape).ok()?);
        } else if operators::role(&step.node) == Role::Reshape {
            return source.reshaped(&shape).or_else(|| {
                let dense = self.dense(x);
                self.views[dense].reshaped(&shape)
            });
        } else {
            return None;
        };
        Some(View {
            shape,
            strides,
            ..source
        })
    }

    /// Returns the results of a Split.
    fn split_views(&self, step: &Step) -> Option<Vec<View>> {
        if step.fused.is_some() || !step.node.is("Split") {
            return None;
        }
        let source = &self.views[step.operand(0)?];
        let axis = self.plan.ctx(step).axis(0).ok()?;
        let mut spans = Vec::from_iter(source.shape.iter().map(|&size| Span::whole(size)));
        spans[axis].count = 0;
        let part = |&slot: &Slot| {
            spans[axis].start += spans[axis].count;
            spans[axis].count = self.views[slot].shape[axis];
            source.sliced(&spans)
        };
        step.results.iter().map(part).collect()
    }

    /// Chooses the order of a chain's axes. A mask decides, as gathering bits is slow, and
    /// otherwise the first operand that has an element for each of the chain's. Row axes come last.
    fn order_for(&self, chain: &Chain) -> Vec<usize> {
        let mut reads: Vec<_> = chain
            .reads
            .iter()
            .filter(|read| read.shape == chain.shape)
            .collect();
        reads.sort_by_key(|read| !read.is_packed);
        let order_of_read =
            |read: &Read| order_of(&read.shape, &self.views[read.slot].strides_as(&read.shape));
        let order = reads.into_iter().find_map(order_of_read);
        let mut order = order.unwrap_or_else(|| row_major(chain.shape.len()));
        order.sort_by_key(|axis| chain.row_axes.contains(axis));
        order
    }

    /// Moves the latest layer whose result only this chain reads down to here, with the chain in
    /// its epilogue.
    fn as_epilogue(&mut self, chain: &Chain) -> Option<OrderedStep> {
        let layers = chain
            .reads
            .iter()
            .filter_map(|read| self.layers.get(&read.slot).copied());
        let fits = |&position: &usize| {
            self.placed[position]
                .as_ref()
                .is_some_and(|placed| self.can_take(placed, chain))
        };
        let position = layers.filter(fits).max()?;
        let mut placed = self.placed[position].take()?;
        let mut layer = placed.step.layer()?.clone();
        let result = placed.step.results[0];
        layer.epilogue.absorb(chain);
        layer.epilogue = layer.epilogue.keeping(|slot| slot != result);
        placed.step.set_layer(layer);
        Some(placed)
    }

    /// Returns whether a layer can run this chain in its epilogue.
    fn can_take(&self, placed: &OrderedStep, chain: &Chain) -> bool {
        let Some(layer) = placed.step.layer() else {
            return false;
        };
        let result = placed.step.results[0];
        layer.epilogue.shape == chain.shape
            && self.uses.only_reader(result).is_some()
            && chain
                .reads
                .iter()
                .all(|read| read.slot != result || layer.epilogue.written(read).is_some())
            && chain
                .reads
                .iter()
                .all(|read| !read.is_packed || self.views[read.slot].is_dense_in(&placed.order))
            && chain
                .fold()
                .is_none_or(|fold| fold.results() <= MAX_FOLDED_RESULTS)
            && (chain.row_axes.is_empty() || self.gives_whole_rows(placed, chain))
    }

    /// Returns whether a layer can hand over the chain's rows whole, because they are its GEMM's
    /// rows.
    fn gives_whole_rows(&self, placed: &OrderedStep, chain: &Chain) -> bool {
        let OrderedStep { step, order, .. } = placed;
        let is_ungrouped =
            step.node.int("group").unwrap_or(1) == 1 && !step.node.is("qat.ConvWeightGrad");
        let is_matrix = step
            .operand(1)
            .is_none_or(|slot| self.views[slot].shape.len() > 1);
        self.limits.rows_anywhere
            && chain.row_axes == order[order.len() - 1..]
            && chain.shape[chain.row_axes[0]] <= MAX_GEMM_ROW_LENGTH
            && is_ungrouped
            && is_matrix
    }

    /// Brings the operands into the order that the kernel takes, and returns that of its result.
    fn prepare_layer(&mut self, step: &mut Step) -> Vec<usize> {
        let rank = self.views[step.results[0]].shape.len();
        if step.node.is_any(&["MatMul", "Gemm"]) {
            for index in 0..2 {
                let View { shape, strides, .. } =
                    &self.views[step.operand(index).unwrap_or_default()];
                // Either of a matrix's axes may be the adjacent one.
                if !(0..shape.len())
                    .rev()
                    .take(2)
                    .any(|axis| strides[axis] == 1 || shape[axis] == 1)
                {
                    self.replace_operand(step, index, row_major);
                }
            }
            return row_major(rank);
        }
        let channels_last = ending_in(rank, &[1]);
        let weight_order = if !self.plan.is_depthwise(step) {
            channels_last.clone()
        } else if self.limits.depthwise_channels_last {
            ending_in(rank, &[0])
        } else {
            row_major(rank)
        };
        self.replace_operand(step, 0, |_| channels_last.clone());
        if step.node.is("qat.ConvWeightGrad") {
            self.replace_operand(step, 1, |_| channels_last.clone());
            return weight_order;
        }
        if !step.node.is("MaxPool") {
            self.replace_operand(step, 1, |_| weight_order.clone());
        }
        channels_last
    }

    /// Makes an operand dense in the order that `order` gives for its rank.
    fn replace_operand(
        &mut self,
        step: &mut Step,
        index: usize,
        order: impl Fn(usize) -> Vec<usize>,
    ) {
        if let Some(slot) = step.operand(index) {
            let slot = self.ordered(slot, order(self.views[slot].shape.len()));
            step.operands[index] = Some(Operand::new(slot));
        }
    }

    /// Returns the value itself, or a row-major copy.
    fn dense(&mut self, slot: Slot) -> Slot {
        self.ordered(slot, row_major(self.views[slot].shape.len()))
    }

    /// Has the last step write a value in this order, if it does nothing but round that value for
    /// one GEMM. Returns whether it does.
    fn reorder_last_chain(&mut self, slot: Slot, order: &[usize]) -> bool {
        let only_rounds = |placed: &mut Option<OrderedStep>| {
            let chain = placed.as_ref().and_then(|placed| placed.step.chain());
            chain.is_some_and(|chain| {
                chain.row_axes.is_empty()
                    && matches!(&chain.writes[..], [only] if only.slot == slot && only.store == Store::Bf16)
                    && self.uses.only_reader(slot).is_some()
            })
        };
        let Some(placed) = self.placed.pop_if(only_rounds).flatten() else {
            return false;
        };
        self.push(OrderedStep {
            order: order.to_vec(),
            ..placed
        });
        true
    }

    /// Returns the value itself, or a copy that is dense in this order.
    fn ordered(&mut self, slot: Slot, order: Vec<usize>) -> Slot {
        let view = self.views[slot].clone();
        if let Some(&copy) = self.copies.get(&(slot, order.clone())) {
            return copy;
        }
        if view.is_dense_in(&order) {
            return slot;
        }
        if self.reorder_last_chain(slot, &order) {
            return slot;
        }
        let fact = self.plan.values[slot].like();
        let copy = self.plan.values.len();
        let is_level = view.element == Element::Byte && Kind::of(fact.dtype) != Kind::Bool;
        let mut chain = Chain::copy(
            &view.shape,
            &view.shape,
            if is_level {
                Kind::Float
            } else {
                Kind::of(fact.dtype)
            },
        );
        chain.reads[0].slot = slot;
        chain.writes[0].slot = copy;
        chain.writes[0].store = match view.element {
            _ if is_level => Store::Level,
            Element::Bf16 => Store::Bf16,
            _ => Store::Each,
        };
        self.plan.add_value(fact);
        self.views.push(View {
            storage: copy,
            part_start: None,
            ..view
        });
        self.copies.insert((slot, order.clone()), copy);

        let mut step = Step::new(Node::new("Transpose", &[], &[]), [], Vec::new());
        step.set_chain(chain);
        self.push(OrderedStep {
            step,
            order,
            sliced: true,
        });
        copy
    }
}
