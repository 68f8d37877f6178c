//! Writes batches that come one after another to a folder, from which any sample can be read.

mod stack;

use std::fs::{self, File};
use std::io::BufWriter;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use qat_graph::{BatchAxis, Tensor, ValueInfo};

use crate::formats::npz::write_npz;
use crate::layout::batch_axis;
use crate::matching::{SAMPLE_WEIGHT, is_for_loss};
use crate::part::{move_axis, slice_along};
use stack::Stack;

/// The arrays that a job may read, beside those with the names of its inputs and of labels.
const OTHER_READ_NAMES: [&str; 4] = [SAMPLE_WEIGHT, "label", "targets", "y"];

/// Arrays whose first axis counts the same samples.
type Rows = Vec<(String, Tensor)>;

/// The samples that have come so far.
pub struct Spool {
    folder: PathBuf,
    inputs: Vec<ValueInfo>,
    batch_axis: Option<BatchAxis>,
    /// The names of the first batch's arrays, in order.
    names: Vec<String>,
    /// The samples, as long as all have the same types and shapes.
    stack: Option<Stack>,
    /// How many samples have a file of their own.
    written: usize,
    count: usize,
}

impl Spool {
    /// Starts on the data for a model with these inputs, in a folder that does not exist yet.
    pub fn new(folder: &Path, inputs: Vec<ValueInfo>) -> Result<Self> {
        fs::create_dir(folder).with_context(|| format!("cannot create {}", folder.display()))?;
        Ok(Self {
            folder: folder.into(),
            batch_axis: batch_axis(&inputs),
            inputs,
            names: Vec::new(),
            stack: None,
            written: 0,
            count: 0,
        })
    }

    /// Returns the model's inputs.
    pub fn inputs(&self) -> &[ValueInfo] {
        &self.inputs
    }

    /// Returns how many samples have come.
    pub fn count(&self) -> usize {
        self.count
    }

    /// Whether all samples have had the same shapes.
    pub fn is_uniform(&self) -> bool {
        self.written == 0
    }

    /// Adds the arrays of a batch, or those of one sample without its batch axis.
    pub fn push(&mut self, arrays: Rows) -> Result<()> {
        let (count, mut rows) = self.as_rows(arrays)?;
        if count == 0 {
            return Ok(());
        }
        rows.sort_by(|a, b| a.0.cmp(&b.0));
        let names = Vec::from_iter(rows.iter().map(|(name, _)| name.clone()));
        if self.count == 0 {
            self.names.clone_from(&names);
        }
        ensure!(
            names == self.names,
            "it has the arrays {names:?}, but the first has {:?}",
            self.names
        );
        // The files have no types that numpy lacks.
        for (_, array) in &mut rows {
            *array = array.cast(array.dtype().widened());
        }
        self.store(&rows)
            .with_context(|| format!("cannot write to {}", self.folder.display()))?;
        self.count += count;
        Ok(())
    }

    /// Returns the path from which the data is read.
    pub fn finish(self) -> Result<PathBuf> {
        ensure!(self.count > 0, "it has no samples");
        let Some(stack) = self.stack else {
            return Ok(self.folder);
        };
        let path = self.folder.join("samples.safetensors");
        stack
            .finish(&path)
            .with_context(|| format!("cannot write {}", path.display()))?;
        Ok(path)
    }

    /// Adds a batch to the stack. From the first that does not fit there, each sample gets a file.
    fn store(&mut self, rows: &Rows) -> Result<()> {
        if self.count == 0 {
            self.stack = Some(Stack::new(&self.folder, rows)?);
        }
        if let Some(stack) = self.stack.take_if(|stack| !stack.takes(rows)) {
            stack.take_apart(|sample| self.write_each_sample(sample))?;
        }
        match &mut self.stack {
            Some(stack) => stack.push(rows),
            None => self.write_each_sample(rows),
        }
    }

    fn write_each_sample(&mut self, rows: &Rows) -> Result<()> {
        for row in 0..rows[0].1.shape()[0] {
            let of_sample = |(name, array): &(String, Tensor)| {
                let sample = slice_along(array, 0, row..row + 1);
                (name.clone(), sample.reshaped(&array.shape()[1..]))
            };
            let file = File::create(self.folder.join(format!("{:09}.npz", self.written)))?;
            write_npz(
                BufWriter::new(file),
                &Vec::from_iter(rows.iter().map(of_sample)),
            )?;
            self.written += 1;
        }
        Ok(())
    }

    /// Returns the number of samples, and the arrays with a first axis that counts those. A setting
    /// is repeated for each.
    fn as_rows(&self, arrays: Rows) -> Result<(usize, Rows)> {
        let Some(count) = self.sample_count(&arrays)? else {
            let with_axis = |(name, array): (String, Tensor)| (name, repeated(&array, 1));
            return Ok((1, arrays.into_iter().map(with_axis).collect()));
        };
        let mut rows = Vec::new();
        for (name, array) in arrays {
            let input = self.input(&name);
            let declared = input.map_or(Some(0), |input| self.axis_of(input));
            let is_setting =
                declared.is_none() && input.is_some_and(|own| own.accepts(array.shape()));
            let axis = declared.unwrap_or(0);
            if !is_setting && array.shape().get(axis) == Some(&count) {
                rows.push((name, move_axis(&array, axis, 0)));
            } else if is_setting || count == 1 {
                rows.push((name, repeated(&array, count)));
            } else if input.is_some()
                || is_for_loss(&name)
                || OTHER_READ_NAMES.contains(&name.as_str())
            {
                bail!(
                    "it has {count} samples, but '{name}' has the shape {:?}",
                    array.shape()
                );
            }
        }
        Ok((count, rows))
    }

    /// Returns how many samples the arrays hold, or `None` if they are one without a batch axis.
    fn sample_count(&self, arrays: &Rows) -> Result<Option<usize>> {
        let batched = arrays.iter().find_map(|(name, array)| {
            let input = self.input(name)?;
            Some((input, self.axis_of(input)?, array))
        });
        // Arrays such as `x` stand in for the first input.
        let stand_in = || {
            let largest = arrays.iter().max_by_key(|(_, array)| array.len())?;
            Some((self.inputs.first()?, 0, &largest.1))
        };
        let (input, axis, array) = batched.or_else(stand_in).context("it has no arrays")?;
        let shape = array.shape();
        let Some(rank) = input.shape.as_ref().map(Vec::len) else {
            return Ok(shape.first().copied());
        };
        // A model without a batch axis takes a single sample as it is.
        let is_whole_input = || crate::layout::is_one_image(input) && input.accepts(shape);
        let is_tied = self.batch_axis.as_ref().and_then(BatchAxis::size).is_some();
        Ok(if shape.len() > rank {
            shape.first().copied()
        } else if shape.len() < rank || (is_tied && is_whole_input()) {
            None
        } else {
            shape.get(axis).copied()
        })
    }

    fn input(&self, name: &str) -> Option<&ValueInfo> {
        self.inputs.iter().find(|input| input.name == name)
    }

    fn axis_of(&self, input: &ValueInfo) -> Option<usize> {
        self.batch_axis.as_ref()?.position_in(input)
    }
}

/// Returns so many copies of an array, along a new first axis.
fn repeated(array: &Tensor, count: usize) -> Tensor {
    let shape = [&[count], array.shape()].concat();
    if count == 1 {
        return array.reshaped(&shape);
    }
    array.take(&shape, (0..array.len()).cycle().take(count * array.len()))
}
