//! Attention and rotary embeddings.

use qat_graph::DType;

use crate::harness::{Case, case, floats, integers};

/// Attention for 2 samples and 3 queries in 4 heads, over 5 keys in this many heads.
fn attention(heads: usize) -> Case {
    case("Attention")
        .x(&[2, 4, 3, 2])
        .x(&[2, heads, 5, 2])
        .x(&[2, heads, 5, 3])
        .opset(24)
}

#[test]
fn heads_flat_and_shared() {
    attention(4).known_axes(&[1]).check();
    attention(2).with("is_causal", 1).with("scale", 0.4).check();
    attention(1).with("softcap", 1.5).check();
    let flat = case("Attention")
        .x(&[2, 3, 8])
        .x(&[2, 5, 4])
        .x(&[2, 5, 6])
        .opset(23);
    flat.clone()
        .with("q_num_heads", 4)
        .with("kv_num_heads", 2)
        .check();
    assert!(flat.error().contains("q_num_heads"));
    assert!(
        attention(3)
            .known_axes(&[1])
            .error()
            .contains("do not fit together")
    );
}

#[test]
fn masks_and_caches() {
    attention(2).x(&[3, 5]).with("is_causal", 1).check();
    attention(2)
        .skip()
        .skip()
        .skip()
        .input(integers(DType::Int64, &[2], &[4, 5]))
        .with("is_causal", 1)
        .check();
    for mode in 0..4 {
        let cached = attention(2)
            .x(&[2, 1, 3, 7])
            .x(&[2, 2, 2, 2])
            .x(&[2, 2, 2, 3]);
        cached
            .with("qk_matmul_output_mode", mode)
            .outputs(4)
            .check();
    }
    attention(2)
        .with("left_window_size", 1)
        .with("right_window_size", 1)
        .opset(25)
        .check();
}

#[test]
fn a_query_that_sees_no_key_gives_zeros_and_finite_gradients() {
    let two = || {
        case("Attention")
            .x(&[1, 1, 2, 2])
            .x(&[1, 1, 2, 2])
            .input(floats(&[1, 1, 2, 1], &[3.0, 5.0]))
            .opset(24)
    };
    let masked = two().input(integers(DType::Bool, &[2, 2], &[0, 0, 0, 1]));
    assert_eq!(masked.values(), [0.0, 5.0]);
    masked.check();
}

#[test]
fn rotary_embedding() {
    let ids = || integers(DType::Int64, &[2, 3], &[0, 1, 2, 4, 4, 3]);
    for interleaved in [0, 1] {
        let rotary = |shape: &[usize], table: &[usize]| {
            case("RotaryEmbedding")
                .x(shape)
                .x(table)
                .x(table)
                .with("interleaved", interleaved)
                .opset(23)
        };
        rotary(&[2, 2, 3, 6], &[5, 3]).input(ids()).check();
        rotary(&[2, 3, 12], &[2, 3, 2])
            .with("num_heads", 2)
            .with("rotary_embedding_dim", 4)
            .check();
        assert!(
            rotary(&[2, 2, 3, 6], &[5, 1])
                .input(ids())
                .error()
                .contains("cannot reshape")
        );
    }
}
