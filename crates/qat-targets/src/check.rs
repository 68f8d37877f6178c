//! Goes through a QDQ model, and lists what an engine would refuse or would not run in integers. It
//! reads only the file's constants, so operators that we cannot run are no obstacle.

use anyhow::Result;
use qat_graph::{Model, Node};
use qat_passes::normalize::flattened;
use qat_passes::quantizers::is_barrier;
use qat_passes::quantizers::reader::LinearQuantizer;

use crate::engine::QuantizedLayer;
use crate::finding::{Cause, Finding, Objections, Verdict};
use crate::layers::is_layer;
use crate::reader::Reader;
use crate::target::Target;
use crate::types::{Types, min_opset};

/// Lists what the engine would refuse, leave unfused or compute differently.
pub fn findings(model: &Model, target: Target) -> Result<Vec<Finding>> {
    let model = flattened(model, 0)?;
    let mut findings = dynamic_shapes(&model, target);
    findings.extend(target.engine().check_integer_forms(&model)?);
    Reader::new(&model, target).visit(&mut |reader| check_graph(reader, &mut findings));
    Ok(findings)
}

/// Says why the types of a QDQ model's layers give no integer kernels, if they give none.
pub fn missing_kernels(model: &Model, target: Target) -> Option<String> {
    let findings = findings(model, target).ok()?;
    findings
        .into_iter()
        .find(|finding| Cause::of(finding) == Cause::NoKernel)
        .map(|finding| finding.reason)
}

/// Lists the inputs of the model whose sizes the engine needs fixed.
pub fn dynamic_shapes(model: &Model, target: Target) -> Vec<Finding> {
    let mut findings = Vec::new();
    for input in model
        .graph
        .inputs
        .iter()
        .filter(|input| model.graph.constant(&input.name).is_none())
    {
        let mut found = Objections::default();
        target.engine().check_input(input, &mut found);
        findings.extend(found.about(|| format!("the input '{}'", input.name)));
    }
    findings
}

/// Adds the findings of one graph: those of its nodes in their order, and then its hazards.
fn check_graph(reader: &Reader, findings: &mut Vec<Finding>) {
    let engine = reader.target.engine();
    for node in &reader.use_def.graph.nodes {
        let mut found = Objections::default();
        if let Some(quantizer) = reader.quantizer(node) {
            check_validity(reader, &quantizer, &mut found);
            engine.check_quantizer(reader, &quantizer, &mut found);
        } else if is_layer(node) {
            check_layer(reader, node, &mut found);
        } else {
            engine.check_operator(reader, node, &mut found);
        }
        findings.extend(found.about(|| node.describe()));
    }
    for hazard in reader
        .hazards()
        .into_iter()
        .filter(|hazard| !hazard.is_harmless_now())
    {
        let mut found = Objections::default();
        found.add(hazard.verdict, hazard.reason);
        findings.extend(found.about(|| hazard.node.describe()));
    }
}

/// Checks what ONNX itself demands of a quantizer.
fn check_validity(reader: &Reader, quantizer: &LinearQuantizer, found: &mut Objections) {
    let is_per_axis = quantizer.scales.len() > 1;
    let is_blocked = quantizer.block_size > 0;
    let needed = min_opset(quantizer.dtype, is_per_axis, is_blocked);
    // ONNX Runtime's own operators do not depend on the opset.
    if quantizer.node.domain != "com.microsoft" && reader.opset < needed {
        found.refused(format!(
            "it needs opset {needed}, and the model has {}",
            reader.opset
        ));
    }
    if let Some(bad) = quantizer
        .scales
        .iter()
        .find(|scale| !(**scale > 0.0 && scale.is_finite()))
    {
        found.refused(format!(
            "its scale is {bad}, but must be positive and finite"
        ));
    }
}

