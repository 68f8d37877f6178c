//! Recognizes ONNX Runtime's built-in losses at the end of its eval graph.

use std::collections::HashMap;
use std::str::Split;

use anyhow::Result;
use qat_graph::operators::loss::IGNORED_LABEL;
use qat_graph::{DType, Model, Node, UseDef, ValueInfo};

use crate::analysis::AnalyzedModel;
use crate::loss::{LossKind, LossOptions};

/// The built-in losses in prefix notation, over the model's output `y`, the input `t` with the
/// labels or targets, and constants.
const FORMULAS: [(LossKind, &str); 4] = [
    (LossKind::CrossEntropy, "SoftmaxCrossEntropyLoss y t"),
    (LossKind::Mse, "ReduceMean Pow Sub y t 2"),
    (LossKind::L1, "ReduceMean Abs Sub y t"),
    (
        LossKind::BceWithLogits,
        "ReduceMean Neg Add Mul Log Sigmoid y t Mul Log Sub 1 Sigmoid y Sub 1 t",
    ),
];

/// A built-in loss in a graph.
struct BuiltInLoss<'a> {
    kind: LossKind,
    /// The model's value that it reads.
    output: &'a str,
    /// The input with the labels or targets.
    expected: &'a str,
}

/// Splits a model whose output `loss` is one of ours into the model before that, and our options
/// for the loss. The value that the loss reads comes first among the model's outputs.
pub fn split_off(whole: &Model, loss: &str) -> Result<Option<(Model, LossOptions)>> {
    let use_def = UseDef::new(&whole.graph);
    let Some(BuiltInLoss {
        kind,
        output,
        expected,
    }) = recognize(&use_def, loss)
    else {
        return Ok(None);
    };

    let declared = whole.graph.outputs.iter().find(|info| info.name == output);
    let undeclared = ValueInfo {
        shape: None,
        ..ValueInfo::new(output, DType::Float32, [])
    };
    let mut model = whole.clone();
    let graph = &mut model.graph;
    graph
        .outputs
        .retain(|info| info.name != loss && info.name != output);
    graph
        .outputs
        .insert(0, declared.cloned().unwrap_or(undeclared));
    graph.prune();
    graph.drop_stale_declarations(&whole.graph);
    // Our loss must take its labels under the same name, and be their only reader.
    if expected != kind.expected_name() || graph.read_counts().contains_key(expected) {
        return Ok(None);
    }
    graph.inputs.retain(|info| info.name != expected);
    if declared.is_none() {
        let analyzed = AnalyzedModel::from(model.clone());
        model.graph.outputs[0] = analyzed.working()?.facts[output].to_info(output);
    }
    let class_axis = (kind == LossKind::CrossEntropy).then_some(1);
    Ok(Some((
        model,
        LossOptions {
            kind,
            class_axis,
            on: vec![output.into()],
            ..LossOptions::default()
        },
    )))
}

/// Finds the formula by which the value `loss` is computed.
fn recognize<'a>(use_def: &'a UseDef<'a>, loss: &'a str) -> Option<BuiltInLoss<'a>> {
    for (kind, formula) in FORMULAS {
        let mut matcher = FormulaMatcher {
            use_def,
            words: formula.split(' '),
            variables: HashMap::new(),
        };
        if matcher.take_expression(loss) && matcher.words.next().is_none() {
            return Some(BuiltInLoss {
                kind,
                output: matcher.variables["y"],
                expected: matcher.variables["t"],
            });
        }
    }
    None
}

/// Compares a graph with a formula, word by word.
struct FormulaMatcher<'a> {
    use_def: &'a UseDef<'a>,
    /// The rest of the formula.
    words: Split<'static, char>,
    /// The value that each variable stood for where it first appeared.
    variables: HashMap<&'static str, &'a str>,
}

impl<'a> FormulaMatcher<'a> {
    /// Takes the words of one expression, and returns whether that is how a value is computed.
    fn take_expression(&mut self, name: &'a str) -> bool {
        let word = self.words.next().unwrap_or_default();
        if word == "y" || word == "t" {
            return *self.variables.entry(word).or_insert(name) == name;
        }
        if let Ok(number) = word.parse::<f32>() {
            return self
                .use_def
                .graph
                .constant(name)
                .is_some_and(|tensor| *tensor.to_f32() == [number]);
        }
        let Some(node) = self.use_def.producer(name) else {
            return false;
        };
        node.is(word)
            && node.output(0) == Some(name)
            && has_default_reduction(node)
            && node.inputs.iter().all(|input| self.take_expression(input))
    }
}

/// Whether the node, if it reduces, takes the mean of all terms and ignores the label that we do.
fn has_default_reduction(node: &Node) -> bool {
    node.ints("axes").is_none()
        && node
            .text("reduction")
            .is_none_or(|reduction| reduction == "mean")
        && node
            .int("ignore_index")
            .is_none_or(|label| label == IGNORED_LABEL)
}
