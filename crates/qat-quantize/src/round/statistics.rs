//! Gathers the covariances of one layer or lookup table.
//!
//! A *place* is one token or one position of an image. Each counts by the size of its gradient, so
//! padding counts for nothing, and a token that a classifier reads counts for much.

use std::borrow::Cow;

use anyhow::Result;
use qat_graph::operators::window::{Window, WindowAxis};
use qat_graph::{Node, Tensor, known_dims};
use qat_runtime::{Buffer, Device};

use super::covariance::Covariance;
use super::on_device::{PADDING, Picks, SquaredNorms};
use crate::linear::{LinearLayer, MatrixLayout};
use crate::observe::Statistic;

/// The fewest vectors that a covariance should see, if the data has so many.
const MIN_VECTORS: usize = 8192;
/// A wide one should see so many for each of its elements.
const VECTORS_PER_ELEMENT: usize = 32;
/// A covariance may cost as many products as so many forward passes of its layer.
const MAX_FORWARD_PASSES: usize = 5;

/// A layer with more output channels than this, such as one that scores a vocabulary, relates only
/// [`FEW_ROWS`] of them at a time.
const MANY_ROWS: usize = 8192;
const FEW_ROWS: usize = 128;

/// Returns the most rows of a weight that pass errors on to each other. It keeps their covariance
/// within a few times the weight's size.
pub fn max_related_rows(layout: MatrixLayout) -> usize {
    if layout.channels > MANY_ROWS {
        FEW_ROWS
    } else {
        FEW_ROWS.max(4 * layout.depth)
    }
}

/// What compensated rounding needs to know of one weight.
pub struct WeightStatistics<'a> {
    /// The weight's name.
    pub name: &'a str,
    pub layout: MatrixLayout,
    /// The layer that has the weight, or `None` for a table.
    pub layer: Option<LinearLayer<'a>>,
    /// The covariance along the weight's rows: of a layer's inputs, or of the gradients of a
    /// table's rows.
    pub columns: Covariance,
    /// The covariance of the gradients of a layer's output channels.
    pub rows: Option<Covariance>,
    /// The node that reads the weight, in the graph that runs.
    node: &'a Node,
    /// The number of samples that it will see.
    samples: usize,
    norms_on_gpu: SquaredNorms,
}

impl<'a> WeightStatistics<'a> {
    pub fn of_layer(
        layer: LinearLayer<'a>,
        node: &'a Node,
        samples: usize,
        max_width: usize,
    ) -> Self {
        let layout = layer.layout;
        let group_size = layout.channels / layout.groups;
        Self {
            name: layer.weight_name(),
            layout,
            layer: Some(layer),
            columns: Covariance::new(layout.groups, layout.depth, max_width),
            rows: (layer.has_output_channels() && group_size > 1).then(|| {
                Covariance::new(
                    layout.groups,
                    group_size,
                    max_width.min(max_related_rows(layout)),
                )
            }),
            node,
            samples,
            norms_on_gpu: SquaredNorms::default(),
        }
    }

    /// Starts the statistics of a matrix whose rows the Gather `node` takes.
    pub fn of_table(
        name: &'a str,
        table: &Tensor,
        node: &'a Node,
        samples: usize,
        max_width: usize,
    ) -> Self {
        let layout = MatrixLayout {
            channels: table.shape()[0],
            depth: table.shape()[1],
            groups: 1,
            is_transposed: false,
        };
        Self {
            name,
            layout,
            layer: None,
            columns: Covariance::new(1, layout.depth, max_width),
            rows: None,
            node,
            samples,
            norms_on_gpu: SquaredNorms::default(),
        }
    }

    /// Returns the axis of the channels in a gradient of this rank.
    fn gradient_axis(&self, rank: usize) -> usize {
        self.layer
            .map_or(rank - 1, |layer| layer.channel_axis(rank))
    }

    /// Returns how many places of a batch of this size a covariance of this width takes.
    fn quota(&self, width: usize, batch_size: usize, places: usize) -> usize {
        let wanted = MIN_VECTORS.max(VECTORS_PER_ELEMENT * width);
        // A vector costs `width² / 2` products, and a place costs the layer `channels × depth`.
        let group_size = self.layout.channels / self.layout.groups;
        let affordable =
            places * 2 * MAX_FORWARD_PASSES * group_size * self.layout.depth / (width * width);
        let due = (wanted * batch_size).div_ceil(self.samples);
        due.min(affordable.max(places.div_ceil(8)))
    }
}

