//! Whisper's features: the logarithm of a waveform's power in mel bands.

use std::f64::consts::TAU;
use std::fmt;
use std::sync::Arc;

use rustfft::num_complex::Complex;
use rustfft::{Fft, FftPlanner};

/// The top of the highest band, in hertz. It does not follow the sample rate.
const MAX_HERTZ: f64 = 8000.0;
const MIN_POWER: f64 = 1e-10;
/// Values are raised to at least so many decades below the greatest.
const DECADES_KEPT: f32 = 8.0;
/// Slaney's mel scale is linear up to this frequency, and logarithmic above it.
const KNEE_HERTZ: f64 = 1000.0;
const KNEE_MELS: f64 = 15.0;

/// The transform from a waveform to its features.
#[derive(Clone)]
pub struct LogMel {
    /// The samples from one frame to the next.
    pub hop: usize,
    fft: Arc<dyn Fft<f64>>,
    window: Vec<f64>,
    bands: Vec<Band>,
}

/// A triangular filter over some bins of the spectrum.
#[derive(Clone)]
struct Band {
    first_bin: usize,
    weights: Vec<f64>,
}

impl fmt::Debug for LogMel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes = [self.bands.len(), self.window.len(), self.hop];
        write!(f, "LogMel{sizes:?}")
    }
}

fn hertz_of(mels: f64) -> f64 {
    if mels < KNEE_MELS {
        KNEE_HERTZ * mels / KNEE_MELS
    } else {
        KNEE_HERTZ * ((mels - KNEE_MELS) * log_step()).exp()
    }
}

/// Returns the logarithm of the ratio between the frequencies of two mels above the knee.
fn log_step() -> f64 {
    6.4_f64.ln() / 27.0
}

impl LogMel {
    /// Makes so many `bands` from frames of `frame_length` samples.
    pub fn new(bands: usize, frame_length: usize, hop: usize, rate: usize) -> Self {
        let max_mels = KNEE_MELS + (MAX_HERTZ / KNEE_HERTZ).ln() / log_step();
        let edge = |number: usize| hertz_of(max_mels * number as f64 / (bands + 1) as f64);
        let last_bin = frame_length / 2;
        let hertz_per_bin = (rate / 2) as f64 / last_bin as f64;
        let band = |number: usize| {
            let [low, peak, high] = [number, number + 1, number + 2].map(edge);
            let first_bin = (low / hertz_per_bin).ceil() as usize;
            let bins = first_bin..=last_bin.min((high / hertz_per_bin) as usize);
            let weight = |bin: usize| {
                let hertz = bin as f64 * hertz_per_bin;
                let height = ((hertz - low) / (peak - low)).min((high - hertz) / (high - peak));
                // Each filter has an area of 1.
                height.max(0.0) * 2.0 / (high - low)
            };
            Band {
                first_bin,
                weights: bins.map(weight).collect(),
            }
        };
        let hann = |at: usize| 0.5 - 0.5 * (TAU * at as f64 / frame_length as f64).cos();
        Self {
            hop,
            fft: FftPlanner::new().plan_fft_forward(frame_length),
            window: (0..frame_length).map(hann).collect(),
            bands: (0..bands).map(band).collect(),
        }
    }

    /// Returns the shape of the features of so many samples: the bands, and then the frames.
    pub fn shape(&self, samples: usize) -> [usize; 2] {
        [self.bands.len(), samples / self.hop]
    }

    /// Returns the features of a waveform that is at least one frame long.
    pub fn of(&self, waveform: &[f32]) -> Vec<f32> {
        let [bands, frames] = self.shape(waveform.len());
        let mut features = vec![MIN_POWER.log10() as f32; bands * frames];
        let mut spectrum = vec![Complex::default(); self.window.len()];
        let mut scratch = vec![Complex::default(); self.fft.get_inplace_scratch_len()];
        let last = waveform.len() - 1;
        for frame in 0..frames {
            for (at, (to, weight)) in spectrum.iter_mut().zip(&self.window).enumerate() {
                // A frame is centred on its place, and the waveform is mirrored at both ends.
                let place = (frame * self.hop + at).abs_diff(self.window.len() / 2);
                *to = (weight * f64::from(waveform[last - last.abs_diff(place)])).into();
            }
            // Most of a short recording's window is padding.
            if spectrum.iter().all(|value| value.re == 0.0) {
                continue;
            }
            self.fft.process_with_scratch(&mut spectrum, &mut scratch);
            for (number, band) in self.bands.iter().enumerate() {
                let bins = spectrum.iter().skip(band.first_bin).zip(&band.weights);
                let power: f64 = bins.map(|(bin, weight)| bin.norm_sqr() * weight).sum();
                features[number * frames + frame] = power.max(MIN_POWER).log10() as f32;
            }
        }
        let floor = features.iter().copied().fold(f32::MIN, f32::max) - DECADES_KEPT;
        for value in &mut features {
            *value = (value.max(floor) + 4.0) / 4.0;
        }
        features
    }
}
