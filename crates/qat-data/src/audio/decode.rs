//! Decodes WAV, FLAC, MP3 and Ogg files to one channel, at the rate that a model takes.

use std::fs::File;
use std::io::ErrorKind::UnexpectedEof;
use std::ops::{Range, RangeInclusive};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Fft, FixedSync, Resampler, WindowFunction};
use symphonia::core::codecs::audio::well_known::CODEC_ID_MP3;
use symphonia::core::codecs::audio::{AudioDecoder, AudioDecoderOptions};
use symphonia::core::errors::Error;
use symphonia::core::formats::probe::Hint;
use symphonia::core::formats::{FormatReader, SeekMode, SeekTo, TrackType};
use symphonia::core::io::MediaSourceStream;
use symphonia::core::packet::Packet;
use symphonia::core::units::Timestamp;

/// The sample rates that are read, in hertz.
pub const RATES: RangeInclusive<usize> = 1000..=768_000;
/// A recording is silent unless some sample passes this share of full scale. Dither stays below it.
const SILENCE: f32 = 1e-4;
/// A program that writes to a pipe cannot go back to its header, and leaves a huge length there.
/// Any length of at least so many samples in all channels is taken for such a placeholder.
const PLACEHOLDER_SAMPLES: u64 = 1 << 28;
/// Decoding starts so many frames before a window, as a lossy packet builds on earlier ones.
const LEAD_IN_FRAMES: usize = 8192;
/// The least length of the resampler's filter, which sets how sharply it cuts off.
const FILTER_FRAMES: usize = 1024;

/// An audio file that has been found whole.
#[derive(Clone, Debug)]
pub struct Recording {
    pub path: PathBuf,
    /// Its sample rate, in hertz.
    pub rate: usize,
    /// Its length, in samples of one channel.
    pub frames: usize,
    pub is_silent: bool,
}

/// The packets of a file's audio track, with their decoder.
struct Stream {
    format: Box<dyn FormatReader>,
    decoder: Box<dyn AudioDecoder>,
    track: u32,
    rate: usize,
    /// The number of frames that the file states, if that can be trusted.
    stated_frames: Option<u64>,
    /// Whether the last packet has been cut short.
    ends_early: bool,
}

impl Stream {
    fn open(path: &Path) -> Result<Self> {
        let source = MediaSourceStream::new(Box::new(File::open(path)?), Default::default());
        let format = symphonia::default::get_probe()
            .probe(&Hint::new(), source, Default::default(), Default::default())
            .map_err(|error| match error {
                Error::IoError(error) if error.kind() == UnexpectedEof => {
                    anyhow!("it is cut short; mend or remove it")
                }
                error => anyhow!("it is no whole WAV, FLAC, MP3 or Ogg file ({error})"),
            })?;
        let track = format.default_track(TrackType::Audio);
        let track = track.context("it has no audio track")?;
        let parameters = track.codec_params.as_ref().and_then(|own| own.audio());
        let parameters = parameters.context("its codec is unknown; convert it to WAV or FLAC")?;
        let decoder = symphonia::default::get_codecs()
            .make_audio_decoder(parameters, &AudioDecoderOptions::default())
            .map_err(|_| anyhow!("its codec, such as Opus, is not read; convert it to FLAC"))?;
        let rate = parameters.sample_rate.unwrap_or(0) as usize;
        ensure!(
            RATES.contains(&rate),
            "its sample rate is {rate} Hz, and {} to {} are read",
            RATES.start(),
            RATES.end()
        );
        let channels = parameters.channels.as_ref().map_or(1, |own| own.count());
        // An MP3 file without its encoder's tag has only an estimate from the first bit rates.
        let is_estimated = parameters.codec == CODEC_ID_MP3 && track.delay.is_none();
        let is_placeholder = |frames: u64| frames >= PLACEHOLDER_SAMPLES / channels.max(1) as u64;
        Ok(Self {
            track: track.id,
            stated_frames: (track.num_frames)
                .filter(|&frames| !is_estimated && !is_placeholder(frames)),
            ends_early: false,
            format,
            decoder,
            rate,
        })
    }

    fn next_packet(&mut self) -> Result<Option<Packet>> {
        loop {
            match self.format.next_packet() {
                Ok(Some(packet)) if packet.track_id != self.track => {}
                Ok(packet) => return Ok(packet),
                Err(Error::IoError(error)) if error.kind() == UnexpectedEof => {
                    self.ends_early = true;
                    return Ok(None);
                }
                Err(error) => bail!("it is damaged ({error})"),
            }
        }
    }

    fn is_wav(&self) -> bool {
        self.format.format_info().short_name == "wave"
    }

    /// Whether only decoding tells a packet's length. The last of a cut WAV file states too much, and
    /// so does one from which an MP3 encoder's delay or padding is trimmed.
    fn may_misstate_length(&self, packet: &Packet) -> bool {
        self.is_wav() || packet.trim_start.get() + packet.trim_end.get() > 0
    }

