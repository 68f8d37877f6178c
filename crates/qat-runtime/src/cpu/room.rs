//! Whether a plan fits in memory. Without this check, the system would promise the memory and then kill the process.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use qat_plan::{MEMORY_ADVICE, can_reserve};

/// Smaller plans are not worth the look.
const LEAST_CHECKED: usize = 64 << 20;

pub fn too_much(bytes: usize) -> String {
    format!("a step needs {} MiB, which does not fit in memory; {MEMORY_ADVICE}", bytes >> 20)
}

/// `held` bytes are there already.
pub fn ensure_fits(needed: usize, held: usize) -> Result<()> {
    let more = needed.saturating_sub(held);
    ensure!(
        more < LEAST_CHECKED || room().is_none_or(|room| more as u64 <= room) && can_reserve(more),
        too_much(needed)
    );
    Ok(())
}

/// On Linux: the machine's memory or the control group's, less what this process has.
fn room() -> Option<u64> {
    let bytes_in = |file: &str, key: &str| {
        let text = fs::read_to_string(file).ok()?;
        let number = text.lines().find_map(|line| line.strip_prefix(key))?.trim().strip_suffix(" kB")?;
        Some(number.parse::<u64>().ok()? << 10)
    };
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = Path::new(groups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default());
    let files = own.ancestors().map(|group| group.join("memory.max")).chain(["memory/memory.limit_in_bytes".into()]);
    let limits =
        files.filter_map(|file| fs::read_to_string(Path::new("/sys/fs/cgroup").join(file)).ok()?.trim().parse().ok());
    let most =
        limits.fold(bytes_in("/proc/meminfo", "MemTotal:")?, u64::min) + bytes_in("/proc/meminfo", "SwapTotal:")?;
    Some(most.saturating_sub(bytes_in("/proc/self/status", "RssAnon:")?))
}
