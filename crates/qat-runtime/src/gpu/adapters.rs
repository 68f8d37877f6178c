//! Finds GPUs, and opens one. CubeCL panics on a device that is absent or lacks something, so all
//! is probed first.

use anyhow::{Result, ensure};
use burn_cubecl::CubeDevice;
use cubecl::ir::{ElemType, FloatKind, IntKind};
use cubecl::prelude::Client;
use qat_kernels_gpu::{Format, Gpu, Instructions, MIN_SHARED_BYTES, Traits};

use super::engine::GpuEngine;
use super::exclusive;
use crate::device::{Device, Precision};

/// The most threads that a processor of an NVIDIA GPU runs at once.
const THREADS_PER_PROCESSOR: usize = 2048;
/// A guess at the threads that keep a GPU busy, as wgpu does not tell. It suits a mid-range card.
const WGPU_THREADS: usize = 1 << 16;
/// The same guess for a software adapter on a few CPU cores.
const SOFTWARE_THREADS: usize = 1 << 11;
/// The fewest buffers that a kernel must be able to bind: those of the smallest chain, a FakeQuant
/// gradient, and those that every chain binds.
const MIN_BINDINGS: u32 = 8;
/// The variable that has every kernel check its accesses.
const CHECKED_VARIABLE: &str = "QAT_GPU_CHECKED";
/// The variable that has wgpu run CUDA's kernels, with stand-ins for their instructions.
const STAND_IN_VARIABLE: &str = "QAT_GPU_STAND_IN";

/// The traits of NVIDIA's H100.
pub const H100: Traits = Traits {
    instructions: Instructions::Cuda,
    has_tensor_cores: true,
    shared_bytes: 227 << 10,
    is_checked: false,
    threads: 132 * THREADS_PER_PROCESSOR,
};

/// The traits with which wgpu runs the kernels of an H100 that has so many threads.
pub fn stand_in(threads: usize, is_checked: bool) -> Traits {
    Traits {
        instructions: Instructions::StandIn,
        is_checked,
        threads,
        ..H100
    }
}

fn is_set(variable: &str) -> bool {
    std::env::var_os(variable).is_some_and(|value| value == "1")
}

/// A GPU that has been found, but not opened.
#[derive(Clone, Debug)]
pub struct Adapter {
    /// Its name as the option `device` takes it, such as `cuda:0`.
    pub id: String,
    /// Whether it only emulates a GPU, on the CPU.
    pub is_software: bool,
    device: CubeDevice,
}

/// Lists NVIDIA's GPUs by their index. The list is empty without a driver or a GPU.
#[cfg(feature = "cuda")]
pub fn cuda_adapters() -> Result<Vec<Adapter>> {
    let adapter = |index| {
        Ok(Adapter {
            id: format!("cuda:{index}"),
            is_software: false,
            device: CubeDevice::cuda(index)?,
        })
    };
    (0..super::cuda::device_count()?).map(adapter).collect()
}

/// The best adapter that wgpu finds, if it finds any.
#[cfg(feature = "wgpu")]
pub fn wgpu_adapter() -> Option<Adapter> {
    use cubecl::device::WgpuDeviceKind::{Cpu, DiscreteGpu, IntegratedGpu, Other, VirtualGpu};

    let kinds = [
        DiscreteGpu(0),
        IntegratedGpu(0),
        VirtualGpu(0),
        Other(0),
        Cpu,
    ];
    let found = CubeDevice::enumerate_all();
    kinds.into_iter().find_map(|kind| {
        let device = CubeDevice::Wgpu(kind.clone().into());
        found.contains(&device).then(|| Adapter {
            id: "wgpu".into(),
            is_software: kind == Cpu,
            device,
        })
    })
}

impl Adapter {
    /// Opens the GPU. Without tensor cores, any precision gives float32. `None` takes TF32 where
    /// there are some.
    pub fn open(&self, precision: Option<Precision>) -> Result<Device> {
        exclusive(|| Ok(self.device_on(self.engine(precision)?)))
    }

    /// Opens the GPU with other traits than its own, which it must be able to live up to.
    pub fn open_as(&self, traits: Traits, precision: Precision) -> Result<Device> {
        exclusive(|| {
            let gpu = Gpu::new(self.client()?, traits);
            Ok(self.device_on(self.engine_on(gpu, Some(precision))))
        })
    }

