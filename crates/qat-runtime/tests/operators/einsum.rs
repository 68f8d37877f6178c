//! Einsum, with any number of operands.

use qat_graph::Dim::Known;
use qat_graph::{DType, Fact, Facts, Node};

use crate::harness::{Case, case, floats, integers};

fn einsum(equation: &str, shapes: &[&[usize]]) -> Case {
    shapes
        .iter()
        .fold(case("Einsum").with("equation", equation), |case, shape| {
            case.x(shape)
        })
}

#[test]
fn one_operand() {
    einsum("ijk->kij", &[&[2, 3, 4]]).check();
    einsum("ij->ij", &[&[2, 3]]).check();
    einsum("ijk->j", &[&[2, 3, 4]]).check();
    einsum("ba", &[&[2, 3]]).check();
    einsum("ii", &[&[3, 3]]).check();
    einsum("...ii ->...i", &[&[2, 3, 3]]).check();
    einsum("ijii->ji", &[&[3, 2, 3, 3]]).check();
}

#[test]
fn two_operands() {
    einsum("bhqd,bhkd->bhqk", &[&[2, 3, 4, 5], &[2, 3, 2, 5]]).check();
    einsum("bsd, dhe -> bhse", &[&[2, 3, 4], &[4, 2, 3]]).check();
    einsum("bshe,hed->bsd", &[&[2, 3, 2, 3], &[2, 3, 4]]).check();
    einsum("ij,jk", &[&[2, 3], &[3, 4]]).check();
    einsum("i,i", &[&[4], &[4]]).check();
    einsum("i,j->ji", &[&[3], &[4]]).check();
    einsum("ij,ji->ij", &[&[2, 3], &[3, 2]]).check();
    einsum("ijx,jky->k", &[&[2, 3, 2], &[3, 4, 2]]).check();
    einsum("iij,jk->ik", &[&[2, 2, 3], &[3, 4]]).check();
    einsum(",ij->ij", &[&[], &[2, 3]]).check();
}

#[test]
fn more_operands() {
    einsum("bi,oij,bj->bo", &[&[2, 3], &[4, 3, 2], &[2, 2]]).check();
    einsum("ab,cd,bc,d", &[&[2, 3], &[4, 2], &[3, 4], &[2]]).check();
    einsum("i,i,i->", &[&[3], &[3], &[3]]).check();
}

#[test]
fn axes_of_size_one_broadcast() {
    einsum("...ij,...jk", &[&[2, 1, 2, 3], &[1, 3, 3, 2]]).check();
    einsum("a...j,j...->...a", &[&[2, 1, 3], &[3, 4]]).check();
    einsum("ij,jk->ik", &[&[2, 1], &[3, 4]]).check();
    einsum("ijl,jlk->ik", &[&[2, 3, 1], &[1, 2, 4]]).check();
}

#[test]
fn integers_and_a_known_product() {
    let a = [1, 2, 3, 4];
    let b = [5, 6];
    let product = || case("Einsum").with("equation", "ij,j");
    let exact = product()
        .input(integers(DType::Int64, &[2, 2], &a))
        .input(integers(DType::Int64, &[2], &b));
    let real = product()
        .input(floats(&[2, 2], &a.map(|a| a as f32)))
        .input(floats(&[2], &b.map(|b| b as f32)));
    assert_eq!([exact.values(), real.values()], [[17.0, 39.0]; 2]);
}

#[test]
fn bad_equations_are_refused() {
    let error = |equation| {
        einsum(equation, &[&[2, 3], &[3, 4]])
            .known_axes(&[0, 1])
            .error()
    };
    assert!(error("ij->i").contains("1 terms for 2 inputs"));
    assert!(error("i,jk").contains("'i' does not fit a tensor of rank 2"));
    assert!(error("i..j,jk").contains("stray '.'"));
    assert!(error("ij,jk->ii").contains("repeats a letter"));
    assert!(error("ij,jk->x").contains("no input has"));
    assert!(error("ij,ik").contains("differ in size"));
    assert!(error("ii,jk").contains("not 2 and 3"));
    assert!(einsum("ii", &[&[2, 3]]).error().contains("cannot reshape"));
}

/// This is no `Case`, because onnxruntime cannot run capitals in an implicit output.
#[test]
fn an_implicit_output_has_the_ellipsis_then_capitals_then_small_letters() {
    let mut facts = Facts::default();
    facts.insert("x", Fact::fixed(DType::Float32, &[2, 3, 4]));
    let outputs = facts
        .infer(&Node::new("Einsum", &["x"], &["y"]).with("equation", "aZ..."))
        .unwrap();
    assert_eq!(outputs[0].shape, [Known(4), Known(3), Known(2)]);
}
