//! One file for each data format, and the choice between them.

mod idx;
mod npy;
pub mod npz;
mod payload;

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use qat_graph::Tensor;

const ADVICE: &str =
    "give an .npz file, as numpy.savez writes, or an IDX image file such as train-images-idx3-ubyte.gz";

/// An array, or why it could not be read. The reason is reported only if the array is asked for.
pub type Array = Result<Tensor, String>;

#[derive(Debug)]
pub enum Contents {
    Named(Vec<(String, Array)>),
    /// Unsigned bytes with samples on the first axis, and no name. `labels_file` is set for damaged labels too.
    Images {
        pixels: Tensor,
        labels: Array,
        labels_file: Option<PathBuf>,
    },
}

pub fn read(path: &Path) -> Result<Contents> {
    ensure!(!path.is_dir(), "it is a folder; {ADVICE}");
    let mut file = BufReader::new(File::open(path).context("cannot open the data file")?);
    match file.fill_buf()? {
        [] => bail!("the file is empty; {ADVICE}"),
        [b'P', b'K', ..] => Ok(Contents::Named(npz::read(file)?)),
        start if idx::recognizes(start) => idx::read_images(path, file),
        start if start.starts_with(npy::MAGIC) => {
            bail!("it is a single .npy array, which has no name; save it with numpy.savez(file, input_name=array)")
        }
        start => {
            bail!("its format is unknown (it starts with \"{}\"); {ADVICE}", start[..start.len().min(8)].escape_ascii())
        }
    }
}
