//! Conversions between burn's arrays and the buffers that our kernels take.

use anyhow::Result;
use burn_backend::{BoolDType, DType, Shape};
use burn_cubecl::CubeBackend;
use burn_cubecl::tensor::CubeTensor;
use cubecl::bytes::Bytes;
use cubecl::server::Handle;
use qat_graph::Tensor;
use qat_kernels_gpu::{Storage, View};
use qat_plan::chain::Kind;

use super::engine::GpuEngine;
use super::errors::explain;
use super::traffic::{self, Event};
use crate::array::Array;

/// An array on a GPU.
pub type GpuArray = Array<CubeBackend>;

/// The size of an empty tensor's buffer. A kernel's binding must hold one of the vectors that it
/// would load.
const MIN_BYTES: usize = 128;

/// The size from which CubeCL no longer copies an upload to pinned memory by itself.
const UNPINNED_BYTES: usize = 100 << 20;

/// The tensor inside an array of any kind.
pub fn of(array: &GpuArray) -> &CubeTensor {
    let (Array::Float(tensor) | Array::Int(tensor) | Array::Bool(tensor)) = array;
    tensor
}

/// Whether an array holds floats, integers or booleans.
pub fn kind(array: &GpuArray) -> Kind {
    match array {
        Array::Float(_) => Kind::Float,
        Array::Int(_) => Kind::Int,
        Array::Bool(_) => Kind::Bool,
    }
}

/// An array as our kernels take it.
fn view(array: &GpuArray) -> View<'_> {
    let tensor = of(array);
    View {
        handle: &tensor.handle,
        storage: Storage::plain(kind(array)),
        start: 0,
        shape: tensor.meta.shape().to_vec(),
        strides: tensor.meta.strides().to_vec(),
    }
}

/// The number of 32-bit words in one element.
pub fn words(kind: Kind) -> usize {
    if kind == Kind::Int { 2 } else { 1 }
}

/// The size of the buffer for a dense tensor.
pub fn byte_count(kind: Kind, shape: &[usize]) -> usize {
    if shape.contains(&0) {
        MIN_BYTES
    } else {
        4 * words(kind) * shape.iter().product::<usize>()
    }
}

/// Tells where an array lies, without keeping it alive. No later allocation has the same.
#[derive(Clone, Debug, PartialEq)]
pub struct Address {
    /// The allocation that it is a part of.
    pub allocation: Allocation,
    offset: u64,
    strides: Vec<usize>,
}

/// A number that identifies an allocation on the device.
pub type Allocation = usize;

/// The allocation that a handle points into.
pub fn allocation(handle: &Handle) -> Allocation {
    handle.memory.descriptor().id.value
}

/// Where an array lies.
pub fn address(array: &GpuArray) -> Address {
    let tensor = of(array);
    let handle = &tensor.handle;
    let shape = tensor.meta.shape();
    let strides = shape
        .iter()
        .zip(tensor.meta.strides().iter())
        .filter(|(size, _)| **size != 1)
        .map(|(_, stride)| *stride)
        .collect();
    Address {
        allocation: allocation(handle),
        offset: handle.offset_start.unwrap_or(0),
        strides,
    }
}

/// A tensor's bytes as the device stores them.
pub fn bytes(tensor: Tensor) -> Bytes {
    match Kind::of(tensor.dtype()) {
        Kind::Float => Bytes::from_elems(tensor.into_f32()),
        Kind::Int => Bytes::from_elems(tensor.to_i64().into_owned()),
        Kind::Bool => Bytes::from_elems(
            tensor
                .to_i64()
                .iter()
                .map(|&flag| flag as u32)
                .collect::<Vec<_>>(),
        ),
    }
}

