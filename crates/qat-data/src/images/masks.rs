//! Segmentation masks: PNG files whose levels, or indices into a palette, are classes.

use std::collections::HashMap;
use std::io::Cursor;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use png::ColorType;
use qat_graph::operators::loss::IGNORED_LABEL;
use qat_graph::{Extent, Tensor, ValueInfo};
use rayon::prelude::*;

use super::ImageSource;
use super::decode::{checked_size, with_file};
use super::pipeline::ImagePipeline;
use crate::column::{Augmentation, BatchMaker};
use crate::matching::TARGET;
use crate::options::DataOptions;

/// What a mask's name may have after that of its image.
const MASK_SUFFIXES: [&str; 5] = ["_mask", "-mask", "_label", "_seg", "_gt"];

/// Returns each image's mask: the file of the same name and place. Each side is a folder and the
/// files below it.
pub fn pair(images: (&Path, &[PathBuf]), masks: (&Path, &[PathBuf])) -> Result<Arc<[PathBuf]>> {
    let key = |folder: &Path, path: &Path| {
        let inner = path.strip_prefix(folder).unwrap_or(path);
        inner.with_extension("").to_string_lossy().into_owned()
    };
    let by_key: HashMap<String, &PathBuf> =
        (masks.1.iter().map(|path| (key(masks.0, path), path))).collect();
    let mask = |image: &PathBuf| {
        let own = key(images.0, image);
        let mut suffixes = [""].iter().chain(&MASK_SUFFIXES);
        let found = suffixes.find_map(|suffix| by_key.get(&format!("{own}{suffix}")));
        found.map(|&path| path.clone()).with_context(|| {
            format!(
                "the image {} has no mask; add {}.png, or move the image away",
                image.display(),
                masks.0.join(&own).display()
            )
        })
    };
    images.1.iter().map(mask).collect()
}

/// The classes of a mask's pixels, row by row.
struct Mask {
    size: [u32; 2],
    classes: Vec<u16>,
}

fn decode(bytes: &[u8]) -> Result<Mask> {
    ensure!(
        bytes.starts_with(b"\x89PNG"),
        "a mask must be a PNG file, as JPEG blurs its classes"
    );
    let mut reader = png::Decoder::new(Cursor::new(bytes)).read_info()?;
    let size = checked_size([reader.info().height, reader.info().width].map(u64::from))?;
    let mut data = vec![0; reader.output_buffer_size().context("it is too large")?];
    let frame = reader.next_frame(&mut data)?;
    let bits = frame.bit_depth as usize;
    let level = |line: &[u8], at: usize| match bits {
        16 => u16::from_be_bytes([line[2 * at], line[2 * at + 1]]),
        _ => u16::from(line[at * bits / 8] >> (8 - bits - at * bits % 8)) & ((1 << bits) - 1),
    };
    let has_colours = matches!(frame.color_type, ColorType::Rgb | ColorType::Rgba);
    let mut classes = Vec::new();
    for line in data.chunks(frame.line_size).take(frame.height as usize) {
        for at in (0..frame.width as usize).map(|x| x * frame.color_type.samples()) {
            let class = level(line, at);
            ensure!(
                !has_colours || [level(line, at + 1), level(line, at + 2)] == [class; 2],
                "a mask's colours do not tell its classes; save it with a palette, or with the \
                 classes as grey levels"
            );
            classes.push(class);
        }
    }
    Ok(Mask { size, classes })
}

/// Makes the batches of `labels` or `target` from masks, cut and flipped as their images are.
#[derive(Debug)]
pub struct MaskPipeline {
    paths: Arc<[PathBuf]>,
    images: ImagePipeline,
    /// The height and the width of the model's output, which may be less than its input's.
    size: [usize; 2],
    sample_shape: Vec<usize>,
    /// Whether it feeds the targets of one score, which are 0 or 1.
    is_binary: bool,
}

