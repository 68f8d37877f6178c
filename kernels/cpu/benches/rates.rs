//! Prints the best rate of each kernel on the shapes of ResNet-18 and MobileNetV2 (batch 16), an MLP and a transformer.
//!
//! `cargo bench -p qat-kernels-cpu -- WORD` runs the lines that contain the word. `RAYON_NUM_THREADS` sets the threads.

use std::time::{Duration, Instant};

use bytemuck::{cast_slice, cast_slice_mut};
use qat_expr::WindowAxis;
use qat_expr::chain::{Chain, Kind, Store};
use qat_expr::{Element, dense_strides};
use qat_graph::{Builder, DType, Graph, QuantSpec, QuantSpecExt, ValueInfo};
use qat_kernels_cpu::*;
use qat_plan::{Fusions, Plan};

const BATCH: usize = 16;

fn floats(length: usize) -> Vec<f32> {
    (0..length).map(|index| (index.wrapping_mul(2654435761) >> 8 & 1023) as f32 / 512.0 - 0.999).collect()
}

/// The first bytes of the floats.
fn levels(floats: &[f32]) -> Values<'_> {
    Values::Levels(Levels { bytes: &cast_slice(floats)[..floats.len()], scales: &[0.01], zeros: &[128.0] })
}

/// `amount` is the operations or bytes of one call.
fn report(name: &str, amount: usize, unit: &str, mut call: impl FnMut()) {
    if !std::env::args().skip(1).filter(|word| !word.starts_with('-')).all(|word| name.contains(&word)) {
        return;
    }
    let (started, mut best, mut calls) = (Instant::now(), Duration::MAX, 0);
    while calls < 5 || started.elapsed() < Duration::from_millis(150) {
        let start = Instant::now();
        call();
        best = best.min(start.elapsed());
        calls += 1;
    }
    let seconds = best.as_secs_f64();
    println!("{name:<64} {:>9.3} ms {:>7.1} {unit}", seconds * 1e3, amount as f64 / seconds / 1e9);
}

/// With an epilogue that only stores the floats.
fn layer(name: &str, layer: &Layer, [a, b]: [Values; 2], length: usize) {
    let (store, mut results) =
        (Expression::new(&Chain::copy(&[length], &[length], Kind::Float), &[0], &[None]), floats(length));
    let (amount, unit) =
        if layer.multiply_adds() > 0 { (2 * layer.multiply_adds(), "GFLOP/s") } else { (length, "G results/s") };
    report(&format!("{name}, {}", layer.method(a, b)), amount, unit, || {
        layer.run(a, b, store.bind(vec![&[]], vec![cast_slice_mut(&mut results)]));
    });
}

fn square(input: usize, kernel: usize, stride: usize) -> [WindowAxis; 2] {
    let (pad, output) = (kernel / 2, input.div_ceil(stride));
    [WindowAxis { input, output, kernel, stride, dilation: 1, pad_before: pad, pad_after: pad }; 2]
}

fn convolution([inputs, outputs, groups, size, kernel, stride]: [usize; 6]) {
    let conv = Convolution::new(BATCH, [inputs, outputs], groups, &square(size, kernel, stride));
    let (x, dy) = (floats(BATCH * inputs * size * size), floats(BATCH * outputs * size.div_ceil(stride).pow(2)));
    let weight = floats(outputs * inputs / groups * kernel * kernel);
    let stored_weight = if groups > 1 { Values::Floats(&weight) } else { levels(&weight) };
    for (pass, operands, length) in [
        (Pass::Forward, [levels(&x), stored_weight], dy.len()),
        (Pass::InputGradient, [Values::Floats(&dy), stored_weight], x.len()),
        (Pass::WeightGradient, [Values::Floats(&dy), levels(&x)], weight.len()),
    ] {
        let name = format!("conv {inputs}->{outputs} {size}x{size} k{kernel} s{stride} {pass:?}");
        layer(&name, &Layer::convolution(&conv, pass, Precision::Float32), operands, length);
    }
}

