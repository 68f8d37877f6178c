//! Gives each value its strides, in the order of the steps, and lets layers take over the chains that follow them.

use std::cmp::Reverse;
use std::collections::HashMap;

use qat_graph::operators::{self, Role, reshape};

use super::strides::{ending_in, row_major};
use super::{Element, Memory, SLICE_STEPS, View, dense_strides};
use crate::chain::{Chain, Kind, Store};
use crate::fusion::Uses;
use crate::{Operand, Plan, Slot, Step};

/// Each task of a layer keeps sums of its own for a fold in the epilogue.
const MOST_FOLDED_RESULTS: usize = 1 << 13;
/// A product hands its epilogue whole rows only up to this length.
const LONGEST_PRODUCT_ROW: usize = 1 << 10;

pub fn assign(plan: &mut Plan) -> Memory {
    finish_gradients_early(plan);
    let (uses, steps) = (Uses::of(plan), std::mem::take(&mut plan.steps));
    let views = (0..plan.values.len()).map(|slot| {
        let (shape, element) = (plan.shape(slot), Element::of(Kind::of(plan.values[slot].dtype)));
        View { storage: slot, element, strides: dense_strides(&shape, &row_major(shape.len())), shape }
    });
    let views = views.collect();
    let mut layouts = Layouts { plan, uses, views, placed: Vec::new(), layers: HashMap::new(), copies: HashMap::new() };
    steps.into_iter().for_each(|step| layouts.place(step));
    for output in 0..layouts.plan.outputs.len() {
        layouts.plan.outputs[output] = layouts.dense(layouts.plan.outputs[output]);
    }

    let Layouts { views, placed, .. } = layouts;
    let (mut orders, mut is_sliced) = (Vec::new(), Vec::new());
    for Placed { step, order, sliced } in placed.into_iter().flatten() {
        plan.steps.push(step);
        orders.push(order);
        is_sliced.push(sliced);
    }
    Memory { views, orders, is_sliced, offsets: Vec::new(), arena_bytes: 0, dying: Vec::new() }
}

/// The training graph masks the weights' gradients at its very end, which would keep a second copy of each until then.
fn finish_gradients_early(plan: &mut Plan) {
    let (uses, mut places) = (Uses::of(plan), Vec::<(usize, usize)>::new());
    for (index, step) in plan.steps.iter().enumerate() {
        let is_last =
            step.is_backward && step.chain().is_some() && step.results.iter().any(|&slot| uses.is_output[slot]);
        let ready = step.reads().filter_map(|slot| uses.makers[slot]).map(|maker| places[maker].0).max();
        places.push((ready.filter(|_| is_last).unwrap_or(index), index));
    }
    let mut steps: Vec<_> = places.into_iter().zip(std::mem::take(&mut plan.steps)).collect();
    steps.sort_by_key(|(place, _)| *place);
    plan.steps = steps.into_iter().map(|(_, step)| step).collect();
}

struct Placed {
    step: Step,
    order: Vec<usize>,
    sliced: bool,
}

struct Layouts<'a> {
    plan: &'a mut Plan,
    uses: Uses,
    views: Vec<View>,
    placed: Vec<Option<Placed>>,
    /// The position of each layer that could still take a chain, by its result.
    layers: HashMap<Slot, usize>,
    copies: HashMap<(Slot, Vec<usize>), Slot>,
}

