//! A table of numbers, which feed a model as they are.

use std::io::Read;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, bail};
use qat_graph::ValueInfo;

use super::{Table, sample_shape};
use crate::DataOptions;
use crate::array::{Array, Named};
use crate::contents::{Contents, Found, Reading};
use crate::matching::is_answer;
use crate::samples::Column;

#[derive(Debug)]
struct Features {
    table: Table,
    /// The arrays for the inputs that were asked for so far.
    made: Mutex<Vec<(Vec<ValueInfo>, Vec<Named>)>>,
}

pub fn read(path: &Path, file: impl Read, options: &DataOptions, column_order: &[String]) -> Result<Found> {
    let mut table = Table::read(path, file, options)?;
    table.find_classes(options)?;
    table.order_like(column_order);
    Ok(table.found(|table| Features { table, made: Mutex::default() }))
}

impl Contents for Features {
    fn columns(&self, inputs: &[ValueInfo], reading: &Reading) -> Result<Vec<Column>> {
        self.arrays_for(inputs)?.columns(inputs, reading)
    }

    fn answers(&self, inputs: &[ValueInfo], prefix: &str, reading: &Reading) -> Option<&'static str> {
        self.arrays_for(inputs).ok()?.answers(inputs, prefix, reading)
    }

    fn named(&self, name: &str) -> Option<Named> {
        self.table.named(name)
    }
}

impl Features {
    /// An array for each of the model's own inputs, and then any answers.
    fn arrays_for(&self, inputs: &[ValueInfo]) -> Result<Vec<Named>> {
        let own: Vec<ValueInfo> = inputs.iter().filter(|input| !is_answer(input)).cloned().collect();
        let mut made = self.made.lock().unwrap_or_else(PoisonError::into_inner);
        let known = made.iter().position(|(known, _)| *known == own);
        if known.is_none() {
            let arrays = make_arrays(&self.table, &own)?;
            made.push((own, arrays));
        }
        let arrays = made[known.unwrap_or(made.len() - 1)].1.clone();
        match arrays.last().map(Named::array) {
            Some(Err(reason)) if inputs.iter().any(is_answer) => Err(reason),
            _ => Ok(arrays),
        }
    }
}

fn make_arrays(table: &Table, inputs: &[ValueInfo]) -> Result<Vec<Named>> {
    let (mut answer, names) = (table.answer.clone(), inputs.iter().map(|input| input.name.clone()));
    let tensors = if let [input] = inputs {
        let wanted = sample_shape(input).map(|shape| shape.iter().product());
        if table.is_guessed && answer.is_ok() && wanted == Some(table.used.len()) {
            answer = Err(format!("all its columns feed the input '{}', so none is left for the labels", input.name));
        }
        let columns = if answer.is_ok() { table.beside_answer() } else { table.used.clone() };
        if let Some(wanted) = wanted.filter(|&wanted| wanted != columns.len()) {
            let advice = answer.err().filter(|_| wanted < columns.len());
            bail!(
                "the input '{}' takes {wanted} numbers a sample, but {} columns are there for it: {}; {}",
                input.name,
                columns.len(),
                table.names_of(&columns),
                advice.unwrap_or("--skip-column leaves one out, and --tokenizer reads text".into())
            );
        }
        vec![table.numbers(&columns, input)?]
    } else {
        let columns = table
            .find_all(&names.clone().collect::<Vec<_>>())
            .context("the model has several inputs, so each needs a column of its name, or else --tokenizer")?;
        columns.iter().zip(inputs).map(|(&column, input)| table.numbers(&[column], input)).collect::<Result<_>>()?
    };
    let arrays = names.zip(tensors).map(|(name, tensor)| Named::new(&name, Ok(Array::Loaded(tensor))));
    Ok(arrays.chain([table.answers(answer)]).collect())
}
