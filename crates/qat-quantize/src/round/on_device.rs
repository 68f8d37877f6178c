//! The products behind a covariance, on the device that has the tensors. The host only chooses which
//! vectors count, and fetches the sums at the end.

use std::ops::Range;

use anyhow::Result;
use qat_calibration::formula::Formula;
use qat_graph::{Builder, DType, Tensor};
use qat_runtime::{Buffer, Device};

/// The position of a tap that lies in the padding.
pub const PADDING: i64 = -1;

/// Vectors that are made of the channels at some places of a tensor.
pub struct Picks<'t> {
    pub tensor: &'t Buffer,
    pub channel_axis: usize,
    /// How many places one vector has. Its elements are each channel's value at each of them.
    pub taps: usize,
    /// Those places for one vector after another, or [`PADDING`] for zeros. They count through all
    /// axes but the channels'.
    pub places: Vec<i64>,
    /// The number that each vector is multiplied by.
    pub factors: Vec<f64>,
    /// The weight of each vector.
    pub weights: Vec<f64>,
}

impl<'t> Picks<'t> {
    /// Takes the vector at each of these places as it is.
    pub fn at(
        tensor: &'t Buffer,
        channel_axis: usize,
        places: &[usize],
        weights: Vec<f64>,
    ) -> Self {
        Self {
            tensor,
            channel_axis,
            taps: 1,
            places: places.iter().map(|&place| place as i64).collect(),
            factors: vec![1.0; places.len()],
            weights,
        }
    }

    /// Scales each vector to a norm of 1, given the norm at every place.
    pub fn normalized(mut self, norms: &[f64]) -> Self {
        let inverse = |&place: &i64| norms[place as usize].recip();
        self.factors = self.places.iter().map(inverse).collect();
        self
    }

    /// Returns the vectors one after another, on the host.
    pub fn fetch(&self) -> Result<Vec<f32>> {
        let tensor = self.tensor.to_host()?;
        let values = tensor.to_f32();
        let channels = tensor.shape()[self.channel_axis];
        let stride: usize = tensor.shape()[self.channel_axis + 1..].iter().product();
        let mut vectors = Vec::with_capacity(self.places.len() * channels);
        for (places, &factor) in self.places.chunks(self.taps).zip(&self.factors) {
            for channel in 0..channels {
                let value_at = |place: usize| {
                    values[(place / stride * channels + channel) * stride + place % stride]
                };
                vectors.extend(places.iter().map(|&place| {
                    let value = usize::try_from(place).map_or(0.0, value_at);
                    (f64::from(value) * factor) as f32
                }));
            }
        }
        Ok(vectors)
    }
}

/// Finds the squared norm of the channels at each place of a tensor.
#[derive(Default)]
pub struct SquaredNorms(Formula);

impl SquaredNorms {
    /// Returns them by place, with 0 for one that is not finite. For one rank, the axis must always be
    /// the same.
    pub fn of(
        &mut self,
        tensor: &Buffer,
        channel_axis: usize,
        device: &Device,
    ) -> Result<Vec<f64>> {
        let write = |b: &Builder, inputs: &[String]| {
            let x = b.cast(&inputs[0], DType::Float32);
            vec![b.reduce("ReduceSum", &b.mul(&x, &x), &[channel_axis as i64], true)]
        };
        let squares = self.0.run(device, vec![tensor.clone()], write)?.remove(0);
        let squares = squares.into_host()?.to_f64().into_iter();
        let usable = |square: f64| if square.is_finite() { square } else { 0.0 };
        Ok(squares.map(usable).collect())
    }
}

/// The weighted sum and second moments of vectors, on a device.
pub struct DeviceMoments {
    groups: usize,
    /// The elements of each block within a group.
    blocks: Vec<Range<usize>>,
    /// The sum of the vectors, and then each block's moments for all groups.
    totals: Vec<Buffer>,
    formula: Formula,
}

impl DeviceMoments {
    /// Starts with no vectors. They have so many groups, each of which these blocks divide.
    pub fn new(groups: usize, blocks: Vec<Range<usize>>) -> Self {
        let zeros = |shape: &[usize]| Tensor::zeros(DType::Float32, shape).into();
        let width: usize = blocks.iter().map(Range::len).sum();
        let mut totals = vec![zeros(&[groups * width])];
        totals.extend(
            blocks
                .iter()
                .map(|own| zeros(&[groups, own.len(), own.len()])),
        );
        Self {
            groups,
            blocks,
            totals,
            formula: Formula::default(),
        }
    }

