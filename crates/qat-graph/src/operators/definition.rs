//! What the project knows about an operator.

use std::ops::RangeInclusive;

use anyhow::{Result, ensure};

use super::Backward;
use super::layer::LayerSpec;
use crate::{AttributeValue, Builder, DType, Fact, Node, Site, Tensor};

/// Gives the type and shape of each output, and refuses inputs that do not fit together.
pub type Infer = fn(&Site) -> Result<Vec<Fact>>;
/// Computes the only output, of this type and shape, from inputs that are all known.
pub type Evaluate = fn(&Site, DType, &[usize]) -> Result<Tensor>;
/// Writes the gradient of the input at this position. It is called only for those that are needed.
pub type Gradient = fn(&Backward, usize) -> Result<String>;
/// Writes the node in terms of other operators, and returns its outputs.
pub type Expand = fn(&Site, &Builder) -> Result<Vec<String>>;
/// Writes one of our operators in standard ones, for any rank and size, and returns its outputs.
pub type Body = fn(&Node, &Builder) -> Result<Vec<String>>;

/// Which forms of an operator are composite.
#[derive(Clone, Copy)]
enum Applies {
    Nodes(fn(&Node) -> bool),
    Sites(fn(&Site) -> bool),
}

/// No upper limit on the number of inputs or outputs.
pub const MANY: usize = usize::MAX;

pub struct Operator {
    /// With its domain, as in [`Node::new`].
    pub kind: &'static str,
    pub inputs: RangeInclusive<usize>,
    pub max_outputs: usize,
    pub attributes: &'static [Declared],
    pub role: Role,
    /// `None` for a composite, whose shapes are those of its expansion.
    pub infer: Option<Infer>,
    pub evaluate: Option<Evaluate>,
    pub derivative: Derivative,
    expansion: Option<(Applies, Expand)>,
    pub body: Option<Body>,
    /// The declaration that the operator is a layer, if it is one.
    pub layer: Option<LayerSpec>,
    /// The inputs that hold a layer's weight, gain or bias.
    pub parameters: &'static [usize],
    /// The inputs that configure the operator or hold its statistics, and are never parameters.
    pub settings: &'static [usize],
}

