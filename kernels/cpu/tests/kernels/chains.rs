//! Tests chains that run alone: FakeQuant in every layout, and reductions.

use bytemuck::{cast_slice, cast_slice_mut};
use qat_expr::chain::{Chain, Fold, Folding, Function, Kind, Read, Store, Term, Write};
use qat_expr::{Element, dense_strides};
use qat_kernels_cpu::{Expression, Operand};

use crate::support::*;

/// A chain of three axes, with its float operands.
struct Case {
    chain: Chain,
    order: [usize; 3],
    operands: Vec<(Operand, Vec<f32>)>,
}

impl Case {
    fn new(shape: [usize; 3], order: [usize; 3]) -> Self {
        Self {
            chain: Chain {
                shape: shape.to_vec(),
                ..Chain::default()
            },
            order,
            operands: Vec::new(),
        }
    }

    fn term(&mut self, term: Term, kind: Kind) -> usize {
        self.chain.terms.push((term, kind));
        self.chain.terms.len() - 1
    }

    /// Adds an operand of this shape whose axes lie in this order.
    fn read(
        &mut self,
        shape: [usize; 3],
        order: [usize; 3],
        block: Option<(usize, usize)>,
        values: Vec<f32>,
    ) -> usize {
        let strides = dense_strides(&shape, &order)
            .iter()
            .zip(shape)
            .map(|(&s, size)| s * usize::from(size > 1))
            .collect();
        self.operands.push((
            Operand {
                element: Element::Float,
                strides,
            },
            values,
        ));
        self.chain.reads.push(Read {
            slot: 0,
            shape: shape.to_vec(),
            block,
            is_packed: false,
        });
        self.term(Term::Read(self.chain.reads.len() - 1), Kind::Float)
    }

    fn number(&mut self, value: f32) -> usize {
        self.chain.numbers.push(value.to_bits().into());
        self.term(Term::Number(self.chain.numbers.len() - 1), Kind::Float)
    }

    fn apply(&mut self, function: Function, arguments: &[usize]) -> usize {
        let kind = if matches!(function, Function::Inside(_)) {
            Kind::Bool
        } else {
            Kind::Float
        };
        self.term(Term::Apply(function, arguments.to_vec()), kind)
    }

    /// Adds FakeQuant of `x`, the scale and the zero point. Returns the terms of the result, the
    /// level as stored, and the mask.
    fn fake_quant(&mut self, [x, scale, zero]: [usize; 3], [min, max]: [f32; 2]) -> [usize; 3] {
        let arguments = [
            self.apply(Function::Ratio(None), &[x, scale]),
            zero,
            self.number(min),
            self.number(max),
        ];
        let level = self.apply(Function::Level(None), &arguments);
        let shift = self.number(-min);
        let stored_zero = self.apply(Function::Add, &[zero, shift]);
        let y = self.apply(Function::Dequantize, &[level, scale]);
        let stored = self.apply(Function::Add, &[level, stored_zero]);
        [y, stored, self.apply(Function::Inside(None), &arguments)]
    }

    /// Runs the chain with these writes. Returns the results, each with room for a float an
    /// element, and whether all levels were numbers.
    fn run<const N: usize>(&mut self, writes: [(usize, Store); N]) -> ([Vec<f32>; N], bool) {
        self.chain.writes = writes
            .iter()
            .map(|&(term, store)| Write {
                slot: 0,
                term,
                store,
            })
            .collect();
        let reads: Vec<_> = self
            .operands
            .iter()
            .map(|(operand, _)| Some(operand.clone()))
            .collect();
        let mut results = writes.map(|_| garbage(self.chain.shape.iter().product()));
        let inputs = self
            .operands
            .iter()
            .map(|(_, values)| cast_slice(values))
            .collect();
        let outputs = results
            .iter_mut()
            .map(|result| cast_slice_mut(result))
            .collect();
        let is_valid = Expression::new(&self.chain, &self.order, &reads)
            .bind(inputs, outputs)
            .run();
        (results, is_valid)
    }

    /// Yields the index of each element, in the order of the results.
    fn indices(&self) -> impl Iterator<Item = [usize; 3]> + use<> {
        let shape = self.chain.shape.clone();
        let strides = dense_strides(&self.chain.shape, &self.order);
        (0..shape.iter().product())
            .map(move |at: usize| [0, 1, 2].map(|axis| at / strides[axis] % shape[axis]))
    }

