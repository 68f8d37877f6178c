//! Finds the samples in arrays, from their shapes and those of the inputs.
//!
//! One array can often be read in several ways: `[3]` may be three samples or one setting. The
//! readings that count are those on whose number of samples all arrays agree.

use anyhow::{Result, ensure};
use qat_graph::{BatchAxis, Extent, ValueInfo};

use crate::array::{Array, NamedArray};
use crate::layout::{Layout, batch_axis, is_one_image};
use crate::matching::{LABELS, TARGET, is_answer, is_for_loss, stand_ins};
use crate::part::move_axis;

/// One way to read an array as the samples of an input.
#[derive(Clone, Debug)]
struct Form {
    count: usize,
    /// The array's axis that counts the samples.
    sample_axis: usize,
    row: Vec<usize>,
    layout: Layout,
}

/// An input, with the array that is for it.
struct Slot<'a> {
    input: &'a ValueInfo,
    declared: &'a [Extent],
    /// The position of the array.
    position: usize,
    shape: &'a [usize],
}

/// Arrays whose first axis counts the samples, and the way from them to the inputs.
pub struct Arrangement {
    /// The arrays, in their order.
    pub arrays: Vec<NamedArray>,
    /// The layout of each input.
    pub layouts: Vec<Layout>,
    /// For each input, whether its array has one row that serves all samples.
    pub is_shared: Vec<bool>,
    /// The number of samples, if an array shows it.
    pub count: usize,
    /// The readings that the user should know of.
    pub notices: Vec<String>,
}

impl Arrangement {
    /// Takes each array as it is, with its samples first.
    pub fn plain(arrays: &[NamedArray], inputs: &[ValueInfo]) -> Self {
        Self {
            arrays: arrays.to_vec(),
            layouts: vec![Layout::FIRST; inputs.len()],
            is_shared: vec![false; inputs.len()],
            count: 1,
            notices: Vec::new(),
        }
    }

    /// Finds the samples. If the arrays `are_stacked` from a file for each sample, their first axis
    /// is known to count those. An array that fits in no way is left for its own error.
    pub fn find(arrays: &[NamedArray], inputs: &[ValueInfo], are_stacked: bool) -> Result<Self> {
        let mut found = Self::plain(arrays, inputs);
        let reader = FormReader {
            batch: batch_axis(inputs),
            are_stacked,
            is_unbatched: false,
        };
        let slots = reader.slots(arrays, inputs);
        let (answers, own): (Vec<_>, Vec<_>) = slots
            .iter()
            .enumerate()
            .filter_map(|(at, slot)| Some((at, slot.as_ref()?)))
            .partition(|(_, slot)| is_for_loss(&slot.input.name));
        let reader = FormReader {
            is_unbatched: own.iter().any(|(_, slot)| reader.fills_input(slot)),
            ..reader
        };
        let count = reader.count(own.iter().map(|(_, slot)| *slot), labelled_count(arrays));
        found.count = count;

        for &(at, slot) in &own {
            let forms = reader.forms(slot);
            let counted = forms.iter().find(|form| form.count == count).cloned();
            let shared = counted.is_none().then(|| reader.shared(slot)).flatten();
            found.is_shared[at] = shared.is_some() && count != 1;
            let name = &arrays[slot.position].name;
            let Some(form) = counted.or(shared).or(forms.first().cloned()) else {
                ensure!(reader.axis(slot) == Some(0), reader.misfit(name, slot));
                continue;
            };
            let notice = reader.notice(slot, &form, &forms, found.is_shared[at]);
            found
                .notices
                .extend(notice.map(|text| format!("'{name}' {text}")));
            found.apply(at, slot, &form)?;
        }
        let declared = Layout::declared(inputs, reader.is_unbatched);
        for (at, input) in inputs.iter().enumerate() {
            if is_for_loss(&input.name) {
                found.layouts[at] = declared[at];
            }
        }
        for &(at, slot) in &answers {
            if let Some(form) = reader.answer_form(slot, count) {
                found.apply(at, slot, &form)?;
            }
        }
        Ok(found)
    }

