//! Prints the best rate of each kernel on the shapes of ResNet-18 and MobileNetV2 (batch 16), an
//! MLP and a transformer.
//!
//! `cargo bench -p qat-kernels-cpu -- WORD` runs the lines that contain the word.
//! `RAYON_NUM_THREADS` sets the threads.

use std::time::{Duration, Instant};

use bytemuck::{cast_slice, cast_slice_mut};
use qat_expr::chain::{Chain, Function, Kind, Store, TermId, Write};
use qat_expr::{Element, WindowAxis, dense_strides};
use qat_kernels_cpu::*;

/// The matrix that chains run on.
const CHAIN_SHAPE: [usize; 2] = [2048, 1536];
const BATCH: usize = 16;

/// Returns scattered values in `(-1, 1)`.
fn floats(length: usize) -> Vec<f32> {
    (0..length)
        .map(|index| (index.wrapping_mul(2654435761) >> 8 & 1023) as f32 / 512.0 - 0.999)
        .collect()
}

/// Returns as many levels as there are floats, made of the floats' first bytes.
fn levels(floats: &[f32]) -> Values<'_> {
    Values::Levels(Levels {
        bytes: &cast_slice(floats)[..floats.len()],
        scales: &[0.01],
        zeros: &[128.0],
    })
}

/// Times a call and prints its best rate, unless the command line leaves it out. `amount` is the
/// operations or bytes of one call.
fn report(name: &str, amount: usize, unit: &str, mut call: impl FnMut()) {
    if !std::env::args()
        .skip(1)
        .filter(|word| !word.starts_with('-'))
        .all(|word| name.contains(&word))
    {
        return;
    }
    let started = Instant::now();
    let mut best = Duration::MAX;
    let mut calls = 0;
    while calls < 5 || started.elapsed() < Duration::from_millis(150) {
        let start = Instant::now();
        call();
        best = best.min(start.elapsed());
        calls += 1;
    }
    let seconds = best.as_secs_f64();
    println!(
        "{name:<64} {:>9.3} ms {:>7.1} {unit}",
        seconds * 1e3,
        amount as f64 / seconds / 1e9
    );
}

/// Times a layer with an epilogue that only stores its `length` results.
fn layer(name: &str, layer: &Layer, [a, b]: [Values; 2], length: usize) {
    let store = Expression::new(
        &Chain::copy(&[length], &[length], Kind::Float),
        &[0],
        &[None],
    );
    let mut results = floats(length);
    let (amount, unit) = if layer.multiply_adds() > 0 {
        (2 * layer.multiply_adds(), "GFLOP/s")
    } else {
        (length, "G results/s")
    };
    report(
        &format!("{name}, {}", layer.method(a, b)),
        amount,
        unit,
        || {
            layer.run(
                a,
                b,
                store.bind(vec![&[]], vec![cast_slice_mut(&mut results)]),
            );
        },
    );
}

/// Returns the axes of a square window with "same" padding.
fn square(input: usize, kernel: usize, stride: usize) -> [WindowAxis; 2] {
    let pad = kernel / 2;
    let output = input.div_ceil(stride);
    [WindowAxis {
        input,
        output,
        kernel,
        stride,
        dilation: 1,
        pad_before: pad,
        pad_after: pad,
    }; 2]
}

/// Times the three passes of a convolution.
fn convolution([inputs, outputs, groups, size, kernel, stride]: [usize; 6]) {
    let conv = Convolution::new(
        BATCH,
        [inputs, outputs],
        groups,
        &square(size, kernel, stride),
    );
    let x = floats(BATCH * inputs * size * size);
    let dy = floats(BATCH * outputs * size.div_ceil(stride).pow(2));
    let weight = floats(outputs * inputs / groups * kernel * kernel);
    let stored_weight = if groups > 1 {
        Values::Floats(&weight)
    } else {
        levels(&weight)
    };
    for (pass, operands, length) in [
        (Pass::Forward, [levels(&x), stored_weight], dy.len()),
        (
            Pass::InputGradient,
            [Values::Floats(&dy), stored_weight],
            x.len(),
        ),
        (
            Pass::WeightGradient,
            [Values::Floats(&dy), levels(&x)],
            weight.len(),
        ),
    ] {
        let name = format!("conv {inputs}->{outputs} {size}x{size} k{kernel} s{stride} {pass:?}");
        layer(
            &name,
            &Layer::convolution(&conv, pass, Precision::Float32),
            operands,
            length,
        );
    }
}

