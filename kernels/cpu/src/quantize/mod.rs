//! Fake quantization and its straight-through gradient.

mod kernel;
mod segments;

use rayon::prelude::*;

use crate::scratch::Scratch;
use crate::{GRAIN, Source, sum_channels};

/// A tensor seen as `[outer, channels, inner]`. A per-tensor quantizer has one channel.
#[derive(Clone, Copy, Debug)]
pub struct QuantLayout {
    pub outer: usize,
    pub channels: usize,
    pub inner: usize,
    /// 0 for one scale a channel. Otherwise the scales have shape `[outer, ceil(channels / block), inner]`, and the
    /// last block may be short.
    pub block: usize,
}

impl QuantLayout {
    fn elements(&self) -> usize {
        self.outer * self.channels * self.inner
    }

    fn scales(&self) -> usize {
        if self.block == 0 { self.channels } else { self.outer * self.channels.div_ceil(self.block) * self.inner }
    }

    /// Short runs under one scale waste lanes. With enough rows it pays to repeat the scales along a whole row.
    fn has_short_runs(&self) -> bool {
        self.block == 0 && self.channels > 1 && (2..64).contains(&self.inner) && self.outer >= 8
    }
}

/// Scales and zero points of one shape, and the range of levels.
#[derive(Clone, Copy, Debug)]
pub struct Quantizer<'a> {
    pub layout: QuantLayout,
    pub scale: &'a [f32],
    pub zero_point: &'a [f32],
    pub min: f32,
    pub max: f32,
}

impl Quantizer<'_> {
    fn check(&self, elements: usize) {
        let layout = self.layout;
        assert_eq!(elements, layout.elements(), "the tensor does not fit {layout:?}");
        assert_eq!([self.scale.len(), self.zero_point.len()], [layout.scales(); 2], "the scales do not fit {layout:?}");
    }

    /// Runs `body` with the same per-channel quantizer, spelled with a scale for each element of a row.
    fn with_repeated_scales(&self, body: impl FnOnce(&Quantizer)) {
        let QuantLayout { channels, inner, .. } = self.layout;
        let mut repeated = Scratch::new(2 * channels * inner);
        for (run, &value) in repeated.chunks_mut(inner).zip(self.scale.iter().chain(self.zero_point)) {
            run.fill(value);
        }
        let (scale, zero_point) = repeated.split_at(channels * inner);
        let layout = QuantLayout { channels: channels * inner, inner: 1, ..self.layout };
        body(&Quantizer { layout, scale, zero_point, ..*self });
    }
}

/// `y = (clamp(round_ties_even(x / s) + z, min, max) - z) * s`, bit for bit, with a true division. NaN stays NaN.
pub fn fake_quant(x: Source, quantizer: &Quantizer, y: &mut [f32]) {
    quantizer.check(y.len());
    assert!(x.fits(y), "fake_quant: the lengths differ");
    if quantizer.layout.has_short_runs() {
        return quantizer.with_repeated_scales(|quantizer| fake_quant(x, quantizer, y));
    }
    y.par_chunks_mut(GRAIN).enumerate().for_each(|(index, y)| {
        let start = index * GRAIN;
        kernel::forward(x.part(start..start + y.len()), quantizer, start, y);
    });
}

/// `dx = dy` where `min <= round(x / s) + z <= max`, else 0.
///
/// `dscale`, shaped like the scale, is the sum of `dy * (round(x / s) - x / s)` in range, and of `dy * (min - z)` or
/// `dy * (max - z)` where clamped.
pub fn fake_quant_backward(dy: Source, x: &[f32], quantizer: &Quantizer, dx: &mut [f32], dscale: Option<&mut [f32]>) {
    quantizer.check(dx.len());
    assert!(dy.fits(dx) && x.len() == dx.len(), "fake_quant_backward: the lengths differ");
    let scales = quantizer.scale.len();
    assert!(dscale.as_ref().is_none_or(|dscale| dscale.len() == scales), "dscale is not shaped like the scale");
    if quantizer.layout.has_short_runs() {
        return quantizer.with_repeated_scales(|repeated| {
            let mut terms = Scratch::new(repeated.scale.len());
            fake_quant_backward(dy, x, repeated, dx, dscale.is_some().then_some(&mut terms));
            if let Some(dscale) = dscale {
                sum_channels(&terms, quantizer.layout.inner, dscale);
            }
        });
    }

    let piece = |start: usize, dx: &mut [f32], dscale: Option<&mut [f32]>| {
        let range = start..start + dx.len();
        kernel::backward(dy.part(range.clone()), &x[range], quantizer, start, dx, dscale);
    };
    match dscale {
        None => dx.par_chunks_mut(GRAIN).enumerate().for_each(|(index, dx)| piece(index * GRAIN, dx, None)),
        Some(dscale) if x.is_empty() => dscale.fill(0.0),
        Some(dscale) => {
            // Each piece has its own copy of `dscale`. Pieces grow until that is cheap, or there is one for each thread.
            let share = x.len().div_ceil(rayon::current_num_threads());
            let length = (64 * scales).min(share).max(2 * scales).next_multiple_of(GRAIN);
            let mut partials = Scratch::new(x.len().div_ceil(length) * scales);
            dx.par_chunks_mut(length).zip(partials.par_chunks_mut(scales)).enumerate().for_each(
                |(index, (dx, sums))| {
                    sums.fill(0.0);
                    piece(index * length, dx, Some(sums));
                },
            );
            sum_channels(&partials, 1, dscale);
        }
    }
}
