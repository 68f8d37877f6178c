//! Chooses an NVRTC and headers that work for a GPU, and keeps the kernels that they compile.

use std::ffi::{CStr, CString};
use std::fs;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use etcetera::BaseStrategy;
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use crate::library::{Compiled, Nvrtc, Version};
use crate::registers::compile_without_spills;
use crate::search::Places;

/// The oldest NVRTC that the kernels are known to compile with.
const OLDEST_MAJOR: i32 = 12;
/// A kernel that needs all the headers that ours do.
const TRIAL: &CStr =
    c"#include <mma.h>\n#include <cuda_bf16.h>\nextern \"C\" __global__ void trial() {}";

/// A GPU and its driver, as far as they decide what can compile for them.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    /// The compute capability, such as 80 for `sm_80`.
    pub architecture: u32,
    /// The latest version of CUDA that the driver knows.
    pub driver: Version,
}

/// An NVRTC with its headers.
pub struct Compiler {
    nvrtc: Nvrtc,
    version: Version,
    path: PathBuf,
    headers: Vec<PathBuf>,
    /// The folder in which compiled kernels are kept, if there is one.
    cache: Option<PathBuf>,
}

impl Compiler {
    /// Returns the first library and headers on this machine that compile for a target. Its kernels
    /// are kept in the user's cache folder.
    pub fn for_target(target: Target) -> Result<Self> {
        let home = etcetera::choose_base_strategy().ok();
        let cache = home.map(|home| home.cache_dir().join("qat/kernels"));
        Self::choose(&Places::of_this_machine(), target, cache)
    }

    /// Returns the first library and headers in these places that compile for a target. The error
    /// says why each other one does not, and what to install.
    pub fn choose(places: &Places, target: Target, cache: Option<PathBuf>) -> Result<Self> {
        let mut reasons = String::new();
        for path in places.libraries() {
            match Self::with_library(&path, places, target, cache.clone()) {
                Ok(compiler) => return Ok(compiler),
                Err(error) => reasons += &format!("{}: {error:#}; ", path.display()),
            }
        }
        let wheels = match target.driver.major {
            ..=12 => {
                "nvidia-cuda-nvrtc-cu12 nvidia-cuda-runtime-cu12 nvidia-cuda-nvcc-cu12 nvidia-cuda-cccl-cu12"
            }
            _ => {
                "'nvidia-cuda-nvrtc==13.*' 'nvidia-cuda-runtime==13.*' 'nvidia-cuda-crt==13.*' 'nvidia-cuda-cccl==13.*'"
            }
        };
        bail!(
            "found no NVRTC that compiles kernels for sm_{} and a driver for CUDA {}; {reasons}\
             install a CUDA {} toolkit, or run: pip install {wheels}",
            target.architecture,
            target.driver,
            target.driver.major.max(OLDEST_MAJOR),
        )
    }

    fn with_library(
        path: &Path,
        places: &Places,
        target: Target,
        cache: Option<PathBuf>,
    ) -> Result<Self> {
        let nvrtc = Nvrtc::open(path)?;
        let version = nvrtc.version()?;
        ensure!(
            version.major >= OLDEST_MAJOR,
            "version {version} is too old"
        );
        // Unlike PTX, machine code loads on an older driver of the same major version.
        ensure!(
            version.major <= target.driver.major,
            "version {version} needs a newer driver"
        );
        let mut compiler = Self {
            nvrtc,
            version,
            path: path.to_owned(),
            headers: Vec::new(),
            cache,
        };
        let options = [architecture_option(target.architecture)];
        compiler
            .cubin(c"extern \"C\" __global__ void trial() {}", &options)
            .context("it does not know this GPU")?;
        let mut header_sets = places.header_sets();
        // Headers of another version often work too, but come last.
        header_sets.sort_by_cached_key(|set| major_version(set) != Some(version.major));
        for headers in header_sets {
            compiler.headers = headers;
            if compiler.cubin(TRIAL, &options).is_ok() {
                return Ok(compiler);
            }
        }
        bail!("it finds no whole set of CUDA's headers, with mma.h and crt/mma.h")
    }

    /// Returns the version of NVRTC.
    pub fn version(&self) -> Version {
        self.version
    }

    /// Returns the folder above the one that holds the headers.
    pub fn root(&self) -> Option<&Path> {
        self.headers.last()?.parent()
    }

