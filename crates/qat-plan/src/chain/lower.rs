//! Writes one step as a chain.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use qat_graph::operators::{gelu, reduce};
use qat_graph::{DType, QuantSpec, QuantSpecExt};

use super::Function::{self, *};
use super::{Chain, FloatFormat, Fold, Folding, Kind, Read, Store, TermId, Write};
use crate::{Fusions, Plan, Step};

/// `None` if the step is no elementwise operator or float reduction, or has no elements.
pub fn lower(plan: &Plan, step: &Step, target: Fusions) -> Option<Chain> {
    let is_empty = |slot: usize| plan.values[slot].count() == Some(0);
    // A reduction's list of axes may well be empty.
    let data = step.reads().take(if step.node.op_type.starts_with("Reduce") { 1 } else { usize::MAX });
    if step.fused.is_some() || data.chain(step.results.iter().copied()).any(is_empty) {
        return None;
    }
    let mut lowering = Lowering { plan, step, chain: Chain::over(&plan.shape(step.results[0])) };
    let kind = step.node.kind();
    match kind.as_str() {
        _ if target.rows && lowering.along_rows(&kind).is_some() => {}
        "qat.FakeQuant" => lowering.fake_quant()?,
        "qat.FakeQuantGrad" => lowering.fake_quant_gradient()?,
        "ReduceSum" | "ReduceMean" | "ReduceProd" | "ReduceMax" | "ReduceMin" | "qat.SumToShape" => {
            lowering.reduction(&kind, target.integer_sums)?;
        }
        _ => {
            let term = lowering.elementwise(&kind)?;
            lowering.write(0, term, Store::Each);
        }
    }
    Some(lowering.chain).filter(|chain| target.failures || !chain.may_fail())
}

pub(super) struct Lowering<'a> {
    pub plan: &'a Plan,
    pub step: &'a Step,
    pub chain: Chain,
}

