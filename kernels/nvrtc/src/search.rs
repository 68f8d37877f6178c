//! Lists the copies of NVRTC, of NCCL and of CUDA's headers on this machine.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use indexmap::IndexSet;

/// The variables that name the root of a toolkit.
const ROOT_VARIABLES: [&str; 3] = ["CUDA_PATH", "CUDA_HOME", "CONDA_PREFIX"];
/// Where toolkits are installed, by NVIDIA and by Linux distributions.
const USUAL_ROOTS: [&str; 4] = ["usr/local/cuda", "usr/local/cuda-*", "opt/cuda", "usr"];
/// The folders of a toolkit that hold libraries.
const LIBRARY_FOLDERS: [&str; 4] = ["lib64", "lib", "lib/*-linux-gnu", "targets/*/lib"];
/// The folders of a toolkit that hold headers.
const HEADER_FOLDERS: [&str; 2] = ["include", "targets/*/include"];
/// The folders of NVIDIA's wheels. From CUDA 13 on all share one, and before each had its own.
const WHEELS: [&str; 2] = ["nvidia/cu[0-9]*", "nvidia/cuda_*"];
/// The folder of NCCL's wheels, for any version of CUDA.
const NCCL_WHEEL: &str = "nvidia/nccl";
/// PyTorch's wheels lack some of the headers, but Triton comes with it and has a whole set.
const TRITON_HEADERS: &str = "triton/backends/nvidia/include";
/// A header that every set has, and that kernels on tensor cores include.
const MAIN_HEADER: &str = "mma.h";

/// The folders to search, with the preferred ones first.
#[derive(Clone, Debug, Default)]
pub struct Places {
    /// The toolkits that the user has named.
    pub named_roots: Vec<PathBuf>,
    /// Folders of libraries.
    pub library_path: Vec<PathBuf>,
    /// The folders in which Python's packages are installed.
    pub packages: Vec<PathBuf>,
    /// The toolkits in their usual places.
    pub usual_roots: Vec<PathBuf>,
}

impl Places {
    /// Returns the places that this process's environment names, and the usual ones.
    pub fn of_this_machine() -> Self {
        let library_path = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let named_roots = ROOT_VARIABLES.into_iter().filter_map(env::var_os);
        Self {
            named_roots: absolute(named_roots.map(PathBuf::from)),
            library_path: absolute(env::split_paths(&library_path)),
            packages: absolute(loaded_packages().into_iter().chain(python_path())),
            usual_roots: matches(&["/".into()], &USUAL_ROOTS),
        }
    }

    /// Returns each NVRTC library once.
    pub(crate) fn libraries(&self) -> IndexSet<PathBuf> {
        self.files(&WHEELS, "libnvrtc.so.[0-9]*")
    }

    /// Returns each NCCL library once.
    pub fn nccl_libraries(&self) -> Vec<PathBuf> {
        Vec::from_iter(self.files(&[NCCL_WHEEL, WHEELS[0]], "libnccl.so.2*"))
    }

    /// Returns the libraries whose names match a pattern, in the toolkits and in these wheels.
    fn files(&self, wheels: &[&str], pattern: &str) -> IndexSet<PathBuf> {
        let folders = [
            matches(&self.named_roots, &LIBRARY_FOLDERS),
            self.library_path.clone(),
            matches(&matches(&self.packages, wheels), &["lib"]),
            matches(&self.usual_roots, &LIBRARY_FOLDERS),
        ];
        let files = matches(&folders.concat(), &[pattern]);
        files
            .iter()
            .filter_map(|file| file.canonicalize().ok())
            .collect()
    }

    /// Returns the sets of headers, each as the folders of an include path.
    pub(crate) fn header_sets(&self) -> IndexSet<Vec<PathBuf>> {
        let each_alone = |folders: Vec<PathBuf>| folders.into_iter().map(|folder| vec![folder]);
        let wheels = WHEELS.map(|wheel| matches(&matches(&self.packages, &[wheel]), &["include"]));
        each_alone(matches(&self.named_roots, &HEADER_FOLDERS))
            .chain(wheels)
            .chain(each_alone(matches(&self.usual_roots, &HEADER_FOLDERS)))
            .chain(each_alone(matches(&self.packages, &[TRITON_HEADERS])))
            .filter(|set| set.iter().any(|folder| folder.join(MAIN_HEADER).is_file()))
            .map(|set| [matches(&set, &["cccl"]), set].concat())
            .collect()
    }
}

/// Leaves out repeats and relative paths, so that no library is loaded from the current folder.
fn absolute(paths: impl Iterator<Item = PathBuf>) -> Vec<PathBuf> {
    Vec::from_iter(
        paths
            .filter(|path| path.is_absolute())
            .collect::<IndexSet<_>>(),
    )
}