    /// Compiles a kernel for an architecture, without the cache, so that its PTX and the assembler's
    /// report can be read too.
    pub fn inspect(&self, source: &str, architecture: u32) -> Result<Compiled> {
        let options = self.with_headers(&[architecture_option(architecture)])?;
        compile_without_spills(&self.nvrtc, &CString::new(source)?, &options)
    }

    /// Returns a kernel's machine code, from the cache if it is there.
    pub fn cubin(&self, source: &CStr, options: &[CString]) -> Result<Vec<u8>> {
        let options = self.with_headers(options)?;
        let file = self
            .cache
            .as_ref()
            .map(|cache| cache.join(self.key(source, &options)));
        if let Some(cubin) = file.as_deref().and_then(read_whole) {
            return Ok(cubin);
        }
        let cubin = compile_without_spills(&self.nvrtc, source, &options)?.cubin;
        if let Some(file) = file {
            // A cache that cannot be written only costs time.
            _ = write_whole(&file, &cubin);
        }
        Ok(cubin)
    }

    fn with_headers(&self, options: &[CString]) -> Result<Vec<CString>> {
        let mut all = options.to_vec();
        for folder in &self.headers {
            all.push(CString::new(
                [b"--include-path=", folder.as_os_str().as_bytes()].concat(),
            )?);
        }
        Ok(all)
    }

    /// Returns a file name that stands for all that decides a kernel's machine code.
    fn key(&self, source: &CStr, options: &[CString]) -> String {
        let mut hasher = Xxh3::new();
        // An upgrade in place, or a header that is added, changes the time of a file or a folder.
        for path in self.headers.iter().chain([&self.path]) {
            let changed = path.metadata().and_then(|facts| facts.modified()).ok();
            hasher.update(format!("{path:?} {changed:?}").as_bytes());
        }
        for text in options.iter().map(CString::as_c_str).chain([source]) {
            hasher.update(text.to_bytes_with_nul());
        }
        format!("{}-{:032x}", self.version, hasher.digest128())
    }
}

/// Returns the major version of CUDA that a set of headers belongs to.
fn major_version(headers: &[PathBuf]) -> Option<i32> {
    let read = |folder: &PathBuf| fs::read_to_string(folder.join("cuda_runtime_api.h")).ok();
    let text = headers.iter().find_map(read)?;
    let (_, rest) = text.split_once("#define CUDART_VERSION")?;
    Some(rest.split_whitespace().next()?.parse::<i32>().ok()? / 1000)
}

/// Returns the option that names an architecture, as CubeCL spells it.
fn architecture_option(architecture: u32) -> CString {
    let suffix = if architecture >= 90 { "a" } else { "" };
    CString::new(format!("--gpu-architecture=sm_{architecture}{suffix}"))
        .expect("it has no zero byte")
}

/// Writes bytes and their checksum, so that other processes see all of the file or none.
fn write_whole(path: &Path, bytes: &[u8]) -> Result<()> {
    let folder = path.parent().context("it has no folder")?;
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&[bytes, &xxh3_64(bytes).to_le_bytes()].concat())?;
    file.persist(path)?;
    Ok(())
}

/// Reads what [`write_whole`] wrote, unless it is damaged. The driver would trust a file that is cut.
fn read_whole(path: &Path) -> Option<Vec<u8>> {
    let contents = fs::read(path).ok()?;
    let (bytes, checksum) = contents.split_last_chunk()?;
    (xxh3_64(bytes) == u64::from_le_bytes(*checksum)).then(|| bytes.to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_kernel_counts_as_missing() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("kernels/one");
        write_whole(&path, b"machine code").unwrap();
        assert_eq!(read_whole(&path).unwrap(), b"machine code");
        let contents = fs::read(&path).unwrap();
        for length in [0, 3, contents.len() - 1] {
            fs::write(&path, &contents[..length]).unwrap();
            assert_eq!(read_whole(&path), None);
        }
    }

    #[test]
    fn a_machine_without_nvrtc_is_told_what_to_install() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("libnvrtc.so.12"), "not a library").unwrap();
        let places = Places {
            library_path: vec![folder.path().to_owned()],
            ..Places::default()
        };
        for (major, wheel) in [(12, "nvidia-cuda-nvrtc-cu12"), (13, "nvidia-cuda-crt==13")] {
            let target = Target {
                architecture: 90,
                driver: Version { major, minor: 0 },
            };
            let message = Compiler::choose(&places, target, None)
                .err()
                .unwrap()
                .to_string();
            assert!(
                message.contains("libnvrtc.so.12: ") && message.contains(wheel),
                "{message}"
            );
        }
    }
}