impl Layouts<'_> {
    fn place(&mut self, mut step: Step) {
        let is_filled = step.reads().chain(step.results.clone()).all(|slot| !self.views[slot].shape.contains(&0));
        if let Some(chain) = step.chain().cloned() {
            let placed = self.as_epilogue(&chain).unwrap_or_else(|| Placed {
                order: self.order_for(&chain),
                step,
                sliced: true,
            });
            self.push(placed);
        } else if step.layer().is_some() {
            let order = self.prepare_layer(&mut step);
            self.layers.insert(step.results[0], self.placed.len());
            self.push(Placed { step, order, sliced: true });
        } else if let Some(view) = is_filled.then(|| self.view(&step)).flatten() {
            self.views[step.results[0]] = view;
        } else {
            let sliced = is_filled && step.fused.is_none() && step.node.is_any(&SLICE_STEPS);
            let classes =
                self.plan.site(&step).axis(1).ok().filter(|_| sliced && step.node.op_type.starts_with("CrossEntropy"));
            for index in 0..step.operands.len() {
                let last = classes.filter(|_| index == 0);
                self.replace_operand(&mut step, index, |rank| ending_in(rank, last.as_slice()));
            }
            if step.node.is("qat.CrossEntropyGrad") && sliced {
                self.views[step.results[0]].strides =
                    self.views[step.reads().next().unwrap_or_default()].strides.clone();
            }
            self.push(Placed { step, order: Vec::new(), sliced });
        }
    }

    fn push(&mut self, placed: Placed) {
        if let Some(chain) = placed.step.any_chain() {
            for write in &chain.writes {
                let view = &mut self.views[write.slot];
                view.element = match write.store {
                    Store::Fold(_) | Store::PerRow => continue,
                    Store::Each => view.element,
                    Store::Level => Element::Byte,
                    Store::Packed => Element::Bit,
                };
                (view.shape, view.strides) = (chain.shape.clone(), dense_strides(&chain.shape, &placed.order));
            }
        }
        self.placed.push(Some(placed));
    }

    /// The result of a step that only looks at its operand in another way.
    fn view(&mut self, step: &Step) -> Option<View> {
        let (x, shape) = (step.operand(0).filter(|_| step.fused.is_none())?, self.plan.shape(step.results[0]));
        let source = self.views[x].clone();
        let strides = if step.node.is("Transpose") {
            reshape::permutation(&self.plan.site(step)).ok()?.iter().map(|&axis| source.strides[axis]).collect()
        } else if step.node.is("Expand") {
            source.strides_as(&[vec![1; shape.len() - source.shape.len()], source.shape.clone()].concat())
        } else if operators::role(&step.node) == Role::Reshape {
            return source.reshaped(&shape).or_else(|| {
                let dense = self.dense(x);
                self.views[dense].reshaped(&shape)
            });
        } else {
            return None;
        };
        Some(View { shape, strides, ..source })
    }

    /// A mask decides, as gathering bits is slow; then the first operand with an element for each of the chain's.
    fn order_for(&self, chain: &Chain) -> Vec<usize> {
        let mut order = row_major(chain.shape.len());
        let mut reads: Vec<_> = chain.reads.iter().filter(|read| read.shape == chain.shape).collect();
        reads.sort_by_key(|read| !read.is_packed);
        let is_whole =
            |strides: &Vec<usize>| strides.iter().zip(&chain.shape).all(|(&stride, &size)| stride > 0 || size == 1);
        if let Some(strides) = reads.iter().map(|read| self.views[read.slot].strides_as(&read.shape)).find(is_whole) {
            order.sort_by_key(|&axis| Reverse(strides[axis]));
        }
        order.sort_by_key(|axis| chain.row_axes.contains(axis));
        order
    }

    /// Moves the latest layer whose result only this chain reads down to here, with the chain in its epilogue.
    fn as_epilogue(&mut self, chain: &Chain) -> Option<Placed> {
        let fits = |&position: &usize| {
            let Some(Placed { step, order, .. }) = &self.placed[position] else { return false };
            let Some(layer) = step.layer().filter(|layer| layer.epilogue.shape == chain.shape) else { return false };
            let is_channel_row = || {
                let is_ungrouped = step.node.int("group").unwrap_or(1) == 1 && !step.node.is("qat.ConvWeightGrad");
                let is_matrix = step.operand(1).is_none_or(|slot| self.views[slot].shape.len() > 1);
                chain.row_axes == order[order.len() - 1..]
                    && chain.shape[chain.row_axes[0]] <= LONGEST_PRODUCT_ROW
                    && is_ungrouped
                    && is_matrix
            };
            self.uses.only_reader(step.results[0]).is_some()
                && chain.reads.iter().all(|read| read.slot != step.results[0] || layer.epilogue.written(read).is_some())
                && chain.reads.iter().all(|read| !read.is_packed || self.views[read.slot].is_dense_in(order))
                && chain.fold().is_none_or(|fold| fold.results() <= MOST_FOLDED_RESULTS)
                && (chain.row_axes.is_empty() || is_channel_row())
        };
        let position = chain.reads.iter().filter_map(|read| self.layers.get(&read.slot).copied()).filter(fits).max()?;
        let mut placed = self.placed[position].take()?;
        let (mut layer, result) = (placed.step.layer()?.clone(), placed.step.results[0]);
        layer.epilogue.absorb(chain);
        layer.epilogue = layer.epilogue.keeping(|slot| slot != result);
        placed.step.set_layer(layer);
        Some(placed)
    }

    /// Brings the operands into the order that the kernel takes, and returns that of its result.
    fn prepare_layer(&mut self, step: &mut Step) -> Vec<usize> {
        let rank = self.views[step.results[0]].shape.len();
        if step.node.is_any(&["MatMul", "Gemm"]) {
            for index in 0..2 {
                let View { shape, strides, .. } = &self.views[step.operand(index).unwrap_or_default()];
                // Either of a matrix's axes may be the adjacent one.
                if !(0..shape.len()).rev().take(2).any(|axis| strides[axis] == 1 || shape[axis] == 1) {
                    self.replace_operand(step, index, row_major);
                }
            }
            return row_major(rank);
        }
        // A depthwise weight is small, and its kernels reorder it themselves.
        let (is_depthwise, makes_weight) = (step.is_depthwise(self.plan), step.node.is("qat.ConvWeightGrad"));
        let order = |is_weight: bool| if is_weight && is_depthwise { row_major(rank) } else { ending_in(rank, &[1]) };
        self.replace_operand(step, 0, |_| order(false));
        if !step.node.is("MaxPool") {
            self.replace_operand(step, 1, |_| order(!makes_weight));
        }
        order(makes_weight)
    }

    fn replace_operand(&mut self, step: &mut Step, index: usize, order: impl Fn(usize) -> Vec<usize>) {
        if let Some(slot) = step.operand(index) {
            let slot = self.ordered(slot, order(self.views[slot].shape.len()));
            step.operands[index] = Some(Operand { slot, is_last_use: false });
        }
    }

    fn dense(&mut self, slot: Slot) -> Slot {
        self.ordered(slot, row_major(self.views[slot].shape.len()))
    }

    /// The value itself, or a copy that is dense in this order.
    fn ordered(&mut self, slot: Slot, order: Vec<usize>) -> Slot {
        let view = self.views[slot].clone();
        if let Some(&known) = self.copies.get(&(slot, order.clone())).or(view.is_dense_in(&order).then_some(&slot)) {
            return known;
        }
        let (fact, copy) = (self.plan.values[slot].like(), self.plan.values.len());
        let is_level = view.element == Element::Byte && Kind::of(fact.dtype) != Kind::Bool;
        let mut chain =
            Chain::copy(&view.shape, &view.shape, if is_level { Kind::Float } else { Kind::of(fact.dtype) });
        (chain.reads[0].slot, chain.writes[0].slot) = (slot, copy);
        chain.writes[0].store = if is_level { Store::Level } else { Store::Each };
        self.plan.add_value(fact);
        self.views.push(View { storage: copy, ..view });
        self.copies.insert((slot, order.clone()), copy);

        let mut step = Step::new(qat_graph::Node::new("Transpose", &[], &[]), [], Vec::new());
        step.set_chain(chain);
        self.push(Placed { step, order, sliced: true });
        copy
    }
}
