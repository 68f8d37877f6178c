//! Finds NVRTC and CUDA's headers wherever a toolkit or NVIDIA's Python wheels have put them, and
//! has CubeCL compile its kernels with those.
//!
//! | Module | Does |
//! |---|---|
//! | `search` | Lists the libraries and the headers on this machine |
//! | `library` | Calls one NVRTC library |
//! | `compiler` | Chooses among them for a GPU, and keeps the compiled kernels on disk |
//! | `bridge` | Answers CubeCL's calls to NVRTC with that compiler |
//! | `stub` | Writes the library through which those calls arrive |
//!
//! Internal to `qat`: this crate has no stable API.

#![cfg(target_os = "linux")]
#![allow(unsafe_code, reason = "it loads, calls and stands in for a C library")]

mod bridge;
mod compiler;
mod library;
mod registers;
mod search;
mod stub;

pub use bridge::serve;
pub use compiler::{Compiler, Target};
pub use library::{Compiled, Version};
pub use search::Places;