/// An attribute that an operator accepts, by type and name.
#[derive(Clone, Copy)]
pub enum Declared {
    Int(&'static str),
    Ints(&'static str),
    Float(&'static str),
    Floats(&'static str),
    /// Any text.
    Text(&'static str),
    Texts(&'static str),
    /// One of these texts.
    Choice(&'static str, &'static [&'static str]),
    Value(&'static str),
    Subgraph(&'static str),
}

/// What an operator does to its first input, for passes that look through nodes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// Changes the shape at most.
    Reshape,
    /// Picks or reorders elements, so it commutes with per-tensor quantization.
    Move,
    /// Works element by element, with broadcasting.
    Elementwise,
    Other,
}

#[derive(Clone, Copy)]
pub enum Derivative {
    /// Training through this operator is an error.
    Missing,
    /// The outputs are flat in the inputs, or must not pass a gradient.
    Zero,
    /// A rule for the inputs at these positions; an empty list means all.
    Rule(&'static [usize], Gradient),
}

impl Operator {
    /// An operator that the runtime has a kernel for.
    pub const fn new(kind: &'static str, inputs: RangeInclusive<usize>, infer: Infer) -> Self {
        Self { infer: Some(infer), ..Self::blank(kind, inputs) }
    }

    /// An operator that is a composition of others. It needs no shape rule, gradient or kernel.
    pub const fn composite(kind: &'static str, inputs: RangeInclusive<usize>, expand: Expand) -> Self {
        Self::blank(kind, inputs).expand_when(|_| true, expand)
    }

    const fn blank(kind: &'static str, inputs: RangeInclusive<usize>) -> Self {
        Self {
            kind,
            inputs,
            max_outputs: 1,
            attributes: &[],
            role: Role::Other,
            infer: None,
            evaluate: None,
            derivative: Derivative::Missing,
            expansion: None,
            body: None,
            layer: None,
            parameters: &[],
            settings: &[],
        }
    }

    pub const fn outputs(self, max_outputs: usize) -> Self {
        Self { max_outputs, ..self }
    }

    pub const fn attributes(self, attributes: &'static [Declared]) -> Self {
        Self { attributes, ..self }
    }

    pub const fn role(self, role: Role) -> Self {
        Self { role, ..self }
    }

    pub const fn evaluate(self, evaluate: Evaluate) -> Self {
        Self { evaluate: Some(evaluate), ..self }
    }

    /// A gradient for every input.
    pub const fn gradient(self, rule: Gradient) -> Self {
        self.gradient_of(&[], rule)
    }

    pub const fn gradient_of(self, inputs: &'static [usize], rule: Gradient) -> Self {
        Self { derivative: Derivative::Rule(inputs, rule), ..self }
    }

    pub const fn zero_gradient(self) -> Self {
        Self { derivative: Derivative::Zero, ..self }
    }

    /// Makes some forms of an operator composite.
    pub const fn expand_when(self, applies: fn(&Node) -> bool, expand: Expand) -> Self {
        Self { expansion: Some((Applies::Nodes(applies), expand)), ..self }
    }

    /// Like [`Operator::expand_when`], for forms that only the shapes of the inputs tell apart.
    pub const fn expand_for(self, applies: fn(&Site) -> bool, expand: Expand) -> Self {
        Self { expansion: Some((Applies::Sites(applies), expand)), ..self }
    }

    pub const fn body(self, body: Body) -> Self {
        Self { body: Some(body), ..self }
    }

    /// Declares that the operator is a layer.
    pub const fn layer(self, spec: LayerSpec) -> Self {
        Self { layer: Some(spec), ..self }
    }

    pub const fn parameters(self, parameters: &'static [usize]) -> Self {
        Self { parameters, ..self }
    }

    pub const fn settings(self, settings: &'static [usize]) -> Self {
        Self { settings, ..self }
    }

    pub fn is_composite(&self) -> bool {
        self.infer.is_none()
    }

    /// Writes the node's expansion and returns its outputs, if it has one.
    pub fn expanded(&self, site: &Site, builder: &Builder) -> Result<Option<Vec<String>>> {
        let applies = |&(applies, _): &(Applies, Expand)| match applies {
            Applies::Nodes(applies) => applies(site.node),
            Applies::Sites(applies) => applies(site),
        };
        self.expansion.filter(applies).map(|(_, expand)| expand(site, builder)).transpose()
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
        let (least, most) = (*self.inputs.start(), *self.inputs.end());
        let required = if most == MANY { node.inputs.len().max(least) } else { least };
        if let Some(missing) = (0..required).find(|&index| node.input(index).is_none()) {
            anyhow::bail!("it lacks input {missing}");
        }
        ensure!(node.inputs.len() <= most, "it has {} inputs, and at most {most} are supported", node.inputs.len());
        ensure!(node.outputs.iter().any(|name| !name.is_empty()), "it has no output");
        let (outputs, most) = (node.outputs.len(), self.max_outputs);
        ensure!(outputs <= most, "it has {outputs} outputs, and at most {most} are supported");
        let problems: Vec<String> = (node.attributes.iter())
            .filter_map(|attribute| match self.attributes.iter().find(|declared| declared.name() == attribute.name) {
                None => Some(format!("the attribute '{}' is unknown", attribute.name)),
                Some(declared) => declared.problem_with(&attribute.value),
            })
            .collect();
        ensure!(problems.is_empty(), "{}", problems.join(", and "));
        Ok(())
    }
}

impl Declared {
    pub fn name(self) -> &'static str {
        let (Self::Int(name)
        | Self::Ints(name)
        | Self::Float(name)
        | Self::Floats(name)
        | Self::Text(name)
        | Self::Texts(name)
        | Self::Choice(name, _)
        | Self::Value(name)
        | Self::Subgraph(name)) = self;
        name
    }

    fn problem_with(self, value: &AttributeValue) -> Option<String> {
        use AttributeValue as Given;
        match (self, value) {
            (Self::Choice(name, choices), Given::Text(text)) => (!choices.contains(&text.as_str()))
                .then(|| format!("{name} = '{text}' is not supported (only {})", choices.join(", "))),
            (Self::Int(_), Given::Int(_))
            | (Self::Ints(_), Given::Ints(_))
            | (Self::Float(_), Given::Float(_))
            | (Self::Floats(_), Given::Floats(_))
            | (Self::Text(_), Given::Text(_))
            | (Self::Texts(_), Given::Texts(_))
            | (Self::Value(_), Given::Tensor(_))
            | (Self::Subgraph(_), Given::Graph(_)) => None,
            _ => Some(format!("the attribute '{}' has the wrong type", self.name())),
        }
    }
}
