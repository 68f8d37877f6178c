//! Which array feeds which input, and the forms that labels come in.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, bail, ensure};
use qat_base::ErrorKind;
use qat_graph::{Extent, Tensor, ValueInfo};

use crate::array::{Array, NamedArray};
use crate::classes::listed;
use crate::column::Column;

/// The name of the input that holds class numbers.
pub const LABELS: &str = "labels";
/// The name of the input that holds other targets.
pub const TARGET: &str = "target";
/// The name of the array or the column that weighs each sample in the loss.
pub const SAMPLE_WEIGHT: &str = "sample_weight";

/// Arrays of these names, in any letter case, are plainly meant as the answers.
const ANSWER_SPELLINGS: [&str; 4] = ["label", "labels", "target", "targets"];

/// The most inputs that may lack an array of their name. Trying every assignment must stay cheap.
const MAX_UNNAMED: usize = 4;

/// Whether the loss reads this input, and not the model.
pub fn is_answer(input: &ValueInfo) -> bool {
    [LABELS, TARGET].contains(&input.name.as_str())
}

/// Returns the positions of the arrays that may stand for an input or an answer, though they have
/// another name.
pub fn stand_ins(arrays: &[NamedArray], is_answer: bool) -> Vec<usize> {
    let positions = |is_wanted: &dyn Fn(&str) -> bool| -> Vec<usize> {
        (0..arrays.len())
            .filter(|&at| is_wanted(&arrays[at].name))
            .collect()
    };
    let generic = positions(&|name| {
        name.eq_ignore_ascii_case(if is_answer { "y" } else { "x" })
            || name
                .strip_prefix("arr_")
                .is_some_and(|number| number.parse::<u8>().is_ok())
    });
    if !is_answer || !generic.is_empty() {
        return generic;
    }
    positions(&|name| {
        ![LABELS, TARGET].contains(&name)
            && ANSWER_SPELLINGS
                .iter()
                .any(|known| name.eq_ignore_ascii_case(known))
    })
}

/// An array's position, and the column that it makes for an input.
pub type Match = (usize, Column);

/// Finds an array for each input. An input without an array of its name takes `x`, `y` or `arr_N`,
/// if only one assignment fits.
pub fn assign(arrays: &[NamedArray], inputs: &[ValueInfo]) -> Result<Vec<Match>> {
    let positions: HashMap<&str, usize> = arrays
        .iter()
        .enumerate()
        .rev()
        .map(|(at, array)| (array.name.as_str(), at))
        .collect();
    let mut matches = Vec::new();
    let mut unnamed = Vec::new();
    for input in inputs {
        let binary_labels = || {
            let prefix = input.name.strip_suffix(TARGET)?;
            positions
                .get(format!("{prefix}{LABELS}").as_str())
                .filter(|&&at| are_binary_target(&arrays[at], input))
        };
        match positions.get(input.name.as_str()).or_else(binary_labels) {
            Some(&at) => matches.push(Some((at, column(&arrays[at], input)?))),
            None => {
                matches.push(None);
                unnamed.push(input);
            }
        }
    }
    let mut others = assign_stand_ins(arrays, inputs, &unnamed)?.into_iter();
    Ok(matches
        .into_iter()
        .filter_map(|own| own.or_else(|| others.next()))
        .collect())
}

/// Finds the only assignment of stand-ins to the `unnamed` ones among the inputs.
fn assign_stand_ins(
    arrays: &[NamedArray],
    inputs: &[ValueInfo],
    unnamed: &[&ValueInfo],
) -> Result<Vec<Match>> {
    ensure!(unnamed.len() <= MAX_UNNAMED, missing(arrays, unnamed[0]));
    let taken: HashSet<&str> = inputs.iter().map(|input| input.name.as_str()).collect();
    let choices_for = |input: &ValueInfo| {
        let make = |at: usize| anyhow::Ok((at, column(&arrays[at], input)?));
        let mut spare = stand_ins(arrays, is_answer(input));
        spare.retain(|&at| !taken.contains(arrays[at].name.as_str()));
        match spare[..] {
            [only] if !arrays[only].name.starts_with("arr_") || inputs.len() == 1 => make(only)
                .map(|choice| vec![choice])
                .with_context(|| missing(arrays, input)),
            _ => Ok(spare
                .iter()
                .filter_map(|&at| make(at).ok())
                .take(2 * MAX_UNNAMED)
                .collect()),
        }
    };
    let mut assignments: Vec<Vec<Match>> = vec![Vec::new()];
    for input in unnamed {
        let choices: Vec<Match> = choices_for(input)?;
        let extended = assignments.iter().flat_map(|so_far| {
            let free = choices
                .iter()
                .filter(|(at, _)| so_far.iter().all(|(taken, _)| taken != at));
            free.map(|choice| [so_far.as_slice(), std::slice::from_ref(choice)].concat())
        });
        assignments = extended.collect();
        ensure!(!assignments.is_empty(), missing(arrays, input));
    }
    if let [first, second, ..] = assignments.as_slice()
        && let Some(position) =
            (0..unnamed.len()).find(|&position| first[position].0 != second[position].0)
    {
        let [one, other] = [first, second].map(|assignment| &arrays[assignment[position].0].name);
        bail!(
            "both '{one}' and '{other}' would fit '{}'; name the arrays after the inputs",
            unnamed[position].name
        );
    }
    Ok(assignments.swap_remove(0))
}

