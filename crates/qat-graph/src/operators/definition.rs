//! The definition of an operator: what it accepts, and its rules for shapes, values and gradients.

use std::ops::RangeInclusive;

use anyhow::{Result, bail, ensure};
use qat_expr::DType;

use super::attributes::Declared;
use super::backward::Backward;
use super::layer::LayerSpec;
use crate::context::InferenceContext;
use crate::fact::Fact;
use crate::graph::{Builder, Node};
use crate::tensor::Tensor;

/// Gives the type and shape of each output, and refuses inputs that do not fit together.
pub type Infer = fn(&InferenceContext) -> Result<Vec<Fact>>;
/// Computes the only output, of this type and shape, from inputs that are all known.
pub type Evaluate = fn(&InferenceContext, DType, &[usize]) -> Result<Tensor>;
/// Computes all outputs, whose sizes depend on the elements of the inputs, from inputs that are known.
pub type Select = fn(&InferenceContext) -> Result<Vec<Tensor>>;
/// Writes the gradient of the input at this position. It is called only for those that are needed.
pub type Gradient = fn(&Backward, usize) -> Result<String>;
/// Writes the node in terms of other operators, and returns its outputs.
pub type Expand = fn(&InferenceContext, &Builder) -> Result<Vec<String>>;
/// Writes one of our operators in standard ones, for any rank and size, and returns its outputs.
pub type Body = fn(&Node, &Builder) -> Result<Vec<String>>;

/// A test for the forms of an operator that are composite.
#[derive(Clone, Copy)]
enum Applies {
    /// The node alone decides.
    ByNode(fn(&Node) -> bool),
    /// The types and shapes of the inputs decide too.
    ByInputs(fn(&InferenceContext) -> bool),
}

/// The count that stands for any number of inputs or outputs.
pub const MANY: usize = usize::MAX;

/// The definition of one operator.
///
/// Start with [`Operator::new`] or [`Operator::composite`], and chain the methods that declare the
/// rest.
pub struct Operator {
    /// The operator's name behind its domain, as in [`Node::new`].
    pub kind: &'static str,
    /// How many inputs a node may have. Those up to the lower limit are required.
    pub inputs: RangeInclusive<usize>,
    /// How many outputs a node may have.
    pub max_outputs: usize,
    /// The attributes that a node may have. Any other is an error.
    pub attributes: &'static [Declared],
    /// What the operator does to its first input.
    pub role: Role,
    /// The shape rule. A composite has none, since its shapes are those of its expansion.
    pub infer: Option<Infer>,
    /// The rule that computes the output from constant inputs, if there is one.
    pub evaluate: Option<Evaluate>,
    /// The inputs whose elements decide the shapes of the outputs, so that a plan must know them.
    pub sizing_inputs: &'static [usize],
    /// Whether the shapes of the outputs are known only once the operator has run.
    pub is_sized_by_running: bool,
    /// The rule that runs such an operator on the host, unless it is control flow.
    pub select: Option<Select>,
    /// How gradients flow back through the operator.
    pub derivative: Derivative,
    /// The forms that are written in terms of other operators, and the rule that does so.
    expansion: Option<(Applies, Expand)>,
    /// For one of our own operators, the function body with which other engines run it.
    pub body: Option<Body>,
    /// Whether a device that has no kernel for the operator runs its body.
    pub has_optional_kernel: bool,
    /// The declaration that the operator is a layer, if it is one.
    pub layer: Option<LayerSpec>,
    /// The inputs that hold a layer's weight, gain or bias.
    pub parameters: &'static [usize],
    /// The inputs that configure the operator or hold its statistics, and are never parameters.
    pub settings: &'static [usize],
}

/// What an operator does to its first input, for passes that look through nodes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// It changes the shape at most.
    Reshape,
    /// It picks or reorders elements, so it commutes with per-tensor quantization.
    Move,
    /// It works element by element, with broadcasting.
    Elementwise,
    /// It does something else, so passes cannot look through it.
    Other,
}

