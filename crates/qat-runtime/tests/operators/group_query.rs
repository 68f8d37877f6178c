//! ONNX Runtime's GroupQueryAttention and RotaryEmbedding.

use qat_graph::{DType, Tensor};

use crate::harness::{Case, case, integers};

/// onnxruntime's kernel turns only heads of a multiple of this size.
const HEAD_SIZE: usize = 16;

fn int32(shape: &[usize], values: &[i64]) -> Tensor {
    integers(DType::Int32, shape, values)
}

/// Attention of 4 heads on 2 shared ones, over `length` new tokens and a cache of `cached`.
/// `totals` has the number of tokens of each sample.
fn attention(is_packed: bool, length: usize, cached: usize, totals: &[i64]) -> Case {
    let samples = totals.len();
    let heads =
        |case: Case, count: usize| case.within(&[samples, length, count * HEAD_SIZE], -1.0, 1.0);
    let empty = case("com.microsoft.GroupQueryAttention");
    let projected = if is_packed {
        heads(empty, 8).skip().skip()
    } else {
        heads(heads(heads(empty, 4), 2), 2)
    };
    let last: Vec<i64> = totals.iter().map(|total| total - 1).collect();
    projected
        .x(&[samples, 2, cached, HEAD_SIZE])
        .x(&[samples, 2, cached, HEAD_SIZE])
        .input(int32(&[samples], &last))
        .constant(int32(&[], &[(length + cached) as i64]))
        .with("num_heads", 4)
        .with("kv_num_heads", 2)
        .outputs(3)
}

fn with_tables(case: Case, pairs: usize) -> Case {
    case.within(&[9, pairs], -1.0, 1.0)
        .within(&[9, pairs], -1.0, 1.0)
}

fn rotary(case: Case, pairs: usize) -> Case {
    with_tables(case, pairs).with("do_rotary", 1)
}

#[test]
fn prompts_and_caches() {
    for is_packed in [false, true] {
        attention(is_packed, 5, 0, &[5, 5]).check();
        // A prompt with padding, a second prompt, and one token after caches of two lengths.
        rotary(attention(is_packed, 5, 0, &[5, 3]), 8).check();
        rotary(attention(is_packed, 3, 4, &[7]), 8).check();
        rotary(attention(is_packed, 1, 4, &[5, 3]), 8).check();
    }
}

#[test]
fn windows_caps_and_scales() {
    for (length, cached, totals) in [(6, 0, [6, 6]), (1, 5, [6, 4])] {
        let plain = || attention(true, length, cached, &totals);
        plain().with("local_window_size", 2).check();
        plain().with("softcap", 0.7).with("scale", 0.4).check();
    }
}

#[test]
fn prompts_of_several_tiles() {
    let long = || attention(true, 80, 0, &[80, 50]);
    long().check();
    long()
        .with("local_window_size", 7)
        .with("softcap", 2.0)
        .check();
}

#[test]
fn kinds_of_rotation() {
    let prompt = || attention(false, 3, 0, &[3, 3]);
    rotary(prompt(), 8).with("rotary_interleaved", 1).check();
    rotary(attention(false, 1, 2, &[3, 3]), 8)
        .input(integers(DType::Int64, &[2, 1], &[7, 4]))
        .check();
    rotary(prompt(), 8)
        .input(integers(DType::Int64, &[2, 3], &[2, 3, 8, 0, 5, 1]))
        .check();
    let wide = case("com.microsoft.GroupQueryAttention")
        .within(&[1, 3, 96], -1.0, 1.0)
        .skip()
        .skip()
        .skip()
        .skip()
        .input(int32(&[1], &[2]))
        .constant(int32(&[], &[3]))
        .with("num_heads", 1)
        .with("kv_num_heads", 1)
        .outputs(3);
    rotary(wide, 8).check();
}

#[test]
fn biases_and_sinks() {
    let up_to_bias = || attention(true, 3, 2, &[5]).skip().skip().skip();
    up_to_bias().x(&[1, 4, 3, 5]).check();
    up_to_bias().x(&[1, 1, 3, 5]).with("softcap", 0.7).check();
    up_to_bias().skip().x(&[4]).check();
    up_to_bias().with("smooth_softmax", 1).check();
}

#[test]
fn attention_names_what_it_refuses() {
    let plain = || attention(true, 3, 0, &[3]);
    for (case, words) in [
        (plain().with("do_rotary", 1), "cos_cache"),
        (rotary(plain(), 9).known_axes(&[2]), "turn 18 features"),
        (plain().with("causal", 0), "causal = 0"),
        (plain().with("local_window_size", 0), "size = 0"),
        (plain().with("k_quant_type", "PER_TENSOR"), "PER_TENSOR"),
        (
            (0..5).fold(plain(), |case, _| case.skip()).x(&[1]),
            "k_scale",
        ),
    ] {
        let message = case.error();
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn rotary_embedding() {
    let turn = |shape: &[usize], ids: Tensor, pairs: usize| {
        let x = case("com.microsoft.RotaryEmbedding").x(shape);
        with_tables(x.known_axes(&[2]).input(ids), pairs)
    };
    let ids = || integers(DType::Int64, &[2, 3], &[0, 1, 2, 8, 4, 3]);
    turn(&[2, 3, 16], ids(), 4).check();
    turn(&[2, 2, 3, 8], ids(), 4).with("interleaved", 1).check();
    turn(&[2, 3, 16], integers(DType::Int64, &[1], &[4]), 2)
        .with("num_heads", 2)
        .with("rotary_embedding_dim", 4)
        .check();
}