    /// Opens a device that allocates here, but chooses kernels as a GPU with these traits would,
    /// and hands them to `collector` in place of running them. Its results mean nothing.
    #[cfg(feature = "cuda")]
    pub fn open_offline(
        &self,
        traits: Traits,
        precision: Precision,
        collector: &std::sync::Arc<qat_kernels_gpu::offline::Collector>,
    ) -> Result<Device> {
        exclusive(|| {
            let gpu = Gpu::collecting(self.client()?, traits, collector);
            // Otherwise only a failed capture and a NaN launch these kernels.
            gpu.vouch_for(&[]);
            gpu.forget_need_for_floats();
            Ok(self.device_on(self.engine_on(gpu, Some(precision))))
        })
    }

    /// Starts the device, and makes an engine with the traits that it reports.
    pub(super) fn engine(&self, precision: Option<Precision>) -> Result<GpuEngine> {
        let client = self.client()?;
        let properties = client.properties();
        let is_cuda = matches!(self.device, CubeDevice::Cuda(_));
        let processors = properties
            .hardware
            .num_streaming_multiprocessors
            .map(|count| count as usize);
        let guess = if self.is_software {
            SOFTWARE_THREADS
        } else {
            WGPU_THREADS
        };
        let takes = |kind| {
            let mut known = properties.features.matmul.mma.iter();
            known.any(|mma| mma.a_type == ElemType::Float(kind))
        };
        let mut traits = Traits {
            instructions: if is_cuda {
                Instructions::Cuda
            } else {
                Instructions::Portable
            },
            has_tensor_cores: is_cuda && takes(FloatKind::TF32) && takes(FloatKind::BF16),
            shared_bytes: properties.hardware.max_shared_memory_size,
            is_checked: is_set(CHECKED_VARIABLE),
            threads: processors.map_or(guess, |count| count * THREADS_PER_PROCESSOR),
        };
        if !is_cuda && is_set(STAND_IN_VARIABLE) {
            traits = stand_in(traits.threads, traits.is_checked);
        }
        Ok(self.engine_on(Gpu::new(client, traits), precision))
    }

    /// An engine on this queue, with the tensor cores that the precision allows.
    fn engine_on(&self, gpu: Gpu, precision: Option<Precision>) -> GpuEngine {
        let format = match precision {
            _ if !gpu.traits().has_tensor_cores => Format::Float32,
            Some(Precision::F32 | Precision::Int16) => Format::Float32,
            Some(Precision::Tf32) | None => Format::Tf32,
            Some(Precision::Bf16) => Format::Bf16,
        };
        GpuEngine::new(gpu, self.device.clone(), format)
    }

    /// Wraps an engine as a device that is named after this adapter.
    fn device_on(&self, engine: GpuEngine) -> Device {
        let precision = match engine.backward_format {
            Format::Tf32 => Precision::Tf32,
            Format::Bf16 => Precision::Bf16,
            Format::Bytes | Format::Float32 => Precision::F32,
        };
        Device::new(
            format!(
                "{} ({})",
                self.id,
                engine.gpu.client().properties().identity.name
            ),
            precision,
            engine,
        )
    }

    /// Starts the device, and returns its client if it can run our kernels.
    fn client(&self) -> Result<Client> {
        self.probe()?;
        let client = self.device.client();
        let properties = client.properties();
        let name = &properties.identity.name;
        ensure!(
            properties.supports_type(ElemType::Int(IntKind::I64)),
            "{name} has no 64-bit integers, which we need"
        );
        let bindings = properties.hardware.max_bindings;
        ensure!(
            bindings >= MIN_BINDINGS,
            "{name} binds {bindings} buffers to a kernel, and we need {MIN_BINDINGS}"
        );
        let shared_bytes = properties.hardware.max_shared_memory_size;
        ensure!(
            shared_bytes >= MIN_SHARED_BYTES,
            "{name} has {shared_bytes} bytes of shared memory, and we need {MIN_SHARED_BYTES}"
        );
        Ok(client)
    }

    /// Starts the device in a way that can fail.
    fn probe(&self) -> Result<()> {
        static STARTED: parking_lot::Mutex<Vec<CubeDevice>> = parking_lot::Mutex::new(Vec::new());
        let mut started = STARTED.lock();
        match &self.device {
            device if started.contains(device) => return Ok(()),
            #[cfg(feature = "cuda")]
            CubeDevice::Cuda(device) => super::cuda::prepare(device.index)?,
            #[cfg(feature = "wgpu")]
            CubeDevice::Wgpu(device) => {
                use cubecl::wgpu::{
                    AutoGraphicsApi, RuntimeOptions, WgpuInitError, try_init_setup,
                };
                match try_init_setup::<AutoGraphicsApi>(device, RuntimeOptions::try_default()?) {
                    // The program that we are part of may use CubeCL too.
                    Ok(_) | Err(WgpuInitError::Registration { .. }) => {}
                    Err(error) => return Err(error.into()),
                }
            }
            _ => {}
        }
        started.push(self.device.clone());
        Ok(())
    }
}
