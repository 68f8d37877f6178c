//! Lowers one step to a chain.

mod elementwise;
mod fake_quant;
mod rows;

use qat_expr::chain::{Chain, Fold, Folding, Function, Kind, Slot, Store, TermId, Write};
use qat_graph::DType;
use qat_graph::operators::reduce;

use super::Fusions;
use crate::plan::Plan;
use crate::step::Step;

/// Returns the chain that does a step's work, or `None` if the device cannot run the step as a
/// chain or it has no elements.
pub fn lower(plan: &Plan, step: &Step, target: Fusions) -> Option<Chain> {
    // A reduction's list of axes may well be empty.
    let data = step
        .reads()
        .take(if step.node.op_type.starts_with("Reduce") {
            1
        } else {
            usize::MAX
        });
    if step.fused.is_some()
        || data
            .chain(step.results.iter().copied())
            .any(|slot| plan.is_empty(slot))
    {
        return None;
    }
    let mut lowering = Lowering {
        plan,
        step,
        target,
        chain: Chain::over(&plan.shape(step.results[0])),
    };
    lowering.operator(&step.node.kind())?;
    (target.failures || !lowering.chain.may_fail()).then_some(lowering.chain)
}

/// A step with its chain so far. The methods add terms, and those that return `None` have found
/// that there is no chain for the step.
struct Lowering<'a> {
    plan: &'a Plan,
    step: &'a Step,
    target: Fusions,
    chain: Chain,
}

impl Lowering<'_> {
    /// Lowers the step, whose operator is `kind`.
    fn operator(&mut self, kind: &str) -> Option<()> {
        if let Some(row_axes) = self.row_axes(kind) {
            self.along_rows(kind, row_axes);
            return Some(());
        }
        match kind {
            "qat.FakeQuant" => self.fake_quant(),
            "qat.FakeQuantGrad" => self.fake_quant_gradient(),
            "ReduceSum" | "ReduceMean" | "ReduceProd" | "ReduceMax" | "ReduceMin"
            | "qat.SumToShape" => self.reduction(kind),
            _ => {
                let term = self.elementwise(kind)?;
                self.write(0, term, Store::Each);
                Some(())
            }
        }
    }

    /// Lowers a reduction to a fold over its operand's shape.
    fn reduction(&mut self, kind: &str) -> Option<()> {
        let ctx = self.plan.ctx(self.step);
        let dtype = ctx.input(0).dtype;
        let is_integer_sum =
            self.target.integer_sums && kind == "ReduceSum" && dtype == DType::Int64;
        if !dtype.is_float() && !is_integer_sum {
            return None;
        }
        let shape = self.plan.shape(self.step.operand(0)?);
        let axes = match kind {
            "qat.SumToShape" => reduce::summed_axes(&shape, &self.chain.shape),
            _ => reduce::axes(&ctx).ok()?,
        };
        let folding = match kind {
            "ReduceProd" => Folding::Product,
            "ReduceMax" => Folding::Max,
            "ReduceMin" => Folding::Min,
            _ => Folding::Sum,
        };
        let mut fold = Fold::over_axes(folding, &shape, &axes)?;
        fold.divisor = if kind == "ReduceMean" {
            fold.terms() as f32
        } else {
            1.0
        };
        self.chain = Chain::over(&shape);
        let x = self.input(0);
        self.write(
            0,
            x,
            if shape == self.plan.shape(self.step.results[0]) {
                Store::Each
            } else {
                Store::Fold(fold)
            },
        );
        Some(())
    }

    /// Returns the slot of an operand that the operator requires.
    fn required(&self, index: usize) -> Slot {
        self.step
            .operand(index)
            .expect("the shape rule has required this input")
    }

    /// Returns the term of an operand. A constant that is one number becomes part of the chain.
    fn input(&mut self, index: usize) -> TermId {
        let slot = self.required(index);
        let fact = &self.plan.values[slot];
        match (
            fact.value.as_ref().filter(|value| value.len() == 1),
            Kind::of(fact.dtype),
        ) {
            (Some(value), Kind::Float) => self.chain.float(value.to_f32()[0]),
            (Some(value), kind) => self.chain.number(value.to_i64()[0], kind),
            (None, kind) => self
                .chain
                .read_broadcast(slot, &self.plan.shape(slot), kind),
        }
    }

    /// Converts a term to this kind, unless it has it already.
    fn convert(&mut self, x: TermId, kind: Kind) -> TermId {
        if self.chain.kind(x) == kind {
            x
        } else {
            self.apply(Function::To(kind), &[x])
        }
    }

    /// Returns `slope * x + offset`.
    fn line(&mut self, x: TermId, slope: f32, offset: f32) -> TermId {
        let scaled = self.with(Function::Mul, x, slope);
        self.with(Function::Add, scaled, offset)
    }

    /// Returns `function(x, number)`.
    fn with(&mut self, function: Function, x: TermId, number: f32) -> TermId {
        let number = self.chain.float(number);
        self.apply(function, &[x, number])
    }

    fn apply(&mut self, function: Function, arguments: &[TermId]) -> TermId {
        self.chain.apply(function, arguments)
    }

    /// Stores a term as the step's result at position `result`.
    fn write(&mut self, result: usize, term: TermId, store: Store) {
        self.chain.writes.push(Write {
            slot: self.step.results[result],
            term,
            store,
        });
    }
}