/// How gradients flow back through an operator.
#[derive(Clone, Copy)]
pub enum Derivative {
    /// Training through this operator is an error.
    Missing,
    /// The outputs are flat in the inputs, or must not pass a gradient.
    Zero,
    /// This rule writes the gradients of the inputs at these positions. An empty list means all.
    Rule(&'static [usize], Gradient),
}

impl Operator {
    /// Defines an operator that the runtime has a kernel for.
    pub const fn new(kind: &'static str, inputs: RangeInclusive<usize>, infer: Infer) -> Self {
        Self {
            infer: Some(infer),
            ..Self::blank(kind, inputs)
        }
    }

    /// Defines an operator as a composition of others. It needs no shape rule, gradient or kernel.
    pub const fn composite(
        kind: &'static str,
        inputs: RangeInclusive<usize>,
        expand: Expand,
    ) -> Self {
        Self::blank(kind, inputs).expand_when(|_| true, expand)
    }

    /// Defines an operator with one output, and no attributes or rules.
    const fn blank(kind: &'static str, inputs: RangeInclusive<usize>) -> Self {
        Self {
            kind,
            inputs,
            max_outputs: 1,
            attributes: &[],
            role: Role::Other,
            infer: None,
            evaluate: None,
            sizing_inputs: &[],
            is_sized_by_running: false,
            select: None,
            derivative: Derivative::Missing,
            expansion: None,
            body: None,
            has_optional_kernel: false,
            layer: None,
            parameters: &[],
            settings: &[],
        }
    }

    /// Allows up to this many outputs, instead of one.
    pub const fn outputs(self, max_outputs: usize) -> Self {
        Self {
            max_outputs,
            ..self
        }
    }

    /// Declares the attributes that a node may have.
    pub const fn attributes(self, attributes: &'static [Declared]) -> Self {
        Self { attributes, ..self }
    }

    /// Declares what the operator does to its first input.
    pub const fn role(self, role: Role) -> Self {
        Self { role, ..self }
    }

    /// Lets shape inference compute the output where the inputs are constant.
    pub const fn evaluate(self, evaluate: Evaluate) -> Self {
        Self {
            evaluate: Some(evaluate),
            ..self
        }
    }

    /// Declares the inputs whose elements the shape rule reads. Where one of them is computed from
    /// data, the graph is split before the node.
    pub const fn sized_by(self, sizing_inputs: &'static [usize]) -> Self {
        Self {
            sizing_inputs,
            ..self
        }
    }

    /// Declares that no plan can hold the operator, as its outputs get their sizes when it runs.
    pub const fn sized_by_running(self) -> Self {
        Self {
            is_sized_by_running: true,
            ..self
        }
    }

    /// Sets the rule that runs an operator which selects by value. It needs no kernel, and passes no
    /// gradient.
    pub const fn selects(self, select: Select) -> Self {
        Self {
            select: Some(select),
            ..self.sized_by_running().zero_gradient()
        }
    }

    /// Sets the rule that writes the gradient of every input.
    pub const fn gradient(self, rule: Gradient) -> Self {
        self.gradient_of(&[], rule)
    }

    /// Sets the rule that writes the gradients of the inputs at these positions. The others take
    /// none.
    pub const fn gradient_of(self, inputs: &'static [usize], rule: Gradient) -> Self {
        Self {
            derivative: Derivative::Rule(inputs, rule),
            ..self
        }
    }

    /// Declares that no gradient flows back through the operator.
    pub const fn zero_gradient(self) -> Self {
        Self {
            derivative: Derivative::Zero,
            ..self
        }
    }

    /// Makes the nodes for which `applies` holds composite.
    pub const fn expand_when(self, applies: fn(&Node) -> bool, expand: Expand) -> Self {
        Self {
            expansion: Some((Applies::ByNode(applies), expand)),
            ..self
        }
    }

