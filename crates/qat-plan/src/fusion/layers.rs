//! Products and max pooling, whose results go through a chain while they are still in the cache.

use qat_graph::operators::window::Window;

use super::{Fused, Levels};
use crate::chain::{Chain, Function, Kind, Store, Write};
use crate::{Operand, Plan, Slot, Step};

const PRODUCTS: [&str; 5] = ["MatMul", "Gemm", "Conv", "qat.ConvInputGrad", "qat.ConvWeightGrad"];
/// The winner of a window is saved in a byte.
const MOST_POOLED: usize = 255;

/// The step's node says what it computes, from its first operands. Its results are the epilogue's writes.
#[derive(Clone, Debug)]
pub struct Layer {
    /// How many of the step's operands are the node's.
    own_operands: usize,
    /// For the first two, if they are stored as levels.
    pub levels: [Option<Levels>; 2],
    /// What the product or the pooling gives. It is never stored: only the epilogue reads it.
    pub raw: Slot,
    /// Adds any bias, and may go on with the steps that followed.
    pub epilogue: Chain,
}

pub fn wrap(plan: &mut Plan) {
    for index in 0..plan.steps.len() {
        let step = &plan.steps[index];
        if !is_layer(plan, step) {
            continue;
        }
        let (result, own_operands) = (step.results[0], step.operands.len());
        let raw = plan.add_value(plan.values[result].like());
        let epilogue = epilogue(plan, &plan.steps[index], raw);
        plan.steps[index].set_layer(Layer { own_operands, levels: [None; 2], raw, epilogue });
    }
}

fn is_layer(plan: &Plan, step: &Step) -> bool {
    let is_filled = step.reads().chain(step.results.iter().copied()).all(|slot| plan.values[slot].count() != Some(0));
    let is_small_pool = || {
        let window = Window::parse(&step.node, None);
        step.node.is_any(&["MaxPool", "qat.MaxPoolGrad"])
            && step.wanted.get(1) != Some(&true)
            && window
                .is_ok_and(|window| window.kernel.len() <= 3 && window.kernel.iter().product::<usize>() <= MOST_POOLED)
    };
    is_filled && plan.values[step.results[0]].dtype.is_float() && (step.node.is_any(&PRODUCTS) || is_small_pool())
}

fn epilogue(plan: &Plan, step: &Step, raw: Slot) -> Chain {
    let (shape, node) = (plan.shape(raw), &step.node);
    let mut chain = Chain::over(&shape);
    let scaled = |chain: &mut Chain, term, attribute| match node.float(attribute) {
        Some(factor) if factor != 1.0 => {
            let factor = chain.float(factor);
            chain.apply(Function::Mul, &[term, factor])
        }
        _ => term,
    };
    let mut term = chain.read_broadcast(raw, &shape, Kind::Float);
    term = scaled(&mut chain, term, "alpha");
    if let Some(bias) = step.operand(2).filter(|_| node.is_any(&["Conv", "Gemm"]) && node.float("beta") != Some(0.0)) {
        let spatial = if node.is("Conv") { shape.len() - 2 } else { 0 };
        let bias = chain.read_broadcast(bias, &[plan.shape(bias), vec![1; spatial]].concat(), Kind::Float);
        let bias = scaled(&mut chain, bias, "beta");
        term = chain.apply(Function::Add, &[term, bias]);
    }
    chain.writes.push(Write { slot: step.results[0], term, store: Store::Each });
    chain
}

impl Step {
    pub fn layer(&self) -> Option<&Layer> {
        if let Some(Fused::Layer(layer)) = &self.fused { Some(layer) } else { None }
    }

    /// A chain's own, or a layer's epilogue.
    pub fn any_chain(&self) -> Option<&Chain> {
        self.chain().or(self.layer().map(|layer| &layer.epilogue))
    }

    pub(crate) fn set_layer(&mut self, layer: Layer) {
        let parameters = layer.levels.iter().flatten().flat_map(|levels| [levels.scale, levels.zero_point]);
        let reads = layer.epilogue.reads.iter().map(|read| read.slot).filter(|&slot| slot != layer.raw);
        self.operands.truncate(layer.own_operands);
        self.operands.extend(parameters.chain(reads).map(|slot| Some(Operand { slot, is_last_use: false })));
        self.results = layer.epilogue.writes.iter().map(|write| write.slot).collect();
        (self.wanted, self.fused) = (vec![true; self.results.len()], Some(Fused::Layer(layer)));
    }

    /// Whether it is one of a convolution's passes with a group for each channel.
    pub fn is_depthwise(&self, plan: &Plan) -> bool {
        let weight = match self.node.kind().as_str() {
            "Conv" | "qat.ConvInputGrad" => self.operand(1),
            "qat.ConvWeightGrad" => self.layer().map(|layer| layer.raw),
            _ => None,
        };
        let groups = self.node.int("group").unwrap_or(1) as usize;
        weight.is_some_and(|weight| groups > 1 && plan.shape(weight)[..2] == [groups, 1])
    }
}
