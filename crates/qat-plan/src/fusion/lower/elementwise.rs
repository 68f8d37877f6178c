//! Lowers the operators that compute each element from the same element of their operands.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use qat_expr::chain::Function::{self, *};
use qat_expr::chain::{FloatFormat, Kind, TermId};
use qat_graph::operators::gelu;
use qat_graph::{DType, Node};

use super::Lowering;

impl Lowering<'_> {
    /// Returns the term of the step's result.
    pub(super) fn elementwise(&mut self, kind: &str) -> Option<TermId> {
        let node = &self.step.node;
        let dtype = self.plan.values[self.step.results[0]].dtype;
        if let Some(function) = direct_function(kind, node) {
            let arguments: Vec<TermId> = (0..self.step.operands.len())
                .map(|index| self.input(index))
                .collect();
            let result = self.apply(function, &arguments);
            return Some(if matches!(function, Add | Sub | Mul | Div | Neg) {
                self.wrap(result, dtype)
            } else {
                result
            });
        }
        let x = self.optional_input(0)?;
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
            "Clip" => {
                let mut clipped = x;
                for (index, function) in [(1, Max), (2, Min)] {
                    if let Some(bound) = self.optional_input(index) {
                        clipped = self.apply(function, &[clipped, bound]);
                    }
                }
                clipped
            }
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

    /// Returns the term of an operand, if the step has it.
    fn optional_input(&mut self, index: usize) -> Option<TermId> {
        self.step
            .operand(index)
            .is_some()
            .then(|| self.input(index))
    }

    /// Returns `Gelu(x) / x`, which is the normal distribution function or its approximation.
    fn gelu_gate(&mut self, x: TermId) -> TermId {
        if gelu::is_approximate(&self.step.node) {
            let cubic = self.gelu_cubic(x, gelu::CUBIC);
            return self.apply(Sigmoid, &[cubic]);
        }
        let scaled = self.with(Mul, x, FRAC_1_SQRT_2);
        let erf = self.apply(Erf, &[scaled]);
        self.line(erf, 0.5, 0.5)
    }

    /// Returns the derivative of Gelu at the step's second operand.
    fn gelu_slope(&mut self) -> TermId {
        let x = self.input(1);
        let gate = self.gelu_gate(x);
        let (density, factor) = if gelu::is_approximate(&self.step.node) {
            let rest = self.line(gate, -1.0, 1.0);
            (
                self.apply(Mul, &[gate, rest]),
                self.gelu_cubic(x, 3.0 * gelu::CUBIC),
            )
        } else {
            let square = self.apply(Mul, &[x, x]);
            let exponent = self.with(Mul, square, -0.5);
            (
                self.apply(Exp, &[exponent]),
                self.with(Mul, x, 0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2),
            )
        };
        let change = self.apply(Mul, &[density, factor]);
        self.apply(Add, &[gate, change])
    }

    /// Returns `factor * x³ + LINEAR * x`.
    fn gelu_cubic(&mut self, x: TermId, factor: f32) -> TermId {
        let square = self.apply(Mul, &[x, x]);
        let line = self.line(square, factor, gelu::LINEAR);
        self.apply(Mul, &[line, x])
    }

    /// Raises `base` to the step's second operand. Constant powers up to 3 become multiplications.
    fn pow(&mut self, base: TermId, dtype: DType) -> TermId {
        let power = match self.plan.number(self.required(1)) {
            Some(count @ (1.0 | 2.0 | 3.0)) => {
                (1..count as u32).fold(base, |power, _| self.apply(Mul, &[power, base]))
            }
            _ => {
                let exponent = self.input(1);
                let kind = if self.chain.kind(exponent) == Kind::Float {
                    Kind::Float
                } else {
                    self.chain.kind(base)
                };
                let arguments = [base, exponent].map(|term| self.convert(term, kind));
                self.apply(Pow, &arguments)
            }
        };
        if dtype.is_float() {
            power
        } else {
            self.cast(power, dtype)
        }
    }

    /// Converts a term, with the rounding or the overflow of the type `to`.
    fn cast(&mut self, x: TermId, to: DType) -> TermId {
        let x = self.convert(x, Kind::of(to));
        match FloatFormat::of(to) {
            Some(format) => self.apply(Narrow(format), &[x]),
            None => self.wrap(x, to),
        }
    }

    /// Makes a term overflow as `dtype` would, if that is an integer type narrower than int64.
    fn wrap(&mut self, x: TermId, dtype: DType) -> TermId {
        let (min, max) = match dtype.integer_range() {
            Some(range) if dtype.bits() < 64 => range,
            _ => return x,
        };
        let [least, span] = [min, max - min].map(|number| self.chain.number(number, Kind::Int));
        self.apply(Wrap, &[x, least, span])
    }
}

/// Returns the function for an operator that is one function of its inputs in their order.
fn direct_function(kind: &str, node: &Node) -> Option<Function> {
    Some(match kind {
        "Add" => Add,
        "Sub" => Sub,
        "Mul" => Mul,
        "Div" => Div,
        "Mod" if node.flag("fmod") => Remainder,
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
