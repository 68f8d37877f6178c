//! ONNX Runtime's fused operators.

use qat_graph::{DType, Tensor};

use crate::harness::{Case, case, integers};

fn int32(shape: &[usize], values: &[i64]) -> Tensor {
    integers(DType::Int32, shape, values)
}

/// Padding masks for 2 samples, 3 queries and 3 keys.
fn masks() -> [Tensor; 4] {
    [
        int32(&[2], &[2, 3]),
        int32(&[8], &[2, 3, 0, 3, 6, 0, 3, 6]),
        int32(&[2, 3], &[1, 1, 0, 1, 0, 1]),
        int32(
            &[2, 3, 3],
            &[1, 1, 0, 1, 0, 1, 0, 1, 1, 1, 0, 0, 1, 1, 1, 0, 0, 1],
        ),
    ]
}

/// Attention in 2 heads, whose projection to queries, keys and values has so many columns.
fn attention(columns: usize) -> Case {
    case("com.microsoft.Attention")
        .x(&[2, 3, 4])
        .within(&[4, columns], -0.7, 0.7)
        .x(&[columns])
        .with("num_heads", 2)
}

#[test]
fn attention_with_its_projection() {
    attention(12).check();
    attention(14)
        .with("qkv_hidden_sizes", vec![4, 4, 6])
        .with("scale", 0.3)
        .check();
    attention(12)
        .skip()
        .skip()
        .x(&[1, 2, 3, 3])
        .with("unidirectional", 1)
        .check();
    for mask in masks().into_iter().chain([int32(&[4], &[3, 2, 1, 0])]) {
        attention(12).input(mask.clone()).check();
        attention(12)
            .input(mask)
            .with("unidirectional", 1)
            .with("mask_filter_value", -1.5)
            .check();
    }
    let mask = int32(&[2, 5], &[1, 1, 1, 1, 0, 1, 0, 1, 1, 1]);
    attention(12)
        .input(mask)
        .x(&[2, 2, 2, 2, 2])
        .with("unidirectional", 1)
        .outputs(2)
        .check();
    attention(12).outputs(2).check();
}

#[test]
fn attention_names_what_it_refuses() {
    assert!(
        attention(12)
            .with("do_rotary", 1)
            .error()
            .contains("do_rotary")
    );
    assert!(
        attention(12)
            .with("num_heads", 3)
            .error()
            .contains("3 heads")
    );
    assert!(attention(13).error().contains("13 columns"));
    assert!(
        attention(12)
            .input(int32(&[1, 1, 1, 1], &[1]))
            .error()
            .contains("rank 4")
    );
    assert!(
        case("com.microsoft.MultiHeadAttention")
            .x(&[1, 2, 2, 3, 2])
            .with("num_heads", 2)
            .error()
            .contains("packed")
    );
}

#[test]
fn multi_head_attention() {
    let queries = || {
        case("com.microsoft.MultiHeadAttention")
            .x(&[2, 3, 4])
            .with("num_heads", 2)
    };
    let over = |keys| queries().x(&[2, keys, 4]).x(&[2, keys, 6]);
    over(5).check();
    over(5)
        .x(&[14])
        .with("unidirectional", 1)
        .with("scale", 0.4)
        .check();
    for mask in masks() {
        over(3).x(&[14]).input(mask).x(&[1, 2, 3, 3]).check();
    }
    queries().x(&[2, 2, 5, 2]).x(&[2, 2, 5, 2]).x(&[12]).check();
    let with_past = queries()
        .x(&[2, 3, 4])
        .x(&[2, 3, 4])
        .x(&[12])
        .skip()
        .skip()
        .x(&[2, 2, 2, 2])
        .x(&[2, 2, 2, 2]);
    with_past.with("unidirectional", 1).outputs(3).check();
}

#[test]
fn normalizations_with_a_skip() {
    for kind in [
        "com.microsoft.SkipLayerNormalization",
        "com.microsoft.SkipSimplifiedLayerNormalization",
    ] {
        case(kind).x(&[2, 3, 5]).x(&[3, 5]).x(&[5]).check();
        case(kind)
            .x(&[2, 3, 5])
            .x(&[2, 3, 5])
            .x(&[5])
            .x(&[5])
            .with("epsilon", 0.1)
            .outputs(4)
            .check();
    }
    case("com.microsoft.SkipLayerNormalization")
        .x(&[2, 3, 5])
        .x(&[1, 3, 5])
        .x(&[5])
        .x(&[5])
        .x(&[5])
        .outputs(4)
        .check();
}

#[test]
fn embeddings() {
    let ids =
        || case("com.microsoft.EmbedLayerNormalization").input(int32(&[2, 3], &[4, 0, 4, 1, 2, 3]));
    let flags = || int32(&[2, 3], &[1, 1, 0, 1, 0, 0]);
    ids()
        .input(flags())
        .x(&[5, 4])
        .x(&[6, 4])
        .x(&[2, 4])
        .x(&[4])
        .x(&[4])
        .input(flags())
        .outputs(3)
        .check();
    let without_segments = || {
        ids()
            .skip()
            .x(&[5, 4])
            .x(&[6, 4])
            .skip()
            .x(&[4])
            .x(&[4])
            .outputs(2)
    };
    without_segments().check();
    without_segments()
        .skip()
        .input(int32(&[1, 3], &[2, 5, 2]))
        .check();
    assert!(ids().skip().x(&[5, 4]).error().contains("lacks input 3"));
}

#[test]
fn products_with_transposes() {
    let product = |a, b| case("com.microsoft.FusedMatMul").x(a).x(b);
    product(&[2, 3, 4], &[2, 5, 4])
        .with("transB", 1)
        .with("alpha", 0.5)
        .check();
    product(&[4], &[3, 4])
        .with("transA", 1)
        .with("transB", 1)
        .check();
    assert!(
        product(&[4, 3], &[4])
            .with("transA", 1)
            .error()
            .contains("B is a vector")
    );
    product(&[4, 2, 3, 5], &[4, 2, 3, 2])
        .with("transA", 1)
        .with("transBatchA", 1)
        .with("transBatchB", 1)
        .check();
}
