//! The tensor cores' `mma.sync` and `ldmatrix`, and stand-ins that follow PTX's fragment layouts.
//!
//! A warp's 32 threads are 8 *groups* of 4 *members*. One register of each thread makes a matrix of 8
//! rows and 16 bytes: a group has a row, and each member a word of it.
//!
//! | Fragment | Registers, in order |
//! |---|---|
//! | A, of 16 rows and 32 bytes of depth | rows 0 to 7 and rows 8 to 15 for the first 16 bytes, and then for the rest |
//! | B, of 8 columns and 32 bytes of depth | the first 16 bytes and the rest, with a column for each group |
//! | The sums, of 16 rows and 8 columns | columns `2 * member` and `2 * member + 1` of row `group`, and then of row `group + 8` |

use cubecl::prelude::*;

use super::memory::{EXCHANGE_WORDS, barrier, shared_address};
use super::{Instructions, WARP, in_register, unpack_bf16};
use crate::float_bits::is_nan;
use crate::gpu::THREADS;

/// The type in which a GEMM multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    /// Unsigned bytes on tensor cores, with exact sums in 32 bits.
    Bytes,
    /// Bfloat16 on tensor cores, with float32 sums.
    Bf16,
    /// TensorFloat-32 on tensor cores, with float32 sums.
    Tf32,
    /// Float32, without tensor cores.
    Float32,
}

impl Format {
    /// The number of elements in a word.
    pub fn per_word(self) -> usize {
        match self {
            Self::Bytes => 4,
            Self::Bf16 => 2,
            Self::Tf32 | Self::Float32 => 1,
        }
    }

    /// The shape and the types of its `mma.sync`, as PTX spells them.
    pub fn instruction(self) -> Option<&'static str> {
        match self {
            Self::Bytes => Some("m16n8k32.row.col.s32.u8.u8.s32"),
            Self::Bf16 => Some("m16n8k16.row.col.f32.bf16.bf16.f32"),
            Self::Tf32 => Some("m16n8k8.row.col.f32.tf32.tf32.f32"),
            Self::Float32 => None,
        }
    }
}

/// This thread's group in its warp.
#[cube]
pub fn group() -> usize {
    UNIT_POS as usize % WARP / 4
}

/// This thread's number in its group.
#[cube]
pub fn member() -> usize {
    UNIT_POS as usize % 4
}

/// Where the rows of four matrices lie, in words from the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FourMatrices {
    /// The distance between the rows of one matrix.
    pub pitch: usize,
    /// The distance from the first matrix to the second, and from the third to the fourth.
    pub to_second: usize,
    /// The distance from the first matrix to the third.
    pub to_third: usize,
    /// Whether each is transposed, as a matrix of 8 by 8 halves of words.
    pub is_transposed: bool,
}

/// The row that a thread of the warp names to `ldmatrix`.
#[cube]
fn row_of(thread: usize, #[comptime] matrices: FourMatrices) -> usize {
    thread % 8 * comptime!(matrices.pitch)
        + thread / 8 % 2 * comptime!(matrices.to_second)
        + thread / 16 * comptime!(matrices.to_third)
}

/// Loads this thread's register of four matrices, which start at the word `first` for the whole warp.
#[cube]
pub fn load_matrices(
    memory: &[u32],
    first: usize,
    #[comptime] matrices: FourMatrices,
    #[comptime] instructions: Instructions,
) -> Sequence<u32> {
    let mut registers = Sequence::<u32>::new();
    if comptime!(instructions == Instructions::Cuda) {
        let row = first + row_of(UNIT_POS as usize % WARP, matrices);
        let address = shared_address(memory, row);
        let transpose = comptime!(if matrices.is_transposed { ".trans" } else { "" });
        let loaded: Vector<u32, Const<4>>;
        gpu_asm!(
            "ldmatrix.sync.aligned.m8n8.x4{transpose}.shared.b16 {loaded}, [{address}];",
            loaded = out(_) loaded, address = in(_) address,
            options(explicit_mem, reads_address_space shared)
        );
        #[unroll]
        for matrix in 0..4usize {
            registers.push(loaded.extract(matrix));
        }
    } else {
        #[unroll]
        for matrix in 0..4usize {
            if comptime!(matrices.is_transposed) {
                let low = half_of_row(memory, first, 8 * matrix + 2 * member(), matrices);
                let high = half_of_row(memory, first, 8 * matrix + 2 * member() + 1, matrices);
                registers.push(low | high << 16);
            } else {
                let row = first + row_of(8 * matrix + group(), matrices);
                registers.push(memory[row / 4 * 4 + member()]);
            }
        }
    }
    registers
}

/// The half of a word that this thread's group takes from the row that another thread names.
#[cube]
fn half_of_row(
    memory: &[u32],
    first: usize,
    thread: usize,
    #[comptime] matrices: FourMatrices,
) -> u32 {
    let row = first + row_of(thread, matrices);
    memory[row / 4 * 4 + group() / 2] >> (group() % 2 * 16) as u32 & 0xffff
}

