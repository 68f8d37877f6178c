//! Cuts recordings into windows, and makes a model's batches of those.

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use qat_graph::Tensor;
use rayon::prelude::*;

use super::decode::Recording;
use super::extractor::Extractor;
use crate::column::{Augmentation, BatchMaker};
use crate::files::name_of;

/// The end of a long recording makes a window only if it lasts at least one of so many parts of a
/// second. Less may not even fill a model's first convolutions.
const MIN_PARTS_OF_SECOND: usize = 10;

/// One sample: a recording, or a part of a long one.
#[derive(Clone, Debug)]
pub struct Window {
    /// The number of its recording.
    pub file: usize,
    /// Its frames, at the recording's own rate.
    pub frames: Range<usize>,
    /// Whether the recording is longer than one window.
    pub is_part: bool,
}

/// Cuts each recording into windows of the length that the model takes.
pub fn windows(recordings: &[Recording], extractor: &Extractor) -> Arc<[Window]> {
    let mut all = Vec::new();
    for (file, recording) in recordings.iter().enumerate() {
        let length = extractor.window as u64 * recording.rate as u64 / extractor.rate as u64;
        let length = (length as usize).max(1);
        let least = length.min(recording.rate / MIN_PARTS_OF_SECOND);
        let starts = (0..recording.frames).step_by(length);
        let parts = starts.map(|start| start..recording.frames.min(start + length));
        let parts = Vec::from_iter(parts.filter(|own| own.start == 0 || own.len() >= least));
        let is_part = parts.len() > 1;
        all.extend(parts.into_iter().map(|frames| Window {
            file,
            frames,
            is_part,
        }));
    }
    all.into()
}

/// Makes the batches of a model's audio input, or of the mask beside that.
#[derive(Clone, Debug)]
pub struct AudioBatches {
    pub recordings: Arc<[Recording]>,
    pub windows: Arc<[Window]>,
    pub extractor: Arc<Extractor>,
    pub is_mask: bool,
}

impl AudioBatches {
    fn recording(&self, row: usize) -> &Recording {
        &self.recordings[self.windows[row].file]
    }

    /// Returns the samples of a window at the model's rate.
    fn length(&self, row: usize) -> usize {
        let frames = self.windows[row].frames.len();
        self.recording(row).length_at(frames, self.extractor.rate)
    }

    fn shape(&self, row: usize) -> Vec<usize> {
        let mut shape = self.extractor.shape(self.length(row));
        if self.is_mask {
            shape.drain(..shape.len() - 1);
        }
        shape
    }

    fn values(&self, row: usize) -> Result<Vec<f32>> {
        if self.is_mask {
            return Ok(self.extractor.mask(self.length(row)));
        }
        let frames = self.windows[row].frames.clone();
        let waveform = self.recording(row).read(frames, self.extractor.rate)?;
        Ok(self.extractor.features(waveform))
    }
}

impl BatchMaker for AudioBatches {
    fn count(&self) -> usize {
        self.windows.len()
    }

    fn are_alike(&self, row: usize, other: usize) -> bool {
        self.shape(row) == self.shape(other)
    }

    fn batch(&self, rows: &[usize], _: &[usize], _: Option<Augmentation>) -> Result<Tensor> {
        let first = rows.first().copied().unwrap_or(0);
        let other = rows.iter().find(|&&row| !self.are_alike(first, row));
        if let Some(&other) = other {
            anyhow::bail!(
                "{} and {} differ in length, so they make no single batch",
                name_of(&self.recording(first).path),
                name_of(&self.recording(other).path)
            );
        }
        let each: Vec<_> = rows.par_iter().map(|&row| self.values(row)).collect();
        let values = each.into_iter().collect::<Result<Vec<_>>>()?.concat();
        let shape = [vec![rows.len()], self.shape(first)].concat();
        Ok(Tensor::from_f32(&shape, values))
    }

    fn is_loaded(&self) -> bool {
        self.is_mask
    }

    fn add_to_checksum(&self, sum: &mut crc32fast::Hasher) -> Result<()> {
        sum.update(format!("{:?}", self.extractor).as_bytes());
        for recording in self.recordings.iter() {
            sum.update(name_of(&recording.path).as_bytes());
            sum.update(&(recording.frames as u64).to_le_bytes());
        }
        Ok(())
    }

    fn add_to_digest(&self, rows: &[usize], sum: &mut crc32fast::Hasher) -> Result<()> {
        let mut block = vec![0; 1 << 16];
        let is_first = |row: &&usize| !self.is_mask && self.windows[**row].frames.start == 0;
        for &row in rows.iter().filter(is_first) {
            let path = &self.recording(row).path;
            let unreadable = || format!("cannot read the recording {}", path.display());
            let mut file = File::open(path).with_context(unreadable)?;
            while let length @ 1.. = file.read(&mut block).with_context(unreadable)? {
                sum.update(&block[..length]);
            }
        }
        Ok(())
    }
}