    /// Makes some forms composite, as [`Operator::expand_when`] does, where only the shapes of the
    /// inputs tell them apart.
    pub const fn expand_for(self, applies: fn(&InferenceContext) -> bool, expand: Expand) -> Self {
        Self {
            expansion: Some((Applies::ByInputs(applies), expand)),
            ..self
        }
    }

    /// Sets the function body with which other engines run one of our own operators.
    pub const fn body(self, body: Body) -> Self {
        Self {
            body: Some(body),
            ..self
        }
    }

    /// Declares that the operator needs no plain kernel: its body runs on a device that has none of
    /// its own, and is the reference for one that has.
    pub const fn optional_kernel(self) -> Self {
        Self {
            has_optional_kernel: true,
            ..self
        }
    }

    /// Declares that the operator is a layer.
    pub const fn layer(self, spec: LayerSpec) -> Self {
        Self {
            layer: Some(spec),
            ..self
        }
    }

    /// Declares the inputs that hold a layer's weight, gain or bias.
    pub const fn parameters(self, parameters: &'static [usize]) -> Self {
        Self { parameters, ..self }
    }

    /// Declares the inputs that must never train.
    pub const fn settings(self, settings: &'static [usize]) -> Self {
        Self { settings, ..self }
    }

    /// Whether every form of the operator is written in terms of others.
    pub fn is_composite(&self) -> bool {
        self.infer.is_none()
    }

    /// Writes the node's expansion and returns its outputs, if this form of the operator has one.
    pub fn expanded(
        &self,
        ctx: &InferenceContext,
        builder: &Builder,
    ) -> Result<Option<Vec<String>>> {
        let Some((applies, expand)) = self.expansion else {
            return Ok(None);
        };
        let is_composite = match applies {
            Applies::ByNode(applies) => applies(ctx.node),
            Applies::ByInputs(applies) => applies(ctx),
        };
        if is_composite {
            expand(ctx, builder).map(Some)
        } else {
            Ok(None)
        }
    }

    /// Whether a gradient can flow from the outputs into the input at this position.
    pub fn passes_gradient_to(&self, input: usize) -> bool {
        match self.derivative {
            Derivative::Missing => !self.settings.contains(&input),
            Derivative::Zero => false,
            Derivative::Rule(inputs, _) => inputs.is_empty() || inputs.contains(&input),
        }
    }

    /// Checks a node's inputs, outputs and attributes against this definition.
    pub(super) fn check(&self, node: &Node) -> Result<()> {
        self.check_inputs(node)?;
        self.check_outputs(node)?;
        self.check_attributes(node)
    }

    fn check_inputs(&self, node: &Node) -> Result<()> {
        let count = node.inputs.len();
        let min = *self.inputs.start();
        let max = *self.inputs.end();
        // None of a variadic operator's inputs is optional.
        let required = if max == MANY { count.max(min) } else { min };
        if let Some(missing) = (0..required).find(|&index| node.input(index).is_none()) {
            bail!("it lacks input {missing}");
        }
        ensure!(
            count <= max,
            "it has {count} inputs, and at most {max} are supported"
        );
        Ok(())
    }

    fn check_outputs(&self, node: &Node) -> Result<()> {
        ensure!(
            node.outputs.iter().any(|name| !name.is_empty()),
            "it has no output"
        );
        let count = node.outputs.len();
        let max = self.max_outputs;
        ensure!(
            count <= max,
            "it has {count} outputs, and at most {max} are supported"
        );
        Ok(())
    }

    fn check_attributes(&self, node: &Node) -> Result<()> {
        let mut problems = Vec::new();
        for attribute in &node.attributes {
            match self
                .attributes
                .iter()
                .find(|declared| declared.name() == attribute.name)
            {
                Some(declared) => problems.extend(declared.problem_with(&attribute.value)),
                None => problems.push(format!("the attribute '{}' is unknown", attribute.name)),
            }
        }
        ensure!(problems.is_empty(), "{}", problems.join(", and "));
        Ok(())
    }
}