/// Whether these labels can feed `target`, as labels of 0 and 1 can for a model with one output.
pub fn are_binary_target(labels: &NamedArray, input: &ValueInfo) -> bool {
    let are_binary = |tensor: Tensor| {
        tensor
            .to_f32()
            .iter()
            .all(|&label| label == 0.0 || label == 1.0)
    };
    let has_one_a_sample = |array: &&Array| matches!(array.shape(), [_] | [_, 1]);
    input.name.ends_with(TARGET)
        && column(labels, input).is_ok()
        && labels
            .array()
            .ok()
            .filter(has_one_a_sample)
            .is_some_and(|array| array.load().is_ok_and(are_binary))
}

/// Returns the values of a `sample_weight`, and refuses any but one of 0 or more for each of
/// `count` samples.
pub fn checked_weights(array: &Tensor, count: usize) -> Result<Vec<f32>> {
    let shape = array.shape();
    let weights = array.to_f32();
    ensure!(
        shape == [count] || shape == [count, 1],
        ErrorKind::InvalidData.error(format!(
            "'{SAMPLE_WEIGHT}' has shape {shape:?}, but {count} samples need [{count}]"
        ))
    );
    match weights
        .iter()
        .position(|weight| *weight < 0.0 || !weight.is_finite())
    {
        Some(at) => Err(ErrorKind::InvalidData.error(format!(
            "'{SAMPLE_WEIGHT}' is {} for sample {at}, but must be 0 or more",
            weights[at]
        ))),
        None => Ok(weights.into_owned()),
    }
}

/// Returns what to say of an input for which there is no array.
fn missing(arrays: &[NamedArray], input: &ValueInfo) -> String {
    let names: Vec<&str> = arrays.iter().map(|array| array.name.as_str()).collect();
    let otherwise = if is_for_loss(&input.name) {
        ""
    } else {
        ". For a switch or an initial state, there is also `fix_input`"
    };
    format!(
        "there is no array named '{}'; it holds {}. Add or rename one, of shape {}{otherwise}",
        input.name,
        listed(&names),
        input.show_shape()
    )
}

/// Tells whether the one array that the model's inputs leave over, if there is one, holds classes
/// or other targets. `assigned` gives the arrays that the inputs take.
pub fn spare_answer(
    arrays: &[NamedArray],
    assigned: impl FnOnce() -> Result<Vec<Match>>,
) -> Option<&'static str> {
    let mut spare = stand_ins(arrays, true);
    if spare.is_empty() {
        return None;
    }
    // Arrays that fit no input are no reason to call the data unlabelled. Selecting them gives the
    // real error.
    let Ok(taken) = assigned() else {
        return Some(LABELS);
    };
    let taken: HashSet<usize> = taken.into_iter().map(|(at, _)| at).collect();
    spare.retain(|at| !taken.contains(at));
    let [only] = spare[..] else { return None };
    Some(answer_kind(&arrays[only]))
}

/// Tells whether an array holds [`LABELS`] or a [`TARGET`]. One that cannot be read counts as
/// labels.
pub fn answer_kind(answers: &NamedArray) -> &'static str {
    let are_classes = match answers.array() {
        Ok(Array::Loaded(tensor)) if tensor.dtype().is_float() => match tensor.shape() {
            [_] | [_, 1] => tensor
                .to_f32()
                .iter()
                .all(|value| value.fract() == 0.0 && *value >= 0.0),
            shape => shape.len() == 2 && from_one_hot(tensor, 1).is_ok(),
        },
        Ok(array) => !array.dtype().is_float(),
        Err(_) => true,
    };
    if are_classes { LABELS } else { TARGET }
}

