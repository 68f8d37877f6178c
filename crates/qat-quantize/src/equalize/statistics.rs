//! The range, variance and importance of each channel of a value.

use anyhow::Result;
use qat_calibration::formula::Formula;
use qat_graph::{Builder, DType, Tensor};
use qat_runtime::{Buffer, Device};

use crate::observe::Statistic;

/// What has been seen of one value's channels.
pub struct ChannelStatistics {
    name: String,
    axis: usize,
    /// Whether elements without a gradient count for nothing, as they can only be padding.
    trusts_gradients: bool,
    /// The sums of each channel, over the odd and over the even batches. One half can so judge what
    /// the other has fitted.
    halves: [Vec<Channel>; 2],
    /// How many elements each channel has had, padding included.
    pub places: usize,
    /// Computes a batch's [`Channel`]s on a GPU.
    formula: Formula,
}

/// Sums over the elements of one channel.
#[derive(Clone, Copy)]
pub struct Channel {
    pub low: f32,
    pub high: f32,
    count: f64,
    sum: f64,
    squares: f64,
    /// The sum of the squared gradients of the elements that rounding moves, which are all but 0.
    pub importance: f64,
}

impl Channel {
    const EMPTY: Self = Self {
        low: f32::INFINITY,
        high: f32::NEG_INFINITY,
        count: 0.0,
        sum: 0.0,
        squares: 0.0,
        importance: 0.0,
    };

    fn add(&mut self, value: f32, gradient: f32, is_counted: bool) {
        let counted = if is_counted { f64::from(value) } else { 0.0 };
        self.low = if is_counted && value < self.low {
            value
        } else {
            self.low
        };
        self.high = if is_counted && value > self.high {
            value
        } else {
            self.high
        };
        self.count += f64::from(is_counted);
        self.sum += counted;
        self.squares += counted * counted;
        self.importance += if value == 0.0 {
            0.0
        } else {
            f64::from(gradient).powi(2)
        };
    }

    /// Returns the sums over the elements of both.
    fn merged(&self, other: &Self) -> Self {
        Self {
            low: self.low.min(other.low),
            high: self.high.max(other.high),
            count: self.count + other.count,
            sum: self.sum + other.sum,
            squares: self.squares + other.squares,
            importance: self.importance + other.importance,
        }
    }

    /// Returns its least and its greatest value, which are 0 if it has had none.
    pub fn limits(&self) -> [f32; 2] {
        if self.count > 0.0 {
            [self.low, self.high]
        } else {
            [0.0; 2]
        }
    }

    /// Returns the mean square of its values, about their mean if `is_centred`.
    pub fn spread(&self, is_centred: bool) -> f64 {
        let count = self.count.max(1.0);
        let mean = if is_centred { self.sum / count } else { 0.0 };
        (self.squares / count - mean * mean).max(0.0)
    }
}

impl ChannelStatistics {
    pub fn new(name: &str, axis: usize, channels: usize, trusts_gradients: bool) -> Self {
        Self {
            name: name.into(),
            axis,
            trusts_gradients,
            halves: [
                vec![Channel::EMPTY; channels],
                vec![Channel::EMPTY; channels],
            ],
            places: 0,
            formula: Formula::default(),
        }
    }

    /// Returns the channels as half of the batches show them.
    pub fn half(&self) -> Vec<Channel> {
        self.halves[1].clone()
    }

    /// Returns the channels as all batches show them.
    pub fn whole(&self) -> Vec<Channel> {
        let [first, second] = &self.halves;
        let merge = |(a, b): (&Channel, &Channel)| a.merged(b);
        first.iter().zip(second).map(merge).collect()
    }
}

impl Statistic for ChannelStatistics {
    fn reads(&self) -> [&str; 2] {
        [&self.name, &self.name]
    }

    fn add(&mut self, value: &Tensor, gradient: &Tensor) {
        let stride: usize = value.shape()[self.axis + 1..].iter().product();
        let channels = &mut self.halves[0];
        let row_size = channels.len() * stride;
        self.places += value.len() / channels.len();
        let values = value.to_f32();
        let gradients = gradient.to_f32();
        for (values, gradients) in values.chunks(row_size).zip(gradients.chunks(row_size)) {
            let runs = values.chunks(stride).zip(gradients.chunks(stride));
            for (channel, (values, gradients)) in channels.iter_mut().zip(runs) {
                for (&value, &gradient) in values.iter().zip(gradients) {
                    channel.add(value, gradient, gradient != 0.0 || !self.trusts_gradients);
                }
            }
        }
        self.halves.swap(0, 1);
    }