    /// Returns where an operand has the element for this index.
    fn offset(&self, read: usize, mut index: [usize; 3]) -> usize {
        if let Some((axis, block)) = self.chain.reads[read].block {
            index[axis] /= block;
        }
        index
            .iter()
            .zip(&self.operands[read].0.strides)
            .map(|(index, stride)| index * stride)
            .sum()
    }

    fn value(&self, read: usize, index: [usize; 3]) -> f32 {
        self.operands[read].1[self.offset(read, index)]
    }
}

/// Orders of the axes to pick from. Row-major is the first, and the most likely.
const ORDERS: [[usize; 3]; 4] = [[0, 1, 2], [0, 1, 2], [0, 2, 1], [2, 1, 0]];

fn check_fake_quant(random: &mut Random, shape: [usize; 3]) {
    let order = random.pick(&ORDERS);
    let block = random.pick(&[4, 16, 50]);
    let count = shape.iter().product();
    let (scales, block) = random.pick(&[
        ([1; 3], None),
        ([1, shape[1], 1], None),
        (
            [shape[0], shape[1].div_ceil(block), shape[2]],
            Some((1, block)),
        ),
    ]);
    let mut case = Case::new(shape, order);
    let [min, max] = random.pick(&[[-8.0, 7.0], [0.0, 15.0], [-128.0, 127.0]]);
    let x_order = [order, random.pick(&ORDERS)][random.between(0, 1)];
    let x = case.read(shape, x_order, None, random.floats(count));
    let scale = random
        .floats(scales.iter().product())
        .iter()
        .map(|value| 0.1 + 0.05 * value)
        .collect();
    let zero = random.integers(scales.iter().product());
    let [scale, zero] = [scale, zero].map(|values| case.read(scales, ORDERS[0], block, values));
    // Values on or beside a tie tell a division from a multiplication by the reciprocal.
    for index in case.indices().step_by(3) {
        let at = case.offset(0, index);
        let tie = (random.between(0, 30) as f32 - 15.5) * case.value(1, index);
        case.operands[0].1[at] = tie;
    }
    let [y, stored, inside] = case.fake_quant([x, scale, zero], [min, max]);
    // What a step keeps decides which instructions it gets.
    let ([y, bytes, mask], is_valid) = case.run([
        (y, Store::Each),
        (stored, Store::Level),
        (inside, Store::Packed),
    ]);
    let ([only_bytes, its_mask], _) = case.run([(stored, Store::Level), (inside, Store::Packed)]);
    assert!(is_valid);
    for (at, index) in case.indices().enumerate() {
        let [x, scale, zero] = [0, 1, 2].map(|read| case.value(read, index));
        let unclamped = (x / scale).round_ties_even() + zero;
        let level = unclamped.clamp(min, max);
        assert_eq!(
            y[at].to_bits(),
            ((level - zero) * scale).to_bits(),
            "{index:?} of {shape:?}"
        );
        for (bytes, mask) in [(&bytes, &mask), (&only_bytes, &its_mask)] {
            let byte = cast_slice::<_, u8>(bytes)[at];
            let bit = cast_slice::<_, u8>(mask)[at / 8] >> (at % 8) & 1;
            assert_eq!(
                (f32::from(byte), bit == 1),
                (level - min, level == unclamped),
                "{index:?} of {shape:?}"
            );
        }
    }
}

fn odd_shape(random: &mut Random) -> [usize; 3] {
    [
        random.pick(&[1, 2, 9]),
        random.pick(&[1, 3, 16, 37]),
        random.pick(&[1, 1, 2, 9, 49, 70]),
    ]
}

const LARGE_SHAPES: [[usize; 3]; 5] = [
    [3, 1, 33331],
    [3, 7, 5001],
    [21, 5003, 1],
    [41, 53, 49],
    [201, 501, 1],
];

#[test]
fn fake_quant_is_exact_in_every_layout() {
    let mut random = Random(1);
    for _ in 0..300 {
        let shape = odd_shape(&mut random);
        check_fake_quant(&mut random, shape);
    }
    for shape in LARGE_SHAPES {
        with_threads(3, || check_fake_quant(&mut random, shape));
    }
}

/// Runs FakeQuant. Returns the results, their mask, and whether all levels were numbers.
fn quantize<const N: usize>(x: [f32; N], scale: f32, bounds: [f32; 2]) -> (Vec<f32>, u8, bool) {
    let mut case = Case::new([1, 1, N], ORDERS[0]);
    let arguments = [
        case.read([1, 1, N], ORDERS[0], None, x.to_vec()),
        case.number(scale),
        case.number(0.0),
    ];
    let [y, stored, inside] = case.fake_quant(arguments, bounds);
    let ([y, mask], _) = case.run([(y, Store::Each), (inside, Store::Packed)]);
    let (_, is_valid) = case.run([(stored, Store::Level), (inside, Store::Packed)]);
    (
        y,
        cast_slice::<_, u8>(&mask)[0] & u8::MAX >> 8_usize.saturating_sub(N),
        is_valid,
    )
}