impl Statistic for WeightStatistics<'_> {
    fn reads(&self) -> [&str; 2] {
        let output = self.node.outputs[0].as_str();
        match self.layer {
            Some(_) => [&self.node.inputs[0], output],
            None => [output, output],
        }
    }

    fn add(&mut self, input: &Tensor, gradient: &Tensor) {
        let gradients = Places::new(gradient, self.gradient_axis(gradient.shape().len()));
        // The squared norms would let a few places decide, and fit only those.
        let weights = gradients.norms();
        let batch_size = gradient.shape()[0];

        let add_gradients = |covariance: &mut Covariance, quota: usize| {
            let (places, drawn_weights) = draw(&weights, quota);
            let mut vectors = Vec::with_capacity(places.len() * covariance.width());
            for &place in &places {
                let inverse = weights[place].recip();
                vectors.extend(
                    gradients
                        .vector(place)
                        .map(|value| (f64::from(value) * inverse) as f32),
                );
            }
            covariance.add(vectors, &drawn_weights);
        };
        let quota = self.quota(self.layout.depth, batch_size, weights.len());
        let Some(layer) = self.layer else {
            add_gradients(&mut self.columns, quota);
            return;
        };
        let (places, drawn_weights) = draw(&weights, quota);
        let vectors = if layer.is_convolution() {
            patches(layer, input, &places)
        } else {
            let inputs = Places::new(input, input.shape().len() - 1);
            Some(
                places
                    .iter()
                    .flat_map(|&place| inputs.vector(place))
                    .collect(),
            )
        };
        if let Some(vectors) = vectors {
            self.columns.add(vectors, &drawn_weights);
        }
        let group_size = self.layout.channels / self.layout.groups;
        let quota = self.quota(group_size, batch_size, weights.len());
        if let Some(rows) = &mut self.rows {
            add_gradients(rows, quota);
        }
    }

    fn add_on_gpu(&mut self, input: &Buffer, gradient: &Buffer, device: &Device) -> Result<()> {
        let axis = self.gradient_axis(gradient.shape().len());
        let squares = self.norms_on_gpu.of(gradient, axis, device)?;
        let weights = Vec::from_iter(squares.into_iter().map(f64::sqrt));
        let draw_for = |width| {
            draw(
                &weights,
                self.quota(width, gradient.shape()[0], weights.len()),
            )
        };
        let directions = |(places, drawn_weights): (Vec<usize>, _)| {
            Picks::at(gradient, axis, &places, drawn_weights).normalized(&weights)
        };
        let for_columns = draw_for(self.layout.depth);
        let Some(layer) = self.layer else {
            return self.columns.add_on_device(&directions(for_columns), device);
        };
        let for_rows = draw_for(self.layout.channels / self.layout.groups);

        let (places, drawn_weights) = for_columns;
        let input_axis = layer.channel_axis(input.shape().len());
        let mut inputs = Some(Picks::at(input, input_axis, &places, drawn_weights));
        if layer.is_convolution() {
            let axes = window_axes(layer, input.shape());
            inputs = inputs.zip(axes).map(|(centres, axes)| Picks {
                taps: layer.taps,
                places: tap_places(&axes, &places),
                ..centres
            });
        }
        if let Some(inputs) = inputs {
            self.columns.add_on_device(&inputs, device)?;
        }
        match &mut self.rows {
            Some(rows) => rows.add_on_device(&directions(for_rows), device),
            None => Ok(()),
        }
    }

    fn finish(&mut self) -> Result<()> {
        self.norms_on_gpu = SquaredNorms::default();
        self.columns.fetch()?;
        self.rows.as_mut().map_or(Ok(()), Covariance::fetch)
    }
}

/// A tensor as one vector of channels at each place.
struct Places<'t> {
    values: Cow<'t, [f32]>,
    channels: usize,
    /// The distance from one channel to the next.
    stride: usize,
}

impl<'t> Places<'t> {
    fn new(tensor: &'t Tensor, channel_axis: usize) -> Self {
        Self {
            values: tensor.to_f32(),
            channels: tensor.shape()[channel_axis],
            stride: tensor.shape()[channel_axis + 1..].iter().product(),
        }
    }

    fn vector(&self, place: usize) -> impl Iterator<Item = f32> {
        let start = place / self.stride * self.channels * self.stride + place % self.stride;
        (0..self.channels).map(move |channel| self.values[start + channel * self.stride])
    }

    /// Returns the norm of each place's vector, or 0 where that is not finite.
    fn norms(&self) -> Vec<f64> {
        let mut sums = vec![0.0; self.values.len() / self.channels];
        let samples = self.values.chunks(self.channels * self.stride);
        for (sums, sample) in sums.chunks_mut(self.stride).zip(samples) {
            if let [sum] = sums {
                *sum = sample.iter().map(|&value| f64::from(value).powi(2)).sum();
                continue;
            }
            for channel in sample.chunks(self.stride) {
                for (sum, &value) in sums.iter_mut().zip(channel) {
                    *sum += f64::from(value).powi(2);
                }
            }
        }
        let norm = |sum: f64| if sum.is_finite() { sum.sqrt() } else { 0.0 };
        sums.into_iter().map(norm).collect()
    }
}

