//! Chooses the tiles of a GEMM, and how many of them are under way at once.

use super::geometry::Geometry;
use super::product::Product;
use super::tile::Loading;
use crate::gpu::{THREADS, Traits};
use crate::instructions::matrix::Format;
use crate::view::Storage;

/// The words along the depth that one stage of the pipeline holds.
const STAGE_WORDS: usize = 16;
/// The most stages. More would hide no further latency.
const MAX_STAGES: usize = 4;
/// The cubes that should fit one processor, so that one multiplies while another waits.
const CUBES_PER_PROCESSOR: usize = 2;
/// The cubes of other kernels that fit there, by which [`Traits::threads`] counts.
const SMALL_CUBES_PER_PROCESSOR: usize = 8;
/// The padding of a row of results in shared memory, which spreads the rows over the banks.
const RESULT_PADDING: usize = 8;

/// The rows and columns of a cube's results, and the rows of its grid of warps.
type Shape = (usize, usize, usize);
const LARGE: Shape = (128, 128, 2);
const TALL: Shape = (128, 64, 4);
const NARROW: Shape = (128, 32, 8);
const SMALL: Shape = (64, 64, 4);

/// What the kernel of a GEMM is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// How the first operand is loaded.
    pub a: Loading,
    /// How the second operand is loaded.
    pub b: Loading,
    warp_rows: usize,
    /// The number of pairs of tiles in shared memory.
    pub stages: usize,
    /// The number of parts, each of whole rows, in which the results pass through shared memory.
    pub slabs: usize,
}

impl Traits {
    /// The number of a GEMM's cubes that run at once.
    pub(crate) fn gemm_cubes(&self) -> usize {
        self.threads / THREADS / SMALL_CUBES_PER_PROCESSOR * CUBES_PER_PROCESSOR
    }
}

impl Tiling {
    /// Chooses the largest tiles that are well filled and still keep the device busy, if the depth can
    /// be split so many ways.
    pub fn choose(
        geometry: &Geometry,
        storages: [Storage; 2],
        format: Format,
        splits: usize,
        traits: Traits,
    ) -> Self {
        let rows = geometry.a.free.size();
        let columns = geometry.b.free.size();
        let of = |shape| Self::new(geometry, storages, format, shape, traits);
        let suits = |tiling: &Self| {
            let (height, width) = (tiling.a.tile.free, tiling.b.tile.free);
            let tiles = rows.div_ceil(height) * columns.div_ceil(width);
            let least = rows.next_multiple_of(SMALL.0) * columns.next_multiple_of(SMALL.1);
            // Gathering takes registers that the largest tile does not leave.
            let is_gathered = tiling.a.is_gathered() || tiling.b.is_gathered();
            8 * tiles * height * width <= 9 * least
                && 2 * geometry.a.batch.size() * tiles * splits >= traits.gemm_cubes()
                && 4 * tiling.words() <= traits.shared_bytes
                && !(is_gathered && width == LARGE.1)
        };
        if columns <= NARROW.1 && rows > SMALL.0 {
            return of(NARROW);
        }
        let larger = [LARGE, TALL].into_iter().map(of).find(suits);
        larger.unwrap_or_else(|| of(SMALL))
    }

    fn new(
        geometry: &Geometry,
        storages: [Storage; 2],
        format: Format,
        (rows, columns, warp_rows): Shape,
        traits: Traits,
    ) -> Self {
        // Bytes that are loaded one by one wait in a register each, so their stages are half as deep.
        let is_bytewise = format == Format::Bytes && geometry.a.run(2).min(geometry.b.run(2)) == 1;
        let depth = (STAGE_WORDS >> usize::from(is_bytewise)) * format.per_word();
        let is_async = traits.has_tensor_cores;
        let mut tiling = Self {
            a: Loading::new(&geometry.a, storages[0], format, [rows, depth], is_async),
            b: Loading::new(&geometry.b, storages[1], format, [columns, depth], is_async),
            warp_rows,
            stages: 2,
            slabs: 1,
        };
        let room = traits.shared_bytes / 4 / CUBES_PER_PROCESSOR;
        if tiling.a.is_async || tiling.b.is_async {
            tiling.stages = (room / tiling.stage_words()).clamp(2, MAX_STAGES);
        }
        while tiling.result_words() > room.max(tiling.stages * tiling.stage_words())
            && tiling.slabs < tiling.product().row_blocks()
        {
            tiling.slabs *= 2;
        }
        tiling
    }

    /// The product of one stage.
    pub fn product(self) -> Product {
        Product {
            a: self.a.tile,
            b: self.b.tile,
            warp_rows: self.warp_rows,
        }
    }

    /// The size of one stage, which has the first operand's tile first.
    pub fn stage_words(self) -> usize {
        self.a.tile.words() + self.b.tile.words()
    }

    /// The number of rows in a slab.
    pub fn slab_rows(self) -> usize {
        self.a.tile.free / self.slabs
    }

    /// The distance between the rows of a slab.
    pub fn slab_pitch(self) -> usize {
        self.b.tile.free + RESULT_PADDING
    }

    /// The size of a slab, and of the four totals of each row and column that follow it.
    fn result_words(self) -> usize {
        self.slab_rows() * self.slab_pitch() + 4 * (self.a.tile.free + self.b.tile.free)
    }

    /// The shared memory that the kernel needs.
    pub fn words(self) -> usize {
        self.result_words().max(self.stages * self.stage_words())
    }
}
