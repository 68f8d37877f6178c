//! The functions that a recurrent layer may name in `activations`.

use anyhow::{Context, Result};

use crate::graph::{Attribute, AttributeValue, Builder, Node};
use crate::operators::activation::softsign;

/// Writes the function of `x`, given alpha and beta, in operators that are not composite.
type Write = fn(&Builder, &str, f32, f32) -> String;

/// A function that a layer may name.
struct ActivationFunction {
    name: &'static str,
    /// The default of alpha if it takes one, and then of beta. `None` marks a required one.
    defaults: &'static [Option<f32>],
    write: Write,
}

const fn function(
    name: &'static str,
    defaults: &'static [Option<f32>],
    write: Write,
) -> ActivationFunction {
    ActivationFunction {
        name,
        defaults,
        write,
    }
}

const FUNCTIONS: &[ActivationFunction] = &[
    function("Relu", &[], |b, x, _, _| b.op("Relu", &[x])),
    function("Tanh", &[], |b, x, _, _| b.op("Tanh", &[x])),
    function("Sigmoid", &[], |b, x, _, _| b.op("Sigmoid", &[x])),
    function("Softplus", &[], |b, x, _, _| b.op("Softplus", &[x])),
    function("Softsign", &[], |b, x, _, _| softsign(b, x)),
    function("Affine", &[Some(1.0), Some(0.0)], affine),
    function("ScaledTanh", &[None, None], |b, x, alpha, beta| {
        b.scaled(&b.op("Tanh", &[&b.scaled(x, beta)]), alpha)
    }),
    function(
        "HardSigmoid",
        &[Some(0.2), Some(0.5)],
        |b, x, alpha, beta| clip(b, &affine(b, x, alpha, beta), 0.0, 1.0),
    ),
    function("LeakyRelu", &[Some(0.01)], |b, x, alpha, _| {
        above(b, x, 0.0, &b.scaled(x, alpha))
    }),
    function("ThresholdedRelu", &[Some(1.0)], |b, x, alpha, _| {
        above(b, x, alpha, &b.float(0.0))
    }),
    function("Elu", &[Some(1.0)], |b, x, alpha, _| {
        // An exponential that overflowed on the unused side would make the gradient NaN.
        let exponential = b.op("Exp", &[&clip(b, x, f32::MIN, 0.0)]);
        above(b, x, 0.0, &affine(b, &exponential, alpha, -alpha))
    }),
];

/// The attributes that list the alphas and the betas of a layer's activations.
const ARGUMENTS: [&str; 2] = ["activation_alpha", "activation_beta"];

/// Writes `alpha * x + beta`.
fn affine(b: &Builder, x: &str, alpha: f32, beta: f32) -> String {
    b.add(&b.scaled(x, alpha), &b.float(beta))
}

/// Clamps `x` between two numbers.
pub fn clip(b: &Builder, x: &str, min: f32, max: f32) -> String {
    b.op("Clip", &[x, &b.float(min), &b.float(max)])
}

/// Writes `x` where it exceeds the threshold, and `otherwise` elsewhere.
fn above(b: &Builder, x: &str, threshold: f32, otherwise: &str) -> String {
    b.op(
        "Where",
        &[&b.op("Greater", &[x, &b.float(threshold)]), x, otherwise],
    )
}

/// One activation of a layer: a function, and those of alpha and beta that it takes.
pub struct Activation {
    function: &'static ActivationFunction,
    arguments: Vec<f32>,
}

impl Activation {
    /// Reads the node's activations, which are `defaults` if it names none.
    pub fn all_of(node: &Node, defaults: &[&str]) -> Result<Vec<Self>> {
        let names = match node.attribute("activations") {
            Some(AttributeValue::Texts(names)) if !names.is_empty() => {
                names.iter().map(String::as_str).collect()
            }
            _ => defaults.to_vec(),
        };
        // Only a function that takes an alpha or a beta uses up the next one of that list.
        let mut unused =
            ARGUMENTS.map(|name| node.floats(name).unwrap_or_default().iter().copied());
        let mut activations = Vec::new();
        for name in names {
            let function = FUNCTIONS
                .iter()
                .find(|function| function.name.eq_ignore_ascii_case(name))
                .with_context(|| format!("the activation '{name}' is unknown"))?;
            let mut arguments = Vec::new();
            for (&default, given) in function.defaults.iter().zip(&mut unused) {
                let argument = given.next().or(default);
                arguments.push(argument.with_context(|| {
                    format!("{} needs {}", function.name, ARGUMENTS.join(" and "))
                })?);
            }
            activations.push(Self {
                function,
                arguments,
            });
        }
        Ok(activations)
    }

    /// Returns the attributes from which [`Activation::all_of`] reads these again.
    pub fn attributes(all: &[Self]) -> Vec<Attribute> {
        let names = all
            .iter()
            .map(|activation| activation.function.name.to_owned())
            .collect();
        let mut attributes = vec![Attribute::new("activations", AttributeValue::Texts(names))];
        for (index, name) in ARGUMENTS.into_iter().enumerate() {
            let values: Vec<f32> = all
                .iter()
                .filter_map(|activation| activation.arguments.get(index))
                .copied()
                .collect();
            if !values.is_empty() {
                attributes.push(Attribute::new(name, values));
            }
        }
        attributes
    }

    /// Writes the activation of `x`.
    pub fn apply(&self, b: &Builder, x: &str) -> String {
        let argument = |index: usize| self.arguments.get(index).copied().unwrap_or_default();
        (self.function.write)(b, x, argument(0), argument(1))
    }
}
