//! Keeps a kernel's values in registers.
//!
//! CubeCL tells the assembler only the size of a block. The assembler then guesses how many blocks
//! should fit a processor, and spills registers to reach its guess, or else takes up to 255.

use std::ffi::{CStr, CString};

use anyhow::Result;

use crate::library::{Compiled, Nvrtc};

/// The most registers that a thread should take. With more, a processor holds fewer than twelve warps.
const MAX_REGISTERS: usize = 168;
/// The limits to try. With each, one block of 256 threads fewer fits a processor.
const LIMITS: [usize; 6] = [40, 48, 64, 80, 128, MAX_REGISTERS];
/// How CubeCL marks a kernel for blocks of 256 threads. The mark overrides a limit.
const LAUNCH_BOUNDS: &str = "__launch_bounds__(256)";

/// Compiles a kernel. If it spills or takes too many registers, it is compiled again, with the lowest
/// limit at which it does neither. Without such a limit, the first result stands.
pub fn compile_without_spills(
    nvrtc: &Nvrtc,
    source: &CStr,
    options: &[CString],
) -> Result<Compiled> {
    let options = [options, &[c"--ptxas-options=-v".into()]].concat();
    let first = nvrtc.compile(source, &options)?;
    let fits = |compiled: &Compiled| {
        compiled.spilled_bytes().unwrap_or(0) == 0
            && compiled.registers().unwrap_or(0) <= MAX_REGISTERS
    };
    let text = source.to_string_lossy();
    if fits(&first) || !text.contains(LAUNCH_BOUNDS) {
        return Ok(first);
    }
    let unbounded = CString::new(text.replace(LAUNCH_BOUNDS, ""))?;
    let taken = first.registers().unwrap_or(0).min(MAX_REGISTERS - 1);
    for limit in LIMITS.into_iter().filter(|&limit| limit > taken) {
        let limit = CString::new(format!("--maxrregcount={limit}"))?;
        let compiled = nvrtc.compile(&unbounded, &[&options[..], &[limit]].concat())?;
        if fits(&compiled) {
            return Ok(compiled);
        }
    }
    Ok(first)
}
