//! CubeCL's errors, in words that say what to do.

use anyhow::{Error, anyhow};
use cubecl::server::{IoError, LaunchError, ServerError};
use qat_plan::OutOfMemory;

/// Turns an error of CubeCL's into one for the user. A lack of memory becomes an [`OutOfMemory`].
pub fn explain(error: &ServerError) -> Error {
    match error {
        ServerError::Unwritten { root, .. } => explain(root),
        ServerError::Several { errors, .. } if !errors.is_empty() => explain(&errors[0]),
        ServerError::Io(
            IoError::OutOfMemory { size, .. }
            | IoError::BufferTooBig { size, .. }
            | IoError::PageSizesExhausted { size, .. },
        ) => out_of_memory(&format!(
            ", when asked for {} MiB more",
            size.div_ceil(1 << 20)
        )),
        // A buffer whose allocation failed is not found when it is used.
        ServerError::Launch(LaunchError::OutOfMemory { .. })
        | ServerError::Io(IoError::NotFound { .. }) => out_of_memory(""),
        // On Linux the driver is given machine code, which does not have this problem.
        _ if error.to_string().contains("UNSUPPORTED_PTX_VERSION") => {
            anyhow!(
                "NVRTC is newer than the NVIDIA driver; update the driver, or use an \
                 older CUDA toolkit"
            )
        }
        _ => {
            let cause = first_lines(&error.to_string());
            anyhow!(
                "the GPU failed ({cause}); `qat selftest` checks it, and the device cpu \
                 always works"
            )
        }
    }
}

/// Returns the start of one of CubeCL's messages, on one line. The rest is a backtrace or a kernel's
/// whole source.
pub fn first_lines(message: &str) -> String {
    let lines = message
        .lines()
        .map(str::trim)
        .take_while(|line| !["Backtrace:", "[Source]"].contains(line));
    let telling = lines.filter(|line| !["", "Caused by:"].contains(line));
    telling.take(8).collect::<Vec<_>>().join(" ")
}

fn out_of_memory(detail: &str) -> Error {
    OutOfMemory(format!("the GPU ran out of memory{detail}")).into()
}
