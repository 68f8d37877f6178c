//! One NVRTC library, loaded by its path.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::fmt;
use std::path::Path;
use std::ptr::{null, null_mut};

use anyhow::{Result, ensure};

/// NVRTC's handle on one compilation.
type Program = *mut c_void;
/// What each of its functions returns. It is 0 on success.
type Status = c_int;

/// A version of CUDA.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    /// The 12 of 12.8.
    pub major: i32,
    /// The 8 of 12.8.
    pub minor: i32,
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// What NVRTC makes of a kernel's source.
pub struct Compiled {
    /// The machine code, which a driver loads.
    pub cubin: Vec<u8>,
    /// The assembly that it came from.
    pub ptx: String,
    /// What the compiler and the assembler have printed.
    pub log: String,
}

impl Compiled {
    /// The registers that each thread takes, if the assembler was asked to tell.
    pub fn registers(&self) -> Option<usize> {
        self.number_before(" registers")
    }

    /// The bytes that each thread keeps in memory for lack of registers, or to index them.
    pub fn local_bytes(&self) -> Option<usize> {
        self.number_before(" bytes stack frame")
    }

    /// The bytes that each thread stores for lack of registers.
    pub fn spilled_bytes(&self) -> Option<usize> {
        self.number_before(" bytes spill stores")
    }

    fn number_before(&self, words: &str) -> Option<usize> {
        let (before, _) = self.log.split_once(words)?;
        before.split_whitespace().next_back()?.parse().ok()
    }
}

/// A loaded NVRTC.
pub struct Nvrtc {
    library: libloading::Library,
    /// NVRTC opens these by their name alone, which finds them only if they are loaded already.
    _builtins: Vec<libloading::Library>,
}

impl Nvrtc {
    /// Loads the library at this path.
    pub fn open(path: &Path) -> Result<Self> {
        // SAFETY: loading runs the library's initializers, as any use of NVRTC does.
        let load = |path: &Path| unsafe { libloading::Library::new(path) };
        let is_builtins = |file: &std::fs::DirEntry| {
            file.file_name()
                .to_string_lossy()
                .starts_with("libnvrtc-builtins.so.")
        };
        let beside = path.parent().unwrap_or(path).read_dir()?.flatten();
        let builtins = beside
            .filter(is_builtins)
            .flat_map(|file| load(&file.path()));
        Ok(Self {
            _builtins: builtins.collect(),
            library: load(path)?,
        })
    }

    /// Returns its version.
    pub fn version(&self) -> Result<Version> {
        type GetVersion = unsafe extern "C" fn(*mut c_int, *mut c_int) -> Status;
        let mut version = Version { major: 0, minor: 0 };
        // SAFETY: the signature is that of nvrtc.h, and both pointers are valid.
        let status = unsafe {
            self.library.get::<GetVersion>("nvrtcVersion")?(&mut version.major, &mut version.minor)
        };
        ensure!(status == 0, "it does not tell its version");
        Ok(version)
    }

    /// Compiles a kernel. The options must name a real architecture, such as `sm_80`.
    pub fn compile(&self, source: &CStr, options: &[CString]) -> Result<Compiled> {
        type Strings = *const *const c_char;
        type Create = unsafe extern "C" fn(
            *mut Program,
            *const c_char,
            *const c_char,
            c_int,
            Strings,
            Strings,
        ) -> Status;
        type Compile = unsafe extern "C" fn(Program, c_int, Strings) -> Status;
        type Destroy = unsafe extern "C" fn(*mut Program) -> Status;

        let options: Vec<*const c_char> = options.iter().map(|option| option.as_ptr()).collect();
        let mut program = null_mut();
        // SAFETY: the signatures are those of nvrtc.h. The strings outlive the program, which is
        // used only between its creation and its end.
        let (status, [log, ptx, cubin]) = unsafe {
            let create = self.library.get::<Create>("nvrtcCreateProgram")?;
            let compile = self.library.get::<Compile>("nvrtcCompileProgram")?;
            let destroy = self.library.get::<Destroy>("nvrtcDestroyProgram")?;
            let status = create(&mut program, source.as_ptr(), null(), 0, null(), null());
            ensure!(status == 0, "NVRTC cannot start, with error {status}");
            let status = compile(program, options.len() as c_int, options.as_ptr());
            let results = ["ProgramLog", "PTX", "CUBIN"].map(|name| self.result(program, name));
            destroy(&mut program);
            (status, results)
        };
        let text = |bytes: Vec<u8>| {
            String::from_utf8_lossy(&bytes)
                .trim_end_matches(['\0', '\n'])
                .to_owned()
        };
        let log = text(log.unwrap_or_default());
        ensure!(status == 0, "{log} (NVRTC's error {status})");
        Ok(Compiled {
            cubin: cubin?,
            ptx: text(ptx?),
            log,
        })
    }

    /// Reads what the function `nvrtcGet<name>` gives.
    ///
    /// # Safety
    ///
    /// The program must be one of this library's that has not been destroyed.
    unsafe fn result(&self, program: Program, name: &str) -> Result<Vec<u8>> {
        type GetSize = unsafe extern "C" fn(Program, *mut usize) -> Status;
        type Get = unsafe extern "C" fn(Program, *mut u8) -> Status;
        let mut size = 0;
        // SAFETY: the signatures are those of nvrtc.h, and the buffer has the size that it asks for.
        unsafe {
            let get_size = self.library.get::<GetSize>(format!("nvrtcGet{name}Size"))?;
            let get = self.library.get::<Get>(format!("nvrtcGet{name}"))?;
            ensure!(
                get_size(program, &mut size) == 0 && size > 0,
                "NVRTC has made no {name}"
            );
            let mut bytes = vec![0; size];
            ensure!(
                get(program, bytes.as_mut_ptr()) == 0,
                "NVRTC does not hand out its {name}"
            );
            Ok(bytes)
        }
    }
}