/// Checks that a layer is quantized in types that have a kernel, and then asks the engine.
fn check_layer(reader: &Reader, node: &Node, found: &mut Objections) {
    let barrier = node
        .input(1)
        .and_then(|name| reader.use_def.producer(name))
        .filter(|node| is_barrier(node));
    let second_input = match barrier {
        Some(barrier) => reader.before(barrier, 0),
        None => reader.before(node, 1).or_else(|| {
            let folds = reader.target.engine().folds_transposed_weights();
            (reader.before_transpose(node, 1)).filter(|weight| folds && weight.block_size == 0)
        }),
    };
    let layer = QuantizedLayer {
        node,
        input: reader.before(node, 0),
        second_input,
    };
    if layer.types() == Types::FLOAT {
        if reader.constant(node, 1).is_some() {
            found.unfused("it is not quantized");
        }
        return;
    }
    if let Some(reason) = reader.target.runs_in_float(layer.types()) {
        found.add_caused(Verdict::Unfused, Cause::NoKernel, reason);
    } else if barrier.is_some() {
        found.unfused("a Sum lies between it and the quantizer of its second input");
    }
    reader.target.engine().check_layer(reader, &layer, found);
}

#[cfg(test)]
mod tests {
    use qat_graph::{DType, Graph, Tensor, ValueInfo};

    use super::*;

    /// Returns a model that multiplies a float input with an int8 weight of this scale.
    fn weight_only_model(scale: f32) -> Model {
        let mut graph = Graph {
            nodes: vec![
                Node::new("DequantizeLinear", &["levels", "scale"], &["weight"]),
                Node::new("MatMul", &["x", "weight"], &["y"]),
            ],
            inputs: vec![ValueInfo::fixed("x", DType::Float32, &[1, 2])],
            outputs: vec![ValueInfo::fixed("y", DType::Float32, &[1, 2])],
            ..Graph::default()
        };
        graph.set_constant("levels", Tensor::zeros(DType::Int8, &[2, 2]));
        graph.set_constant("scale", Tensor::scalar(scale));
        Model {
            ir_version: 10,
            opsets: vec![(String::new(), 13)],
            graph,
            ..Model::default()
        }
    }

    #[test]
    fn a_missing_kernel_is_found_by_its_cause() {
        let reason = missing_kernels(&weight_only_model(0.1), Target::Ort).unwrap();
        assert_eq!(
            reason,
            "the target ort has no kernel for int8 weights with float activations"
        );
    }

    #[test]
    fn onnxruntime_reads_a_table_with_a_scale_for_each_row_through_a_transpose() {
        let findings_along = |axis: i64| {
            let mut model = weight_only_model(0.1);
            model.graph.nodes = vec![
                Node::new("QuantizeLinear", &["x", "step"], &["bytes"]),
                Node::new("DequantizeLinear", &["bytes", "step"], &["rounded"]),
                Node::new("DequantizeLinear", &["levels", "scale"], &["table"]).with("axis", axis),
                Node::new("Transpose", &["table"], &["weight"]),
                Node::new("MatMul", &["rounded", "weight"], &["y"]),
            ];
            model.graph.set_constant("step", Tensor::scalar(0.1));
            model
                .graph
                .set_constant("scale", Tensor::from_f32(&[2], vec![0.1, 0.2]));
            Vec::from_iter(
                findings(&model, Target::Ort)
                    .unwrap()
                    .into_iter()
                    .map(|finding| finding.reason),
            )
        };
        assert!(findings_along(0).is_empty());
        assert_eq!(
            findings_along(1),
            ["its weight's scales lie along axis 0, not 1"]
        );
    }

    #[test]
    fn a_narrow_range_is_a_cause_only_for_an_engine_that_refuses_it() {
        let is_narrow = |scale, target| {
            let findings = findings(&weight_only_model(scale), target).unwrap();
            findings
                .iter()
                .any(|finding| Cause::of(finding) == Cause::NarrowRange)
        };
        assert!(is_narrow(1e-9, Target::Qnn));
        assert!(!is_narrow(0.1, Target::Qnn));
        assert!(!is_narrow(1e-9, Target::Ort));
    }
}
