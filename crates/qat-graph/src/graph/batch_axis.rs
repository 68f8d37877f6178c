//! Which axis of a model's inputs and outputs counts the samples, as far as their declared shapes
//! tell.

use super::{Extent, ValueInfo};

/// How a model declares the axis that counts its samples.
#[derive(Clone, Debug, PartialEq)]
pub struct BatchAxis(Extent);

impl BatchAxis {
    /// Finds it among a model's inputs: an axis with a batch's name, else a first axis that varies,
    /// else a fixed first axis. Returns `None` if all inputs are scalars.
    pub fn of<'a>(inputs: impl IntoIterator<Item = &'a ValueInfo>) -> Option<Self> {
        let any_shape = [Extent::Unknown];
        let shapes: Vec<&[Extent]> = inputs
            .into_iter()
            .map(|info| info.shape.as_deref().unwrap_or(&any_shape))
            .filter(|shape| !shape.is_empty())
            .collect();
        let named = shapes
            .iter()
            .find_map(|shape| Some(&shape[named_axis(shape)?]));
        let varying = || {
            let mut firsts = shapes.iter().map(|shape| &shape[0]);
            firsts.find(|extent| extent.size().is_none())
        };
        let fixed = || {
            // Settings and timesteps are vectors, and say nothing about the batch.
            let arrays = || shapes.iter().filter(|shape| shape.len() > 1);
            let firsts = || arrays().map(|shape| &shape[0]);
            firsts()
                .filter(|first| arrays().all(|shape| shape.contains(first)))
                .min_by_key(|first| first.size())
                .or(firsts().next())
                .or(shapes.first().map(|shape| &shape[0]))
        };
        named.or_else(varying).or_else(fixed).cloned().map(Self)
    }

    /// Returns the number of samples that the model is tied to, if it is.
    pub fn size(&self) -> Option<usize> {
        self.0.size()
    }

    /// Whether its name leaves no doubt that it counts samples.
    pub fn is_certain(&self) -> bool {
        names_batch(&self.0)
    }

    /// Whether an axis of an input has a name that shows it to count something else.
    pub fn differs_from(&self, extent: &Extent) -> bool {
        self.is_certain() && telling_name(extent).is_some() && !names_batch(extent)
    }

    /// Returns the axis of a value that has its name.
    pub fn named_in(&self, info: &ValueInfo) -> Option<usize> {
        let shape = info.shape.as_deref()?;
        let same = shape.iter().position(|extent| *extent == self.0);
        named_axis(shape).or(same.filter(|&axis| {
            let has_fixed_first = axis > 0 && shape[0].size().is_some();
            self.is_certain() || telling_name(&self.0).is_some() && has_fixed_first
        }))
    }

    /// Returns the axis of an input that counts the samples. A setting has none.
    pub fn position_in(&self, info: &ValueInfo) -> Option<usize> {
        let Some(shape) = info.shape.as_deref() else {
            return Some(0);
        };
        if let Some(axis) = self.named_in(info) {
            return Some(axis);
        }
        if shape.first()?.size().is_none() {
            return Some(0);
        }
        if self.size().is_some() {
            return shape.iter().position(|extent| *extent == self.0);
        }
        let mut varying = (1..shape.len()).filter(|&axis| shape[axis].size().is_none());
        let axis = varying.next()?;
        // A state is `[layers, batch, width]`. A cache also has a length that varies.
        let is_state = axis + 1 < shape.len() && telling_name(&shape[axis]).is_none();
        let is_only = varying.next().is_none() || info.empty_cache_shape(1).is_some();
        (is_state && is_only).then_some(axis)
    }
}

/// Returns an axis's name in lower case, unless an exporter has made it up.
fn telling_name(extent: &Extent) -> Option<String> {
    let Extent::Named(name) = extent else {
        return None;
    };
    let name = name.to_lowercase();
    let is_made_up = name.starts_with("unk") || name.contains("dynamic") || name.contains("_dim_");
    (!is_made_up).then_some(name)
}

fn names_batch(extent: &Extent) -> bool {
    telling_name(extent)
        .is_some_and(|name| name.contains("batch") || ["n", "b", "bs"].contains(&name.as_str()))
}

fn names_time(extent: &Extent) -> bool {
    telling_name(extent).is_some_and(|name| {
        let words = ["seq", "time", "len", "step", "frame"];
        words.iter().any(|word| name.contains(word)) || ["t", "s", "l"].contains(&name.as_str())
    })
}

/// Returns the axis that has a batch's name. After another axis that varies, a mere `n` may count
/// anything, unless that one counts time.
fn named_axis(shape: &[Extent]) -> Option<usize> {
    let axis = shape.iter().position(names_batch)?;
    let is_spelled_out = telling_name(&shape[axis])?.contains("batch");
    let follows_layers = shape[0].size().is_some_and(|size| size > 1) && axis + 1 < shape.len();
    (axis == 0 || is_spelled_out || axis == 1 && (follows_layers || names_time(&shape[0])))
        .then_some(axis)
}

#[cfg(test)]
mod tests {
    use qat_expr::DType;

    use super::*;

    /// Takes shapes such as `n 8; 3`, and returns the fixed size and each input's batch axis.
    fn found(shapes: &str) -> (Option<usize>, Vec<Option<usize>>) {
        let extent = |word: &str| match word.parse() {
            Ok(size) => Extent::Fixed(size),
            Err(_) if word == "?" => Extent::Unknown,
            Err(_) => Extent::Named(word.into()),
        };
        let input =
            |shape: &str| ValueInfo::new("x", DType::Float32, shape.split_whitespace().map(extent));
        let inputs: Vec<ValueInfo> = shapes.split(';').map(input).collect();
        let batch = BatchAxis::of(&inputs).unwrap();
        let axes = inputs.iter().map(|info| batch.position_in(info));
        (batch.size(), axes.collect())
    }

    #[test]
    fn settings_have_no_batch_axis_and_a_state_has_it_second() {
        let [first, second] = [Some(0), Some(1)];
        assert_eq!(found("3; n t; n"), (None, vec![None, first, first]));
        assert_eq!(found("n 4; 1; "), (None, vec![first, None, None]));
        assert_eq!(found("? ?; 2 ? 128"), (None, vec![first, second]));
        assert_eq!(found("1 n 8; n 3"), (None, vec![second, first]));
        assert_eq!(found("time batch 8"), (None, vec![second]));
        assert_eq!(found("2 1 8; 1 9; 3"), (Some(1), vec![second, first, None]));
        assert_eq!(found("1 4 8; 4 9"), (Some(4), vec![second, first]));
    }

    #[test]
    fn other_axes_that_vary_are_not_taken_for_the_batch() {
        assert_eq!(found("1 n 3"), (Some(1), vec![Some(0)]));
        assert_eq!(found("? n 3"), (None, vec![Some(0)]));
        assert_eq!(found("n; 1 time 80"), (None, vec![Some(0), None]));
        assert_eq!(found("n; 1 3 ? ?"), (None, vec![Some(0), None]));
    }
}
