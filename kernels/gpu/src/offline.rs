//! Writes the CUDA C++ of kernels for NVIDIA GPUs that are not there.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use cubecl::ir::features::{Plane, TypeUsage};
use cubecl::ir::nvidia::SmArch;
use cubecl::ir::{DeviceProperties, ElemType, FloatKind, TargetProperties};
use cubecl::prelude::*;
use cubecl::{Compiler, CubeKernel, define_kernel};
use cubecl_cpp::cuda::arch::CudaArchitecture;
use cubecl_cpp::cuda::mma::CudaCmmaCompiler;
use cubecl_cpp::shared::{CompilationOptions, CppSupportedFeatures, register_wmma_features};
use cubecl_cuda::{CudaCompilationOptions, CudaCompiler, CudaRuntime};

/// Takes the launches of a [`Gpu`](crate::gpu::Gpu) in place of its device, and keeps each distinct
/// kernel.
pub struct Collector {
    /// The architectures to compile for, such as 80 for `sm_80`.
    architectures: Vec<u32>,
    /// The Rust path of each kernel so far, by its architecture and its variant.
    seen: Mutex<HashMap<(u32, KernelId), &'static str>>,
    /// The kernels that have not been taken yet.
    kernels: Mutex<Vec<Collected>>,
}

/// One variant of a kernel, for one architecture.
pub struct Collected {
    /// The architecture's number, such as 80 for `sm_80`.
    pub architecture: u32,
    kernel: Box<dyn CubeKernel>,
}

impl Collector {
    /// A collector for these architectures, such as 80 for `sm_80`.
    pub fn new(architectures: &[u32]) -> Arc<Self> {
        Arc::new(Self {
            architectures: architectures.to_vec(),
            seen: Mutex::default(),
            kernels: Mutex::default(),
        })
    }

    /// Takes a launch. `create` makes its kernel for the properties of one architecture.
    pub(crate) fn add(
        &self,
        client: &Client,
        create: impl Fn(Arc<DeviceProperties>, Arc<TargetProperties>) -> Box<dyn CubeKernel>,
    ) {
        let mut seen = self.seen.lock().unwrap_or_else(PoisonError::into_inner);
        let mut kernels = self.kernels.lock().unwrap_or_else(PoisonError::into_inner);
        for &architecture in &self.architectures {
            let target = <CudaRuntime as cubecl::__private::Runtime>::target_properties();
            let kernel = create(
                Arc::new(properties(client.properties(), architecture)),
                Arc::new(target),
            );
            if seen
                .insert((architecture, kernel.id()), kernel.name())
                .is_none()
            {
                kernels.push(Collected {
                    architecture,
                    kernel,
                });
            }
        }
    }

    /// The Rust paths of all kernels so far.
    pub fn names(&self) -> Vec<&'static str> {
        self.seen
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .values()
            .copied()
            .collect()
    }

    /// The kernels that are new since the last call.
    pub fn take(&self) -> Vec<Collected> {
        std::mem::take(&mut self.kernels.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Collected {
    /// The kernel's name, with the values that it is compiled for.
    pub fn describe(&self) -> String {
        format!("{:?}", self.kernel.id())
    }

    /// The kernel as CUDA C++.
    pub fn source(&self) -> Result<String> {
        let is_hopper = self.architecture >= 90;
        let supports_features = CppSupportedFeatures {
            fast_math: true,
            dp4a: true,
            grid_constants: true,
            fast_tanh: true,
            clusters: is_hopper,
            elect_sync: is_hopper,
        };
        let cpp = CompilationOptions {
            warp_size: 32,
            supports_features,
            ..Default::default()
        };
        let options = CudaCompilationOptions {
            cpp,
            arch: Some(SmArch::new(self.architecture, true)),
            ptx_version: None,
        };
        Ok(CudaCompiler::default()
            .compile(define_kernel(&*self.kernel)?, &options)?
            .to_string())
    }
}

/// What CubeCL's CUDA runtime would report, as far as our kernels ask.
fn properties(template: &DeviceProperties, version: u32) -> DeviceProperties {
    let mut properties = template.clone();
    properties.features = Default::default();
    properties.hardware.plane_size_min = 32;
    properties.hardware.plane_size_max = 32;
    cubecl_cpp::register_supported_types(&mut properties);
    properties.register_type_usage(ElemType::Float(FloatKind::TF32), TypeUsage::Conversion);
    properties.features.plane.insert(Plane::Ops);
    properties.features.memory_reinterpret = true;
    properties.features.alignment = true;
    let architecture = CudaArchitecture {
        version,
        tensor_cores: true,
    };
    register_wmma_features(
        CudaCmmaCompiler::Cpp.supported_cmma_combinations(&architecture),
        &mut properties,
    );
    properties
}