/// Waits for the device, and copies an array to the host as float32 or int64.
pub fn download(array: GpuArray) -> Result<Tensor> {
    let kind = kind(&array);
    let shape = array.shape();
    if shape.contains(&0) {
        return Ok(Tensor::from_f32(&shape, Vec::new()));
    }
    traffic::count_readback(byte_count(kind, &shape));
    let tensor = burn_cubecl::kernel::into_contiguous(of(&array).clone());
    let bytes = tensor
        .client
        .read_one(tensor.handle)
        .map_err(|error| explain(&error))?;
    let bytes = &bytes[..byte_count(kind, &shape)];
    Ok(match kind {
        Kind::Float => Tensor::from_f32(&shape, bytemuck::pod_collect_to_vec(bytes)),
        Kind::Int => Tensor::from_i64(&shape, bytemuck::pod_collect_to_vec(bytes)),
        Kind::Bool => Tensor::from_i64(
            &shape,
            bytes
                .chunks(4)
                .map(|word| (word != [0; 4]).into())
                .collect(),
        ),
    })
}

impl GpuEngine {
    /// A dense array on this memory.
    pub fn array(&self, kind: Kind, shape: &[usize], handle: Handle) -> GpuArray {
        let shape = if shape.is_empty() {
            Shape::from([1])
        } else {
            Shape::from(shape.to_vec())
        };
        let tensor = |dtype| {
            CubeTensor::new_contiguous(
                self.gpu.client().clone(),
                self.device.clone(),
                shape,
                handle,
                dtype,
            )
        };
        match kind {
            Kind::Float => Array::Float(tensor(DType::F32)),
            Kind::Int => Array::Int(tensor(DType::I64)),
            Kind::Bool => Array::Bool(tensor(DType::Bool(BoolDType::U32))),
        }
    }

    /// A dense array on new memory, whose values may be anything.
    pub fn allocate(&self, kind: Kind, shape: &[usize]) -> GpuArray {
        self.array(
            kind,
            shape,
            self.gpu.client().empty(byte_count(kind, shape)),
        )
    }

    /// Uploads bytes to a buffer.
    pub fn write(&self, handle: &Handle, bytes: Bytes) {
        if !bytes.is_empty() {
            traffic::count(Event::Upload);
            self.gpu.client().write(handle, bytes);
        }
    }

    /// Uploads bytes that every step brings anew. On CUDA they go through pinned memory, from which
    /// the GPU fetches them while the host goes on.
    ///
    /// [`GpuEngine::write`] does that too, unless they are large. That suits weights, as CubeCL keeps
    /// what it has pinned.
    pub fn write_pinned(&self, handle: &Handle, mut bytes: Bytes) {
        if bytes.len() >= UNPINNED_BYTES {
            self.gpu.client().staging([&mut bytes].into_iter(), false);
        }
        self.write(handle, bytes);
    }

    /// Waits for the device, and copies a whole buffer to the host.
    pub fn read<T: bytemuck::Pod>(&self, handle: &Handle) -> Result<Vec<T>> {
        let size = handle.size_in_used() as usize;
        traffic::count_readback(size);
        let bytes = self.gpu.client().read_one(handle.clone());
        let bytes = bytes.map_err(|error| explain(&error))?;
        Ok(bytemuck::pod_collect_to_vec(&bytes[..size]))
    }

    /// Copies one array into another, which is dense and has the same number of elements.
    pub fn copy(&self, from: &GpuArray, to: &GpuArray) {
        let shape = from.shape();
        if !shape.contains(&0) && address(from) != address(to) {
            self.gpu.copy(view(from), &of(to).handle);
        }
    }

    /// The array itself if it is dense, and otherwise a dense copy.
    /// burn transposes and broadcasts by strides, and pads the rows of what it allocates on CUDA.
    pub fn dense(&self, array: GpuArray) -> GpuArray {
        let View { shape, strides, .. } = view(&array);
        let is_dense = |axis: usize| {
            shape[axis] == 1 || strides[axis] == shape[axis + 1..].iter().product::<usize>()
        };
        if shape.contains(&0) || (0..shape.len()).all(is_dense) {
            return array;
        }
        let dense = self.allocate(kind(&array), &shape);
        self.copy(&array, &dense);
        dense
    }
}