impl MaskPipeline {
    /// Settles the shape of a sample, from that of the input which takes the masks.
    pub fn new(
        paths: Arc<[PathBuf]>,
        images: ImagePipeline,
        input: &ValueInfo,
        options: &DataOptions,
    ) -> Result<Self> {
        let is_binary = input.name == TARGET;
        let declared: Vec<Option<usize>> = match &input.shape {
            Some(shape) => shape.iter().skip(1).map(Extent::size).collect(),
            None => vec![None; 2],
        };
        let (sides, channel_axis) = match declared[..] {
            [height, width] => ([height, width], None),
            [Some(1), height, width] if is_binary => ([height, width], Some(0)),
            [height, width, Some(1)] if is_binary => ([height, width], Some(2)),
            _ => bail!(
                "it holds a mask for each image, but the loss needs '{}' of shape {}",
                input.name,
                input.show_shape()
            ),
        };
        ensure!(
            !is_binary || options.ignored_labels.is_empty(),
            "`ignore_label` is for the cross-entropy loss"
        );
        let size = [0, 1].map(|axis| sides[axis].unwrap_or(images.size[axis] as usize));
        checked_size(size.map(|side| side as u64))?;
        let mut sample_shape = size.to_vec();
        if let Some(axis) = channel_axis {
            sample_shape.insert(axis, 1);
        }
        Ok(Self {
            paths,
            images,
            size,
            sample_shape,
            is_binary,
        })
    }

    fn sample(&self, row: usize, augmentation: Option<Augmentation>) -> Result<Vec<i64>> {
        let path = &self.paths[row];
        let mask = with_file(path, decode)?;
        let [height, width] = self.images.source.size(row)?;
        ensure!(
            mask.size == [height, width],
            "the mask {} has {} by {} pixels, but its image has {height} by {width}",
            path.display(),
            mask.size[0],
            mask.size[1]
        );
        let is_blurred = |level: &&u16| self.is_binary && ![0, 1, 255].contains(*level);
        if let Some(level) = mask.classes.iter().find(is_blurred) {
            bail!(
                "the mask {} has the level {level}, but one for a single score has only 0, and 1 \
                 or 255",
                path.display()
            );
        }
        let window = self.images.window(row, mask.size, augmentation)?;
        // The pixel whose area holds another's centre, as in Pillow's nearest filter.
        let nearest = |at: usize, from: usize, to: u32| (2 * at + 1) * to as usize / (2 * from);
        let class_at = |y: usize, x: usize| {
            let [y, x] = window.source_of(
                nearest(y, self.size[0], self.images.size[0]),
                nearest(x, self.size[1], self.images.size[1]),
            )?;
            let y = nearest(y, window.resized[0] as usize, height);
            let x = nearest(x, window.resized[1] as usize, width);
            Some(i64::from(mask.classes[y * width as usize + x]))
        };
        let [rows, columns] = self.size;
        let answer = |at: usize| match class_at(at / columns, at % columns) {
            class if self.is_binary => class.unwrap_or(0).min(1),
            class => class.unwrap_or(IGNORED_LABEL),
        };
        Ok((0..rows * columns).map(answer).collect())
    }
}

impl BatchMaker for MaskPipeline {
    fn count(&self) -> usize {
        self.paths.len()
    }

    fn batch(
        &self,
        rows: &[usize],
        _: &[usize],
        augmentation: Option<Augmentation>,
    ) -> Result<Tensor> {
        let sample = |&row: &usize| self.sample(row, augmentation);
        let samples: Vec<Result<Vec<i64>>> = rows.par_iter().map(sample).collect();
        let samples: Vec<Vec<i64>> = samples.into_iter().collect::<Result<_>>()?;
        let shape = [&[rows.len()], &self.sample_shape[..]].concat();
        Ok(Tensor::from_i64(&shape, samples.concat()))
    }

    fn is_loaded(&self) -> bool {
        false
    }

    fn add_to_checksum(&self, sum: &mut crc32fast::Hasher) -> Result<()> {
        ImageSource::Files(self.paths.clone()).add_to_checksum(sum)
    }

    fn add_to_digest(&self, rows: &[usize], sum: &mut crc32fast::Hasher) -> Result<()> {
        ImageSource::Files(self.paths.clone()).add_to_digest(rows, sum)
    }
}