    fn add_on_gpu(&mut self, value: &Buffer, gradient: &Buffer, device: &Device) -> Result<()> {
        let shape = value.shape();
        let write = |b: &Builder, inputs: &[String]| {
            let [values, gradients] = [0, 1].map(|at| {
                let floats = b.cast(&inputs[at], DType::Float32);
                b.op(
                    "Flatten",
                    &[&b.move_axis(&floats, shape.len(), self.axis, 0)],
                )
            });
            vec![write_channels(
                b,
                &values,
                &gradients,
                self.trusts_gradients,
            )]
        };
        let inputs = vec![value.clone(), gradient.clone()];
        let rows = self.formula.run(device, inputs, write)?.remove(0);
        let rows = rows.into_host()?.to_f64();
        for (channel, row) in self.halves[0].iter_mut().zip(rows.as_chunks().0) {
            let &[low, high, count, sum, squares, importance] = row;
            *channel = channel.merged(&Channel {
                low: low as f32,
                high: high as f32,
                count,
                sum,
                squares,
                importance,
            });
        }
        self.places += shape.iter().product::<usize>() / shape[self.axis];
        self.halves.swap(0, 1);
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        self.formula = Formula::default();
        Ok(())
    }
}

/// Writes a row with the fields of a [`Channel`], for each row of a matrix of values.
fn write_channels(b: &Builder, values: &str, gradients: &str, trusts_gradients: bool) -> String {
    let is_zero = |x: &str| b.op("Equal", &[x, &b.float(0.0)]);
    let counted = |x: &str, otherwise: f32| {
        if trusts_gradients {
            b.op("Where", &[&is_zero(gradients), &b.float(otherwise), x])
        } else {
            x.into()
        }
    };
    let ones = b.filled(&b.shape(values), Tensor::scalar(1.0));
    let squared_gradients = b.mul(gradients, gradients);
    let importance = b.op(
        "Where",
        &[&is_zero(values), &b.float(0.0), &squared_gradients],
    );
    let columns = [
        ("ReduceMin", counted(values, f32::MAX)),
        ("ReduceMax", counted(values, f32::MIN)),
        ("ReduceSum", counted(&ones, 0.0)),
        ("ReduceSum", counted(values, 0.0)),
        ("ReduceSum", counted(&b.mul(values, values), 0.0)),
        ("ReduceSum", importance),
    ];
    b.concat_all(&columns.map(|(kind, x)| b.reduce(kind, &x, &[1], true)), 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_formula_gives_the_sums_of_the_plain_loop() {
        let device = Device::cpu(Some(1)).unwrap();
        let waves = |period: usize| {
            let wave = |at: usize| f32::from(!at.is_multiple_of(period)) * (at as f32).sin();
            Tensor::from_f32(&[2, 3, 7], (0..42).map(wave).collect())
        };
        for trusts_gradients in [false, true] {
            let mut plain = ChannelStatistics::new("x", 1, 3, trusts_gradients);
            let mut by_formula = ChannelStatistics::new("x", 1, 3, trusts_gradients);
            for period in 3..6 {
                let values = waves(period);
                let gradients = waves(2);
                plain.add(&values, &gradients);
                by_formula
                    .add_on_gpu(&values.into(), &gradients.into(), &device)
                    .unwrap();
            }
            assert_eq!(by_formula.places, plain.places);
            let [ours, theirs] = [by_formula, plain].map(|own| [own.half(), own.whole()].concat());
            for (ours, theirs) in ours.iter().zip(theirs) {
                assert_eq!((ours.limits(), ours.count), (theirs.limits(), theirs.count));
                assert!((ours.sum - theirs.sum).abs() < 1e-5);
                assert!((ours.squares - theirs.squares).abs() < 1e-5);
                assert!((ours.importance - theirs.importance).abs() < 1e-5);
            }
        }
    }
}