const INT8: [f32; 2] = [-128.0, 127.0];

#[test]
fn the_division_is_a_true_one() {
    assert_eq!(quantize([1.55], 0.1, INT8).0, [15.0 * 0.1]);
}

#[test]
fn ties_go_to_even() {
    assert_eq!(
        quantize([0.5, 1.5, 2.5, -0.5, -1.5, -2.5], 1.0, INT8).0,
        [0.0, 2.0, 2.0, 0.0, -2.0, -2.0]
    );
}

#[test]
fn nan_stays_and_is_reported_and_infinity_clamps() {
    let (y, mask, is_valid) = quantize(
        [
            f32::NAN,
            f32::INFINITY,
            f32::NEG_INFINITY,
            127.4,
            127.5,
            -128.5,
        ],
        1.0,
        INT8,
    );
    assert_close(
        &y,
        &[f32::NAN, 127.0, -128.0, 127.0, 127.0, -128.0],
        0.0,
        "y",
    );
    assert_eq!((mask, is_valid), (0b101000, false));
}

#[test]
fn rounding_is_right_at_every_magnitude() {
    let x = [
        0.49999997,
        -0.3,
        -0.0,
        8388607.5,
        -8388609.0,
        2147483648.0,
        -3e9,
        1e30,
        1e-40,
    ];
    assert_eq!(
        bits(&quantize(x, 1.0, [f32::MIN, f32::MAX]).0),
        bits(&x.map(|value| value.round_ties_even() + 0.0))
    );
}

fn check_fold(random: &mut Random, shape: [usize; 3]) {
    let order = random.pick(&ORDERS);
    let axes = random.pick(&[&[0, 2][..], &[0], &[2], &[0, 1], &[0, 1, 2]]);
    let mut case = Case::new(shape, order);
    let folding = random.pick(&[Folding::Sum, Folding::Sum, Folding::Max]);
    let x = case.read(
        shape,
        random.pick(&ORDERS),
        None,
        random.integers(shape.iter().product()),
    );
    let kept = [0, 1, 2].map(|axis| if axes.contains(&axis) { 1 } else { shape[axis] });
    let mut expected = vec![
        if folding == Folding::Sum {
            0.0
        } else {
            f32::NEG_INFINITY
        };
        kept.iter().product()
    ];
    for index in case.indices() {
        let result =
            &mut expected[(0..3).fold(0, |at, axis| at * kept[axis] + index[axis] % kept[axis])];
        *result = if folding == Folding::Sum {
            *result + case.value(0, index)
        } else {
            result.max(case.value(0, index))
        };
    }
    let ([results], _) = case.run([(
        x,
        Store::Fold(Fold::over_axes(folding, &shape, axes).unwrap()),
    )]);
    assert_close(
        &results[..expected.len()],
        &expected,
        0.0,
        &format!("{axes:?} of {shape:?} in {order:?}"),
    );
}

#[test]
fn folds_match_the_reference() {
    let mut random = Random(2);
    for _ in 0..300 {
        let shape = odd_shape(&mut random);
        check_fold(&mut random, shape);
    }
    for shape in LARGE_SHAPES {
        with_threads(3, || check_fold(&mut random, shape));
    }
}

#[test]
fn each_element_gets_the_sum_and_maximum_of_its_row() {
    let mut random = Random(3);
    for shape in [
        [1, 1, 1],
        [3, 5, 13],
        [2, 70, 16],
        [2, 3, 1500],
        [9, 400, 37],
    ] {
        let mut case = Case::new(shape, ORDERS[0]);
        let values = random.integers(shape.iter().product());
        case.chain.row_axes = vec![2];
        let x = case.read(shape, ORDERS[0], None, values.clone());
        let [sum, peak] =
            [Function::RowSum, Function::RowMax].map(|function| case.apply(function, &[x]));
        let ([sums, peaks], _) = case.run([(sum, Store::PerRow), (peak, Store::Each)]);
        for (at, row) in values.chunks(shape[2]).enumerate() {
            assert_eq!(sums[at], row.iter().sum::<f32>());
            assert_eq!(
                peaks[at * shape[2]..][..shape[2]],
                vec![row.iter().copied().fold(f32::MIN, f32::max); shape[2]]
            );
        }
    }
}