/// Returns what these patterns match in each folder.
fn matches(folders: &[PathBuf], patterns: &[&str]) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for folder in folders {
        let folder = PathBuf::from(glob::Pattern::escape(&folder.to_string_lossy()));
        for pattern in patterns {
            let paths = glob::glob(&folder.join(pattern).to_string_lossy());
            found.extend(paths.into_iter().flatten().flatten());
        }
    }
    found
}

/// Returns the folders of the Python packages that this process has loaded. Inside Python, those
/// need not be the ones of the `python3` on the path.
fn loaded_packages() -> Vec<PathBuf> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let folder_of = |line: &str| {
        let mut folders = Path::new(&line[line.find('/')?..]).ancestors();
        let is_for_packages =
            |folder: &&Path| folder.ends_with("site-packages") || folder.ends_with("dist-packages");
        folders.find(is_for_packages).map(Path::to_owned)
    };
    maps.lines().filter_map(folder_of).collect()
}

/// Returns the folders from which `python3` imports, if there is one.
fn python_path() -> Vec<PathBuf> {
    let script = r"import sys; print(*sys.path, sep='\n')";
    let output = Command::new("python3").args(["-c", script]).output();
    let listing = output.map(|output| output.stdout).unwrap_or_default();
    String::from_utf8_lossy(&listing)
        .lines()
        .map(PathBuf::from)
        .collect()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// Creates empty files in a folder whose name a pattern would misread.
    fn machine(files: &[&str]) -> (tempfile::TempDir, PathBuf) {
        let scratch = tempfile::tempdir().unwrap();
        let root = scratch.path().canonicalize().unwrap().join("[a] b");
        for file in files.iter().map(|file| root.join(file)) {
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, "").unwrap();
        }
        (scratch, root)
    }

    #[test]
    fn a_named_toolkit_comes_before_wheels_and_each_library_counts_once() {
        let files = [
            "named/lib64/libnvrtc.so.12.8.93",
            "site/nvidia/cu13/lib/libnvrtc.so.13",
            "site/nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
            "usr/lib/x86_64-linux-gnu/libnvrtc.so.12",
            "site/nvidia/cuda_nvrtc/lib/libnvrtc.alt.so.12",
        ];
        let (_scratch, root) = machine(&files);
        std::os::unix::fs::symlink(root.join(files[0]), root.join("named/lib64/libnvrtc.so.12"))
            .unwrap();
        let places = Places {
            named_roots: vec![root.join("named")],
            library_path: vec![root.join("named/lib64")],
            packages: vec![root.join("site")],
            usual_roots: vec![root.join("usr")],
        };
        let expected = files[..4].iter().map(|file| root.join(file));
        assert_eq!(Vec::from_iter(places.libraries()), Vec::from_iter(expected));
    }

    #[test]
    fn nccl_is_found_in_its_wheel_and_then_in_the_system() {
        let files = [
            "site/nvidia/nccl/lib/libnccl.so.2",
            "usr/lib/x86_64-linux-gnu/libnccl.so.2.27.3",
            "usr/lib/x86_64-linux-gnu/libnccl-net.so",
        ];
        let (_scratch, root) = machine(&files);
        let places = Places {
            packages: vec![root.join("site")],
            usual_roots: vec![root.join("usr")],
            ..Places::default()
        };
        let expected = files[..2].iter().map(|file| root.join(file));
        assert_eq!(places.nccl_libraries(), Vec::from_iter(expected));
    }

    #[test]
    fn the_wheels_of_one_version_form_a_set_across_folders() {
        let (_scratch, root) = machine(&[
            "site/nvidia/cu13/include/mma.h",
            "site/nvidia/cuda_runtime/include/mma.h",
            "site/nvidia/cuda_nvcc/include/crt/mma.h",
            "kit/nvidia/cu13/include/crt/mma.h",
            "kit/nvidia/cu13/include/cccl/nv/target",
            "usr/include/stdio.h",
        ]);
        let places = Places {
            packages: vec![root.join("site"), root.join("kit")],
            usual_roots: vec![root.join("usr")],
            ..Places::default()
        };
        let set = |folders: &[&str]| Vec::from_iter(folders.iter().map(|folder| root.join(folder)));
        let expected = [
            set(&[
                "kit/nvidia/cu13/include/cccl",
                "site/nvidia/cu13/include",
                "kit/nvidia/cu13/include",
            ]),
            set(&[
                "site/nvidia/cuda_nvcc/include",
                "site/nvidia/cuda_runtime/include",
            ]),
        ];
        assert_eq!(Vec::from_iter(places.header_sets()), expected);
    }

    #[test]
    fn relative_paths_are_not_searched() {
        let paths = ["", ".", "lib", "/lib", "/lib"].map(PathBuf::from);
        assert_eq!(absolute(paths.into_iter()), [Path::new("/lib")]);
    }
}