/// Times the three GEMMs of a linear layer.
fn linear([rows, inputs, outputs]: [usize; 3]) {
    let x = floats(rows * inputs);
    let weight = floats(inputs * outputs);
    let dy = floats(rows * outputs);
    let plain = |rows, columns| Matrices {
        shape: vec![rows, columns],
        strides: vec![columns, 1],
        channel_axis: 1,
    };
    let transposed = |rows, columns| Matrices {
        strides: vec![1, rows],
        ..plain(rows, columns)
    };
    let name = |pass| format!("linear {rows}x{inputs}x{outputs} {pass}");

    let forward = Layer::gemm(
        plain(rows, inputs),
        plain(inputs, outputs),
        Precision::Direct,
    );
    layer(
        &name("Forward"),
        &forward,
        [levels(&x), levels(&weight)],
        dy.len(),
    );
    let mut precisions = vec![Precision::Float32];
    if has_bf16() {
        precisions.push(Precision::Bf16);
    }
    for precision in precisions {
        let of_x = Layer::gemm(plain(rows, outputs), transposed(outputs, inputs), precision);
        layer(
            &name("InputGradient"),
            &of_x,
            [Values::Floats(&dy), levels(&weight)],
            x.len(),
        );
        let of_weight = Layer::gemm(transposed(inputs, rows), plain(rows, outputs), precision);
        layer(
            &name("WeightGradient"),
            &of_weight,
            [levels(&x), Values::Floats(&dy)],
            weight.len(),
        );
    }
}

fn pooling() {
    let x = floats(BATCH * 64 * 112 * 112);
    let dy = floats(BATCH * 64 * 56 * 56);
    let axes = square(112, 3, 2);
    layer(
        "max pool 64x112x112",
        &Layer::max_pool(BATCH, 64, &axes),
        [levels(&x); 2],
        dy.len(),
    );
    layer(
        "max pool 64x112x112 gradient",
        &Layer::max_pool_gradient(BATCH, 64, &axes),
        [Values::Floats(&dy), levels(&x)],
        x.len(),
    );
}

/// Times a chain of one matrix. `build` adds the terms, given that of the matrix, and returns the
/// one to store.
fn chain(name: &str, store: Store, build: fn(&mut Chain, TermId) -> TermId) {
    let mut chain = Chain::over(&CHAIN_SHAPE);
    let input = chain.read_broadcast(0, &CHAIN_SHAPE, Kind::Float);
    let term = build(&mut chain, input);
    chain.writes.push(Write {
        slot: 1,
        term,
        store,
    });

    let operand = Operand {
        element: Element::Float,
        strides: dense_strides(&CHAIN_SHAPE, &[0, 1]),
    };
    let expression = Expression::new(&chain, &[0, 1], &[Some(operand)]);
    let x = floats(CHAIN_SHAPE.iter().product());
    let mut y = x.clone();
    let bytes = x.len() * if store == Store::Level { 5 } else { 8 };
    report(name, bytes, "GB/s", || {
        expression
            .bind(vec![cast_slice(&x)], vec![cast_slice_mut(&mut y)])
            .run();
    });
}

/// Adds `function(x, number)` to a chain.
fn with_number(chain: &mut Chain, function: Function, x: TermId, number: f32) -> TermId {
    let number = chain.float(number);
    chain.apply(function, &[x, number])
}

