//! ONNX Runtime's built-in losses: adds one to a model, and recognizes one at the end of an eval graph.

use std::collections::HashMap;
use std::str::Split;

use anyhow::{Context, Result, bail};
use qat_graph::operators::loss::IGNORED_LABEL;
use qat_graph::{DType, Graph, Model, Names, Node, Tensor, UseDef, ValueInfo};

use super::declaration;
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

/// Adds a built-in loss to a model, and returns its declaration. It `reads` a prediction, and
/// perhaps the labels or targets, which become an input unless the model has them.
pub fn add(model: &mut Model, kind: LossKind, reads: &[String]) -> Result<ValueInfo> {
    let (output, expected) = match reads {
        [output] => (output, kind.expected_name()),
        [output, expected] => (output, expected.as_str()),
        _ => bail!("the loss cannot read all of {reads:?}; choose one with `loss_input_names`"),
    };
    let mut input = declaration(model, output)?;
    input.name = expected.into();
    if kind == LossKind::CrossEntropy {
        let mut shape = input.shape.take().filter(|shape| shape.len() >= 2);
        let classes = shape.as_mut().map(|shape| shape.remove(1));
        classes.with_context(|| format!("'{output}' has no axis of classes after its batch"))?;
        input = ValueInfo::new(expected, DType::Int64, shape.unwrap_or_default());
    }
    let graph = &mut model.graph;
    if graph.defined_names().all(|name| name != expected) {
        graph.inputs.push(input);
    }
    let formula = FORMULAS.iter().find(|(own, _)| *own == kind);
    let (_, formula) = formula.context("ONNX Runtime has no such loss")?;
    let mut writer = FormulaWriter {
        names: Names::of(graph),
        words: formula.split(' '),
        graph,
        output,
        expected,
    };
    Ok(ValueInfo::new(
        &writer.write_expression(),
        DType::Float32,
        [],
    ))
}

/// Adds the nodes of a formula to a graph, word by word.
struct FormulaWriter<'a> {
    graph: &'a mut Graph,
    names: Names,
    /// The rest of the formula.
    words: Split<'static, char>,
    output: &'a str,
    expected: &'a str,
}

impl FormulaWriter<'_> {
    /// Takes the words of one expression, and returns the name of its value.
    fn write_expression(&mut self) -> String {
        let word = self.words.next().unwrap_or_default();
        let arity = match word {
            "y" => return self.output.into(),
            "t" => return self.expected.into(),
            "Abs" | "Log" | "Neg" | "ReduceMean" | "Sigmoid" => 1,
            _ => 2,
        };
        let name = self.names.fresh(&format!("loss/{word}"));
        if let Ok(number) = word.parse() {
            self.graph.set_constant(&name, Tensor::scalar(number));
            return name;
        }
        let mut node = Node::new(word, &[], &[&name]);
        node.inputs = (0..arity).map(|_| self.write_expression()).collect();
        if word == "ReduceMean" {
            node = node.with("keepdims", 0);
        }
        self.graph.nodes.push(node);
        name
    }
}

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