/// Rounds a float32 to TensorFloat-32, with ties away from zero. A tensor core would cut it short.
#[cube]
pub fn round_to_tf32(bits: u32, #[comptime] instructions: Instructions) -> u32 {
    if comptime!(instructions == Instructions::Cuda) {
        let rounded: u32;
        gpu_asm!(
            "cvt.rna.tf32.f32 {rounded}, {bits};",
            rounded = out(_) rounded, bits = in(_) in_register::<u32>(bits), options(pure, nomem)
        );
        rounded
    } else {
        let is_number = !is_nan(f32::reinterpret(bits));
        select(is_number, (bits + 0x1000) & 0xffff_e000u32, bits)
    }
}

/// Multiplies each A fragment in `a` by each B fragment in `b`, and adds the results to `sums`, which
/// has those of the first A fragment first. All threads of the cube must call it.
#[cube]
pub fn multiply_fragments(
    memory: &mut [u32],
    a: &Sequence<u32>,
    b: &Sequence<u32>,
    sums: &mut Array<u32>,
    #[comptime] format: Format,
    #[comptime] instructions: Instructions,
) {
    if comptime!(instructions == Instructions::Cuda) {
        let columns = comptime!(b.len() / 2);
        #[unroll]
        for pair in 0..comptime!(a.len() / 4 * columns) {
            let mut left = Vector::<u32, Const<4>>::empty();
            let mut right = Vector::<u32, Const<2>>::empty();
            let mut old = Vector::<u32, Const<4>>::empty();
            #[unroll]
            for register in 0..4usize {
                left.insert(register, a[comptime!(pair / columns * 4 + register)]);
                old.insert(register, sums[4 * pair + register]);
            }
            #[unroll]
            for register in 0..2usize {
                right.insert(register, b[comptime!(pair % columns * 2 + register)]);
            }
            let name = comptime!(format.instruction().expect("float32 has no fragments"));
            let new: Vector<u32, Const<4>>;
            gpu_asm!(
                "mma.sync.aligned.{name} {new}, {left}, {right}, {old};",
                new = out(_) new, left = in(_) in_register::<Vector<u32, Const<4>>>(left), right = in(_) in_register::<Vector<u32, Const<2>>>(right), old = in(_) in_register::<Vector<u32, Const<4>>>(old),
                options(nomem)
            );
            #[unroll]
            for register in 0..4usize {
                sums[4 * pair + register] = new.extract(register);
            }
        }
    } else {
        imitate_multiplying(memory, a, b, sums, format);
    }
}

/// The stand-in for [`multiply_fragments`]. Each thread shows its registers to the others, and then
/// computes the sums that are its own.
#[cube]
fn imitate_multiplying(
    memory: &mut [u32],
    a: &Sequence<u32>,
    b: &Sequence<u32>,
    sums: &mut Array<u32>,
    #[comptime] format: Format,
) {
    let own = UNIT_POS as usize;
    let of_a = memory.len() - EXCHANGE_WORDS;
    let of_b = of_a + comptime!(a.len() * THREADS);
    barrier(Instructions::StandIn);
    #[unroll]
    for register in 0..a.len() {
        memory[of_a + register * THREADS + own] = a[register];
    }
    #[unroll]
    for register in 0..b.len() {
        memory[of_b + register * THREADS + own] = b[register];
    }
    barrier(Instructions::StandIn);

    let warp = own / WARP * WARP;
    let columns = comptime!(b.len() / 2);
    for at in 0..comptime!(a.len() * columns) {
        let pair = at / 4;
        let row = of_a + (pair / columns * 4 + at % 4 / 2) * THREADS + warp + 4 * group();
        let column = of_b + pair % columns * 2 * THREADS + warp + 4 * (2 * member() + at % 2);
        let mut sum = sums[at];
        #[unroll]
        for word in 0..8usize {
            let left = memory[row + comptime!(word / 4 * 2 * THREADS + word % 4)];
            let right = memory[column + comptime!(word / 4 * THREADS + word % 4)];
            sum = add_products(sum, left, right, format);
        }
        sums[at] = sum;
    }
}

/// Adds the products of the elements of two words to a sum.
#[cube]
fn add_products(sum: u32, left: u32, right: u32, #[comptime] format: Format) -> u32 {
    let mut total = sum;
    #[unroll]
    for element in 0..comptime!(format.per_word()) {
        if comptime!(format == Format::Bytes) {
            let shift = comptime!(8 * element as u32);
            total += (left >> shift & 0xff) * (right >> shift & 0xff);
        } else {
            let product = if comptime!(format == Format::Bf16) {
                unpack_bf16(left, element) * unpack_bf16(right, element)
            } else {
                f32::reinterpret(left) * f32::reinterpret(right)
            };
            total = u32::reinterpret(f32::reinterpret(total) + product);
        }
    }
    total
}
