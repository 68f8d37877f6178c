//! Max pooling. Each lane takes one plane, so every kernel size, stride and dilation vectorizes alike.

use rayon::prelude::*;

use crate::items_per_task;
use crate::scratch::Scratch;
use crate::simd::transpose::{deinterleave, interleave};
use crate::simd::{Vector, lanes, multiversion};
use crate::window::{Band, Bands, Sizes, WINDOWS, WindowAxis, store_windows};

const BAND_OUTPUTS: usize = 384;

/// Stands for the position of the maximum in a window that is all padding.
const NOWHERE: u32 = u32::MAX;

/// The maximum of each window, over `planes` planes. Padding never wins, and NaN propagates.
pub fn max_pool(planes: usize, axes: &[WindowAxis; 3], x: &[f32], y: &mut [f32]) {
    let sizes = checked_sizes(planes, axes, x, y);
    if x.is_empty() || y.is_empty() {
        return y.fill(f32::NEG_INFINITY);
    }
    let bands = Bands::new(axes, BAND_OUTPUTS);
    x.par_chunks(lanes() * sizes.input)
        .zip(y.par_chunks_mut(lanes() * sizes.output))
        .with_min_len(items_per_task(lanes() * sizes.input))
        .for_each(|(x, y)| forward(&bands, sizes, x, y));
}

/// Sends each window's gradient to its first maximum in row-major order, or to its first NaN.
pub fn max_pool_gradient(planes: usize, axes: &[WindowAxis; 3], dy: &[f32], x: &[f32], dx: &mut [f32]) {
    let sizes = checked_sizes(planes, axes, x, dy);
    assert_eq!(dx.len(), x.len(), "max_pool_gradient: dx is not shaped like x");
    assert!(sizes.input < NOWHERE as usize, "max_pool_gradient: a plane is too large for 32-bit positions");
    if x.is_empty() || dy.is_empty() {
        return dx.fill(0.0);
    }
    let bands = Bands::new(axes, BAND_OUTPUTS);
    dy.par_chunks(lanes() * sizes.output)
        .zip(x.par_chunks(lanes() * sizes.input))
        .zip(dx.par_chunks_mut(lanes() * sizes.input))
        .with_min_len(items_per_task(lanes() * sizes.input))
        .for_each(|((dy, x), dx)| backward(&bands, sizes, dy, x, dx));
}

fn checked_sizes(planes: usize, axes: &[WindowAxis; 3], x: &[f32], y: &[f32]) -> Sizes {
    let sizes = Sizes::of(axes);
    assert_eq!([x.len(), y.len()], [planes * sizes.input, planes * sizes.output], "not {planes} planes of {axes:?}");
    sizes
}

multiversion! {
    fn forward<V>(bands: &Bands, sizes: Sizes, x: &[f32], y: &mut [f32]) {
        let planes = x.len() / sizes.input;
        let mut scratch = Scratch::new((bands.max_inputs + bands.max_outputs) * V::LANES);
        let (inputs, maxima) = V::view(&mut scratch).split_at_mut(bands.max_inputs);
        for band in &bands.bands {
            interleave(&x[band.inputs.start..], sizes.input, planes, band.inputs.len(), inputs, 1);
            find_maxima::<V, false>(band, inputs, maxima);
            deinterleave(&maxima[..band.outputs.len()], &mut y[band.outputs.start..], sizes.output, planes);
        }
    }
}

multiversion! {
    fn backward<V>(bands: &Bands, sizes: Sizes, dy: &[f32], x: &[f32], dx: &mut [f32]) {
        let planes = x.len() / sizes.input;
        let mut scratch = Scratch::new((bands.max_inputs + bands.max_outputs) * V::LANES);
        let (inputs, winners) = V::view(&mut scratch).split_at_mut(bands.max_inputs);
        let mut positions = Scratch::new(bands.max_outputs * planes);
        // Clearing just ahead of each band leaves those lines in cache for its additions.
        let mut cleared = 0;
        for (index, band) in bands.bands.iter().enumerate() {
            let outputs = band.outputs.len();
            interleave(&x[band.inputs.start..], sizes.input, planes, band.inputs.len(), inputs, 1);
            find_maxima::<V, true>(band, inputs, winners);
            deinterleave(&winners[..outputs], &mut positions, outputs, planes);
            let end = if index + 1 == bands.bands.len() { sizes.input } else { band.inputs.end.max(cleared) };
            for (plane, dx) in dx.chunks_mut(sizes.input).enumerate() {
                dx[cleared..end].fill(0.0);
                let dx = &mut dx[band.inputs.clone()];
                let dy = &dy[plane * sizes.output..][band.outputs.clone()];
                for (position, gradient) in positions[plane * outputs..].iter().zip(dy) {
                    if let Some(sum) = dx.get_mut(position.to_bits() as usize) {
                        *sum += gradient;
                    }
                }
            }
            cleared = end;
        }
    }
}

/// Writes each window's maximum, or with `POSITIONS` the bits of its position in the band.
#[inline(always)]
fn find_maxima<V: Vector, const POSITIONS: bool>(band: &Band, inputs: &[V], results: &mut [V]) {
    for (outputs, taps) in band.runs() {
        let Some((first, others)) = taps.split_first() else {
            results[outputs].fill(V::splat(if POSITIONS { f32::from_bits(NOWHERE) } else { f32::NEG_INFINITY }));
            continue;
        };
        for (index, results) in results[outputs.clone()].chunks_mut(WINDOWS).enumerate() {
            let shifts = band.shifts(index * WINDOWS, outputs.len());
            let (mut maxima, mut winners) = ([V::zero(); WINDOWS], [V::zero(); WINDOWS]);
            for window in 0..WINDOWS {
                maxima[window] = inputs[first.input + shifts[window]];
                winners[window] = as_lanes(first.input + shifts[window]);
            }
            for tap in others {
                for window in 0..WINDOWS {
                    let value = inputs[tap.input + shifts[window]];
                    let wins = value.exceeds(maxima[window]);
                    maxima[window] = V::select(wins, value, maxima[window]);
                    winners[window] = V::select(wins, as_lanes(tap.input + shifts[window]), winners[window]);
                }
            }
            store_windows(if POSITIONS { winners } else { maxima }, results);
        }
    }
}

#[inline(always)]
fn as_lanes<V: Vector>(position: usize) -> V {
    V::splat(f32::from_bits(position as u32))
}