    fn apply(&mut self, at: usize, slot: &Slot, form: &Form) -> Result<()> {
        self.layouts[at] = form.layout;
        let shape = [&[form.count], &form.row[..]].concat();
        let named = &mut self.arrays[slot.position];
        let array = match form.sample_axis {
            0 if shape == slot.shape => return Ok(()),
            0 => named.array()?.reshaped(&shape),
            axis => Array::Loaded(move_axis(&named.array()?.load()?, axis, 0)),
        };
        *named = NamedArray::new(&named.name, Ok(array));
        Ok(())
    }
}

/// Whether the model takes these arrays as they are, in one run.
pub fn fit_one_run(arrays: &[NamedArray], inputs: &[ValueInfo]) -> bool {
    let reader = FormReader {
        batch: batch_axis(inputs),
        are_stacked: false,
        is_unbatched: false,
    };
    let slots = reader.slots(arrays, inputs);
    let slots: Vec<&Slot> = slots.iter().flatten().collect();
    // The model would take one row beside many, but need not repeat it.
    let mut counts = slots.iter().filter_map(|slot| {
        let axis = reader.batch.as_ref()?.named_in(slot.input)?;
        slot.shape.get(axis)
    });
    let first = counts.next();
    counts.all(|count| Some(count) == first)
        && slots.iter().all(|slot| slot.input.accepts(slot.shape))
}

/// Returns the length of the labels or targets, which settles a doubt about the number of samples.
fn labelled_count(arrays: &[NamedArray]) -> Option<usize> {
    let answers = arrays
        .iter()
        .find(|array| [LABELS, TARGET].contains(&array.name.as_str()))?;
    match *answers.array().ok()?.shape() {
        [count] => Some(count),
        _ => None,
    }
}

fn without(shape: &[usize], axis: usize) -> Vec<usize> {
    [&shape[..axis], &shape[axis + 1..]].concat()
}

impl Slot<'_> {
    /// Returns the form with these rows, if the input takes them stacked along an axis.
    fn along(&self, axis: usize, count: usize, row: &[usize]) -> Option<Form> {
        let mut shape = row.to_vec();
        shape.insert(axis.min(row.len()), self.declared[axis].size().unwrap_or(1));
        self.input.accepts(&shape).then(|| Form {
            count,
            sample_axis: 0,
            row: row.to_vec(),
            layout: Layout::Along(axis),
        })
    }

    /// Returns the form with these rows, if the input takes one as it is or below an axis of 1.
    fn whole(&self, layout: Layout, count: usize, row: &[usize]) -> Option<Form> {
        let has_axis_of_one = self.declared.first() == Some(&Extent::Fixed(1));
        let raised = has_axis_of_one.then(|| [&[1], row].concat());
        let mut rows = [row.to_vec()].into_iter().chain(raised);
        Some(Form {
            count,
            sample_axis: 0,
            row: rows.find(|row| self.input.accepts(row))?,
            layout,
        })
    }

    fn has_fixed_rows(&self, axis: usize) -> bool {
        let mut others = (0..self.declared.len()).filter(|&other| other != axis);
        others.all(|other| self.declared[other].size().is_some())
    }
}

/// Lists the forms in which an array fits an input.
struct FormReader {
    batch: Option<BatchAxis>,
    are_stacked: bool,
    /// Whether one sample fills the inputs, so that what seemed a batch axis is none.
    is_unbatched: bool,
}

