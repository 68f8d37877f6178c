//! RoiAlign and its gradient.
//!
//! A task takes a few channels, and holds them channels-last, so that each pixel is one vector.

use qat_expr::RegionSpec;
use rayon::prelude::*;

/// The channels of one task.
const LANES: usize = 16;

/// A task's channels at one place.
type Pixel = [f32; LANES];

/// The positions along one axis that a bin reads, each with its weight.
type Taps = Vec<(usize, f32)>;

/// Regions of a batch of images, ready to be cut out.
pub struct Regions {
    spec: RegionSpec,
    /// The batch size, channels, height and width of the images.
    shape: [usize; 4],
    regions: Vec<Region>,
}

struct Region {
    image: usize,
    /// The taps of each row of bins, and of each column.
    taps: [Vec<Taps>; 2],
}

impl Regions {
    /// Takes four coordinates for each region, as `x1, y1, x2, y2`, and the position of its image.
    /// No size of the images may be 0.
    pub fn new(spec: RegionSpec, shape: [usize; 4], boxes: &[f32], images: &[usize]) -> Self {
        let region = |(corners, &image): (&[f32], &usize)| Region {
            image,
            taps: [0, 1].map(|axis| {
                let ends = [corners[1 - axis], corners[3 - axis]];
                axis_taps(spec, ends, spec.bins[axis], shape[2 + axis])
            }),
        };
        Self {
            spec,
            shape,
            regions: boxes.chunks_exact(4).zip(images).map(region).collect(),
        }
    }

    /// Pools the images `x` into `y`, which is `[regions, channels, rows, columns]`.
    pub fn pool(&self, x: &[f32], y: &mut [f32]) {
        let bin_count = self.spec.bins.iter().product::<usize>();
        self.for_each_task(y, bin_count, |first, mut results| {
            let pixels = self.channels_last(x, first, self.area());
            for (region, result) in self.regions.iter().zip(&mut results) {
                for (bin, taps) in self.bins(region).enumerate() {
                    let pooled = if self.spec.takes_max {
                        largest(&pixels, taps).map(|winner| winner.map_or(0.0, |won| won.value))
                    } else {
                        let mut sum = [0.0; LANES];
                        taps.for_each(|(at, weight)| add_scaled(&mut sum, &pixels[at], weight));
                        sum
                    };
                    for (channel, value) in result.chunks_exact_mut(bin_count).zip(pooled) {
                        channel[bin] = value;
                    }
                }
            }
        });
    }

    /// Writes the gradient of the images to `dx`. Only a maximum reads `x`.
    pub fn gradient(&self, x: &[f32], dy: &[f32], dx: &mut [f32]) {
        let bin_count = self.spec.bins.iter().product::<usize>();
        self.for_each_task(dx, self.area(), |first, images| {
            let pixels = (self.spec.takes_max).then(|| self.channels_last(x, first, self.area()));
            let slopes = self.channels_last(dy, first, bin_count);
            let mut sums = vec![[0.0; LANES]; self.shape[0] * self.area()];
            let bins = self.regions.iter().flat_map(|region| self.bins(region));
            for (taps, slope) in bins.zip(&slopes) {
                let Some(pixels) = &pixels else {
                    taps.for_each(|(at, weight)| add_scaled(&mut sums[at], slope, weight));
                    continue;
                };
                for (lane, winner) in largest(pixels, taps).into_iter().enumerate() {
                    if let Some(Winner { at, weight, .. }) = winner {
                        sums[at][lane] += weight * slope[lane];
                    }
                }
            }
            for (image, sums) in images.into_iter().zip(sums.chunks_exact(self.area())) {
                for (lane, plane) in image.chunks_exact_mut(self.area()).enumerate() {
                    for (value, sum) in plane.iter_mut().zip(sums) {
                        *value = sum[lane];
                    }
                }
            }
        });
    }

    fn area(&self) -> usize {
        self.shape[2] * self.shape[3]
    }

    /// Returns the taps of each of a region's bins, with their positions among all images' pixels.
    fn bins(&self, region: &Region) -> impl Iterator<Item = impl Iterator<Item = (usize, f32)>> {
        let [rows, columns] = &region.taps;
        let width = self.shape[3];
        let origin = region.image * self.area();
        rows.iter().flat_map(move |row| {
            columns.iter().map(move |column| {
                row.iter().flat_map(move |&(y, down)| {
                    let line = origin + y * width;
                    (column.iter()).map(move |&(x, across)| (line + x, down * across))
                })
            })
        })
    }

