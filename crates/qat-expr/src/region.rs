//! How RoiAlign cuts regions out of an image.

/// The attributes of a RoiAlign.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RegionSpec {
    /// The number of bins down and across each region.
    pub bins: [usize; 2],
    /// The samples along each axis of a bin, or `None` for one to each pixel that the bin spans.
    pub samples: Option<usize>,
    /// What turns a region's coordinates into pixels.
    pub scale: f32,
    /// Whether coordinates count from the corner of the first pixel. Otherwise they count from its
    /// centre, and a region is at least one pixel wide.
    pub half_pixel: bool,
    /// Whether a bin takes the largest weighted neighbour of any sample, and not the samples' mean.
    pub takes_max: bool,
}
