//! Keeps a kernel's values in registers.
//!
//! CubeCL tells the assembler only the size of a block. The assembler then guesses how many blocks
//! should fit a processor, and spills registers to reach its guess, or else takes up to 255.

use std::ffi::{CStr, CString};

use anyhow::Result;

use crate::library::{Compiled, Nvrtc};

/// The most registers that a thread should take. With more, a processor holds fewer than twelve warps.
const MAX_REGISTERS: usize = 168;
/// The most registers with which two blocks of 256 threads fit a processor.
const TWO_BLOCKS: usize = 128;
/// The limits to try. With each, one block of 256 threads fewer fits a processor.
const LIMITS: [usize; 6] = [40, 48, 64, 80, TWO_BLOCKS, MAX_REGISTERS];
/// How CubeCL marks a kernel for blocks of 256 threads. The mark overrides a limit.
const LAUNCH_BOUNDS: &str = "__launch_bounds__(256)";

/// Compiles a kernel. If it spills, or leaves no room for a second block, it is compiled again with
/// the lowest limit that mends that without spills. Without such a limit, the first result stands.
pub fn compile_without_spills(
    nvrtc: &Nvrtc,
    source: &CStr,
    options: &[CString],
) -> Result<Compiled> {
    let options = [options, &[c"--ptxas-options=-v".into()]].concat();
    let first = nvrtc.compile(source, &options)?;
    let text = source.to_string_lossy();
    if !text.contains(LAUNCH_BOUNDS) {
        return Ok(first);
    }
    let spills = |compiled: &Compiled| compiled.spilled_bytes().unwrap_or(0) > 0;
    let taken = first.registers().unwrap_or(0);
    let may_help =
        |&limit: &usize| (TWO_BLOCKS..taken).contains(&limit) || spills(&first) && limit > taken;
    let unbounded = CString::new(text.replace(LAUNCH_BOUNDS, ""))?;
    for limit in LIMITS.into_iter().filter(may_help) {
        let limit = CString::new(format!("--maxrregcount={limit}"))?;
        let compiled = nvrtc.compile(&unbounded, &[&options[..], &[limit]].concat())?;
        if !spills(&compiled) {
            return Ok(compiled);
        }
    }
    Ok(first)
}