impl FormReader {
    /// Finds the array for each input that declares a shape: that of its name, or else the only
    /// stand-in that could be meant.
    fn slots<'a>(
        &self,
        arrays: &'a [NamedArray],
        inputs: &'a [ValueInfo],
    ) -> Vec<Option<Slot<'a>>> {
        let position = |input: &ValueInfo| arrays.iter().position(|array| array.name == input.name);
        let slot = |input: &'a ValueInfo, position: usize| {
            Some(Slot {
                input,
                declared: input.shape.as_deref()?,
                position,
                shape: arrays[position].array().ok()?.shape(),
            })
        };
        let unnamed = inputs
            .iter()
            .filter(|input| !is_for_loss(&input.name) && position(input).is_none())
            .count();
        let stand_in = |input: &'a ValueInfo| {
            let spare = stand_ins(arrays, is_answer(input))
                .into_iter()
                .filter(|&at| inputs.iter().all(|other| other.name != arrays[at].name))
                .filter_map(|at| slot(input, at));
            let fitting: Vec<Slot> = if is_for_loss(&input.name) {
                spare
                    .filter(|slot| !arrays[slot.position].name.starts_with("arr_"))
                    .collect()
            } else {
                spare
                    .filter(|slot| unnamed == 1 && !self.forms(slot).is_empty())
                    .collect()
            };
            <[Slot; 1]>::try_from(fitting).ok().map(|[only]| only)
        };
        let find = |input: &'a ValueInfo| match position(input) {
            Some(position) => slot(input, position),
            None => stand_in(input),
        };
        inputs.iter().map(find).collect()
    }

    fn axis(&self, slot: &Slot) -> Option<usize> {
        let axis = self.batch.as_ref()?.position_in(slot.input)?;
        let is_false = self.is_unbatched && slot.declared[axis].size().is_some();
        (!is_false).then_some(axis)
    }

    /// Whether each sample of the array is a whole value of an input that seemed to take a batch.
    fn fills_input(&self, slot: &Slot) -> bool {
        let is_one_given_image = is_one_image(slot.input)
            && slot.declared[0].size().is_some_and(|size| size > 1)
            && slot.input.accepts(slot.shape)
            && !self.are_stacked;
        let forms = self.forms(slot);
        is_one_given_image
            || forms
                .first()
                .is_some_and(|form| form.layout == Layout::Alone)
    }

    /// Lists the forms with a row for each sample, the likeliest first.
    fn forms(&self, slot: &Slot) -> Vec<Form> {
        self.forms_along(slot, self.axis(slot))
    }

    fn forms_along(&self, slot: &Slot, axis: Option<usize>) -> Vec<Form> {
        let Some((&count, rest)) = slot.shape.split_first() else {
            return Vec::new();
        };
        let mut forms = Vec::new();
        if let Some(axis) = axis.filter(|&axis| axis > 0 && axis <= rest.len() && !self.are_stacked)
        {
            let as_declared = slot.along(axis, slot.shape[axis], &without(slot.shape, axis));
            forms.extend(as_declared.map(|form| Form {
                sample_axis: axis,
                ..form
            }));
        }
        // A sample may have been saved below an axis of 1.
        for value in [rest].into_iter().chain(rest.strip_prefix(&[1])) {
            let Some(axis) = axis else {
                let is_data = self.is_unbatched && slot.declared.len() > 1;
                let layout = if is_data {
                    Layout::Alone
                } else {
                    Layout::Setting
                };
                forms.extend(slot.whole(layout, count, value));
                continue;
            };
            forms.extend(slot.along(axis, count, value));
            if value.get(axis) == Some(&1) {
                forms.extend(slot.along(axis, count, &without(value, axis)));
            }
            // One axis too many would else let `[n, time]` take `[n, time, 1]`.
            let may_fill = self.are_stacked
                || !self.batch.as_ref().is_some_and(BatchAxis::is_certain)
                || self.counts_something_else(slot, axis)
                || axis > 0
                || slot.declared.len() > 1 && slot.has_fixed_rows(axis);
            if may_fill && value.get(axis) != Some(&1) {
                forms.extend(slot.whole(Layout::Alone, count, value));
            }
        }
        forms
    }

    fn counts_something_else(&self, slot: &Slot, axis: usize) -> bool {
        let extent = &slot.declared[axis];
        self.batch
            .as_ref()
            .is_some_and(|batch| batch.differs_from(extent))
    }

    /// Returns the form in which the array is one value for all samples, if it can be.
    fn shared(&self, slot: &Slot) -> Option<Form> {
        if self.are_stacked {
            return None;
        }
        let ones = |rank: usize| {
            let is_one_number = slot.shape.iter().all(|&size| size == 1);
            is_one_number.then(|| vec![1; rank])
        };
        let setting = || slot.whole(Layout::Setting, 1, slot.shape);
        let single = || self.forms(slot).into_iter().find(|form| form.count == 1);
        let Some(axis) = self.axis(slot) else {
            let number = || slot.whole(Layout::Setting, 1, &ones(slot.declared.len())?);
            return setting().or_else(single).or_else(number);
        };
        let is_no_batch =
            slot.declared[axis].size().is_some() || self.counts_something_else(slot, axis);
        single()
            .or_else(|| {
                slot.along(axis, 1, slot.shape)
                    .filter(|_| slot.has_fixed_rows(axis))
            })
            .or_else(|| setting().filter(|_| is_no_batch))
            .or_else(|| slot.along(axis, 1, &ones(slot.declared.len() - 1)?))
    }

    /// Returns the number of samples: the first that suits every array, or else the first.
    fn count<'a>(
        &self,
        slots: impl Iterator<Item = &'a Slot<'a>>,
        labelled: Option<usize>,
    ) -> usize {
        let mut choices: Vec<(bool, Vec<usize>)> = slots
            .map(|slot| {
                let counts = self.forms(slot).into_iter().map(|form| form.count);
                (self.shared(slot).is_some(), counts.collect())
            })
            .collect();
        choices.sort_by_key(|(can_be_shared, _)| *can_be_shared);
        let suits_all = |count: &usize| {
            (choices.iter()).all(|(can_be_shared, counts)| *can_be_shared || counts.contains(count))
        };
        let counts = || choices.iter().flat_map(|(_, counts)| counts).copied();
        let suitable = || counts().filter(suits_all);
        suitable()
            .find(|&count| Some(count) == labelled)
            .or(suitable().next())
            .or(counts().next())
            .unwrap_or(1)
    }

    /// Returns the form of labels or targets. Those that have none may still be one-hot.
    fn answer_form(&self, slot: &Slot, count: usize) -> Option<Form> {
        let lone = self.is_unbatched.then(|| self.forms_along(slot, None));
        let mut forms = lone.into_iter().flatten().chain(self.forms(slot));
        forms
            .find(|form| form.count == count && (self.is_unbatched || form.layout != Layout::Alone))
    }

    /// Returns the rest of a sentence about an array, if the user might expect another reading.
    fn notice(&self, slot: &Slot, form: &Form, forms: &[Form], is_shared: bool) -> Option<String> {
        let is_in_doubt = || {
            let differs = |other: &Form| other.sample_axis == 0 && other.row != form.row;
            form.sample_axis > 0 && form.count > 1 && forms.iter().any(differs)
        };
        if is_shared && self.axis(slot).is_some() {
            Some("has one value, which every sample gets".into())
        } else if form.layout == Layout::Alone {
            Some(format!(
                "has a whole input of shape {} for each sample, so the samples run one at a time",
                slot.input.show_shape()
            ))
        } else if is_in_doubt() {
            Some(format!(
                "is read as the model takes it, {}, with {} samples on axis {}; if its first axis \
                 counts them, transpose it",
                slot.input.show_shape(),
                form.count,
                form.sample_axis
            ))
        } else {
            None
        }
    }

    /// Returns what to say of an array that fits in no form.
    fn misfit(&self, name: &str, slot: &Slot) -> String {
        let (noun, shape) = if self.are_stacked {
            ("each sample of", &slot.shape[1..])
        } else {
            ("the array", slot.shape)
        };
        format!(
            "{noun} '{name}' has shape {shape:?}, but the model needs {}; give one value of that \
             shape, or one for each sample along a new first axis",
            slot.input.show_shape()
        )
    }
}