    /// Adds some vectors, or none of them if it fails.
    pub fn add(&mut self, picks: &Picks, device: &Device) -> Result<()> {
        // Each count costs a plan, so it is filled up with zeros to one of four for each doubling.
        let drawn = picks.weights.len();
        let count = drawn.next_multiple_of(drawn.next_power_of_two().div_ceil(8));
        let mut places = picks.places.clone();
        places.resize(count * picks.taps, PADDING);
        let roots = Vec::from_iter(picks.weights.iter().map(|weight| weight.sqrt()));
        let factors = roots.iter().zip(&picks.factors).map(|(a, b)| a * b);
        let column = |numbers: Vec<f64>| {
            let filled = numbers.into_iter().chain(std::iter::repeat(0.0));
            Tensor::from_reals(DType::Float32, &[count, 1], filled.take(count)).into()
        };
        let mut inputs = vec![
            picks.tensor.clone(),
            Tensor::from_i64(&[count, picks.taps], places).into(),
            column(factors.collect()),
            column(roots),
        ];
        inputs.extend(self.totals.iter().cloned());

        let write = |b: &Builder, inputs: &[String]| {
            let (given, totals) = inputs.split_at(4);
            let vectors = b.mul(&write_vectors(b, &given[0], &given[1], picks), &given[2]);
            let sum = b.reduce("ReduceSum", &b.mul(&vectors, &given[3]), &[0], false);
            let moments = write_moments(b, &vectors, self.groups, &self.blocks);
            let addends = [sum].into_iter().chain(moments);
            Vec::from_iter(
                totals
                    .iter()
                    .zip(addends)
                    .map(|(total, own)| b.add(total, &own)),
            )
        };
        self.totals = self.formula.run(device, inputs, write)?;
        Ok(())
    }

    /// Waits for the sum of the vectors, and for each block's moments in one group after another.
    pub fn fetch(self) -> Result<(Vec<f32>, Vec<Vec<f32>>)> {
        let fetch = |total: Buffer| Ok(total.into_host()?.into_f32());
        let mut totals: Vec<_> = self.totals.into_iter().map(fetch).collect::<Result<_>>()?;
        Ok((totals.remove(0), totals))
    }
}

/// Writes a matrix with a row for each vector that these places make of the tensor `x`.
fn write_vectors(b: &Builder, x: &str, places: &str, picks: &Picks) -> String {
    let shape = picks.tensor.shape();
    let channels = shape[picks.channel_axis] as i64;
    let x = b.cast(x, DType::Float32);
    let channels_last = b.move_axis(&x, shape.len(), picks.channel_axis, shape.len() - 1);
    let by_place = b.reshape(&channels_last, &b.ints(&[-1, channels]));
    let is_inside = b.op("Greater", &[&b.unsqueeze(places, &[2]), &b.int(PADDING)]);
    let patches = b.only_where(&is_inside, &b.gather(&by_place, places, 0));
    let width = channels * picks.taps as i64;
    b.reshape(&b.swap_axes(&patches, 3, 1, 2), &b.ints(&[-1, width]))
}

/// Writes the second moments of a matrix's rows, as a tensor `[groups, width, width]` for each block.
fn write_moments(
    b: &Builder,
    vectors: &str,
    groups: usize,
    blocks: &[Range<usize>],
) -> Vec<String> {
    let width: usize = blocks.iter().map(Range::len).sum();
    let grouped = b.reshape(vectors, &b.ints(&[-1, groups as i64, width as i64]));
    let of_block = |block: &Range<usize>| {
        let [start, end, axis] = [block.start, block.end, 2].map(|number| b.indices([number]));
        let part = b.op("Slice", &[&grouped, &start, &end, &axis]);
        let left = b.transpose(&part, &[1, 2, 0]);
        b.op("MatMul", &[&left, &b.transpose(&part, &[1, 0, 2])])
    };
    blocks.iter().map(of_block).collect()
}
