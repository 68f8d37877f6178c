//! A test that `docs/operators.md` is current. With `QAT_UPDATE_DOCS=1` it rewrites the page.

use std::fs;

use qat_graph::Node;
use qat_graph::operators::region::is_marker;
use qat_graph::operators::sequence::is_on_sequence;
use qat_graph::operators::{self, Declared, Derivative, Operator};

use crate::support::repository;

const INTRODUCTION: &str = "# Operators

This page is generated from the code, by `QAT_UPDATE_DOCS=1 cargo test`.

Operators are read from opset 7 to 29. Any other operator or attribute is an error that counts such nodes by operator.
A size may [depend on values](models.md#sizes-that-depend-on-values), but a rank may not. So axes, such as those of a reduction or a
Squeeze, must follow from constants.

A *composite* is expanded into other operators, and has their gradients. *Zero* means that the result is flat in the inputs.

These forms are refused by name:

- a quantizer to float8, or a Cast to float8e5m2, with `saturate = 0`, and the types float4e2m1 and float8e8m0;
- BitCast of a float other than float32, as every float is computed as a float32;
- the gradient of Det, and Inverse, for matrices of over 16 rows, and RoiAlign with a `sampling_ratio` over 256;
- AveragePool with `count_include_pad` where a dilated window overhangs the padding, on which ONNX and onnxruntime disagree;
- linear or cubic Resize of integers, whose rounding is unspecified;
- the decoding and GPU forms of ONNX Runtime's Attention and MultiHeadAttention: rotary positions, shared past buffers, packed
  inputs and 4-D masks;
- GroupQueryAttention that is not causal, or has a quantized cache, a sliding one that is not empty, gains for its queries and keys, or `query_seqlens`.

GroupQueryAttention takes padding on the right only, as in onnxruntime. The cache that it returns is always as long as the given one
and the new tokens together.

## Rewritten operators

These have no row below, as they are read as other operators. `qat quantize` writes them that way too.

| Operator | Is read as |
|---|---|
| Upsample, Scatter, DynamicSlice | Resize, ScatterElements, Slice |
| Affine, Crop, ImageScaler, ParametricSoftplus, Scale, ScaledTanh | The arithmetic or the Slice that each stands for |
| ONNX Runtime's FusedConv and FusedGemm | A layer and its activation |
";

/// Returns an operator's row of the table.
fn row(operator: &Operator) -> String {
    let name = operator.kind.rsplit('.').next().unwrap();
    let gradient = match operator.derivative {
        _ if ["QuantizeLinear", "DequantizeLinear"].contains(&name) => "fused to FakeQuant",
        _ if ["If", "Loop", "Scan"].contains(&name) => "through its subgraphs",
        _ if is_on_sequence(&Node::new(operator.kind, &[], &[])) => "through its tensors",
        _ if operator.is_composite() => "composite",
        Derivative::Rule(..) => "yes",
        Derivative::Zero => "zero",
        Derivative::Missing => "none",
    };
    let attribute = |declared: &Declared| match declared {
        Declared::Choice(name, choices) => format!("`{name}` ({})", choices.join(", ")),
        other => format!("`{}`", other.name()),
    };
    format!(
        "| {name} | {gradient} | {} |\n",
        operator
            .attributes
            .iter()
            .map(attribute)
            .collect::<Vec<_>>()
            .join(", ")
    )
}

/// Returns the whole page, with a table for each domain.
fn page() -> String {
    let sections = [
        ("", "Standard"),
        (
            "com.microsoft",
            "ONNX Runtime's, in `com.microsoft`\n\nThey stay fused in the export. This \
             domain's QuantizeLinear and DequantizeLinear are read too, and so are its [quantized \
             layers](models.md#qoperator-form).",
        ),
        (
            "ai.onnx.ml",
            "Classical machine learning's, in `ai.onnx.ml`",
        ),
        (
            "qat",
            "Ours, in `qat`\n\nThey appear only in the artifacts, each \
             with a function body in standard operators.",
        ),
    ];
    let mut page = INTRODUCTION.to_owned();
    for (domain, heading) in sections {
        let in_domain =
            |operator: &&Operator| operator.kind.rsplit_once('.').unwrap_or_default().0 == domain;
        let mut rows: Vec<String> = operators::all()
            .filter(in_domain)
            .filter(|operator| !is_marker(&Node::new(operator.kind, &[], &[])))
            .map(row)
            .collect();
        rows.sort_by_key(|row| row.to_lowercase());
        page += &format!(
            "\n## {heading}\n\n| Operator | Gradient | Attributes |\n|---|---|---|\n{}",
            rows.concat()
        );
    }
    page
}

#[test]
fn the_operator_page_is_current() {
    let path = repository("docs/operators.md");
    if std::env::var_os("QAT_UPDATE_DOCS").is_some() {
        fs::write(&path, page()).unwrap();
    }
    let written = fs::read_to_string(&path).unwrap().replace("\r\n", "\n");
    assert!(
        written == page(),
        "docs/operators.md is out of date; run `QAT_UPDATE_DOCS=1 cargo test`"
    );
}
