//! Writes the CUDA C++ of kernels for NVIDIA GPUs that are not there.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use cubecl::ir::features::Plane;
use cubecl::ir::nvidia::SmArch;
use cubecl::ir::{DeviceProperties, TargetProperties};
use cubecl::prelude::*;
use cubecl::{Compiler, CubeKernel, define_kernel};
use cubecl_cpp::shared::{CompilationOptions, CppSupportedFeatures};
use cubecl_cuda::{CudaCompilationOptions, CudaCompiler, CudaRuntime};

use crate::work::Work;

/// Takes the launches of a [`Gpu`](crate::gpu::Gpu) in place of its device, and keeps each distinct
/// kernel.
pub struct Collector {
    /// The architectures to compile for, such as 80 for `sm_80`.
    architectures: Vec<u32>,
    /// The Rust path of each kernel so far, by its architecture and its variant.
    seen: Mutex<HashMap<(u32, KernelId), &'static str>>,
    /// The kernels that have not been taken yet.
    kernels: Mutex<Vec<Collected>>,
    /// The work that has not been taken yet.
    work: Mutex<Work>,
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
            work: Mutex::default(),
        })
    }

    /// Takes a launch. `create` makes its kernel for the properties of one architecture.
    pub(crate) fn add(
        &self,
        client: &Client,
        create: impl Fn(Arc<DeviceProperties>, Arc<TargetProperties>) -> Box<dyn CubeKernel>,
    ) {
        self.count(Work {
            launches: 1,
            ..Work::default()
        });
        let mut seen = self.seen.lock().unwrap_or_else(PoisonError::into_inner);
        let mut kernels = self.kernels.lock().unwrap_or_else(PoisonError::into_inner);
        for &architecture in &self.architectures {
            let target = <CudaRuntime as cubecl::__private::Runtime>::target_properties();
            let kernel = create(Arc::new(properties(client.properties())), Arc::new(target));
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

    /// Adds to the count of work.
    pub(crate) fn count(&self, work: Work) {
        *self.work.lock().unwrap_or_else(PoisonError::into_inner) += work;
    }

    /// The work of the launches since the last call.
    pub fn take_work(&self) -> Work {
        std::mem::take(&mut self.work.lock().unwrap_or_else(PoisonError::into_inner))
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
    /// The name of the kernel's function.
    pub fn name(&self) -> &'static str {
        self.kernel.name().rsplit("::").nth(1).unwrap_or_default()
    }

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
fn properties(template: &DeviceProperties) -> DeviceProperties {
    let mut properties = template.clone();
    properties.features = Default::default();
    properties.hardware.plane_size_min = 32;
    properties.hardware.plane_size_max = 32;
    cubecl_cpp::register_supported_types(&mut properties);
    properties.features.plane.insert(Plane::Ops);
    properties.features.memory_reinterpret = true;
    properties.features.alignment = true;
    properties
}
