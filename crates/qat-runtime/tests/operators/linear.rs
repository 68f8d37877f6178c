//! MatMul, Gemm and BatchNormalization.

use crate::harness::case;

#[test]
fn matmul_of_every_rank() {
    let shapes: [(&[usize], &[usize]); 8] = [
        (&[3, 4], &[4, 2]),
        (&[2, 3, 4], &[4, 5]),
        (&[3, 4], &[2, 4, 5]),
        (&[2, 1, 3, 4], &[3, 4, 2]),
        (&[4], &[4, 2]),
        (&[4], &[2, 4, 3]),
        (&[2, 3, 4], &[4]),
        (&[4], &[4]),
    ];
    for (a, b) in shapes {
        case("MatMul").x(a).x(b).check();
    }
}

#[test]
fn gemm_with_every_transpose_and_bias() {
    for (trans_a, trans_b) in [(false, false), (false, true), (true, false), (true, true)] {
        let a = if trans_a { [4, 3] } else { [3, 4] };
        let b = if trans_b { [5, 4] } else { [4, 5] };
        let product = case("Gemm")
            .x(&a)
            .x(&b)
            .with("transA", trans_a)
            .with("transB", trans_b);
        product.check();
        product.clone().x(&[5]).check();
        product
            .x(&[3, 1])
            .with("alpha", 0.5)
            .with("beta", 2.0)
            .check();
    }
}

#[test]
fn batch_normalization() {
    for shape in [&[2, 3][..], &[2, 3, 2, 2]] {
        case("BatchNormalization")
            .x(shape)
            .x(&[3])
            .x(&[3])
            .x(&[3])
            .within(&[3], 0.5, 2.0)
            .check();
    }
}

#[test]
fn gemm_with_a_left_operand_of_any_rank() {
    let product = |a: &[usize], b: &[usize]| case("Gemm").x(a).x(b).opset(29);
    product(&[4], &[4, 5]).x(&[5]).with("transA", 1).check();
    product(&[2, 3, 4], &[5, 4])
        .x(&[3, 1])
        .with("transB", 1)
        .with("alpha", 0.5)
        .with("beta", 2.0)
        .check();
    product(&[2, 1, 4, 3], &[4, 5]).with("transA", 1).check();
}
