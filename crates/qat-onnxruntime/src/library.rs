//! Finds onnxruntime's shared library, and loads it once for the process.

use std::env;
use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock, PoisonError};

use anyhow::{Context, Result, anyhow, ensure};
use ort::LoadDynamicError;
use ort::environment::Environment;
use ort::logging::LogLevel;
use qat_base::{ErrorKind, WithKind};

/// The environment variable that names the library's file.
const PATH_VARIABLE: &str = "ORT_DYLIB_PATH";
const ADVICE: &str = "set ORT_DYLIB_PATH to the library's file; the Python package onnxruntime has \
                      one in its folder capi";

/// The library that has been loaded. The `ort` crate allows one environment in a process's life.
static LOADED: Mutex<Option<Library>> = Mutex::new(None);
static SUGGESTED: OnceLock<PathBuf> = OnceLock::new();

/// onnxruntime's library, loaded and ready.
///
/// Every call of the `ort` crate needs one first: the crate would otherwise load the library by
/// itself, and panic if it could not.
#[derive(Clone)]
pub struct Library {
    pub(crate) environment: Environment,
    version: String,
}

impl Library {
    /// Loads the file that `ORT_DYLIB_PATH` names, or else the [suggested](Self::suggest) one, or
    /// else the one that the system's loader finds.
    pub fn load() -> Result<Self> {
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(library) = &*loaded {
            return Ok(library.clone());
        }
        let path = named_path()
            .or_else(|| SUGGESTED.get().cloned())
            .unwrap_or_else(|| format!("{DLL_PREFIX}onnxruntime{DLL_SUFFIX}").into());
        let library = Self::load_from(&path)
            .with_context(|| format!("cannot load onnxruntime from {}", path.display()))
            .with_kind(ErrorKind::Engine)?;
        Ok(loaded.insert(library).clone())
    }

    /// Names the file to load where `ORT_DYLIB_PATH` is not set. Only the first call counts.
    pub fn suggest(path: PathBuf) {
        _ = SUGGESTED.set(path);
    }

    /// Whether the user has named a library, and so expects it to be used.
    pub fn is_named() -> bool {
        named_path().is_some()
    }

    /// Returns the library's version, such as `1.23`.
    pub fn version(&self) -> &str {
        &self.version
    }

    fn load_from(path: &Path) -> Result<Self> {
        // The loader would wait for ever on a named pipe.
        ensure!(
            path.is_file() || !path.exists(),
            "that is no plain file; {ADVICE}"
        );
        let builder = ort::init_from(path).map_err(|error| anyhow!("{}; {ADVICE}", why(error)))?;
        let minor_version = ort::util::probe(path).context("its version is not 1.x")?;
        let environment = builder.with_telemetry(false).build()?;
        // Its errors come back to us, and its log would print them a second time, unescaped.
        environment.set_log_level(LogLevel::Fatal);
        Ok(Self {
            environment,
            version: format!("1.{minor_version}"),
        })
    }
}

fn named_path() -> Option<PathBuf> {
    env::var_os(PATH_VARIABLE)
        .filter(|path| !path.is_empty())
        .map(PathBuf::from)
}

/// Says why a library could not be loaded.
fn why(error: LoadDynamicError) -> String {
    match error {
        LoadDynamicError::Dlopen { error, .. } => {
            std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string)
        }
        LoadDynamicError::BadVersion { version_str, .. } => format!(
            "it has the version {version_str}, and 1.{} or later is needed",
            ort::MINOR_VERSION
        ),
        LoadDynamicError::MissingApi { .. } | LoadDynamicError::InvalidVersionString => {
            "it is another library".into()
        }
    }
}
