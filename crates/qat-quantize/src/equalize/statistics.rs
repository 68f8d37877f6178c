//! The range, variance and importance of each channel of a value.

use qat_graph::Tensor;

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
        }
    }

    /// Returns the channels as half of the batches show them.
    pub fn half(&self) -> Vec<Channel> {
        self.halves[1].clone()
    }

    /// Returns the channels as all batches show them.
    pub fn whole(&self) -> Vec<Channel> {
        let [first, second] = &self.halves;
        let merge = |(a, b): (&Channel, &Channel)| Channel {
            low: a.low.min(b.low),
            high: a.high.max(b.high),
            count: a.count + b.count,
            sum: a.sum + b.sum,
            squares: a.squares + b.squares,
            importance: a.importance + b.importance,
        };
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
}
