//! The most that this machine can do, to hold kernels' rates against.

use std::hint::black_box;
use std::time::Instant;

use rayon::prelude::*;

use crate::product::{Format, TILE_ROWS, Words, multiply};
use crate::scratch::Scratch;
use crate::simd::{features, widths};

const TRIES: usize = 5;
const DEPTH: usize = 256;
const TURNS: usize = 1000;
/// Of each side of a copy; more than a cache holds.
const COPIED_FLOATS: usize = 1 << 24;

/// Each is per second, on all threads of the current pool. A multiply-add is two operations.
#[derive(Clone, Copy, Debug)]
pub struct Peaks {
    pub float_operations: f64,
    pub integer_operations: Option<f64>,
    pub bf16_operations: Option<f64>,
    /// Read and written together.
    pub bytes: f64,
}

impl Peaks {
    /// Takes about half a second.
    pub fn measure() -> Self {
        let (from, mut to) = (vec![1.0_f32; COPIED_FLOATS], vec![0.0_f32; COPIED_FLOATS]);
        let pieces = COPIED_FLOATS / crate::most_tasks();
        let copy = || {
            black_box(&mut to)
                .par_chunks_mut(pieces)
                .zip(from.par_chunks(pieces))
                .for_each(|(to, from)| to.copy_from_slice(from))
        };
        Self {
            bytes: (8 * COPIED_FLOATS) as f64 / least_seconds(copy),
            float_operations: tile_rate(Format::Float),
            integer_operations: Format::for_levels().map(tile_rate),
            bf16_operations: features().has_bf16.then(|| tile_rate(Format::Bf16)),
        }
    }
}

fn least_seconds(mut work: impl FnMut()) -> f64 {
    let mut time = || {
        let start = Instant::now();
        work();
        start.elapsed().as_secs_f64()
    };
    (0..TRIES).map(|_| time()).fold(f64::INFINITY, f64::min)
}

/// Of a product's innermost loop, with all its data in L1.
fn tile_rate(format: Format) -> f64 {
    let (rows, columns) = (8 * TILE_ROWS, widths().0 * widths().1);
    let work = |_: rayon::BroadcastContext| {
        let (mut data, mut sums) = (Scratch::new(DEPTH), Scratch::new(rows * columns));
        data.fill(1.0);
        let words =
            |free| Words { data: bytemuck::cast_slice(&data), free, depth: DEPTH, free_stride: 4, depth_stride: 4 };
        let (left, right) = (Words { free_stride: 0, ..words(rows) }, Words { depth_stride: 0, ..words(columns) });
        (0..TURNS).for_each(|_| multiply(format, &left, &right, &mut sums, columns, true));
    };
    let operations = 2 * rows * columns * DEPTH * format.per_word() * TURNS * rayon::current_num_threads();
    operations as f64 / least_seconds(|| _ = rayon::broadcast(work))
}
