//! Lists the taps that fall inside the input, so that kernels need neither padding nor range checks of their own.

use std::ops::Range;

use super::WindowAxis;

/// Windows that a kernel works on at once, since each is one long chain of dependent instructions.
pub(crate) const WINDOWS: usize = 4;

/// A plane's windows, in bands of adjacent outputs whose inputs fit in cache.
pub(crate) struct Bands {
    pub bands: Vec<Band>,
    /// The most inputs, and the most outputs, in any band.
    pub max_inputs: usize,
    pub max_outputs: usize,
}

pub(crate) struct Band {
    /// Positions in the plane. Those in `runs` count from the start of these.
    pub inputs: Range<usize>,
    pub outputs: Range<usize>,
    /// How far a window's inputs move from one output of a run to the next.
    pub stride: usize,
    runs: Vec<Run>,
    taps: Vec<Tap>,
}

/// Adjacent outputs in one row, whose windows are clipped alike.
struct Run {
    outputs: Range<usize>,
    taps: Range<usize>,
}

#[derive(Clone, Copy)]
pub(crate) struct Tap {
    /// What the run's first output reads.
    pub input: usize,
    /// The tap's row-major index in the kernel.
    pub index: usize,
}

impl WindowAxis {
    /// The taps of one output that are not padding.
    fn taps(&self, output: usize) -> Range<usize> {
        let first_reaching = |padded: usize| padded.saturating_sub(output * self.stride).div_ceil(self.dilation);
        first_reaching(self.pad).min(self.kernel)..first_reaching(self.pad + self.input).min(self.kernel)
    }

    fn position(&self, output: usize, tap: usize) -> usize {
        output * self.stride + tap * self.dilation - self.pad
    }
}

impl Bands {
    /// Cuts a plane with at least one output into bands of about `outputs` outputs.
    pub fn new(axes: &[WindowAxis; 3], outputs: usize) -> Self {
        let [depth, height, width] = axes;
        let mut columns: Vec<Run> = Vec::new();
        for output in 0..width.output {
            let taps = width.taps(output);
            match columns.last_mut() {
                Some(run) if run.taps == taps => run.outputs.end += 1,
                _ => columns.push(Run { outputs: output..output + 1, taps }),
            }
        }
        // A cut within a slice of a volume would barely shrink the span of inputs.
        let unit = if depth.input > 1 { height.output } else { 1 };
        let all_rows = depth.output * height.output;
        let rows = outputs.div_ceil(width.output).min(all_rows).next_multiple_of(unit);
        let band = |first: usize| Band::new(axes, &columns, first..all_rows.min(first + rows));
        let bands: Vec<Band> = (0..all_rows).step_by(rows).map(band).collect();
        let max_inputs = bands.iter().map(|band| band.inputs.len()).max().unwrap_or(0);
        Self { bands, max_inputs, max_outputs: rows * width.output }
    }
}

impl Band {
    fn new([depth, height, width]: &[WindowAxis; 3], columns: &[Run], rows: Range<usize>) -> Self {
        let (mut runs, mut taps, mut end) = (Vec::new(), Vec::new(), 0);
        for row in rows.clone() {
            let (z, y) = (row / height.output, row % height.output);
            let (depth_taps, height_taps) = (depth.taps(z), height.taps(y));
            let row_start = (row - rows.start) * width.output;
            for column in columns {
                let first_tap = taps.len();
                for depth_tap in depth_taps.clone() {
                    for height_tap in height_taps.clone() {
                        let line = depth.position(z, depth_tap) * height.input + height.position(y, height_tap);
                        taps.extend(column.taps.clone().map(|tap| Tap {
                            input: line * width.input + width.position(column.outputs.start, tap),
                            index: (depth_tap * height.kernel + height_tap) * width.kernel + tap,
                        }));
                    }
                }
                if let Some(last) = taps[first_tap..].last() {
                    end = end.max(last.input + (column.outputs.len() - 1) * width.stride + 1);
                }
                let outputs = row_start + column.outputs.start..row_start + column.outputs.end;
                runs.push(Run { outputs, taps: first_tap..taps.len() });
            }
        }
        let start = taps.iter().map(|tap| tap.input).min().unwrap_or(0);
        taps.iter_mut().for_each(|tap| tap.input -= start);
        let outputs = rows.start * width.output..rows.end * width.output;
        Self { inputs: start..end, outputs, stride: width.stride, runs, taps }
    }

    /// How far each of [`WINDOWS`] windows from `first` lies from the start of a run of `length`. Those past the end
    /// repeat the last one.
    #[inline(always)]
    pub fn shifts(&self, first: usize, length: usize) -> [usize; WINDOWS] {
        std::array::from_fn(|window| (first + window).min(length - 1) * self.stride)
    }

    /// Each run's outputs, and its taps in row-major order.
    #[inline(always)]
    pub fn runs(&self) -> impl Iterator<Item = (Range<usize>, &[Tap])> {
        self.runs.iter().map(|run| (run.outputs.clone(), &self.taps[run.taps.clone()]))
    }
}

/// Stores as many results as fit. A loop of constant length keeps them in registers, where `copy_from_slice` would not.
#[inline(always)]
pub(crate) fn store_windows<T: Copy>(values: [T; WINDOWS], results: &mut [T]) {
    for (window, value) in values.into_iter().enumerate() {
        if let Some(result) = results.get_mut(window) {
            *result = value;
        }
    }
}