    /// Splits `result`, which is `[items, channels, plane]`, by its channels. Each task gets its
    /// first channel, and its part of every item.
    fn for_each_task(
        &self,
        result: &mut [f32],
        plane: usize,
        task: impl Fn(usize, Vec<&mut [f32]>) + Sync,
    ) {
        let channels = self.shape[1];
        let mut tasks: Vec<Vec<&mut [f32]>> = Vec::new();
        tasks.resize_with(channels.div_ceil(LANES), Vec::new);
        for item in result.chunks_exact_mut(channels * plane) {
            for (parts, part) in tasks.iter_mut().zip(item.chunks_mut(LANES * plane)) {
                parts.push(part);
            }
        }
        (tasks.into_par_iter().enumerate()).for_each(|(index, parts)| task(index * LANES, parts));
    }

    /// Copies a task's channels out of `values`, which is `[items, channels, plane]`.
    fn channels_last(&self, values: &[f32], first: usize, plane: usize) -> Vec<Pixel> {
        let items = values.chunks_exact(self.shape[1] * plane);
        let mut pixels = vec![[0.0; LANES]; items.len() * plane];
        for (item, pixels) in items.zip(pixels.chunks_exact_mut(plane)) {
            let channels = item.chunks_exact(plane).skip(first).take(LANES);
            for (lane, channel) in channels.enumerate() {
                for (pixel, &value) in pixels.iter_mut().zip(channel) {
                    pixel[lane] = value;
                }
            }
        }
        pixels
    }
}

#[inline(always)]
fn add_scaled(sum: &mut Pixel, pixel: &Pixel, weight: f32) {
    for (sum, value) in sum.iter_mut().zip(pixel) {
        *sum += weight * value;
    }
}

/// The tap that gives a bin its maximum.
#[derive(Clone, Copy)]
struct Winner {
    at: usize,
    weight: f32,
    value: f32,
}

/// Finds in each channel the first tap with the largest weighted value.
fn largest(pixels: &[Pixel], taps: impl Iterator<Item = (usize, f32)>) -> [Option<Winner>; LANES] {
    let mut winners = [None::<Winner>; LANES];
    for (at, weight) in taps {
        for (winner, element) in winners.iter_mut().zip(pixels[at]) {
            let value = weight * element;
            if winner.is_none_or(|best| value > best.value) {
                *winner = Some(Winner { at, weight, value });
            }
        }
    }
    winners
}

/// Returns the taps of each of the bins between two coordinates, along an axis of this size.
fn axis_taps(spec: RegionSpec, ends: [f32; 2], bins: usize, size: usize) -> Vec<Taps> {
    let offset = if spec.half_pixel { 0.5 } else { 0.0 };
    let [start, end] = ends.map(|coordinate| coordinate * spec.scale - offset);
    let length = if spec.half_pixel {
        end - start
    } else {
        (end - start).max(1.0)
    };
    let bin_size = length / bins as f32;
    let count = spec.samples.unwrap_or(bin_size.ceil() as usize);
    let bin_taps = |bin: usize| {
        let origin = start + bin as f32 * bin_size;
        // A region may be far larger than the image. Its samples are over half a pixel apart, so
        // only a few of them can lie inside.
        let samples = if spec.samples.is_none() && count > 2 * size + 8 {
            let first = ((-3.0 - origin) * (count as f32 / bin_size)) as usize;
            let first = first.min(count - 1);
            first..count.min(first.saturating_add(2 * size + 8))
        } else {
            0..count
        };
        let taps = samples.flat_map(|sample| {
            neighbours(
                origin + (sample as f32 + 0.5) * bin_size / count as f32,
                size,
            )
        });
        if spec.takes_max {
            taps.collect()
        } else {
            merged(taps.map(|(at, weight)| (at, weight / count as f32)))
        }
    };
    (0..bins).map(bin_taps).collect()
}

/// Returns the two pixels around a sample. One that lies outside the image has no weight.
fn neighbours(position: f32, size: usize) -> [(usize, f32); 2] {
    if !(-1.0..=size as f32).contains(&position) {
        return [(0, 0.0); 2];
    }
    let position = position.clamp(0.0, (size - 1) as f32);
    let low = position as usize;
    let share = position - low as f32;
    [(low, 1.0 - share), ((low + 1).min(size - 1), share)]
}

/// Adds up the weights that neighbouring samples give to one pixel.
fn merged(taps: impl Iterator<Item = (usize, f32)>) -> Taps {
    let mut merged = Taps::new();
    for (at, weight) in taps.filter(|&(_, weight)| weight != 0.0) {
        match merged.iter_mut().rev().take(2).find(|tap| tap.0 == at) {
            Some(tap) => tap.1 += weight,
            None => merged.push((at, weight)),
        }
    }
    merged
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_huge_region_reads_only_the_image() {
        let spec = RegionSpec {
            bins: [1, 1],
            samples: None,
            scale: 1.0,
            half_pixel: true,
            takes_max: true,
        };
        for edge in [1e6, 1e30, f32::INFINITY, f32::NAN] {
            assert!(axis_taps(spec, [-edge, edge], 1, 10)[0].len() <= 56);
        }
    }
}