/// The three products of a linear layer.
fn linear([rows, inputs, outputs]: [usize; 3]) {
    let (x, weight, dy) = (floats(rows * inputs), floats(inputs * outputs), floats(rows * outputs));
    let plain = |rows, columns| Matrices { shape: vec![rows, columns], strides: vec![columns, 1], channel_axis: 1 };
    let turned = |rows, columns| Matrices { strides: vec![1, rows], ..plain(rows, columns) };
    let name = |pass| format!("linear {rows}x{inputs}x{outputs} {pass}");
    let product = Layer::matrix_product;
    let forward = product(plain(rows, inputs), plain(inputs, outputs), Precision::Direct);
    layer(&name("Forward"), &forward, [levels(&x), levels(&weight)], dy.len());
    for precision in [Precision::Float32, Precision::Bf16].into_iter().take(1 + usize::from(has_bf16())) {
        let of_x = product(plain(rows, outputs), turned(outputs, inputs), precision);
        layer(&name("InputGradient"), &of_x, [Values::Floats(&dy), levels(&weight)], x.len());
        let of_weight = product(turned(inputs, rows), plain(rows, outputs), precision);
        layer(&name("WeightGradient"), &of_weight, [levels(&x), Values::Floats(&dy)], weight.len());
    }
}

fn pooling() {
    let (x, dy) = (floats(BATCH * 64 * 112 * 112), floats(BATCH * 64 * 56 * 56));
    let pool = |is_gradient| Layer::max_pool(BATCH, 64, &square(112, 3, 2), is_gradient);
    layer("max pool 64x112x112", &pool(false), [levels(&x); 2], dy.len());
    layer("max pool 64x112x112 gradient", &pool(true), [Values::Floats(&dy), levels(&x)], x.len());
}

/// The first step of a plan for `x`, a matrix. A product with its result keeps a quantizer's levels in use.
fn chain(name: &str, build: impl Fn(&Builder) -> String) {
    const SHAPE: [usize; 2] = [2048, 1536];
    let b = Builder::default();
    let outputs =
        vec![ValueInfo::new(&b.op_with("Gemm", &[&build(&b), "x"], &[("transB", 1.into())]), DType::Float32, [])];
    let inputs = vec![ValueInfo::fixed("x", DType::Float32, &SHAPE)];
    let mut plan = Plan::new(&Graph { nodes: b.take_nodes(), inputs, outputs, ..Graph::default() }, &[&SHAPE]).unwrap();
    plan.fuse(Fusions { chain_tensors: 12, rows: true, layers: true, levels: true, ..Fusions::default() });
    let (chain, x) = (plan.steps[0].any_chain().unwrap(), floats(SHAPE[0] * SHAPE[1]));
    let operand = Operand { element: Element::Float, strides: dense_strides(&SHAPE, &[0, 1]) };
    let (expression, mut y) = (Expression::new(chain, &[0, 1], &[Some(operand)]), x.clone());
    let bytes = x.len() * if chain.writes[0].store == Store::Level { 5 } else { 8 };
    report(name, bytes, "GB/s", || _ = expression.bind(vec![cast_slice(&x)], vec![cast_slice_mut(&mut y)]).run());
}

fn updates(length: usize) {
    let gradient = floats(length);
    let (mut weight, mut mean, mut square) = (floats(length), vec![0.0; length], vec![0.0; length]);
    let (learning_rate, weight_decay, gradient_factor) = (1e-3, 0.01, 1.0);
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
    report(&name("adamw"), 28 * length, "GB/s", || adamw(&settings, &gradient, &mut weight, &mut mean, &mut square));
    let settings = Sgd { learning_rate, momentum: 0.0, weight_decay, gradient_factor };
    report(&name("sgd"), 12 * length, "GB/s", || sgd(&settings, &gradient, &mut weight, None));
}

fn main() {
    println!("{}, {} threads: {:.3?}", instruction_set(), rayon::current_num_threads(), Peaks::measure());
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
        [[64, 784, 500], [2048, 384, 384], [2048, 384, 1536], [2048, 1536, 384]].into_iter().for_each(linear);
        pooling();
        let uint8 = QuantSpec::per_tensor(DType::UInt8).unwrap().to_attributes();
        chain("Relu and FakeQuant", |b| {
            b.multi("qat.FakeQuant", &[&b.op("Relu", &["x"]), &b.float(0.01), &b.float(0.0)], &uint8, 1).remove(0)
        });
        ["Gelu", "Softmax"].into_iter().for_each(|kind| chain(kind, |b| b.op(kind, &["x"])));
        [392_000, 2_359_296].into_iter().for_each(updates);
    });
}
