//! Answers CubeCL's calls to NVRTC with our [`Compiler`].
//!
//! CubeCL opens NVRTC by a fixed list of names, which lacks CUDA 13's and finds no wheel, and it
//! takes one folder of headers. The first of those names is `libnvrtc.so`. So a library of that name
//! is loaded before it looks, whose functions are those in this file.

use std::ffi::{CStr, CString, c_char, c_int};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};

use crate::compiler::{Compiler, Target};
use crate::stub;

const SUCCESS: c_int = 0;
/// NVRTC's `NVRTC_ERROR_COMPILATION`.
const FAILURE: c_int = 6;

/// The compiler for each architecture that is in use.
static COMPILERS: Mutex<Vec<(u32, &'static Compiler)>> = Mutex::new(Vec::new());

/// One compilation, which the caller holds by a pointer.
#[derive(Default)]
struct Program {
    source: CString,
    cubin: Vec<u8>,
    /// Why it failed, as a C string.
    log: Vec<u8>,
}

/// Chooses a compiler for a GPU, and has CubeCL use it for every GPU of that architecture.
pub fn serve(target: Target) -> Result<&'static Compiler> {
    let mut compilers = COMPILERS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(&(_, compiler)) = compilers
        .iter()
        .find(|(own, _)| *own == target.architecture)
    {
        return Ok(compiler);
    }
    let compiler = Compiler::for_target(target)?;
    if compilers.is_empty() {
        let functions = [
            ("nvrtcCreateProgram", create as *const ()),
            ("nvrtcCompileProgram", compile as *const ()),
            ("nvrtcGetProgramLogSize", log_size as *const ()),
            ("nvrtcGetProgramLog", copy_log as *const ()),
            // CubeCL asks for PTX, and hands it to a function of the driver that takes either.
            ("nvrtcGetPTXSize", cubin_size as *const ()),
            ("nvrtcGetPTX", take_cubin as *const ()),
            ("nvrtcDestroyProgram", destroy as *const ()),
        ];
        stub::load("libnvrtc.so", &functions).context("cannot hand NVRTC to CubeCL")?;
    }
    let compiler = &*Box::leak(Box::new(compiler));
    compilers.push((target.architecture, compiler));
    Ok(compiler)
}

/// Compiles with the options that CubeCL gives, apart from its folders of headers.
fn cubin(source: &CStr, options: &[&CStr]) -> Result<Vec<u8>> {
    let architecture = options.iter().find_map(|option| {
        let name = option
            .to_str()
            .ok()?
            .strip_prefix("--gpu-architecture=sm_")?;
        name.trim_end_matches('a').parse().ok()
    });
    let compilers = COMPILERS
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .clone();
    let (_, compiler) = compilers
        .into_iter()
        .find(|&(own, _)| Some(own) == architecture)
        .context("no compiler has been chosen for this GPU")?;
    let is_kept = |option: &&&CStr| !option.to_bytes().starts_with(b"--include-path");
    let kept: Vec<CString> = options
        .iter()
        .filter(is_kept)
        .map(|&option| option.into())
        .collect();
    compiler.cubin(source, &kept)
}

// The functions below have the signatures and the contracts of those in nvrtc.h.

unsafe extern "C" fn create(
    program: *mut *mut Program,
    source: *const c_char,
    _name: *const c_char,
    _header_count: c_int,
    _headers: *const *const c_char,
    _header_names: *const *const c_char,
) -> c_int {
    // SAFETY: the caller gives a C string, and a place for the handle.
    unsafe {
        *program = Box::into_raw(Box::new(Program {
            source: CStr::from_ptr(source).into(),
            ..Program::default()
        }));
    }
    SUCCESS
}

unsafe extern "C" fn compile(
    program: &mut Program,
    count: c_int,
    options: *const *const c_char,
) -> c_int {
    // SAFETY: the caller gives this many C strings.
    let option = |index: usize| unsafe { CStr::from_ptr(*options.add(index)) };
    let options: Vec<&CStr> = (0..count as usize).map(option).collect();
    // CubeCL never destroys a program, so it keeps nothing for longer than it must.
    match cubin(&std::mem::take(&mut program.source), &options) {
        Ok(cubin) => {
            program.cubin = cubin;
            SUCCESS
        }
        Err(error) => {
            program.log = format!("{error:#}\0").into_bytes();
            FAILURE
        }
    }
}

extern "C" fn log_size(program: &Program, size: &mut usize) -> c_int {
    *size = program.log.len();
    SUCCESS
}

unsafe extern "C" fn copy_log(program: &Program, target: *mut u8) -> c_int {
    // SAFETY: the caller gives a buffer of the size that `log_size` told.
    unsafe { target.copy_from(program.log.as_ptr(), program.log.len()) };
    SUCCESS
}

extern "C" fn cubin_size(program: &Program, size: &mut usize) -> c_int {
    *size = program.cubin.len();
    SUCCESS
}

unsafe extern "C" fn take_cubin(program: &mut Program, target: *mut u8) -> c_int {
    let cubin = std::mem::take(&mut program.cubin);
    // SAFETY: the caller gives a buffer of the size that `cubin_size` told.
    unsafe { target.copy_from(cubin.as_ptr(), cubin.len()) };
    SUCCESS
}

unsafe extern "C" fn destroy(program: *const *mut Program) -> c_int {
    // SAFETY: the handle comes from `create`, and the caller does not use it again.
    drop(unsafe { Box::from_raw(*program) });
    SUCCESS
}