    /// Returns the mean of a packet's channels.
    fn decode(&mut self, packet: &Packet) -> Result<Vec<f32>> {
        let decoded = self.decoder.decode(packet);
        let decoded = decoded.map_err(|error| anyhow!("it is damaged ({error})"))?;
        let channels = decoded.spec().channels().count().max(1);
        let mut samples = vec![0.0_f32; decoded.samples_interleaved()];
        decoded.copy_to_slice_interleaved(&mut samples);
        let mean = |frame: &[f32]| frame.iter().sum::<f32>() / channels as f32;
        Ok(samples.chunks(channels).map(mean).collect())
    }
}

/// Runs a job on a file, and names that in any error. A decoder may panic on a damaged file.
fn reading<T>(path: &Path, job: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(job))
        .unwrap_or_else(|_| Err(anyhow!("it is damaged")))
        .with_context(|| format!("cannot read the recording {}", path.display()))
}

impl Recording {
    /// Measures a file, and refuses one that is cut short. A compressed one is decoded only up to its
    /// first sound.
    pub fn inspect(path: &Path) -> Result<Self> {
        reading(path, || {
            let mut stream = Stream::open(path)?;
            let mut frames = 0;
            let mut is_silent = true;
            while let Some(packet) = stream.next_packet()? {
                let must_count = stream.may_misstate_length(&packet);
                let mut length = packet.dur.get();
                if is_silent || must_count {
                    let samples = stream.decode(&packet)?;
                    is_silent &= samples.iter().all(|sample| sample.abs() <= SILENCE);
                    if must_count {
                        length = samples.len() as u64;
                    }
                }
                frames += length;
            }
            let seconds = |frames: u64| frames as f64 / stream.rate as f64;
            if let Some(stated) = stream.stated_frames.filter(|&stated| frames < stated) {
                bail!(
                    "it is cut short, after {:.2} of its {:.2} seconds; mend or remove it",
                    seconds(frames),
                    seconds(stated)
                );
            }
            ensure!(
                !stream.ends_early || stream.is_wav(),
                "it is cut short, after {:.2} seconds; mend or remove it",
                seconds(frames)
            );
            ensure!(frames > 0, "it holds no samples; remove it");
            Ok(Self {
                path: path.to_owned(),
                rate: stream.rate,
                frames: usize::try_from(frames)?,
                is_silent,
            })
        })
    }

    /// Returns how many samples so many of its frames make at another rate.
    pub fn length_at(&self, frames: usize, rate: usize) -> usize {
        (frames as u64 * rate as u64).div_ceil(self.rate as u64) as usize
    }

    /// Returns some of its frames, resampled to `rate`.
    pub fn read(&self, frames: Range<usize>, rate: usize) -> Result<Vec<f32>> {
        reading(&self.path, || {
            let mut samples = resampled(self.decode(frames.clone())?, self.rate, rate)?;
            samples.resize(self.length_at(frames.len(), rate), 0.0);
            Ok(samples)
        })
    }

    fn decode(&self, frames: Range<usize>) -> Result<Vec<f32>> {
        let mut stream = Stream::open(&self.path)?;
        let mut position = 0;
        if frames.start > LEAD_IN_FRAMES {
            let target = SeekTo::Timestamp {
                ts: Timestamp::new((frames.start - LEAD_IN_FRAMES) as i64),
                track_id: stream.track,
            };
            match stream.format.seek(SeekMode::Accurate, target) {
                Ok(reached) => position = reached.actual_ts.get().max(0) as usize,
                Err(_) => stream = Stream::open(&self.path)?,
            }
        }
        let mut samples = Vec::with_capacity(frames.len());
        while position < frames.end
            && let Some(packet) = stream.next_packet()?
        {
            // The first packets after a seek lack the earlier ones that they build on.
            let decoded = stream.decode(&packet);
            let length = match &decoded {
                Ok(own) if stream.may_misstate_length(&packet) => own.len(),
                _ => packet.dur.get() as usize,
            };
            if position + length > frames.start {
                let own = decoded?.into_iter();
                samples.extend(own.skip(frames.start.saturating_sub(position)));
            }
            position += length;
        }
        samples.truncate(frames.len());
        if let Some(bad) = samples.iter().find(|sample| !sample.is_finite()) {
            bail!("one of its samples is {bad}");
        }
        Ok(samples)
    }
}

fn resampled(samples: Vec<f32>, from: usize, to: usize) -> Result<Vec<f32>> {
    if from == to || samples.is_empty() {
        return Ok(samples);
    }
    let chunk = FILTER_FRAMES * from.div_ceil(to);
    let window = WindowFunction::BlackmanHarris2;
    let mut resampler = Fft::<f32>::new_custom(from, to, chunk, 1, 1, window, FixedSync::Input)?;
    let input = InterleavedSlice::new(&samples, 1, samples.len())?;
    let output = resampler.process_all(&input, samples.len(), None)?;
    Ok(output.take_data())
}
