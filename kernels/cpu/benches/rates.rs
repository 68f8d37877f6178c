//! Prints the best rate of each kernel on the shapes of ResNet-18 (batch 16), a small MLP and a transformer layer.
//!
//! `cargo bench -p qat-kernels-cpu -- WORD` runs the lines that contain the word. `RAYON_NUM_THREADS` sets the threads.

use std::time::{Duration, Instant};

use qat_kernels_cpu::*;

fn values(length: usize) -> Vec<f32> {
    (0..length).map(|index| (index.wrapping_mul(2654435761) >> 8 & 1023) as f32 / 512.0 - 0.999).collect()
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
    println!("{name:<52} {:>9.3} ms {:>7.1} {unit}", seconds * 1e3, amount as f64 / seconds / 1e9);
}

fn square(input: usize, kernel: usize, stride: usize, pad: usize) -> [WindowAxis; 3] {
    let axis = WindowAxis { input, output: (input + 2 * pad - kernel) / stride + 1, kernel, stride, dilation: 1, pad };
    [WindowAxis { input: 1, output: 1, kernel: 1, stride: 1, dilation: 1, pad: 0 }, axis, axis]
}

fn convolution([in_channels, out_channels, groups, size, kernel, stride]: [usize; 6]) {
    let shape =
        ConvShape { batch: 16, in_channels, out_channels, groups, axes: square(size, kernel, stride, kernel / 2) };
    let positions = shape.batch * shape.axes[2].output.pow(2);
    let (x, dy) = (values(shape.batch * in_channels * size * size), values(positions * out_channels));
    let weight = values(out_channels * in_channels / groups * kernel * kernel);
    let (mut y, mut dx, mut dweight) = (dy.clone(), x.clone(), weight.clone());
    let kind = if groups > 1 { "depthwise" } else { "conv" };
    let name = |pass| format!("{kind} {in_channels}->{out_channels} {size}x{size} k{kernel} s{stride} {pass}");
    let operations = 2 * positions * weight.len();
    report(&name("forward"), operations, "GFLOP/s", || conv(&shape, &x, &weight, None, &mut y));
    report(&name("input gradient"), operations, "GFLOP/s", || conv_input_gradient(&shape, &dy, &weight, &mut dx));
    report(&name("weight gradient"), operations, "GFLOP/s", || conv_weight_gradient(&shape, &dy, &x, &mut dweight));
}

/// `transposed` names the operand that is stored transposed.
fn product([rows, depth, columns]: [usize; 3], transposed: &str) {
    fn view(data: &[f32], rows: usize, columns: usize, transposed: bool) -> Matrix<'_> {
        let (row_stride, column_stride) = if transposed { (1, rows) } else { (columns, 1) };
        Matrix { data, rows, columns, row_stride, column_stride }
    }
    let (a, b, mut c) = (values(rows * depth), values(depth * columns), values(rows * columns));
    let (a, b) = (view(&a, rows, depth, transposed == "a"), view(&b, depth, columns, transposed == "b"));
    let name = format!("gemm {rows}x{depth}x{columns}, {transposed} transposed");
    report(&name, 2 * rows * depth * columns, "GFLOP/s", || gemm(a, b, None, &mut c));
}

fn pooling(kernel: usize, pad: usize) {
    let (planes, axes) = (16 * 64, square(112, kernel, 2, pad));
    let (x, mut y) = (values(planes * 112 * 112), values(planes * 56 * 56));
    let mut dx = x.clone();
    let name = format!("max_pool 16x64x112x112 k{kernel} s2");
    report(&name, 4 * (x.len() + y.len()), "GB/s", || max_pool(planes, &axes, &x, &mut y));
    let bytes = 4 * (2 * x.len() + y.len());
    report(&format!("{name} gradient"), bytes, "GB/s", || max_pool_gradient(planes, &axes, &y, &x, &mut dx));
}

fn quantization([outer, channels, inner, block]: [usize; 4]) {
    let scales = if block == 0 { channels } else { outer * channels.div_ceil(block) * inner };
    let (scale, zero_point, mut dscale) = (vec![0.007; scales], vec![0.0; scales], vec![0.0; scales]);
    let layout = QuantLayout { outer, channels, inner, block };
    let quantizer = Quantizer { layout, scale: &scale, zero_point: &zero_point, min: -128.0, max: 127.0 };
    let x = values(outer * channels * inner);
    let mut y = x.clone();
    let name = |pass| format!("fake_quant {outer}x{channels}x{inner} block {block} {pass}");
    report(&name("forward"), 8 * x.len(), "GB/s", || fake_quant(Source::Slice(&x), &quantizer, &mut y));
    let mut backward =
        |dscale: Option<&mut [f32]>| fake_quant_backward(Source::InPlace, &x, &quantizer, &mut y, dscale);
    report(&name("backward"), 12 * x.len(), "GB/s", || backward(None));
    report(&name("backward, dscale"), 12 * x.len(), "GB/s", || backward(Some(&mut dscale)));
}

fn passes(length: usize) {
    let gradient = values(length);
    let (mut weight, mut mean, mut square) = (values(length), vec![0.0; length], vec![0.0; length]);
    let (learning_rate, weight_decay, gradient_factor) = (1e-3, 0.01, 1.0);
    let settings =
        AdamW { learning_rate, beta1: 0.9, beta2: 0.999, epsilon: 1e-8, weight_decay, step: 1, gradient_factor };
    let name = |kernel| format!("{kernel} {length}");
    report(&name("adamw"), 28 * length, "GB/s", || adamw(&settings, &gradient, &mut weight, &mut mean, &mut square));
    let settings = Sgd { learning_rate, momentum: 0.0, weight_decay, gradient_factor };
    report(&name("sgd"), 12 * length, "GB/s", || sgd(&settings, &gradient, &mut weight, None));
    report(&name("add"), 12 * length, "GB/s", || add(Source::InPlace, &gradient, &mut weight));
}

fn sums([outer, channels, inner]: [usize; 3]) {
    let (x, mut sums) = (values(outer * channels * inner), values(channels));
    let name = format!("sum_channels {outer}x{channels}x{inner}");
    report(&name, 4 * x.len(), "GB/s", || sum_channels(&x, inner, &mut sums));
}

fn main() {
    println!("{}, {} threads", instruction_set(), rayon::current_num_threads());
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
            convolution([channels, channels, channels, size, 3, stride]);
        }
        product([64, 784, 500], "b");
        product([500, 64, 784], "a");
        product([64, 500, 10], "b");
        product([2048, 384, 1536], "none");
        product([2048, 1536, 384], "b");
        product([384, 2048, 1536], "a");
        pooling(3, 1);
        pooling(2, 0);
        let layouts = [
            [1, 1, 3211264, 0],
            [1, 500, 784, 0],
            [784, 500, 1, 0],
            [16, 512, 49, 0],
            [1, 960, 9, 0],
            [384, 1536, 1, 32],
        ];
        layouts.into_iter().for_each(quantization);
        [392_000, 2_359_296].into_iter().for_each(passes);
        [[16, 64, 3136], [16, 512, 49], [64, 500, 1], [2048, 1536, 1], [1, 1, 1 << 20]].into_iter().for_each(sums);
    });
}
