//! The functions that a recurrent layer may name in `activations`.

use anyhow::{Context, Result, ensure};

use crate::{Attribute, AttributeValue, Builder, Node};

/// Writes the function of `x`, given alpha and beta, in operators that are not composite.
type Write = fn(&Builder, &str, f32, f32) -> String;

/// Each function, with the defaults of those of alpha and beta that it takes.
const FUNCTIONS: &[(&str, &[Option<f32>], Write)] = &[
    ("Relu", &[], |b, x, _, _| b.op("Relu", &[x])),
    ("Tanh", &[], |b, x, _, _| b.op("Tanh", &[x])),
    ("Sigmoid", &[], |b, x, _, _| b.op("Sigmoid", &[x])),
    ("Softplus", &[], |b, x, _, _| b.op("Softplus", &[x])),
    ("Softsign", &[], |b, x, _, _| b.div(x, &b.add(&b.op("Abs", &[x]), &b.float(1.0)))),
    ("Affine", &[Some(1.0), Some(0.0)], affine),
    ("ScaledTanh", &[None, None], |b, x, alpha, beta| b.scaled(&b.op("Tanh", &[&b.scaled(x, beta)]), alpha)),
    ("HardSigmoid", &[Some(0.2), Some(0.5)], |b, x, alpha, beta| clip(b, &affine(b, x, alpha, beta), 0.0, 1.0)),
    ("LeakyRelu", &[Some(0.01)], |b, x, alpha, _| above(b, x, 0.0, &b.scaled(x, alpha))),
    ("ThresholdedRelu", &[Some(1.0)], |b, x, alpha, _| above(b, x, alpha, &b.float(0.0))),
    // An exponential that overflowed on the unused side would make the gradient NaN.
    ("Elu", &[Some(1.0)], |b, x, alpha, _| {
        above(b, x, 0.0, &affine(b, &b.op("Exp", &[&clip(b, x, f32::MIN, 0.0)]), alpha, -alpha))
    }),
];

const ARGUMENTS: [&str; 2] = ["activation_alpha", "activation_beta"];

fn affine(b: &Builder, x: &str, alpha: f32, beta: f32) -> String {
    b.add(&b.scaled(x, alpha), &b.float(beta))
}

pub fn clip(b: &Builder, x: &str, min: f32, max: f32) -> String {
    b.op("Clip", &[x, &b.float(min), &b.float(max)])
}

/// `x` where it exceeds the threshold.
fn above(b: &Builder, x: &str, threshold: f32, otherwise: &str) -> String {
    b.op("Where", &[&b.op("Greater", &[x, &b.float(threshold)]), x, otherwise])
}

pub struct Activation {
    name: &'static str,
    arguments: Vec<f32>,
    write: Write,
}

impl Activation {
    /// The node's activations. Only those that take an alpha or a beta use one up.
    pub fn all_of(node: &Node, defaults: &[&str]) -> Result<Vec<Self>> {
        let names = match node.attribute("activations") {
            Some(AttributeValue::Texts(names)) if !names.is_empty() => names.iter().map(String::as_str).collect(),
            _ => defaults.to_vec(),
        };
        let mut given = ARGUMENTS.map(|name| node.floats(name).unwrap_or_default().iter().copied());
        let read = |wanted: &str| {
            let function = FUNCTIONS.iter().find(|function| function.0.eq_ignore_ascii_case(wanted));
            let &(name, defaults, write) = function.with_context(|| format!("the activation '{wanted}' is unknown"))?;
            let arguments: Vec<f32> =
                defaults.iter().zip(&mut given).filter_map(|(&default, given)| given.next().or(default)).collect();
            ensure!(arguments.len() == defaults.len(), "{name} needs {}", ARGUMENTS.join(" and "));
            Ok(Self { name, arguments, write })
        };
        names.into_iter().map(read).collect()
    }

    /// The attributes from which [`Activation::all_of`] reads these again.
    pub fn attributes(all: &[Self]) -> Vec<Attribute> {
        let names = all.iter().map(|activation| activation.name.to_owned()).collect();
        let mut attributes = vec![Attribute::new("activations", AttributeValue::Texts(names))];
        for (index, name) in ARGUMENTS.into_iter().enumerate() {
            let values: Vec<f32> =
                all.iter().filter_map(|activation| activation.arguments.get(index)).copied().collect();
            attributes.extend((!values.is_empty()).then(|| Attribute::new(name, values)));
        }
        attributes
    }

    pub fn apply(&self, b: &Builder, x: &str) -> String {
        let argument = |index: usize| self.arguments.get(index).copied().unwrap_or_default();
        (self.write)(b, x, argument(0), argument(1))
    }
}
