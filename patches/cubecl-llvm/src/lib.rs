//! Stands in for `cubecl-llvm`, whose build script downloads LLVM.
//!
//! `cubecl-cuda` depends on that crate even when, as here, it compiles kernels with NVRTC. It then
//! uses only the names below, and never calls the compiler.

#![cfg(feature = "nvptx")]

use cubecl_core::ir::nvidia::SmArch;
use cubecl_runtime::compiler::CompilationError;
use cubecl_runtime::kernel::{BufferIOAttr, KernelDefinition};

/// The compiler's target for NVIDIA GPUs.
pub mod nvptx {
    /// The versions of PTX, NVIDIA's assembly language.
    pub mod ptx_version {
        /// A version of PTX. NVRTC chooses the version, so there is never one.
        #[derive(Clone, Copy, Debug)]
        pub enum PtxVersion {}

        impl PtxVersion {
            /// The newest version that a driver takes, which here is always `None`.
            pub fn for_driver(_: i32) -> Option<Self> {
                None
            }
        }

        impl std::fmt::Display for PtxVersion {
            fn fmt(&self, _: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                match *self {}
            }
        }
    }
}

/// What the compiler's targets share.
pub mod shared {
    /// The features of a device that the compiler can generate code for.
    pub mod lowered_features {
        /// A family of GPUs.
        pub enum GpuTarget {
            /// NVIDIA's GPUs.
            Nvptx,
        }

        /// Removes the features that the compiler lacks, which here does nothing.
        pub fn restrict_features(_: &mut cubecl_core::ir::DeviceProperties, _: GpuTarget) {}
    }
}

/// What the compiler generates code for.
#[derive(Clone, Debug)]
pub enum LlvmTarget {
    /// NVIDIA's GPUs.
    Nvptx,
}

/// The options of a compilation, which `cubecl-cuda` fills in.
#[derive(Default)]
pub struct PlironOptions {
    /// The architecture for a target other than NVIDIA's.
    pub arch: Option<()>,
    /// The NVIDIA architecture.
    pub sm_arch: Option<SmArch>,
    /// The version of PTX to write.
    pub ptx_version: Option<nvptx::ptx_version::PtxVersion>,
    /// Whether a kernel's scalars are passed as grid constants.
    pub grid_constants: bool,
}

/// A compiled kernel.
#[derive(Debug)]
pub struct NvptxModule {
    /// Its PTX, as a C string.
    pub ptx: Vec<std::ffi::c_char>,
    /// The name of its function.
    pub entrypoint: String,
    /// Its intermediate form, as text.
    pub ir: String,
    /// The bytes of shared memory that it needs.
    pub shared_memory_size: usize,
    /// Whether it reads or writes each buffer.
    pub io: Vec<BufferIOAttr>,
}

/// The result of a compilation.
#[non_exhaustive]
pub enum PlironArtifact {
    /// A kernel for an NVIDIA GPU.
    NvptxCode(NvptxModule),
}

/// The compiler, which refuses every kernel.
#[derive(Clone, Debug)]
pub struct PlironCompiler {
    /// What it would generate code for.
    pub target: LlvmTarget,
}

impl PlironCompiler {
    /// Fails, saying how to compile with NVRTC instead.
    pub fn compile(
        &mut self,
        _: KernelDefinition,
        _: &PlironOptions,
    ) -> Result<PlironArtifact, CompilationError> {
        let reason = "this build has no LLVM; enable cubecl's feature cuda-cpp".into();
        Err(CompilationError::Generic {
            reason,
            backtrace: Default::default(),
        })
    }

    /// The extension for files of its output.
    pub fn extension(&self) -> &'static str {
        "ll"
    }

    /// The name of its output's language.
    pub fn lang_tag(&self) -> &'static str {
        "llvm"
    }
}