/// Draws about `quota` places, each with a chance in proportion to its weight. Returns them with
/// the weights under which they stand for all.
fn draw(weights: &[f64], quota: usize) -> (Vec<usize>, Vec<f64>) {
    let counted = weights.iter().filter(|&&weight| weight > 0.0).count();
    let step = if counted <= quota {
        0.0
    } else {
        weights.iter().sum::<f64>() / quota as f64
    };
    let mut drawn = (Vec::new(), Vec::new());
    let mut passed_over = step / 2.0;
    for (place, &weight) in weights.iter().enumerate() {
        if weight > step {
            drawn.extend([(place, weight)]);
        } else if weight > 0.0 {
            passed_over += weight;
            if passed_over >= step {
                passed_over -= step;
                drawn.extend([(place, step)]);
            }
        }
    }
    drawn
}

/// Returns the inputs that a convolution multiplies at these places of its output, each in the
/// order of its weight's columns.
fn patches(layer: LinearLayer, input: &Tensor, places: &[usize]) -> Option<Vec<f32>> {
    let axes = window_axes(layer, input.shape())?;
    let places_per_sample: usize = axes.iter().map(|axis| axis.output).product();
    let plane_size: usize = axes.iter().map(|axis| axis.input).product();
    let sample_size = layer.input_channels() * plane_size;
    let values = input.to_f32();

    let mut patches = Vec::with_capacity(places.len() * layer.input_channels() * layer.taps);
    for &place in places {
        let offsets = tap_offsets(&axes, place % places_per_sample);
        let sample = &values[place / places_per_sample * sample_size..][..sample_size];
        for plane in sample.chunks(plane_size) {
            patches.extend(
                offsets
                    .iter()
                    .map(|offset| offset.map_or(0.0, |at| plane[at])),
            );
        }
    }
    Some(patches)
}

/// Returns how a convolution's window moves over an input of this shape.
fn window_axes(layer: LinearLayer, input_shape: &[usize]) -> Option<Vec<WindowAxis>> {
    let kernel = known_dims(&layer.weight.shape()[2..]);
    let window = Window::parse(layer.node, Some(&kernel)).ok()?;
    window.axes(input_shape).ok()
}

/// Returns the places of the input that the windows at these places of the output cover.
fn tap_places(axes: &[WindowAxis], places: &[usize]) -> Vec<i64> {
    let places_per_sample: usize = axes.iter().map(|axis| axis.output).product();
    let plane_size: usize = axes.iter().map(|axis| axis.input).product();
    let of_window = |place: &usize| {
        let first = place / places_per_sample * plane_size;
        let offsets = tap_offsets(axes, place % places_per_sample).into_iter();
        offsets.map(move |offset| offset.map_or(PADDING, |at| (first + at) as i64))
    };
    places.iter().flat_map(of_window).collect()
}

/// Returns where in one channel of the input each tap of a window lies, or `None` in the padding.
fn tap_offsets(axes: &[WindowAxis], window: usize) -> Vec<Option<usize>> {
    let Some((axis, outer_axes)) = axes.split_last() else {
        return vec![Some(0)];
    };
    let start = window % axis.output * axis.stride;
    let mut offsets = Vec::new();
    for outer in tap_offsets(outer_axes, window / axis.output) {
        offsets.extend((0..axis.kernel).map(|tap| {
            let position = (start + tap * axis.dilation).checked_sub(axis.pad_before)?;
            (position < axis.input).then_some(outer? * axis.input + position)
        }));
    }
    offsets
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn taps_follow_strides_dilations_and_padding() {
        let rows = WindowAxis {
            input: 3,
            output: 3,
            kernel: 2,
            stride: 1,
            dilation: 1,
            pad_before: 1,
            pad_after: 0,
        };
        let columns = WindowAxis {
            input: 4,
            output: 2,
            kernel: 2,
            stride: 2,
            dilation: 2,
            pad_before: 0,
            pad_after: 1,
        };
        let axes = [rows, columns];
        assert_eq!(tap_offsets(&axes, 0), [None, None, Some(0), Some(2)]);
        assert_eq!(tap_offsets(&axes, 5), [Some(6), None, Some(10), None]);
        assert_eq!(tap_places(&axes, &[6 + 5]), [18, PADDING, 22, PADDING]);
    }

    #[test]
    fn drawn_places_keep_the_total_weight_and_leave_out_padding() {
        let weights: Vec<f64> = (0..1000)
            .map(|at| f64::from(at % 4))
            .chain([500.0])
            .collect();
        let (places, drawn) = draw(&weights, 100);
        assert!(places.len() <= 100 && places.iter().all(|&place| weights[place] > 0.0));
        assert_eq!(drawn.last(), Some(&500.0));
        assert!((drawn.iter().sum::<f64>() - 2000.0).abs() <= 10.0);
    }
}