/// Adds Relu and then FakeQuant to uint8, and returns the level as it is stored.
fn relu_and_fake_quant(chain: &mut Chain, x: TermId) -> TermId {
    let positive = with_number(chain, Function::Max, x, 0.0);
    let ratio = with_number(chain, Function::Ratio(None), positive, 0.01);
    let [zero_point, min, max] = [0.0, 0.0, 255.0].map(|number| chain.float(number));
    let level = chain.apply(Function::Level(None), &[ratio, zero_point, min, max]);
    let stored_zero = with_number(chain, Function::Add, zero_point, 0.0);
    chain.apply(Function::Add, &[level, stored_zero])
}

fn gelu(chain: &mut Chain, x: TermId) -> TermId {
    let scaled = with_number(chain, Function::Mul, x, std::f32::consts::FRAC_1_SQRT_2);
    let erf = chain.apply(Function::Erf, &[scaled]);
    let half = with_number(chain, Function::Mul, erf, 0.5);
    let gate = with_number(chain, Function::Add, half, 0.5);
    chain.apply(Function::Mul, &[gate, x])
}

fn softmax(chain: &mut Chain, x: TermId) -> TermId {
    chain.row_axes = vec![1];
    let peak = chain.apply(Function::RowMax, &[x]);
    let shifted = chain.apply(Function::Sub, &[x, peak]);
    let exponential = chain.apply(Function::Exp, &[shifted]);
    let sum = chain.apply(Function::RowSum, &[exponential]);
    chain.apply(Function::Div, &[exponential, sum])
}

/// Times both optimizers on a parameter of this length.
fn updates(length: usize) {
    let gradient = floats(length);
    let mut weight = floats(length);
    let mut mean = vec![0.0; length];
    let mut square = vec![0.0; length];
    let learning_rate = 1e-3;
    let weight_decay = 0.01;
    let gradient_factor = 1.0;
    let settings = AdamW {
        learning_rate,
        beta1: 0.9,
        beta2: 0.999,
        epsilon: 1e-8,
        weight_decay,
        step: 1,
        gradient_factor,
        decays_last: false,
    };
    let name = |kernel| format!("{kernel} {length}");
    report(&name("adamw"), 28 * length, "GB/s", || {
        adamw(&settings, &gradient, &mut weight, &mut mean, &mut square)
    });
    let settings = Sgd {
        learning_rate,
        momentum: 0.0,
        weight_decay,
        gradient_factor,
    };
    report(&name("sgd"), 12 * length, "GB/s", || {
        sgd(&settings, &gradient, &mut weight, None)
    });
}

fn main() {
    println!(
        "{}, {} threads: {:.3?}",
        instruction_set(),
        rayon::current_num_threads(),
        Peaks::measure()
    );
    // Inside the pool, as in training: a call from outside would pay for waking a worker.
    rayon::scope(|_| {
        convolution([3, 64, 1, 224, 7, 2]);
        for (channels, size) in [(64, 56), (128, 28), (256, 14), (512, 7)] {
            convolution([channels, channels, 1, size, 3, 1]);
            if size > 7 {
                convolution([channels, 2 * channels, 1, size, 3, 2]);
                convolution([channels, 2 * channels, 1, size, 1, 2]);
            }
        }
        for [channels, size, stride] in [[96, 112, 2], [144, 56, 1], [960, 7, 1]] {
            convolution([channels / 6, channels, 1, size, 1, 1]);
            convolution([channels, channels, channels, size, 3, stride]);
        }
        [
            [64, 784, 500],
            [2048, 384, 384],
            [2048, 384, 1536],
            [2048, 1536, 384],
        ]
        .into_iter()
        .for_each(linear);
        pooling();
        chain("Relu and FakeQuant", Store::Level, relu_and_fake_quant);
        chain("Gelu", Store::Each, gelu);
        chain("Softmax", Store::Each, softmax);
        [392_000, 2_359_296].into_iter().for_each(updates);
    });
}
