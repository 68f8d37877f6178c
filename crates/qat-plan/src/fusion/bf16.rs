//! Stores the float operands of the backward pass's GEMMs as bfloat16, so that tensor cores load them
//! as they are.
//!
//! Levels stay exact. Where a weight's scale changes along the depth, it goes into the gradient
//! before that is rounded.

use std::collections::HashMap;

use qat_expr::chain::{Chain, Function, Kind, Slot, Store, TermId, Write};
use qat_graph::operators::{self, Role};
use qat_graph::{DType, Node};

use super::Fusions;
use super::levels::{read_level, summed_axis};
use crate::levels::Levels;
use crate::plan::Plan;
use crate::step::{Layer, Operand, Step};

/// A vector that a value is multiplied by before it is rounded.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct AxisScale {
    slot: Slot,
    /// The axis of the value that it runs along.
    axis: usize,
}

/// Has each GEMM of the backward pass read bfloat16 in place of floats. The floats are dropped where
/// nothing else reads them.
pub fn store(plan: &mut Plan, limits: Fusions) {
    let steps = std::mem::take(&mut plan.steps);
    let mut rounder = Rounder {
        plan,
        limits,
        makers: HashMap::new(),
        hosts: HashMap::new(),
        rounded: HashMap::new(),
    };
    for mut step in steps {
        if let Some(mut pass) = step.score_pass().cloned() {
            for (factor, is_backward) in pass.factors_mut() {
                if is_backward && factor.levels.is_none() {
                    factor.slot = rounder.rounded(factor.slot, None);
                }
            }
            step.set_score_pass(pass);
        } else if step.is_backward
            && let Some(layer) = step.layer().cloned()
            && rounder.plan.is_gemm(&step)
        {
            rounder.round_operands(&mut step, layer);
        }
        rounder.push(step);
    }
    plan.drop_unread_writes();
}

/// The state of rewriting one plan, whose steps are those so far.
struct Rounder<'a> {
    plan: &'a mut Plan,
    limits: Fusions,
    /// The position of the step that makes each value.
    makers: HashMap<Slot, usize>,
    /// For each value that is a term of some chain, that chain's position and the term.
    hosts: HashMap<Slot, (usize, TermId)>,
    /// The bfloat16 forms so far.
    rounded: HashMap<(Slot, Option<AxisScale>), Slot>,
}

impl Rounder<'_> {
    fn push(&mut self, step: Step) {
        let position = self.plan.steps.len();
        self.makers
            .extend(step.results.iter().map(|&slot| (slot, position)));
        for write in step.chain().iter().flat_map(|chain| &chain.writes) {
            if write.store == Store::Each {
                self.hosts.insert(write.slot, (position, write.term));
            }
        }
        self.plan.steps.push(step);
    }

    fn round_operands(&mut self, step: &mut Step, mut layer: Layer) {
        let [mut a, mut b] = [0, 1].map(|index| step.operand(index).unwrap_or_default());
        match layer.levels {
            [None, Some(levels @ Levels { axis: Some(_), .. })] => {
                let scale = summed_axis(self.plan, step, &levels).map(|axis| AxisScale {
                    slot: levels.scale,
                    axis,
                });
                a = self.rounded(a, scale);
                b = self.exact_levels(b, &levels);
                if scale.is_some() {
                    layer.levels[1] = None;
                }
            }
            levels => {
                for (slot, levels) in [&mut a, &mut b].into_iter().zip(levels) {
                    if levels.is_none() {
                        *slot = self.rounded(*slot, None);
                    }
                }
            }
        }
        step.operands[0] = Some(Operand::new(a));
        step.operands[1] = Some(Operand::new(b));
        step.set_layer(layer);
    }

    /// Returns a weight's bytes less their zero points, which bfloat16 holds exactly. A GEMM's loads
    /// subtract only one zero point for all.
    fn exact_levels(&mut self, bytes: Slot, levels: &Levels) -> Slot {
        let mut chain = Chain::over(&self.plan.shape(bytes));
        let term = read_level(self.plan, &mut chain, bytes, levels);
        let slot = self.write(&mut chain, bytes, term);
        self.push_chain(chain);
        slot
    }

    /// Returns the bfloat16 form of a value, or of its product with `scale`.
    fn rounded(&mut self, slot: Slot, scale: Option<AxisScale>) -> Slot {
        if let Some(&known) = self.rounded.get(&(slot, scale)) {
            return known;
        }
        let has_host = self.host(slot, scale).is_some();
        let new = match self.mover(slot).filter(|_| scale.is_none() && !has_host) {
            Some(mut mover) => {
                let source = self.rounded(mover.operand(0).unwrap_or_default(), None);
                let new = self.new_value(slot);
                mover.operands[0] = Some(Operand::new(source));
                mover.results = vec![new];
                self.push(mover);
                new
            }
            None => self.add_to_chain(slot, scale),
        };
        self.rounded.insert((slot, scale), new);
        new
    }

    /// Returns the step that makes a value, if it only reshapes or transposes another.
    fn mover(&self, slot: Slot) -> Option<Step> {
        let step = &self.plan.steps[*self.makers.get(&slot)?];
        let moves = step.node.is("Transpose") || operators::role(&step.node) == Role::Reshape;
        (moves && step.fused.is_none()).then(|| step.clone())
    }

    /// Returns a chain that has the value as a term, has room for more, and runs after the scale is
    /// known.
    fn host(&self, slot: Slot, scale: Option<AxisScale>) -> Option<(usize, TermId)> {
        let &(position, term) = self.hosts.get(&slot)?;
        let scale_maker = scale.and_then(|scale| self.makers.get(&scale.slot));
        let fits = self.plan.steps[position].touched().count() + 2 <= self.limits.max_tensors();
        (fits && scale_maker.is_none_or(|&maker| maker < position)).then_some((position, term))
    }

    /// Has a chain write the bfloat16 form. If none can, a new one does.
    fn add_to_chain(&mut self, slot: Slot, scale: Option<AxisScale>) -> Slot {
        let shape = self.plan.shape(slot);
        let (position, mut term) = self.host(slot, scale).unwrap_or_else(|| {
            let mut chain = Chain::over(&shape);
            let host = (
                self.plan.steps.len(),
                chain.read_broadcast(slot, &shape, Kind::Float),
            );
            self.hosts.insert(slot, host);
            self.push_chain(chain);
            host
        });
        let mut chain = self.plan.steps[position]
            .chain()
            .cloned()
            .unwrap_or_default();
        if let Some(AxisScale { slot, axis }) = scale {
            let factor = chain.read_along(slot, Some(axis), Kind::Float);
            term = chain.apply(Function::Mul, &[term, factor]);
        }
        let new = self.write(&mut chain, slot, term);
        self.plan.steps[position].set_chain(chain);
        new
    }

    /// Adds a write of a term as bfloat16, and returns its slot, which has the shape of `like`.
    fn write(&mut self, chain: &mut Chain, like: Slot, term: TermId) -> Slot {
        let slot = self.new_value(like);
        chain.writes.push(Write {
            slot,
            term,
            store: Store::Bf16,
        });
        slot
    }

    fn new_value(&mut self, like: Slot) -> Slot {
        let fact = self.plan.values[like].with_dtype(DType::BFloat16);
        self.plan.add_value(fact)
    }

    fn push_chain(&mut self, chain: Chain) {
        let mut step = Step::new(Node::new("Cast", &[], &[]), [], Vec::new());
        step.set_chain(chain);
        self.push(step);
    }
}
