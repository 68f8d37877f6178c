//! Measures the most that this machine can do, to hold the kernels' rates against.

use std::hint::black_box;
use std::time::Instant;

use rayon::prelude::*;

use crate::gemm::{SumMode, TILE_ROWS, WordFormat, Words, multiply};
use crate::scratch::Scratch;
use crate::simd::{features, has_int16, tile_columns};
use crate::tasks::max_tasks;

/// How often each measurement is made. The fastest counts.
const TRIES: usize = 5;
/// The depth of the measured GEMM, in words.
const DEPTH: usize = 256;
/// How many GEMMs one measurement times.
const TURNS: usize = 1000;
/// The length of the measured copy, which is more than a cache holds.
const COPIED_FLOATS: usize = 1 << 24;

/// The machine's peak rates per second, on all threads of the current pool. A multiply-add counts
/// as two operations.
#[derive(Clone, Copy, Debug)]
pub struct Peaks {
    /// The rate of a float32 GEMM.
    pub float_operations: f64,
    /// The rate of an integer GEMM, if the processor has one that beats float32.
    pub integer_operations: Option<f64>,
    /// The rate of a GEMM of levels by floats that are rounded to int16, if that beats float32.
    pub rounded_operations: Option<f64>,
    /// The rate of a bfloat16 GEMM, if the processor has one.
    pub bf16_operations: Option<f64>,
    /// The memory bandwidth, counting the bytes read and the bytes written.
    pub bytes: f64,
}

impl Peaks {
    /// Measures the rates, which takes about half a second.
    pub fn measure() -> Self {
        let from = vec![1.0_f32; COPIED_FLOATS];
        let mut to = vec![0.0_f32; COPIED_FLOATS];
        let piece_length = COPIED_FLOATS / max_tasks();
        let copy = || {
            black_box(&mut to)
                .par_chunks_mut(piece_length)
                .zip(from.par_chunks(piece_length))
                .for_each(|(to, from)| to.copy_from_slice(from))
        };
        Self {
            bytes: (8 * COPIED_FLOATS) as f64 / best_seconds(copy),
            float_operations: tile_rate(WordFormat::Float),
            integer_operations: WordFormat::for_levels().map(tile_rate),
            rounded_operations: has_int16().then(|| tile_rate(WordFormat::Rounded)),
            bf16_operations: features().has_bf16.then(|| tile_rate(WordFormat::Bf16)),
        }
    }
}

/// Returns the shortest time that `work` takes in several tries.
fn best_seconds(mut work: impl FnMut()) -> f64 {
    let mut time = || {
        let start = Instant::now();
        work();
        start.elapsed().as_secs_f64()
    };
    (0..TRIES).map(|_| time()).fold(f64::INFINITY, f64::min)
}

/// Returns the operations per second of the GEMM's innermost loop, with all its data in L1.
fn tile_rate(format: WordFormat) -> f64 {
    let rows = 8 * TILE_ROWS;
    let columns = tile_columns();
    let work = |_: rayon::BroadcastContext| {
        let mut data = Scratch::new(DEPTH);
        let mut sums = Scratch::new(rows * columns);
        data.fill(1.0);
        let words = |free| Words {
            data: bytemuck::cast_slice(&data),
            free,
            depth: DEPTH,
            free_stride: 4,
            depth_stride: 4,
            scales: &data,
        };
        let left = Words {
            free_stride: 0,
            ..words(rows)
        };
        let right = Words {
            depth_stride: 0,
            ..words(columns)
        };
        for _ in 0..TURNS {
            multiply(
                format,
                &left,
                &right,
                &mut sums,
                columns,
                SumMode::Overwrite,
            );
        }
    };
    let operations =
        2 * rows * columns * DEPTH * format.per_word() * TURNS * rayon::current_num_threads();
    operations as f64
        / best_seconds(|| {
            rayon::broadcast(work);
        })
}