/// Fits an array to an input: it turns one-hot labels into class numbers, adds or drops a target's
/// axis of size 1, and checks the shape.
pub fn column(named: &NamedArray, input: &ValueInfo) -> Result<Column> {
    let array = named
        .array()
        .with_context(|| format!("cannot read the array '{}'", named.name))?;
    let wants_classes =
        input.name.ends_with(LABELS) && input.dtype.is_some_and(|dtype| dtype.is_integer());
    let fitted = match (input.shape.as_ref().map(Vec::len), array.shape()) {
        (Some(rank), shape) if wants_classes && rank > 0 && shape.len() == rank + 1 => {
            class_numbers(array).with_context(|| misfit(named, array, input))?
        }
        (Some(2), &[count]) if input.name.ends_with(TARGET) => array.reshaped(&[count, 1]),
        (Some(1), &[count, 1]) if input.name.ends_with(TARGET) => array.reshaped(&[count]),
        _ => array.clone(),
    };
    // The first axis counts samples, so any length will do.
    let mut shape = fitted.shape().to_vec();
    let batch = input.shape.iter().flatten().next().and_then(Extent::size);
    if let (Some(first), Some(batch)) = (shape.first_mut(), batch) {
        *first = batch;
    }
    ensure!(
        input.accepts(&shape),
        "{}; reshape or transpose it, with samples on the first axis",
        misfit(named, array, input)
    );
    Column::new(
        fitted,
        &ValueInfo {
            name: named.name.clone(),
            ..input.clone()
        },
        1.0,
    )
}

/// Returns what to say of an array of the wrong shape.
fn misfit(named: &NamedArray, array: &Array, input: &ValueInfo) -> String {
    format!(
        "the array '{}' has shape {:?}, but the model needs {}",
        named.name,
        array.shape(),
        input.show_shape()
    )
}

/// Returns the class numbers of labels with one axis too many: the second or the last, which is of
/// size 1 or one-hot.
fn class_numbers(array: &Array) -> Result<Array> {
    let shape = array.shape();
    let last = array.shape().len() - 1;
    if let Some(axis) = [last, 1].into_iter().find(|&axis| shape[axis] == 1) {
        return Ok(array.reshaped(&[&shape[..axis], &shape[axis + 1..]].concat()));
    }
    let tensor = array.load()?;
    let along_last = from_one_hot(&tensor, last);
    if last > 1
        && let Ok(along_second) = from_one_hot(&tensor, 1)
    {
        ensure!(
            along_last.is_err(),
            "it is one-hot along both axis 1 and axis {last}; give class numbers"
        );
        return Ok(Array::Loaded(along_second));
    }
    along_last.map(Array::Loaded)
}

/// Returns the position of the single 1 along an axis, at each place.
fn from_one_hot(tensor: &Tensor, axis: usize) -> Result<Tensor> {
    let shape = tensor.shape();
    let values = tensor.to_f32();
    let rest = [&shape[..axis], &shape[axis + 1..]].concat();
    let inner = shape[axis + 1..].iter().product::<usize>();
    let class_of = |term: usize| {
        let value =
            |class: usize| values[(term / inner * shape[axis] + class) * inner + term % inner];
        let mut set = (0..shape[axis]).filter(|&class| value(class) != 0.0);
        let only = set
            .next()
            .filter(|&class| value(class) == 1.0 && set.next().is_none());
        only.map(|class| class as i64).with_context(|| {
            let sample = term / rest[1..].iter().product::<usize>();
            format!(
                "sample {sample} is not one-hot, with a single 1 among 0s; give class numbers, or \
                 for several classes a sample `loss=bce-with-logits`"
            )
        })
    };
    Ok(Tensor::from_i64(
        &rest,
        (0..rest.iter().product())
            .map(class_of)
            .collect::<Result<_>>()?,
    ))
}

/// Whether a name is that of labels or targets, also for one of several outputs.
pub fn is_for_loss(name: &str) -> bool {
    name.ends_with(LABELS) || name.ends_with(TARGET)
}
