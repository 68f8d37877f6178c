//! The interface of sliced kernels: a step's operands and results as slices, wherever they lie.

use anyhow::Result;
use burn_backend::DType;
use burn_flex::{Flex, FlexTensor};
use qat_graph::Tensor;
use qat_plan::memory::{Element, Memory};
use qat_plan::{Slot, Step};

use super::Cpu;
use crate::array::Array;
use crate::buffer::Buffer;
use crate::engine::Engine;

/// A kernel that reads and writes slices.
pub struct SlicedKernel {
    /// Computes the step.
    pub run: SlicedRun,
    /// The multiply-adds that the plain algorithm would need, for the profiler.
    pub multiply_adds: usize,
}

/// The function of a [`SlicedKernel`].
pub type SlicedRun = Box<dyn Fn(StepSlices) -> Result<Outcome> + Send + Sync>;

/// How a step ended, short of an error.
pub enum Outcome {
    /// The results are written.
    Done,
    /// A layer's results are written, by the method of this name.
    DoneBy(&'static str),
    /// A value cannot be stored as quantized levels, so the run must start again with floats.
    NeedsFloats,
}

/// The values outside the arena, by their slots. Most slots are empty, so a box keeps the list
/// small.
pub type StoredSlots = [Option<Box<Stored>>];

/// A value outside the arena.
#[derive(Clone)]
pub enum Stored {
    /// An input that is read where the caller has it.
    Host(Tensor),
    /// A tensor of burn's, or from the pool.
    Array(Array<Flex>),
}

impl Stored {
    /// Takes an input of a run. A host tensor whose elements our kernels can read is not copied.
    pub fn of_buffer(buffer: Buffer, engine: &Cpu) -> Result<Self> {
        use qat_graph::DType::{Bool, Float32, Int64};
        if buffer.own_array(engine).is_some() || ![Float32, Int64, Bool].contains(&buffer.dtype()) {
            return buffer.into_array(engine).map(Self::Array);
        }
        buffer.into_host().map(Self::Host)
    }

    /// The value as burn's operators take it.
    pub fn into_array(self, engine: &Cpu) -> Array<Flex> {
        match self {
            Self::Host(tensor) => engine.upload(tensor),
            Self::Array(array) => array,
        }
    }

    /// Copies the value if its elements are not contiguous.
    /// burn's results may be views with any strides.
    pub fn make_dense(&mut self) {
        if let Self::Array(Array::Float(tensor) | Array::Int(tensor) | Array::Bool(tensor)) = self
            && tensor.layout().contiguous_offsets().is_none()
        {
            *tensor = tensor.to_contiguous();
        }
    }

    /// The bytes of a dense value.
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Host(tensor) => tensor.bytes(),
            Self::Array(Array::Float(tensor) | Array::Int(tensor) | Array::Bool(tensor)) => {
                let (start, end) = tensor.layout().contiguous_offsets().unwrap_or_default();
                let size = tensor.dtype().size();
                &tensor.bytes()[start * size..end * size]
            }
        }
    }
}

/// The memory that one call of a sliced kernel reads and writes.
pub struct StepSlices<'a> {
    /// Everything that the kernel may read.
    pub operands: OperandSlices<'a>,
    /// The bytes of each result, in the step's order.
    pub results: Vec<&'a mut [u8]>,
}

/// Read access to every live value but the results of the current step.
pub struct OperandSlices<'a> {
    memory: &'a Memory,
    stored: &'a StoredSlots,
    /// The parts of the arena between the results, each with its offset.
    gaps: Vec<(usize, &'a [u8])>,
}

impl<'a> StepSlices<'a> {
    /// Splits the arena into the step's results and the rest.
    /// `outside` has a tensor for each result that is not in the arena.
    pub fn new(
        memory: &'a Memory,
        step: &Step,
        stored: &'a StoredSlots,
        mut arena: &'a mut [u8],
        outside: &'a mut [(Slot, FlexTensor)],
    ) -> Self {
        let mut results: Vec<(Slot, &mut [u8])> = outside
            .iter_mut()
            .map(|(slot, tensor)| (*slot, bytes_mut(tensor)))
            .collect();
        let mut inside: Vec<_> = step
            .results
            .iter()
            .filter_map(|&slot| Some((memory.offsets[slot]?, slot)))
            .collect();
        inside.sort_unstable();
        let mut gaps = Vec::new();
        let mut passed = 0;
        for (offset, slot) in inside {
            let (gap, rest) = arena.split_at_mut(offset - passed);
            let (result, rest) = rest.split_at_mut(memory.views[slot].bytes());
            gaps.push((passed, &*gap));
            arena = rest;
            passed = offset + result.len();
            results.push((slot, result));
        }
        gaps.push((passed, arena));
        results.sort_by_key(|(slot, _)| step.results.iter().position(|result| result == slot));
        Self {
            operands: OperandSlices {
                memory,
                stored,
                gaps,
            },
            results: results.into_iter().map(|(_, bytes)| bytes).collect(),
        }
    }
}

/// The whole storage of a tensor, as bytes.
fn bytes_mut(tensor: &mut FlexTensor) -> &mut [u8] {
    match tensor.dtype() {
        DType::F32 => bytemuck::cast_slice_mut(tensor.storage_mut::<f32>()),
        DType::I64 => bytemuck::cast_slice_mut(tensor.storage_mut::<i64>()),
        _ => tensor.storage_mut::<u8>(),
    }
}

impl<'a> OperandSlices<'a> {
    /// The storage that a value is a view of, from the value's first element on.
    pub fn bytes(&self, slot: Slot) -> &'a [u8] {
        let view = &self.memory.views[slot];
        &self.storage(view.storage)[view.element.bytes(view.part_start.unwrap_or(0))..]
    }

    fn storage(&self, storage: Slot) -> &'a [u8] {
        let Some(offset) = self.memory.offsets[storage] else {
            return self.stored[storage]
                .as_ref()
                .expect("an operand is alive")
                .bytes();
        };
        let (start, gap) = self
            .gaps
            .iter()
            .rfind(|(start, _)| *start <= offset)
            .expect("the first gap starts at 0");
        &gap[offset - start..][..self.memory.views[storage].bytes()]
    }

    /// Like [`Self::bytes`], as elements of type `T`.
    pub fn get<T: bytemuck::Pod>(&self, slot: Slot) -> &'a [T] {
        bytemuck::cast_slice(self.bytes(slot))
    }

    /// Fills `numbers` from a vector of integers or floats. A scalar is repeated.
    pub fn read_numbers(&self, slot: Slot, numbers: &mut [f32]) {
        let view = &self.memory.views[slot];
        let stride = view
            .shape
            .iter()
            .zip(&view.strides)
            .find(|(size, _)| **size != 1)
            .map_or(0, |(_, stride)| *stride);
        let numbers = numbers.iter_mut().enumerate();
        match view.element {
            Element::Int => {
                let given = self.get::<i64>(slot);
                numbers.for_each(|(at, number)| *number = given[at * stride] as f32);
            }
            _ => {
                let given = self.get::<f32>(slot);
                numbers.for_each(|(at, number)| *number = given[at * stride]);
            }
        }
    }
}