impl Lowering<'_> {
    fn elementwise(&mut self, kind: &str) -> Option<TermId> {
        let (node, dtype) = (&self.step.node, self.plan.values[self.step.results[0]].dtype);
        if let Some(function) = direct_function(kind, node.flag("fmod")) {
            let arguments: Vec<TermId> = (0..self.step.operands.len()).map(|index| self.input(index)).collect();
            let result = self.apply(function, &arguments);
            return Some(if matches!(function, Add | Sub | Mul | Div | Neg) {
                self.wrap(result, dtype)
            } else {
                result
            });
        }
        let x = self.step.operand(0).map(|_| self.input(0))?;
        Some(match kind {
            "Less" | "LessOrEqual" => {
                let other = self.input(1);
                self.apply(if kind == "Less" { Greater } else { AtLeast }, &[other, x])
            }
            "Xor" => {
                let other = self.input(1);
                let same = self.apply(Equal, &[x, other]);
                self.apply(Not, &[same])
            }
            "Reciprocal" => {
                let one = self.chain.float(1.0);
                self.apply(Div, &[one, x])
            }
            "Relu" => {
                let zero = self.chain.number(0, Kind::of(dtype));
                self.apply(Max, &[x, zero])
            }
            "Clip" => [(1, Max), (2, Min)].into_iter().fold(x, |x, (index, function)| {
                let Some(bound) = self.step.operand(index).map(|_| self.input(index)) else { return x };
                self.apply(function, &[x, bound])
            }),
            "HardSwish" => {
                let line = self.line(x, 1.0 / 6.0, 0.5);
                let above = self.with(Max, line, 0.0);
                let gate = self.with(Min, above, 1.0);
                self.apply(Mul, &[gate, x])
            }
            "Gelu" => {
                let gate = self.gelu_gate(x);
                self.apply(Mul, &[gate, x])
            }
            "qat.GeluGrad" => {
                let slope = self.gelu_slope();
                self.apply(Mul, &[slope, x])
            }
            "Pow" => self.pow(x, dtype),
            "Cast" => self.cast(x, dtype),
            _ => return None,
        })
    }

    fn gelu_gate(&mut self, x: TermId) -> TermId {
        if gelu::is_approximate(&self.step.node) {
            let cubic = self.gelu_cubic(x, gelu::CUBIC);
            return self.apply(Sigmoid, &[cubic]);
        }
        let scaled = self.with(Mul, x, FRAC_1_SQRT_2);
        let erf = self.apply(Erf, &[scaled]);
        self.line(erf, 0.5, 0.5)
    }

    fn gelu_slope(&mut self) -> TermId {
        let x = self.input(1);
        let gate = self.gelu_gate(x);
        let (density, factor) = if gelu::is_approximate(&self.step.node) {
            let rest = self.line(gate, -1.0, 1.0);
            (self.apply(Mul, &[gate, rest]), self.gelu_cubic(x, 3.0 * gelu::CUBIC))
        } else {
            let square = self.apply(Mul, &[x, x]);
            let exponent = self.with(Mul, square, -0.5);
            (self.apply(Exp, &[exponent]), self.with(Mul, x, 0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2))
        };
        let change = self.apply(Mul, &[density, factor]);
        self.apply(Add, &[gate, change])
    }

    fn gelu_cubic(&mut self, x: TermId, factor: f32) -> TermId {
        let square = self.apply(Mul, &[x, x]);
        let line = self.line(square, factor, gelu::LINEAR);
        self.apply(Mul, &[line, x])
    }

    fn pow(&mut self, base: TermId, dtype: DType) -> TermId {
        let site = self.plan.site(self.step);
        let known = site.value(1).ok().filter(|value| value.len() == 1).map(|value| value.to_f32()[0]);
        let power = match known {
            Some(count @ (1.0 | 2.0 | 3.0)) => (1..count as u32).fold(base, |power, _| self.apply(Mul, &[power, base])),
            _ => {
                let exponent = self.input(1);
                let kind = if self.chain.kind(exponent) == Kind::Float { Kind::Float } else { self.chain.kind(base) };
                let arguments = [base, exponent].map(|term| self.convert(term, kind));
                self.apply(Pow, &arguments)
            }
        };
        if dtype.is_float() { power } else { self.cast(power, dtype) }
    }

    fn cast(&mut self, x: TermId, to: DType) -> TermId {
        let x = self.convert(x, Kind::of(to));
        match FloatFormat::of(to) {
            Some(format) => self.apply(Narrow(format), &[x]),
            None => self.wrap(x, to),
        }
    }

    fn wrap(&mut self, x: TermId, dtype: DType) -> TermId {
        let Some((min, max)) = dtype.integer_range().filter(|_| dtype.is_integer() && dtype.bits() < 64) else {
            return x;
        };
        let [least, span] = [min, max - min].map(|number| self.chain.number(number, Kind::Int));
        self.apply(Wrap, &[x, least, span])
    }

    fn reduction(&mut self, kind: &str, integer_sums: bool) -> Option<()> {
        let site = self.plan.site(self.step);
        let dtype = site.input(0).dtype;
        (dtype.is_float() || integer_sums && kind == "ReduceSum" && dtype == DType::Int64).then_some(())?;
        let shape = self.plan.shape(self.step.operand(0)?);
        let axes = match kind {
            "qat.SumToShape" => reduce::summed_axes(&shape, &self.chain.shape),
            _ => reduce::axes(&site).ok()?,
        };
        let folding = match kind {
            "ReduceProd" => Folding::Product,
            "ReduceMax" => Folding::Max,
            "ReduceMin" => Folding::Min,
            _ => Folding::Sum,
        };
        let mut fold = Fold::over_axes(folding, &shape, &axes)?;
        fold.divisor = if kind == "ReduceMean" { fold.terms() as f32 } else { 1.0 };
        self.chain = Chain::over(&shape);
        let x = self.input(0);
        self.write(0, x, if shape == self.plan.shape(self.step.results[0]) { Store::Each } else { Store::Fold(fold) });
        Some(())
    }

    fn fake_quant(&mut self) -> Option<()> {
        let levels = self.levels(0)?;
        let y = self.apply(Dequantize, &[levels.level, levels.scale]);
        self.write(0, y, Store::Each);
        Some(())
    }

    fn fake_quant_gradient(&mut self) -> Option<()> {
        let (dy, levels, zero) = (self.input(0), self.levels(1)?, self.chain.float(0.0));
        let dx = self.apply(Select, &[levels.inside, dy, zero]);
        self.write(0, dx, Store::Each);
        if self.step.wanted.get(1) == Some(&true) {
            let passed = self.apply(Select, &[levels.inside, levels.ratio, zero]);
            let slope = self.apply(Sub, &[levels.level, passed]);
            let (term, [outer, channels, inner]) =
                (self.apply(Mul, &[dy, slope]), levels.spec.split(&self.chain.shape));
            let others: Vec<usize> =
                (0..self.chain.shape.len()).filter(|&axis| Some(axis) != levels.spec.axis).collect();
            let fold = match levels.spec.block_size {
                0 => Fold::over_axes(Folding::Sum, &self.chain.shape, &others)?,
                block => Fold { block, blocked_axis: levels.spec.axis, ..Fold::sum([1, outer, channels, inner]) },
            };
            self.write(1, term, Store::Fold(fold));
        }
        Some(())
    }

    /// x, scale and zero point start at operand `first`.
    fn levels(&mut self, first: usize) -> Option<Levels> {
        let mut spec = QuantSpec::of_fake_quant(&self.step.node).ok()?;
        spec.block_size = spec.axis.map_or(0, |axis| spec.block_size.min(self.chain.shape[axis]));
        let (x, format) = (self.input(first), FloatFormat::of(spec.dtype));
        let [scale, zero_point] = [first + 1, first + 2].map(|index| self.quantizer_parameter(index, &spec));
        let ratio = self.apply(Ratio(format), &[x, scale]);
        let arguments = [ratio, zero_point, self.chain.float(spec.min), self.chain.float(spec.max)];
        let (level, inside) = (self.apply(Level(format), &arguments), self.apply(Inside(format), &arguments));
        Some(Levels { spec, scale, ratio, level, inside })
    }

    fn quantizer_parameter(&mut self, index: usize, spec: &QuantSpec) -> TermId {
        let slot = self.step.operand(index).expect("the shape rule has required this input");
        let term = match spec.axis {
            None => self.input(index),
            Some(axis) => {
                let block = (spec.block_size > 0).then_some((axis, spec.block_size));
                let along_axis =
                    self.chain.shape.iter().enumerate().map(|(at, &size)| if at == axis { size } else { 1 });
                let shape = if block.is_some() { self.plan.shape(slot) } else { along_axis.collect() };
                self.chain.read(Read { slot, shape, block, is_packed: false }, Kind::of(self.plan.values[slot].dtype))
            }
        };
        self.convert(term, Kind::Float)
    }

    pub fn input(&mut self, index: usize) -> TermId {
        let slot = self.step.operand(index).expect("the shape rule has required this input");
        let fact = &self.plan.values[slot];
        match (fact.value.as_ref().filter(|value| value.len() == 1), Kind::of(fact.dtype)) {
            (Some(value), Kind::Float) => self.chain.float(value.to_f32()[0]),
            (Some(value), kind) => self.chain.number(value.to_i64()[0], kind),
            (None, kind) => self.chain.read_broadcast(slot, &self.plan.shape(slot), kind),
        }
    }

    fn convert(&mut self, x: TermId, kind: Kind) -> TermId {
        if self.chain.kind(x) == kind { x } else { self.apply(To(kind), &[x]) }
    }

    fn line(&mut self, x: TermId, slope: f32, offset: f32) -> TermId {
        let scaled = self.with(Mul, x, slope);
        self.with(Add, scaled, offset)
    }

    pub fn with(&mut self, function: Function, x: TermId, number: f32) -> TermId {
        let number = self.chain.float(number);
        self.apply(function, &[x, number])
    }

    pub fn apply(&mut self, function: Function, arguments: &[TermId]) -> TermId {
        self.chain.apply(function, arguments)
    }

    pub fn write(&mut self, result: usize, term: TermId, store: Store) {
        self.chain.writes.push(Write { slot: self.step.results[result], term, store });
    }
}

struct Levels {
    spec: QuantSpec,
    scale: TermId,
    ratio: TermId,
    level: TermId,
    inside: TermId,
}

/// The operators that are one function of their inputs in order.
fn direct_function(kind: &str, fmod: bool) -> Option<Function> {
    Some(match kind {
        "Add" => Add,
        "Sub" => Sub,
        "Mul" => Mul,
        "Div" => Div,
        "Mod" if fmod => Remainder,
        "Mod" => Modulo,
        "Max" => Max,
        "Min" => Min,
        "Neg" => Neg,
        "Abs" => Abs,
        "Sign" => Sign,
        "Floor" => Floor,
        "Ceil" => Ceil,
        "Round" => Round,
        "Sqrt" => Sqrt,
        "Exp" => Exp,
        "Log" => Log,
        "Sin" => Sin,
        "Cos" => Cos,
        "Erf" => Erf,
        "Sigmoid" => Sigmoid,
        "Tanh" => Tanh,
        "Softplus" => Softplus,
        "IsNaN" => IsNaN,
        "Equal" => Equal,
        "Greater" => Greater,
        "GreaterOrEqual" => AtLeast,
        "And" => And,
        "Or" => Or,
        "Not" => Not,
        "Where" => Select,
        _ => return None,
    })
}
