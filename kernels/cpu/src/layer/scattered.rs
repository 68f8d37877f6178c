//! Runs GEMMs whose results lie in short pieces, as in a grouped convolution or the input gradient
//! of a strided one.
//!
//! An epilogue costs about as much for a few elements as for hundreds. So the results for some
//! images are first put together in the cache, and the epilogue then takes them in their order.

use super::Precision;
use super::convolution::gemms;
use crate::chain::Sink;
use crate::convolution::{Convolution, Pass};
use crate::gemm::{Gemm, GemmOutput};
use crate::scratch::Scratch;
use crate::shared_slice::SharedSlice;
use crate::tasks::GRAIN;
use crate::values::Values;

/// Pieces of at least so many results go straight to the epilogue.
const MIN_DIRECT_PIECE: usize = 256;
/// The most results that are put together at a time, unless one image has more.
const MAX_RESULTS: usize = 1 << 19;

/// A pass of a convolution, as rounds of the same GEMMs on a few images each.
#[derive(Clone, Debug)]
pub struct Scattered {
    /// The GEMMs of one round.
    pub gemms: Vec<Gemm>,
    rounds: usize,
}

impl Scattered {
    /// Prepares a pass, or returns `None` if its results come in long pieces anyway.
    pub fn new(conv: &Convolution, pass: Pass, precision: Precision) -> Option<Self> {
        let is_strided = conv.axes.iter().any(|axis| axis.stride > 1);
        let (piece, results) = match pass {
            Pass::Forward if conv.groups > 1 => (
                conv.group_outputs(),
                conv.output_pixels() * conv.out_channels,
            ),
            Pass::InputGradient if conv.groups > 1 || is_strided => {
                (conv.group_inputs(), conv.input_pixels() * conv.in_channels)
            }
            _ => return None,
        };
        let is_enough =
            |rounds: &usize| conv.batch.is_multiple_of(*rounds) && results / rounds <= MAX_RESULTS;
        let rounds = (1..conv.batch).find(is_enough).unwrap_or(conv.batch);
        let round = Convolution {
            batch: conv.batch / rounds,
            ..*conv
        };
        (piece < MIN_DIRECT_PIECE).then(|| Self {
            gemms: gemms(&round, pass, precision),
            rounds,
        })
    }

    /// Computes the pass, and hands its results to the sink.
    pub fn run(&self, images: Values, weight: Values, sink: &mut Sink) {
        let mut results = Scratch::new(sink.len() / self.rounds);
        let piece_length = GRAIN.next_multiple_of(sink.row_length());
        for round in 0..self.rounds {
            let images = images.skipping(round * (images.len() / self.rounds));
            let shared = SharedSlice::of(&mut results);
            for gemm in &self.gemms {
                // SAFETY: the GEMMs of a pass give each result a place of its own.
                unsafe { gemm.run_into(images, weight, || Gathered(shared)) };
            }
            let first = round * results.len();
            sink.share(results.len().div_ceil(piece_length), 1, |pieces, writer| {
                let start = pieces.start * piece_length;
                let end = results.len().min(pieces.end * piece_length);
                // SAFETY: the tasks get different pieces, and the rounds different images.
                unsafe { writer.put(first + start, &results[start..end]) };
            });
        }
    }
}

/// Takes a GEMM's results into a buffer.
struct Gathered<'a>(SharedSlice<'a, f32>);

impl GemmOutput for Gathered<'_> {
    unsafe fn put(&mut self, start: usize, values: &[f32]) {
        // SAFETY: the caller promises that no other call takes these elements.
        unsafe { self.0.get(start, values.len()) }.copy_from_slice(values);
    }
}
