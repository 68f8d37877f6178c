//! Whether a plan fits in memory. Without this check, the system would promise the memory and then
//! kill the process.

use std::fs;
use std::path::{Path, PathBuf};

use qat_plan::{OutOfMemory, can_reserve};

/// The size of the smallest plan that is worth the check.
pub const MIN_CHECKED_BYTES: usize = 32 << 20;
/// What must stay free beside a plan, for batches, kernels' scratch space and the work on its
/// outputs.
const MARGIN_BYTES: usize = 64 << 20;

/// The error for a plan of so many bytes that does not fit.
pub fn too_much(bytes: usize) -> OutOfMemory {
    OutOfMemory(format!(
        "a step needs {} MiB, which does not fit in memory",
        bytes >> 20
    ))
}

/// Whether this process can take so many more bytes.
pub fn fits(bytes: usize) -> bool {
    let wanted = bytes.saturating_add(bytes / 8 + MARGIN_BYTES);
    free_bytes(Path::new("/")).is_none_or(|free| wanted as u64 <= free) && can_reserve(wanted)
}

/// The files in which one version of Linux's control groups keeps a group's memory.
struct CgroupFiles {
    /// The folder of the outermost group, relative to the root of the file system.
    mount: &'static str,
    /// The file with the most bytes that the group may use.
    limit: &'static str,
    /// The file with the bytes that it uses.
    usage: &'static str,
    /// The entries of `memory.stat` for cached files, which count as used but give way.
    caches: [&'static str; 2],
}

const CGROUP_V1: CgroupFiles = CgroupFiles {
    mount: "sys/fs/cgroup/memory",
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    caches: ["total_active_file", "total_inactive_file"],
};

const CGROUP_V2: CgroupFiles = CgroupFiles {
    mount: "sys/fs/cgroup",
    limit: "memory.max",
    usage: "memory.current",
    caches: ["active_file", "inactive_file"],
};

/// The bytes that this process may still take, on Linux: the least of what the machine has free,
/// and what the process's control group and those above it have.
fn free_bytes(root: &Path) -> Option<u64> {
    let machine = root.join("proc/meminfo");
    let mut free =
        (number_in(&machine, "MemAvailable:")? + number_in(&machine, "SwapFree:")?) << 10;
    let own_usage = number_in(&root.join("proc/self/status"), "RssAnon:").unwrap_or(0) << 10;
    for (files, group) in own_cgroups(root) {
        let Some(limit) = number_in(&group.join(files.limit), "") else {
            continue;
        };
        let cached: u64 = files
            .caches
            .iter()
            .filter_map(|key| number_in(&group.join("memory.stat"), key))
            .sum();
        let usage = number_in(&group.join(files.usage), "")
            .unwrap_or(0)
            .saturating_sub(cached);
        free = free.min(limit.saturating_sub(usage.max(own_usage)));
    }
    Some(free)
}

/// The folders of the control groups that hold this process. In a container, the mount itself is
/// the innermost.
fn own_cgroups(root: &Path) -> Vec<(&'static CgroupFiles, PathBuf)> {
    let listed = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let mut groups = Vec::new();
    for line in listed.lines() {
        let [_, controllers, path] = line.splitn(3, ':').collect::<Vec<_>>()[..] else {
            continue;
        };
        let files = match controllers {
            "" => &CGROUP_V2,
            _ if controllers.split(',').any(|name| name == "memory") => &CGROUP_V1,
            _ => continue,
        };
        let ancestors = Path::new(path.trim_start_matches('/')).ancestors();
        groups.extend(ancestors.map(|group| (files, root.join(files.mount).join(group))));
    }
    groups
}

/// The number after `key` on the first line that starts with it.
fn number_in(file: &Path, key: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    text.lines()
        .find_map(|line| line.strip_prefix(key))?
        .split_whitespace()
        .next()?
        .parse()
        .ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What [`free_bytes`] finds with these files, on a machine with 9,216,000 bytes free, for a
    /// process that uses 1,024.
    fn free_with(files: &[(&str, &str)]) -> u64 {
        let root = tempfile::tempdir().unwrap();
        let machine = [
            ("proc/meminfo", "MemAvailable: 8000 kB\nSwapFree: 1000 kB"),
            ("proc/self/status", "RssAnon: 1 kB"),
        ];
        for (name, text) in machine.iter().chain(files) {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        free_bytes(root.path()).unwrap()
    }

    #[test]
    fn the_tightest_of_the_processs_own_groups_counts() {
        assert_eq!(free_with(&[]), 9_216_000);
        let slurm = [
            (
                "proc/self/cgroup",
                "5:cpu:/other\n4:memory:/slurm/job_7/step_0\n0::/",
            ),
            (
                "sys/fs/cgroup/memory/memory.limit_in_bytes",
                "9223372036854771712",
            ),
            ("sys/fs/cgroup/memory/other/memory.limit_in_bytes", "10"),
            (
                "sys/fs/cgroup/memory/slurm/job_7/memory.limit_in_bytes",
                "51024",
            ),
        ];
        assert_eq!(free_with(&slurm), 50_000);
        let shared = [
            ("proc/self/cgroup", "0::/pod/own"),
            ("sys/fs/cgroup/pod/own/memory.max", "max"),
            ("sys/fs/cgroup/pod/memory.max", "90000"),
            ("sys/fs/cgroup/pod/memory.current", "60000"),
            (
                "sys/fs/cgroup/pod/memory.stat",
                "anon 35000\ninactive_file 20000\nactive_file 5000",
            ),
        ];
        assert_eq!(free_with(&shared), 55_000);
    }
}
